"""BayesBag, against its closed form for a Normal mean."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import assert_moments, line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes._data.units import Units

Y = 1 + 2 * np.random.default_rng(0).normal(size=30)


def normal_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(-1, 0.5)), 1), obs=y)


def closed_form(units, size, rows_each=1):
    """The bagged mean and sd, from the means of the independent units."""
    variance = 1 / (4 + size * rows_each)
    share = size * rows_each * variance
    return {"mu": (share * units.mean() - (1 - share), np.sqrt(variance + share**2 * units.var() / size))}


def bagged(update, **options):
    return pb.fit(normal_mean, {"y": Y}, update, seed=0, **options)


@pytest.mark.parametrize("size", [None, 12])
def test_normal_mean_matches_the_closed_form(size):
    posterior = bagged(pb.Bagged(bags=60, size=size))
    assert_moments(posterior, closed_form(Y, size or 30), mean_in_sds=0.06, sd_share=0.2)
    assert posterior.draws["mu"].shape == (4000,)
    assert list(posterior.summary()) == ["mean", "sd", "lower", "upper"]
    if size is None:
        between = (30 / 34) ** 2 * Y.var() / 30
        assert abs(posterior.info["mismatch"]["mu"] - (1 - 2 / 34 / (1 / 34 + between))) < 0.15
        assert posterior.info["quality"]["R-hat within bags"]["verdict"] == "pass"


def test_clusters_are_drawn_whole_and_nothing_is_compiled_again(compilations):
    order = np.argsort(np.argsort(Y))
    quiet_fit(normal_mean, {"y": Y}, pb.Bagged(bags=2), cluster=order // 3)
    compilations.clear()
    posterior = bagged(pb.Bagged(bags=60), cluster=order // 3)
    assert not compilations
    # The bags alone would give about the Normal interval on the clusters' variance, which is a sixth shorter.
    means = np.sort(Y).reshape(10, 3).mean(axis=1)
    lower, upper = np.quantile(posterior.draws["mu"], [0.025, 0.975])
    assert upper - lower == pytest.approx(2 * stats.t.ppf(0.975, 9) * 30 / 34 * stats.sem(means), rel=0.06)
    assert posterior.draws["mu"].mean() == pytest.approx(closed_form(means, 10, 3)["mu"][0], abs=0.03)


def test_bayes_takes_weights_in_bags():
    weights = np.where(Y > 1, 4.0, 1.0) / np.where(Y > 1, 4.0, 1.0).mean()
    mean = np.average(Y, weights=weights)

    posterior = bagged(pb.Bagged(bags=30), weights=7 * weights)

    assert posterior.draws["mu"].mean() == pytest.approx((30 * mean - 4) / 34, abs=0.04)
    assert posterior.draws["mu"].std() > np.linalg.norm(weights * (Y - mean)) / 34


@pytest.mark.parametrize("size", [None, 7, 100])
def test_bags_are_balanced_multinomials_of_the_expanded_table(size):
    frequency = np.array([3.0, 0, 1, 5, 1])
    dealt = np.array(list(Units.of(frequency).balanced_resamples(3000, size, np.random.default_rng(0))))
    size, share = size or 10, frequency / 10
    assert (dealt.sum(axis=1) == size).all()
    np.testing.assert_allclose(dealt.mean(axis=0), size * share)
    np.testing.assert_allclose(dealt.var(axis=0), size * share * (1 - share), rtol=0.12)


def test_halves_repeat_no_row_and_vary_as_resamples_do():
    dealt = np.array(list(Units.of(np.ones(30)).halves(4001, np.random.default_rng(0))))
    assert dealt.shape == (4001, 30)
    assert dealt.max() == 1
    assert np.var(dealt @ Y / 15) == pytest.approx(Y.var(ddof=1) / 30, rel=0.12)


def test_it_wraps_an_update_with_no_model():
    posterior = pb.fit(None, Y, pb.Bagged(pb.Bootstrap(losses.Squared()), bags=200), seed=0)
    variance = Y.var() * 29 / 30 / 31 + Y.var() / 30
    assert_moments(posterior, {"mean": (Y.mean(), variance**0.5)}, mean_in_sds=0.05, sd_share=0.08)


def test_a_parameter_that_some_bags_leave_to_the_prior_is_named():
    table = line(60)
    table = table.assign(x=1.0 * (table.index == 0), y=table["y"] - 2 * table["x"])
    with pytest.warns(pb.FitWarning, match='few rows that determine "x", as'):
        pb.fit("y ~ x", table, pb.Bagged(bags=20), draws=400, seed=0)


def test_failures_and_warnings_of_the_bags_are_counted():
    @dataclass(frozen=True)
    class Fussy(pb.Bayes):
        def _run(self, problem, run):
            if problem.frequency[0] > 1:
                raise pb.FitError("The first row is repeated.")
            if not problem.frequency[1]:
                run.record.warn(f"The second row is absent from {np.count_nonzero(problem.frequency)} rows.")
            return super()._run(problem, run)

    with pytest.warns(pb.FitWarning) as caught:
        posterior = bagged(pb.Bagged(Fussy(), bags=30), draws=999)
    failure, absence = (str(warning.message) for warning in caught)
    assert failure.startswith(f"{30 - posterior.info['bags']} of 30 bags could not be fitted")
    assert "bags: The second row is absent" in absence
    assert posterior.draws["mu"].shape == (999,)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pb.Bagged(pb.Robust), "brackets"),
        (lambda: pb.Bagged(pb.Bagged()), "another update"),
        (lambda: pb.Bagged(bags=1), "2 or more"),
        (lambda: pb.Bagged(size=0.5), "whole number"),
        (lambda: pb.Bagged(pb.Gibbs(losses.Custom(sum, per_row=False), 1)), "one total"),
        (
            lambda: pb.fit("y ~ x", {"x": Y**2, "y": Y}, pb.Bagged(pb.Martingale(pb.predictives.Copula()))),
            "typical row",
        ),
        (lambda: bagged(pb.Bagged(), draws=50), "fewer bags"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(pb.ModelError, match=words):
        call()
