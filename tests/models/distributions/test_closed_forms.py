"""Closed forms against quadrature and sums of SciPy's densities."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, optimize, special, stats

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.distributions import has_closed_form, log_density, log_peak, log_power_integral

POWERS = np.array([1e-9, 0.05, 0.25, 1.0])

CONTINUOUS = [
    (dist.Normal, (1.0, 2.0), stats.norm(1, 2)),
    (dist.HalfNormal, (0.01,), stats.halfnorm(0, 0.01)),
    (dist.LogNormal, (0.5, 1.2), stats.lognorm(1.2, 0, np.exp(0.5))),
    (dist.Laplace, (1.0, 300.0), stats.laplace(1, 300)),
    (dist.AsymmetricLaplace, (0.0, 2.0, 0.5), stats.laplace_asymmetric(0.5, 0, 2)),
    (dist.AsymmetricLaplaceQuantile, (0.0, 0.8, 0.2), stats.laplace_asymmetric(0.5, 0, 2)),
    (dist.Exponential, (2.0,), stats.expon(0, 0.5)),
    (dist.Gamma, (3.0, 2.0), stats.gamma(3, 0, 0.5)),
    (dist.Gamma, (1.0, 2.0), stats.gamma(1, 0, 0.5)),
    (dist.Weibull, (2.0, 1.0), stats.weibull_min(1, 0, 2)),
    (dist.Weibull, (300.0, 6.0), stats.weibull_min(6, 0, 300)),
    (dist.Chi2, (500.0,), stats.chi2(500)),
    (dist.StudentT, (0.7, 1.0, 2.0), stats.t(0.7, 1, 2)),
    (dist.StudentT, (1e12, 1.0, 2.0), stats.norm(1, 2)),
    (dist.Cauchy, (1.0, 2.0), stats.cauchy(1, 2)),
    (dist.HalfCauchy, (2.0,), stats.halfcauchy(0, 2)),
    (dist.Logistic, (1.0, 2.0), stats.logistic(1, 2)),
    (dist.Uniform, (1.0, 4.0), stats.uniform(1, 3)),
    (dist.Beta, (2.0, 5.0), stats.beta(2, 5)),
    (dist.Beta, (30.0, 12.0), stats.beta(30, 12)),
    (dist.BetaProportion, (0.25, 8.0), stats.beta(2, 6)),
]

_ORDINAL = np.diff([0, *special.expit(np.array([-1.0, 2.0]) - 0.5), 1])
DISCRETE = [
    (dist.BernoulliProbs, (0.3,), [0.7, 0.3]),
    (dist.BernoulliProbs, (1.0,), [1.0]),
    (dist.BernoulliLogits, (-2.0,), special.expit([2, -2])),
    (dist.CategoricalProbs, (np.array([0.2, 0.0, 0.8]),), [0.2, 0.8]),
    (dist.CategoricalLogits, (np.array([1.0, 2.0, 5.0]),), special.softmax([1, 2, 5])),
    (dist.OrderedLogistic, (0.5, np.array([-1.0, 2.0])), _ORDINAL),
    (dist.GeometricProbs, (0.01,), stats.geom(0.01).pmf(np.arange(1, 5000))),
    (dist.GeometricLogits, (1.0,), stats.geom(special.expit(1)).pmf(np.arange(1, 100))),
    (dist.DiscreteUniform, (2, 5), [0.25] * 4),
]


@compiled
def integrals_and_peak(family, *parameters):
    """The log integral at each of the powers, and the log peak. Building inside saves many small programs."""
    distribution = family(*parameters)
    assert has_closed_form(distribution)
    return jax.vmap(log_power_integral, (None, 0))(distribution, POWERS), log_peak(distribution)


def name(value):
    return getattr(value, "__name__", "")


@pytest.mark.quick
@pytest.mark.parametrize(("family", "parameters", "oracle"), CONTINUOUS, ids=name)
def test_continuous(family, parameters, oracle):
    integrals, peak = integrals_and_peak(family, *parameters)

    edges = oracle.ppf([0, 0.01, 0.2, 0.5, 0.99, 1])
    pieces = integrate.tanhsinh(
        lambda y, b: np.exp((1 + b) * oracle.logpdf(y)), edges[:-1], edges[1:], args=(POWERS[:, None],)
    )
    mode = optimize.minimize_scalar(
        lambda y: -oracle.logpdf(y), bounds=oracle.ppf([1e-9, 0.9]), options={"xatol": 1e-10}
    )
    np.testing.assert_allclose(integrals, np.log(pieces.integral.sum(1)), atol=1e-8)
    np.testing.assert_allclose(peak, -mode.fun, atol=1e-6)


@pytest.mark.parametrize(("family", "parameters", "masses"), DISCRETE, ids=name)
def test_discrete(family, parameters, masses):
    integrals, peak = integrals_and_peak(family, *parameters)

    np.testing.assert_allclose(integrals, np.log(np.power(masses, 1 + POWERS[:, None]).sum(1)), atol=1e-12)
    np.testing.assert_allclose(peak, np.log(max(masses)), atol=1e-12)


_FACTOR, _DIAGONAL = np.array([[1.0], [-0.5]]), np.array([0.5, 2.0])
_COVARIANCE = _FACTOR @ _FACTOR.T + np.diag(_DIAGONAL)
_NORMAL = stats.multivariate_normal([0, 0], _COVARIANCE)


@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        (lambda: dist.MultivariateNormal(np.zeros(2), _COVARIANCE), _NORMAL),
        (lambda: dist.LowRankMultivariateNormal(np.zeros(2), _FACTOR, _DIAGONAL), _NORMAL),
        (
            lambda: dist.MultivariateStudentT(5.0, np.zeros(2), np.linalg.cholesky(_COVARIANCE)),
            stats.multivariate_t([0, 0], _COVARIANCE, df=5),
        ),
    ],
)
def test_multivariate(make, oracle):
    integrals, peak = integrals_and_peak(make)

    u, step = np.linspace(-7, 7, 281, retstep=True)
    density = oracle.pdf(np.stack(np.meshgrid(np.sinh(u), np.sinh(u)), -1))
    area = np.outer(np.cosh(u), np.cosh(u)) * step**2
    np.testing.assert_allclose(
        integrals, [np.log((area * density ** (1 + b)).sum()) for b in POWERS], atol=1e-8
    )
    np.testing.assert_allclose(peak, oracle.logpdf([0, 0]))


def test_dirichlet():
    shapes = np.array([2.0, 3.0, 4.0])
    integrals, peak = integrals_and_peak(dist.Dirichlet, shapes)

    expected, _ = integrate.dblquad(
        lambda y, x: (3360 * x * y**2 * (1 - x - y) ** 3) ** 2, 0, 1, 0, lambda x: 1 - x
    )
    np.testing.assert_allclose(integrals[-1], np.log(expected))
    np.testing.assert_allclose(peak, stats.dirichlet(shapes).logpdf([1 / 6, 2 / 6, 3 / 6]))


@pytest.mark.parametrize(
    ("family", "oracle"), [(dist.Gamma, stats.gamma(0.4)), (dist.Beta, stats.beta(0.4, 1))]
)
def test_a_pole_diverges_at_high_powers_and_has_a_finite_peak(family, oracle):
    integrals, peak = integrals_and_peak(family, 0.4, 1.0)

    edges = oracle.ppf([0, 0.5, 1])
    expected = integrate.tanhsinh(lambda y: oracle.pdf(y) ** 1.25, edges[:-1], edges[1:]).integral.sum()
    np.testing.assert_allclose(integrals[2:], [np.log(expected), np.inf], atol=1e-8)
    np.testing.assert_allclose(peak, -oracle.entropy())


@pytest.mark.quick
@pytest.mark.parametrize("shapes", [(0.3, 0.7), (5.0, 0.21), (0.5, 0.5), (1.0, 0.9)])
def test_a_beta_with_poles_has_an_integral_until_a_shape_reaches_its_limit(shapes):
    integrals, peak = integrals_and_peak(dist.Beta, *shapes)

    for b, log_integral in zip(POWERS, integrals, strict=True):
        exponents = (1 + b) * (np.array(shapes) - 1)
        if min(shapes) <= b / (1 + b):
            assert log_integral == np.inf
        else:
            area, _ = integrate.quad(lambda y: 1.0, 0, 1, weight="alg", wvar=exponents)
            assert log_integral == pytest.approx(np.log(area) - (1 + b) * special.betaln(*shapes), abs=1e-8)
    assert peak == pytest.approx(-stats.beta(*shapes).entropy())


@pytest.mark.parametrize("shape", [1e12, np.exp(40)])
def test_peaks_reach_their_normal_limits_at_huge_shapes(shape):
    """The search for a collapsing scale looks as far as exp(40)."""
    _, gamma_peak = integrals_and_peak(dist.Gamma, float(shape), 1.0)
    _, beta_peak = integrals_and_peak(dist.Beta, float(shape), 3 * float(shape))

    assert gamma_peak == pytest.approx(-np.log(2 * np.pi * shape) / 2, abs=1e-8)
    assert beta_peak == pytest.approx(-np.log(2 * np.pi * (3 / 16) / (4 * shape)) / 2, abs=1e-8)


@compiled
def integral_and_loss(family, parameters, y):
    distribution = family(*parameters)
    return log_power_integral(distribution, 0.25), -log_density(distribution, y)


# By adaptive quadrature or direct summation of SciPy's densities, at b = 0.25.
@pytest.mark.parametrize(
    ("family", "parameters", "y", "log_integral", "log_loss"),
    [
        (dist.Normal, (1.0, 2.0), 3, -0.5145932041, 2.1120857138),
        (dist.Laplace, (1.0, 2.0), 3, -0.5697171416, 2.3862943611),
        (dist.Exponential, (2.0,), 3, -0.0498567562, 5.3068528194),
        (dist.Gamma, (3.0, 2.0), 3, -0.2731760078, 2.4164810615),
        (dist.StudentT, (4.0, 1.0, 2.0), 3, -0.5690092098, 2.2318353119),
        (dist.Poisson, (7.0,), 3, -0.5816833318, 2.9540290221),
        (dist.Poisson, (5000.0,), 5050, -1.4059518076, 5.4316976045),
        (dist.NegativeBinomial2, (50.0, 0.5), 3, -1.121625388, 3.5005620608),
        (dist.BinomialProbs, (0.3, 10), 3, -0.4333038205, 1.3211512778),
        (dist.BernoulliProbs, (0.3,), 1, -0.1481419578, 1.2039728043),
    ],
    ids=name,
)
def test_reference_values(family, parameters, y, log_integral, log_loss):
    values = integral_and_loss(family, parameters, y)

    np.testing.assert_allclose(values, (log_integral, log_loss), atol=1e-8, rtol=0)
