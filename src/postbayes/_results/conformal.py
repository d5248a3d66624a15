"""Prediction intervals from leave-one-out residuals, which do not trust the family's noise."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from postbayes._errors import DataError, ModelError, plural
from postbayes._models.noise.learning import sds_differ
from postbayes._models.noise.spread import Spread, Variables, fit_spread
from postbayes._models.prediction import Forecast
from postbayes._results import noise, prediction
from postbayes._results.left_out import left_out
from postbayes._updates.base import Fitted

_ODDS_FOR_EVEN_NOISE = 4


@dataclass(frozen=True)
class Residuals:
    """The fitted rows' leave-one-out residuals, in rising order.

    Attributes:
        values: The residuals, each divided by its row's spread, and by the family's sd if `is_scaled`.
        copies: How many rows each stands for.
        is_scaled: Whether intervals should widen where the family's noise does, as for counts.
        spread: Where else they should widen, as the residuals themselves show.
        unreliable: The share of rows whose residual may be understated.
    """

    values: np.ndarray
    copies: np.ndarray
    is_scaled: bool
    spread: Spread
    unreliable: float

    @classmethod
    def of(cls, fitted: Fitted, has_noise: bool) -> "Residuals":
        """Leave out each row, or each cluster if the fit has them."""
        problem = fitted.task.problem
        present = problem.frequency > 0
        if not noise.has_one_number_a_row(problem):
            raise ModelError("Conformal intervals need one observed site, with one number a row.")
        try:
            left = left_out(fitted, score=False, tails=False)
        except ModelError as error:
            raise ModelError(f"This fit has no conformal intervals, since {error}.") from None
        values = problem.y[0].ravel() - left.centre
        if not np.isfinite(values[present]).all():
            raise ModelError("Conformal intervals need a distribution with a mean to measure residuals from.")
        expected = noise.of_fitted_rows(fitted)[0]
        # A row that can take only one value, as with no trials, says nothing of the noise.
        present &= (expected.sd != 0) | (values != 0)
        values, expected, copies = values[present], expected.only(present), problem.frequency[present]
        is_scaled = has_noise and sds_differ(expected.sd)
        values = values / expected.unit(is_scaled, is_logged=False)
        spread, local = fit_spread(values, copies, expected.variables(), odds=_ODDS_FOR_EVEN_NOISE)
        values = values / (local if spread.terms else np.exp(spread.intercept))
        order, unreliable = np.argsort(values), float(np.average(left.unreliable[present], weights=copies))
        return cls(values[order], copies[order], is_scaled, spread, unreliable)

    def intervals(
        self, forecast: Forecast, predictors: Variables, prob: float
    ) -> tuple[pd.DataFrame, str | None]:
        """The table that `predict` gives, and a doubt about it if there is one."""
        count = int(self.copies.sum())
        outside = math.floor((count + 1) * (1 - prob) / 2 + 1e-9)
        if not outside:
            raise DataError(
                f"A {100 * prob:g}% conformal interval needs at least {math.ceil(2 / (1 - prob) - 1 - 1e-9)} rows, "
                f"and the fit has {plural(count, 'row')}. Ask for a lower prob."
            )
        low, high = self.values[np.searchsorted(np.cumsum(self.copies), [outside, count + 1 - outside])]
        expected = noise.of_new_rows(forecast, predictors)
        width = self.spread.at(expected.variables(), len(expected.centre))
        width *= expected.unit(self.is_scaled, is_logged=False)
        sd = width * np.sqrt(np.average(self.values**2, weights=self.copies))
        ends = [np.clip(expected.centre + width * end, *expected.support) for end in (low, high)]
        table = prediction.checked_table(np.column_stack([expected.centre, sd, *ends]), forecast)
        doubt = (
            f"{self.unreliable:.0%} of the rows are too influential for their leave-one-out residuals to be "
            "trusted, so these conformal intervals may be too narrow."
        )
        return table, doubt if self.unreliable > max(0.02, (1 - prob) / 2) else None
