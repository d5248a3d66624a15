"""The beta score, which the beta loss negates and the methods for series use in place of a log density."""

from typing import Any

SLIGHT_POWER = 0.01
"""`expm1` is twice as slow as `exp`, so it is kept for powers below this, at which `exp` would cancel."""


def soft_log(power: Any, log_p: Any, *, slight: bool) -> Any:
    """(p^b − 1)/b, for a NumPy or a JAX array."""
    xp = log_p.__array_namespace__()
    return (xp.expm1(power * log_p) if slight else xp.exp(power * log_p) - 1) * (1 / power)


def beta_score(power: Any, log_p: Any, integral: Any, *, slight: bool) -> Any:
    """(p^b − 1)/b − (∫p^(1+b) − 1)/(1 + b). Larger is better, and it tends to log p as b tends to 0."""
    excess = (integral - 1) / (1 + power)
    if slight:
        return soft_log(power, log_p, slight=True) - excess
    # The same, in fewer passes over the rows.
    return log_p.__array_namespace__().exp(power * log_p) * (1 / power) - (1 / power + excess)
