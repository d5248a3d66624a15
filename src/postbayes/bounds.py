r"""PAC-Bayes bounds on the true risk of a randomised predictor, as plain functions of numbers.

Each holds with probability at least `1 - delta` over `n` independent rows, for every posterior at once,
provided that the prior was chosen without those rows. `risk` is the posterior's average of the *mean* loss on
them, and `kl` is its exact KL divergence from the prior, in nats. Losses lie in [0, 1] unless a function says
otherwise, and a bound that would exceed the largest loss is returned as that loss.

Below, $r$ is `risk`, $K$ is `kl` and $e = (K + \log(2\sqrt{n}/\delta))/n$.
"""

import math
import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from scipy.special import betainccinv, rel_entr

from postbayes._errors import ModelError

__all__ = [
    "catoni",
    "catoni_gibbs",
    "holdout",
    "kl_inverse",
    "majority_vote",
    "mcallester",
    "monte_carlo",
    "quadratic",
    "seeger",
    "split_kl",
    "sub_gaussian",
    "tandem",
    "thiemann",
    "unexpected_bernstein",
]


def kl_inverse(risk: float, budget: float) -> float:
    """The largest probability whose Bernoulli KL divergence from `risk` is within `budget`, rounded up."""
    risk = _checked_risk(risk)
    budget = _in_interval("budget", budget, 0, math.inf, "[]")
    if budget == 0:
        return risk
    low, high = risk, 1.0
    for _ in range(64):  # Bisection, since the divergence rises from 0 at `risk`.
        middle = (low + high) / 2
        if rel_entr(risk, middle) + rel_entr(1 - risk, 1 - middle) > budget:
            high = middle
        else:
            low = middle
    return high


def seeger(risk: float, kl: float, n: int, delta: float) -> float:
    """The PAC-Bayes-kl bound, `kl_inverse(r, e)`. Report this one: the next three are relaxations of it.

    Examples:
        >>> round(seeger(0.1, 5.0, 1000, 0.05), 4)
        0.1531

    References:
        Seeger (2002); Maurer (2004).
    """
    return kl_inverse(risk, _complexity(kl, n, delta))


def mcallester(risk: float, kl: float, n: int, delta: float) -> float:
    r"""McAllester's bound, $r + \sqrt{e/2}$."""
    return min(1.0, _checked_risk(risk) + math.sqrt(_complexity(kl, n, delta) / 2))


def quadratic(risk: float, kl: float, n: int, delta: float) -> float:
    r"""The quadratic bound, $(\sqrt{r + e/2} + \sqrt{e/2})^2$.

    It is close to `seeger` at small risks, and easy to train on.
    """
    half = _complexity(kl, n, delta) / 2
    return min(1.0, (math.sqrt(_checked_risk(risk) + half) + math.sqrt(half)) ** 2)


def thiemann(risk: float, kl: float, n: int, delta: float, *, rate: float | None = None) -> float:
    r"""Thiemann's PAC-Bayes-λ bound, $(r + e/\lambda)/(1 - \lambda/2)$.

    The `rate` $\lambda$ lies in (0, 2), and may be tuned on the data. By default it is the best one,
    $2/(1 + \sqrt{1 + 2r/e})$, at which this bound equals `quadratic`.
    """
    risk, complexity = _checked_risk(risk), _complexity(kl, n, delta)
    if rate is None:
        rate = 2 / (1 + math.sqrt(1 + 2 * risk / complexity))
    rate = _in_interval("rate", rate, 0, 2, "()")
    return min(1.0, (risk + complexity / rate) / (1 - rate / 2))


def catoni(risk: float, kl: float, n: int, delta: float, *, rate: float) -> float:
    r"""Catoni's bound, $(1 - \exp(-Cr - (K + \log(1/\delta))/n))/(1 - e^{-C})$.

    The `rate` $C$ must be fixed before the data are seen.
    """
    rate = _positive("rate", rate)
    return min(1.0, math.expm1(-rate * _checked_risk(risk) - _penalty(kl, n, delta)) / math.expm1(-rate))


def catoni_gibbs(log_evidence: float, n: int, delta: float, *, rate: float) -> float:
    """Catoni's bound for the Gibbs posterior at this rate, which minimises it, from the normalising constant alone.

    Args:
        log_evidence: The log of the prior's mean of exp(−rate × summed loss), or a lower bound on it.
        n: The number of rows.
        delta: The probability of failure.
        rate: Fixed before the data are seen.
    """
    log_evidence = _in_interval("log_evidence", log_evidence, -math.inf, 0, "[]")
    # The bound depends on n × rate × risk + kl alone, which for the Gibbs posterior is −log_evidence.
    return catoni(0.0, -log_evidence, n, delta, rate=rate)


def unexpected_bernstein(
    risk: float, kl: float, n: int, delta: float, *, mean_square: float, rate: float, upper: float = 1.0
) -> float:
    r"""The unexpected Bernstein bound, for a loss of at most $b$ that may be negative, as an excess loss is.

    It is $r + v(-\eta b - \log(1 - \eta b))/(\eta b^2) + (K + \log(1/\delta))/(\eta n)$.

    Args:
        risk: $r$.
        kl: $K$.
        n: The number of rows.
        delta: The probability of failure.
        mean_square: $v$, the posterior's average of the mean squared loss.
        rate: $\eta$, below $1/b$ and fixed before the data are seen.
        upper: $b$.
    """
    upper = _positive("upper", upper)
    risk = _in_interval("risk", risk, -math.inf, upper, "(]")
    rate = _in_interval("rate", rate, 0, 1 / upper, "()")
    mean_square = _in_interval("mean_square", mean_square, risk**2 * (1 - 1e-9), math.inf, "[)")
    coefficient = (-rate * upper - math.log1p(-rate * upper)) / (rate * upper**2)
    return min(upper, risk + mean_square * coefficient + _penalty(kl, n, delta) / rate)


def sub_gaussian(risk: float, kl: float, n: int, delta: float, *, rate: float, scale: float) -> float:
    r"""The bound for a sub-Gaussian loss: $r + (K + \log(1/\delta))/(\lambda n) + \lambda s^2/2$.

    The loss need not be bounded, but $E \exp(t(E\ell - \ell)) \le \exp(t^2 s^2/2)$ must hold for all $t > 0$ and
    all parameters. Both the `rate` $\lambda$ and the `scale` $s$ must be fixed before the data are seen.
    """
    risk = _finite("risk", risk)
    rate = _positive("rate", rate)
    return risk + _penalty(kl, n, delta) / rate + rate * _positive("scale", scale) ** 2 / 2


def split_kl(shares: Sequence[float], kl: float, n: int, delta: float, *, levels: Sequence[float]) -> float:
    """The bound for a loss that takes a few values, such as the excess 0-1 loss over another classifier.

    Args:
        shares: For each level, the posterior's average share of rows whose loss is at least that. The first is 1.
        kl: The KL divergence from the prior.
        n: The number of rows.
        delta: The probability of failure.
        levels: All the values that the loss can take, in rising order.

    References:
        Wu, Zhang, Chérief-Abdellatif and Seldin (2024).
    """
    levels = [_finite("levels", level) for level in _as_list("levels", levels)]
    shares = [_in_interval("shares", share, 0, 1, "[]") for share in _as_list("shares", shares)]
    steps = [high - low for low, high in pairwise(levels)]
    if not steps or min(steps) <= 0:
        raise ModelError(f"levels must hold two or more values in rising order, not {levels}.")
    if len(shares) != len(levels) or shares[0] != 1 or shares != sorted(shares, reverse=True):
        raise ModelError(
            f"shares must give, for each of the {len(levels)} levels, the share of losses at or above it. "
            f"So it starts at 1 and never rises, unlike {shares}."
        )
    # The loss is levels[0] + Σ step × 1[loss ≥ level]. Each indicator is bounded with an equal part of delta.
    delta_per_step = _checked_delta(delta) / len(steps)
    share_bounds = [seeger(share, kl, n, delta_per_step) for share in shares[1:]]
    return levels[0] + sum(step * bound for step, bound in zip(steps, share_bounds, strict=True))


def majority_vote(risk: float, kl: float, n: int, delta: float) -> float:
    """A bound on the error rate of the posterior's weighted vote, from that of its voters: twice `seeger`."""
    return min(1.0, 2 * seeger(risk, kl, n, delta))


def tandem(risk: float, kl: float, n: int, delta: float) -> float:
    """A bound on the vote's error rate, where `risk` is how often two independent voters both err.

    To report the smaller of this and `majority_vote`, give each half of `delta`.

    References:
        Masegosa, Lorenzen, Igel and Seldin (2020).
    """
    return min(1.0, 4 * seeger(risk, 2 * _checked_kl(kl), n, delta))


def holdout(errors: int, n: int, delta: float) -> float:
    """The exact binomial (Clopper–Pearson) bound for one classifier that made so many errors on unseen rows."""
    n, delta = _whole("n", n, 1), _checked_delta(delta)
    errors = _whole("errors", errors, 0)
    if errors > n:
        raise ModelError(f"There cannot be {errors} errors in {n} rows.")
    return 1.0 if errors == n else float(betainccinv(errors + 1, n - errors, delta))


def monte_carlo(risk: float, draws: int, delta: float) -> float:
    """A bound on a mean in [0, 1] from its estimate by independent draws: `kl_inverse(risk, log(1/delta)/draws)`.

    Pass the result to another bound as its `risk`, and add the two deltas. Draws from a Markov chain do not count.
    """
    return kl_inverse(risk, -math.log(_checked_delta(delta)) / _whole("draws", draws, 1))


def _penalty(kl: float, n: int, delta: float) -> float:
    """The term (K + log(1/δ)) / n, of the bounds whose rate is fixed."""
    return (_checked_kl(kl) - math.log(_checked_delta(delta))) / _whole("n", n, 1)


def _complexity(kl: float, n: int, delta: float) -> float:
    """The term e = (K + log(2√n / δ)) / n, of `seeger` and its relaxations."""
    return _penalty(kl, n, delta) + math.log(2 * math.sqrt(n)) / n


def _checked_risk(risk: Any) -> float:
    return _in_interval(
        "risk", risk, 0, 1, "[]", " It is the mean, not the sum, of a loss scaled to that range."
    )


def _checked_kl(kl: Any) -> float:
    return _in_interval("kl", kl, 0, math.inf, "[]")


def _checked_delta(delta: Any) -> float:
    return _in_interval("delta", delta, 0, 1, "()", " For 95% confidence it is 0.05.")


def _finite(name: str, value: Any) -> float:
    return _in_interval(name, value, -math.inf, math.inf, "()")


def _positive(name: str, value: Any) -> float:
    return _in_interval(name, value, 0, math.inf, "()")


def _whole(name: str, value: Any, least: int) -> int:
    """A count, which may be given as a float such as 1e6."""
    number = _in_interval(name, value, least, math.inf, "[)")
    if not number.is_integer():
        raise ModelError(f"{name} must be a whole number, not {value!r}.")
    return int(number)


def _as_list(name: str, values: Any) -> list[Any]:
    try:
        return list(values)
    except TypeError:
        raise ModelError(f"{name} must be a list of numbers, not {values!r}.") from None


def _in_interval(name: str, value: Any, low: float, high: float, ends: str, advice: str = "") -> float:
    """Check that a value is a number in an interval. `ends` are its brackets: "[)" includes `low` and not `high`."""
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if is_number and not isinstance(value, bool):
        number = float(value)
        is_above_low = number >= low if ends[0] == "[" else number > low
        is_below_high = number <= high if ends[1] == "]" else number < high
        if is_above_low and is_below_high:
            return number
    raise ModelError(
        f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}.{advice}"
    )
