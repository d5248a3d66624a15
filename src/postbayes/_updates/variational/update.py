"""The `Variational` update: it chooses the guide, its start, the batches and the optimiser, and runs the search."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import jax
import numpy as np
from jax import Array

from postbayes._engines.modes import Mode
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import ModelError
from postbayes._models.minibatches import Minibatches, can_take_rows
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective import propriety
from postbayes._objective.mixed.smoothness import with_mixed_smoothness
from postbayes._objective.objective import Objective, has_useful_mode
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
from postbayes._updates.scalar_rate import check_rate, resolve_rate
from postbayes._updates.variational.criterion import FAMILIES, Criterion, Guide
from postbayes._updates.variational.diagnostics import Diagnostics
from postbayes._updates.variational.optimisers import Solution, StochasticSearch, minimise_by_lbfgs
from postbayes._updates.variational.priors import LogPrior, prior_for
from postbayes._validation import choice, flag, whole_number
from postbayes.divergences._base import Divergence
from postbayes.divergences._builtin import KL
from postbayes.divergences._densities import Density, Gaussian
from postbayes.losses._base import Loss
from postbayes.losses._density import Log

_MAX_LBFGS_COORDINATES = 200
_MAX_DENSE_COORDINATES = 2000
_NETWORK_BATCH = 128
_LARGE_TABLE_BATCH = 512
_LARGE_TABLE_ROWS = 20_000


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
        object.__setattr__(self, "rate", check_rate("Variational", self.loss, self.rate))
        if not isinstance(self.divergence, Divergence):
            hint = " Add the brackets." if isinstance(self.divergence, type) else ""
            if isinstance(self.divergence, Loss):
                hint = " That is a loss, not a member of pb.divergences."
            raise ModelError(
                f"Variational needs a divergence such as divergences.Renyi(0.5), not {self.divergence!r}.{hint}"
            )
        if self.guide is not None:
            choice("guide", self.guide, FAMILIES)
        for name in ("rank", "batch", "steps"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number("Variational", name, getattr(self, name), 1))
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

    @property
    def _takes_frailty(self) -> bool:
        return self.loss._is_log_loss and not isinstance(self.rate, Rate)

    def _requires(self) -> Requirements:
        needs = (Need(Capability.PARAMETERS, repr(self)), Need.of_loss(self.loss))
        return Requirements(needs, without_sampler="Variational")

    def _run(self, problem: Problem, run: Run) -> Outcome:
        divergence, is_network = self.divergence._simplify(), bool(problem.parameters.opaque)
        is_bayes = self.loss._is_log_loss and self.rate in (None, 1) and divergence._targets_gibbs
        if self.predictive or not is_bayes:
            refuse_unassigned(problem)
        run.progress.stage("Finding a start")
        rate = self.rate if isinstance(self.rate, float) else None
        if self.loss._is_log_loss and not isinstance(self.rate, Rate):
            rate = rate or 1.0
            problem = with_mixed_smoothness(problem, run, rate)
        task = prepare(problem, self.loss, run, rate=rate)
        self._check_settings(task)
        if self.predictive:
            problem.refuse_partial("predictive=True")
        if not is_network:
            propriety.check_start(task, task.pilot.start)
            propriety.check_integrals(task, task.pilot.start[None])
            propriety.check_separation(task, task.pilot.start)
        objective = task.objective.replace(rate=resolve_rate(task, self.rate))

        criterion, solution, mode = self._search(task, objective, divergence)
        run.progress.stage("Checking")
        q = solution.q
        theta = q.transform_noise(run.rng.standard_normal((run.draws, q.noise_size)))
        if self.predictive:
            describe_mixture(run.record)
        Diagnostics(task, criterion, solution, mode, self.guide is None, self.steps is not None).run()
        if not is_network:
            propriety.check_integrals(task, q.mean[None])
            propriety.check_spikes(task, q.mean)
        fitted = Fitted(task, objective, theta, None if mode is None else mode.theta, is_gibbs=False)
        return outcome_of(fitted, theta[:64] if mode is None else mode.theta[None])

    def _check_settings(self, task: Task) -> None:
        """Refuse settings that this model cannot honour."""
        size = task.problem.model.size
        if self.guide == "full-rank" and size > _MAX_DENSE_COORDINATES:
            raise ModelError(
                f'A full-rank guide over {size:,} parameters is too large. Use guide="low-rank".'
            )
        if self.rank is not None and self.rank > size:
            raise ModelError(f'rank={self.rank} is more than the {size} parameters. Use guide="full-rank".')
        if self.batch is not None and not _can_batch(task):
            raise ModelError(
                "batch needs a formula or a Network, and a loss that scores each row's distribution by itself. "
                "Otherwise nothing says which arrays run over the rows. Leave it out, and every step reads them all."
            )

    def _search(
        self, task: Task, objective: Objective, divergence: Divergence
    ) -> tuple[Criterion, Solution, Mode | None]:
        """Set up the criterion and minimise it. Also gives the Gibbs posterior's mode, if it has a useful one."""
        problem, run = task.problem, task.run
        is_small = problem.model.size <= _MAX_LBFGS_COORDINATES and not problem.parameters.opaque
        batch = self._choose_batch(task, is_small)
        uses_lbfgs = is_small and batch is None
        if uses_lbfgs and divergence._targets_gibbs:
            # Over balanced draws the mean of a Gaussian log prior is exact already, so KL need not look for one.
            prior = Density(LogPrior(problem.model))
        else:
            prior = prior_for(task, divergence)
        mode = task.find_mode(objective, task.pilot.start) if has_useful_mode(problem) else None
        if mode is not None and not mode.is_maximum:
            mode = None

        can_be_full_rank = is_small and divergence._takes_correlations(prior)
        family = self.guide or ("full-rank" if can_be_full_rank else "mean-field")
        rank = self.rank or min(5, problem.model.size)
        guide = _narrow_guide(task, family, rank) if mode is None else Guide.at_mode(family, rank, mode)
        divergence = divergence._bind(prior, guide.start)
        criterion = Criterion(
            objective.replace(adjustment=None, fence=None), divergence, prior, self.predictive
        )
        if batch is not None and mode is not None:
            criterion = criterion.with_control_variate(mode.theta)
        if uses_lbfgs:
            solution = minimise_by_lbfgs(criterion, guide, run, problem.count, self.steps or 10_000)
        else:
            solution = self._minimise_by_adam(task, criterion, guide, batch)

        run.record.choose(divergence=repr(divergence), guide=family)
        if family == "low-rank":
            run.record.choose(rank=rank)
        engine = f"a {family} Gaussian ({solution.details['optimiser']})"
        run.record.choose(engine=engine, objective=solution.value / objective.rate, search=solution.details)
        is_forced_mean_field = self.guide is None and family == "mean-field"
        if is_forced_mean_field and criterion.targets_gibbs and not problem.parameters.opaque:
            solution = replace(solution, q=_add_correlations(task, criterion.objective, solution.q))
        return criterion, solution, mode

    def _choose_batch(self, task: Task, is_small: bool) -> int | None:
        """The user's size of batch, or else one for a network or for a large table that L-BFGS cannot take."""
        problem, batch = task.problem, self.batch
        if batch is None and _can_batch(task):
            suits_batches = self.predictive or not (is_small or problem.has_latent_values)
            if problem.parameters.opaque:
                batch = _NETWORK_BATCH
            elif problem.count > _LARGE_TABLE_ROWS and suits_batches:
                batch = _LARGE_TABLE_BATCH
        return batch if batch is not None and batch < problem.count else None

    def _minimise_by_adam(
        self, task: Task, criterion: Criterion, guide: Guide, batch: int | None
    ) -> Solution:
        problem = task.problem
        if problem.parameters.opaque:
            pairs, tolerance = 1, max(problem.model.size / 500, 1)
        else:
            pairs, tolerance = 4, problem.model.size / 1000
        if self.predictive:
            pairs = 16
        if guide.start.factor is not None:
            # Adam jitters every entry alike, so those of a factor move less, the more of them add up in one variance.
            guide = replace(guide, factor_gain=guide.start.factor.shape[1] ** -0.5)
        batches = None if batch is None else Minibatches.of(problem, batch)
        search = StochasticSearch(criterion, guide, pairs, batches, self.steps or 50_000)
        return search.minimise(task.run, tolerance)


def _can_batch(task: Task) -> bool:
    return can_take_rows(task.problem.model) and bool(task.objective.scorer.site_losses)


def _narrow_guide(task: Task, family: str, rank: int) -> Guide:
    """The start where there is no mode. A network's is sized by its first weights, and moved by the seed."""
    start, rng = task.pilot.start, task.run.rng
    if not task.problem.parameters.opaque:
        return Guide.at_point(family, rank, start, sd=0.1, step=1.0, rng=rng)
    typical_weight = float(np.clip(np.sqrt(np.mean(start**2)), 0.01, 0.4))
    mean = start + typical_weight / 4 * rng.standard_normal(start.size)
    guide = Guide.at_point(family, rank, mean, sd=typical_weight / 16, step=2 * typical_weight, rng=rng)
    # Sds that grow before the weights have learnt anything drown the hidden units, which then stay unused.
    return replace(guide, log_sd_gain=0.2)


def _add_correlations(task: Task, objective: Objective, q: Gaussian) -> Gaussian:
    """Give a mean-field Gaussian the correlations of the posterior's curvature, unless it is too large or not concave.

    Under KL, a mean-field fit to a Gaussian posterior has the right mean m and the right diagonal of the precision
    matrix. Adding the rest of that matrix makes it exact. It comes from secants of the gradient g that are one sd s
    long, in units of those sds: Pᵢⱼ = sᵢ (gᵢ(m − sⱼ eⱼ) − gᵢ(m + sⱼ eⱼ)) / 2.
    """
    if q.scale is None or q.mean.size > _MAX_DENSE_COORDINATES:
        return q
    points = q.mean + np.vstack([-np.diag(q.scale), np.diag(q.scale)])
    size = block_size(objective.cost, 2**18, 64)
    below, above = np.split(in_blocks(lambda block: _gradients(objective, block), points, size), 2)
    secants = (below - above) * q.scale / 2
    diagonal = np.diag(secants)
    if not (np.isfinite(secants).all() and (diagonal > 0).all()):
        return q
    # Only the correlations are taken from the secants, so that the conditional sds stay the guide's.
    precision = (secants + secants.T) / 2 / np.sqrt(np.outer(diagonal, diagonal))
    try:
        root = np.linalg.cholesky(np.linalg.inv(precision))
    except np.linalg.LinAlgError:
        return q
    task.run.record.note(
        f"A full-rank search over {q.mean.size:,} parameters would be slow, so the means and conditional sds are "
        "a mean-field guide's, and the correlations are those of the posterior's curvature."
    )
    return Gaussian(q.mean, None, q.scale[:, None] * root)


@compiled
def _gradients(objective: Objective, points: Array) -> Array:
    return jax.vmap(jax.grad(objective))(points)
