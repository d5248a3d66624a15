"""The scores of mixed models against ratios of marginal likelihoods, p(left | rest) = Z(all) / Z(rest), on a grid."""

import numpy as np
import numpyro.distributions as dist
import pytest
from mixed_models import grouped
from oracles import warnings_ignored
from scipy import stats
from scipy.special import logsumexp

import postbayes as pb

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
