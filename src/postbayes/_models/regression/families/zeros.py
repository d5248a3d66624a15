"""What the hurdle and the zero-inflated families share. Each adds the probability `zero` to a `base` family."""

from typing import ClassVar

import numpy as np
import numpyro.distributions as dist

from postbayes._data import scales
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError
from postbayes._models.regression.families.base import Extra, Family, PlainRows, Response, is_count


class ZerosFamily(Family):
    """A family whose zeros have a parameter of their own. The link describes the mean of the `base` family."""

    base: ClassVar[Family]

    links = ("log",)
    probabilities = ("zero",)
    support = (0, np.inf)
    models_zeros = True
    mean_needs_noise = True

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        return self.base.defaults(sigma, levels) | {"zero": Extra(dist.Beta(0.5, 0.5), 0.5)}

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        response.require(values >= 0, "values of 0 or more")
        return values

    def check_variation(self, y: np.ndarray, label: str, record: Record) -> None:
        positive = y[y > 0]
        if not positive.size:
            raise DataError(
                f'"{label}" is 0 in every row, but family "{self.name}" needs positive values too.'
            )
        if positive.min() == positive.max() and (positive[0] == 1 or not self.is_discrete):
            raise DataError(
                f'Every positive value of "{label}" is {positive[0]:.15g}, so those have no variation to fit. '
                'Code the response as 0 or 1, and use family="bernoulli".'
            )
        if positive.size == y.size:
            record.note(f'"{label}" has no zeros, so the data show only that "zero" is small.')

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return self.base.variance(mean)

    def plain_rows(self, y: np.ndarray) -> PlainRows:
        is_positive = y > 0
        typical = scales.median(y[is_positive]) if is_positive.any() else 1.0
        return PlainRows(self.base, np.where(is_positive, y, typical), is_positive)

    def has_units(self, link: str) -> bool:
        return False


class CountsWithZeros(ZerosFamily):
    """The same for counts. The rows confound `size` and `zero` with the intercept, so all are calibrated jointly."""

    is_discrete = True
    location_extras = ("size", "zero")

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        # A prior on the size pulls on the intercept too, so it is wider than the negative binomial's own.
        defaults = super().defaults(sigma, levels) | {"size": Extra(dist.LogNormal(0.5, 2.5), 2.0)}
        return {name: defaults[name] for name in self.extras}

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        advice = (
            'For amounts use family="hurdle_gamma". For rates, model the count and add offset(log(exposure)).'
        )
        response.require(is_count(values), "whole counts of 0 or more", advice if (values >= 0).all() else "")
        return values

    def plain_rows(self, y: np.ndarray) -> PlainRows:
        # A positive count less 1 is nearly a plain count. Its mean rises from μ / 2 at a small μ to μ − 1.
        rows = super().plain_rows(y)
        return rows._replace(y=rows.y - 1)
