"""The hurdle and zero-inflated families, with a formula for `zero`.

A table has 400 rows and one Normal predictor x. The linear predictor is 1.2 + x/2, and the log odds of `zero` are
(x − 1)/2. Under the misfits the noise grows with x, and counts are negative binomial even where the family is Poisson.
For counts the target is then the family's best fit to the population, found by quadrature. Gross errors replace 5% of
the rows by a value 10 sds above the mean of the positive part, on the log scale for the log-normal.
"""

from functools import cache, partial
from typing import Any

import numpy as np
from scipy import optimize, special, stats

import postbayes as pb
from settings import DRAWS, Setting, covers

ROWS = 400
NAMES = ("Intercept", "x", "zero:Intercept", "zero:x")
TRUTH = (1.2, 0.5, -0.5, 0.5)
FAMILIES = (
    "hurdle_poisson",
    "hurdle_negative_binomial",
    "hurdle_gamma",
    "hurdle_lognormal",
    "zero_inflated_poisson",
    "zero_inflated_negative_binomial",
)
POISSON_SIZE = 1e7


def negative_binomial(mean: np.ndarray, size: np.ndarray | float) -> Any:
    return stats.nbinom(size, size / (size + mean))


def true_size(family: str, x: np.ndarray, is_misfit: bool) -> np.ndarray | float:
    if is_misfit:
        return 4 * np.exp(-x / 2)
    return POISSON_SIZE if family.endswith("poisson") else 4.0


def log_masses(
    family: str, y: np.ndarray, x: np.ndarray, coefficients: Any, size: np.ndarray | float
) -> np.ndarray:
    counts = negative_binomial(np.exp(coefficients[0] + coefficients[1] * x), size)
    zero = special.expit(coefficients[2] + coefficients[3] * x)
    if family.startswith("hurdle"):
        return np.where(y == 0, np.log(zero), np.log1p(-zero) + counts.logpmf(y) - counts.logsf(0))
    return np.logaddexp(np.where(y == 0, np.log(zero), -np.inf), np.log1p(-zero) + counts.logpmf(y))


@cache
def best_fit(family: str) -> np.ndarray:
    """The coefficients with the greatest expected log likelihood under the misfit."""
    x, weights = special.roots_hermitenorm(16)
    y = np.arange(3000)[:, None]
    population = weights * np.exp(log_masses(family, y, x, TRUTH, true_size(family, x, True)))

    def loss(parameters: np.ndarray) -> float:
        size = POISSON_SIZE if family.endswith("poisson") else np.exp(parameters[4])
        return -np.sum(population * log_masses(family, y, x, parameters, size))

    return optimize.minimize(loss, [*TRUTH, 1.0], jac="3-point", options={"finite_diff_rel_step": 1e-3}).x[:4]


def simulate(
    family: str, rng: np.random.Generator, is_misfit: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, the responses, and the value that a gross error would have in each row."""
    x = rng.normal(size=ROWS)
    mean, sd = np.exp(TRUTH[0] + TRUTH[1] * x), 0.6 * np.exp(0.3 * x * is_misfit)
    if family == "hurdle_lognormal":
        y, wrong = mean * rng.lognormal(0, sd), mean * np.exp(10 * sd)
    elif family == "hurdle_gamma":
        y, wrong = mean * rng.gamma(sd**-2, sd**2), mean * (1 + 10 * sd)
    else:
        counts = negative_binomial(mean, true_size(family, x, is_misfit))
        least = counts.cdf(0) if family.startswith("hurdle") else np.zeros(ROWS)
        y, wrong = counts.ppf(rng.uniform(least, 1)), np.ceil(mean + 10 * counts.std())
    return x, y * (rng.random(ROWS) > special.expit(TRUTH[2] + TRUTH[3] * x)), wrong


def trial(
    family: str, update: pb.Calibrated | pb.Robust, is_misfit: bool, errors: float, seed: int
) -> dict[str, bool | None]:
    x, y, wrong = simulate(family, np.random.default_rng(seed), is_misfit)
    y = np.where(np.arange(ROWS) < errors * ROWS, wrong, y)
    has_moved = is_misfit and not family.endswith(("gamma", "lognormal"))
    truth = dict(zip(NAMES, best_fit(family) if has_moved else TRUTH, strict=True))
    model = pb.Regression("y ~ x", family=family, parts={"zero": "~ x"})
    return covers(pb.fit(model, {"y": y, "x": x}, update, draws=DRAWS, seed=seed), truth)


def without_extra_zeros(seed: int) -> dict[str, bool | None]:
    """Plain Poisson counts, so that `zero` lies on its boundary."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=ROWS)
    table = {"y": rng.poisson(np.exp(TRUTH[0] + TRUTH[1] * x)), "x": x}
    model = pb.Regression("y ~ x", family="zero_inflated_poisson")
    posterior = pb.fit(model, table, pb.Calibrated(), draws=DRAWS, seed=seed)
    return covers(posterior, {"Intercept": TRUTH[0], "x": TRUTH[1]})


CALIBRATED, ROBUST = dict.fromkeys(NAMES, (0.92, 0.98)), dict.fromkeys(NAMES, (0.9, 1.0))
SETTINGS = [
    Setting(f"{family}, {name}", partial(trial, family, update, is_misfit, errors), targets)
    for family in FAMILIES
    for name, update, is_misfit, errors, targets in [
        ("uneven noise: Calibrated()", pb.Calibrated(), True, 0.0, CALIBRATED),
        ("clean: Robust()", pb.Robust(), False, 0.0, ROBUST),
        ("5% gross errors: Robust()", pb.Robust(), False, 0.05, ROBUST),
    ]
] + [Setting("zero_inflated_poisson, no extra zeros: Calibrated()", without_extra_zeros, CALIBRATED)]
