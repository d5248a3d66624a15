"""The inside of a `Posterior`: what the checks, the reports, the commands and storage work on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._models.model import Model
from postbayes._models.prediction import Forecaster, Predictor, RegressionForecaster
from postbayes._models.problem import Labels, Problem
from postbayes._results.draws_predictor import DrawsPredictor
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
        return self.rows.usable(self.model._used_columns(self.rows), Record())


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
    def draws_predictor(self) -> DrawsPredictor:
        """The predictor of a fit that `has_parameters`."""
        return DrawsPredictor(self.forecaster, self.draws, self.predicts, self.rows)

    @property
    def regression(self) -> RegressionForecaster | None:
        """The formula and the family of a regression or a network."""
        return None if self.forecaster is None else self.forecaster.regression

    @property
    def readable_draws(self) -> dict[str, np.ndarray]:
        """The draws worth showing one by one, which a network's weights are not."""
        opaque = self.info.get("opaque", ())
        return {name: values for name, values in self.draws.items() if name not in opaque}

    @property
    def has_densities(self) -> bool:
        """Whether the draws give each fitted row a density."""
        return self.predicts == "response" and self.rows.fitted("A density").task.problem.has_density
