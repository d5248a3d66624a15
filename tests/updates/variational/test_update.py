"""`Variational` on formulas: real tables, minibatches, rates, refusals and saved fits."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import assert_moments, line
from scipy import optimize, special, stats

import postbayes as pb
from postbayes import losses
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._models import minibatches
from postbayes._models.kinds import bind
from postbayes._objective.task import prepare
from postbayes._objective.values import log_priors, named_values
from postbayes._updates.variational import priors
from postbayes.divergences import Alpha, Renyi, ReverseKL, Wasserstein

FULL = pb.Variational(guide="full-rank")
COUNTED = line().assign(copies=[1, 3] * 100)


def task_of(model, rows):
    run = Run(1, "auto", np.random.default_rng(0), Progress(False), Record())
    with float64():
        return prepare(bind(model, Rows(rows), run.record), losses.Log(), run)


def least_squares(x, y, names):
    """Each coefficient's estimate and standard error."""
    x = np.column_stack([np.ones(len(y)), x])
    estimate, (squares,), *_ = np.linalg.lstsq(x, y)
    errors = np.sqrt(squares / (len(y) - x.shape[1]) * np.diag(np.linalg.inv(x.T @ x)))
    return dict(zip(["Intercept", *names], zip(estimate, errors, strict=True), strict=True))


def test_defaults_converge_on_an_unscaled_table():
    homes = pb.datasets.load("boston")
    x = homes.drop(columns="medv")

    posterior = pb.fit("medv ~ .", homes, pb.Variational(), seed=0)

    assert_moments(posterior, least_squares(x, homes["medv"], x), sd_share=0.05)
    assert all(each["verdict"] == "pass" for each in posterior.info["quality"].values())


def test_a_divergence_that_takes_no_correlations_gives_no_interval_that_they_would_widen():
    rows = line().eval("near = x + 0.1 * sin(40 * y)")

    posterior = pb.fit("y ~ x + near", rows, pb.Variational(divergence=Wasserstein()), draws=200, seed=0)

    assert posterior.info["guide"] == "mean-field"
    assert {"x", "near"} <= set(posterior.info["no_interval"])


def test_group_effects_agree_with_lme4():
    posterior = pb.fit("Reaction ~ Days + (1|Subject)", pb.datasets.load("sleepstudy"), FULL, seed=0)

    # lme4's estimates and standard errors. Its intercept's ignores the doubt in the group sd.
    assert_moments(posterior, {"Days": (10.467, 0.804), "Intercept": (251.405, 9.747)}, mean_in_sds=0.2)


def test_minibatches_reach_the_answer_of_all_rows():
    rows = line().assign(copies=100)

    posterior = pb.fit("y ~ x", rows, pb.Variational(guide="full-rank", batch=16), frequency="copies", seed=0)

    assert posterior.info["search"]["batch"] == 16
    assert_moments(posterior, least_squares(np.tile(rows["x"], 100), np.tile(rows["y"], 100), ["x"]))


def test_frequencies_equal_the_expanded_table():
    expanded = COUNTED.loc[COUNTED.index.repeat(COUNTED["copies"])]

    counted = pb.fit("y ~ x", COUNTED, FULL, frequency="copies", seed=0)

    assert_moments(counted, least_squares(expanded["x"], expanded["y"], ["x"]), sd_share=0.05)
    batches = minibatches.Minibatches.of(counted._result.rows.fitted("test").task.problem, 16)
    plain = minibatches.Minibatches(16, 400, np.ones(400), None)
    (some, weights), (same, plain_weights) = (
        each.draw(5, np.random.default_rng(0)) for each in (batches, plain)
    )
    np.testing.assert_array_equal(some, expanded.index.to_numpy()[same])
    np.testing.assert_array_equal(weights, plain_weights)


def test_a_batch_is_cut_from_offsets_trials_and_group_terms_alike():
    rows = line(60).assign(g=list("abc") * 20, wins=np.arange(60) % 4, n=np.arange(60) + 3)
    model = pb.Regression("wins | trials(n) ~ x + offset(y) + (0 + x|g)", family="binomial")
    whole, chosen = task_of(model, rows).objective, np.array([7, 7, 41, 0])

    @compiled
    def both(objective, theta):
        return objective.losses(theta), objective.replace(
            model=minibatches.take_rows(objective.model, chosen)
        ).losses(theta)

    every, some = both(whole, np.linspace(-1, 1, whole.model.size))

    np.testing.assert_allclose(some, every[chosen])


def test_a_robust_loss_takes_the_trace_rate_and_discounts_outliers():
    rows = line()
    rows.loc[:19, "y"] += 15

    def beta_loss(point):
        density = stats.norm.pdf(rows["y"], point[0] + point[1] * rows["x"], point[2])
        return np.sum((2 * np.pi * point[2] ** 2) ** -0.125 / 1.25**1.5 - density**0.25 / 0.25)

    best = optimize.minimize(beta_loss, [1, 2, 1]).x
    errors = [error for _, error in least_squares(rows["x"][20:], rows["y"][20:], ["x"]).values()]

    posterior = pb.fit("y ~ x", rows, pb.Variational(losses.Beta(), guide="full-rank"), seed=0)

    assert "trace rate" in posterior.info["calibration"]
    assert_moments(posterior, {"Intercept": (best[0], errors[0]), "x": (best[1], errors[1])}, sd_share=0.2)
    assert posterior.weights.index[posterior.weights < 0.1].tolist() == list(range(20))


def test_a_loss_with_kinks():
    y = np.random.default_rng(0).exponential(size=200)

    def objective(point):  # The mean of |y - theta| / 2 over a Normal theta is known.
        z, sd = (y - point[0]) / np.exp(point[1]), np.exp(point[1])
        return sd * np.sum(z * special.erf(z / 2**0.5) + (2 / np.pi) ** 0.5 * np.exp(-(z**2) / 2)) - point[1]

    best = optimize.minimize(objective, [1, -2]).x
    model = pb.Regression("y ~ 1", priors="flat")
    posterior = pb.fit(model, {"y": y}, pb.Variational(losses.Quantile(0.5), rate=2), seed=0)

    assert_moments(posterior, {"Intercept": (best[0], np.exp(best[1]))}, sd_share=0.05)


def test_a_formulas_prior_is_normalised_although_its_coordinates_are_coupled():
    """Alpha and Beta need the constant, which a formula's log density leaves out."""
    given = {"Intercept": dist.Normal(1, 0.3), "x": dist.Normal(2, 0.4), "sigma": dist.Gamma(20.0, 20.0)}
    task = task_of(pb.Regression("y ~ x", priors=given), line().eval("x = x + 1"))

    with float64():
        prior = priors.prior_for(task, Alpha(0.8))
        drawn, mean = (named_values(task.problem, each) for each in (prior.draws, prior.mean[None]))
        log_density = log_priors(task.problem.model, prior.mean[None])[0] - prior.log_mass

    np.testing.assert_allclose([each.mean() for each in drawn.values()], [1, 2, 1], rtol=0.01)
    np.testing.assert_allclose([each.std() for each in drawn.values()], [0.3, 0.4, 20**-0.5], rtol=0.03)
    sigma = mean["sigma"][0]
    assert np.log(sigma) == pytest.approx(special.digamma(20) - np.log(20), abs=1e-5)
    coefficients = stats.multivariate_normal(
        cov=prior.moments.factor[:2, :2] @ prior.moments.factor[:2, :2].T
    )
    assert log_density == pytest.approx(
        coefficients.logpdf([0, 0]) + np.log(sigma * stats.gamma.pdf(sigma, 20, scale=1 / 20)), abs=1e-4
    )


def test_a_saved_fit_keeps_its_update_and_its_checks(tmp_path):
    update = pb.Variational(divergence=Renyi(1), rate=0.7, guide="full-rank")
    posterior, again = (pb.fit("y ~ x", COUNTED, update, frequency="copies", seed=0) for _ in range(2))
    np.testing.assert_array_equal(posterior.draws["x"], again.draws["x"])

    posterior.save(tmp_path / "fit.nc", data=True)
    loaded = pb.load(tmp_path / "fit.nc")

    assert loaded.info["update"] == "Variational(divergence=Renyi(1.0), rate=0.7, guide='full-rank')"
    assert loaded._result.source.update == update
    assert loaded.info["quality"]["optimisation"]["verdict"] == "pass"


def test_a_search_that_is_cut_short_says_so():
    with pytest.warns(pb.FitWarning, match="had not settled"):
        pb.fit("y ~ x", COUNTED, pb.Variational(guide="full-rank", steps=1), frequency="copies", seed=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss": Renyi(0.5)}, "The loss comes first"),
        ({"divergence": losses.Beta()}, "That is a loss"),
        ({"divergence": ReverseKL}, "Add the brackets"),
        ({"guide": "fullrank"}, 'Did you mean "full-rank"'),
        ({"rank": 2}, "low-rank"),
        ({"batch": 0.5}, "whole number"),
        ({"rate": -1}, "above 0"),
        ({"rate": pb.rates.Sandwich()}, "gives a matrix"),
        ({"loss": losses.Beta(), "predictive": True}, "Use the log loss"),
        ({"loss": losses.Custom(sum, per_row=False)}, "Give a number"),
    ],
)
@pytest.mark.quick
def test_settings_that_make_no_sense_are_refused(options, words):
    with pytest.raises(pb.ModelError, match=words):
        pb.Variational(**options)


def cauchy(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Cauchy(0, 1)), 1), obs=y)


def funnel(y):
    m = numpyro.sample("m", dist.Normal(0, numpyro.sample("s", dist.HalfNormal(1))))
    numpyro.sample("y", dist.Normal(m, 1), obs=y)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (cauchy, {"divergence": ReverseKL()}, "no finite variance"),
        (cauchy, {"batch": 2}, "batch needs a formula"),
        (funnel, {"divergence": Alpha(0.5)}, '"m" and "s" are neither|"s" and "m" are neither'),
        (pb.Regression("y ~ x", priors="flat"), {"divergence": Alpha(0.5)}, "needs a proper prior"),
        ("y ~ x", {"divergence": Wasserstein(), "guide": "full-rank"}, 'only for guide="mean-field"'),
        ("y ~ x", {"guide": "low-rank", "rank": 9}, "more than the 3 parameters"),
    ],
)
def test_combinations_that_cannot_be_computed_are_refused(model, options, words):
    data = {"y": np.arange(4.0)} if callable(model) else line()
    with pytest.raises(pb.ModelError, match=words):
        pb.fit(model, data, pb.Variational(**options))
