"""The distributions that a martingale posterior draws, and the curves, minimisers and predictions made of them.

Saved fits hold a predictor under the names of its fields, which therefore must not change.
"""

import abc
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._engines.runtime.compiling import PyTree
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, FitWarning, ModelError, listing, plural
from postbayes._models.prediction import PlotKind, Predictor
from postbayes._models.problem import Labels
from postbayes._updates.bootstrap import bare
from postbayes._updates.bootstrap.dirichlet import Weighting
from postbayes._updates.martingale.rows import Columns, Future, SimulateBatch, batch_size, simulate_in_batches
from postbayes.losses import Loss
from postbayes.losses._base import check_loss

Draws = dict[str, np.ndarray]

_DEFAULT_LEVELS = np.arange(1, 100) / 100
_GRID_POINTS = 200
_GRID_DRAWS = 250
_SHARED_POINTS = 512
_REMOTE = (
    "far from every fitted row. The rule does not extrapolate: there it falls back on the Normal or the even odds "
    "that it started from, and the spread of its draws shrinks where it should grow. Use a model with a trend."
)


class Distributions(abc.ABC):
    """A batch of distributions on the real line. Every result has a row for each of them."""

    @abc.abstractmethod
    def cdf(self, points: np.ndarray) -> np.ndarray:
        """The probability up to each point."""

    @abc.abstractmethod
    def quantile(self, levels: np.ndarray) -> np.ndarray:
        """The quantile at each level. Each distribution may have its own row of levels."""

    @abc.abstractmethod
    def atoms(self) -> "Atoms":
        """The same distributions as weights on shared points."""

    def moments(self) -> Draws:
        """The mean and the sd."""
        atoms = self.atoms()
        return _weighted_moments(atoms.points, atoms.weights)


@dataclass(frozen=True)
class Atoms(Distributions):
    """Discrete distributions: weights that sum to 1, (draws, points), on ascending points."""

    points: np.ndarray
    weights: np.ndarray

    def cdf(self, points: np.ndarray) -> np.ndarray:
        cdfs = np.pad(self.weights.cumsum(axis=1), ((0, 0), (1, 0)))
        return np.minimum(cdfs[:, np.searchsorted(self.points, points, side="right")], 1)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        pairs = zip(self.weights.cumsum(axis=1), _for_each_draw(levels, self.weights), strict=True)
        return self.points[[np.searchsorted(cdf[:-1], wanted - 1e-12) for cdf, wanted in pairs]]

    def atoms(self) -> "Atoms":
        return self


@dataclass(frozen=True)
class Histograms(Distributions):
    """Cdfs, (draws, edges), that are linear between ascending edges and have no mass to speak of beyond them."""

    edges: np.ndarray
    cdfs: np.ndarray

    def cdf(self, points: np.ndarray) -> np.ndarray:
        return np.array([np.interp(points, self.edges, cdf) for cdf in self.cdfs])

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        pairs = zip(self.cdfs, _for_each_draw(levels, self.cdfs), strict=True)
        return np.array([np.interp(wanted, cdf, self.edges) for cdf, wanted in pairs])

    def atoms(self) -> Atoms:
        masses = np.maximum(np.diff(self.cdfs, axis=1), 0)
        return Atoms((self.edges[1:] + self.edges[:-1]) / 2, masses / masses.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class SortedValues(Distributions):
    """Distributions that each have their own ascending values, which stand for equal shares of the mass.

    Attributes:
        values: Shaped (draws, values).
        levels: The level of each value, between which quantiles are linear. None if the values are all there is.
    """

    values: np.ndarray
    levels: np.ndarray | None = None

    def cdf(self, points: np.ndarray) -> np.ndarray:
        if self.levels is None:
            return np.array([np.searchsorted(row, points, side="right") / len(row) for row in self.values])
        return np.array([np.interp(points, row, self.levels, left=0, right=1) for row in self.values])

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        levels = _for_each_draw(levels, self.values)
        if self.levels is None:
            ranks = np.ceil(levels * self.values.shape[1] - 1e-9).astype(int) - 1
            return np.take_along_axis(self.values, np.maximum(ranks, 0), axis=1)
        pairs = zip(self.values, levels, strict=True)
        return np.array([np.interp(wanted, self.levels, row) for row, wanted in pairs])

    def moments(self) -> Draws:
        return {"mean": self.values.mean(axis=1), "sd": self.values.std(axis=1)}

    def atoms(self) -> Atoms:
        # Each value is split between its two neighbours among the points, which keeps the mean.
        distinct = np.unique(np.quantile(self.values, np.linspace(0, 1, _SHARED_POINTS)))
        points = np.pad(distinct, (0, _SHARED_POINTS + 1 - len(distinct)), "edge")
        position = np.interp(self.values, distinct, np.arange(len(distinct)))
        left = position.astype(int)
        weights = np.zeros((len(self.values), len(points)))
        draw = np.arange(len(weights))[:, None]
        np.add.at(weights, (draw, left), 1 - (position - left))
        np.add.at(weights, (draw, left + 1), position - left)
        return Atoms(points, weights / self.values.shape[1])


Functional = Callable[[Distributions, np.ndarray], PyTree]
"""A function of a batch of distributions, and of their numbers among the draws."""


@dataclass(frozen=True, eq=False)
class MartingalePredictor(Predictor):
    """Draws of the distribution of one column, perhaps given predictors `x`. A rule's subclass provides `read`.

    Attributes:
        columns: How to read new rows.
        future: The simulated rows.
        seed: From which the same draws are made for every question.
        draws: How many there are.
    """

    columns: Columns
    future: Future
    seed: int
    draws: int

    plot: ClassVar[PlotKind | None] = "distribution"
    has_density: ClassVar[bool] = False

    # What a rule provides, or may change.

    def read(self, x: np.ndarray, functional: Functional, tick: Tick | None = None) -> PyTree:
        """Apply a functional to the drawn distributions at `x`, batch by batch, and join the results."""
        raise NotImplementedError

    def predictive(self, x: np.ndarray) -> Distributions:
        """The distribution of one new row, which is the mean of the draws, as a batch of one."""
        self.refuse("predict")

    def density(self, points: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Each draw's density at the points."""
        raise ModelError(
            'This rule gives a distribution with no density. Ask for the "cdf" or the "quantile" function, '
            "or fit a continuous response with predictives.Copula()."
        )

    def cdf(self, points: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Each draw's cdf at the points."""
        return self.read(x, lambda drawn, _: drawn.cdf(points))

    def plotting_range(self, x: np.ndarray) -> tuple[float, float]:
        """Two values between which nearly all of the distribution lies."""
        ends = self.first(_GRID_DRAWS).read(x, lambda drawn, _: drawn.quantile(np.array([0.005, 0.995])))
        return float(np.quantile(ends[:, 0], 0.1)), float(np.quantile(ends[:, 1], 0.9))

    def is_remote(self, x: np.ndarray) -> np.ndarray:
        """For each row of predictors, whether the fitted rows taught the rule little about it."""
        return np.zeros(len(x), dtype=bool)

    def checked_levels(self, levels: np.ndarray) -> np.ndarray:
        """Refuse levels at which there is no quantile."""
        if not ((levels > 0) & (levels < 1)).all():
            raise ModelError("A quantile's level must lie between 0 and 1 (0.9 for 90%).")
        return levels

    def first(self, draws: int) -> Self:
        """The same fit with at most so many draws, for a plot or a grid."""
        return replace(self, draws=min(self.draws, draws))

    # The draws that the fit itself holds.

    def default_draws(self, tick: Tick) -> Draws:
        """The statistics to draw if no loss is given."""
        return self.read(self.columns.predictors(), lambda drawn, _: drawn.moments(), tick)

    def minimise(self, loss: Loss, tick: Tick | None) -> Draws:
        """Each draw's minimiser of a loss at the typical predictors, with NaN where none was found."""
        x = self.columns.predictors()
        if loss._closed_form == "quantile":
            level = self.checked_levels(np.array([loss._quantile_level]))
            return self.read(x, lambda drawn, _: {"quantile": drawn.quantile(level)[:, 0]}, tick)
        if loss._closed_form is not None:
            moments = self.read(x, lambda drawn, _: drawn.moments(), tick)
            return moments if loss._closed_form == "moments" else {"mean": moments["mean"]}

        def points_and_weights(drawn: Distributions, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            atoms = drawn.atoms()
            return np.broadcast_to(atoms.points, atoms.weights.shape), atoms.weights

        points, weights = self.read(x, points_and_weights, tick)
        return bare.minimise(loss, points[0], weights, self.columns.names)

    def describe(self, draws: Draws, loss: Loss | None, record: Record) -> Labels:
        """Say what the fit's draws are of, and give the labels of their axes."""
        columns, labels = self.columns, {}
        response = columns.names[-1]
        if columns.typical is not None:
            row = ", ".join(f"{name} = {column.iloc[0]}" for name, column in columns.typical.items())
            record.note(f'The draws describe "{response}" at {row}. predict and curve take other rows.')
            if self.is_remote(columns.predictors()[None])[0]:
                record.warn(f"The draws are for the predictors' middle values, which lie {_REMOTE}")
        elif len(columns.names) > 1 and (loss is None or not loss._reads_parameters):
            for name, values in draws.items():
                is_by_column = values.shape[1:] == (len(columns.names),)
                if is_by_column and name in ("mean", "sd", "quantile", "location"):
                    labels[name] = (columns.names,)
        if columns.levels:
            record.note(f'The probability is that "{response}" is {columns.levels[1]}.')
        return labels

    def withhold_intervals(
        self, loss: Loss | None, names: list[str], draws: np.ndarray, record: Record
    ) -> None:
        """Give no interval for any of the named columns of `draws` that the rows are too few to support."""

    # The questions of `Predictor`.

    @property
    def formula(self) -> FittedFormula | None:
        return None if self.columns.design is None else FittedFormula.from_json(self.columns.design)

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        if given is None and self.columns.spans:
            example = ", ".join(f'"{name}": ...' for name in self.columns.spans)
            raise ModelError(f"The curve of a regression depends on the predictors. Add given={{{example}}}.")
        return self.column_curve(kind, at, self.columns.predictors(given), self.columns.names[0])

    def column_curve(self, kind: str, at: Any, x: np.ndarray, name: str) -> pd.DataFrame:
        """The curve of the column with this name, given `x`."""
        if self.is_remote(x[None])[0]:
            warnings.warn(f"The given values lie {_REMOTE}", FitWarning, stacklevel=4)
        if kind == "quantile":
            levels = _DEFAULT_LEVELS if at is None else self.checked_levels(_as_points(at))
            quantiles = self.read(x, lambda drawn, _: drawn.quantile(levels))
            return curve_table(quantiles, pd.Index(levels, name="level"))
        if at is None:
            low, high = self.plotting_range(x)
            margin = 0.05 * (high - low)
            points = np.linspace(low - margin, high + margin, _GRID_POINTS)
        else:
            points = _as_points(at)
        values = self.density(points, x) if kind == "density" else self.cdf(points, x)
        return curve_table(values, pd.Index(points, name=name))

    def minimiser(self, loss: Any) -> Draws:
        check_row_loss("minimiser", loss)
        draws, warning = drop_failed_draws(self.minimise(loss, None), loss)
        if warning:
            warnings.warn(warning, FitWarning, stacklevel=3)
        return draws

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        levels = np.array([1 - prob, 1 + prob]) / 2
        x, index = self.read_predictors(new)
        table = np.empty((len(x), 4))
        for row, is_copy in _distinct_rows(x):
            if mean:
                means = self.read(row, lambda drawn, _: drawn.moments()["mean"], _no_progress)
                table[is_copy] = [means.mean(), means.std(), *np.quantile(means, levels)]
            else:
                predictive = self.predictive(row)
                moments, interval = predictive.moments(), predictive.quantile(self.checked_levels(levels))
                table[is_copy] = [*moments["mean"], *moments["sd"], *interval[0]]
        return pd.DataFrame(table, index, pd.Index(["mean", "sd", "lower", "upper"]))

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        x, _ = self.read_predictors(new)
        uniforms = np.random.default_rng(seed).random((self.draws, len(x)))

        def invert_cdfs(row: np.ndarray, levels: np.ndarray) -> np.ndarray:
            return self.read(row, lambda drawn, batch: drawn.quantile(levels[batch]), _no_progress)

        samples = np.empty(uniforms.shape)
        for row, is_copy in _distinct_rows(x):
            samples[:, is_copy] = invert_cdfs(row, uniforms[:, is_copy])
        return samples

    def read_predictors(self, new: Any) -> tuple[np.ndarray, pd.Index]:
        """The predictors and the labels of new rows, with a warning if some are remote."""
        _, x, index = self.columns.read(new, response=False)
        remote = int(self.is_remote(x).sum())
        if remote:
            text = f"The predictors of {plural(remote, 'row')} lie {_REMOTE}"
            warnings.warn(text, FitWarning, stacklevel=4)
        return x, index

    def in_batches(self, simulate: SimulateBatch, size: int, tick: Tick | None = None) -> PyTree:
        """Simulate this fit's draws. Questions that use the same batch size meet the same draws."""
        return simulate_in_batches(simulate, self.seed, self.draws, size, tick)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"columns": vars(self.columns), "future": vars(self.future)}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        parts = {"columns": Columns(**stored["columns"]), "future": Future(**stored["future"])}
        return cls(**{**stored, **parts})


@dataclass(frozen=True, eq=False)
class RandomWeights(MartingalePredictor):
    """Draws that are random weights on the fixed rows of `values`, (rows, columns).

    There are no predictors, so the `x` of a question holds the position of a column, or nothing for the first.
    """

    values: np.ndarray

    def draw_weights(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Weights that sum to 1, (size, rows)."""
        raise NotImplementedError

    def weighting(self) -> Weighting:
        """Weights of about the same mean and spread, from which a minimiser takes its start and its scale."""
        rows = len(self.values)
        return Weighting(np.full(rows, self.future.count / rows), None, np.ones(rows))

    @property
    def batch_size(self) -> int:
        """How many draws share a stream."""
        return batch_size(self.draws, max(len(self.values), self.future.end if self.future.forward else 0))

    def map_weights(
        self, function: Callable[[np.ndarray, np.ndarray], PyTree], tick: Tick | None = None
    ) -> PyTree:
        """Apply a function to each batch's weights and to its draws' numbers."""
        return self.in_batches(
            lambda rng, batch: function(self.draw_weights(rng, len(batch)), batch), self.batch_size, tick
        )

    def read(self, x: np.ndarray, functional: Functional, tick: Tick | None = None) -> PyTree:
        column = self.values[:, int(x.sum())]
        order = np.argsort(column, kind="stable")
        points = column[order]
        return self.map_weights(
            lambda weights, batch: functional(Atoms(points, weights[:, order]), batch), tick
        )

    def default_draws(self, tick: Tick) -> Draws:
        values = self.values[:, 0] if self.values.shape[1] == 1 else self.values
        return self.map_weights(lambda weights, _: _weighted_moments(values, weights), tick)

    def minimise(self, loss: Loss, tick: Tick | None) -> Draws:
        weighting = self.weighting()
        estimator = bare.loss_estimator(loss, self.values, self.columns.names, weighting)

        def solve(weights: np.ndarray, batch: np.ndarray) -> np.ndarray:
            return estimator.solver(weights * weighting.mean.sum(), np.random.default_rng(batch[0]))

        return estimator.name(self.map_weights(solve, tick))

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        names = self.columns.names
        if len(names) == 1 or given is not None or kind == "density":
            return super().curve(kind, at, given)
        if not isinstance(at, Mapping) or len(at) != 1 or not set(at) <= set(names):
            raise ModelError(
                f'Say which of {listing(names)} the curve is of, as in at={{"{names[0]}": points}}, '
                "with None for the default points."
            )
        (name,) = at
        return self.column_curve(kind, at[name], np.array([names.index(name)]), name)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        self.refuse("predict")

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        _, _, index = self.columns.read(new, response=False)
        uniforms = np.random.default_rng(seed).random((self.draws, len(index)))
        rows = np.arange(len(self.values))
        chosen = self.map_weights(lambda weights, batch: Atoms(rows, weights).quantile(uniforms[batch]))
        samples = self.values[chosen]
        return samples[..., 0] if samples.shape[-1] == 1 else samples


def check_row_loss(owner: str, loss: Any) -> None:
    """Refuse anything but a loss with a value for each row."""
    check_loss(owner, loss)
    if not loss._has_rows:
        raise ModelError(
            "A loss that is one total cannot be averaged over a distribution. Use Gibbs(loss, rate)."
        )


def drop_failed_draws(draws: Draws, loss: Loss) -> tuple[Draws, str | None]:
    """The draws in which the minimiser was found, and a warning if there were others."""
    is_finite = [np.isfinite(values.reshape(len(values), -1)).all(axis=1) for values in draws.values()]
    is_solved = np.all(is_finite, axis=0)
    if is_solved.all():
        return draws, None
    text = (
        f"{loss!r} has no minimum at finite parameters in {(~is_solved).sum():,} of {is_solved.size:,} draws"
    )
    if is_solved.mean() < 0.5:
        raise FitError(f"{text}.")
    return {name: values[is_solved] for name, values in draws.items()}, f"{text}, which are left out."


def curve_table(values: np.ndarray, points: pd.Index) -> pd.DataFrame:
    """A curve as the user gets it, with a row for each draw and a column for each point."""
    return pd.DataFrame(values, pd.RangeIndex(len(values), name="draw"), points)


def _weighted_moments(values: np.ndarray, weights: np.ndarray) -> Draws:
    """The mean and the sd of the values, or of each of their columns, under each row of weights."""
    centre = np.median(values, axis=0)
    shift, squares = weights @ (values - centre), weights @ (values - centre) ** 2
    return {"mean": centre + shift, "sd": np.sqrt(np.maximum(squares - shift**2, 0))}


def _for_each_draw(levels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    return np.broadcast_to(levels, (len(draws), levels.shape[-1]))


def _no_progress(share: float) -> None:
    """A tick that shows nothing, for work inside a stage."""


def _distinct_rows(x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct row of predictors with a mask of its copies, shown as progress."""
    distinct, codes = x[:1], np.zeros(len(x), dtype=int)
    if x.size:
        distinct, codes = np.unique(x, axis=0, return_inverse=True)
    with Progress(None) as progress:
        tick = progress.stage("Predicting")
        for code, row in enumerate(distinct):
            yield row, codes == code
            tick((code + 1) / len(distinct))


def _as_points(at: Any) -> np.ndarray:
    try:
        points = np.atleast_1d(np.array(at, dtype=float))
    except (TypeError, ValueError):
        points = np.zeros(0)
    if points.ndim != 1 or not points.size or not np.isfinite(points).all():
        raise ModelError("at must be a finite number, or a list of them.")
    return points
