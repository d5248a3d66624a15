"""One step of Bayesian online changepoint detection, over a fixed number of candidate starts."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes.streams._loop import run
from postbayes.streams._segments import Parameters, Segment

EMPTY = -1e300
"""The log probability of a slot that holds no candidate yet."""


class Candidates(NamedTuple):
    """Where the current segment may have begun, one candidate a slot.

    Attributes:
        start: The position of its first row.
        log_mass: Its log probability.
        path: The score of the best segmentation that ends with it, less that of the best of all.
        burst: The probability that, given this start, the last row was part of a burst.
        parameters: Those of its segment.
        count: The number of rows seen, which is also the start of the newest candidate.
    """

    start: Any
    log_mass: Any
    path: Any
    burst: Any
    parameters: Parameters
    count: Any


class Search(eqx.Module):
    """Adams and MacKay's recursion, with the best path kept too.

    Scores are multiplied by `rate`. A burst begins as often as a change does, and goes on with chance `stay`.
    """

    segment: Segment
    hazard: Any
    stay: Any
    rate: Any

    def begin(self, slots: int, variables: int) -> Candidates:
        """The state before any row."""
        prior = self.segment.prior()
        only = np.where(np.arange(slots) == 0, 0, EMPTY)
        parameters = {name: np.full((variables, slots), value) for name, value in prior.items()}
        return Candidates(-np.arange(slots), only, only, np.zeros(slots), parameters, np.int64(0))

    def __call__(self, now: Candidates, row: tuple[Array, Array]) -> tuple[Candidates, dict[str, Array]]:
        seen = jnp.isfinite(row[0])[:, None]
        scores, update = self.segment.read(
            self.segment.age(now.parameters, row[1]), jnp.where(seen, row[0][:, None], 0)
        )
        score, burst = jnp.where(seen, scores, 0).sum(axis=0), now.burst
        if self.stay is not None:
            # A row in a burst is scored as if it began a segment, and teaches its own segment nothing.
            wild = jnp.where(now.start == now.count, score, 0).sum()
            chance = self.hazard + burst * (self.stay - self.hazard)
            excess = jnp.clip(score - wild, -600, 600)
            both = chance + (1 - chance) * jnp.exp(excess)
            score, burst = jnp.maximum(wild, score - 600) + jnp.log(both), chance / both
        parameters = update(seen * (1 - burst))

        path, log_mass = now.path + self.rate * score, now.log_mass + self.rate * score
        best, top = jnp.argmax(path), jnp.max(log_mass)
        log_mass -= top
        total = jnp.log(jnp.exp(log_mass).sum())

        # The new candidate takes the slot of the least likely. What is left is scaled to sum to 1 again.
        weakest = jnp.argmin(log_mass)
        is_new = jnp.arange(len(path)) == weakest
        change, carry_on = jnp.log(self.hazard), jnp.log1p(-self.hazard)
        left = jnp.log1p(-jnp.exp(log_mass[weakest] - total + carry_on))
        prior = self.segment.prior()
        after = Candidates(
            start=jnp.where(is_new, now.count + 1, now.start),
            log_mass=jnp.where(is_new, change, log_mass - total + carry_on) - left,
            path=jnp.where(is_new, change, path - path[best] + carry_on),
            burst=jnp.where(is_new, 0, burst),
            parameters={name: jnp.where(is_new, prior[name], each) for name, each in parameters.items()},
            count=now.count + 1,
        )
        return after, {"start": now.start[best], "score": top + total}

    def over(self, z: np.ndarray, gaps: np.ndarray, slots: int) -> tuple[Candidates, dict[str, np.ndarray]]:
        """Search a whole scaled series."""
        state, cost = self.begin(slots, z.shape[1]), 8 * slots * z.shape[1]
        return run(self, state, (z, gaps), cost=cost, is_plain=True, label="Looking for changes")


def backtrack(starts: np.ndarray, end: int) -> list[int]:
    """The changes of the best segmentation of the first `end` rows, from the best start after each row."""
    changes = []
    while end > 0 and (end := int(starts[end - 1])) > 0:
        changes.append(end)
    return changes[::-1]
