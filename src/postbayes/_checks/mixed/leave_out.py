"""Predict a mixed model's rows, or whole sets of them, from all its other rows.

Given the effects, the importance weight 1 / p(rows | φ, u) of a group has no finite variance, and hides how little the
other groups say of it. Nor has that of a row which mostly decides its own effect. So the effects are integrated out
(Merkle, Furr and Rabe-Hesketh 2019). With Z the marginal likelihood of the groups that the set touches,

    weight = Z(the rest) / Z(as fitted),    density = Z(the rest and the set) / Z(the rest).

The two are reciprocal under Bayes' rule, but not under a rate or where outliers were discounted. If a set holds whole
`Mixed.units`, every factor is integrated out. Otherwise one is, given the draws of the others' effects.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from postbayes._checks.mixed.fit import MixedFit
from postbayes._data.side_columns import is_nested, pair_codes
from postbayes._engines.importance import k_limit, pareto_smooth
from postbayes._errors import FitError, ModelError, listing
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.laplace import Laplace
from postbayes._models.mixed.model import Factor, Mixed, adder
from postbayes._models.mixed.quadrature import Quadrature
from postbayes._objective.mixed.sampling import can_integrate

_FEWEST_DRAWS = 256
_TERMS, _TERMS_AT_ONCE = 2**23, 2**21

_ORDERS = {1: 15, 2: 7}
"""The nodes along each of so many effects. A fit needs fewer, since an error that is constant cannot harm it."""

_EVEN_EFFICIENCY = 0.7
"""A row's effects are not integrated out if its weights have an effective size of this share of the draws."""

_MAX_REFITS = 20
_MAX_ROWS_REFITTED = 50_000
_REFIT_DRAWS = 1000
_FEWEST_DECIDING = 5


class Scores(NamedTuple):
    """For each set or row, its log predictive density, and the flags of `LeftOut`."""

    log_score: np.ndarray
    unreliable: np.ndarray
    remote: np.ndarray


class _Terms(NamedTuple):
    """The log weight and the log density of some sets, each shaped (sets, draws)."""

    weight: np.ndarray
    density: np.ndarray


def leave_out(fit: MixedFit, sets: np.ndarray | None) -> Scores:
    """Score each set by the joint density of its rows. Without `sets`, score one copy of each row.

    Raises:
        ModelError: If that cannot be done. The message is a clause that says why.
    """
    scorer = _Scorer(fit, Mixed.of(fit.task.problem), sets)
    count, draws = int(scorer.codes.max()) + 1, len(scorer.points)
    log_score, deciding, k = np.empty((3, count))
    for chosen in np.array_split(np.arange(count), 1 if scorer.holds_units else -(-count * draws // 2**22)):
        terms = scorer.terms(chosen)
        weights, k[chosen] = pareto_smooth(terms.weight)
        with np.errstate(divide="ignore"):
            log_score[chosen], deciding[chosen] = _average(terms.density, np.log(weights))

    is_unreliable = k > k_limit(draws)
    refits = min(_MAX_REFITS, _MAX_ROWS_REFITTED // len(fit.model.x)) if can_integrate(fit.model) else 0
    for worst in np.argsort(-k)[: min(refits, is_unreliable.sum())]:
        with suppress(FitError):
            log_score[worst], deciding[worst] = scorer.refit(worst)
            is_unreliable[worst] = False
    return Scores(log_score, is_unreliable, deciding < _FEWEST_DECIDING)


def is_approximate(fit: MixedFit, sets: np.ndarray | None) -> bool:
    """Whether the scores of these sets rest on Laplace's approximation."""
    holds_units = sets is not None and is_nested(fit.model.units, sets)
    return holds_units and isinstance(fit.marginal, Laplace) and not fit.model.rows.is_normal


def _average(log_values: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each weighted mean along the last axis, and the effective number of draws that decide it."""
    terms = log_values + log_weights
    return np.asarray(logsumexp(terms, axis=-1)), 1 / np.exp(2 * log_softmax(terms, axis=-1)).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class _Scorer:
    """The terms of a fit's sets, at some draws.

    Attributes:
        plain: The model with each row at its frequency, and nothing discounted.
        source: The fit that gives the draws, if that is another.
    """

    fit: MixedFit
    plain: Mixed
    sets: np.ndarray | None
    source: MixedFit | None = None

    @cached_property
    def codes(self) -> np.ndarray:
        return np.arange(len(self.plain.x)) if self.sets is None else self.sets

    @cached_property
    def holds_units(self) -> bool:
        return self.sets is not None and is_nested(self.plain.units, self.sets)

    @cached_property
    def points(self) -> Points:
        return (self.source or self.fit).points(self._most_draws)

    def terms(self, chosen: np.ndarray) -> _Terms:
        """The terms of the sets with these codes, which must be in order."""
        if self.holds_units:
            return self._of_units(chosen)
        if self.sets is not None:
            return self._of_cells(chosen)
        terms = self._of_rows(chosen)
        weights = np.exp(log_softmax(terms.weight, axis=1))
        is_even = 1 / np.sum(weights**2, axis=1) > _EVEN_EFFICIENCY * len(self.points)
        is_even &= self.fit.model.weights[chosen] > 0
        if not is_even.all() and self._can_integrate_factor:
            terms.weight[~is_even], terms.density[~is_even] = self._of_cells(chosen[~is_even])
        return terms

    def refit(self, code: int) -> tuple[np.ndarray, np.ndarray]:
        """One set's score from a posterior without it, whose draws are pooled with the fit's.

        An outlying set's density is decided where the fit's draws lie. Each draw is weighted by its density without
        the set over that of the mixture, as in bridge sampling (Meng and Wong 1996).
        """
        model = self.fit.model
        weights = np.where(self.codes == code, model.weights - self._removed, model.weights)
        without = MixedFit.drawn(replace(model, weights=weights), self.fit.task, _REFIT_DRAWS, "independence")
        new, old = (scorer.terms(np.array([code])) for scorer in (replace(self, source=without), self))
        log_likelihood, density = -np.append(new.weight, old.weight), np.append(new.density, old.density)
        log_ratio, log_weights = np.median(log_likelihood), np.zeros(0)
        for _ in range(50):
            in_fit = np.log(old.weight.size / new.weight.size) + log_likelihood - log_ratio
            log_weights = log_softmax(-np.logaddexp(0, in_fit))
            log_ratio = logsumexp(log_likelihood + log_weights)
        return _average(density, log_weights)

    @cached_property
    def _most_draws(self) -> int:
        if self.holds_units and isinstance(self.fit.marginal, Laplace):
            return _FEWEST_DRAWS
        is_by_group = self.holds_units and self.plain.rows.is_normal
        terms = self.plain.unit_count if is_by_group else len(self.plain.x) * self._factor.size**2
        return max(_FEWEST_DRAWS, _TERMS // (terms if self.plain.rows.is_normal else 4 * terms))

    @cached_property
    def _removed(self) -> np.ndarray:
        """The weight that each row loses when it is left out."""
        return self.fit.model.weights / (1 if self.sets is not None else np.maximum(self.plain.weights, 1))

    @cached_property
    def _is_plain(self) -> bool:
        has_extra = any(factor.extra is not None for factor in self.fit.model.factors)
        return not has_extra and np.array_equal(self.fit.model.weights, self.plain.weights)

    # Sets that are independent given φ.

    def _of_units(self, chosen: np.ndarray) -> _Terms:
        set_of_unit = np.zeros(self.plain.unit_count, dtype=np.intp)
        set_of_unit[self.plain.units] = self.codes
        by_set = adder(set_of_unit, int(self.codes.max()) + 1)[chosen]

        def losses(model: Mixed) -> np.ndarray:
            marginal = self.fit.marginal_of(model)
            if isinstance(marginal, Quadrature):
                marginal = _finer(marginal)
            return by_set @ marginal.unit_losses(self.points).T

        as_fitted = losses(self.fit.model)
        return _Terms(as_fitted, -(as_fitted if self._is_plain else losses(self.plain)))

    # Rows, given all the effects.

    @cached_property
    def _effects(self) -> Effects:
        return (self.source or self.fit).effects(self._most_draws)

    def _predictor(self, rows: np.ndarray, without: int | None = None) -> np.ndarray:
        """The η of these rows at each draw, perhaps without one factor's effects."""
        eta = self.plain.offset[rows, None] + self.plain.x[rows] @ self.points.coefficients
        for position, (factor, own) in enumerate(zip(self.plain.factors, self._effects, strict=True)):
            if position != without:
                eta += np.einsum("ra,anr->rn", factor.z[rows], own[:, :, factor.codes[rows]])
        return eta

    def _of_rows(self, rows: np.ndarray) -> _Terms:
        density = self.plain.rows.take(rows).log_density(self._predictor(rows), self.points.extras)
        removed = self._removed[rows, None]
        return _Terms(-removed * np.where(removed > 0, density, 0), density)

    # Cells, which are the rows that a set and a group share.

    @cached_property
    def _position(self) -> int:
        """The factor to integrate out: one whose groups the sets hold, or else the one with the most."""
        factors = self.plain.factors
        held = [
            i
            for i, factor in enumerate(factors)
            if self.sets is not None and is_nested(factor.codes, self.sets)
        ]
        if len(held) > 1 and not self.holds_units:
            names = listing(factors[position].name for position in held)
            raise ModelError(
                f"the effects of {names} cannot be integrated out together beside a crossing factor"
            )
        return held[0] if held else int(np.argmax([factor.count for factor in factors]))

    @property
    def _factor(self) -> Factor:
        return self.fit.model.factors[self._position]

    @cached_property
    def _can_integrate_factor(self) -> bool:
        alone = replace(self.plain, x=self.plain.x[:, :0], factors=(self._factor,))
        return self.plain.rows.is_normal or Quadrature.applies(alone)

    def _of_cells(self, chosen: np.ndarray) -> _Terms:
        if not self._can_integrate_factor:
            raise ModelError(f'the effects of "{self._factor.name}" cannot be integrated out')
        rows = np.flatnonzero(np.isin(self.codes, chosen))
        firsts = rows[np.unique(pair_codes(self.codes[rows], self._factor.codes[rows]), return_index=True)[1]]
        members = self._factor.adder(np.ones(self.codes.size))[self._factor.codes[firsts]]
        runs = (members.indptr[1:] * len(self.points)) // _TERMS_AT_ONCE
        parts = []
        for cells in np.split(np.arange(firsts.size), np.flatnonzero(np.diff(runs)) + 1):
            cell, row = members[cells].nonzero()
            parts.append(self._integrate(cell, row, self.codes[row] == self.codes[firsts[cells]][cell]))
        by_set = adder(np.searchsorted(chosen, self.codes[firsts]), chosen.size)
        return _Terms(*(by_set @ np.vstack(terms) for terms in zip(*parts, strict=True)))

    def _integrate(self, cell: np.ndarray, rows: np.ndarray, is_left: np.ndarray) -> _Terms:
        """The terms of some cells. Each has a copy of all its group's `rows`, of which it holds those that are left."""
        factor, count = self._factor, int(cell.max()) + 1
        as_fitted = self.fit.model.weights[rows]
        rest = as_fitted - is_left * self._removed[rows]
        with_cell = rest + is_left * (1 if self.sets is None else self.plain.weights[rows])
        extra = (
            None
            if factor.extra is None
            else factor.extra[..., factor.codes[rows[np.searchsorted(cell, np.arange(count))]]]
        )

        eta = self._predictor(rows, without=self._position)
        offset = eta.mean(axis=1)
        points = replace(self.points, coefficients=eta[:0], roots=(self.points.roots[self._position],))

        def losses(weights: np.ndarray, extra: np.ndarray | None) -> np.ndarray:
            if not weights.any():
                return np.zeros((count, len(points)))
            groups = Factor(factor.name, ("",) * count, cell, factor.z[rows], extra)
            likelihood, x = self.plain.rows.take(rows), np.zeros((rows.size, 0))
            model = replace(
                self.plain, x=x, offset=offset, weights=weights, rows=likelihood, factors=(groups,)
            )
            return _finer(Quadrature.around(model, points[:1])).unit_losses(points, eta - offset[:, None]).T

        of_rest = losses(rest, extra)
        weight = losses(as_fitted, extra) - of_rest
        if self._is_plain:
            return _Terms(weight, -weight)
        is_known = np.bincount(cell, rest) > 0  # A new group is a usual one.
        return _Terms(weight, of_rest - losses(with_cell, None if extra is None else extra * is_known))


def _finer(rule: Quadrature) -> Quadrature:
    """A rule that gives the likelihood's value, and not only its shape. One node is exact for Normal rows."""
    if rule.model.rows.is_normal:
        return replace(rule, order=1)
    return replace(rule, order=_ORDERS.get(rule.model.factors[0].size, rule.order), is_smooth=False)
