"""A file that is saved without data holds nothing about single rows, by any road."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from leaks import leaks
from oracles import line, quiet_fit, warnings_ignored

import postbayes as pb
from postbayes._errors import listing
from postbayes._results.storage import container, privacy

OLD = Path(__file__).with_name("format-1")


def test_the_search_finds_what_a_file_with_data_holds(robust, table, path):
    robust.save(path, data=True)
    assert {"Person07", repr(table["y"].iloc[7]), "/weights"} <= set(leaks(path, table.index, table["y"]))


def test_weights_and_labels_leave_the_file_and_come_back_with_the_rows(robust, table, path):
    robust.save(path)
    bare = pb.load(path)

    assert leaks(path, table.index, table["x"], table["y"]) == []
    with pytest.raises(pb.DataError, match=r"load\(path, data=rows\)"):
        bare.weights  # noqa: B018
    assert "Discounted 1 of 60 rows" in repr(bare)
    assert "Person07" in repr(pb.load(path, data=table))
    pd.testing.assert_series_equal(pb.load(path, data=table).weights, robust.weights)

    pb.load(path, data=table).save(path, data=True)
    pd.testing.assert_series_equal(pb.load(path).weights, robust.weights)
    pb.load(path).save(path)
    assert leaks(path, table.index, table["x"], table["y"]) == []


def test_rows_that_were_set_aside_are_found_again(path):
    table = line().rename(index="Person{:03}".format)
    noise = np.exp(1.2 * np.random.default_rng(0).normal(size=200))
    rows = table.assign(y=table["x"] + noise + 500 * (np.arange(200) < 3))
    posterior = quiet_fit("y ~ x", rows, pb.Robust(), draws=400)
    posterior.save(path)
    loaded = pb.load(path, data=rows)

    assert posterior.info["reading"] == "mean"
    assert leaks(path, rows.index, rows["x"], rows["y"]) == []
    assert loaded.weights[:3].tolist() == [0, 0, 0]
    pd.testing.assert_series_equal(loaded.weights, posterior.weights)
    pd.testing.assert_frame_equal(pb.check(loaded).table, pb.check(posterior).table)
    pd.testing.assert_frame_equal(pb.Comparison({"": loaded}).scores, pb.Comparison({"": posterior}).scores)


def test_notes_warnings_and_lines_of_a_file_name_no_row(table, path):
    rows = pd.concat([table, pd.DataFrame({"y": [1.0]}, ["Absent"])])
    rows.loc["Person03", "x"] = 40.123456789
    csv = path.with_name("staff.csv")
    csv.write_text(f"Notes: ask Person11\n\n{rows.to_csv()}", "utf-8")
    posterior = quiet_fit("y ~ x", csv, pb.Gibbs(pb.losses.Log()), draws=400, dropna=True)
    posterior._result.info["notes"].append('A remark on "Person05" and "Person06".')
    assert all(name in str(posterior.info) for name in ("Absent", "Person11"))

    posterior.save(path)

    assert leaks(path, rows.index, table["y"], rows["x"].dropna()) == []
    assert "Dropped 1 row with missing values." in pb.load(path).info["notes"]


AWKWARD = ['Zed "Bob" 3', 'Zed" and "Bob', 'Zed", "Bob', "Zed\nBob.", "Zed 6' 2\"", '"Zed', "Zed (Bob), \\1"]


def test_dropped_rows_lose_their_labels_whatever_the_text(table, path):
    rows = pd.concat([table, pd.DataFrame({"y": 1.0}, AWKWARD)])
    quiet_fit("y ~ x", rows, draws=400, dropna=True).save(path)

    assert leaks(path, ["Zed", "Bob"], table["y"]) == []
    assert "Dropped 7 rows with missing values." in pb.load(path).info["notes"]


@pytest.mark.quick
@pytest.mark.parametrize("label", AWKWARD)
def test_fitted_rows_lose_their_labels_whatever_the_text(label):
    labels = [label, "Ann", *AWKWARD]
    notes = [
        f'Far out are 9 rows: {listing(labels)}. See "x".',
        f'{listing(labels, 2)} moved "x".',
        f'{listing([f"mu[{label}]"])} and its like follow "x".',
    ]
    info = privacy.anonymous_info({"notes": notes}, pd.Index(labels), {"mu": (tuple(labels),)})
    assert info["notes"] == [
        'Far out are 9 rows. See "x".',
        '(not saved) moved "x".',
        '(not saved) and its like follow "x".',
    ]


def test_a_column_of_names_that_the_formula_only_compares_is_left_out(table, path):
    quiet_fit(
        'y ~ I(name %in% c("a", "b"))', table.assign(name=[*"aabbb", *table.index[5:]]), draws=400
    ).save(path)
    assert leaks(path, table.index, table["y"]) == []


@pytest.mark.parametrize(
    ("formula", "update", "reason"),
    [
        ("y ~ g", pb.Bayes(), 'only one row where "g" is "alone"'),
        ("y ~ h * k", pb.Bayes(), 'row "Person00" a coefficient to itself'),
        ("y ~ x", pb.Bootstrap(pb.losses.Quantile(0.5)), "passes exactly through"),
        (None, pb.Bootstrap(pb.losses.Quantile(0.5)), "values of single rows"),
    ],
)
def test_a_fit_that_is_made_of_its_rows_needs_data(table, path, formula, update, reason):
    rows = table.assign(g=["alone", *"ab" * 29, "a"], h=[*"a" * 30, *"b" * 30], k=["u", *"v" * 39, *"u" * 20])
    posterior = quiet_fit(formula, rows if formula else table["y"], update, draws=100)
    with pytest.raises(pb.DataError, match=f"{reason}.*data=True"):
        posterior.save(path)
    assert not path.exists()


def test_a_level_whose_other_row_was_set_aside_needs_data(table, path):
    rows = table.assign(g=np.where(np.isin(np.arange(60), [7, 8]), "pair", "rest"))
    rows["y"] = rows["x"] + np.random.default_rng(0).exponential(size=60) + 60 * (np.arange(60) == 7)
    posterior = quiet_fit("y ~ x + g", rows, pb.Robust(), draws=400)

    assert sorted(posterior.weights.iloc[7:9] < 0.01) == [False, True]
    with pytest.raises(pb.DataError, match=r'one row where "g" is "pair".*set aside.*data=True'):
        posterior.save(path)


def test_a_row_that_the_line_passes_through_needs_data(table, path):
    others = table["x"].iloc[1:]

    def with_leverage(h):
        # 1 / (1 − h) = 1 + 1/m + (x − mean)² / Σ (xᵢ − mean)², over the m other rows.
        x = others.mean() + np.sqrt((h / (1 - h) - 1 / 59) * 58 * others.var())
        return quiet_fit("y ~ x", table.assign(x=[x, *others]), draws=400)

    with_leverage(0.985).save(path)
    with pytest.raises(pb.DataError, match=r'row "Person00" a coefficient to itself.*data=True'):
        with_leverage(0.995).save(path)


def lagged(y):
    b = numpyro.sample("b", dist.Normal(0.0, 3.0).expand([2]))
    numpyro.deterministic("residuals", y[1:] - b[0] - b[1] * y[:-1])
    numpyro.deterministic("first", y[:2] - b[0])
    numpyro.deterministic("ahead", b * y[-1])
    numpyro.deterministic("plain", 2 * jnp.exp(b) - b[0])
    numpyro.sample("y", dist.Normal(b[0], jnp.exp(b[1])), obs=y)


def test_a_site_that_reads_the_rows_is_left_out_whatever_its_length(table, path):
    data = {"y": table["y"].to_numpy()}
    posterior = quiet_fit(lagged, data, draws=400)
    posterior.save(path)

    assert list(pb.load(path).draws) == ["b", "plain"]
    restored = pb.load(path, model=lagged, data=data).draws
    for name, values in posterior.draws.items():
        np.testing.assert_allclose(restored[name], values)


def grouped(g, x, y=None):
    effects = numpyro.sample("effects", dist.Normal(0.0, 3.0).expand([3]))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", effects[g] + x / 1e6), 1.0), obs=y)


def test_a_site_with_a_value_for_each_row_is_left_out_and_computed_again(table, path):
    data = {"g": np.arange(60) % 3, "x": 1_234_567 + 7919 * np.arange(60) ** 2, "y": table["y"].to_numpy()}
    posterior = quiet_fit(grouped, data, draws=400)
    posterior.save(path)

    assert leaks(path, [data["x"].min(), data["x"].max()], data["y"]) == []
    assert list(pb.load(path).summary().index) == ["effects[0]", "effects[1]", "effects[2]"]
    predicted = pb.load(path, model=grouped).predict(data, mean=True)
    pd.testing.assert_frame_equal(predicted, posterior.predict(data, mean=True))
    np.testing.assert_allclose(pb.load(path, model=grouped, data=data).draws["mu"], posterior.draws["mu"])

    with pytest.raises(pb.DataError, match=r'"effects\[2\]" describes a single row'):
        quiet_fit(grouped, data | {"g": np.append(np.arange(59) % 2, 2)}, draws=400).save(path)


def test_the_sums_that_verify_rows_hardly_depend_on_their_order(table, path):
    stored = []
    for rows in (table, table.iloc[::-1]):
        quiet_fit("y ~ x", rows, draws=400).save(path)
        stored.append(container.read(path)[1]["fit"]["sums"])
    for part, sums in stored[0].items():
        if np.ndim(sums):
            np.testing.assert_allclose(sums, stored[1][part], atol=1e-6)
        else:
            assert sums == round(float(sums), 2)


def test_a_file_of_format_1_keeps_its_weights_until_it_is_saved_without_data(path):
    old = pb.load(OLD.with_suffix(".nc"))
    rows = old._result.source.rows.data
    old.save(path)

    assert len(old.weights) == 24
    assert leaks(path, [], rows["calls"] + 1e-3) == []
    assert "Discounted 7 of 24 rows" in repr(pb.load(path))
    pd.testing.assert_series_equal(pb.load(path, data=rows).weights, old.weights)
    with warnings_ignored():
        pd.testing.assert_frame_equal(pb.load(path).predict(rows), old.predict(rows))
    with pytest.raises(pb.DataError, match="made of its rows"):
        pb.load(OLD / "None-Urn.nc").save(path)
