"""Draws that are random weights on fixed rows of one or more columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.progress import Tick
from postbayes._errors import ModelError, listing
from postbayes._updates.bootstrap import bare
from postbayes._updates.bootstrap.dirichlet import Weighting
from postbayes._updates.martingale.answers import Answers, Read
from postbayes._updates.martingale.future import batch_size, over_draws
from postbayes._updates.martingale.laws import Atoms, weighted_moments
from postbayes.losses import Loss


@dataclass(frozen=True, eq=False)
class Weighted(Answers):
    """Weights on the rows of `values`. Here the `x` of a question holds the position of a column, if any."""

    values: np.ndarray

    def weights(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """So many draws of weights that sum to 1."""
        raise NotImplementedError

    def weighting(self) -> Weighting:
        """Weights of about the same mean and spread, from which a minimiser takes its start and its scale."""
        return Weighting(
            np.full(len(self.values), self.future.count / len(self.values)), None, np.ones(len(self.values))
        )

    def batch(self) -> int:
        """How many draws share a stream."""
        return batch_size(self.draws, max(len(self.values), self.future.end if self.future.forward else 0))

    def each(self, what: Callable[[np.ndarray, np.ndarray], Any], tick: Tick | None = None) -> Any:
        """Apply `what` to each batch's weights and its draws' numbers."""
        return over_draws(
            lambda rng, batch: what(self.weights(rng, len(batch)), batch),
            self.seed,
            self.draws,
            self.batch(),
            tick,
        )

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        column = self.values[:, int(x.sum())]
        order = np.argsort(column, kind="stable")
        return self.each(lambda weights, batch: what(Atoms(column[order], weights[:, order]), batch), tick)

    def statistics(self, tick: Tick) -> dict[str, np.ndarray]:
        values = self.values[:, 0] if self.values.shape[1] == 1 else self.values
        return self.each(lambda weights, _: weighted_moments(values, weights), tick)

    def minimisers(self, loss: Loss, tick: Tick | None) -> dict[str, np.ndarray]:
        typical = self.weighting()
        found = bare.loss_estimator(loss, self.values, self.columns.names, typical)

        def solve(weights: np.ndarray, batch: np.ndarray) -> np.ndarray:
            return found.solver(weights * typical.mean.sum(), np.random.default_rng(batch[0]))

        return found.name(self.each(solve, tick))

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        names = self.columns.names
        if len(names) == 1 or given is not None or kind == "density":
            return super().curve(kind, at, given)
        if not isinstance(at, Mapping) or len(at) != 1 or (name := next(iter(at))) not in names:
            raise ModelError(
                f'Say which of {listing(names)} the curve is of, as in at={{"{names[0]}": points}}, '
                "with None for the default points."
            )
        return self.curve_at(kind, at[name], np.array([names.index(name)]), name)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        self.refuse("predict")

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        levels = np.random.default_rng(seed).random(
            (self.draws, len(self.columns.read(new, response=False)[2]))
        )
        positions = np.arange(len(self.values))
        samples = self.values[
            self.each(lambda weights, batch: Atoms(positions, weights).quantile(levels[batch]))
        ]
        return samples[..., 0] if samples.shape[-1] == 1 else samples
