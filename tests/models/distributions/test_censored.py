"""The probabilities of censored rows, against SciPy's tails."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from postbayes._data.formulas import Known
from postbayes._models.distributions import log_density, tails
from postbayes._models.distributions.censored import Censored

FAMILIES = {
    "normal": (dist.Normal, stats.norm, [(1.0, 2.0)]),
    "lognormal": (dist.LogNormal, lambda mean, sd: stats.lognorm(sd, scale=np.exp(mean)), [(1.0, 0.5)]),
    "weibull": (
        dist.Weibull,
        lambda scale, shape: stats.weibull_min(shape, scale=scale),
        [(3.0, 0.7), (3.0, 9.0)],
    ),
    "gamma": (
        dist.Gamma,
        lambda shape, rate: stats.gamma(shape, scale=1 / rate),
        [(0.3, 2.0), (4.0, 2.0), (1e4, 2.0)],
    ),
    "beta": (dist.Beta, stats.beta, [(0.3, 50.0), (2.0, 30.0), (300.0, 2000.0)]),
    "student": (
        lambda nu, mean: dist.StudentT(nu, mean, 2.0),
        lambda nu, mean: stats.t(nu, mean, 2),
        [(1.5, 1.0), (1e3, 1.0)],
    ),
}
AREAS = np.array([1e-40, 1e-8, 0.01, 0.3, 0.5])


@pytest.mark.parametrize("family", FAMILIES)
def test_tails_and_their_gradients_are_right_far_out(family):
    ours, theirs, settings = FAMILIES[family]
    codes = np.repeat([-1.0, 1.0], 2 * AREAS.size)

    def expected(parameters, y):
        return np.where(codes == 1, theirs(*parameters).logsf(y), theirs(*parameters).logcdf(y))

    @jax.jit
    def with_gradients(parameters, y):
        def log_p(point):
            return log_density(Censored(ours(*point), Known(censoring=codes)), y)

        return log_p(parameters), jax.jacfwd(log_p)(parameters)

    for parameters in np.array(settings):
        y = np.tile(np.append(theirs(*parameters).ppf(AREAS), theirs(*parameters).isf(AREAS)), 2)
        with jax.enable_x64(True):
            values, gradients = with_gradients(parameters, y)
        steps = 1e-6 * np.diag(parameters)
        differences = [
            (expected(parameters + step, y) - expected(parameters - step, y)) / 2e-6 for step in steps
        ]

        np.testing.assert_allclose(values, expected(parameters, y), rtol=1e-7, atol=1e-7)
        np.testing.assert_allclose(
            np.asarray(gradients).T * parameters[:, None], differences, rtol=1e-4, atol=1e-4
        )


def test_a_normal_tail_goes_on_where_it_would_underflow():
    y = np.array([29.0, 31.0, 40.0, 1e4])
    with jax.enable_x64(True):
        values = jax.jit(log_density)(Censored(dist.Normal(), Known(censoring=np.ones(4))), y)

    np.testing.assert_allclose(values, stats.norm.logsf(y), rtol=1e-12)


def test_intervals_in_either_tail_and_from_zero():
    lower, upper = np.array([0.0, 1e-9, 0.5, 20.0, 1.0]), np.array([0.5, 2e-9, 2.0, 21.0, 1.0])
    known = Known(censoring=np.array([2.0, 2, 2, 2, 0]), lower=lower, upper=upper)
    with jax.enable_x64(True):
        values = jax.jit(log_density)(Censored(dist.Weibull(1.0, 2.0), known), (lower + upper) / 2)

    intervals = -(lower[:4] ** 2) + np.log(-np.expm1(lower[:4] ** 2 - upper[:4] ** 2))
    np.testing.assert_allclose(values, [*intervals, np.log(2) - 1], rtol=1e-10)


def test_a_late_entry_conditions_on_surviving_to_it():
    y, entry = np.array([2.0, 2.0, 2.0]), np.array([1.0, 1.0, 0.0])
    with jax.enable_x64(True):
        rows = Censored(dist.Weibull(1.0, 2.0), Known(censoring=np.array([0.0, 1, 1]), entry=entry))
        values, (below, above) = jax.jit(lambda rows: (log_density(rows, y), tails(rows, y)))(rows)

    np.testing.assert_allclose(values, [np.log(4) - 3, -3, -4])
    np.testing.assert_allclose(above, np.exp([-3, -3, -4]))
    np.testing.assert_allclose(below, [1 - np.exp(-3), 1, 1])
