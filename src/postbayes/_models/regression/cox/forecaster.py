"""Predict from a Cox regression: hazard ratios from the draws alone, and survival curves with a baseline hazard."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import ndtri

from postbayes._errors import DataError, listing
from postbayes._models.noise.spread import FEWEST_ROWS
from postbayes._models.prediction import Forecast, SurvivalCurves
from postbayes._models.regression.cox.baseline import Baseline, Curve
from postbayes._models.regression.forecaster import LinearForecaster


def reference_row(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The row against which hazard ratios are given. As in R, it has each column's mean, but 0 for a dummy."""
    is_dummy = np.all((x == 0) | (np.abs(x) == 1), axis=0)
    return np.where(is_dummy, 0, weights @ x / weights.sum())


@dataclass(frozen=True)
class HazardForecaster(LinearForecaster):
    """New rows' hazards, relative to the `reference` row's. Survival curves need the `baseline` too."""

    reference: np.ndarray = field(kw_only=True)
    baseline: Baseline | None = field(default=None, kw_only=True)

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        forecast = super().forecast(draws, new, response=response, seed=seed)
        rows = forecast.rows | {"x": forecast.rows["x"] - self.reference}
        return replace(forecast, rows=rows, quantity="hazard ratio")

    def survival(
        self, draws: Mapping[str, np.ndarray], new: Any, times: np.ndarray, *, seed: int
    ) -> SurvivalCurves:
        baseline, table = self.baseline, self.design.read(new, response=False)
        assert baseline is not None
        built = self.design.build(table, response=False)
        labels = [""] * len(table)
        if built.strata is not None:
            labels = [built.strata.levels[code] for code in built.strata.codes.tolist()]
        curves = self._curves(baseline, labels)
        coefficients = self.coefficients(draws)
        offset = np.zeros(len(table)) if built.offset is None else built.offset

        @lru_cache(maxsize=16)
        def of_stratum(label: str) -> Any:
            rng = np.random.default_rng([seed, *label.encode()])
            z = ndtri((rng.permutation(len(coefficients)) + 0.5) / len(coefficients))
            return baseline.survival(curves[label], times, coefficients, z)

        def by_row() -> Iterator[np.ndarray]:
            for label, x, shift in zip(labels, built.x - self.reference, offset, strict=True):
                yield of_stratum(label)(coefficients @ x + shift)

        return SurvivalCurves(table.index, by_row(), self._warnings(curves, times))

    def coefficients(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """The draws of the coefficients, shaped (draws, columns)."""
        return np.column_stack([draws[name] for name in self.design.names])

    def stored(self) -> dict[str, Any]:
        return {**super().stored(), "reference": self.reference}

    def _curves(self, baseline: Baseline, labels: list[str]) -> dict[str, Curve]:
        """The curve of each of these strata."""
        curves = {label: baseline.curve(label) for label in dict.fromkeys(labels)}
        lacking = [label for label, curve in curves.items() if curve is None]
        if not lacking:
            return {label: curve for label, curve in curves.items() if curve is not None}
        where = f' where "{self.design.strata}" is {listing(lacking, 4)}' if self.design.strata else ""
        if baseline.is_pooled:
            raise DataError(
                f"The file has no baseline hazard{where}. Without its rows it keeps only those that rest on "
                f"{FEWEST_ROWS} events or more. Use load(path, data=rows)."
            )
        raise DataError(f"The fit has no event{where}, so it has no baseline hazard for such rows.")

    def _warnings(self, curves: Mapping[str, Curve], times: np.ndarray) -> tuple[str, ...]:
        ends = {label: curve.end for label, curve in curves.items() if curve.end < times.max()}
        if not ends:
            return ()
        label = min(ends, key=ends.__getitem__)
        where = f' where "{self.design.strata}" is "{label}"' if self.design.strata else ""
        return (
            f"The baseline hazard{where} is known only up to {ends[label]:.6g}. Later times repeat the survival there, "
            'which is only an upper bound. To go beyond the follow-up, fit family="weibull".',
        )
