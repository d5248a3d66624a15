"""How a regression reads its table."""

import numpy as np
import pandas as pd
import polars
import pytest
from oracles import line

import postbayes as pb


def test_dropna_removes_the_same_rows_from_everything():
    table = line(202).assign(unused=np.nan, shift=lambda t: t.index / 50, copies=lambda t: 1 + t.index % 2)
    table.loc[2, "y"] = table.loc[5, "x"] = np.nan
    formula = "y ~ x + offset(shift)"
    with pytest.raises(pb.DataError, match=r'(?s)"y".*"x"|"x".*"y"'):
        pb.fit(formula, table)

    dropped = pb.fit(formula, table, dropna=True, frequency=table.copies.to_numpy(), seed=0)

    clean = pb.fit(formula, table.drop([2, 5]), frequency="copies", seed=0)
    np.testing.assert_array_equal(dropped.draws["x"], clean.draws["x"])
    assert dropped.info["rows_dropped"] == 2
    assert list(table.index.difference(dropped.weights.index)) == [2, 5]


def test_a_series_beside_the_table_is_matched_by_label():
    table = line()
    copies = pd.Series(1 + (table.x > 0), name="copies")
    shuffled = pb.fit("y ~ x", table, frequency=copies.sample(frac=1, random_state=0), seed=0)
    np.testing.assert_array_equal(
        shuffled.draws["x"], pb.fit("y ~ x", table, frequency=copies, seed=0).draws["x"]
    )


def test_every_kind_of_table_gives_the_same_fit(tmp_path):
    table = line().assign(x=lambda t: np.round(10 * t.x), kind=["a", "b"] * 100)
    table.to_csv(tmp_path / "table.csv", index=False)
    expected = pb.fit("y ~ x + kind", table, seed=0).draws["x"]
    columns = table.to_dict("list")
    others = [
        table.astype({"x": "Int64", "kind": "category"}),
        table.astype({"x": "float32", "kind": "string"}),
    ]
    for variant in [
        *others,
        table.astype(object),
        columns,
        polars.DataFrame(columns),
        tmp_path / "table.csv",
    ]:
        np.testing.assert_allclose(pb.fit("y ~ x + kind", variant, seed=0).draws["x"], expected, rtol=1e-9)


def test_an_empty_cell_is_named_and_the_others_get_their_means(tmp_path):
    table = line().assign(site=list("aabbc") * 40, arm=list("pqpqp") * 40)
    posterior = pb.fit("y ~ site * arm", table, seed=0)
    assert 'No row has site = "c" and arm = "q"' in repr(posterior).replace("\n", " ")

    posterior.save(tmp_path / "fit.nc")
    means = table.groupby(["site", "arm"], as_index=False).y.mean()
    for variant in (posterior, pb.load(tmp_path / "fit.nc")):
        predicted = variant.predict(means, mean=True)
        assert np.all(np.abs(predicted["mean"] - means.y) < 0.15 * predicted["sd"])
        with pytest.raises(pb.DataError, match='site = "c" and arm = "q"'):
            variant.predict({"site": ["a", "c"], "arm": ["q", "q"]})


def test_a_column_removed_from_the_dot_is_not_used_and_drops_no_rows():
    table = line().assign(note=[np.nan, 1.0] * 100)
    posterior = pb.fit("y ~ . - note", table, dropna=True, seed=0)
    np.testing.assert_array_equal(posterior.draws["x"], pb.fit("y ~ x", table, seed=0).draws["x"])
    assert len(posterior.predict({"x": [0.0]})) == 1
