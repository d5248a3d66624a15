"""The Pólya urn, in which each new row copies one of those before it. Its limit is the Bayesian bootstrap."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from postbayes._data.units import Units
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitWarning
from postbayes._updates.bootstrap import bare, widening
from postbayes._updates.bootstrap.dirichlet import Weighting
from postbayes._updates.bootstrap.widening import beyond_the_rows, check_level
from postbayes._updates.martingale.answers import checked_loss
from postbayes._updates.martingale.future import Future, batch_size
from postbayes._updates.martingale.weighted import Weighted
from postbayes.losses import Loss
from postbayes.losses._density import Log


@dataclass(frozen=True)
class Completed(Weighting):
    """How often each unit occurs among the observed and the future ones, scaled to the bootstrap's mean."""

    horizon: int = 1
    forward: bool = False

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if self.forward:
            size = batch_size(count, self.horizon / 4, count)
            added = np.concatenate(
                [self._urn(rng, min(size, count - first)) for first in range(0, count, size)]
            )
        else:
            limit = rng.standard_gamma(self.shapes, (count, self.shapes.size))
            added = rng.multinomial(self.horizon, limit / limit.sum(axis=1, keepdims=True))
        weights = (self.shapes + added) / (1 + self.horizon / self.shapes.sum())
        return self.of_rows(weights)

    def _urn(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """The copies added to each unit, one ball at a time."""
        observed = np.repeat(np.arange(self.shapes.size), self.shapes.astype(int))
        balls, draws = np.tile(np.pad(observed, (0, self.horizon))[:, None], size), np.arange(size)
        for count in range(len(observed), len(balls)):
            balls[count] = balls[rng.integers(count, size=size), draws]
        return np.array([np.bincount(each, minlength=self.shapes.size) for each in balls[len(observed) :].T])


def up_to(future: Future, limit: Weighting) -> Weighting:
    """The urn's weights at the horizon, from those of its limit."""
    if future.horizon is None:
        return limit
    return Completed(limit.shapes, limit.codes, limit.factors, horizon=future.horizon, forward=future.forward)


@dataclass(frozen=True, eq=False)
class UrnFit(Weighted):
    """The urn on bare values, with their frequencies and the codes of their clusters."""

    frequency: np.ndarray
    cluster: np.ndarray | None

    tag: ClassVar[str | None] = "UrnFit"

    def checked_levels(self, levels: np.ndarray) -> np.ndarray:
        if doubt := beyond_the_rows(super().checked_levels(levels), self.frequency.sum()):
            warnings.warn(doubt, FitWarning, stacklevel=2)
        return levels

    def minimiser(self, loss: Any) -> dict[str, np.ndarray]:
        level = checked_loss("minimiser", loss)._quantile_level
        if level is not None:
            self.checked_levels(np.array([level]))
        return super().minimiser(loss)

    def withhold_intervals(
        self, loss: Loss | None, names: list[str], draws: np.ndarray, record: Record
    ) -> None:
        """Give no interval where the rows are too few. The draws are not widened, since curves must match them."""
        loss = loss or Log()
        check_level(loss, self.frequency.sum(), 1, names, record)
        limit = Weighting.of(Units.of(self.frequency, self.cluster))
        estimator = bare.loss_estimator(loss, self.values, self.columns.names, limit)
        widening.widen_by_jackknife(loss, estimator, limit, draws, names, record, widen=False)

    def weighting(self) -> Weighting:
        return up_to(self.future, Weighting.of(Units.of(self.frequency, self.cluster)))

    def weights(self, rng: np.random.Generator, size: int) -> np.ndarray:
        weights = self.weighting().draw(rng, size)
        return weights / weights.sum(axis=1, keepdims=True)
