"""Hold the paper's quantile rule against the data, since its spread depends on its settings and not on the rows."""

import numpy as np
from scipy.special import ndtr

from postbayes._engines.runtime.record import Record
from postbayes._engines.simplex import Programme
from postbayes._updates.martingale.quantiles.recursion import SHOWN

_FAR = 3
_NARROW = 0.75
_DEFAULT = "Leave out step and initial, and the rule is calibrated at every level."


def minimisers(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The check loss's coefficients, with a column for each level; NaN where none were found."""
    ones = np.ones((1, len(y)))
    programmes = (Programme.of(x, y, level, ones[0]) for level in SHOWN)
    return np.column_stack(
        [each.solve(ones)[0] if each else np.full(x.shape[1], np.nan) for each in programmes]
    )


def centre(
    own: np.ndarray, direct: np.ndarray, sds: np.ndarray, terms: tuple[str, ...], record: Record
) -> None:
    """Warn if the rule's coefficients are several posterior sds from those of the check loss."""
    gaps = np.nan_to_num(np.abs(own - direct) / sds)
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    if gaps[worst] <= _FAR:
        text = "The rule's quantiles agree with those of the data."
        return record.assess("fit to the quantiles", gaps[worst], "pass", text, assumption="A1")
    level = SHOWN[worst[1]]
    what = f'"{terms[worst[0]]}" at the level {level:g}' if len(terms) > 1 else f"the {level:g} quantile"
    text = (
        f"The rule puts {what} at {own[worst]:.4g}, but the data put it at {direct[worst]:.4g}, which is "
        f"{gaps[worst]:.1f} posterior sds away. Its one pass over the rows ended far from them, and the intervals "
        f"do not show it. {_DEFAULT}"
    )
    record.assess("fit to the quantiles", gaps[worst], "fail", text, assumption="A1")
    return record.warn(text)


def spread(sds: np.ndarray, residuals: np.ndarray, record: Record) -> None:
    """Warn if the sds are well below a sample quantile's standard error, √(u(1 − u)/n) Q′(u)."""
    window = min(0.09, 0.5 * len(residuals) ** (-1 / 3))
    slopes = (np.quantile(residuals, SHOWN + window) - np.quantile(residuals, SHOWN - window)) / (2 * window)
    ratios = sds / np.maximum(np.sqrt(SHOWN * (1 - SHOWN) / len(residuals)) * slopes, 1e-3 * sds)
    if ratios.min() >= _NARROW:
        text = "The sds are about as large as the sampling error, or larger."
        return record.assess("spread of the quantiles", ratios.min(), "pass", text, assumption="A1")
    text = (
        f"At the level {SHOWN[ratios.argmin()]:g} the sd is only about {ratios.min():.0%} of the sampling error, "
        f"so a 95% interval there holds the truth at best about {2 * ndtr(1.96 * ratios.min()) - 1:.0%} of the "
        "time. This rule's spread does not grow where the rows are sparse, so do not trust its intervals for tail "
        "quantiles or for the response's sd. " + _DEFAULT
    )
    record.assess("spread of the quantiles", ratios.min(), "warn", text, assumption="A1")
    return record.warn(text)
