"""The sampling errors of a mixed model's parameters, and resampled draws widened to them.

Resampling a few groups gives too little variance, as it does for any clusters. The errors are those that `Calibrated()`
finds: CR2 and its degrees of freedom for the coefficients, and the model's posterior for the variance parameters.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import listing
from postbayes._models.mixed.model import Mixed
from postbayes._objective.mixed import calibration
from postbayes._objective.mixed.sampling import MixedDraws
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.small_samples import student_factor
from postbayes._updates.bootstrap.widening import (
    GOOD_COVERAGE,
    MIN_COVERAGE,
    Errors,
    Widening,
    half_width,
    stretch_together,
)


@dataclass(frozen=True)
class MixedErrors:
    """What the independent groups show of the errors of φ.

    Attributes:
        calibrated: Draws of φ from the calibrated posterior.
        contrasts: A row for each coefficient, which gives it as a linear function of their coordinates.
        of_coefficients: The errors of those.
        is_undetermined: Which of them the rows leave to the prior. Their variance is given as 0.
    """

    model: Mixed
    calibrated: np.ndarray
    contrasts: np.ndarray
    of_coefficients: Errors
    is_undetermined: np.ndarray

    @classmethod
    def of(cls, ordinary: MixedDraws, design: Units, run: Run) -> Self:
        """The errors under a design that leaves the model independent `Clusters`."""
        model, record = ordinary.marginal.model, Record()
        coordinates, count = model.coordinates, model.coordinates.coefficient_count
        calibrated = calibration.calibrate(
            ordinary.marginal, ordinary.draws.theta, design, Sandwich(), replace(run, record=record)
        )
        names = coordinates.names[:count].tolist()
        errors, df, withheld = (
            record.choices.get(key, {}) for key in ("standard_errors", "df", "no_interval")
        )
        is_lone = np.array([name in withheld for name in names], dtype=bool)
        variance = np.array([errors.get(name, 0.0) ** 2 for name in names])
        df = np.array([df.get(name, 1.0) for name in names])
        of_coefficients = Errors(
            np.zeros(count), variance * student_factor(df), df, np.ones(count), np.zeros(count, bool), is_lone
        )
        reported = coordinates.values(np.eye(count + 1, coordinates.size, -1))["coefficients"]
        return cls(
            model, calibrated, (reported[1:] - reported[0]).T, of_coefficients, (variance == 0) & ~is_lone
        )

    def with_prior(self) -> Self:
        """The errors of a posterior. They are smaller by the prior's share of the precision, which is known exactly."""
        errors = self.of_coefficients
        draws = self.calibrated[:, : len(self.contrasts)] @ self.contrasts.T
        variance = (half_width(draws) / ndtri(0.975)) ** 2
        share = np.minimum(variance / (0.9 * errors.variance + 1e-300), 1)
        return replace(
            self, of_coefficients=replace(errors, variance=share * errors.variance, df=errors.df / share**2)
        )

    def widen_coefficients(self, phi: np.ndarray, widening: Widening) -> np.ndarray:
        """The draws, with the coefficients widened to Student's intervals where they need it."""
        count, contrasts = len(self.contrasts), self.contrasts
        points, widening = phi[:, :count], replace(widening, names=widening.names[:count])
        draws = points @ contrasts.T
        errors = self.of_coefficients.seen_in(draws)
        changed = np.flatnonzero(widening.choose(errors, draws))
        if not changed.size:
            return phi
        wanted = widening.factors(draws, errors.variance) * half_width(draws)
        points = stretch_together(points, contrasts[~errors.is_lone], wanted[~errors.is_lone])
        growth = calibration.growth_rates(self.model, points, np.eye(count), contrasts[changed])
        points = widening.with_tails(points, contrasts[changed], errors, changed, growth)
        return np.hstack([points, phi[:, count:]])

    def widen_variances(self, phi: np.ndarray, widening: Widening) -> np.ndarray:
        """The draws, with each variance parameter whose interval misses too much of its posterior moved onto that.

        A minimiser understates an sd that few groups inform, and hardly varies where the sd may be 0. No stretch
        mends either. The draws keep their order, and so most of their dependence on the other parameters.
        """
        lower, upper = np.quantile(phi, [0.025, 0.975], axis=0)
        coverage = np.mean((lower <= self.calibrated) & (self.calibrated <= upper), axis=0)
        coverage[: len(self.contrasts)] = 1
        names, record = np.array(widening.names), widening.record
        if not widening.widens:
            reason = "so few groups inform it that the plain draws are too narrow; Bootstrap() widens them"
            record.withhold(names[coverage < MIN_COVERAGE], reason)
            return phi
        phi, changed = phi.copy(), np.flatnonzero(coverage < GOOD_COVERAGE)
        levels = (np.arange(len(phi)) + 0.5) / len(phi)
        for column in changed:
            phi[np.argsort(phi[:, column]), column] = np.quantile(self.calibrated[:, column], levels)
        if changed.size:
            record.note(
                f"The groups show too little of the error of {listing(names[changed], 4)}, so the draws are moved to "
                "the quantiles that Calibrated() gives."
            )
        return phi
