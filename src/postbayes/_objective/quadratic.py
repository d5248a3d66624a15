"""The closed form: a loss that is quadratic in the parameters, under a Gaussian prior, gives a Gaussian posterior.

Both are noticed by fitting a quadratic to values at scattered points, and confirmed at the draws. Here η is the
parameters on the user's scale, which a half-Normal or truncated prior confines to a box.
"""

from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines import polynomials
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.target import CHAINS, Sample
from postbayes._models.compiled import EXISTS, CompiledModel, State
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes.losses._base import Scorer

_MOST_PARAMETERS = 60
_MOST_COEFFICIENTS = 2**26
_MOST_ERROR = 0.1
_FAR = 600.0
_LEAST_ACCEPTANCE = 0.005


class _Rows(Scorer):
    """Each row's loss as a quadratic in z = (η − centre) / scale. It holds only for the rows' own weights."""

    names: tuple[str, ...] = eqx.field(static=True)
    centre: Any
    scale: Any
    table: Any
    coefficients: Any

    def __call__(self, state: State) -> Array:
        z = (_eta(state, self.names) - self.centre) / self.scale
        return polynomials.terms(z, self.table, jnp) @ self.coefficients


@dataclass(frozen=True)
class _Box:
    """η at θ = ∓∞ for each coordinate, which tells how the two are related."""

    first: np.ndarray
    last: np.ndarray

    def theta(self, eta: np.ndarray) -> np.ndarray:
        """θ, which is NaN outside the box."""
        with np.errstate(all="ignore"):
            gap = (eta - self.first) * np.sign(self.last - self.first)
            between = np.log(gap) - np.log((self.last - eta) * np.sign(self.last - self.first))
            return np.where(self._is_free, eta, np.where(self._is_open, np.log(gap), between))

    def eta(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """η, and its slope in θ."""
        with np.errstate(all="ignore"):
            share, span = 1 / (1 + np.exp(-theta)), self.last - self.first
            gap = np.where(self._is_open, np.sign(span) * np.exp(theta), span * share)
            slope = np.where(self._is_open, gap, gap * (1 - share))
        return np.where(self._is_free, theta, self.first + gap), np.where(self._is_free, 1, slope)

    @property
    def _is_free(self) -> np.ndarray:
        return (self.first == -_FAR) & (self.last == _FAR)

    @property
    def _is_open(self) -> np.ndarray:
        return np.abs(self.last) > 1e200


@dataclass(frozen=True)
class Quadratic:
    """A posterior that is a truncated Gaussian at any rate.

    Attributes:
        task: The true task.
        rows: The rows' losses.
        prior: The coefficients of the log prior, in the same z.
        box: Joins η to the unconstrained vector.
    """

    task: Task
    rows: _Rows
    prior: np.ndarray
    box: _Box

    @classmethod
    def of(cls, task: Task) -> "Quadratic | None":
        """The closed form, if the task has one."""
        problem, size = task.problem, task.problem.model.size
        if not task.loss._is_score_loss or problem.parameters.standardised or size > _MOST_PARAMETERS:
            return None
        table = polynomials.monomials(size, 2)
        if len(table) * len(problem.index) > _MOST_COEFFICIENTS:
            return None
        count = len(table) + 4 + 2 * size
        theta = np.random.default_rng(0).uniform(-1.5, 1.5, (count, size))
        if problem.parameters.prior_draws is not None:
            low, middle, high = np.quantile(problem.parameters.prior_draws, [0.25, 0.5, 0.75], axis=0)
            theta = middle + theta * (high - low) / 2
        eta, log_prior, _ = _priors(problem.model, np.vstack([theta, np.outer([-_FAR, _FAR], np.ones(size))]))
        if eta.shape[1] != size or not np.isfinite(eta[:count]).all() or not eta[:count].std(axis=0).all():
            return None
        centre, scale = eta[:count].mean(axis=0), eta[:count].std(axis=0)
        x = polynomials.terms((eta[:count] - centre) / scale, table)
        if (prior := _exact_fit(x, log_prior[:count])) is None:
            return None
        if (coefficients := _exact_fit(x, values := _row_losses(task.objective, theta))) is None:
            return None
        # Where the loss is huge, what passes for rounding can hide all that the calibration must read.
        if np.abs((x @ coefficients - values) @ np.asarray(task.objective.weights)).max() > _MOST_ERROR:
            return None
        names = tuple(name for name, _ in problem.model.layout)
        return cls(task, _Rows(names, centre, scale, table, coefficients), prior, _Box(*eta[count:]))

    def condensed(self) -> Task:
        """The same task at a cost in proportion to the rows, for a rule that does not reweight them."""
        slope, bend = polynomials.gradient_and_hessian(self._total, self.rows.centre.size)
        lowest = self.box.theta(self.rows.centre - self.rows.scale * np.linalg.lstsq(bend, slope)[0])
        pilot = replace(self.task.pilot, start=np.where(np.isfinite(lowest), lowest, self.task.pilot.start))
        problem, objective = (
            replace(self.task.problem, pilot=pilot),
            self.task.objective.replace(scorer=self.rows),
        )
        return replace(self.task, problem=problem, objective=objective, pilot=pilot)

    def sample(self, objective: Objective, draws: int) -> Sample | None:
        """Take `draws` independent draws a chain; or None if the closed form does not hold where they lie."""
        rows, rng, count = self.rows, self.task.run.rng, CHAINS * draws
        if (found := self._gaussian(objective)) is None:
            return None
        mean, root = found
        kept, tried = np.zeros((0, mean.size)), 0
        while len(kept) < count:
            z = mean + rng.standard_normal((4096, mean.size)) @ root.T
            theta = self.box.theta(rows.centre + rows.scale * z)
            inside = np.asarray(np.isfinite(theta).all(axis=1))
            inside &= np.isfinite(_priors(objective.model, np.where(inside[:, None], theta, 0))[2])
            kept, tried = np.vstack([kept, theta[inside]]), tried + len(z)
            if len(kept) < _LEAST_ACCEPTANCE * tried:
                return None
        if not self._holds_at(kept, objective.rate):
            return None
        statistics = {"share_truncated": 1 - len(kept) / tried}
        return Sample(kept[:count].reshape(CHAINS, draws, -1), "exact", statistics)

    @property
    def _total(self) -> np.ndarray:
        return self.rows.coefficients @ np.asarray(self.task.objective.weights)

    def _gaussian(self, objective: Objective) -> tuple[np.ndarray, np.ndarray] | None:
        """The mean of z and a root of its covariance, before truncation. A warp is made to act on η."""
        rows, size, warp = self.rows, self.rows.centre.size, objective.warp
        slope, bend = polynomials.gradient_and_hessian(self._total, size)
        pull, hold = polynomials.gradient_and_hessian(self.prior, size)
        if warp is not None and not warp.is_idle:
            eta, stretch = self.box.eta(warp.centre)
            pivot, stretch = (eta - rows.centre) / rows.scale, stretch / rows.scale
            matrix = stretch[:, None] * warp.matrix / stretch
            shifted = pivot + stretch * warp.shift
            slope, bend = matrix.T @ (slope + bend @ (pivot - matrix @ shifted)), matrix.T @ bend @ matrix
        precision = objective.rate * bend - hold
        try:
            root = np.linalg.inv(np.linalg.cholesky(precision)).T
        except np.linalg.LinAlgError:
            return None
        return root @ root.T @ (pull - objective.rate * slope), root

    def _holds_at(self, theta: np.ndarray, rate: float) -> bool:
        rows, size = self.rows, self.rows.centre.size
        theta = np.resize(theta, (len(rows.table) + 6 + 2 * size, size))
        eta, log_prior, _ = (each[:-2] for each in _priors(self.task.problem.model, theta))
        x = polynomials.terms((eta - rows.centre) / rows.scale, rows.table)
        totals = _row_losses(self.task.objective, theta[:-2]) @ np.asarray(self.task.objective.weights)
        errors = log_prior - x @ self.prior - rate * (totals - x @ self._total)
        return bool(
            np.ptp(errors) < 1e-3 and np.allclose(eta, self.box.eta(theta[:-2])[0], rtol=1e-8, atol=0)
        )


def _exact_fit(x: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """The coefficients, if they leave nothing but rounding."""
    if not np.isfinite(values).all():
        return None
    coefficients = np.linalg.pinv(x) @ values
    return coefficients if np.abs(x @ coefficients - values).max() <= 1e-9 * np.abs(values).max() else None


def _row_losses(objective: Objective, theta: np.ndarray) -> np.ndarray:
    size = min(len(theta), max(32, block_size(objective.weights.size * theta.shape[1], 2**22, 1024)))
    return in_blocks(lambda block: _losses(objective, block), theta, size)


def _eta(state: State, names: tuple[str, ...]) -> Array:
    return jnp.concatenate([state.values[name].ravel() for name in names])


@compiled
def _losses(objective: Objective, theta: Array) -> Array:
    return jnp.where(objective.weights != 0, jax.vmap(objective.losses)(theta), 0)


@compiled
def _priors(model: CompiledModel, theta: Array) -> tuple[Array, Array, Array]:
    """η; the log prior density of η; and that of the vector, which is −∞ where the model does not exist."""
    names = tuple(name for name, _ in model.layout)

    def at(point: Array) -> tuple[Array, Array, Array]:
        state = model(point)
        terms = [term for name, term in state.log_priors.items() if name not in (*model.fixed, EXISTS)]
        return _eta(state, names), jnp.asarray(sum(terms), dtype=float), jnp.asarray(model.log_prior(point))

    return jax.vmap(at)(theta)
