"""SafeBayes' scores in closed form, by updating a Normal-inverse-gamma posterior one row at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.progress import Tick
from postbayes._models.problem import ConjugateForm

_BLOCK = 100


class _Belief(NamedTuple):
    """A posterior for each rate. The covariance of β is σ² rootᵀ root, which rounding cannot break."""

    mean: Any
    root: Any
    a: Any
    b: Any


def scores(
    form: ConjugateForm, units: Units, rates: np.ndarray, score: str, skip: int, tick: Tick
) -> tuple[np.ndarray, int]:
    """Each rate's total score, and the number of first units that it leaves out.

    Those are `skip`, or more if the score needs the mean of σ² and that does not yet exist at every rate.
    """
    rows = np.argsort(units.codes, kind="stable")
    if units.noun == "row":
        rows, place = units.sequence, np.arange(units.count)
    else:
        rows = np.repeat(rows, units.row_weights[rows].astype(int))
        place = units.codes[rows]
    begins = np.diff(place, prepend=-1) > 0
    if score in ("I-log", "R-square"):
        skip = max(skip, int(np.sum(form.a + rates.min() * np.flatnonzero(begins) / 2 <= 1)))

    prior = _Belief(
        *(
            np.repeat(np.array([each]), len(rates), axis=0)
            for each in (form.mean, form.root.T, form.a, form.b)
        )
    )
    beliefs, totals = (prior,) * (1 if units.noun == "row" else 2), np.zeros(len(rates))
    for first in range(0, len(rows), _BLOCK):
        at = np.minimum(np.arange(first, first + _BLOCK), len(rows) - 1)
        beliefs, each = _advance(beliefs, rates, form.x[rows[at]], form.y[rows[at]], begins[at], score)
        totals += each[(place[at] >= skip) & (np.arange(first, first + _BLOCK) < len(rows))].sum(axis=0)
        tick(min(1.0, (first + _BLOCK) / len(rows)))
    return totals, skip


@compiled
def _advance(
    beliefs: tuple[_Belief, ...], rates: Array, x: Array, y: Array, begins: Array, score: str
) -> tuple[tuple[_Belief, ...], Array]:
    """Score and then learn each row. With clusters, a second belief waits at each one's start to score it."""

    def step(held: tuple[_Belief, ...], row: tuple[Array, ...]) -> tuple[tuple[_Belief, ...], Array]:
        x, y, begins = row
        live = held[0]
        judge = live if len(held) == 1 else jax.tree.map(lambda new, old: jnp.where(begins, new, old), *held)
        return (_learnt(live, rates, x, y), judge)[: len(held)], _scored(judge, x, y, score)

    return jax.lax.scan(step, beliefs, (x, y, begins))


def _learnt(belief: _Belief, rates: Array, x: Array, y: Array) -> _Belief:
    """Potter's square-root update."""
    white, residual = belief.root @ x, y - belief.mean @ x
    gain = rates / (1 + rates * jnp.sum(white**2, axis=1))
    pull = jnp.einsum("ki,kij->kj", white, belief.root)
    shrink = gain / (1 + jnp.sqrt(gain / rates))
    return _Belief(
        belief.mean + (gain * residual)[:, None] * pull,
        belief.root - (shrink[:, None] * white)[:, :, None] * pull[:, None, :],
        belief.a + rates / 2,
        belief.b + gain * residual**2 / 2,
    )


def _scored(belief: _Belief, x: Array, y: Array, score: str) -> Array:
    squared, spread = (y - belief.mean @ x) ** 2, jnp.sum((belief.root @ x) ** 2, axis=1)
    a, b = belief.a, belief.b
    if score == "R-log":
        return (jnp.log(2 * jnp.pi * b) - digamma(a) + a / b * squared + spread) / 2
    variance = b / (a - 1)
    if score == "I-log":
        return (jnp.log(2 * jnp.pi * variance) + squared / variance) / 2
    return squared + variance * spread if score == "R-square" else squared
