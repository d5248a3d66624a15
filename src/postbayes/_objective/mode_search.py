"""Find where a posterior's mass lies before sampling it: its modes, and the plateau of a bounded loss."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from postbayes._engines import modes
from postbayes._engines.importance import Student
from postbayes._engines.modes import Mode
from postbayes._engines.target import log_densities
from postbayes._errors import FitError
from postbayes._objective.objective import MAX_WALLS, Fence, Objective
from postbayes._objective.task import Task
from postbayes._objective.values import scalars_at

_NEGLIGIBLE = 9.0
"""A mode whose log mass is this far below the largest holds about one draw in ten thousand."""


@dataclass(frozen=True)
class PosteriorModes:
    """The regions that hold a posterior's mass.

    Attributes:
        modes: Those that matter, the heaviest first. There are none if no search converged.
        plateau: A distribution as wide as the prior, if the region far from the data matters too.
    """

    modes: list[Mode]
    plateau: Student | None = None

    @property
    def are_several(self) -> bool:
        """Whether the mass lies in separate regions."""
        return len(self.modes) > 1 or self.plateau is not None


def find_all_modes(task: Task, objective: Objective, start: np.ndarray) -> PosteriorModes:
    """Look for every mode that holds mass."""
    objective = objective.without_idle_parts()
    first = task.find_mode(objective, start)
    maxima = [first] if first.is_maximum else []
    if task.loss.smooth:
        starts = task.pilot.other_starts(_start_count(task, objective, first.is_maximum))
        maxima = modes.find_modes(objective, starts, known=maxima)
    maxima.sort(key=lambda mode: -mode.log_mass)
    maxima = [mode for mode in maxima if mode.log_mass > maxima[0].log_mass - _NEGLIGIBLE]
    return PosteriorModes(maxima, _plateau(task, objective, maxima) if task.loss.bounded else None)


def _start_count(task: Task, objective: Objective, has_mode: bool) -> int:
    """How many further starts are worth their cost."""
    size = objective.model.size
    if task.loss.bounded:
        wanted = max(3, 240 // size**2)
    elif task.problem.pilot is not None:
        return 1  # A regression under an unbounded loss is nearly convex.
    else:
        wanted = 12 if has_mode else 6
    cost_of_step = objective.cost * size**2 + 3 * size**3  # a Hessian, and its eigenvalues
    return int(np.clip(3e7 // cost_of_step, 2, wanted))


def _plateau(task: Task, objective: Objective, maxima: list[Mode]) -> Student | None:
    """Weigh the region where a bounded loss is flat and only the prior speaks, by importance sampling."""
    prior = modes.find_mode(objective.replace(rate=0.0), task.pilot.start)
    if not prior.is_maximum:
        return None
    proposal = Student(prior.theta, 1.3 * prior.root, 3.0)
    if not maxima:
        return proposal
    points, log_proposal = proposal.draw(np.random.default_rng(0), 1024)
    log_weights = log_densities(objective, points) - log_proposal
    is_far = np.all([mode.distance(points) > np.sqrt(mode.theta.size) + 4 for mode in maxima], axis=0)
    if not is_far.any():
        return None

    log_mass = logsumexp(log_weights[is_far]) - np.log(len(points))
    share = float(np.exp(log_mass - np.logaddexp.reduce([log_mass, *(mode.log_mass for mode in maxima)])))
    *far, at_mode = log_densities(
        objective.replace(with_prior=0.0), np.vstack([points[is_far], maxima[0].theta])
    )
    task.run.record.choose(plateau={"share": share, "loss_gap": float(at_mode - np.median(far))})
    if share > 0.02:
        task.run.record.warn(
            f"About {share:.0%} of this posterior lies far from the data, where {task.loss!r} is flat and "
            "only the prior speaks. Use a tighter prior, a smaller power, or Robust()."
        )
    return proposal if share > 1e-4 else None


def heaviest_mode_only(task: Task, regions: PosteriorModes) -> PosteriorModes:
    """The one mode that a fit by partitions can sample, with a warning if there are other regions."""
    if not regions.modes:
        raise FitError(
            "No mode of the posterior was found, and a fit by partitions needs one. Try tighter priors, or fit "
            "a sample of the rows in memory to see what is wrong."
        )
    if regions.are_several:
        task.run.record.warn(
            "The posterior has mass in separate regions, which a fit by partitions cannot weigh. The draws "
            "describe only the heaviest mode. A table in memory gets them all."
        )
    return PosteriorModes(regions.modes[:1])


def restrict_to_basin(
    task: Task, objective: Objective, start: np.ndarray
) -> tuple[Objective, PosteriorModes]:
    """Fence in the mode reached from the start, and report any rival to it."""
    mode = task.find_mode(objective, start)
    if not mode.is_maximum:
        return objective, PosteriorModes([])
    adjustment = objective.adjustment
    assert adjustment is not None

    # Rivals are modes of the loss as it is, so their starts go backwards through the adjustment.
    starts = [adjustment.inverse(other) for other in task.pilot.other_starts(3)]
    rivals = modes.find_modes(objective, starts, known=[mode])[1:] if task.loss.smooth else []
    rivals = sorted(rivals, key=lambda rival: -rival.log_density)[:MAX_WALLS]
    threshold = mode.log_density - _NEGLIGIBLE * adjustment.gain
    if close := [rival.theta for rival in rivals if rival.log_density > threshold]:
        report_rivals(task, objective, mode.theta, close)
    return objective.replace(fence=_fence(objective, mode, rivals)), PosteriorModes([mode])


def _fence(objective: Objective, mode: Mode, rivals: list[Mode]) -> Fence:
    """A fence around the mode, with a wall at the lowest point of the straight path to each rival."""
    size, whiten = mode.theta.size, np.linalg.inv(mode.root)
    normals, reaches = np.zeros((MAX_WALLS, size)), np.ones(MAX_WALLS)
    for index, rival in enumerate(rivals):
        path = mode.theta + np.linspace(0, 1, 65)[1:-1, None] * (rival.theta - mode.theta)
        lowest = whiten @ (path[np.argmin(log_densities(objective, path))] - mode.theta)
        reaches[index] = np.linalg.norm(lowest)
        normals[index] = lowest / reaches[index]
    return Fence(mode.theta, whiten, float(np.sqrt(size) + 6), normals, reaches)


def check_fence(task: Task, objective: Objective, theta: np.ndarray) -> None:
    """Warn if the fence, and not the loss, is what holds the draws in."""
    if objective.fence is None or objective.fence.is_idle:
        return
    share = np.mean(objective.fence.overshoot(theta, np)[:, 0] > 0)
    if share > 0.005:
        task.run.record.warn(
            f"{share:.1%} of the draws press on the edge of the mode's basin: the data are too few for {task.loss!r} "
            "to hold the parameters in, and the intervals are too narrow. Use a tighter prior or a smaller power."
        )


def report_rivals(task: Task, objective: Objective, theta: np.ndarray, rivals: list[np.ndarray]) -> None:
    """Record the other modes of an objective, and warn of the first by the parameters in which it differs most."""
    record, points = task.run.record, np.array([theta, *rivals])
    log_density, points = log_densities(objective, points), objective.adjust(points)
    names, values = scalars_at(task.problem, points)
    described = [
        {"log_density_above_fit": float(excess), "parameters": dict(zip(names, row.tolist(), strict=True))}
        for excess, row in zip(log_density[1:] - log_density[0], values[1:], strict=True)
    ]
    record.choose(rival_modes=[*record.choices.get("rival_modes", ()), *described])

    hessian = modes.derivatives(task.objective, points[0])[2]
    distances = np.abs(points[1] - points[0]) * np.sqrt(np.abs(np.diag(hessian)))
    ranked = [task.problem.parameters.coordinates[position] for position in map(int, np.argsort(-distances))]
    shown = [names.index(name) for name in ranked if name in names][:3]
    contrasts = [f"{names[i]} is {values[1, i]:.3g} and not {values[0, i]:.3g}" for i in shown]
    where = f", where {', '.join(contrasts)}" if contrasts else ""
    record.warn(
        f"The loss has a rival mode{where}. The draws describe only the mode "
        "reached from the robust start. Look at the discounted rows to judge which reading is right."
    )
