"""The scores of a comparison against conjugate refits."""

import numpy as np
import pytest
import statsmodels.api as sm
from oracles import line, quiet_fit, warnings_ignored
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


def survey():
    """200 rows of y = 1 + 2x + standard Normal noise, drawn far more often where that noise is large."""
    rng, population = np.random.default_rng(1), line(20_000)
    chance = np.where(population["y"] - 1 - 2 * population["x"] > 0.8, 6.0, 1.0)
    rows = rng.choice(20_000, 200, replace=False, p=chance / chance.sum())
    return population.assign(w=1 / chance).iloc[rows].reset_index(drop=True)


def test_a_design_is_compared_by_calibrated_fits_and_by_its_own_errors():
    table = survey().assign(psu=np.arange(200) % 10)
    weights, x = table["w"] / table["w"].mean(), sm.add_constant(table["x"])
    with warnings_ignored():
        comparison = pb.compare("y ~ x", table, weights="w", cluster="psu", seed=0)
    scores = np.zeros(200)
    for _, rows in table.groupby("psu").indices.items():
        kept = weights * (table["psu"] != table["psu"][rows[0]])
        residuals = table["y"] - x @ np.linalg.solve(x.T * kept @ x, x.T * kept @ table["y"])
        scores[rows] = stats.norm.logpdf(residuals[rows], 0, np.average(residuals**2, weights=kept) ** 0.5)
    mean = sm.WLS(scores, np.ones(200), weights).fit(cov_type="cluster", cov_kwds={"groups": table["psu"]})

    assert list(comparison.posteriors) == ["Calibrated", "Robust"]
    assert comparison.scores.loc["Calibrated", "log_score"] == pytest.approx(200 * mean.params.item(), abs=2)
    assert comparison.scores.loc["Calibrated", "se"] == pytest.approx(200 * mean.bse.item(), rel=0.15)
    assert 5 < comparison.table.loc["x", ("Calibrated", "df")] <= 9
    assert "at most 9 degrees of freedom" in " ".join(repr(comparison).split())


def test_a_survey_is_checked_and_predicted_as_its_population():
    posterior, new = quiet_fit("y ~ x", survey(), weights="w"), line(4000, seed=7)

    result = pb.check(posterior)

    assert set(result.table["verdict"]) == {"pass", "not applicable"}
    tempered = pb.check(quiet_fit("y ~ x", survey(), pb.Power(1.0), weights="w"))
    assert (tempered.advice, tempered.design) == (pb.Calibrated(), {"weights": "w"})
    for conformal in (None, True):
        interval = posterior.predict(new[:200], 0.5, conformal=conformal)
        ends = interval[["lower", "upper"]].sub(1 + 2 * new["x"][:200], axis=0).mean()
        # The sample's own quartiles are −0.1 and 1.4. The population's have a standard error of 0.12 here.
        np.testing.assert_allclose(ends, stats.norm.ppf([0.25, 0.75]), atol=0.3)


@pytest.mark.parametrize("formula", ["y ~ x + factor(g)", "y ~ x | g"])
def test_a_cluster_with_its_own_effect_is_not_left_out_whole(formula):
    table = line().assign(g=np.arange(200) % 20)
    residuals = sm.OLS.from_formula("y ~ x + C(g)", table).fit().get_influence().resid_press
    with warnings_ignored():
        comparison = pb.compare(formula, table, {"Bayes": pb.Bayes()}, cluster="g", seed=0)

    expected = stats.norm.logpdf(residuals, 0, residuals.std()).sum()
    assert comparison.scores["log_score"].item() == pytest.approx(expected, abs=2)
    assert "single rows are left out" in " ".join(repr(comparison).split())
