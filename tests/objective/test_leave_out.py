"""Leave-one-out predictions against conjugate refits."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._models.compiled import Site
from postbayes._models.distributions import tails
from postbayes._objective.leave_out import _has_slow_tails, _select_rows, leave_one_out

CONJUGATE = pb.NormalInverseGamma(0.0, 1.0, 2.0, 1.0)
LINE = pb.Regression("y ~ x", priors=CONJUGATE)


def left_out(posterior, **options):
    fitted = posterior._result.rows.fitted("test")
    with float64():
        return leave_one_out(fitted.task, fitted.objective, fitted.theta, **options)


def refits(table, rate=1.0, *, frequency=1.0, cluster=None):
    """Each row's Student-t predictive under the conjugate power posterior that lacks it."""
    x, y = np.column_stack([np.ones(len(table)), table["x"]]), table["y"].to_numpy()
    parameters = []
    for row in range(len(y)):
        gone = np.arange(len(y)) == row if cluster is None else frequency * (cluster == cluster[row])
        weights = rate * (frequency - gone)
        cov = np.linalg.inv(np.eye(2) + x.T * weights @ x)
        mean = cov @ (x.T * weights @ y)
        a, b = 2 + weights.sum() / 2, 1 + (weights @ (y - x @ mean) ** 2 + mean @ mean) / 2
        parameters.append((2 * a, x[row] @ mean, np.sqrt(b / a * (1 + x[row] @ cov @ x[row]))))
    return stats.t(*np.transpose(parameters))


@pytest.mark.parametrize("rate", [1.0, 0.25, 2.0])
def test_every_measure_matches_conjugate_refits(rate):
    table = line()
    exact = refits(table, rate)

    posterior = quiet_fit(LINE, table, pb.Power(rate))
    predicted = left_out(posterior)

    np.testing.assert_allclose(predicted.log_score, exact.logpdf(table["y"]), atol=0.12)
    np.testing.assert_allclose(predicted.below, exact.cdf(table["y"]), atol=0.02)
    np.testing.assert_allclose(predicted.above, exact.sf(table["y"]), atol=0.02)
    np.testing.assert_allclose(predicted.centre, exact.mean(), atol=0.08)
    assert not predicted.unreliable.any()


def test_a_row_that_decides_the_fit_is_refitted():
    table = line()
    table.loc[7] = [12.0, 5.0]
    exact, posterior = refits(table), quiet_fit(LINE, table)

    predicted, rough = left_out(posterior), left_out(posterior, refit=False)

    assert np.flatnonzero(predicted.refitted).tolist() == np.flatnonzero(rough.unreliable).tolist() == [7]
    assert predicted.centre[7] == pytest.approx(exact.mean()[7], abs=0.1)
    assert predicted.log_score[7] == pytest.approx(exact.logpdf(table["y"])[7], abs=0.3)
    assert abs(rough.centre[7] - exact.mean()[7]) > 2


def test_one_copy_is_left_out_or_else_a_whole_cluster():
    table, rng = line(), np.random.default_rng(1)
    frequency, cluster = rng.integers(1, 4, 200), np.arange(200) // 10
    table["y"] += 0.5 * rng.normal(size=20)[cluster]
    by_row, by_cluster = (
        refits(table, frequency=frequency, cluster=codes).logpdf(table["y"]) for codes in (None, cluster)
    )
    assert frequency @ (by_row - by_cluster) > 5

    for codes, exact in [(None, by_row), (cluster, by_cluster)]:
        posterior = quiet_fit(LINE, table, pb.Bayes(), frequency=frequency, cluster=codes)
        predicted = left_out(posterior, tails=False)
        assert frequency @ predicted.log_score == pytest.approx(frequency @ exact, abs=1.2)
        assert np.isnan(predicted.below).all()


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

    predicted = left_out(
        quiet_fit(pb.Regression("y ~ x", priors="flat"), table, pb.Gibbs(pb.losses.Squared(), 1.0))
    )

    np.testing.assert_allclose(predicted.centre, deleted, atol=0.02)
    assert np.isnan([predicted.log_score, predicted.below, predicted.above]).all()


@pytest.mark.parametrize(
    ("make", "exact", "y"),
    [
        (lambda m: dist.Beta(m, 3.0), lambda m: stats.beta(m, 3), 0.3),
        (lambda m: dist.BetaProportion(m / 10, 10.0), lambda m: stats.beta(m, 10 - m), 0.3),
        (lambda m: dist.StudentT(4.0, m, 2.0), lambda m: stats.t(4, m, 2), 0.3),
        (lambda m: dist.Gamma(m, 2.0), lambda m: stats.gamma(m, scale=0.5), 0.3),
        (lambda m: dist.NegativeBinomial2(m, 3.0), lambda m: stats.nbinom(3, 3 / (3 + m)), 2.0),
        (lambda m: dist.NegativeBinomialProbs(m, 0.4), lambda m: stats.nbinom(m, 0.6), 2.0),
        (lambda m: dist.Binomial(9, m / 10), lambda m: stats.binom(9, m / 10), 2.0),
    ],
)
def test_slow_tails_are_computed_for_the_chosen_rows_alone(make, exact, y):
    @compiled
    def below(means, y, rows):
        site = Site(jax.tree.map(lambda leaf: leaf, make(means)), y)  # As a traced model rebuilds it.
        assert _has_slow_tails((site,))
        return tails(*_select_rows(site, rows))[0]

    means, rows = np.arange(1.0, 6.0), np.array([3, 0, 1])
    np.testing.assert_allclose(below(means, np.full(5, y), rows), exact(means[rows]).cdf(y), rtol=1e-6)
