"""How well a flow converged, in words."""

from typing import Literal

import numpy as np

from postbayes._data import scales
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles.discrepancy import discrepancy
from postbayes._updates.particles.engine import Path
from postbayes._updates.particles.mixtures import sharing
from postbayes._updates.particles.swarm import Swarm

_UNREST = 2.0
"""Particles whose discrepancy is this many times its floor are not at rest."""

Verdict = Literal["pass", "note", "warn", "fail"]


def report(task: Task, check: str, value: float, verdict: Verdict, text: str) -> None:
    """Keep a measure for `check`, and warn of it if it is bad."""
    task.run.record.assess(check, value, verdict, text)
    if verdict in ("warn", "fail"):
        task.run.record.warn(text)


def rest(task: Task, path: Path, swarm: Swarm) -> None:
    """Whether the particles rest under their drift."""
    value, floor = discrepancy(swarm, path.theta, path.drift)
    found = (
        f"Their kernel gradient discrepancy is {value:.3g}, and exact draws would leave about {floor:.3g}."
    )
    task.run.record.choose(discrepancy_floor=floor)
    if value <= _UNREST * floor:
        report(task, "kernel gradient discrepancy", value, "pass", f"The particles are at rest. {found}")
    else:
        text = f"The particles have not come to rest. {found} The posterior may be improper, or have a hard edge."
        report(task, "kernel gradient discrepancy", value, "fail", text)


def moves(task: Task, path: Path) -> None:
    """Whether the step served everywhere."""
    check = "divergences of the flow"
    if not np.ptp(path.theta, axis=0).any(axis=(1, 2)).all():
        report(
            task, check, 1.0, "fail", "The flow failed: some particles never moved. Do not use these draws."
        )
    elif path.divergent > 0.02 and not task.problem.parameters.opaque:
        text = (
            f"{path.divergent:.0%} of the flow's moves diverged, so part of the posterior may be missed. Use "
            "tighter priors, or a non-centred form of the model."
        )
        report(task, check, path.divergent, "warn", text)
    else:
        report(task, check, path.divergent, "pass", f"{path.acceptance:.0%} of the moves were accepted.")


def agreement(task: Task, path: Path, r_hats: np.ndarray) -> None:
    """Whether the particles forgot their starts, which the discrepancy cannot tell of separated modes."""
    check, worst, room = "agreement of starts", float(r_hats.max()), path.r_hat_limit - 1
    if worst <= 1 + room:
        report(task, check, worst, "pass", "Particles from different starts agree.")
        return
    found = f"R-hat is up to {worst:.3f}, for {task.names(np.flatnonzero(r_hats > 1 + room))}"
    if worst <= 1 + 2 * room:
        report(task, check, worst, "note", f"{found}. More draws would lower it.")
        return
    text = (
        f"Particles from different starts disagree: {found}. The shares of separate modes may reflect the starts "
        "and not the posterior. Ask for more draws, and look for several modes or an improper posterior."
    )
    report(task, check, worst, "warn" if worst <= 1 + 5 * room else "fail", text)


def memory(task: Task, objective: Objective, path: Path) -> None:
    """Whether a mixture under the log score has split the rows among its particles, and so learnt them by heart."""
    check, shared = "particles behind a row", sharing(objective, path.theta[-1, 0])
    typical = scales.median(shared, task.problem.frequency)
    if typical >= min(3, 1 + path.theta.shape[2] / 8):
        report(task, check, typical, "pass", f"The typical row owes its density to {typical:.0f} particles.")
        return
    text = (
        f"The typical row owes its density to only {typical:.1f} of the {path.theta.shape[2]} particles, so the "
        "mixture may have learnt the rows by heart, and may predict new ones badly. Use more particles, a lower "
        "rate or losses.MMD(), and compare log_score on held-out rows."
    )
    report(task, check, typical, "warn", text)


def trend(task: Task, path: Path) -> None:
    """Networks never meet, but their energy should at least have stopped falling."""
    early, late = (half.mean(axis=0) for half in np.array_split(path.level, 2))
    # At rest the energy of d coordinates wavers by about sqrt(d / 2).
    fall = float(np.mean(early - late) / np.sqrt(path.theta[0, 0].size / 2))
    if fall <= 2:
        report(task, "trend of the energy", fall, "pass", "The energy has levelled off.")
    else:
        text = f"The networks were still learning: their energy fell by {fall:.1f} sds. Ask for more draws."
        report(task, "trend of the energy", fall, "warn", text)
