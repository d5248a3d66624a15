"""What the fitted rows' residuals say about the noise of a new row.

A fit that trusts its family predicts by the family's noise, and warns if that misses too many fitted rows. Any other
fit learns the noise from its residuals. Conformal intervals, on request, come from leave-one-out residuals.

If the zeros have a parameter of their own they keep its probability, and the noise is that of the positive values.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypedDict

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import bdtrc

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import DataError, ModelError, plural
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import centre
from postbayes._models.distributions.zeros import WithZeros
from postbayes._models.noise.learning import Expected, Noise, ObservedRows, learn_noise, sds_differ
from postbayes._models.noise.spread import FEWEST_ROWS, Spread, Variables, fit_spread
from postbayes._models.prediction import Forecast
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.objective import row_weights
from postbayes._objective.robust.residuals import normal_scores
from postbayes._objective.values import modelled_zeros, positive_part, tail_areas
from postbayes._results import prediction
from postbayes._results.pointwise import predict_left_out
from postbayes._updates.base import Fitted
from postbayes.losses._base import DISCOUNTED

_INTERVAL_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
_MAX_ROWS = 20_000
_ODDS_FOR_EVEN_NOISE = 4
_DRAWS_FOR_SD = 64
"""Fitted and new rows take their sd from the same few draws, since a mean of variances can be far from settled."""

Moments = tuple[np.ndarray, ...]
"""The centre, the variance, the two ends of the support and the chance of a 0 beside those, each (rows, draws)."""


# The family's noise


class Misses(TypedDict):
    """For a few interval `levels`, how many of the fitted `rows` lie `outside`. A file holds it under these keys."""

    levels: list[float]
    outside: list[float]
    rows: list[float]


def trusts_family(fitted: Fitted, info: Mapping[str, object]) -> bool:
    """Whether the fit predicts by the family's noise, whatever the residuals show.

    The plain likelihood at a fixed rate takes the family at its word. A mixture that was fitted in order to
    predict has its own spread, and a network's residuals understate its errors. Censored rows have no residuals.
    """
    if fitted.task.problem.likelihood.is_censored:
        return True
    is_calibrated = fitted.is_calibrated or "calibration" in info
    is_plain = fitted.task.loss._is_log_loss and not is_calibrated
    is_mixture = info.get("kind") == "prediction-centric distribution"
    return is_plain or is_mixture or "opaque" in info or not _has_one_number_a_row(fitted.task.problem)


def count_misses(fitted: Fitted) -> Misses:
    """Count the fitted rows that lie outside the family's prediction intervals."""
    problem = fitted.task.problem
    draw_count = int(np.clip(2e6 // len(problem.index), 4, 100))
    theta = fitted.theta[np.linspace(0, len(fitted.theta) - 1, draw_count).astype(int)]
    below, above = np.mean([tail_areas(problem.model, draw)[:2] for draw in theta], axis=0)
    tail = np.minimum(below, above)
    frequency = np.where(np.isnan(tail), 0, problem.units.effective_frequency)
    outside = [float(frequency @ (tail < (1 - level) / 2)) for level in _INTERVAL_LEVELS]
    return Misses(
        levels=list(_INTERVAL_LEVELS), outside=outside, rows=[float(frequency.sum())] * len(outside)
    )


def coverage_warning(misses: Misses, prob: float) -> str | None:
    """A warning, if the intervals whose level is nearest to `prob` miss clearly too many of the fitted rows."""
    nearest = int(np.argmin(np.abs(np.log(1 - np.array(misses["levels"])) - np.log(1 - prob))))
    level, outside, rows = misses["levels"][nearest], misses["outside"][nearest], misses["rows"][nearest]
    # The excess must be both large and unlikely by chance: P(Binomial(rows, 1 − level) ≥ outside) ≤ 0.001.
    if outside <= rows * (1 - level + 0.06) or bdtrc(int(outside) - 1, int(rows), 1 - level) > 0.001:
        return None
    return (
        f"The model's {level:.0%} prediction intervals cover only {1 - outside / rows:.0%} of the fitted rows. They "
        "use the family's noise, which this fit takes on trust. Use predict(conformal=True), or a family with "
        "heavier tails or more dispersion. For one number a row, Calibrated() and Robust() learn the noise."
    )


# Learnt noise


def learn_from_fit(fitted: Fitted) -> Noise | None:
    """The noise that the believed rows show, or None if the family's own will do."""
    problem = fitted.task.problem
    if not problem.has_density or problem.forecaster is None:
        return None
    if problem.regression is not None and problem.regression.levels:
        return None
    sites = prediction.AllRows(problem.model)
    forecast = Forecast(sites, fitted.theta, np.zeros(1), problem.index, problem.index)
    if prediction.response_kind(forecast) != "number":
        return None

    expected, centre_variance = _expect_fitted_rows(fitted, past_zeros=True)
    # The residuals of Normal rows allow for their fixed effects already.
    if problem.profile is not None and not problem.profile.rows.is_least_squares:
        centre_variance = centre_variance + (1 - problem.profile.free) * expected.sd**2
    low, high = expected.support
    # A row that can take only one value, as with no trials, says nothing of the noise.
    is_informative = (low < high) & (expected.sd != 0) & ~modelled_zeros(problem)
    # Masked rows have no weight in the objective, and nor have the gross errors that a robust fit set aside.
    rows = np.flatnonzero(is_informative & (np.asarray(fitted.objective.weights) != 0))
    if not rows.size or not np.isfinite(expected.centre[rows]).all():
        return None
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MAX_ROWS])

    posterior_mean = fitted.theta.mean(axis=0)
    below, above, is_discrete = tail_areas(problem.model, posterior_mean, True)
    is_discounted = np.zeros(len(problem.index), dtype=bool)
    if not fitted.task.loss._is_log_loss:
        is_discounted = row_weights(fitted.task.objective, posterior_mean[None]) < DISCOUNTED
    return learn_noise(
        ObservedRows(
            y=problem.y[0].ravel()[rows].astype(float),
            expected=expected.only(rows),
            centre_variance=centre_variance[rows],
            scores=normal_scores(below[rows], above[rows], is_discrete[rows]),
            copies=_copies_for_learning(problem.units.take(rows)),
            is_discounted=is_discounted[rows],
            is_count=bool(is_discrete.all()),
        )
    )


def _copies_for_learning(units: Units) -> np.ndarray:
    """How much each row counts, so that the noise is the population's.

    The few largest weights count as the next does, and that as one row. So nothing that is kept describes one row.
    """
    if not units.is_weighted:
        return units.frequency
    largest = np.sort(units.design_scale)[-FEWEST_ROWS:][0]
    return units.frequency * np.minimum(units.design_scale / largest, 1)


def interval_table(
    noise: Noise, variables: Variables, forecast: Forecast, prob: float, seed: int
) -> pd.DataFrame:
    """The mean, sd and central interval of a new response. Every row meets the same evenly spread noise."""
    levels = prediction.stratified_levels(np.random.default_rng(seed), prediction.draw_count(forecast))

    def summarise(moments: Moments, positions: np.ndarray) -> np.ndarray:
        values = _responses(noise, variables, forecast, moments, positions, levels)
        ends = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=1, method="inverted_cdf")
        means = moments[0] * (1 - moments[-1])
        return np.column_stack([means.mean(axis=1), values.std(axis=1), *ends])

    return prediction.checked_table(prediction.map_outcomes(forecast, _positive_moments, summarise), forecast)


def sample_responses(noise: Noise, variables: Variables, forecast: Forecast, seed: int) -> np.ndarray:
    """New responses with the learnt noise, shaped (draws, rows)."""
    count = prediction.draw_count(forecast)

    def simulate(moments: Moments, positions: np.ndarray) -> np.ndarray:
        levels = np.array([np.random.default_rng([seed, row]).uniform(1e-12, 1, count) for row in positions])
        return _responses(noise, variables, forecast, moments, positions, levels)

    values = prediction.map_outcomes(forecast, _positive_moments, simulate, purpose="sample")
    prediction.refuse_undefined(values, forecast.outcome_index)
    return values.T


def _responses(
    noise: Noise,
    variables: Variables,
    forecast: Forecast,
    moments: Moments,
    positions: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """New responses for a block of rows, shaped (rows, draws).

    If a row's group is not a fitted one, each draw stands for another group. So its noise is that of the draw's
    own mean, in a fitted group taken at random.
    """
    expected, zero_mass = _average_moments(moments, positions, variables), moments[-1]
    is_zero = levels < zero_mass
    if zero_mass.any():  # The levels above the mass at 0 are spread over the positive values.
        levels = np.where(is_zero, 0.5, (levels - zero_mass) / np.maximum(1 - zero_mass, 1e-300))
    values = noise.responses(moments[0], expected, levels)
    if forecast.effects is None:
        return np.where(is_zero, 0.0, values)
    levels = np.broadcast_to(levels, values.shape)
    for row, position in enumerate(positions.tolist()):
        if borrowed := forecast.effects.borrowed_spread_variables(position):
            mean, variance, low, high, _ = (moment[row] for moment in moments)
            own = {name: np.broadcast_to(column[position], mean.shape) for name, column in variables.items()}
            by_draw = Expected(mean, np.sqrt(variance), (low, high), {**own, **borrowed})
            values[row] = noise.responses(mean[:, None], by_draw, levels[row, :, None])[:, 0]
    return np.where(is_zero, 0.0, values)


# Conformal intervals


@dataclass(frozen=True)
class Residuals:
    """The fitted rows' leave-one-out residuals, in rising order.

    Attributes:
        values: The residuals, each divided by its row's spread, and by the family's sd if `is_scaled`.
        copies: How many rows each stands for. Sampling weights are scaled so that a new row of the population
            counts as 1 on average (Tibshirani, Barber, Candès and Ramdas 2019).
        is_scaled: Whether intervals should widen where the family's noise does, as for counts.
        spread: Where else they should widen, as the residuals themselves show.
        unreliable: The share of rows whose residual may be understated.
    """

    values: np.ndarray
    copies: np.ndarray
    is_scaled: bool
    spread: Spread
    unreliable: float

    @classmethod
    def of(cls, fitted: Fitted, has_noise: bool) -> Self:
        """Leave out each row, or each cluster if the fit has them. `has_noise` is false for a loss with no family."""
        problem = fitted.task.problem
        if not _has_one_number_a_row(problem):
            raise ModelError("Conformal intervals need one observed site, with one number a row.")
        if problem.likelihood.is_censored:
            raise ModelError(
                "Conformal intervals need every fitted row's residual, which a censored row does not show. Leave out "
                'conformal=True, and judge the family by check and plot("survival").'
            )
        try:
            left_out = predict_left_out(fitted, score=False, tails=False)
        except ModelError as error:
            raise ModelError(f"This fit has no conformal intervals, since {error}.") from None
        values, present = problem.y[0].ravel() - left_out.centre, problem.frequency > 0
        if not np.isfinite(values[present]).all():
            raise ModelError("Conformal intervals need a distribution with a mean to measure residuals from.")

        if problem.profile is not None:  # Its fixed effects would miss a row by more if it were left out.
            values = values / problem.profile.free ** (0.5 if problem.profile.rows.is_least_squares else 1)

        expected, _ = _expect_fitted_rows(fitted)
        # A row that can take only one value, as with no trials, says nothing of the noise.
        present &= (expected.sd != 0) | (values != 0)
        values, expected = values[present], expected.only(present)
        copies = problem.units.effective_frequency[present]

        is_scaled = has_noise and sds_differ(expected.sd)
        values = values / expected.unit(is_scaled, is_logged=False)
        spread, local_scale = fit_spread(values, copies, expected.variables(), odds=_ODDS_FOR_EVEN_NOISE)
        values = values / (local_scale if spread.terms else np.exp(spread.intercept))
        order = np.argsort(values)
        unreliable = float(np.average(left_out.unreliable[present], weights=copies))
        return cls(values[order], copies[order], is_scaled, spread, unreliable)

    def interval_table(self, forecast: Forecast, variables: Variables, prob: float) -> pd.DataFrame:
        """The table that `predict` gives. The ends are the kth residuals from each end, k = ⌊(n + 1)(1 − prob) / 2⌋."""
        n = int(self.copies.sum() + 1e-9)
        k = math.floor((n + 1) * (1 - prob) / 2 + 1e-9)
        if k == 0:
            worth = "has" if (self.copies % 1 == 0).all() else "has weights that leave it worth"
            raise DataError(
                f"A {100 * prob:g}% conformal interval needs at least {math.ceil(2 / (1 - prob) - 1 - 1e-9)} rows, "
                f"and the fit {worth} {plural(n, 'row')}. Ask for a lower prob."
            )
        low, high = self.values[np.searchsorted(np.cumsum(self.copies) + 1e-8, [k, n + 1 - k])]

        expected = _expect_new_rows(forecast, variables)
        scale = self.spread.at(expected.variables(), len(expected.centre))
        scale *= expected.unit(self.is_scaled, is_logged=False)
        sd = scale * np.sqrt(np.average(self.values**2, weights=self.copies))
        ends = [np.clip(expected.centre + scale * end, *expected.support) for end in (low, high)]
        return prediction.checked_table(np.column_stack([expected.centre, sd, *ends]), forecast)

    def warning(self, prob: float) -> str | None:
        """A warning, if more of the residuals are unreliable than lie in one tail of the interval."""
        if self.unreliable <= max(0.02, (1 - prob) / 2):
            return None
        return (
            f"{self.unreliable:.0%} of the rows are too influential for their leave-one-out residuals to be "
            "trusted, so these conformal intervals may be too narrow."
        )


# What the fit expects of a row


def fitted_spread_variables(problem: Problem) -> Variables:
    """What the spread of the noise may depend on, for the fitted rows."""
    if problem.forecaster is None:
        return {}
    return problem.forecaster.fitted_spread_variables(
        problem.data.columns, problem.y[0], problem.units.present
    )


def _has_one_number_a_row(problem: Problem) -> bool:
    return len(problem.y) == 1 and problem.y[0].size == len(problem.index)


def _expect_fitted_rows(fitted: Fitted, *, past_zeros: bool = False) -> tuple[Expected, np.ndarray]:
    """What the fit expects of its own rows, and the posterior variance of each row's centre."""
    problem, draws = fitted.task.problem, thin_draws(fitted.reported, _DRAWS_FOR_SD)
    # Centres are measured from those of the first draw, so that their squares lose no digits.
    origin, _, low, high, _ = _fitted_moments(problem.model, draws[0], past_zeros)
    sums = np.zeros((3, len(origin)))
    for theta in draws:
        mean, variance, lower, upper, _ = _fitted_moments(problem.model, theta, past_zeros)
        sums += [mean - origin, (mean - origin) ** 2, variance]
        low, high = np.minimum(low, lower), np.maximum(high, upper)
    shift, squared_shift, variance = sums / len(draws)
    expected = Expected(origin + shift, np.sqrt(variance), (low, high), fitted_spread_variables(problem))
    return expected, np.maximum(squared_shift - shift**2, 0)


def _expect_new_rows(forecast: Forecast, variables: Variables) -> Expected:
    def as_columns(moments: Moments, positions: np.ndarray) -> np.ndarray:
        expected = _average_moments(moments, positions, {})
        return np.column_stack([expected.centre, expected.sd, *expected.support])

    mean, sd, low, high = prediction.map_outcomes(forecast, _moments, as_columns).T
    return Expected(mean, sd, (low, high), variables)


def _average_moments(moments: Moments, positions: np.ndarray, variables: Variables) -> Expected:
    """Average the moments of a block of rows over the draws. `variables` are those of all the rows."""
    mean, variance, low, high, _ = moments
    sd = np.sqrt(thin_draws(variance.T, _DRAWS_FOR_SD).mean(axis=0))
    of_block = {name: values[positions] for name, values in variables.items()}
    return Expected(mean.mean(axis=1), sd, (low.min(axis=1), high.max(axis=1)), of_block)


def _moments(
    sites: prediction.Sites, randomness: None = None, position: Array | None = None
) -> tuple[Array, ...]:
    """The `Moments` of each row's whole distribution, under one draw."""
    distribution, y = sites[0]
    location = centre(distribution)
    moments = (
        jnp.nan if location is None else location,
        prediction.moment(distribution, "variance"),
        getattr(distribution.support, "lower_bound", -jnp.inf),
        getattr(distribution.support, "upper_bound", jnp.inf),
        0.0,
    )
    return tuple(jnp.broadcast_to(value, y.shape).ravel() * 1.0 for value in moments)


def _positive_moments(
    sites: prediction.Sites, randomness: None = None, position: Array | None = None
) -> tuple[Array, ...]:
    """The `Moments` of each row's `positive_part`, under one draw."""
    distribution, y = sites[0]
    *moments, zero_mass = _moments((positive_part(sites[0]),))
    if isinstance(distribution, WithZeros):
        zero_mass = jnp.broadcast_to(distribution.zero_mass, y.shape).ravel()
    return (*moments, zero_mass)


@compiled
def _fitted_moments(model: CompiledModel, theta: Array, past_zeros: bool) -> tuple[Array, ...]:
    sites = model(theta).sites
    return _positive_moments(sites) if past_zeros else _moments(sites)
