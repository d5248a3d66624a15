"""The divergences' values, against figures found by quadrature and against their own limits."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import postbayes as pb
from postbayes._engines.runtime.compiling import compiled
from postbayes._updates.variational.criterion import balanced_noise
from postbayes.divergences import KL, MMD, Alpha, Beta, Gamma, Renyi, ReverseKL, Wasserstein
from postbayes.divergences._densities import Density, Gaussian

# Each figure agrees to 1e-9 with two-dimensional quadrature; Wasserstein's, with a search over couplings.
KNOWN = [
    (KL(), 1.240670753),
    (ReverseKL(), 9.055765468),
    (Renyi(0.5), 2.07066252),
    (Renyi(2), 0.7085854688),
    (Alpha(0.5), 1.61636),
    (Alpha(2), 1.562716404),
    (Beta(0.75), 3.008827639),
    (Beta(1.5), 0.3000365018),
    (Gamma(0.75), 1.606303592),
    (Gamma(1.5), 0.8902003655),
    (MMD(1.3, kl=False), 0.3091137136),
    (Wasserstein(), 2.85806116),
]
ALL = [divergence for divergence, _ in KNOWN]
Q = Gaussian(np.array([0.5, -1.0]), None, np.linalg.cholesky([[0.5, 0.2], [0.2, 0.3]]))
PRIOR = Gaussian(np.array([0.0, 0.25]), None, np.linalg.cholesky([[1.0, -0.3], [-0.3, 2.0]]))


@compiled
def values(divergences, q, prior):
    return jnp.array([divergence(q, prior) for divergence in divergences])


def dense(gaussian):
    covariance = np.diag(gaussian.scale**2)
    if gaussian.factor is not None:
        covariance += gaussian.factor @ gaussian.factor.T
    return Gaussian(gaussian.mean, None, np.linalg.cholesky(covariance))


@pytest.mark.quick
def test_closed_forms_equal_quadrature():
    np.testing.assert_allclose(values(ALL, Q, PRIOR), [value for _, value in KNOWN], rtol=1e-8)


@pytest.mark.quick
def test_each_is_zero_at_the_prior_and_positive_elsewhere():
    np.testing.assert_allclose(values(ALL, PRIOR, PRIOR), 0, atol=1e-12)
    rng = np.random.default_rng(0)
    for _ in range(30):
        q = Gaussian(rng.normal(size=2), None, PRIOR.factor * rng.uniform(0.1, 1, 2))
        assert (values(ALL, q, PRIOR) > 0).all()


@pytest.mark.parametrize("rank", [0, 1])
def test_diagonal_and_low_rank_shortcuts_equal_the_dense_formulas(rank):
    q = Gaussian(Q.mean, np.array([0.4, 0.7]), np.array([[0.5], [-0.3]]) if rank else None)
    prior = Gaussian(PRIOR.mean, np.array([1.1, 1.6]))

    np.testing.assert_allclose(values(ALL, q, prior), values(ALL, dense(q), dense(prior)), rtol=1e-10)


def test_orders_near_one_give_kl_and_renyi_near_zero_its_reverse():
    near = [family(order) for family in (Renyi, Alpha, Beta, Gamma) for order in (1 - 1e-5, 1 + 1e-5)]
    computed = values([*near, Alpha(1), Renyi(1e-7)], Q, PRIOR)

    np.testing.assert_allclose(computed[:-1], 1.240670753, rtol=1e-4)
    assert computed[-1] == pytest.approx(9.055765468, rel=1e-4)


def test_an_infinite_divergence_is_never_given_a_finite_value():
    too_wide = replace(PRIOR, factor=2.5 * PRIOR.factor)

    computed = dict(zip(map(repr, ALL), values(ALL, too_wide, PRIOR), strict=True))

    undefined = {name for name, value in computed.items() if not np.isfinite(value)}
    assert undefined == {"Renyi(2.0)", "Alpha(2.0)", "Beta(0.75)", "Gamma(0.75)"}


class Student(eqx.Module):
    def __call__(self, theta):
        return jnp.sum(np.log(3 / 8) - 2.5 * jnp.log1p(theta**2 / 4))


@pytest.mark.parametrize("mean", [0.5, 12.0])
def test_estimates_for_a_student_prior_equal_quadrature(mean):
    q, prior = stats.norm(mean, 0.6), stats.t(4)

    def log_integral(a, b):
        return np.log(integrate.quad(lambda x: q.pdf(x) ** a * prior.pdf(x) ** b, mean - 9, mean + 9)[0])

    guide = Gaussian(
        np.array([mean]), np.array([0.6]), None, balanced_noise(512, 1, np.random.default_rng(0))
    )
    expected = [-q.entropy() - q.expect(prior.logpdf), -4 * log_integral(0.5, 0.5), log_integral(2, -1) / 2]

    np.testing.assert_allclose(
        values([KL(), Renyi(0.5), Renyi(2)], guide, Density(Student())), expected, atol=0.02
    )


@pytest.mark.parametrize(
    "make", [lambda: Renyi(0), lambda: Alpha(-1), lambda: Beta(np.nan), lambda: Gamma("2"), lambda: MMD(0)]
)
def test_invalid_orders_and_bandwidths_are_refused(make):
    with pytest.raises(pb.ModelError, match="must be a number above 0"):
        make()


@pytest.mark.parametrize(("built_in", "arguments"), [(KL, ()), (MMD, ()), (Renyi, (1,))])
def test_a_change_that_a_built_in_divergence_would_ignore_is_refused(built_in, arguments):
    class Changed(built_in):
        def __call__(self, q, prior):
            return 2 * super().__call__(q, prior)

    with pytest.raises(pb.ModelError, match=r"Subclass divergences\.Divergence"):
        Changed(*arguments)
