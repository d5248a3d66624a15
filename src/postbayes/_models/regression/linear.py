"""The compiled part of a regression: from unconstrained blocks to priors, values and rows.

Coordinates are centred on the robust sketch and scaled by it. So 0 is a robust start, and the engines
see the same problem whatever the units of the columns.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from postbayes._models.problem import Blocks, Site, State
from postbayes._models.regression import families

DEFAULT_DF = 4
"""Default priors on coefficients are Student-t, whose tails give way when the data disagree."""


class Flat(eqx.Module):
    """A constant density on the positive numbers."""

    support = constraints.positive

    def log_prob(self, value: Array) -> Array:
        return jnp.zeros_like(value)


class InverseGammaVariance(eqx.Module):
    """The prior on a scale whose square is InverseGamma(a, b)."""

    a: float
    b: float
    support = constraints.positive

    def log_prob(self, value: Array) -> Array:
        constant = math.log(2) + self.a * jnp.log(self.b) - gammaln(self.a)
        return constant - (2 * self.a + 1) * jnp.log(value) - self.b / value**2


class Scalar(eqx.Module):
    """One parameter with a prior of its own, reached from the real line, on which 0 maps to its start."""

    prior: Any
    shift: float

    def __call__(self, free: Array) -> tuple[Array, Array]:
        """The value, and the log Jacobian of the map to it."""
        transform = biject_to(self.prior.support)
        value = transform(free + self.shift)
        return value, transform.log_abs_det_jacobian(free + self.shift, value)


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
        origin: The coefficients of the standardised columns at 0.
        step: How far a unit of the unconstrained block moves them.
        centre: The columns' centres.
        scale: The columns' scales.
        location: The centre of each default prior, on the standardised columns.
        width: Its scale.
        is_default: 1 where the default prior applies.
        given: The user's priors on the whole real line, by row.
        bounded: The user's priors on part of it, by row.
    """

    origin: Array
    step: Array
    centre: Array
    scale: Array
    location: Array
    width: Array
    is_default: Array
    given: dict[int, Any]
    bounded: dict[int, Scalar]

    def __call__(self, free: Array) -> tuple[Array, Array, Array, Array]:
        """The standardised coefficients, the user's, the log prior and the log Jacobian."""
        standard = self.origin + self.step * free
        log_jacobian = jnp.zeros(())
        for row in sorted(self.bounded, reverse=True):  # An intercept needs the slopes, so it comes last.
            value, change = self.bounded[row](free[row])
            shift = 0 if row else (self.centre / self.scale * standard).sum(axis=0)
            standard = standard.at[row].set(value * self.scale[row] + shift)
            log_jacobian += change.sum()
        users = standard / self.scale
        users = users - (jnp.arange(len(users)) == 0).reshape(self.centre.shape) * (self.centre * users).sum(
            axis=0
        )
        ratio = (standard - self.location) / self.width
        log_prior = -(DEFAULT_DF + 1) / 2 * jnp.sum(self.is_default * jnp.log1p(ratio**2 / DEFAULT_DF))
        for row, prior in [*self.given.items(), *((row, each.prior) for row, each in self.bounded.items())]:
            log_prior += prior.log_prob(users[row]).sum()
        return standard, users, log_prior, log_jacobian


class Group(eqx.Module):
    """One group term: Normal effects by level, with an sd for each column and perhaps correlations.

    An effect that its rows pin down mixes best when sampled as itself, and one left to its prior when
    sampled in units of its sd. `centring` places each between the two, which leaves the model unchanged.

    Attributes:
        codes: Each row's level.
        z: Each row's columns.
        sds: One for each column.
        concentration: That of the LKJ prior, or None for independent columns.
        origin: The effects at 0, in units of the starting sds.
        centring: From 0 (in units of the sd) to 1 (as itself), for each effect.
    """

    codes: Array
    z: Array
    sds: tuple[Scalar, ...]
    concentration: float | None
    origin: Array
    centring: Array

    def __call__(self, key: str, blocks: Blocks, state: State) -> Array:
        """Add this term's parts to the state, and return its share of the linear predictor."""
        free = blocks[f"{key}.sd"]
        sd, change = map(jnp.stack, zip(*(each(free[i]) for i, each in enumerate(self.sds)), strict=True))
        state.log_priors[f"{key}.sd"] = sum(each.prior.log_prob(sd[i]) for i, each in enumerate(self.sds))
        state.log_jacobians[f"{key}.sd"] = change.sum()
        state.values[f"{key}.sd"] = sd

        log_stretch = -self.centring * jnp.log(sd / jnp.stack([each(jnp.zeros(()))[0] for each in self.sds]))
        white = (self.origin + blocks[f"{key}.effects"]) * jnp.exp(log_stretch)
        state.log_priors[f"{key}.effects"] = -jnp.sum(white**2) / 2
        state.log_jacobians[f"{key}.effects"] = log_stretch.sum()
        if self.concentration is not None:
            factor, log_prior, log_jacobian = _correlation_factor(
                blocks[f"{key}.cor"], len(sd), self.concentration
            )
            state.log_priors[f"{key}.cor"], state.log_jacobians[f"{key}.cor"] = log_prior, log_jacobian
            state.values[f"{key}.cor"] = factor @ factor.T
            white = jnp.sum(white[:, None, :] * factor, axis=2)
        effects = state.values[f"{key}.effects"] = white * sd
        return jnp.sum(self.z * effects[self.codes], axis=1)


def _correlation_factor(free: Array, size: int, concentration: float) -> tuple[Array, Array, Array]:
    """A correlation matrix's Cholesky factor from its partial correlations, which LKJ makes independent Betas."""
    rows, log_prior, log_jacobian, position = [], jnp.zeros(()), jnp.zeros(()), 0
    for row in range(size):
        entries, left = [], jnp.ones(())
        for column in range(row):
            log_rest = 2 * (math.log(2) - jnp.logaddexp(free[position], -free[position]))
            log_prior += (concentration - 1) * log_rest
            log_jacobian += (size - column) / 2 * log_rest
            entries.append(left * jnp.tanh(free[position]))
            left, position = left * jnp.exp(log_rest / 2), position + 1
        rows.append(jnp.stack([*entries, left, *[jnp.zeros(())] * (size - row - 1)]))
    return jnp.stack(rows), log_prior, log_jacobian


class Linear(eqx.Module):
    """A regression on its rows."""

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

    def __call__(self, blocks: Blocks) -> State:
        standard, users, log_prior, log_jacobian = self.coefficients(blocks["coefficients"])
        state = State(
            {"coefficients": log_prior}, {"coefficients": log_jacobian}, {"coefficients": users}, ()
        )
        for name, extra in self.extras.items():
            state.values[name], state.log_jacobians[name] = extra(blocks[name])
            state.log_priors[name] = extra.prior.log_prob(state.values[name])
        if self.conjugate is not None:
            state.log_priors["coefficients"] += self.conjugate.log_prob(users, state.values["sigma"])

        # With the coefficients on the left, a batch of them gives a product whose rows are contiguous.
        eta = (standard.T @ self.x).T
        if self.offset is not None:
            eta = eta + self.offset
        for index, group in enumerate(self.groups):
            eta = eta + group(f"group{index}", blocks, state)
        rows = families.distribution(self.family, self.link, eta, state.values, self.trials)
        return state._replace(sites=(Site(rows, self.y),))
