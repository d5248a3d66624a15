"""The parametric martingale posterior of Fong and Yiu: natural-gradient steps on rows simulated by the model.

    θᵢ = θᵢ₋₁ + I(θᵢ₋₁)⁻¹ s(θᵢ₋₁, yᵢ) / i

A step has the mean 0 and the covariance I⁻¹ / i². So after k of them, one Normal term with the covariance
I(θ)⁻¹ Σ 1/i², summed over n + k < i ≤ N, stands for all the rest.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import polygamma

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._errors import FitError, ModelError, listing
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import log_density, unwrap
from postbayes._models.distributions.cumulative import OrderedCategory
from postbayes._models.distributions.properties import (
    classes_with_fisher_information,
    closed_forms,
    innermost,
)
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective.rates.minimiser import RefusedError, find_minimiser, measure_curvature
from postbayes._objective.rates.noise_bias import find_noise_bias
from postbayes._objective.task import Task, prepare, refuse_unassigned
from postbayes._objective.values import location_coordinates
from postbayes._updates.base import Fitted, Need, Outcome, outcome_of
from postbayes._updates.martingale.rows import Future, Horizon, SimulateBatch, new_seed, simulate_in_batches
from postbayes._updates.martingale.rules import BuiltIn
from postbayes._validation import whole_number
from postbayes.losses import Log, Loss

_MIN_STEPS, _MAX_STEPS = 5, 100
_NEWTON_ITERATIONS = 12
_MAX_NOISE_BIAS = 0.35

_WORK_BUDGET = 10_000
"""In steps times Normal rows: the most for a draw by default, and the most in one compiled call."""


@dataclass(frozen=True, repr=False)
class Parametric(BuiltIn):
    r"""The model's own predictive at an estimate, which learns by natural-gradient steps.

    From the maximum likelihood estimate, $\theta_i = \theta_{i-1} + I(\theta_{i-1})^{-1} s(\theta_{i-1}, y_i) / i$,
    with $s$ the score of a row that the model simulates. The prior is not used. The spread is the model's
    own, so it is too narrow or too wide if the model is wrong.

    Attributes:
        steps: How many rows to simulate before a Normal term stands for all the rest. By default 100, and
            fewer beyond 100 observed rows, where that term is nearly exact.

    References:
        Fong and Yiu, the parametric martingale posterior.
    """

    _: KW_ONLY
    steps: int | None = None

    _uses_model: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.steps is not None:
            object.__setattr__(self, "steps", whole_number("Parametric", "steps", self.steps, 0))

    def _needs(self) -> tuple[Need, ...]:
        advice = 'Parametric() needs a model. Give a formula such as "y ~ 1", or use predictives.Copula().'
        return (Need(Capability.PARAMETERS, refusal=advice),)

    def _check_loss(self, loss: Loss) -> None:
        if not loss._is_log_loss:
            raise ModelError(
                f"Parametric() gives the model's own parameters, which minimise the log loss and not {loss!r}. "
                "Use predictives.Urn()."
            )

    def _fit_model(self, problem: Problem, loss: Loss, horizon: Horizon, run: Run) -> Outcome:
        refuse_unassigned(problem)
        if (problem.scale != 1).any():
            raise ModelError(
                "Parametric() simulates rows from the model as it stands, so it cannot honour a scaled likelihood. "
                "Use predictives.Urn()."
            )
        problem.refuse_partial("Parametric()")
        if problem.likelihood.is_censored:
            raise ModelError("Parametric() simulates rows, but not how they are censored. Use Bootstrap().")
        run.progress.stage("Finding a start")
        task = prepare(problem, Log(), run)
        future = horizon.after(problem.count)
        effort = _row_effort(task)
        estimate, correction = _maximum_likelihood(task), _noise_correction(task)
        start = estimate + correction
        theta = _simulate(task, start, future, self._step_count(future, effort), effort)
        if correction.any():  # The noise is then estimated from n − p rows, and not from n.
            is_noise = ~location_coordinates(problem, start)
            stretch = np.sqrt(problem.count / (problem.count - np.sum(~is_noise)))
            theta = np.where(is_noise, start + stretch * (theta - start), theta)
        run.record.choose(priors={})
        run.record.note(
            "The prior is not used, and the spread is the model's own: it holds only if the model does."
        )
        return outcome_of(Fitted(task, task.objective, theta, start, is_gibbs=False), start[None])

    def _step_count(self, future: Future, effort: int) -> int:
        """How many rows to simulate before the Normal tail."""
        remaining = future.end - future.count
        if future.forward:
            return int(remaining)
        if self.steps is not None:
            return int(min(self.steps, remaining))
        # A step costs a pass over the rows, and the more rows, the nearer to Normal is the tail.
        affordable = min(_MAX_STEPS, _WORK_BUDGET // (future.count * effort))
        return int(min(affordable, remaining)) if affordable >= _MIN_STEPS else 0


def _row_effort(task: Task) -> int:
    """How many Normal rows' work a row's Fisher information takes. A model that has none is refused here."""
    efforts: list[int] = []

    def inspect(theta: Array) -> None:
        for site in task.problem.model(theta).sites:
            efforts.append(closed_forms(_scalar_distribution(site)).fisher_effort)

    with TRACING:
        jax.eval_shape(inspect, task.pilot.start)
    return max(efforts)


def _maximum_likelihood(task: Task) -> np.ndarray:
    try:
        return find_minimiser(task, "Parametric()").theta
    except RefusedError as error:
        raise ModelError(
            f"Parametric() starts at the maximum likelihood estimate and uses no prior, but {error.reason}. "
            "Use Bayes()."
        ) from None


def _noise_correction(task: Task) -> np.ndarray:
    """The move from the maximum likelihood estimate to unbiased noise, where the parameters are many for the rows."""
    size = task.problem.model.size
    # The noise is too small by about p / √(2n) standard errors.
    if size - 1 < _MAX_NOISE_BIAS * np.sqrt(2 * task.problem.count):
        return np.zeros(size)
    spread = measure_curvature(task, "Parametric()", corrected=True)
    bias = find_noise_bias(task, spread, spread.covariance)
    if bias is None:
        return np.zeros(size)
    task.run.record.note(
        "The noise starts from its unbiased estimate, since the rows are few for the parameters."
    )
    return bias.correction()


def _simulate(task: Task, start: np.ndarray, future: Future, steps: int, effort: int) -> np.ndarray:
    """The unconstrained draws: so many steps from the start, and then the Normal tail."""
    problem, model = task.problem, task.problem.model
    shares = problem.frequency / problem.count
    tail_variance = polygamma(1, future.count + steps + 1)  # ψ′(m) = Σ 1/i² over i ≥ m.
    if future.horizon is not None:
        tail_variance -= polygamma(1, future.end + 1)
    if steps:
        size, shared_root = block_size(len(shares) * model.size, 2**17, 256), None
        per_call = math.ceil(steps / math.ceil(steps * len(shares) * effort / _WORK_BUDGET))
        step_sizes = 1 / (future.count + 1.0 + np.arange(steps))
        calls = np.pad(step_sizes, (0, -steps % per_call)).reshape(-1, per_call)
    else:
        size, calls = block_size(model.size**2, 2**17, 256), ()
        shared_root = _inverse_fisher_roots(model, shares, start[None])

    def simulate(rng: np.random.Generator, _: np.ndarray) -> np.ndarray:
        theta = np.tile(start, (size, 1))
        for step_sizes in calls:
            rows = rng.choice(len(shares), (size, len(step_sizes)), p=shares)
            keys = rng.integers(2**32, size=rows.shape).astype(np.uint32)
            theta = _natural_gradient_steps(model, shares, theta, step_sizes, rows, keys)
        if not tail_variance:
            return theta
        roots = _inverse_fisher_roots(model, shares, theta) if shared_root is None else shared_root
        noise = (roots @ rng.standard_normal((*theta.shape, 1)))[..., 0]
        return _move_draws(model, theta, np.sqrt(tail_variance) * noise)

    task.run.record.choose(steps=steps)
    future.report(task.run.record, f"{steps:,} steps and a Normal tail" if steps else "a Normal tail")
    return _draw_within_range(simulate, size, task.run)


def _draw_within_range(simulate: SimulateBatch, size: int, run: Run) -> np.ndarray:
    """As many draws as were asked for. Those that left the parameters' range are counted and replaced."""
    kept, done, failed, text = [], 0, 0, ""
    while done < run.draws:
        tick = run.progress.stage("Simulating")
        theta = simulate_in_batches(simulate, new_seed(run.rng), run.draws - done, size, tick)
        kept.append(theta[np.isfinite(theta).all(axis=1)])
        done += len(kept[-1])
        failed += len(theta) - len(kept[-1])
        text = f"In {failed:,} of {failed + done:,} draws a step took the parameters out of their range"
        if failed > max(done, 20):
            raise FitError(
                f"{text}. The rows are too few for Parametric(). Use Bayes() or predictives.Urn()."
            )
    if not failed:
        verdict, text = "pass", "No draw left the parameters' range."
    elif failed <= 0.002 * done:
        verdict, text = "note", f"{text}. They were replaced, and are too few to matter."
        run.record.note(text)
    else:
        verdict = "warn"
        text += ". They were replaced, which shifts the posterior. Use Bayes(), or predictives.Urn()."
        run.record.warn(text)
    run.record.choose(failed_draws=failed)
    run.record.assess("failed draws", failed, verdict, text)
    return np.concatenate(kept)


@compiled
def _natural_gradient_steps(
    model: CompiledModel, shares: Array, theta: Array, step_sizes: Array, rows: Array, keys: Array
) -> Array:
    """Move each draw by new responses at the observed `rows`. Those and the `keys` are (draws, steps)."""

    def step(theta: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        step_size, row, key = inputs
        finite = jnp.nan_to_num(theta)  # A sampler that rejects may never return from NaN.
        score = jax.grad(_simulated_log_density)(finite, model, row, key)
        direction = jnp.linalg.solve(_fisher_information(model, shares, theta), score)
        return _move(model, theta, step_size * direction), None

    def run_draw(start: Array, rows: Array, keys: Array) -> Array:
        return jax.lax.scan(step, start, (step_sizes, rows, keys))[0]

    return jax.vmap(run_draw)(theta, rows, keys)


def _simulated_log_density(theta: Array, model: CompiledModel, row: Array, key: Array) -> Array:
    """The log density of a response that is simulated for this row, and then held fixed."""
    total, first = jnp.zeros(()), 0
    for site in model(theta).sites:
        count = math.prod(site.shape)
        distribution = _row_distribution(site, jnp.clip(row - first, 0, count - 1))
        y = jax.lax.stop_gradient(jax.lax.stop_gradient(distribution).sample(jax.random.key(key)))
        total += jnp.where((first <= row) & (row < first + count), log_density(distribution, y).sum(), 0)
        first += count
    return total


@compiled
def _move_draws(model: CompiledModel, theta: Array, steps: Array) -> Array:
    return jax.vmap(lambda point, step: _move(model, point, step))(theta, steps)


def _move(model: CompiledModel, theta: Array, step: Array) -> Array:
    """Take a step along a straight line in the user's own parameters g(θ). NaN if it ends outside their range.

    So it is those that are martingales, not their logarithms. Newton's method solves g(θ′) = g(θ) + g′(θ) step.
    A parameter with fewer free coordinates than values, such as a simplex, steps in the free ones.
    """

    def g(point: Array) -> Array:
        values, parts = model(point).values, []
        for name, free in model.split(point).items():
            is_elementwise = jnp.shape(values.get(name, ())) == free.shape
            parts.append((values[name] if is_elementwise else free).ravel())
        return jnp.concatenate(parts)

    def newton_step(point: Array) -> Array:
        return (g(point) - target) / jnp.diagonal(jax.jacfwd(g)(point))

    target = sum(jax.jvp(g, (theta,), (step,)))
    solution = jax.lax.fori_loop(
        0, _NEWTON_ITERATIONS, lambda _, point: point - jnp.clip(newton_step(point), -2, 2), theta + step
    )
    return jnp.where((jnp.abs(newton_step(solution)) < 1e-5).all(), solution, jnp.nan)


@compiled
def _inverse_fisher_roots(model: CompiledModel, shares: Array, theta: Array) -> Array:
    """A matrix R with R Rᵀ = I⁻¹, at each row of `theta`."""

    def root(point: Array) -> Array:
        return jnp.linalg.inv(jnp.linalg.cholesky(_fisher_information(model, shares, point))).T

    return jax.vmap(root)(theta)


def _fisher_information(model: CompiledModel, shares: Array, theta: Array) -> Array:
    """The information in one row, averaged over the observed rows by their shares.

    A distribution registers features whose squared derivatives, in any direction, add up to its information in
    that direction. So I = Σ share × JᵀJ over the rows, with J the Jacobian of a row's features.
    """
    jacobians = jax.jacfwd(lambda point: [fisher_features(site) for site in model(point).sites])(theta)
    total, first = jnp.zeros((model.size, model.size)), 0
    for site_jacobians in jacobians:
        rows = len(site_jacobians[0])
        root_share = jnp.sqrt(shares[first : first + rows])[:, None, None]
        for jacobian in site_jacobians:
            weighted = jnp.where(root_share > 0, root_share * jacobian, 0).reshape(-1, model.size)
            total += weighted.T @ weighted
        first += rows
    return total


def fisher_features(site: Site) -> list[Array]:
    """The registered Fisher features of a site, each shaped (rows, any)."""
    distribution = _scalar_distribution(site)
    features_of = closed_forms(distribution).fisher_features
    assert features_of is not None
    return [
        jnp.broadcast_to(feature, (*site.y.shape, feature.shape[-1])).reshape(math.prod(site.shape), -1)
        for feature in features_of(distribution)
    ]


def _row_distribution(site: Site, row: Array) -> dist.Distribution:
    """The distribution of the coordinates of one row."""
    distribution, arguments = _scalar_distribution(site), {}
    if isinstance(distribution, OrderedCategory):  # All the rows share its cutpoints.
        return OrderedCategory(distribution.eta[row, None], distribution.cutpoints, distribution.link)
    for name, constraint in distribution.arg_constraints.items():
        value = jnp.asarray(getattr(distribution, name))
        event_shape = value.shape[value.ndim - constraint.event_dim :]
        everywhere = jnp.broadcast_to(value, site.y.shape + event_shape)
        arguments[name] = everywhere.reshape(math.prod(site.shape), -1, *event_shape)[row]
    return type(distribution)(**arguments, validate_args=False)


def _scalar_distribution(site: Site) -> dist.Distribution:
    """A site's distribution without its wrappers. One with no registered Fisher information is refused."""
    outer = site.distribution
    while type(outer) is dist.ExpandedDistribution or type(outer) is dist.MaskedDistribution:
        outer = outer.base_dist
    # A mask on whole rows is in their frequencies. One within a row is refused with the unknown distributions.
    inner = unwrap(outer.base_dist) if type(outer) is dist.Independent else outer
    if closed_forms(inner).fisher_features is None:
        names = [cls.__name__ for cls in classes_with_fisher_information()]
        known = dict.fromkeys(name.removesuffix("Logits").removesuffix("Probs") for name in names)
        raise ModelError(
            f"Parametric() needs the Fisher information, which it has for {listing(known, 20)}, but not for this "
            f"{type(innermost(outer)).__name__}. Use predictives.Urn()."
        )
    return inner
