"""The gradient-free engine: fit each row's loss by a polynomial, over an ellipsoid that holds the posterior.

Every point has keys of its own, so the regression averages the noise away, and its residuals measure what is
left. The ellipsoid, `centre + root @ z` for |z| ≤ 1, is found first, by a trust-region method on quadratic fits.
"""

import math
from dataclasses import dataclass, replace
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import eigh

from postbayes._engines import modes, polynomials
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError
from postbayes._models.compiled import CompiledModel, State
from postbayes._models.problem import Pilot
from postbayes._objective.objective import Objective
from postbayes._objective.simulation import runs
from postbayes.losses._base import Scorer
from postbayes.losses._simulated import SimulatedScore, fresh_keys, simulated_score

_MAX_PARAMETERS = 12
_MAX_DEGREES = {1: 6, 2: 6, 3: 4, 4: 4, 5: 4, 6: 4}
"""The highest degree for so many parameters. For more it is 3."""
_TARGET_SHIFT = 0.1
_TARGET_CURVATURE_ERROR, _MAX_CURVATURE_ERROR = 0.15, 0.25
"""Relative errors of the curvature, and so of the calibrated sds: the aim, and the most without a warning."""
_MAX_TOP_TERMS = 0.25
"""The most that the terms of the highest degree may typically add to the log density without a warning."""
_MAX_ROUNDS = 25
_MAX_FITS = 3
_MAX_OFFSET = 0.4
"""The mode must lie within this share of the radius."""


class Emulator(Scorer):
    """Each row's loss as a polynomial in z = whiten @ (theta − centre), which was fitted for |z| ≤ 1.

    Beyond there, the terms above the second degree level off, so that the loss goes on as a quadratic.

    Attributes:
        coefficients: Shaped (monomials, rows).
        row_weights: The rows' weights at the centre.
        score: The loss that it stands for.
    """

    centre: np.ndarray
    whiten: np.ndarray
    monomials: np.ndarray
    coefficients: np.ndarray
    row_weights: np.ndarray
    score: SimulatedScore

    def __call__(self, state: State) -> Array:
        return _features((state.theta - self.centre) @ self.whiten.T, self.monomials, jnp) @ self.coefficients

    def weights(self, state: State) -> Array:
        return jnp.asarray(self.row_weights)

    def warnings(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        outside = np.mean(np.linalg.norm((theta - self.centre) @ self.whiten.T, axis=1) > 1.2)
        message = (
            f"{outside:.0%} of the draws lie outside the region where the loss was simulated, and there it is only "
            "extrapolated. Do not rely on them. The data may say little of some parameter, or conflict with the prior."
        )
        return [message] if outside > 0.02 else []


def underlying_score(scorer: Scorer) -> SimulatedScore | None:
    """The simulated loss that a scorer computes or emulates, if there is one."""
    return scorer.score if isinstance(scorer, Emulator) else simulated_score(scorer)


def _features(z: polynomials.ArrayT, monomials: np.ndarray, xp: ModuleType = np) -> polynomials.ArrayT:
    saturated = z * (1 + (xp.sum(z**2, axis=-1, keepdims=True) / 2) ** 6) ** (-1 / 12)
    is_quadratic = xp.sum(monomials > 0, axis=1) <= 2
    high_terms = polynomials.terms(saturated, monomials, xp)
    return xp.where(is_quadratic, polynomials.terms(z, monomials, xp), high_terms)


@dataclass
class _Regression:
    """Least squares of the rows' losses on the monomials, over the points simulated so far with `keys` keys each."""

    simulations: runs.Simulations
    centre: np.ndarray
    root: np.ndarray
    monomials: np.ndarray
    keys: int

    def __post_init__(self) -> None:
        self.weights = self.simulations.problem.units.loss_weights
        self.x, self.totals = np.zeros((0, len(self.monomials))), np.zeros(0)
        self.cross_products = np.zeros((len(self.monomials), len(self.weights)))

    def simulate_until(self, points: int, rng: np.random.Generator, tick: Tick = lambda share: None) -> None:
        """Simulate in mirrored pairs, until there are so many points.

        The noise of shared simulations grows with the distance from the minimum, so far points get less weight.
        """
        radial_power, noise_growth = (0.7, 16) if self.simulations.score.is_shared else (0.5, 0)
        while len(self.x) < points:
            z = rng.standard_normal((32, self.centre.size))
            z *= rng.random((32, 1)) ** radial_power / np.linalg.norm(z, axis=1, keepdims=True)
            z = np.vstack([z, -z])
            theta = self.centre + z @ self.root.T
            losses = self.simulations.losses(theta, fresh_keys(rng, 64, 1, self.keys))
            losses = np.where(self.weights != 0, losses, 0)
            is_finite = np.isfinite(losses).all(axis=1)
            if not is_finite.all():
                raise self.simulations.failure(theta[np.argmin(is_finite)])
            inverse_sd = (1 + noise_growth * np.sum(z**2, axis=1, keepdims=True)) ** -0.5
            x, losses = inverse_sd * _features(z, self.monomials), inverse_sd * losses
            self.x = np.vstack([self.x, x])
            self.totals = np.append(self.totals, losses @ self.weights)
            self.cross_products += x.T @ losses
            tick(min(1.0, len(self.x) / points))

    def fit(self, degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' coefficients; and for the total loss, the coefficients' HC1 covariance and the residuals."""
        x = self.x[:, : math.comb(self.centre.size + degree, degree)]
        inverse = np.linalg.inv(x.T @ x)
        coefficients = inverse @ self.cross_products[: x.shape[1]]
        residuals = self.totals - x @ (coefficients @ self.weights)
        influence = inverse @ x.T * residuals
        return coefficients, influence @ influence.T * len(x) / (len(x) - x.shape[1]), residuals

    def choose_degree(self) -> tuple[int, float]:
        """The highest degree whose terms stand out from the noise, and their typical size if it is the last."""
        max_degree = self.monomials.shape[1]
        for degree in range(max_degree, 2, -1):
            coefficients, covariance, residuals = self.fit(degree)
            first = math.comb(self.centre.size + degree - 1, degree - 1)
            top = coefficients[first:] @ self.weights
            explained = np.sum(self.fit(degree - 1)[2] ** 2) - np.sum(residuals**2)
            variance = np.sum(residuals**2) / (len(residuals) - len(coefficients))
            # Wald's test allows for uneven noise, but with many terms its covariance is too rough to invert.
            chi_squared = explained / variance
            if 50 * top.size < len(residuals):
                chi_squared = top @ np.linalg.solve(covariance[first:, first:], top)
            if chi_squared > top.size + 4 * math.sqrt(2 * top.size):
                typical_size = math.sqrt(max(explained - top.size * variance, 0) / len(residuals))
                return degree, typical_size if degree == max_degree else 0.0
        return 2, 0.0

    def curvature_error(self, degree: int, z: np.ndarray) -> np.ndarray:
        """How wrong the curvature at z may be along each axis: its gap to a richer fit's, and that one's noise."""
        total = self.fit(degree)[0] @ self.weights
        richer, covariance, _ = self.fit(min(degree + 2, self.monomials.shape[1]))
        steps = np.vstack([np.zeros_like(z), np.eye(z.size), -np.eye(z.size)]) / 100
        at_z, above, below = np.split(_features(z + steps, self.monomials[: len(richer)]), [1, 1 + z.size])
        second_differences = 100**2 * (above + below - 2 * at_z)
        gap = second_differences @ richer @ self.weights - second_differences[:, : len(total)] @ total
        return np.sqrt(gap**2 + np.sum(second_differences @ covariance * second_differences, axis=1))

    def emulator(self, coefficients: np.ndarray, monomials: np.ndarray) -> Emulator:
        """A fit as a scorer, padded to these monomials so that every degree shares compiled code."""
        padded = np.pad(coefficients, ((0, len(monomials) - len(coefficients)), (0, 0)))
        whiten = np.linalg.inv(self.root)
        return Emulator(self.centre, whiten, monomials, padded, padded[0], self.simulations.score)


@dataclass(frozen=True)
class _Fit:
    """The polynomial over one ellipsoid. `noise` and `shift` are as in `SmoothLoss`.

    Attributes:
        is_rough: Whether its curvature is in doubt, or its highest terms matter, so that yet higher ones may.
        offset: From the centre to the posterior's mode, in radii.
        excess_error: The larger of the shift and the curvature's error, as a multiple of its target.
    """

    emulator: Emulator
    degree: int
    noise: np.ndarray
    shift: float
    is_rough: bool
    offset: np.ndarray
    excess_error: float


def emulate(
    simulations: runs.Simulations,
    pilot: Pilot,
    root: np.ndarray,
    rate: float | None,
    progress: Progress,
    record: Record,
) -> runs.SmoothLoss:
    """Find the ellipsoid, and simulate in it until the noise is small or the budget is spent."""
    problem, rng, size = simulations.problem, np.random.default_rng(2), pilot.start.size
    if size > _MAX_PARAMETERS or problem.has_latent_values:
        raise ModelError(
            f"Without gradients, a simulated loss takes at most {_MAX_PARAMETERS} parameters and no group effects. "
            "Write the simulator in JAX, smooth in its parameters; or, if the model has a density, use losses.Beta()."
        )
    rows = len(problem.index)
    if simulations.score.is_shared:
        keys = runs.power_of_two(problem.count, 128, 512)
        simulations_per_point, cost = keys, keys * (keys + rows)
    else:
        keys = runs.power_of_two(2**13 // rows, 8, 64)
        simulations_per_point, cost = keys * rows, 8 * keys * rows
    monomials = polynomials.monomials(size, _MAX_DEGREES.get(size, 3))
    budget = max(2**19, 256 * problem.count) if problem.likelihood.simulate_on_host else 2**23
    max_points = max(8 * len(monomials), min(budget // simulations_per_point, 2**31 // cost))

    regression = _Regression(simulations, pilot.start, 3 * root, monomials, keys)
    centre, root, points = _find_ellipsoid(regression, rate, rng)
    # The search uses quadratics, which misplace the minimum of a skewed loss; and off its centre a polynomial is poor.
    fits: list[_Fit] = []
    for _ in range(_MAX_FITS):
        regression = replace(regression, centre=centre, root=root)  # The copy has no points yet.
        # After a move the loss is known to be skewed, which a few points might not show again.
        wanted = max_points if fits else max(256, 5 * len(monomials))
        tick = progress.stage("Simulating")
        while True:
            regression.simulate_until(wanted, rng, tick)
            fit = _fit_polynomial(regression, rate)
            if fit.excess_error <= 1 or wanted >= max_points:
                break
            wanted = min(max_points, int(wanted * np.clip(1.2 * fit.excess_error**2, 1.5, 4)))
        fits.append(fit)
        points += len(regression.x)
        distance = float(np.linalg.norm(fit.offset))
        if distance < _MAX_OFFSET:
            break
        centre = centre + root @ fit.offset / max(1, distance)

    fit, centre = fits[-1], fits[-1].emulator.centre
    if fit.is_rough or len(fits) > 1:
        record.warn(
            "The loss is far from a low polynomial over the posterior, so the gradient-free engine follows it only "
            "roughly. The intervals may be half or twice their right width. More rows or tighter priors would help, "
            "and so would a JAX simulator that is smooth in its parameters."
        )
    weights = simulations.losses(np.tile(centre, (8, 1)), fresh_keys(rng, 8, 1, keys), as_weights=True)
    nearby = list(centre + rng.uniform(-0.7, 0.7, (4, size)) / math.sqrt(size) @ root.T)
    start = Pilot(centre, pilot.scales, lambda limit: nearby[:limit])
    emulator = replace(fit.emulator, row_weights=weights.mean(axis=0))
    method = f"polynomial of degree {fit.degree}"
    return runs.SmoothLoss(emulator, start, fit.noise, fit.shift, method, simulations_per_point * points)


def _fit_polynomial(regression: _Regression, rate: float | None) -> _Fit:
    """Fit the points so far, and measure the errors of the gradient and the curvature."""
    problem, centre = regression.simulations.problem, regression.centre
    degree, top_terms = regression.choose_degree()
    coefficients, covariance, _ = regression.fit(degree)
    emulator, linear = regression.emulator(coefficients, regression.monomials), slice(1, 1 + centre.size)
    objective = Objective.of(problem, emulator).replace(rate=rate or 1.0)
    noise = emulator.whiten.T @ covariance[linear, linear] @ emulator.whiten
    sampling = runs.gradient_covariance(coefficients[linear].T @ emulator.whiten, problem)
    precision = modes.derivatives(objective, centre)[2]
    prior = modes.derivatives(objective.replace(rate=0.0), centre)[2]
    has_minimum = (np.linalg.eigvalsh(precision) > 0).all()
    shift = runs.noise_shift(noise, precision, prior, sampling, rate) if has_minimum else 9.0

    rate = float(rate or abs(centre.size / np.trace(np.linalg.solve(precision, sampling))))
    posterior = objective.replace(rate=rate)
    mode = modes.find_mode(posterior, centre).theta if degree > 2 else centre
    offset = emulator.whiten @ (mode - centre)
    curvature = np.diag(regression.root.T @ modes.derivatives(posterior, mode)[2] @ regression.root)
    error = float(np.max(rate * regression.curvature_error(degree, offset) / np.abs(curvature)))
    is_rough = top_terms * rate > _MAX_TOP_TERMS or error > _MAX_CURVATURE_ERROR
    excess_error = max(shift / _TARGET_SHIFT, error / _TARGET_CURVATURE_ERROR)
    return _Fit(emulator, degree, noise, shift, is_rough, offset, excess_error)


def _find_ellipsoid(
    initial: _Regression, rate: float | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, int]:
    """The ellipsoid's centre and root, and the number of points that it took to find them.

    It must hold the posterior, and be wide enough for the loss's curvature to stand out from the noise.
    """
    problem, size = initial.simulations.problem, initial.centre.size
    radius, quadratic = math.sqrt(size) + 3.5, polynomials.monomials(size, 2)
    centre, root, points = initial.centre, initial.root, 0
    for rounds_done in range(_MAX_ROUNDS):
        regression = replace(initial, centre=centre, root=root, monomials=quadratic)
        regression.simulate_until(max(64, 10 * len(quadratic)), rng)
        points += len(regression.x)
        coefficients, covariance, _ = regression.fit(2)
        gradient, hessian = polynomials.gradient_and_hessian(coefficients @ regression.weights, size)
        hessian_error = 2 * math.sqrt(np.diag(covariance)[1 + size :].max()) + 1e-12
        values, vectors = np.linalg.eigh(hessian)
        hessian = vectors * np.maximum(values, hessian_error) @ vectors.T

        # Newton's step to the posterior's mode, at the fixed rate or else at the trace rate, size / tr(H V).
        sampling = runs.gradient_covariance(coefficients[1 : 1 + size].T, problem)
        sandwich = np.linalg.solve(hessian, np.linalg.solve(hessian, sampling).T)
        working_rate = rate or size / (np.trace(hessian @ sandwich) + 1e-300)
        prior = Objective.of(problem, regression.emulator(coefficients, initial.monomials)).replace(rate=0.0)
        _, prior_gradient, prior_precision = modes.derivatives(prior, centre)
        prior_precision = runs.positive_part(root.T @ prior_precision @ root)
        precision = working_rate * hessian + prior_precision
        step = np.linalg.solve(precision, root.T @ prior_gradient - working_rate * gradient)

        # Along each axis take the wider of what holds the posterior and what shows the curvature, within the prior.
        to_hold = radius**2 * (np.linalg.inv(rate * hessian) if rate else sandwich)
        ratios, axes = eigh(to_hold, 5 * hessian_error * np.linalg.inv(hessian))
        shape = axes / np.maximum(ratios, 1) @ axes.T + prior_precision / (2 * radius**2)
        values, vectors = np.linalg.eigh(shape)
        stretch, distance = values.clip(1 / 6, 9) ** -0.5, float(np.linalg.norm(step))
        centre = centre + root @ step / max(1, distance / 1.2)
        root = root @ (vectors * stretch) @ vectors.T
        tolerance = 1.5 + rounds_done / 20
        if distance < _MAX_OFFSET and stretch.min() > 1 / tolerance and stretch.max() < tolerance:
            return centre, root, points
    raise FitError(
        "The gradient-free search did not settle on a minimum of the loss. The data may not determine every "
        "parameter, or the model may be unable to produce them. Try tighter priors."
    )
