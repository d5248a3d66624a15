"""Survey a posterior before sampling it: its modes, the plateau of a bounded loss, and the basin to stay in."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from postbayes._engines import modes
from postbayes._engines.importance import Student
from postbayes._engines.modes import Mode
from postbayes._engines.target import log_densities
from postbayes._objective.objective import MOST_WALLS, Fence, Objective
from postbayes._objective.task import Task
from postbayes._objective.values import scalars_at

_NEGLIGIBLE = 9.0
"""A mode whose log mass is this far below the largest holds about one draw in ten thousand."""


@dataclass(frozen=True)
class Landscape:
    """Where a posterior's mass lies.

    Attributes:
        peaks: The modes that matter, the heaviest first. There are none if no climb converged.
        plateau: A distribution as wide as the prior, if the region far from the data matters too.
    """

    peaks: list[Mode]
    plateau: Student | None = None


def whole(task: Task, objective: Objective, start: np.ndarray) -> Landscape:
    """Look for every mode that holds mass."""
    objective = objective.without_idle_parts()
    first = task.find_mode(objective, start)
    found = [first] if first.is_maximum else []
    if task.loss.smooth:
        found = modes.find_modes(
            objective, task.pilot.others(_starts(task, objective, bool(found))), known=found
        )
    found.sort(key=lambda peak: -peak.log_mass)
    found = [peak for peak in found if peak.log_mass > found[0].log_mass - _NEGLIGIBLE]
    return Landscape(found, _plateau(task, objective, found) if task.loss.bounded else None)


def basin(task: Task, objective: Objective, start: np.ndarray) -> tuple[Objective, Landscape]:
    """Fence in the mode reached from the start, and report any rival to it."""
    mode = task.find_mode(objective, start)
    if not mode.is_maximum:
        return objective, Landscape([])
    size, warp = mode.theta.size, objective.warp
    assert warp is not None

    # Rivals are modes of the loss as it is, so their starts go backwards through the warp.
    starts = [warp.inverse(each) for each in task.pilot.others(3)]
    rivals = modes.find_modes(objective, starts, known=[mode])[1:] if task.loss.smooth else []
    rivals = sorted(rivals, key=lambda rival: -rival.log_density)[:MOST_WALLS]
    whiten = np.linalg.inv(mode.root)
    normals, reaches = np.zeros((MOST_WALLS, size)), np.ones(MOST_WALLS)
    for index, rival in enumerate(rivals):
        # The wall stands on the lowest point of the straight path between the two.
        shares = np.linspace(0, 1, 65)[1:-1]
        path = mode.theta + shares[:, None] * (rival.theta - mode.theta)
        ridge = whiten @ (path[np.argmin(log_densities(objective, path))] - mode.theta)
        reaches[index] = np.linalg.norm(ridge)
        normals[index] = ridge / reaches[index]
    if close := [
        rival.theta for rival in rivals if rival.log_density > mode.log_density - _NEGLIGIBLE * warp.gain
    ]:
        report_rivals(task, objective, mode.theta, close)
    fence = Fence(mode.theta, whiten, float(np.sqrt(size) + 6), normals, reaches)
    return objective.replace(fence=fence), Landscape([mode])


def check_fence(task: Task, objective: Objective, theta: np.ndarray) -> None:
    """Warn if the fence, and not the loss, is what holds the draws in."""
    if objective.fence is None or objective.fence.is_idle:
        return
    if (share := np.mean(objective.fence.overshoot(theta, np)[:, 0] > 0)) > 0.005:
        task.run.record.warn(
            f"{share:.1%} of the draws press on the edge of the mode's basin: the data are too few for {task.loss!r} "
            "to hold the parameters in, and the intervals are too narrow. Use a tighter prior or a smaller power."
        )


def _starts(task: Task, objective: Objective, has_peak: bool) -> int:
    """How many further starts are worth their cost."""
    if task.problem.pilot is not None and not task.loss.bounded:
        return 1  # A regression under a loss like this is nearly convex.
    size = objective.model.size
    wanted = max(3, 240 // size**2) if task.loss.bounded else 12 if has_peak else 6
    step = objective.cost * size**2 + 3 * size**3  # a Hessian, and its eigenvalues
    return int(np.clip(3e7 // step, 2, wanted))


def _plateau(task: Task, objective: Objective, peaks: list[Mode]) -> Student | None:
    """Weigh the region where a bounded loss is flat and only the prior speaks, by importance sampling."""
    prior = modes.find_mode(objective.replace(rate=0.0), task.pilot.start)
    if not prior.is_maximum:
        return None
    wide = Student(prior.theta, 1.3 * prior.root, 3.0)
    if not peaks:
        return wide
    points, log_proposal = wide.draw(np.random.default_rng(0), 1024)
    heights = log_densities(objective, points)
    far = np.all([peak.distance(points) > np.sqrt(peak.theta.size) + 4 for peak in peaks], axis=0)
    if not far.any():
        return None
    log_mass = logsumexp((heights - log_proposal)[far]) - np.log(len(points))
    share = float(np.exp(log_mass - logsumexp([log_mass, *(peak.log_mass for peak in peaks)])))  # pyright: ignore
    ends = np.vstack([points[far], peaks[0].theta])
    gaps = log_densities(objective.replace(with_prior=0.0), ends)
    task.run.record.choose(plateau={"share": share, "loss_gap": float(gaps[-1] - np.median(gaps[:-1]))})
    if share > 0.02:
        task.run.record.warn(
            f"About {share:.0%} of this posterior lies far from the data, where {task.loss!r} is flat and "
            "only the prior speaks. Use a tighter prior, a smaller power, or Robust()."
        )
    return wide if share > 1e-4 else None


def report_rivals(task: Task, objective: Objective, theta: np.ndarray, rivals: list[np.ndarray]) -> None:
    """Record the other modes of an objective, and warn of the first by the parameters in which it differs most."""
    points = np.array([theta, *rivals])
    heights, points = log_densities(objective, points), objective.warped(points)
    names, values = scalars_at(task.problem, points)
    described = [
        {
            "log_density_above_fit": float(height - heights[0]),
            "parameters": dict(zip(names, row.tolist(), strict=True)),
        }
        for height, row in zip(heights[1:], values[1:], strict=True)
    ]
    record = task.run.record
    record.choose(rival_modes=[*record.choices.get("rival_modes", ()), *described])
    curvature = np.abs(np.diag(modes.derivatives(task.objective, points[0])[2]))
    apart = np.abs(points[1] - points[0]) * np.sqrt(curvature)
    ranked = [task.problem.parameters.coordinates[each] for each in map(int, np.argsort(-apart))]
    shown = [names.index(name) for name in ranked if name in names][:3]
    sides = ", ".join(
        f"{names[each]} is {values[1, each]:.3g} and not {values[0, each]:.3g}" for each in shown
    )
    record.warn(
        f"The loss has a rival mode{', where ' + sides if sides else ''}. The draws describe only the mode "
        "reached from the robust start. Look at the discounted rows to judge which reading is right."
    )
