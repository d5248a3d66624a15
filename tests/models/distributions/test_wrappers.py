"""Wrappers, shapes and centres."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.distributions import (
    centre,
    check_power_integral,
    has_closed_form,
    is_discrete,
    log_peak,
    log_power_integral,
    unwrap,
)


def normal_integral(scale):
    """At b = 1 it is the density at 0 of the difference of two draws."""
    return -np.log(2 * scale * np.sqrt(np.pi))


def test_one_scale_costs_one_value():
    distribution = dist.Normal(np.zeros(1000), 2.0).expand((5, 1000))

    assert log_power_integral(distribution, 1.0).size == log_peak(distribution).size == 1
    assert type(unwrap(distribution)) is dist.Normal


@pytest.mark.parametrize("scale", [np.array(2.0), np.array([1.0, 2.0, 3.0]), np.array([[1.0], [2.0]])])
@pytest.mark.parametrize("axes", [1, 2])
def test_independent_coordinates_add(scale, axes):
    distribution = dist.Normal(0.0, scale).expand((4, 2, 3)).to_event(axes)
    integral, peak = compiled(lambda: (log_power_integral(distribution, 1.0), log_peak(distribution)))()
    scale, summed = np.broadcast_to(scale, (4, 2, 3)), tuple(range(-axes, 0))

    integral = np.broadcast_to(integral, distribution.batch_shape)
    peak = np.broadcast_to(peak, distribution.batch_shape)

    np.testing.assert_allclose(integral, normal_integral(scale).sum(summed))
    np.testing.assert_allclose(peak, -np.log(scale * np.sqrt(2 * np.pi)).sum(summed))


def test_masked_rows_add_nothing():
    distribution = dist.Normal(0.0, 2.0).mask(np.array([True, False]))

    np.testing.assert_allclose(log_power_integral(distribution, 1.0), [normal_integral(2.0), 0])


def test_a_closed_form_is_not_evaluated_by_the_check():
    distribution = dist.Poisson(np.ones((2, 3))).to_event(1)

    assert has_closed_form(distribution)
    assert is_discrete(distribution)
    assert not jax.make_jaxpr(check_power_integral)(distribution, 0.25).eqns


def test_centre():
    class Moved(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    assert centre(dist.Cauchy(3.0, 2.0).expand((2,)).to_event(1)) == 3
    assert centre(dist.Gamma(3.0, 2.0)) == 1.5
    assert centre(dist.Bernoulli(0.3)) == 0.3
    assert centre(dist.Categorical(np.array([0.5, 0.5]))) is None
    assert centre(dist.HalfCauchy(1.0)) is None
    assert centre(dist.FoldedDistribution(dist.Normal())) is None
    assert centre(Moved()) is None


def test_centre_reads_only_the_location():
    traced = jax.make_jaxpr(centre)(dist.StudentT(0.5, 1.0, 2.0))

    assert not traced.eqns
    assert centre(dist.StudentT(0.5, 1.0, 2.0)) == 1
