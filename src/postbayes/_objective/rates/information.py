"""Scalar rates that match the posterior's spread to that of the loss's minimiser over data sets."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from postbayes._data.design_limits import ANY_DESIGN, DesignLimit
from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.parallel import in_threads
from postbayes._errors import ModelError
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate, refuse_few_clusters, warn_of_persistence
from postbayes._objective.rates.minimiser import RefusedError, measure_curvature
from postbayes._objective.rates.sandwich import trace_rate_of
from postbayes._objective.rates.search import Resamples
from postbayes._objective.task import Task
from postbayes._objective.values import jacobian_to_user
from postbayes._validation import whole_number
from postbayes.losses._base import Loss

_NAMES = {"trace": "trace rate", "lyddon": "Lyddon-Holmes-Walker rate", "bootstrap": "bootstrap rate"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Information(Rate):
    r"""One rate that calibrates the intervals on average. `Sandwich` calibrates each of them.

    $H$ is the loss's Hessian and $K$ the sum of its rows' squared gradients, at its minimiser.

    Attributes:
        method: `trace` is $D / tr(H^{-1}K)$, with $D$ parameters. `lyddon` is $tr(HK^{-1}H) / tr(H)$.
            `bootstrap` matches the posterior to the minimisers on resamples by score matching, and under a
            flat prior tends to $tr(H) / tr(K)$. The last two change with the units of the predictors.
        correction: As for `Sandwich`. `HC0` gives the published formulas. Not for `bootstrap`.
        resamples: Only for `bootstrap`.

    References:
        Lyddon, Holmes and Walker (2019); Matsubara, Knoblauch, Briol and Oates (2024).
    """

    method: Literal["trace", "lyddon", "bootstrap"] = "trace"
    correction: Literal["HC0", "HC3"] = "HC3"
    resamples: int = 200

    def __post_init__(self) -> None:
        search.check_choice("Information", "method", self.method, tuple(_NAMES))
        search.check_choice("Information", "correction", self.correction, ("HC3", "HC0"))
        object.__setattr__(self, "resamples", whole_number("Information", "resamples", self.resamples, 20))
        unused = "correction" if self.method == "bootstrap" else "resamples"
        if getattr(self, unused) != getattr(Information, unused):
            raise ModelError(
                f'Information: {unused} has no effect on the method "{self.method}". Leave it out.'
            )

    @property
    def _design_limit(self) -> DesignLimit:
        takes = search.RESAMPLED_DESIGNS if self.method == "bootstrap" else ANY_DESIGN
        return DesignLimit(repr(self), takes, "Use rates.Information().")

    def _check_loss(self, loss: Loss) -> None:
        if self.method == "bootstrap" and not loss.smooth:
            raise ModelError(
                f"The bootstrap rate needs second derivatives, and {loss!r} has kinks. "
                "Use rates.Information()."
            )

    def _calibrate(self, task: Task) -> Calibration:
        corrected = self.correction == "HC3" and self.method != "bootstrap"
        mode, covariance, rate = trace_rate(task, self, corrected=corrected)
        if self.method == "lyddon":
            rate = self._lyddon(task, mode, covariance)
        elif self.method == "bootstrap":
            rate = self._bootstrap(task, mode, rate)
        units = task.problem.units
        search.report_few_units(task, units)
        search.record_ratio(task, self, rate, "information in the posterior over that in the data")
        correction = "" if self.method == "bootstrap" else f" ({self.correction})"
        task.run.record.choose(calibration=f"{_NAMES[self.method]}{correction}{search.by_design(units)}")
        return Calibration(rate, mode.theta, is_local=True)

    def _lyddon(self, task: Task, mode: Mode, covariance: np.ndarray) -> float:
        """The rate tr(H J⁻¹ H) / tr(H) in the user's coordinates, from the whitened J."""
        variances = np.linalg.eigvalsh(covariance)
        rank = min((grouping.rank for grouping in task.problem.units.groupings), default=np.inf)
        if rank < len(covariance) or variances[0] < 1e-10 * variances[-1]:
            raise RefusedError(
                self,
                "the rows show nothing of the noise in some combination of the parameters",
                "Use rates.Information()",
            )
        whiten = np.linalg.inv(jacobian_to_user(task.problem, mode.theta) @ mode.root)
        return float(np.sum(whiten * np.linalg.solve(covariance, whiten)) / np.sum(whiten**2))

    def _bootstrap(self, task: Task, mode: Mode, rough_rate: float) -> float:
        """The rate Σ (∇L · ∇log π + tr ∇²L) / Σ |∇L|², summed over the minimisers on resamples."""
        fits = Resamples.of(task, self.resamples, mode).minimisers(rough_rate)
        from_users = np.linalg.inv(jacobian_to_user(task.problem, mode.theta))

        def terms(theta: np.ndarray) -> tuple[float, float]:
            _, minus_gradient, hessian = modes.derivatives(task.objective.replace(with_prior=0.0), theta)
            gradient = -minus_gradient @ from_users
            prior_gradient = modes.derivatives(task.objective.replace(rate=0.0), theta)[1] @ from_users
            laplacian = np.sum(from_users * (hessian @ from_users))
            return float(gradient @ prior_gradient + laplacian), float(gradient @ gradient)

        failed = int(np.sum(~fits.is_maximum))
        if failed > self.resamples / 2:
            reason = f"the loss has no minimum on {failed} of the {self.resamples} resamples"
            raise RefusedError(self, reason, "Use rates.Information()")
        search.report_failures(task, self, failed, self.resamples)
        numerator, denominator = np.sum(list(in_threads(terms, fits.theta[fits.is_maximum])), axis=0)
        if not numerator > 0:
            raise RefusedError(
                self,
                "the rate comes out negative, as it does when the prior conflicts with the data",
                "Widen the prior, or use rates.Information()",
            )
        return float(numerator / denominator)


def trace_rate(task: Task, rule: object, *, corrected: bool) -> tuple[Mode, np.ndarray, float]:
    """The minimiser, its sampling covariance whitened by the Hessian, and the trace rate."""
    refuse_few_clusters(task, rule)
    curvature = measure_curvature(task, rule, corrected=corrected)
    if curvature.spread is not None:
        axes, record = curvature.axes, task.run.record
        names = np.array(task.problem.parameters.coordinates)[axes.coordinates]
        record.withhold(
            names[curvature.is_lone], "it rests on a single cluster or period, whose noise nothing shows"
        )
        persistence = curvature.spread.persistence * (axes.is_location & ~curvature.is_lone)
        warn_of_persistence(task.problem.units, persistence, names, record)
    return curvature.mode, curvature.covariance, trace_rate_of(curvature, rule)
