"""What the rules that search for a rate have in common: their settings, trial fits and reports."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from postbayes._data.units import Units
from postbayes._engines import modes, replicates
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing, plural, suggestion
from postbayes._objective import mode_search, sampling
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.default import Default
from postbayes._objective.rates.minimiser import RefusedError
from postbayes._objective.task import Task
from postbayes._validation import number
from postbayes.losses._base import Loss

FOR_PREDICTION = "chosen for prediction; intervals are not calibrated"

RESAMPLED_DESIGNS = ("cluster", "weights", "strata")
"""Resamples vary as the data do under these. Those of a series vary less, and those of crossed clusters more."""


# Settings


def check_choice(owner: str, name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Refuse a setting that is not one of these words."""
    if not (isinstance(value, str) and value in choices):
        raise ModelError(f"{owner}: there is no {name} {value!r}. {suggestion(value, choices)}")


def checked_grid(owner: str, name: str, values: Any, min_size: int = 2) -> tuple[float, ...]:
    """A setting as distinct positive numbers, in rising order."""
    listed = list(values) if np.iterable(values) and not isinstance(values, str) else []
    grid = sorted({number(owner, f"each value of {name}", value, 0) for value in listed})
    if len(grid) < min_size:
        raise ModelError(f"{owner}: {name} must list {min_size} or more different numbers, not {values!r}.")
    return tuple(grid)


def require_sum(rule: Rate, loss: Loss) -> None:
    """Refuse a loss in which one row has no value of its own."""
    if not loss._is_sum:
        raise ModelError(
            f"{rule!r} scores the rows one at a time, and {loss!r} is no sum over rows. Leave the rate to the "
            "default, or use rates.Coverage()."
        )


def require_likelihood(rule: Rate, loss: Loss) -> None:
    """Refuse every loss but the log loss."""
    if not loss._is_log_loss:
        raise ModelError(
            f"{rule!r} tempers a likelihood, and has no meaning for {loss!r}. Use Power(rates.{rule!r}), or "
            "keep the loss and use rates.Information()."
        )


# Trial fits


def quiet_task(task: Task) -> Task:
    """The same task for a trial fit, of which nothing is recorded or shown."""
    return replace(task, run=replace(task.run, engine="auto", progress=Progress(False), record=Record()))


def usual_calibration(task: Task) -> Calibration:
    """Rate 1 for the log loss. For any other loss 1 means nothing, and the default's scalar takes its place."""
    if task.loss._is_log_loss:
        return Calibration(1.0, task.pilot.start)
    return replace(Default()._calibrate(quiet_task(task)), adjustment=None)


def trial_posterior(task: Task, calibration: Calibration, count: int) -> tuple[Objective, np.ndarray]:
    """The posterior at one rate of a search, and draws from it. The user is told if they did not converge."""
    quiet, objective = quiet_task(task), calibration.apply_to(task.objective)
    if not has_useful_mode(task.problem):
        known_modes = mode_search.PosteriorModes([])
    elif task.loss.bounded:
        objective, known_modes = mode_search.restrict_to_basin(quiet, objective, calibration.start)
    else:
        known_modes = mode_search.find_all_modes(quiet, objective, calibration.start)
    draws = sampling.draw(quiet, objective, known_modes, calibration.start, count)
    if _is_unusable(draws):
        task.run.record.warn(
            "The sampler did not converge at every rate that was tried, so the choice among them is in doubt."
        )
    return objective, draws.theta


def prior_draws(task: Task, rule: Rate, count: int) -> np.ndarray:
    """Unconstrained draws from the prior, which is the posterior at rate 0."""
    improper = task.problem.parameters.improper
    if improper:
        reason = f"it needs prior draws, and the flat prior on {listing(improper)} has none"
        raise RefusedError(rule, reason, "Use a proper prior, such as the default one")
    task.run.progress.stage("Drawing from the prior")
    prior, start = task.objective.replace(rate=0.0), task.pilot.start
    prior_modes = modes.find_modes(prior, [start]) if has_useful_mode(task.problem) else []
    draws = sampling.draw(quiet_task(task), prior, mode_search.PosteriorModes(prior_modes), start, count)
    if _is_unusable(draws):
        task.run.record.warn(
            f"The sampler could not explore the prior, so the choice of {rule!r} is in doubt."
        )
    return draws.theta


def _is_unusable(draws: sampling.Draws) -> bool:
    return draws.least_ess < 50 or draws.worst_r_hat > 1.1


def prior_and_loss(objective: Objective, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log density without the loss, and the total loss; -inf and 0 where either is undefined.

    If the objective's weights are several rows, there is a column of totals for each.
    """
    next_power_of_two = 1 << (len(points) - 1).bit_length()
    size = min(block_size(objective.weights.shape[-1], 2**19, 512), next_power_of_two)
    log_prior, loss = in_blocks(partial(_prior_and_loss, objective), points, size)
    is_undefined = ~(np.isfinite(log_prior) & np.isfinite(loss).reshape(len(loss), -1).all(axis=1))
    log_prior[is_undefined], loss[is_undefined] = -np.inf, 0
    return log_prior, loss


@compiled
def _prior_and_loss(objective: Objective, points: Array) -> tuple[Array, Array]:
    def at_point(theta: Array) -> tuple[Array, Array]:
        log_prior = jnp.asarray(objective.model.log_prior(theta))
        if objective.fence is not None:
            log_prior -= objective.fence(theta)
        losses = jnp.where(objective.weights != 0, objective.losses(theta), 0)
        return log_prior, jnp.sum(objective.weights * losses, axis=-1) + objective.roughness(theta)

    return jax.vmap(at_point)(points)


@dataclass(frozen=True)
class Resamples:
    """Fixed bootstrap resamples of the units: the rows' weights in each, and the minimiser on the original data."""

    task: Task
    count: int
    weights: replicates.Weights
    mode: Mode

    @classmethod
    def of(cls, task: Task, count: int, mode: Mode) -> "Resamples":
        """Draw the resamples."""
        seed = int(task.run.rng.integers(2**32))
        return cls(task, count, partial(task.problem.units.resample, seed), mode)

    def posterior(self, rate: float) -> Objective:
        """The original posterior at this rate, fenced into the minimiser's basin if the loss is bounded."""
        objective = self.task.objective.replace(rate=float(rate))
        if not self.task.loss.bounded:
            return objective
        return mode_search.restrict_to_basin(quiet_task(self.task), objective, self.mode.theta)[0]

    def root(self, rate: float) -> np.ndarray:
        """The matrix that whitens the original loss at this rate."""
        return self.mode.root / np.sqrt(rate)

    def modes(self, objective: Objective) -> replicates.ReplicateModes:
        """Each resample's mode, with its curvature whitened by `root(objective.rate)`."""
        start, root = self.mode.theta, self.root(objective.rate)
        tick = self.task.run.progress.stage("Fitting resamples")
        return replicates.find_replicate_modes(
            objective, self.weights, self.count, start, root, smooth=self.task.loss.smooth, tick=tick
        )

    def minimisers(self, rate: float) -> replicates.ReplicateModes:
        """The minimisers of the loss alone. `rate` is roughly the calibrating one, which sizes the basin."""
        objective = self.posterior(rate).replace(with_prior=0.0)
        fits = self.modes(objective)
        if objective.fence is None:
            return fits
        # Where only the fence stopped the search, the loss has no minimum in the basin.
        is_at_fence = objective.fence.overshoot(fits.theta, np).any(axis=1)
        return replace(fits, is_maximum=fits.is_maximum & ~is_at_fence)


# Reports


def record_curve(
    task: Task, rule: Rate, x_label: str, x: ArrayLike, y_label: str, y: ArrayLike, chosen: float
) -> None:
    """Record the search for plotting, with `chosen` on the x axis. Points that are not finite are dropped."""
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    kept = [index for index in np.argsort(x) if np.isfinite(y[index])]
    curve = {"x": x[kept].tolist(), "y": y[kept].tolist(), "chosen": float(chosen)}
    task.run.record.choose(rate_search={"rule": repr(rule), "x_label": x_label, "y_label": y_label, **curve})


def record_ratio(task: Task, rule: Rate, rate: float, y_label: str, power: int = 1) -> None:
    """Record the curve of a rule that has a formula: the ratio that it sets to 1, around its answer."""
    factors = 2.0 ** np.linspace(-2, 2, 17)
    record_curve(task, rule, "rate", rate * factors, y_label, factors**power, rate)


def report_edge(task: Task, rule: Rate, grid: np.ndarray, best: int) -> None:
    """Warn if a wider grid might do better. Tempering ends at 1 by its nature, so that is no edge."""
    is_bayes = task.loss._is_log_loss and grid[best] == 1
    if best == 0 or (best == len(grid) - 1 and not is_bayes):
        task.run.record.warn(
            f"The best rate, {grid[best]:.3g}, is the {'largest' if best else 'smallest'} that "
            f"{type(rule).__name__} tried, so one beyond it may be better. Give it a wider grid."
        )


def report_failures(task: Task, rule: Rate, failed: int, count: int) -> None:
    """Record how many resamples had no fit. They are likely the extreme ones, so even a few matter."""
    record = task.run.record
    record.choose(resamples=count, resamples_failed=failed)
    if failed:
        report = record.warn if failed > 0.01 * count else record.note
        report(
            f"{rule!r} could not fit {failed} of its {plural(count, 'resample')} and left them out, so the "
            "rate may be too high. Rare levels and nearly separated data have this effect."
        )


def by_design(units: Units) -> str:
    """The end of a calibration's description, such as `, by cluster`."""
    words = [word for word in units.arguments if word != "weights"]
    return f", by {' and '.join(words)}" if words else ""


def report_few_units(task: Task, units: Units) -> None:
    """Say if there is little to learn a rate from. Only the sandwich widens its intervals to allow for that."""
    size = task.problem.model.size
    count, few = units.count, f"There are only {plural(units.count, units.noun)}"
    if units.resampler is not None:
        count = min(grouping.rank for grouping in units.groupings) + 1
        few = f"The design has only {plural(count - 1, 'degree')} of freedom"
    if count < max(20, 2 * size):
        task.run.record.warn(
            f"{few} for {plural(size, 'parameter')}, too few for one rate to calibrate the intervals. "
            "rates.Sandwich(), the default of Gibbs, allows for that."
        )


def report_shrinking(task: Task, rate: float, usual_rate: float = 1.0) -> None:
    """Warn of what a low rate does to group effects."""
    if task.problem.has_latent_values and rate < 0.8 * usual_rate:
        task.run.record.warn(
            f"The rate {rate:.3g} is well below {usual_rate:.3g}, which is right if the model is. "
            "With group effects that does not just widen the intervals: it shrinks the group sds, and the "
            "effects with them."
        )
