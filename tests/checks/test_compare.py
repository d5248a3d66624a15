"""The scores of a comparison against conjugate refits."""

import numpy as np
import pytest
from oracles import line, warnings_ignored
from scipy import stats

import postbayes as pb


def exact_scores(table, rate):
    x, y, scores = np.column_stack([np.ones(len(table)), table["x"]]), table["y"].to_numpy(), []
    for row in range(len(y)):
        weights = rate * (np.arange(len(y)) != row)
        cov = np.linalg.inv(np.eye(2) + x.T * weights @ x)
        mean = cov @ (x.T * weights @ y)
        a, b = 2 + weights.sum() / 2, 1 + (weights @ (y - x @ mean) ** 2 + mean @ mean) / 2
        scores.append(
            stats.t.logpdf(y[row], 2 * a, x[row] @ mean, np.sqrt(b / a * (1 + x[row] @ cov @ x[row])))
        )
    return np.array(scores)


def test_scores_are_paired_with_the_best():
    model, table = pb.Regression("y ~ x", priors=pb.NormalInverseGamma(0.0, 1.0, 2.0, 1.0)), line()
    updates = {"<cold>": pb.Power(0.02), "Bayes": pb.Bayes(), "mean": pb.Gibbs(pb.losses.Squared(), 1.0)}
    best, cold = exact_scores(table, 1.0), exact_scores(table, 0.02)
    with warnings_ignored():
        comparison = pb.compare(model, table, updates, seed=0)

    scores = comparison.scores

    assert scores.index.tolist() == ["Bayes", "<cold>"]
    assert scores.loc["Bayes"].tolist() == pytest.approx([best.sum(), stats.sem(best) * 200, 0, 0], abs=0.2)
    assert scores.loc["<cold>", "difference"] == pytest.approx(np.sum(cold - best), abs=3)
    assert scores.loc["<cold>", "difference_se"] == pytest.approx(stats.sem(cold - best) * 200, rel=0.05)
    assert "mean has no score, since Squared() fits no distribution" in repr(comparison)
    assert f"{scores.loc['Bayes', 'log_score']:.1f}" in repr(comparison)
    assert "<cold>" not in comparison._repr_html_()
