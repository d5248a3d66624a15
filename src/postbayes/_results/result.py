"""The inside of a `Posterior`, on which the checks, the reports, the commands and storage work, and its predictor."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitWarning, ModelError, listing
from postbayes._models.model import Model
from postbayes._models.noise.learning import Noise, missing_predictors
from postbayes._models.noise.spread import Variables
from postbayes._models.prediction import (
    Forecast,
    Forecaster,
    Groups,
    PlotKind,
    Predictor,
    RegressionForecaster,
)
from postbayes._models.problem import Labels, Problem
from postbayes._models.regression.cox.forecaster import HazardForecaster
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import effect_names
from postbayes._results import noise, prediction, summaries
from postbayes._results.fitted_rows import FittedRows, Info, RowsInMemory
from postbayes._updates.base import Outcome, Predicts, Update


@dataclass(frozen=True, eq=False)
class Source:
    """The arguments that fit a model again. The seed and the number of draws are in `info`.

    In a loaded fit, `model`, `rows.data` and `update` are each None if neither the file nor `load` had it.

    Attributes:
        kind: The model's class, which a file always tells.
        rows: As the model read them. A fit by partitions keeps no data.
        engine: The one that was asked for, which may be `auto`.
    """

    kind: type[Model]
    model: Model | None
    rows: Rows
    update: Update | None
    engine: str

    def usable_rows(self) -> tuple[pd.DataFrame, Units]:
        """The rows of a table that took part, and their design."""
        assert self.model is not None
        return self.rows.usable(self.model._needed_columns(self.rows), Record())


@dataclass(frozen=True, eq=False)
class Result:
    """A finished fit. A new one and a loaded one differ only in how `rows` answers.

    Attributes:
        draws: By the user's names, draws first and chain after chain. The arrays are read-only.
        labels: The labels along their axes.
        chains: How many chains of equal length they form.
        diagnostics: Convergence measures by scalar name; it has no columns where they mean nothing.
        rate: The scalar learning rate.
        predicts: What the draws can predict.
        source: What the fit was called with.
        rows: The way to the fitted rows.
        forecaster: For a model with parameters, what predicts from one draw.
        own_predictor: For a fit with no parameters, what predicts in their place.
    """

    draws: dict[str, np.ndarray]
    labels: Labels
    chains: int
    diagnostics: pd.DataFrame
    rate: float
    predicts: Predicts
    info: Info
    source: Source
    rows: FittedRows
    forecaster: Forecaster | None
    own_predictor: Predictor | None

    def __post_init__(self) -> None:
        for array in self.draws.values():
            array.flags.writeable = False

    @classmethod
    def of(cls, source: Source, problem: Problem, outcome: Outcome, info: Info) -> Self:
        """The result of an update that has just run."""
        return cls(
            draws=outcome.draws,
            labels={**problem.parameters.labels, **outcome.labels},
            chains=outcome.chains,
            diagnostics=outcome.diagnostics,
            rate=outcome.rate,
            predicts=outcome.predicts,
            info=info,
            source=source,
            rows=RowsInMemory(outcome, info),
            forecaster=problem.forecaster,
            own_predictor=outcome.predictor,
        )

    @property
    def has_parameters(self) -> bool:
        """Whether the draws are of a model's parameters. Those of a process and of bare data are not."""
        return self.own_predictor is None

    @property
    def predictor(self) -> Predictor:
        """What answers every question about new rows."""
        return self.own_predictor or self.draws_predictor

    @property
    def draws_predictor(self) -> "DrawsPredictor":
        """The predictor of a fit that `has_parameters`."""
        return DrawsPredictor(self.forecaster, self.draws, self.predicts, self.rows)

    @property
    def regression(self) -> RegressionForecaster | None:
        """The formula and the family of a regression or a network."""
        return None if self.forecaster is None else self.forecaster.regression

    @property
    def has_baseline(self) -> bool:
        """Whether it estimates a baseline hazard, as a fit of Cox's model without group terms does."""
        return isinstance(self.forecaster, HazardForecaster) and not self.forecaster.design.groups

    @property
    def readable_draws(self) -> dict[str, np.ndarray]:
        """The draws worth showing one by one, which a network's weights and a smooth's coefficients are not."""
        of_smooths = self.regression.design.smooth_coefficients if self.regression else ()
        opaque = {*self.info.get("opaque", ()), *of_smooths}
        return {name: values for name, values in self.draws.items() if name not in opaque}

    @property
    def effect_names(self) -> list[str]:
        """The names of the draws that hold a formula's group effects."""
        terms = self.regression.design.groups if self.regression else ()
        return [name for term in terms for name in effect_names(term)]

    def summary(self, prob: float = 0.95, *, effects: bool = True) -> pd.DataFrame:
        """The table of `Posterior.summary`, with or without a formula's group effects."""
        left_out = () if effects else self.effect_names
        draws = {name: values for name, values in self.readable_draws.items() if name not in left_out}
        table = summaries.estimates(draws, self.labels, prob)
        diagnostics = self._all_diagnostics if effects else self.diagnostics
        if len(diagnostics) != len(table):
            diagnostics = diagnostics.reindex(table.index)
        table = table.assign(**{str(name): column.to_numpy() for name, column in diagnostics.items()})

        has_no_interval = table.index.isin(list(self.info.get("no_interval", ())))
        table.loc[has_no_interval, ["sd", "lower", "upper"]] = np.nan
        for name, edf in self.info.get("edf", {}).items():
            table.loc[f"edf({name})", "mean"] = round(edf, 2)
        points = self.predictor.point_estimates()
        return pd.concat([pd.Series(points, name="mean").to_frame(), table]) if points else table

    @cached_property
    def _all_diagnostics(self) -> pd.DataFrame:
        """`diagnostics` with those of the group effects, which a fit may leave until they are asked for."""
        effects = {name: self.draws[name] for name in self.effect_names if name in self.draws}
        others = self.diagnostics
        if not effects or "r_hat" not in others or len(others) > len(self.draws) - len(effects):
            return others
        return pd.concat([others, summaries.diagnostics(effects, self.labels, self.chains)])

    @property
    def has_densities(self) -> bool:
        """Whether the draws give each fitted row a density."""
        if self.predicts != "response":
            return False
        problem = self.rows.fitted("A density").task.problem
        return problem.has_density and not problem.likelihood.is_quasi


@dataclass(frozen=True, eq=False)
class DrawsPredictor(Predictor):
    """The predictor of a model with parameters, which averages the model's forecasts over the draws.

    Attributes:
        forecaster: None if the model gives its rows no distribution.
        rows: The fitted rows, for what they show of the noise.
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

    def with_groups(self, groups: Groups) -> Self:
        regression = self.forecaster and self.forecaster.regression
        if regression is None or not regression.design.groups:
            return super().with_groups(groups)
        return replace(self, forecaster=replace(regression, groups=groups))

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        if mean:
            self._refuse_simulator()
        forecast = self._forecast(new, seed, response=False)
        kind, quantity = prediction.response_kind(forecast), self.predicts
        if kind == "category":
            return prediction.probability_table(forecast)
        if quantity == "response" and (mean or kind == "binary"):
            quantity = "centre"
        if quantity != "response":
            return prediction.interval_table(forecast, quantity, prob, seed)
        misses = None if self.uses_family_noise else self.rows.misses()
        if misses is not None:
            _warn(noise.coverage_warning(misses, prob), stacklevel=3)
        return self.response_table(forecast, new, prob, seed)

    def response_table(self, forecast: Forecast, new: Any, prob: float, seed: int) -> pd.DataFrame:
        """The default prediction of a new response, for rows whose forecast is at hand."""
        learnt = None if self.uses_family_noise else self._learnt_noise(forecast, new, stacklevel=5)
        if learnt is None:
            table = prediction.interval_table(forecast, "response", prob, seed)
        else:
            table = noise.interval_table(*learnt, forecast, prob, seed)
        if (
            forecast.effects and forecast.effects.are_averaged
        ):  # The integral, in place of a mean of random effects.
            table["mean"] = prediction.interval_table(forecast, "centre", prob, seed)["mean"].to_numpy()
        return table

    def conformal_intervals(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        self._refuse_simulator()
        if isinstance(self.forecaster, HazardForecaster):
            self._require_distribution("A conformal interval")
        forecast = self._forecast(new, seed, response=False)
        if mean or prediction.response_kind(forecast) != "number" or self.predicts == "decision":
            raise ModelError("Conformal intervals are for a new numeric response, not for a mean or a class.")
        if forecast.warnings or (forecast.effects and not forecast.effects.are_fitted):
            advice = "Without conformal=True, the interval allows for the spread between groups."
            raise DataError(
                " ".join(
                    [
                        "Conformal intervals hold only for groups that were fitted.",
                        *forecast.warnings[:1],
                        advice,
                    ]
                )
            )
        variables, residuals = self._model.spread_variables(forecast, new), self.rows.residuals
        absent = missing_predictors(residuals.spread, variables)
        if absent:
            raise DataError(f"The noise varies with {listing(absent)}, which the new rows lack.")
        table = residuals.interval_table(forecast, variables, prob)
        _warn(residuals.warning(prob), stacklevel=3)
        return table

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        self._require_distribution("sample_predictive")
        forecast = self._forecast(new, seed, response=False)
        learnt = self._learnt_noise(forecast, new, stacklevel=4)
        if learnt is None:
            values = prediction.sample_responses(forecast, seed)
        else:
            values = noise.sample_responses(*learnt, forecast, seed)
        outcomes = forecast.outcome_index
        has_vector_rows = len(outcomes) != len(forecast.index)
        is_one_site = not any(outcomes.names)
        if isinstance(outcomes, pd.MultiIndex) and has_vector_rows and is_one_site:
            return values.reshape(len(values), *outcomes.levshape)
        return values

    def log_score(self, data: Any) -> pd.Series:
        self._require_distribution("log_score")
        regression = self._model.regression
        if regression is not None and FAMILIES[regression.family].is_quasi:
            raise ModelError(
                "log_score needs a density, and the Poisson loss on amounts has none. For one, use "
                'family="hurdle_gamma" or "hurdle_lognormal".'
            )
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
        for message in forecast.warnings:
            _warn(message, stacklevel=4)
        return forecast

    def _learnt_noise(self, forecast: Forecast, new: Any, stacklevel: int) -> tuple[Noise, Variables] | None:
        """The learnt noise, and what its spread depends on in these rows. None if the family's is to be used."""
        learnt = self.rows.learnt_noise()
        if learnt is None:
            return None
        variables = self._model.spread_variables(forecast, new)
        absent = missing_predictors(learnt.spread, variables)
        if absent:
            message = (
                f"The noise varies with {listing(absent)}, which the new rows lack, so they get the family's."
            )
            _warn(message, stacklevel)
            return None
        return learnt, variables

    def _refuse_simulator(self) -> None:
        if self._model.only_simulates:
            raise ModelError(
                "A Simulator gives only new rows, so it has no mean response or conformal intervals."
            )

    def _require_distribution(self, method: str) -> None:
        if isinstance(self.forecaster, HazardForecaster):
            raise ModelError(
                f'{method} needs a distribution for the times, which family "cox" leaves free. predict gives hazard '
                'ratios, and survival gives curves. For a whole distribution, fit family="weibull".'
            )
        if self.predicts != "response":
            raise ModelError(
                f"{method} needs a distribution for the response, and {self.rows.info['loss']} fits none. "
                "predict gives the quantity that it fitted."
            )


def _warn(message: str | None, stacklevel: int) -> None:
    """Issue a warning if there is one. `stacklevel` counts from the caller."""
    if message is not None:
        warnings.warn(message, FitWarning, stacklevel=stacklevel + 1)
