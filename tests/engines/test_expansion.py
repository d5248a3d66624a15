"""The third-order expansion, against the log of a gamma variable, whose moments are known."""

import jax.numpy as jnp
import numpy as np
from scipy.special import digamma, polygamma

from postbayes._engines import independence, modes
from postbayes._engines.expansion import Expansion
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import Target, log_densities

MIXING = np.array([[1.0, 0.5, 0.0], [0.0, 1.0, -2.0], [0.3, 0.0, 1.0]])


class LogGammas(Target):
    """Each coordinate of MIXING @ theta is the log of a Gamma(shape) variable."""

    shape: float

    def __call__(self, theta):
        logs = MIXING @ theta
        return jnp.sum(self.shape * logs - jnp.exp(logs))

    @property
    def cost(self):
        return 10_000


def expanded(shape):
    with float64():
        mode = modes.find_mode(LogGammas(shape), np.linalg.solve(MIXING, np.ones(3)))
        return mode, Expansion.checked(LogGammas(shape), mode)


def test_its_draws_have_the_shift_and_the_skew_that_a_gaussian_misses():
    shape, count = 60.0, 200_000
    mode, expansion = expanded(shape)
    sample = independence.sample(
        expansion, mode, count // 4, np.random.default_rng(0), Progress(False), insist=True
    )

    z = (sample.theta.reshape(-1, 3) @ MIXING.T - digamma(shape)) / np.sqrt(polygamma(1, shape))
    # The mode is 0.065 sd from the mean, and the skewness is −0.13.
    assert np.abs(z.mean(axis=0)).max() < 4 / np.sqrt(count)
    assert np.abs(z.std(axis=0) - 1).max() < expansion.distortion
    assert np.abs(np.mean(z**3, axis=0) - polygamma(2, shape) / polygamma(1, shape) ** 1.5).max() < 0.04


def test_it_is_refused_where_the_fourth_order_matters():
    assert expanded(10.0)[1] is None


def test_its_density_falls_away_in_the_far_tails():
    mode, expansion = expanded(60.0)
    z = 100 * np.random.default_rng(0).standard_normal((200, 3))
    assert (log_densities(expansion, mode.theta + z @ mode.root.T) <= -np.sum(z**2, axis=1) / 4 + 1e-6).all()
