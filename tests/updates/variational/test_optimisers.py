"""`Variational` against minimisers that are known in closed form, or measure by quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import assert_moments, quiet_fit
from scipy import optimize, stats

import postbayes as pb
from postbayes.divergences import KL, MMD, Alpha, Beta, Divergence, Gamma, Renyi, ReverseKL, Wasserstein

X = np.array([1.2, 0.4, 2.3, 1.9, 0.8, 1.5, 2.8, 1.1])
TIGHT = {"mean_in_sds": 0.07, "sd_share": 0.05}  # Over 4 Monte Carlo errors of 4000 independent draws.


def normal_mean(x, sd=1.0):
    numpyro.sample("x", dist.Normal(numpyro.sample("theta", dist.Normal(0, sd)), 1), obs=x)


def student_mean(x):
    numpyro.sample("x", dist.Normal(numpyro.sample("theta", dist.StudentT(5, -1, 0.7)), 1), obs=x)


def linear(x, y):
    numpyro.sample("y", dist.Normal(x @ numpyro.sample("b", dist.Normal(1, 50).expand([3])), 1), obs=y)


# Nelder-Mead on the exact objective. KL's and Wasserstein's equal their closed forms.
@pytest.mark.parametrize(
    ("divergence", "mean", "sd", "objective"),
    [
        (KL(), 1.333333, 0.333333, 11.670121),
        (ReverseKL(), 1.196249, 0.701628, 13.524468),
        (Renyi(0.5), 1.244462, 0.466358, 12.507589),
        (Renyi(2), 1.409336, 0.238591, 10.89363),
        (Alpha(0.5), 1.341187, 0.356926, 12.046013),
        (Beta(1.5), 1.434903, 0.283929, 10.790063),
        (Gamma(1.5), 1.339192, 0.286303, 11.332741),
        (Wasserstein(), 1.2, 0.2, 12.171508),
        (Gamma(1), 1.333333, 0.333333, 11.670121),
    ],
    ids=repr,
)
def test_a_normal_mean_under_each_divergence(divergence, mean, sd, objective):
    posterior = pb.fit(normal_mean, {"x": X}, pb.Variational(divergence=divergence), seed=0)

    assert posterior.info["objective"] == pytest.approx(objective, abs=1e-5)
    assert_moments(posterior, {"theta": (mean, sd)}, **TIGHT)


@pytest.mark.quick
def test_the_rate_weighs_the_loss_and_not_the_prior():
    posterior = pb.fit(normal_mean, {"x": X}, pb.Variational(rate=0.25), seed=0)

    assert_moments(posterior, {"theta": (X.sum() / 4 / 3, 3**-0.5)}, **TIGHT)


@pytest.mark.parametrize(("divergence", "shift"), [(MMD(1, kl=False), 0), (Alpha(0.5), 20)], ids=repr)
def test_a_bounded_divergence_that_collapses_says_so(divergence, shift):
    with pytest.warns(pb.FitWarning, match="collapsed"):
        posterior = pb.fit(normal_mean, {"x": X + shift}, pb.Variational(divergence=divergence), seed=0)

    assert posterior.draws["theta"].mean() == pytest.approx(21.5 if shift else 1.42419, abs=0.005)
    assert posterior.info["quality"]["collapse"]["verdict"] == "fail"


GRID = np.sinh(np.linspace(-6, 6, 4001))
STUDENT = stats.t(5, -1, 0.7)


def by_quadrature(name, mean, sd):
    q, prior = stats.norm.pdf(GRID, mean, sd), STUDENT.pdf(GRID)

    def total(values):
        return np.trapezoid(values, GRID)

    if name == "Wasserstein":
        z = np.linspace(-7, 7, 281)
        return np.trapezoid(stats.norm.pdf(z) * (mean + sd * z - STUDENT.ppf(stats.norm.cdf(z))) ** 2, z)
    if name == "MMD":
        across = total(prior * np.exp(-((GRID - mean) ** 2) / (2 + 2 * sd**2))) / np.sqrt(1 + sd**2)
        return by_quadrature("KL", mean, sd) + 5 * ((1 + 2 * sd**2) ** -0.5 - 2 * across)
    log_ratio = stats.norm.logpdf(GRID, mean, sd) - np.log(prior)
    return {
        "KL": total(q * log_ratio),
        "ReverseKL": -total(prior * log_ratio),
        "Alpha": -4 * total(np.sqrt(q * prior)),
        "Beta": total(q**1.5 / 0.75 - 2 * q * prior**0.5),
    }[name]


@pytest.mark.parametrize(
    "divergence", [KL(), ReverseKL(), Alpha(0.5), Beta(1.5), MMD(1, weight=5), Wasserstein()], ids=repr
)
def test_a_prior_that_is_not_gaussian(divergence):
    x = X - 1.5

    def objective(point):
        mean, sd = point[0], np.exp(point[1])
        return np.sum((x - mean) ** 2 + sd**2) / 2 + by_quadrature(type(divergence).__name__, mean, sd)

    best = optimize.minimize(objective, [0, -1], method="BFGS", options={"gtol": 1e-3}).x
    posterior = pb.fit(student_mean, {"x": x}, pb.Variational(divergence=divergence), seed=0)

    assert_moments(posterior, {"theta": (best[0], np.exp(best[1]))}, **TIGHT)


def test_a_divergence_of_ones_own():
    class Jeffreys(Divergence):
        def __call__(self, q, prior):
            def log_ratio(x):
                return q.log_prob(x) - prior.log_prob(x)

            return log_ratio(q.draws).mean() - log_ratio(prior.draws).mean()

    def exact(point):
        mean, variance = point[0], np.exp(2 * point[1])
        return (np.sum((X - mean) ** 2 + variance) + variance + mean**2 + (1 + mean**2) / variance) / 2

    best = optimize.minimize(exact, [0, 0]).x
    posterior = pb.fit(normal_mean, {"x": X}, pb.Variational(divergence=Jeffreys()), seed=0)

    assert_moments(posterior, {"theta": (best[0], np.exp(best[1]))}, **TIGHT)


@pytest.fixture(scope="module")
def correlated():
    """Columns of very different sizes that share one direction, with the posterior at rate 0.5."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(40, 3)) + 2 * rng.normal(size=(40, 1))) * [1e-2, 1, 1e4]
    y = x @ [30, 2, 1e-4] + rng.normal(size=40)
    precision = 0.5 * x.T @ x + np.eye(3) / 50**2
    return {"x": x, "y": y}, np.linalg.solve(precision, 0.5 * x.T @ y + 1 / 50**2), precision


@pytest.mark.parametrize("options", [{"guide": "full-rank"}, {"guide": "low-rank", "rank": 2}], ids=str)
def test_a_rich_guide_recovers_a_gaussian_gibbs_posterior(correlated, options):
    data, mean, precision = correlated

    posterior = pb.fit(linear, data, pb.Variational(rate=0.5, **options), seed=0)

    white = (posterior.draws["b"] - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.mean(axis=0), 0, atol=0.07)
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=0.1)
    assert posterior.info["quality"]["approximation"]["value"] > 0.99


def test_mean_field_has_the_conditional_variances_and_says_what_that_costs(correlated):
    data, mean, precision = correlated

    posterior = pb.fit(linear, data, pb.Variational(rate=0.5, guide="mean-field"), seed=0)

    sds = np.diag(precision) ** -0.5
    assert_moments(posterior, {f"b[{i}]": (mean[i], sds[i]) for i in range(3)}, **TIGHT)
    measure = posterior.info["quality"]["correlations"]
    assert measure["verdict"] == "warn"
    assert measure["value"] == pytest.approx(
        np.max(np.sqrt(np.diag(np.linalg.inv(precision))) / sds), rel=0.01
    )


def test_scoring_the_mixture_keeps_the_spread_of_two_clusters():
    z = stats.norm.ppf((np.arange(50) + 0.5) / 50)
    data = {"x": np.concatenate([z - 2, z + 2]), "sd": 3.0}

    posterior = pb.fit(normal_mean, data, pb.Variational(predictive=True), seed=0)

    assert_moments(posterior, {"theta": (0, 2.0024)}, **TIGHT)  # By minimising the closed form.
    assert "not credible intervals" in " ".join(posterior.info["notes"])


def pairs(y):
    """Each row is the sum of two parameters of its own, whose posterior correlation is −0.8."""
    m = numpyro.sample("m", dist.Normal(0, 1).expand([2, 350]))
    numpyro.sample("y", dist.Normal(m.sum(axis=0), 0.5), obs=y)


PAIRED = {"y": np.random.default_rng(0).normal(size=350)}


def test_many_parameters_get_stochastic_steps_and_the_curvatures_correlations():
    posterior = pb.fit(pairs, PAIRED, pb.Variational(), seed=0)

    summary, sd = posterior.summary(), (5 / 9) ** 0.5  # Mean-field gives √(1/5).
    assert posterior.info["search"]["optimiser"] == "Adam"
    assert np.abs(summary["mean"] - np.tile(4 / 9 * PAIRED["y"], 2)).max() / sd < 0.1
    assert np.abs(summary["sd"] / sd - 1).max() < 0.1
    assert np.mean(summary["sd"]) / sd == pytest.approx(1, abs=0.01)


def test_sds_that_may_be_too_small_are_shown_only_if_the_guide_was_asked_for(monkeypatch):
    monkeypatch.setattr("postbayes._updates.variational.update._MAX_DENSE_COORDINATES", 600)

    default, asked = (
        pb.fit(pairs, PAIRED, pb.Variational(guide=guide), draws=500, seed=0)
        for guide in (None, "mean-field")
    )

    assert default.summary()[["sd", "lower", "upper"]].isna().all(axis=None)
    assert "leaves out correlations" in str(default)
    assert asked.summary()["sd"].mean() == pytest.approx(5**-0.5, rel=0.02)


def test_the_scale_of_a_programs_hierarchy_has_no_interval():
    def schools(y):
        tau, z = numpyro.sample("tau", dist.HalfNormal(2)), numpyro.sample("z", dist.Normal().expand([8]))
        numpyro.sample("y", dist.Normal(tau * z, 1), obs=y)

    posterior = pb.fit(schools, {"y": np.linspace(-4, 4, 8)}, pb.Variational(), draws=100, seed=0)

    assert list(posterior.info["no_interval"]) == ["tau"]


def test_a_loss_that_is_one_total_on_a_prior_alone():
    def prior():
        numpyro.sample("theta", dist.Normal(0, 1))

    loss = pb.losses.Custom(lambda params, data: jnp.square(params["theta"] - 3), per_row=False)
    posterior = quiet_fit(prior, {}, pb.Variational(loss, rate=1.5))

    assert_moments(posterior, {"theta": (2.25, 0.5)}, **TIGHT)
