"""The copula rule for a binary response, which carries the probability of the second label."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.progress import Tick
from postbayes._updates.martingale.answers import Read
from postbayes._updates.martingale.copula import steps
from postbayes._updates.martingale.copula.densities import CopulaFit
from postbayes._updates.martingale.copula.recursion import local_weight, log_nearness, step_size
from postbayes._updates.martingale.future import batch_size, future_rows, over_draws
from postbayes._updates.martingale.laws import Atoms

_SURE = 1e-12
_NEW_AT_ONCE = 1024


def step(q: Any, r: Any, y: Any, weight: Any, xp: Any = np) -> Any:
    """Move the probabilities `q` towards the label `y` of a row whose own probability was `r`."""
    shared = xp.minimum(q, r)
    target = shared * (y / r) + (q - shared) * ((1 - y) / (1 - r))
    return xp.clip(q + weight * (target - q), _SURE, 1 - _SURE)


def learn(
    y: np.ndarray, x: np.ndarray, rho: np.ndarray, rho_x: np.ndarray, tick: Any = None
) -> tuple[np.ndarray, float]:
    """Each row's probability under the rows before it, and the mean prequential log score, as in `recursion`."""
    q, chances = np.full(y.shape[:2], 0.5), np.empty(y.shape)
    for i in range(y.shape[1]):
        chances[:, i] = q[:, :1]
        weight = rho * local_weight(step_size(i + 1), log_nearness(x[:, i], x[:, i + 1 :], rho_x))
        q = step(q[:, 1:], q[:, :1], y[:, i], weight)
    return chances, float(np.log(np.where(y > 0, chances, 1 - chances)).mean())


@dataclass(frozen=True, eq=False)
class CopulaClassifier(CopulaFit):
    """Draws of the probability at any predictors.

    Attributes:
        y: The labels, 0 or 1.
        chances: Each row's probability when it was visited, (orders, n, 1).
    """

    y: np.ndarray
    chances: np.ndarray

    tag: ClassVar[str | None] = "CopulaClassifier"

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        q = self.probabilities(x[None], tick)
        return what(Atoms(np.array([0.0, 1.0]), np.hstack([1 - q, q])), np.arange(len(q)))

    def statistics(self, tick: Tick) -> dict[str, np.ndarray]:
        return {"probability": self.probabilities(self.columns.predictors(None)[None], tick)[:, 0]}

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        x, index = self.asked(new)
        q = self.probabilities(x)
        lower, upper = np.quantile(q, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        columns = {
            "mean": self.present(self.standard(x)),
            "sd": q.std(axis=0),
            "lower": lower,
            "upper": upper,
        }
        return pd.DataFrame(columns, index)

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        q = self.probabilities(self.asked(new)[0])
        return 1 * (np.random.default_rng(seed).random(q.shape) < q)

    def log_score(self, data: Any) -> pd.Series:
        y, x, index = self.columns.read(data, response=True)
        q = self.present(self.standard(x))
        return pd.Series(np.log(np.where(y[:, 0] > 0, q, 1 - q)), index, name="log_score")

    def present(self, x: np.ndarray) -> np.ndarray:
        """The predictive probability at standardised predictors."""
        q = np.full((len(self.orders), len(x)), 0.5)
        for i, rows in enumerate(self.orders.T):
            weight = self.rho * local_weight(step_size(i + 1), log_nearness(self.x[rows], x, self.rho_x))
            q = step(q, self.chances[:, i], self.y[rows, None], weight)
        return q.mean(axis=0)

    def probabilities(self, x: np.ndarray, tick: Tick | None = None) -> np.ndarray:
        """Each draw's probability at each row of predictors."""
        parts = np.array_split(self.standard(x), -(-len(x) // _NEW_AT_ONCE))
        return np.hstack([self._simulate(each, tick) for each in parts])

    def _simulate(self, x: np.ndarray, tick: Tick | None) -> np.ndarray:
        # Future labels are drawn at the observed predictors, so the probabilities there are carried along.
        points, count = np.vstack([self.x, x]), len(self.x)
        start, log_near = self.present(points), log_nearness(self.x, points, self.rho_x)
        alphas, is_plain = self.weights, self.future.forward
        table = (
            np.exp(np.minimum(log_near, 100))
            if is_plain
            else steps.equal_local_weight(self.future, self.fineness, log_near)
        )

        def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
            rows = future_rows(rng, count, len(batch), len(alphas))
            return _forward(start, table, alphas, rows, rng.random(rows.shape), self.rho, is_plain)[:, count:]

        size = batch_size(self.draws, len(alphas) * count / 32, 64)
        return over_draws(simulate, self.seed, self.draws, size, tick)


@compiled
def _forward(
    start: Array, table: Array, alphas: Array, rows: Array, uniforms: Array, rho: Array, is_plain: bool
) -> Array:
    """`table` holds each observed row's nearness to each point, or for equal steps its weight there."""

    def one(q: Array, new: tuple[Array, Array, Array]) -> tuple[Array, None]:
        alpha, row, uniform = new
        r, near = jnp.take_along_axis(q, row[:, None], axis=1), table[row]
        weight = alpha * near / (1 - alpha + alpha * near) if is_plain else near
        return step(q, r, 1.0 * (uniform[:, None] < r), rho * weight, jnp), None

    return jax.lax.scan(one, jnp.tile(start, (len(rows), 1)), (alphas, rows.T, uniforms.T))[0]
