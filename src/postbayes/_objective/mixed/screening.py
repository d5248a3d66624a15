"""Find a mixed model's gross errors and outlying groups, with no seed and no draws.

1. From the rough fit, rows and groups are reweighted by how far they lie from what the rest predict. Those far out in
   the predictors are distrusted from the start, so that they cannot hide. This only names suspects.
2. The model is fitted without the suspects. The residuals show where the noise is larger, which groups have rows that
   are wild throughout, and which rows are errors.
3. The model is fitted without those, and the suspected groups that the others predict are believed again.

A gross error gets the weight 0. An outlying group gets so large a variance that its own rows decide its effects.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from postbayes._data import scales
from postbayes._data.formulas import GroupRows
from postbayes._models.mixed.model import Factor, Mixed
from postbayes._models.regression import rough_ratings
from postbayes._models.regression.rough_fit import Sample, completed
from postbayes._objective.mixed.working import Working, WorkingFit
from postbayes._objective.robust import leverage, tails
from postbayes._objective.robust.residuals import Residuals, scale_about_zero
from postbayes._objective.robust.stepwise import Estimates, outliers_among

_SUSPECT = 3.0
"""A row that lies so many scales out is a suspect, and so is a group with so many times the usual noise."""

_GROUP_LEVEL, _ROW_LEVEL, _WILD_LEVEL = 0.03, 0.02, 0.005
"""About the chance that clean Normal data lose a group for its effects, a row, or all of a group's rows."""

_INNER_TRUST = 0.3
"""A row whose predictors earn it less trust is an outer one. That is 4 sds out in a Normal predictor."""

_FURTHEST = 1e30
"""Trust falls no further beyond so many scales."""

FEWEST_GROUPS = 4
"""Among fewer groups, none can be told as outlying."""

_SMALL_GROUP = 5
"""The rows of a group that has no more do not show its noise or its slopes."""

_REACH = 3.0
"""An outlying group's effects get an sd of so many times their distance from the others."""

_MOST_INFORMATION = 2.0
"""An outlying group's rows may have so many times the information of the others, on average."""


class GroupOutliers(NamedTuple):
    """What was found of one factor's groups.

    Attributes:
        weights: A group's effects have the extra covariance `spread` × (1 / weight − 1). The weight is 0 if all of
            its rows are errors.
        spread: The covariance of a typical group's own estimates.
        powers: The power of its rows' densities. It is below 1 only where huge counts would rule the coefficients.
    """

    weights: np.ndarray
    spread: np.ndarray
    powers: np.ndarray

    @property
    def extra(self) -> np.ndarray | None:
        """`Factor.extra`."""
        inflation = 1 / np.where(self.weights > 0, self.weights, 1) - 1
        return self.spread[..., None] * inflation if inflation.any() else None


@dataclass(frozen=True, eq=False)
class Outliers:
    """Whether each of a model's rows is a gross error, and what was found of each of its factors."""

    rows: np.ndarray
    factors: tuple[GroupOutliers, ...]

    @property
    def groups(self) -> tuple[np.ndarray, ...]:
        """The weights of each factor's groups."""
        return tuple(own.weights for own in self.factors)

    def stored(self) -> dict[str, Any]:
        """What a file holds: all that was found of the groups, but of the rows only how many are errors."""
        return {"errors": int(self.rows.sum()), "factors": [own._asdict() for own in self.factors]}

    def applied_to(self, model: Mixed) -> Mixed:
        """The model in which these rows and groups are discounted."""
        pairs = list(zip(model.factors, self.factors, strict=True))
        powers = np.min([own.powers[factor.codes] for factor, own in pairs], axis=0)
        factors = tuple(replace(factor, extra=own.extra) for factor, own in pairs)
        return replace(model, weights=model.weights * ~self.rows * powers, factors=factors)


def find_outliers(model: Mixed, *, level_factor: float = 1.0) -> Outliers:
    """The gross errors and the outlying groups of a model whose weights count the copies of each row.

    The levels of all the tests are multiplied by `level_factor`.
    """
    with np.errstate(all="ignore"):
        if model.rows.known.censoring is not None:
            model = _with_stand_ins(model)
        screen = _Screen(Working.of(model.plain()), level_factor)
        is_suspect_row, suspects = screen.reweight()
        is_error = screen.test_rows(is_suspect_row, suspects) if screen.is_judged.any() else is_suspect_row
        if model.rows.family.is_ordinal and not has_two_values(model):
            is_error = screen.test_ratings()
        return screen.test_groups(is_error, suspects)


def _with_stand_ins(model: Mixed) -> Mixed:
    """The model with a stand-in for each censored value, which is far out only if the row's bound is."""
    rows, groups = model.rows, tuple(GroupRows(factor.codes, factor.z) for factor in model.factors)
    sample = Sample(rows.family, rows.link, model.x, rows.y, model.offset, rows.known, model.weights, groups)
    sample, _ = completed(sample)
    return replace(model, rows=replace(rows, y=sample.y, known=sample.known))


def would_keep(model: Mixed, row: int, values: np.ndarray) -> np.ndarray:
    """Whether a row would be kept if it had each of these responses. Those that are kept lie around its own."""

    def is_error(value: float) -> bool:
        y = np.where(np.arange(len(model.x)) == row, value, model.rows.y)
        return bool(find_outliers(replace(model, rows=replace(model.rows, y=y))).rows[row])

    is_kept, gaps = np.ones(values.size, dtype=bool), values - model.rows.y[row]
    for side in (np.flatnonzero(gaps < 0), np.flatnonzero(gaps >= 0)):
        outwards = side[np.argsort(np.abs(gaps[side]))]
        is_kept[outwards[bisect_left(values[outwards], True, key=is_error) :]] = False
    return is_kept


def has_two_values(model: Mixed) -> bool:
    """Whether the response takes only two values, so that no row can be told for an error."""
    y = model.rows.y[model.weights > 0]
    trials = model.rows.trials
    return bool(np.isin(y, (y.min(), y.max())).all() and (trials is None or trials.max() <= 1))


class _Screen:
    """The steps, which share a working fit as it changes.

    Attributes:
        is_judged: Which rows may be errors for their residuals. A value that many rows take is none, nor is a rating.
        rows: The working rows of `fit`.
        noise: The sd of a row whose information is 1, for all the rows or for each.
        variances: For each factor, those of a believed group's effects, shaped (columns, 1).
        extras: What is added to those for each group.
    """

    fit: WorkingFit

    def __init__(self, working: Working, level_factor: float) -> None:
        model, self._level_factor = working.model, level_factor
        self.working, self.factors, self.copies = working, working.factors, model.weights
        self.is_judged = (self.copies > 0) & (not has_two_values(model)) & (not model.rows.family.is_ordinal)
        if self.is_judged.any() and model.rows.trials is None:
            self.is_judged &= model.rows.y != tails.common_value(model.rows.y, self.copies)
        self.rows, self.eta, self.is_linear = working.linearised, np.zeros(self.copies.size), True
        self.noise = scale_about_zero(self.rows.response, self.copies) if self.is_judged.any() else 1.0
        self.variances = [np.full((factor.size, 1), self.noise**2) for factor in self.factors]
        self.extras = [np.zeros((factor.size, factor.count)) for factor in self.factors]
        self._coarse_first = np.argsort([factor.count for factor in self.factors], kind="stable")

    # The start.

    def reweight(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The suspected rows, and each factor's suspected groups."""
        working, by_row = self.working, self._trust_by_predictors
        by_place = [self._trust_by_place(factor) for factor in self.factors]
        z, steps = self.rows.response / self.noise, 4 + 3 * len(self.factors)
        # Huge counts rule a likelihood, whose fit may pass through them. On the scale of the link they cannot.
        phases = [True] if working.is_linear else [True, False] if self.is_judged.any() else [False]
        for is_linear in phases:
            if not is_linear:
                self._leave_linearised_rows()
            for step in range(steps):
                trust = self._balanced(by_row * leverage.trust_at(np.abs(z) * self.is_judged, _FURTHEST))
                self._refit(trust, holds_coefficients=is_linear and not step)
                # Factors take turns, since two that could explain the same rows would both leave it to the other.
                turn = self._coarse_first[step % len(self.factors)]
                for position in range(len(self.factors)):
                    self._reweight_groups(position, by_place[position] if position == turn else None)
                z = self._rescale_rows()
        typical = [self._typical_variances(position) for position in range(len(self.factors))]
        suspects = [np.max(extra - own, axis=0) > 0 for extra, own in zip(self.extras, typical, strict=True)]
        return self.is_judged & (np.abs(z) > _SUSPECT), suspects

    @cached_property
    def _trust_by_predictors(self) -> np.ndarray:
        """Weights that all but leave out the rows which lie far from the rest of their groups in a predictor."""
        finest, x = self.factors[self._coarse_first[-1]], self.working.model.x

        def means(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return finest.means(columns.T, self.copies * weights)[finest.codes].T

        return leverage.trust_within_levels(x.T[_varies_within(finest, x)], self.copies, means)

    def _trust_by_place(self, factor: Factor) -> np.ndarray:
        """Weights that all but leave out the groups which lie far from the others in the predictors."""
        x, has_rows = self.working.model.x, self._has_rows(factor)
        means = factor.means(x, self.copies)
        differs = means[has_rows > 0].var(axis=0) > 0.3 * x.var(axis=0)

        def centres(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.average(columns, axis=1, weights=has_rows * weights, keepdims=True)

        # Such groups are few, and so the weights must be smaller than the rows' to hold them back.
        return leverage.trust_within_levels(means.T[differs], has_rows, centres) ** 2

    def _balanced(self, trust: np.ndarray) -> np.ndarray:
        """The rows' weights, raised until each group believes its best rows. Rows that agree are then an effect."""
        for factor in self.factors:
            best = np.full(factor.count, 1e-300)
            np.maximum.at(best, factor.codes, trust * (self.copies > 0))
            trust = np.minimum(trust / best[factor.codes], 1)
        return trust

    def _reweight_groups(self, position: int, by_place: np.ndarray | None) -> None:
        """Find a factor's variances robustly and, given the trust in its groups' places, its groups' extra ones."""
        own, has_rows = self.fit.own[position], self._has_rows(self.factors[position])
        variances = [
            [Estimates(*column).variance(has_rows, is_robust=True)] for column in zip(*own, strict=True)
        ]
        self.variances[position] = np.array(variances)
        if by_place is not None and has_rows.sum() >= FEWEST_GROUPS:
            distances = np.abs(own.standardised(self.variances[position])).max(axis=0)
            trust = by_place * leverage.trust_at(distances, _FURTHEST)
            self.extras[position] = (self.variances[position] + own.errors) * (1 / trust - 1)

    def _rescale_rows(self) -> np.ndarray:
        """Update the noise, and give the studentised residuals. A count has at least its family's noise."""
        if self.is_judged.any():
            self.noise *= scale_about_zero(self._studentised(), self.copies * self.is_judged)
        if self._are_counts:
            self.noise = max(self.noise, 1.0)
        else:  # A fit that is exact but for rounding has no errors of that size.
            rounding = 1e-12 * scales.median(np.abs(self.rows.response + self.working.model.offset))
            self.noise = max(self.noise, rounding * np.sqrt(scales.median(self.rows.information)))
        return self._studentised()

    def _leave_linearised_rows(self) -> None:
        self.is_linear, self.rows = False, self.working.rows_at(self.eta)
        self.noise *= np.sqrt(scales.median(self.rows.information))
        if self._are_counts:
            self.noise = max(self.noise, 1.0) if self.is_judged.any() else 1.0

    # The rows.

    def test_rows(self, is_suspect: np.ndarray, suspects: list[np.ndarray]) -> np.ndarray:
        """Which rows are errors, or lie in a group whose rows are wild. This leaves each row with its own noise."""
        model, judged = self.working.model, self.copies * self.is_judged
        self._settle(~is_suspect, suspects)
        z, sd = self._rescale_rows(), self.noise * np.sqrt(self.rows.variance)
        local = np.ones(z.size)
        if (np.abs(z) > _SUSPECT).any():
            nothing, design = (
                np.zeros((z.size, 0)),
                np.column_stack([model.x, *model.rows.known.noise_columns()]),
            )
            residuals = Residuals.of_studentised(
                z, model.rows.y, sd=sd, predictor=self.eta + model.offset, design=design, gradients=nothing,
                theta=nothing[0],
            )  # fmt: skip
            local = tails.scale_beside_suspects(residuals, judged, is_suspect)(residuals.features)
            local = np.maximum(local, 1 / self.noise) if self._are_counts else local

        is_wild = np.zeros(z.size, dtype=bool)
        for factor in self.factors:
            noise, is_noisy = _noise_of_groups(
                factor, z / local, judged * ~is_wild, self._level_factor * _GROUP_LEVEL
            )
            local = local * noise[factor.codes]
            is_wild |= is_noisy[factor.codes]
        self.noise = self.noise * local
        is_outer = self._trust_by_predictors < _INNER_TRUST
        for factor in self.factors:
            is_wild |= self._has_wild_slope(factor, self.copies * ~is_outer * ~is_wild)[factor.codes]

        values = self.rows.response + model.offset if self.is_linear else model.rows.y
        jitter = np.clip(tails.rounding_noise(values.round(12), z.size) / (sd * local), -1.5, 1.5)
        estimates, level = Estimates(z / local, np.full(z.size, 0.5)), self._level_factor * _ROW_LEVEL
        is_wild |= self._bad_leverage_points(is_outer, is_suspect)
        lost = model.x.shape[1]
        is_error = outliers_among(estimates, judged * ~is_wild, is_suspect, level, lost=lost, jitter=jitter)
        believed = self.copies * ~is_error * ~is_wild
        for factor in self.factors:
            if is_error.any():
                is_error = is_error & ~self._follows_slope(factor, believed)
        if self._are_counts and is_error.any():
            cut = -ndtri(level / 2 * (judged @ is_error) / judged.sum())
            is_error[is_error] = self._deviance_residuals(np.flatnonzero(is_error)) > cut
        return (is_error | is_wild) & (self.copies > 0)

    def test_ratings(self) -> np.ndarray:
        """Which ratings are errors, since the other rows all but rule them out. Less will do for an outer row."""
        model, fit = self.working.model, self.fit
        # The prediction is given the benefit of one standard error.
        eta = self.rows.response - fit.residuals + np.sign(fit.residuals) * np.sqrt(fit.uncertainty)
        areas = rough_ratings.tail_areas(
            model.rows.link, model.rows.y, eta + model.offset, self.working.offsets
        )
        is_outer = self._trust_by_predictors < _INNER_TRUST
        cuts = np.where(is_outer, ndtr(-leverage.RATING_CUT), _ROW_LEVEL / 2 / self.copies.sum())
        return (areas < self._level_factor * cuts) & (self.copies > 0)

    def _deviance_residuals(self, rows: np.ndarray) -> np.ndarray:
        """How far these counts lie from the others' predictions. A linearised residual overstates a high one.

        With the prediction m and its variance v, r² is the least over k of k² + deviance(m + k √v) / dispersion.
        """
        k, predicted = np.linspace(-8, 8, 65), self.rows.response - self.fit.residuals
        eta = predicted[rows, None] + k * np.sqrt(self.fit.uncertainty[rows, None])
        dispersion = np.broadcast_to(self.noise, predicted.shape)[rows, None] ** 2
        return np.sqrt(np.fmin.reduce(k**2 + self.working.deviances(rows, eta) / dispersion, axis=1))

    def _bad_leverage_points(self, is_outer: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
        """The outer rows that the others do not predict, if those are most of the outer rows.

        They need lie only a few sds out, since the prediction is so vague there, and yet would draw the fit to
        themselves. If most outer rows agree, the rest are more likely to show slopes that vary between groups.
        """
        is_bad = is_outer & is_suspect & (np.abs(self._studentised()) > leverage.CUT)
        return is_bad & (self.copies @ is_bad > self.copies @ is_outer / 2)

    def _has_wild_slope(self, factor: Factor, copies: np.ndarray) -> np.ndarray:
        """Which groups' residuals follow a predictor far more steeply than the other groups' do."""
        slopes, is_wild = self._slopes(factor, copies), np.zeros(factor.count, dtype=bool)
        for _, own, is_tested in slopes:
            is_wild |= _stand_out(*own, is_tested, self._level_factor * _WILD_LEVEL / len(slopes))
        return is_wild

    def _follows_slope(self, factor: Factor, copies: np.ndarray) -> np.ndarray:
        """Which rows lie near their own group's slope in some predictor. The formula may lack that slope."""
        z, variance = self._studentised(), self.noise**2 / self.rows.information + self.fit.uncertainty
        follows = np.zeros(z.size, dtype=bool)
        for x, own, is_tested in self._slopes(factor, copies):
            # The slopes are shrunk as far as the groups are alike, and each keeps a variance of share × error.
            between = own.variance(1.0 * is_tested)
            share = between / (between + own.errors)
            slope, doubt = (share * own.values)[factor.codes], (share * own.errors)[factor.codes]
            follows |= (z * np.sqrt(variance) - slope * x) ** 2 < _SUSPECT**2 * (variance + doubt * x**2)
        return follows

    def _slopes(self, factor: Factor, copies: np.ndarray) -> list[tuple[np.ndarray, Estimates, np.ndarray]]:
        """For each predictor: its values about the groups' means, the residuals' slopes, and which groups show one."""
        x, sizes = self.working.model.x, np.bincount(factor.codes, copies, factor.count)
        if np.count_nonzero(sizes > _SMALL_GROUP) < FEWEST_GROUPS:
            return []
        precision = self.rows.information / self.noise**2
        columns = np.column_stack([x[:, _varies_within(factor, x)], self.rows.response - self.fit.eta])
        columns -= factor.means(columns, copies * precision)[factor.codes]
        white = columns * np.sqrt(precision)[:, None]
        x, residuals, by_group = white[:, :-1], white[:, -1:], factor.adder(copies)
        information = np.maximum(by_group @ x**2, 1e-100)
        slopes = by_group @ (x * residuals) / information
        # A slope's error is that of the group's own residuals about it, so that errors and noise make none wild.
        noise = (by_group @ residuals**2 - information * slopes**2) / np.maximum(sizes - 2, 1)[:, None]
        errors = np.maximum(noise, 1) / information
        is_shared = information**2 > 2 * (by_group @ (x**2) ** 2) + 1e-20
        is_tested = is_shared.T & (sizes > _SMALL_GROUP)
        return [
            (columns[:, column], Estimates(slopes[:, column], errors[:, column]), is_tested[column])
            for column in np.flatnonzero(is_tested.sum(axis=1) >= FEWEST_GROUPS)
        ]

    # The groups.

    def test_groups(self, is_error: np.ndarray, suspects: list[np.ndarray]) -> Outliers:
        """The outliers, with those suspected groups that the others do not predict."""
        kept, first_suspects, suspects = self.copies * ~is_error, suspects, list(suspects)
        has_rows = [np.bincount(factor.codes, kept, factor.count) > 0 for factor in self.factors]
        # The finest factor goes first, so that what either could explain is laid to the coarser. Each round
        # judges beside the groups that the last believed again. Suspects of two factors can hide each other, and so
        # the second round judges them all anew.
        is_settled = False
        for step, position in product(range(3), self._coarse_first[::-1]):
            is_anew = step == 1 and len(self.factors) > 1
            doubted = first_suspects[position] if is_anew else suspects[position]
            if doubted.any():
                if not is_settled:
                    self._settle(~is_error, suspects)
                found = self._outlying_groups(position, has_rows[position], doubted)
                is_settled, suspects[position] = np.array_equal(found, suspects[position]), found
        if not is_settled and any(own.any() for own in suspects):
            self._settle(~is_error, suspects)

        factors = []
        for position, (factor, is_out) in enumerate(zip(self.factors, suspects, strict=True)):
            typical, basis = self._typical_variances(position), self.working.bases[position]
            weights = np.where(is_out, 1 / (1 + self._inflation(position)), 1.0)
            weights[~has_rows[position] & (self._has_rows(factor) > 0)] = 0
            powers = self._powers(factor, 1.0 * ~is_out, kept)
            spread = basis * typical.T @ basis.T * self.working.model.coordinates.share_term(position)
            factors.append(GroupOutliers(weights, spread, powers))
        return Outliers(is_error, tuple(factors))

    def _outlying_groups(self, position: int, has_rows: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
        factor, x = self.factors[position], self.working.model.x
        lost = max(1, int(np.sum(~_varies_within(factor, x))) // factor.size)
        level = self._level_factor * _GROUP_LEVEL / factor.size
        by_column = [
            outliers_among(Estimates(*column), 1.0 * has_rows, is_suspect, level, lost=lost)
            for column in zip(*self.fit.own[position], strict=True)
        ]
        return np.any(by_column, axis=0)

    def _inflation(self, position: int) -> np.ndarray:
        """How many typical variances each group would have to gain to be discounted."""
        own, typical = self.fit.own[position], self._typical_variances(position)
        # An effect that its rows hardly inform may be estimated far out by chance.
        distances = np.max((own.values**2 - own.errors) / typical, axis=0)
        return _REACH**2 * np.maximum(distances, _SUSPECT**2)

    def _powers(self, factor: Factor, trust: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """For each group, the power of its rows that keeps their information in bounds, as far as it is distrusted."""
        if self.is_linear or (trust == 1).all():
            return np.ones(factor.count)
        information = factor.means(self.rows.information[:, None], copies)[:, 0]
        believed = np.bincount(factor.codes, copies, factor.count) * (trust > 0.5) + 1e-100
        most = _MOST_INFORMATION * np.average(information, weights=believed)
        return np.clip(most / (information + 1e-300), trust, 1)

    # The working fit.

    def _settle(self, is_kept: np.ndarray, suspects: list[np.ndarray]) -> None:
        """Fit these rows in full, with the suspected groups discounted and the others believed."""
        for _ in range(2 if self.is_linear else 3):
            for position, (factor, is_out) in enumerate(zip(self.factors, suspects, strict=True)):
                believed = (
                    1.0 * (np.bincount(factor.codes, self.copies * is_kept, factor.count) > 0) * ~is_out
                )
                if believed.sum() >= FEWEST_GROUPS - 1:
                    columns = zip(*self.fit.own[position], strict=True)
                    self.variances[position] = np.array(
                        [[Estimates(*own).variance(believed)] for own in columns]
                    )
                self.extras[position] = self._typical_variances(position) * self._inflation(position) * is_out
            self._refit(1.0 * is_kept)

    def _refit(self, trust: np.ndarray, *, holds_coefficients: bool = False) -> None:
        """Take one step of Fisher scoring, under these weights for the rows."""
        if not self.is_linear:
            self.rows = self.working.rows_at(self.eta)
            for factor, variances, extra in zip(self.factors, self.variances, self.extras, strict=True):
                share = (variances / (variances + extra)).min(axis=0)
                trust = trust * self._powers(factor, share, self.copies * trust)[factor.codes]
        precision = trust * self.rows.information / self.noise**2
        variances = [own + extra for own, extra in zip(self.variances, self.extras, strict=True)]
        self.fit = self.working.fit(
            self.rows.response, precision, variances, holds_coefficients=holds_coefficients
        )
        self.eta = self.fit.eta if self.is_linear else self._next_eta()

    def _next_eta(self) -> np.ndarray:
        """Where to linearise next: at the fit or, if that gives a row more information, as if no group were discounted.

        A group of zeros would otherwise lose its information as its effect fell, and so would seem no outlier
        (Hauck and Donner 1977).
        """
        working, fit = self.working, self.fit
        parts = zip(fit.effects, fit.own, self.variances, strict=True)
        gaps = [effects - own.values * variance / (variance + own.errors) for effects, own, variance in parts]
        free, shrunk = (working.step(self.eta, eta) for eta in (fit.eta, fit.eta - working.predictor(gaps)))
        gains = working.rows_at(shrunk).information > 1.01 * working.rows_at(free).information
        return np.where(gains, shrunk, free)

    def _studentised(self) -> np.ndarray:
        """Each row's distance from what the others predict, in sds. One rare event is not far out."""
        z = self.fit.residuals / np.sqrt(self.noise**2 / self.rows.information + self.fit.uncertainty)
        return z * np.sqrt(self.rows.variance / (self.rows.variance + 0.25)) if self._are_counts else z

    def _typical_variances(self, position: int) -> np.ndarray:
        """The variances of a typical group's own estimates, shaped (columns, 1)."""
        errors = self.fit.own[position].errors[:, self._has_rows(self.factors[position]) > 0]
        return self.variances[position] + np.sort(errors)[:, errors.shape[1] // 2, None]

    def _has_rows(self, factor: Factor) -> np.ndarray:
        return np.minimum(np.bincount(factor.codes, self.copies, factor.count), 1)

    @property
    def _are_counts(self) -> bool:
        return self.working.model.rows.family.is_discrete and not self.is_linear


def _noise_of_groups(
    factor: Factor, z: np.ndarray, copies: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's noise, shrunk as far as the groups are alike and at least 1; and whether its own stands out."""
    sizes, noise = np.bincount(factor.codes, copies, factor.count), np.ones(factor.count)
    is_tested = sizes > _SMALL_GROUP
    if is_tested.sum() < FEWEST_GROUPS:
        return noise, np.zeros(factor.count, dtype=bool)
    own = np.maximum(scales.NORMAL_MAD * scales.medians_by(factor.codes, np.abs(z), copies), 0.5)
    logs, errors = np.log(own), 1.36 / np.maximum(sizes, 1)  # That is the variance of a log MAD.
    is_wild = _stand_out(logs, errors, is_tested, level) & (own > _SUSPECT)
    centre = scales.median(logs[is_tested])
    variance = Estimates(logs - centre, errors).variance(1.0 * is_tested, is_robust=True)
    shrunk = centre + (logs - centre) * variance / (variance + errors)
    return np.where(is_tested, np.exp(np.maximum(shrunk, 0)), 1), is_wild


def _stand_out(values: np.ndarray, errors: np.ndarray, is_tested: np.ndarray, level: float) -> np.ndarray:
    """Which of the tested estimates are outliers about their median."""
    if is_tested.sum() < FEWEST_GROUPS:
        return np.zeros(values.size, dtype=bool)
    estimates, copies = Estimates(values - scales.median(values[is_tested]), errors), 1.0 * is_tested
    distances = np.abs(estimates.standardised(estimates.variance(copies, is_robust=True)))
    return outliers_among(estimates, copies, distances > _SUSPECT, level)


def _varies_within(factor: Factor, x: np.ndarray) -> np.ndarray:
    """Whether each column varies within some group."""
    one_row = np.zeros(factor.count, dtype=np.intp)
    one_row[factor.codes] = np.arange(factor.codes.size)
    return np.abs(x - x[one_row[factor.codes]]).max(axis=0) > 1e-9 * np.abs(x).max(axis=0)
