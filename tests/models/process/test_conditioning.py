"""The algebra of both forms, against published figures and plain rewrites."""

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.spatial.distance import cdist

from postbayes._models.process.conditioning import (
    Exact,
    Kernel,
    Observations,
    Sparse,
    fit_about_centres,
    fit_ordinary,
)

pytestmark = pytest.mark.quick

X = np.arange(6.0)[:, None] / 2
Y = np.array([0.1, 0.6, 6.0, 1.1, 0.8, 0.5])
NEW = np.array([[0.25], [1.0], [3.0]])
POINTS = np.array([[0.25], [1.25], [2.25]])
KERNEL = Kernel("rbf", np.array([0]), np.array([0.8, 1.0, 0.3]), 0.0)
FORMS = {"exact": Exact, "sparse": lambda kernel, rows: Sparse(kernel, rows, POINTS)}


def fitted(form, x=X, y=Y, c=1.0):
    rows = Observations.merge(x, y, np.ones(len(y)))[0]
    return fit_about_centres(form(KERNEL, rows), np.zeros(len(y)), np.full(len(y), c))


def moments(fit, x=NEW):
    mean, resolved, unresolved = fit.curve.moments(x)
    return np.array([mean, resolved + unresolved])


def rbf(first, second):
    return np.exp(-cdist(first, second, "sqeuclidean") / (2 * 0.8**2))


def test_both_forms_give_the_authors_figures():
    """From github.com/maltamiranomontero/RCGP at aff281a, with c = 1 about a prior mean of 0."""
    exact = [
        [0.408418525795, 1.17561150319, 0.300872803262],
        [0.058996973331, 0.141998141846, 0.346749705841],
    ]
    sparse = [
        [0.392092698485, 1.11004278636, 0.206161745632],
        [0.0539502409597, 0.134106733055, 0.571691253646],
    ]

    np.testing.assert_allclose(moments(fitted(Exact)), exact, rtol=0, atol=1e-9)
    np.testing.assert_allclose(moments(fitted(FORMS["sparse"])), sparse, rtol=0, atol=1e-9)
    assert fitted(Exact).log_scores.sum() == pytest.approx(-55.658642034, abs=2e-9)


def test_an_infinite_c_gives_the_ordinary_process():
    gain = np.linalg.solve(rbf(X, X) + 0.09 * np.eye(6), rbf(X, NEW))

    expected = [Y @ gain, 1 - np.sum(gain * rbf(X, NEW), axis=0)]

    np.testing.assert_allclose(moments(fitted(Exact, c=np.inf)), expected, atol=1e-9)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_leaving_out_equals_refitting(form):
    x = np.vstack([X[:2], X[1:]])  # Two rows share a site.
    y = np.insert(Y, 2, 0.9)
    whole = fitted(form, x, y)

    refits = [moments(fitted(form, np.delete(x, i, 0), np.delete(y, i)), x[[i]])[:, 0] for i in range(7)]

    np.testing.assert_allclose(np.column_stack([whole.centre, whole.variance]), refits, atol=1e-9)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_wild_row_is_as_good_as_deleted(form):
    wild = fitted(form, y=np.where(Y == 6, 1e9, Y))

    np.testing.assert_allclose(
        moments(wild), moments(fitted(form, np.delete(X, 2, 0), np.delete(Y, 2))), atol=1e-7
    )


def test_inducing_points_at_every_site_give_the_exact_form():
    full = fitted(lambda kernel, rows: Sparse(kernel, rows, X))

    np.testing.assert_allclose(moments(full), moments(fitted(Exact)), atol=1e-7)


def test_the_mean_minimises_the_weighted_score_matching_loss_less_the_log_prior():
    root = np.linalg.cholesky(rbf(X, X))

    def weight(y):
        return 0.09 / 2 / (1 + y**2)

    def objective(white):
        f, step = root @ white, 1e-4
        above, below = (weight(y) * (f - y) / 0.09 for y in (Y + step, Y - step))
        return np.sum(weight(Y) * ((f - Y) / 0.09) ** 2 + (above - below) / step) + white @ white / 2

    found = root @ optimize.minimize(objective, np.zeros(6), jac="3-point", tol=1e-8).x

    np.testing.assert_allclose(moments(fitted(Exact), X)[0], found, atol=1e-5)


@pytest.mark.parametrize("shape", ["matern12", "matern32", "matern52", "rbf"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_evidence_is_a_normal_density_and_its_gradient_is_right(shape, is_sparse):
    rng = np.random.default_rng(1)
    x, y, count = rng.normal(size=(12, 3)).repeat(2, axis=0), rng.normal(size=24), rng.integers(1, 3, 24)
    rows, points = Observations.merge(x, y, count.astype(float))[0], x[:10:2]
    kernel = Kernel(shape, np.array([0, 1, 1]), np.array([1.3, 2.1, 0.8, 0.6]), 0.5)
    x, y = x.repeat(count, axis=0), y.repeat(count)

    def density(logs):
        k = kernel.with_values(np.exp(logs))
        seen = k(x, points) @ np.linalg.solve(k(points, points), k(points, x)) if is_sparse else k(x, x)
        normal = stats.multivariate_normal(cov=seen + k.noise * np.eye(len(y)))
        return normal.logpdf(y) - np.trace(k(x, x) - seen) / (2 * k.noise) + len(y) * np.log(2 * np.pi) / 2

    value, gradient = (Sparse(kernel, rows, points) if is_sparse else Exact(kernel, rows)).log_evidence()

    logs = np.log(kernel.values)
    assert value == pytest.approx(density(logs), abs=1e-7)
    differences = [(density(logs + step) - density(logs - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(gradient, differences, atol=1e-5)


def test_features_that_do_not_fit_in_memory_are_computed_again(monkeypatch):
    rng = np.random.default_rng(2)
    rows = Observations.merge(rng.uniform(0, 3, (700, 1)), rng.normal(size=700), np.ones(700))[0]
    whole = fit_ordinary(Sparse(KERNEL, rows, POINTS))
    monkeypatch.setattr("postbayes._models.process.conditioning._CELLS_AT_ONCE", 1)
    monkeypatch.setattr("postbayes._models.process.conditioning._MAX_CELLS_CACHED", 1)

    np.testing.assert_allclose(
        fit_ordinary(Sparse(KERNEL, rows, POINTS)).residuals, whole.residuals, atol=1e-10
    )
