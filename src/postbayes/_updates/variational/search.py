"""Choose where to start, which rows each step reads, and which optimiser to use."""

from dataclasses import dataclass, replace

import numpy as np

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._errors import ModelError
from postbayes._models import minibatches
from postbayes._objective.objective import has_useful_mode
from postbayes._objective.task import Task
from postbayes._updates.variational import correlations, fixed_draws, guides, priors, stochastic
from postbayes._updates.variational.criterion import Criterion, Solution
from postbayes._updates.variational.guides import Frame
from postbayes.divergences._base import Divergence
from postbayes.divergences._builtin import KL

_MOST_FULL_RANK = 2000
_NETWORK_BATCH = 128
_PACE = 0.2
_LARGE_BATCH = 512
_MOST_MIXTURE_ROWS = 20_000


@dataclass(frozen=True)
class Settings:
    """The arguments of `Variational` that shape the search."""

    guide: str | None
    rank: int | None
    predictive: bool
    batch: int | None
    steps: int | None


@dataclass(frozen=True)
class Found:
    """A finished search, with the family that it searched, and the Gibbs posterior's peak if it has one."""

    settings: Settings
    guide: str
    criterion: Criterion
    solution: Solution
    peak: Mode | None


def check_suits(task: Task, settings: Settings) -> None:
    """Refuse settings that this model cannot honour."""
    size = task.problem.model.size
    if settings.guide == "full-rank" and size > _MOST_FULL_RANK:
        raise ModelError(f'A full-rank guide over {size:,} parameters is too large. Use guide="low-rank".')
    if settings.rank is not None and settings.rank > size:
        raise ModelError(f'rank={settings.rank} is more than the {size} parameters. Use guide="full-rank".')
    if settings.batch is not None and not _can_batch(task):
        raise ModelError(
            "batch needs a formula or a Network, and a loss that scores each row's distribution by itself. "
            "Otherwise nothing says which arrays run over the rows. Leave it out, and every step reads them all."
        )


def search(task: Task, divergence: Divergence, rate: float, settings: Settings) -> Found:
    """Minimise rate × loss(q) + divergence(q, prior)."""
    problem, run = task.problem, task.run
    size, objective = problem.model.size, task.objective.replace(rate=rate)
    is_modest = size <= fixed_draws.MOST_COORDINATES and not problem.parameters.opaque
    batch = _batch(task, settings, is_modest)
    is_fixed = is_modest and batch is None
    # Over balanced draws the mean of a Gaussian log prior is exact already, so KL need not look for one.
    prior = (
        priors.density(task)
        if is_fixed and isinstance(divergence, KL)
        else priors.prior_for(task, divergence)
    )
    peak = task.find_mode(objective, task.pilot.start) if has_useful_mode(problem) else None
    peak = peak if peak is not None and peak.is_maximum else None
    rank = settings.rank or min(5, size)
    is_full_rank_affordable = is_modest and divergence._takes_correlations(prior)
    guide = settings.guide or ("full-rank" if is_full_rank_affordable else "mean-field")
    frame = _without_peak(task, guide, rank) if peak is None else guides.at_peak(guide, rank, peak)

    divergence = divergence._bind(prior, frame.start)
    criterion = Criterion(objective.replace(warp=None, fence=None), divergence, prior, settings.predictive)
    if is_fixed:
        solution = fixed_draws.minimise(criterion, frame, run, problem.count, settings.steps or 10_000)
    else:
        if batch is not None and peak is not None:
            criterion = criterion.anchored(peak.theta)
        pairs = 16 if settings.predictive else 1 if problem.parameters.opaque else 4
        batches = None if batch is None else minibatches.Minibatches.of(problem, batch)
        stepper = stochastic.Stepper(criterion, _calmed(frame), pairs, batches, settings.steps or 50_000)
        tolerance = max(size / 500, 1) if problem.parameters.opaque else size / 1000
        solution = stochastic.minimise(stepper, run, tolerance)
    run.record.choose(divergence=repr(divergence), guide=guide)
    if guide == "low-rank":
        run.record.choose(rank=rank)
    return Found(settings, guide, criterion, solution, peak)


def completed(task: Task, found: Found) -> Found:
    """The fit with the curvature's correlations, if it is mean-field only because full rank cost too much."""
    criterion = found.criterion
    aims_at_gibbs = isinstance(criterion.divergence, KL) and not criterion.predictive
    if (
        found.settings.guide
        or found.guide != "mean-field"
        or task.problem.parameters.opaque
        or not aims_at_gibbs
    ):
        return found
    q = correlations.with_correlations(found.solution.q, criterion.objective)
    if q is None:
        return found
    task.run.record.note(
        f"A full-rank search over {q.mean.size:,} parameters would be slow, so the means and conditional sds are "
        "a mean-field guide's, and the correlations are those of the posterior's curvature."
    )
    return replace(found, solution=replace(found.solution, q=q))


def peak_near(task: Task, found: Found) -> Mode | None:
    """The Gibbs posterior's peak or, failing that, its curvature at the guide's mean, if that is a peak's."""
    problem, mean = task.problem, found.solution.q.mean
    if (
        found.peak is not None
        or problem.parameters.opaque
        or not task.loss.smooth
        or mean.size > modes.MOST_COORDINATES
    ):
        return found.peak
    height, _, curvature = modes.derivatives(
        task.objective.replace(rate=found.criterion.objective.rate), mean
    )
    return there if np.isfinite(height) and (there := Mode(mean, height, curvature)).is_maximum else None


def _without_peak(task: Task, guide: str, rank: int) -> Frame:
    """A narrow start. A network's is sized by its first weights, and the seed has a say in where it lies."""
    start, rng = task.pilot.start, task.run.rng
    if not task.problem.parameters.opaque:
        return guides.at_point(guide, rank, start, 0.1, 1.0, rng)
    size = float(np.clip(np.sqrt(np.mean(start**2)), 0.01, 0.4))
    frame = guides.at_point(
        guide, rank, start + size / 4 * rng.standard_normal(start.size), size / 16, 2 * size, rng
    )
    # Sds that grow before the weights have learnt anything drown the hidden units, which then stay unused.
    return replace(frame, pace=_PACE)


def _can_batch(task: Task) -> bool:
    return minibatches.can_take_rows(task.problem.model) and bool(task.objective.scorer.site_losses)


def _batch(task: Task, settings: Settings, is_modest: bool) -> int | None:
    """The user's size, or else one for a network or for a large table that L-BFGS cannot take."""
    problem, batch = task.problem, settings.batch
    if batch is None and _can_batch(task):
        if problem.parameters.opaque:
            batch = _NETWORK_BATCH
        elif problem.count > _MOST_MIXTURE_ROWS and (settings.predictive or not is_modest):
            batch = None if problem.has_latent_values and not settings.predictive else _LARGE_BATCH
    return batch if batch is not None and batch < problem.count else None


def _calmed(frame: Frame) -> Frame:
    """Adam jitters every entry alike, so those of a factor move less, the more of them add up in one variance."""
    factor = frame.start.factor
    return frame if factor is None else replace(frame, gain=factor.shape[1] ** -0.5)
