"""Fit the prior on its rows, and the posterior by minimising the bound.

Nothing here has to succeed for a certificate to be true. The prior must read only the prior's rows, and the KL
divergence must be exact; the rest decides only how tight it is.
"""

import math
from functools import partial
from types import ModuleType
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from postbayes import bounds
from postbayes._certify.predictors import BoundedLoss, spread_about_zero
from postbayes._engines.adam import Feed, cosine_decay, descend, finish_together
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.minibatches import Minibatches, take_rows
from postbayes._models.problem import Problem

OUTPUT_SDS = np.array([0.1, 0.3, 1.0])
"""The noise that each candidate prior gives the outputs, in logits or in residual sds. Each costs a share of delta."""

_PENALTIES = np.array([0.25, 1.0, 4.0, 16.0, 64.0])
_SHRINKAGES = (0.0, 0.5, 1.0)
_SAMPLE_SIZE = 1024

Batch = tuple[Array, Array]
"""The positions of some rows, and their weights."""

NoisyBatch = tuple[Array, Array, Array]
"""A batch, and standard Normal noise for one draw of the parameters."""


class Priors(NamedTuple):
    """Normal priors with one centre, and for each candidate one sd and the noise that it gives the outputs."""

    centre: np.ndarray
    sds: np.ndarray
    output_sds: np.ndarray


class _Risk(eqx.Module):
    """A model and its loss, to be evaluated on batches of the rows."""

    model: CompiledModel
    loss: BoundedLoss

    def site(self, theta: Array, rows: Array) -> Site:
        return take_rows(self.model, rows)(theta).sites[0]


def _minimise(objective: _Risk, start: np.ndarray, problem: Problem, feed: Feed, tick: Tick) -> np.ndarray:
    """Run Adam, for more steps on larger tables."""
    steps = 500 * int(np.clip(problem.count // 1000, 1, 8))
    return finish_together([descend(objective, start, cosine_decay(0.05, steps), feed)], steps, tick)[0]


def _minibatches(problem: Problem) -> Minibatches:
    return Minibatches.of(problem, 48 if problem.parameters.opaque else 128)


# The prior.


def learn_priors(problem: Problem, loss: BoundedLoss, rng: np.random.Generator, progress: Progress) -> Priors:
    """Centre the priors on a penalised fit, whose penalty is chosen on a part of the same rows."""
    assert problem.pilot is not None
    start, risk = problem.pilot.start, _Risk(problem.model, loss)
    (sample,), _ = Minibatches.of(problem, _SAMPLE_SIZE).draw(1, rng)
    directions = rng.standard_normal((8, start.size))
    losses, _, _ = _measure_sample(risk, start, sample, directions)
    objective = _PenalisedRisk(problem.model, loss, max(1e-12, float(losses.mean())))

    def fit_centres(frequency: np.ndarray, stage: str) -> np.ndarray:
        feed = partial(_minibatches(problem.with_frequency(frequency)).draw, rng=rng)
        return _minimise(
            objective, np.tile(start, (_PENALTIES.size, 1)), problem, feed, progress.stage(stage)
        )

    held_out = problem.units.hold_out(round(0.3 * problem.units.count), rng)
    (rows,), (weights,) = Minibatches.of(problem.with_frequency(held_out), _SAMPLE_SIZE).draw(1, rng)
    trial_centres = fit_centres(problem.frequency - held_out, "Choosing the prior's penalty")
    validation = _surrogate_risks(objective, trial_centres, (rows, weights))
    best = np.argmin(np.nan_to_num(validation, nan=np.inf))
    centre = fit_centres(problem.frequency, "Fitting the prior")[best]

    _, residuals, derivatives = _measure_sample(risk, centre, sample, directions)
    output_sds = OUTPUT_SDS * loss.output_unit(residuals)
    return Priors(centre, output_sds / spread_about_zero(derivatives), output_sds)


class _PenalisedRisk(_Risk):
    """The objective of one centre for each penalty, which is a multiple of the model's own log prior."""

    typical_loss: float

    def __call__(self, centres: Array, batch: Batch) -> Array:
        return self.risks(centres, batch).sum() - _PENALTIES @ jax.vmap(self.model.log_prior)(centres)

    def risks(self, centres: Array, batch: Batch) -> Array:
        rows, weights = batch

        def risk(theta: Array) -> Array:
            return weights @ self.loss.prior_surrogate(self.site(theta, rows), self.typical_loss)

        return jax.vmap(risk)(centres)


_surrogate_risks = compiled(_PenalisedRisk.risks)


@compiled
def _measure_sample(risk: _Risk, theta: Array, rows: Array, directions: Array) -> tuple[Array, Array, Array]:
    """The rows' losses and residuals, and the derivatives of their outputs along each direction."""

    def derivatives(direction: Array) -> Array:
        return jax.jvp(lambda point: risk.loss.outputs(risk.site(point, rows)), (theta,), (direction,))[1]

    site = risk.site(theta, rows)
    return risk.loss(site), site.y - risk.loss.predict(site), jax.vmap(derivatives)(directions)


# The posterior. It is an array shaped (2, parameters): its shift and its log sd, both in the sds of its prior.


def learn_posterior(
    problem: Problem,
    loss: BoundedLoss,
    priors: Priors,
    n: int,
    delta: float,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[float, np.ndarray]:
    """The sd of the candidate prior, and the posterior, that promise the lowest bound at this n and delta."""
    objective = _QuadraticBound(problem.model, loss, priors, float(n), math.log(2 * math.sqrt(n) / delta))
    batches, size = _minibatches(problem), priors.centre.size

    def feed(steps: int) -> PyTree:
        return *batches.draw(steps, rng), rng.standard_normal((steps, size))

    start = np.zeros((OUTPUT_SDS.size, 2, size))
    trained = _minimise(objective, start, problem, feed, progress.stage("Minimising the bound"))

    # The surrogate is not the loss, and noisy steps add KL for nothing, so a part of the way may be better.
    trials, by_bound = feed(128), {}
    for sd, endpoint in zip(priors.sds, trained, strict=True):
        for shrinkage in _SHRINKAGES:
            posterior = shrinkage * np.nan_to_num(endpoint)
            risk = min(1.0, float(_estimate_risk(objective, posterior, sd, trials)))
            by_bound[bounds.seeger(risk, kl_divergence(posterior), n, delta)] = sd, posterior
    return by_bound[min(by_bound)]


def kl_divergence(posterior: np.ndarray | Array, xp: ModuleType = np) -> float:
    """The exact KL divergence of N(shift, exp(log sd)²) from a standard Normal."""
    shift, log_sd = posterior
    return xp.sum(shift**2 + xp.expm1(2 * log_sd) - 2 * log_sd) / 2


class _QuadraticBound(_Risk):
    """The PAC-Bayes-quadratic bound (√(risk + c) + √c)², with c = (KL + log(2√n / δ)) / 2n.

    It is multiplied by n, and summed over the candidate priors, each with a posterior of its own.
    """

    priors: Priors
    n: float
    log_term: float

    def __call__(self, posteriors: Array, batch: NoisyBatch) -> Array:
        rows, shares, noise = batch

        def bound(posterior: Array, sd: ArrayLike, output_sd: ArrayLike) -> Array:
            def risk(sign: Array) -> Array:
                site = self.site(self.draw(posterior, sd, sign * noise), rows)
                return shares @ self.loss.posterior_surrogate(site, output_sd / 2)

            complexity = (kl_divergence(posterior, jnp) + self.log_term) / (2 * self.n)
            antithetic_risk = jax.vmap(risk)(jnp.array([1.0, -1.0])).mean()
            return self.n * (jnp.sqrt(antithetic_risk + complexity) + jnp.sqrt(complexity)) ** 2

        return jax.vmap(bound)(posteriors, self.priors.sds, self.priors.output_sds).sum()

    def draw(self, posterior: Array, prior_sd: ArrayLike, noise: Array) -> Array:
        shift, log_sd = posterior
        return self.priors.centre + prior_sd * (shift + jnp.exp(log_sd) * noise)


@compiled
def _estimate_risk(objective: _QuadraticBound, posterior: Array, sd: Array, trials: NoisyBatch) -> Array:
    """The mean of the true loss over trials, each of which is one draw on one batch."""

    def for_trial(trial: NoisyBatch) -> Array:
        rows, shares, noise = trial
        return shares @ objective.loss(objective.site(objective.draw(posterior, sd, noise), rows))

    return jax.lax.map(for_trial, trials).mean()
