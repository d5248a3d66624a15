"""SafeBayes' scores for any model, by sequential Monte Carlo from the prior through the rows."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Tick
from postbayes._objective.objective import Objective
from postbayes._objective.rates.particles import Particles
from postbayes._objective.rates.search import prior_and_loss

_CHUNK = 32
_GROUPS = 8


class Pass(NamedTuple):
    """One rate's way through the data.

    Attributes:
        scores: Each unit's, under the posterior of those before it.
        errors: Shaped (groups, units): what each group of particles adds to the Monte Carlo error of each.
        stages: The first unit of each stage. Units of one stage share their particles, and so their errors.
        memory: How far the particles failed to move in a typical stage, from 0 to 1.
    """

    scores: np.ndarray
    errors: np.ndarray
    stages: np.ndarray
    memory: float

    def total(self, scored: np.ndarray) -> tuple[float, float]:
        """The total score of these units, and its Monte Carlo error."""
        with np.errstate(all="ignore"):
            by_stage = np.add.reduceat(np.where(scored, self.errors, 0), self.stages, axis=1)
            return self.scores[scored].sum(), np.sqrt(np.sum(by_stage**2))

    def wild(self) -> np.ndarray:
        """The units whose score is lost in Monte Carlo error, as it is while a vague prior still decides it.

        An outlier's score is large too, but is known to a small share of itself.
        """
        with np.errstate(all="ignore"):
            low, middle, high = np.quantile(self.scores, [0.1, 0.5, 0.9], method="nearest")
            allowed = np.maximum(min(high - low, 10 * (middle - low)), 0.03 * np.abs(self.scores - middle))
            return ~(np.sqrt(np.sum(self.errors**2, axis=0)) <= allowed)


@dataclass(frozen=True)
class Course:
    """The units in order, and how to score them.

    Attributes:
        objective: What the posterior learns by.
        judge: What it is scored by.
        at_mean: Whether the score is taken at the posterior's mean, and not averaged over the posterior.
    """

    objective: Objective
    judge: Objective
    at_mean: bool
    units: Units

    def run(self, particles: Particles, rate: float, tick: Tick) -> Pass:
        """Score every unit at one rate. The particles begin as draws from the prior."""
        order, done, found = self.units.sequence, 0, []
        while done < order.size:
            found.append(self._stage(particles.points, rate, order[done:]))
            reached = done + len(found[-1][0])
            if reached < order.size:
                self._learn(particles, rate, order[:done], order[done:reached])
            tick((done := reached) / order.size)
        scores, errors = (np.hstack(each) for each in zip(*found, strict=True))
        stages = np.cumsum([0, *(len(each) for each, _ in found[:-1])])
        return Pass(scores, errors, stages, float(np.median(particles.memory or [0])))

    def unit_losses(self, objective: Objective, points: np.ndarray) -> np.ndarray:
        """Each distinct unit's loss at each point; infinite where it is undefined."""
        size = block_size(objective.cost, 2**19, 128 if self.at_mean else 512)
        with np.errstate(all="ignore"):
            losses = self.units.totals(in_blocks(lambda block: _losses(objective, block), points, size))
        return np.where(np.isnan(losses), np.inf, losses)

    def _stage(self, points: np.ndarray, rate: float, ahead: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Score units by reweighting alone, for as long as half of the particles stay effective."""
        losses, running, blocks = self.unit_losses(self.objective, points), np.zeros((len(points), 1)), []
        for first in range(0, min(ahead.size, 2**22 // len(points)), _CHUNK):
            totals = np.cumsum(np.hstack([running, losses[:, ahead[first : first + _CHUNK]]]), axis=1)
            with np.errstate(all="ignore"):
                weights = softmax(-rate * totals[:, :-1], axis=0)
            usable = np.logical_and.accumulate(np.sum(weights**2, axis=0) < 2 / len(points))
            blocks.append(weights[:, usable])
            running = totals[:, -1:]
            if not usable.all():
                break
        weights = np.hstack(blocks)
        ahead = ahead[: weights.shape[1]]
        if self.at_mean:
            return self._at_means(points, weights, ahead)
        judged = (losses if self.judge is self.objective else self.unit_losses(self.judge, points))[:, ahead]
        with np.errstate(all="ignore"):
            scores = np.sum(weights * judged, axis=0, where=weights > 0)
            parts = np.where(weights > 0, weights * (judged - scores), 0)
            return scores, parts.reshape(_GROUPS, -1, ahead.size).sum(axis=1)

    def _at_means(
        self, points: np.ndarray, weights: np.ndarray, ahead: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The score at each mean, and how far each group of particles moves it."""
        means = weights.T @ points
        groups = zip(np.split(weights, _GROUPS), np.split(points, _GROUPS), strict=True)
        moved = [means + own.T @ group - own.sum(axis=0)[:, None] * means for own, group in groups]
        stacked, wanted = np.vstack([means, *moved]), np.tile(ahead, _GROUPS + 1)
        own = [
            self.unit_losses(self.judge, stacked[at])[np.arange(at.size), wanted[at]]
            for at in np.array_split(np.arange(wanted.size), -(-wanted.size // 512))
        ]
        scores = np.concatenate(own).reshape(_GROUPS + 1, -1)
        with np.errstate(all="ignore"):
            return scores[0], scores[1:] - scores[0]

    def _learn(self, particles: Particles, rate: float, known: np.ndarray, new: np.ndarray) -> None:
        copies = [np.bincount(each, minlength=self.units.copies.size) for each in (known, new)]
        both = self.objective.replace(weights=np.array([self.units.weights(each) for each in copies]))

        def path(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            prior, losses = prior_and_loss(both, points)
            return prior - rate * losses[:, 0], -rate * losses[:, 1]

        particles.carry(path)


@compiled
def _losses(objective: Objective, points: Array) -> Array:
    return jax.vmap(objective.losses)(points)
