"""What the result offers, against the exact Student-t predictive of a conjugate regression."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit, warnings_ignored
from scipy import stats

import postbayes as pb
from postbayes import losses

TABLE = line(12)
NEW = pd.DataFrame({"x": [-3.0, 0.0, 8.0], "y": [-4.0, 3.0, 15.0]}, index=["low", "mid", "far"])


@pytest.fixture(scope="module")
def posterior():
    return pb.fit(
        pb.Regression("y ~ x", priors=pb.NormalInverseGamma(0, 4, 2, 1)),
        TABLE,
        pb.Power(0.8),
        seed=0,
        draws=16000,
    )


def exact(with_noise=True):
    x, y, new = (
        np.column_stack([np.ones(12), TABLE.x]),
        TABLE.y.to_numpy(),
        np.column_stack([np.ones(3), NEW.x]),
    )
    cov = np.linalg.inv(np.eye(2) / 4 + 0.8 * x.T @ x)
    mean = cov @ (0.8 * x.T @ y)
    a, b = 2 + 0.8 * 6, 1 + (0.8 * np.sum((y - x @ mean) ** 2) + mean @ mean / 4) / 2
    return stats.t(2 * a, new @ mean, np.sqrt(b / a * (with_noise + np.sum(new @ cov * new, axis=1))))


@pytest.mark.parametrize("mean", [False, True])
def test_predict(posterior, mean):
    truth = exact(not mean)
    predicted = posterior.predict(NEW[["x"]], 0.9, mean=mean)

    assert (list(predicted.index), list(predicted)) == (list(NEW.index), ["mean", "sd", "lower", "upper"])
    expected = np.column_stack([truth.mean(), truth.std(), *truth.interval(0.9)])
    assert np.all(np.abs(predicted - expected) < 0.08 * truth.std()[:, None])


def test_log_score(posterior):
    scores = posterior.log_score(NEW)
    assert list(scores.index) == list(NEW.index)
    np.testing.assert_allclose(scores, exact().logpdf(NEW.y), atol=0.06)


def test_sample_predictive(posterior):
    draws = posterior.sample_predictive(pd.concat([NEW, NEW]))
    assert stats.kstest(exact().cdf(draws[::8, :3])[:, 2], "uniform").pvalue > 0.001
    assert np.corrcoef(draws[:, 1], draws[:, 4])[0, 1] < 0.2  # Twin rows share parameters, and not noise.
    assert not np.array_equal(posterior.sample_predictive(NEW, seed=5), draws[:, :3])


@pytest.fixture(scope="module")
def overdispersed():
    table = line().assign(y=np.random.default_rng(0).negative_binomial(3, 0.1, 200))
    return table, quiet_fit(pb.Regression("y ~ x", family="poisson"), table, draws=400)


def test_a_rows_prediction_does_not_depend_on_its_neighbours(overdispersed):
    table, poisson = overdispersed
    for fitted in (poisson, quiet_fit("y ~ poly(x, 2)", table, draws=400)):
        with warnings_ignored():
            pd.testing.assert_frame_equal(
                fitted.predict(table[150:151]), fitted.predict(table[::-1]).loc[[150]]
            )


@pytest.mark.quick
def test_summary(posterior):
    summary = posterior.summary(prob=0.5)
    assert list(summary) == ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat"]
    assert np.mean(posterior.draws["x"] < summary.lower["x"]) == pytest.approx(0.25, abs=0.001)
    with pytest.raises(pb.ModelError, match="prob"):
        posterior.summary(95)


@pytest.mark.quick
def test_it_cannot_be_changed(posterior):
    with pytest.raises(ValueError, match="read-only"):
        posterior.draws["x"][0] = 0
    with pytest.raises(AttributeError):
        posterior.rate = 2
    posterior.info["priors"].clear()
    posterior.draws.clear()
    assert posterior.info["priors"]
    assert copy.deepcopy(posterior) is posterior
    with pytest.raises(pb.ModelError, match="save"):
        pickle.dumps(posterior)
    assert type(posterior.draws["x"]) is np.ndarray


def test_info_is_plain_data_and_is_printed():
    fitted = quiet_fit("calls ~ year", pb.datasets.load("phones"), pb.Robust())
    assert json.loads(json.dumps(fitted.info, allow_nan=False)) == fitted.info
    for words in [
        "Robust()",
        "StudentT(4, 0,",
        "InverseGamma",
        "Discounted 7 of 24 rows",
        "sandwich (HC3)",
        "seed 0",
    ]:
        assert words in repr(fitted)


def test_users_text_stays_text_in_a_notebook():
    table = line().rename(columns={"x": "<b>x"})
    for result in (pb.fit("y ~ `<b>x`", table, seed=0), pb.compare("y ~ `<b>x`", table, seed=0)):
        assert "<b>" not in result._repr_html_()
        assert "&lt;b&gt;x" in result._repr_html_()


def test_a_loss_with_no_distribution_predicts_what_it_fitted():
    fitted = pb.fit("y ~ x", line(), pb.Gibbs(losses.Quantile(0.9)), seed=0)
    predicted = fitted.predict({"x": [0.0]})
    assert abs(predicted["mean"][0] - (1 + stats.norm.ppf(0.9))) < 3 * predicted["sd"][0] < 0.6
    for method in (fitted.sample_predictive, fitted.log_score):
        with pytest.raises(pb.ModelError, match="fits none"):
            method(NEW)


def test_bayes_warns_when_its_intervals_miss_the_fitted_rows(overdispersed):
    table, fitted = overdispersed
    with pytest.warns(pb.FitWarning, match="cover only") as caught:
        fitted.predict(table)
    assert caught[0].filename == __file__


def test_a_level_that_was_never_fitted_is_refused():
    fitted = pb.fit("y ~ side", line().assign(side=["left", "right"] * 100), seed=0)
    with pytest.raises(pb.DataError, match=r'(?s)"side".*"middle"'):
        fitted.predict({"side": ["middle"]})


def test_compare_lays_posteriors_side_by_side():
    table = line()
    table.loc[:4, "y"] += 30
    comparison = pb.compare("y ~ x", table, seed=3)

    assert list(comparison.posteriors) == ["Bayes", "Robust"]
    alone = pb.fit("y ~ x", table, pb.Robust(), seed=3).summary()
    pd.testing.assert_frame_equal(comparison.table["Robust"], alone[["mean", "sd", "lower", "upper"]])
    assert "Discounted 5 of 200 rows (weight below 0.1): 0, 1, 2, 3, 4" in repr(comparison)
