"""An ordinal regression's cutpoints: their coordinates, their prior and their names.

The design keeps its intercept, which is minus the *middle* cutpoint: the one that divides the rows most evenly. The
others are measured from that one, as *offsets*, and their coordinates are the logs of the gaps between neighbours. So
the ill-determined gap of a rare end category moves no other cutpoint. Users see only the cutpoints themselves, which
are the offsets less the intercept.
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
from postbayes._models.regression.families.base import Prior
from postbayes._models.regression.linear import Constrained


class Offsets(Constrained):
    """The offsets, as a function of the log gaps less their start.

    Attributes:
        is_below: 1 for each gap that lies below the middle cutpoint, and 0 for the others.
        is_default: Whether `prior` is that of each log gap. If not, it is the user's, on the cutpoints themselves.
    """

    is_below: np.ndarray
    is_default: bool = eqx.field(static=True)

    @classmethod
    def starting_at(cls, offsets: np.ndarray, prior: Prior, *, is_default: bool) -> Self:
        """The parameter that has these offsets at 0."""
        return cls(prior, np.log(np.diff(offsets)), 1.0 * (offsets[:-1] < 0), is_default)

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        log_gaps = coordinates + self.shift
        gaps = jnp.exp(log_gaps)
        return jnp.append(0.0, jnp.cumsum(gaps)) - gaps @ self.is_below, log_gaps.sum()

    def add_to(self, state: State, name: str, coordinates: Array) -> None:
        state.values[name], log_jacobian = self(coordinates)
        cutpoints = state.values[name] - state.values["coefficients"][0]
        state.values[in_user_units(name)] = jnp.where(self.is_below, cutpoints[:-1], cutpoints[1:])
        if self.is_default:
            state.log_priors[name] = jnp.sum(self.prior.log_prob(coordinates + self.shift))
        else:
            state.log_priors[name] = jnp.sum(self.prior.log_prob(cutpoints))
            state.log_jacobians[name] = log_jacobian


def labels(levels: tuple[str, ...]) -> tuple[str, ...]:
    """Labels such as `low|medium`."""
    return tuple(f"{lower}|{higher}" for lower, higher in pairwise(levels))


def coordinate_names(offsets: Offsets, levels: tuple[str, ...]) -> tuple[str, list[str]]:
    """The name of the middle cutpoint, and that of the cutpoint on the outer side of each gap."""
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
