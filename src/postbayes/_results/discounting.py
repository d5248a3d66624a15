"""How many rows a fit discounted, which is all that is known of its weights once the rows are gone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from postbayes._errors import plural
from postbayes._objective.shape import DISCOUNTED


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
    def among(cls, weights: pd.Series, info: Mapping[str, Any]) -> "Discounted | None":
        """None if every row is believed in full. A fit by partitions has weights for only some of its rows."""
        if "discounted" not in info and (weights == 1).all():
            return None
        low = weights.loc[weights.to_numpy() < DISCOUNTED]
        counts = info.get("discounted", {"rows": len(low), "of": len(weights)})
        return cls(counts["rows"], counts["of"], low)

    def __str__(self) -> str:
        return f"{self.rows:,} of {plural(self.of, 'row')}"
