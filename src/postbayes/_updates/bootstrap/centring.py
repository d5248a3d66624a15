"""Find the minimiser under typical weights, around which the draws are sought, or say why there is none."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import on_device
from postbayes._errors import FitError
from postbayes._objective.propriety import separated
from postbayes._objective.task import Task
from postbayes._updates.bootstrap.ripples import whitened_by_secants
from postbayes._updates.bootstrap.surface import Scaled, Surface
from postbayes._updates.bootstrap.weighting import Weighting
from postbayes.losses._simulated import simulated_score

PROBES = 64


def probes(weighting: Weighting) -> np.ndarray:
    """A few fixed rows of weights, to measure how far they move the loss."""
    steady = replace(weighting, is_penalty_random=False)
    return steady.draw(np.random.default_rng(0), int(np.clip(2**22 // weighting.factors.size, 8, PROBES)))


def surface_from(task: Task, weighting: Weighting, starts: Iterable[np.ndarray]) -> Surface:
    """The surface around the first minimum that these starts lead to."""
    target = Scaled(*on_device((task.objective, weighting.mean)), 1.0)
    is_penalised, ends = bool(task.objective.with_prior), []
    for start in starts:
        if not task.loss.smooth:
            ends.append(Mode(start, np.nan, np.zeros((start.size, start.size))))
        else:
            ends.append(mode := modes.find_mode(target, start))
            if mode.is_maximum:
                # A prior may have kinks, as the lasso's has, that only some draws meet.
                surface = Surface(target, mode.theta, mode.root, smooth=not is_penalised)
                for _ in range(3 if simulated_score(task.objective.scorer) else 0):
                    surface = whitened_by_secants(_rescaled(surface, _spread(surface, weighting)))
                return _rescaled(surface, _spread(surface, weighting)).with_trust()
        if len(ends) == 1 and _may_be_kinked(task):
            if surface := _kinked(task, target, weighting, start):
                return surface
            if not task.loss.smooth:
                break
    raise FitError(_why_not(task, ends[0]))


def _may_be_kinked(task: Task) -> bool:
    """A loss that is called smooth has kinks all the same if a program's density or a prior has."""
    is_unknown = task.problem.origin.anchors is None or bool(task.objective.with_prior)
    return not task.loss.smooth or (is_unknown and not task.loss.bounded)


def _kinked(task: Task, target: Scaled, weighting: Weighting, start: np.ndarray) -> Surface | None:
    """Climb by secants, which are to be as long as the spread of the draws. That takes a few rounds to learn."""
    surface = Surface(target, start, np.eye(start.size), smooth=False)
    gain = np.sqrt(task.problem.count) / _spread(surface, weighting)
    for _ in range(6):
        target = replace(target, gain=float(gain))
        mode = modes.find_kinked_mode(target, surface.centre)
        if not np.isfinite(mode.log_density + mode.curvature.sum()) or mode.flat_coordinates().size:
            return None
        surface = Surface(target, mode.theta, mode.root, smooth=False)
        spread = _spread(surface, weighting)
        if 0.5 < spread < 2:
            break
        gain /= spread**2
    return surface if _falls_away(surface, start) else None


def _falls_away(surface: Surface, start: np.ndarray) -> bool:
    """Whether the centre is a peak, and not a point on a plateau or deep in a funnel."""
    sd = np.linalg.norm(surface.root, axis=1)
    if (sd < 1e-9 * (1 + np.abs(surface.centre))).any():
        return False
    moves = np.vstack([surface.root.T, np.diag(sd), surface.centre - start])
    z = surface.whitened(surface.centre + moves[moves.any(axis=1)])
    z = z / np.linalg.norm(z, axis=1, keepdims=True)
    z = np.vstack([0 * z[0], z, -z])
    heights = surface.evaluate(surface.typical(len(z)), np.arange(len(z)), z)[0]
    return not (heights[1:] > heights[0] - 1e-3).any()


def _spread(surface: Surface, weighting: Weighting) -> float:
    """The typical sd of the whitened slope at the centre, over the weights; 1 if it has none."""
    weights = probes(weighting)
    slopes = surface.evaluate(
        weights, np.arange(len(weights)), np.zeros((len(weights), surface.centre.size))
    )[1]
    with np.errstate(all="ignore"):
        spread = float(np.sqrt(slopes.var(axis=0).mean()))
    is_rounding = spread * np.abs(surface.root).max() < 1e-12 * (1 + np.abs(surface.centre).max())
    return spread if np.isfinite(spread) and not is_rounding else 1.0


def _rescaled(surface: Surface, spread: float) -> Surface:
    target = replace(surface.target, gain=surface.target.gain / spread**2)
    return replace(surface, target=target, root=surface.root * spread)


def _why_not(task: Task, end: Mode) -> str:
    cure = (
        "Use Bagged(), or tighter priors."
        if task.objective.with_prior
        else "Let the prior decide with Bootstrap(penalty=1), or use Bagged()."
    )
    if task.problem.likelihood.may_separate and (running := separated(task, end)).size:
        return f"The data show separation: {task.loss!r} keeps falling as {task.names(running)} grows. {cure}"
    if end.drift is not None:
        farthest = task.names(np.argsort(-np.abs(end.drift))[:1])
        return (
            f"{task.loss!r} has no minimum to bootstrap: it keeps falling as {farthest} nears a bound or infinity, "
            f"as happens when the rows are separated or fitted exactly. {cure}"
        )
    return (
        f"{task.loss!r} has no single minimum to bootstrap: it does not determine "
        f"{task.names(end.flat_coordinates())}, as happens with collinear columns and latent effects. {cure}"
    )
