"""What is kept of a fit that has no `Problem`: one with no model, a copula, or a Gaussian process."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd

from postbayes._errors import ModelError


@dataclasses.dataclass(frozen=True, eq=False)
class Standalone:
    """Plain data that answer for a fit. A subclass overrides what it can do, and the rest is refused.

    The arguments are those of `Posterior`'s methods, already checked. A saved fit holds the subclass's name,
    so that name is part of the file format.
    """

    KNOWN: ClassVar[dict[str, type["Standalone"]]] = {}

    plotted_by: ClassVar[str | None] = None
    """The module of `_report` whose `fit(posterior, x)` draws it."""

    def __init_subclass__(cls) -> None:
        Standalone.KNOWN[cls.__name__] = cls

    def stored(self) -> dict[str, Any]:
        """What a file should hold: arrays, numbers, text, frames, and containers of those.

        Anything here is taken to give the rows away, so a fit that stores something needs `data=True`.
        """
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `stored`."""
        return cls(**stored)

    def predict(self, new: Any, prob: float, *, mean: bool, seed: int) -> pd.DataFrame:
        """`mean`, `sd`, `lower` and `upper` for each new row."""
        self.refuse("predict")

    def with_family_noise(self) -> Self:
        """The same fit without any noise that it learnt from its residuals."""
        return self

    def sample_predictive(self, new: Any, *, seed: int) -> np.ndarray:
        """New responses, shaped (draws, rows)."""
        self.refuse("sample_predictive")

    def log_score(self, data: Any) -> pd.Series:
        """The log predictive density of each row."""
        self.refuse("log_score")

    def curve(self, kind: str, at: Any, given: Any) -> pd.DataFrame:
        """Draws of the `density`, `cdf` or `quantile` function, a column for each point."""
        self.refuse("curve")

    def minimiser(self, loss: Any) -> dict[str, np.ndarray]:
        """Draws of the parameters that minimise a loss under the unknown distribution."""
        self.refuse("minimiser")

    def point_estimates(self) -> dict[str, float]:
        """Numbers that were estimated with no measure of their uncertainty. `summary` lists them first."""
        return {}

    def left_out_scores(self) -> pd.Series | None:
        """Each fitted row's leave-one-out log predictive density, if there is one."""
        return None

    def refuse(self, method: str) -> NoReturn:
        """Say that this kind of fit cannot answer a call."""
        raise ModelError(f"{method} does not apply to this kind of fit. Its results are in .draws.")
