"""Posterior predictive checks of the residuals' shape."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._checks import simulation
from postbayes._checks.findings import Finding, inapplicable
from postbayes._checks.ordinary import Ordinary
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import centre, is_discrete
from postbayes._models.distributions.properties import bounds, innermost
from postbayes.losses._base import by_row

_DRAWS = 1000
_STATISTICS = (
    # In words when it is too high and too low, and the least gap that matters, however large the table.
    ("residuals more skewed to the right", "residuals more skewed to the left", 0.2),
    ("heavier tails", "lighter tails", 0.5),
    ("a larger extreme residual", "a smaller extreme residual", 0.0),
    ("more zeros", "fewer zeros", 0.01),
)


def replicate(ordinary: Ordinary) -> Finding:
    """Compare the third moment, kurtosis, largest residual and share of zeros with those of simulated data.

    Simulation stops as soon as more of it would not change the verdict.
    """
    name, problem = "predictive checks", ordinary.task.problem
    if not simulation.can_simulate(problem):
        return inapplicable(name, "the model gives only a density for its rows, and cannot simulate them")
    copies = on_device(simulation.copies(problem))
    order = np.random.default_rng(0).permutation(len(ordinary.theta))
    block, gaps = block_size(copies.size, 2**15, 64), np.zeros((0, len(_STATISTICS)))
    while True:
        seeds = np.arange(len(gaps), len(gaps) + block)
        theta = ordinary.theta[order[seeds % len(order)]]
        gaps = np.vstack([gaps, _gaps(problem.model, copies, theta, seeds)])
        known = np.isfinite(gaps).all(axis=0)
        if not known.any():
            return inapplicable(
                name, "the rows are not single numbers with a mean, so they have no residuals"
            )
        gaps[:, ~known] = 0
        rarer, sizes = (
            np.minimum(np.sum(gaps >= 0, axis=0), np.sum(gaps <= 0, axis=0)),
            np.median(gaps, axis=0),
        )
        is_usual, matters = rarer >= 0.005 * _DRAWS, np.abs(sizes) > [least for *_, least in _STATISTICS]
        is_odd = ~is_usual if len(gaps) >= _DRAWS else (rarer == 0) & (np.abs(sizes) > 5 * gaps.std(axis=0))
        if len(gaps) >= 64 and ((is_odd & matters).any() or (is_usual | is_odd).all()):
            break

    chance = min(1.0, 2 * rarer.min() / len(gaps))
    if not is_odd.any():
        return Finding(name, chance, "pass", "The data look like data simulated from the model.")
    words = [str(_STATISTICS[at][int(sizes[at] < 0)]) for at in np.flatnonzero(is_odd)]
    text = f"Beside data simulated from the model, the real data have {', '.join(words)}"
    if (is_odd & matters).any():
        return Finding(name, chance, "warn", f"{text}.")
    return Finding(name, chance, "note", f"{text}, but by too little to matter.")


@compiled
def _gaps(model: CompiledModel, copies: Array, theta: Array, seeds: Array) -> Array:
    """Each statistic of the real rows less that of simulated ones, for each draw; NaN if there is none."""

    def one(point: Array, seed: Array) -> Array:
        sites = model(point).sites

        def statistics(ys: list[Array], weights: Array) -> Array:
            z, zero = jax.vmap(lambda layer: _residuals(sites, layer))(ys)
            second, third, fourth = (_mean(z**power, weights) for power in (2, 3, 4))
            largest = jnp.max(jnp.where((weights > 0) & ~jnp.isnan(z), jnp.abs(z), -jnp.inf))
            return jnp.array([third, fourth / second**2, largest, _mean(zero, weights)])

        real = statistics([site.y[None] for site in sites], copies.sum(axis=0, keepdims=True))
        return real - statistics(simulation.simulated(sites, jax.random.key(seed), len(copies)), copies)

    return jax.vmap(one)(theta, seeds)


def _mean(values: Array, weights: Array) -> Array:
    known = (weights > 0) & ~jnp.isnan(values)
    return jnp.sum(jnp.where(known, weights * values, 0)) / jnp.sum(jnp.where(known, weights, 0))


def _residuals(sites: tuple[Site, ...], ys: list[Array]) -> tuple[Array, Array]:
    """Each row's standardised residual, and whether it is a count of zero; NaN where that means nothing."""
    residuals: list[Any] = [jnp.nan] * len(sites)
    zeros: list[Any] = [jnp.nan] * len(sites)
    for at, ((distribution, _), y) in enumerate(zip(sites, ys, strict=True)):
        if distribution.event_shape or (middle := centre(distribution)) is None:
            continue
        variance = jnp.nan
        with suppress(NotImplementedError):
            variance = distribution.variance
        # Any scale will do where there is no variance, since real and simulated rows share it.
        residuals[at] = (y - middle) / jnp.sqrt(jnp.where(jnp.isfinite(variance), variance, 1))
        if is_discrete(distribution):
            zeros[at] = jnp.where(bounds(innermost(distribution))[1] > 1, y == 0, jnp.nan)
    return by_row(sites, residuals), by_row(sites, zeros)
