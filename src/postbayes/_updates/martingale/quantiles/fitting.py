"""Fit the quantile rule and draw from it, with calibrated steps or with the paper's."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitWarning, ModelError, listing
from postbayes._models.prediction import PlotKind
from postbayes._models.problem import Labels
from postbayes._updates.bootstrap.widening import beyond_the_rows, check_level
from postbayes._updates.martingale.answers import Answers, Read
from postbayes._updates.martingale.future import Future, batch_size, new_seed, over_draws
from postbayes._updates.martingale.laws import Laws, Sorted
from postbayes._updates.martingale.quantiles import calibration, checks, recursion
from postbayes._updates.martingale.quantiles.recursion import GRID, SHOWN
from postbayes._updates.martingale.rows import ExpandedRows
from postbayes.losses import Loss

MOST_ROWS = 100_000
_TRIED = np.arange(1, 20) * 0.05
_MOST_NUMBERS = 2**27
_POOLED_DRAWS = 500
_FEWEST_BEYOND = 1.5


@dataclass(frozen=True)
class _OnGrid(Sorted):
    """Quantiles on the grid, with what the tails beyond it add to the mean and to the variance."""

    missing_mean: float = 0.0
    missing_variance: float = 0.0

    def moments(self) -> dict[str, np.ndarray]:
        variance = np.maximum(self.values.var(axis=1) + self.missing_variance, 0)
        return {"mean": self.values.mean(axis=1) + self.missing_mean, "sd": np.sqrt(variance)}


@dataclass(frozen=True, eq=False)
class QuantileFit(Answers):
    """Draws of the quantile function's coefficients.

    Attributes:
        beta: In the user's units, shaped (draws, coefficients, levels).
        terms: The coefficients' names.
        effective_rows: How many rows inform each of them.
        missing_mean: What the tails beyond the grid add to the mean of each over the levels.
        missing_variance: What they add to the variance of a response with no predictors.
    """

    beta: np.ndarray
    terms: tuple[str, ...]
    effective_rows: np.ndarray | float = np.inf
    missing_mean: np.ndarray | float = 0.0
    missing_variance: float = 0.0

    tag: ClassVar[str | None] = "QuantileFit"
    plot: ClassVar[PlotKind | None] = "quantile regression"

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        row = np.r_[1, x]
        missing_mean = float(np.sum(row * self.missing_mean))
        laws = _OnGrid(np.sort(row @ self.beta), GRID, missing_mean, self.missing_variance)
        return what(laws, np.arange(self.draws))

    def curve_at(self, kind: str, at: Any, x: np.ndarray, name: str) -> pd.DataFrame:
        curve = super().curve_at(kind, at, x, name)
        if kind == "quantile" and at is not None:
            self._warn_beyond_the_rows(curve.columns.to_numpy())
        return curve

    def minimiser(self, loss: Any) -> dict[str, np.ndarray]:
        found = super().minimiser(loss)
        if loss._quantile_level is not None:
            self._warn_beyond_the_rows(np.array([loss._quantile_level]))
        return found

    def describe(self, draws: Mapping[str, np.ndarray], loss: Loss | None, record: Record) -> Labels:
        if not self.columns.spans or loss is not None:
            return {}
        return dict.fromkeys(draws, (tuple(f"{level:g}" for level in SHOWN),))

    def withhold_intervals(
        self, loss: Loss | None, names: list[str], draws: np.ndarray, record: Record
    ) -> None:
        """Give no interval for a coefficient at a level beyond which next to none of its rows are expected."""
        check_level(loss, self.future.count, 1, names, record)
        if loss is None:
            suffixes = {level: f"[{level:g}]" for level in SHOWN}
        elif loss._quantile_level is not None:
            suffixes = {loss._quantile_level: ""}
        else:
            return
        for level, suffix in suffixes.items():
            is_unreached = self.effective_rows * min(level, 1 - level) < np.full(
                len(self.terms), _FEWEST_BEYOND
            )
            if len(self.terms) > 1:
                names = [term + suffix for term in np.array(self.terms)[is_unreached]]
                record.withhold(names, "too few of the rows that inform it lie beyond that level")

    def _warn_beyond_the_rows(self, levels: np.ndarray) -> None:
        if doubt := beyond_the_rows(levels, self.future.count):
            warnings.warn(doubt, FitWarning, stacklevel=4)

    def predictive(self, x: np.ndarray) -> Laws:
        pooled = np.sort((np.r_[1, x] @ self.beta[:_POOLED_DRAWS]).ravel())
        return Sorted(pooled[None], np.linspace(GRID[0] / 2, 1 - GRID[0] / 2, len(pooled)))

    def first(self, draws: int) -> Self:
        return replace(super().first(draws), beta=self.beta[:draws])

    def checked_levels(self, levels: np.ndarray) -> np.ndarray:
        if not (np.abs(levels - 0.5) < GRID[-1] - 0.5 + 1e-9).all():
            raise ModelError(f"The quantile rule knows only the levels from {GRID[0]:g} to {GRID[-1]:g}.")
        return levels

    def statistics(self, tick: Tick) -> dict[str, np.ndarray]:
        return self._named(_at(self.beta, SHOWN)) if len(self.terms) > 1 else super().statistics(tick)

    def minimisers(self, loss: Loss, tick: Tick | None) -> dict[str, np.ndarray]:
        if len(self.terms) == 1:
            return super().minimisers(loss, tick)
        if loss._closed_form == "quantile":
            return self._named(_at(self.beta, self.checked_levels(np.array([loss._quantile_level])))[..., 0])
        if loss._closed_form == "mean":
            return self._named(self.beta.mean(axis=-1) + self.missing_mean)
        raise ModelError(
            f"A quantile regression has coefficients for losses.Quantile and losses.Squared, not for {loss!r}. "
            "Use predictives.Urn() for that loss."
        )

    def _named(self, coefficients: np.ndarray) -> dict[str, np.ndarray]:
        return {name: coefficients[:, at].copy() for at, name in enumerate(self.terms)}


def fit(rule: Any, rows: ExpandedRows, future: Future, run: Run) -> QuantileFit:
    """The draws of `rule`, a `predictives.Quantile`."""
    _check(rule, rows, run.draws)
    x, back = _whitened(rows)
    middle, spread = rows.y.mean(), rows.y.std()
    y, width = (rows.y[:, 0] - middle) / spread, x.shape[1]
    # The rule runs on the residuals of least squares. From slopes of 0, one pass would not undo a strong trend.
    trend = x.T @ y / len(y)
    y = y - x @ trend
    if (noise := y.std()) < 1e-9:
        raise DataError(
            f'The predictors give "{rows.columns.names[0]}" exactly, so it has no quantiles to fit.'
        )
    a = np.sqrt(12) * noise if rule.step is None else rule.step / spread

    tried, orders = (
        _TRIED if rule.smoothing is None else np.array([rule.smoothing]),
        rows.orders(rule.orders, run.rng),
    )
    tick = run.progress.stage("Fitting the predictive")
    betas, scores = recursion.learn(
        y[orders], x[orders], _start(rule.initial, y, width), a, tried, rule.decay, tick
    )
    centre, c = betas[scores.argmax()], round(float(tried[scores.argmax()]), 12)
    run.record.choose(
        step=float(a * spread),
        smoothing=c,
        orders=rule.orders,
        prequential_score=float(scores.max() - np.log(spread)),
    )
    root = None if future.forward else recursion.covariance_root(future, a, c, rule.decay)
    limit = recursion.covariance_root(Future(len(y), None, forward=False), a, c, rule.decay)
    sds = np.linalg.norm(limit, axis=0)

    is_calibrated = rule.step is None and rule.initial == "rows"
    gains = np.eye(width)
    if is_calibrated:
        centre = calibration.start(x, y)
        gains = calibration.error_roots(x, y, run.rng) / sds[:, None, None]

    def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
        if root is None:
            change = recursion.plain_future(future, a, c, rule.decay, x, rng, len(batch))
        else:
            change = recursion.gaussian_future(root, x, rng, len(batch))
        return centre + (gains @ change.T).T  # Transposed, the levels come first and the draws last.

    def in_units(beta: np.ndarray) -> np.ndarray:
        return spread * back @ (beta + trend[:, None]) + middle * np.eye(width, 1)

    seed, size = new_seed(run.rng), batch_size(run.draws, future.end if future.forward else len(y))
    beta = in_units(over_draws(simulate, seed, run.draws, size, run.progress.stage("Simulating")))
    future.report(run.record, "a Gaussian process")
    terms = ("Intercept", *rows.predictors)
    found = QuantileFit(
        rows.columns, future, seed, run.draws, beta, terms, calibration.effective_rows(x, back)
    )
    if is_calibrated:
        # The residuals' mean coefficients are 0, so whatever the grid's mean has is what its tails lack.
        missing_variance = rows.y.var(ddof=1) - beta[:, 0].var(axis=1).mean() if width == 1 else 0.0
        missing_mean = -spread * back @ centre.mean(axis=1)
        return replace(found, missing_mean=missing_mean, missing_variance=float(missing_variance))

    shown_sds = np.interp(SHOWN, GRID, sds)
    lengths = spread * np.linalg.norm(back, axis=1, keepdims=True)
    direct = in_units(checks.minimisers(x, y))
    checks.centre(_at(in_units(centre), SHOWN), direct, lengths * shown_sds, terms, run.record)
    checks.spread(shown_sds, y, run.record)
    return found


def _start(kind: str, y: np.ndarray, width: int) -> np.ndarray:
    """The intercept's quantile function before any row. It is forgotten only as n^(−a × density)."""
    if kind == "rows":
        return np.quantile(y, GRID)
    if width == 1:
        return y.min() + GRID * np.ptp(y)
    low, high = np.quantile(y, [0.25, 0.75])
    return low + 2 * (GRID - 0.25) * (high - low)


def _check(rule: Any, rows: ExpandedRows, draws: int) -> None:
    if rows.y.shape[1] > 1 or rows.columns.levels:
        raise ModelError(
            f"{rule!r} takes one continuous response, not {'a binary one' if rows.columns.levels else 'several'}. "
            'Give one column or a formula such as "y ~ x", or use predictives.Copula().'
        )
    rows.require_variation(rule)
    if (size := draws * (1 + rows.x.shape[1]) * len(GRID)) > _MOST_NUMBERS:
        raise ModelError(
            f"The draws of every coefficient at every level would take {size / 2**27:.1f} GB. Ask for fewer."
        )


def _whitened(rows: ExpandedRows) -> tuple[np.ndarray, np.ndarray]:
    """The design with X'X/n = I and ones first, and the map from its coefficients to the user's."""
    centre, scale = rows.x.mean(axis=0), rows.x.std(axis=0)
    z = (rows.x - centre) / scale
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    if variances.size and variances[0] < 1e-10:
        tangled = np.array(rows.predictors)[np.abs(axes[:, 0]) > 1e-3]
        raise DataError(
            f"{listing(tangled)} are collinear, and there is no prior to part them. Leave one out."
        )
    whiten, back = axes / np.sqrt(variances), np.eye(1 + len(scale))
    back[1:, 1:] = whiten / scale[:, None]
    back[0, 1:] = -centre @ back[1:, 1:]
    return np.column_stack([np.ones(len(z)), z @ whiten]), back


def _at(beta: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """β between the levels of the grid."""
    return beta @ np.maximum(1 - np.abs(GRID[:, None] - levels) / recursion.SPACING, 0)
