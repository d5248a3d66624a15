"""Robust() tells gross errors from the long tail of clean rows."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.formula.api as smf
from oracles import quiet_fit
from robust_fits import assert_least_squares, discounted, table_with

import postbayes as pb
from postbayes._objective.robust.tails import upper_cut


@pytest.mark.quick
@pytest.mark.parametrize(("name", "settings"), [("normal", ()), ("exponential", ()), ("lognormal", (0, 1))])
def test_clean_tails_are_seldom_cut_and_far_lumps_always(name, settings):
    cut_clean = 0
    for seed in range(100):
        values = getattr(np.random.default_rng(seed), name)(*settings, size=200)
        cut_clean += values.max() > upper_cut(values, 200)
        values[:10] += 40 * values.std()
        assert values[10:].max() < upper_cut(values, 200) < values[:10].min()
    assert cut_clean <= 6  # A rate of 2% gives more in one run of 250.


@pytest.mark.parametrize("noise", ["exponential", "uneven"])
@pytest.mark.parametrize("errors", [0, 1, 10])
def test_gross_errors_are_told_from_a_long_tail(noise, errors):
    table = table_with(noise)
    table.loc[: errors - 1, "y"] += 30

    posterior = pb.fit("y ~ x", table, pb.Robust(), seed=0)

    assert posterior.info["reading"] == "mean"
    assert (discounted(posterior), len(posterior.weights), posterior.info["rows"]) == (
        list(range(errors)),
        200,
        200,
    )
    assert_least_squares(posterior, "y ~ x", table.iloc[errors:], sd_share=0.15)
    assert pb.check(posterior).ok
    assert pb.check(quiet_fit("y ~ x", table)).advice == (
        pb.Robust() if errors else pb.Gibbs(pb.losses.Log())
    )


def test_a_value_beyond_the_tail_has_no_influence():
    table = table_with("exponential")
    row = table["x"].abs().idxmin()

    curve = pb.influence(pb.fit("y ~ x", table, pb.Robust(), seed=0), [4, 1000], row=row)["Intercept"]

    assert curve[4] == pytest.approx(3 / 200, rel=0.2)
    assert abs(curve[1000]) < 0.2 * curve[4]


def line_program(x, y):
    a, b = (numpyro.sample(name, dist.Normal(0, 30)) for name in ("Intercept", "x"))
    numpyro.sample("y", dist.Normal(a + b * x, numpyro.sample("s", dist.InverseGamma(1, 1))), obs=y)


def test_a_program_is_read_as_a_formula_is():
    table = table_with("exponential")
    table.loc[:9, "y"] += 30
    data = {name: table[name].to_numpy() for name in table}

    posterior = pb.fit(line_program, data, pb.Robust(), seed=0)

    assert discounted(posterior) == list(range(10))
    assert_least_squares(posterior, "y ~ x", table.iloc[10:], sd_share=0.15)
    assert discounted(posterior.update({name: column[10:] for name, column in data.items()})) == list(
        range(10)
    )


def test_frequencies_are_read_as_the_expanded_table():
    table = table_with("exponential").assign(copies=np.arange(200) % 2 + 1)
    table.loc[:9, "y"] += 30

    posterior = pb.fit("y ~ x", table, pb.Robust(), frequency="copies", seed=0)

    assert discounted(posterior) == list(range(10))
    assert_least_squares(
        posterior, "y ~ x", table.loc[table.index[10:].repeat(table["copies"][10:])], sd_share=0.15
    )


def test_skewed_noise_does_not_bias_a_model_with_groups():
    table = table_with("exponential").assign(g=np.arange(200) % 20)
    table["y"] += np.random.default_rng(0).normal(0, 0.3, 20)[table["g"]]
    peer = smf.mixedlm("y ~ x", table.iloc[10:], groups="g").fit()
    table.loc[:9, "y"] += 30

    posterior = quiet_fit("y ~ x + (1|g)", table, pb.Robust())

    assert discounted(posterior) == list(range(10))
    assert abs(posterior.draws["Intercept"].mean() - peer.params["Intercept"]) < 0.2 * peer.bse["Intercept"]
