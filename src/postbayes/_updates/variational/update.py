"""Generalised variational inference: the user chooses the loss, the divergence and the family."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective import propriety
from postbayes._objective.rates.base import Rate
from postbayes._objective.task import Task, prepare, refuse_unassigned
from postbayes._updates.base import (
    Fitted,
    Need,
    Outcome,
    Requirements,
    Update,
    describe_mixture,
    outcome_of,
    update_text,
)
from postbayes._updates.variational import quality
from postbayes._updates.variational.guides import GUIDES
from postbayes._updates.variational.rate import checked_rate, resolved_rate
from postbayes._updates.variational.search import Found, Settings, check_suits, completed, search
from postbayes._validation import choice, flag, whole_number
from postbayes.divergences._base import Divergence
from postbayes.divergences._builtin import KL
from postbayes.losses._base import Loss
from postbayes.losses._density import Log


@dataclass(frozen=True, repr=False)
class Variational(Update):
    r"""The Gaussian $q$ that minimises $E_q[\sum_i \ell_i(\theta)] + D(q, \pi) / \lambda$.

    It is Gaussian in the unconstrained parameters. With the defaults this is ordinary variational inference.
    There is no step size to set.

    Attributes:
        loss: One of `losses`, or a subclass of `losses.Loss`.
        divergence: One of `divergences`, or a subclass of `divergences.Divergence`.
        rate: $\lambda$: a number, or a rule from `rates` that gives one. By default it is 1 for the log loss
            and the trace rate for others.
        guide: `full-rank` has every correlation, and is the default up to 200 parameters. `mean-field` has none,
            and so may give intervals that are too narrow. `low-rank` has those along `rank` directions. By
            default a larger model gets a mean-field search with the correlations of the posterior's curvature,
            or else no intervals where those would be too narrow.
        predictive: Score each row by the log density of the mixture over $q$. The spread then stays wide
            where the model cannot fit the rows, and is no credible interval.
        rank: For a low-rank guide; by default 5.
        batch: How many rows each step reads, for a formula or a `Network`. By default a network reads 128.
        steps: The most steps to take. By default the search goes on until it settles. A network
            often predicts better if it is stopped sooner.

    Examples:
        >>> from postbayes import divergences, losses
        >>> Variational(losses.Beta(), divergences.Renyi(0.5), guide="full-rank")
        Variational(Beta(0.25), Renyi(0.5), guide='full-rank')

    References:
        Knoblauch, Jewson and Damoulas (2022); for `predictive`, Jankowiak, Pleiss and Gardner (2020).
    """

    loss: Loss = field(default_factory=Log)
    divergence: Divergence = field(default_factory=KL)
    _: KW_ONLY
    rate: float | Rate | None = None
    guide: Literal["mean-field", "low-rank", "full-rank"] | None = None
    predictive: bool = False
    rank: int | None = None
    batch: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.loss, Divergence):
            raise ModelError(f"The loss comes first. Use Variational(divergence=divergences.{self.loss!r}).")
        object.__setattr__(self, "rate", checked_rate("Variational", self.loss, self.rate))
        if not isinstance(self.divergence, Divergence):
            hint = " Add the brackets." * isinstance(self.divergence, type)
            hint += " That is a loss, not a member of pb.divergences." * isinstance(self.divergence, Loss)
            raise ModelError(
                f"Variational needs a divergence such as divergences.Renyi(0.5), not {self.divergence!r}.{hint}"
            )
        if self.guide is not None:
            choice("guide", self.guide, GUIDES)
        for name in ("rank", "batch", "steps"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number("Variational", name, value, 1))
        if self.rank is not None and self.guide != "low-rank":
            raise ModelError('rank is for guide="low-rank".')
        object.__setattr__(self, "predictive", flag("Variational", "predictive", self.predictive))
        if self.predictive and not self.loss._is_log_loss:
            raise ModelError(
                f"predictive=True scores the mixture's log density, so it cannot take {self.loss!r}. "
                "Use the log loss, or Flow(losses.MMD(), predictive=True) to resist outliers."
            )
        if self.predictive and isinstance(self.rate, Rate):
            raise ModelError(
                "Rules for the rate calibrate a Gibbs posterior. With predictive=True give a number."
            )

    def __repr__(self) -> str:
        return update_text(self)

    def _requires(self) -> Requirements:
        needs = (Need(Capability.PARAMETERS, repr(self)), Need.of_loss(self.loss))
        return Requirements(needs, without_sampler="Variational")

    def _run(self, problem: Problem, run: Run) -> Outcome:
        divergence = self.divergence._simplest()
        self._check_problem(problem, divergence)
        run.progress.stage("Finding a start")
        task = prepare(problem, self.loss, run, rate=self.rate if isinstance(self.rate, float) else None)
        settings = Settings(self.guide, self.rank, self.predictive, self.batch, self.steps)
        check_suits(task, settings)
        if not problem.parameters.opaque:
            propriety.check_start(task, task.pilot.start)
            propriety.check_integrals(task, task.pilot.start[None])
            propriety.check_separation(task, task.pilot.start)
        rate = resolved_rate(task, self.rate)

        found = completed(task, search(task, divergence, rate, settings))
        run.progress.stage("Checking")
        q = found.solution.q
        theta = q.at(run.rng.standard_normal((run.draws, q.width)))
        self._describe(task, found, rate)
        quality.judge(task, found)
        if not problem.parameters.opaque:
            propriety.check_integrals(task, q.mean[None])
            propriety.check_spikes(task, q.mean)

        mode = found.peak and found.peak.theta
        fitted = Fitted(task, task.objective.replace(rate=rate), theta, mode, is_gibbs=False)
        return outcome_of(fitted, theta[:64] if mode is None else mode[None])

    def _check_problem(self, problem: Problem, divergence: Divergence) -> None:

        is_plain = self.loss._is_log_loss and isinstance(divergence, KL) and not self.predictive
        if not (is_plain and self.rate in (None, 1)):
            refuse_unassigned(problem)

    def _describe(self, task: Task, found: Found, rate: float) -> None:
        record, solution = task.run.record, found.solution
        record.choose(
            engine=f"a {found.guide} Gaussian ({solution.details['optimiser']})",
            objective=solution.value / rate,
            search=solution.details,
        )
        if self.predictive:
            describe_mixture(record)
