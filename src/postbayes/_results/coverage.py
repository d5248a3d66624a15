"""How often the family's prediction intervals cover the fitted rows, for a fit that trusts its family."""

import numpy as np
from scipy.special import bdtrc

from postbayes._objective.values import tail_areas
from postbayes._updates.base import Fitted

_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)


def misses(fitted: Fitted) -> dict[str, list[float]]:
    """For a few interval levels, how many of how many fitted rows lie outside. It is plain data, to be stored."""
    problem = fitted.task.problem
    count = int(np.clip(2e6 // len(problem.index), 4, 100))
    theta = fitted.theta[np.linspace(0, len(fitted.theta) - 1, count).astype(int)]
    smaller = np.minimum(*np.mean([tail_areas(problem.model, each)[:2] for each in theta], axis=0))
    frequency = np.where(np.isnan(smaller), 0, problem.frequency)
    outside = [float(frequency @ (smaller < (1 - level) / 2)) for level in _LEVELS]
    return {"levels": list(_LEVELS), "outside": outside, "rows": [float(frequency.sum())] * len(_LEVELS)}


def doubt(counts: dict[str, list[float]], prob: float) -> str | None:
    """A warning, if intervals near this level miss clearly too many of the fitted rows."""
    nearest = int(np.argmin(np.abs(np.log(1 - np.array(counts["levels"])) - np.log(1 - prob))))
    level, outside, rows = (counts[key][nearest] for key in ("levels", "outside", "rows"))
    if outside <= rows * (1 - level + 0.06) or bdtrc(int(outside) - 1, int(rows), 1 - level) > 0.001:
        return None
    return (
        f"The model's {level:.0%} prediction intervals cover only {1 - outside / rows:.0%} of the fitted rows. They "
        "use the family's noise, which this fit takes on trust. Use predict(conformal=True), or a family with "
        "heavier tails or more dispersion. For one number a row, Gibbs(losses.Log()) and Robust() learn the noise."
    )
