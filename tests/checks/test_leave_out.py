"""Leave-one-out predictions against conjugate refits, and Pareto smoothing against ArviZ."""

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes._engines import pareto
from postbayes._engines.runtime.compiling import float64
from postbayes._objective.leave_out import leave_one_out

CONJUGATE = pb.NormalInverseGamma(0.0, 1.0, 2.0, 1.0)
LINE = pb.Regression("y ~ x", priors=CONJUGATE)


def left_out(posterior, **options):
    fitted = posterior._result.rows.fitted("test")
    with float64():
        return leave_one_out(fitted.task, fitted.objective, fitted.theta, **options)


def refits(table, rate=1.0, *, frequency=1.0, cluster=None):
    """Each row's Student-t predictive under the conjugate power posterior that lacks it."""
    x, y = np.column_stack([np.ones(len(table)), table["x"]]), table["y"].to_numpy()
    found = []
    for row in range(len(y)):
        gone = np.arange(len(y)) == row if cluster is None else frequency * (cluster == cluster[row])
        weights = rate * (frequency - gone)
        cov = np.linalg.inv(np.eye(2) + x.T * weights @ x)
        mean = cov @ (x.T * weights @ y)
        a, b = 2 + weights.sum() / 2, 1 + (weights @ (y - x @ mean) ** 2 + mean @ mean) / 2
        found.append((2 * a, x[row] @ mean, np.sqrt(b / a * (1 + x[row] @ cov @ x[row]))))
    return stats.t(*np.transpose(found))


def test_smoothing_agrees_with_arviz():
    from arviz_stats.base import array_stats

    log_weights = np.random.default_rng(0).normal(size=(4, 2000)) ** 2 * [[0.05], [0.2], [0.4], [1.0]]
    expected, expected_k = array_stats.psislw(-log_weights, r_eff=1.0, axis=-1)

    weights, k = pareto.smooth(log_weights)

    np.testing.assert_allclose(k, expected_k, atol=1e-8)
    np.testing.assert_allclose(np.log(weights), expected, atol=1e-8)


def test_even_weights_are_sound_and_undefined_ones_are_not():
    log_weights = np.zeros((3, 1000))
    log_weights[1, 0], log_weights[2, 0] = np.nan, 2000.0

    weights, k = pareto.smooth(log_weights)

    assert k.tolist() == [-np.inf, np.inf, np.inf]
    np.testing.assert_allclose(weights[0], 1e-3)


@pytest.mark.parametrize("rate", [1.0, 0.25, 2.0])
def test_every_measure_matches_conjugate_refits(rate):
    table = line()
    exact = refits(table, rate)

    posterior = quiet_fit(LINE, table, pb.Power(rate))
    found = left_out(posterior)

    np.testing.assert_allclose(found.log_score, exact.logpdf(table["y"]), atol=0.12)
    np.testing.assert_allclose(found.below, exact.cdf(table["y"]), atol=0.02)
    np.testing.assert_allclose(found.above, exact.sf(table["y"]), atol=0.02)
    np.testing.assert_allclose(found.centre, exact.mean(), atol=0.08)
    assert not found.unreliable.any()


def test_a_row_that_decides_the_fit_is_refitted():
    table = line()
    table.loc[7] = [12.0, 5.0]
    exact, posterior = refits(table), quiet_fit(LINE, table)

    found, rough = left_out(posterior), left_out(posterior, refit=False)

    assert np.flatnonzero(found.refitted).tolist() == np.flatnonzero(rough.unreliable).tolist() == [7]
    assert found.centre[7] == pytest.approx(exact.mean()[7], abs=0.1)
    assert found.log_score[7] == pytest.approx(exact.logpdf(table["y"])[7], abs=0.3)
    assert abs(rough.centre[7] - exact.mean()[7]) > 2


def test_one_copy_is_left_out_or_else_a_whole_cluster():
    table, rng = line(), np.random.default_rng(1)
    frequency, cluster = rng.integers(1, 4, 200), np.arange(200) // 10
    table["y"] += 0.5 * rng.normal(size=20)[cluster]
    by_row, by_cluster = (
        refits(table, frequency=frequency, cluster=each).logpdf(table["y"]) for each in (None, cluster)
    )
    assert frequency @ (by_row - by_cluster) > 5

    for each, exact in [(None, by_row), (cluster, by_cluster)]:
        found = left_out(quiet_fit(LINE, table, frequency=frequency, cluster=each), tails=False)
        assert frequency @ found.log_score == pytest.approx(frequency @ exact, abs=1.2)
        assert np.isnan(found.below).all()


@pytest.mark.parametrize(("rate", "expected"), [(1.0, -406.5769), (0.25, -400.77012), (0.0625, -398.25728)])
def test_boston_scores_match_the_closed_form(rate, expected):
    homes = pb.datasets.load("boston")
    table = pd.concat([np.log(homes["medv"]), homes[["nox", "rm", "lstat", "crim"]]], axis=1)
    model = pb.Regression("medv ~ nox + rm + lstat + crim", priors=CONJUGATE)
    posterior = quiet_fit(model, (table - table.mean()) / table.std(ddof=0), pb.Power(rate))

    assert left_out(posterior, tails=False).log_score.sum() == pytest.approx(expected, abs=0.7)


def test_a_loss_with_no_distribution_gives_only_centres():
    table = line()
    x = np.column_stack([np.ones(200), table["x"]])
    hat = x @ np.linalg.pinv(x)
    deleted = table["y"] - (table["y"] - hat @ table["y"]) / (1 - np.diag(hat))

    found = left_out(
        quiet_fit(pb.Regression("y ~ x", priors="flat"), table, pb.Gibbs(pb.losses.Squared(), 1.0))
    )

    np.testing.assert_allclose(found.centre, deleted, atol=0.02)
    assert np.isnan([found.log_score, found.below, found.above]).all()
