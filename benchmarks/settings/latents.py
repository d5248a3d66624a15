"""The sandwich in small, skewed and tied tables, and programs with latent values. G is `Gibbs(losses.Log())`.

Predictors and noise are standard Normal unless a setting says otherwise. A width is the interval's over that of
HC3 with Student's t, from statsmodels.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import statsmodels.formula.api as smf

import postbayes as pb
from settings import DRAWS, Setting, covers

G = pb.Gibbs(pb.losses.Log())
COLUMNS = [f"x{index}" for index in range(15)]
SLOPES = dict.fromkeys(COLUMNS, 0.1)
NOISE = {
    "gaussian": ("sigma", 1.0),
    "lognormal": ("sigma", 1.0),
    "gamma": ("shape", 3.0),
    "negative_binomial": ("size", 3.0),
}


def has_warned(posterior: pb.Posterior) -> bool:
    return bool(posterior.info["warnings"])


def share_covered(posterior: pb.Posterior, truth: dict[str, float]) -> float:
    return float(np.mean([each for each in covers(posterior, truth).values() if each is not None]))


def width(posterior: pb.Posterior, formula: str, table: pd.DataFrame, name: str) -> float:
    lower, upper = smf.ols(formula, table).fit(cov_type="HC3", use_t=True).conf_int().loc[name]
    row = posterior.summary().loc[name]
    return float((row["upper"] - row["lower"]) / (upper - lower))


def many_predictors(family: str, seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(50, 15)), columns=COLUMNS)
    eta = 2.5 + table @ pd.Series(SLOPES)
    table["y"] = {
        "gaussian": eta + rng.normal(size=50),
        "lognormal": np.exp(eta + rng.normal(size=50)),
        "gamma": rng.gamma(3, np.exp(eta) / 3),
        "negative_binomial": rng.negative_binomial(3, 3 / (3 + np.exp(eta))),
    }[family]
    formula, (name, truth) = f"y ~ {' + '.join(COLUMNS)}", NOISE[family]
    posterior = pb.fit(pb.Regression(formula, family=family), table, G, seed=seed, draws=DRAWS)
    found = {"noise": covers(posterior, {name: truth})[name], "slopes": share_covered(posterior, SLOPES)}
    found["noise over truth"] = float(np.median(posterior.draws[name]) / truth)
    if family == "gaussian":
        found["width"] = width(posterior, formula, table, "x0")
    return found | {"warned": has_warned(posterior)}


def linear_program(x: np.ndarray, y: np.ndarray | None = None) -> None:
    a = numpyro.sample("a", dist.Normal(0, 10))
    b = numpyro.sample("b", dist.Normal(0, 10).expand([x.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(a + x @ b, sigma), obs=y)


def many_predictors_in_a_program(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(50, 15))
    data = {"x": x, "y": 0.1 * x.sum(axis=1) + rng.normal(size=50)}
    posterior = pb.fit(linear_program, data, G, seed=seed, draws=DRAWS)
    slopes = share_covered(posterior, {f"b[{index}]": 0.1 for index in range(15)})
    return {
        "noise": covers(posterior, {"sigma": 1})["sigma"],
        "slopes": slopes,
        "warned": has_warned(posterior),
    }


def line_table(kind: str, rng: np.random.Generator) -> pd.DataFrame:
    """A table in which the mean of y is 1 + x."""
    if kind == "leverage":
        x = rng.lognormal(size=25)
        noise = x * rng.normal(size=25)
    elif kind == "plain":
        x, noise = rng.normal(size=(2, 25))
    elif kind == "skewed":
        x = rng.uniform(0, 4, 200)
        noise = (1 + x) * (rng.lognormal(-0.32, 0.8, 200) - 1)
    else:
        x = 1.0 * (np.arange(25) < int(kind))
        noise = (1 + 2 * x) * rng.normal(size=25)
    return pd.DataFrame({"x": x, "y": 1 + x + noise})


def line(kind: str, seed: int) -> dict:
    table = line_table(kind, np.random.default_rng(seed))
    posterior = pb.fit("y ~ x", table, G, seed=seed, draws=DRAWS)
    found = covers(posterior, {"Intercept": 1, "x": 1} | ({"sigma": 1} if kind == "plain" else {}))
    return found | {"width": width(posterior, "y ~ x", table, "x"), "warned": has_warned(posterior)}


def overdispersed(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200)
    table = pd.DataFrame({"x": x, "y": rng.negative_binomial(1, 1 / (1 + np.exp(1 + x / 2)))})
    posterior = pb.fit(pb.Regression("y ~ x", family="poisson"), table, G, seed=seed, draws=DRAWS)
    return covers(posterior, {"Intercept": 1, "x": 0.5}) | {"warned": has_warned(posterior)}


def tied_scores(arms: tuple[tuple[int, ...], ...], truth: dict[str, float], seed: int) -> dict:
    rng = np.random.default_rng(seed)
    y = np.concatenate([rng.choice([1.0, 2, 3, 4, 5], 200, p=np.divide(counts, 200)) for counts in arms])
    table = pd.DataFrame({"x": np.arange(400) // 200 * 1.0, "y": y})
    posterior = pb.fit("y ~ x", table, pb.Gibbs(pb.losses.Quantile(0.5)), seed=seed, draws=2 * DRAWS)
    row = posterior.summary().loc["x"]
    return covers(posterior, truth) | {"length": row["upper"] - row["lower"], "warned": has_warned(posterior)}


def hierarchy(g: np.ndarray, y: np.ndarray, is_centred: bool) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    sigma = numpyro.sample("sigma", dist.HalfNormal(3))
    if is_centred:
        means = numpyro.sample("means", dist.Normal(mu, tau).expand([30]))
    else:
        means = mu + tau * numpyro.sample("z", dist.Normal().expand([30]))
    numpyro.sample("y", dist.Normal(means[g], sigma), obs=y)


def both_forms(update: pb.Robust | pb.Gibbs, seed: int) -> dict:
    rng, g = np.random.default_rng(seed), np.arange(240) // 8
    data = {"g": g, "y": rng.normal(size=30)[g] + rng.normal(size=240)}
    centred, other = (
        pb.fit(hierarchy, data | {"is_centred": each}, update, seed=seed, draws=2 * DRAWS)
        for each in (True, False)
    )
    ratio = float(other.draws["tau"].mean() / centred.draws["tau"].mean())
    return covers(other, {"mu": 0, "tau": 1, "sigma": 1}) | {"tau, non-centred over centred": ratio}


def imputing(x: np.ndarray, y: np.ndarray) -> None:
    a, b, mean = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("a", "b", "mean"))
    sigma, sd = (numpyro.sample(name, dist.HalfNormal(3)) for name in ("sigma", "sd"))
    missing = numpyro.sample("missing", dist.Normal().expand([30]).mask(False))
    whole = jnp.concatenate([missing, x])
    numpyro.sample("x", dist.Normal(mean, sd), obs=whole)
    numpyro.sample("y", dist.Normal(a + b * whole, sigma), obs=y)


def imputed(is_uneven: bool, seed: int) -> dict:
    x, noise = np.random.default_rng(seed).normal(size=(2, 150))
    y = 1 + 0.75 * x + noise * (np.sqrt(0.2 + 0.8 * x**2) if is_uneven else 1)
    posterior = pb.fit(imputing, {"x": x[30:], "y": y}, G, seed=seed, draws=DRAWS)
    return covers(posterior, {"a": 1, "b": 0.75}) | {
        "imputed values": share_covered(posterior, {f"missing[{row}]": x[row] for row in range(30)}),
        "their sd": float(posterior.draws["missing"].std(axis=0).mean()),
    }


QUIET = {"warned": (0, 0.03)}
BOTH = {"Intercept": (0.91, 1), "x": (0.91, 1)}
WIDE = {"noise": (0.9, 1), "slopes": (0.92, 0.98)}

SETTINGS = [
    *(
        Setting(f"15 predictors for 50 {family} rows, G", partial(many_predictors, family), WIDE | QUIET)
        for family in NOISE
    ),
    Setting("15 predictors for 50 Normal rows, NumPyro, G", many_predictors_in_a_program, WIDE | QUIET),
    Setting(
        "25 plain rows, G", partial(line, "plain"), BOTH | QUIET | {"sigma": (0.9, 1), "width": (0, 1.15)}
    ),
    Setting("25 rows, lognormal x, noise sd = x, G", partial(line, "leverage"), QUIET | {"x": (0.86, 1)}),
    *(
        Setting(
            f"25 rows, {count} of them in a level with thrice the noise, G",
            partial(line, count),
            BOTH | QUIET,
        )
        for count in "23"
    ),
    Setting(
        "200 rows, lognormal noise of sd 0.8, G", partial(line, "skewed"), BOTH | QUIET | {"width": (0, 1.15)}
    ),
    Setting("200 negative-binomial counts under poisson, G", overdispersed, BOTH | QUIET),
    Setting(
        "the median of scores 1 to 5 in two arms of 200",
        partial(tied_scores, ((20, 40, 80, 40, 20), (10, 25, 60, 70, 35)), {"Intercept": 3, "x": 1}),
        BOTH | QUIET,
        count=200,
    ),
    Setting(
        "30 groups of 8, centred and not, Robust()",
        partial(both_forms, pb.Robust()),
        {"tau, non-centred over centred": (0.98, 1.02)},
        count=20,
    ),
    *(
        Setting(
            f"30 of 150 predictors imputed, {noise} noise, G",
            partial(imputed, noise == "uneven"),
            {"b": (0.9, 1), "imputed values": (0.9, 1), "their sd": (0.7, 0.9)},
            count=60,
        )
        for noise in ("even", "uneven")
    ),
]
