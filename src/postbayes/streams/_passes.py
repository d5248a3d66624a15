"""The forward and backward passes over whole series."""

from dataclasses import replace

import numpy as np

from postbayes._errors import FitError
from postbayes.streams._algebra import SMALL
from postbayes.streams._loop import run
from postbayes.streams._recursions import Filter, Smoother, State

Found = dict[str, np.ndarray]


def forwards(
    model: Filter,
    state: State,
    y: np.ndarray,
    gaps: np.ndarray | None = None,
    marks: np.ndarray | None = None,
) -> tuple[State, Found]:
    """Filter the rows of y."""
    gaps = np.ones(len(y)) if gaps is None else gaps
    marks = np.zeros(len(y), np.int8) if marks is None else marks
    cost = (state.mean.shape[-1] + y.shape[1]) * (state.mean.size + y.shape[1]) * 4
    state, found = run(model, state, (y, gaps, marks), cost=cost, is_plain=model.is_plain, label="Filtering")
    require_finite(found["mean"], found["cov"])
    return state, found


def both_ways(
    model: Filter, y: np.ndarray, gaps: np.ndarray | None = None, marks: np.ndarray | None = None
) -> tuple[State, Found]:
    """Filter, then smooth with the weights held fixed."""
    state, found = forwards(replace(model, for_smoother=True), model.start, y, gaps, marks)
    rows = {name: found.pop(name)[::-1] for name in ("mean", "cov", "prior_mean", "prior_cov", "cross")}
    nothing = np.zeros_like(rows["mean"][0]), np.zeros_like(rows["cov"][0])
    cost, is_plain = 8 * nothing[1].size, len(nothing[0]) <= SMALL
    smoothed = run(Smoother(), nothing, rows, cost=cost, is_plain=is_plain, label="Smoothing")[1]
    return state, found | {name: each[::-1] for name, each in smoothed.items()}


def require_finite(mean: np.ndarray, cov: np.ndarray, first: int = 0) -> None:
    """Refuse a state that has overflowed. No observation can cause that, but a model can."""
    if not np.isfinite(mean.sum() + cov.sum()):
        step = first + int(np.argmin(np.isfinite(mean).all(axis=1) & np.isfinite(cov).all(axis=(1, 2))))
        raise FitError(
            f"The state is not finite at step {step}, counting from 0. Either F makes a part of it grow that "
            "the data do not hold in check, or a function F or H has no value or no derivative there."
        )
