"""Ways in which a posterior can fail to exist, or rest on the prior alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import modes
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._errors import FitError, listing
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import (
    check_power_integral,
    has_closed_form,
    is_discrete,
    log_peak,
    log_power_integral,
)
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.pilots import row_losses
from postbayes._objective.simulation.runs import Simulations
from postbayes._objective.task import Task
from postbayes.losses._simulated import simulated_score


def check_start(task: Task, start: np.ndarray) -> None:
    """Refuse a posterior that is undefined at the best start found, and say where."""
    losses, height = row_losses(task.objective, start)
    if np.isfinite(height):
        return
    rows = task.problem.index[~np.isfinite(losses) & (task.problem.frequency > 0)]
    where = f"The loss is not finite in rows {listing(rows, 5)}" if len(rows) else "The prior is not finite"
    raise FitError(
        f"{where} at any start that was tried. Check for missing values, for values that the distribution "
        "cannot give, and for parameters outside their range."
    )


def is_proper(task: Task, start: np.ndarray) -> bool:
    """Whether a bounded loss leaves the posterior a finite mass. If not, the user is warned."""
    faults = []
    if improper := task.problem.parameters.improper:
        faults.append(
            f"{task.loss!r} is flat far from the data, so the flat prior on {listing(improper)} "
            "leaves the posterior improper. Use a proper prior, such as the default one."
        )
    if (
        task.loss._density_power is not None
        and not task.problem.likelihood.noise_is_floored
        and (scales := _collapsing(task, start)).size
    ):
        faults.append(
            f"{task.loss!r} falls without limit as the noise set by {task.names(scales)} shrinks around a few "
            "rows, and this prior does not stop it, so the posterior is improper. Use an inverse-gamma prior "
            "on the variance, or bound the scale away from 0."
        )
    for fault in faults:
        task.run.record.warn(f"{fault} The draws describe only the mode near the data.")
    return not faults


def check_integrals(task: Task, theta: np.ndarray) -> None:
    """Where a power loss relies on quadrature, verify it at these points."""
    power = task.loss._density_power
    if power is not None and task.problem.pilot is None:
        for each in theta:
            for site in _unverified_sites(task.problem.model, each):
                check_power_integral(site.distribution, power)


def is_spiked(task: Task, theta: np.ndarray) -> bool:
    """Whether the fitted density is so sharply spiked that a power loss's gradient has barely a variance."""
    power = task.loss._density_power
    if not (power and task.problem.likelihood.may_spike):
        return False
    return not _has_integral(task.problem.model, theta, 3.0 * power)


def check_spikes(task: Task, theta: np.ndarray) -> None:
    """Warn of such a spike."""
    if is_spiked(task, theta):
        task.run.record.warn(
            f"The fitted density has so sharp a spike (as a gamma with a small shape has at 0) that {task.loss!r} "
            "is ruled by the few rows in it. The fit is biased and its intervals are too narrow. Use a smaller "
            "power, or Robust()."
        )


def check_draws(task: Task, objective: Objective, theta: np.ndarray) -> None:
    """Pass on the loss's own doubts at the draws, and refuse a simulator that fails beside them."""
    typical = objective.warped(theta[:: max(1, len(theta) // 512)])
    for doubt in objective.scorer.doubts(objective.model, typical):
        task.run.record.warn(doubt)
    if score := simulated_score(objective.scorer):
        # A sampler rejects a point where the loss is NaN, which would cut the posterior off silently.
        around = 2 * typical[:64] - typical.mean(axis=0)
        if failed := [each for each in around if np.isnan(row_losses(task.objective, each)[1])]:
            raise Simulations(task.problem, score).failure(failed[0])


def check_separation(task: Task, theta: np.ndarray) -> None:
    """Warn if some coefficients could grow for ever and fit better all the way."""
    if (
        not (task.problem.likelihood.may_separate and has_useful_mode(task.problem))
        or task.loss.bounded
        or not task.loss.predictive
    ):
        return
    if (
        loose := separated(task, modes.find_mode(task.objective.replace(with_prior=0.0), theta, steps=25))
    ).size:
        if set(task.problem.parameters.improper) & {
            task.problem.parameters.coordinates[each] for each in loose
        }:
            raise FitError(
                f"The data are separated along {task.names(loose)}, so with flat priors there is no posterior."
            )
        task.run.record.warn(
            f"The data show separation: some rows are predicted perfectly as {task.names(loose)} grows without "
            "limit, so the prior decides its size."
        )


def separated(task: Task, mode: modes.Mode) -> np.ndarray:
    """The coordinates along which a climb of the loss alone was running away."""
    if mode.drift is None:
        return np.zeros(0, dtype=int)
    running = np.flatnonzero(np.abs(mode.drift) > 0.05 * np.abs(mode.drift).max())
    return np.array(
        [each for each in running.tolist() if task.problem.parameters.coordinates[each] != "size"], dtype=int
    )


def _collapsing(task: Task, start: np.ndarray) -> np.ndarray:
    """The coordinates along which the density's peak outgrows the prior's penalty."""
    power, problem = task.loss._density_power, task.problem
    assert power is not None
    if task.loss._collapses_only_on_ties:
        # The beta loss falls only if enough rows can be fitted exactly: ties, or one row a coefficient.
        rows = [y.reshape(-1, *y.shape[1:2]) if y.ndim == 2 else y.ravel() for y in problem.y]
        tied = max(np.unique(each, axis=0, return_counts=True)[1].max() for each in rows)
        # The effects' prior keeps them from fitting a row each, unless they are about as many as the rows.
        effects = sum(problem.model.split(start)[name].size for name in problem.latent.blocks)
        coefficients = start.size - 1 - (effects if 2 * effects <= problem.count else 0)
        if max(tied, problem.frequency.max(), coefficients) <= problem.count * power * (1 + power) ** -1.5:
            return np.zeros(0, dtype=int)
    steps = (
        np.vstack([np.eye(start.size), -np.eye(start.size)])
        if start.size <= modes.MOST_COORDINATES
        else np.zeros((0, start.size))
    )
    probes = np.vstack([start + 20 * steps, start + 40 * steps, start])
    peak, log_prior = in_blocks(lambda block: _peaks_and_priors(problem.model, block), probes, 16)
    near, far = np.split(peak[:-1] - peak[-1], 2)
    with np.errstate(all="ignore"):
        penalty = np.log(np.maximum(log_prior[-1] - log_prior[len(steps) : -1], 1))
        collapses = (far > near + 5) & (penalty < power * far + 6)
    return np.unique(np.flatnonzero(collapses) % start.size)


@compiled
def _peaks_and_priors(model: CompiledModel, theta: Array) -> tuple[Array, Array]:
    def at(point: Array) -> tuple[Array, Array]:
        peaks = [
            jnp.max(log_peak(site.distribution))
            for site in model(point).sites
            if not is_discrete(site.distribution)
        ]
        return jnp.max(jnp.array([-jnp.inf, *peaks])), jnp.asarray(model.log_prior(point), dtype=float)

    return jax.vmap(at)(theta)


@compiled
def _has_integral(model: CompiledModel, theta: Array, power: Array) -> Array:
    known = [site.distribution for site in model(theta).sites if has_closed_form(site.distribution)]
    continuous = [each for each in known if not is_discrete(each)]
    return ~jnp.any(
        jnp.array([False, *(jnp.any(log_power_integral(each, power) == jnp.inf) for each in continuous)])
    )


@compiled
def _unverified_sites(model: CompiledModel, theta: Array) -> list[Site]:
    return [site for site in model(theta).sites if not has_closed_form(site.distribution)]
