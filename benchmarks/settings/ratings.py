"""The families `ordinal` and `beta_binomial`, on 200 ratings and on 100 rows of 10 to 30 trials.

Under a misfit the truth is the minimiser of the expected log loss, found by quadrature. Gross errors are 5% of the
rows: the lowest rating at a predictor 4 to 6 sds out, or every trial a success where about an eighth should be.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from scipy import optimize, special, stats

import postbayes as pb
from settings import DRAWS, Setting, covers

Table = dict[str, np.ndarray]

CUTPOINTS = np.array([-2.0, -0.5, 0.7, 2.2])
RATINGS = pb.Regression("y ~ x", family="ordinal")
SUCCESSES = pb.Regression("y | trials(n) ~ x", family="beta_binomial")
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(40)


def rating_probabilities(x: np.ndarray, unevenness: float) -> np.ndarray:
    """Those of a logistic latent value whose mean is x, and whose scale is exp(unevenness × x)."""
    below = special.expit((CUTPOINTS - x[:, None]) / np.exp(unevenness * x[:, None]))
    return np.diff(below, prepend=0, append=1)


def ratings(rng: np.random.Generator, unevenness: float = 0.0, errors: int = 0) -> Table:
    x = rng.normal(size=200)
    y = rng.multinomial(1, rating_probabilities(x, unevenness)).argmax(axis=1)
    x[:errors], y[:errors] = rng.uniform(4, 6, errors), 0
    return {"x": x, "y": y}


@cache
def truth_of_ratings(unevenness: float = 0.0) -> dict[str, float]:
    def expected_loss(point: np.ndarray) -> float:
        below = special.expit(np.sort(point[1:]) - point[0] * NODES[:, None])
        fitted = np.diff(below, prepend=0, append=1)
        return -NODE_WEIGHTS @ special.xlogy(rating_probabilities(NODES, unevenness), fitted + 1e-300).sum(
            axis=1
        )

    slope, lowest, _, third, _ = optimize.minimize(expected_loss, np.append(1, CUTPOINTS)).x
    return {"x": slope, "cutpoints[0|1]": lowest, "cutpoints[2|3]": third}


def shapes(
    x: np.ndarray, intercept: float, slope: float, precision: np.ndarray | float
) -> tuple[np.ndarray, ...]:
    mean = special.expit(intercept + slope * x)
    return mean * precision, (1 - mean) * precision


def true_shapes(x: np.ndarray, unevenness: float) -> tuple[np.ndarray, ...]:
    """The precision is 15 at x = 0, and falls on both sides if it is uneven."""
    return shapes(x, -2, 0.5, 15 / (1 + unevenness * x**2))


def successes(rng: np.random.Generator, unevenness: float = 0.0, errors: int = 0) -> Table:
    x, n = rng.normal(size=100), rng.choice([10, 20, 30], 100)
    y = rng.binomial(n, rng.beta(*true_shapes(x, unevenness)))
    y[:errors] = n[:errors]
    return {"x": x, "n": n, "y": y}


@cache
def truth_of_successes(unevenness: float = 0.0) -> dict[str, float]:
    y, n = np.arange(31)[:, None, None], np.array([10, 20, 30])[:, None]
    weights = NODE_WEIGHTS * stats.betabinom.pmf(y, n, *true_shapes(NODES, unevenness))

    def expected_loss(point: np.ndarray) -> float:
        fitted = shapes(NODES, point[0], point[1], np.exp(point[2]))
        return -np.sum(weights * stats.betabinom.logpmf(np.minimum(y, n), n, *fitted))

    intercept, slope, _ = optimize.minimize(expected_loss, [-2, 0.5, 2.5]).x
    return {"Intercept": intercept, "x": slope}


def trial(
    model: pb.Regression,
    update: pb.Calibrated | pb.Robust,
    simulate: Callable[[np.random.Generator], Table],
    truth: Callable[[], dict[str, float]],
    seed: int,
) -> dict[str, bool | None]:
    return covers(
        pb.fit(model, simulate(np.random.default_rng(seed)), update, draws=DRAWS, seed=seed), truth()
    )


def settings(
    model: pb.Regression,
    simulate: Callable[..., Table],
    truth: Callable[..., dict[str, float]],
    misfit: str,
    unevenness: float,
    errors: int,
) -> list[Setting]:
    names = ["Intercept", "x", "cutpoints[0|1]", "cutpoints[2|3]"]
    calibrated, robust = dict.fromkeys(names, (0.92, 0.98)), dict.fromkeys(names, (0.9, 1.0))
    uneven = partial(simulate, unevenness=unevenness), partial(truth, unevenness)
    return [
        Setting(
            f"{model.family}, {misfit}: Calibrated()",
            partial(trial, model, pb.Calibrated(), *uneven),
            calibrated,
        ),
        Setting(
            f"{model.family}, clean: Robust()", partial(trial, model, pb.Robust(), simulate, truth), robust
        ),
        Setting(
            f"{model.family}, 5% gross errors: Robust()",
            partial(trial, model, pb.Robust(), partial(simulate, errors=errors), truth),
            robust,
        ),
    ]


SETTINGS = [
    *settings(RATINGS, ratings, truth_of_ratings, "odds that are not proportional", 0.5, 10),
    *settings(SUCCESSES, successes, truth_of_successes, "a precision that falls with x²", 3.0, 5),
]
