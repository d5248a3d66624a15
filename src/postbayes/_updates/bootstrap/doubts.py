"""Where a bootstrap's spread would mislead, and no widening can mend it."""

from collections.abc import Sequence

import numpy as np

from postbayes._data.units import Units
from postbayes._engines import modes
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError
from postbayes._objective.propriety import separated
from postbayes._objective.task import Task
from postbayes._updates.bootstrap.climbing import Climber
from postbayes._updates.bootstrap.widening import half_width
from postbayes.losses._base import Loss

_FEWEST_BEYOND = 3
"""Where fewer rows are expected beyond a quantile, there are none over 5% of the time."""

_MOST_PRIOR_SHARE = 0.3
"""An interval that lacks this share of its variance covers 90%."""


def count_units(units: Units) -> int:
    """The number of clusters, or else of rows with their copies. One alone is refused."""
    if units.count < 2:
        raise DataError(f"A bootstrap weighs the {units.noun}s against each other, but there is only one.")
    return units.count


def beyond_the_rows(levels: np.ndarray, rows: float, parameters: int = 1) -> str | None:
    """A doubt if a quantile may lie beyond all the rows, where no weights can put it."""
    tails = np.minimum(levels, 1 - levels)
    if (expected := rows * tails.min()) > _FEWEST_BEYOND * parameters - 1e-9:
        return None
    return (
        f"Only about {expected:.2g} of {rows:,.0f} rows lie beyond the {levels[tails.argmin()]:g} quantile"
        f"{f', for {parameters} parameters' * (parameters > 1)}. Nothing here reaches past the rows, so the "
        "draws are too narrow and lie too far in. Use a level nearer to 0.5, or a model of the tail."
    )


def check_level(
    loss: Loss | None, rows: float, parameters: int, names: Sequence[str], record: Record
) -> None:
    """If the loss is such a quantile's, warn and give no interval for the named estimates."""
    if loss is None or loss._quantile_level is None:
        return
    doubt = beyond_the_rows(np.array([loss._quantile_level]), rows, parameters)
    if doubt:
        record.warn(doubt)
        record.withhold(names, "the quantile may lie beyond all the rows")


def check_variation(task: Task, theta: np.ndarray, root: np.ndarray) -> None:
    """Warn if the draws do not vary in some direction. `root` is the shape that they are expected to have."""
    if len(theta) < 2 * theta.shape[1] + 20:
        return
    z = np.linalg.solve(root, (theta - theta[0]).T)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(z)))
    still = axes[:, (variances < 1e-6 * np.median(variances)) | (theta.std(axis=0).max() < 1e-10)]
    if still.size:
        shares = np.sum(np.linalg.solve(root.T, still) ** 2, axis=1) * np.sum(root**2, axis=1)
        names = np.flatnonzero(shares > 0.01 * shares.max())
        task.run.record.warn(
            f"{'A combination of ' * (names.size > 1)}{task.names(names)} is the same in every draw, so predictions "
            "that depend on it lack its uncertainty. That happens when a level has one row, when many values are "
            "tied, or when a penalty holds it at 0."
        )
    widths = half_width(theta) / np.linalg.norm(root, axis=1)
    is_pinned = (widths < 1e-3 * widths.max()) | (half_width(theta) < 1e-10)
    task.run.record.withhold(
        np.array(task.problem.parameters.coordinates)[is_pinned], "it is the same in nearly every draw"
    )


def check_prior(task: Task, climber: Climber) -> None:
    """Give no interval where the penalty, which hardly varies between draws, holds much of a parameter."""
    surface = climber.surface
    prior = surface.target.gain * modes.derivatives(task.objective.replace(rate=0.0), surface.centre)[2]
    covariance = surface.root @ surface.root.T
    shares = np.einsum("ij,ji->i", covariance @ prior, covariance) / np.diag(covariance)
    if task.problem.likelihood.may_separate and task.loss.smooth and not task.loss.bounded:
        shares[
            separated(task, modes.find_mode(task.objective.replace(with_prior=0.0), surface.centre, steps=25))
        ] = 1
    task.run.record.withhold(
        [
            task.problem.parameters.coordinates[each]
            for each in np.flatnonzero(shares > _MOST_PRIOR_SHARE).tolist()
        ],
        "the prior decides much of it, and a bootstrap varies only the rows",
    )
    held = np.flatnonzero(shares > 0.5)
    if held.size:
        task.run.record.warn(
            f"The prior decides most of {task.names(held)}. Bagged() keeps the prior's own uncertainty."
        )


def check_rivals(task: Task, climber: Climber, theta: np.ndarray) -> float:
    """Say how many draws lie at other minima than the first, and give that share."""
    share, record = climber.share_elsewhere(theta), task.run.record
    record.choose(starts_per_draw=len(climber.peaks) + climber.restarts)
    if task.loss.bounded and share > 0.005:
        record.warn(
            f"In {share:.0%} of the draws the lowest minimum is not the one reached from the robust start. The "
            "lowest may follow a group of outliers. Bootstrap(loss, restarts=0) stays with the robust one."
        )
    elif 0 < share < 1:
        record.note(
            "The loss has several minima, and each draw is the lowest that was found under its weights."
        )
    return share
