"""A fit comes back from its file as it went in, with or without its rows."""

import dataclasses
import datetime as dt
import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from oracles import line, quiet_fit, warnings_ignored

import postbayes as pb
from postbayes._engines.target import log_densities
from postbayes._models.regression import assembly, rough_fit

NEW = pd.DataFrame({"x": [-1.0, 0.5]})


def assert_same_fit(loaded, posterior):
    assert list(loaded.draws) == list(posterior.draws)
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary(), check_exact=True)
    assert loaded.info | {"notes": []} == posterior.info | {"notes": []}
    if loaded._result.rows.are_available:
        pd.testing.assert_series_equal(loaded.weights, posterior.weights, rtol=1e-9)


def assert_same_density(loaded, posterior):
    first, second = loaded._result.rows.fitted("test"), posterior._result.rows.fitted("test")
    points = np.vstack([second.theta[:6], 30 * second.theta[:2]])
    np.testing.assert_allclose(
        log_densities(first.objective, points), log_densities(second.objective, points)
    )


@pytest.mark.slow
def test_a_new_process_predicts_the_same_without_the_table(robust, path):
    settings_like = {"none": None, "yes": True, "nested": {"pair": (1, float("inf")), 3: [{}]}}
    posterior = pb.Posterior(dataclasses.replace(robust._result, info={**robust.info, **settings_like}))
    posterior.save(path)
    script = (
        "import pickle, sys, postbayes as pb; pickle.load = pickle.loads = None; "
        "print(pb.load(sys.argv[1]).predict({'x': [-1.0, 0.5]}).to_numpy().tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)

    assert json.loads(printed.stdout) == robust.predict(NEW).to_numpy().tolist()
    assert_same_fit(pb.load(path), posterior)
    assert pb.load(path).info == posterior.info


def test_only_data_true_stores_columns_and_then_only_the_used_ones(robust, table, path):
    def stored():
        return [name for name in table if table[name].to_numpy()[5:9].tobytes() in path.read_bytes()]

    robust.save(path)
    assert stored() == []
    with pytest.raises(pb.DataError, match=r"load\(path, data=rows\)"):
        pb.load(path).to_arviz(log_likelihood=True)
    assert list(pb.load(path).to_arviz().children) == ["posterior"]
    robust.save(path, data=True)
    assert stored() == ["x", "y"]
    tree = xr.load_datatree(path, engine="h5netcdf")
    np.testing.assert_array_equal(tree["posterior"]["x"].to_numpy().ravel(), robust.draws["x"])
    np.testing.assert_array_equal(tree["observed_data"]["y"], table["y"])


def test_rows_from_the_file_or_the_user_restore_the_calibrated_density(robust, table, path):
    robust.save(path, data=True)
    pb.load(path).save(path, data=True)
    assert_same_density(pb.load(path), robust)
    pb.load(path).save(path)
    loaded = pb.load(path, data=table[["unused", "y", "x"]].reset_index(drop=True))
    assert_same_density(loaded, robust)
    assert loaded.weights.index.tolist() == list(range(60))
    assert repr(pb.load(path, data=table)) == repr(robust)
    xr.testing.assert_allclose(pb.load(path, data=table).to_arviz(), robust.to_arviz())


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.iloc[:-1],
        lambda rows: rows.iloc[::-1],
        lambda rows: rows.assign(y=rows["y"] + 1e-4 * (np.arange(60) == 3)),
        lambda rows: rows.assign(y=rows["y"] + 1.0 * (np.arange(60) == 7)),
        lambda rows: rows.assign(x=rows["x"] * 2),
    ],
    ids=["fewer", "reversed", "one cell", "the outlier", "units"],
)
def test_other_rows_are_refused(robust, table, path, change):
    robust.save(path)
    with pytest.raises(pb.DataError, match="not the rows"):
        pb.load(path, data=change(table))


def test_a_changed_rough_fit_does_not_disturb_a_saved_one(robust, path, monkeypatch):
    robust.save(path, data=True)
    fit_roughly, standardise = rough_fit.fit_roughly, assembly.standardise

    def other_columns(raw, *rest):
        columns = standardise(raw + 1, *rest)
        return dataclasses.replace(
            columns, x=columns.x * [1, 0.5], centre=columns.centre - [0, 1], scale=columns.scale * [1, 2]
        )

    monkeypatch.setattr(assembly, "standardise", other_columns)
    monkeypatch.setattr(
        rough_fit,
        "fit_roughly",
        lambda *args, **options: dataclasses.replace(fit_roughly(*args, **options), noise=9.0, sigma=7.0),
    )
    assert_same_density(pb.load(path), robust)

    monkeypatch.setattr(assembly, "anchored_fit", lambda held, rough: rough)
    pd.testing.assert_frame_equal(pb.load(path).predict(NEW), robust.predict(NEW))
    with pytest.raises(pb.FitError, match="repeat the fit"):
        pb.load(path).to_arviz()


def test_later_edits_to_the_table_do_not_reach_the_fit(table, path):
    y, counts = table["y"].to_numpy(copy=True), 1 + np.arange(60) % 3
    data = pd.DataFrame({"x": table["x"].to_numpy(), "y": y}, copy=False)
    posterior = quiet_fit("y ~ x", data, pb.Robust(), draws=400, frequency=counts)
    kept = data.assign(frequency=counts).copy()
    y[:], counts[:] = 0, 1

    posterior.save(path, data=True)
    assert_same_density(pb.load(path), posterior)
    posterior.save(path)
    assert_same_density(pb.load(path, data=kept), posterior)
    with pytest.raises(pb.DataError, match='Add it to data as "frequency"'):
        pb.load(path, data=data)


DAYS = pd.date_range("2024-03-01", periods=60)


@pytest.mark.parametrize(
    "index",
    [
        DAYS,
        DAYS.tz_localize("Europe/Paris"),
        DAYS.to_period("D"),
        DAYS - DAYS[0],
        pd.Index([dt.date(2024, 1, 1 + i % 9) for i in range(60)]),
        pd.MultiIndex.from_product([["a/b", "é", None], DAYS[:20]], names=["who", None]),
        pd.Index([3, 3, 1] * 20),
        pd.Index([1, "1", None, 2.5, (1, 2), True] * 10),
        pd.CategoricalIndex(["b", "a"] * 30, ["b", "a", "c"], ordered=True),
        pd.interval_range(0, 60),
        pd.Index([None, *range(59)], dtype="Int64"),
        pd.RangeIndex(120, 0, -2, name="n"),
    ],
    ids=lambda index: f"{type(index).__name__}-{index.dtype}",
)
def test_row_labels_of_any_kind_come_back(table, path, index):
    posterior = quiet_fit("y ~ x", table.set_axis(index), draws=400)
    posterior.save(path, data=True)
    loaded = pb.load(path)

    pd.testing.assert_series_equal(loaded.weights, posterior.weights, check_index_type=True)
    pd.testing.assert_frame_equal(loaded._result.source.rows.data, posterior._result.source.rows.data)


def test_groups_priors_dropped_rows_and_a_dot(path):
    rng = np.random.default_rng(0)
    rows = line(60).assign(g=list("abcdef") * 10, y=rng.poisson(4, 60), n=1 + np.arange(60) % 2)
    rows.loc[4, "x"] = np.nan
    model = pb.Regression(
        "y ~ . - g + (1|g)", family="poisson", priors={"sd(Intercept|g)": dist.HalfNormal(0.3)}
    )
    posterior = quiet_fit(model, rows, draws=200, dropna=True, frequency="n")
    posterior.save(path)
    loaded, new = pb.load(path, data=rows.assign(later=1.0)), NEW.assign(g=["a", "new"])

    assert_same_fit(loaded, posterior)
    assert_same_density(loaded, posterior)
    with warnings_ignored():
        pd.testing.assert_frame_equal(loaded.predict(new, mean=True), posterior.predict(new, mean=True))
    assert list(loaded.to_arviz()["posterior"]["Intercept|g_dim_0"].values) == list("abcdef")


def test_what_a_file_cannot_hold_is_asked_for_when_needed(table, path):
    shifted = dist.TransformedDistribution(dist.Normal(0.0, 1.0), dist.transforms.AffineTransform(1.0, 2.0))
    model = pb.Regression("y ~ x", priors={"x": shifted})
    update = pb.Gibbs(
        pb.losses.Custom(lambda p, d: (d["y"] - p["Intercept"] - p["x"] * d["x"]) ** 2), rate=0.1
    )
    posterior = quiet_fit(model, table, update, draws=400)
    posterior.save(path, data=True)

    pd.testing.assert_frame_equal(pb.load(path).predict(NEW), posterior.predict(NEW))
    with pytest.raises(pb.ModelError, match=r"load\(path, model=\.\.\., update=\.\.\.\)"):
        pb.load(path).to_arviz()
    assert_same_density(pb.load(path, model=model, update=update), posterior)
    with pytest.raises(pb.ModelError, match="priors differ"):
        pb.load(path, model="y ~ x", update=update)


def straight(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    numpyro.sample("y", dist.Normal(1 + slope * x, numpyro.sample("noise", dist.HalfNormal(5.0))), obs=y)


def bent(x, y=None):
    straight(jnp.tanh(x), y)


def test_a_function_model_is_passed_again_and_a_wrong_one_refused(table, path):
    data, new = {name: table[name].to_numpy() for name in "xy"}, {"x": np.array([0.0, 1.0])}
    posterior = quiet_fit(straight, data, pb.Robust(), draws=400)
    posterior.save(path)

    assert data["x"][5:9].tobytes() not in path.read_bytes()
    assert_same_fit(pb.load(path), posterior)
    with pytest.raises(pb.ModelError, match=r"load\(path, model="):
        pb.load(path).predict(new)
    pb.load(path).save(path)
    pd.testing.assert_frame_equal(pb.load(path, model=straight).predict(new), posterior.predict(new))
    assert_same_density(pb.load(path, model=straight, data=data), posterior)
    for wrong in (bent, lambda z: None, lambda x, y=None: None, "y ~ x"):
        with pytest.raises(pb.ModelError, match=r"not the model|model is a formula"):
            pb.load(path, model=wrong)


def test_a_file_of_format_1_still_opens():
    """Robust() on the 24 phones rows, with 200 draws. Never write it again: users have files like it."""
    posterior = pb.load(Path(__file__).with_name("format-1.nc"))
    draws = posterior.draws

    with warnings_ignored():
        predicted = posterior.predict({"year": [74.0]})
    assert predicted["mean"].item() == pytest.approx((draws["Intercept"] + 74 * draws["year"]).mean())
    assert predicted[["mean", "sd"]].to_numpy().ravel() == pytest.approx([28.618957, 2.086652], rel=1e-6)
    assert (posterior.weights < 0.1).sum() == 7
    assert posterior.to_arviz()["log_likelihood"]["calls"].size == 200 * 24


def only_a_prior(y):
    numpyro.sample("mu", dist.Normal(0.0, 5.0))


def only_a_factor(y):
    numpyro.factor("rows", -((y - numpyro.sample("mu", dist.Normal(0.0, 5.0))) ** 2) / 2)


SQUARES = pb.Gibbs(pb.losses.Custom(lambda params, data: (data["y"] - params["mu"]) ** 2 / 2), rate=1)


@pytest.mark.parametrize(
    ("model", "update", "options", "group"),
    [
        (only_a_prior, SQUARES, {}, "loss"),
        (only_a_factor, pb.Bayes(), {"factors": {"rows": "data"}}, "log_likelihood"),
    ],
)
def test_models_with_no_observed_site(path, model, update, options, group):
    y = np.array([1.0, 2.0, 4.0])
    posterior = quiet_fit(model, {"y": y}, update, draws=401, **options)
    posterior.save(path, data=True)
    (values,) = pb.load(path, model=model, update=update).to_arviz()[group].data_vars.values()

    np.testing.assert_allclose(np.abs(values[0]), (y - posterior.draws["mu"][:, None]) ** 2 / 2)
    with pytest.raises(pb.ModelError, match="was made by"):
        pb.load(path, model=model, update=pb.Power(0.5))


def test_a_categorical_fit_of_a_file_with_clusters(path):
    rng, csv = np.random.default_rng(0), path.with_name("rows.csv")
    rows = pd.DataFrame(
        {"y": rng.choice(["a/b", "c", "é"], 90), "k": list("uv") * 45, "id": np.arange(90) // 2}
    )
    rows.to_csv(csv, index=False)
    model = pb.Regression("y ~ k", family="categorical")
    posterior = quiet_fit(model, csv, pb.Gibbs(pb.losses.Log()), draws=400, cluster="id")
    csv.unlink()
    posterior.save(path, data=True)

    assert_same_fit(pb.load(path), posterior)
    assert_same_density(pb.load(path), posterior)
    pd.testing.assert_frame_equal(pb.load(path).predict(rows[:2]), posterior.predict(rows[:2]))
    with pytest.raises(pb.DataError, match=r'(?s)"k".*"X"'):
        posterior.predict({"k": ["X"]})
    with pytest.raises(pb.DataError, match="clusters"):
        pb.load(path, data=rows.assign(id=np.arange(90) // 3))
