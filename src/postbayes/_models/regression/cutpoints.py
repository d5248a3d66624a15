"""An ordinal regression's cutpoints: their coordinates, their prior and their names.

The design keeps its intercept, which is minus the *middle* cutpoint: the one that divides the rows most evenly. The
others are measured from that one, as *offsets*. Users see only the cutpoints: the offsets less the intercept.

The gap across a rare level is ill determined, so no other cutpoint is made to depend on it. On each side, the inner
half of the gaps form a *run*, then half of the rest, and so on. A run's length is the softplus of a coordinate, which
grows as the coefficients do under separation. It is cut in two at a logit share, and so on down to single gaps.
"""

from itertools import pairwise
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._data.formulas import FittedFormula
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._models.compiled import State, element_names, in_user_units
from postbayes._models.distributions.special import softplus
from postbayes._models.regression.families.base import Prior
from postbayes._models.regression.linear import Constrained


class Offsets(Constrained):
    """The offsets, as a function of coordinates z less their start. Each cutpoint but the middle one has a coordinate.

    The log gaps are runs @ log softplus(z) + inner @ log sigmoid(z) + outer @ log sigmoid(−z).

    Attributes:
        is_below: 1 for each gap that lies below the middle cutpoint, and 0 for the others.
        runs: Shaped (gaps, coordinates), with 1 where the coordinate is the length of the gap's run.
        inner: Likewise where it is a share, and the gap lies in the piece that is nearer to the middle.
        outer: Likewise for the other piece.
        is_default: Whether `prior` is that of each log gap. If not, it is the user's, on the cutpoints themselves.
    """

    is_below: np.ndarray
    runs: np.ndarray
    inner: np.ndarray
    outer: np.ndarray
    is_default: bool = eqx.field(static=True)

    @classmethod
    def starting_at(cls, offsets: np.ndarray, prior: Prior, *, is_default: bool) -> Self:
        """The parameter that has these offsets at 0."""
        gaps, is_below = np.diff(offsets), offsets[:-1] < 0
        start, (runs, inner, outer) = np.zeros(gaps.size), np.zeros((3, gaps.size, gaps.size))

        # A piece lists its gaps from the middle outwards, and has the coordinate of the cutpoint at its outer end.
        def split(piece: np.ndarray) -> None:
            if piece.size > 1:
                near, far = np.array_split(piece, 2)
                inner[near, near[-1]] = outer[far, near[-1]] = 1
                start[near[-1]] = np.log(gaps[near].sum() / gaps[far].sum())
                split(near)
                split(far)

        for side in (np.flatnonzero(is_below)[::-1], np.flatnonzero(~is_below)):
            rest = side
            while rest.size:
                run, rest = np.array_split(rest, 2)
                length = gaps[run].sum()
                runs[run, run[-1]], start[run[-1]] = 1, length + np.log(-np.expm1(-length))
                split(run)
        return cls(prior, start, 1.0 * is_below, runs, inner, outer, is_default)

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        log_gaps, log_jacobian = self._log_gaps(coordinates)
        gaps = jnp.exp(log_gaps)
        return jnp.append(0.0, jnp.cumsum(gaps)) - gaps @ self.is_below, log_jacobian + log_gaps.sum()

    def _log_gaps(self, coordinates: Array) -> tuple[Array, Array]:
        """The log gaps, and the log Jacobian of the map to them, to which the shares add nothing."""
        z = coordinates + self.shift
        log_length, log_share = jnp.log(softplus(z)), -softplus(-z)
        log_gaps = self.runs @ log_length + self.inner @ log_share + self.outer @ (log_share - z)
        return jnp.asarray(log_gaps), jnp.diag(self.runs) @ (log_share - log_length)

    def add_to(self, state: State, name: str, coordinates: Array) -> None:
        state.values[name], state.log_jacobians[name] = self(coordinates)
        cutpoints = state.values[name] - state.values["coefficients"][0]
        state.values[in_user_units(name)] = jnp.where(self.is_below, cutpoints[:-1], cutpoints[1:])
        if self.is_default:
            log_gaps, state.log_jacobians[name] = self._log_gaps(coordinates)
            state.log_priors[name] = jnp.sum(self.prior.log_prob(log_gaps))
        else:
            state.log_priors[name] = jnp.sum(self.prior.log_prob(cutpoints))


def labels(levels: tuple[str, ...]) -> tuple[str, ...]:
    """Labels such as `low|medium`."""
    return tuple(f"{lower}|{higher}" for lower, higher in pairwise(levels))


def coordinate_names(offsets: Offsets, levels: tuple[str, ...]) -> tuple[str, list[str]]:
    """The name of the middle cutpoint, and those of the others in turn."""
    names = element_names("cutpoints", (len(levels) - 1,), (labels(levels),))
    return names.pop(int(offsets.is_below.sum())), names


def check_design(design: FittedFormula, y: pd.Series, levels: tuple[str, ...], record: Record) -> None:
    """Refuse a formula without an intercept, and tell of the levels that were declared and that no row has."""
    if not (design.intercept or design.absorbed):
        raise ModelError(
            f'The cutpoints take the place of the intercept, so "{design.formula}" cannot leave it out. Remove its '
            '"0 +" or "- 1". The results will show no intercept.'
        )
    declared = y.cat.categories if isinstance(y.dtype, pd.CategoricalDtype) else ()
    empty = [level for level in declared if level not in levels]
    if empty:
        record.note(
            f'No row has "{design.response}" equal to {listing(empty)}, so the model leaves that out, and never '
            "predicts it."
        )
