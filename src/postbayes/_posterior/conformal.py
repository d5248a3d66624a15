"""Prediction intervals from leave-one-out residuals, which do not trust the family's noise."""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np
import pandas as pd
from jax import Array

from postbayes._errors import DataError, ModelError, plural
from postbayes._gibbs.leave_out import thinned
from postbayes._models.problem import Forecast, Model
from postbayes._posterior import prediction
from postbayes._posterior.left_out import left_out
from postbayes._runtime.compiling import compiled
from postbayes._updates.base import Fitted
from postbayes.losses._base import by_row

_SCALE_DRAWS = 64
"""Fitted and new rows take their sd from the same few draws, since a mean of variances can be far from settled."""


@dataclass(frozen=True)
class Residuals:
    """The fitted rows' leave-one-out residuals, in rising order.

    Attributes:
        values: The residuals, each divided by the family's sd for its row if `is_scaled`.
        copies: How many rows each stands for.
        is_scaled: Whether intervals should widen where the family's noise does, as for counts.
        unreliable: The share of rows whose residual may be understated.
    """

    values: np.ndarray
    copies: np.ndarray
    is_scaled: bool
    unreliable: float

    @classmethod
    def of(cls, fitted: Fitted, has_noise: bool) -> "Residuals":
        """Leave out each row, or each cluster if the fit has them."""
        problem = fitted.task.problem
        present = problem.frequency > 0
        if len(problem.y) != 1 or problem.y[0].size != present.size:
            raise ModelError("Conformal intervals need one observed site, with one number a row.")
        try:
            left = left_out(fitted, score=False, tails=False)
        except ModelError as error:
            raise ModelError(f"This fit has no conformal intervals, since {error}.") from None
        values = problem.y[0].ravel() - left.centre
        if not np.isfinite(values[present]).all():
            raise ModelError("Conformal intervals need a distribution with a mean to measure residuals from.")
        variances = [_variances(problem.model, each) for each in thinned(fitted.theta, _SCALE_DRAWS)]
        sd = np.sqrt(np.mean(variances, axis=0))
        # A row that can take only one value, as with no trials, says nothing of the noise.
        present &= (sd != 0) | (values != 0)
        values, sd = values[present], sd[present]
        is_scaled = bool(has_noise and np.all((sd > 0) & (sd < np.inf)) and np.ptp(sd) > 1e-9 * sd.max())
        values = values / sd if is_scaled else values
        order, copies = np.argsort(values), problem.frequency[present]
        unreliable = float(np.average(left.unreliable[present], weights=copies))
        return cls(values[order], copies[order], is_scaled, unreliable)

    def intervals(self, forecast: Forecast, prob: float, seed: int) -> tuple[pd.DataFrame, str | None]:
        """The table that `predict` gives, and a doubt about it if there is one."""
        count = int(self.copies.sum())
        outside = math.floor((count + 1) * (1 - prob) / 2 + 1e-9)
        if not outside:
            raise DataError(
                f"A {100 * prob:g}% conformal interval needs at least {math.ceil(2 / (1 - prob) - 1 - 1e-9)} rows, "
                f"and the fit has {plural(count, 'row')}. Ask for a lower prob."
            )
        low, high = self.values[np.searchsorted(np.cumsum(self.copies), [outside, count + 1 - outside])]
        table, width = prediction.interval_table(forecast, "centre", prob, seed), 1.0
        if self.is_scaled:
            few = jax.tree.map(lambda each: thinned(each, _SCALE_DRAWS), forecast.draws)
            width = prediction.noise_sds(replace(forecast, draws=few))
        table["sd"] = width * np.sqrt(np.average(self.values**2, weights=self.copies))
        limits = prediction.support_limits(forecast)
        table["lower"], table["upper"] = (
            np.clip(table["mean"] + width * each, *limits) for each in (low, high)
        )
        doubt = (
            f"{self.unreliable:.0%} of the rows are too influential for their leave-one-out residuals to be "
            "trusted, so these conformal intervals may be too narrow."
        )
        return table, doubt if self.unreliable > max(0.02, (1 - prob) / 2) else None


@compiled
def _variances(model: Model, theta: Array) -> Array:
    sites = model(theta).sites
    return by_row(sites, [prediction.moment(sites[0].distribution, "variance")])
