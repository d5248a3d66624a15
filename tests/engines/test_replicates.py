"""The modes of reweighted replicates, against statsmodels' weighted fits."""

import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm

from postbayes._engines import replicates
from postbayes._engines.target import Target

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(60), RNG.normal(size=60)])
Y = 1.0 * (RNG.logistic(size=60) < 2 * X[:, 1])


class Logistic(Target):
    weights: np.ndarray

    def __call__(self, theta):
        return -self.weights @ jnp.logaddexp(0, (1 - 2 * Y) * (X @ theta))

    @property
    def cost(self):
        return 60


def test_each_replicate_reaches_its_own_mode_or_says_that_it_has_none():
    weights = RNG.exponential(size=(40, 60))
    weights[7] = (X[:, 1] > 0) == Y  # These rows are separated.
    root = np.array([[0.3, 0], [0.1, 0.5]])
    ends = replicates.find_replicate_modes(
        Logistic(np.ones(60)), weights.__getitem__, 40, np.array([3.0, -4.0]), root
    )

    assert np.flatnonzero(~ends.is_maximum).tolist() == [7]
    for index in np.flatnonzero(ends.is_maximum):
        fit = sm.GLM(Y, X, sm.families.Binomial(), freq_weights=weights[index]).fit()
        np.testing.assert_allclose(ends.theta[index], fit.params, atol=1e-3)
        np.testing.assert_allclose(
            root @ np.linalg.inv(ends.curvature[index]) @ root.T, fit.cov_params(), atol=2e-3
        )
