"""Alpha, Hellinger and total variation, against their values for two Normals and for counts."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import assert_moments, grid_moments
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._objective.objective import Objective
from postbayes._objective.pilots import row_losses

QUANTILES = stats.norm.ppf((np.arange(400) + 0.5) / 400)


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("m", dist.LogNormal(0, 1))), obs=y)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.Alpha(0.3, bandwidth=0.5), -np.expm1(-0.21 / 2.5) / 0.21),
        (losses.TotalVariation(bandwidth=0.5), 2 * stats.norm.cdf(0.5 / 1.25**0.5) - 1),
    ],
)
def test_two_normals_a_unit_apart(loss, expected, totals):
    # The kernel adds 0.25 to both variances.
    apart, together = totals(loss, location, {"y": QUANTILES}, [1.0, 0.0]) / 400
    assert apart == pytest.approx(expected, rel=0.02)
    assert together == pytest.approx(0, abs=0.003)


def test_total_variation_of_counts_is_exact(totals):
    y = np.array([0, 1, 1, 2, 3, 5, 2, 40])
    expected = 4 * np.abs(stats.poisson(2).pmf(np.arange(99)) - np.bincount(y, minlength=99) / 8).sum()
    assert totals(losses.TotalVariation(), counts, {"y": y}, np.log([2]))[0] == pytest.approx(expected)


def test_hellinger_is_as_narrow_as_bayes_and_ignores_outliers():
    y = np.append(3 + QUANTILES, np.full(40, 1e6))
    posterior = pb.fit(location, {"y": y}, pb.Gibbs(losses.Hellinger()), seed=0)
    assert_moments(posterior, grid_moments(lambda mu: -200 * (mu - 3) ** 2, mu=np.linspace(2, 4, 400)))
    assert list(np.flatnonzero(posterior.weights < 0.1)) == list(range(400, 440))
    curve = pb.influence(posterior, [4.0, 50.0])["mu"]
    assert curve[4.0] == pytest.approx(1 / 400, rel=0.15)
    assert abs(curve[50.0]) < 0.1 / 400


def test_a_rows_loss_is_what_deleting_it_changes():
    """For counts, n (1 − Σ √(p g)) has a closed form. The row at 7 is alone, where the slope is half of that."""
    y, means = np.array([0, 1, 1, 2, 2, 2, 3, 3, 4, 7] + [1, 2, 3] * 30), (2.0, 2.5)

    def overlap(rows, mean):
        return np.sqrt(stats.poisson(mean).pmf(np.arange(9)) * np.bincount(rows, minlength=9) * len(y)).sum()

    def deleting(row):
        changes = [-4 * (overlap(y, mean) - overlap(np.delete(y, row), mean)) for mean in means]
        return changes[1] - changes[0]

    with float64():
        problem = bind(counts, Rows({"y": y}), Record())
        objective = Objective.of(problem, losses.Hellinger()._bind(problem, lambda: (None,)))
        low, high = (row_losses(objective, np.log([mean]))[0] for mean in means)

    assert (high - low)[9] - (high - low)[3] == pytest.approx(deleting(9) - deleting(3), rel=1e-4)


def test_the_interval_of_a_scale_under_mmd_is_not_pulled_towards_0():
    y = stats.norm.ppf((np.arange(30) + 0.5) / 30)
    lower, upper = y.std(ddof=1) * np.sqrt(29 / stats.chi2.ppf([0.975, 0.025], 29))

    sigma = pb.fit("y ~ 1", {"y": y}, pb.Gibbs(losses.MMD()), seed=0).summary().loc["sigma"]

    assert sigma["lower"] < lower
    assert upper < sigma["upper"] < 1.25 * upper


def test_rows_with_predictors_are_refused():
    with pytest.raises(pb.ModelError, match="must all come from one distribution"):
        pb.fit("y ~ x", {"x": QUANTILES, "y": QUANTILES**3}, pb.Gibbs(losses.Hellinger()))
