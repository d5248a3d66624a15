"""Bootstraps with no model, against the Dirichlet distribution's closed forms."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_moments
from scipy import optimize, stats

import postbayes as pb
from postbayes import losses
from postbayes._updates.bootstrap import bare, dirichlet

Y = np.random.default_rng(0).gamma(2.0, size=40)
WEIGHTS = np.random.default_rng(1).exponential(size=(12, 40))


def fit(data, update, draws=20_000, **options):
    return pb.fit(None, data, update, draws=draws, seed=0, **options)


def assert_mean(posterior, mean, variance, name="mean"):
    """With 20,000 draws, these are 4 Monte Carlo errors."""
    assert_moments(posterior, {name: (mean, variance**0.5)}, mean_in_sds=0.03, sd_share=0.025)


@pytest.mark.quick
def test_galaxies_have_the_closed_form_moments():
    y = pb.datasets.load("galaxies").iloc[:, 0].to_numpy(float)
    y = y * 20.82817 / y.mean()  # In 1000 km/s, whatever the table's unit.
    posterior = fit(y, pb.Bootstrap(widen=False))
    assert_mean(posterior, 20.82817, 0.4978737**2)
    variance = posterior.draws["sd"] ** 2
    assert abs(variance.mean() - y.var() * 82 / 83) < 4 * variance.std() / np.sqrt(variance.size)


@pytest.mark.quick
def test_a_quantile_is_an_order_statistic_with_binomial_probability():
    drawn = fit(Y, pb.Bootstrap(losses.Quantile(0.8))).draws["quantile"]
    assert np.isin(drawn, Y).all()
    cdf = np.mean(drawn[:, None] <= np.sort(Y), axis=0)
    assert np.abs(cdf - stats.binom.cdf(np.arange(40), 39, 0.8)).max() < 0.012


def test_a_quantile_that_may_lie_beyond_the_rows_is_doubted():
    with pytest.warns(pb.FitWarning, match=r"about 0\.4 of 40 rows lie beyond the 0\.01 quantile"):
        posterior = fit(Y, pb.Bootstrap(losses.Quantile(0.01)), draws=200)
    assert list(posterior.info["no_interval"]) == ["quantile"]


def test_frequencies_act_as_copies():
    copies = np.arange(40) % 4
    expanded = np.repeat(Y, copies)
    assert_mean(
        fit(Y, pb.Bootstrap(), frequency=copies), expanded.mean(), expanded.var() / (expanded.size + 1)
    )


def test_clusters_share_one_weight():
    table = pd.DataFrame({"y": Y, "pair": np.arange(40) // 2})
    means = Y.reshape(20, 2).mean(axis=1)
    assert_mean(
        fit(table, pb.Bootstrap(losses.Squared(), widen=False), cluster="pair"), Y.mean(), means.var() / 21
    )


@pytest.mark.quick
@pytest.mark.parametrize("is_table", [True, False])
def test_dirichlet_process_has_the_closed_form_moments(is_table):
    base = np.array([3.0, 7.0]) if is_table else lambda rng, count: rng.normal(5, 2, count)
    mean = (10 * 5 + Y.sum()) / 50
    mixture = (10 * (25 + 4) + np.sum(Y**2)) / 50 - mean**2
    posterior = fit(Y, pb.Bootstrap(losses.Squared(), concentration=10, base=base), draws=8000)
    assert_moments(posterior, {"mean": (mean, np.sqrt(mixture / 51))}, mean_in_sds=0.06, sd_share=0.035)


def test_each_column_is_named_and_all_share_the_weights():
    posterior = fit(pd.DataFrame({"a": Y, "b": 3 - 2 * Y}), pb.Bootstrap(), draws=100)
    assert list(posterior.summary().index) == ["mean[a]", "mean[b]", "sd[a]", "sd[b]"]
    np.testing.assert_allclose(posterior.draws["mean"][:, 1], 3 - 2 * posterior.draws["mean"][:, 0])
    np.testing.assert_allclose(posterior.draws["sd"][:, 1], 2 * posterior.draws["sd"][:, 0])


def test_a_large_offset_does_not_cancel_the_sd():
    near, far = (fit(Y + shift, pb.Bootstrap(), draws=50).draws["sd"] for shift in (0, 1e9))
    np.testing.assert_allclose(far, near, rtol=1e-5)


def test_a_statistic_sees_labels_and_gives_named_parts():
    def gap(data, weights):
        y, arms = data["y"].to_numpy(), data["arm"].to_numpy()
        means = [np.average(y, weights=weights * (arms == arm)) for arm in "ab"]
        return {"gap": means[1] - means[0], "means": means}

    posterior = fit(pd.DataFrame({"y": Y, "arm": ["a", "b"] * 20}), pb.Bootstrap(statistic=gap), draws=1500)
    a, b = Y[::2], Y[1::2]
    assert posterior.draws["means"].shape == (1500, 2)
    assert_moments(posterior, {"gap": (b.mean() - a.mean(), np.sqrt((a.var() + b.var()) / 21))})


def test_failed_draws_are_counted_and_replaced():
    def partial(data, weights):
        return np.nan if weights[0] > stats.beta.ppf(0.8, 1, 39) else weights @ data

    with pytest.warns(pb.FitWarning, match="draws failed and were replaced"):
        posterior = fit(Y, pb.Bootstrap(statistic=partial), draws=800)
    assert np.isfinite(posterior.draws["partial"]).sum() == 800
    assert abs(posterior.info["failed_draws"] - 200) < 4 * np.sqrt(800 * 0.2) / 0.8
    assert "fail" in pb.check(posterior).table.set_index("check").loc["failed draws", "verdict"]
    with pytest.raises(pb.FitError, match="bootstrap draws failed"):
        fit(Y, pb.Bootstrap(statistic=lambda data, weights: 1 if np.ptp(weights) == 0 else np.nan))


def test_huber_under_given_weights_matches_scipy():
    def huber(location, weights):
        return weights @ np.clip((Y - location) / 0.7, -1.345, 1.345)

    expected = [optimize.brentq(huber, 0, 9, args=(weights,)) for weights in WEIGHTS]
    draws = bare.minimise(losses.Huber(unit=0.7), Y, WEIGHTS, ["y"])
    np.testing.assert_allclose(draws["location"], expected, atol=1e-3)


def test_a_robust_loss_resists_outliers_and_says_which():
    y = np.r_[stats.norm.ppf((np.arange(36) + 0.5) / 36), np.full(4, 30)]
    posterior = fit(y, pb.Bootstrap(losses.Huber()), draws=500)
    assert 0 < posterior.draws["location"].mean() < 0.3  # The mean is 3.
    assert posterior.weights.index[posterior.weights < 0.1].tolist() == [36, 37, 38, 39]


def test_draws_do_not_depend_on_the_number_of_workers(monkeypatch):
    together = fit(Y, pb.Bootstrap(), draws=1500).draws["mean"]
    monkeypatch.setattr(
        dirichlet, "in_threads", lambda work, items, **_: [work(item) for item in items[::-1]][::-1]
    )
    np.testing.assert_array_equal(fit(Y, pb.Bootstrap(), draws=1500).draws["mean"], together)


def test_sorting_changes_nothing_and_ties_and_constants_are_named():
    assert_mean(fit(np.sort(Y), pb.Bootstrap()), Y.mean(), Y.var() / 41)
    with pytest.warns(pb.FitWarning, match='"quantile" came out the same.*tied'):
        fit(np.r_[np.zeros(95), 1:6], pb.Bootstrap(losses.Quantile(0.5)), draws=200)
    with pytest.warns(pb.FitWarning, match=r'"mean\[b\]" and "sd\[b\]" came out the same.*constant'):
        fit({"a": Y, "b": np.full(40, 0.1)}, pb.Bootstrap(), draws=200)
    with pytest.raises(pb.DataError, match='"y" is 2 in every row'):
        fit(np.full(40, 2.0), pb.Bootstrap(losses.Huber()))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pb.Bootstrap(losses.Log), pb.ModelError, "brackets"),
        (lambda: pb.Bootstrap(np.mean), pb.ModelError, "statistic="),
        (lambda: pb.Bootstrap(losses.Custom(sum, per_row=False)), pb.ModelError, "one total"),
        (lambda: pb.Bootstrap(losses.Huber(), statistic=np.dot), pb.ModelError, "no loss"),
        (lambda: pb.Bootstrap(penalty=-1), pb.ModelError, "penalty"),
        (lambda: pb.Bootstrap(concentration=2), pb.ModelError, "both base"),
        (lambda: pb.Bootstrap(restarts=1.5), pb.ModelError, "whole number"),
        (lambda: fit(Y, pb.Bootstrap(penalty=1)), pb.ModelError, "no prior"),
        (lambda: fit(Y, pb.Bootstrap(), engine="nuts"), pb.ModelError, "Bootstrap takes none"),
        (lambda: fit(Y, pb.Bootstrap(losses.Hinge())), pb.ModelError, "needs a model"),
        (
            lambda: fit(Y, pb.Bootstrap(statistic=lambda data: 0)),
            pb.ModelError,
            r"statistic\(data, weights\)",
        ),
        (lambda: fit(Y, pb.Bootstrap(), cluster=np.zeros(40)), pb.DataError, "One cluster"),
        (lambda: fit(Y, pb.Bootstrap(concentration=1, base=[np.nan])), pb.DataError, "pseudo-rows"),
        (lambda: pb.fit("y ~ 1", {"y": Y}, pb.Bootstrap(statistic=np.dot)), pb.ModelError, "needs no model"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
