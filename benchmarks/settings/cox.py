"""Cox's model on 300 rows, with x ~ N(0, 1), a binary arm, log hazard ratios of 0.7 and −0.5, and about half censored.

Under the misfit the log hazard is 0.7 x² alone, so by symmetry both targets are 0. Rows in a cluster share their arm
and have a Normal copula of 0.5, which leaves each row's own model as it is. The survey takes events three times as
often as other rows. `curve` is P(T > 0.5) at x = 0 in the first arm. Gross errors are 5% of the rows.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import log_ndtr

import postbayes as pb
from settings import DRAWS, Setting, covers

ROWS, ERRORS = 300, 15
TRUTH = {"x": 0.7, "arm": -0.5}
MODEL = pb.Regression("Surv(time, event) ~ x + arm", family="cox")


def predictors(rng: np.random.Generator, count: int = ROWS) -> pd.DataFrame:
    return pd.DataFrame({"x": rng.normal(size=count), "arm": rng.integers(2, size=count)})


def followed(table: pd.DataFrame, hazards: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """The table with the times at which the rows reach these cumulative hazards, censored at random or at 4."""
    time = hazards / np.exp(table.get("eta", 0.7 * table.x - 0.5 * table.arm))
    end = np.minimum(rng.exponential(1.5, len(table)), 4)
    return table.assign(time=np.minimum(time, end), event=time <= end)


def measures(table: pd.DataFrame, update: pb.Calibrated | pb.Robust, seed: int, **design: str) -> dict:
    posterior = pb.fit(MODEL, table, update, draws=DRAWS, seed=seed, **design)
    curve = posterior.survival({"x": [0], "arm": [0]}, 0.5).iloc[0]
    return covers(posterior, TRUTH) | {"curve": bool(curve["lower"] <= np.exp(-0.5) <= curve["upper"])}


def misfit(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = predictors(rng)
    table = followed(table.assign(eta=0.7 * table.x**2), rng.exponential(size=ROWS), rng)
    return covers(pb.fit(MODEL, table, pb.Calibrated(), draws=DRAWS, seed=seed), dict.fromkeys(TRUTH, 0))


def clusters(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = predictors(rng).assign(g=np.arange(ROWS) % 30, arm=np.arange(ROWS) % 2)
    z = (rng.normal(size=30)[table.g] + rng.normal(size=ROWS)) / np.sqrt(2)
    return measures(followed(table, -log_ndtr(z), rng), pb.Calibrated(), seed, cluster="g")


def survey(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = followed(predictors(rng, 4 * ROWS), rng.exponential(size=4 * ROWS), rng)
    table["w"] = np.where(table.event, 1, 3)
    table = table[rng.random(len(table)) < 1 / table.w][:ROWS]
    return measures(table, pb.Calibrated(), seed, weights="w")


def errors(kind: str, seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = followed(predictors(rng), rng.exponential(size=ROWS), rng)
    wrong = table.index[:ERRORS]
    if kind == "x ten times too large":
        table.loc[wrong, "x"] *= 10
    elif kind == "x of about 5":
        table.loc[wrong, "x"] = rng.normal(5, 0.5, ERRORS)
    elif kind.startswith("long survivors"):
        table.loc[wrong, "x"] = rng.normal(float(kind.split()[-1]), 0.3, ERRORS)
        table.loc[wrong, "time"] = rng.uniform(3, 6, ERRORS)
    return measures(table, pb.Robust(), seed)


NAMES = (*TRUTH, "curve")
CALIBRATED, ROBUST = dict.fromkeys(NAMES, (0.92, 0.98)), dict.fromkeys(NAMES, (0.9, 1.0))
KINDS = (
    "clean",
    "x ten times too large",
    "x of about 5",
    "long survivors at x of about 3",
    "long survivors at x of about 2.5",
)
SETTINGS = [
    Setting("cox, a square left out, Calibrated()", misfit, CALIBRATED),
    Setting("cox, 30 clusters, Calibrated()", clusters, CALIBRATED),
    Setting("cox, sampled by outcome, Calibrated()", survey, CALIBRATED),
    *(Setting(f"cox, {kind}, Robust()", partial(errors, kind), ROBUST) for kind in KINDS),
]
