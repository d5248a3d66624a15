"""Reasons for which a bootstrap's spread may mislead."""

import numpy as np

from postbayes._bootstrap.climbing import Climber
from postbayes._bootstrap.units import units
from postbayes._engines import modes
from postbayes._errors import DataError, plural
from postbayes._gibbs.propriety import separated
from postbayes._gibbs.task import Task
from postbayes._runtime.record import Record
from postbayes.losses._residual import Quantile

_FEWEST_BEYOND = 3
"""Where fewer rows are expected beyond a quantile, there are none over 5% of the time."""


def count_units(frequency: np.ndarray, cluster: np.ndarray | None) -> int:
    """The number of clusters, or else of rows with their copies. One alone is refused."""
    if (count := units(frequency, cluster)) < 2:
        noun = "row" if cluster is None else "cluster"
        raise DataError(f"A bootstrap weighs the {noun}s against each other, but there is only one.")
    return count


def check_units(frequency: np.ndarray, cluster: np.ndarray | None, parameters: int, record: Record) -> None:
    """Warn of few units: the bootstrap knows only the variation that they show."""
    noun, count = "row" if cluster is None else "cluster", count_units(frequency, cluster)
    if count < max(10, 5 * parameters if cluster is None else parameters + 1):
        record.warn(
            f"There are only {plural(count, noun)} for {plural(parameters, 'parameter')}. A bootstrap knows "
            "only the variation that they show, so its intervals are too narrow."
        )


def beyond_the_rows(levels: np.ndarray, rows: float, parameters: int = 1) -> str | None:
    """A doubt if a quantile may lie beyond all the rows, where no weights can put it."""
    tails = np.minimum(levels, 1 - levels)
    if (expected := rows * tails.min()) > _FEWEST_BEYOND * parameters - 1e-9:
        return None
    return (
        f"Only about {expected:.2g} of {rows:,.0f} rows lie beyond the {levels[tails.argmin()]:g} quantile"
        f"{f', for {parameters} parameters' * (parameters > 1)}. Reweighting cannot reach past the rows, so the "
        "intervals are too narrow and lie too far in. Use a level nearer to 0.5, or a model of the tail."
    )


def check_level(loss: object, frequency: np.ndarray, parameters: int, record: Record) -> None:
    """Warn of that, if the loss is a quantile's."""
    if isinstance(loss, Quantile) and (
        doubt := beyond_the_rows(np.array([loss.level]), frequency.sum(), parameters)
    ):
        record.warn(doubt)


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
            f"{'A combination of ' * (names.size > 1)}{task.names(names)} is the same in every draw, so its "
            "uncertainty is missing. That happens when a level has one row, when many values are tied, or "
            "when a penalty holds it at 0."
        )


def check_prior(task: Task, climber: Climber) -> None:
    """Warn where the penalty, which hardly varies between draws, holds a parameter more than the rows do."""
    surface = climber.surface
    prior = surface.target.gain * modes.derivatives(task.objective.but(rate=0.0), surface.centre)[2]
    covariance = surface.root @ surface.root.T
    shares = np.einsum("ij,ji->i", covariance @ prior, covariance) / np.diag(covariance)
    if task.problem.may_separate and task.loss.smooth and not task.loss.bounded:
        shares[separated(task, modes.climb(task.objective.but(with_prior=0.0), surface.centre, steps=25))] = 1
    if (held := np.flatnonzero(shares > 0.5)).size:
        task.run.record.warn(
            f"The prior decides most of {task.names(held)}. A bootstrap varies the rows and not the prior, so "
            "those intervals are too narrow. Bagged() keeps the prior's own uncertainty."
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
