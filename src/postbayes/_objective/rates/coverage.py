"""The rate at which credible regions cover as often as they claim, judged by the bootstrap."""

import math
from dataclasses import dataclass

import numpy as np

from postbayes._errors import ModelError
from postbayes._objective.rates import regions as _regions
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.information import trace_rate
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.rates.resamples import Resamples
from postbayes._objective.task import Task
from postbayes._validation import number, whole_number

_FARTHEST = 200.0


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

    def __post_init__(self) -> None:
        if not isinstance(self.parameter, str | None):
            raise ModelError(f"Coverage: parameter must be one name, not {self.parameter!r}.")
        prob = number("Coverage", "prob (0.95 for 95%)", self.prob, 0, 1)
        least = math.ceil(2 / min(prob, 1 - prob) - 1e-9)
        object.__setattr__(self, "prob", prob)
        object.__setattr__(self, "resamples", whole_number("Coverage", "resamples", self.resamples, least))

    def _calibrate(self, task: Task) -> Calibration:
        parameter = None if self.parameter is None else _regions.Parameter.named(task, self.parameter)
        mode, spread, rate = trace_rate(task, self, corrected=False)
        if parameter is not None:
            along = parameter.direction(mode.theta, mode.root / np.sqrt(rate))
            if not along @ spread @ along > 1e-10 / rate:
                raise RefusedError(self, f'"{self.parameter}" does not vary from one resample to another')
            rate = float(1 / (along @ spread @ along))
        resamples, curve, failed = Resamples.of(task, self.resamples, mode), {}, 0

        if task.loss.smooth and (fits := resamples.minimisers(rate)).is_maximum.mean() > 0.5:
            limits = _regions.laplace_limits(resamples, fits, rate, parameter, self.prob)
            rate = float(np.quantile(limits, 1 - self.prob, method="weibull"))
            # Resamples with no minimiser are the extreme ones, and with the prior they do have a posterior.
            if fits.is_maximum.all() and _regions.laplace_holds(resamples, rate, parameter):
                curve = {each: np.mean(limits >= each) for each in rate * 2 ** np.linspace(-2, 2, 33)}
        engine = "Laplace" if curve else "importance sampling"
        if not curve:
            regions = _regions.SampledRegions(resamples, parameter, self.prob)
            rate, curve = self._bisect(regions, rate)
            failed = regions.failed

        units = task.problem.units
        search.report_failures(task, self, failed, self.resamples)
        search.report_few_units(task, units)
        search.keep_curve(
            task, self, "rate", list(curve), "coverage of resamples", list(curve.values()), rate
        )
        aim = "the joint region" if parameter is None else self.parameter
        task.run.record.choose(
            calibration=f"{100 * self.prob:g}% bootstrap coverage of {aim}"
            + ", by cluster" * (units.noun != "row"),
            resample_engine=engine,
        )
        return Calibration(rate, mode.theta, is_local=True)

    def _bisect(self, regions: _regions.SampledRegions, start: float) -> tuple[float, dict[float, float]]:
        """Step outwards until the coverage crosses `prob`, and then halve the gap in the log rate."""
        curve, low, high = {}, 0.0, math.inf
        rate, stride = 0.9 * start, 1.2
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
            elif not 1 / _FARTHEST < rate / start < _FARTHEST:
                reason = (
                    "the regions cover too often at every rate, as they do when the data have many ties"
                    if low
                    else "no rate is low enough to cover, as when the prior conflicts with the data"
                )
                raise RefusedError(self, reason, "Check the prior, or use rates.Information()")
            else:
                rate, stride = rate * stride if low else rate / stride, min(stride**1.5, 3.0)
        return rate, curve
