"""Turn a formula's predictors into the coordinates between which a kernel measures distance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._errors import DataError, ModelError, listing, suggestion


@dataclass(frozen=True)
class Input:
    """One term with a lengthscale of its own.

    Attributes:
        name: As the formula writes it.
        column: Its place in the design's matrix; None for labels.
        centre: Its median, which is subtracted.
        spread: Its typical variation.
        period: The distance after which it repeats, if it does.
    """

    name: str
    column: int | None
    centre: float = 0.0
    spread: float = 1.0
    period: float | None = None

    def coordinates(self, built: Matrices) -> np.ndarray:
        """One column for a number, a circle for a period, and for labels points that are all 1 apart."""
        if self.column is None:
            labels = built.factors[self.name]
            return (labels.codes[:, None] == np.arange(len(labels.categories))) / np.sqrt(2)
        if self.period is None:
            return built.x[:, [self.column]] - self.centre
        angle = 2 * np.pi * np.mod(built.x[:, self.column] / self.period, 1).round(12)
        return np.column_stack([np.cos(angle), np.sin(angle)]) * self.period / (2 * np.pi)


def learn(design: FittedFormula, built: Matrices, frequency: np.ndarray, period: Any) -> tuple[Input, ...]:
    """The numeric predictors, and then the labels."""
    dummies = tuple(f"{name}[" for name in built.factors)
    numeric = {name.strip("`"): at for at, name in enumerate(design.names) if not name.startswith(dummies)}
    if isinstance(period, float) and len(numeric) != 1:
        raise ModelError(
            "One period needs one numeric predictor. Say which repeats, as in period={name: length}; "
            f"the numeric predictors are: {listing(numeric) or 'none'}."
        )
    periods, found = by_name("period", period, list(numeric)), []
    for name, column in numeric.items():
        values = built.x[:, column]
        if values.min() == values.max():
            raise DataError(f'"{name}" is {values[0]:g} in every row. Leave it out of the formula.')
        spread = min(scales.spread(values, frequency), periods.get(name, np.inf) / 4)
        found.append(Input(name, column, scales.median(values, frequency), spread, periods.get(name)))
    return (*found, *(Input(name, None) for name in built.factors))


def coordinates(predictors: tuple[Input, ...], built: Matrices) -> tuple[np.ndarray, np.ndarray]:
    """The rows' coordinates, and for each coordinate the position of its predictor."""
    parts = [each.coordinates(built) for each in predictors]
    return np.hstack(parts), np.repeat(np.arange(len(parts)), [each.shape[1] for each in parts])


def response(built: Matrices) -> np.ndarray:
    """The response less the offset."""
    assert built.y is not None
    if isinstance(built.y.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(built.y):
        raise DataError(
            f'A Gaussian process needs a numeric response, but "{built.y.name}" holds the labels '
            f'{listing(built.y.unique())}. Use a spline, as in Regression("y ~ bs(x, df=6)", family="bernoulli").'
        )
    return built.y.to_numpy(float) - offset(built)


def offset(built: Matrices) -> np.ndarray:
    """The known part of each row's mean."""
    return np.zeros(len(built.x)) if built.offset is None else built.offset


def by_name(setting: str, given: float | Mapping[str, float] | None, names: list[str]) -> dict[str, float]:
    """A setting that is one number for all these predictors, or a dict for some of them."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    for name in given:
        if name not in names:
            raise ModelError(
                f'{setting} names "{name}", which is no predictor that can have one. {suggestion(name, names)}'
            )
    return dict(given)
