"""The robust process: its accuracy, its invariances, and what it warns of."""

import numpy as np
import pandas as pd
import pytest

import postbayes as pb

MODEL = pb.GaussianProcess("y ~ x")


def contaminated(table, case, seed):
    rng = np.random.default_rng([1, seed])
    among = np.flatnonzero(np.abs(np.sin(table["x"])) > 0.8) if case == "peaks" else len(table)
    bad = rng.choice(among, 0 if case == "clean" else len(table) // 10, replace=False)
    table = table.copy()
    table.loc[bad, "y"] = 0.0 if case == "peaks" else table["y"][bad] + rng.uniform(3, 9, len(bad))
    return table, bad


@pytest.mark.filterwarnings("ignore:Discounted rows that lie between")
@pytest.mark.parametrize(("case", "height"), [("clean", 1), ("raised", 1), ("peaks", 5)])
@pytest.mark.parametrize(("is_given", "allowed"), [(True, 1.2), (False, 1.3)])
def test_it_is_nearly_as_accurate_as_a_fit_to_the_inliers(wave, grid, case, height, is_given, allowed):
    given = {"lengthscale": 1.5, "amplitude": height, "sigma": 0.3} if is_given else {}
    model, errors = pb.GaussianProcess("y ~ x", kernel="rbf", **given), []
    for seed in range(5):
        table, bad = contaminated(wave(100, seed, height), case, seed)
        fits = [pb.fit(model, table, pb.Robust(), draws=1), pb.fit(model, table.drop(bad), draws=1)]
        errors.append(
            [np.mean((each.predict(grid)["mean"] - height * np.sin(grid["x"])) ** 2) for each in fits]
        )
        assert (fits[0].weights[bad] == 0).all()

    robust, inliers = np.sqrt(np.mean(errors, axis=0))
    assert robust < allowed * inliers


def test_it_beats_the_ordinary_process_threefold_when_outliers_lie_at_the_prior_mean(wave, grid):
    table = contaminated(wave(height=5), "peaks", 0)[0]

    fits = pb.compare(MODEL, table, seed=1).posteriors.values()

    bayes, robust = (np.linalg.norm(each.predict(grid)["mean"] - 5 * np.sin(grid["x"])) for each in fits)
    assert 3 * robust < bayes


def test_one_sided_outliers_leave_no_bias_in_a_large_sparse_fit(wave, grid):
    table, bad = contaminated(wave(10_000), "raised", 0)
    model = pb.GaussianProcess("y ~ x", kernel="rbf", lengthscale=2, amplitude=1, sigma=0.3)

    robust = pb.fit(model, table, pb.Robust(), seed=1).predict(grid, mean=True)

    inliers = pb.fit(model, table.drop(bad), seed=1).predict(grid, mean=True)
    assert np.mean(((robust["mean"] - inliers["mean"]) / inliers["sd"]) ** 2) < 0.5**2


def test_how_far_out_an_outlier_lies_does_not_matter(wave, grid):
    table, found = wave(), []
    for value in (50, 1e9, 1e200):
        table.loc[[3, 4], "y"] = value, -value
        found.append(pb.fit(MODEL, table, pb.Robust(), seed=1).predict(grid))

    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=0.005)


@pytest.mark.filterwarnings("ignore:The curve follows a peak")
def test_a_narrow_peak_is_not_taken_for_outliers():
    x = np.linspace(0, 10, 200)
    y = 20 * np.exp(-((x - 5) ** 2) / 0.05) + 0.3 * np.random.default_rng(0).normal(size=200)

    posterior = pb.fit(MODEL, {"x": x, "y": y}, pb.Robust(), seed=1)

    assert posterior.predict({"x": [5.0]})["mean"].item() == pytest.approx(20, abs=1)


@pytest.mark.parametrize("update", [pb.Bayes(), pb.Robust()])
def test_frequencies_equal_the_expanded_table_in_any_order(wave, update):
    table = contaminated(wave(60), "raised", 0)[0].round({"x": 0})
    table["n"] = np.random.default_rng(0).integers(0, 3, 60)
    expanded = table.loc[table.index.repeat(table["n"])].sample(frac=1, random_state=0)

    counted, whole = (
        pb.fit(MODEL, table, update, frequency="n", seed=1),
        pb.fit(MODEL, expanded, update, seed=1),
    )

    pd.testing.assert_frame_equal(counted.summary(), whole.summary())
    np.testing.assert_allclose(counted.weights[expanded.index], whole.weights)
    assert counted.info["rows"] == len(expanded)


@pytest.mark.parametrize("update", [pb.Bayes(), pb.Robust()])
def test_units_do_not_matter(wave, grid, update):
    table = contaminated(wave(), "raised", 0)[0]
    moved = pd.DataFrame({"x": 1.7e9 + 3600 * table["x"], "y": 5 + 1e-6 * table["y"]})

    found = pb.fit(MODEL, moved, update, seed=1).predict(1.7e9 + 3600 * grid)

    expected = pb.fit(MODEL, table, update, seed=1).predict(grid)
    np.testing.assert_allclose((found[["lower", "upper"]] - 5) * 1e6, expected[["lower", "upper"]], atol=1e-3)


def test_check_names_the_outliers_and_advises_the_robust_fit(wave):
    table = wave().rename(index="r{}".format)
    assert pb.check(pb.fit(MODEL, table, seed=1)).ok
    table.loc[["r7", "r40"], "y"] += 4

    result = pb.check(pb.fit(MODEL, table, seed=1))

    assert (result.ok, result.outliers, result.advice) == (False, ["r7", "r40"], pb.Robust())
    mended = pb.check(pb.fit(MODEL, table, result.advice, seed=1))
    assert (mended.ok, mended.outliers) == (True, ["r7", "r40"])


@pytest.mark.parametrize(
    ("settings", "response", "message"),
    [
        ({}, "y + 6 * (4 < x < 4.2)", "burst of faults"),
        ({}, "exp((y - sin(x)) * 3)", "skewness"),
        ({}, "y * (y > 0.9)", "tied values"),
        ({"lengthscale": 50, "amplitude": 1, "kernel": "rbf"}, "y", "misses detail"),
        ({"sigma": 0.15, "lengthscale": 2}, "y", "too narrow"),
        ({"inducing": 3}, "y", "inducing points miss"),
    ],
)
def test_a_doubtful_fit_warns(wave, settings, response, message):
    table = wave(150)

    with pytest.warns(pb.FitWarning) as caught:
        pb.fit(
            pb.GaussianProcess("y ~ x", **settings), table.assign(y=table.eval(response)), pb.Robust(), seed=1
        )

    assert any(message in str(each.message) for each in caught)


def test_a_run_of_faults_that_is_believed_names_the_fit_that_discounts_it(wave):
    table = wave(150, seed=1).eval("y = y + 6 * (4 < x < 4.5)")
    with pytest.warns(pb.FitWarning, match="another fit discounts"):
        length, amplitude, sigma = (
            pb.fit(MODEL, table, pb.Robust(), seed=1).info["rival_hyperparameters"].values()
        )

    with pytest.warns(pb.FitWarning, match="burst of faults"):
        rival = pb.fit(
            pb.GaussianProcess("y ~ x", lengthscale=length, amplitude=amplitude, sigma=sigma),
            table,
            pb.Robust(),
            seed=1,
        )

    np.testing.assert_array_equal(rival.weights == 0, table["x"].between(4, 4.5))


def test_check_finds_unequal_noise(wave):
    table = wave(200).eval("y = sin(x) + (y - sin(x)) * x / 3")

    verdicts = pb.check(pb.fit(MODEL, table, seed=1)).table.set_index("check")["verdict"]

    assert verdicts["equal noise"] == "warn"


def test_exact_copies_that_hide_the_noise_are_reported(wave):
    with pytest.warns(pb.FitWarning, match="Exact copies"):
        pb.fit(MODEL, wave(30), frequency=np.full(30, 3), seed=1)
