"""A fitted Gaussian process in the user's terms: from a formula's predictors to coordinates, and on to predictions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._errors import DataError, ModelError, listing, suggestion
from postbayes._models.noise.learning import Expected, Noise, ObservedRows, learn_noise
from postbayes._models.noise.spread import design_variables
from postbayes._models.prediction import PlotKind, Predictor
from postbayes._models.process.conditioning import Curve, Kernel

PerPredictor = float | Mapping[str, float] | None
"""A setting that is one number for all the predictors, or a dict for some of them."""

_MAX_JOINT_SITES = 5000
_LEVELS = 2000
_ROWS_AT_ONCE = 500


@dataclass(frozen=True)
class Input:
    """One term of the formula, with a lengthscale of its own.

    Attributes:
        name: As the formula writes it.
        column: Its position in the design matrix; None for labels.
        centre: Its median, which is subtracted.
        spread: Its typical variation.
        period: The distance after which it repeats, if it does.
    """

    name: str
    column: int | None
    centre: float = 0.0
    spread: float = 1.0
    period: float | None = None

    def coordinates(self, matrices: Matrices) -> np.ndarray:
        """One column for a number, a circle for a period, and for labels points that are all 1 apart."""
        if self.column is None:
            labels = matrices.factors[self.name]
            return (labels.codes[:, None] == np.arange(len(labels.categories))) / np.sqrt(2)
        if self.period is None:
            return matrices.x[:, [self.column]] - self.centre
        angle = 2 * np.pi * np.mod(matrices.x[:, self.column] / self.period, 1).round(12)
        return np.column_stack([np.cos(angle), np.sin(angle)]) * self.period / (2 * np.pi)


def learn_inputs(
    formula: FittedFormula, matrices: Matrices, frequency: np.ndarray, period: PerPredictor
) -> tuple[Input, ...]:
    """The numeric predictors, and then the labels."""
    dummies = tuple(f"{name}[" for name in matrices.factors)
    numeric = {
        name.strip("`"): column for column, name in enumerate(formula.names) if not name.startswith(dummies)
    }
    if isinstance(period, float) and len(numeric) != 1:
        raise ModelError(
            "One period needs one numeric predictor. Say which repeats, as in period={name: length}; "
            f"the numeric predictors are: {listing(numeric) or 'none'}."
        )
    periods, inputs = by_predictor("period", period, list(numeric)), []
    for name, column in numeric.items():
        values = matrices.x[:, column]
        if values.min() == values.max():
            raise DataError(f'"{name}" is {values[0]:g} in every row. Leave it out of the formula.')
        spread = min(scales.spread(values, frequency), periods.get(name, np.inf) / 4)
        inputs.append(Input(name, column, scales.median(values, frequency), spread, periods.get(name)))
    return (*inputs, *(Input(name, None) for name in matrices.factors))


def by_predictor(setting: str, given: PerPredictor, names: list[str]) -> dict[str, float]:
    """A setting's value for each of these predictors that has one."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    for name in given:
        if name not in names:
            raise ModelError(
                f'{setting} names "{name}", which is no predictor that can have one. {suggestion(name, names)}'
            )
    return dict(given)


def response_less_offset(matrices: Matrices) -> np.ndarray:
    y = matrices.y
    assert y is not None
    if isinstance(y.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(y):
        raise DataError(
            f'A Gaussian process needs a numeric response, but "{y.name}" holds the labels '
            f'{listing(y.unique())}. Use a spline, as in Regression("y ~ bs(x, df=6)", family="bernoulli").'
        )
    return y.to_numpy(float) - _offset(matrices)


def _offset(matrices: Matrices) -> np.ndarray:
    return np.zeros(len(matrices.x)) if matrices.offset is None else matrices.offset


@dataclass(frozen=True, eq=False)
class FittedProcess(Predictor):
    """The predictor of a Gaussian process: response = offset + origin + unit × (function + noise).

    Attributes:
        design: The formula with its levels and centres.
        predictors: How its terms become coordinates.
        function: The posterior of the function.
        origin: The prior mean of the response less its offset.
        unit: The response's spread.
        estimates: The hyperparameters that were fitted, in the user's names and units.
        left_out: Each fitted row's leave-one-out log predictive density.
        draws: How many draws to make.
        noise: What a robust fit's residuals show of the noise, if that is not the Normal one.
    """

    design: FittedFormula
    predictors: tuple[Input, ...]
    function: Curve
    origin: float
    unit: float
    estimates: dict[str, float]
    left_out: pd.Series
    draws: int
    noise: Noise | None = None

    tag: ClassVar[str | None] = "FittedProcess"
    plot: ClassVar[PlotKind | None] = "process"

    @property
    def formula(self) -> FittedFormula:
        return self.design

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        index, matrices = self._read(new, response=False)
        if self.noise is not None and not mean:
            return pd.DataFrame(self._predict_with_learnt_noise(self.noise, matrices, prob, seed), index)
        centre, sd = self._mean_and_sd(matrices, with_noise=not mean)
        centre, margin = centre + _offset(matrices), -special.ndtri((1 - prob) / 2) * sd
        columns = {"mean": centre, "sd": sd, "lower": centre - margin, "upper": centre + margin}
        return pd.DataFrame(columns, index)

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        _, matrices = self._read(new, response=False)
        means = self.sample_means(matrices, rng)
        if self.noise is None:
            return means + self._sigma * rng.standard_normal(means.shape)
        expected, _ = self._expected(matrices)
        return self.noise.responses(means.T, expected, rng.uniform(1e-12, 1, means.T.shape)).T

    def sample_means(self, matrices: Matrices, rng: np.random.Generator) -> np.ndarray:
        """Joint draws of the mean response, (draws, rows)."""
        sites, site = np.unique(self._coordinates(matrices), axis=0, return_inverse=True)
        if len(sites) > _MAX_JOINT_SITES:
            raise DataError(
                f"Joint draws are limited to {_MAX_JOINT_SITES:,} distinct rows, and these have {len(sites):,}. "
                "Use a coarser grid, or predict, which takes any number."
            )
        values = self.function.sample(sites, self.draws, rng)[:, site.ravel()]
        return _offset(matrices) + self.origin + self.unit * values

    def log_score(self, data: Any) -> pd.Series:
        index, matrices = self._read(data, response=True)
        centre, sd = self._mean_and_sd(matrices, with_noise=True)
        with np.errstate(over="ignore"):
            squared = ((response_less_offset(matrices) - centre) / sd) ** 2
        return pd.Series(-(squared + np.log(2 * np.pi)) / 2 - np.log(sd), index, name="log_score")

    def left_out_scores(self) -> pd.Series:
        return self.left_out.copy()

    def point_estimates(self) -> dict[str, float]:
        return dict(self.estimates)

    def with_learnt_noise(self, matrices: Matrices, copies: np.ndarray, is_discounted: np.ndarray) -> Self:
        """The same fit, with the noise that the residuals of these rows show."""
        expected, sd = self._expected(matrices)
        y = response_less_offset(matrices) + _offset(matrices)
        scores = (y - expected.centre) / expected.sd
        rows = ObservedRows(y, expected, sd**2, scores, copies, is_discounted)
        return replace(self, noise=learn_noise(rows))

    def with_family_noise(self) -> Self:
        return replace(self, noise=None)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {
            "design": self.design.to_json(),
            "predictors": [asdict(predictor) for predictor in self.predictors],
            "function": asdict(self.function),
            "noise": None if self.noise is None else self.noise.stored(),
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        parts = {
            "design": FittedFormula.from_json(stored["design"]),
            "predictors": tuple(Input(**fields) for fields in stored["predictors"]),
            "function": Curve(**stored["function"] | {"kernel": Kernel(**stored["function"]["kernel"])}),
            "noise": Noise.restored(stored["noise"]) if stored.get("noise") else None,
        }
        return cls(**{**stored, **parts})

    @property
    def _sigma(self) -> float:
        return self.unit * np.sqrt(self.function.kernel.noise)

    def _read(self, new: Any, *, response: bool) -> tuple[pd.Index, Matrices]:
        table = self.design.read(new, response=response)
        return table.index, self.design.build(table, response=response)

    def _coordinates(self, matrices: Matrices) -> np.ndarray:
        return np.hstack([predictor.coordinates(matrices) for predictor in self.predictors])

    def _mean_and_sd(self, matrices: Matrices, *, with_noise: bool) -> tuple[np.ndarray, np.ndarray]:
        """The mean, without the offset, and the sd."""
        mean, resolved, unresolved = self.function.moments(self._coordinates(matrices))
        variance = resolved + unresolved + (self.function.kernel.noise if with_noise else 0)
        return self.origin + self.unit * mean, self.unit * np.sqrt(variance)

    def _expected(self, matrices: Matrices) -> tuple[Expected, np.ndarray]:
        """What Normal noise about the curve would give each row, and the sd of the curve there."""
        centre, sd = self._mean_and_sd(matrices, with_noise=False)
        support = (np.full(len(sd), -np.inf), np.full(len(sd), np.inf))
        variables = design_variables(self.design.names, matrices.x, {})
        return Expected(centre + _offset(matrices), np.full(len(sd), self._sigma), support, variables), sd

    def _predict_with_learnt_noise(
        self, noise: Noise, matrices: Matrices, prob: float, seed: int
    ) -> dict[str, np.ndarray]:
        """The columns of `predict`, from evenly spread values of the curve and of the noise."""
        expected, sd = self._expected(matrices)
        levels = (np.arange(_LEVELS) + 0.5) / _LEVELS
        scores, blocks = special.ndtri(np.random.default_rng(seed).permutation(levels)), []
        for rows in np.array_split(np.arange(len(sd)), 1 + len(sd) // _ROWS_AT_ONCE):
            means = expected.centre[rows, None] + sd[rows, None] * scores
            values = noise.responses(means, expected.only(rows), levels)
            interval = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=1)
            blocks.append([values.std(axis=1), *interval])
        sd, lower, upper = np.concatenate(blocks, axis=1)
        return {"mean": expected.centre, "sd": sd, "lower": lower, "upper": upper}
