"""Fit the prior on its rows, and the posterior by minimising the bound.

Nothing here has to succeed for a certificate to be true. The prior must read only the prior's rows, and the KL
divergence must be exact; the rest decides only how tight it is.
"""

import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes import bounds
from postbayes._certify.scores import Error, Score
from postbayes._data.scales import NORMAL_MAD
from postbayes._engines.adam import STRETCH, Feed, cosine_decay, descend
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.minibatches import Minibatches, take_rows
from postbayes._models.problem import Problem

BLURS = np.array([0.1, 0.3, 1.0])
"""The candidate priors: how far each blurs the outputs, in logits or in residual sds. Each costs a share of delta."""

_PENALTIES = np.array([0.25, 1.0, 4.0, 16.0, 64.0])
_SHRINKAGES = (0.0, 0.5, 1.0)
_JUDGED = 1024
_STEPS = 500


@dataclass(frozen=True)
class Priors:
    """Normal priors with one centre, and for each candidate one sd and the noise that it gives the outputs."""

    centre: np.ndarray
    sds: np.ndarray
    noise: np.ndarray


class _Rows(eqx.Module):
    model: CompiledModel
    score: Score

    def site(self, theta: Array, rows: Array) -> Site:
        return take_rows(self.model, rows)(theta).sites[0]


class _Penalised(_Rows):
    """The fit of one centre for each penalty, which is a multiple of the model's own log prior."""

    typical: float

    def __call__(self, centres: Array, batch: tuple[Array, Array]) -> Array:
        return self.each(centres, batch).sum() - _PENALTIES @ jax.vmap(self.model.log_prior)(centres)

    def each(self, centres: Array, batch: tuple[Array, Array]) -> Array:
        return jax.vmap(
            lambda theta: batch[1] @ self.score.fitting(self.site(theta, batch[0]), self.typical)
        )(centres)


class _Bound(_Rows):
    """The quadratic bound for each candidate prior. A posterior is its shift and log sd in that prior's sds."""

    centre: np.ndarray
    sds: np.ndarray
    noise: np.ndarray
    n: float
    constant: float

    def __call__(self, posteriors: Array, batch: tuple[Array, Array, Array]) -> Array:
        rows, shares, z = batch

        def bound(posterior: Array, sd: Any, noise: Any) -> Array:
            def risk(sign: Array) -> Array:
                return shares @ self.score.smooth(
                    self.site(self.at(posterior, sd, sign * z), rows), noise / 2
                )

            half = (kl_divergence(posterior, jnp) + self.constant) / (2 * self.n)
            return (
                self.n
                * (jnp.sqrt(jax.vmap(risk)(jnp.array([1.0, -1.0])).mean() + half) + jnp.sqrt(half)) ** 2
            )

        return jax.vmap(bound)(posteriors, self.sds, self.noise).sum()

    def at(self, posterior: Array, sd: Any, z: Array) -> Array:
        return self.centre + sd * (posterior[0] + jnp.exp(posterior[1]) * z)


def kl_divergence(posterior: Any, xp: Any = np) -> Any:
    """The exact KL divergence of N(shift, exp(log sd)²) from a standard Normal."""
    shift, log_sd = posterior
    return xp.sum(shift**2 + xp.expm1(2 * log_sd) - 2 * log_sd) / 2


def learn_priors(problem: Problem, score: Score, rng: np.random.Generator, progress: Progress) -> Priors:
    """Centre the priors on a penalised fit, whose penalty is chosen on a part of the same rows."""
    assert problem.pilot is not None
    start, rows = problem.pilot.start, _Rows(problem.model, score)
    sample = Minibatches.of(problem, _JUDGED).draw(1, rng)[0][0]
    directions = rng.standard_normal((8, start.size))
    loss = _Penalised(
        problem.model, score, max(1e-12, float(_survey(rows, start, sample, directions)[0].mean()))
    )
    held = problem.units.hold_out(round(0.3 * problem.units.count), rng)

    def fitted(frequency: np.ndarray, label: str) -> np.ndarray:
        batches = _batches(problem.with_frequency(frequency))
        centres, steps = np.tile(start, (_PENALTIES.size, 1)), _steps(problem)
        return _minimised(
            loss,
            centres,
            cosine_decay(0.05, steps),
            lambda count: batches.draw(count, rng),
            progress.stage(label),
        )

    judged = tuple(each[0] for each in Minibatches.of(problem.with_frequency(held), _JUDGED).draw(1, rng))
    validation = _validated(loss, fitted(problem.frequency - held, "Choosing the prior's penalty"), judged)
    centre = fitted(problem.frequency, "Fitting the prior")[np.argmin(np.nan_to_num(validation, nan=np.inf))]

    _, residuals, slopes = _survey(rows, centre, sample, directions)
    unit = 1.0 if isinstance(score, Error) else _size(residuals)
    return Priors(centre, BLURS * unit / _size(slopes), BLURS * unit)


def learn_posterior(
    problem: Problem,
    score: Score,
    priors: Priors,
    budget: tuple[int, float],
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[int, np.ndarray]:
    """The candidate prior and the posterior that promise the lowest bound, given its n and its delta."""
    (n, delta), size = budget, priors.centre.size
    constant = math.log(2 * math.sqrt(n) / delta)
    loss = _Bound(problem.model, score, priors.centre, priors.sds, priors.noise, float(n), constant)
    batches = _batches(problem)

    def feed(count: int) -> Any:
        return *batches.draw(count, rng), rng.standard_normal((count, size))

    start, tick = np.zeros((BLURS.size, 2, size)), progress.stage("Minimising the bound")
    trained = _minimised(loss, start, cosine_decay(0.05, _steps(problem)), feed, tick)

    # The stand-in is not the loss, and noisy steps add KL for nothing, so a part of the way may be better.
    trials, promises = feed(128), {}
    for prior, shrinkage in np.ndindex(BLURS.size, len(_SHRINKAGES)):
        posterior = _SHRINKAGES[shrinkage] * np.nan_to_num(trained[prior])
        risk = min(1.0, float(_risk(loss, posterior, priors.sds[prior], trials)))
        promises[bounds.seeger(risk, kl_divergence(posterior), n, delta)] = prior, posterior
    return promises[min(promises)]


def _batches(problem: Problem) -> Minibatches:
    return Minibatches.of(problem, 48 if problem.parameters.opaque else 128)


def _steps(problem: Problem) -> int:
    """Larger tables repay more steps."""
    return _STEPS * int(np.clip(problem.count // 1000, 1, 8))


def _minimised(loss: Any, start: np.ndarray, sizes: np.ndarray, feed: Feed, tick: Tick) -> np.ndarray:
    point = start
    for done, point in enumerate(descend(loss, start, sizes, feed), 1):  # noqa: B007
        tick(done * STRETCH / sizes.size)
    return point


def _size(values: np.ndarray) -> float:
    """A robust sd about 0 of the values that are not 0."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return NORMAL_MAD * float(np.median(sizes)) if sizes.size else 1.0


@compiled
def _survey(rows: _Rows, theta: Array, sample: Array, directions: Array) -> tuple[Array, Array, Array]:
    """The rows' losses and residuals, and the slopes of their outputs along each direction."""

    def slopes(direction: Array) -> Array:
        return jax.jvp(lambda point: rows.score.outputs(rows.site(point, sample)), (theta,), (direction,))[1]

    site = rows.site(theta, sample)
    return rows.score(site), site.y - rows.score.predicted(site), jax.vmap(slopes)(directions)


@compiled
def _validated(loss: _Penalised, centres: Array, batch: tuple[Array, Array]) -> Array:
    return loss.each(centres, batch)


@compiled
def _risk(loss: _Bound, posterior: Array, sd: Array, trials: tuple[Array, Array, Array]) -> Array:
    def one(trial: tuple[Array, Array, Array]) -> Array:
        rows, shares, z = trial
        return shares @ loss.score(loss.site(loss.at(posterior, sd, z), rows))

    return jax.lax.map(one, trials).mean()
