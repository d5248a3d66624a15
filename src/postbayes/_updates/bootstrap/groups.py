"""Bags of whole groups, for a regression with group terms.

Repeating a row makes its noise look like an effect of its group, which inflates the group sds. So whole groups are
drawn, and one that is drawn twice becomes two groups, each with effects of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from postbayes._engines.runtime.compiling import on_device
from postbayes._models import minibatches
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Group, Linear


def terms(problem: Problem) -> tuple[Group, ...]:
    """A formula's group terms. Any other model has none."""
    linear = Linear.of(problem.model)
    return () if linear is None else linear.groups


def outermost(problem: Problem) -> np.ndarray:
    """Each row's level of the factor to resample, which is nested in no other.

    Of crossed factors it is the one with the most levels. That leaves the others' groups large, so that repeated
    rows matter least to them.
    """
    factors = [np.asarray(term.codes) for term in terms(problem)]
    outer = [
        codes
        for codes in factors
        if not any(_is_nested(codes, other) and not _is_nested(other, codes) for other in factors)
    ]
    return max(outer, key=np.max)


@dataclass(frozen=True)
class GroupBags:
    """Makes each bag's problem. All are padded to one shape, so they share compiled code.

    Attributes:
        problem: The regression on all its rows.
        rows: The length of the longest bag.
        levels: The most levels in any bag, for each term whose groups lie within the clusters, by its position.
    """

    problem: Problem
    rows: int
    levels: dict[int, int]

    @classmethod
    def of(cls, problem: Problem, cluster: np.ndarray, resamples: Sequence[np.ndarray]) -> "GroupBags":
        """Get ready for the bags in which the rows have these frequencies."""
        repeats = [_repeats(problem, frequency) for frequency in resamples]
        levels = {}
        for position, term in enumerate(terms(problem)):
            codes = np.asarray(term.codes)
            if _is_nested(codes, cluster):
                first_rows = np.unique(codes, return_index=True)[1]
                levels[position] = max(int(counts[first_rows].sum()) for counts in repeats)
        return cls(problem, max(int(counts.sum()) for counts in repeats), levels)

    def bag(self, frequency: np.ndarray) -> Problem:
        """The problem of the bag in which the rows have these frequencies."""
        problem, counts = self.problem, _repeats(self.problem, frequency)
        drawn = np.repeat(np.arange(counts.size), counts)
        copy = np.arange(drawn.size) - np.searchsorted(drawn, drawn)
        rows, copy = np.resize(drawn, self.rows), np.resize(copy, self.rows)

        model = self._relabelled(minibatches.take_rows(_on_host(problem.model), rows), copy)  # pyright: ignore
        pilot = problem.pilot
        assert pilot is not None

        def moved(start: np.ndarray) -> np.ndarray:
            return self._carried(problem.model, start[None], model, np.zeros((1, model.size)))[0]

        names = problem.model.split(np.array(problem.parameters.coordinates))
        coordinates = [
            names[name].ravel() if name not in self._resampled else ["a group's effect"] * np.prod(shape)
            for name, shape in model.layout
        ]
        frequency = problem.frequency[rows] * (np.arange(self.rows) < drawn.size)
        return replace(
            problem,
            model=replace(model, function=on_device(model.function)),
            parameters=replace(
                problem.parameters, coordinates=np.concatenate(coordinates).tolist(), labels={}
            ),
            data=problem.data.take(rows),
            units=problem.units.take(rows).with_frequency(frequency),
            pilot=replace(
                pilot, start=moved(pilot.start), others=lambda most: list(map(moved, pilot.others(most)))
            ),
        )

    def with_fitted_groups(
        self, bag: CompiledModel, theta: np.ndarray, whole: CompiledModel, whole_theta: np.ndarray
    ) -> np.ndarray:
        """A bag's draws in the coordinates of the fit to all the rows, with effects for the table's own groups.

        An effect's coordinate is its distance from its conditional mean, given its group's rows and the other
        parameters. So that of the whole fit, beside the bag's parameters, is a draw of the effect given those.
        """
        return self._carried(bag, theta, whole, whole_theta[np.arange(len(theta)) % len(whole_theta)])

    @property
    def _resampled(self) -> dict[str, int]:
        """The blocks of effects that differ between the bags, with their numbers of levels."""
        return {f"group{position}.effects": count for position, count in self.levels.items()}

    def _carried(
        self, source: CompiledModel, theta: np.ndarray, target: CompiledModel, onto: np.ndarray
    ) -> np.ndarray:
        """The target's points `onto`, with all but the resampled effects taken from the source's `theta`."""
        before, after = (model.split(np.arange(model.size)) for model in (source, target))
        points = onto.copy()
        for name in before.keys() - self._resampled.keys():
            points[:, after[name].ravel()] = theta[:, before[name].ravel()]
        return points

    def _relabelled(self, model: CompiledModel, copy: np.ndarray) -> CompiledModel:
        """The model in which each copy of a group is a level. The levels that pad it have no rows."""
        linear = Linear.of(model)
        assert linear is not None
        groups = list(linear.groups)
        for position, count in self.levels.items():
            term = groups[position]
            pairs, codes = np.unique(np.column_stack([term.codes, copy]), axis=0, return_inverse=True)
            originals, is_real = np.resize(pairs[:, 0], count), np.arange(count) < len(pairs)
            by_level = {
                name: getattr(term, name)[..., originals] * is_real
                for name in ("information", "pull", "overlap")
            }
            groups[position] = replace(term, codes=codes.ravel().astype(term.codes.dtype), **by_level)
        layout = tuple(
            (name, (self._resampled[name], *shape[1:]) if name in self._resampled else shape)
            for name, shape in model.layout
        )
        return CompiledModel(replace(linear, groups=tuple(groups)), layout, model.fixed)


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each level of the first factor lies within one level of the second."""
    return len(np.unique(np.column_stack([inner, outer]), axis=0)) == len(np.unique(inner))


def _repeats(problem: Problem, frequency: np.ndarray) -> np.ndarray:
    """How often each row's cluster was drawn, in a bag with these frequencies."""
    return np.round(frequency / np.maximum(problem.frequency, 1)).astype(int)


def _on_host(model: CompiledModel) -> CompiledModel:
    """The model with NumPy's arrays, which can be indexed without compiling anything."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, model)
