"""The compiled part of a regression: from unconstrained blocks to priors, values and rows.

Coordinates are centred on the robust sketch and scaled by it. So 0 is a robust start, and the engines
see the same problem whatever the units of the columns.
"""

import math
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from postbayes._models.compiled import Blocks, CompiledModel, Site, State
from postbayes._models.regression import families
from postbayes._models.regression.groups import Group
from postbayes._models.regression.scalars import Scalar

DEFAULT_DF = 4
"""Default priors on coefficients are Student-t, whose tails give way when the data disagree."""


class Conjugate(eqx.Module):
    """The coefficients' Normal prior given sigma, with `whiten` the inverse Cholesky factor of its covariance."""

    mean: Array
    whiten: Array

    def log_prob(self, coefficients: Array, sigma: Array) -> Array:
        white = self.whiten @ (coefficients - self.mean) / sigma
        return (
            jnp.log(jnp.diag(self.whiten) / sigma).sum()
            - (white @ white + white.size * math.log(2 * math.pi)) / 2
        )


class Coefficients(eqx.Module):
    """The coefficients. Arrays have a row for each column, and for a categorical response a further axis.

    Attributes:
        origin: The coefficients of `Linear.x` at 0.
        step: How far a unit of the unconstrained block moves them.
        centre: The columns' centres.
        scale: The columns' scales.
        basis: Maps coefficients of `Linear.x` to those of the standardised columns; None if they are the same.
        location: The centre of each default prior, on the standardised columns.
        width: Its scale.
        is_default: 1 where the default prior applies.
        normal: The mean and precision of each Normal prior of the user's, and zeros elsewhere.
        given: The user's other priors on the whole real line, by row.
        bounded: The user's priors on part of it, by row.
    """

    origin: Array
    step: Array
    centre: Array
    scale: Array
    basis: Array | None
    location: Array
    width: Array
    is_default: Array
    normal: tuple[Array, Array] | None
    given: dict[int, Any]
    bounded: dict[int, Scalar]

    def __call__(self, free: Array) -> tuple[Array, Array, Array, Array]:
        """The coefficients of `Linear.x`, the user's, the log prior and the log Jacobian."""
        working = self.origin + self.step * free
        log_jacobian = jnp.zeros(())
        for row in sorted(self.bounded, reverse=True):  # An intercept needs the slopes, so it comes last.
            value, change = self.bounded[row](free[row])
            shift = 0 if row else (self.centre / self.scale * working).sum(axis=0)
            stretch = 1.0 if self.basis is None else self.basis[row, row]
            working = working.at[row].set((value * self.scale[row] + shift) / stretch)
            log_jacobian += change.sum()
        standard = working if self.basis is None else self.basis @ working
        users = standard / self.scale
        users = users - (jnp.arange(len(users)) == 0).reshape(self.centre.shape) * (self.centre * users).sum(
            axis=0
        )
        ratio = (standard - self.location) / self.width
        log_prior = -(DEFAULT_DF + 1) / 2 * jnp.sum(self.is_default * jnp.log1p(ratio**2 / DEFAULT_DF))
        if self.normal is not None:
            mean, precision = self.normal
            constant = jnp.log(jnp.where(precision > 0, precision / (2 * math.pi), 1))
            log_prior += jnp.sum(constant - precision * (users - mean) ** 2) / 2
        for row, prior in [*self.given.items(), *((row, each.prior) for row, each in self.bounded.items())]:
            log_prior += prior.log_prob(users[row]).sum()
        return working, users, log_prior, log_jacobian

    def change(self, free: Array, working: Array) -> Array:
        """`working - origin`, with the digits that adding the origin lost."""
        found = self.step * free
        for row in self.bounded:
            found = found.at[row].set(working[row] - self.origin[row])
        return found


class RoundedSite(Site):
    """Rows whose distribution's location lacks this `remainder`, which rounding took from it."""

    remainder: Array | float = 0.0


class Linear(eqx.Module):
    """A regression on its rows.

    Attributes:
        is_rounded: Whether the fitted values are so large beside the noise that their rounding matters.
    """

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    x: Array
    y: Array
    offset: Array | None
    trials: Array | None
    coefficients: Coefficients
    conjugate: Conjugate | None
    extras: dict[str, Scalar]
    groups: tuple[Group, ...]
    is_rounded: bool = eqx.field(static=True)

    @classmethod
    def of(cls, model: CompiledModel) -> Self | None:
        """The arrays of a compiled model, for the shortcuts that work on them. None unless it is a regression."""
        return model.function if isinstance(model.function, cls) else None

    def on_rows(self, rows: Array) -> Self:
        """The same regression on some of its rows."""
        by_row = jax.tree.map(
            lambda leaf: leaf[rows], {"y": self.y, "offset": self.offset, "trials": self.trials}
        )
        groups = tuple(replace(group, codes=group.codes[rows], z=group.z[:, rows]) for group in self.groups)
        return replace(self, x=self.x[:, rows], groups=groups, **by_row)

    def __call__(self, blocks: Blocks) -> State:
        working, users, log_prior, log_jacobian = self.coefficients(blocks["coefficients"])
        state = State(
            {"coefficients": log_prior}, {"coefficients": log_jacobian}, {"coefficients": users}, ()
        )
        for name, extra in self.extras.items():
            state.values[name], state.log_jacobians[name] = extra(blocks[name])
            state.log_priors[name] = extra.prior.log_prob(state.values[name])
        if self.conjugate is not None:
            state.log_priors["coefficients"] += self.conjugate.log_prob(users, state.values["sigma"])

        # With the coefficients on the left, a batch of them gives a product whose rows are contiguous.
        eta = (working.T @ self.x).T
        if self.offset is not None:
            eta = eta + self.offset
        moved = working - self.coefficients.origin
        noise = state.values["sigma"] / self.extras["sigma"].start if "sigma" in self.extras else 1.0
        effects = [
            group(f"group{index}", blocks, state, moved, noise) for index, group in enumerate(self.groups)
        ]
        eta = sum(effects, eta)
        rows = families.distribution(self.family, self.link, eta, state.values, self.trials)
        if not self.is_rounded:
            return state._replace(sites=(Site(rows, self.y),))

        # η = start + change, where the start is a constant and the change is small enough to keep its digits.
        start = self.coefficients.origin @ self.x + (0 if self.offset is None else self.offset)
        change = self.coefficients.change(blocks["coefficients"], working) @ self.x
        site = RoundedSite(rows, self.y)
        site.remainder = (start - eta) + sum(effects, change)
        return state._replace(sites=(site,))
