"""Draw from a Gibbs posterior with the cheapest engine that passes its own checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from postbayes._engines import convergence, independence, nuts, smc
from postbayes._engines.proposals import Student
from postbayes._engines.target import CHAINS, Sample, log_densities
from postbayes._errors import FitError, listing
from postbayes._gibbs import conjugate
from postbayes._gibbs.landscape import Landscape
from postbayes._gibbs.objective import Objective
from postbayes._gibbs.pilots import row_losses
from postbayes._gibbs.task import Task
from postbayes._gibbs.values import flattened, named_values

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

    @property
    def least_ess(self) -> float:
        """The smallest bulk or tail effective sample size; 0 if nothing moved."""
        sizes = self.diagnostics[["ess_bulk", "ess_tail"]].to_numpy()
        return 0.0 if np.isnan(sizes).all() else float(np.nanmin(sizes))

    @property
    def worst_r_hat(self) -> float:
        """The largest R-hat; infinite if nothing moved."""
        r_hats = self.diagnostics["r_hat"].to_numpy()
        return np.inf if np.isnan(r_hats).all() else float(np.nanmax(r_hats))


def draw(task: Task, objective: Objective, landscape: Landscape, start: np.ndarray, count: int) -> Draws:
    """Try the engines that suit the landscape in turn, until one mixes well."""
    found = None
    for engine in _engines(task, objective, landscape, start, max(8, -(-count // CHAINS))):
        if (sample := engine()) is None:
            continue
        found = _diagnosed(task, sample)
        if found.least_ess >= 0.2 * count and found.worst_r_hat <= _r_hat_limit(count, 1.01):
            break
    assert found is not None
    return found


def report(task: Task, draws: Draws) -> None:
    """Record the engine, and warn if it did not converge."""
    record, table, count = task.run.record, draws.diagnostics, len(draws.theta)
    record.choose(engine=draws.sample.engine, chains=CHAINS, sampler=draws.sample.statistics)
    for doubt in draws.sample.doubts:
        record.warn(doubt)
    if stuck := np.flatnonzero((np.ptp(draws.sample.theta, axis=1) == 0).any(axis=0)).tolist():
        record.warn(
            f"The sampler failed: a chain never moved in {task.names(np.array(stuck))}. Do not use these draws."
        )
        return
    slow = table.index[(table["r_hat"] > 1.02) | (table["ess_bulk"] < 400) | (table["ess_tail"] < 400)]
    if len(slow):
        failed = draws.worst_r_hat > 1.05 or draws.least_ess < 100
        too_few = draws.least_ess >= 0.2 * count and draws.worst_r_hat <= _r_hat_limit(count, 1.02)
        record.warn(
            f"{'There are too few draws' if too_few else 'The sampler did not converge' if failed else 'The sampler mixed slowly'} "
            f"for {listing(slow, 4)}: the smallest effective sample size is {draws.least_ess:.0f} (400 is "
            f"needed) and the largest R-hat {draws.worst_r_hat:.3f}. "
            + (
                "Ask for more draws."
                if too_few or not failed
                else "Do not rely on these draws: the posterior may have several modes, or be improper."
            )
        )
    elif draws.worst_r_hat > 1.01:
        record.note(f"The largest R-hat is {draws.worst_r_hat:.3f}; more draws would bring it below 1.01.")


def _r_hat_limit(count: int, limit: float) -> float:
    """Short sound chains have a larger R-hat by chance alone."""
    return max(limit, 1 + 20 / count)


def _engines(
    task: Task, objective: Objective, landscape: Landscape, start: np.ndarray, draws: int
) -> Iterator[Callable[[], Sample | None]]:
    run, peaks = task.run, landscape.peaks
    if run.engine == "auto":
        yield lambda: conjugate.sample(task, objective, draws)
    components = [Student(peak.theta, 1.2 * peak.root, 5.0) for peak in peaks]
    shares = softmax([peak.log_mass for peak in peaks]) + 0.5 / len(peaks) if peaks else np.zeros(0)
    if landscape.plateau is not None:
        components, shares = [*components, landscape.plateau], np.append(shares, 0.4)
    has_several = len(components) > 1 or (bool(components) and not peaks)

    if run.engine in ("independence", "smc") and not (components if run.engine == "smc" else peaks):
        raise FitError(
            f'The engine "{run.engine}" needs a mode, and this posterior has no useful one. Use "nuts".'
        )
    if run.engine == "smc" or (run.engine == "auto" and has_several and start.size <= _MOST_SMC_COORDINATES):
        if len(peaks) > 1:
            run.record.note(f"The posterior has {len(peaks)} modes or more, and the draws weigh them all.")
        yield lambda: smc.sample(
            objective, smc.Mixture(components, shares / shares.sum()), draws, run.rng, run.progress
        )
        return
    if has_several:
        run.record.warn(
            "The posterior has mass in several separate regions, which this engine cannot weigh against each "
            + (
                "other, and there are too many parameters for SMC."
                if run.engine == "auto"
                else 'other. Use "smc".'
            )
        )
    if run.engine == "independence" or (run.engine == "auto" and len(components) == 1):
        insist = run.engine != "auto"
        yield lambda: independence.sample(objective, peaks[0], draws, run.rng, run.progress, insist=insist)
    if run.engine in ("auto", "nuts"):
        covariance = peaks[0].root @ peaks[0].root.T if peaks else None
        yield lambda: nuts.sample(
            objective,
            _chain_starts(task, objective, landscape, start),
            covariance,
            draws,
            run.rng,
            run.progress,
        )


def _chain_starts(task: Task, objective: Objective, landscape: Landscape, start: np.ndarray) -> np.ndarray:
    """Dispersed starts, drawn in towards their centres until the posterior is defined at each."""
    peaks, noise = landscape.peaks, task.run.rng.standard_normal((CHAINS, start.size))
    if peaks:
        mine = [peaks[chain % len(peaks)] for chain in range(CHAINS)]
        centres = np.array([peak.theta for peak in mine])
        offsets = np.array([peak.root @ each for peak, each in zip(mine, noise, strict=True)])
    else:
        centres, offsets = np.tile(start, (CHAINS, 1)), noise * (0.2 if task.loss.bounded else 0.5)
    for _ in range(20):
        heights = (
            log_densities(objective, centres + offsets)
            if peaks
            else [row_losses(objective, each)[1] for each in centres + offsets]
        )
        if (fine := np.isfinite(heights)).all():
            return centres + offsets
        offsets[~fine] /= 4
    raise FitError("The posterior is not finite anywhere near its start.")


def _diagnosed(task: Task, sample: Sample) -> Draws:
    chains, length, size = sample.theta.shape
    values = named_values(task.problem, sample.theta.reshape(-1, size))
    names, matrix = flattened(values, task.problem.labels)
    result = convergence.diagnose(matrix.reshape(chains, length, -1))
    return Draws(
        sample,
        values,
        pd.DataFrame(np.column_stack(result), index=pd.Index(names), columns=pd.Index(result._fields)),
    )
