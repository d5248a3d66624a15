"""Censored responses, and Weibull times with no censoring.

Each table has 320 rows, x ~ N(0, 1) and the linear predictor 0.5 x. About half of the rows are censored, each at a
limit of its own that is drawn as a response is. Gross errors move a recorded value, censored or not, by 12 sds, or by
a factor of 100 in a time, an amount or the odds of a proportion.

Under censoring a wrong shape of noise moves what the family estimates. So one misfit is rows that are correlated in 40
clusters and keep their margins, and in the other the target is the likelihood's maximum on a million rows, by SciPy.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import postbayes as pb
from settings import DRAWS, Setting, covers

ROWS, CLUSTERS = 320, 40
TRUTH = {"Intercept": 0.0, "x": 0.5}
MARGINS = {
    "weibull": lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)),
    "gaussian": lambda eta: stats.norm(eta),
    "lognormal": lambda eta: stats.lognorm(0.5, scale=np.exp(eta)),
    "student": lambda eta: stats.t(6, eta),
    "gamma": lambda eta: stats.gamma(3, scale=np.exp(eta) / 3),
    "beta": lambda eta: stats.beta(20 * special.expit(eta), 20 * special.expit(-eta)),
}


def simulate(family: str, rng: np.random.Generator, correlation: float = 0.0) -> pd.DataFrame:
    """Right-censored rows. Their x and their Normal scores each have this correlation within a cluster."""
    g = np.arange(ROWS) % CLUSTERS
    shared, own = rng.normal(size=(2, CLUSTERS))[:, g], rng.normal(size=(2, ROWS))
    x, scores = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own
    value = MARGINS[family](0.5 * x).ppf(special.ndtr(scores))
    limit = MARGINS[family](np.zeros(ROWS)).rvs(random_state=rng)
    return pd.DataFrame(
        {"y": np.minimum(value, limit), "event": value <= limit, "value": value, "x": x, "g": g}
    )


def with_errors(family: str, y: pd.Series, share: float, factor: float = 100) -> np.ndarray:
    is_error = np.arange(ROWS) < share * ROWS
    if family in ("gaussian", "student"):
        return np.where(is_error, y + 12, y)
    return np.where(is_error, factor * y / (1 + (factor - 1) * y) if family == "beta" else factor * y, y)


def covered(formula: str, family: str, table: pd.DataFrame, update: object, seed: int, **design: str) -> dict:
    posterior = pb.fit(pb.Regression(formula, family=family), table, update, draws=DRAWS, seed=seed, **design)
    bias = posterior.draws["x"].mean() - TRUTH["x"]
    return covers(posterior, TRUTH) | {"bias": bias, "set aside": (posterior.weights < 0.1).sum() * 1.0}


def clustered(family: str, seed: int) -> dict:
    table = simulate(family, np.random.default_rng(seed), correlation=0.4)
    return covered("Surv(y, event) ~ x", family, table, pb.Calibrated(), seed, cluster="g")


def robust(family: str, share: float, seed: int, factor: float = 100) -> dict:
    table = simulate(family, np.random.default_rng(seed))
    table["y"] = with_errors(family, table.y, share, factor)
    return covered("Surv(y, event) ~ x", family, table, pb.Robust(), seed)


def frailties(share: float, seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = simulate("weibull", rng)
    value, limit = table.value * np.exp(0.6 * rng.normal(size=CLUSTERS))[table.g], rng.weibull(1.5, ROWS)
    table = table.assign(y=with_errors("weibull", np.minimum(value, limit), share), event=value <= limit)
    return covered("Surv(y, event) ~ x + (1|g)", "weibull", table, pb.Robust(), seed)


def uncensored(update: object, share: float, is_misfit: bool, seed: int) -> dict:
    """The misfit is lognormal noise, which leaves the slope as it is."""
    rng = np.random.default_rng(seed)
    table = simulate("lognormal" if is_misfit else "weibull", rng)
    table["value"] = with_errors("weibull", table.value, share)
    return covered("Surv(value) ~ x", "weibull", table, update, seed) | (
        {"Intercept": None} if is_misfit else {}
    )


def uneven_rows(rng: np.random.Generator, count: int) -> pd.DataFrame:
    """Skewed noise that grows with x. Values above 0, which are about half, are recorded as 0."""
    x = rng.normal(size=count)
    value = 0.5 * x + np.exp(0.3 * x) * (4 - rng.gamma(4, size=count)) / 2
    return pd.DataFrame({"y": np.minimum(value, 0), "event": value < 0, "x": x})


@cache
def tobit_target() -> dict[str, float]:
    y, event, x = uneven_rows(np.random.default_rng(0), 10**6).to_numpy(float).T

    def loss(point: np.ndarray) -> float:
        z = (y - point[0] - point[1] * x) / np.exp(point[2])
        return np.mean(np.where(event == 1, z**2 / 2 + point[2], -special.log_ndtr(-z)))

    intercept, slope, log_sigma = optimize.minimize(loss, np.zeros(3)).x
    return {"Intercept": intercept, "x": slope, "sigma": np.exp(log_sigma)}


def uneven(seed: int) -> dict:
    table = uneven_rows(np.random.default_rng(seed), ROWS)
    return covers(
        pb.fit("Surv(y, event) ~ x", table, pb.Calibrated(), draws=DRAWS, seed=seed), tobit_target()
    )


CALIBRATED, ROBUST = dict.fromkeys(TRUTH, (0.92, 0.98)), dict.fromkeys(TRUTH, (0.9, 1.0))
SETTINGS = [
    Setting(
        "uncensored weibull, lognormal noise, Calibrated()",
        partial(uncensored, pb.Calibrated(), 0, True),
        CALIBRATED,
    ),
    Setting("uncensored weibull, Robust()", partial(uncensored, pb.Robust(), 0, False), ROBUST),
    Setting("uncensored weibull, 5% errors, Robust()", partial(uncensored, pb.Robust(), 0.05, False), ROBUST),
    Setting("tobit, skewed and uneven noise, Calibrated()", uneven, CALIBRATED),
    Setting(
        "half-censored weibull, 5% errors by a factor of 50, Robust()",
        partial(robust, "weibull", 0.05, factor=50),
        ROBUST,
    ),
    Setting("frailties, Robust()", partial(frailties, 0), ROBUST),
    Setting("frailties, 5% errors, Robust()", partial(frailties, 0.05), ROBUST),
]
for name in MARGINS:
    SETTINGS += [
        Setting(f"half-censored {name}, 40 clusters, Calibrated()", partial(clustered, name), CALIBRATED),
        Setting(f"half-censored {name}, Robust()", partial(robust, name, 0), ROBUST),
        Setting(f"half-censored {name}, 5% errors, Robust()", partial(robust, name, 0.05), ROBUST),
    ]
