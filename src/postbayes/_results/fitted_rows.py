"""What a result knows of the rows that it was fitted to, whether they are in memory or come with a file."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pandas as pd

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError, plural
from postbayes._models.noise.learning import Noise
from postbayes._models.regression.cox.baseline import Baseline, FittedHazards
from postbayes._results import noise
from postbayes._results.hazards import fitted_hazards
from postbayes._results.noise import Misses, Residuals
from postbayes._updates.base import Fitted, Outcome, Predicts
from postbayes.losses._base import DISCOUNTED

Info = Mapping[str, Any]
"""Every choice that was made for the user, and every note and warning: what becomes `Posterior.info`."""


@dataclass(frozen=True)
class Discounted:
    """The rows that a fit all but ignored.

    Attributes:
        rows: How many they are.
        of: How many rows were weighed.
        weights: Their weights by label; empty if the fit was loaded without its rows.
    """

    rows: int
    of: int
    weights: pd.Series

    @classmethod
    def among(cls, weights: pd.Series, info: Info) -> Self | None:
        """The discounted rows, or None if all are believed in full. A fit by partitions lists only some weights."""
        if "discounted" not in info and (weights == 1).all():
            return None
        low = weights.loc[weights.to_numpy() < DISCOUNTED]
        counts = info.get("discounted", {"rows": len(low), "of": len(weights)})
        return cls(counts["rows"], counts["of"], low)

    def __str__(self) -> str:
        return f"{self.rows:,} of {plural(self.of, 'row')}"


class FittedRows(abc.ABC):
    """The one way in which a result reaches its rows. What takes work is found on first use, and kept.

    Attributes:
        info: That of the fit.
        record: All that the fit's file holds but the draws and the rows. None unless it was loaded.
        sample: For a fit by partitions that is still in memory, the fit on a random sample of its rows.
    """

    record: Mapping[str, Any] | None = None
    sample: Fitted | None = None

    def __init__(self, info: Info, predicts: Predicts) -> None:
        self.info = info
        self._has_distribution = predicts == "response"

    @property
    def are_partitioned(self) -> bool:
        """Whether the rows were read in partitions, and so were never held together."""
        return "partitions" in self.info

    @property
    @abc.abstractmethod
    def are_available(self) -> bool:
        """Whether `fitted` has all that it needs."""

    @property
    def are_bound(self) -> bool:
        """Whether `fitted` has its answer already, so that asking costs nothing."""
        return self.are_available

    def fitted(self, purpose: str) -> Fitted:
        """The rows and the log density behind the fit, or an error that says what `purpose` lacks."""
        if self.are_partitioned:
            raise ModelError(
                f"{purpose} needs all the rows in memory, and this fit read them in partitions. "
                "Fit a table in memory, or a sample of this one."
            )
        fitted = self._fitted(purpose)
        if fitted is None:
            raise ModelError(
                f"{purpose} needs a model with parameters and a loss for each row, which "
                f"{self.info['update']} on {self.info['model']} does not have."
            )
        return fitted

    @abc.abstractmethod
    def _fitted(self, purpose: str) -> Fitted | None:
        """What `fitted` gives for rows in one piece, or None if the model has no parameters."""

    def verify(self, purpose: str) -> None:
        """Raise an error unless the rows at hand are known to be the fitted ones."""
        if self.are_partitioned:
            self.fitted(purpose)

    @abc.abstractmethod
    def weights(self) -> pd.Series:
        """How far each row was believed."""

    def discounted(self) -> Discounted | None:
        """The rows that were all but ignored, as far as they are known. None if all are believed in full."""
        return Discounted.among(self.weights(), self.info)

    @abc.abstractmethod
    def misses(self) -> Misses | None:
        """How many rows the family's intervals miss, if the fit takes those on trust."""

    @abc.abstractmethod
    def learnt_noise(self) -> Noise | None:
        """The noise that the residuals show, if new rows get that and not the family's."""

    def baseline(self) -> Baseline:
        """The baseline hazards of a Cox regression."""
        return self.hazards.baseline

    @cached_property
    def hazards(self) -> FittedHazards:
        """The rows of a Cox regression at its estimate."""
        has_sandwich = self.info.get("calibration", "").startswith("sandwich")
        with float64():
            return fitted_hazards(self.fitted("survival"), self.weights(), has_sandwich=has_sandwich)

    @cached_property
    def residuals(self) -> Residuals:
        """The leave-one-out residuals, for conformal intervals."""
        with float64():
            return Residuals.of(self.fitted("A conformal interval"), self._has_distribution)


class RowsInMemory(FittedRows):
    """The rows of a fit that was made in this process."""

    def __init__(self, outcome: Outcome, info: Info) -> None:
        super().__init__(info, outcome.predicts)
        self._outcome = outcome
        self.sample = outcome.fitted if self.are_partitioned else None

    @property
    def are_available(self) -> bool:
        return self._outcome.predictor is None and not self.are_partitioned

    def _fitted(self, purpose: str) -> Fitted | None:
        return self._outcome.on_rows

    def weights(self) -> pd.Series:
        return self._outcome.weights

    def misses(self) -> Misses | None:
        return self._misses

    def learnt_noise(self) -> Noise | None:
        return self._noise

    @cached_property
    def _misses(self) -> Misses | None:
        fitted = self._outcome.on_rows_thinned  # For a fit by partitions, that of a sample.
        if fitted is None or not self._has_distribution or not fitted.task.problem.has_density:
            return None
        if fitted.task.problem.likelihood.is_censored:  # A bound does not show whether its row was missed.
            return None
        with float64():
            return noise.count_misses(fitted) if noise.trusts_family(fitted, self.info) else None

    @cached_property
    def _noise(self) -> Noise | None:
        fitted = self._outcome.on_rows_thinned
        if fitted is None or not self._has_distribution or noise.trusts_family(fitted, self.info):
            return None
        with float64():
            return noise.learn_from_fit(fitted)
