"""Survival curves P(T > t) of new rows, under each draw of a model that gives every row a distribution."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import PyTree, compiled, on_device
from postbayes._models.compiled import Site
from postbayes._models.distributions import tails

_TIMES_AT_ONCE = 16


def survival_of_rows(
    sites: Callable[[PyTree, PyTree], tuple[Site, ...]],
    draws: PyTree,
    rows: Iterator[tuple[PyTree, PyTree]],
    times: np.ndarray,
) -> Iterator[np.ndarray]:
    """Each row's curves, shaped (draws, times). A row comes with its group effects under each draw, or None."""
    draws = on_device(draws)
    blocks = np.resize(times, (-(-times.size // _TIMES_AT_ONCE), _TIMES_AT_ONCE))
    for row, effects in rows:
        curves = [_survival(sites, draws, row, effects, block) for block in blocks]
        yield np.hstack(curves)[:, : times.size]


@compiled
def _survival(
    sites: Callable[[PyTree, PyTree], tuple[Site, ...]],
    draws: PyTree,
    row: PyTree,
    effects: PyTree,
    times: Array,
) -> Array:
    def of_draw(draw: PyTree, effect: PyTree) -> Array:
        (site,) = sites(draw, row if effect is None else row | effect)

        def at_time(time: Array) -> Array:
            areas = tails(site.distribution, time)
            assert areas is not None
            return jnp.reshape(areas[1], ())

        return jax.vmap(at_time)(times)

    return jax.vmap(of_draw)(draws, effects)
