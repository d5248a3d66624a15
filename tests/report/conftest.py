import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import postbayes as pb

HOSTILE = "<script>alert($1)</script>$"


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 1))
    numpyro.sample("y", dist.Normal(slope * x, sigma), obs=y)


@pytest.fixture(scope="session")
def hostile():
    """A column's name that is both markup and, to matplotlib, mathematics."""
    return HOSTILE


@pytest.fixture(scope="session")
def table():
    """A plane with Normal noise of sd 1, in which rows 3 and 40 are raised by 30."""
    rng = np.random.default_rng(0)
    x, group = rng.uniform(0, 10, 120), rng.choice(["_a", "$b$", "<i>c"], 120)
    y = 2 * x + 5 * (group == "$b$") + rng.normal(size=120)
    y[[3, 40]] += 30
    return pd.DataFrame({"y": y, HOSTILE: x, "group": group}, index=[f"<b>{row}" for row in range(120)])


@pytest.fixture(scope="session")
def comparison(table):
    return pb.compare(f"y ~ `{HOSTILE}` + group", table, seed=1)


@pytest.fixture(scope="session")
def robust(comparison):
    return comparison.posteriors["Robust"]


@pytest.fixture(scope="session")
def line_data():
    x = np.linspace(1, 10, 60)
    y = 2 * x + np.random.default_rng(1).normal(size=60)
    y[7] = 90.5
    return {"x": x, "y": y}


@pytest.fixture(scope="session")
def numpyro_fit(line_data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.FitWarning)
        return pb.fit(line, line_data, pb.Robust(), seed=1)


@pytest.fixture(scope="session")
def page(comparison, tmp_path_factory):
    """The text of the comparison's report."""
    path = tmp_path_factory.mktemp("report") / "report.html"
    comparison.report(path)
    return path.read_text("utf-8")
