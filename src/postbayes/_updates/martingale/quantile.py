"""The quantile martingale posterior of Fong and Yiu, which updates the quantile function itself.

Q(u | x) = xᵀβ(u) is kept on a grid of levels u, with a first column of ones in x. Row i, at the level vᵢ, gives

    βᵢ(u) = βᵢ₋₁(u) + a/(i + 1) × [u − H(u, vᵢ; ρᵢ)] × xᵢ,    ρᵢ² = 1 − c/iᵏ,

where H is the Gaussian copula's conditional cdf. A future row's level is uniform, whatever β is.

The paper's steps have one size a at every level, so the sd at the level u is at most a × density times the sampling
error: far too little in the tails. By default the future therefore starts at the check loss's minimisers, and each
level's steps are multiplied by a matrix that makes them as large as the sampling error. That matrix does not depend
on the future rows, so the steps still form a martingale.
"""

import itertools
import math
import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import ndtr, ndtri, polygamma

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.runtime.record import Record
from postbayes._engines.simplex import Programme
from postbayes._errors import DataError, FitError, FitWarning, ModelError, listing
from postbayes._models.prediction import PlotKind
from postbayes._models.problem import Labels, Problem
from postbayes._objective.small_samples import student_factor
from postbayes._updates.bootstrap.widening import beyond_the_rows, check_level
from postbayes._updates.martingale.copula_recursion import conditional_cdf, normal_nodes
from postbayes._updates.martingale.distributions import Draws, Functional, MartingalePredictor, SortedValues
from postbayes._updates.martingale.rows import (
    ExpandedRows,
    Future,
    Horizon,
    batch_size,
    new_seed,
    read_rows,
    resample_predictors,
    simulate_in_batches,
)
from postbayes._updates.martingale.rules import BuiltIn
from postbayes._validation import number, whole_number
from postbayes.losses import Loss

SHOWN_LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
"""The levels at which a regression's coefficients are reported, and at which the fit is checked."""

_SPACING = 0.005
_GRID = np.arange(1, 200) * _SPACING
_GRID_SCORES = ndtri(_GRID)
_SOLVED_LEVELS = np.concatenate([_GRID[:3], _GRID[4:-3:5], _GRID[-3:]])  # They include those that are shown.
_BOOTSTRAPPED_LEVELS = np.array([0.005, 0.025, 0.05, *SHOWN_LEVELS, 0.95, 0.975, 0.995])
_SMOOTHINGS = np.arange(1, 20) * 0.05
_STRETCH_ENDS = np.array([1, 1.5, 2.5, 5, 20, 200])  # In multiples of the observed rows.
_STEPS_PER_CALL = 512
_MAX_ROWS = 100_000
_MAX_NUMBERS = 2**27
_POOLED_DRAWS = 500
_MIN_BOOTSTRAP_DRAWS = 128
_MIN_DF = 3
_MIN_ROWS_BEYOND = 1.5
_MAX_GAP_IN_SDS = 3
_MIN_SD_RATIO = 0.75
_USE_DEFAULTS = "Leave out step and initial, and the rule is calibrated at every level."


@dataclass(frozen=True, repr=False)
class Quantile(BuiltIn):
    r"""A quantile function that each row moves by a smoothed step of the check loss.

    $Q_i(u) = Q_{i-1}(u) + \frac{a}{i + 1}\,[u - H_{\rho_i}(u, v_i)]$, with $\rho_i^2 = 1 - c\,i^{-k}$ and $v_i$
    the row's level. A formula gets linear quantile regression at all levels at once. By default the future
    starts at the check loss's minimisers, and each level's steps are scaled to their sampling error. Giving
    `step`, or `initial="uniform"`, asks for the paper's rule as it stands, whose tail intervals are too narrow.

    Attributes:
        step: $a$, in the response's units. With `initial="uniform"` it is by default $\sqrt{12}$ times the
            residuals' sd.
        smoothing: $c$, between 0 and 1. By default the one that best predicts each row from those before it.
        decay: $k$, between 0 and 1.
        orders: Over how many random orders of the rows the fit is averaged.
        initial: $Q_0$. `rows` is the rows' own quantiles. `uniform` is the paper's, which biases the tails.

    References:
        Fong and Yiu, the quantile martingale posterior.
    """

    _: KW_ONLY
    step: float | None = None
    smoothing: float | None = None
    decay: float = 0.5
    orders: int = 10
    initial: Literal["rows", "uniform"] = "rows"

    def __post_init__(self) -> None:
        if not isinstance(self.initial, str) or self.initial not in ("rows", "uniform"):
            raise ModelError(f'Quantile: initial must be "rows" or "uniform", not {self.initial!r}.')
        if self.step is not None:
            object.__setattr__(self, "step", number("Quantile", "step", self.step, 0))
        if self.smoothing is not None:
            object.__setattr__(self, "smoothing", number("Quantile", "smoothing", self.smoothing, 0, 1))
        object.__setattr__(self, "decay", number("Quantile", "decay", self.decay, 0, 1))
        object.__setattr__(self, "orders", whole_number("Quantile", "orders", self.orders, 1))

    def _fit_columns(self, problem: Problem, horizon: Horizon, run: Run) -> "QuantileFit":
        rows = read_rows(self, problem, _MAX_ROWS)
        future = horizon.after(len(rows.y))
        self._check_rows(rows, run.draws)
        data = _standardise(rows)
        x, y = data.x, data.y
        start, steps = self._learn(rows, data, run)
        root = None if future.forward else steps.covariance_root(future)
        sds = np.linalg.norm(steps.covariance_root(Future(len(y), None, forward=False)), axis=0)
        gains = np.eye(x.shape[1])
        is_calibrated = self.step is None and self.initial == "rows"
        if is_calibrated:
            start = _check_loss_minimisers(x, y)
            gains = _sampling_error_roots(x, y, run.rng) / sds[:, None, None]

        def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
            if root is None:
                change = steps.simulate_forward(future, x, rng, len(batch))
            else:
                change = _simulate_gaussian_process(root, x, rng, len(batch))
            return start + (gains @ change.T).T  # Transposed, the levels come first and the draws last.

        seed, size = new_seed(run.rng), batch_size(run.draws, future.end if future.forward else len(y))
        tick = run.progress.stage("Simulating")
        beta = data.in_user_units(simulate_in_batches(simulate, seed, run.draws, size, tick))
        future.report(run.record, "a Gaussian process")
        terms = ("Intercept", *rows.predictors)
        fit = QuantileFit(rows.columns, future, seed, run.draws, beta, terms, data.effective_rows())
        if not is_calibrated:  # The spread then depends on the settings, and not on the rows.
            shown_sds = np.interp(SHOWN_LEVELS, _GRID, sds)
            _check_centre(data, start, shown_sds, terms, run.record)
            _check_spread(y, shown_sds, run.record)
            return fit
        # The residuals' mean coefficients are 0, so whatever the grid's mean has is what its tails lack.
        missing_mean = -data.scale * data.unwhiten @ start.mean(axis=1)
        missing_variance = 0.0 if rows.predictors else rows.y.var(ddof=1) - beta[:, 0].var(axis=1).mean()
        return replace(fit, missing_mean=missing_mean, missing_variance=float(missing_variance))

    def _check_rows(self, rows: ExpandedRows, draws: int) -> None:
        if rows.y.shape[1] > 1 or rows.columns.levels:
            raise ModelError(
                f"{self!r} takes one continuous response, not {'a binary one' if rows.columns.levels else 'several'}. "
                'Give one column or a formula such as "y ~ x", or use predictives.Copula().'
            )
        rows.require_variation(self)
        size = draws * (1 + rows.x.shape[1]) * len(_GRID)
        if size > _MAX_NUMBERS:
            raise ModelError(
                f"The draws of every coefficient at every level would take {size / 2**27:.1f} GB. Ask for fewer."
            )

    def _learn(self, rows: ExpandedRows, data: "_Standardised", run: Run) -> tuple[np.ndarray, "Steps"]:
        """Pass over the observed rows, and give β and the steps of the smoothing that predicts them best."""
        a = np.sqrt(12) * data.y.std() if self.step is None else self.step / data.scale
        smoothings = _SMOOTHINGS if self.smoothing is None else np.array([self.smoothing])
        orders = rows.random_orders(self.orders, run.rng)
        # The intercept's initial quantile function is forgotten only as n^(−a × density).
        if self.initial == "rows":
            initial = np.quantile(data.y, _GRID)
        elif not rows.predictors:
            initial = data.y.min() + _GRID * np.ptp(data.y)
        else:
            low, high = np.quantile(data.y, [0.25, 0.75])
            initial = low + 2 * (_GRID - 0.25) * (high - low)
        tick = run.progress.stage("Fitting the predictive")
        y, x = data.y[orders], data.x[orders]
        betas, scores = _pass_over_rows(y, x, initial, a, smoothings, self.decay, tick)
        best = scores.argmax()
        c = round(float(smoothings[best]), 12)
        score = float(scores[best] - np.log(data.scale))
        run.record.choose(
            step=float(a * data.scale), smoothing=c, orders=self.orders, prequential_score=score
        )
        return betas[best], Steps(a, c, self.decay)


class _Standardised(NamedTuple):
    """The regression on which the rule runs: the residuals of least squares, on a whitened design.

    From slopes of 0 on the response itself, one pass would not undo a strong trend.

    Attributes:
        x: The design, with ones first and XᵀX/n = I.
        y: The residuals, in sds of the response.
        trend: The coefficients of least squares.
        unwhiten: The matrix from coefficients of `x` to those of the user's design.
        mean: The response's mean.
        scale: Its sd.
    """

    x: np.ndarray
    y: np.ndarray
    trend: np.ndarray
    unwhiten: np.ndarray
    mean: float
    scale: float

    def in_user_units(self, beta: np.ndarray) -> np.ndarray:
        """The user's coefficients, from ones shaped (..., coefficients, levels)."""
        intercept = self.mean * np.eye(len(self.trend), 1)
        return self.scale * self.unwhiten @ (beta + self.trend[:, None]) + intercept

    def effective_rows(self) -> np.ndarray:
        """How many rows inform each of the user's coefficients: (Σ g²)² / Σ g⁴, for least squares' weights g."""
        squares = (self.x @ self.unwhiten.T) ** 2
        effective = squares.sum(axis=0) ** 2 / np.sum(squares**2, axis=0)
        return np.minimum(effective, len(self.x) / self.x.shape[1])


def _standardise(rows: ExpandedRows) -> _Standardised:
    centre, scale = rows.x.mean(axis=0), rows.x.std(axis=0)
    z = (rows.x - centre) / scale
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    if variances.size and variances[0] < 1e-10:
        collinear = np.array(rows.predictors)[np.abs(axes[:, 0]) > 1e-3]
        raise DataError(
            f"{listing(collinear)} are collinear, and there is no prior to part them. Leave one out."
        )
    whiten, unwhiten = axes / np.sqrt(variances), np.eye(1 + len(scale))
    unwhiten[1:, 1:] = whiten / scale[:, None]
    unwhiten[0, 1:] = -centre @ unwhiten[1:, 1:]
    x = np.column_stack([np.ones(len(z)), z @ whiten])
    y = (rows.y[:, 0] - rows.y.mean()) / rows.y.std()
    trend = x.T @ y / len(y)
    residuals = y - x @ trend
    if residuals.std() < 1e-9:
        raise DataError(
            f'The predictors give "{rows.columns.names[0]}" exactly, so it has no quantiles to fit.'
        )
    return _Standardised(x, residuals, trend, unwhiten, rows.y.mean(), rows.y.std())


def _pass_over_rows(
    y: np.ndarray, x: np.ndarray, initial: np.ndarray, a: float, c: np.ndarray, k: float, tick: Tick
) -> tuple[np.ndarray, np.ndarray]:
    """For each value of `c`, β averaged over the orders, and the mean prequential log density, −log Q′(vᵢ).

    The response is (orders, n) and the design (orders, n, coefficients).
    """
    orders, count, width = x.shape
    beta, score = np.zeros((len(c), orders, width, len(_GRID))), np.zeros((len(c), orders))
    beta[:, :, 0] = initial
    for i in range(count):
        quantiles = np.sort((x[:, i, None] @ beta)[:, :, 0])
        if width == 1:  # With predictors only Q can be put in order, not β.
            beta[:, :, 0] = quantiles
        v = np.sum(quantiles <= y[:, i, None], axis=-1, keepdims=True) / len(_GRID)
        score -= np.log(np.maximum(_quantile_derivative(quantiles, v), 1e-6 * a))
        rho = np.sqrt(1 - c / np.power(i + 1, k))[:, None, None]
        h = conditional_cdf(_GRID_SCORES, ndtri(np.clip(v, 1e-6, 1 - 1e-6)), rho)
        beta += x[:, i, :, None] * (a / (i + 2) * (_GRID - h))[:, :, None]
        tick((i + 1) / count)
    if width == 1:
        beta = np.sort(beta)
    return beta.mean(axis=1), score.mean(axis=1) / count


def _quantile_derivative(quantiles: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Q′(v), interpolated between backward differences."""
    position = np.clip(v / _SPACING - 2, 0, len(_GRID) - 2 - 1e-9)
    left = position.astype(int)
    low, high = np.moveaxis(np.diff(np.take_along_axis(quantiles, left + np.arange(3), -1)), -1, 0)
    return (low + (position - left)[..., 0] * (high - low)) / _SPACING


class Steps(NamedTuple):
    """The future steps, by the constants of the recursion. They do not depend on β, so they are independent."""

    a: float
    c: float
    k: float

    def covariance_root(self, future: Future) -> np.ndarray:
        """R, such that RᵀR is the covariance over the levels of the sum of the future steps, for x = 1.

        The steps of a stretch of rows share one mean ρ².
        """
        a, c, k = self
        ends = np.unique(np.minimum([*np.round(future.count * _STRETCH_ENDS), np.inf], future.end))
        covariance = np.zeros((len(_GRID), len(_GRID)))
        for first, last in itertools.pairwise(ends):
            squares = polygamma(1, first + 2) - polygamma(1, last + 2)  # Σ 1/(i + 1)², as ψ′(∞) = 0.
            # 1/i is evenly spread under the weights 1/i², so this takes the mean of i⁻ᵏ.
            high, low = 1 / (first + 0.5), 1 / (last + 0.5)
            rho = np.sqrt(1 - c * (high ** (k + 1) - low ** (k + 1)) / ((k + 1) * (high - low)))
            w, probabilities = normal_nodes(min(rho, 0.99999))
            steps = conditional_cdf(_GRID_SCORES, w[:, None], rho) - _GRID
            covariance += a**2 * squares * (steps.T * probabilities) @ steps
        variances, axes = np.linalg.eigh(covariance)
        is_kept = variances > 1e-10 * variances[-1]
        return (axes[:, is_kept] * np.sqrt(variances[is_kept])).T

    def simulate_forward(
        self, future: Future, x: np.ndarray, rng: np.random.Generator, draws: int
    ) -> np.ndarray:
        """Draws of the change in β, (draws, coefficients, levels), one step at a time."""
        i = future.row_numbers
        padding = (0, -len(i) % _STEPS_PER_CALL)
        step_sizes = np.pad(self.a / (i + 1), padding)
        rhos = np.pad(np.sqrt(1 - self.c / np.power(i, self.k)), padding)
        rows = resample_predictors(rng, len(x), draws, len(step_sizes))
        change = np.zeros((draws, x.shape[1], len(_GRID)))
        for first in range(0, len(step_sizes), _STEPS_PER_CALL):
            part, w = slice(first, first + _STEPS_PER_CALL), rng.standard_normal((_STEPS_PER_CALL, draws))
            change = _add_steps(change, step_sizes[part], rhos[part], w, x[rows[:, part].T])
        return change


@compiled
def _add_steps(change: Array, step_sizes: Array, rhos: Array, w: Array, x: Array) -> Array:
    def step(change: Array, inputs: tuple[Array, ...]) -> tuple[Array, None]:
        step_size, rho, w, x = inputs
        h = jax.scipy.special.erfc((rho * w[:, None] - _GRID_SCORES) / jnp.sqrt(2 - 2 * rho**2)) / 2
        return change + step_size * x[:, :, None] * (_GRID - h)[:, None], None

    return jax.lax.scan(step, change, (step_sizes, rhos, w, x))[0]


def _simulate_gaussian_process(
    root: np.ndarray, x: np.ndarray, rng: np.random.Generator, draws: int
) -> np.ndarray:
    """Draws of the change in β from N(0, Σ p x xᵀ ⊗ RᵀR), where p are the future rows' Dirichlet shares."""
    noise = rng.standard_normal((draws, x.shape[1], len(root))) @ root
    if x.shape[1] == 1:
        return noise
    grams = np.array([x.T * shares @ x for shares in rng.dirichlet(np.ones(len(x)), draws)])
    return np.linalg.cholesky(grams + 1e-12 * np.eye(x.shape[1])) @ noise


def _check_loss_minimisers(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The coefficients of quantile regression at each level of the grid, (coefficients, levels)."""
    if x.shape[1] == 1:
        return np.quantile(y, _GRID, method="median_unbiased")[None]
    solutions = [_programme(x, y, level).solve(np.ones((1, len(y))))[0] for level in _SOLVED_LEVELS]
    return _interpolate_to_grid(_SOLVED_LEVELS, np.array(solutions)).T


def _sampling_error_roots(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The symmetric root of the sampling covariance of quantile regression, (levels, coefficients, coefficients).

    The covariance is the Bayesian bootstrap's, widened by Student's t on the rows beyond the level.
    """
    rows, width = x.shape
    size = block_size(rows, 2**21, _MIN_BOOTSTRAP_DRAWS)
    batches = math.ceil(max(_MIN_BOOTSTRAP_DRAWS, 8 * width) / size)
    roots = []
    for level in _BOOTSTRAPPED_LEVELS:
        programme = _programme(x, y, level)
        draws = np.vstack([programme.solve(rng.standard_exponential((size, rows))) for _ in range(batches)])
        errors = draws[np.isfinite(draws).all(axis=1)] - programme.solve(np.ones((1, rows)))
        df = max(rows * min(level, 1 - level) / width, _MIN_DF)
        variances, axes = np.linalg.eigh(errors.T @ errors / len(errors) * student_factor(df))
        roots.append(axes * np.sqrt(variances.clip(0)) @ axes.T)
    return _interpolate_to_grid(_BOOTSTRAPPED_LEVELS, np.array(roots))


def _programme(x: np.ndarray, y: np.ndarray, level: float) -> Programme:
    programme = Programme.of(x, y, level, np.ones(len(y)))
    if programme is None:
        raise FitError(f"The check loss has no single minimum at the level {level:g}. Use fewer predictors.")
    return programme


def _interpolate_to_grid(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Carry values, with these levels along their first axis, to the grid, linearly in the Normal scores."""
    matrix = np.column_stack([np.interp(_GRID_SCORES, ndtri(levels), unit) for unit in np.eye(len(levels))])
    return np.tensordot(matrix, values, axes=1)


def _at_levels(beta: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """β at levels between those of the grid, which is its last axis."""
    return beta @ np.maximum(1 - np.abs(_GRID[:, None] - levels) / _SPACING, 0)


def _check_centre(
    data: _Standardised, beta: np.ndarray, sds: np.ndarray, terms: tuple[str, ...], record: Record
) -> None:
    """Warn if the rule's coefficients are several posterior sds from those of quantile regression."""
    ones, solutions = np.ones((1, len(data.y))), np.full((len(terms), len(SHOWN_LEVELS)), np.nan)
    for column, level in enumerate(SHOWN_LEVELS):
        programme = Programme.of(data.x, data.y, level, ones[0])
        if programme is not None:
            solutions[:, column] = programme.solve(ones)[0]
    by_rule, by_data = _at_levels(data.in_user_units(beta), SHOWN_LEVELS), data.in_user_units(solutions)
    sds = data.scale * np.linalg.norm(data.unwhiten, axis=1, keepdims=True) * sds
    gaps = np.nan_to_num(np.abs(by_rule - by_data) / sds)
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    verdict, text = "pass", "The rule's quantiles agree with those of the data."
    if gaps[worst] > _MAX_GAP_IN_SDS:
        verdict, level = "fail", SHOWN_LEVELS[worst[1]]
        subject = (
            f'"{terms[worst[0]]}" at the level {level:g}' if len(terms) > 1 else f"the {level:g} quantile"
        )
        text = (
            f"The rule puts {subject} at {by_rule[worst]:.4g}, but the data put it at {by_data[worst]:.4g}, which is "
            f"{gaps[worst]:.1f} posterior sds away. Its one pass over the rows ended far from them, and the intervals "
            f"do not show it. {_USE_DEFAULTS}"
        )
        record.warn(text)
    record.assess("fit to the quantiles", gaps[worst], verdict, text, assumption="A1")


def _check_spread(residuals: np.ndarray, sds: np.ndarray, record: Record) -> None:
    """Warn if the sds are well below a sample quantile's standard error, √(u(1 − u)/n) Q′(u)."""
    u, n = SHOWN_LEVELS, len(residuals)
    window = min(0.09, 0.5 * n ** (-1 / 3))
    derivatives = (np.quantile(residuals, u + window) - np.quantile(residuals, u - window)) / (2 * window)
    ratios = sds / np.maximum(np.sqrt(u * (1 - u) / n) * derivatives, 1e-3 * sds)
    verdict, text = "pass", "The sds are about as large as the sampling error, or larger."
    if ratios.min() < _MIN_SD_RATIO:
        verdict = "warn"
        text = (
            f"At the level {u[ratios.argmin()]:g} the sd is only about {ratios.min():.0%} of the sampling error, "
            f"so a 95% interval there holds the truth at best about {2 * ndtr(1.96 * ratios.min()) - 1:.0%} of the "
            "time. This rule's spread does not grow where the rows are sparse, so do not trust its intervals for tail "
            f"quantiles or for the response's sd. {_USE_DEFAULTS}"
        )
        record.warn(text)
    record.assess("spread of the quantiles", ratios.min(), verdict, text, assumption="A1")


@dataclass(frozen=True)
class _GridQuantiles(SortedValues):
    """Quantiles on the grid, with what the tails beyond it add to the mean and to the variance."""

    missing_mean: float = 0.0
    missing_variance: float = 0.0

    def moments(self) -> Draws:
        variance = np.maximum(self.values.var(axis=1) + self.missing_variance, 0)
        return {"mean": self.values.mean(axis=1) + self.missing_mean, "sd": np.sqrt(variance)}


@dataclass(frozen=True, eq=False)
class QuantileFit(MartingalePredictor):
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

    def read(self, x: np.ndarray, functional: Functional, tick: Tick | None = None) -> PyTree:
        row = np.r_[1, x]
        missing_mean = float(np.sum(row * self.missing_mean))
        drawn = _GridQuantiles(np.sort(row @ self.beta), _GRID, missing_mean, self.missing_variance)
        return functional(drawn, np.arange(self.draws))

    def predictive(self, x: np.ndarray) -> SortedValues:
        pooled = np.sort((np.r_[1, x] @ self.beta[:_POOLED_DRAWS]).ravel())
        return SortedValues(pooled[None], np.linspace(_GRID[0] / 2, 1 - _GRID[0] / 2, len(pooled)))

    def checked_levels(self, levels: np.ndarray) -> np.ndarray:
        if not (np.abs(levels - 0.5) < _GRID[-1] - 0.5 + 1e-9).all():
            raise ModelError(f"The quantile rule knows only the levels from {_GRID[0]:g} to {_GRID[-1]:g}.")
        return levels

    def first(self, draws: int) -> Self:
        return replace(super().first(draws), beta=self.beta[:draws])

    def default_draws(self, tick: Tick) -> Draws:
        if len(self.terms) == 1:
            return super().default_draws(tick)
        return self._by_term(_at_levels(self.beta, SHOWN_LEVELS))

    def minimise(self, loss: Loss, tick: Tick | None) -> Draws:
        if len(self.terms) == 1:
            return super().minimise(loss, tick)
        if loss._closed_form == "quantile":
            level = self.checked_levels(np.array([loss._quantile_level]))
            return self._by_term(_at_levels(self.beta, level)[..., 0])
        if loss._closed_form == "mean":
            return self._by_term(self.beta.mean(axis=-1) + self.missing_mean)
        raise ModelError(
            f"A quantile regression has coefficients for losses.Quantile and losses.Squared, not for {loss!r}. "
            "Use predictives.Urn() for that loss."
        )

    def describe(self, draws: Draws, loss: Loss | None, record: Record) -> Labels:
        if not self.columns.spans or loss is not None:
            return {}
        return dict.fromkeys(draws, (tuple(f"{level:g}" for level in SHOWN_LEVELS),))

    def withhold_intervals(
        self, loss: Loss | None, names: list[str], draws: np.ndarray, record: Record
    ) -> None:
        """Give no interval for a coefficient at a level beyond which next to none of its rows are expected."""
        check_level(loss, self.future.count, 1, names, record)
        if len(self.terms) == 1:
            return
        suffixes = {}
        if loss is None:
            suffixes = {level: f"[{level:g}]" for level in SHOWN_LEVELS}
        elif loss._quantile_level is not None:
            suffixes = {loss._quantile_level: ""}
        for level, suffix in suffixes.items():
            rows_beyond = np.broadcast_to(self.effective_rows, len(self.terms)) * min(level, 1 - level)
            unreached = [term + suffix for term in np.array(self.terms)[rows_beyond < _MIN_ROWS_BEYOND]]
            record.withhold(unreached, "too few of the rows that inform it lie beyond that level")

    def column_curve(self, kind: str, at: Any, x: np.ndarray, name: str) -> pd.DataFrame:
        curve = super().column_curve(kind, at, x, name)
        if kind == "quantile" and at is not None:
            self._warn_if_beyond_rows(curve.columns.to_numpy())
        return curve

    def minimiser(self, loss: Any) -> Draws:
        draws = super().minimiser(loss)
        if loss._quantile_level is not None:
            self._warn_if_beyond_rows(np.array([loss._quantile_level]))
        return draws

    def _warn_if_beyond_rows(self, levels: np.ndarray) -> None:
        warning = beyond_the_rows(levels, self.future.count)
        if warning:
            warnings.warn(warning, FitWarning, stacklevel=4)

    def _by_term(self, coefficients: np.ndarray) -> Draws:
        return {name: coefficients[:, position].copy() for position, name in enumerate(self.terms)}
