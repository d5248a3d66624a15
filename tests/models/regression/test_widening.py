"""Default priors resist outliers, and hold back no estimate."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import line, quiet_fit, warnings_ignored
from scipy import stats

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._models.regression.widening import widen_priors

CALIBRATED = pb.Gibbs(pb.losses.Log())


def test_outliers_barely_move_the_default_priors_of_a_robust_fit():
    def scales(table):
        priors = quiet_fit("Reaction ~ Days", table, pb.Robust(), draws=40).info["priors"]
        return np.array(
            [float(priors[name].split(", ")[-1].split(")")[0]) for name in ("Intercept", "Days", "sigma")]
        )

    sleep = pb.datasets.load("sleepstudy")
    spoilt = sleep.assign(Reaction=sleep.Reaction * np.where(sleep.index.isin([9, 48, 87, 129, 168]), 10, 1))
    np.testing.assert_allclose(scales(spoilt), scales(sleep), rtol=0.2)


def costs(n=200):
    """Mostly small, with an sd many times their MAD, and far larger in the tenth of the rows where x is 1."""
    rng = np.random.default_rng(3)
    x = 1.0 * (np.arange(n) % 10 == 0)
    return pd.DataFrame({"x": x, "y": np.exp(3 * x + 2 * rng.normal(size=n)) * (rng.random(n) < 0.8)})


def assert_not_held_back(posterior, table):
    fit = sm.OLS(table.y, sm.add_constant(table.x)).fit(cov_type="HC3")
    assert fit.bse["x"] > 10 * stats.median_abs_deviation(table.y, scale="normal")
    assert abs(posterior.draws["x"].mean() - fit.params["x"]) < 0.25 * fit.bse["x"]


@pytest.mark.parametrize("update", [pb.Bayes(), CALIBRATED], ids=repr)
def test_default_priors_do_not_hold_back_a_mean_of_skewed_data(update, tmp_path):
    posterior = quiet_fit("y ~ x", costs(), update)
    assert_not_held_back(posterior, costs())
    assert float(posterior.info["priors"]["x"].split(", ")[-1][:-1]) > 3 * posterior.draws["x"].std()

    posterior.save(tmp_path / "fit.nc")
    pb.load(tmp_path / "fit.nc", data=costs())._result.rows.fitted("A test")  # It refuses priors that differ.


def test_added_rows_widen_the_priors_that_they_outgrow():
    first, more = line(100).assign(x=lambda t: 1.0 * (t.index % 10 == 0)), costs(100)
    with warnings_ignored():
        posterior = quiet_fit("y ~ x", first, CALIBRATED).update(more, seed=0)
    assert_not_held_back(posterior, pd.concat([first, more], ignore_index=True))


@pytest.mark.quick
def test_masked_rows_do_not_widen_the_priors():
    table = line()
    table.loc[:4, "y"] = 1e4
    with float64():
        problem = bind("y ~ x", Rows(table), Record())
    masked = problem.with_frequency(1.0 * (table.index.to_numpy() > 4))
    before, whole, without = (
        variant.origin.anchors["priors"]["scales"]["x"]
        for variant in (problem, widen_priors(problem, "mean"), widen_priors(masked, "mean"))
    )
    assert without == before < whole / 20


def test_default_priors_do_not_hold_back_a_high_quantile():
    update = pb.Gibbs(pb.losses.Quantile(0.8))
    flat = quiet_fit(pb.Regression("y ~ x", priors="flat"), costs(), update).draws["x"]
    assert abs(quiet_fit("y ~ x", costs(), update).draws["x"].mean() - flat.mean()) < 0.25 * flat.std()


def test_the_prior_on_sigma_does_not_inflate_it_when_nearly_all_responses_are_equal():
    table = line().assign(y=lambda t: 1.0 * (t.index < 2))
    scale = np.sqrt(sm.OLS(table.y, sm.add_constant(table.x)).fit().scale)
    assert quiet_fit("y ~ x", table).draws["sigma"].mean() == pytest.approx(scale, rel=0.015)
