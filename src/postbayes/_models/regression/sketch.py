"""A rough robust fit of a regression, which sets its default priors, its coordinates and its start."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from postbayes._data import scales
from postbayes._data.formulas import Matrices
from postbayes._data.scales import NORMAL_MAD
from postbayes._engines.runtime.compiling import aligned_empty
from postbayes._engines.runtime.parallel import in_threads
from postbayes._models.regression import conditioning, trimming
from postbayes._models.regression.families import FAMILIES, LINKS
from postbayes._models.regression.group_sketch import GroupSketch, sketch_groups
from postbayes._models.regression.responses import linearised

MOST_ROWS = 10_000
PLACING_ROWS = 4000
ROWS_A_LEVEL = 50
_EPSILON = np.finfo(float).eps


@dataclass(frozen=True)
class Columns:
    """The design matrix, intercept included, less `centre` and divided by `scale`.

    Attributes:
        x: That matrix, times `basis` if there is one.
        centre: Each column's median; 0 for the intercept, and for every column if there is none.
        scale: Each column's robust spread about its centre.
        basis: None unless the columns are ill-conditioned. It maps coefficients of `x` to those of that matrix.
        inflation: How much collinearity widens each coefficient: the root of its variance inflation factor.
        collinear: The columns that are exact combinations of each other.
    """

    x: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    basis: np.ndarray | None
    inflation: np.ndarray
    collinear: np.ndarray


@dataclass(frozen=True)
class Sketch:
    """The rough fit. Coefficients are those of `Columns.x`.

    Attributes:
        coefficients: The robust fit.
        others: Gives up to so many other fits, each with its residual scale; least squares comes first.
        level: The typical value of the linear predictor.
        reach: The scale on which the linear predictor can plausibly vary.
        noise: The scale of the residuals on the scale of the linear predictor; always positive.
        residual_scale: The MAD of the response's own residuals, which may be 0; None if it is discrete.
        sigma: A positive scale for the family's noise.
        groups: One for each group term.
        is_rounded: Whether the fitted values are so large beside the noise that their rounding matters.
    """

    coefficients: np.ndarray
    others: Callable[[int], list[tuple[np.ndarray, float]]]
    level: float
    reach: float
    noise: float
    residual_scale: float | None
    sigma: float
    groups: tuple[GroupSketch, ...]
    is_rounded: bool = False


def standardise(
    raw: np.ndarray, intercept: bool, frequency: np.ndarray, roles: conditioning.Roles | None = None
) -> Columns:
    """Centre and scale the columns, and find those that repeat each other. Given `roles`, mend ill-conditioning."""
    centre, scale = placement(raw[scales.representatives(frequency, PLACING_ROWS)], raw, intercept, frequency)
    x = standardised(raw, centre, scale, None)
    products = gram(x, frequency)
    basis = conditioning.orthogonalising(x, products, centre / scale, frequency, roles)
    if basis is not None:
        x = standardised(raw, centre, scale, basis)
        products = gram(x, frequency)
    return Columns(x, centre, scale, basis, *conditioning.collinearity(products, basis))


def gram(x: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The columns' sums of products."""
    weighted = x if (frequency == 1).all() else x * frequency[:, None]
    return np.asarray(sum(in_threads(lambda rows: weighted[rows].T @ x[rows], _slices(x))))


def placement(
    sample: np.ndarray, raw: np.ndarray, intercept: bool, frequency: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Columns.centre` and `.scale`, from a sample of the rows or, for a column that is constant there, from all."""
    sample = np.sort(sample.T, axis=1)
    middle = [(sample.shape[1] - 1) // 2, sample.shape[1] // 2]
    centre = sample[:, middle].mean(axis=1)
    distance = np.sort(np.abs(sample - centre[:, None]), axis=1)
    scale = NORMAL_MAD * distance[:, middle].mean(axis=1)
    for column in np.flatnonzero(scale <= 1e-12 * distance[:, -1]):
        apart = distance[column][distance[column] > 1e-12 * distance[column, -1]]
        scale[column] = scales.median(apart) if apart.size else scales.spread(raw[:, column], frequency)
    if not intercept:
        centre, scale = np.zeros_like(centre), np.hypot(centre, scale)
    return np.concatenate([[0.0] * intercept, centre]), np.concatenate([[1.0] * intercept, scale])


def standardised(
    raw: np.ndarray, centre: np.ndarray, scale: np.ndarray, basis: np.ndarray | None
) -> np.ndarray:
    """`Columns.x`, which has an intercept if `centre` is longer than a raw row."""
    x, first = aligned_empty((centre.size, len(raw))).T, centre.size - raw.shape[1]
    x[:, :first] = 1

    def fill(rows: slice) -> None:
        block = np.subtract(raw[rows], centre[first:], out=x[rows, first:])
        block *= 1 / scale[first:]
        if basis is not None:
            x[rows] = x[rows] @ basis

    list(in_threads(fill, _slices(x)))
    return x


def _slices(x: np.ndarray) -> list[slice]:
    """Runs of rows that stay in the processor's cache."""
    step = max(1024, 2**19 // max(x.shape[1], 1))
    return [slice(start, start + step) for start in range(0, len(x), step)]


def sketch(
    columns: Columns,
    y: np.ndarray,
    rows: Matrices,
    frequency: np.ndarray,
    family: str,
    link: str,
    intercept: bool,
) -> Sketch:
    """Fit the linearised response by least trimmed squares, then the group effects on what is left.

    Rows of frequency 0 stand for a larger table's rows outside its sample, and serve only if they are rare.
    """
    x, kind = columns.x, FAMILIES[family]
    if kind.response == "category":
        return Sketch(np.zeros(x.shape[1]), lambda count: [], 0.0, 1.0, 1.0, None, 1.0, ())
    if (len(y) > MOST_ROWS or not frequency.all()) and not rows.groups:
        chosen, frequency = _stratified(x, rows, frequency)
        x, y = x[chosen], y[chosen]
        rows = replace(
            rows,
            **{
                name: each[chosen]
                for name in ("offset", "trials")
                if (each := getattr(rows, name)) is not None
            },
        )
    offset = 0.0 if rows.offset is None else rows.offset
    working = linearised(y, rows.trials, family, link) - offset
    level, spread = scales.median(working, frequency), scales.spread(working, frequency)
    has_units = link in ("identity", "inverse", "sqrt") and family != "lognormal"
    if not intercept:
        level, spread = 0.0, float(np.hypot(level, spread))
    spread = spread or 1.0
    target = (working - level) / spread
    is_binary = kind.response in ("binary", "successes")

    count, size = frequency.sum(), x.shape[1]
    if is_binary or count <= size + 1 or not size:
        # Trimming half of a binary response would separate it. Only far-out predictors are held back.
        distance = np.sum(x**2, axis=1) / (size + 3 * np.sqrt(2 * size) + 1)
        candidates = trimming.least_squares(x, target, frequency / np.maximum(distance, 1) ** 2)[None]
        fit = candidates[0]
    else:
        candidates = trimming.trimmed_fits(x, target, frequency)
        fit = trimming.polished(x, target, frequency, candidates[0])
    if kind.response != "real" and has_units:
        while intercept and (level + spread * (x @ fit) + offset).min() <= 0 and np.abs(fit).max() > 1e-6:
            fit = fit / 2  # Start where every mean is positive.

    residuals = spread * (target - x @ fit)
    base = level * (np.arange(size) == 0) * intercept
    coefficients, groups, variance = base + spread * fit, (), 0.0
    unit = spread  # Noise that is a ten-millionth of this is taken for an exact fit.
    if kind.response == "real" and count > size + 1 and size:
        coefficients, residuals, unit = _refined(x, working, frequency, coefficients, residuals, spread)
    if rows.groups:
        coefficients, groups, residuals, variance = sketch_groups(
            x, y, rows, frequency, family, link, coefficients, working, unit
        )
    widen = np.sqrt(max(count - 1, 1) / max(count - size, 1))
    noise = np.hypot(widen * scales.spread(residuals, frequency), np.sqrt(variance))
    noise = spread if count <= size + 1 else max(float(noise), 1e-7 * unit)

    residual_scale, sigma = None, noise
    if not kind.is_discrete:
        eta = working + offset - residuals
        left = y - (np.exp(eta) if family == "lognormal" else LINKS[link].parameter(eta, np))
        residual_scale = float(widen * scales.mad(left, frequency))
        if residual_scale < 1e-9 * scales.spread(y, frequency) * unit / spread:
            residual_scale = 0.0
        if family == "gamma":
            sigma = scales.spread(left / y, frequency) or 1.0
        elif link != "identity":
            sigma = residual_scale or scales.spread(y, frequency)

    def others(most: int) -> list[tuple[np.ndarray, float]]:
        plain = trimming.least_squares(x, target, frequency)
        fits = [plain, *candidates[:: max(1, len(candidates) - 1)]]
        if most > len(fits):
            fits += list(trimming.elemental_fits(x, target, frequency, most - len(fits)))
        wide = spread * np.sqrt(np.average((target - x @ plain) ** 2, weights=frequency)) / noise
        return [(base + spread * each, max(wide, 1e-3) if each is plain else 1.0) for each in fits[:most]]

    reach = spread if has_units else max(spread, 1.0) if not kind.is_discrete else 1.0
    level_prior = 0.0 if is_binary else level
    step = noise if has_units or not kind.is_discrete else 1.0
    magnitude = np.abs(coefficients).sum() + np.abs(offset).max()
    is_rounded = kind.response == "real" and link == "identity" and bool(_EPSILON * magnitude > 3e-8 * noise)
    return Sketch(coefficients, others, level_prior, reach, step, residual_scale, sigma, groups, is_rounded)


def _refined(
    x: np.ndarray,
    working: np.ndarray,
    frequency: np.ndarray,
    coefficients: np.ndarray,
    residuals: np.ndarray,
    spread: float,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit the residuals again if they are lost beside the response's spread, as those of 1e12 + noise can be.

    Gives the coefficients, the residuals and their scale; or what it was given, if they are only rounding.
    """
    if scales.mad(residuals, frequency) > 1e-6 * spread:
        return coefficients, residuals, spread
    left = working - x @ coefficients
    size = scales.median(np.abs(left), frequency)
    rounding = 16 * _EPSILON * scales.median(np.abs(x) @ np.abs(coefficients), frequency)
    if size <= rounding:
        return coefficients, residuals, spread
    target = left / size
    change = size * trimming.polished(x, target, frequency, trimming.trimmed_fits(x, target, frequency)[0])
    left = left - x @ change
    scale = scales.mad(left, frequency)
    if scale <= max(rounding, 1e-6 * size):
        return coefficients, residuals, spread
    return coefficients + change, left, scale


def _stratified(x: np.ndarray, rows: Matrices, frequency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A sample of a large table, with the copies drawn of each row. Rare levels and dummies get extra rows."""
    chosen, copies = np.unique(scales.representatives(frequency, MOST_ROWS), return_counts=True)
    rare = []
    for factor in rows.factors.values():
        codes = np.asarray(factor.codes)
        few = np.bincount(codes[chosen], minlength=len(factor.categories)) < ROWS_A_LEVEL
        rare += [np.flatnonzero(codes == level) for level in np.flatnonzero(few)]
    for column in x.T:
        usual = scales.median(column[chosen[:101]])
        if np.count_nonzero(column[chosen] != usual) < ROWS_A_LEVEL:
            rare.append(np.flatnonzero(column != usual))
    extra = np.setdiff1d(np.concatenate([chosen, *(each[:ROWS_A_LEVEL] for each in rare)]), chosen)
    return np.concatenate([chosen, extra]), np.concatenate([copies, np.ones(extra.size)])
