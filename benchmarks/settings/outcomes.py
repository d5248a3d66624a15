"""Amounts and risks under the Poisson loss, a formula for the noise, and estimates with known standard errors.

Each table has x ~ N(0, 1) and a slope of 0.5. Amounts are gamma with a variance that grows as the squared mean, and 40%
are 0. Gross errors multiply an amount by 100, or add 15 of the largest sds to any other response.
"""

from functools import partial

import numpy as np
import pandas as pd

import postbayes as pb
from settings import DRAWS, Setting, covers

SLOPE = {"x": 0.5}


def with_errors(rng: np.random.Generator, count: int, share: float) -> np.ndarray:
    return rng.permutation(count) < round(share * count)


def amounts(formula: str, update: pb.Calibrated | pb.Robust, share: float, seed: int) -> dict:
    rng, count = np.random.default_rng(seed), 400
    table = pd.DataFrame({"x": rng.normal(size=count), "g": np.arange(count) % 40})
    effects = rng.normal(size=40)[table.g] * ("g" in formula)
    table["y"] = np.exp(0.5 * table.x + effects) * rng.gamma(2, 0.5, count) * (rng.random(count) < 0.6)
    table["y"] *= np.where(with_errors(rng, count, share), 100, 1)
    return covers(
        pb.fit(pb.Regression(formula, family="poisson"), table, update, draws=DRAWS, seed=seed), SLOPE
    )


def risks(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.integers(2, size=300)})
    table["y"] = rng.random(300) < 0.4 * np.exp(0.5 * table.x)
    model = pb.Regression("y ~ x", family="poisson")
    return covers(pb.fit(model, table, pb.Calibrated(), draws=DRAWS, seed=seed), SLOPE)


def uneven(update: pb.Calibrated | pb.Robust, share: float, is_misfit: bool, seed: int) -> dict:
    """The misfit is skewed noise, under which the sd's slope is still 0.4."""
    rng, count = np.random.default_rng(seed), 300
    table = pd.DataFrame({"x": rng.normal(size=count)})
    noise = (rng.gamma(4, size=count) - 4) / 2 if is_misfit else rng.normal(size=count)
    table["y"] = 0.5 * table.x + np.exp(0.4 * table.x) * noise + 15 * np.e * with_errors(rng, count, share)
    model = pb.Regression("y ~ x", parts={"sigma": "~ x"})
    return covers(pb.fit(model, table, update, draws=DRAWS, seed=seed), SLOPE | {"sigma:x": 0.4})


def studies(
    update: pb.Calibrated | pb.Robust, count: int, share: float, understated: float, seed: int
) -> dict:
    """Effects of 0.5 with an sd of 0.2, whose standard errors of 0.1 to 0.5 may be reported too small."""
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.1, 0.5, count)
    y = 0.5 + np.hypot(0.2, errors) * rng.normal(size=count) + 7.5 * with_errors(rng, count, share)
    table = pd.DataFrame({"y": y, "s": errors / understated})
    truth = {"Intercept": 0.5, "sigma": 0.2} if understated == 1 else {"Intercept": 0.5}
    return covers(pb.fit("y | se(s) ~ 1", table, update, draws=DRAWS, seed=seed), truth)


NAMES = ("x", "sigma:x", "Intercept")
CALIBRATED, ROBUST = dict.fromkeys(NAMES, (0.92, 0.98)), dict.fromkeys(NAMES, (0.9, 1.0))
SETTINGS = [
    Setting("poisson on amounts, Calibrated()", partial(amounts, "y ~ x", pb.Calibrated(), 0), CALIBRATED),
    Setting("poisson on amounts, Robust()", partial(amounts, "y ~ x", pb.Robust(), 0), ROBUST),
    Setting("poisson on amounts, 5% errors, Robust()", partial(amounts, "y ~ x", pb.Robust(), 0.05), ROBUST),
    Setting(
        "poisson on amounts, 40 fixed effects, Calibrated()",
        partial(amounts, "y ~ x | g", pb.Calibrated(), 0),
        CALIBRATED,
    ),
    Setting(
        "poisson on amounts, 40 fixed effects, Robust()",
        partial(amounts, "y ~ x | g", pb.Robust(), 0),
        ROBUST,
    ),
    Setting(
        "poisson on amounts, 40 fixed effects, 5% errors, Robust()",
        partial(amounts, "y ~ x | g", pb.Robust(), 0.05),
        ROBUST,
    ),
    Setting("poisson on a binary response, Calibrated()", risks, CALIBRATED),
    Setting("sigma ~ x, skewed noise, Calibrated()", partial(uneven, pb.Calibrated(), 0, True), CALIBRATED),
    Setting("sigma ~ x, Robust()", partial(uneven, pb.Robust(), 0, False), ROBUST),
    Setting("sigma ~ x, 5% errors, Robust()", partial(uneven, pb.Robust(), 0.05, False), ROBUST),
    Setting("se(), 8 studies, Calibrated()", partial(studies, pb.Calibrated(), 8, 0, 1), CALIBRATED),
    Setting(
        "se(), 20 studies, errors understated by half, Calibrated()",
        partial(studies, pb.Calibrated(), 20, 0, 2),
        CALIBRATED,
    ),
    Setting("se(), 20 studies, Robust()", partial(studies, pb.Robust(), 20, 0, 1), ROBUST),
    Setting("se(), 20 studies, one outlying, Robust()", partial(studies, pb.Robust(), 20, 0.05, 1), ROBUST),
]
