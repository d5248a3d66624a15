"""The Bayesian, weighted and Dirichlet-process bootstraps."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from postbayes._engines.modes import MOST_COORDINATES
from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective import propriety
from postbayes._objective.task import prepare, refuse_unassigned
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update
from postbayes._updates.bootstrap import models, tables
from postbayes._updates.bootstrap.sampling import Scheme
from postbayes._updates.powers import choose_power
from postbayes._updates.unsampled import outcome_of
from postbayes._validation import flag, number, whole_number
from postbayes.losses._base import Loss, check_loss
from postbayes.losses._density import Log


@dataclass(frozen=True)
class Bootstrap(Update):
    r"""The posterior of a loss's minimiser, with no likelihood to trust and no learning rate to choose.

    Each draw is $\arg\min_\theta \sum_i w_i\, \ell_i(\theta)$, with an independent Exp(1) weight $w_i$ for
    each row, or for each cluster. In large samples the spread is the sandwich's, whether or not the model is
    right. Where few rows or clusters inform a quantity, its draws are widened to Student's interval on the
    jackknife's variance. With no model, `fit(None, y, Bootstrap())` gives draws of the `mean` and the `sd`.

    Attributes:
        loss: Any of `losses` that has a value for each row.
        statistic: In place of a model and a loss, a function `statistic(data, weights)` in plain Python. The
            weights sum to 1, and it returns a number, an array or a dict of those.
        penalty: The weight of minus the log prior, which is added to the loss. At 0 the prior is not used.
            `"random"` gives it an Exp(1) weight of its own, which widens the posterior where prior and data
            disagree.
        concentration: How many rows the `base` counts as, in a Dirichlet-process prior on the rows' distribution.
        base: That prior's centre: pseudo-rows in the form of the data, or a function `base(rng, count)` that
            draws so many with a NumPy generator.
        restarts: Each draw is sought from every minimum of the unweighted loss that might become the lowest.
            A number adds so many random starts to each draw, and 0 keeps to the first minimum.
        widen: False keeps every draw an exact minimiser. An interval that is then too narrow is not shown.

    Examples:
        >>> from postbayes import losses
        >>> Bootstrap(losses.Quantile(0.9), penalty=1)
        Bootstrap(Quantile(level=0.9), penalty=1.0)

    References:
        Rubin (1981); Lyddon, Holmes and Walker (2019); Newton, Polson and Xu (2021); Fong, Lyddon and
        Holmes (2019).
    """

    loss: Loss = field(default_factory=Log)
    _: KW_ONLY
    statistic: Callable[[Any, np.ndarray], Any] | None = None
    penalty: float | Literal["random"] = 0.0
    concentration: float = 0.0
    base: Any = None
    restarts: int | None = None
    widen: bool = True

    def __post_init__(self) -> None:
        self._check_target()
        if not (isinstance(self.penalty, str) and self.penalty == "random"):
            given = float(self.penalty) if isinstance(self.penalty, bool) else self.penalty
            object.__setattr__(
                self, "penalty", number("Bootstrap", 'penalty (or "random")', given, 0, closed=True)
            )
        concentration = number("Bootstrap", "concentration", self.concentration, 0, closed=True)
        object.__setattr__(self, "concentration", concentration)
        if bool(concentration) != (self.base is not None):
            raise ModelError(
                "A Dirichlet-process prior needs both base, its pseudo-rows, and a concentration above 0, the "
                "number of rows that they count as."
            )
        if not callable(self.base):
            object.__setattr__(self, "base", copy.deepcopy(self.base))
        if self.restarts is not None:
            object.__setattr__(self, "restarts", whole_number("Bootstrap", "restarts", self.restarts, 0))
        object.__setattr__(self, "widen", flag("Bootstrap", "widen", self.widen))

    def __repr__(self) -> str:
        shown = [] if self.loss._is_log_loss else [repr(self.loss)]
        shown += ["statistic=..."] * (self.statistic is not None)
        shown += [f"penalty={self.penalty!r}"] * bool(self.penalty)
        shown += [f"concentration={self.concentration!r}, base=..."] * bool(self.concentration)
        shown += [f"restarts={self.restarts}"] * (self.restarts is not None)
        shown += ["widen=False"] * (not self.widen)
        return f"Bootstrap({', '.join(shown)})"

    def _check_target(self) -> None:
        check_loss("Bootstrap", self.loss, "Pass a weighted statistic as statistic=.")
        if not self.loss._has_rows:
            raise ModelError("A loss that is one total has no rows to reweight. Use Gibbs(loss, rate).")
        if self.statistic is None:
            return
        if not callable(self.statistic):
            raise ModelError(
                f"statistic must be a function statistic(data, weights), not {self.statistic!r}."
            )
        if not self.loss._is_log_loss or self.restarts is not None:
            raise ModelError(
                "A statistic takes the place of the loss, so it goes with no loss and no restarts."
            )

    @property
    def _minimises_loss_alone(self) -> bool:
        return not (self.penalty or self.concentration)

    def _requires(self) -> Requirements:
        needs = [Need(Capability.PARAMETERS | Capability.BARE_ROWS, repr(self))]
        if self.statistic is not None:
            advice = "A statistic needs no model. Use fit(None, data, Bootstrap(statistic=...))."
            needs.append(Need(Capability.BARE_ROWS, refusal=advice))
        if self.penalty:
            advice = (
                'With no model there is no prior to use as a penalty. Give a formula such as "y ~ 1", or put the '
                "prior on the rows with concentration and base."
            )
            needs.append(Need(Capability.PARAMETERS, refusal=advice))
        advice = (
            "A network's loss has countless minima, and Bootstrap would train it once for each draw. Use "
            "Ensemble(anchored=True), or Bagged(Ensemble())."
        )
        needs += [Need(Capability.IDENTIFIED, refusal=advice), Need.of_loss(self.loss)]
        return Requirements(tuple(needs), without_sampler="Bootstrap")

    def _scheme(self) -> Scheme:
        return Scheme(self.penalty, self.concentration, self.base, self.restarts, self.widen)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        scheme, loss = self._scheme(), self.loss
        if not problem.has_parameters:
            return tables.bootstrap(loss if self.statistic is None else self.statistic, problem, scheme, run)
        self._check_model(problem)
        run.progress.stage("Finding a start")
        task = choose_power(problem, loss, 1.0, run) if loss._power_rule else prepare(problem, loss, run)
        propriety.check_start(task, task.pilot.start)
        propriety.check_integrals(task, task.pilot.start[None])
        if not self.penalty:
            run.record.choose(priors={})
            run.record.note("The prior is not used. Bootstrap(penalty=1) adds it to the loss.")
        theta, mode = models.minimisers(task, scheme)

        typical = theta[:64] if mode is None else mode[None]
        propriety.check_spikes(task, typical[0])
        objective = task.objective.replace(rate=scheme.rate)
        return outcome_of(Fitted(task, objective, theta, mode, is_gibbs=False, is_calibrated=True), typical)

    def _check_model(self, problem: Problem) -> None:
        refuse_unassigned(problem)
        if problem.has_latent_values:
            raise ModelError(
                "Bootstrap minimises, and the joint minimum over group effects and their sds lies far from the "
                "posterior. Use Bagged(), or leave the group term out and pass the group as cluster=."
            )
        if problem.model.size > MOST_COORDINATES:
            raise ModelError(
                f"Bootstrap takes at most {MOST_COORDINATES} parameters, and the model has "
                f"{problem.model.size:,}. Use Bagged()."
            )
