"""The integrals over the effects, against dense Normal densities and against sums over a fine grid."""

from dataclasses import replace

import numpy as np
import pytest
from mixed_models import grouped, mixed
from scipy import special, stats
from scipy.linalg import block_diag

from postbayes._models.mixed import small
from postbayes._models.mixed.elimination import Elimination
from postbayes._models.mixed.quadrature import Quadrature


def uneven():
    """Groups of 1 to 9 rows. Six schools hold them, and five raters cross them."""
    table = grouped(18, 9)
    table = table[np.arange(162) % 9 <= table.g % 9].sample(frac=1, random_state=0)
    return table.assign(school=table.g // 3, rater=np.arange(len(table)) % 5)


def some_points(model, count=3):
    return model.coordinates.at(0.3 * np.random.default_rng(0).normal(size=(count, model.coordinates.size)))


def dense(model, points, index):
    """Z, and the covariance of all the effects."""
    blocks = []
    for factor, root in zip(model.factors, points.roots, strict=True):
        extra = np.zeros((factor.count, 1, 1)) if factor.extra is None else factor.extra.T
        blocks += list(root[..., index] @ root[..., index].T + extra)
    z = [np.eye(factor.count)[factor.codes][:, :, None] * factor.z[:, None] for factor in model.factors]
    return np.hstack([own.reshape(len(own), -1) for own in z]), block_diag(*blocks)


def with_extra(model):
    """The first two groups of every factor get a wider prior."""
    factors = [
        replace(own, extra=5 * np.eye(own.size)[..., None] * (np.arange(own.count) < 2))
        for own in model.factors
    ]
    return replace(model, factors=tuple(factors))


TERMS = ["(1|g)", "(x|g)", "(x|g) + (1|school)", "(1|g) + (1|rater)"]


@pytest.mark.quick
@pytest.mark.parametrize("size", [1, 2, 5])
def test_small_matrices_against_numpy(size):
    rng = np.random.default_rng(size)
    roots, right = rng.normal(size=(7, size, size + 2)), rng.normal(size=(size, 7))
    matrices = roots @ roots.mT
    factor = small.cholesky(matrices.T)
    solution = small.solve_upper(factor, small.solve_lower(factor, right))
    np.testing.assert_allclose(solution.T, np.linalg.solve(matrices, right.T[..., None])[..., 0])
    np.testing.assert_allclose(small.inverse_from(factor).T, np.linalg.inv(matrices))
    np.testing.assert_allclose(2 * small.log_determinant(factor), np.linalg.slogdet(matrices)[1])


@pytest.mark.parametrize("change", [lambda model: model, with_extra])
@pytest.mark.parametrize("terms", TERMS)
def test_elimination_gives_each_units_normal_density_and_its_hessian(terms, change):
    model = change(mixed(f"y ~ x + w + {terms}", uneven()))
    integral, points = Elimination(model), some_points(model)
    losses, hessians = integral.unit_losses(points), integral.unit_hessians(points[2:])
    np.testing.assert_allclose(integral.quadratic(points).loss(points.coefficients), losses.sum(axis=1))

    z, covariance = dense(model, points, 2)
    v = z @ covariance @ z.T + points.extras["sigma"][2] ** 2 * np.eye(len(z))
    residuals = model.rows.y - model.fixed_predictor(points.coefficients)[:, 2]
    assert not v[model.units[:, None] != model.units].any()
    for unit in range(model.unit_count):
        own = model.units == unit
        assert losses[2, unit] == pytest.approx(
            -stats.multivariate_normal(cov=v[own][:, own]).logpdf(residuals[own])
        )
        np.testing.assert_allclose(
            hessians[unit], model.x[own].T @ np.linalg.solve(v[own][:, own], model.x[own])
        )


@pytest.mark.parametrize("terms", TERMS)
def test_elimination_draws_the_effects_from_their_conditional(terms):
    model = with_extra(mixed(f"y ~ x + w + {terms}", uneven()))
    points = some_points(model, 1)
    z, covariance = dense(model, points, 0)
    variance = points.extras["sigma"][0] ** 2
    conditional = np.linalg.inv(z.T @ z / variance + np.linalg.inv(covariance))
    mean = conditional @ z.T @ (model.rows.y - model.fixed_predictor(points.coefficients)[:, 0]) / variance

    effects = Elimination(model).draw_effects(points[np.zeros(10_000, dtype=int)], np.random.default_rng(0))
    drawn = np.hstack([np.moveaxis(own, 0, 2).reshape(10_000, -1) for own in effects])
    white = np.linalg.solve(np.linalg.cholesky(conditional), (drawn - mean).T)
    assert np.abs(white.mean(axis=1)).max() < 0.045  # Each has the Monte Carlo error 0.01.
    assert np.abs(np.cov(white) - np.eye(mean.size)).max() < 0.06


def test_a_weight_is_so_many_copies_of_a_row():
    table, copies = uneven(), np.arange(90) % 3
    model = mixed("y ~ x + w + (x|g)", table)
    rows, points = np.repeat(np.arange(90), copies), some_points(model)
    factor = replace(model.factors[0], codes=model.factors[0].codes[rows], z=model.factors[0].z[rows])
    repeated = replace(
        model,
        x=model.x[rows],
        offset=model.offset[rows],
        weights=np.ones(rows.size),
        rows=replace(model.rows, y=model.rows.y[rows]),
        factors=(factor,),
    )
    weighted, plain = (
        Elimination(own).quadratic(points) for own in (replace(model, weights=1.0 * copies), repeated)
    )
    np.testing.assert_allclose(weighted.loss(points.coefficients), plain.loss(points.coefficients))


ROWS = {
    "bernoulli": (lambda y: 1 * (y > 1), lambda y, eta, _: stats.bernoulli.logpmf(y, special.expit(eta))),
    "poisson": (lambda y: np.floor(np.exp(y)), lambda y, eta, _: stats.poisson.logpmf(y, np.exp(eta))),
    "gamma": (np.exp, lambda y, eta, shape: stats.gamma.logpdf(y, shape, scale=np.exp(eta) / shape)),
}


@pytest.mark.parametrize("family", ROWS)
def test_quadrature_against_a_fine_grid(family):
    respond, log_density = ROWS[family]
    table = uneven().assign(y=lambda table: respond(table.y))
    model = with_extra(mixed("y ~ x + w + (1|g)", table, family=family))
    point, grid, factor = some_points(model, 1), np.linspace(-14, 14, 2801), model.factors[0]
    sds = np.sqrt(point.roots[0][0, 0] ** 2 + factor.extra[0, 0])

    def log_joint(coefficients):
        eta = (model.offset + model.x @ coefficients)[:, None] + grid
        by_row = log_density(model.rows.y[:, None], eta, point.extras.get("shape"))
        return np.eye(18)[factor.codes].T @ by_row + stats.norm.logpdf(grid, scale=sds[:, None])

    def losses(coefficients):
        return -special.logsumexp(log_joint(coefficients), axis=1) - np.log(0.01)

    beta, step = point.coefficients[:, 0], np.array([0.01, -0.02, 0.01])
    integral = replace(Quadrature.around(model, point), order=32)
    np.testing.assert_allclose(integral.unit_losses(point)[0], losses(beta), atol=1e-5)
    second = losses(beta + step) - 2 * losses(beta) + losses(beta - step)
    np.testing.assert_allclose(integral.unit_hessians(point) @ step @ step, second, rtol=2e-3)
    # Laplace's approximation shows no variance at its one node, and must give the same Hessians all the same.
    np.testing.assert_allclose(
        replace(integral, order=1).unit_hessians(point) @ step @ step, second, rtol=0.02
    )

    shares = special.softmax(log_joint(beta), axis=1)
    mean = shares @ grid
    sd = np.sqrt(shares @ grid**2 - mean**2)
    drawn = integral.draw_effects(point[np.zeros(10_000, dtype=int)], np.random.default_rng(0))[0][0]
    assert np.abs((drawn.mean(axis=0) - mean) / sd).max() < 0.045
    assert np.abs(drawn.std(axis=0) / sd - 1).max() < 0.04
