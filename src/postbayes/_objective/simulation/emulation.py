"""The gradient-free engine: fit each row's loss by a polynomial, over an ellipsoid that holds the posterior.

Every point has keys of its own, so the regression averages the noise away, and its residuals measure what is
left. The ellipsoid is found first, by a trust-region method on quadratic fits.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import eigh

from postbayes._engines import modes, polynomials
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError
from postbayes._models.compiled import CompiledModel, State
from postbayes._models.problem import Pilot
from postbayes._objective.objective import Objective
from postbayes._objective.simulation.runs import (
    Settled,
    Simulations,
    gradient_spread,
    noise_share,
    positive_part,
    power_of_two,
)
from postbayes.losses._base import Scorer
from postbayes.losses._simulated import SimulatedScore, fresh_keys, simulated_score

MOST_PARAMETERS = 12
_ENOUGH = 0.1
_BEND_ENOUGH, _BEND_ROUGH = 0.15, 0.25
"""Relative errors of the curvature, and so of the calibrated sds: the aim, and the most without a warning."""
_TOP_ROUGH = 0.25
"""The most that the terms of the highest degree may typically add to the log density without a warning."""
_MOST_ROUNDS = 25
_MOST_FITS = 3
_CENTRAL = 0.4
"""The mode must lie within this share of the radius."""


class Emulator(Scorer):
    """Each row's loss as a polynomial in z = whiten @ (theta − centre), which was fitted for |z| ≤ 1.

    Beyond there, the terms above the second degree level off, so that the loss goes on as a quadratic.

    Attributes:
        table: The monomials.
        coefficients: Shaped (monomials, rows).
        beliefs: The rows' weights at the centre.
        score: The loss that it stands for.
    """

    centre: Any
    whiten: Any
    table: Any
    coefficients: Any
    beliefs: Any
    score: SimulatedScore

    def __call__(self, state: State) -> Array:
        return _features(self.whiten @ (state.theta - self.centre), self.table, jnp) @ self.coefficients

    def weights(self, state: State) -> Array:
        return self.beliefs

    def doubts(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        outside = np.mean(np.linalg.norm((theta - self.centre) @ self.whiten.T, axis=1) > 1.2)
        message = (
            f"{outside:.0%} of the draws lie outside the region where the loss was simulated, and there it is only "
            "extrapolated. Do not rely on them. The data may say little of some parameter, or conflict with the prior."
        )
        return [message] if outside > 0.02 else []


@dataclass
class _Regression:
    """Least squares of the rows' losses on the monomials, over the points simulated so far."""

    simulations: Simulations
    centre: np.ndarray
    root: np.ndarray
    table: np.ndarray
    keys: int

    def __post_init__(self) -> None:
        self.x, self.totals = np.zeros((0, len(self.table))), np.zeros(0)
        self.products = np.zeros((len(self.table), len(self.simulations.counts)))

    def add(self, count: int, rng: np.random.Generator) -> None:
        """Simulate at so many more points, in mirrored pairs.

        The noise of shared simulations grows with the distance from the minimum, so far points get less weight.
        """
        is_shared = self.simulations.score.is_shared
        for _ in range(0, count, 64):
            z = rng.standard_normal((32, self.centre.size))
            z *= rng.random((32, 1)) ** (0.7 if is_shared else 0.5) / np.linalg.norm(z, axis=1, keepdims=True)
            z = np.vstack([z, -z])
            theta, present = self.centre + z @ self.root.T, self.simulations.counts != 0
            losses = np.where(present, self.simulations.losses(theta, fresh_keys(rng, 64, 1, self.keys)), 0)
            if not (finite := np.isfinite(losses).all(axis=1)).all():
                raise self.simulations.failure(theta[np.argmin(finite)])
            trust = (1 + 16 * is_shared * np.sum(z**2, axis=1, keepdims=True)) ** -0.5
            x, losses = trust * _features(z, self.table, np), trust * losses
            self.x, self.totals = (
                np.vstack([self.x, x]),
                np.append(self.totals, losses @ self.simulations.counts),
            )
            self.products += x.T @ losses

    def fit(self, degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' coefficients; and for the total, the coefficients' covariance and the residuals."""
        x = self.x[:, : math.comb(self.centre.size + degree, degree)]
        inverse = np.linalg.inv(x.T @ x)
        coefficients = inverse @ self.products[: x.shape[1]]
        residuals = self.totals - x @ (coefficients @ self.simulations.counts)
        errors = inverse @ x.T * residuals
        return coefficients, errors @ errors.T * len(x) / (len(x) - x.shape[1]), residuals

    def degree(self) -> tuple[int, float]:
        """The highest degree whose terms stand out from the noise, and their typical size if it is the last."""
        for degree in range(self.table.shape[1], 2, -1):
            coefficients, covariance, residuals = self.fit(degree)
            first = math.comb(self.centre.size + degree - 1, degree - 1)
            own, added = coefficients[first:] @ self.simulations.counts, len(coefficients) - first
            # Wald's test allows for uneven noise, but with many terms its covariance is too rough to invert.
            gain = np.sum(self.fit(degree - 1)[2] ** 2) - np.sum(residuals**2)
            variance = np.sum(residuals**2) / (len(residuals) - len(coefficients))
            is_few = 50 * added < len(residuals)
            statistic = own @ np.linalg.solve(covariance[first:, first:], own) if is_few else gain / variance
            if statistic > added + 4 * math.sqrt(2 * added):
                size = math.sqrt(max(gain - added * variance, 0) / len(residuals))
                return degree, size * (degree == self.table.shape[1])
        return 2, 0.0

    def bend_error(self, degree: int, z: np.ndarray) -> np.ndarray:
        """How wrong the curvature at z may be along each axis: its gap to a richer fit's, and that one's noise."""
        steps = np.vstack([np.zeros_like(z), np.eye(z.size), -np.eye(z.size)]) / 100
        terms = _features(z + steps, self.table, np)
        bends = 100**2 * (terms[1 : 1 + z.size] + terms[1 + z.size :] - 2 * terms[0])
        own = self.fit(degree)[0] @ self.simulations.counts
        coefficients, covariance, _ = self.fit(min(degree + 2, self.table.shape[1]))
        bends = bends[:, : len(coefficients)]
        gap = bends @ coefficients @ self.simulations.counts - bends[:, : len(own)] @ own
        return np.sqrt(gap**2 + np.sum(bends @ covariance * bends, axis=1))

    def emulator(self, coefficients: np.ndarray, table: np.ndarray) -> Emulator:
        """The fit, padded to the monomials of `table`."""
        padded = np.pad(coefficients, ((0, len(table) - len(coefficients)), (0, 0)))
        return Emulator(
            self.centre, np.linalg.inv(self.root), table, padded, padded[0], self.simulations.score
        )


@dataclass(frozen=True)
class _Fit:
    """The polynomial over one ellipsoid.

    Attributes:
        noise: As in `Settled`.
        share: Likewise.
        is_rough: Whether its curvature is in doubt, or its highest terms matter, so that yet higher ones may.
        step: From the centre to the posterior's mode, in radii.
    """

    emulator: Emulator
    degree: int
    noise: np.ndarray
    share: float
    is_rough: bool
    step: np.ndarray


def emulate(
    simulations: Simulations,
    pilot: Pilot,
    root: np.ndarray,
    rate: float | None,
    progress: Progress,
    record: Record,
) -> Settled:
    """Find the ellipsoid, and simulate in it until the noise is small or the budget is spent."""
    problem, rng, size = simulations.problem, np.random.default_rng(2), pilot.start.size
    if size > MOST_PARAMETERS or problem.has_latent_values:
        raise ModelError(
            f"Without gradients, a simulated loss takes at most {MOST_PARAMETERS} parameters and no group effects. "
            "Write the simulator in JAX, smooth in its parameters; or, if the model has a density, use losses.Beta()."
        )
    rows, is_shared = len(problem.index), simulations.score.is_shared
    keys = power_of_two(problem.count, 128, 512) if is_shared else power_of_two(2**13 // rows, 8, 64)
    each, work = (keys, keys * (keys + rows)) if is_shared else (keys * rows, 8 * keys * rows)
    table = polynomials.monomials(size, 6 if size <= 2 else 4 if size <= 6 else 3)
    budget = max(2**19, 256 * problem.count) if problem.likelihood.simulate_on_host else 2**23
    most = max(8 * len(table), min(budget // each, 2**31 // work))

    centre, root, points = _ellipsoid(simulations, pilot.start, root, keys, table, rate, rng)
    # The search uses quadratics, which misplace the minimum of a skewed loss; and off its centre a polynomial is poor.
    fits: list[_Fit] = []
    for _ in range(_MOST_FITS):
        regression = _Regression(simulations, centre, root, table, keys)
        # After a move the loss is known to be skewed, which a few points might not show again.
        least = most if fits else max(256, 5 * len(table))
        fits.append(_refined(regression, least, most, rate, rng, progress))
        points += len(regression.x)
        if (length := float(np.linalg.norm(fits[-1].step))) < _CENTRAL:
            break
        centre = centre + root @ fits[-1].step / max(1, length)

    fit, centre = fits[-1], fits[-1].emulator.centre
    if fit.is_rough or len(fits) > 1:
        record.warn(
            "The loss is far from a low polynomial over the posterior, so the gradient-free engine follows it only "
            "roughly. The intervals may be half or twice their right width. More rows or tighter priors would help, "
            "and so would a JAX simulator that is smooth in its parameters."
        )
    beliefs = simulations.losses(np.tile(centre, (8, 1)), fresh_keys(rng, 8, 1, keys), beliefs=True).mean(
        axis=0
    )
    nearby = list(centre + rng.uniform(-0.7, 0.7, (4, size)) / math.sqrt(size) @ root.T)
    start = Pilot(centre, pilot.scales, lambda most: nearby[:most])
    emulator, method = replace(fit.emulator, beliefs=beliefs), f"polynomial of degree {fit.degree}"
    return Settled(emulator, start, fit.noise, fit.share, method, each * points)


def _refined(
    regression: _Regression,
    wanted: int,
    most: int,
    rate: float | None,
    rng: np.random.Generator,
    progress: Progress,
) -> _Fit:
    """Simulate at the points `wanted`, and at more until slope and curvature are sure, or there are `most`."""
    problem, centre, table = regression.simulations.problem, regression.centre, regression.table
    size, tick = centre.size, progress.stage("Simulating")
    while True:
        while len(regression.x) < wanted:
            regression.add(64, rng)
            tick(min(1.0, len(regression.x) / wanted))
        degree, top_terms = regression.degree()
        coefficients, covariance, _ = regression.fit(degree)
        emulator = regression.emulator(coefficients, table)
        objective = Objective.of(problem, emulator).replace(rate=rate or 1.0)
        noise = emulator.whiten.T @ covariance[1 : 1 + size, 1 : 1 + size] @ emulator.whiten
        spread = gradient_spread(coefficients[1 : 1 + size].T @ emulator.whiten, problem)
        precision, prior = (
            modes.derivatives(each, centre)[2] for each in (objective, objective.replace(rate=0.0))
        )
        share = (
            noise_share(noise, precision, prior, spread, rate)
            if (np.linalg.eigvalsh(precision) > 0).all()
            else 9.0
        )
        own_rate = float(rate or abs(size / np.trace(np.linalg.solve(precision, spread))))
        tempered = objective.replace(rate=own_rate)
        mode = modes.find_mode(tempered, centre).theta if degree > 2 else centre
        step = emulator.whiten @ (mode - centre)
        bend = np.diag(regression.root.T @ modes.derivatives(tempered, mode)[2] @ regression.root)
        doubt = float(np.max(own_rate * regression.bend_error(degree, step) / np.abs(bend)))
        if (excess := max(share / _ENOUGH, doubt / _BEND_ENOUGH)) <= 1 or wanted >= most:
            is_rough = top_terms * own_rate > _TOP_ROUGH or doubt > _BEND_ROUGH
            return _Fit(emulator, degree, noise, share, is_rough, step)
        wanted = min(most, int(wanted * np.clip(1.2 * excess**2, 1.5, 4)))


def _ellipsoid(
    simulations: Simulations,
    centre: np.ndarray,
    root: np.ndarray,
    keys: int,
    table: np.ndarray,
    rate: float | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Its centre and root, and the number of points that it took.

    It must hold the posterior, and be wide enough for the loss's curvature to stand out from the noise.
    """
    size, counts, points = centre.size, simulations.counts, 0
    radius, quadratic = math.sqrt(size) + 3.5, polynomials.monomials(size, 2)
    root = 3 * root
    for round_ in range(_MOST_ROUNDS):
        regression = _Regression(simulations, centre, root, quadratic, keys)
        regression.add(max(64, 10 * len(quadratic)), rng)
        points += len(regression.x)
        coefficients, covariance, _ = regression.fit(2)
        slope, bend = polynomials.gradient_and_hessian(coefficients @ counts, size)
        error = 2 * math.sqrt(np.diag(covariance)[1 + size :].max()) + 1e-12
        values, vectors = np.linalg.eigh(bend)
        bend = vectors * np.maximum(values, error) @ vectors.T

        spread = gradient_spread(coefficients[1 : 1 + size].T, simulations.problem)
        sandwich = np.linalg.solve(bend, np.linalg.solve(bend, spread).T)
        own_rate = rate or size / (np.trace(bend @ sandwich) + 1e-300)
        prior = Objective.of(simulations.problem, regression.emulator(coefficients, table)).replace(rate=0.0)
        _, pull, hold = modes.derivatives(prior, centre)
        pull, hold = root.T @ pull, positive_part(root.T @ hold @ root)
        step = np.linalg.solve(own_rate * bend + hold, pull - own_rate * slope)

        wanted = radius**2 * (np.linalg.inv(rate * bend) if rate else sandwich)
        ratios, axes = eigh(wanted, 5 * error * np.linalg.inv(bend))
        shape = axes / np.maximum(ratios, 1) @ axes.T + hold / (2 * radius**2)
        values, vectors = np.linalg.eigh(shape)
        stretch, length = values.clip(1 / 6, 9) ** -0.5, float(np.linalg.norm(step))
        centre, root = centre + root @ step / max(1, length / 1.2), root @ (vectors * stretch) @ vectors.T
        slack = 1.5 + round_ / 20
        if length < _CENTRAL and stretch.min() > 1 / slack and stretch.max() < slack:
            return centre, root, points
    raise FitError(
        "The gradient-free search did not settle on a minimum of the loss. The data may not determine every "
        "parameter, or the model may be unable to produce them. Try tighter priors."
    )


def _features(z: Any, table: Any, xp: Any) -> Any:
    held = z * (1 + (xp.sum(z**2, axis=-1, keepdims=True) / 2) ** 6) ** (-1 / 12)
    is_low = xp.sum(table > 0, axis=1) <= 2
    return xp.where(is_low, polynomials.terms(z, table, xp), polynomials.terms(held, table, xp))


def score_behind(scorer: Scorer) -> SimulatedScore | None:
    """The simulated loss that a scorer computes or emulates, if there is one."""
    return scorer.score if isinstance(scorer, Emulator) else simulated_score(scorer)
