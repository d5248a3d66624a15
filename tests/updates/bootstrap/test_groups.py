"""`Bootstrap` and `Bagged` with group terms, against dense likelihoods and the closed forms of balanced tables."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import optimize, special, stats

import postbayes as pb
from postbayes import losses
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._models.mixed.model import Mixed
from postbayes._objective.task import prepare
from postbayes._updates.bootstrap.group_bags import GroupBags, resampled_units
from postbayes._updates.bootstrap.mixed import _Minimiser, _weak_posterior

SLEEP = pb.datasets.load("sleepstudy").sort_values(["Subject", "Days"])
REACTIONS = SLEEP["Reaction"].to_numpy().reshape(18, 10)
SLOPES = np.polyfit(np.arange(10), REACTIONS.T, 1)[0]
INTERCEPTS_ONLY = "Reaction ~ Days + (1|Subject)"


def half_width(posterior, name):
    return np.ptp(np.quantile(posterior.draws[name], [0.025, 0.975])) / 2


def assert_effects_are_conditional(posterior):
    """Given its own draw of the rest, each subject's effect is Normal about its shrunk mean residual."""
    draws = {name: values.reshape(len(values), -1) for name, values in posterior.draws.items()}
    residuals = REACTIONS.mean(axis=1) - draws["Intercept"] - 4.5 * draws["Days"]
    precision = 10 / draws["sigma"] ** 2 + draws["sd(Intercept|Subject)"] ** -2
    white = (draws["Intercept|Subject"] - 10 * residuals / draws["sigma"] ** 2 / precision) * precision**0.5
    assert np.abs(white.mean(axis=0)).max() < 4 / len(white) ** 0.5
    assert white.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_each_draw_minimises_the_weighted_marginal_loss(family):
    """The oracle integrates on a grid. The prior of x would move it far, if it were used."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(8), np.arange(3, 11))
    x = rng.normal(size=g.size)
    eta = 1 + 0.5 * x + 0.7 * rng.normal(size=8)[g]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else eta + rng.normal(size=g.size)
    scales = ["sd(Intercept|g)", *["sigma"] * (family == "gaussian")]
    priors = {"x": dist.Normal(3.0, 0.1), **dict.fromkeys(scales, dist.HalfNormal(2.0))}
    weights, grid = 8 * rng.dirichlet(np.ones(8), 3), np.linspace(-6, 6, 241)

    def objective(theta, weights):
        sd, *sigma = np.exp(theta[2:])
        eta = theta[0] + theta[1] * x + sd * grid[:, None]
        rows = stats.norm.logpdf(y, eta, *sigma) if sigma else y * eta - np.exp(eta)
        groups = special.logsumexp(rows @ np.eye(8)[g] - grid[:, None] ** 2 / 2, axis=0)
        return -weights @ groups + np.sum(np.exp(2 * theta[2:]) / 8 - theta[2:])

    with float64():
        model = pb.Regression("y ~ x + (1|g)", family=family, priors=priors)
        problem = bind(model, Rows(pd.DataFrame({"y": y, "x": x, "g": g})), Record())
        ordinary = _weak_posterior(prepare(problem, losses.Log(), Run.quiet(100)))
        found = ordinary.marginal.model.coordinates.named(_Minimiser.of(ordinary)(weights, rng))

    found = np.column_stack([found["Intercept"], found["x"], *(np.log(found[name]) for name in scales)])
    for theta, own in zip(found, weights, strict=True):
        best = optimize.minimize(objective, np.zeros(theta.size), args=(own,))
        assert objective(theta, own) - best.fun < 0.05**2 / 2


@pytest.fixture(scope="module")
def bootstrapped():
    return pb.fit(INTERCEPTS_ONLY, SLEEP, pb.Bootstrap(), draws=1000, seed=0)


def test_a_missing_slope_gets_students_interval_on_the_subjects_own_slopes(bootstrapped):
    assert half_width(bootstrapped, "Days") == pytest.approx(
        stats.t.ppf(0.975, 17) * stats.sem(SLOPES), rel=0.02
    )
    assert bootstrapped.draws["Days"].mean() == pytest.approx(SLOPES.mean(), abs=0.2)
    assert bootstrapped.info["df"]["Days"] == 17
    assert set(bootstrapped.info["priors"]) == {"sigma", "sd(Intercept|Subject)"}
    assert_effects_are_conditional(bootstrapped)


def test_an_sd_of_few_groups_gets_the_interval_of_the_analysis_of_variance(bootstrapped):
    """The subjects' means have the variance sd² + σ² / 10, with 17 degrees of freedom."""
    total = np.sqrt(bootstrapped.draws["sd(Intercept|Subject)"] ** 2 + bootstrapped.draws["sigma"] ** 2 / 10)
    exact = REACTIONS.mean(axis=1).std(ddof=1) * np.sqrt(17 / stats.chi2.ppf([0.975, 0.025], 17))
    np.testing.assert_allclose(np.quantile(total, [0.025, 0.975]), exact, rtol=0.08)


def test_plain_draws_by_cluster_are_the_bayesian_bootstrap_of_the_clusters_slopes():
    trios = np.repeat(np.arange(6), 30)
    plain = pb.fit(INTERCEPTS_ONLY, SLEEP, pb.Bootstrap(widen=False), cluster=trios, draws=1000, seed=0)
    assert plain.draws["Days"].std() == pytest.approx(
        SLOPES.reshape(6, 3).mean(axis=1).std() / 7**0.5, rel=0.08
    )
    assert {"Days", "sd(Intercept|Subject)"} <= set(plain.info["no_interval"])


def test_the_draws_do_not_depend_on_the_executor_and_are_saved(bootstrapped, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        again = pb.fit(INTERCEPTS_ONLY, SLEEP, pb.Bootstrap(), draws=1000, seed=0, executor=executor)
    again.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(pb.load(tmp_path / "fit.nc").summary(), bootstrapped.summary())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "update", "words"),
    [
        ("y ~ x + (1|g)", pb.Bootstrap(losses.Huber()), "only the log loss"),
        ("y ~ x + (1|g)", pb.Bootstrap(penalty=1), "no penalty"),
        ("y ~ x + (1|g)", pb.Bootstrap(restarts=2), "no restarts"),
        ("y ~ x + (1|g)", pb.Bootstrap(concentration=1, base=line(3)), "no concentration"),
        ("y ~ x + (1|g) + (1|day)", pb.Bootstrap(), "crossed factors"),
        (pb.Regression("day ~ x + (1|site/g)", family="poisson"), pb.Bootstrap(), "one factor of other rows"),
    ],
)
def test_what_bootstrap_cannot_honour_is_refused(model, update, words):
    rows = np.arange(60)
    with pytest.raises(pb.ModelError, match=words):
        pb.fit(model, line(60).assign(g=rows // 5, site=rows // 15, day=rows % 5), update)


def test_bootstrap_refuses_collinear_columns():
    with pytest.raises(pb.FitError, match='do not determine "Days" and "again"'):
        quiet_fit(f"{INTERCEPTS_ONLY} + again", SLEEP.assign(again=SLEEP["Days"]), pb.Bootstrap())


def test_a_group_that_is_drawn_twice_is_two_groups():
    table = line(12).assign(g=list("aabbbccdddee"), site=list("uuuuuvvvvvvv"), day=list("xy") * 6)
    resamples = [np.repeat([2.0, 0.0], [5, 7]), np.repeat([0.0, 2.0], [5, 7])]
    with float64():
        problem = bind("y ~ x + (1|site) + (1|g) + (1|day)", Rows(table), Record())
        cluster = resampled_units(problem, Record())[0].codes
        bag = Mixed.of(GroupBags.of(problem, cluster, resamples).bag(resamples[0]))

    assert cluster.tolist() == [0] * 5 + [1] * 7
    assert bag.weights.tolist() == [1] * 10 + [0] * 4
    sizes = {factor.name: sorted(np.bincount(factor.codes, bag.weights)) for factor in bag.factors}
    assert sizes == {"site": [5, 5], "g": [0, 0, 2, 2, 3, 3], "day": [4, 6]}


def test_bags_keep_the_sds_and_allow_for_a_missing_slope():
    """Against the analysis of variance. Bayes' own interval for the slope is half as wide."""
    posterior = quiet_fit(INTERCEPTS_ONLY, SLEEP, pb.Bagged(bags=12), draws=1200)

    residuals = REACTIONS - REACTIONS.mean(axis=1, keepdims=True) - SLOPES.mean() * (np.arange(10) - 4.5)
    within = np.sum(residuals**2) / 161
    between = REACTIONS.mean(axis=1).var(ddof=1) - within / 10
    assert np.median(posterior.draws["sigma"]) == pytest.approx(within**0.5, rel=0.05)
    assert np.median(posterior.draws["sd(Intercept|Subject)"]) == pytest.approx(between**0.5, rel=0.08)
    assert 0.93 < half_width(posterior, "Days") / (stats.t.ppf(0.975, 17) * stats.sem(SLOPES)) < 1.4
    assert_effects_are_conditional(posterior)


@pytest.mark.usefixtures("optimised")
def test_bags_of_another_update_keep_small_groups_sd_and_their_effects():
    """Against the analysis of variance. Resampling rows would add about half of σ² to the groups' variance."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(60), 2)
    y = rng.normal(size=60)[g] + rng.normal(size=120)
    means, within = y.reshape(60, 2).mean(axis=1), y.reshape(60, 2).var(axis=1, ddof=1).mean()
    between = means.var(ddof=1) - within / 2

    posterior = quiet_fit("y ~ 1 + (1|g)", {"y": y, "g": g}, pb.Bagged(pb.Variational(), bags=4), draws=600)

    assert posterior.draws["sd(Intercept|g)"].mean() == pytest.approx(between**0.5, rel=0.1)
    assert posterior.draws["sigma"].mean() == pytest.approx(within**0.5, rel=0.06)
    effects = between / means.var(ddof=1) * (means - y.mean())
    np.testing.assert_allclose(posterior.draws["Intercept|g"].mean(axis=0), effects, atol=0.2)
