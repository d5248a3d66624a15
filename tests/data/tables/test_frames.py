from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from postbayes import DataError
from postbayes._data.tables import as_table, plain_column


def test_a_pandas_frame_keeps_its_index_and_is_not_changed():
    frame = pd.DataFrame({0: [1.0, 2.0], "y": [3.0, 4.0]}, index=["a", "a"])
    before = frame.copy()

    table = as_table(frame)
    table.iloc[0, 0] = 99
    column = plain_column(frame["y"])
    column.iloc[0] = 99

    assert (list(table), list(table.index)) == (["0", "y"], ["a", "a"])
    pd.testing.assert_frame_equal(frame, before)


def test_a_dict_takes_any_kind_of_column():
    data = {
        "list": [1, None],
        "masked": np.ma.array([1, 2], mask=[False, True]),
        "jax": jnp.array([1, np.nan]),
        "jax scalars": list(jnp.array([1, np.nan])),
        "big-endian": np.array([1, np.nan], dtype=">f8"),
        "polars": pl.Series([1, None]),
        "pandas": pd.Series([1, np.nan], index=[7, 3]),
    }

    table = as_table(data)

    assert list(table.index) == [7, 3]
    for name in data:
        np.testing.assert_equal(plain_column(table[name]).to_numpy(), [1, np.nan])


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame, "path"])
def test_columns_are_picked_from_any_kind_of_table(kind, tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n1,3\n2,4\n")
    data = path if kind == "path" else kind({"x": [1, 2], "y": [3, 4]})

    assert as_table(data, columns=lambda names: names[1:]).to_dict("list") == {"y": [3, 4]}
    assert as_table(data, columns=[]).shape == (2, 0)
    with pytest.raises(DataError, match='Did you mean "y"'):
        as_table(data, columns=["Y"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"x": [1, 2], "y": [1]}, '"y" has 1 value, but "x" has 2'),
        ({"x": pd.Series([1, 2]), "y": pd.Series([1, 2], index=[1, 0])}, "different indexes"),
        ({"x": np.ones((2, 2))}, r"shape \(2, 2\)"),
        ({"x": 4}, "list or an array"),
        ({"x": "ab"}, "list or an array"),
        ({"x": {1, 2}}, "list or an array"),
        ({1: [1], "1": [2]}, 'named "1"'),
        ({"x": []}, "no rows"),
        ({}, "empty"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), 'named "x"'),
        (pd.DataFrame({("a", "b"): [1]}), "several levels"),
        (pd.DataFrame({"x": []}), "no rows"),
        (pl.DataFrame({"x": [1]}).lazy(), "collect"),
        (pd.Series([1]), "to_frame"),
        (np.ones((2, 2)), "Give each column a name"),
        (None, "not None"),
    ],
)
def test_unusable_data(data, cause):
    with pytest.raises(DataError, match=cause):
        as_table(data)


@pytest.mark.parametrize(
    "series",
    [
        *(
            pd.Series([2, None], dtype=dtype)
            for dtype in ("float32", "Int64", "UInt8", "Float64", "int64[pyarrow]", "double[pyarrow]", object)
        ),
        pd.Series([Decimal(2), pd.NA]),
        pd.Series([Decimal(2), Decimal("NaN")]),
        pd.Series([Decimal(2), None], dtype=pd.ArrowDtype(pa.decimal128(5, 2))),
        pd.Series([2, np.nan], dtype="Sparse[float]"),
    ],
    ids=lambda series: str(series.dtype),
)
def test_numbers_become_float64(series):
    column = plain_column(series.set_axis([5, 6]).rename("x"))

    pd.testing.assert_series_equal(column, pd.Series([2.0, np.nan], index=[5, 6], name="x"))


@pytest.mark.parametrize("dtype", ["boolean", "bool[pyarrow]", object])
def test_booleans_stay_booleans(dtype):
    series = pd.Series([True, False, None], dtype=dtype)

    pd.testing.assert_series_equal(plain_column(series), pd.Series([True, False, None], dtype="boolean"))
    pd.testing.assert_series_equal(plain_column(series[:2]), pd.Series([True, False]))


@pytest.mark.parametrize("dtype", [object, "string", "string[pyarrow]", pd.ArrowDtype(pa.string())])
def test_text_has_sorted_levels(dtype):
    column = plain_column(pd.Series(["sand", None, "None", "NA", "sand"], dtype=dtype))

    assert list(column.cat.categories) == ["NA", "None", "sand"]
    assert column.cat.codes.tolist() == [2, -1, 1, 0, 2]


def test_a_categorical_keeps_its_order():
    column = plain_column(pd.Series(pd.Categorical([10, 2, None], categories=[10, 2])))

    assert (list(column.cat.categories), column.cat.codes.tolist()) == (["10", "2"], [0, 1, -1])


def test_numbers_as_labels_sort_by_value():
    column = plain_column(pd.Series([10.0, 2.0, np.nan, 2.5]), labels=True)

    assert (list(column.cat.categories), column.cat.codes.tolist()) == (["2", "2.5", "10"], [2, 0, -1, 1])


@pytest.mark.parametrize(
    "values", [[str(i) for i in range(300, 400)], ["AA", "Aa", "aa"], ["5 mg", "10 mg", "placebo"] * 5]
)
def test_labels_that_resemble_faults_pass(values):
    assert plain_column(pd.Series(values)).tolist() == values


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["1.5", "2.5", "oops", "3"], 'row 2 holds "oops"'),
        ([1.5, 2.5, "NA", 3], 'row 2 holds "NA"'),
        ([str(i) for i in range(50)] + ["below limit"] * 100, 'row 50 holds "below limit"'),
        ([f"{i}.5" for i in range(50)], "numbers stored as text"),
        ([1, "2"], "numbers stored as text"),
        ([f"2024-03-{i:02}" for i in range(1, 29)], "28 different dates"),
        (["clay", "sand", "Clay"], '"clay" and "Clay"'),
        (["M", "F", "M "], '"M" and "M "'),
        (pd.to_datetime(["2024-03-01"]), "Timestamp values"),
        ([1 + 2j], "complex values"),
        ([[1, 2], [3]], "one number or label"),
        ([10**400], "too large"),
    ],
)
def test_columns_that_would_give_a_wrong_fit(values, cause):
    series = pd.Series(values, name="x", dtype=object if isinstance(values, list) else None)

    with pytest.raises(DataError, match=f'"x".*{cause}'):
        plain_column(series)
