"""Independent draws from the two posteriors that are known in closed form.

One is the conjugate Normal regression under a power of its likelihood. The other is the Gaussian posterior of a loss
that is quadratic in the parameters, under a Gaussian prior. Such a loss and prior are noticed by fitting a quadratic
to values at scattered points, and confirmed at the draws. Here η is the parameters on the user's scale, which a
half-Normal or truncated prior confines to a box.
"""

from dataclasses import dataclass, replace
from typing import Self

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

_MAX_PARAMETERS = 60
_MAX_COEFFICIENTS = 2**26
_MAX_ERROR = 0.1
_FAR = 600.0
_MIN_ACCEPTANCE = 0.005


def sample_conjugate(task: Task, objective: Objective, draws: int) -> Sample | None:
    """Take `draws` draws a chain, or give None unless this is a conjugate prior times a power of the likelihood."""
    form, rng = task.problem.conjugate, task.run.rng
    if form is None or not task.loss._is_log_loss or not objective.with_prior or objective.is_adjusted:
        return None

    # Least squares by QR on the rows and the prior's pseudo-rows. The last pivot is the residual's length.
    weights, size = objective.rate * np.asarray(objective.weights), form.mean.size
    rows = np.sqrt(weights)[:, None] * np.column_stack([form.x @ form.root, form.y - form.x @ form.mean])
    factor = np.asarray(np.linalg.qr(np.vstack([rows, np.eye(size, size + 1)]), mode="r"))
    a, b = form.a + weights.sum() / 2, form.b + factor[size, size] ** 2 / 2
    sigma = np.sqrt(b / np.maximum(rng.standard_gamma(a, CHAINS * draws), 1e-200))
    white = factor[:size, size] + sigma[:, None] * rng.standard_normal((sigma.size, size))
    coefficients = form.mean + white @ (form.root @ np.linalg.inv(factor[:size, :size])).T
    return Sample(form.unconstrained(coefficients, sigma).reshape(CHAINS, draws, -1), "exact")


class _QuadraticScorer(Scorer):
    """Each row's loss as a quadratic in z = (η − centre) / scale. It holds only for the rows' own weights."""

    names: tuple[str, ...] = eqx.field(static=True)
    centre: np.ndarray
    scale: np.ndarray
    monomials: np.ndarray
    coefficients: np.ndarray

    def __call__(self, state: State) -> Array:
        z = (_eta(state, self.names) - self.centre) / self.scale
        return polynomials.terms(z, self.monomials, jnp) @ self.coefficients


@dataclass(frozen=True)
class _Box:
    """The values of η at θ = −∞ and +∞, which tell for each coordinate how η and the unconstrained θ are related."""

    first: np.ndarray
    last: np.ndarray

    def theta(self, eta: np.ndarray) -> np.ndarray:
        """θ, which is NaN outside the box."""
        with np.errstate(all="ignore"):
            sign = np.sign(self.last - self.first)
            log_gap = np.log((eta - self.first) * sign)
            logit = log_gap - np.log((self.last - eta) * sign)
        return np.select([self._is_real_line, self._is_half_line], [eta, log_gap], logit)

    def eta(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """η, and its derivative in θ."""
        with np.errstate(all="ignore"):
            share, span = 1 / (1 + np.exp(-theta)), self.last - self.first
            gap = np.where(self._is_half_line, np.sign(span) * np.exp(theta), span * share)
            derivative = np.where(self._is_half_line, gap, gap * (1 - share))
        return np.where(self._is_real_line, theta, self.first + gap), np.where(
            self._is_real_line, 1, derivative
        )

    @property
    def _is_real_line(self) -> np.ndarray:
        return (self.first == -_FAR) & (self.last == _FAR)

    @property
    def _is_half_line(self) -> np.ndarray:
        return np.abs(self.last) > 1e200


@dataclass(frozen=True)
class Quadratic:
    """A posterior that is a truncated Gaussian at any rate.

    Attributes:
        task: The true task.
        scorer: The rows' losses.
        prior: The coefficients of the log prior, in the same z.
        box: The map between η and the unconstrained vector.
    """

    task: Task
    scorer: _QuadraticScorer
    prior: np.ndarray
    box: _Box

    @classmethod
    def of(cls, task: Task) -> Self | None:
        """The closed form, if the task has one."""
        problem, size = task.problem, task.problem.model.size
        if not task.loss._is_score_loss or problem.parameters.standardised or size > _MAX_PARAMETERS:
            return None
        monomials = polynomials.monomials(size, 2)
        if len(monomials) * len(problem.index) > _MAX_COEFFICIENTS:
            return None

        count = len(monomials) + 4 + 2 * size
        theta = np.random.default_rng(0).uniform(-1.5, 1.5, (count, size))
        if problem.parameters.prior_draws is not None:
            low, middle, high = np.quantile(problem.parameters.prior_draws, [0.25, 0.5, 0.75], axis=0)
            theta = middle + theta * (high - low) / 2
        eta, log_prior, _ = _priors(problem.model, np.vstack([theta, np.outer([-_FAR, _FAR], np.ones(size))]))
        box, eta = _Box(*eta[count:]), eta[:count]
        if eta.shape[1] != size or not np.isfinite(eta).all() or not eta.std(axis=0).all():
            return None

        centre, scale = eta.mean(axis=0), eta.std(axis=0)
        terms = polynomials.terms((eta - centre) / scale, monomials)
        prior = _exact_fit(terms, log_prior[:count])
        if prior is None:
            return None
        losses = _row_losses(task.objective, theta)
        coefficients = _exact_fit(terms, losses)
        if coefficients is None:
            return None
        # Where the loss is huge, what passes for rounding can hide all that the calibration must read.
        if np.abs((terms @ coefficients - losses) @ np.asarray(task.objective.weights)).max() > _MAX_ERROR:
            return None
        names = tuple(name for name, _ in problem.model.layout)
        return cls(task, _QuadraticScorer(names, centre, scale, monomials, coefficients), prior, box)

    def cheap_task(self) -> Task:
        """The same task at a cost in proportion to the rows, for a rule that does not reweight them."""
        task, scorer = self.task, self.scorer
        gradient, hessian = polynomials.gradient_and_hessian(self._total, scorer.centre.size)
        minimiser = self.box.theta(scorer.centre - scorer.scale * np.linalg.lstsq(hessian, gradient)[0])
        pilot = replace(task.pilot, start=np.where(np.isfinite(minimiser), minimiser, task.pilot.start))
        problem = replace(task.problem, pilot=pilot)
        return replace(task, problem=problem, objective=task.objective.replace(scorer=scorer), pilot=pilot)

    def sample(self, objective: Objective, draws: int) -> Sample | None:
        """Take `draws` independent draws a chain, by rejection; or None if the closed form does not hold there."""
        try:
            mean, root = self._untruncated(objective)
        except np.linalg.LinAlgError:
            return None
        count, kept, tried = CHAINS * draws, np.zeros((0, mean.size)), 0
        while len(kept) < count:
            z = mean + self.task.run.rng.standard_normal((4096, mean.size)) @ root.T
            theta = self.box.theta(self.scorer.centre + self.scorer.scale * z)
            is_inside = np.asarray(np.isfinite(theta).all(axis=1))
            is_inside &= np.isfinite(_priors(objective.model, np.where(is_inside[:, None], theta, 0))[2])
            kept, tried = np.vstack([kept, theta[is_inside]]), tried + len(z)
            if len(kept) < _MIN_ACCEPTANCE * tried:
                return None
        if not self._holds_at(kept, objective.rate):
            return None
        statistics = {"share_truncated": 1 - len(kept) / tried}
        return Sample(kept[:count].reshape(CHAINS, draws, -1), "exact", statistics)

    @property
    def _total(self) -> np.ndarray:
        return self.scorer.coefficients @ np.asarray(self.task.objective.weights)

    def _untruncated(self, objective: Objective) -> tuple[np.ndarray, np.ndarray]:
        """The mean of z and a root of its covariance, before truncation."""
        scorer, size, adjustment = self.scorer, self.scorer.centre.size, objective.adjustment
        gradient, hessian = polynomials.gradient_and_hessian(self._total, size)
        prior_gradient, prior_hessian = polynomials.gradient_and_hessian(self.prior, size)
        if adjustment is not None and not adjustment.is_idle:
            # The adjustment is made to act on z, where it reads the loss at intercept + matrix @ z.
            eta, derivative = self.box.eta(adjustment.centre)
            centre, derivative = (eta - scorer.centre) / scorer.scale, derivative / scorer.scale
            matrix = derivative[:, None] * adjustment.matrix / derivative
            intercept = centre - matrix @ (centre + derivative * adjustment.shift)
            gradient, hessian = matrix.T @ (gradient + hessian @ intercept), matrix.T @ hessian @ matrix
        precision = objective.rate * hessian - prior_hessian
        root = np.linalg.inv(np.linalg.cholesky(precision)).T
        return root @ root.T @ (prior_gradient - objective.rate * gradient), root

    def _holds_at(self, theta: np.ndarray, rate: float) -> bool:
        """Whether the quadratics give the true log density at these draws."""
        scorer, size, objective = self.scorer, self.scorer.centre.size, self.task.objective
        # With as many points as `of` took, the ends of the box included, nothing compiles anew.
        theta = np.resize(theta, (len(scorer.monomials) + 6 + 2 * size, size))
        eta, log_prior, _ = (values[:-2] for values in _priors(self.task.problem.model, theta))
        terms = polynomials.terms((eta - scorer.centre) / scorer.scale, scorer.monomials)
        totals = _row_losses(objective, theta[:-2]) @ np.asarray(objective.weights)
        errors = log_prior - terms @ self.prior - rate * (totals - terms @ self._total)
        is_same_box = np.allclose(eta, self.box.eta(theta[:-2])[0], rtol=1e-8, atol=0)
        return bool(np.ptp(errors) < 1e-3 and is_same_box)


def _exact_fit(terms: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """The least-squares coefficients, if they leave nothing but rounding."""
    if not np.isfinite(values).all():
        return None
    coefficients = np.linalg.pinv(terms) @ values
    is_exact = np.abs(terms @ coefficients - values).max() <= 1e-9 * np.abs(values).max()
    return coefficients if is_exact else None


def _row_losses(objective: Objective, theta: np.ndarray) -> np.ndarray:
    size = min(len(theta), max(32, block_size(objective.weights.size * theta.shape[1], 2**22, 1024)))
    return in_blocks(lambda block: _losses(objective, block), theta, size)


@compiled
def _losses(objective: Objective, theta: Array) -> Array:
    return jnp.where(objective.weights != 0, jax.vmap(objective.losses)(theta), 0)


def _eta(state: State, names: tuple[str, ...]) -> Array:
    return jnp.concatenate([state.values[name].ravel() for name in names])


@compiled
def _priors(model: CompiledModel, theta: Array) -> tuple[Array, Array, Array]:
    """η; the log prior density of η; and that of the vector, which is −∞ where the model does not exist."""
    names = tuple(name for name, _ in model.layout)

    def at_point(point: Array) -> tuple[Array, Array, Array]:
        state = model(point)
        terms = [term for name, term in state.log_priors.items() if name not in (*model.fixed, EXISTS)]
        return _eta(state, names), jnp.asarray(sum(terms), dtype=float), jnp.asarray(model.log_prior(point))

    return jax.vmap(at_point)(theta)
