"""Predict from a model with parameters, by averaging its forecasts over the draws."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._errors import DataError, FitWarning, ModelError, listing
from postbayes._models.noise.learning import Noise, missing_predictors
from postbayes._models.prediction import Forecast, Forecaster, PlotKind, Predictor, SpreadVariables
from postbayes._results import coverage, noise, prediction
from postbayes._results.fitted_rows import FittedRows
from postbayes._updates.base import Predicts


@dataclass(frozen=True, eq=False)
class DrawsPredictor(Predictor):
    """A model's forecaster, with the draws and with what the fitted rows show of the noise.

    Attributes:
        forecaster: None if the model gives its rows no distribution.
        uses_family_noise: Whether the user asked for the family's noise, whatever the residuals show.
    """

    forecaster: Forecaster | None
    draws: Mapping[str, np.ndarray]
    predicts: Predicts
    rows: FittedRows
    uses_family_noise: bool = False

    plot: ClassVar[PlotKind | None] = "rows"
    has_conformal_intervals: ClassVar[bool] = True

    @property
    def formula(self) -> FittedFormula | None:
        regression = self.forecaster and self.forecaster.regression
        return regression.design if regression else None

    def with_family_noise(self) -> Self:
        return replace(self, uses_family_noise=True)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        if mean:
            self._refuse_simulator()
        forecast = self._forecast(new, seed, response=False)
        kind, quantity = prediction.response_kind(forecast), self.predicts
        if kind == "category":
            return prediction.probability_table(forecast)
        if quantity == "response" and (mean or kind == "binary"):
            quantity = "centre"
        if quantity != "response" or self.uses_family_noise:
            return prediction.interval_table(forecast, quantity, prob, seed)
        misses = self.rows.misses()
        if misses and (doubt := coverage.doubt(misses, prob)):
            warnings.warn(doubt, FitWarning, stacklevel=3)
        return self.response_table(forecast, new, prob, seed)

    def response_table(self, forecast: Forecast, new: Any, prob: float, seed: int) -> pd.DataFrame:
        """The default prediction of a new response, for rows whose forecast is at hand."""
        learnt = self._learnt_noise(forecast, new, stacklevel=5)
        if learnt is None:
            return prediction.interval_table(forecast, "response", prob, seed)
        return noise.interval_table(*learnt, forecast, prob, seed)

    def conformal_intervals(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        self._refuse_simulator()
        forecast = self._forecast(new, seed, response=False)
        if mean or prediction.response_kind(forecast) != "number" or self.predicts == "decision":
            raise ModelError("Conformal intervals are for a new numeric response, not for a mean or a class.")
        if forecast.doubts:
            raise DataError(
                f"Conformal intervals hold only for groups that were fitted. {forecast.doubts[0]}"
            )
        variables, residuals = self._model.spread_variables(forecast, new), self.rows.residuals()
        if absent := missing_predictors(residuals.spread, variables):
            raise DataError(f"The noise varies with {listing(absent)}, which the new rows lack.")
        table, doubt = residuals.intervals(forecast, variables, prob)
        if doubt:
            warnings.warn(doubt, FitWarning, stacklevel=3)
        return table

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        self._require_distribution("sample_predictive")
        forecast = self._forecast(new, seed, response=False)
        learnt = self._learnt_noise(forecast, new, stacklevel=4)
        values = (
            prediction.samples(forecast, seed) if learnt is None else noise.samples(*learnt, forecast, seed)
        )
        outcomes = forecast.outcome_index
        if (
            isinstance(outcomes, pd.MultiIndex)
            and len(outcomes) != len(forecast.index)
            and not any(outcomes.names)
        ):
            return values.reshape(len(values), *outcomes.levshape)  # One site, with a vector in each row.
        return values

    def log_score(self, data: Any) -> pd.Series:
        self._require_distribution("log_score")
        return prediction.log_scores(self._forecast(data, self.rows.info["seed"], response=True))

    def stored(self) -> dict[str, Any]:
        """Nothing: a file holds the draws, and what the forecaster stores."""
        return {}

    def refuse(self, method: str) -> NoReturn:
        raise ModelError(
            f"{method} needs a posterior over the data's distribution, as from Martingale(predictives.Copula()). "
            "This one is over parameters, which are in .draws."
        )

    @property
    def _model(self) -> Forecaster:
        if self.forecaster is None:
            raise ModelError("The model gives no distribution for a new row, so there is nothing to predict.")
        return self.forecaster

    def _forecast(self, new: Any, seed: int, *, response: bool) -> Forecast:
        forecast = self._model.forecast(self.draws, new, response=response, seed=seed)
        for doubt in forecast.doubts:
            warnings.warn(doubt, FitWarning, stacklevel=4)
        return forecast

    def _learnt_noise(
        self, forecast: Forecast, new: Any, stacklevel: int
    ) -> tuple[Noise, SpreadVariables] | None:
        """The learnt noise, and what its spread depends on in these rows. None if the family's is to be used."""
        learnt = self.rows.learnt_noise()
        if learnt is None:
            return None
        variables = self._model.spread_variables(forecast, new)
        if absent := missing_predictors(learnt.spread, variables):
            doubt = (
                f"The noise varies with {listing(absent)}, which the new rows lack, so they get the family's."
            )
            warnings.warn(doubt, FitWarning, stacklevel=stacklevel)
            return None
        return learnt, variables

    def _refuse_simulator(self) -> None:
        if self._model.only_simulates:
            raise ModelError(
                "A Simulator gives only new rows, so it has no mean response or conformal intervals."
            )

    def _require_distribution(self, method: str) -> None:
        if self.predicts != "response":
            raise ModelError(
                f"{method} needs a distribution for the response, and {self.rows.info['loss']} fits none. "
                "predict gives the quantity that it fitted."
            )
