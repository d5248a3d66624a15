"""Awkward data, refusals, and what the rest of the library does with a martingale fit."""

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes.predictives import Copula, Parametric, Quantile, Urn

RNG = np.random.default_rng(0)
NORMAL, TABLE = RNG.normal(size=200), line(40).assign(g=list("abcd") * 10, yes=lambda t: t["y"] > 1)


def fit(model, data, rule=None, **options):
    return pb.fit(model, data, pb.Martingale(rule or Copula()), **{"draws": 100, "seed": 0, **options})


@pytest.mark.parametrize("rule", [Copula(), Quantile()], ids=repr)
@pytest.mark.parametrize("model", [None, "y ~ x"])
def test_order_and_frequencies_change_nothing(rule, model):
    table, copies = TABLE[["x", "y"] if model else ["y"]], np.arange(40) % 3
    long = table.loc[table.index.repeat(copies)].sort_values("y")
    counted, written = (
        quiet_fit(model, data, pb.Martingale(rule), draws=50, frequency=frequency)
        for data, frequency in [(table, copies), (long, None)]
    )

    for name, draws in counted.draws.items():
        np.testing.assert_array_equal(draws, written.draws[name])
    assert counted.info["rows"] == len(long)


def test_the_sorted_galaxies_give_their_own_cdf(galaxies):
    assert (np.diff(galaxies) >= 0).all()
    assert fit(None, galaxies).curve("cdf", 21).mean().item() == pytest.approx(
        np.mean(galaxies <= 21), abs=0.05
    )


@pytest.mark.parametrize("seed", range(3))
def test_units_change_nothing_else(seed):
    rng = np.random.default_rng(seed)
    y, shift, scale = rng.gamma(2, size=30), rng.normal() * 1e4, 10.0 ** rng.integers(-3, 4)
    first, second = fit(None, y, Copula(0.9)), fit(None, shift + scale * y, Copula(0.9))

    np.testing.assert_allclose((second.draws["mean"] - shift) / scale, first.draws["mean"], atol=1e-5)
    np.testing.assert_allclose(
        scale * second.curve("density", shift + scale), first.curve("density", 1), rtol=1e-5
    )


def test_rounded_values_give_the_density_behind_them():
    posterior = fit(None, np.round(NORMAL * 3) / 3, draws=500)

    assert posterior.info["rho"] < 0.9
    assert any("rounding" in each for each in posterior.info["notes"])
    np.testing.assert_allclose(
        np.exp(posterior.log_score([0, 1 / 6, 1])), stats.norm.pdf([0, 1 / 6, 1]), rtol=0.2
    )


def test_normal_data_do_not_collapse_the_intervals():
    posterior = fit(None, stats.norm.ppf((np.arange(100) + 0.5) / 100), draws=1000)

    assert posterior.draws["mean"].std() > 100**-0.5
    assert posterior.draws["sd"].std() > 0.9 * 200**-0.5
    with pytest.warns(pb.FitWarning, match="too narrow"):
        fit(None, NORMAL[:30], Copula(0.2))


@pytest.mark.parametrize(
    ("y", "cause"),
    [(np.arange(60) % 4, "takes only 4 values"), (np.maximum(NORMAL[:60], 0), r'"y" is 0 in \d+ of 60 rows')],
)
def test_discrete_values_and_point_masses_are_named(y, cause):
    with pytest.warns(pb.FitWarning, match=cause):
        assert not pb.check(fit(None, y, draws=10)).ok


def test_the_urn_says_that_a_constant_has_no_spread():
    with pytest.warns(pb.FitWarning, match="constant"):
        np.testing.assert_allclose(fit(None, np.full(20, 3.0), Urn()).draws["mean"], 3)


@pytest.mark.parametrize(
    ("model", "data", "rule", "message"),
    [
        (None, {"a": NORMAL, "b": np.ones(200)}, Copula(), '"b" is constant'),
        (None, np.ones(9), Quantile(), '"y" is constant'),
        ("y ~ x + c", TABLE.assign(c=2.0), Copula(), '"c" is'),
        ("y ~ x + c", TABLE.assign(c=2 * TABLE["x"]), Quantile(), "collinear"),
        ("y ~ x", TABLE.assign(y=TABLE["x"]), Quantile(), "exactly"),
        (None, [1.0, 2.0], Copula(), "at least 5 rows"),
        (None, [1, 2, 3, 4, np.nan], Copula(), "dropna=True"),
        (None, np.r_[np.arange(999), 1e9], Copula(), "32 sds from its mean"),
        (None, np.arange(10_001), Copula(), "at most 10,000 rows"),
        (None, RNG.normal(size=(3000, 4)), Copula(), "at most 2,500 rows of 4 columns"),
        ("yes ~ x", pd.concat([TABLE] * 26), Copula(), "at most 1,000 rows to classify"),
        ("g ~ x", TABLE, Copula(), "classifies only two"),
        ("yes ~ x", TABLE, Quantile(), "continuous response"),
        ("y ~ x + (1|g)", TABLE, Copula(), "no group terms"),
        (pb.Regression("y ~ x", family="student"), TABLE, Copula(), "no family"),
        (None, NORMAL, Copula([0.8, 0.9]), "rho has 2 numbers"),
        (None, NORMAL, Copula(rho_x=0.8), "there are none"),
        (lambda: None, {}, Copula(), "a model of its own"),
    ],
)
def test_refusals_name_the_cause(model, data, rule, message, compilations):
    with pytest.raises((pb.DataError, pb.ModelError), match=message):
        fit(model, data, rule)
    assert not compilations


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.Martingale(Copula), "brackets"),
        (lambda: pb.Martingale(losses.Quantile(0.5)), "loss="),
        (lambda: pb.Martingale(Parametric(), losses.Squared()), "Urn"),
        (lambda: pb.Martingale(horizon=0), "whole number"),
        (lambda: Copula(1), "below 0.9999"),
        (lambda: fit(None, NORMAL, cluster=np.arange(200) // 2), "cluster"),
        (lambda: fit(None, NORMAL, engine="nuts"), "Martingale takes none"),
        (lambda: fit(None, NORMAL[:9]).curve("quantile", 90), "between 0 and 1"),
        (lambda: fit(None, NORMAL[:9]).curve("cdf", "a"), "finite number"),
        (lambda: fit(None, NORMAL[:9]).curve("cdf", given={"x": 1}), "has none"),
        (lambda: fit("y ~ x", TABLE).curve("cdf"), "given="),
        (lambda: fit(None, TABLE[["x", "y"]], Urn()).curve("cdf", [0]), "Say which"),
    ],
)
@pytest.mark.quick
def test_bad_settings(make, message):
    with pytest.raises(pb.ModelError, match=message):
        make()


@pytest.mark.parametrize(
    ("model", "data", "rule", "asked"),
    [
        (None, TABLE["y"], Copula(), {}),
        (None, TABLE["y"], Urn(), {}),
        (None, TABLE[["x", "y"]], Copula(0.8), {"at": {"y": None}}),
        ("y ~ x + g", TABLE, Copula(0.8, rho_x=0.7, orders=2), {"given": {"x": 1, "g": "b"}}),
        ("yes ~ x", TABLE, Copula(), {"given": TABLE[:1]}),
        ("y ~ g", TABLE, Quantile(), {"given": {"g": "b"}}),
    ],
    ids=["density", "urn", "joint", "regression", "classifier", "quantiles"],
)
def test_a_loaded_fit_gives_the_same_answers_and_plots(model, data, rule, asked, tmp_path, monkeypatch):
    monkeypatch.setattr("postbayes._updates.martingale.copula._MIN_CLOUD_POINTS", 512)
    posterior = quiet_fit(model, data, pb.Martingale(rule), draws=40)
    posterior.save(tmp_path / "fit.nc", data=True)
    loaded = pb.load(tmp_path / "fit.nc")

    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    pd.testing.assert_frame_equal(loaded.curve("quantile", **asked), posterior.curve("quantile", **asked))
    np.testing.assert_array_equal(loaded.sample_predictive(data[:2]), posterior.sample_predictive(data[:2]))
    np.testing.assert_equal(loaded.minimiser(losses.Squared()), posterior.minimiser(losses.Squared()))
    assert loaded._result.source.update == pb.Martingale(rule)
    assert all(axes.collections for axes in loaded.plot("fit").axes)


def test_the_report_and_compare(tmp_path):
    comparison = pb.compare(
        None, NORMAL[:30], {"copula": pb.Martingale(), "urn": pb.Martingale(Urn())}, draws=100, seed=0
    )
    comparison.report(tmp_path / "report.html")

    assert "Plot of copula: density" in (tmp_path / "report.html").read_text()
