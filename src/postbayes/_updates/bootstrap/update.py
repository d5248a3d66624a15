"""`Bootstrap`: the Bayesian, weighted and Dirichlet-process bootstraps, and their route for a model's loss."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from postbayes._engines import modes
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models.mixed.model import has_group_terms
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective import pilots, propriety
from postbayes._objective.effects import fit_effects
from postbayes._objective.task import Task, prepare, refuse_unassigned
from postbayes._objective.values import jacobian_to_user
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update, outcome_of
from postbayes._updates.bootstrap import bare, mixed, model_errors
from postbayes._updates.bootstrap.dirichlet import Scheme, Solver, Weighting, count_units, sample
from postbayes._updates.bootstrap.solvers import QuasiNewton, Simplex, solver_for
from postbayes._updates.bootstrap.weighted_objective import WeightedObjective
from postbayes._updates.bootstrap.widening import Widening, check_level, half_width
from postbayes._updates.powers import choose_power
from postbayes._validation import flag, number, whole_number
from postbayes.losses._base import Loss, check_loss
from postbayes.losses._density import Log

_MAX_PRIOR_SHARE = 0.3
"""An interval that lacks this share of its variance covers 90%."""


@dataclass(frozen=True)
class Bootstrap(Update):
    r"""The posterior of a loss's minimiser, with no likelihood to trust and no learning rate to choose.

    Each draw is $\arg\min_\theta \sum_i w_i\, \ell_i(\theta)$, with an independent Exp(1) weight $w_i$ for
    each row, or for each cluster. With `time`, `weights`, `strata` or two cluster columns, the weights follow that
    design. In large samples the spread is the sandwich's, whether or not the model is right. Where few rows or
    clusters inform a quantity, its draws are widened to Student's interval. With no model,
    `fit(None, y, Bootstrap())` gives draws of the `mean` and the `sd`.

    With group terms the effects are integrated out, and each top-level group gets one weight. The sds, correlations
    and noise then keep their prior. That route takes only the log loss, and no setting but `widen`.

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
            penalty = number("Bootstrap", 'penalty (or "random")', given, 0, closed=True)
            object.__setattr__(self, "penalty", penalty)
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
        settings = {
            repr(self.loss): not self.loss._is_log_loss,
            "statistic=...": self.statistic is not None,
            f"penalty={self.penalty!r}": self.penalty,
            f"concentration={self.concentration!r}, base=...": self.concentration,
            f"restarts={self.restarts}": self.restarts is not None,
            "widen=False": not self.widen,
        }
        return f"Bootstrap({', '.join(text for text, is_shown in settings.items() if is_shown)})"

    @property
    def _calibrates_log_loss(self) -> bool:
        return self.loss._is_log_loss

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

    def _fit_effects(self, problem: Problem, record: Record) -> Problem:
        if self.concentration:
            raise ModelError(
                "Pseudo-rows do not go with fixed effects. Use Bootstrap(penalty=1) for a prior."
            )
        return fit_effects(problem, self.loss, record)

    def _scheme(self) -> Scheme:
        return Scheme(self.penalty, self.concentration, self.base, self.restarts, self.widen)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        scheme, loss = self._scheme(), self.loss
        if not problem.has_parameters:
            return bare.bootstrap(loss if self.statistic is None else self.statistic, problem, scheme, run)
        if has_group_terms(problem):
            return mixed.bootstrap(loss, problem, scheme, run)
        _check_model(problem)
        run.progress.stage("Finding a start")
        task = choose_power(problem, loss, 1.0, run) if loss._power_rule else prepare(problem, loss, run)
        propriety.check_start(task, task.pilot.start)
        propriety.check_integrals(task, task.pilot.start[None])
        if not self.penalty:
            run.record.choose(priors={})
            run.record.note("The prior is not used. Bootstrap(penalty=1) adds it to the loss.")
        if not self.concentration:
            count_units(task.problem.units)
            names = task.problem.parameters.coordinates
            check_level(task.loss, task.problem.count, task.problem.model.size, names, run.record)
        penalised = _with_penalty(task, scheme)
        theta, mode = _check_and_widen(penalised, scheme, *_draw_minimisers(penalised, scheme))

        typical = theta[:64] if mode is None else mode[None]
        propriety.check_spikes(task, typical[0])
        objective = task.objective.replace(rate=scheme.rate)
        return outcome_of(Fitted(task, objective, theta, mode, is_gibbs=False, is_calibrated=True), typical)


def _check_model(problem: Problem) -> None:
    refuse_unassigned(problem)
    if problem.has_latent_values:
        raise ModelError(
            "Bootstrap minimises, and the joint minimum over latent values and their sds lies far from the "
            "posterior. Use Bagged(), or write the model as a formula with group terms."
        )
    if problem.model.size > modes.MAX_COORDINATES:
        raise ModelError(
            f"Bootstrap takes at most {modes.MAX_COORDINATES} parameters, and the model has "
            f"{problem.model.size:,}. Use Bagged()."
        )


def _with_penalty(task: Task, scheme: Scheme) -> Task:
    with_prior = 1.0 if scheme.penalty else 0.0
    return replace(task, objective=task.objective.replace(with_prior=with_prior, rate=scheme.rate))


def _draw_minimisers(task: Task, scheme: Scheme) -> tuple[np.ndarray, Solver]:
    """The unconstrained draws, and the solver that made them."""
    data_weighting = replace(Weighting.of(task.problem.units), is_penalty_random=scheme.penalty == "random")

    def set_up(pseudo_rows: Any) -> tuple[Solver, Weighting]:
        longer, weighting = task, data_weighting
        if pseudo_rows is not None:
            longer = _with_penalty(_with_pseudo_rows(task, pseudo_rows), scheme)
            is_pseudo = _is_pseudo_row(task.problem.index, longer.problem.index)
            factors = longer.problem.units.loss_weights[is_pseudo]
            weighting = weighting.with_pseudo_rows(is_pseudo, factors, scheme.concentration)
        propriety.check_start(longer, longer.pilot.start)
        return solver_for(longer, weighting, scheme.restarts), weighting

    cure = "Add the prior with Bootstrap(penalty=1)."
    if scheme.penalty:
        cure = "Use tighter priors, or Bagged()."
    advice = (
        f"Under their weights no minimum of {task.loss!r} was found: it may lie at infinity or on a bound, "
        f"or the rows may be fitted exactly. {cure}"
    )
    return sample(set_up, scheme, task.run, advice)


def _with_pseudo_rows(task: Task, pseudo_rows: Any) -> Task:
    """The task on the longer table, with the loss's unit and the starts that the real rows gave."""
    try:
        problem = task.problem.with_more_rows(pseudo_rows)
    except DataError as error:
        raise DataError(f"The pseudo-rows of base cannot be joined to the data. {error}") from error
    pilot = problem.pilot or replace(pilots.scattered_pilot(problem), scales=task.pilot.scales)
    longer = prepare(replace(problem, pilot=pilot), task.loss, replace(task.run, record=Record()))
    if longer.problem.model.layout != task.problem.model.layout:
        raise DataError("The pseudo-rows of base give the model parameters that the data do not.")
    return replace(longer, pilot=task.pilot)


def _is_pseudo_row(before: pd.Index, after: pd.Index) -> np.ndarray:
    """Which rows of the longer table are pseudo-rows. They come last within each site."""
    has_sites = before.names[0] == "site" and before.nlevels == 2
    is_pseudo = ~after.isin(before) if has_sites else np.arange(len(after)) >= len(before)
    if not is_pseudo.any():
        raise DataError("base has no rows.")
    return is_pseudo


def _check_and_widen(
    task: Task, scheme: Scheme, theta: np.ndarray, solver: Solver
) -> tuple[np.ndarray, np.ndarray | None]:
    """Say where the draws' spread would mislead, and widen it where that helps.

    Returns:
        The draws, and the one minimum around which they lie, if there is one.
    """
    hessian, mode, has_rivals = None, None, False
    if isinstance(solver, Simplex):
        centre = np.median(theta, axis=0)
        _check_variation(task, theta, solver.programme.root)
    else:
        assert isinstance(solver, QuasiNewton)
        objective, centre = solver.objective, solver.objective.centre
        if scheme.penalty:
            _check_prior_share(task, objective)
        has_rivals = 0.005 < _check_other_minima(task, solver, theta) < 0.995
        theta = _with_random_smooths(task, objective, theta)
        _check_variation(task, theta, objective.root)
        if task.loss.smooth and (objective.smooth or scheme.penalty):
            whiten = np.linalg.inv(objective.root)
            hessian = whiten.T @ whiten / (objective.target.gain * task.objective.rate)
        if not (has_rivals or scheme.concentration):
            mode = centre
    is_regular = not (has_rivals or scheme.concentration or scheme.penalty == "random")
    problem = task.problem
    widening = Widening(
        problem.units, problem.parameters.coordinates, task.run.record, scheme.widen, is_regular
    )
    theta = model_errors.widen_model_draws(
        task, theta, centre, hessian, widening, concentration=scheme.concentration
    )
    return theta, mode


def _with_random_smooths(task: Task, objective: WeightedObjective, theta: np.ndarray) -> np.ndarray:
    """Move each draw as if any smooths were penalised towards a random curve from their prior, and not towards 0.

    Weights alone would show nothing of the bias of smoothing. The moves have the penalty's part of the sandwich.
    """
    if task.objective.penalty is None:
        return theta
    whiten = np.linalg.inv(objective.root)
    minimiser = modes.Mode(
        objective.centre, 0.0, whiten.T @ whiten / (objective.target.gain * task.objective.rate)
    )
    curvature = task.objective.curvature(task.problem, minimiser, corrected=True)
    assert curvature.penalty is not None
    variances, axes = np.linalg.eigh(curvature.penalty.products)
    moves = (curvature.directions @ axes * np.sqrt(variances.clip(0))).T
    return theta + task.run.rng.standard_normal((len(theta), len(moves))) @ moves


def _check_variation(task: Task, theta: np.ndarray, root: np.ndarray) -> None:
    """Warn if the draws do not vary in some direction. `root` is the shape that they are expected to have."""
    if len(theta) < 2 * theta.shape[1] + 20:
        return
    z = np.linalg.solve(root, (theta - theta[0]).T)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(z)))
    flat_axes = axes[:, (variances < 1e-6 * np.median(variances)) | (theta.std(axis=0).max() < 1e-10)]
    if flat_axes.size:
        shares = np.sum(np.linalg.solve(root.T, flat_axes) ** 2, axis=1) * np.sum(root**2, axis=1)
        involved = np.flatnonzero(shares > 0.01 * shares.max())
        subject = (
            f"A combination of {task.names_of(involved)}" if involved.size > 1 else task.names_of(involved)
        )
        task.run.record.warn(
            f"{subject} is the same in every draw, so predictions that depend on it lack its uncertainty. That "
            "happens when a level has one row, when many values are tied, or when a penalty holds it at 0."
        )
    to_user = jacobian_to_user(task.problem, theta[0])
    to_user = to_user / np.linalg.norm(to_user, axis=1, keepdims=True)
    widths = half_width(theta @ to_user.T)
    relative_widths = widths / np.linalg.norm(to_user @ root, axis=1)
    is_pinned = (relative_widths < 1e-3 * relative_widths.max()) | (widths < 1e-10)
    names = np.array(task.problem.parameters.coordinates)
    task.run.record.withhold(names[is_pinned], "it is the same in nearly every draw")


def _check_prior_share(task: Task, objective: WeightedObjective) -> None:
    """Give no interval where the penalty, which hardly varies between draws, holds much of a parameter.

    With V the inverse of the whole curvature and P the prior's, the prior's share of a variance is (V P V)ᵢᵢ / Vᵢᵢ.
    """
    prior = objective.target.gain * modes.derivatives(task.objective.replace(rate=0.0), objective.centre)[2]
    covariance = objective.root @ objective.root.T
    shares = np.einsum("ij,ji->i", covariance @ prior, covariance) / np.diag(covariance)
    if task.problem.likelihood.may_separate and task.loss.smooth and not task.loss.bounded:
        without_prior = modes.find_mode(task.objective.replace(with_prior=0.0), objective.centre, steps=25)
        shares[propriety.separated_coordinates(task, without_prior)] = 1
    names, record = np.array(task.problem.parameters.coordinates), task.run.record
    reason = "the prior decides much of it, and a bootstrap varies only the rows"
    record.withhold(names[shares > _MAX_PRIOR_SHARE], reason)
    decided = np.flatnonzero(shares > 0.5)
    if decided.size:
        record.warn(
            f"The prior decides most of {task.names_of(decided)}. Bagged() keeps the prior's own uncertainty."
        )


def _check_other_minima(task: Task, solver: QuasiNewton, theta: np.ndarray) -> float:
    """Say how many draws lie at other minima than the first, and return that share."""
    share, record = solver.share_at_other_minima(theta), task.run.record
    record.choose(starts_per_draw=len(solver.minima) + solver.restarts)
    if task.loss.bounded and share > 0.005:
        record.warn(
            f"In {share:.0%} of the draws the lowest minimum is not the one reached from the robust start. The "
            "lowest may follow a group of outliers. Bootstrap(loss, restarts=0) stays with the robust one."
        )
    elif 0 < share < 1:
        record.note(
            "The loss has several minima, and each draw is the lowest that was found under its weights."
        )
    return share
