"""A file that is saved without data holds nothing about single rows, by any road."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from leaks import leaks
from oracles import quiet_fit, warnings_ignored

import postbayes as pb
from postbayes._posterior.storage import container

OLD = Path(__file__).with_name("format-1")


@pytest.fixture(scope="module")
def staff(table):
    return table.set_axis([f"Person{i:02}" for i in range(60)])


def test_the_search_finds_what_a_file_with_data_holds(staff, path):
    quiet_fit("y ~ x", staff, pb.Robust(), draws=400).save(path, data=True)
    assert {"Person07", repr(staff["y"].iloc[7]), "/weights"} <= set(leaks(path, staff.index, staff["y"]))


def test_weights_and_labels_leave_the_file_and_come_back_with_the_rows(staff, path):
    posterior = quiet_fit("y ~ x", staff, pb.Robust(), draws=400)
    posterior.save(path)
    bare = pb.load(path)

    assert leaks(path, staff.index, staff["x"], staff["y"]) == []
    with pytest.raises(pb.DataError, match=r"load\(path, data=rows\)"):
        bare.weights  # noqa: B018
    assert "Discounted 1 of 60 rows" in repr(bare)
    assert "Person07" in repr(pb.load(path, data=staff))
    pd.testing.assert_series_equal(pb.load(path, data=staff).weights, posterior.weights)

    pb.load(path, data=staff).save(path, data=True)
    pd.testing.assert_series_equal(pb.load(path).weights, posterior.weights)
    pb.load(path).save(path)
    assert leaks(path, staff.index, staff["x"], staff["y"]) == []


def test_rows_that_were_set_aside_are_found_again(staff, path):
    noise = np.exp(1.2 * np.random.default_rng(0).normal(size=60))
    rows = staff.assign(y=staff["x"] + noise + 500 * (np.arange(60) < 3))
    posterior = quiet_fit("y ~ x", rows, pb.Robust(), draws=400)
    posterior.save(path)
    loaded = pb.load(path, data=rows)

    assert posterior.info["reading"] == "mean"
    assert leaks(path, rows.index, rows["x"], rows["y"]) == []
    assert loaded.weights[:3].tolist() == [0, 0, 0]
    pd.testing.assert_series_equal(loaded.weights, posterior.weights)
    pd.testing.assert_frame_equal(pb.check(loaded).table, pb.check(posterior).table)
    pd.testing.assert_frame_equal(pb.Comparison({"": loaded}).scores, pb.Comparison({"": posterior}).scores)


def test_notes_warnings_and_lines_of_a_file_name_no_row(staff, path):
    rows = pd.concat([staff, pd.DataFrame({"y": [1.0]}, ["Absent"])])
    rows.loc["Person03", "x"] = 400.123456789
    csv = path.with_name("staff.csv")
    csv.write_text(f"Notes: ask Person11\n\n{rows.to_csv()}", "utf-8")
    posterior = quiet_fit("y ~ x", csv, pb.Gibbs(pb.losses.Log()), draws=400, dropna=True)
    posterior._info["notes"].append('A remark on "Person05" and "Person06".')
    assert all(name in str(posterior.info) for name in ("Absent", "Person11"))

    posterior.save(path)

    assert leaks(path, rows.index, staff["y"], rows["x"].dropna()) == []
    assert "Dropped 1 row with missing values." in pb.load(path).info["notes"]


def test_a_column_of_names_that_the_formula_only_compares_is_left_out(staff, path):
    quiet_fit('y ~ I(name %in% c("a", "b"))', staff.assign(name=[*"aabbb", *staff.index[5:]])).save(path)
    assert leaks(path, staff.index, staff["y"]) == []


@pytest.mark.parametrize(
    ("formula", "update", "reason"),
    [
        ("y ~ g", pb.Bayes(), 'only one row where "g" is "alone"'),
        ("y ~ h * k", pb.Bayes(), 'row "Person00" a coefficient to itself'),
        ("y ~ x", pb.Bootstrap(pb.losses.Quantile(0.5)), "passes exactly through"),
        (None, pb.Bootstrap(pb.losses.Quantile(0.5)), "values of single rows"),
    ],
)
def test_a_fit_that_is_made_of_its_rows_needs_data(staff, path, formula, update, reason):
    rows = staff.assign(g=["alone", *"ab" * 29, "a"], h=[*"a" * 30, *"b" * 30], k=["u", *"v" * 39, *"u" * 20])
    posterior = quiet_fit(formula, rows if formula else staff["y"], update, draws=100)
    with pytest.raises(pb.DataError, match=f"{reason}.*data=True"):
        posterior.save(path)
    assert not path.exists()


def grouped(g, x, y=None):
    effects = numpyro.sample("effects", dist.Normal(0.0, 3.0).expand([3]))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", effects[g] + x / 1e6), 1.0), obs=y)


def test_a_site_with_a_value_for_each_row_is_left_out_and_computed_again(staff, path):
    data = {"g": np.arange(60) % 3, "x": 1_234_567 + 7919 * np.arange(60) ** 2, "y": staff["y"].to_numpy()}
    posterior = quiet_fit(grouped, data, draws=400)
    posterior.save(path)

    assert leaks(path, [data["x"].min(), data["x"].max()], data["y"]) == []
    assert list(pb.load(path).summary().index) == ["effects[0]", "effects[1]", "effects[2]"]
    predicted = pb.load(path, model=grouped).predict(data, mean=True)
    pd.testing.assert_frame_equal(predicted, posterior.predict(data, mean=True))
    np.testing.assert_allclose(pb.load(path, model=grouped, data=data).draws["mu"], posterior.draws["mu"])

    with pytest.raises(pb.DataError, match=r'"effects\[2\]" describes a single row'):
        quiet_fit(grouped, data | {"g": np.append(np.arange(59) % 2, 2)}, draws=400).save(path)


def test_the_sums_that_verify_rows_hardly_depend_on_their_order(staff, path):
    stored = []
    for rows in (staff, staff.iloc[::-1]):
        quiet_fit("y ~ x", rows, draws=400).save(path)
        stored.append(container.read(path)[1]["fit"]["sums"])
    for part, sums in stored[0].items():
        if np.ndim(sums):
            np.testing.assert_allclose(sums, stored[1][part], atol=1e-6)
        else:
            assert sums == round(float(sums), 2)


def test_a_file_of_format_1_keeps_its_weights_until_it_is_saved_without_data(path):
    old = pb.load(OLD.with_suffix(".nc"))
    rows = old._source.data
    old.save(path)

    assert len(old.weights) == 24
    assert leaks(path, [], rows["calls"] + 1e-3) == []
    assert "Discounted 7 of 24 rows" in repr(pb.load(path))
    pd.testing.assert_series_equal(pb.load(path, data=rows).weights, old.weights)
    with warnings_ignored():
        pd.testing.assert_frame_equal(pb.load(path).predict(rows), old.predict(rows))
    with pytest.raises(pb.DataError, match="made of its rows"):
        pb.load(OLD / "None-Urn.nc").save(path)
