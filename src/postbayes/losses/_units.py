"""The unit in which a loss measures the response."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from postbayes._errors import DataError, ModelError
from postbayes.losses._base import Loss


class LossWithUnit(Loss):
    """A loss whose value would depend on the response's units, were it not given one of its own."""

    unit: Any = eqx.field(default=None, kw_only=True)

    def _for_site(self, y: np.ndarray, scale: Callable[[], np.ndarray | None]) -> Loss:
        unit: Any = scale() if self.unit is None else self.unit
        unit = 1.0 if unit is None else unit  # Discrete rows have no unit.
        if not np.all(unit > 0):
            raise DataError(
                f"{self!r} measures residuals against their median size, but that is 0: half of the rows or "
                f"more are fitted exactly, or there are too few. Give a unit on the scale of the response, as "
                f"in Gibbs(losses.{type(self).__name__}(unit=1)), or use a family for counts or categories."
            )
        if np.ndim(unit) and np.shape(unit) != y.shape[-np.ndim(unit) :]:
            raise ModelError(
                f"unit must be one number or one for each coordinate of a row, not {np.size(unit)}."
            )
        bound = np.array(unit, dtype=float)
        return eqx.tree_at(lambda loss: loss.unit, self, bound, is_leaf=lambda leaf: leaf is None)


def checked_unit(owner: str, unit: Any, name: str = "unit") -> Any:
    """A unit as a float, or an array with one for each coordinate; None stays None."""
    if unit is None:
        return None
    try:
        array = np.array(unit, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not (array.size and np.all((array > 0) & (array < np.inf))):
        raise ModelError(
            f"{owner}: {name} must be a positive number on the scale of the response, not {unit!r}."
        )
    return array if array.ndim else float(array)
