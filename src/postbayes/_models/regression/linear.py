"""The compiled part of a regression, from unconstrained blocks to priors, values and rows; and its parameters' names.

Coordinates are centred on the rough fit and scaled by it. So 0 is a robust start, and the engines see the same
problem whatever the units of the columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import biject_to

from postbayes._data.formulas import FittedFormula, GroupTerm, Known, SmoothTerm
from postbayes._models.compiled import Blocks, CompiledModel, Site, State
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES, distribution, part_block, part_multipliers
from postbayes._models.regression.families.base import Prior
from postbayes._models.regression.families.links import CanonicalLink
from postbayes._models.regression.smooths import Roughness

DEFAULT_DF = 4
"""Default priors on coefficients are Student-t, whose tails give way when the data disagree."""

MIDDLE_CUTPOINT = "middle cutpoint"
"""What an ordinal regression's intercept is called where its prior is listed. It has no draws of its own."""


class Constrained(eqx.Module):
    """A parameter that lies in the support of its prior. Its coordinates are shifted so that 0 maps to its start."""

    prior: Prior
    shift: float | np.ndarray

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        """The value, and the log Jacobian of the map to it."""
        transform = biject_to(self.prior.support)
        value = transform(coordinates + self.shift)
        return value, jnp.sum(transform.log_abs_det_jacobian(coordinates + self.shift, value))

    def add_to(self, state: State, name: str, coordinates: Array) -> None:
        """Add the value, its log prior and its log Jacobian to a state."""
        state.values[name], state.log_jacobians[name] = self(coordinates)
        state.log_priors[name] = jnp.sum(self.prior.log_prob(state.values[name]))

    @property
    def start(self) -> Array:
        """The value at 0."""
        return self(jnp.zeros(()))[0]


class Conjugate(eqx.Module):
    """The coefficients' Normal prior given sigma, with `whiten` the inverse Cholesky factor of its covariance."""

    mean: Array
    whiten: Array

    def log_prob(self, coefficients: Array, sigma: Array) -> Array:
        white = self.whiten @ (coefficients - self.mean) / sigma
        log_determinant = jnp.log(jnp.diag(self.whiten) / sigma).sum()
        return log_determinant - (white @ white + white.size * math.log(2 * math.pi)) / 2


class Coefficients(eqx.Module):
    """The coefficients. Arrays have a row for each column, and for a categorical response a further axis.

    They take three forms: *working* ones multiply `Linear.x`, *standard* ones the centred and scaled columns, and
    *reported* ones the user's columns.

    Attributes:
        origin: The working coefficients at 0.
        step: How far a unit of the unconstrained block moves them.
        centre: The columns' centres.
        scale: The columns' scales.
        basis: Maps working coefficients to standard ones; None if they are the same.
        location: The centre of each default prior, which is on a standard coefficient.
        width: Its scale.
        is_default: 1 where the default prior applies.
        normal: The mean and precision of each Normal prior of the user's, and zeros elsewhere.
        unbounded: The user's other priors on the whole real line, by row.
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
    unbounded: dict[int, Prior]
    bounded: dict[int, Constrained]

    def __call__(self, coordinates: Array) -> tuple[Array, Array, Array, Array]:
        """The working coefficients, the reported ones, the log prior and the log Jacobian."""
        working = self.origin + self.step * coordinates
        log_jacobian = jnp.zeros(())
        for row in sorted(self.bounded, reverse=True):  # An intercept needs the slopes, so it comes last.
            value, row_log_jacobian = self.bounded[row](coordinates[row])
            shift = 0 if row else (self.centre / self.scale * working).sum(axis=0)
            stretch = 1.0 if self.basis is None else self.basis[row, row]
            working = working.at[row].set((value * self.scale[row] + shift) / stretch)
            log_jacobian += row_log_jacobian
        standard = working if self.basis is None else self.basis @ working
        unscaled = standard / self.scale
        is_first = (jnp.arange(len(unscaled)) == 0).reshape(self.centre.shape)
        reported = unscaled - is_first * (self.centre * unscaled).sum(axis=0)
        return working, reported, self._log_prior(standard, reported), log_jacobian

    def _log_prior(self, standard: Array, reported: Array) -> Array:
        t = (standard - self.location) / self.width
        log_prior = -(DEFAULT_DF + 1) / 2 * jnp.sum(self.is_default * jnp.log1p(t**2 / DEFAULT_DF))
        if self.normal is not None:
            mean, precision = self.normal
            constant = jnp.log(jnp.where(precision > 0, precision / (2 * math.pi), 1))
            log_prior += jnp.sum(constant - precision * (reported - mean) ** 2) / 2
        bounded_priors = {row: parameter.prior for row, parameter in self.bounded.items()}
        for row, prior in (self.unbounded | bounded_priors).items():
            log_prior += prior.log_prob(reported[row]).sum()
        return log_prior

    def roughness(self, terms: Sequence[SmoothTerm], names: Sequence[str]) -> Roughness | None:
        """The penalty of these smooths, if there are any. `names` are those of all the coefficients."""
        if not terms:
            return None
        basis = np.eye(len(names)) if self.basis is None else np.asarray(self.basis)
        to_reported = basis / np.asarray(self.scale)[:, None]
        return Roughness.of(terms, names, to_reported @ self.origin, to_reported * np.asarray(self.step))

    def exact_change(self, coordinates: Array, working: Array) -> Array:
        """`working - origin`, with the digits that adding the origin lost."""
        change = self.step * coordinates
        for row in self.bounded:
            change = change.at[row].set(working[row] - self.origin[row])
        return change


class Group(eqx.Module):
    """One group term: Normal effects by level, with an sd for each column and perhaps correlations.

    Sampled as themselves, effects form a funnel with their sd when the data are weak; sampled in units of the sd,
    they do when the data are strong. So each level's effects are measured from their conditional mean, in their
    conditional sds, under a fixed quadratic approximation of the rows (after Tan 2021). This is only a change of
    variables: a poor approximation costs speed, never correctness. Arrays by level have that axis last.

    Attributes:
        codes: Each row's level.
        z: The columns, shaped (columns, rows).
        sds: One for each column.
        concentration: That of the LKJ prior, or None for independent columns.
        information: ZᵀWZ: how firmly each level's rows hold its effects.
        pull: ZᵀWr: where they pull them, at the rough fit's coefficients.
        overlap: ZᵀWX: how that pull weakens as the coefficients move.
        extra: A known covariance that is added to each level's, or None.
        centre: The values of the columns at which `sds` and the LKJ prior describe the effects. None for 0.
    """

    codes: Array
    z: Array
    sds: tuple[Constrained, ...]
    concentration: float | None
    information: Array
    pull: Array
    overlap: Array
    extra: Array | None = None
    centre: Array | None = None

    def __call__(self, key: str, blocks: Blocks, state: State, change: Array, noise: Array | float) -> Array:
        """Add this term's parts to the state, and return its share of the linear predictor.

        `change` is how far the coefficients are from the rough fit's, and `noise` the ratio of sigma to its.
        """
        root = self.covariance_root(key, blocks, state)[..., None]
        if self.extra is not None:
            root = jnp.moveaxis(jnp.linalg.cholesky(root[..., 0] @ root[..., 0].T + self.extra.T), 0, -1)

        # The effects are root @ white, where white is a standard Normal under the prior. With S = root / noise,
        # its conditional precision is I + Sᵀ ZᵀWZ S, and that times its mean is Sᵀ (ZᵀWr − ZᵀWX change) / noise.
        scaled = (root / noise).swapaxes(0, 1)
        information = _small_matmul(scaled, _small_matmul(scaled, self.information).swapaxes(0, 1))
        precision = np.eye(len(root))[..., None] + information
        pull = (
            _small_matmul(scaled, self.pull - jnp.sum(change[:, None, None] * self.overlap, axis=0)) / noise
        )
        white, log_jacobian = _conditional_normal(precision, pull, blocks[f"{key}.effects"].T)
        effects = _small_matmul(root, white)
        state.log_priors[f"{key}.effects"] = -jnp.sum(white**2) / 2
        state.log_jacobians[f"{key}.effects"] = log_jacobian
        state.values[f"{key}.effects"] = effects.T
        return sum(
            (self.z[column] * effects[column][self.codes] for column in range(len(root))), jnp.zeros(())
        )

    def covariance_root(self, key: str, blocks: Blocks, state: State) -> Array:
        """The Cholesky factor of the effects' covariance. Its sds and correlations are added to the state."""
        name, size = f"{key}.sd", len(self.sds)
        sds, log_jacobians = zip(*(sd(blocks[name][i]) for i, sd in enumerate(self.sds)), strict=True)
        state.log_priors[name] = sum(
            sd.prior.log_prob(value) for sd, value in zip(self.sds, sds, strict=True)
        )
        state.log_jacobians[name] = sum(log_jacobians)
        state.values[name] = jnp.stack(sds)
        factor = np.eye(size)
        if self.concentration is not None:
            factor, log_prior, log_jacobian = _lkj_factor(blocks[f"{key}.cor"], size, self.concentration)
            state.log_priors[f"{key}.cor"], state.log_jacobians[f"{key}.cor"] = log_prior, log_jacobian
            state.values[f"{key}.cor"] = factor @ factor.T
        root = state.values[name][:, None] * factor
        if self.centre is None:
            return root
        root = root.at[0].add(
            -self.centre @ root
        )  # The intercept at 0 is that at the centre, less the slopes' part.
        covariance = root @ root.T
        state.values[name] = jnp.sqrt(jnp.diag(covariance))
        state.values[f"{key}.cor"] = covariance / jnp.outer(state.values[name], state.values[name])
        return jnp.linalg.cholesky(covariance)


def _small_matmul(matrix: Array, by_level: Array) -> Array:
    """Each level's small matrix, or one for all, times an array's first axis. Written out, it fuses with the rest."""
    column_shape = (len(matrix), *(1,) * (by_level.ndim - 2), -1)
    return sum(
        (matrix[:, i].reshape(column_shape) * by_level[i] for i in range(len(by_level))), jnp.zeros(())
    )


def _conditional_normal(
    precision: Array | np.ndarray, pull: Array, coordinates: Array
) -> tuple[Array, Array]:
    """P⁻¹ pull + L⁻ᵀ coordinates for each level, where P = L Lᵀ, and the log Jacobian of that map."""
    size, columns, forward = len(coordinates), [], []
    for i in range(size):  # The columns of L, and the solution of L forward = pull.
        column = precision[:, i] / jnp.sqrt(precision[i, i])
        forward.append(pull[i] / column[i])
        precision, pull = precision - column[:, None] * column, pull - column * forward[i]
        columns.append(column)
    solution: dict[int, Array] = {}
    for i in reversed(range(size)):  # Lᵀ solution = forward + coordinates.
        known = sum(columns[i][j] * value for j, value in solution.items())
        solution[i] = (forward[i] + coordinates[i] - known) / columns[i][i]
    diagonal = jnp.stack([column[i] for i, column in enumerate(columns)])
    return jnp.stack([solution[i] for i in range(size)]), -jnp.log(diagonal).sum()


def _lkj_factor(coordinates: Array, size: int, concentration: float) -> tuple[Array, Array, Array]:
    """A correlation matrix's Cholesky factor, its log prior and its log Jacobian.

    Each coordinate is the arctanh of a partial correlation r, and LKJ makes those independent Betas.
    """
    rows, log_prior, log_jacobian, position = [], jnp.zeros(()), jnp.zeros(()), 0
    for row in range(size):
        entries, remaining_length = [], jnp.ones(())
        for column in range(row):
            coordinate = coordinates[position]
            log_unexplained = 2 * (math.log(2) - jnp.logaddexp(coordinate, -coordinate))  # log(1 − r²)
            log_prior += (concentration - 1) * log_unexplained
            log_jacobian += (size - column) / 2 * log_unexplained
            entries.append(remaining_length * jnp.tanh(coordinate))
            remaining_length *= jnp.exp(log_unexplained / 2)
            position += 1
        rows.append(jnp.stack([*entries, remaining_length, *[jnp.zeros(())] * (size - row - 1)]))
    return jnp.stack(rows), log_prior, log_jacobian


class RoundedSite(Site):
    """Rows whose distribution's location lacks this `remainder`, which rounding took from it."""

    remainder: Array | float = 0.0


class Linear(eqx.Module):
    """A regression on its rows.

    Attributes:
        x: `Columns.x` transposed, so shaped (columns, rows).
        extras: The family's own parameters, but for those that have a formula.
        parts: The coefficients of each of those formulas, whose standardised columns are in `known`.
        roughness: The penalty of any smooths, at a dispersion of 1. It is no part of the state's log priors.
        is_rounded: Whether the fitted values are so large beside the noise that their rounding matters.
    """

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    x: Array
    y: Array
    offset: Array | None
    known: Known
    coefficients: Coefficients
    conjugate: Conjugate | None
    extras: dict[str, Constrained]
    parts: dict[str, Coefficients]
    groups: tuple[Group, ...]
    roughness: Roughness | None
    is_rounded: bool = eqx.field(static=True)

    @classmethod
    def of(cls, model: CompiledModel) -> Self | None:
        """The arrays of a compiled model, for the shortcuts that work on them. None unless it is a regression."""
        return model.function if isinstance(model.function, cls) else None

    @property
    def is_least_squares(self) -> bool:
        """Whether the response is the linear predictor plus Normal noise of one size."""
        return FAMILIES[self.family].has_normal_noise and self.link == "identity" and self.known.is_empty

    def predictor_moves(self, directions: np.ndarray) -> np.ndarray | None:
        """How far each column of `directions`, a move of the model's vector, moves each row's linear predictor.

        None unless a row has one such predictor, and that is linear in the vector.
        """
        family = FAMILIES[self.family]
        has_one_predictor = (
            not (family.is_multinomial or family.location_extras or family.is_partial)
            and self.known.censoring is None
        )
        if self.groups or self.coefficients.bounded or not has_one_predictor or not len(self.x):
            return None
        # The coefficients come first in the vector.
        return np.asarray(self.x).T @ (directions[: len(self.x)].T * np.asarray(self.coefficients.step)).T

    def on_rows(self, rows: Array | np.ndarray) -> Self:
        """The same regression on some of its rows."""
        by_row = {"y": self.y, "offset": self.offset, "known": self.known}
        groups = tuple(replace(group, codes=group.codes[rows], z=group.z[:, rows]) for group in self.groups)
        return replace(
            self, x=self.x[:, rows], groups=groups, **jax.tree.map(lambda leaf: leaf[..., rows], by_row)
        )

    def fixed_part(self, blocks: Blocks) -> tuple[State, Array]:
        """The state of the coefficients and the family's own parameters, and the working coefficients."""
        working, reported, log_prior, log_jacobian = self.coefficients(blocks["coefficients"])
        state = State(
            {"coefficients": log_prior}, {"coefficients": log_jacobian}, {"coefficients": reported}, ()
        )
        for name, extra in self.extras.items():
            extra.add_to(state, name, blocks[name])
        for name, coefficients in self.parts.items():
            block = part_block(name)
            multipliers, state.values[block], log_prior, log_jacobian = coefficients(blocks[block])
            state.values[part_multipliers(name)] = multipliers
            state.log_priors[block], state.log_jacobians[block] = log_prior, log_jacobian
        if self.conjugate is not None:
            state.log_priors["coefficients"] += self.conjugate.log_prob(reported, state.values["sigma"])
        return state, working

    def __call__(self, blocks: Blocks) -> State:
        state, working = self.fixed_part(blocks)

        # With the coefficients on the left, a batch of them gives a product whose rows are contiguous.
        eta = (working.T @ self.x).T
        if self.offset is not None:
            eta = eta + self.offset
        effects = self._group_effects(blocks, state, working)
        eta = sum(effects, eta)
        rows = distribution(self.family, self.link, eta, state.values, self.known)
        if not self.is_rounded:
            return state._replace(sites=(Site(rows, self.y),))

        # η = start + change, where the start is a constant and the change is small enough to keep its digits.
        start = self.coefficients.origin @ self.x + (0 if self.offset is None else self.offset)
        change = self.coefficients.exact_change(blocks["coefficients"], working) @ self.x
        site = RoundedSite(rows, self.y)
        site.remainder = (start - eta) + sum(effects, change)
        return state._replace(sites=(site,))

    def _group_effects(self, blocks: Blocks, state: State, working: Array) -> list[Array]:
        """Each group term's share of the linear predictor. The terms' parameters are added to the state."""
        if not self.groups:
            return []
        change = working - self.coefficients.origin
        noise = state.values["sigma"] / self.extras["sigma"].start if "sigma" in self.extras else 1.0
        return [
            group(f"group{index}", blocks, state, change, noise) for index, group in enumerate(self.groups)
        ]


@dataclass(frozen=True)
class Canonical:
    """A regression with a canonical link, in NumPy. Its log loss is convex, with derivatives in closed form.

    The linear predictor is `offset + x @ theta`, where `theta` is the unconstrained vector.
    """

    x: np.ndarray
    offset: np.ndarray
    y: np.ndarray
    trials: np.ndarray | float
    link: CanonicalLink

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        """The problem's regression; None if it is of any other kind."""
        linear = Linear.of(problem.model)
        if linear is None or linear.groups or linear.coefficients.bounded or linear.roughness is not None:
            return None
        link = FAMILIES[linear.family].canonical_link
        if link is None or link.name != linear.link:
            return None
        x = np.asarray(linear.x).T
        offset = x @ np.asarray(linear.coefficients.origin)
        if linear.offset is not None:
            offset += np.asarray(linear.offset)
        trials = 1.0 if linear.known.trials is None else np.asarray(linear.known.trials)
        return cls(x * np.asarray(linear.coefficients.step), offset, np.asarray(linear.y), trials, link)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The rows' means, written over `eta`. The log likelihood's derivative in a row's `eta` is y − mean."""
        return self.link.mean(eta, self.trials)

    def variance(self, mean: np.ndarray) -> np.ndarray:
        """The rows' variances, which are minus the log likelihood's second derivatives in `eta`."""
        return self.link.variance(mean, self.trials)


# The names that users see.


def coefficient_names(design: FittedFormula, family: str) -> list[str]:
    """Names such as `Intercept` and `soil[T.sand]`. One that the family uses for a parameter gets backticks."""
    names = [f"`{name}`" if name in FAMILIES[family].extras else name for name in design.names]
    intercept = MIDDLE_CUTPOINT if FAMILIES[family].is_ordinal else "Intercept"
    return [intercept, *names] if design.intercept else names


def part_names(design: FittedFormula, parameter: str) -> list[str]:
    """Names such as `sigma:Intercept` and `sigma:soil[T.sand]`."""
    return [f"{parameter}:{name}" for name in design.parts[parameter]]


def effect_names(term: GroupTerm) -> list[str]:
    """Names such as `Days|Subject`."""
    return [f"{name}|{term.factor}" for name in term.names]


def sd_names(term: GroupTerm) -> list[str]:
    """Names such as `sd(Days|Subject)`."""
    return [f"sd({name})" for name in effect_names(term)]


def correlation_names(term: GroupTerm) -> dict[str, tuple[int, int]]:
    """Names such as `cor(Intercept,Days|Subject)`, each with its place in the matrix."""
    pairs = combinations(range(len(term.names)), 2) if term.correlated else ()
    return {f"cor({term.names[i]},{term.names[j]}|{term.factor})": (i, j) for i, j in pairs}


def name_values(design: FittedFormula, family: str, values: Blocks) -> Blocks:
    """Give the model's values, which may have leading axes, the user's names. Hidden values are left out."""
    named = {}
    if "coefficients" in values:
        for row, name in enumerate(coefficient_names(design, family)):
            position = (..., row, slice(None)) if FAMILIES[family].is_multinomial else (..., row)
            named[name] = values["coefficients"][position]
    named |= {name: values[name] for name in FAMILIES[family].extras if name in values}
    if MIDDLE_CUTPOINT in named:
        named["cutpoints"] = named["cutpoints"] - named.pop(MIDDLE_CUTPOINT)[..., None]
    for parameter in design.parts:
        if part_block(parameter) in values:
            coefficients = values[part_block(parameter)]
            named |= {name: coefficients[..., i] for i, name in enumerate(part_names(design, parameter))}
    effects = {}
    for index, term in enumerate(design.groups):
        key = f"group{index}"
        if f"{key}.sd" in values:
            named |= {name: values[f"{key}.sd"][..., i] for i, name in enumerate(sd_names(term))}
            named |= {
                name: values[f"{key}.cor"][..., i, j] for name, (i, j) in correlation_names(term).items()
            }
        if f"{key}.effects" in values:
            effects |= {name: values[f"{key}.effects"][..., i] for i, name in enumerate(effect_names(term))}
    return named | effects
