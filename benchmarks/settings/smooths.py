"""Penalised smooths: `y ~ s(x) + z` on 200 rows, where z is correlated with x.

*z* is the coverage of that coefficient's 95% interval. *Curve* is the share of 40 even points at which the 95% band of
the mean holds the truth, and *edf* the smooth's effective degrees of freedom. The truth is a wave unless it is called a
line. Gross errors are 5% of the rows, raised by 10 sds of the noise.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import postbayes as pb
from settings import DRAWS, Setting, covers

ROWS, CLUSTERS, SLOPE = 200, 25, 0.3
GRID = pd.DataFrame({"x": np.linspace(0.025, 0.975, 40), "z": 0.0})

Curve = Callable[[np.ndarray], np.ndarray]


def wave(x: np.ndarray) -> np.ndarray:
    return 1 + np.sin(7 * x) * (1 - x / 2)


def line(x: np.ndarray) -> np.ndarray:
    return 1 + x


def simulate(noise: str, curve: Curve, rng: np.random.Generator) -> pd.DataFrame:
    """A table whose rows have this kind of noise around the curve."""
    cluster = np.arange(ROWS) % CLUSTERS
    x = rng.uniform(size=ROWS)
    if noise == "clustered":  # A cluster's rows lie close together in x.
        x = (cluster + x) / CLUSTERS
    z = x - 0.5 + rng.normal(0, 0.7, ROWS)
    eta, errors = curve(x) + SLOPE * z, rng.normal(0, 0.4, ROWS)
    if noise == "uneven":
        errors *= (0.3 + 1.4 * x) * np.sqrt(0.2 + z**2)
    elif noise == "clustered":
        errors += rng.normal(0, 0.3, CLUSTERS)[cluster]
    elif noise == "gross":
        errors[: ROWS // 20] += 4
    y = rng.poisson(np.exp(eta) * rng.gamma(2, 1 / 2, ROWS)) if noise == "overdispersed" else eta + errors
    return pd.DataFrame({"y": y, "x": x, "z": z, "cluster": cluster})


def trial(
    update: pb.Gibbs | pb.Robust, noise: str, curve: Curve, seed: int
) -> dict[str, float | bool | None]:
    table, are_counts = simulate(noise, curve, np.random.default_rng(seed)), noise == "overdispersed"
    model = pb.Regression("y ~ s(x) + z", family="poisson" if are_counts else "gaussian")
    cluster = "cluster" if noise == "clustered" else None
    posterior = pb.fit(model, table, update, cluster=cluster, draws=DRAWS, seed=seed)
    band, truth = posterior.predict(GRID, mean=True), curve(GRID["x"].to_numpy())
    truth = np.exp(truth) if are_counts else truth
    share = np.mean((band["lower"] <= truth) & (truth <= band["upper"]))
    return {**covers(posterior, {"z": SLOPE}), "curve": float(share), "edf": posterior.info["edf"]["s(x)"]}


CALIBRATED, ROBUST = dict.fromkeys(("z", "curve"), (0.92, 0.98)), dict.fromkeys(("z", "curve"), (0.9, 1.0))

SETTINGS = [
    Setting(f"smooth, {name}: {update!r}", partial(trial, update, noise, curve), targets)
    for name, update, noise, curve, targets in [
        ("uneven noise", pb.Calibrated(), "uneven", wave, CALIBRATED),
        ("a line with uneven noise", pb.Calibrated(), "uneven", line, CALIBRATED),
        ("overdispersed counts", pb.Calibrated(), "overdispersed", wave, CALIBRATED),
        ("25 clusters along x", pb.Calibrated(), "clustered", wave, CALIBRATED),
        ("clean", pb.Robust(), "normal", wave, ROBUST),
        ("5% gross errors", pb.Robust(), "gross", wave, ROBUST),
    ]
]
