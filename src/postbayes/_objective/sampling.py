"""Draw from a Gibbs posterior with the cheapest engine that passes its own checks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from postbayes._engines import adaptive, convergence, expansion, independence, nuts, smc
from postbayes._engines.importance import Student
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.record import Record
from postbayes._engines.target import CHAINS, Sample, Target
from postbayes._errors import FitError, listing
from postbayes._models.problem import Labels
from postbayes._objective.closed_forms import sample_conjugate
from postbayes._objective.mode_search import PosteriorModes
from postbayes._objective.objective import Fence, Objective, row_losses
from postbayes._objective.task import Task
from postbayes._objective.values import flatten_values, named_values

ENGINES = ("auto", "independence", "nuts", "smc")

_MAX_SMC_COORDINATES = 40

_MAX_DISTORTION = 0.05
"""To first order, no posterior mean under a Gaussian approximation is then off by more than this many sds."""

_MAX_SHIFT = 0.5
_CLEAR_OF_WALLS = 5.0

_ROWS_TO_ADAPT = 500

_ROWS_TO_EXPAND = 3000
"""With fewer rows, sampling the true density takes little longer than the rest of a fit."""


@dataclass(frozen=True)
class Draws:
    """An engine's sample on the user's scale, draws first and chain after chain, with its diagnostics."""

    sample: Sample
    values: dict[str, np.ndarray]
    diagnostics: pd.DataFrame

    @classmethod
    def of(cls, task: Task, sample: Sample) -> Self:
        """Name a sample's values, and diagnose them."""
        values = named_values(task.problem, sample.theta.reshape(-1, sample.theta.shape[2]))
        return cls.of_values(sample, values, task.problem.parameters.labels)

    @classmethod
    def of_values(cls, sample: Sample, values: dict[str, np.ndarray], labels: Labels) -> Self:
        """Diagnose a sample's named values."""
        chains, length, _ = sample.theta.shape
        names, matrix = flatten_values(values, labels)
        result = convergence.diagnose(matrix.reshape(chains, length, -1))
        table = pd.DataFrame(np.column_stack(result), index=pd.Index(names), columns=pd.Index(result._fields))
        return cls(sample, values, table)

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


def chain_length(count: int) -> int:
    """How many draws each chain takes, for so many in all."""
    return max(8, -(-count // CHAINS))


def draw(task: Task, objective: Objective, regions: PosteriorModes, start: np.ndarray, count: int) -> Draws:
    """Take the cheapest engine that suits the modes and mixes well, or else the one that the user chose."""
    run, modes, length = task.run, regions.modes, chain_length(count)
    # Independent proposals can all be scored in a few passes, where NUTS would take a pass for every step.
    engine = "independence" if objective.is_summed else run.engine
    is_auto = engine == "auto"
    if not modes and (engine == "independence" or (engine == "smc" and regions.plateau is None)):
        raise FitError(
            f'The engine "{engine}" needs a mode, and this posterior has no useful one. Use "nuts".'
        )

    if is_auto and (sample := sample_conjugate(task, objective, length)):
        return Draws.of(task, sample)
    objective = objective.without_idle_parts()
    if engine == "smc" or (is_auto and regions.are_several and start.size <= _MAX_SMC_COORDINATES):
        if len(modes) > 1:
            run.record.note(f"The posterior has {len(modes)} modes or more, and the draws weigh them all.")
        return Draws.of(task, smc.sample(objective, _mixture(regions), length, run.rng, run.progress))
    if regions.are_several:
        remedy = ", and there are too many parameters for SMC." if is_auto else '. Use "smc".'
        run.record.warn(f"The posterior has mass in separate regions, which this engine cannot weigh{remedy}")

    if engine == "independence" or (is_auto and modes and not regions.are_several):
        sample = _sample_by_independence(task, objective, modes[0], length, is_auto)
        if sample is not None:
            draws = Draws.of(task, sample)
            # The gradients of a simulated loss are so dear that a slow chain is still the cheaper one.
            is_cheaper = task.gradient_noise is not None and not draws.has_failed
            if not is_auto or draws.mixes_well(1.01) or is_cheaper:
                return draws
        draws = _draw_by_mixture(task, objective, modes[0], length)
        if draws is not None:
            return draws

    draws = _draw_by_nuts(task, objective, modes, start, length)
    if len(modes) == 1 and draws.has_failed and not draws.mixes_well(1.05):
        # The mode may be the neck of a funnel, which is the worst place to start.
        return max(draws, _draw_by_nuts(task, objective, [], start, length), key=lambda run: run.least_ess)
    return draws


def _sample_by_independence(
    task: Task, objective: Objective, mode: Mode, length: int, is_auto: bool
) -> Sample | None:
    """Independence Metropolis. If the engine is ours to choose, a checked expansion may score its proposals."""
    run, stand_in = task.run, None
    if is_auto and _is_worth_expanding(task, objective):
        stand_in = expansion.Expansion.checked(objective, mode)
    sample = independence.sample(
        stand_in or objective, mode, length, run.rng, run.progress, insist=not is_auto
    )
    if sample is None or stand_in is None:
        return sample
    checked = {"distortion": stand_in.distortion, "probes": stand_in.probe_count}
    return replace(sample, statistics=sample.statistics | checked)


def _draw_by_mixture(task: Task, objective: Objective, mode: Mode, length: int) -> Draws | None:
    """Independence Metropolis from an adaptive mixture, for a regression with rows enough to make NUTS slow.

    A coefficient that rests on a rare level has a long tail, which one Student's t misses. None if this mixes badly.
    """
    run = task.run
    if task.problem.regression is None or not task.loss.smooth or objective.weights.size < _ROWS_TO_ADAPT:
        return None
    sampler = adaptive.fit_sampler(objective, mode, run.rng)
    if sampler is None:
        return None
    for effort in (1, 2, 4):
        draws = Draws.of(task, sampler.sample(length, run.progress, effort))
        if draws.mixes_well(1.01):
            return draws
    return None


def _is_worth_expanding(task: Task, objective: Objective) -> bool:
    """Whether there are many rows, few parameters and a smooth density. The probes could miss a wall of a fence."""
    has_walls = objective.fence is not None and objective.fence.normals.any()
    is_smooth = task.loss.smooth and task.gradient_noise is None and not has_walls
    return (
        is_smooth
        and objective.weights.size >= _ROWS_TO_EXPAND
        and objective.model.size <= expansion.MAX_COORDINATES
    )


def _mixture(regions: PosteriorModes) -> smc.Mixture:
    """A proposal with a component on each mode, and one on the plateau. Light ones get more than their share."""
    modes = regions.modes
    components = [Student(mode.theta, 1.2 * mode.root, 5.0) for mode in modes]
    shares = softmax([mode.log_mass for mode in modes]) + 0.5 / len(modes) if modes else np.zeros(0)
    if regions.plateau is not None:
        components, shares = [*components, regions.plateau], np.append(shares, 0.4)
    return smc.Mixture(components, shares / shares.sum())


def _draw_by_nuts(
    task: Task, objective: Objective, modes: list[Mode], start: np.ndarray, length: int
) -> Draws:
    starts = _chain_starts(task, objective, modes, start)
    covariance = modes[0].root @ modes[0].root.T if modes else None
    return Draws.of(task, nuts.sample(objective, starts, covariance, length, task.run.rng, task.run.progress))


def _chain_starts(task: Task, objective: Objective, modes: list[Mode], start: np.ndarray) -> np.ndarray:
    """Dispersed starts, drawn in towards their centres until the posterior is defined at each."""
    noise = task.run.rng.standard_normal((CHAINS, start.size))
    if modes:
        by_chain = [modes[chain % len(modes)] for chain in range(CHAINS)]
        centres = np.array([mode.theta for mode in by_chain])
        offsets = np.array([mode.root @ z for mode, z in zip(by_chain, noise, strict=True)])
    else:
        centres, offsets = np.tile(start, (CHAINS, 1)), noise * (0.2 if task.loss.bounded else 0.5)
    for _ in range(20):
        is_finite = np.isfinite([row_losses(objective, point)[1] for point in centres + offsets])
        if is_finite.all():
            return centres + offsets
        offsets[~is_finite] /= 4
    raise FitError("The posterior is not finite anywhere near its start.")


def report(task: Task, draws: Draws) -> None:
    """Record the engine, and warn if it did not converge."""
    record, enough = task.run.record, task.run.enough
    fair_r_hat, good_r_hat = 1 + 8 / enough, 1 + 4 / enough
    record.choose(engine=draws.sample.engine, chains=CHAINS, sampler=draws.sample.statistics)
    if "probes" in draws.sample.statistics:
        distortion, probe_count = draws.sample.statistics["distortion"], draws.sample.statistics["probes"]
        evidence = _evidence(distortion, probe_count, expansion.MAX_DISTORTION)
        record.note(f"The sampler read the posterior through its third-order expansion: {evidence}")
        record.assess("expansion", distortion, "pass", f"It holds: {evidence}")
    for message in draws.sample.warnings:
        record.warn(message)
    stuck = np.flatnonzero((np.ptp(draws.sample.theta, axis=1) == 0).any(axis=0))
    if stuck.size:
        record.warn(
            f"The sampler failed: a chain never moved in {task.names_of(stuck)}. Do not use these draws."
        )
    elif draws.least_ess < enough or draws.worst_r_hat > fair_r_hat:
        is_slow = f"r_hat > {fair_r_hat} or ess_bulk < {enough} or ess_tail < {enough}"
        slow = draws.diagnostics.query(is_slow, engine="python").index
        finding, advice = "The sampler mixed slowly", "Ask for more draws."
        if draws.mixes_well(fair_r_hat):
            finding = "There are too few draws"
        elif draws.has_failed:
            finding = "The sampler did not converge"
            advice = "Do not rely on these draws: the posterior may have several modes, or be improper."
        record.warn(
            f"{finding} for {listing(slow, 4)}: the smallest effective sample size is {draws.least_ess:.0f} "
            f"({enough} is needed) and the largest R-hat {draws.worst_r_hat:.3f}. {advice}"
        )
    elif draws.worst_r_hat > good_r_hat:
        record.note(
            f"The largest R-hat is {draws.worst_r_hat:.3f}; more draws would bring it below {good_r_hat:g}."
        )


@dataclass(frozen=True)
class GaussianApproximation:
    """The law of `centre + root @ z`, with z standard Normal, checked against the true posterior.

    Attributes:
        distortion: An estimate of the sd, over its draws, of the true log density less its own.
        probe_count: At how many points that was measured.
    """

    centre: np.ndarray
    root: np.ndarray
    distortion: float
    probe_count: int

    @classmethod
    def at(cls, target: Target, mode: Mode) -> Self:
        """Laplace's approximation, moved by the skew that mirrored pairs of points show.

        The points are fixed, so whether it passes does not depend on the seed of the fit.
        """
        z, even, odd = expansion.remainders(target, mode)
        pairs, size = z.shape
        if np.isnan(even).any():
            return cls(mode.theta, mode.root, np.inf, 2 * pairs)

        # Adding a linear term to a Gaussian's log density only moves it, so that part is no error.
        shift = np.linalg.lstsq(z, odd)[0]
        if np.linalg.norm(shift) > _MAX_SHIFT:
            shift = np.zeros(size)
        degrees_of_freedom = pairs - size if shift.any() else pairs
        variance = even.var(ddof=1) + np.sum((odd - z @ shift) ** 2) / degrees_of_freedom
        centre = mode.theta + mode.root @ shift / expansion.PROBE_WIDENING**2
        return cls(centre, mode.root, float(np.sqrt(variance)), 2 * pairs)

    def holds_within(self, fence: Fence | None) -> bool:
        """Whether it may stand for the posterior. The probes are too few to meet a wall in the tail."""
        if fence is not None:
            sds_across_walls = np.linalg.norm(fence.normals @ fence.whiten @ self.root, axis=1)
            if (fence.reaches < _CLEAR_OF_WALLS * sds_across_walls).any():
                return False
        return self.distortion <= _MAX_DISTORTION

    def draw(self, task: Task) -> Draws:
        """Take independent draws, and tell the user where they come from."""
        run = task.run
        evidence = _evidence(self.distortion, self.probe_count, _MAX_DISTORTION)
        run.record.note(f"The draws come from a Gaussian approximation: {evidence}")
        run.record.assess("Gaussian approximation", self.distortion, "pass", f"It holds: {evidence}")
        z = run.rng.standard_normal((CHAINS, chain_length(run.draws), self.centre.size))
        statistics = {"distortion": self.distortion}
        return Draws.of(task, Sample(self.centre + z @ self.root.T, "gaussian approximation", statistics))

    def report_failure(self, record: Record) -> None:
        """Tell the user that the approximation was tried and not used."""
        text = "A Gaussian approximation failed its check, so the posterior was sampled exactly."
        record.note(text)
        record.assess("Gaussian approximation", self.distortion, "note", text)


def _evidence(distortion: float, probe_count: int, allowed: float) -> str:
    return (
        f"its log density is within {distortion:.2g} (sd) of the true one on all the rows, at {probe_count} points, "
        f"where {allowed} is allowed."
    )
