"""One step of the weighted filter, in its Gaussian and ensemble forms, and one of the smoother."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes.streams._algebra import SMALL, product, solve, symmetric
from postbayes.streams._systems import System, image, jacobian
from postbayes.streams._weighting import Streak, Verdict, Weighting

FIRST, FORCED = 1, 2
"""Marks on a row: it begins another series; a surprise in it restarts the filter at once."""


class State(NamedTuple):
    """What a filter remembers. For an ensemble `mean` holds the members, one a row, and `cov` is empty."""

    mean: Any
    cov: Any
    streak: Streak
    count: Any


class Filter(eqx.Module):
    """The linear and the extended filter. With `for_smoother`, a step also gives what the smoother needs."""

    system: System
    weighting: Weighting
    start: State
    for_smoother: bool = eqx.field(static=True, default=False)

    @property
    def is_plain(self) -> bool:
        """Whether a step is arithmetic alone: no ensemble, no function of the user's, and no large matrix."""
        system, mean = self.system, self.start.mean
        has_code = callable(system.F) or callable(system.H)
        return mean.ndim == 1 and not has_code and max(len(mean), len(system.R)) <= SMALL

    def __call__(self, state: State, row: tuple[Array, Array, Array]) -> tuple[State, dict[str, Array]]:
        y, gap, mark = row
        state = jax.tree.map(lambda new, old: jnp.where(mark == FIRST, new, old), self.start, state)
        mean, cov, verdict, found = self._step(state, y, gap, mark == FORCED)
        if self.for_smoother:
            found["cross"] = jnp.where(mark == FIRST, 0, found["cross"])
        else:
            del found["prior_mean"], found["prior_cov"], found["cross"]
        seen = verdict.seen if self.weighting.per_sensor else verdict.seen.any()
        found |= {
            "weights": jnp.where(seen, verdict.weights, jnp.nan),
            "outliers": verdict.is_outlier,
            "restarts": verdict.restarts,
        }
        return State(mean, cov, verdict.streak, state.count + 1), found

    def _step(self, state: State, y: Array, gap: Array, forced: Array) -> tuple[Array, Array, Verdict, Any]:
        move, Q = self.system.over(gap)
        prior_mean, F = image(move, state.mean), jacobian(move, state.mean)
        cross = product(state.cov, F.T)
        prior_cov = product(F, cross) + Q
        guess, H = image(self.system.H, prior_mean), jacobian(self.system.H, prior_mean)
        link = product(H, prior_cov)
        spread = product(link, H.T)

        verdict = self.weighting.judge(y, guess, spread, self.system.R, state.streak, forced)
        prior_cov = self.system.widened(prior_cov, verdict.inflation)
        gain, root = _gain(link, spread, verdict)
        mean = prior_mean + product(gain, root * verdict.error)
        # Joseph's form is a sum of two squares, so rounding cannot make it indefinite.
        kept = jnp.eye(len(mean)) - product(gain * root, H)
        cov = product(product(kept, prior_cov), kept.T) + product(product(gain, verdict.noise), gain.T)
        cov = symmetric(cov)
        found = {"mean": mean, "cov": cov, "prior_mean": prior_mean, "prior_cov": prior_cov, "cross": cross}
        return mean, cov, verdict, found | _prediction(guess, spread + self.system.R)


class EnsembleFilter(Filter):
    """The filter with perturbed observations. The noise of a step depends on the seed and its count alone."""

    seed: Any = None
    roots: Any = None

    def _step(self, state: State, y: Array, gap: Array, forced: Array) -> tuple[Array, Array, Verdict, Any]:
        size, width = state.mean.shape
        key = jax.random.fold_in(jax.random.key(self.seed, impl="threefry2x32"), state.count)
        shocks = jax.random.normal(key, (size, width + len(y)))
        shocks -= shocks.mean(axis=0)

        def covariance(left: Array, right: Array) -> Array:
            return (left - left.mean(axis=0)).T @ (right - right.mean(axis=0)) / (size - 1)

        members = jax.vmap(lambda x: image(self.system.F, x))(state.mean)
        cross = covariance(state.mean, members)
        prior_cov = covariance(members, members) + self.system.Q
        members += shocks[:, :width] @ self.roots[0].T
        views = jax.vmap(lambda x: image(self.system.H, x))(members)
        prior_mean, guess, spread = members.mean(axis=0), views.mean(axis=0), covariance(views, views)

        verdict = self.weighting.judge(y, guess, spread, self.system.R, state.streak, forced)
        gain, root = _gain(covariance(views, members), spread, verdict)
        widen = jnp.sqrt(verdict.inflation)
        errors = root * (verdict.error - widen * (views - guess)) + shocks[:, width:] @ self.roots[1].T
        members = prior_mean + widen * (members - prior_mean) + errors @ gain.T
        found = {"mean": members.mean(axis=0), "cov": covariance(members, members), "cross": cross}
        found |= {"prior_mean": prior_mean, "prior_cov": prior_cov * verdict.inflation}
        return members, state.cov, verdict, found | _prediction(guess, spread + self.system.R)


def _gain(link: Array, spread: Array, verdict: Verdict) -> tuple[Array, Array]:
    """The gain for errors that are multiplied by the roots of their weights, and those roots.

    This is the usual gain under the noise R/weight, in a form that never divides by a weight.
    """
    root = jnp.where(verdict.seen, jnp.sqrt(verdict.weights), 0)
    scale = root[:, None] * verdict.inflation
    return solve(scale * spread * root + verdict.noise, scale * link).T, root


def _prediction(guess: Array, covariance: Array) -> dict[str, Array]:
    return {"predicted": guess, "predicted_sd": jnp.sqrt(jnp.diagonal(covariance))}


class Smoother(eqx.Module):
    """Rauch, Tung and Striebel's backward step. It carries what later rows add to the mean and covariance."""

    def __call__(self, added: tuple[Array, Array], row: dict[str, Array]) -> tuple[Any, dict[str, Array]]:
        mean, cov = row["mean"] + added[0], symmetric(row["cov"] + added[1])
        gain = solve(row["prior_cov"], row["cross"].T, singular=True).T
        added = (
            product(gain, mean - row["prior_mean"]),
            product(product(gain, cov - row["prior_cov"]), gain.T),
        )
        return added, {"mean": mean, "cov": cov}


def initial(mean: np.ndarray, cov: np.ndarray, sensors: int) -> State:
    """The state before any observation."""
    return State(mean, cov, Streak(np.float64(0), np.zeros(sensors)), np.int64(0))
