"""The methods of `changepoints`: the settings that each takes, its scaling, and its search."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from postbayes._errors import ModelError, listing, suggestion
from postbayes.streams._input import count, numbers, setting
from postbayes.streams._scales import spread, usable
from postbayes.streams._search import Search
from postbayes.streams._segments import MatchedMean, MatchedNormal, NormalInverseGamma

Method = Literal["robust", "beta", "score-matching", "standard"]

_DEFAULTS: dict[str, dict[str, Any]] = {
    "robust": {"trend": None, "burst": 10.0, "rate": None, "power": 0.2, "c": 4.0},
    "beta": {"rate": 1.0, "power": 0.2, "c": 4.0},
    "score-matching": {"rate": None, "noise": None},
    "standard": {"rate": 1.0},
}
_LIMITS = {"rate": (0, np.inf), "power": (0, 2), "c": (0, np.inf), "noise": (0, np.inf)}


def checked(method: str, hazard: Any, candidates: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The settings of a method, with its defaults. None is left for those that the data decide."""
    if not isinstance(method, str) or method not in _DEFAULTS:
        raise ModelError(f'There is no method "{method}". {suggestion(method, _DEFAULTS)}')
    found = dict(_DEFAULTS[method])
    for name, value in given.items():
        if value is None:
            continue
        if name not in found:
            takers = [each for each, names in _DEFAULTS.items() if name in names]
            raise ModelError(f'{name} does not apply to the method "{method}", only to {listing(takers)}.')
        if name == "trend" and not isinstance(value, bool | np.bool_):
            raise ModelError(f"trend must be True, False or None, not {value!r}.")
        if name == "burst":
            found[name] = 0.0 if np.array_equal(value, 0) else setting("burst, unless it is 0,", value, 1)
        else:
            found[name] = bool(value) if name == "trend" else setting(name, value, *_LIMITS[name])
    common = {"hazard": setting("hazard", hazard, 0, 1), "candidates": count("candidates", candidates, 2)}
    return {"method": method, **common, **found}


@dataclass(frozen=True)
class Recipe:
    """All that a search needs: its settings, and for each variable the scaling and the spread of its levels."""

    settings: dict[str, Any]
    centre: np.ndarray
    scale: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, settings: dict[str, Any], values: np.ndarray, centre: Any, scale: Any) -> "Recipe":
        """Scale each variable as the method expects, unless the user says how."""
        columns = [each[np.isfinite(each)] for each in usable(values).T]
        if settings["method"] in ("robust", "beta"):
            middle, width = np.array([(np.median(each), spread(each)) for each in columns]).T
        else:
            middle, width = np.array([(each.mean(), each.std()) for each in columns]).T
        unit = width
        if settings["method"] == "robust":  # The noise, unless there is so little that rounding would matter.
            unit = np.maximum([spread(np.diff(each)) / np.sqrt(2) for each in columns], 1e-6 * width)
        centre = middle if centre is None else _for_each("centre", centre, len(columns))
        unit = np.where(unit > 0, unit, 1) if scale is None else _for_each("scale", scale, len(columns))
        if not (unit > 0).all():
            raise ModelError(f"scale must be above 0, not {scale!r}.")
        return cls(settings, centre, unit, np.clip(width / unit, 1, 1e6))

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """The values in the method's unit, with NaN for the missing, and the absurd pulled in short of overflow."""
        with np.errstate(over="ignore"):
            return np.where(
                np.isfinite(values), np.clip((values - self.centre) / self.scale, -1e50, 1e50), np.nan
            )

    def search(self) -> Search:
        """The recursion that these settings describe."""
        given = self.settings
        method, hazard, rate = given["method"], given["hazard"], given["rate"]
        if method == "score-matching" and given["noise"] is None:
            return Search(MatchedNormal(rate or 4.2e-4), hazard, None, 1.0)
        if method == "score-matching":
            variance = (given["noise"] / self.scale[:, None]) ** 2
            return Search(MatchedMean(rate or variance / 2, variance, 1.0), hazard, None, 1.0)
        if method != "robust":
            return Search(
                NormalInverseGamma(given.get("power", 0.0), given.get("c", np.inf)), hazard, None, rate
            )
        # A segment of the expected length can climb three times the spread of the levels.
        levels = self.reach[:, None] ** 2
        slopes = levels * (3 * hazard) ** 2 if given["trend"] else None
        segment = NormalInverseGamma(given["power"], given["c"], levels, elastic=True, slope_variance=slopes)
        return Search(segment, hazard, 1 - 1 / given["burst"] if given["burst"] else None, rate)

    def reported(self, changes: list[int]) -> list[int]:
        """Without a change in the first rows: what comes before it is a burst, with nothing yet to return to."""
        return [each for each in changes if each > 2] if self.settings.get("burst") else changes


def _for_each(name: str, value: Any, variables: int) -> np.ndarray:
    array = numbers(value, name, ModelError)
    if array.shape not in ((), (variables,)) or not np.isfinite(array).all():
        raise ModelError(f"{name} must be a number, or one for each variable, not {value!r}.")
    return array * np.ones(variables)
