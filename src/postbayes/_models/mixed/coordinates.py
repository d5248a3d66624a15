"""The parameters that remain once the effects are integrated out, with their prior.

Their vector φ is the regression's own without the effects: the coefficients first, and then the *variance parameters*,
which are the family's own and each term's sds and correlations.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.mixed import small
from postbayes._models.problem import Parameters, Problem
from postbayes._models.regression.families import part_multipliers
from postbayes._models.regression.linear import Linear

_BLOCK = 512

SMOOTHS = "smooths"
"""The key of the log prior that the penalty of smooths stands for."""

Effects = list[np.ndarray]
"""The effects of each factor, shaped (columns, points, levels)."""


@dataclass(frozen=True)
class Points:
    """Some values of φ, as the likelihood reads them. The points lie along the last axis of every array.

    Attributes:
        coefficients: Those of `Mixed.x`. Unless a prior bounds them, they are the first coordinates of φ.
        extras: The family's own parameters, or the coefficients of their formulas, as `distribution` takes them.
        roots: For each factor, the lower Cholesky factor of its effects' covariance.
        log_prior: That of φ, Jacobian included.
    """

    coefficients: np.ndarray
    extras: dict[str, np.ndarray]
    roots: tuple[np.ndarray, ...]
    log_prior: np.ndarray

    def __len__(self) -> int:
        return self.log_prior.size

    def __getitem__(self, which: slice | np.ndarray) -> Self:
        return replace(
            self,
            coefficients=self.coefficients[:, which],
            extras={name: values[..., which] for name, values in self.extras.items()},
            roots=tuple(root[..., which] for root in self.roots),
            log_prior=self.log_prior[which],
        )


class _WithoutEffects(eqx.Module):
    """A regression's prior. It holds no rows, so tables of any length share its compiled code."""

    linear: Linear

    def __call__(self, blocks: Blocks) -> State:
        state, working = self.linear.fixed_part(blocks)
        coefficients = self.linear.coefficients
        state.values["change"] = (
            coefficients.exact_change(blocks["coefficients"], working) / coefficients.step
        )
        if self.linear.roughness is not None:
            state.log_priors[SMOOTHS] = -self.linear.roughness(blocks["coefficients"])
        for index, group in enumerate(self.linear.groups):
            state.values[f"group{index}.root"] = group.covariance_root(f"group{index}", blocks, state)
        return state


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The meaning of φ.

    Attributes:
        linear: The regression, with its effects.
        model: Its prior on φ.
        parameters: Its names.
        positions: Where φ lies in its whole vector.
        terms: For each factor, the positions of its group terms in the formula.
    """

    linear: Linear
    model: CompiledModel
    parameters: Parameters
    positions: np.ndarray
    terms: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, problem: Problem, linear: Linear, terms: Sequence[Sequence[int]]) -> Self:
        """The coordinates of a regression whose group terms are gathered into factors in this way."""
        by_row = dict.fromkeys(("codes", "z", "information", "pull", "overlap"))
        groups = tuple(replace(group, **by_row) for group in linear.groups)
        bare = replace(linear, groups=groups, **dict.fromkeys(("x", "y", "offset", "known")))
        layout = tuple(block for block in problem.model.layout if block[0] not in problem.latent.blocks)
        blocks = problem.model.split(np.arange(problem.model.size))
        positions = np.concatenate([blocks[name].ravel() for name, _ in layout])
        model = CompiledModel(_WithoutEffects(bare), layout)
        return cls(linear, model, problem.parameters, positions, tuple(map(tuple, terms)))

    @property
    def size(self) -> int:
        """The length of φ."""
        return self.positions.size

    @property
    def coefficient_count(self) -> int:
        """How many coefficients there are."""
        return len(self.linear.x)

    @cached_property
    def names(self) -> np.ndarray:
        """The user's name for each coordinate."""
        return np.array([self.parameters.coordinates[position] for position in self.positions], dtype=object)

    def values(self, phi: np.ndarray) -> Blocks:
        """The model's values at each row of `phi`, and its log prior."""
        return in_blocks(lambda block: _values(self.model, block), phi, _BLOCK)

    def at(self, phi: np.ndarray) -> Points:
        """The points that the rows of `phi` stand for."""
        values = {name: np.moveaxis(array, 0, -1) for name, array in self.values(phi).items()}
        roots = []
        for terms in self.terms:
            root = np.zeros((sum(self._sizes(terms)),) * 2 + (len(phi),))
            for term, columns in zip(terms, self._columns(terms), strict=True):
                root[columns, columns] = values[f"group{term}.root"]
            roots.append(root)
        extras = {
            name: values[name] for name in (*self.linear.extras, *map(part_multipliers, self.linear.parts))
        }
        return Points(np.ascontiguousarray(values["change"]), extras, tuple(roots), values["log prior"])

    def named(self, phi: np.ndarray, effects: Effects | None = None) -> dict[str, np.ndarray]:
        """The draws under the user's names. The effects are not copied."""
        values = self.values(phi)
        if effects is not None:
            values |= {
                f"group{term}.effects": np.moveaxis(own, 0, -1) for term, own in self._by_term(effects)
            }
        return {name: np.ascontiguousarray(array) for name, array in self.parameters.name(values).items()}

    def joint(self, phi: np.ndarray, effects: Effects) -> np.ndarray:
        """The regression's whole vector for each of these draws. This undoes the whitening of `linear.Group`."""
        width = self.size + sum(own[:, 0].size for own in effects)
        whole, size = np.empty((len(phi), width)), max(16, 2**20 // width)
        for start in range(0, len(phi), size):  # Several arrays as large as a block are made on the way.
            block = slice(start, start + size)
            whole[block] = self._joint_block(phi[block], [own[:, block] for own in effects])
        return whole

    def _joint_block(self, phi: np.ndarray, effects: Effects) -> np.ndarray:
        linear, values = self.linear, self.values(phi)
        change = values["change"] * np.asarray(linear.coefficients.step)
        noise = 1.0
        if "sigma" in linear.extras:
            noise = values["sigma"] / self.values(np.zeros((1, self.size)))["sigma"]
        blocks = self.model.split(np.arange(self.size))
        parts = [phi[:, blocks[name].ravel()] for name in blocks if not name.startswith("group")]
        for term, own in sorted(self._by_term(effects), key=lambda pair: pair[0]):
            group, key = linear.groups[term], f"group{term}"
            root = np.moveaxis(values[f"{key}.root"], 0, -1)
            scaled = root / noise
            precision = np.einsum("ain,abg,bjn->ijng", scaled, group.information, scaled, optimize=True)
            factor = small.cholesky(precision + np.eye(len(root))[..., None, None])
            pull = np.asarray(group.pull)[:, None] - change @ np.asarray(group.overlap).swapaxes(0, 1)
            forward = small.solve_lower(factor, np.einsum("ain,ang->ing", scaled / noise, pull))
            white = small.times(factor.swapaxes(0, 1), small.solve_lower(root[..., None], own)) - forward
            parts += [phi[:, blocks[name]] for name in (f"{key}.sd", f"{key}.cor") if name in blocks]
            parts.append(np.moveaxis(white, 0, -1).reshape(len(phi), -1))
        return np.hstack(parts)

    def effects_of(self, values: Blocks) -> Effects:
        """The effects among the whole model's `State.values`, which have draws first."""
        by_factor = [[values[f"group{term}.effects"] for term in terms] for terms in self.terms]
        return [np.moveaxis(np.concatenate(parts, axis=-1), -1, 0) for parts in by_factor]

    def share_term(self, factor: int) -> np.ndarray:
        """Whether each pair of this factor's columns comes from one group term."""
        terms = np.repeat(self.terms[factor], self._sizes(self.terms[factor]))
        return terms[:, None] == terms

    def _by_term(self, effects: Effects) -> list[tuple[int, np.ndarray]]:
        return [
            (term, own[columns])
            for terms, own in zip(self.terms, effects, strict=True)
            for term, columns in zip(terms, self._columns(terms), strict=True)
        ]

    def _sizes(self, terms: Sequence[int]) -> list[int]:
        return [len(self.linear.groups[term].sds) for term in terms]

    def _columns(self, terms: Sequence[int]) -> list[slice]:
        """Which of its factor's columns each term has."""
        ends = np.cumsum(self._sizes(terms)).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


@compiled
def _values(model: CompiledModel, phi: Array) -> Blocks:
    def at_point(point: Array) -> Blocks:
        state = model(point)
        return state.values | {"log prior": sum([*state.log_priors.values(), *state.log_jacobians.values()])}

    return jax.vmap(at_point)(phi)
