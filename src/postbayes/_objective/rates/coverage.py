"""The rate at which credible regions cover as often as they claim, judged by the bootstrap.

Each resample's region comes from Laplace's approximation where that is accurate, and else by importance sampling.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import chdtri, softmax

from postbayes._engines.importance import Student, efficiency, normalise_weights, weighted_moments
from postbayes._engines.replicates import ReplicateModes
from postbayes._engines.runtime.parallel import on_workers
from postbayes._engines.target import log_densities
from postbayes._errors import ModelError, suggestion
from postbayes._objective.objective import Objective
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.information import trace_rate
from postbayes._objective.rates.minimiser import RefusedError
from postbayes._objective.task import Task
from postbayes._objective.values import scalars_at
from postbayes._validation import number, whole_number

_MAX_FACTOR = 200.0
_MIN_ESS = 40
_LAPLACE_TOLERANCE = 0.1
"""The error in variance allowed to Laplace's approximation. 200 resamples leave more noise than this."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Coverage(Rate):
    """The rate at which regions fitted to resamples hold the original minimiser with probability `prob`.

    Attributes:
        parameter: The name of the one parameter whose equal-tailed interval is to cover. By default it is
            the joint region of highest density, and single intervals may then cover more or less often.
        prob: The probability of the regions.
        resamples: 200 leave about 15% of noise in the rate, and 2000 about 4%.

    References:
        Syring and Martin (2019).
    """

    parameter: str | None = None
    prob: float = 0.95
    resamples: int = 200

    _takes_design: ClassVar[tuple[str, ...]] = search.RESAMPLED_DESIGNS

    def __post_init__(self) -> None:
        if not isinstance(self.parameter, str | None):
            raise ModelError(f"Coverage: parameter must be one name, not {self.parameter!r}.")
        prob = number("Coverage", "prob (0.95 for 95%)", self.prob, 0, 1)
        fewest = math.ceil(2 / min(prob, 1 - prob) - 1e-9)
        object.__setattr__(self, "prob", prob)
        object.__setattr__(self, "resamples", whole_number("Coverage", "resamples", self.resamples, fewest))

    def _calibrate(self, task: Task) -> Calibration:
        parameter = None if self.parameter is None else _Parameter.find(task, self.parameter)
        mode, covariance, rate = trace_rate(task, self, corrected=False)
        if parameter is not None:
            direction = parameter.direction(mode.theta, mode.root / np.sqrt(rate))
            variance = direction @ covariance @ direction
            if not variance > 1e-10 / rate:
                raise RefusedError(self, f'"{self.parameter}" does not vary from one resample to another')
            rate = float(1 / variance)
        resamples = search.Resamples.of(task, self.resamples, mode)

        curve, failed, engine = {}, 0, "Laplace"
        fits = resamples.minimisers(rate) if task.loss.smooth else None
        if fits is not None and fits.is_maximum.mean() > 0.5:
            limits = _highest_covering_rates(resamples, fits, rate, parameter, self.prob)
            rate = float(np.quantile(limits, 1 - self.prob, method="weibull"))
            # Resamples with no minimiser are the extreme ones, and with the prior they do have a posterior.
            if fits.is_maximum.all() and _is_laplace_accurate(resamples, rate, parameter):
                curve = {trial: np.mean(limits >= trial) for trial in rate * 2 ** np.linspace(-2, 2, 33)}
        if not curve:
            regions = _SampledRegions(resamples, parameter, self.prob)
            rate, curve = self._bisect(regions, rate)
            failed, engine = regions.failed, "importance sampling"

        search.report_failures(task, self, failed, self.resamples)
        search.report_few_units(task, task.problem.units)
        rates, coverages = zip(*curve.items(), strict=True)
        search.record_curve(task, self, "rate", rates, "coverage of resamples", coverages, rate)
        description = f"{100 * self.prob:g}% bootstrap coverage of {self.parameter or 'the joint region'}"
        description += search.by_design(task.problem.units)
        task.run.record.choose(calibration=description, resample_engine=engine)
        return Calibration(rate, mode.theta, is_local=True)

    def _bisect(self, regions: "_SampledRegions", start: float) -> tuple[float, dict[float, float]]:
        """Step outwards until the coverage crosses `prob`, and then halve the gap in the log rate."""
        curve, low, high = {}, 0.0, math.inf
        rate, factor = 0.9 * start, 1.2
        while high > 1.02 * low:
            curve[rate] = regions.coverage(rate)
            if math.isnan(curve[rate]):
                reason = (
                    f"most resamples' posteriors at the rate {rate:.3g} are too far from Normal to sample"
                )
                raise RefusedError(self, reason, "Use rates.Sandwich() or rates.Information()")
            low, high = (rate, high) if curve[rate] > self.prob - 1e-9 else (low, rate)
            if low and high < math.inf:
                rate = math.sqrt(low * high)
            elif 1 / _MAX_FACTOR < rate / start < _MAX_FACTOR:
                rate = rate * factor if low else rate / factor
                factor = min(factor**1.5, 3.0)
            else:
                reason = "no rate is low enough to cover, as when the prior conflicts with the data"
                if low:
                    reason = (
                        "the regions cover too often at every rate, as they do when the data have many ties"
                    )
                raise RefusedError(self, reason, "Check the prior, or use rates.Information()")
        return rate, curve


@dataclass(frozen=True)
class _Parameter:
    """One named scalar of the posterior, as a function of unconstrained points."""

    task: Task
    position: int

    @classmethod
    def find(cls, task: Task, name: str) -> "_Parameter":
        """Look a parameter up, whatever the spacing of its name."""
        names = scalars_at(task.problem, task.pilot.start[None])[0]
        if name in names:
            return cls(task, names.index(name))
        unspaced = [known.replace(" ", "") for known in names]
        if name.replace(" ", "") not in unspaced:
            raise ModelError(f'Coverage: the model has no parameter "{name}". {suggestion(name, names)}')
        return cls(task, unspaced.index(name.replace(" ", "")))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return scalars_at(self.task.problem, points)[1][:, self.position]

    def direction(self, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
        """The whitened unit vector along which the parameter changes; zeros if it is constant."""
        above, below = np.split(self(theta + 0.01 * np.vstack([root.T, -root.T])), 2)
        return (above - below) / (np.linalg.norm(above - below) or 1)


def _highest_covering_rates(
    resamples: search.Resamples, fits: ReplicateModes, rate: float, parameter: _Parameter | None, prob: float
) -> np.ndarray:
    """For minimisers found at `rate`, the highest rate at which each one's Normal region still covers.

    At rate r a region covers if d² r / rate is below the χ² quantile, where d is the Mahalanobis distance from
    the resample's minimiser to the original one.
    """
    theta, root = resamples.mode.theta, resamples.root(rate)
    z = np.linalg.solve(root, (fits.theta[fits.is_maximum] - theta).T).T
    curvature = fits.curvature[fits.is_maximum]
    if parameter is None:
        squared_distances, df = np.einsum("bi,bij,bj->b", z, curvature, z), theta.size
    else:
        direction = parameter.direction(theta, root)
        variances = np.linalg.solve(curvature, direction) @ direction
        squared_distances, df = (z @ direction) ** 2 / (variances + 1e-300), 1
    return rate * chdtri(df, 1 - prob) / np.maximum(squared_distances, 1e-100)


def _is_laplace_accurate(resamples: search.Resamples, rate: float, parameter: _Parameter | None) -> bool:
    """Whether the prior is so weak, and the loss so near a quadratic, that the posterior is Laplace's Normal."""
    theta, root = resamples.mode.theta, resamples.root(rate)
    z = np.random.default_rng(0).standard_normal((1024, theta.size))
    z = np.vstack([z, -z])
    points = theta + z @ root.T
    log_weights = log_densities(resamples.posterior(rate), points) + np.sum(z**2, axis=1) / 2
    if parameter is not None:
        z = z @ parameter.direction(theta, root)[:, None]
        along_direction = parameter(points)[np.argsort(z[:, 0])]
        if np.any(np.diff(along_direction[::64]) <= 0):  # The parameter is not monotone.
            return False
    weights, squared_radii = normalise_weights(log_weights), np.sum(z**2, axis=1)
    squared_shift = np.sum((weights @ z) ** 2) / squared_radii.mean()
    variance = weights @ squared_radii / squared_radii.mean() - squared_shift
    return efficiency(log_weights) > 0.3 and bool(abs(variance - 1) + squared_shift < _LAPLACE_TOLERANCE)


class _Draws(NamedTuple):
    """Importance draws for the resamples. The last three are differences from the original minimiser's."""

    log_proposal: np.ndarray
    log_prior: np.ndarray
    loss: np.ndarray
    parameter: np.ndarray

    def reweight(self, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """The weights at this rate, shaped (resamples, draws), and each resample's effective sample size."""
        log_density = self.log_prior - rate * self.loss
        weights = softmax(np.maximum(log_density - self.log_proposal, -1e300), axis=1)
        return weights, np.where(np.isfinite(log_density).any(axis=1), 1 / np.sum(weights**2, axis=1), 1)


class _SampledRegions:
    """Samples every resample's posterior once, and reaches nearby rates by reweighting those draws.

    Attributes:
        failed: How many resamples had no usable draws at the rate last asked about.
    """

    def __init__(self, resamples: search.Resamples, parameter: _Parameter | None, prob: float) -> None:
        self._resamples, self._parameter, self._prob = resamples, parameter, prob
        self._draws: _Draws | None = None
        self._initial_ess = np.zeros(0)
        self.failed = 0

    def coverage(self, rate: float) -> float:
        """The share of the regions that hold the minimiser; NaN if most resamples fail."""
        draws = self._draws
        if draws is None or np.median(draws.reweight(rate)[1] / self._initial_ess) < 0.5:
            draws = self._draws = self._sample_all(rate)
            self._initial_ess = draws.reweight(rate)[1]
        weights, ess = draws.reweight(rate)
        # The probability of the smallest region that holds the minimiser.
        if self._parameter is None:
            level = np.sum(weights * (draws.log_prior - rate * draws.loss > 0), axis=1)
        else:
            level = np.abs(np.sum(weights * np.sign(draws.parameter), axis=1))
        is_usable = (self._initial_ess >= _MIN_ESS) & (ess >= _MIN_ESS / 4)
        self.failed = int(np.sum(~is_usable))
        return float(np.mean(level[is_usable] <= self._prob)) if is_usable.mean() > 0.5 else np.nan

    def _sample_all(self, rate: float) -> _Draws:
        resamples, run = self._resamples, self._resamples.task.run
        objective, seed = resamples.posterior(rate), int(run.rng.integers(2**32))
        fits = resamples.modes(objective)

        def sample_resample(index: int) -> _Draws:
            values, vectors = np.linalg.eigh(fits.curvature[index])
            root = resamples.root(rate) @ (vectors / np.sqrt(np.maximum(np.abs(values), 1e-9)))
            proposal = Student(fits.theta[index], root, max(5.0, values.size))
            posterior = objective.replace(weights=resamples.weights(index))
            return self._sample_one(posterior, proposal, np.random.default_rng([seed, index]))

        tick, samples = run.progress.stage("Sampling resamples"), []
        for sample in on_workers(sample_resample, range(resamples.count)):
            samples.append(sample)
            tick(len(samples) / resamples.count)
        return _Draws(*map(np.array, zip(*samples, strict=True)))

    def _sample_one(self, posterior: Objective, proposal: Student, rng: np.random.Generator) -> _Draws:
        """Importance sampling, with the proposal refitted up to three times while it fits badly."""
        refits, count = 0, 511 if proposal.centre.size <= 20 else 2047
        while True:
            points, log_proposal = proposal.draw(rng, count)
            points = np.vstack([points, self._resamples.mode.theta])
            log_prior, loss = search.prior_and_loss(posterior, points)
            log_weights = (log_prior - posterior.rate * loss)[:-1] - log_proposal
            if efficiency(log_weights) > 0.3 or refits == 3:
                break
            proposal = _refit_proposal(proposal, points[:-1], normalise_weights(log_weights))
            refits += 1
        parameter = np.zeros(len(points)) if self._parameter is None else self._parameter(points)
        return _Draws(log_proposal, *(values[:-1] - values[-1] for values in (log_prior, loss, parameter)))


def _refit_proposal(proposal: Student, points: np.ndarray, weights: np.ndarray) -> Student:
    """Move a proposal towards the weighted moments, as far as there are effective draws to show them."""
    size, ess = points.shape[1], 1 / np.sum(weights**2)
    mean, covariance = weighted_moments(proposal.whiten(points), weights)
    trust = ess / (ess + size**2 / 2 + 4)
    root = proposal.root @ np.linalg.cholesky(trust * covariance + (1 - trust) * np.eye(size))
    return Student(proposal.centre + proposal.root @ mean * ess / (ess + size), root, proposal.df)
