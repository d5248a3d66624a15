"""Check for the ways in which a posterior can fail to exist, or rest on the prior alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import modes
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._errors import FitError, listing, plural
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import (
    check_power_integral,
    has_closed_form,
    is_discrete,
    log_peak,
    log_power_integral,
)
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective, has_useful_mode, row_losses
from postbayes._objective.simulation.runs import Simulations
from postbayes._objective.task import Task
from postbayes._objective.values import modelled_zeros
from postbayes.losses._simulated import simulated_score


def check_start(task: Task, start: np.ndarray) -> None:
    """Refuse a posterior that is undefined at the best start found, and say where."""
    losses, log_density = row_losses(task.objective.in_memory(), start)
    if np.isfinite(log_density):
        return
    rows = task.problem.index[~np.isfinite(losses) & task.problem.units.present]
    where = f"The loss is not finite in rows {listing(rows, 5)}" if len(rows) else "The prior is not finite"
    raise FitError(
        f"{where} at any start that was tried. Check for missing values, for values that the distribution "
        "cannot give, and for parameters outside their range."
    )


def check_draws(task: Task, objective: Objective, theta: np.ndarray) -> None:
    """Pass on the loss's own warnings at the draws, and refuse a simulator that fails beside them."""
    typical = objective.adjust(theta[:: max(1, len(theta) // 512)])
    for message in objective.scorer.warnings(objective.model, typical):
        task.run.record.warn(message)
    if score := simulated_score(objective.scorer):
        # A sampler rejects a point where the loss is NaN, which would cut the posterior off silently.
        for point in 2 * typical[:64] - typical.mean(axis=0):
            if np.isnan(row_losses(task.objective, point)[1]):
                raise Simulations(task.problem, score).failure(point)


def is_proper(task: Task, start: np.ndarray) -> bool:
    """Whether a bounded loss leaves the posterior a finite mass. If not, the user is warned."""
    problem, power, faults = task.problem, task.loss._density_power, []
    if improper := problem.parameters.improper:
        faults.append(
            f"{task.loss!r} is flat far from the data, so the flat prior on {listing(improper)} "
            "leaves the posterior improper. Use a proper prior, such as the default one."
        )
    if power is not None and not problem.likelihood.noise_is_floored:
        can_collapse = not task.loss._collapses_only_on_ties or _fits_many_rows_exactly(problem, start, power)
        if can_collapse and (scales := _collapsing_scales(problem, start, power)):
            faults.append(
                f"{task.loss!r} falls without limit as the noise set by {task.names_of(scales)} shrinks around a few "
                "rows, and this prior does not stop it, so the posterior is improper. Use an inverse-gamma prior "
                "on the variance, or bound the scale away from 0."
            )
    for fault in faults:
        task.run.record.warn(f"{fault} The draws describe only the mode near the data.")
    return not faults


def _fits_many_rows_exactly(problem: Problem, start: np.ndarray, power: float) -> bool:
    """Whether ties, or one row for each coefficient, exceed the share b (1 + b)^(−3/2) that collapses a beta loss."""
    rows = [y if y.ndim == 2 else y.ravel() for y in problem.y]
    is_zero = modelled_zeros(problem)
    if is_zero.any():
        rows = [rows[0][~is_zero]]
    tied = max(np.unique(values, axis=0, return_counts=True)[1].max() for values in rows)
    # The effects' prior keeps them from fitting a row each, unless they are about as many as the rows.
    effects = sum(problem.model.split(start)[name].size for name in problem.latent.blocks)
    coefficients = start.size - 1 - (effects if 2 * effects <= problem.count else 0)
    return max(tied, problem.frequency.max(), coefficients) > problem.count * power * (1 + power) ** -1.5


def _collapsing_scales(problem: Problem, start: np.ndarray, power: float) -> list[int]:
    """The coordinates along which the density's peak outgrows the prior's penalty."""
    if start.size > modes.MAX_COORDINATES:
        return []
    steps = np.vstack([np.eye(start.size), -np.eye(start.size)])
    probes = np.vstack([start + 20 * steps, start + 40 * steps, start])
    peak, log_prior = in_blocks(lambda block: _log_peaks_and_priors(problem.model, block), probes, 16)
    with np.errstate(all="ignore"):
        near, far = np.split(peak[:-1] - peak[-1], 2)
        log_penalty = np.log(np.maximum(log_prior[-1] - log_prior[len(steps) : -1], 1))
        collapses = (far > near + 5) & (log_penalty < power * far + 6)
    return np.unique(np.flatnonzero(collapses) % start.size).tolist()


@compiled
def _log_peaks_and_priors(model: CompiledModel, theta: Array) -> tuple[Array, Array]:
    def at_point(point: Array) -> tuple[Array, Array]:
        distributions = [site.distribution for site in model(point).sites]
        peaks = [jnp.max(log_peak(rows)) for rows in distributions if not is_discrete(rows)]
        return jnp.max(jnp.array([-jnp.inf, *peaks])), jnp.asarray(model.log_prior(point), dtype=float)

    return jax.vmap(at_point)(theta)


def check_integrals(task: Task, theta: np.ndarray) -> None:
    """Verify at these points any quadrature on which a power loss relies."""
    power = task.loss._density_power
    if power is not None and task.problem.pilot is None:
        for point in theta:
            for site in _sites_without_closed_form(task.problem.model, point):
                check_power_integral(site.distribution, power)


@compiled
def _sites_without_closed_form(model: CompiledModel, theta: Array) -> list[Site]:
    return [site for site in model(theta).sites if not has_closed_form(site.distribution)]


def is_spiked(task: Task, theta: np.ndarray) -> bool:
    """Whether the fitted density is so sharply spiked that a power loss's gradient has barely a variance."""
    power = task.loss._density_power
    if not (power and task.problem.likelihood.may_spike):
        return False
    return bool(_has_infinite_integral(task.problem.model, theta, 3.0 * power))


@compiled
def _has_infinite_integral(model: CompiledModel, theta: Array, power: Array) -> Array:
    is_infinite = jnp.array(False)
    for distribution, _ in model(theta).sites:
        if has_closed_form(distribution) and not is_discrete(distribution):
            is_infinite |= jnp.any(log_power_integral(distribution, power) == jnp.inf)
    return is_infinite


def check_spikes(task: Task, theta: np.ndarray) -> None:
    """Warn if the fitted density `is_spiked`."""
    if is_spiked(task, theta):
        problem = task.problem
        caveat = f"Judged on a sample of {plural(problem.count, 'row')}: " if problem.partitions else ""
        task.run.record.warn(
            f"{caveat}The fitted density has so sharp a spike (as a gamma with a small shape has at 0) that "
            f"{task.loss!r} is ruled by the few rows in it. The fit is biased and its intervals are too narrow. "
            "Use a smaller power, or Robust()."
        )


def check_separation(task: Task, theta: np.ndarray) -> None:
    """Warn if some coefficients could grow for ever and fit better all the way."""
    problem, loss = task.problem, task.loss
    if (
        not (problem.likelihood.may_separate and has_useful_mode(problem))
        or loss.bounded
        or not (loss.predictive or loss._is_likelihood)
    ):
        return
    end = modes.find_mode(task.objective.replace(with_prior=0.0), theta, steps=25)
    separated = separated_coordinates(task, end)
    if not separated.size:
        return
    if any(problem.parameters.coordinates[i] in problem.parameters.improper for i in separated.tolist()):
        raise FitError(
            f"The data are separated along {task.names_of(separated)}, so with flat priors there is no posterior."
        )
    task.run.record.warn(
        f"The data show separation: some rows are predicted perfectly as {task.names_of(separated)} grows without "
        "limit, so the prior decides its size."
    )


def separated_coordinates(task: Task, end: modes.Mode) -> np.ndarray:
    """The coordinates that were running to infinity where a minimisation of the loss alone ended."""
    if end.drift is None:
        return np.zeros(0, dtype=int)
    is_running = np.abs(end.drift) > 0.05 * np.abs(end.drift).max()
    # Noise that runs off is no separation: a negative binomial's size does so whenever the counts look Poisson.
    positions = task.problem.model.split(np.arange(is_running.size))
    for block in positions.keys() & set(task.problem.likelihood.noise_blocks or ()):
        is_running[positions[block]] = False
    # Nor is a run to a simpler family, which can take the intercept with it.
    for block in positions.keys() & set(task.problem.likelihood.limit_blocks):
        is_running[0] &= not is_running[positions[block]].any()
        is_running[positions[block]] = False
    return np.flatnonzero(is_running)
