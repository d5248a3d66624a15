"""How a model, an update or a rule for the rate declares the sampling designs that it cannot honour."""

from collections.abc import Collection
from typing import NamedTuple

from postbayes._data.rows import SIDE_COLUMNS

ANY_DESIGN = tuple(name for name in SIDE_COLUMNS if name != "frequency")
"""The side columns that make a design. Everything takes `frequency`."""


class DesignLimit(NamedTuple):
    """The side columns that something takes. `fit` refuses the others before it reads the data.

    Attributes:
        asker: What the message calls that thing.
        takes: Some of `ANY_DESIGN`.
        advice: A sentence with the nearest thing that works.
    """

    asker: str
    takes: tuple[str, ...]
    advice: str

    def refusal(self, side: Collection[str]) -> str | None:
        """Why these side columns are refused. None if they are not."""
        refused = [name for name in ANY_DESIGN if name in side and name not in self.takes]
        if "second_cluster" in refused:
            refused.remove("second_cluster")
            if "cluster" in self.takes:
                refused.insert(0, "two cluster columns")
        if not refused:
            return None
        return f"{self.asker} cannot honour {' or '.join(refused)}. {self.advice}"
