"""Adam on losses whose minima are known."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

from postbayes._engines import adam


class Bowl(eqx.Module):
    unit: float

    def __call__(self, point, inputs):
        return self.unit * jnp.sum((point - 1) ** 2)


@pytest.mark.quick
@pytest.mark.parametrize("unit", [1.0, 1e-14])
def test_descent_is_free_of_units(unit):
    *_, end = adam.descend(Bowl(unit), np.zeros(2), adam.cosine_decay(0.05, 200))
    np.testing.assert_allclose(end, 1, atol=1e-3)


def test_a_guarded_step_out_of_the_domain_is_taken_back():
    def barrier(point, inputs):  # Its minimum is at 0.05, and the first step leads from 0.2 to -0.1.
        return jnp.sum(20 * point - jnp.log(point)), point[0]

    state, _, (values, points) = adam.take_steps(
        barrier, adam.initial_state(np.array([0.2])), np.full(2, 0.3), None, guarded=True
    )

    np.testing.assert_allclose(points, [0.2, -0.1], atol=1e-6)
    np.testing.assert_allclose(values, [4 - np.log(0.2), np.nan])
    assert state.point.tolist() == [0.2]
