"""Fit the quantile rule, draw from it, and see whether it ended near the data."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from postbayes._errors import DataError, ModelError, listing
from postbayes._gibbs.task import Run
from postbayes._martingale.answers import Answers, Read
from postbayes._martingale.future import Future, batch_size, new_seed, over_draws
from postbayes._martingale.laws import Laws, Sorted
from postbayes._martingale.quantiles import checks, recursion
from postbayes._martingale.quantiles.recursion import GRID, SHOWN
from postbayes._martingale.rows import Rows
from postbayes._runtime.progress import Tick
from postbayes.losses import Loss, Quantile, Squared

MOST_ROWS = 100_000
_TRIED = np.arange(1, 20) * 0.05
_MOST_NUMBERS = 2**27
_POOLED_DRAWS = 500


@dataclass(frozen=True, eq=False)
class QuantileFit(Answers):
    """Draws of β in the user's units, (draws, coefficients, levels), and the coefficients' names."""

    beta: np.ndarray
    terms: tuple[str, ...]

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        return what(Sorted(np.sort(np.r_[1, x] @ self.beta), GRID), np.arange(self.draws))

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
        if type(loss) is Quantile:
            return self._named(_at(self.beta, self.checked_levels(np.array([loss.level])))[..., 0])
        if type(loss) is Squared:
            return self._named(self.beta.mean(axis=-1))
        raise ModelError(
            f"A quantile regression has coefficients for losses.Quantile and losses.Squared, not for {loss!r}. "
            "Use predictives.Urn() for that loss."
        )

    def _named(self, coefficients: np.ndarray) -> dict[str, np.ndarray]:
        return {name: coefficients[:, at].copy() for at, name in enumerate(self.terms)}


def fit(rule: Any, rows: Rows, future: Future, run: Run) -> QuantileFit:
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

    def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
        if root is None:
            return centre + recursion.plain_future(future, a, c, rule.decay, x, rng, len(batch))
        return centre + recursion.gaussian_future(root, x, rng, len(batch))

    def in_units(beta: np.ndarray) -> np.ndarray:
        return spread * back @ (beta + trend[:, None]) + middle * np.eye(width, 1)

    seed, size = new_seed(run.rng), batch_size(run.draws, future.end if future.forward else len(y))
    beta = in_units(over_draws(simulate, seed, run.draws, size, run.progress.stage("Simulating")))
    future.report(run.record, "a Gaussian process")
    terms = ("Intercept", *rows.predictors)
    limit = recursion.covariance_root(Future(len(y), None, forward=False), a, c, rule.decay)
    sds = np.interp(SHOWN, GRID, np.linalg.norm(limit, axis=0))
    lengths = spread * np.linalg.norm(back, axis=1, keepdims=True)
    checks.centre(
        _at(in_units(centre), SHOWN), in_units(checks.minimisers(x, y)), lengths * sds, terms, run.record
    )
    checks.spread(sds, y, run.record)
    return QuantileFit(rows.columns, future, seed, run.draws, beta, terms)


def _start(kind: str, y: np.ndarray, width: int) -> np.ndarray:
    """The intercept's quantile function before any row. It is forgotten only as n^(−a × density)."""
    if kind == "rows":
        return np.quantile(y, GRID)
    if width == 1:
        return y.min() + GRID * np.ptp(y)
    low, high = np.quantile(y, [0.25, 0.75])
    return low + 2 * (GRID - 0.25) * (high - low)


def _check(rule: Any, rows: Rows, draws: int) -> None:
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


def _whitened(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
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
