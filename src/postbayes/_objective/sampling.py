"""Draw from a Gibbs posterior with the cheapest engine that passes its own checks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import softmax

from postbayes._engines import convergence, independence, nuts, smc
from postbayes._engines.importance import Student
from postbayes._engines.modes import Mode
from postbayes._engines.target import CHAINS, Sample
from postbayes._errors import FitError, listing
from postbayes._objective import conjugate
from postbayes._objective.landscape import Landscape
from postbayes._objective.objective import Objective
from postbayes._objective.pilots import row_losses
from postbayes._objective.task import Task
from postbayes._objective.values import flattened, named_values

ENGINES = ("auto", "independence", "nuts", "smc")

_MOST_SMC_COORDINATES = 40


@dataclass(frozen=True)
class Draws:
    """An engine's sample on the user's scale, draws first and chain after chain, with its diagnostics."""

    sample: Sample
    values: dict[str, np.ndarray]
    diagnostics: pd.DataFrame

    @property
    def theta(self) -> np.ndarray:
        """The unconstrained draws, in the order of `values`."""
        return self.sample.theta.reshape(-1, self.sample.theta.shape[2])

    @cached_property
    def least_ess(self) -> float:
        """The smallest bulk or tail effective sample size; 0 if nothing moved."""
        sizes = np.array([self.diagnostics[name].to_numpy() for name in ("ess_bulk", "ess_tail")])
        return 0.0 if np.isnan(sizes).all() else float(np.nanmin(sizes))

    @cached_property
    def worst_r_hat(self) -> float:
        """The largest R-hat; infinite if nothing moved."""
        r_hats = self.diagnostics["r_hat"].to_numpy()
        return np.inf if np.isnan(r_hats).all() else float(np.nanmax(r_hats))

    @property
    def has_failed(self) -> bool:
        """Whether the draws are unusable."""
        return self.worst_r_hat > 1.05 or self.least_ess < 100

    def mixes_well(self, r_hat: float) -> bool:
        """Whether the chains are efficient for their length. Short ones have a larger R-hat by chance alone."""
        count = len(self.theta)
        return self.least_ess >= 0.2 * count and self.worst_r_hat <= max(r_hat, 1 + 20 / count)


def draw(task: Task, objective: Objective, landscape: Landscape, start: np.ndarray, count: int) -> Draws:
    """Take the cheapest engine that suits the landscape and mixes well, or else the one that the user chose."""
    run, peaks, each = task.run, landscape.peaks, chain_length(count)
    is_auto, has_several = run.engine == "auto", len(peaks) > 1 or landscape.plateau is not None
    if (run.engine == "independence" and not peaks) or (run.engine == "smc" and not (peaks or has_several)):
        raise FitError(
            f'The engine "{run.engine}" needs a mode, and this posterior has no useful one. Use "nuts".'
        )

    if is_auto and (sample := conjugate.sample(task, objective, each)):
        return diagnosed(task, sample)
    objective = objective.without_idle_parts()
    if run.engine == "smc" or (is_auto and has_several and start.size <= _MOST_SMC_COORDINATES):
        if len(peaks) > 1:
            run.record.note(f"The posterior has {len(peaks)} modes or more, and the draws weigh them all.")
        return diagnosed(task, smc.sample(objective, _mixture(landscape), each, run.rng, run.progress))
    if has_several:
        remedy = ", and there are too many parameters for SMC." if is_auto else '. Use "smc".'
        run.record.warn(f"The posterior has mass in separate regions, which this engine cannot weigh{remedy}")

    if run.engine == "independence" or (is_auto and peaks and not has_several):
        sample = independence.sample(objective, peaks[0], each, run.rng, run.progress, insist=not is_auto)
        if sample and ((found := diagnosed(task, sample)).mixes_well(1.01) or not is_auto):
            return found
        # The gradients of a simulated loss are so dear that a slow chain is still the cheaper one.
        if sample and task.noise is not None and not (found := diagnosed(task, sample)).has_failed:
            return found

    def by_nuts(around: list[Mode]) -> Draws:
        starts = _chain_starts(task, objective, around, start)
        covariance = around[0].root @ around[0].root.T if around else None
        return diagnosed(task, nuts.sample(objective, starts, covariance, each, run.rng, run.progress))

    found = by_nuts(peaks)
    if len(peaks) == 1 and found.has_failed and not found.mixes_well(1.05):
        # The mode may be the neck of a funnel, which is the worst place to start.
        return max(found, by_nuts([]), key=lambda draws: draws.least_ess)
    return found


def chain_length(count: int) -> int:
    """How many draws each chain takes, for so many in all."""
    return max(8, -(-count // CHAINS))


def report(task: Task, draws: Draws) -> None:
    """Record the engine, and warn if it did not converge."""
    record, table, enough = task.run.record, draws.diagnostics, task.run.enough
    fair, good = 1 + 8 / enough, 1 + 4 / enough
    record.choose(engine=draws.sample.engine, chains=CHAINS, sampler=draws.sample.statistics)
    for doubt in draws.sample.doubts:
        record.warn(doubt)
    stuck = np.flatnonzero((np.ptp(draws.sample.theta, axis=1) == 0).any(axis=0))
    if stuck.size:
        record.warn(
            f"The sampler failed: a chain never moved in {task.names(stuck)}. Do not use these draws."
        )
    elif draws.least_ess < enough or draws.worst_r_hat > fair:
        slow = table.query(
            f"r_hat > {fair} or ess_bulk < {enough} or ess_tail < {enough}", engine="python"
        ).index
        finding, advice = "The sampler mixed slowly", "Ask for more draws."
        if draws.mixes_well(fair):
            finding = "There are too few draws"
        elif draws.has_failed:
            finding = "The sampler did not converge"
            advice = "Do not rely on these draws: the posterior may have several modes, or be improper."
        record.warn(
            f"{finding} for {listing(slow, 4)}: the smallest effective sample size is {draws.least_ess:.0f} "
            f"({enough} is needed) and the largest R-hat {draws.worst_r_hat:.3f}. {advice}"
        )
    elif draws.worst_r_hat > good:
        record.note(
            f"The largest R-hat is {draws.worst_r_hat:.3f}; more draws would bring it below {good:g}."
        )


def _mixture(landscape: Landscape) -> smc.Mixture:
    """A component on each mode, and one on the plateau. Light ones get more than their share."""
    peaks = landscape.peaks
    components = [Student(peak.theta, 1.2 * peak.root, 5.0) for peak in peaks]
    shares = softmax([peak.log_mass for peak in peaks]) + 0.5 / len(peaks) if peaks else np.zeros(0)
    if landscape.plateau is not None:
        components, shares = [*components, landscape.plateau], np.append(shares, 0.4)
    return smc.Mixture(components, shares / shares.sum())


def _chain_starts(task: Task, objective: Objective, peaks: list[Mode], start: np.ndarray) -> np.ndarray:
    """Dispersed starts, drawn in towards their centres until the posterior is defined at each."""
    noise = task.run.rng.standard_normal((CHAINS, start.size))
    if peaks:
        mine = [peaks[chain % len(peaks)] for chain in range(CHAINS)]
        centres = np.array([peak.theta for peak in mine])
        offsets = np.array([peak.root @ each for peak, each in zip(mine, noise, strict=True)])
    else:
        centres, offsets = np.tile(start, (CHAINS, 1)), noise * (0.2 if task.loss.bounded else 0.5)
    for _ in range(20):
        heights = [row_losses(objective, each)[1] for each in centres + offsets]
        if (fine := np.isfinite(heights)).all():
            return centres + offsets
        offsets[~fine] /= 4
    raise FitError("The posterior is not finite anywhere near its start.")


def diagnosed(task: Task, sample: Sample) -> Draws:
    """A sample on the user's scale, with its diagnostics."""
    chains, length, size = sample.theta.shape
    values = named_values(task.problem, sample.theta.reshape(-1, size))
    names, matrix = flattened(values, task.problem.parameters.labels)
    result = convergence.diagnose(matrix.reshape(chains, length, -1))
    return Draws(
        sample,
        values,
        pd.DataFrame(np.column_stack(result), index=pd.Index(names), columns=pd.Index(result._fields)),
    )
