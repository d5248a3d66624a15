"""The copula's posterior over the density of one column, alone or given predictors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from postbayes._engines.runtime.progress import Tick
from postbayes._updates.martingale.answers import Answers, Read
from postbayes._updates.martingale.copula import forward, recursion, steps
from postbayes._updates.martingale.copula.blocks import Blocks
from postbayes._updates.martingale.copula.recursion import Coordinate
from postbayes._updates.martingale.future import batch_size, future_rows, over_draws
from postbayes._updates.martingale.laws import Binned, Laws

_MOST_START = 0.25
_EVEN_EDGES = 48
_LEVEL_EDGES = np.linspace(-3.6, 3.6, 128)


@dataclass(frozen=True, eq=False)
class CopulaFit(Answers):
    """What every copula rule keeps.

    Attributes:
        centre: The mean of each predictor, then of each modelled column.
        scale: Their sds.
        x: The standardised predictors, (n, p).
        orders: The orders in which the rows were visited, (orders, n).
        rho: The modelled columns' bandwidths.
        rho_x: The predictors'.
    """

    centre: np.ndarray
    scale: np.ndarray
    x: np.ndarray
    orders: np.ndarray
    rho: np.ndarray
    rho_x: np.ndarray

    @cached_property
    def fineness(self) -> int:
        """How many times more equal steps the predictors call for."""
        return steps.fineness(self.x, self.rho_x)

    @property
    def weights(self) -> np.ndarray:
        """The weight of each step of the future."""
        return steps.weights(self.future, self.fineness)

    def is_remote(self, x: np.ndarray) -> np.ndarray:
        return self.start_share(x) > _MOST_START if x.size else super().is_remote(x)

    def start_share(self, x: np.ndarray) -> np.ndarray:
        """How much of the predictive at each row of predictors is still the one that the rule started from."""
        x, share = self.standard(x), np.ones((len(self.orders), len(x)))
        for i, rows in enumerate(self.orders.T):
            log_near = recursion.log_nearness(self.x[rows], x, self.rho_x)
            share *= 1 - recursion.local_weight(recursion.step_size(i + 1), log_near)
        return share.mean(axis=0)

    def standard(self, leading: np.ndarray) -> np.ndarray:
        """Standardise the first so many columns, counting the predictors first."""
        width = leading.shape[-1]
        return (leading - self.centre[:width]) / self.scale[:width]


@dataclass(frozen=True, eq=False)
class CopulaDensity(CopulaFit):
    """Draws of the distribution of the last column, given `x`: the values of all those before it.

    Attributes:
        scores: Each row's Normal scores when it was visited, (orders, n, d).
        reach: The least and the greatest standardised value of the last column.
    """

    scores: np.ndarray
    reach: np.ndarray

    has_density: ClassVar[bool] = True

    tag: ClassVar[str | None] = "CopulaDensity"

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        edges, start = self._cells(x)
        edges = self._in_units(edges)
        return self._simulate(
            start, x, lambda cdf, batch: what(Binned(edges, cdf), batch), tick, density=False
        )

    def predictive(self, x: np.ndarray) -> Laws:
        edges, start = self._cells(x)
        return Binned(self._in_units(edges), start.below[None])

    def grid(self, x: np.ndarray) -> np.ndarray:
        low, high = self.predictive(x).quantile(np.array([0.002, 0.998]))[0]
        return np.linspace(low - 0.05 * (high - low), high + 0.05 * (high - low), 200)

    def density(self, at: np.ndarray, x: np.ndarray) -> np.ndarray:
        y = (at - self.centre[-1]) / self.scale[-1]
        start = self._start(y, x)
        now = np.exp(recursion.log_density(y, start.ratio)) / self.scale[-1]
        return now * self._simulate(start, x, lambda ratio, _: ratio, None, density=True)

    def cdf(self, at: np.ndarray, x: np.ndarray) -> np.ndarray:
        start = self._start((at - self.centre[-1]) / self.scale[-1], x)
        return self._simulate(start, x, lambda cdf, _: cdf, None, density=False)

    def log_score(self, data: Any) -> pd.Series:
        y, x, index = self.columns.read(data, response=True)
        return pd.Series(self.evaluate(np.hstack([x, y]))[1], index, name="log_score")

    def evaluate(self, points: np.ndarray) -> tuple[list[Coordinate], np.ndarray]:
        """The predictive and its log density at rows that hold the predictors, then some modelled columns."""
        x, y = np.split(self.standard(points), [len(self.rho_x)], axis=1)
        state = recursion.evaluate(y, x, self.scores, self.x[self.orders], self.rho, self.rho_x)
        logs = recursion.log_density(y, np.column_stack([each.ratio for each in state]))
        return state, logs.sum(axis=1) - np.log(self.scale[x.shape[1] : points.shape[1]]).sum()

    def batch(self) -> int:
        """How many draws share a stream. It is the same for every question."""
        is_listed = self.future.forward or len(self.centre) > 1
        return batch_size(self.draws, len(self.weights) * len(self.rho) if is_listed else 1)

    def _start(self, y: np.ndarray, x: np.ndarray) -> Coordinate:
        """The predictive at standardised points."""
        predictors, earlier = np.split(self.standard(x)[None], [len(self.rho_x)], axis=1)
        points = np.column_stack([np.tile(earlier, (len(y), 1)), y])
        return recursion.evaluate(points, predictors, self.scores, self.x[self.orders], self.rho, self.rho_x)[
            -1
        ]

    def _cells(self, x: np.ndarray) -> tuple[np.ndarray, Coordinate]:
        """Standardised edges, evenly over all the range and closely where the mass is, and the predictive at them."""
        even = np.linspace(min(self.reach[0] - 2, -5), max(self.reach[1] + 2, 5), _EVEN_EDGES)
        edges, state = even, self._start(even, x)
        for levels in (_LEVEL_EDGES[::4], _LEVEL_EDGES):  # The first round finds a narrow peak.
            scores = np.maximum.accumulate(state.score())
            edges = np.sort(np.concatenate([even, np.interp(levels, scores, edges)]))
            state = self._start(edges, x)
        return edges, state

    def _simulate(
        self, start: Coordinate, x: np.ndarray, then: Any, tick: Tick | None, *, density: bool
    ) -> Any:
        """Apply `then` to each batch's cdf at the points, or to the factors by which their density grew."""
        tables = None if self.future.forward else Blocks.of(self.rho[-1])
        future_steps, equal = self._future_steps(x), self.weights

        def simulate(rng: np.random.Generator, batch: np.ndarray) -> Any:
            if tables is None:
                weights, w = future_steps(rng, len(batch))
                (end,) = forward.advance([start], weights, w[..., None], self.rho[-1:])
                return then(end.ratio if density else end.below, batch)
            if x.size:
                blocks = tables.of_steps(*future_steps(rng, len(batch)))
            else:
                blocks = tables.of_equal_steps(rng, len(batch), equal)
            return then(tables.advance(start.below, blocks, density=density), batch)

        return over_draws(simulate, self.seed, self.draws, self.batch(), tick)

    def _future_steps(self, x: np.ndarray) -> Any:
        """A function that draws each future row's weight at `x` and its Normal score, each (draws, steps)."""
        weights = self.weights
        log_near = recursion.log_nearness(self.standard(x)[None], self.x, self.rho_x)[0]

        def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
            w = rng.standard_normal((size, len(weights)))
            if not x.size:
                return weights, w
            return steps.local_weights(
                self.future, self.fineness, log_near, future_rows(rng, len(self.x), *w.shape)
            ), w

        return draw

    def _in_units(self, y: np.ndarray) -> np.ndarray:
        return self.centre[-1] + self.scale[-1] * y
