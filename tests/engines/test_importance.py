"""Pareto smoothing, against ArviZ."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from postbayes._engines.importance import pareto_smooth

pytestmark = pytest.mark.quick


def test_smoothing_agrees_with_arviz():
    log_weights = np.random.default_rng(0).normal(size=(4, 2000)) ** 2 * [[0.05], [0.2], [0.4], [1.0]]
    expected, expected_k = array_stats.psislw(-log_weights, r_eff=1.0, axis=-1)

    weights, k = pareto_smooth(log_weights)

    np.testing.assert_allclose(k, expected_k, atol=1e-8)
    np.testing.assert_allclose(np.log(weights), expected, atol=1e-8)


def test_even_weights_are_sound_and_undefined_ones_are_not():
    log_weights = np.zeros((3, 1000))
    log_weights[1, 0], log_weights[2, 0] = np.nan, 2000.0

    weights, k = pareto_smooth(log_weights)

    assert k.tolist() == [-np.inf, np.inf, np.inf]
    np.testing.assert_allclose(weights[0], 1e-3)
