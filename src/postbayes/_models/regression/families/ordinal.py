"""The ordinal family, for ratings and other labels that have an order."""

import math
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing
from postbayes._models.distributions.cumulative import TYPICAL_EFFORT, OrderedCategory
from postbayes._models.regression.families.base import Extra, Family, Response, as_labels

MAX_LEVELS = 101
"""Enough for a scale from 0 to 100."""


class Ordinal(Family):
    """P(y ≤ k) = F(cutpoints[k] − η), as in R's `polr` and `clm`. A positive coefficient favours the higher levels.

    `regression.cutpoints` says how the cutpoints take the intercept's place.
    """

    links = ("logit", "probit")
    extras = ("cutpoints",)
    location_extras = ("cutpoints",)
    support = (0, np.inf)
    is_discrete = True
    has_levels = True
    is_ordinal = True
    integral_effort = TYPICAL_EFFORT

    def parameter(self, link: str, eta: Array) -> Any:
        return eta, link

    def distribution(self, eta_and_link: Any, cutpoints: Array) -> dist.Distribution:
        eta, link = eta_and_link
        return OrderedCategory(eta, cutpoints, link)

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # This is the prior of the log of each gap. A category's likelihood is about gapⁿ exp(−rate × gap), so one
        # that is nearly flat leaves the gap's mean at its estimate, even if n is 1 for many categories.
        log_gap = math.log(sigma)
        return {"cutpoints": Extra(dist.Normal(log_gap, 4.0), log_gap)}

    @property
    def parts(self) -> tuple[str, ...]:
        return ()

    def learn_levels(self, y: pd.Series, label: str, frequency: np.ndarray | None = None) -> tuple[str, ...]:
        levels = tuple(as_labels(y).remove_unused_categories().categories)
        if not 2 <= len(levels) <= MAX_LEVELS:
            advice = " Round it more coarsely, or use a family for numbers." if len(levels) > 2 else ""
            raise DataError(
                f'Family "{self.name}" needs 2 to {MAX_LEVELS} levels, but "{label}" has {len(levels):,}: '
                f"{listing(levels)}.{advice}"
            )
        if not isinstance(y.dtype, pd.CategoricalDtype) or y.dtype.ordered:
            return levels
        numbers = np.asarray(pd.to_numeric(pd.Series(levels), errors="coerce"))
        if np.isfinite(numbers).all():
            return tuple(levels[position] for position in np.argsort(numbers))
        column = label if label.isidentifier() else "y"
        raise DataError(
            f'Family "{self.name}" needs to know the order of {listing(levels)} in "{label}". List them from lowest '
            f'to highest on the left side, as in ordered({column}, levels=c("low", "medium", "high")), or make the '
            'column an ordered categorical. If they have no order, use family="categorical".'
        )

    def checked_values(self, response: Response) -> np.ndarray:
        return response.level_codes(
            "No fitted row had that level, so it has no cutpoints. Fit all the rows anew."
        )

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        shown = levels if len(levels) <= 12 else (*levels[:5], "…", *levels[-2:])
        record.note(
            f'The levels of "{label}" are {" < ".join(shown)}. A positive coefficient favours the higher ones.'
        )

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean * (1 - mean)
