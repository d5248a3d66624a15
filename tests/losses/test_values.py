"""Each loss at single points, against direct integration and summation of SciPy's densities."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from postbayes import ModelError, losses
from postbayes._engines.runtime.compiling import compiled

evaluate = compiled(lambda loss, family, parameters, y: loss(family(*parameters), y))
weigh = compiled(lambda loss, family, parameters, y: loss.weights(family(*parameters), y))


@pytest.mark.parametrize(
    ("family", "parameters", "y", "log", "beta", "gamma"),
    [
        (dist.Normal, (1.0, 2.0), 3.0, 2.1120857138, 1.3191120854, 1.3851896434),
        (dist.Laplace, (1.0, 2.0), 3.0, 2.3862943611, 1.4497670803, 1.5313678813),
        (dist.Exponential, (2.0,), 3.0, 5.3068528194, 2.8997006575, 2.9279716508),
        (dist.Gamma, (3.0, 2.0), 3.0, 2.4164810615, 1.6225469186, 1.6910120831),
        (dist.StudentT, (4.0, 1.0, 2.0), 3.0, 2.2318353119, 1.3633640645, 1.4345410894),
        (dist.Poisson, (7.0,), 3.0, 2.9540290221, 1.7358587056, 1.8528878097),
        (dist.Poisson, (5000.0,), 5050.0, 5.4316976045, 2.3673306802, 2.6371742228),
        (dist.NegativeBinomial2, (50.0, 0.5), 3.0, 3.5005620608, 1.7933861219, 1.9135189819),
        (dist.BinomialProbs, (0.3, 10.0), 3.0, 1.3211512778, 0.8438234087, 0.8648804548),
        (dist.BernoulliProbs, (0.3,), 1.0, 1.2039728043, 0.9295157379, 0.9506466505),
    ],
)
def test_pointwise_values(family, parameters, y, log, beta, gamma):
    actual = compiled(lambda all_losses, *row: [loss(family(*row[1:]), row[0]) for loss in all_losses])(
        [losses.Log(), losses.Beta(), losses.Gamma(), losses.Beta(1e-9), losses.Gamma(0)], y, *parameters
    )
    np.testing.assert_allclose(actual, [log, beta, gamma, log, log], atol=2e-7)


def test_the_categorical_beta_loss_at_power_one_is_half_the_brier_score():
    probs = np.array([0.2, 0.5, 0.3])
    actual = evaluate(losses.Beta(1), dist.CategoricalProbs, (probs,), np.arange(3))
    np.testing.assert_allclose(actual, np.sum((probs - np.eye(3)) ** 2, axis=1) / 2)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.floats(0.01, 1), st.floats(-30, 30), st.floats(-12, 12), st.sampled_from([losses.Beta, losses.Gamma])
)
def test_scaling_the_data_with_the_unit_changes_nothing(power, y, log_factor, loss):
    c = 10**log_factor
    plain = evaluate(loss(power, unit=2), dist.Normal, (1.0, 3.0), y)
    assert evaluate(loss(power, unit=2 * c), dist.Normal, (c, 3 * c), y * c) == pytest.approx(plain, abs=1e-9)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(0.01, 1), st.floats(-1e6, 1e6))
def test_weights_are_the_density_over_its_peak_to_the_power(power, y):
    expected = np.exp(power * (stats.t.logpdf(y, 4, 1, 2) - stats.t.logpdf(1, 4, 1, 2)))
    assert weigh(losses.Beta(power), dist.StudentT, (4.0, 1.0, 2.0), y) == pytest.approx(expected)


def test_far_outliers_reach_the_plateau_with_no_gradient():
    loss = losses.Gamma(0.25)
    value, gradient = compiled(jax.value_and_grad(lambda mu, y: loss(dist.Normal(mu, 1.0), y)))(0.0, 1e100)
    assert (value, gradient) == (4, 0)


@pytest.mark.quick
def test_residual_losses():
    y = np.array([-4.0, 0.5, 4.0])
    actual = [
        evaluate(loss, dist.Normal, (0.0, 7.0), y)
        for loss in (losses.Squared(), losses.Quantile(0.75), losses.Huber(1, unit=2), losses.Hinge())
    ]
    np.testing.assert_allclose(actual, [[8, 0.125, 8], [1, 0.375, 3], [1.5, 1 / 32, 1.5], [1, 1, 1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: losses.MMD(normalised="no"),
        lambda: losses.Stein(robust="no"),
        lambda: losses.ScoreMatching(robust=None),
        lambda: losses.Custom(sum, per_row="no"),
        lambda: losses.Custom(sum, smooth="no"),
    ],
)
def test_a_switch_must_be_true_or_false(make):
    with pytest.raises(ModelError, match="True or False"):
        make()


@pytest.mark.parametrize("built_in", [losses.Log, losses.MMD, losses.Energy, losses.Stein, losses.Hellinger])
def test_a_change_that_a_built_in_loss_would_ignore_is_refused(built_in):
    class Changed(built_in):
        def __call__(self, distribution, y):
            return 2 * super().__call__(distribution, y)

    with pytest.raises(ModelError, match=r"Subclass losses\.Loss"):
        Changed()
