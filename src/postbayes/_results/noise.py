"""Learn the noise of a new row from a fit's residuals, and predict with it."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import centre
from postbayes._models.noise.learning import Expected, Noise, ObservedRows, learn_noise
from postbayes._models.noise.spread import Variables
from postbayes._models.prediction import Forecast
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.objective import row_weights
from postbayes._objective.robust.residuals import normal_scores
from postbayes._objective.values import tail_areas
from postbayes._results import prediction
from postbayes._updates.base import Fitted
from postbayes.losses._base import DISCOUNTED

_DRAWS = 64
"""Fitted and new rows take their sd from the same few draws, since a mean of variances can be far from settled."""

_MOST_ROWS = 20_000


def trusts_family(fitted: Fitted, info: Mapping[str, Any]) -> bool:
    """Whether the fit predicts by the family's noise, whatever the residuals show.

    The plain likelihood at a fixed rate takes the family at its word. A mixture that was fitted in order to
    predict has its own spread, and a network's residuals understate its errors.
    """
    is_calibrated = fitted.is_calibrated or "calibration" in info
    is_plain = fitted.task.loss._is_log_loss and not is_calibrated
    is_mixture = info.get("kind") == "prediction-centric distribution"
    return is_plain or is_mixture or "opaque" in info or not has_one_number_a_row(fitted.task.problem)


def has_one_number_a_row(problem: Problem) -> bool:
    """Whether there is one observed site, whose rows are single numbers."""
    return len(problem.y) == 1 and problem.y[0].size == len(problem.index)


def learnt(fitted: Fitted) -> Noise | None:
    """The noise that the believed rows show, or None if the family's own will do."""
    problem = fitted.task.problem
    if not problem.has_density or problem.forecaster is None:
        return None
    every_row = Forecast(
        prediction.AllRows(problem.model), fitted.theta, np.zeros(1), problem.index, problem.index
    )
    if prediction.response_kind(every_row) != "number":
        return None
    expected, centre_variance = of_fitted_rows(fitted)
    low, high = expected.support
    # A row that can take only one value, as with no trials, says nothing of the noise.
    is_informative = (low < high) & (expected.sd != 0)
    # Masked rows have no weight in the objective, and nor have the gross errors that a robust fit set aside.
    rows = np.flatnonzero(is_informative & (np.asarray(fitted.objective.weights) != 0))
    if not rows.size or not np.isfinite(expected.centre[rows]).all():
        return None
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_ROWS])

    typical = fitted.theta.mean(axis=0)
    below, above, is_discrete = tail_areas(problem.model, typical)
    is_discounted = np.zeros(len(problem.index), dtype=bool)
    if not fitted.task.loss._is_log_loss:
        is_discounted = row_weights(fitted.task.objective, typical[None]) < DISCOUNTED
    return learn_noise(
        ObservedRows(
            y=problem.y[0].ravel()[rows].astype(float),
            expected=expected.only(rows),
            centre_variance=centre_variance[rows],
            scores=normal_scores(below[rows], above[rows], is_discrete[rows]),
            copies=problem.frequency[rows],
            is_discounted=is_discounted[rows],
            is_count=bool(is_discrete.all()),
        )
    )


def of_fitted_rows(fitted: Fitted) -> tuple[Expected, np.ndarray]:
    """What the fit expects of its own rows, and the posterior variance of each one's mean."""
    problem, draws = fitted.task.problem, thin_draws(fitted.theta, _DRAWS)
    origin, _, low, high = _fitted_moments(problem.model, draws[0])
    sums = np.zeros((3, len(origin)))
    for theta in draws:
        mean, variance, *limits = _fitted_moments(problem.model, theta)
        sums += [mean - origin, (mean - origin) ** 2, variance]
        low, high = np.minimum(low, limits[0]), np.maximum(high, limits[1])
    shift, square, variance = sums / len(draws)
    expected = Expected(origin + shift, np.sqrt(variance), (low, high), fitted_predictors(problem))
    return expected, np.maximum(square - shift**2, 0)


def of_new_rows(forecast: Forecast, variables: Variables) -> Expected:
    """What the fit expects of new rows."""

    def as_columns(moments: tuple[np.ndarray, ...], positions: np.ndarray) -> np.ndarray:
        expected = _expected(moments, positions, {})
        return np.column_stack([expected.centre, expected.sd, *expected.support])

    mean, sd, low, high = prediction.by_outcome(forecast, _moments, as_columns).T
    return Expected(mean, sd, (low, high), variables)


def interval_table(
    noise: Noise, variables: Variables, forecast: Forecast, prob: float, seed: int
) -> pd.DataFrame:
    """The mean, sd and central interval of a new response. Every row meets the same evenly spread noise."""
    count = prediction.draw_count(forecast)
    levels = (np.random.default_rng(seed).permutation(count) + 0.5) / count

    def summarise(moments: tuple[np.ndarray, ...], positions: np.ndarray) -> np.ndarray:
        expected = _expected(moments, positions, variables)
        values = noise.responses(moments[0], expected, levels)
        ends = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=1, method="inverted_cdf")
        return np.column_stack([expected.centre, values.std(axis=1), *ends])

    return prediction.checked_table(prediction.by_outcome(forecast, _moments, summarise), forecast)


def samples(noise: Noise, variables: Variables, forecast: Forecast, seed: int) -> np.ndarray:
    """One new response for each draw and row, draws first."""

    def simulate(moments: tuple[np.ndarray, ...], positions: np.ndarray) -> np.ndarray:
        count = moments[0].shape[1]
        levels = np.array([np.random.default_rng([seed, row]).uniform(1e-12, 1, count) for row in positions])
        return noise.responses(moments[0], _expected(moments, positions, variables), levels)

    values = prediction.by_outcome(forecast, _moments, simulate)
    prediction.refuse_undefined(np.asarray(np.isnan(values).any(axis=1)), forecast.outcome_index)
    return values.T


def fitted_predictors(problem: Problem) -> Variables:
    """What the spread may depend on, for the fitted rows."""
    if problem.forecaster is None:
        return {}
    return problem.forecaster.fitted_spread_variables(
        problem.data.columns, problem.y[0], problem.units.present
    )


def _expected(moments: tuple[np.ndarray, ...], positions: np.ndarray, variables: Variables) -> Expected:
    """Average the moments of a block of rows, each shaped (rows, draws), over the draws."""
    mean, variance, low, high = moments
    sd = np.sqrt(thin_draws(variance.T, _DRAWS).mean(axis=0))
    own = {name: values[positions] for name, values in variables.items()}
    return Expected(mean.mean(axis=1), sd, (low.min(axis=1), high.max(axis=1)), own)


def _moments(sites: tuple[Site, ...], noise: None = None, position: Any = None) -> tuple[Array, ...]:
    """Each row's centre, its variance and the two ends of its support."""
    distribution, y = sites[0]
    middle = centre(distribution)
    found = (
        jnp.nan if middle is None else middle,
        prediction.moment(distribution, "variance"),
        getattr(distribution.support, "lower_bound", -jnp.inf),
        getattr(distribution.support, "upper_bound", jnp.inf),
    )
    return tuple(jnp.broadcast_to(each, y.shape).ravel() * 1.0 for each in found)


@compiled
def _fitted_moments(model: CompiledModel, theta: Array) -> tuple[Array, ...]:
    return _moments(model(theta).sites)
