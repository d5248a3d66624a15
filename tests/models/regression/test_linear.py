"""Group effects, and priors that the user chooses, against integrals."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import assert_moments, grid_moments, line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind

RNG, TIMES = np.random.default_rng(3), np.array([-1.0, 0, 1, 2])
Z = np.column_stack([np.ones(4), TIMES])
Y = RNG.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.3]], 8) @ Z.T + RNG.normal(size=(8, 4))
TABLE = {"x": np.tile(TIMES, 8), "y": Y.ravel(), "g": np.repeat(list("abcdefgh"), 4)}
NAMES = ["sd(Intercept|g)", "sd(x|g)", "cor(Intercept,x|g)"]
PRIORS = dict.fromkeys(NAMES[:2], dist.HalfNormal(1.0)) | {"cor(Intercept, x | g)": dist.LKJ(2, 2.5)}
PRIORS |= {"Intercept": dist.Normal(0, 0.001), "sigma": dist.Uniform(0.999, 1.001)}
SLOPES = pb.Regression("y ~ 1 + (x|g)", priors=PRIORS)


@pytest.fixture(scope="module")
def slopes():
    return pb.fit(SLOPES, TABLE, seed=0, draws=8000)


def test_correlated_group_effects_against_the_marginal_likelihood(slopes):
    """With the coefficients and sigma pinned down by their priors, the rest is a three-dimensional integral."""

    def log_density(first, second, correlation):
        cross = first * second * correlation
        between = np.stack([first**2, cross, cross, second**2], axis=-1).reshape(*first.shape, 2, 2)
        covariance = Z @ between @ Z.T + np.eye(4)
        deviance = np.einsum("ij,...ij->...", Y.T @ Y, np.linalg.inv(covariance))
        deviance += 8 * np.linalg.slogdet(covariance)[1]
        return -deviance / 2 - (first**2 + second**2) / 2 + 1.5 * np.log1p(-(correlation**2))

    middles = (np.arange(36) + 0.5) / 36
    axes = dict(zip(NAMES, [3 * middles, 2.5 * middles, 2 * middles - 1], strict=True))

    assert_moments(slopes, grid_moments(log_density, **axes))
    assert "x|g[c]" in slopes.summary().index


@pytest.mark.parametrize("concentration", [1.0, 2.5])
def test_the_prior_on_three_correlations_is_lkj(concentration):
    """The density of the correlations R themselves is proportional to det(R) ^ (concentration − 1)."""
    table = line(60).assign(w=lambda t: np.sin(t.index), g=lambda t: t.index % 4)
    priors = {} if concentration == 1 else {"cor(x,w|g)": dist.LKJ(3, concentration)}
    with float64():
        model = bind(pb.Regression("y ~ (x + w|g)", priors=priors), Rows(table), Record()).model
        block = model.split(np.arange(model.size))["group0.cor"]
        errors = []
        for theta in np.random.default_rng(0).normal(size=(5, model.size)):
            log_prior, matrix, jacobian = correlation_terms(model, theta)
            log_density = log_prior - np.linalg.slogdet(jacobian[np.triu_indices(3, 1)][:, block])[1]
            errors.append(log_density - (concentration - 1) * np.linalg.slogdet(matrix)[1])
    assert np.ptp(errors) < 1e-9


@compiled
def correlation_terms(model, theta):
    state = model(theta)
    jacobian = jax.jacfwd(lambda point: model(point).values["group0.cor"])(theta)
    return (
        state.log_priors["group0.cor"] + state.log_jacobians["group0.cor"],
        state.values["group0.cor"],
        jacobian,
    )


def test_a_new_group_gets_one_effect_from_the_population(slopes):
    draws, new = slopes.draws, pd.DataFrame({"x": [5, 5, 5, 5], "g": ["new", "new", "other", "a"]})
    first, second, correlation = (draws[name] for name in NAMES)
    between = np.mean(first**2 + 25 * second**2 + 10 * correlation * first * second)

    with pytest.warns(pb.FitWarning, match='new to the fit.*"new"'):
        means, rows = slopes.predict(new, mean=True), slopes.sample_predictive(new)

    assert means.sd[0] ** 2 == pytest.approx(between + np.var(draws["Intercept"]), rel=0.1)
    assert np.cov(rows.T)[0, 1] == pytest.approx(means.sd[0] ** 2, rel=0.1)
    assert abs(np.corrcoef(rows.T)[0, 2]) < 0.12
    of_a = draws["Intercept"] + draws["Intercept|g"][:, 0] + 5 * draws["x|g"][:, 0]
    assert means["mean"][3] == pytest.approx(of_a.mean())


@pytest.mark.parametrize(
    ("model", "update"), [(SLOPES, pb.Power(0.5)), ("y ~ (1|g)", pb.Variational(rate=0.5, guide="full-rank"))]
)
def test_a_low_rate_with_group_effects_warns(model, update):
    assert "shrinks the group sds" in quiet_fit(model, TABLE, update, draws=400).info["warnings"][0]


def test_bounded_priors_apply_on_the_users_scale():
    x, y = np.array([10.0, 11, 12, 13, 14, 15]), np.array([2.1, 1.2, 2.6, 1.4, 2.0, 1.7])
    priors = {"Intercept": dist.Uniform(0, 3), "x": dist.HalfNormal(0.1), "sigma": dist.Gamma(8, 10)}

    def log_density(a, b, s):
        rows = stats.norm.logpdf(y, a[..., None] + b[..., None] * x, s[..., None]).sum(axis=-1)
        return rows - 50 * b**2 + stats.gamma.logpdf(s, 8, scale=0.1)

    middles = (np.arange(60) + 0.5) / 60
    exact = grid_moments(log_density, Intercept=3 * middles, x=0.3 * middles, sigma=2 * middles)
    assert_moments(pb.fit(pb.Regression("y ~ x", priors=priors), {"x": x, "y": y}, seed=0, draws=8000), exact)


def test_more_coefficients_than_rows():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 9)), rng.normal(size=6)
    design = np.column_stack([np.ones(6), x])
    cov = np.linalg.inv(np.eye(10) + design.T @ design)
    mean = cov @ design.T @ y
    variance = (3 + (y @ y - mean @ np.linalg.solve(cov, mean)) / 2) / (5 + 3 - 1)
    table = pd.DataFrame(x, columns=list("abcdefghi")).assign(y=y)

    posterior = quiet_fit(pb.Regression("y ~ .", priors=pb.NormalInverseGamma(0, 1, 5, 3)), table)
    assert_moments(posterior, {"a": (mean[1], np.sqrt(variance * cov[1, 1]))})


@pytest.mark.quick
def test_a_flat_prior_on_the_positive_numbers_keeps_its_bound():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    with float64():
        model = pb.Regression("y ~ x", priors={"x": flat, "sigma": "flat"})
        problem = bind(model, Rows(line()), Record())
        values = compiled(lambda model, theta: model(theta).values)(problem.model, np.full(3, -50.0))
    assert problem.parameters.improper == ("x", "sigma")
    assert values["coefficients"][1] > 0
    assert values["sigma"] > 0
