"""The copula's posterior over the joint distribution of several columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import numpy as np
import pandas as pd
from scipy import sparse, special

from postbayes._engines.runtime.progress import Tick
from postbayes._errors import ModelError, listing
from postbayes._models.bare import bare_table
from postbayes._models.prediction import PlotKind
from postbayes._updates.martingale.answers import frame
from postbayes._updates.martingale.copula import forward, recursion, steps
from postbayes._updates.martingale.copula.densities import CopulaDensity
from postbayes._updates.martingale.copula.recursion import Coordinate
from postbayes._updates.martingale.future import over_draws
from postbayes._updates.martingale.rows import bare_columns, one_row
from postbayes._updates.martingale.weighted import Weighted
from postbayes.losses import Loss

_GRID = 16
_NODES_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class CopulaCloud(Weighted):
    """Draws of the joint distribution as weights on points that follow the predictive.

    Without `forward`, the whole future is one block: a draw is a random mixture of the kernels that new rows
    would add to the present predictive. That is right to first order in 1/n.

    Attributes:
        z: The points' Normal scores.
        nodes: Those of the new rows.
        rho: The bandwidths.
    """

    z: np.ndarray
    nodes: np.ndarray
    rho: np.ndarray

    def weights(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if not self.future.forward:
            return (self._mixtures(rng, size).toarray().astype(np.float32) @ self._kernels).astype(float)
        weights = steps.weights(self.future)
        w = rng.standard_normal((size, len(weights), len(self.rho)))
        end = forward.advance([Coordinate.normal(each) for each in self.z.T], weights, w, self.rho)
        ratio = np.prod([each.ratio for each in end], axis=0)
        return ratio / ratio.sum(axis=1, keepdims=True)

    def moments(self, tick: Tick) -> dict[str, np.ndarray]:
        """The mean and the sd of each column, without the weights of the points where they can be spared."""
        if self.future.forward:
            return self.statistics(tick)
        centre = self.values.mean(axis=0)
        powers = np.hstack([self.values - centre, (self.values - centre) ** 2])
        of_kernels = np.concatenate([each @ powers for each in self._kernel_blocks()])
        found = over_draws(
            lambda rng, batch: self._mixtures(rng, len(batch)) @ of_kernels,
            self.seed,
            self.draws,
            self.batch(),
            tick,
        )
        shift, squares = np.split(found, 2, axis=1)
        return {"mean": centre + shift, "sd": np.sqrt(squares - shift**2)}

    def _mixtures(self, rng: np.random.Generator, size: int) -> Any:
        """Dirichlet weights on a few nodes for each draw, with the variance that the steps would leave."""
        spread = -np.expm1(np.log1p(-(steps.weights(self.future) ** 2)).sum())
        count = int(np.ceil(3 / spread))
        if count > len(self.nodes):
            return sparse.csr_array(
                rng.dirichlet(np.full(len(self.nodes), (1 / spread - 1) / len(self.nodes)), size)
            )
        shares = rng.dirichlet(np.full(count, (1 - spread) / (count * spread - 1)), size)
        places = np.repeat(np.arange(size), count), rng.integers(len(self.nodes), size=shares.size)
        return sparse.csr_array((shares.ravel(), places), (size, len(self.nodes)))

    @cached_property
    def _kernels(self) -> np.ndarray:
        return np.concatenate([each.astype(np.float32) for each in self._kernel_blocks()])

    def _kernel_blocks(self) -> Any:
        for first in range(0, len(self.nodes), _NODES_AT_ONCE):
            log_near = recursion.log_nearness(self.nodes[first : first + _NODES_AT_ONCE], self.z, self.rho)
            yield special.softmax(np.maximum(log_near, log_near.max(axis=1, keepdims=True) - 40), axis=1)


@dataclass(frozen=True, eq=False)
class CopulaJoint(CopulaDensity):
    """Draws of the joint density, and of the last column given the others. `cloud` answers for the margins."""

    cloud: CopulaCloud

    tag: ClassVar[str | None] = "CopulaJoint"
    plot: ClassVar[PlotKind | None] = "joint density"

    def statistics(self, tick: Tick) -> dict[str, np.ndarray]:
        return self.cloud.moments(tick)

    def minimisers(self, loss: Loss, tick: Tick | None) -> dict[str, np.ndarray]:
        return self.cloud.minimisers(loss, tick)

    def start_share(self, x: np.ndarray) -> np.ndarray:
        # The start keeps a fixed weight in the joint density, of which it is then this share.
        weight = np.prod(1 - recursion.step_size(np.arange(1.0, len(self.x) + 1)))
        return weight / np.prod([each.ratio for each in self.evaluate(x)[0]], axis=0)

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        *earlier, last = self.columns.names
        if given is not None:
            if last in (row := one_row(given)):
                raise ModelError(
                    f'The curve is that of the last column, "{last}", given {listing(earlier)}. '
                    "For that of another column, put it last in the data."
                )
            return self.curve_at(kind, at, bare_columns(row, earlier)[0], last)
        if kind != "density":
            return self.cloud.curve(kind, at, None)
        points = self.mesh(_GRID) if at is None else bare_columns(bare_table(at), self.columns.names)
        start, log_density = self.evaluate(points)
        weights = steps.weights(self.future)

        def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
            w = rng.standard_normal((len(batch), len(weights), len(self.rho)))
            return np.prod([each.ratio for each in forward.advance(start, weights, w, self.rho)], axis=0)

        values = np.exp(log_density) * over_draws(simulate, self.seed, self.draws, self.batch())
        return frame(values, pd.MultiIndex.from_arrays(list(points.T), names=self.columns.names))

    def mesh(self, count: int, *, leading: bool = False) -> np.ndarray:
        """A square grid of points over the two columns, or over the `leading` two of more."""
        if len(self.rho) > 2 and not leading:
            raise ModelError(
                f"Give the points as at, a table with the columns {listing(self.columns.names)}."
            )
        low, high = np.quantile(self.cloud.values[:, :2], [0.002, 0.998], axis=0)
        lines = np.linspace(low, high, count)
        return np.stack(np.meshgrid(*lines.T, indexing="ij"), axis=-1).reshape(-1, 2)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> NoReturn:
        raise ModelError(
            'A joint density has no response to predict. Fit a formula such as "y ~ x" for that.'
        )

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        return self.cloud.sample_predictive(new, seed=seed)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"cloud": self.cloud.stored()}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "CopulaJoint":
        return super().restored({**stored, "cloud": CopulaCloud.restored(stored["cloud"])})

    def _future_steps(
        self, x: np.ndarray
    ) -> Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]:
        weights, start = steps.weights(self.future), self.evaluate(x[None])[0]

        def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
            w = rng.standard_normal((size, len(weights), len(self.rho)))
            return forward.last_weights(start, weights, w[..., :-1], self.rho), w[..., -1]

        return draw
