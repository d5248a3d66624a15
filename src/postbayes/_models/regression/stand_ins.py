"""Regressions with other rows than the table's, and the same total loss, that are cheaper to fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import on_device
from postbayes._models.problem import Data, Problem
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.widening import widen_priors

_MOST_PADDED = 2**16
"""Beyond so many rows, a second copy of the table costs more than compiling does."""

_BLOCK = 8192


def padded_length(rows: int) -> int:
    """The next of the lengths for which code is compiled: multiples of 32, and then eight to each doubling."""
    step = max(32, 1 << max(0, rows.bit_length() - 4))
    return -(-rows // step) * step


def padded(problem: Problem) -> Problem | None:
    """The problem with masked repeats of its rows added, so that tables of similar length share compiled code."""
    linear, count = Linear.of(problem.model), len(problem.index)
    if linear is None or problem.conjugate or count > _MOST_PADDED or padded_length(count) == count:
        return None
    rows = np.arange(padded_length(count)) % count

    def repeated(values: Any) -> Any:
        return None if values is None else np.asarray(values).take(rows, axis=-1)

    by_row = {name: repeated(getattr(linear, name)) for name in ("x", "y", "offset", "trials")}
    groups = tuple(replace(each, codes=repeated(each.codes), z=repeated(each.z)) for each in linear.groups)
    units = problem.units.take(rows).with_frequency(np.pad(problem.frequency, (0, rows.size - count)))
    return _with(problem, replace(linear, **by_row, groups=groups), problem.data.take(rows), units)


def condensed(problem: Problem) -> Problem | None:
    """A Normal linear model on its sufficient statistics, which is right for the total log loss alone.

    The rows become those of R, where QR is the design matrix with the response beside it. They have the same sum
    of squared residuals at any coefficients, and are weighted to count for as many observations.
    """
    linear = Linear.of(problem.model)
    if linear is None or (linear.family, linear.link) != ("gaussian", "identity"):
        return None
    if linear.is_rounded:  # QR would lose the digits that tell the responses apart.
        return None
    size = len(linear.x) + 1
    if linear.groups or problem.conjugate or problem.units.is_clustered or len(problem.index) <= size:
        return None
    problem = widen_priors(problem, "mean")  # That needs the table's own rows.
    linear: Any = problem.model.function
    x, weights = np.asarray(linear.x), problem.frequency * problem.scale
    y = np.asarray(linear.y) - (0 if linear.offset is None else np.asarray(linear.offset))
    root = np.zeros((0, size))
    for start in range(0, y.size, step := max(_BLOCK, 4 * size)):
        part = slice(start, start + step)
        block = np.vstack([x[:, part], y[part]]) * np.sqrt(weights[part])
        root = np.asarray(np.linalg.qr(np.vstack([root, block.T]), mode="r"))
    share = weights.sum() / size
    *columns, response = root.T / np.sqrt(share)
    linear = replace(linear, x=np.reshape(columns, (-1, size)), y=response, offset=None)
    units = Units(pd.RangeIndex(size), np.ones(size), np.full(size, share))
    return _with(problem, linear, Data((np.array(response),), {}), units)


def on_own_rows(fitted: Any, original: Any) -> Linear:
    """A stand-in's regression, with the priors that it was fitted under, on the rows of the original."""
    by_row = {name: getattr(original, name) for name in ("x", "y", "offset", "trials")}
    pairs = zip(fitted.groups, original.groups, strict=True)
    return replace(
        fitted, **by_row, groups=tuple(replace(group, codes=own.codes, z=own.z) for group, own in pairs)
    )


def _with(problem: Problem, linear: Linear, data: Data, units: Units) -> Problem:
    return replace(problem, model=replace(problem.model, function=on_device(linear)), data=data, units=units)
