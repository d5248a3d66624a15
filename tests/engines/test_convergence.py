"""R-hat and effective sample sizes, against ArviZ."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from oracles import line
from scipy.signal import lfilter

import postbayes as pb
from postbayes._engines.convergence import diagnose


@pytest.mark.quick
@pytest.mark.parametrize("length", [1000, 251])
def test_diagnostics_equal_arvizs(length):
    noise = np.random.default_rng(0).normal(size=(4, length, 6))
    draws = np.dstack(
        [lfilter([1], [1, -rho], noise[..., i]) for i, rho in enumerate([0, 0.5, 0.9, -0.5, 0, 0])]
    )
    draws[0, :, 4] += 1  # One chain is off by itself.
    draws[..., 5] = np.repeat(draws[:, ::3, 5], 3, axis=1)[:, :length]  # Ties, as rejections leave.
    axes = {"chain_axis": 0, "draw_axis": 1}

    diagnostics = diagnose(draws)

    np.testing.assert_allclose(diagnostics.r_hat, array_stats.rhat(draws, **axes), rtol=1e-4)
    np.testing.assert_allclose(diagnostics.ess_bulk, array_stats.ess(draws, **axes), rtol=0.01)
    np.testing.assert_allclose(
        diagnostics.ess_tail, array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes), rtol=0.01
    )


def test_a_constant_has_no_diagnostics():
    assert np.isnan(diagnose(np.ones((4, 100, 1)))).all()


def test_too_few_draws_are_reported_and_still_counted_exactly():
    with pytest.warns(pb.FitWarning, match="too few draws"):
        posterior = pb.fit("y ~ x", line(), draws=101, seed=0)
    assert posterior.draws["x"].shape == (101,)
