"""Tables and assertions that the tests of `Robust()` share."""

import numpy as np
import statsmodels.formula.api as smf
from oracles import assert_moments, line, quiet_fit

import postbayes as pb

NOISES = {
    "normal": lambda rng, x: rng.normal(size=x.size),
    "exponential": lambda rng, x: rng.exponential(size=x.size) - 1,
    "uneven": lambda rng, x: rng.normal(0, np.sqrt(0.2 + 0.8 * x**2)),
}


def table_with(noise, rows=200, seed=0):
    table = line(rows, seed)
    return table.assign(y=1 + 2 * table["x"] + NOISES[noise](np.random.default_rng(seed + 100), table["x"]))


def robust(model, data, **options):
    return quiet_fit(model, data, pb.Robust(), **options)


def discounted(posterior):
    return list(posterior.weights.index[posterior.weights < 0.1])


def warned(posterior, words):
    return any(words in warning for warning in posterior.info["warnings"])


def assert_least_squares(posterior, formula, clean, **tolerances):
    peer = smf.ols(formula, clean).fit(cov_type="HC3")
    assert_moments(
        posterior, {name: (peer.params[name], peer.bse[name]) for name in peer.params.index}, **tolerances
    )
