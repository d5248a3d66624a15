"""A1: the numbers against closed forms and other software, and the advice that follows from them."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import line, quiet_fit
from scipy import stats
from unsampled_fits import unsampled_fit

import postbayes as pb
from postbayes._checks.information import measure_ratios
from postbayes._checks.model import diagnose
from postbayes._checks.ordinary import fit_ordinary
from postbayes._checks.predictive import check_dispersion
from postbayes._engines.runtime.compiling import float64
from postbayes._objective.leave_out import leave_one_out

CALIBRATED = pb.Calibrated()
BREAKS = pb.Regression("breaks ~ wool + tension", family="poisson")


def rows_of(result):
    return result.table.set_index("check")


def ratios_of(posterior):
    with float64():
        fit = fit_ordinary(posterior._result.rows.fitted("test"))
        ratios = measure_ratios(fit.task.problem, fit.estimate)
    return pd.Series(ratios.values, ratios.names)


def with_noise(noise):
    table = line()
    return table.assign(y=1 + 2 * table["x"] + noise(np.random.default_rng(3), table["x"]))


def contaminated():
    table = line()
    table.loc[:9, "y"] += 8
    return table


@pytest.mark.quick
def test_a_right_model_passes():
    result = pb.check(quiet_fit("y ~ x", line()))

    assert (result.ok, result.outliers, result.advice) == (True, [], None)
    assert list(result.table) == ["assumption", "check", "value", "verdict", "advice"]
    assert "Poisson" in rows_of(result).loc["dispersion", "advice"]


def test_overdispersed_counts_give_the_known_numbers_and_lead_to_calibration():
    # Standard errors from statsmodels' Poisson GLM: HC0 over the model's own.
    expected = {"Intercept": 2.5672, "wool[T.B]": 2.0229, "tension[T.M]": 2.1398, "tension[T.H]": 1.9532}
    table = pb.datasets.load("warpbreaks")
    posterior = quiet_fit(BREAKS, table)

    result = pb.check(posterior)

    assert ratios_of(posterior).to_dict() == pytest.approx(expected, abs=1e-3)
    assert rows_of(result).loc["dispersion", "value"] == pytest.approx(4.2615219)
    assert rows_of(result).loc["outlying rows", "verdict"] == "warn"
    assert '2.6 times too narrow for "Intercept"' in repr(result)
    assert result.advice == CALIBRATED
    assert pb.check(quiet_fit(BREAKS, table, result.advice)).ok
    tempered = pb.check(quiet_fit(BREAKS, table, pb.Power(0.1)))
    assert tempered.table.query("assumption == 'A1' and verdict == 'warn'").empty


@pytest.mark.parametrize(("spread", "verdict"), [(0.0, "pass"), (0.6, "warn")])
def test_binomial_counts_have_pearsons_dispersion(spread, verdict):
    rng = np.random.default_rng(0)
    x, n = rng.normal(size=60), rng.integers(2, 30, 60)
    hits = rng.binomial(n, stats.logistic.cdf(rng.normal(x - 1, spread)))
    peer = sm.GLM(np.c_[hits, n - hits], sm.add_constant(x), sm.families.Binomial()).fit()
    model = pb.Regression("hits | trials(n) ~ x", family="binomial")

    with float64():
        fit = fit_ordinary(unsampled_fit(model, {"x": x, "n": n, "hits": hits}))
        finding = check_dispersion(fit.task.problem, fit.theta, fit.estimate)

    assert finding.value == pytest.approx(peer.pearson_chi2 / peer.df_resid)
    assert finding.verdict == verdict


@pytest.mark.parametrize("mean", [0.3, 0.5, 1.0])
@pytest.mark.parametrize("copies", [500, 10**7])
def test_a_table_of_poisson_frequencies_has_the_right_shape(mean, copies):
    table = pb.datasets.load("warpbreaks").assign(breaks=np.arange(54) % 9)
    frequency = np.ceil(copies * stats.poisson.pmf(table["breaks"], mean))

    with float64():
        task = unsampled_fit(BREAKS, table, frequency=frequency).task
        assert not diagnose(task, has_outlying=False).misses_mean


def test_tail_areas_are_those_of_the_studentised_residuals():
    table = line()
    table.loc[3, "y"] += 4
    studentised = (
        sm.OLS(table["y"], sm.add_constant(table["x"])).fit().get_influence().resid_studentized_external
    )

    with float64():
        fit = fit_ordinary(quiet_fit("y ~ x", table)._result.rows.fitted("test"))
        left_out = leave_one_out(fit.task, fit.objective, fit.theta, score=False, centre=False)

    np.testing.assert_allclose(
        stats.norm.isf(left_out.above), stats.norm.isf(stats.t.sf(studentised, 197)), atol=0.07
    )


def test_gross_outliers_are_listed_and_lead_to_the_robust_update():
    table = contaminated().rename(index="r{}".format)

    result = pb.check(quiet_fit("y ~ x", table))
    mended = pb.check(quiet_fit("y ~ x", table, result.advice))

    assert (result.ok, result.advice) == (False, pb.Robust())
    assert result.outliers == mended.outliers == [f"r{row}" for row in range(10)]
    assert (mended.ok, mended.advice) == (True, None)
    assert rows_of(mended).loc["outlying rows", "verdict"] == "note"
    assert pb.check(quiet_fit("y ~ x", table, CALIBRATED)).advice == pb.Robust()


def test_a_small_table_with_many_masked_outliers_is_no_pass():
    result = pb.check(quiet_fit("calls ~ year", pb.datasets.load("phones")))

    assert (result.ok, result.advice) == (False, pb.Robust())
    assert set(range(14, 21)) <= set(result.outliers)
    assert pb.check(quiet_fit("calls ~ year", pb.datasets.load("phones"), result.advice)).ok


def test_noise_that_grows_with_a_skewed_predictor_seldom_leads_to_the_robust_update():
    advised = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(size=24)  # As many rows as the phone calls, whose compiled programs then serve.
        advised += pb.check(quiet_fit("y ~ x", {"x": x, "y": 1 + x + rng.normal(0, x)})).advice == pb.Robust()
    assert advised <= 3


def test_outliers_that_mask_each_other_are_found():
    table = line()
    table.loc[:39, "x"], table.loc[:39, "y"] = 4 + table["x"][:40] / 10, table["y"][:40] / 3 - 1

    result = pb.check(quiet_fit("y ~ x", table))

    assert (result.outliers, result.advice) == (list(range(40)), pb.Robust())


@pytest.mark.parametrize(
    ("noise", "words", "beta_will_do"),
    [
        (lambda rng, x: rng.lognormal(size=len(x)), "skewed to the right", False),
        (lambda rng, x: -rng.lognormal(0, 0.7, len(x)), "skewed to the left", False),
        (lambda rng, x: rng.normal(0, np.exp(0.7 * x)), "heteroskedasticity", True),
        (lambda rng, x: rng.normal(0, 0.2 + x**2), "heteroskedasticity", True),
    ],
)
def test_clean_data_of_the_wrong_shape_never_lead_to_the_robust_update(noise, words, beta_will_do):
    table = with_noise(noise)

    updates = (pb.Bayes(), pb.Robust(), pb.Gibbs(pb.losses.Beta()))
    result, robust, beta = (pb.check(quiet_fit("y ~ x", table, update)) for update in updates)

    assert result.outliers
    assert words in " ".join(result.table["advice"])
    assert "log(y)" not in " ".join(result.table["advice"])  # These responses are not all positive.
    assert result.advice == CALIBRATED
    assert pb.check(quiet_fit("y ~ x", table, result.advice)).ok
    assert (robust.ok, robust.advice) == (True, None)
    assert (beta.ok, beta.advice) == ((True, None) if beta_will_do else (False, CALIBRATED))


def test_a_typing_error_is_an_outlier_even_among_uneven_noise():
    table = with_noise(lambda rng, x: rng.normal(0, np.exp(0.7 * x)))
    table.loc[5, "y"] = 900.0

    result = pb.check(quiet_fit("y ~ x", table))

    assert (result.outliers, result.advice) == ([5], pb.Robust())


def test_the_ratio_follows_the_clusters_that_bayes_ignores():
    cluster = np.arange(200) // 5
    table = with_noise(lambda rng, x: rng.normal(size=40)[cluster] + 0.5 * rng.normal(size=200))
    ols = sm.OLS(table["y"], sm.add_constant(table["x"]))
    clustered = ols.fit(cov_type="cluster", cov_kwds={"groups": cluster, "use_correction": False})
    posterior = quiet_fit("y ~ x", table, pb.Bayes(), cluster=cluster)

    expected = clustered.bse / ols.fit().bse * np.sqrt(200 / 198)
    np.testing.assert_allclose(ratios_of(posterior)[:2], expected, rtol=1e-5)
    result = pb.check(posterior)
    assert repr(result.advice) == "Calibrated()"
    assert pb.check(quiet_fit("y ~ x", table, result.advice, **result.design)).ok


def unit_noise(y, present):
    mu = numpyro.sample("mu", dist.Normal(0, 100))
    numpyro.sample("y", dist.Normal(mu, 1).mask(present), obs=y)


@pytest.mark.parametrize(("sd", "is_ok"), [(1.0, True), (2.0, False), (0.5, False)])
def test_the_ratio_is_the_sd_of_the_expanded_and_unmasked_rows(sd, is_ok):
    y, present = np.linspace(-4, 4, 41) * sd, np.arange(41) > 0
    frequency = np.round(200 * stats.norm.pdf(y / sd))
    y[0], frequency[0] = np.nan, 50
    posterior = quiet_fit(unit_noise, {"y": y, "present": present}, frequency=frequency)

    result = pb.check(posterior)

    expected = np.repeat(y[1:], frequency[1:].astype(int)).std()
    assert rows_of(result).loc["information ratio", "value"] == pytest.approx(expected)
    assert (result.ok, result.advice) == (is_ok, None if is_ok else CALIBRATED)


def test_a_loss_with_no_distribution_keeps_its_target():
    table = with_noise(lambda rng, x: rng.normal(0, np.exp(0.7 * x)))
    squared = pb.losses.Squared()

    assert pb.check(quiet_fit("y ~ x", table, pb.Gibbs(squared, 1.0))).advice == pb.Gibbs(squared)
    assert pb.check(quiet_fit("y ~ x", table, pb.Gibbs(squared))).ok


def test_a_model_that_is_only_a_prior_says_so():
    def prior():
        numpyro.sample("mu", dist.Normal(0, 10))

    loss = pb.losses.Custom(lambda params, data: (line()["y"].to_numpy() - params["mu"]) ** 2 / 2)

    table = pb.check(quiet_fit(prior, {}, pb.Gibbs(loss))).table

    assert table.query("assumption == 'A1'")["advice"].str.contains("only a prior").all()
    assert table.query("assumption == 'A2'")["verdict"].tolist() == ["pass"]


def test_a_model_that_gives_only_a_density_is_no_pass():
    def model(y):
        numpyro.factor("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100)), 1).log_prob(y))

    y = np.random.default_rng(0).normal(size=200)

    result = pb.check(quiet_fit(model, {"y": y}, factors={"y": "data"}))

    assert not result.ok
    assert result.table.query("verdict == 'warn'")["check"].tolist() == ["model unchecked"]
    assert "could not be checked, and that is no pass" in repr(result)
