"""Calibrate a summed objective and draw from it: by a Gaussian where that passes its check, or else exactly."""

from dataclasses import dataclass, replace

import numpy as np

from postbayes._errors import FitError
from postbayes._objective import landscape, propriety, sampling
from postbayes._objective.landscape import Landscape
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.default import at_model
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._updates.gibbs import fixed, surveyed
from postbayes._updates.partitions import spread
from postbayes._updates.partitions.gaussian import MOST_DISTORTION, Gaussian
from postbayes._updates.partitions.objective import Summed, SummedTask

_CHECK = "Gaussian approximation"


@dataclass(frozen=True)
class Drawn:
    """A calibrated posterior, where its mass lies, and its draws.

    Attributes:
        draws: None if the Gaussian approximation does not hold.
        distortion: That of the approximation, if one was tried.
    """

    rate: float
    objective: Summed
    landscape: Landscape
    draws: sampling.Draws | None = None
    distortion: float | None = None

    @property
    def typical(self) -> np.ndarray:
        """Where the loss is read at the mode, which is where rows are judged."""
        assert self.objective.warp is not None
        return self.objective.warp(self.landscape.peaks[0].theta)


def approximated(task: SummedTask, rate: float | Rate) -> Drawn:
    """Independent Gaussian draws, if the posterior has one mode and passes the check."""
    drawn, run = _surveyed(task, rate, is_quadratic=True), task.run
    if len(drawn.landscape.peaks) != 1 or drawn.landscape.plateau is not None:
        return drawn
    run.progress.stage("Checking a Gaussian approximation")
    gaussian = Gaussian.at(drawn.objective, drawn.landscape.peaks[0])
    if not gaussian.holds_within(drawn.objective.fence):
        return replace(drawn, distortion=gaussian.distortion)

    no_rows = replace(task.problem.units, index=task.problem.index[:0])
    rowless = replace(task, problem=replace(task.problem, units=no_rows))  # for larger blocks
    draws = sampling.diagnosed(rowless, gaussian.sample(sampling.chain_length(run.draws), run.rng))
    sampling.report(task, draws)
    found = (
        f"its log density is within {gaussian.distortion:.2g} (sd) of the true one on all the rows, at "
        f"{gaussian.points} points, where {MOST_DISTORTION} is allowed."
    )
    run.record.note(f"The draws come from a Gaussian approximation: {found}")
    run.record.assess(_CHECK, gaussian.distortion, "pass", f"It holds: {found}")
    return replace(drawn, draws=draws)


def exact(task: SummedTask, rate: float | Rate, tried: Drawn | None) -> Drawn:
    """Metropolis draws. Proposals do not depend on each other, so a few passes score them all."""
    drawn, run = _surveyed(task, rate, is_quadratic=False), task.run
    peaks = drawn.landscape.peaks
    if not peaks:
        raise FitError(
            "No mode of the posterior was found, and a fit by partitions needs one. Try tighter priors, or fit "
            "a sample of the rows in memory to see what is wrong."
        )
    if len(peaks) > 1 or drawn.landscape.plateau is not None:
        run.record.warn(
            "The posterior has mass in separate regions, which a fit by partitions cannot weigh. The draws "
            "describe only the heaviest mode. A table in memory gets them all."
        )
    if tried is not None and tried.distortion is not None:
        text = "A Gaussian approximation failed its check, so the posterior was sampled exactly."
        run.record.note(text)
        run.record.assess(_CHECK, tried.distortion, "note", text)
    insisting = replace(task, run=replace(run, engine="independence"))
    draws = sampling.draw(insisting, drawn.objective, Landscape(peaks[:1]), peaks[0].theta, run.draws)
    sampling.report(task, draws)
    landscape.check_fence(task, drawn.objective, draws.theta)
    return replace(drawn, draws=draws)


def _surveyed(task: SummedTask, rate: float | Rate, *, is_quadratic: bool) -> Drawn:
    plain, start = task.plain(), task.pilot.start
    propriety.check_start(plain, start)
    is_proper = not task.loss.bounded or propriety.is_proper(plain, start)
    task.run.progress.stage("Calibrating")
    calibration = _calibrated(task, rate, is_quadratic) if isinstance(rate, Rate) else fixed(plain, rate)
    task.run.progress.stage("Finding the mode")
    objective, found = surveyed(task, calibration, is_proper)
    assert isinstance(objective, Summed)
    return Drawn(calibration.rate, objective, found)


def _calibrated(task: SummedTask, rate: Rate, is_quadratic: bool) -> Calibration:
    if task.problem.units.is_clustered:  # Only a table in memory has clusters.
        return rate._calibrate(task.plain())
    rule = rate if isinstance(rate, Sandwich) else Sandwich()
    try:
        return rule._adjusted(task, spread.measure(task, rule), is_quadratic=is_quadratic)
    except RefusedError as refusal:
        if rule is rate:
            raise
        return at_model(task.plain(), refusal.reason)
