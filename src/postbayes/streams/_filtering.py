"""The mathematics of the weighted Kalman filter (Duran-Martin et al. 2024), its ensemble form, and the smoother.

The model is x' = F x + N(0, Q) and y = H x + N(0, R). An observation with weight w is treated as if its noise
were R / w, and w falls as the error of the prediction grows. A run of surprises that agree with each other is
a jump in the state: the filter then inflates its covariance and believes the observation, which is a restart.

Shapes are written with n states and d sensors.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from postbayes._errors import FitError
from postbayes.streams._loop import (
    MAX_INLINE_SIZE,
    AnyArray,
    Outputs,
    Scalar,
    matmul,
    scan_rows,
    solve,
    squared_mahalanobis,
    symmetrise,
)
from postbayes.streams._series import LARGEST_USABLE

StateMap: TypeAlias = AnyArray | Callable[[AnyArray], Array]
"""F or H: a matrix, or a traced function of the state."""

WeightKind: TypeAlias = Literal["pred", "imq", "md", "tmd"]

NEW_SERIES = 1
"""The mark of a row that begins another series. An ordinary row has the mark 0."""

KNOWN_JUMP = 2
"""The mark of a row at which a surprise restarts the filter at once."""

_MAX_INFLATION = 1e12  # Beyond this, rounding would swamp the small eigenvalues of the covariance.


# The model


class StateSpace(eqx.Module):
    """A state-space model: how the state moves, and what the sensors see of it.

    If the sensors can never reveal some part of the state, the rows of `observable` span the rest.
    """

    F: StateMap
    H: StateMap
    Q: AnyArray
    R: AnyArray
    observable: AnyArray | None = None

    def transition(self, gap: Array) -> tuple[StateMap, AnyArray]:
        """F and Q for one step. In a model with continuous time they depend on its length, `gap`."""
        return self.F, self.Q

    def inflate(self, cov: Array, factor: Array) -> Array:
        """Multiply the observable part of a covariance by a factor. Nothing would ever narrow the rest again.

        With B for `observable`, that part of P is P Bᵀ (B P Bᵀ)⁺ B P.
        """
        basis = self.observable
        if basis is None:
            return cov * factor

        def inflate_part() -> Array:
            cross_cov = matmul(basis, cov)
            part = matmul(cross_cov.T, solve(matmul(cross_cov, basis.T), cross_cov, singular=True))
            return cov + (factor - 1) * part

        return jax.lax.cond(factor > 1, inflate_part, lambda: cov)


class LocalTrend(StateSpace):
    """A level and its slope, as random walks in continuous time.

    F is the transition over a gap of 1. The diagonal of Q holds the variance that each walk gains in that time.
    """

    def transition(self, gap: Array) -> tuple[StateMap, AnyArray]:
        level, slope = self.Q[0, 0] * gap, self.Q[1, 1] * gap
        noise = [[level + slope * gap**2 / 3, slope * gap / 2], [slope * gap / 2, slope]]
        return jnp.array([[1, gap], [0, 1]]), jnp.array(noise)


def observable_basis(F: StateMap, H: StateMap) -> np.ndarray | None:
    """Orthonormal rows that span those of H, HF, HF², ... None if that is all or nothing, or for functions."""
    if callable(F) or callable(H):
        return None
    rows = np.asarray(H)
    basis = rows[:0]
    while len(rows) and len(basis) < len(F):
        rows = rows / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
        for _ in range(2):  # The second projection removes what rounding left.
            rows = rows - rows @ basis.T @ basis
        _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
        directions = directions[singular_values > 1e-12]
        basis = np.vstack([basis, directions])
        rows = directions @ np.asarray(F)
    return basis if 0 < len(basis) < len(F) else None


def _apply(mapping: StateMap, state: AnyArray) -> Array:
    return jnp.asarray(mapping(state)) if callable(mapping) else matmul(mapping, state)


def _jacobian(mapping: StateMap, state: AnyArray) -> AnyArray:
    return jax.jacfwd(mapping)(state) if callable(mapping) else mapping


# The weight of an observation


class Streak(NamedTuple):
    """The current run of surprises that agree with each other: its length, and each sensor's last error."""

    length: Scalar
    error: AnyArray


class Assessment(NamedTuple):
    """What the filter makes of one observation.

    Attributes:
        error: The observation less its prediction, (d,). It is 0 for a sensor that is missing.
        noise_cov: R, with the identity in the rows and columns of missing sensors.
        observed: Which sensors have a value, (d,).
        weights: One weight, or with `per_sensor` (d,).
        is_outlier: Whether the error is a surprise that was not believed, shaped like the weights.
        restarts: Whether the filter restarts from this observation.
        inflation: The factor on the state's covariance, which is 1 unless the filter restarts.
        streak: The run of surprises after this observation.
    """

    error: Array
    noise_cov: Array
    observed: Array
    weights: Array
    is_outlier: Array
    restarts: Array
    inflation: Array
    streak: Streak


class Weighting(eqx.Module):
    """The settings of `KalmanFilter` that make it robust. With `c=None`, "tmd" cuts off at the surprises."""

    c: Scalar | None
    patience: Scalar
    kind: WeightKind | None = eqx.field(static=True)
    per_sensor: bool = eqx.field(static=True)

    def assess(
        self, y: Array, predicted: Array, signal_cov: Array, R: AnyArray, streak: Streak, is_jump: Array
    ) -> Assessment:
        """Weigh y against its prediction, whose covariance without the noise is `signal_cov` = H P Hᵀ."""
        observed = jnp.isfinite(y)
        is_absurd = observed & (jnp.abs(y) > LARGEST_USABLE)
        error = jnp.where(observed & ~is_absurd, y - predicted, 0)
        both_observed = observed[:, None] & observed
        signal_cov = jnp.where(both_observed, signal_cov, 0)
        noise_cov = jnp.where(both_observed, R, jnp.eye(len(y)))
        error_cov = signal_cov + noise_cov

        distance = self._squared_distance(error_cov, error)
        if self.per_sensor:
            threshold = jnp.asarray(_surprise_thresholds(1)[1])
        else:
            threshold = jnp.asarray(_surprise_thresholds(len(y)))[observed.sum()]
            is_absurd = is_absurd.any()
        is_surprise = (distance > threshold) & ~is_absurd
        weights = self._weights(error, distance, noise_cov, threshold)

        # A row whose sensors are weighed one by one is a surprise if at least half of them are.
        row_is_surprise = is_surprise
        if self.per_sensor:
            row_is_surprise = 2 * is_surprise.sum() >= jnp.maximum(observed.sum(), 1)
        agrees = self._agree(error, distance, jnp.where(observed, streak.error, 0), error_cov)
        length = jnp.where(row_is_surprise, jnp.where(agrees, streak.length + 1, 1), 0)
        restarts = row_is_surprise & ((length >= self.patience) | is_jump)
        inflation = jax.lax.cond(restarts, lambda: _inflation(signal_cov, error), lambda: jnp.float64(1))
        length = jnp.where(restarts, 0, length)
        # A missing row neither extends a run nor ends it.
        length = jnp.where(observed.any(), length, streak.length)
        return Assessment(
            error=error,
            noise_cov=noise_cov,
            observed=observed,
            weights=jnp.where(is_absurd, 0, jnp.where(restarts, 1, weights)),
            is_outlier=(is_surprise & ~restarts) | is_absurd,
            restarts=restarts,
            inflation=inflation,
            streak=Streak(length, jnp.where(observed, error, streak.error)),
        )

    def _squared_distance(self, covariance: Array, error: Array) -> Array:
        """The squared Mahalanobis length of the whole error or, with `per_sensor`, of each entry."""
        if self.per_sensor:
            return error**2 / jnp.diagonal(covariance)
        return squared_mahalanobis(covariance, error)

    def _weights(self, error: Array, distance: Array, noise_cov: Array, threshold: Array) -> Array:
        """The weight 1 / (1 + d²/c²), or for "tmd" 1[d² ≤ c²]. `distance` is d² for "pred"; others have their own."""
        if self.kind is None:
            return jnp.ones_like(distance)
        if self.kind == "imq":
            distance = self._squared_distance(jnp.eye(len(error)), error)
        elif self.kind in ("md", "tmd"):
            distance = self._squared_distance(noise_cov, error)
        c_squared = threshold if self.c is None else self.c**2
        if self.kind == "tmd":
            return jnp.where(distance <= c_squared, 1.0, 0.0)
        return 1 / (1 + distance / c_squared)

    def _agree(self, error: Array, distance: Array, last_error: Array, error_cov: Array) -> Array:
        """Whether two errors differ by less than half the length of the longer."""
        difference = self._squared_distance(error_cov, error - last_error).sum()
        longer = jnp.maximum(distance.sum(), self._squared_distance(error_cov, last_error).sum())
        return 4 * difference < longer


def _surprise_thresholds(sensors: int) -> np.ndarray:
    """For 0, 1, ... sensors, the squared distance that one clean observation in 1000 exceeds."""
    return np.append(np.inf, chdtri(np.arange(1, sensors + 1), 0.001))


def _inflation(signal_cov: Array, error: Array) -> Array:
    """The factor on the state's covariance that makes this error a typical one, eᵀ (H P Hᵀ)⁺ e.

    A slight ridge stands in for the generalised inverse.
    """
    variances = jnp.diagonal(signal_cov)
    ridge = jnp.diag(jnp.where(variances > 0, 1e-6 * variances, 1))
    scaled = solve(signal_cov + ridge, error)
    return jnp.clip(jnp.sum(scaled * matmul(signal_cov, scaled)), 1, _MAX_INFLATION)


# One step of the filter and of the smoother


class FilterState(NamedTuple):
    """What a filter remembers between rows.

    Attributes:
        mean: The state's mean, (n,). For an ensemble this holds the members, (members, n).
        cov: The state's covariance, (n, n). For an ensemble it is empty.
        streak: The current run of surprises.
        rows: The number of rows so far.
    """

    mean: AnyArray
    cov: AnyArray
    streak: Streak
    rows: np.integer | AnyArray


def initial_state(mean: np.ndarray, cov: np.ndarray, sensors: int) -> FilterState:
    """The state of a filter before any observation."""
    return FilterState(mean, cov, Streak(np.float64(0), np.zeros(sensors)), np.int64(0))


class _Moments(NamedTuple):
    """The moments that one step computes. A prior is given the earlier rows alone, and includes any inflation."""

    mean: Array
    cov: Array
    prior_mean: Array
    prior_cov: Array
    cross_cov: Array  # of the last state with this one
    predicted: Array  # the mean of y
    signal_cov: Array  # the covariance of y, without R


class GaussianFilter(eqx.Module):
    """The step of the linear and the extended filter. With `for_smoother`, it also gives what the smoother needs."""

    system: StateSpace
    weighting: Weighting
    start: FilterState
    for_smoother: bool = eqx.field(static=True, default=False)

    @property
    def is_fusible(self) -> bool:
        """Whether a step is arithmetic alone: no function of the user's, and no large matrix."""
        has_functions = callable(self.system.F) or callable(self.system.H)
        return not has_functions and max(len(self.start.mean), len(self.system.R)) <= MAX_INLINE_SIZE

    def __call__(
        self, state: FilterState, row: tuple[Array, Array, Array]
    ) -> tuple[FilterState, dict[str, Array]]:
        """Take a row, which is an observation, the steps since the last one, and a mark."""
        y, gap, mark = row
        is_new_series = mark == NEW_SERIES
        state = jax.tree.map(lambda start, last: jnp.where(is_new_series, start, last), self.start, state)
        state, moments, assessment = self._predict_and_update(state, y, gap, mark == KNOWN_JUMP)

        has_weight = assessment.observed if self.weighting.per_sensor else assessment.observed.any()
        outputs = {
            "mean": moments.mean,
            "cov": moments.cov,
            "predicted": moments.predicted,
            "predicted_sd": jnp.sqrt(jnp.diagonal(moments.signal_cov + self.system.R)),
            "weights": jnp.where(has_weight, assessment.weights, jnp.nan),
            "outliers": assessment.is_outlier,
            "restarts": assessment.restarts,
        }
        if self.for_smoother:
            outputs["prior_mean"] = moments.prior_mean
            outputs["prior_cov"] = moments.prior_cov
            outputs["cross_cov"] = jnp.where(is_new_series, 0, moments.cross_cov)
        return state, outputs

    def _predict_and_update(
        self, state: FilterState, y: Array, gap: Array, is_jump: Array
    ) -> tuple[FilterState, _Moments, Assessment]:
        # Predict: m⁻ = F m and P⁻ = F P Fᵀ + Q. A function is replaced by its Jacobian in the covariances.
        transition, Q = self.system.transition(gap)
        prior_mean, F = _apply(transition, state.mean), _jacobian(transition, state.mean)
        cross_cov = matmul(state.cov, F.T)
        prior_cov = matmul(F, cross_cov) + Q
        predicted, H = _apply(self.system.H, prior_mean), _jacobian(self.system.H, prior_mean)
        signal_state_cov = matmul(H, prior_cov)
        signal_cov = matmul(signal_state_cov, H.T)

        assessment = self.weighting.assess(y, predicted, signal_cov, self.system.R, state.streak, is_jump)
        prior_cov = self.system.inflate(prior_cov, assessment.inflation)

        # Update: m = m⁻ + K √w e and P = A P⁻ Aᵀ + K R Kᵀ, where A = I − K √w H.
        # That is Joseph's form, a sum of two squares, so rounding cannot make P indefinite.
        gain, root_weights = _weighted_gain(signal_state_cov, signal_cov, assessment)
        mean = prior_mean + matmul(gain, root_weights * assessment.error)
        A = jnp.eye(len(mean)) - matmul(gain * root_weights, H)
        from_prior = matmul(matmul(A, prior_cov), A.T)
        from_noise = matmul(matmul(gain, assessment.noise_cov), gain.T)
        cov = symmetrise(from_prior + from_noise)

        moments = _Moments(mean, cov, prior_mean, prior_cov, cross_cov, predicted, signal_cov)
        return FilterState(mean, cov, assessment.streak, state.rows + 1), moments, assessment


class EnsembleFilter(GaussianFilter):
    """The step of the ensemble filter with perturbed observations. Its noise depends on the seed and the row alone.

    `Q_root` and `R_root` are square roots of the model's covariances: Q = Q_root Q_rootᵀ.
    """

    seed: np.integer | AnyArray = eqx.field(kw_only=True)
    Q_root: AnyArray = eqx.field(kw_only=True)
    R_root: AnyArray = eqx.field(kw_only=True)

    @property
    def is_fusible(self) -> bool:
        return False

    def _predict_and_update(
        self, state: FilterState, y: Array, gap: Array, is_jump: Array
    ) -> tuple[FilterState, _Moments, Assessment]:
        size, states = state.mean.shape
        key = jax.random.fold_in(jax.random.key(self.seed, impl="threefry2x32"), state.rows)
        shocks = jax.random.normal(key, (size, states + len(y)))
        shocks -= shocks.mean(axis=0)
        state_noise = shocks[:, :states] @ self.Q_root.T
        sensor_noise = shocks[:, states:] @ self.R_root.T

        members = jax.vmap(lambda member: _apply(self.system.F, member))(state.mean)
        cross_cov = _sample_cov(state.mean, members)
        prior_cov = _sample_cov(members, members) + self.system.Q
        members += state_noise
        prior_mean = members.mean(axis=0)
        signals = jax.vmap(lambda member: _apply(self.system.H, member))(members)
        predicted, signal_cov = signals.mean(axis=0), _sample_cov(signals, signals)

        assessment = self.weighting.assess(y, predicted, signal_cov, self.system.R, state.streak, is_jump)
        prior_cov *= assessment.inflation
        stretch = jnp.sqrt(assessment.inflation)

        # Each member is updated by its own error: xᵢ ← xᵢ + K (√w (y − H xᵢ) + εᵢ), with εᵢ ~ N(0, R).
        gain, root_weights = _weighted_gain(_sample_cov(signals, members), signal_cov, assessment)
        errors = root_weights * (assessment.error - stretch * (signals - predicted)) + sensor_noise
        members = prior_mean + stretch * (members - prior_mean) + errors @ gain.T

        mean, cov = members.mean(axis=0), _sample_cov(members, members)
        moments = _Moments(mean, cov, prior_mean, prior_cov, cross_cov, predicted, signal_cov)
        return FilterState(members, state.cov, assessment.streak, state.rows + 1), moments, assessment


def _sample_cov(left: AnyArray, right: Array) -> Array:
    """The sample covariance of two quantities, each with one row a member."""
    return jnp.matmul((left - left.mean(axis=0)).T, right - right.mean(axis=0)) / (len(left) - 1)


def _weighted_gain(signal_state_cov: Array, signal_cov: Array, assessment: Assessment) -> tuple[Array, Array]:
    """The gain K, (n, d), for errors that are multiplied by the roots of their weights, and those roots.

    K = P Hᵀ √w (√w H P Hᵀ √w + R)⁻¹, where P includes the inflation. K √w is the usual gain under the noise R / w,
    in a form that never divides by a weight.
    """
    root_weights = jnp.where(assessment.observed, jnp.sqrt(assessment.weights), 0)
    row_factors = root_weights[:, None] * assessment.inflation
    error_cov = row_factors * signal_cov * root_weights + assessment.noise_cov
    return solve(error_cov, row_factors * signal_state_cov).T, root_weights


class _SmootherStep(eqx.Module):
    """Rauch, Tung and Striebel's backward step. Its state is what the later rows add to the mean and covariance.

    With the gain G = cross_cov (P⁻)⁺, the row before gains G (m − m⁻) and G (P − P⁻) Gᵀ, for the smoothed m and P.
    """

    def __call__(
        self, corrections: tuple[Array, Array], row: dict[str, Array]
    ) -> tuple[tuple[Array, Array], dict[str, Array]]:
        mean = row["mean"] + corrections[0]
        cov = symmetrise(row["cov"] + corrections[1])
        gain = solve(row["prior_cov"], row["cross_cov"].T, singular=True).T
        mean_correction = matmul(gain, mean - row["prior_mean"])
        cov_correction = matmul(matmul(gain, cov - row["prior_cov"]), gain.T)
        return (mean_correction, cov_correction), {"mean": mean, "cov": cov}


# Passes over a whole series


def filter_rows(
    model: GaussianFilter,
    state: FilterState,
    y: np.ndarray,
    gaps: np.ndarray | None = None,
    marks: np.ndarray | None = None,
) -> tuple[FilterState, Outputs]:
    """Filter y, (rows, d), from a state. By default the rows are one step apart, and none is marked."""
    count, sensors = y.shape
    gaps = np.ones(count) if gaps is None else gaps
    marks = np.zeros(count, np.int8) if marks is None else marks
    cost = 4 * (state.mean.shape[-1] + sensors) * (state.mean.size + sensors)
    rows = (y, gaps, marks)
    state, outputs = scan_rows(model, state, rows, cost=cost, is_fusible=model.is_fusible, label="Filtering")
    require_finite(outputs["mean"], outputs["cov"])
    return state, outputs


def smooth_rows(
    model: GaussianFilter, y: np.ndarray, gaps: np.ndarray | None = None, marks: np.ndarray | None = None
) -> tuple[FilterState, Outputs]:
    """Filter y from the model's start, and then smooth with the weights held fixed."""
    state, outputs = filter_rows(replace(model, for_smoother=True), model.start, y, gaps, marks)
    backwards = {
        name: outputs.pop(name)[::-1] for name in ("mean", "cov", "prior_mean", "prior_cov", "cross_cov")
    }
    states = backwards["mean"].shape[1]
    _, smoothed = scan_rows(
        _SmootherStep(),
        (np.zeros(states), np.zeros((states, states))),
        backwards,
        cost=8 * states**2,
        is_fusible=states <= MAX_INLINE_SIZE,
        label="Smoothing",
    )
    return state, outputs | {name: values[::-1] for name, values in smoothed.items()}


def require_finite(mean: np.ndarray, cov: np.ndarray, first_step: int = 0) -> None:
    """Refuse states that have overflowed. No observation can cause that, but a model can."""
    if np.isfinite(mean.sum() + cov.sum()):
        return
    is_finite = np.isfinite(mean).all(axis=1) & np.isfinite(cov).all(axis=(1, 2))
    step = first_step + int(np.argmin(is_finite))
    raise FitError(
        f"The state is not finite at step {step}, counting from 0. Either F makes a part of it grow that "
        "the data do not hold in check, or a function F or H has no value or no derivative there."
    )
