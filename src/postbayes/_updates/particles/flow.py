"""Run a flow on a bound model, and say how well it converged."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data import scales
from postbayes._engines import adam
from postbayes._engines.runtime.compiling import compiled
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._updates.particles import starts
from postbayes._updates.particles.energy import FlowEnergy
from postbayes._updates.particles.sampler import Metric, Sampler, Trace
from postbayes._updates.variational.diagnostics import report

_MIN_NETWORK_MOVES = 16
_DRAWS_PER_NETWORK_MOVE = 64
_NETWORK_TRAINING_STEPS = 300
_DISCREPANCY_PARTICLES = 256
_DISCREPANCY_SNAPSHOTS = 32


def run_flow(task: Task, energy: FlowEnergy, particles: int | None) -> np.ndarray:
    """The unconstrained draws. Interacting particles are run twice over, so that the runs can be compared."""
    run, objective, size = task.run, energy.objective, task.problem.model.size
    is_network = bool(task.problem.parameters.opaque)
    interacts = energy.mixture is not None or energy.repulsion is not None
    if is_network:
        runs, particles = 1, particles or 8
    elif interacts:
        runs, particles = 2, particles or 32
    else:
        runs, particles = 1, particles or (64 if objective.cost * size <= 200_000 else 16)
    shape = (runs, particles, size) if interacts else (particles, 1, size)

    if is_network:
        theta = _train_networks(task, FlowEnergy(objective), particles)
        sampler = Sampler(energy, theta.reshape(shape), Metric.identity(size, dense=False), run.rng)
        sampler.step_size /= 30
        moves = max(_MIN_NETWORK_MOVES, run.draws // _DRAWS_PER_NETWORK_MOVE)
        trace, r_hats = sampler.run_locally(moves, run.progress), None
    else:
        # The particles find their modes alone, each with its own step size, so a poor start holds no other back.
        theta = _initial_particles(task, objective, runs * particles)
        sampler = Sampler(FlowEnergy(objective), theta[:, None], Metric.identity(size, dense=True), run.rng)
        modes = sampler.find_modes(run.progress)
        if interacts:
            sampler = Sampler(energy, run.rng.permutation(modes).reshape(shape), sampler.metric, run.rng)
        trace, r_hats = sampler.run_to_equilibrium(
            modes, run.draws, run.progress, rounds=3 if interacts else 4
        )

    step_size = float(np.median(sampler.step_size))
    details = {"runs": runs, "step": step_size, "steps": trace.steps, "acceptance": trace.acceptance}
    run.record.choose(engine="Langevin flow", particles=particles, flow=details)
    _check_discrepancy(task, trace, sampler)
    _check_divergences(task, trace)
    if energy.mixture is not None and task.loss._is_log_loss:
        _check_memorising(task, objective, trace)
    if r_hats is None:
        _check_trend(task, trace)
    else:
        _check_agreement(task, trace, r_hats)
    return trace.draws(run.draws)


def _initial_particles(task: Task, objective: Objective, count: int) -> np.ndarray:
    """Draws from the prior, unless the model has a robust start or the prior cannot be drawn from."""
    if task.problem.pilot or task.problem.parameters.improper:
        theta = starts.scatter_around_pilots(task, count)
    else:
        theta = starts.sample_prior(task, count, rough=True).draws
    return starts.shrink_poor_starts(task, objective, theta, margin=50 + 5 * task.problem.model.size)


def _train_networks(task: Task, energy: FlowEnergy, count: int) -> np.ndarray:
    """Networks after a few steps of Adam, which leaves the initial weights much faster than the flow would."""
    step_sizes = adam.cosine_decay(0.03, _NETWORK_TRAINING_STEPS)
    descents = [
        adam.descend(energy, weights[None], step_sizes) for weights in starts.initial_weights(task, count)
    ]
    return np.vstack(
        adam.finish_together(descents, step_sizes.size, task.run.progress.stage("Finding a start"))
    )


# The kernel gradient discrepancy


def stein_kernel(z: np.ndarray, drift: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of points, the Stein kernel, whose mean is the squared discrepancy, and the base kernel k.

    With u = z − z′ in d dimensions, drifts s and s′, b = width² + |u|² and k = width / √b, the Stein kernel is

        k (sᵀs′ + ((s − s′)ᵀu + d) / b − 3 |u|² / b²).
    """
    z = z - z.mean(axis=0)
    norms, products = np.sum(z**2, axis=1), drift @ z.T
    u_squared = np.maximum(norms[:, None] + norms - 2 * z @ z.T, 0)
    drift_along_u = np.diag(products)[:, None] + np.diag(products) - products - products.T
    b = width**2 + u_squared
    k = width / np.sqrt(b)
    return k * (drift @ drift.T + (drift_along_u + z.shape[1]) / b - 3 * u_squared / b**2), k


@np.errstate(all="ignore")
def discrepancy(sampler: Sampler, theta: np.ndarray, drift: np.ndarray) -> tuple[float, float]:
    """The discrepancy over snapshots of the particles, in whitened coordinates, and what exact draws would leave.

    It is the kernel Stein discrepancy with the drift in place of the score, so it needs no density (Chazal,
    Kanagawa, Shen, Korba and Oates 2025). It cannot see the weights of separated modes.
    """
    size, thinning, means = theta.shape[-1], math.ceil(len(theta) / _DISCREPANCY_SNAPSHOTS), []
    for systems, drifts in zip(theta[::thinning], drift[::thinning], strict=True):
        z = sampler.metric.whiten(systems.reshape(-1, size)[:_DISCREPANCY_PARTICLES])
        whitened_drift = sampler.metric.whiten_gradient(drifts.reshape(-1, size)[:_DISCREPANCY_PARTICLES])
        terms, kernel = stein_kernel(z, whitened_drift, size**0.5)
        interaction = _interaction_curvature(sampler, systems, kernel) if systems.shape[1] > 1 else 0.0
        means.append([terms.mean(), np.trace(terms) / terms.size, interaction / terms.size])
    square, diagonal, interaction = np.mean(means, axis=0)
    return float(np.sqrt(square)), float(np.sqrt(np.fmax(diagonal, interaction)))


def _interaction_curvature(sampler: Sampler, theta: np.ndarray, kernel: np.ndarray) -> float:
    """Estimate Σᵢⱼ kᵢⱼ tr(∂²energy / ∂θᵢ ∂θⱼ), from a random direction whose covariance is the kernel.

    Interacting particles fluctuate together, so their drifts are correlated even at rest. By Stein's identity that
    adds this much to the sum of the Stein kernel.
    """
    size, step = theta.shape[2], np.median(sampler.step_size) / 10
    variances, axes = np.linalg.eigh(np.nan_to_num(kernel))
    noise = sampler.rng.standard_normal((len(kernel), size))
    direction = np.zeros(theta.shape)
    direction.reshape(-1, size)[: len(kernel)] = sampler.metric((axes * np.sqrt(variances.clip(0))) @ noise)
    _, drift_behind = sampler.evaluate(theta - step * direction)
    _, drift_ahead = sampler.evaluate(theta + step * direction)
    return float(np.sum(direction * (drift_behind - drift_ahead)) / (2 * step))


# Verdicts


def _check_discrepancy(task: Task, trace: Trace, sampler: Sampler) -> None:
    """Report whether the particles rest under their drift, which they do up to twice the discrepancy's floor."""
    value, floor = discrepancy(sampler, trace.theta, trace.drift)
    task.run.record.choose(discrepancy_floor=floor)
    figures = (
        f"Their kernel gradient discrepancy is {value:.3g}, and exact draws would leave about {floor:.3g}."
    )
    if value <= 2 * floor:
        report(task, "kernel gradient discrepancy", value, "pass", f"The particles are at rest. {figures}")
    else:
        text = f"The particles have not come to rest. {figures} The posterior may be improper, or have a hard edge."
        report(task, "kernel gradient discrepancy", value, "fail", text)


def _check_divergences(task: Task, trace: Trace) -> None:
    """Report whether the step size served everywhere."""
    check, has_moved = "divergences of the flow", np.ptp(trace.theta, axis=0).any(axis=(1, 2))
    if not has_moved.all():
        report(
            task, check, 1.0, "fail", "The flow failed: some particles never moved. Do not use these draws."
        )
    elif trace.divergent > 0.02 and not task.problem.parameters.opaque:
        text = (
            f"{trace.divergent:.0%} of the flow's moves diverged, so part of the posterior may be missed. Use "
            "tighter priors, or a non-centred form of the model."
        )
        report(task, check, trace.divergent, "warn", text)
    else:
        report(task, check, trace.divergent, "pass", f"{trace.acceptance:.0%} of the moves were accepted.")


def _check_agreement(task: Task, trace: Trace, r_hats: np.ndarray) -> None:
    """Report whether the particles forgot their starts, which the discrepancy cannot tell of separated modes."""
    check, worst, margin = "agreement of starts", float(r_hats.max()), trace.r_hat_limit - 1
    if worst <= 1 + margin:
        report(task, check, worst, "pass", "Particles from different starts agree.")
        return
    figures = f"R-hat is up to {worst:.3f}, for {task.names_of(np.flatnonzero(r_hats > 1 + margin))}"
    if worst <= 1 + 2 * margin:
        report(task, check, worst, "note", f"{figures}. More draws would lower it.")
        return
    text = (
        f"Particles from different starts disagree: {figures}. The shares of separate modes may reflect the starts "
        "and not the posterior. Ask for more draws, and look for several modes or an improper posterior."
    )
    report(task, check, worst, "warn" if worst <= 1 + 5 * margin else "fail", text)


def _check_memorising(task: Task, objective: Objective, trace: Trace) -> None:
    """Report whether a mixture under the log score has split the rows among its particles, and so memorised them."""
    check, particles = "particles behind a row", trace.theta.shape[2]
    typical = scales.median(_effective_particles(objective, trace.theta[-1, 0]), task.problem.frequency)
    if typical >= min(3, 1 + particles / 8):
        report(task, check, typical, "pass", f"The typical row owes its density to {typical:.0f} particles.")
        return
    text = (
        f"The typical row owes its density to only {typical:.1f} of the {particles} particles, so the "
        "mixture may have learnt the rows by heart, and may predict new ones badly. Use more particles, a lower "
        "rate or losses.MMD(), and compare log_score on held-out rows."
    )
    report(task, check, typical, "warn", text)


@compiled
def _effective_particles(objective: Objective, theta: Array) -> Array:
    """For each row, 1 / Σⱼ rⱼ², where rⱼ is particle j's share of the row's density under the mixture."""
    return 1 / jnp.sum(jax.nn.softmax(-jax.vmap(objective.losses)(theta), axis=0) ** 2, axis=0)


def _check_trend(task: Task, trace: Trace) -> None:
    """Report whether the energy has stopped falling. Networks never meet, so no more can be asked of them."""
    early, late = (half.mean(axis=0) for half in np.array_split(trace.energies, 2))
    # At rest the energy of d coordinates has an sd of about √(d / 2).
    fall = float(np.mean(early - late) / np.sqrt(trace.theta[0, 0].size / 2))
    if fall <= 2:
        report(task, "trend of the energy", fall, "pass", "The energy has levelled off.")
    else:
        text = f"The networks were still learning: their energy fell by {fall:.1f} sds. Ask for more draws."
        report(task, "trend of the energy", fall, "warn", text)
