"""Helpers that compare draws with answers found without postbayes."""

import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd

import postbayes as pb


def assert_moments(posterior, expected, *, mean_in_sds=0.1, sd_share=0.1):
    """Each named scalar has this (mean, sd). With 2000 effective draws, the defaults are over 4 Monte Carlo errors."""
    summary = posterior.summary()
    for name, (mean, sd) in expected.items():
        assert abs(summary.loc[name, "mean"] - mean) < mean_in_sds * sd, (name, summary.loc[name], mean, sd)
        assert abs(summary.loc[name, "sd"] / sd - 1) < sd_share, (name, summary.loc[name], mean, sd)


def grid_moments(log_density, **axes):
    """Each coordinate's (mean, sd) by quadrature of an unnormalised density on an even grid."""
    mesh = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    mass = log_density(*mesh.values())
    mass = np.exp(mass - mass.max())
    means = {name: np.average(each, weights=mass) for name, each in mesh.items()}
    return {
        name: (mean, np.average((mesh[name] - mean) ** 2, weights=mass) ** 0.5)
        for name, mean in means.items()
    }


@contextmanager
def warnings_ignored():
    """For fits whose warnings are expected, and are not what the test is about."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.FitWarning)
        yield


def quiet_fit(*args, **options):
    """A seeded fit whose warnings are left in its info."""
    with warnings_ignored():
        return pb.fit(*args, **{"seed": 0, **options})


def line(n=200, seed=0):
    """y = 1 + 2x + standard Normal noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + rng.normal(size=n)})


def gathered(seed=0):
    """`line()` as 20 firms over 10 years in shuffled order, with a day, a stratum and a weight for each row."""
    rng = np.random.default_rng([seed, 1])
    firm, year = np.divmod(rng.permutation(200), 10)
    table = line(seed=seed).assign(firm=firm, year=2000 + year, day=rng.permutation(200), region=firm % 4)
    return table.assign(y=table["y"] + rng.normal(size=20)[firm], w=rng.uniform(1, 4, 200))
