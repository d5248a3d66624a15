"""What a regression's group terms add to the linear predictor of new rows, under each draw.

A term adds zᵀu. For a fitted group u is among the draws, and for a new one it is drawn from Normal(0, Σ). Over the
population of groups, the terms together add s ε, where ε is a standard Normal and s² = Σ zᵀ Σ z.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import ndtri

from postbayes._data.formulas import GroupRows, GroupTerm
from postbayes._models.noise import spread
from postbayes._models.prediction import GroupEffects, Purpose, SpreadVariables
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.families.links import LINKS
from postbayes._models.regression.linear import correlation_names, effect_names, sd_names

_REACH = 7.0
"""An average over a standard Normal runs from minus this to this."""
_MAX_NODES = 400


@dataclass(frozen=True, eq=False)
class TermOnRows:
    """One group term on the new rows.

    Attributes:
        levels: How many levels were fitted. Codes from `len(term.levels)` on are those of `rows.new`.
        treatment: Whether each row takes the effects of its `group`, those of the `population`, or `none`.
    """

    term: GroupTerm
    rows: GroupRows
    levels: int
    treatment: Literal["group", "population", "none"]
    draws: Mapping[str, np.ndarray]
    seed: int

    @cached_property
    def is_fitted(self) -> np.ndarray:
        """Whether each row takes the effects of a fitted group."""
        return (self.rows.codes < len(self.term.levels)) & (self.treatment == "group")

    @cached_property
    def is_unfitted(self) -> np.ndarray:
        """Whether each row's group is new or unknown."""
        return ~self.is_fitted & (self.treatment != "none")

    def of_fitted_groups(self, positions: np.ndarray) -> np.ndarray:
        """zᵀu for the rows of fitted groups and 0 for the rest, shaped (rows, draws)."""
        is_fitted = self.is_fitted[positions]
        codes, z = self.rows.codes[positions] * is_fitted, self.rows.z[positions] * is_fitted[:, None]
        effects = [self.draws[name].take(codes, axis=1) for name in effect_names(self.term)]
        return np.einsum("rc,cdr->rd", z, effects)

    def of_new_groups(self, positions: np.ndarray) -> np.ndarray:
        """zᵀu for the rows of new groups and 0 for the rest. The rows of one group share its u."""
        codes, z = self.rows.codes[positions], self.rows.z[positions]
        added = np.zeros((len(positions), self._draw_count))
        for code in np.unique(codes[self.is_unfitted[positions]]):
            white = self._generator(code).standard_normal(self._root.shape[:2])
            added[codes == code] = z[codes == code] @ np.einsum("dab,db->ad", self._root, white)
        return added

    def variance(self, positions: np.ndarray) -> np.ndarray:
        """zᵀ Σ z for the rows whose group is new or unknown, and 0 for the rest."""
        z = self.rows.z[positions] * self.is_unfitted[positions, None]
        return np.sum(np.tensordot(z, self._root, axes=(1, 1)) ** 2, axis=2)

    def random_levels(self, position: int) -> np.ndarray:
        """A fitted level for each draw. The rows of one new group share them."""
        return (
            self._generator(self.rows.codes[position])
            .spawn(1)[0]
            .integers(self.levels, size=self._draw_count)
        )

    def _generator(self, code: int) -> np.random.Generator:
        """A new level's random numbers. They are seeded by its name, and so do not depend on the rows beside it."""
        level = self.rows.new[code - len(self.term.levels)]
        key = zlib.crc32(repr((self.term.factor, self.term.names, level)).encode())
        return np.random.default_rng([self.seed, key])

    @property
    def _draw_count(self) -> int:
        return len(self.draws[sd_names(self.term)[0]])

    @cached_property
    def _root(self) -> np.ndarray:
        """The Cholesky factor of Σ, shaped (draws, columns, columns)."""
        sd = np.stack([self.draws[name] for name in sd_names(self.term)], axis=1)
        identity = np.eye(sd.shape[1])
        correlation = np.tile(identity, (len(sd), 1, 1))
        for name, (i, j) in correlation_names(self.term).items():
            correlation[:, i, j] = correlation[:, j, i] = self.draws[name]
        return sd[:, :, None] * np.linalg.cholesky(correlation + 1e-12 * identity)


@dataclass(frozen=True, eq=False)
class LinearEffects(GroupEffects):
    """All the group terms on the new rows.

    Attributes:
        x: The rows' fixed columns, with any intercept.
        coefficients: Shaped (draws, columns).
    """

    terms: tuple[TermOnRows, ...]
    family: Family
    link: str
    x: np.ndarray
    offset: np.ndarray
    coefficients: np.ndarray
    seed: int

    @property
    def are_fitted(self) -> bool:
        return all(term.is_fitted.all() for term in self.terms)

    @property
    def are_averaged(self) -> bool:
        return any(term.treatment == "population" for term in self.terms)

    def at(self, positions: np.ndarray, purpose: Purpose) -> dict[str, np.ndarray]:
        shape = (len(positions), len(self.coefficients))
        effect, of_new, of_population = np.zeros((3, *shape))  # The last two are variances.
        for term in self.terms:
            if term.is_fitted[positions].any():
                effect += term.of_fitted_groups(positions)
            if not term.is_unfitted[positions].any():
                continue
            if term.treatment == "population":
                of_population += term.variance(positions)
            elif purpose == "sample":
                effect += term.of_new_groups(positions)
            else:  # Each row is described by itself, so what it shares with the others does not matter.
                of_new += term.variance(positions)
        if not any(term.is_unfitted.any() for term in self.terms):
            return {"effect": effect}

        sd = np.sqrt(of_new + of_population)
        if purpose == "density":
            return {"effect": effect, "effect_sd": sd, "level": np.broadcast_to(self._levels, shape)}
        if purpose == "sample":
            white = [
                np.random.default_rng([self.seed, 1, row]).standard_normal(shape[1]) for row in positions
            ]
            return {"effect": effect + sd * white}
        if purpose == "response":
            return {"effect": effect + sd * ndtri(self._levels)}
        effect += np.sqrt(of_new) * ndtri(self._levels)
        needs_nodes = purpose == "tails" or (purpose == "centre" and not self.family.mean_follows_link)
        if needs_nodes and self.are_averaged:
            return {"effect": effect, "effect_sd": np.sqrt(of_population), "level": np.full(shape, 0.5)}
        if purpose == "centre" and self.are_averaged:
            fixed = self.x[positions] @ self.coefficients.T + self.offset[positions, None]
            effect = self._predictor_of_average(fixed + effect, of_population) - fixed
        return {"effect": effect}

    def spread_variables(self) -> SpreadVariables:
        return _by_factor(
            {term.term.factor: np.where(term.is_fitted, term.rows.codes, -1) for term in self.terms}
        )

    def borrowed_spread_variables(self, position: int) -> SpreadVariables:
        unfitted = [term for term in self.terms if term.is_unfitted[position]]
        return _by_factor({term.term.factor: term.random_levels(position) for term in unfitted})

    @cached_property
    def _levels(self) -> np.ndarray:
        """Evenly spread probabilities in an order of their own, one for each draw. Every row meets the same."""
        count = len(self.coefficients)
        return (np.random.default_rng([self.seed, 2]).permutation(count) + 0.5) / count

    def _predictor_of_average(self, eta: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The linear predictor whose mean is the population's: g(E g⁻¹(η + s ε)), for the link g."""
        if self.family.has_units(self.link):
            return np.sqrt(eta**2 + variance) * np.sign(eta) if self.link == "sqrt" else eta
        if self.link in ("log", "log hazard", "identity"):  # An identity link without units is that of log y.
            return eta + variance / 2
        link = LINKS[self.link]
        # The trapezoid rule, whose error falls exponentially in 1 / (step × s). Gauss-Hermite fails at large s.
        count = min(math.ceil(_REACH / 0.8 * math.sqrt(1 + variance.max())), _MAX_NODES)
        nodes = np.linspace(-_REACH, _REACH, 2 * count + 1)
        weights, sd = np.exp(-(nodes**2) / 2), np.sqrt(variance)
        with np.errstate(over="ignore"):
            total = sum(
                weight * link.mean(eta + sd * node) for node, weight in zip(nodes, weights, strict=True)
            )
        return link.predictor(np.clip(total / weights.sum(), 1e-300, 1 - 1e-15))


def _by_factor(codes: Mapping[str, np.ndarray]) -> SpreadVariables:
    return spread.design_variables((), np.zeros((0, 0)), codes)
