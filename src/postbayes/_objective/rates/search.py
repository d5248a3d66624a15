"""What the rules that search for a rate have in common: their settings, trial posteriors and record."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data.units import Units
from postbayes._engines import modes
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing, plural, suggestion
from postbayes._objective import landscape, sampling
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.rates.base import Calibration
from postbayes._objective.rates.default import Default
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.task import Task
from postbayes._validation import number
from postbayes.losses._base import Loss

FOR_PREDICTION = "chosen for prediction; intervals are not calibrated"


def checked_choice(owner: str, name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Refuse a setting that is not one of these words."""
    if not (isinstance(value, str) and value in choices):
        raise ModelError(f"{owner}: there is no {name} {value!r}. {suggestion(value, choices)}")


def checked_grid(owner: str, name: str, values: Any, least: int = 2) -> tuple[float, ...]:
    """A setting as distinct positive numbers, rising."""
    listed = list(values) if np.iterable(values) and not isinstance(values, str) else []
    grid = sorted({number(owner, f"each value of {name}", each, 0) for each in listed})
    if len(grid) < least:
        raise ModelError(f"{owner}: {name} must list {least} or more different numbers, not {values!r}.")
    return tuple(grid)


def require_sum(rule: object, loss: Loss) -> None:
    """Refuse a loss in which one row has no value of its own."""
    if not loss._is_sum:
        raise ModelError(
            f"{rule!r} scores the rows one at a time, and {loss!r} is no sum over rows. Leave the rate to the "
            "default, or use rates.Coverage()."
        )


def require_likelihood(rule: object, loss: Loss) -> None:
    """Refuse every loss but the log loss."""
    if not loss._is_log_loss:
        raise ModelError(
            f"{rule!r} tempers a likelihood, and has no meaning for {loss!r}. Use Power(rates.{rule!r}), or "
            "keep the loss and use rates.Information()."
        )


def quietly(task: Task) -> Task:
    """The same task for a trial, of which nothing is recorded or shown."""
    return replace(task, run=replace(task.run, engine="auto", progress=Progress(False), record=Record()))


def usual(task: Task) -> Calibration:
    """Rate 1 for the log loss. For any other it means nothing, and the default's scalar takes its place."""
    if task.loss._is_log_loss:
        return Calibration(1.0, task.pilot.start)
    return replace(Default()._calibrate(quietly(task)), warp=None)


def trial(task: Task, at: Calibration, count: int) -> tuple[Objective, np.ndarray]:
    """The posterior at one rate of a search, and draws from it. The user is told if they did not converge."""
    quiet, objective = quietly(task), at.applied_to(task.objective)
    if not has_useful_mode(task.problem):
        found = landscape.Landscape([])
    elif task.loss.bounded:
        objective, found = landscape.basin(quiet, objective, at.start)
    else:
        found = landscape.whole(quiet, objective, at.start)
    draws = sampling.draw(quiet, objective, found, at.start, count)
    if draws.least_ess < 50 or draws.worst_r_hat > 1.1:
        task.run.record.warn(
            "The sampler did not converge at every rate that was tried, so the choice among them is in doubt."
        )
    return objective, draws.theta


def keep_curve(task: Task, rule: object, x_label: str, x: Any, y_label: str, y: Any, chosen: float) -> None:
    """Record the search for plotting, with `chosen` on the x axis. Points that are not finite are dropped."""
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    kept = [each for each in np.argsort(x) if np.isfinite(y[each])]
    curve = {"x": x[kept].tolist(), "y": y[kept].tolist(), "chosen": float(chosen)}
    task.run.record.choose(rate_search={"rule": repr(rule), "x_label": x_label, "y_label": y_label, **curve})


def keep_ratio(task: Task, rule: object, rate: float, y_label: str, power: int = 1) -> None:
    """The curve of a rule that has a formula: the ratio that it sets to 1, around its answer."""
    factors = 2.0 ** np.linspace(-2, 2, 17)
    keep_curve(task, rule, "rate", rate * factors, y_label, factors**power, rate)


def report_edge(task: Task, rule: object, grid: np.ndarray, best: int) -> None:
    """Warn if a wider grid might do better. Tempering ends at 1 by its nature, so that is no edge."""
    if best == 0 or (best == len(grid) - 1 and not (task.loss._is_log_loss and grid[best] == 1)):
        task.run.record.warn(
            f"The best rate, {grid[best]:.3g}, is the {'largest' if best else 'smallest'} that "
            f"{type(rule).__name__} tried, so one beyond it may be better. Give it a wider grid."
        )


def report_failures(task: Task, rule: object, failed: int, count: int) -> None:
    """Record how many resamples had no fit. They are likely the extreme ones, so even a few matter."""
    record = task.run.record
    record.choose(resamples=count, resamples_failed=failed)
    if failed:
        (record.warn if failed > 0.01 * count else record.note)(
            f"{rule!r} could not fit {failed} of its {plural(count, 'resample')} and left them out, so the "
            "rate may be too high. Rare levels and nearly separated data have this effect."
        )


def report_few_units(task: Task, units: Units) -> None:
    """Say if there is little to learn a rate from. Only the sandwich widens its intervals to allow for that."""
    record, size = task.run.record, task.problem.model.size
    if units.count < max(20, 2 * size):
        record.warn(
            f"There are only {plural(units.count, units.noun)} for {plural(size, 'parameter')}, too few for one "
            "rate to calibrate the intervals. rates.Sandwich(), the default of Gibbs, allows for that."
        )


def report_shrinking(task: Task, rate: float, usual_rate: float = 1.0) -> None:
    """Warn of what a low rate does to group effects."""
    if task.problem.has_latent_values and rate < 0.8 * usual_rate:
        task.run.record.warn(
            f"The rate {rate:.3g} is well below {usual_rate:.3g}, which is right if the model is. "
            "With group effects that does not just widen the intervals: it shrinks the group sds, and the "
            "effects with them."
        )


def prior_draws(task: Task, rule: object, count: int) -> np.ndarray:
    """Unconstrained draws from the prior, which is the posterior at rate 0."""
    if task.problem.parameters.improper:
        raise RefusedError(
            rule,
            f"it needs prior draws, and the flat prior on {listing(task.problem.parameters.improper)} has none",
            "Use a proper prior, such as the default one",
        )
    task.run.progress.stage("Drawing from the prior")
    objective, start = task.objective.replace(rate=0.0), task.pilot.start
    peaks = modes.find_modes(objective, [start]) if has_useful_mode(task.problem) else []
    draws = sampling.draw(quietly(task), objective, landscape.Landscape(peaks), start, count)
    if draws.least_ess < 50 or draws.worst_r_hat > 1.1:
        task.run.record.warn(
            f"The sampler could not explore the prior, so the choice of {rule!r} is in doubt."
        )
    return draws.theta


def prior_and_loss(objective: Objective, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log density without the loss, and the total loss; -inf and 0 where either is undefined.

    If the objective's weights are several rows, there is a column of totals for each.
    """
    size = min(block_size(objective.weights.shape[-1], 2**19, 512), 1 << (len(points) - 1).bit_length())
    prior, loss = in_blocks(lambda block: _prior_and_loss(objective, block), points, size)
    undefined = ~(np.isfinite(prior) & np.isfinite(loss).reshape(len(loss), -1).all(axis=1))
    prior[undefined], loss[undefined] = -np.inf, 0
    return prior, loss


@compiled
def _prior_and_loss(objective: Objective, points: Array) -> tuple[Array, Array]:
    def at(theta: Array) -> tuple[Array, Array]:
        penalty = 0.0 if objective.fence is None else objective.fence(theta)
        losses = jnp.where(objective.weights != 0, objective.losses(theta), 0)
        return objective.model.log_prior(theta) - jnp.asarray(penalty), jnp.sum(
            objective.weights * losses, axis=-1
        )

    return jax.vmap(at)(points)
