"""The scores of mixed models against ratios of marginal likelihoods, p(left | rest) = Z(all) / Z(rest), on a grid."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from mixed_models import grouped
from oracles import warnings_ignored
from scipy import stats
from scipy.special import gammaln, logsumexp

import postbayes as pb
from postbayes._report import repeat

PRIORS = {"Intercept": dist.Normal(0.0, 2.0), "sd(Intercept|g)": dist.HalfNormal(1.0)}
NOISE = {"sigma": dist.HalfNormal(1.0)}
NORMAL = pb.Regression("y ~ 1 + (1|g)", priors=PRIORS | NOISE)
TABLE = grouped(8, 4)


def scores_of(model, table, update=None, **options):
    with warnings_ignored():
        return pb.compare(model, table, {"fit": update or pb.Bayes()}, seed=0, **options).scores.loc["fit"]


def normal_evidence(table, factors):
    """log Z of Normal rows. The mean is integrated exactly, and the sds on a grid."""
    sds = np.array(np.meshgrid(*[np.arange(0.1, 3, 0.2)] * (len(factors) + 1))).reshape(len(factors) + 1, -1)
    codes = [np.arange(len(table)), *(table[name].to_numpy() for name in factors)]
    covariance = 4 + np.tensordot(sds.T**2, [own[:, None] == own for own in codes], 1)
    y = table["y"].to_numpy()
    squares = np.linalg.solve(covariance, y[:, None])[..., 0] @ y
    log_likelihood = -(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    return logsumexp(log_likelihood - np.sum(sds**2, axis=0) / 2)


def exact_scores(evidence, table, labels):
    whole = evidence(table)
    return np.array([whole - evidence(table[labels != label]) for label in np.unique(labels)])


@pytest.mark.parametrize("leave_out", ["g", "pair", None])
def test_normal_rows_groups_and_sets_of_groups_are_left_out(leave_out):
    table = TABLE.assign(pair=TABLE["g"] // 2)
    labels = table.index if leave_out is None else table[leave_out]
    exact = exact_scores(lambda rows: normal_evidence(rows, ["g"]), table, labels)

    scores = scores_of(NORMAL, table, leave_out=leave_out)

    assert scores["log_score"] == pytest.approx(exact.sum(), abs=0.25)
    assert scores["se"] == pytest.approx(exact.size * stats.sem(exact), rel=0.1)


def test_an_outlying_group_is_scored_by_a_fit_without_it():
    table = TABLE.assign(y=TABLE["y"] + 9 * (TABLE["g"] == 0))
    exact = exact_scores(lambda rows: normal_evidence(rows, ["g"]), table, table["g"])

    assert scores_of(NORMAL, table, leave_out="g")["log_score"] == pytest.approx(exact.sum(), abs=0.5)


def test_a_group_of_one_crossed_factor_is_left_out():
    table = TABLE.assign(h=np.arange(32) % 4)
    table["y"] += table["h"] / 2
    model = pb.Regression(
        "y ~ 1 + (1|g) + (1|h)", priors=PRIORS | NOISE | {"sd(Intercept|h)": dist.HalfNormal(1.0)}
    )
    exact = exact_scores(lambda rows: normal_evidence(rows, ["g", "h"]), table, table["g"])

    assert scores_of(model, table, leave_out="g")["log_score"] == pytest.approx(exact.sum(), abs=0.3)


COUNTS = pd.DataFrame({"y": [0, 1, 0, 4, 2, 3, 1, 1, 2, 9, 6, 7, 0, 0, 2, 3, 1, 5], "g": np.arange(18) // 3})


def poisson_evidence(weights):
    """log Z when the rows' densities have these powers, by a grid over the mean, the sd and each group's effect."""
    mean, sd, white = np.meshgrid(np.arange(-4, 5, 0.15), np.arange(0.05, 3.5, 0.1), np.arange(-5, 5, 0.1))
    eta, total = mean + sd * white, -(mean[:, :, 0] ** 2) / 8 - sd[:, :, 0] ** 2 / 2
    rate, log_prior = np.exp(eta), np.log(0.1) + stats.norm.logpdf(white)
    for _, rows in COUNTS.assign(weight=weights).groupby("g"):
        weight, y = rows["weight"], rows["y"]
        log_likelihood = (weight @ y) * eta - weight.sum() * rate - weight @ gammaln(y + 1)
        total += np.log(np.exp(log_likelihood + log_prior).sum(axis=2) + 1e-300)
    return logsumexp(total)


@pytest.mark.parametrize(("leave_out", "rate"), [("g", 1.0), ("g", 0.5), (None, 0.5)])
def test_counts_are_left_out_under_any_rate(leave_out, rate):
    labels = COUNTS.index.to_numpy() if leave_out is None else COUNTS["g"].to_numpy()
    exact = sum(
        poisson_evidence(np.where(labels == label, 1, rate)) - poisson_evidence(rate * (labels != label))
        for label in np.unique(labels)
    )
    model = pb.Regression("y ~ 1 + (1|g)", family="poisson", priors=PRIORS)

    scores = scores_of(model, COUNTS, pb.Power(rate), leave_out=leave_out)

    assert scores["log_score"] == pytest.approx(exact, abs=0.25)


def test_models_with_and_without_a_group_term_are_compared_and_repeated():
    flat = pb.Regression("y ~ 1", priors={"Intercept": PRIORS["Intercept"]} | NOISE)
    with warnings_ignored():
        comparison = pb.compare({"mixed": NORMAL, "flat": flat}, TABLE, leave_out="g", seed=0)
        names = {"data": TABLE}
        exec(repeat.code(comparison.posteriors, comparison, None), names)
    exact = exact_scores(lambda rows: normal_evidence(rows, []), TABLE, TABLE["g"])

    assert comparison.scores.loc["flat", "log_score"] == pytest.approx(exact.sum(), abs=0.4)
    assert 'each whole group of "g"' in repr(comparison)
    pd.testing.assert_frame_equal(names["comparison"].scores, comparison.scores)


def test_scores_that_cannot_be_had_are_explained():
    with pytest.raises(pb.DataError, match='leave_out names "G", which is not a column'):
        pb.compare(NORMAL, TABLE, leave_out="G")
    with warnings_ignored():
        comparison = pb.compare([NORMAL, "x ~ 1"], TABLE, seed=0)
    assert comparison.scores.empty
    assert "the left sides differ" in repr(comparison)
