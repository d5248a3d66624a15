"""Bad input is named, in the user's terms, before anything compiles."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from oracles import line

import postbayes as pb
from postbayes import losses

TABLE = line(23)
ONES, ROWS, PAIRS = [1.0] * 23, list(range(23)), [row // 2 for row in range(23)]
DAYS = [f"{1 + row % 12:02}/{1 + row // 12:02}/2024" for row in range(23)]
COUNTS = pb.Regression("y ~ x", family="poisson")


def spoilt(column, value):
    table = TABLE.assign(y=np.arange(23.0) % 5)
    table.loc[14, column] = value
    return table


def gathered(**columns):
    """Fit with each side column named, and with one value in row 14 of any that is given as (values, value)."""
    table = TABLE.copy()
    for name, given in columns.items():
        values, odd = given if isinstance(given, tuple) else (given, given[14])
        table[name[0]] = [*values[:14], odd, *values[15:]]
    return pb.fit("y ~ x", table, **{name: name[0] for name in columns})


def regression(x, y=None):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential()) * x), obs=y)


def subsampled(y):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", 100, subsample_size=10) as chosen:
        numpyro.sample("y", dist.Normal(mu), obs=chosen * 1.0)


def mixture(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Bernoulli(0.5).expand([3]))), obs=y)


def with_param(y):
    numpyro.sample("y", dist.Normal(numpyro.param("w", 0.0)), obs=y)


def priors(**given):
    return pb.Regression("y ~ x", priors=given)


DATA_ERRORS = {
    '"size"': lambda: pb.fit("y ~ size", TABLE),
    r'"x".*14': lambda: pb.fit("y ~ x", spoilt("x", np.nan)),
    r'"y".*14': lambda: pb.fit("y ~ x", spoilt("y", np.inf)),
    "no rows": lambda: pb.fit("y ~ x", TABLE[:0]),
    "No rows are left": lambda: pb.fit("y ~ x", TABLE.assign(x=np.nan), dropna=True),
    r'whole counts.*"y".*2.5 in row 14': lambda: pb.fit(COUNTS, spoilt("y", 2.5)),
    r'"y".*-1 in row 14': lambda: pb.fit(COUNTS, spoilt("y", -1)),
    r'positive values.*"y"': lambda: pb.fit(pb.Regression("y ~ x", family="gamma"), TABLE),
    r'0 and 1.*"y"': lambda: pb.fit(pb.Regression("y ~ x", family="bernoulli"), spoilt("y", 1)),
    'family="bernoulli"': lambda: pb.fit("y ~ x", TABLE.assign(y=["no", "yes"] * 11 + ["no"])),
    '"y" is 5 in every row': lambda: pb.fit("y ~ x", TABLE.assign(y=5)),
    '"dose"': lambda: pb.fit("y ~ x + dose", TABLE.assign(dose=5)),
    "frequency.*1.5 in row 0": lambda: pb.fit("y ~ x", TABLE, frequency=[1.5] * 23),
    "frequency.*23 rows": lambda: pb.fit("y ~ x", TABLE, frequency=[1, 2]),
    '"school"': lambda: pb.fit("y ~ x", TABLE, cluster="school"),
    "cluster is missing.*row 1": lambda: pb.fit("y ~ x", TABLE, cluster=[0, None] + [1] * 21),
    'weights column "w" needs finite.*-2 in row 14': lambda: gathered(weights=(ONES, -2.0)),
    'weights column "w" needs finite.*inf in row 14': lambda: gathered(weights=(ONES, np.inf)),
    'weights column "w" needs finite.*heavy in row 14': lambda: gathered(weights=(ONES, "heavy")),
    'weights column "w" is missing.*row 14': lambda: gathered(weights=(ONES, None)),
    'weights column "w" is 0 in every row': lambda: gathered(weights=[0] * 23),
    'strata column "s" is missing.*row 14': lambda: gathered(strata=(PAIRS, None)),
    'time column "t" has 3 in row 3 and again in row 14. A series': lambda: gathered(time=(ROWS, 3)),
    '"t" has 15 in row 14 and again in row 15, both for 7 of cluster column "c"': lambda: gathered(
        time=(ROWS, 15), cluster=PAIRS
    ),
    'time column "t" needs finite times.*inf in row 14': lambda: gathered(time=(ROWS, np.inf)),
    'time column "t" looks numeric.*later in row 14': lambda: gathered(time=(ROWS, "later")),
    '"t" has "wave 0" in row 0, which is neither': lambda: gathered(time=[f"wave {row}" for row in ROWS]),
    '"t" has "soon" in row 14, which is not a date': lambda: gathered(time=(DAYS, "soon")),
    '"t" has "02/01/2024" in row 1, which could be 02 January 2024 or 01 Feb': lambda: gathered(time=DAYS),
    'cluster column "c" is a in every row': lambda: gathered(cluster=["a"] * 23),
    'cluster column "c" must hold one value': lambda: gathered(cluster=[[row] for row in ROWS]),
    "cluster is missing.*row 22": lambda: pb.fit("y ~ x", TABLE, cluster=["a", "b"] * 11 + [np.nan]),
    "cluster must.*two columns, but no more": lambda: pb.fit("y ~ x", TABLE, cluster=["x", "a", "b"]),
    'strata names "X".*Did you mean "x"': lambda: pb.fit("y ~ x", TABLE, strata="X"),
    'time names "day".*reset_index': lambda: pb.fit("y ~ x", TABLE.rename_axis("day"), time="day"),
    r"weights must.*23 rows.*\(22,\)": lambda: pb.fit("y ~ x", TABLE, weights=ONES[1:]),
    "The index of time does not match": lambda: pb.fit("y ~ x", TABLE, time=pd.Series(ROWS, range(1, 24))),
    'weights column "w" is missing.*row 22': lambda: pb.fit(
        "y ~ x", pl.DataFrame({**TABLE.to_dict("list"), "w": [1] * 22 + [None]}), weights="w"
    ),
    "Hinge needs": lambda: pb.fit("y ~ x", TABLE, pb.Gibbs(losses.Hinge())),
    r'"y".*y\[1\].*missing': lambda: pb.fit(regression, {"x": np.ones(2), "y": [1, np.nan]}),
    r'"y".*not whole': lambda: pb.fit(regression, {"x": np.ones(2), "y": [1, 2.5]}),
    '"x", which has missing': lambda: pb.fit(regression, {"x": [1, np.nan], "y": [1, 2]}),
    '"y" has no rows': lambda: pb.fit(regression, {"x": np.ones(0), "y": np.ones(0)}),
    "counted several times": lambda: pb.fit(regression, {"x": np.ones((3, 1)), "y": np.ones(3)}),
    "arguments.*'z'": lambda: pb.fit(regression, {"x": [1], "y": [1], "z": 1}),
}

MODEL_ERRORS = {
    "rate must be a number above 0, not -1": lambda: pb.Power(-1),
    "rate.*nan": lambda: pb.Gibbs(losses.Log(), rate=float("nan")),
    "rate.*'auto'": lambda: pb.Power("auto"),
    "power": lambda: losses.Beta(-0.1),
    "unit": lambda: losses.Gamma(unit=0),
    "level": lambda: losses.Quantile(90),
    "brackets": lambda: pb.Gibbs(losses.Beta),
    r"Robust\(\)": lambda: pb.fit("y ~ x", TABLE, pb.Robust),
    "number as the rate": lambda: pb.Gibbs(losses.Custom(print, per_row=False)),
    'Did you mean "poisson"': lambda: pb.Regression("y ~ x", family="poison"),
    'no link "logit"': lambda: pb.Regression("y ~ x", link="logit"),
    'Did you mean "sigma"': lambda: pb.fit(priors(sgima=dist.HalfNormal()), TABLE),
    '"sigma" is positive': lambda: pb.fit(priors(sigma=dist.Normal()), TABLE),
    "NumPyro distribution": lambda: pb.fit(priors(x=3), TABLE),
    "2 coefficients": lambda: pb.fit(
        pb.Regression("y ~ x", priors=pb.NormalInverseGamma([0] * 3, 1, 1, 1)), TABLE
    ),
    "cbind": lambda: pb.fit(pb.Regression("y ~ x", family="binomial"), spoilt("y", 1)),
    "draws": lambda: pb.fit("y ~ x", TABLE, draws=0),
    "seed": lambda: pb.fit("y ~ x", TABLE, seed=1.5),
    'Did you mean "nuts"': lambda: pb.fit("y ~ x", TABLE, engine="NUTS"),
    'cluster names "g" twice': lambda: pb.fit("y ~ x", TABLE, cluster=["g", "g"]),
    'cluster names "g" and so does time': lambda: pb.fit("y ~ x", TABLE, cluster="g", time="g"),
    'time names "y", which is the response': lambda: pb.fit("y ~ x", TABLE, time="y"),
    "two columns, but no more, and it has 3": lambda: pb.fit("y ~ x", TABLE, cluster=[ROWS, PAIRS, ONES]),
    "strata does not go with time": lambda: gathered(strata=PAIRS, time=ROWS),
    "With time=, give cluster= one column": lambda: pb.fit("y ~ x", TABLE, cluster=["a", "b"], time="t"),
    "frequency makes copies": lambda: gathered(frequency=ONES, time=ROWS),
    "cannot honour weights.*Calibrated": lambda: pb.fit("y ~ x", TABLE, pb.Bayes(), weights=ONES),
    "The order is": lambda: pb.fit(TABLE, "y ~ x"),
    'Did you mean "draws"': lambda: pb.compare("y ~ x", TABLE, draw=10),
    'plate "rows"': lambda: pb.fit(subsampled, {"y": 0}),
    '"z" is a discrete.*Mixture': lambda: pb.fit(mixture, {"y": np.ones(3)}),
    '"w" is a numpyro.param': lambda: pb.fit(with_param, {"y": 1.0}),
    "each of the 23 rows": lambda: pb.fit(
        "y ~ x", TABLE, pb.Gibbs(losses.Custom(lambda p, d: p["x"] * d["x"][:5]))
    ),
}


@pytest.mark.parametrize(
    ("kind", "words"),
    [*((pb.DataError, each) for each in DATA_ERRORS), *((pb.ModelError, each) for each in MODEL_ERRORS)],
)
def test_bad_input_is_named_before_anything_compiles(kind, words, compilations):
    with pytest.raises(kind, match=words):
        (DATA_ERRORS | MODEL_ERRORS)[words]()
    assert not compilations
