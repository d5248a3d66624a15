"""A fitted process as a posterior like any other, and what is refused."""

import numpy as np
import pandas as pd
import pytest

import postbayes as pb


@pytest.fixture(scope="module")
def table(wave):
    table = wave().assign(g=np.resize(["a", "b", "c"], 100))
    table.loc[5, "y"] = 9
    return table


@pytest.fixture(scope="module", params=[None, 60], ids=["exact", "sparse"])
def posterior(table, request):
    model = pb.GaussianProcess("y ~ x + g", lengthscale={"g": 10}, inducing=request.param)
    return pb.fit(model, table, pb.Robust(), seed=1)


def test_point_estimates_have_no_spread_and_no_draws(posterior, table):
    summary = posterior.summary()

    points = summary.index[summary["sd"].isna()]
    assert list(points) == ["lengthscale[x]", "amplitude", "sigma"]
    assert list(summary.index.drop(points)) == list(posterior.draws)
    rows = [int(name.removeprefix("f(row ").removesuffix(")")) for name in posterior.draws]
    found, expected = summary.drop(points), posterior.predict(table.loc[rows], mean=True)
    assert (np.abs(found["mean"].to_numpy() - expected["mean"]) < 4 * expected["sd"] / 4000**0.5).all()
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=4 / 8000**0.5)


def test_a_loaded_fit_answers_as_the_original(posterior, table, tmp_path):
    posterior.save(tmp_path / "fit.nc", data=True)

    loaded = pb.load(tmp_path / "fit.nc")

    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    pd.testing.assert_frame_equal(loaded.predict(table), posterior.predict(table))
    pd.testing.assert_frame_equal(pb.check(loaded).table, pb.check(posterior).table)
    np.testing.assert_allclose(loaded.sample_predictive(table[:3]), posterior.sample_predictive(table[:3]))
    assert len(loaded.plot().axes) == 2


def test_the_plot_draws_the_curve_and_marks_the_outlier(posterior, table):
    axes = posterior.plot("fit", x="x").axes[0]

    x, y = axes.lines[0].get_data()
    np.testing.assert_allclose(y, posterior.predict({"x": x, "g": ["a"] * len(x)})["mean"])
    assert [each.get_text() for each in axes.texts] == ["5"]


def test_the_report_holds_the_fit_and_the_call(table, tmp_path):
    pb.fit(pb.GaussianProcess("y ~ x", kernel="rbf"), table, pb.Robust(), seed=1).report(
        tmp_path / "fit.html"
    )

    page = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert 'alt="Plot of y"' in page
    assert "pb.GaussianProcess(" in page


def test_missing_rows_are_refused_or_dropped_on_request(wave, grid):
    model, gappy = pb.GaussianProcess("y ~ x"), wave()
    gappy.loc[2, "x"] = gappy.loc[8, "y"] = np.nan
    with pytest.raises(pb.DataError, match="dropna"):
        pb.fit(model, gappy)

    dropped = pb.fit(model, gappy, dropna=True, seed=1)

    pd.testing.assert_frame_equal(dropped.predict(grid), pb.fit(model, gappy.dropna(), seed=1).predict(grid))
    assert dropped.info["rows_dropped"] == 2


def test_a_sigma_below_rounding_error_is_raised_and_said_to_be(grid):
    model = pb.GaussianProcess("y ~ x", kernel="rbf", sigma=1e-14)

    posterior = pb.fit(model, grid.eval("y = sin(x)"), seed=1)

    assert posterior.predict({"x": [3.1]})["mean"].item() == pytest.approx(np.sin(3.1), abs=1e-5)
    assert any("sigma was raised" in each for each in posterior.info["notes"])


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        ("y ~ 1", {}, "needs a predictor"),
        ("y ~ x * g", {}, "interact already"),
        ("y ~ x + (1|g)", {}, "no group terms"),
        ("cbind(y, z) ~ x", {}, "one numeric response"),
        ("y ~ x", {"kernel": "matern25"}, "Did you mean"),
        ("y ~ x", {"kernel": "periodic"}, "period="),
        ("y ~ x", {"sigma": 0}, "above 0"),
        ("y ~ x", {"amplitude": {"x": 1}}, "above 0"),
        ("y ~ x", {"lengthscale": {"x": np.nan}}, "above 0"),
        ("y ~ x", {"inducing": True}, "inducing must be"),
        ("y ~ x", {"lengthscale": {"X": 1}}, 'Did you mean "x"'),
        ("y ~ x + g", {"period": {"g": 1}}, "no predictor that can have one"),
        ("y ~ x + I(x^2)", {"period": 3}, "Say which repeats"),
        ("y ~ x", {"amplitude": 1e200}, "out of all proportion"),
        ("y ~ x", {"lengthscale": 1e-300}, "out of all proportion"),
    ],
)
def test_a_bad_model_is_refused(table, formula, settings, message):
    with pytest.raises(pb.ModelError, match=message):
        pb.fit(pb.GaussianProcess(formula, **settings), table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": pb.Gibbs(pb.losses.Huber())}, r"Use Bayes\(\), Robust\(\)"),
        ({"update": pb.Power(pb.rates.SafeBayes())}, "Power with a number"),
        ({"cluster": "g"}, "cannot honour cluster"),
        ({"engine": "nuts"}, "closed form"),
    ],
)
def test_what_has_no_closed_form_is_refused(table, options, message):
    with pytest.raises(pb.ModelError, match=message):
        pb.fit(pb.GaussianProcess("y ~ x"), table, **options)


def test_unusable_rows_are_refused(table, wave, posterior):
    model = pb.GaussianProcess("y ~ x")
    for rows, message in [
        (table[:3], "3 rows"),
        (table.assign(y=2), "the same"),
        (table.eval("y = g"), "labels"),
    ]:
        with pytest.raises(pb.DataError, match=message):
            pb.fit(model, rows)
    with pytest.raises(pb.ModelError, match="too much memory"):
        pb.fit(pb.GaussianProcess("y ~ x", inducing="all"), wave(10_001))
    with pytest.raises(pb.DataError, match="limited to 5,000"):
        posterior.sample_predictive(wave(5001).assign(g="a"))
