"""Regressions on other rows than the table's, which are cheaper to fit: padded, condensed or sampled."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from postbayes._data import scales
from postbayes._data.formulas import Known
from postbayes._data.rows import first_rows
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import on_device
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Data, Problem
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.rough_fit import ROWS_A_LEVEL
from postbayes._models.regression.widening import widen_priors

_MAX_PADDED = 2**16
"""Beyond so many rows, a second copy of the table costs more than compiling does."""

_ROWS_AT_ONCE = 8192
_ROW_ARRAYS = ("x", "y", "offset", "known")


def padded_length(rows: int) -> int:
    """The next of the lengths for which code is compiled: multiples of 32, and then eight to each doubling."""
    step = max(32, 1 << max(0, rows.bit_length() - 4))
    return -(-rows // step) * step


def pad(problem: Problem) -> Problem:
    """Add masked repeats of a regression's rows, so that tables of similar length share compiled code."""
    linear, count = Linear.of(problem.model), len(problem.index)
    if linear is None or problem.conjugate or count > _MAX_PADDED or padded_length(count) == count:
        return problem
    rows = np.arange(padded_length(count)) % count
    units = problem.units.take(rows).with_frequency(np.pad(problem.frequency, (0, rows.size - count)))
    return _replace_rows(problem, _on_host(linear).on_rows(rows), problem.data.take(rows), units)


def condense(problem: Problem) -> Problem | None:
    """A Normal linear model on its sufficient statistics, which is right for the total log loss alone.

    The rows become those of R, where QR is the design matrix with the response beside it. They have the same sum
    of squared residuals at any coefficients, and are weighted to count for as many observations.
    """
    linear = Linear.of(problem.model)
    if linear is None or not linear.is_least_squares:
        return None
    if linear.is_rounded:  # QR would lose the digits that tell the responses apart.
        return None
    size = len(linear.x) + 1
    if linear.groups or problem.conjugate or len(problem.index) <= size:
        return None

    x, weights = np.asarray(linear.x), problem.units.loss_weights
    y = np.asarray(linear.y) - (0 if linear.offset is None else np.asarray(linear.offset))
    root, step = np.zeros((0, size)), max(_ROWS_AT_ONCE, 4 * size)
    for start in range(0, y.size, step):
        rows = slice(start, start + step)
        block = np.vstack([x[:, rows], y[rows]]) * np.sqrt(weights[rows])
        root = np.asarray(np.linalg.qr(np.vstack([root, block.T]), mode="r"))
    share = weights.sum() / size
    *columns, response = root.T / np.sqrt(share)

    problem = widen_priors(problem, "mean")  # That needs the table's own rows.
    linear = Linear.of(problem.model)
    assert linear is not None
    linear = replace(linear, x=np.reshape(columns, (-1, size)), y=response, offset=None)
    units = Units(pd.RangeIndex(size), np.ones(size), np.full(size, share))
    return _replace_rows(problem, linear, Data((np.array(response),), {}), units)


def with_rows_of(stand_in: CompiledModel, original: CompiledModel) -> CompiledModel:
    """A stand-in's model, with the priors that it was fitted under, on the rows of the original."""
    fitted, rows = Linear.of(stand_in), Linear.of(original)
    if fitted is None or rows is None:
        return stand_in
    pairs = zip(fitted.groups, rows.groups, strict=True)
    groups = tuple(replace(group, codes=source.codes, z=source.z) for group, source in pairs)
    by_row = {name: getattr(rows, name) for name in _ROW_ARRAYS}
    return replace(stand_in, function=replace(fitted, **by_row, groups=groups))


def _replace_rows(problem: Problem, linear: Linear, data: Data, units: Units) -> Problem:
    return replace(problem, model=replace(problem.model, function=on_device(linear)), data=data, units=units)


def sampled_rows(problem: Problem, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A fixed random sample and the first rows of each level, with how many copies of each row to take."""
    drawn, present = scales.representatives(problem.frequency, most), np.flatnonzero(problem.frequency)
    codes = [np.asarray(grouping.codes)[present] for grouping in problem.data.groupings.values()]
    of_levels = [present[first_rows(levels, ROWS_A_LEVEL)] for levels in codes]
    rows = np.unique(np.concatenate([drawn, *of_levels]))
    return rows, np.maximum(np.bincount(np.searchsorted(rows, drawn), minlength=rows.size), 1)


def with_rows(model: CompiledModel, *arrays: ArrayLike | Known | None) -> CompiledModel:
    """A regression without group terms, on the rows with these arrays: x, y, offset and known."""
    linear = Linear.of(model)
    assert linear is not None
    return replace(model, function=replace(linear, **dict(zip(_ROW_ARRAYS, arrays, strict=True))))


def select_rows(model: CompiledModel, rows: np.ndarray) -> CompiledModel:
    """A regression on some of its rows, for use outside compiled code."""
    linear = Linear.of(model)
    assert linear is not None
    return replace(model, function=_on_host(linear).on_rows(rows))


def _on_host(linear: Linear) -> Linear:
    """The regression with NumPy's arrays in place of JAX's, so that indexing them compiles nothing."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, linear)
