"""BlackJAX's No-U-Turn sampler, in coordinates whitened by the mode or by the warm-up's own draws."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import WITHOUT_YNN, compiled
from postbayes._engines.runtime.parallel import block_size, has_executor, on_workers
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.target import CHAINS, Sample, Target
from postbayes._engines.whitening import Whitening
from postbayes._errors import FitError

_DEPTH = 10
_ACCEPTANCE = 0.8
_CAREFUL_ACCEPTANCE = 0.97
_WINDOWS = (10, 10, 15, 20, 30, 50, 80, 120, 60)
"""Warm-up steps between changes of coordinates. The last window tunes the step size alone."""


class _Tuner(NamedTuple):
    """The state of dual averaging (Hoffman and Gelman 2014, section 3.2), and the acceptance it aims at."""

    log_step: Any
    log_step_mean: Any
    error: Any
    steps: Any
    anchor: Any
    goal: Any

    def after(self, acceptance: Array) -> "_Tuner":
        count = self.steps + 1
        error = self.error + (self.goal - acceptance - self.error) / (count + 10)
        log_step = self.anchor - jnp.sqrt(count) / 0.1 * error
        mean = self.log_step_mean + count**-0.75 * (log_step - self.log_step_mean)
        return self._replace(log_step=log_step, log_step_mean=mean, error=error, steps=count)


class _Steps(NamedTuple):
    """One row for each transition."""

    theta: Any
    slope: Any
    divergent: Any
    depth: Any
    energy: Any


@dataclass(frozen=True)
class _Chain:
    theta: np.ndarray
    seed: int
    taken: int = 0


def sample(
    target: Target,
    starts: np.ndarray,
    covariance: np.ndarray | None,
    draws: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Sample:
    """Take `draws` draws a chain, from one start each. After a divergence, go again with smaller steps."""
    chains = [_Chain(start, int(rng.integers(2**62))) for start in starts]
    if covariance is None:
        whitening, windows = Whitening.diagonal(np.full(starts.shape[1], 0.1)), _WINDOWS
    else:
        whitening, windows = Whitening.of_covariance(covariance), _WINDOWS[4:]

    step = 0.5
    for goal in (_ACCEPTANCE, _CAREFUL_ACCEPTANCE):
        tick = progress.stage("Warming up")
        for index, length in enumerate(windows):
            steps, step = _run(target, whitening, chains, length, step, goal, None)
            tick(sum(windows[: index + 1]) / sum(windows))
            if index < len(windows) - 1:
                late = [each[:, length // 4 :].reshape(-1, starts.shape[1]) for each in steps[:2]]
                if np.isfinite(late).all():
                    whitening = Whitening.of_draws(*late)
        steps, _ = _run(target, whitening, chains, draws, step, None, progress.stage("Sampling"))
        if not steps.divergent.any():
            break
        windows = _WINDOWS[-2:]
    if not np.isfinite(steps.energy).all():  # pyright: ignore[reportPossiblyUnboundVariable]
        raise FitError("The sampler reached values at which the posterior is not finite; it may be improper.")
    return _summarised(steps, step)  # pyright: ignore[reportPossiblyUnboundVariable]


def _summarised(steps: _Steps, step: float) -> Sample:
    divergences, saturated = int(steps.divergent.sum()), float(np.mean(steps.depth >= _DEPTH))
    energy_mixing = np.mean(np.diff(steps.energy) ** 2, axis=1) / (steps.energy.var(axis=1) + 1e-300)
    statistics = {
        "divergences": divergences,
        "step_size": step,
        "share_at_max_depth": saturated,
        "e_bfmi": float(energy_mixing.min()),
    }
    doubt = (
        f"{divergences} of {steps.divergent.size} NUTS transitions diverged, even with small steps, so part "
        "of the posterior may be missed. Tighter priors or a non-centred form of the model usually cure it."
    )
    return Sample(steps.theta, "nuts", statistics, (doubt,) if divergences else ())


def _run(
    target: Target,
    whitening: Whitening,
    chains: list[_Chain],
    length: int,
    step: float,
    goal: float | None,
    tick: Tick | None,
) -> tuple[_Steps, float]:
    """Advance every chain, tuning the step size if there is a goal. Returns the step size to go on with."""
    log_step = float(np.log(step))
    tuners = [_Tuner(log_step, log_step, 0.0, 0.0, log_step + 0.5, goal or 0.0)] * CHAINS
    most = block_size(whitening.scale.size, 2**18, 256)
    # Each call is held to a fraction of a second by its count of gradients, so that Ctrl-C is heard.
    gradients = np.int64(max(1, 2e7 // (target.cost + 8 * whitening.directions.size // 100 + 300)))
    parts: list[list[_Steps]] = [[] for _ in chains]
    ends = [chain.taken + length for chain in chains]

    seconds = 5.0 if has_executor() else 0.2

    def advance(job: tuple[_Chain, _Tuner, int]) -> tuple[_Chain, _Tuner, list[_Steps]]:
        (chain, tuner, end), began, taken = job, time.monotonic(), []
        while chain.taken < end and time.monotonic() - began < seconds:
            span = np.array([chain.seed, chain.taken, min(end, chain.taken + most), gradients])
            count, tuner, steps = _advance(
                target, whitening, chain.theta, tuner, span, np.bool_(goal is not None), most
            )
            taken.append(_Steps(*(each[:count] for each in steps)))
            chain = _Chain(steps.theta[count - 1], chain.seed, chain.taken + int(count))
        return chain, tuner, taken

    while unfinished := [index for index, chain in enumerate(chains) if chain.taken < ends[index]]:
        jobs = [(chains[index], tuners[index], ends[index]) for index in unfinished]
        for index, (chain, tuner, taken) in zip(unfinished, on_workers(advance, jobs), strict=True):
            chains[index], tuners[index] = chain, tuner
            parts[index] += taken
        if tick:
            tick(1 - (sum(ends) - sum(chain.taken for chain in chains)) / (CHAINS * length))
    joined = [_Steps(*map(np.concatenate, zip(*part, strict=True))) for part in parts]
    step = float(np.exp(np.median([tuner.log_step_mean for tuner in tuners])))
    return _Steps(*map(np.stack, zip(*joined, strict=True))), step


@partial(compiled, options=WITHOUT_YNN)
def _advance(
    target: Target, whitening: Whitening, origin: Array, tuner: _Tuner, span: Array, tune: Array, most: int
) -> tuple[Any, _Tuner, _Steps]:
    """Take transitions `first` to `last` of the chain with this seed, or fewer if the gradients run out."""
    from blackjax.mcmc import nuts

    seed, first, last, gradients = span
    kernel: Any = nuts.build_kernel()
    ones, offset = jnp.ones_like(origin), whitening.thrifty()

    def log_density(z: Array) -> Array:
        return target(origin + offset(z))

    def transition(carry: tuple) -> tuple:
        count, spent, state, tuner, rows = carry
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), first + count)
        state, info = kernel(key, state, log_density, jnp.exp(tuner.log_step), ones, _DEPTH)
        tuned = tuner.after(jnp.nan_to_num(info.acceptance_rate))
        tuner = jax.tree.map(lambda new, old: jnp.where(tune, new, old), tuned, tuner)
        row = (
            state.position,
            state.logdensity_grad,
            info.is_divergent,
            info.num_trajectory_expansions,
            info.energy,
        )
        rows = tuple(column.at[count].set(value) for column, value in zip(rows, row, strict=True))
        return count + 1, spent + info.num_integration_steps, state, tuner, rows

    wide, narrow = jnp.zeros((most, origin.size)), jnp.zeros(most)
    state = nuts.init(jnp.zeros_like(origin), log_density)
    count, _, _, tuner, (z, slopes, *rest) = jax.lax.while_loop(
        lambda carry: (first + carry[0] < last) & (carry[1] < gradients),
        transition,
        (0, 0, state, tuner, (wide, wide, narrow, narrow, narrow)),
    )
    # The gradient in z is the gradient in theta times the whitening map; undo that.
    undo = 1 / (1 + whitening.stretch) - 1
    slopes = (slopes + (slopes @ whitening.directions * undo) @ whitening.directions.T) / whitening.scale
    return count, tuner, _Steps(origin + jax.vmap(whitening)(z), slopes, *rest)
