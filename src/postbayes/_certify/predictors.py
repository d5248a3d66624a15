"""The randomised predictor, and its loss on the bound's rows.

Rows reach it only through the formula and the units that were learnt on the prior's rows, here as in `predict`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import ndtr

from postbayes._certify.scores import Score
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Tick
from postbayes._errors import ModelError
from postbayes._models.prediction import Forecast
from postbayes._models.problem import Problem
from postbayes._models.regression.families.base import LINKS
from postbayes._objective.values import named_values

_ROWS_A_DRAW = 16


@dataclass(frozen=True)
class Randomised:
    """A model whose unconstrained parameters are drawn afresh, from independent Normals, for each prediction.

    Attributes:
        problem: The model on the prior's rows.
        score: What it predicts, and at what loss.
        mean: Of each parameter.
        sd: Likewise; 0 makes the predictor deterministic.
    """

    problem: Problem
    score: Score
    mean: np.ndarray
    sd: np.ndarray

    def forecast(self, table: Any, theta: np.ndarray | None = None, *, response: bool) -> Forecast:
        """These rows, made ready for these parameters; by default for the mean."""
        assert self.problem.regression is not None
        draws = named_values(self.problem, self.mean[None] if theta is None else theta)
        return self.problem.regression.forecast(draws, table, response=response, seed=0)

    def predictions(self, table: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """One for each row, each from a draw of its own."""
        return self._measured(table, np.arange(len(table))[:, None], rng, response=False)[:, 0]

    def losses(self, table: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """The loss of each row. Neighbouring rows share a draw."""
        positions = np.minimum(np.arange(-(-len(table) // _ROWS_A_DRAW) * _ROWS_A_DRAW), len(table) - 1)
        found = self._measured(table, positions.reshape(-1, _ROWS_A_DRAW), rng, response=True)
        return found.ravel()[: len(table)]

    def sampled_risk(
        self, table: pd.DataFrame, shares: np.ndarray, draws: int, rng: np.random.Generator, tick: Tick
    ) -> float:
        """The mean of so many independent terms in [0, 1], each of which has the empirical risk as its mean.

        A term is one draw's loss on a few random rows, so the cost does not grow with the table.
        """
        positions = rng.choice(len(table), (draws, _ROWS_A_DRAW), p=shares)
        return float(self._measured(table, positions, rng, response=True, tick=tick).mean())

    def exact_errors(self, table: pd.DataFrame, link: str) -> np.ndarray:
        """Each row's chance of a wrong class, for a binary linear model, whose predictor is Normal."""
        found = self.forecast(table, self.mean + np.vstack([0 * self.sd, np.diag(self.sd)]), response=True)
        x, coefficients = found.rows["x"], found.draws["coefficients"]
        margin = x @ coefficients[0] + found.rows["offset"] - LINKS[link].predictor(np.array(0.5))
        sd, y = np.linalg.norm(x @ (coefficients[1:] - coefficients[0]).T, axis=1), found.rows["y"]
        return np.where(sd > 0, ndtr((1 - 2 * y) * margin / np.where(sd > 0, sd, 1)), (margin > 0) != y)

    def _measured(
        self,
        table: pd.DataFrame,
        positions: np.ndarray,
        rng: np.random.Generator,
        *,
        response: bool,
        tick: Tick | None = None,
    ) -> np.ndarray:
        """The losses, or else the predictions, of these rows, with one fresh draw for each line of positions."""
        whole, size, found = self.forecast(table, response=response), self.mean.size, []

        def measure(block: tuple[Any, np.ndarray]) -> np.ndarray:
            rows = jax.tree.map(lambda leaf: leaf[block[1]], whole.rows)
            values, least = _scored(whole.sites, self.score, block[0], rows, response)
            if least < 0:
                raise ModelError(
                    "The loss is negative for some rows. It must be 0 or more: add a constant to it."
                )
            return values

        held = block_size(size, 2**23, 2**14)
        for start in range(0, len(positions), held):
            lines = positions[start : start + held]
            theta = self.mean + self.sd * rng.standard_normal((len(lines), size))
            draws = self.forecast(table.iloc[:1], theta, response=False).draws
            found.append(in_blocks(measure, (draws, lines), block_size(size, 2**18, 1024)))
            if tick:
                tick((start + len(lines)) / len(positions))
        return np.concatenate(found)


@compiled
def _scored(
    sites: Callable[..., Any], score: Score, draws: Any, rows: Any, response: bool
) -> tuple[Array, Any]:
    def one(draw: Any, row: Any) -> tuple[Array, Any]:
        (site,) = sites(draw, row)
        return (score(site), score.raw(site)) if response else (score.predicted(site), 0.0)

    values, raw = jax.vmap(jax.vmap(one, (None, 0)))(draws, rows)
    return values, jnp.nanmin(raw)
