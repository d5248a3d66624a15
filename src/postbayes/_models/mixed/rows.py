"""Each row's log density as a function of its linear predictor, for any family and many predictors at once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data.formulas import Known
from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import Blocks
from postbayes._models.distributions import log_density
from postbayes._models.regression.families import distribution
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.families.links import CanonicalLink

_BLOCK = 2**13
"""Compiled code takes so many terms at a time, so that it serves tables of every length."""

_LARGEST_PREDICTOR = 80.0
"""Its exponential is finite in single precision."""


@dataclass(frozen=True, eq=False)
class RowLikelihood:
    """The rows' responses and their family.

    Each method takes η shaped (rows, points), and the family's own parameters with the points along their last axis.
    Under a canonical link the results have the precision of η.
    """

    family: Family
    link: str
    y: np.ndarray
    known: Known

    @property
    def trials(self) -> np.ndarray | None:
        """Each row's number of trials."""
        return self.known.trials

    @property
    def is_normal(self) -> bool:
        """Whether `modelled_value` is η plus Normal noise of sd `sigma`."""
        return self.family.models_normal_value and self.link == "identity" and self.known.is_empty

    @property
    def modelled_value(self) -> np.ndarray:
        """The quantity whose mean the link describes."""
        return self.family.modelled_value(self.y, self.trials)

    def take(self, rows: np.ndarray) -> Self:
        """The likelihood of some of the rows, by position."""
        return replace(self, y=self.y[rows], known=self.known.take(rows))

    def log_density(self, eta: np.ndarray, extras: Blocks) -> np.ndarray:
        """The log density."""
        if self.is_normal:
            residuals = (self.modelled_value[:, None] - eta) / extras["sigma"]
            return self.log_constant[:, None] - np.log(extras["sigma"]) - residuals**2 / 2
        if self.canonical is None:
            return self._in_blocks(eta, extras, with_derivatives=False)[0]
        eta = np.minimum(eta, _LARGEST_PREDICTOR)
        values = _column(self.y, eta) * eta
        values -= self.canonical.cumulant(eta, self._trials(eta))
        values += _column(self.log_constant, eta)
        return values

    def derivatives(self, eta: np.ndarray, extras: Blocks) -> tuple[np.ndarray, np.ndarray]:
        """The log density's first derivative in η, and minus its second."""
        if self.is_normal:
            precision = extras["sigma"] ** -2.0
            return (self.modelled_value[:, None] - eta) * precision, np.broadcast_to(precision, eta.shape)
        if self.canonical is None:
            first, second = self._in_blocks(eta, extras, with_derivatives=True)
            return first, second
        mean = self.canonical.mean(np.minimum(eta, _LARGEST_PREDICTOR), self._trials(eta))
        return _column(self.y, eta) - mean, self.canonical.variance(mean, self._trials(eta))

    @cached_property
    def log_constant(self) -> np.ndarray:
        """The part of a Normal or canonical log density that no parameter changes."""
        if self.canonical is not None:
            return self.canonical.log_base(self.y, 1.0 if self.trials is None else self.trials)
        return self.family.log_jacobian(self.y) - np.log(2 * np.pi) / 2

    @property
    def canonical(self) -> CanonicalLink | None:
        """The link if it is the family's canonical one, under which NumPy does the work."""
        link = self.family.canonical_link
        return link if link is not None and link.name == self.link else None

    def _trials(self, eta: np.ndarray) -> np.ndarray:
        return _column(np.ones(1) if self.trials is None else self.trials, eta)

    def _in_blocks(self, eta: np.ndarray, extras: Blocks, *, with_derivatives: bool) -> np.ndarray:
        """Evaluate every pair of a row and a point in compiled code, whose arrays have one pair in each place."""
        results = []
        for start in range(0, eta.size, _BLOCK):
            rows, points = np.divmod(np.arange(start, start + _BLOCK) % eta.size, eta.shape[1])
            values = {name: _at_points(extra, points) for name, extra in extras.items()}
            terms = eta[rows, points], self.y[rows], values, self.known.take(rows)
            results.append(_terms(self.family.name, self.link, *terms, with_derivatives))
        return np.hstack(results)[:, : eta.size].reshape(-1, *eta.shape)


def _at_points(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The values at these points. A single value serves them all."""
    return np.atleast_1d(values).take(points, axis=-1, mode="clip")


def _column(values: np.ndarray, eta: np.ndarray) -> np.ndarray:
    return values.astype(eta.dtype, copy=False)[:, None]


@compiled
def _terms(
    family: str, link: str, eta: Array, y: Array, values: Blocks, known: Known, with_derivatives: bool
) -> Array:
    def of_pair(eta: Array, y: Array, values: Blocks, known: Known) -> Array:
        return log_density(distribution(family, link, eta, values, known), y)

    def at(eta: Array) -> Array:
        return jax.vmap(of_pair, in_axes=-1)(eta, y, values, known)

    if not with_derivatives:
        return at(eta)[None]
    ones = jnp.ones_like(eta)
    first, second = jax.jvp(lambda eta: jax.jvp(at, (eta,), (ones,))[1], (eta,), (ones,))
    return jnp.stack([first, -second])
