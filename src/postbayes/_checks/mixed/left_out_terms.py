"""The importance weights that leave sets of a mixed model's rows out, and the densities of those sets, at each draw.

Given the effects, the importance weight 1 / p(rows | φ, u) of a group has no finite variance, and hides how little the
other groups say of it. Nor has that of a row which mostly decides its own effect. So the effects are integrated out
(Merkle, Furr and Rabe-Hesketh 2019). With Z the marginal likelihood of the groups that the set touches,

    weight = Z(the rest) / Z(as fitted),    density = Z(the rest and the set) / Z(the rest).

The two are reciprocal under Bayes' rule, but not under a rate or where outliers were discounted.

If the sets hold whole `Mixed.units`, every factor is integrated out. Otherwise one is, given the draws of the others'
effects. A single row needs none if its weights are even enough without.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from postbayes._checks.mixed.fit import MixedFit
from postbayes._data.side_columns import is_nested, pair_codes
from postbayes._errors import ModelError, listing
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.laplace import Laplace
from postbayes._models.mixed.model import Factor, Mixed, adder
from postbayes._models.mixed.quadrature import Quadrature

_FEWEST_DRAWS = 256
_DENSITIES, _DENSITIES_AT_ONCE = 2**23, 2**21
"""How many Normal densities are computed in all, which sets the number of draws, and how many are held at once."""

_ORDERS = {1: 15, 2: 7}
"""The nodes along each of so many effects. A fit needs fewer, since an error that is constant cannot harm it."""

_EVEN_EFFICIENCY = 0.7
"""A row's effects are not integrated out if its weights have an effective size of this share of the draws."""


class Terms(NamedTuple):
    """The log weight and the log density of some sets, each shaped (sets, draws)."""

    log_weight: np.ndarray
    log_density: np.ndarray


@dataclass(frozen=True, eq=False)
class LeftOutTerms:
    """The terms of a fit's sets.

    Attributes:
        plain: The model with each row at its frequency, and nothing discounted.
        sets: Each row's set. None leaves out one copy of each row.
        source: The fit that gives the draws, which may be another.
    """

    fit: MixedFit
    plain: Mixed
    sets: np.ndarray | None
    source: MixedFit

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's set."""
        return np.arange(len(self.plain.x)) if self.sets is None else self.sets

    @cached_property
    def holds_units(self) -> bool:
        """Whether the sets are independent given φ."""
        return self.sets is not None and is_nested(self.plain.units, self.sets)

    @cached_property
    def removed(self) -> np.ndarray:
        """The weight that each row loses when it is left out."""
        if self.sets is None:
            return self.fit.model.weights / np.maximum(self.plain.weights, 1)
        return self.fit.model.weights

    @cached_property
    def points(self) -> Points:
        """The draws."""
        return self.source.points(self._most_draws)

    def of(self, chosen: np.ndarray) -> Terms:
        """The terms of the sets with these codes, which must be in order."""
        if self.holds_units:
            return self._of_units(chosen)
        if self.sets is not None:
            return self._of_cells(chosen)

        terms = self._given_effects(chosen)
        effective_draws = 1 / np.sum(softmax(terms.log_weight, axis=1) ** 2, axis=1)
        is_uneven = ~(effective_draws > _EVEN_EFFICIENCY * len(self.points))
        needs_integral = is_uneven | (self.fit.model.weights[chosen] == 0)
        if needs_integral.any() and self._can_integrate_factor:
            integrated = self._of_cells(chosen[needs_integral])
            terms.log_weight[needs_integral] = integrated.log_weight
            terms.log_density[needs_integral] = integrated.log_density
        return terms

    @cached_property
    def _most_draws(self) -> int:
        if self.holds_units and isinstance(self.fit.marginal, Laplace):
            return _FEWEST_DRAWS
        cost = len(self.plain.x) * self._factor.size**2
        if not self.plain.rows.is_normal:
            cost *= 4
        elif self.holds_units:
            cost = self.plain.unit_count
        return max(_FEWEST_DRAWS, _DENSITIES // cost)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the fit has no rate, and discounts nothing."""
        has_extra = any(factor.extra is not None for factor in self.fit.model.factors)
        return not has_extra and np.array_equal(self.fit.model.weights, self.plain.weights)

    # Sets of whole units.

    def _of_units(self, chosen: np.ndarray) -> Terms:
        set_of_unit = np.zeros(self.plain.unit_count, dtype=np.intp)
        set_of_unit[self.plain.units] = self.codes
        by_set = adder(set_of_unit, int(self.codes.max()) + 1)[chosen]

        def losses(model: Mixed) -> np.ndarray:
            marginal = self.fit.marginal_of(model)
            if isinstance(marginal, Quadrature):
                marginal = _finer(marginal)
            return by_set @ marginal.unit_losses(self.points).T

        as_fitted = losses(self.fit.model)
        if self._is_plain:
            return Terms(as_fitted, -as_fitted)
        return Terms(as_fitted, -losses(self.plain))

    # Rows, given all the effects.

    @cached_property
    def _effects(self) -> Effects:
        return self.source.effects(self._most_draws)

    def _predictor(self, rows: np.ndarray, without: int | None = None) -> np.ndarray:
        """The η of these rows at each draw, perhaps without the effects of the factor at one position."""
        eta = self.plain.offset[rows, None] + self.plain.x[rows] @ self.points.coefficients
        for position, (factor, effects) in enumerate(zip(self.plain.factors, self._effects, strict=True)):
            if position != without:
                eta += np.einsum("ra,anr->rn", factor.z[rows], effects[:, :, factor.codes[rows]])
        return eta

    def _given_effects(self, rows: np.ndarray) -> Terms:
        log_density = self.plain.rows.take(rows).log_density(self._predictor(rows), self.points.extras)
        removed = self.removed[rows, None]
        return Terms(-removed * np.where(removed > 0, log_density, 0), log_density)

    # Cells. A cell is the rows that a set shares with a group of one factor, and a set's terms are its cells' totals.

    @cached_property
    def _position(self) -> int:
        """The factor to integrate out: one whose groups the sets hold, or else the one with the most."""
        factors = self.plain.factors
        held = [position for position, factor in enumerate(factors) if self._holds_groups(factor)]
        if not held:
            return int(np.argmax([factor.count for factor in factors]))
        if len(held) > 1 and not self.holds_units:
            names = listing(factors[position].name for position in held)
            raise ModelError(
                f"the effects of {names} cannot be integrated out together beside a crossing factor"
            )
        return held[0]

    def _holds_groups(self, factor: Factor) -> bool:
        return self.sets is not None and is_nested(factor.codes, self.sets)

    @property
    def _factor(self) -> Factor:
        return self.fit.model.factors[self._position]

    @cached_property
    def _can_integrate_factor(self) -> bool:
        alone = replace(self.plain, x=self.plain.x[:, :0], factors=(self._factor,))
        return self.plain.rows.is_normal or Quadrature.applies(alone)

    def _of_cells(self, chosen: np.ndarray) -> Terms:
        factor = self._factor
        if not self._can_integrate_factor:
            raise ModelError(f'the effects of "{factor.name}" cannot be integrated out')
        rows = np.flatnonzero(np.isin(self.codes, chosen))
        cell_codes = pair_codes(self.codes[rows], factor.codes[rows])
        first_rows = rows[np.unique(cell_codes, return_index=True)[1]]
        sets, groups = self.codes[first_rows], factor.codes[first_rows]

        group_sizes = np.bincount(factor.codes)[groups]
        batches = np.cumsum(group_sizes) * len(self.points) // _DENSITIES_AT_ONCE
        parts = [
            self._integrate(sets[batches == batch], groups[batches == batch]) for batch in np.unique(batches)
        ]

        by_set = adder(np.searchsorted(chosen, sets), chosen.size)
        return Terms(
            by_set @ np.vstack([part.log_weight for part in parts]),
            by_set @ np.vstack([part.log_density for part in parts]),
        )

    def _integrate(self, sets: np.ndarray, groups: np.ndarray) -> Terms:
        """The terms of the cells of these sets and groups. Each is given a copy of all the rows of its group."""
        factor = self._factor
        cell, rows = factor.adder(np.ones(self.codes.size))[groups].nonzero()
        is_left_out = self.codes[rows] == sets[cell]
        extra = None if factor.extra is None else factor.extra[..., groups]

        # The copies make a model of one factor, in which all the other terms are offsets.
        eta = self._predictor(rows, without=self._position)
        offset = eta.mean(axis=1)
        copies = replace(
            self.plain, x=np.zeros((rows.size, 0)), offset=offset, rows=self.plain.rows.take(rows)
        )
        points = replace(self.points, coefficients=eta[:0], roots=(self.points.roots[self._position],))

        def log_z(weights: np.ndarray, extra: np.ndarray | None) -> np.ndarray:
            if not weights.any():
                return np.zeros((groups.size, len(points)))
            cells = Factor(factor.name, ("",) * groups.size, cell, factor.z[rows], extra)
            rule = Quadrature.around(replace(copies, weights=weights, factors=(cells,)), points[:1])
            return -_finer(rule).unit_losses(points, eta - offset[:, None]).T

        as_fitted = self.fit.model.weights[rows]
        rest = as_fitted - is_left_out * self.removed[rows]
        log_z_of_rest = log_z(rest, extra)
        log_weight = log_z_of_rest - log_z(as_fitted, extra)
        if self._is_plain:
            return Terms(log_weight, -log_weight)

        predicted = 1 if self.sets is None else self.plain.weights[rows]
        if (
            extra is not None
        ):  # A group that has no rows left is a new one, and so is not known to be outlying.
            extra = extra * (np.bincount(cell, rest) > 0)
        return Terms(log_weight, log_z(rest + is_left_out * predicted, extra) - log_z_of_rest)


def _finer(rule: Quadrature) -> Quadrature:
    """A rule that gives the likelihood's value, and not only its shape. One node is exact for Normal rows."""
    if rule.model.rows.is_normal:
        return replace(rule, order=1)
    return replace(rule, order=_ORDERS.get(rule.model.factors[0].size, rule.order), is_smooth=False)
