"""A fitted Gaussian process, in the user's units."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._errors import DataError
from postbayes._models.noise.learning import Expected, Noise, ObservedRows, learn_noise
from postbayes._models.noise.spread import design_variables
from postbayes._models.prediction import PlotKind, Predictor
from postbayes._models.process import inputs
from postbayes._models.process.curve import Curve
from postbayes._models.process.inputs import Input
from postbayes._models.process.kernel import Kernel

_MOST_JOINT = 5000
_LEVELS, _BLOCK = 2000, 500


@dataclass(frozen=True, eq=False)
class FittedProcess(Predictor):
    """What predicts from a Gaussian process: response = offset + origin + unit × (function + noise).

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

    def stored(self) -> dict[str, Any]:
        parts = {"predictors": [asdict(each) for each in self.predictors], "function": asdict(self.function)}
        return (
            super().stored()
            | parts
            | {"design": self.design.to_json(), "noise": self.noise and self.noise.stored()}
        )

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        parts = {
            "design": FittedFormula.from_json(stored["design"]),
            "predictors": tuple(Input(**each) for each in stored["predictors"]),
            "function": Curve(**stored["function"] | {"kernel": Kernel(**stored["function"]["kernel"])}),
            "noise": stored.get("noise") and Noise.restored(stored["noise"]),
        }
        return cls(**{**stored, **parts})

    def with_learnt_noise(self, built: Matrices, copies: np.ndarray, is_discounted: np.ndarray) -> Self:
        """The same fit, with the noise that the residuals of these rows show."""
        centre, sd = self._moments(built, has_noise=False)
        y, expected = inputs.response(built) + inputs.offset(built), self._expected(built, centre)
        scores = (y - expected.centre) / expected.sd
        return replace(
            self, noise=learn_noise(ObservedRows(y, expected, sd**2, scores, copies, is_discounted))
        )

    def with_family_noise(self) -> Self:
        return replace(self, noise=None)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        index, built = self._read(new, response=False)
        if self.noise is not None and not mean:
            return pd.DataFrame(self._intervals(self.noise, built, prob, seed), index)
        centre, sd = self._moments(built, has_noise=not mean)
        centre, reach = centre + inputs.offset(built), -special.ndtri((1 - prob) / 2) * sd
        return pd.DataFrame(
            {"mean": centre, "sd": sd, "lower": centre - reach, "upper": centre + reach}, index
        )

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        built = self._read(new, response=False)[1]
        means = self.sample_means(built, rng)
        if self.noise is not None:
            expected = self._expected(built, self._moments(built, has_noise=False)[0])
            return self.noise.responses(means.T, expected, rng.uniform(1e-12, 1, means.T.shape)).T
        return means + self.unit * np.sqrt(self.function.kernel.noise) * rng.standard_normal(means.shape)

    def log_score(self, data: Any) -> pd.Series:
        index, built = self._read(data, response=True)
        centre, sd = self._moments(built, has_noise=True)
        with np.errstate(over="ignore"):
            squared = ((inputs.response(built) - centre) / sd) ** 2
        return pd.Series(-(squared + np.log(2 * np.pi)) / 2 - np.log(sd), index, name="log_score")

    def left_out_scores(self) -> pd.Series:
        return self.left_out.copy()

    def point_estimates(self) -> dict[str, float]:
        return dict(self.estimates)

    def sample_means(self, built: Matrices, rng: np.random.Generator) -> np.ndarray:
        """Joint draws of the mean response, shaped (draws, rows)."""
        sites, site = np.unique(inputs.coordinates(self.predictors, built)[0], axis=0, return_inverse=True)
        if len(sites) > _MOST_JOINT:
            raise DataError(
                f"Joint draws are limited to {_MOST_JOINT:,} distinct rows, and these have {len(sites):,}. "
                "Use a coarser grid, or predict, which takes any number."
            )
        values = self.function.draws(sites, self.draws, rng)[:, site.ravel()]
        return inputs.offset(built) + self.origin + self.unit * values

    def _intervals(self, noise: Noise, built: Matrices, prob: float, seed: int) -> dict[str, np.ndarray]:
        """The columns of `predict`, from evenly spread values of the curve and of the learnt noise."""
        centre, sd = self._moments(built, has_noise=False)
        expected, levels = self._expected(built, centre), (np.arange(_LEVELS) + 0.5) / _LEVELS
        scores, blocks = special.ndtri(np.random.default_rng(seed).permutation(levels)), []
        for rows in np.array_split(np.arange(len(sd)), 1 + len(sd) // _BLOCK):
            means = expected.centre[rows, None] + sd[rows, None] * scores
            values = noise.responses(means, expected.only(rows), levels)
            blocks.append(
                [values.std(axis=1), *np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=1)]
            )
        sd, lower, upper = np.concatenate(blocks, axis=1)
        return {"mean": expected.centre, "sd": sd, "lower": lower, "upper": upper}

    def _expected(self, built: Matrices, centre: np.ndarray) -> Expected:
        sigma = np.full(len(centre), self.unit * np.sqrt(self.function.kernel.noise))
        support = (np.full(len(centre), -np.inf), np.full(len(centre), np.inf))
        variables = design_variables(self.design.names, built.x, {})
        return Expected(centre + inputs.offset(built), sigma, support, variables)

    def _read(self, new: Any, *, response: bool) -> tuple[pd.Index, Matrices]:
        table = self.design.read(new, response=response)
        return table.index, self.design.build(table, response=response)

    def _moments(self, built: Matrices, *, has_noise: bool) -> tuple[np.ndarray, np.ndarray]:
        """The mean, without the offset, and the sd."""
        mean, resolved, unresolved = self.function.moments(inputs.coordinates(self.predictors, built)[0])
        variance = resolved + unresolved + has_noise * self.function.kernel.noise
        return self.origin + self.unit * mean, self.unit * np.sqrt(variance)
