"""The copula rule's posteriors: over one column's density, a joint density, or a binary response's probability."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import sparse, special

from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.progress import Tick
from postbayes._errors import ModelError, listing
from postbayes._models.bare import bare_table
from postbayes._models.prediction import PlotKind
from postbayes._updates.martingale import copula_recursion as recursion
from postbayes._updates.martingale.copula_recursion import BlockSteps, Conditional
from postbayes._updates.martingale.distributions import (
    Atoms,
    Draws,
    Functional,
    Histograms,
    MartingalePredictor,
    RandomWeights,
    curve_table,
)
from postbayes._updates.martingale.rows import (
    SimulateBatch,
    batch_size,
    one_row,
    resample_predictors,
    select_columns,
)
from postbayes.losses import Loss

_MAX_INITIAL_SHARE = 0.25
_EVEN_EDGES = 48
_EDGE_SCORES = np.linspace(-3.6, 3.6, 128)
_MESH_SIDE = 16
_NODES_AT_ONCE = 512
_ROWS_AT_ONCE = 1024

DrawSteps = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]
"""A function that gives, for so many draws, each future step's weight and its Normal score, both (draws, steps)."""


@dataclass(frozen=True, eq=False)
class CopulaFit(MartingalePredictor):
    """What every fit by the copula rule keeps.

    Attributes:
        centre: The mean of each predictor, then of each modelled column.
        scale: Their sds.
        x: The standardised predictors, (n, p).
        orders: The orders in which the rows were visited, (orders, n).
        rho: The modelled columns' bandwidths.
        rho_x: The predictors' bandwidths.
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
        return recursion.required_fineness(self.x, self.rho_x)

    @property
    def step_weights(self) -> np.ndarray:
        """The weight of each step of the future."""
        return recursion.future_weights(self.future, self.fineness)

    def is_remote(self, x: np.ndarray) -> np.ndarray:
        return self.initial_share(x) > _MAX_INITIAL_SHARE if x.size else super().is_remote(x)

    def initial_share(self, x: np.ndarray) -> np.ndarray:
        """How much of the predictive at each row of predictors is still the initial one, Π (1 − αᵢ(x))."""
        x, share = self.standardise(x), np.ones((len(self.orders), len(x)))
        for i, rows in enumerate(self.orders.T):
            share *= 1 - recursion.row_weight(i + 1, self.x[rows], x, self.rho_x)
        return share.mean(axis=0)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Standardise values of the first few columns, counting the predictors first."""
        width = values.shape[-1]
        return (values - self.centre[:width]) / self.scale[:width]


@dataclass(frozen=True, eq=False)
class CopulaDensity(CopulaFit):
    """Draws of the distribution of the last column, given `x`: the values of all the columns before it.

    Attributes:
        scores: Each row's Normal scores when it was visited, (orders, n, d).
        reach: The least and the greatest standardised value of the last column.
    """

    scores: np.ndarray
    reach: np.ndarray

    tag: ClassVar[str | None] = "CopulaDensity"
    has_density: ClassVar[bool] = True

    def read(self, x: np.ndarray, functional: Functional, tick: Tick | None = None) -> PyTree:
        edges, start = self._bins(x)
        simulate = self._simulator(start, x, density=False)
        return self.in_batches(
            lambda rng, batch: functional(Histograms(edges, simulate(rng, batch)), batch),
            self.batch_size,
            tick,
        )

    def predictive(self, x: np.ndarray) -> Histograms:
        edges, start = self._bins(x)
        return Histograms(edges, start.cdf[None])

    def plotting_range(self, x: np.ndarray) -> tuple[float, float]:
        low, high = self.predictive(x).quantile(np.array([0.002, 0.998]))[0]
        return low, high

    def density(self, points: np.ndarray, x: np.ndarray) -> np.ndarray:
        y = (points - self.centre[-1]) / self.scale[-1]
        start = self._last_column(y, x)
        density = np.exp(recursion.log_density(y, start.ratio)) / self.scale[-1]
        return density * self.in_batches(self._simulator(start, x, density=True), self.batch_size)

    def cdf(self, points: np.ndarray, x: np.ndarray) -> np.ndarray:
        start = self._last_column((points - self.centre[-1]) / self.scale[-1], x)
        return self.in_batches(self._simulator(start, x, density=False), self.batch_size)

    def log_score(self, data: Any) -> pd.Series:
        y, x, index = self.columns.read(data, response=True)
        return pd.Series(self.evaluate(np.hstack([x, y]))[1], index, name="log_score")

    def evaluate(self, points: np.ndarray) -> tuple[list[Conditional], np.ndarray]:
        """The predictive and its log density at rows that hold the predictors, then some modelled columns."""
        x, y = np.split(self.standardise(points), [len(self.rho_x)], axis=1)
        state = recursion.evaluate(y, x, self.scores, self.x[self.orders], self.rho, self.rho_x)
        by_column = recursion.log_density(y, np.column_stack([column.ratio for column in state]))
        return state, by_column.sum(axis=1) - np.log(self.scale[x.shape[1] : points.shape[1]]).sum()

    @property
    def batch_size(self) -> int:
        """How many draws share a stream. It is the same for every question."""
        draws_every_step = self.future.forward or len(self.centre) > 1
        return batch_size(self.draws, len(self.step_weights) * len(self.rho) if draws_every_step else 1)

    def _last_column(self, y: np.ndarray, x: np.ndarray) -> Conditional:
        """The last column's predictive at its standardised values `y`."""
        predictors, earlier = np.split(self.standardise(x)[None], [len(self.rho_x)], axis=1)
        points = np.column_stack([np.tile(earlier, (len(y), 1)), y])
        state = recursion.evaluate(points, predictors, self.scores, self.x[self.orders], self.rho, self.rho_x)
        return state[-1]

    def _bins(self, x: np.ndarray) -> tuple[np.ndarray, Conditional]:
        """Edges that lie evenly over all the range and closely where the mass is, and the predictive at them."""
        even = np.linspace(min(self.reach[0] - 2, -5), max(self.reach[1] + 2, 5), _EVEN_EDGES)
        edges, state = even, self._last_column(even, x)
        for wanted in (_EDGE_SCORES[::4], _EDGE_SCORES):  # The first round finds a narrow peak.
            scores = np.maximum.accumulate(state.score())
            edges = np.sort(np.concatenate([even, np.interp(wanted, scores, edges)]))
            state = self._last_column(edges, x)
        return self.centre[-1] + self.scale[-1] * edges, state

    def _simulator(self, start: Conditional, x: np.ndarray, *, density: bool) -> SimulateBatch:
        """A function that gives a batch's cdfs at the points, or else the factors by which their density grew."""
        tables = None if self.future.forward else BlockSteps.for_bandwidth(self.rho[-1])
        draw_steps, step_weights = self._step_sampler(x), self.step_weights

        def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
            if tables is None:
                weights, w = draw_steps(rng, len(batch))
                (end,) = recursion.simulate_forward([start], weights, w[..., None], self.rho[-1:])
                return end.ratio if density else end.cdf
            if x.size:
                blocks = tables.group_into_blocks(*draw_steps(rng, len(batch)))
            else:
                blocks = tables.draw_equal_blocks(rng, len(batch), step_weights)
            return tables.advance(start.cdf, blocks, density=density)

        return simulate

    def _step_sampler(self, x: np.ndarray) -> DrawSteps:
        """The future steps as they are felt at `x`."""
        weights = self.step_weights
        log_k = recursion.log_kernel(self.standardise(x)[None], self.x, self.rho_x)[0]

        def draw(rng: np.random.Generator, draws: int) -> tuple[np.ndarray, np.ndarray]:
            w = rng.standard_normal((draws, len(weights)))
            if not x.size:
                return weights, w
            rows = resample_predictors(rng, len(self.x), draws, len(weights))
            if self.future.forward:
                return recursion.local_weight(weights, log_k[rows]), w
            return recursion.equal_local_weight(self.future, self.fineness, log_k)[rows], w

        return draw


@dataclass(frozen=True, eq=False)
class CopulaCloud(RandomWeights):
    """Draws of the joint distribution as weights on points that follow the predictive.

    Without `forward`, the whole future is one block: a draw is a random mixture of the kernels that new rows
    would add to the present predictive. That is right to first order in 1/n.

    Attributes:
        z: The points' Normal scores.
        nodes: The Normal scores that new rows may have.
        rho: The bandwidths.
    """

    z: np.ndarray
    nodes: np.ndarray
    rho: np.ndarray

    def draw_weights(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if not self.future.forward:
            return (self._draw_mixtures(rng, size).toarray().astype(np.float32) @ self._kernels).astype(float)
        start = [Conditional.normal(column) for column in self.z.T]
        ratio = _joint_density_ratio(start, recursion.future_weights(self.future), self.rho, rng, size)
        return ratio / ratio.sum(axis=1, keepdims=True)

    def default_draws(self, tick: Tick) -> Draws:
        if self.future.forward:
            return super().default_draws(tick)
        # The moments of a mixture follow from those of its kernels, which spares the points' weights.
        centre = self.values.mean(axis=0)
        powers = np.hstack([self.values - centre, (self.values - centre) ** 2])
        by_kernel = np.concatenate([kernels @ powers for kernels in self._kernel_blocks()])
        moments = self.in_batches(
            lambda rng, batch: self._draw_mixtures(rng, len(batch)) @ by_kernel, self.batch_size, tick
        )
        shift, squares = np.split(moments, 2, axis=1)
        return {"mean": centre + shift, "sd": np.sqrt(squares - shift**2)}

    def _draw_mixtures(self, rng: np.random.Generator, size: int) -> sparse.csr_array:
        """Dirichlet weights on a few nodes for each draw, with the steps' share of variance, 1 − Π (1 − α²)."""
        variance = -np.expm1(np.log1p(-(recursion.future_weights(self.future) ** 2)).sum())
        count, nodes = math.ceil(3 / variance), len(self.nodes)
        if count > nodes:
            return sparse.csr_array(rng.dirichlet(np.full(nodes, (1 / variance - 1) / nodes), size))
        shares = rng.dirichlet(np.full(count, (1 - variance) / (count * variance - 1)), size)
        cells = np.repeat(np.arange(size), count), rng.integers(nodes, size=shares.size)
        return sparse.csr_array((shares.ravel(), cells), (size, nodes))

    @cached_property
    def _kernels(self) -> np.ndarray:
        return np.concatenate([kernels.astype(np.float32) for kernels in self._kernel_blocks()])

    def _kernel_blocks(self) -> Iterator[np.ndarray]:
        """Each node's kernel as weights on the points, a few nodes at a time."""
        for first in range(0, len(self.nodes), _NODES_AT_ONCE):
            log_k = recursion.log_kernel(self.nodes[first : first + _NODES_AT_ONCE], self.z, self.rho)
            yield special.softmax(np.maximum(log_k, log_k.max(axis=1, keepdims=True) - 40), axis=1)


@dataclass(frozen=True, eq=False)
class CopulaJoint(CopulaDensity):
    """Draws of the joint density, and of the last column given the others. `cloud` answers for the margins."""

    cloud: CopulaCloud

    tag: ClassVar[str | None] = "CopulaJoint"
    plot: ClassVar[PlotKind | None] = "joint density"

    def default_draws(self, tick: Tick) -> Draws:
        return self.cloud.default_draws(tick)

    def minimise(self, loss: Loss, tick: Tick | None) -> Draws:
        return self.cloud.minimise(loss, tick)

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        return self.cloud.sample_predictive(new, seed=seed)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> NoReturn:
        raise ModelError(
            'A joint density has no response to predict. Fit a formula such as "y ~ x" for that.'
        )

    def initial_share(self, x: np.ndarray) -> np.ndarray:
        # The initial Normal keeps a fixed weight in the joint density, of which it is then this share.
        weight = np.prod(1 - recursion.step_size(np.arange(1.0, len(self.x) + 1)))
        return weight / np.prod([column.ratio for column in self.evaluate(x)[0]], axis=0)

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        *earlier, last = self.columns.names
        if given is not None:
            row = one_row(given)
            if last in row:
                raise ModelError(
                    f'The curve is that of the last column, "{last}", given {listing(earlier)}. '
                    "For that of another column, put it last in the data."
                )
            return self.column_curve(kind, at, select_columns(row, earlier)[0], last)
        if kind != "density":
            return self.cloud.curve(kind, at, None)
        points = self.mesh(_MESH_SIDE) if at is None else select_columns(bare_table(at), self.columns.names)
        start, log_density = self.evaluate(points)
        weights = self.step_weights
        ratios = self.in_batches(
            lambda rng, batch: _joint_density_ratio(start, weights, self.rho, rng, len(batch)),
            self.batch_size,
        )
        index = pd.MultiIndex.from_arrays(list(points.T), names=self.columns.names)
        return curve_table(np.exp(log_density) * ratios, index)

    def mesh(self, count: int, *, leading: bool = False) -> np.ndarray:
        """A square grid of points over the two columns, or over the `leading` two of more."""
        if len(self.rho) > 2 and not leading:
            raise ModelError(
                f"Give the points as at, a table with the columns {listing(self.columns.names)}."
            )
        low, high = np.quantile(self.cloud.values[:, :2], [0.002, 0.998], axis=0)
        lines = np.linspace(low, high, count)
        return np.stack(np.meshgrid(*lines.T, indexing="ij"), axis=-1).reshape(-1, 2)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"cloud": self.cloud.stored()}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        return super().restored({**stored, "cloud": CopulaCloud.restored(stored["cloud"])})

    def _step_sampler(self, x: np.ndarray) -> DrawSteps:
        weights, start = self.step_weights, self.evaluate(x[None])[0]

        def draw(rng: np.random.Generator, draws: int) -> tuple[np.ndarray, np.ndarray]:
            w = rng.standard_normal((draws, len(weights), len(self.rho)))
            return recursion.weights_on_next_column(start, weights, w[..., :-1], self.rho), w[..., -1]

        return draw


def _joint_density_ratio(
    start: list[Conditional], weights: np.ndarray, rho: np.ndarray, rng: np.random.Generator, draws: int
) -> np.ndarray:
    """Draws of the factor by which the future steps multiply the joint density, (draws, points)."""
    w = rng.standard_normal((draws, len(weights), len(rho)))
    return np.prod([column.ratio for column in recursion.simulate_forward(start, weights, w, rho)], axis=0)


@dataclass(frozen=True, eq=False)
class CopulaClassifier(CopulaFit):
    """Draws of the probability of a binary response's second label, at any predictors.

    Attributes:
        y: The labels, 0 or 1.
        chances: Each row's probability when it was visited, (orders, n, 1).
    """

    y: np.ndarray
    chances: np.ndarray

    tag: ClassVar[str | None] = "CopulaClassifier"

    def read(self, x: np.ndarray, functional: Functional, tick: Tick | None = None) -> PyTree:
        q = self.probabilities(x[None], tick)
        return functional(Atoms(np.array([0.0, 1.0]), np.hstack([1 - q, q])), np.arange(len(q)))

    def default_draws(self, tick: Tick) -> Draws:
        return {"probability": self.probabilities(self.columns.predictors()[None], tick)[:, 0]}

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        x, index = self.read_predictors(new)
        q, expected = self.probabilities(x), self._predictive_probability(self.standardise(x))
        lower, upper = np.quantile(q, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        return pd.DataFrame({"mean": expected, "sd": q.std(axis=0), "lower": lower, "upper": upper}, index)

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        q = self.probabilities(self.read_predictors(new)[0])
        return (np.random.default_rng(seed).random(q.shape) < q).astype(int)

    def log_score(self, data: Any) -> pd.Series:
        y, x, index = self.columns.read(data, response=True)
        q = self._predictive_probability(self.standardise(x))
        return pd.Series(np.log(np.where(y[:, 0] > 0, q, 1 - q)), index, name="log_score")

    def probabilities(self, x: np.ndarray, tick: Tick | None = None) -> np.ndarray:
        """Each draw's probability at each row of predictors."""
        parts = np.array_split(self.standardise(x), math.ceil(len(x) / _ROWS_AT_ONCE))
        return np.hstack([self._simulate(part, tick) for part in parts])

    def _predictive_probability(self, x: np.ndarray) -> np.ndarray:
        """The probability after the observed rows, at standardised predictors."""
        q = np.full((len(self.orders), len(x)), 0.5)
        for i, rows in enumerate(self.orders.T):
            weight = self.rho * recursion.row_weight(i + 1, self.x[rows], x, self.rho_x)
            q = recursion.update_probability(q, self.chances[:, i], self.y[rows, None], weight)
        return q.mean(axis=0)

    def _simulate(self, x: np.ndarray, tick: Tick | None) -> np.ndarray:
        # Future labels are drawn at the observed predictors, so the probabilities there are carried along.
        points, count, alphas = np.vstack([self.x, x]), len(self.x), self.step_weights
        start, log_k = self._predictive_probability(points), recursion.log_kernel(self.x, points, self.rho_x)
        if self.future.forward:
            table = np.exp(np.minimum(log_k, 100))
        else:
            table = recursion.equal_local_weight(self.future, self.fineness, log_k)

        def simulate(rng: np.random.Generator, batch: np.ndarray) -> np.ndarray:
            rows = resample_predictors(rng, count, len(batch), len(alphas))
            uniforms = rng.random(rows.shape)
            q = _simulate_labels(start, table, alphas, rows, uniforms, self.rho, self.future.forward)
            return q[:, count:]

        return self.in_batches(simulate, batch_size(self.draws, len(alphas) * count / 32, 64), tick)


@compiled
def _simulate_labels(
    start: Array, table: Array, alphas: Array, rows: Array, uniforms: Array, rho: Array, forward: bool
) -> Array:
    """Each draw's probabilities at the points, after new labels at the observed `rows`, (draws, steps).

    `table` holds the kernel between each observed row and each point or, for equal steps, the row's weight there.
    """

    def step(q: PyTree, inputs: PyTree) -> tuple[PyTree, None]:
        alpha, row, uniform = inputs
        r, weight = q[jnp.arange(len(q)), row, None], table[row]
        if forward:
            weight = alpha * weight / (1 - alpha + alpha * weight)
        label = 1.0 * (uniform[:, None] < r)
        return recursion.update_probability(q, r, label, rho * weight, jnp), None

    return jax.lax.scan(step, jnp.tile(start, (len(rows), 1)), (alphas, rows.T, uniforms.T))[0]
