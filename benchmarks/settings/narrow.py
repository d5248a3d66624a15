"""Methods whose plain intervals are too narrow: guides, bootstraps, bags, the quantile rule and divergences.

Noise is standard Normal and every slope is 1, unless the row's name says otherwise. A measure that is "of" fewer data
sets had no interval in the rest.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import postbayes as pb
from postbayes import losses, predictives
from postbayes._updates.base import Update
from settings import DRAWS, Setting, covers

Simulate = Callable[[np.random.Generator], pd.DataFrame]
COVERED = (0.9, 1.0)
LINE = {"Intercept": 0.0, "x": 1.0}
TAIL = stats.norm.ppf(0.9)


def sample(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame({"y": rng.normal(size=rows)})


def skewed(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame({"y": rng.exponential(size=rows)})


def line(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    x = rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": x + rng.normal(size=rows)})


def leveraged(rng: np.random.Generator) -> pd.DataFrame:
    x = rng.lognormal(size=25)
    return pd.DataFrame({"x": x, "y": x + x * rng.normal(size=25)})


def fanned(rng: np.random.Generator) -> pd.DataFrame:
    x = rng.uniform(0, 4, 100)
    return pd.DataFrame({"x": x, "y": x + (0.5 + x) * rng.normal(size=100)})


def many_predictors(rng: np.random.Generator) -> pd.DataFrame:
    table = line(50, rng)
    return table.assign(**{f"z{column}": rng.normal(size=50) for column in range(14)})


def correlated(rng: np.random.Generator) -> pd.DataFrame:
    table = line(100, rng)
    return table.assign(z=table["x"] + 0.3 * rng.normal(size=100))


def clustered(clusters: int, treated: int, rng: np.random.Generator) -> pd.DataFrame:
    g = np.repeat(np.arange(clusters), 96 // clusters)
    x = 1.0 * (g < treated)
    return pd.DataFrame({"g": g, "x": x, "y": x + rng.normal(size=clusters)[g] + rng.normal(size=g.size)})


def correlation(data: pd.DataFrame, weights: np.ndarray) -> float:
    covariance = np.cov(data.to_numpy().T, aweights=weights)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def coverage(
    model: str | None, simulate: Simulate, update: Update, truth: dict[str, float], options: dict, seed: int
) -> dict[str, bool | None]:
    table = simulate(np.random.default_rng(seed))
    return covers(pb.fit(model, table, update, seed=seed, **{"draws": DRAWS} | options), truth)


def covering(
    name: str,
    model: str | None,
    simulate: Simulate,
    update: Update,
    truth: dict[str, float],
    **options: object,
) -> Setting:
    trial = partial(coverage, model, simulate, update, truth, options)
    return Setting(name, trial, dict.fromkeys(truth, COVERED))


def boston(seed: int) -> dict[str, float]:
    homes = pb.datasets.load("boston")
    x = np.column_stack([np.ones(len(homes)), homes.drop(columns="medv")])
    squares = np.linalg.lstsq(x, homes["medv"])[1]
    errors = np.sqrt(squares / (len(x) - x.shape[1]) * np.diag(np.linalg.inv(x.T @ x)))
    sds = pb.fit("medv ~ .", homes, pb.Variational(), seed=seed).summary()["sd"].drop("sigma")
    return {"least sd over that of least squares": float(np.min(sds / errors))}


def tails(simulate: Simulate, truth: stats.rv_continuous, seed: int) -> dict[str, bool | None]:
    update = pb.Martingale(predictives.Quantile())
    posterior = pb.fit(None, simulate(np.random.default_rng(seed)), update, draws=500, seed=seed)
    found = covers(posterior, {"mean": truth.mean(), "sd": truth.std()})
    for level, draws in posterior.curve("quantile", [0.05, 0.5, 0.9]).items():
        found[f"{level} quantile"] = bool(draws.quantile(0.025) <= truth.ppf(level) <= draws.quantile(0.975))
    return found


def groups(seed: int) -> dict[str, float | bool | None]:
    table, name = clustered(32, 16, np.random.default_rng(seed)), "sd(Intercept|g)"
    bayes, bagged = (
        pb.fit("y ~ x + (1|g)", table, update, draws=DRAWS, seed=seed)
        for update in (pb.Bayes(), pb.Bagged(bags=10))
    )
    ratio = bagged.draws[name].mean() / bayes.draws[name].mean()
    return covers(bagged, {"x": 1, "sigma": 1, name: 1}) | {"group sd over that of Bayes": float(ratio)}


PLAIN = pb.Bootstrap()
MOMENTS = {"mean": 0.0, "sd": 1.0}
NORMAL = {"Intercept": 0.0, "sigma": 1.0}
AT_LEVELS = dict.fromkeys(["mean", "sd", "0.05 quantile", "0.5 quantile", "0.9 quantile"], COVERED)

SETTINGS = [
    Setting("Variational(): Boston", boston, {"least sd over that of least squares": (0.9, 1.1)}, count=1),
    covering("Variational(): predictors correlated by 0.96", "y ~ x + z", correlated, pb.Variational(), LINE),
    covering("Bootstrap(): 8 values", None, partial(sample, 8), PLAIN, MOMENTS),
    covering("Bootstrap(): 30 values", None, partial(sample, 30), PLAIN, MOMENTS),
    covering("Bootstrap(): 15 exponential values", None, partial(skewed, 15), PLAIN, {"mean": 1, "sd": 1}),
    covering(
        "Bootstrap(statistic): a correlation of 12 rows",
        None,
        partial(line, 12),
        pb.Bootstrap(statistic=correlation),
        {"correlation": 0.5**0.5},
        draws=200,
    ),
    covering("Bootstrap(): 25 rows", "y ~ x", partial(line, 25), PLAIN, LINE | {"sigma": 1}),
    covering("Bootstrap(): 25 rows, lognormal x, noise sd = x", "y ~ x", leveraged, PLAIN, LINE),
    covering(
        "Bootstrap(Quantile(0.5)): the same", "y ~ x", leveraged, pb.Bootstrap(losses.Quantile(0.5)), LINE
    ),
    covering("Bootstrap(): 15 predictors, 50 rows", "y ~ .", many_predictors, PLAIN, LINE | {"sigma": 1}),
    covering(
        "Martingale(Parametric(steps=0)): the same",
        "y ~ .",
        many_predictors,
        pb.Martingale(predictives.Parametric(steps=0)),
        LINE | {"sigma": 1},
    ),
    covering("Bootstrap(): 6 clusters", "y ~ x", partial(clustered, 6, 3), PLAIN, LINE, cluster="g"),
    covering(
        "Bootstrap(): 3 of 48 clusters treated", "y ~ x", partial(clustered, 48, 3), PLAIN, LINE, cluster="g"
    ),
    Setting(
        "Bagged(bags=10): 32 groups of 3",
        groups,
        dict.fromkeys(["x", "sigma", "sd(Intercept|g)"], COVERED)
        | {"group sd over that of Bayes": (0.9, 1.1)},
        count=20,
    ),
    Setting(
        "Martingale(Quantile()): 100 values", partial(tails, partial(sample, 100), stats.norm), AT_LEVELS
    ),
    covering(
        "Martingale(Quantile()): 100 rows, noise sd = 0.5 + x",
        "y ~ x",
        fanned,
        pb.Martingale(predictives.Quantile()),
        {"x[0.1]": 1 - TAIL, "x[0.5]": 1, "x[0.9]": 1 + TAIL, "Intercept[0.9]": TAIL / 2},
        draws=300,
    ),
    *(
        covering(f"Gibbs({loss!r}): {rows} values", "y ~ 1", partial(sample, rows), pb.Gibbs(loss), NORMAL)
        for loss, rows in [
            (losses.MMD(), 30),
            (losses.MMD(), 100),
            (losses.Alpha(0.25), 100),
            (losses.Hellinger(), 100),
        ]
    ),
]
