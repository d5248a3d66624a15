"""The two interfaces of prediction.

Every result predicts through a `Predictor`. A process and a martingale posterior implement it themselves. A model
with parameters gives less, a `Forecaster` of the rows' distribution under one draw, and `_results` makes that a
`Predictor` by averaging over the draws.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn, Self

import jax
import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.rows import TableOrArrays
from postbayes._engines.runtime.compiling import PyTree
from postbayes._errors import ModelError
from postbayes._models.compiled import Site
from postbayes._models.regression.families import FAMILIES
from postbayes._models.survival import survival_of_rows

SpreadVariables = Mapping[str, np.ndarray]
"""The predictors on which the spread of the noise may depend, by name, with a value for each row."""

Groups = Literal["own", "new", "population", "typical"]
"""Which effects new rows get from a formula's group terms. `Posterior.predict` describes each."""

Purpose = Literal["response", "sample", "centre", "decision", "density", "tails"]
"""What is to be found of new rows: an interval for a response, a random one, a fitted number, a density, or tails."""

PlotKind = Literal["rows", "process", "distribution", "joint density", "quantile regression"]


@dataclass(frozen=True, eq=False)
class Predictor:
    """What a result can say about new rows. A subclass overrides what it can do, and the rest is refused.

    The arguments are those of `Posterior`'s methods, already checked.
    """

    tag: ClassVar[str | None] = None
    """The predictor's name in a saved file, which must never change. None if a file needs no state of it."""

    plot: ClassVar[PlotKind | None] = None
    """How `plot("fit")` draws the result, if there is anything to draw."""

    has_conformal_intervals: ClassVar[bool] = False

    @property
    def formula(self) -> FittedFormula | None:
        """The fitted formula, if there is one."""
        return None

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        """`mean`, `sd`, `lower` and `upper` for each new row."""
        self.refuse("predict")

    def conformal_intervals(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        """The columns of `predict` from leave-one-out residuals, if the predictor `has_conformal_intervals`."""
        raise NotImplementedError

    def with_family_noise(self) -> Self:
        """The same predictor without any noise that it learnt from its residuals."""
        return self

    def with_groups(self, groups: Groups) -> Self:
        """The predictor that gives new rows these effects of its group terms."""
        if groups != "own":
            raise ModelError(
                f'groups="{groups}" needs a formula with a group term, such as (1|g). Leave it out.'
            )
        return self

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        """New responses, shaped (draws, rows)."""
        self.refuse("sample_predictive")

    def log_score(self, data: Any) -> pd.Series:
        """The log predictive density of each row."""
        self.refuse("log_score")

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        """Draws of the `density`, `cdf` or `quantile` function, a column for each point."""
        self.refuse("curve")

    def minimiser(self, loss: Any) -> dict[str, np.ndarray]:
        """Draws of the parameters that minimise a loss under the unknown distribution."""
        self.refuse("minimiser")

    def point_estimates(self) -> dict[str, float]:
        """Numbers that were estimated with no measure of their uncertainty. `summary` lists them first."""
        return {}

    def left_out_scores(self) -> pd.Series | None:
        """Each fitted row's leave-one-out log predictive density, if that is known in closed form."""
        return None

    def stored(self) -> dict[str, Any]:
        """What a file should hold: arrays, numbers, text, frames, and containers of those.

        Anything here is taken to give the rows away, so a fit that stores something needs `data=True`.
        """
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """The predictor that `stored` described."""
        return cls(**stored)

    def refuse(self, method: str) -> NoReturn:
        """Say that this kind of fit cannot answer a call."""
        raise ModelError(f"{method} does not apply to this kind of fit. Its results are in .draws.")


@dataclass(frozen=True, eq=False)
class DrawsOnly(Predictor):
    """The predictor of a fit that predicts nothing, as a bootstrap of bare data does."""

    tag: ClassVar[str | None] = "Resampled"


class GroupEffects(abc.ABC):
    """The effects of a formula's group terms on some new rows. They are found for a few rows at a time."""

    @property
    @abc.abstractmethod
    def are_fitted(self) -> bool:
        """Whether every row takes the effects of fitted groups."""

    @property
    @abc.abstractmethod
    def are_averaged(self) -> bool:
        """Whether the rows are the population's, over the groups of some factor."""

    @abc.abstractmethod
    def at(self, positions: np.ndarray, purpose: Purpose) -> dict[str, np.ndarray]:
        """More entries for these of `Forecast.rows`, which differ between draws. Each is shaped (rows, draws)."""

    @abc.abstractmethod
    def spread_variables(self) -> SpreadVariables:
        """Each row's fitted level of each factor, or −1."""

    @abc.abstractmethod
    def borrowed_spread_variables(self, position: int) -> SpreadVariables:
        """For each factor in which a row's group is new or unknown, a fitted level at random for each draw."""


@dataclass(frozen=True)
class Forecast:
    """New rows made ready for prediction.

    Attributes:
        sites: A pytree that maps one of `draws` and one of `rows` to the sites of that row.
        draws: A pytree with draws first.
        rows: A pytree with rows first. A model that cannot be cut into rows has one, which holds them all.
        index: A label for each observation.
        outcome_index: A label for each coordinate of each observation.
        levels: The names of the categories, if the response has any.
        warnings: Warnings for the user about these rows.
        present: Which observations are not masked; None if none is.
        effects: Those of the group terms, if there are any.
        quantity: What the rows' centre is, if it is not on the scale of the response.
    """

    sites: Callable[[PyTree, PyTree], tuple[Site, ...]]
    draws: PyTree
    rows: PyTree
    index: pd.Index
    outcome_index: pd.Index
    levels: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    present: np.ndarray | None = None
    effects: GroupEffects | None = None
    quantity: str | None = None


@dataclass(frozen=True)
class SurvivalCurves:
    """P(T > t) for new rows: their labels, each one's curves shaped (draws, times), and warnings about them."""

    index: pd.Index
    by_row: Iterator[np.ndarray]
    warnings: tuple[str, ...] = ()


class Forecaster(abc.ABC):
    """What is left of a model without its rows: the distribution of new rows, given a draw on the user's scale."""

    only_simulates: ClassVar[bool] = False
    """Whether the model gives new rows, but neither their mean nor their density."""

    @abc.abstractmethod
    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        """Prepare new rows, which must hold the response if `response` is true."""

    @property
    def regression(self) -> "RegressionForecaster | None":
        """The formula and the family, if the model has them."""
        return None

    def arguments(self, data: Any) -> Any:
        """Named arrays, less any side columns that the model itself does not read."""
        return data

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        """What the spread of the noise may depend on, in the rows of a forecast."""
        return {}

    def fitted_spread_variables(
        self, columns: TableOrArrays, y: np.ndarray, present: np.ndarray
    ) -> SpreadVariables:
        """The `spread_variables` of the fitted rows, from their data, their responses and which are unmasked."""
        return {}

    def stored(self) -> dict[str, Any]:
        """The plain data from which the model makes this forecaster again. They tell nothing of single rows."""
        return {}


@dataclass(frozen=True)
class RegressionForecaster(Forecaster):
    """What the forecasters of a regression and of a network both know.

    Attributes:
        design: The formula, with the state that it learnt.
        levels: The response's categories, if it has any.
        groups: Which effects new rows get from any group terms.
    """

    design: FittedFormula
    family: str
    link: str
    levels: tuple[str, ...]
    groups: Groups = dataclasses.field(default="own", kw_only=True)

    @property
    def regression(self) -> Self:
        return self

    @property
    def is_of_risk_ratios(self) -> bool:
        """Whether the Poisson loss is fitted to a response that is only 0 or 1."""
        return bool(self.levels) and not FAMILIES[self.family].has_levels

    def survival(
        self, draws: Mapping[str, np.ndarray], new: Any, times: np.ndarray, *, seed: int
    ) -> SurvivalCurves:
        """The survival curves of new rows, at these times in any order. They are computed as they are read."""
        forecast = self.forecast(draws, new, response=False, seed=seed)

        def with_effects(position: int) -> tuple[PyTree, PyTree]:
            effects = forecast.effects and forecast.effects.at(np.array([position]), "tails")
            row = jax.tree.map(lambda values: np.array(values[position]), forecast.rows)
            return row, jax.tree.map(lambda values: values[0], effects)

        rows = map(with_effects, range(len(forecast.index)))
        by_row = survival_of_rows(forecast.sites, forecast.draws, rows, times)
        return SurvivalCurves(forecast.index, by_row, forecast.warnings)


@dataclass(frozen=True)
class MissingForecaster(Forecaster):
    """The stand-in for a model that a file cannot hold, and that `load` was not given."""

    model_name: str

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        raise ModelError(
            f"This is a fit of {self.model_name}, which a file cannot hold. To predict, pass it again: "
            "load(path, model=...)."
        )
