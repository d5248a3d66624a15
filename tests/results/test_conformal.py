"""Intervals from leave-one-out residuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from oracles import line, quiet_fit, warnings_ignored

import postbayes as pb
from postbayes import losses
from postbayes._engines.runtime.compiling import float64
from postbayes._results.pointwise import predict_left_out


def test_the_bounds_are_the_jackknifes():
    table = line().assign(y=lambda t: t.x + np.exp(t.y - 1 - 2 * t.x))
    classical = smf.ols("y ~ x", table).fit()
    ordered = np.sort(classical.get_influence().resid_press)

    predicted = pb.fit("y ~ x", table, seed=0).predict({"x": [1.0]}, 0.9, conformal=True)

    expected = classical.params.sum() + ordered[[9, 190]]
    np.testing.assert_allclose(predicted[["lower", "upper"]].iloc[0], expected, atol=0.03)


def rows(kind, count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    if kind == "counts":
        return pd.DataFrame({"x": x, "y": rng.negative_binomial(2, 2 / (2 + np.exp(3 + 0.5 * x)))})
    return pd.DataFrame({"x": x, "y": x + rng.normal(size=count) * np.where(rng.random(count) < 0.2, 12, 1)})


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("kind", "update"),
    [("counts", pb.Gibbs(losses.Log())), ("tails", pb.Robust()), ("tails", pb.Gibbs(losses.Huber()))],
)
def test_new_rows_are_covered_when_the_familys_noise_is_wrong(kind, update):
    model, new = (
        pb.Regression("y ~ x", family="poisson" if kind == "counts" else "gaussian"),
        rows(kind, 500, 99),
    )
    covered = []
    for seed in range(6):
        posterior = quiet_fit(model, rows(kind, 500, seed), update, draws=400)
        with warnings_ignored():
            tables = [posterior.predict(new, 0.9, conformal=conformal) for conformal in (True, False)]
        covered.append([new.y.between(table.lower, table.upper).mean() for table in tables])
    conformal, plain = np.mean(covered, axis=0)
    assert abs(conformal - 0.9) < 3 * np.sqrt(0.09 / 500 + 0.09 / 3000)
    assert plain < 0.83
    assert kind != "counts" or tables[0].lower.min() >= 0


def test_too_few_rows_and_means_are_refused():
    posterior = pb.fit("y ~ x", line(30), seed=0)
    with pytest.raises(pb.DataError, match="at least 39 rows"):
        posterior.predict({"x": [0]}, conformal=True)
    with pytest.raises(pb.ModelError, match="not for a mean"):
        posterior.predict({"x": [0]}, conformal=True, mean=True)


def test_intervals_stay_within_the_trials():
    # As many rows as have trials in the next test, so that the two share their programs.
    table = line(150).assign(n=12, y=np.random.default_rng(0).integers(0, 13, 150))
    posterior = quiet_fit(pb.Regression("y | trials(n) ~ x", family="binomial"), table)
    predicted = posterior.predict({"x": [0, 0], "n": [1, 2]}, conformal=True)
    assert (predicted.lower.tolist(), predicted.upper.tolist()) == ([0, 0], [1, 2])


def test_rows_with_no_trials_change_nothing():
    model, rng = pb.Regression("y | trials(n) ~ x", family="binomial"), np.random.default_rng(0)
    table = line().assign(n=np.resize([0, 50, 200, 800], 200), y=lambda t: rng.binomial(t.n, 0.5))
    posterior = quiet_fit(model, table)

    predicted = posterior.predict({"x": [0, 0, 0], "n": [0, 100, 400]}, 0.9, conformal=True)

    scores = np.sort(((table.y - table.n / 2) / np.sqrt(table.n / 4)).dropna())
    expected = (scores[-7] - scores[6]) * np.array([0, 5, 10])
    np.testing.assert_allclose(predicted.upper - predicted.lower, expected, rtol=0.05)


def test_new_rows_are_scaled_as_the_fitted_ones_are():
    table = line(30).assign(y=lambda t: np.exp(2 * t.y - 4 * t.x))
    posterior = quiet_fit(pb.Regression("y ~ x", family="lognormal"), table)
    residuals = posterior._result.rows.residuals.values
    with float64():
        left = predict_left_out(posterior._result.rows.fitted("test"), score=False, tails=False)

    width = posterior.predict(table, 0.8, conformal=True)["sd"] / np.sqrt(np.mean(residuals**2))

    np.testing.assert_allclose(np.sort((table.y - left.centre) / width), residuals, rtol=1e-6)


def test_new_groups_are_refused():
    update = pb.Variational(guide="full-rank")
    posterior = quiet_fit("Reaction ~ Days + (1|Subject)", pb.datasets.load("sleepstudy"), update)
    with warnings_ignored(), pytest.raises(pb.DataError, match="groups that were fitted"):
        posterior.predict({"Days": [1], "Subject": [1]}, conformal=True)
