"""The categorical family, for labels without an order."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing
from postbayes._models.regression.families.base import Family, Response, as_labels

MAX_CATEGORIES = 100


class Categorical(Family):
    """Multinomial logistic regression: each later level has its log odds against the first."""

    links = ("softmax",)
    support = (0, np.inf)
    is_discrete = True
    has_levels = True
    is_multinomial = True

    def distribution(self, log_odds: Array) -> dist.Distribution:
        return dist.CategoricalLogits(log_odds, validate_args=False)

    def learn_levels(self, y: pd.Series, label: str, frequency: np.ndarray | None = None) -> tuple[str, ...]:
        levels = tuple(as_labels(y).remove_unused_categories().categories)
        if not 2 <= len(levels) <= MAX_CATEGORIES:
            raise DataError(
                f'Family "{self.name}" needs 2 to {MAX_CATEGORIES} categories, but "{label}" has '
                f"{len(levels)}: {listing(levels)}."
            )
        return levels

    def checked_values(self, response: Response) -> np.ndarray:
        return response.level_codes()

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        record.note(f'Coefficients are log odds against "{label}" being {levels[0]}.')

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean * (1 - mean)
