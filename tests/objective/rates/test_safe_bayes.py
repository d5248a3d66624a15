"""SafeBayes, against batch refits of the conjugate model."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import assert_moments, quiet_fit
from scipy.special import digamma

import postbayes as pb
from postbayes import rates

BOSTON = pb.Regression("y ~ nox + rm + lstat + crim", priors=pb.NormalInverseGamma(0, 1, 2, 1))
GRID = [0.0625, 0.125, 0.25, 0.5, 1.0]
SCORES = ["R-log", "I-log", "R-square", "I-square"]

RNG = np.random.default_rng(0)
SMALL = pd.DataFrame({"x": 1 + RNG.normal(size=40)}).assign(y=lambda t: 0.5 + t.x + RNG.normal(size=40))
MEAN, COV = np.array([0.3, 0.5]), np.array([[0.6, -0.2], [-0.2, 0.4]])
ROOT = np.linalg.cholesky(COV)


def conjugate(a=6.0):
    return pb.Regression("y ~ x", priors=pb.NormalInverseGamma(MEAN, COV, a, 5))


def program(x, y, present):
    variance = numpyro.sample("variance", dist.InverseGamma(6.0, 5.0))
    beta = MEAN + ROOT @ numpyro.sample("whitened", dist.Normal(0, variance**0.5).expand([2]))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, variance**0.5).mask(present), obs=y)


def design(table):
    return np.column_stack([np.ones(len(table)), table.x]), table.y.to_numpy()


def refit(x, y, rate, a=6.0):
    inverse = np.linalg.inv(COV)
    cov = np.linalg.inv(inverse + rate * x.T @ x)
    mean = cov @ (inverse @ MEAN + rate * x.T @ y)
    left = rate * np.sum((y - x @ mean) ** 2) + (mean - MEAN) @ inverse @ (mean - MEAN)
    return mean, cov, a + rate * len(y) / 2, 5 + left / 2


def by_refits(table, place, rate, score, a=6.0, skip=0):
    """The total score, from a fresh posterior of all the rows with an earlier place."""
    total, (xs, ys) = 0, design(table)
    for row in np.flatnonzero(place >= skip):
        mean, cov, shape, b = refit(xs[place < place[row]], ys[place < place[row]], rate, a)
        x = xs[row]
        r2, q, v = (ys[row] - x @ mean) ** 2, x @ cov @ x, b / (shape - 1)
        total += {
            "R-log": (np.log(2 * np.pi * b) - digamma(shape) + shape / b * r2 + q) / 2,
            "I-log": (np.log(2 * np.pi * v) + r2 / v) / 2,
            "R-square": r2 + v * q,
            "I-square": r2,
        }[score]
    return total


def curve(model, data, rule, **options):
    return quiet_fit(model, data, pb.Power(rule), **options).info["rate_search"]["y"]


# Closed forms, checked against batch refits and quadrature.
@pytest.mark.parametrize(
    ("score", "totals", "rate"),
    [
        ("R-log", [597.04434, 537.25011, 503.12368, 485.55303, 477.75673], 1),
        ("I-log", [444.42815, 441.36848, 444.4647, 450.16382, 456.36168], 0.125),
    ],
)
def test_safe_bayes_matches_the_boston_sums(standard_boston, score, totals, rate):
    posterior = pb.fit(BOSTON, standard_boston, pb.Power(rates.SafeBayes(score=score, grid=GRID)), seed=0)
    assert posterior.info["rate_search"]["y"] == pytest.approx(totals, rel=1e-7)
    assert posterior.rate == posterior.info["rate_search"]["chosen"] == rate
    assert "not calibrated" in posterior.info["calibration"]
    assert any("order" in note for note in posterior.info["notes"])


@pytest.mark.parametrize("score", SCORES)
def test_recursion_takes_copies_one_at_a_time_and_clusters_whole(score):
    copies, cluster = 1 + np.arange(40) % 5, np.arange(40) % 7
    rule = rates.SafeBayes(score=score, grid=[0.2, 1])
    table = SMALL.loc[SMALL.index.repeat(copies)]
    for options, place in [({}, np.arange(len(table))), ({"cluster": cluster}, cluster.repeat(copies))]:
        expected = [by_refits(table, place, rate, score) for rate in (0.2, 1)]
        assert curve(conjugate(), SMALL, rule, frequency=copies, **options) == pytest.approx(expected)


@pytest.mark.quick
def test_every_rate_skips_the_same_rows_where_the_variance_has_no_mean():
    totals = curve(conjugate(0.55), SMALL, rates.SafeBayes(score="I-log", grid=[0.2, 1]))
    assert totals == pytest.approx(
        [by_refits(SMALL, np.arange(40), rate, "I-log", 0.55, 5) for rate in (0.2, 1)]
    )
    with pytest.raises(pb.FitError, match="no posterior mean"):
        curve(conjugate(0.55), SMALL, rates.SafeBayes(score="I-log"))


# The Monte Carlo error of a total is up to 2%. I-log plugs in a slightly different mean of the variance.
@pytest.mark.parametrize(("score", "clustered"), [*((score, False) for score in SCORES), ("R-log", True)])
def test_particles_match_the_conjugate_sums(score, clustered):
    present, copies, cluster = np.arange(40) != 3, 1 + np.arange(40) % 2, np.arange(40) // 4
    table, data = SMALL.loc[SMALL.index.repeat(copies * present)], {**SMALL, "present": present}
    place = cluster.repeat(copies * present) if clustered else np.arange(len(table))
    rule = rates.SafeBayes(score=score, grid=[0.1, 1], skip=1)
    totals = curve(program, data, rule, frequency=copies, cluster=cluster if clustered else None)
    assert totals == pytest.approx(
        [by_refits(table, place, rate, score, skip=1) for rate in (0.1, 1)], rel=0.06
    )


def test_a_first_row_of_a_level_does_not_decide_the_rate_under_a_vague_prior():
    # The prior mean of a Poisson rate is infinite here, and so is the score of each level's first row.
    model = pb.Regression("breaks ~ wool + tension", family="poisson")
    posterior = quiet_fit(
        model, pb.datasets.load("warpbreaks"), pb.Power(rates.SafeBayes(grid=[0.1, 0.5, 1]))
    )
    assert 4 <= posterior.info["safe_bayes"]["skipped"] <= 8
    assert max(posterior.info["rate_search"]["y"]) < 500


def test_the_conjugate_posterior_is_drawn_exactly():
    posterior = pb.fit(conjugate(), SMALL, pb.Power(0.3), seed=0)
    mean, cov, a, b = refit(*design(SMALL), 0.3)
    assert posterior.info["engine"] == "exact"
    sds = np.sqrt(np.diag(cov) * b / (a - 1))
    assert_moments(posterior, {"Intercept": (mean[0], sds[0]), "x": (mean[1], sds[1])})
    assert np.mean(posterior.draws["sigma"] ** 2) == pytest.approx(b / (a - 1), rel=0.025)
