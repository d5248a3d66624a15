"""What a martingale fit with no model can be asked: curves, minimisers and predictions."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, FitWarning, ModelError, plural
from postbayes._models.prediction import PlotKind, Predictor
from postbayes._models.problem import Labels
from postbayes._updates.bootstrap import bare
from postbayes._updates.martingale.future import Future
from postbayes._updates.martingale.laws import Laws
from postbayes._updates.martingale.rows import Columns
from postbayes.losses import Loss
from postbayes.losses._base import check_loss

LEVELS = np.arange(1, 100) / 100
"""The levels of a quantile curve, unless others are asked for."""

REMOTE = (
    "far from every fitted row. The rule does not extrapolate: there it falls back on the Normal or the even odds "
    "that it started from, and the spread of its draws shrinks where it should grow. Use a model with a trend."
)

_POINTS = 200
_FIRST_DRAWS = 250

Read = Callable[[Laws, np.ndarray], Any]
"""Takes a batch of distributions, and the number of each among the draws."""


@dataclass(frozen=True, eq=False)
class Answers(Predictor):
    """Draws of the distribution of one column, perhaps given predictors `x`. A rule provides `read`.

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

    @property
    def formula(self) -> FittedFormula | None:
        return None if self.columns.design is None else FittedFormula.from_json(self.columns.design)

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        """Apply `what` to the drawn distributions, batch by batch, and join the results."""
        raise NotImplementedError

    def predictive(self, x: np.ndarray) -> Laws:
        """The distribution of one new row, which is the mean of the draws, as a batch of one."""
        self.refuse("predict")

    def density(self, at: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Each draw's density at the points."""
        raise ModelError(
            'This rule gives a distribution with no density. Ask for the "cdf" or the "quantile" function, '
            "or fit a continuous response with predictives.Copula()."
        )

    def is_remote(self, x: np.ndarray) -> np.ndarray:
        """For each row of predictors, whether the fitted rows taught the rule little about it."""
        return np.zeros(len(x), dtype=bool)

    def asked(self, new: Any) -> tuple[np.ndarray, pd.Index]:
        """The predictors and the labels of new rows, with a warning if some are remote."""
        _, x, index = self.columns.read(new, response=False)
        if count := int(self.is_remote(x).sum()):
            warnings.warn(f"The predictors of {plural(count, 'row')} lie {REMOTE}", FitWarning, stacklevel=4)
        return x, index

    def statistics(self, tick: Tick) -> dict[str, np.ndarray]:
        """The draws that the fit holds, if no loss is given."""
        return self.read(self.columns.predictors(None), lambda laws, _: laws.moments(), tick)

    def describe(self, draws: Mapping[str, np.ndarray], loss: Loss | None, record: Record) -> Labels:
        """Say what the fit's draws are of, and give the labels of their axes."""
        columns, labels = self.columns, {}
        response = columns.names[-1]
        if columns.typical is not None:
            row = ", ".join(f"{name} = {column.iloc[0]}" for name, column in columns.typical.items())
            record.note(f'The draws describe "{response}" at {row}. predict and curve take other rows.')
            if self.is_remote(columns.predictors(None)[None])[0]:
                record.warn(f"The draws are for the predictors' middle values, which lie {REMOTE}")
        elif len(columns.names) > 1 and (loss is None or not loss._reads_parameters):
            by_column = {"mean", "sd", "quantile", "location"}
            labels = {
                name: (columns.names,)
                for name, values in draws.items()
                if name in by_column and values.shape[1:] == (len(columns.names),)
            }
        if columns.levels:
            record.note(f'The probability is that "{response}" is {columns.levels[1]}.')
        return labels

    def withhold_intervals(
        self, loss: Loss | None, names: list[str], draws: np.ndarray, record: Record
    ) -> None:
        """Give no interval for any of the named columns of `draws` that the rows are too few to support."""

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        if given is None and self.columns.spans:
            example = ", ".join(f'"{name}": ...' for name in self.columns.spans)
            raise ModelError(f"The curve of a regression depends on the predictors. Add given={{{example}}}.")
        return self.curve_at(kind, at, self.columns.predictors(given), self.columns.names[0])

    def curve_at(self, kind: str, at: Any, x: np.ndarray, name: str) -> pd.DataFrame:
        """The curve of the column with this name."""
        if self.is_remote(x[None])[0]:
            warnings.warn(f"The given values lie {REMOTE}", FitWarning, stacklevel=4)
        if kind == "quantile":
            levels = LEVELS if at is None else self.checked_levels(numbers(at))
            return frame(self.read(x, lambda laws, _: laws.quantile(levels)), pd.Index(levels, name="level"))
        points = self.grid(x) if at is None else numbers(at)
        values = self.density(points, x) if kind == "density" else self.cdf(points, x)
        return frame(values, pd.Index(points, name=name))

    def cdf(self, at: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Each draw's cdf at the points."""
        return self.read(x, lambda laws, _: laws.cdf(at))

    def grid(self, x: np.ndarray) -> np.ndarray:
        """Even points that cover the distribution."""
        ends = self.first(_FIRST_DRAWS).read(x, lambda laws, _: laws.quantile(np.array([0.005, 0.995])))
        low, high = np.quantile(ends[:, 0], 0.1), np.quantile(ends[:, 1], 0.9)
        return np.linspace(low - 0.05 * (high - low), high + 0.05 * (high - low), _POINTS)

    def checked_levels(self, levels: np.ndarray) -> np.ndarray:
        """Refuse levels at which there is no quantile."""
        if not ((levels > 0) & (levels < 1)).all():
            raise ModelError("A quantile's level must lie between 0 and 1 (0.9 for 90%).")
        return levels

    def first(self, draws: int) -> Self:
        """The same fit with at most so many draws, for a plot or a grid."""
        return replace(self, draws=min(self.draws, draws))

    def minimiser(self, loss: Any) -> dict[str, np.ndarray]:
        found, doubt = without_failures(self.minimisers(checked_loss("minimiser", loss), None), loss)
        if doubt:
            warnings.warn(doubt, FitWarning, stacklevel=3)
        return found

    def minimisers(self, loss: Loss, tick: Tick | None) -> dict[str, np.ndarray]:
        """Each draw's minimiser at the typical predictors, with NaN where none was found."""
        x = self.columns.predictors(None)
        if loss._closed_form == "quantile":
            level = self.checked_levels(np.array([loss._quantile_level]))
            return self.read(x, lambda laws, _: {"quantile": laws.quantile(level)[:, 0]}, tick)
        if loss._closed_form is not None:
            moments = self.read(x, lambda laws, _: laws.moments(), tick)
            return moments if loss._closed_form == "moments" else {"mean": moments["mean"]}

        def atoms(laws: Laws, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            found = laws.atoms()
            return np.broadcast_to(found.points, found.weights.shape), found.weights

        points, weights = self.read(x, atoms, tick)
        return bare.minimise(loss, points[0], weights, self.columns.names)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        ends = np.array([1 - prob, 1 + prob]) / 2

        def describe(_: int, x: np.ndarray) -> list[float]:
            if mean:
                means = self.read(x, lambda laws, _: laws.moments()["mean"], silently)
                return [means.mean(), means.std(), *np.quantile(means, ends)]
            laws = self.predictive(x)
            return [
                *(each[0] for each in laws.moments().values()),
                *laws.quantile(self.checked_levels(ends))[0],
            ]

        x, index = self.asked(new)
        distinct, codes = distinct_rows(x)
        table = np.array(by_row(describe, distinct))[codes]
        return pd.DataFrame(table, index, pd.Index(["mean", "sd", "lower", "upper"]))

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        distinct, codes = distinct_rows(self.asked(new)[0])
        levels = np.random.default_rng(seed).random((self.draws, len(codes)))
        samples = np.empty(levels.shape)

        def fill(code: int, x: np.ndarray) -> None:
            mine = codes == code
            samples[:, mine] = self.read(
                x, lambda laws, batch: laws.quantile(levels[batch][:, mine]), silently
            )

        by_row(fill, distinct)
        return samples

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"columns": vars(self.columns), "future": vars(self.future)}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        parts = {"columns": Columns(**stored["columns"]), "future": Future(**stored["future"])}
        return cls(**{**stored, **parts})


def checked_loss(owner: str, loss: Any) -> Loss:
    """Refuse anything but a loss with a value for each row."""
    check_loss(owner, loss)
    if not loss._has_rows:
        raise ModelError(
            "A loss that is one total cannot be averaged over a distribution. Use Gibbs(loss, rate)."
        )
    return loss


def without_failures(draws: dict[str, np.ndarray], loss: Loss) -> tuple[dict[str, np.ndarray], str | None]:
    """The draws in which the minimiser was found, and a doubt if those are not all."""
    found = np.all([np.isfinite(each.reshape(len(each), -1)).all(axis=1) for each in draws.values()], axis=0)
    if found.all():
        return draws, None
    text = f"{loss!r} has no minimum at finite parameters in {(~found).sum():,} of {found.size:,} draws"
    if found.mean() < 0.5:
        raise FitError(f"{text}.")
    return {name: each[found] for name, each in draws.items()}, f"{text}, which are left out."


def silently(share: float) -> None:
    """A tick that shows nothing, for work inside a stage."""


def by_row(work: Callable[[int, np.ndarray], Any], x: np.ndarray) -> list[Any]:
    """`work(position, row)` for each row, with progress."""
    with Progress(None) as progress:
        tick, results = progress.stage("Predicting"), []
        for position, row in enumerate(x):
            results.append(work(position, row))
            tick(len(results) / len(x))
    return results


def distinct_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and which of them each row is."""
    return np.unique(x, axis=0, return_inverse=True) if x.size else (x[:1], np.zeros(len(x), dtype=int))


def numbers(at: Any) -> np.ndarray:
    """The points of a curve as a vector."""
    try:
        points = np.atleast_1d(np.array(at, dtype=float))
    except (TypeError, ValueError):
        points = np.zeros(0)
    if points.ndim != 1 or not points.size or not np.isfinite(points).all():
        raise ModelError("at must be a finite number, or a list of them.")
    return points


def frame(values: np.ndarray, points: pd.Index) -> pd.DataFrame:
    """Draws by points."""
    return pd.DataFrame(values, pd.RangeIndex(len(values), name="draw"), points)
