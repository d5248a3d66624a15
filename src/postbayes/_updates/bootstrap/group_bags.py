"""Bags of whole groups, for a regression with group terms.

Repeating a row makes its noise look like an effect of its group, which inflates the group sds. So whole groups are
drawn, and one that is drawn twice becomes two groups. A bag gives only φ, the parameters other than the effects. The
effects of the table's own groups are then drawn given their rows and that φ.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from postbayes._data.side_columns import is_nested
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import listing, plural
from postbayes._models.compiled import CompiledModel
from postbayes._models.mixed.model import Mixed
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear
from postbayes._objective.mixed.calibration import Clusters
from postbayes._objective.values import named_values
from postbayes._updates.base import Fitted, Outcome, Update


def resampled_units(problem: Problem, record: Record) -> tuple[Units, Clusters | None]:
    """The design whose clusters the bags hold, and those as sets of groups unless crossed factors leave none.

    Then they are the user's clusters, or the groups of the outermost factor with the most levels. That leaves the
    others' groups large, so that repeated rows matter least to them.
    """
    model, units, sets_record = Mixed.of(problem), problem.units, Record()
    if clusters := Clusters.of(model, units, sets_record):
        record.notes += sets_record.notes
        record.note(f"The bags hold whole groups, by {clusters.name}. One that is drawn twice counts as two.")
        return replace(units, cluster=clusters.units.codes[model.units]), clusters

    outer = [
        factor.codes
        for factor in model.factors
        if not any(
            is_nested(factor.codes, other.codes) and other.count < factor.count for other in model.factors
        )
    ]
    units = units if units.is_clustered else replace(units, cluster=max(outer, key=np.max))
    crossing = [factor.name for factor in model.factors if not is_nested(factor.codes, units.codes)]
    if crossing:
        record.note(
            f"The bags are drawn from {plural(units.count, 'cluster')} of rows, which cross {listing(crossing)}. "
            "Those groups are the same in every bag, so the intervals allow for them only as the model does."
        )
    return units, None


@dataclass(frozen=True)
class GroupBags:
    """Makes and fits the bags. All are padded to one shape with masked rows, so they share any compiled code.

    Attributes:
        problem: The regression on all its rows.
        rows: The length of a padded bag.
        levels: The most levels in any bag, for each term whose groups lie within the clusters, by its position.
    """

    problem: Problem
    rows: int
    levels: dict[int, int]

    @classmethod
    def of(cls, problem: Problem, cluster: np.ndarray, resamples: Sequence[np.ndarray]) -> Self:
        """Get ready for the bags in which the rows have these frequencies."""
        repeats = np.array([_repeats(problem, frequency) for frequency in resamples], dtype=np.int32)
        levels, least_padding, present = {}, 0, np.flatnonzero(problem.frequency)
        for position, term in enumerate(_linear(problem).groups):
            codes = np.asarray(term.codes)
            if is_nested(codes, cluster):
                counts = repeats[:, present[np.unique(codes[present], return_index=True)[1]]].sum(axis=1)
                levels[position] = int(counts.max())
                least_padding = np.maximum(least_padding, counts.max() - counts)
        return cls(problem, int(np.max(repeats.sum(axis=1) + least_padding)), levels)

    def refit(self, update: Update, frequency: np.ndarray, run: Run) -> tuple[Outcome, np.ndarray]:
        """A bag's fit without its effects, and its draws of φ."""
        outcome = update._run(self.bag(frequency), run)
        if outcome.without_effects is not None:
            phi = outcome.without_effects.phi
        else:
            assert outcome.on_rows is not None
            phi = outcome.on_rows.reported[:, _positions_of_phi(outcome.on_rows.task.problem)]
        draws = {
            name: own for name, own in outcome.draws.items() if name not in self.problem.parameters.labels
        }
        return replace(outcome, draws=draws), phi

    def bag(self, frequency: np.ndarray) -> Problem:
        """The problem of the bag in which the rows have these frequencies."""
        problem, pilot, forecaster = self.problem, self.problem.pilot, self.problem.regression
        assert pilot is not None
        assert forecaster is not None
        drawn = np.repeat(np.arange(frequency.size), _repeats(problem, frequency))
        rows = np.pad(drawn, (0, self.rows - drawn.size), mode="edge")
        bag = replace(
            problem,
            model=self._with_copies_as_levels(rows, np.arange(drawn.size) - np.searchsorted(drawn, drawn)),
            data=problem.data.take(rows),
            units=problem.units.take(rows).with_frequency(
                problem.frequency[rows] * (np.arange(self.rows) < drawn.size)
            ),
        )

        def in_bag(vector: np.ndarray, for_effects: float | str = 0.0) -> np.ndarray:
            moved = np.full(bag.model.size, for_effects, dtype=vector.dtype)
            moved[_positions_of_phi(bag)] = vector[_positions_of_phi(problem)]
            return moved

        design = copy.copy(forecaster.design)
        design.groups = tuple(
            replace(term, levels=tuple(map(str, range(self.levels.get(position, len(term.levels))))))
            for position, term in enumerate(design.groups)
        )
        names = in_bag(np.array(problem.parameters.coordinates, dtype=object), "a group's effect")
        return replace(
            bag,
            parameters=replace(problem.parameters, coordinates=names.tolist(), labels={}),
            forecaster=replace(forecaster, design=design),
            pilot=replace(
                pilot,
                start=in_bag(pilot.start),
                other_starts=lambda count: [*map(in_bag, pilot.other_starts(count))],
            ),
        )

    def _with_copies_as_levels(self, rows: np.ndarray, copy_number: np.ndarray) -> CompiledModel:
        """The model on these rows, in which each copy of a group is a level. Those that pad it have masked rows."""
        # NumPy's arrays can be indexed without compiling anything.
        on_host = jax.tree.map(
            lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, _linear(self.problem)
        )
        linear, layout = on_host.on_rows(rows), dict(self.problem.model.layout)
        groups, drawn = list(linear.groups), copy_number.size
        for position, count in self.levels.items():
            term, copies = groups[position], copy_number.max() + 1
            pairs, codes = np.unique(term.codes[:drawn] * copies + copy_number, return_inverse=True)
            spare = np.minimum(np.arange(pairs.size, pairs.size + rows.size - drawn), count - 1)
            codes = np.append(codes, spare if pairs.size < count else np.full(spare.size, codes[-1]))
            by_level = {
                name: getattr(term, name)[..., np.resize(pairs // copies, count)]
                * (np.arange(count) < pairs.size)
                for name in ("information", "pull", "overlap")
            }
            groups[position] = replace(term, codes=codes.astype(term.codes.dtype), **by_level)
            layout[f"group{position}.effects"] = (count, len(term.sds))
        return CompiledModel(on_device(replace(linear, groups=tuple(groups))), tuple(layout.items()))


def with_effects(whole: Outcome, phi: np.ndarray, run: Run, *, is_calibrated: bool) -> Outcome:
    """The fit to all the rows, with these draws of φ in place of its own and the effects that go with them."""

    def fitted(theta: np.ndarray) -> Fitted:
        assert whole.on_rows is not None
        task = replace(whole.on_rows.task, run=run)
        return replace(
            whole.on_rows,
            task=task,
            theta=theta,
            with_tails=None,
            is_gibbs=False,
            is_calibrated=is_calibrated,
        )

    if whole.without_effects is not None:
        ordinary = whole.without_effects.ordinary
        coordinates = ordinary.marginal.model.coordinates
        effects = ordinary.effects(phi, run.rng, run.progress.stage("Drawing the effects"))
        return replace(
            whole,
            draws=coordinates.named(phi, effects),
            deferred=lambda kept: fitted(coordinates.joint(phi[kept], [own[:, kept] for own in effects])),
        )

    # Other updates have no conditional. An effect's coordinate is nearly its distance from its conditional mean, in
    # conditional sds, so it depends little on φ. The whole fit's draws follow φ by their regression on it.
    assert whole.on_rows is not None
    problem, theta = whole.on_rows.task.problem, whole.on_rows.reported
    own = theta[:, _positions_of_phi(problem)]
    slopes = np.linalg.lstsq(own - own.mean(axis=0), theta - theta.mean(axis=0))[0]
    rows = np.resize(run.rng.permutation(len(theta)), len(phi))
    theta = theta[rows] + (phi - own[rows]) @ slopes
    theta[:, _positions_of_phi(problem)] = phi
    return replace(whole, draws=named_values(problem, theta), fitted=fitted(theta))


def _linear(problem: Problem) -> Linear:
    linear = Linear.of(problem.model)
    assert linear is not None
    return linear


def _positions_of_phi(problem: Problem) -> np.ndarray:
    """Where the parameters other than the effects lie in the model's vector."""
    blocks = problem.model.split(np.arange(problem.model.size))
    return np.concatenate(
        [block.ravel() for name, block in blocks.items() if name not in problem.latent.blocks]
    )


def _repeats(problem: Problem, frequency: np.ndarray) -> np.ndarray:
    """How often each row's cluster was drawn, in a bag with these frequencies."""
    return np.round(frequency / np.maximum(problem.frequency, 1)).astype(int)
