"""BlackJAX's No-U-Turn sampler, in coordinates whitened by the mode or by the warm-up's own draws."""

import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import WITHOUT_YNN, PyTree, compiled
from postbayes._engines.runtime.parallel import block_size, has_executor, on_workers
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.target import CHAINS, Sample, Target
from postbayes._engines.whitening import Whitening
from postbayes._errors import FitError

_MAX_DEPTH = 10
_ACCEPTANCE = 0.8
_CAREFUL_ACCEPTANCE = 0.97
_WINDOWS = (10, 10, 15, 20, 30, 50, 80, 120, 60)
"""Warm-up steps between changes of coordinates. The last window tunes the step size alone."""


class _Adaptation(NamedTuple):
    """Dual averaging of the step size (Hoffman and Gelman 2014, section 3.2). A target acceptance of 0 turns it off."""

    log_step: Array | float = 0.0
    mean_log_step: Array | float = 0.0
    mean_error: Array | float = 0.0
    steps: Array | float = 0.0
    shrinkage_point: Array | float = 0.0
    target_acceptance: Array | float = 0.0

    def update(self, acceptance: Array) -> "_Adaptation":
        """Their equation 6, with t₀ = 10, γ = 0.1 and κ = 0.75."""
        t = self.steps + 1
        error = self.mean_error + (self.target_acceptance - acceptance - self.mean_error) / (t + 10)
        log_step = self.shrinkage_point - jnp.sqrt(t) / 0.1 * error
        mean = self.mean_log_step + t**-0.75 * (log_step - self.mean_log_step)
        return self._replace(log_step=log_step, mean_log_step=mean, mean_error=error, steps=t)


class _Transitions(NamedTuple):
    """What is kept of each transition. Transitions run along the first axis, or the second after chains."""

    theta: np.ndarray
    gradient: np.ndarray
    divergent: np.ndarray
    depth: np.ndarray
    energy: np.ndarray


class _Chain(NamedTuple):
    """Where a chain stands after so many transitions. The seed and that number decide its next key."""

    theta: np.ndarray
    seed: int
    transitions: int = 0
    adaptation: _Adaptation = _Adaptation()


def sample(
    target: Target,
    starts: np.ndarray,
    covariance: np.ndarray | None,
    draws: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Sample:
    """Take `draws` draws a chain, from one start each. After a divergence, go again with smaller steps."""
    if covariance is None:
        whitening, windows = Whitening.diagonal(np.full(starts.shape[1], 0.1)), _WINDOWS
    else:
        whitening, windows = Whitening.of_covariance(covariance), _WINDOWS[4:]
    sampler = _Sampler(target, whitening, [_Chain(start, int(rng.integers(2**62))) for start in starts])

    sampler.warm_up(windows, _ACCEPTANCE, progress.stage("Warming up"))
    kept = sampler.run(draws, tick=progress.stage("Sampling"))
    if kept.divergent.any():
        sampler.warm_up(_WINDOWS[-2:], _CAREFUL_ACCEPTANCE, progress.stage("Warming up"))
        kept = sampler.run(draws, tick=progress.stage("Sampling"))
    if not np.isfinite(kept.energy).all():
        raise FitError("The sampler reached values at which the posterior is not finite; it may be improper.")

    divergences = int(kept.divergent.sum())
    e_bfmi = np.mean(np.diff(kept.energy) ** 2, axis=1) / (kept.energy.var(axis=1) + 1e-300)
    statistics = {
        "divergences": divergences,
        "step_size": sampler.step_size,
        "share_at_max_depth": float(np.mean(kept.depth >= _MAX_DEPTH)),
        "e_bfmi": float(e_bfmi.min()),
    }
    warning = (
        f"{divergences} of {kept.divergent.size} NUTS transitions diverged, even with small steps, so part "
        "of the posterior may be missed. Tighter priors or a non-centred form of the model usually cure it."
    )
    return Sample(kept.theta, "nuts", statistics, (warning,) if divergences else ())


@dataclass
class _Sampler:
    """The chains, and the coordinates and step size that they share."""

    target: Target
    whitening: Whitening
    chains: list[_Chain]
    step_size: float = 0.5

    def warm_up(self, windows: tuple[int, ...], target_acceptance: float, tick: Tick) -> None:
        """Tune the step size in each window, and learn new coordinates from the last three quarters of it."""
        for done, length in enumerate(windows, start=1):
            window = self.run(length, target_acceptance)
            tick(sum(windows[:done]) / sum(windows))
            theta = np.concatenate(window.theta[:, length // 4 :])
            gradients = np.concatenate(window.gradient[:, length // 4 :])
            if done < len(windows) and np.isfinite([theta, gradients]).all():
                self.whitening = Whitening.of_draws(theta, gradients)

    def run(self, length: int, target_acceptance: float = 0.0, tick: Tick | None = None) -> _Transitions:
        """Advance every chain by `length` transitions, tuning the step size if there is an acceptance to aim at."""
        log_step = float(np.log(self.step_size))
        adaptation = _Adaptation(log_step, log_step, 0.0, 0.0, log_step + 0.5, target_acceptance)
        chains = self.chains = [chain._replace(adaptation=adaptation) for chain in self.chains]
        end = chains[0].transitions + length
        advance = partial(_advance_chain, self.target, self.whitening, end, 5.0 if has_executor() else 0.2)

        pieces: list[list[_Transitions]] = [[] for _ in chains]
        unfinished = list(range(len(chains)))
        while unfinished:
            results = on_workers(advance, [chains[index] for index in unfinished])
            for index, (chain, new_pieces) in zip(unfinished, results, strict=True):
                chains[index] = chain
                pieces[index] += new_pieces
            unfinished = [index for index in unfinished if chains[index].transitions < end]
            if tick:
                tick(1 - sum(end - chain.transitions for chain in chains) / (CHAINS * length))
        self.step_size = float(np.exp(np.median([float(chain.adaptation.mean_log_step) for chain in chains])))
        by_chain = [jax.tree.map(lambda *parts: np.concatenate(parts), *of_chain) for of_chain in pieces]
        return jax.tree.map(lambda *parts: np.stack(parts), *by_chain)


def _advance_chain(
    target: Target, whitening: Whitening, end: int, seconds: float, chain: _Chain
) -> tuple[_Chain, list[_Transitions]]:
    """Advance one chain until it has made `end` transitions, or the time is up."""
    capacity = block_size(whitening.scale.size, 2**18, 256)
    # Each call is held to a fraction of a second by its count of gradients, so that Ctrl-C is heard.
    max_gradients = int(max(1, 2e7 // (target.cost + 8 * whitening.directions.size // 100 + 300)))
    began, pieces = time.monotonic(), []
    while chain.transitions < end and time.monotonic() - began < seconds:
        theta, seed, first, adaptation = chain
        span = np.array([seed, first, min(end, first + capacity), max_gradients])
        count, adaptation, columns = _nuts_steps(target, whitening, theta, adaptation, span, capacity)
        pieces.append(_Transitions(*(column[:count] for column in columns)))
        chain = _Chain(pieces[-1].theta[-1], seed, first + int(count), adaptation)
    return chain, pieces


@partial(compiled, options=WITHOUT_YNN)
def _nuts_steps(
    target: Target, whitening: Whitening, origin: Array, adaptation: _Adaptation, span: Array, capacity: int
) -> tuple[Array, _Adaptation, tuple[Array, ...]]:
    """Take transitions `first` to `last` of the chain with this seed, or fewer if the gradients run out.

    Returns their number, the adaptation after them, and the columns of `_Transitions`, `capacity` long.
    """
    from blackjax.mcmc import nuts

    seed, first, last, max_gradients = span
    kernel: PyTree = nuts.build_kernel()
    inverse_mass, to_offset = jnp.ones_like(origin), whitening.skipping_padding()
    # BlackJAX takes the gradient at the start and again in the loop. This way the model is traced only once.
    value_and_gradient = jax.jit(jax.value_and_grad(lambda z: target(origin + to_offset(z))))
    log_density = jax.custom_vjp(lambda z: value_and_gradient(z)[0])
    log_density.defvjp(value_and_gradient, lambda gradient, cotangent: (cotangent * gradient,))

    def should_continue(carry: PyTree) -> Array:
        count, gradients_used, *_ = carry
        return (first + count < last) & (gradients_used < max_gradients)

    def transition(carry: PyTree) -> PyTree:
        count, gradients_used, state, adaptation, columns = carry
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), first + count)
        state, info = kernel(key, state, log_density, jnp.exp(adaptation.log_step), inverse_mass, _MAX_DEPTH)
        adapted = adaptation.update(jnp.nan_to_num(info.acceptance_rate))
        adaptation = jax.tree.map(partial(jnp.where, adaptation.target_acceptance > 0), adapted, adaptation)
        depth = info.num_trajectory_expansions
        row = state.position, state.logdensity_grad, info.is_divergent, depth, info.energy
        columns = tuple(column.at[count].set(value) for column, value in zip(columns, row, strict=True))
        return count + 1, gradients_used + info.num_integration_steps, state, adaptation, columns

    vectors, numbers = jnp.zeros((capacity, origin.size)), jnp.zeros(capacity)
    state = nuts.init(jnp.zeros_like(origin), log_density)
    initial = 0, 0, state, adaptation, (vectors, vectors, numbers, numbers, numbers)
    count, _, _, adaptation, (z, gradients, *rest) = jax.lax.while_loop(should_continue, transition, initial)
    return count, adaptation, (origin + jax.vmap(whitening)(z), whitening.gradient_in_theta(gradients), *rest)
