"""The table of `Posterior.survival`, and the fitted rows' own times."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import Known
from postbayes._errors import DataError, ModelError
from postbayes._models.prediction import RegressionForecaster
from postbayes._models.problem import Problem
from postbayes._models.regression.cox.design import WITHOUT_FRAILTY
from postbayes._models.regression.cox.forecaster import HazardForecaster
from postbayes._models.regression.families import FAMILIES
from postbayes._results.prediction import refuse_undefined
from postbayes._results.result import Result

_MOST_DEFAULT_TIMES = 12


class ObservedTimes(NamedTuple):
    """The fitted rows, with their responses and how those are censored."""

    table: pd.DataFrame
    y: np.ndarray
    known: Known
    weights: np.ndarray

    @classmethod
    def of(cls, result: Result, purpose: str) -> Self:
        """The rows of a fit or, if it read them in partitions, of the sample that it keeps."""
        problem: Problem = (result.rows.sample or result.rows.fitted(purpose)).task.problem
        assert problem.regression is not None
        built = problem.regression.design.build(problem.data.table, response=True)
        weights = problem.units.population_frequency
        return cls(problem.data.table, np.asarray(built.y, dtype=float), built.known, weights)

    @property
    def span(self) -> tuple[float, float]:
        """The range of the times. It starts at 0 if none is negative, unless the rows all came under watch later."""
        latest = float(np.max(self.y if self.known.upper is None else self.known.upper))
        if self.known.entry is not None:
            return float(self.known.entry.min()), latest
        return min(0.0, float(self.y.min())), latest


def regression_with_curves(result: Result, purpose: str) -> RegressionForecaster:
    """The fit's formula and family, if they give survival curves."""
    regression = result.regression
    if regression is None or not FAMILIES[regression.family].censorings:
        raise ModelError(
            f"{purpose} needs a formula with a continuous family, as in "
            'Regression("Surv(time, event) ~ x", family="weibull").'
        )
    if isinstance(regression, HazardForecaster):
        if regression.design.groups:
            raise ModelError(f'{purpose} is not offered for family "cox" with group terms. {WITHOUT_FRAILTY}')
        return replace(regression, baseline=result.rows.baseline())
    if result.predicts != "response":
        raise ModelError(
            f"{purpose} needs a distribution for the response, and {result.info['loss']} fits none."
        )
    return regression


def survival_table(
    result: Result, regression: RegressionForecaster, new: Any, times: Any, prob: float, seed: int
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The mean, sd and central interval of P(T > t) for each row and time, and any warnings about the rows."""
    times = _default_times(result) if times is None else _checked_times(times)
    curves = regression.survival(result.draws, new, times, seed=seed)
    ends = [(1 - prob) / 2, (1 + prob) / 2]
    summaries = np.zeros((len(curves.index), times.size, 4))
    for position, draws in enumerate(curves.by_row):
        summaries[position] = np.column_stack(
            [draws.mean(axis=0), draws.std(axis=0), *np.quantile(draws, ends, axis=0)]
        )
    refuse_undefined(summaries[:, :, 0], curves.index)
    rows = curves.index.to_flat_index()
    index = pd.MultiIndex.from_product([rows, times], names=[rows.name or "row", "time"])
    columns = pd.Index(["mean", "sd", "lower", "upper"])
    return pd.DataFrame(summaries.reshape(-1, 4), index, columns), curves.warnings


def _checked_times(times: Any) -> np.ndarray:
    try:
        values = np.array(times, dtype=float, ndmin=1)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise DataError("times must be a finite number or a list of them, in the units of the response.")
    return values


def _default_times(result: Result) -> np.ndarray:
    """Evenly spaced round numbers within the span of the fitted rows."""
    if not result.rows.are_available and result.rows.sample is None:
        raise DataError(
            "This fit does not have its rows, which would set the default times. Give them, as in "
            "survival(new, times=[30, 90, 365])."
        )
    start, end = ObservedTimes.of(result, "survival").span
    least_step = (end - start) / _MOST_DEFAULT_TIMES
    exponent = int(np.floor(np.log10(least_step)))
    step = next(digit * 10.0**exponent for digit in (1, 2, 5, 10) if digit * 10.0**exponent >= least_step)
    return np.round(step * np.arange(np.floor(start / step) + 1, np.floor(end / step) + 1), -exponent)
