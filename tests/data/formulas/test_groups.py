"""Group terms, on the fitted rows and on new ones."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from postbayes import DataError
from postbayes._data.formulas import GroupTerm

PQR = ("p", "q", "r")
CELLS = ("p:u", "p:v", "q:u", "q:v", "r:u", "r:v")


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("(1|a)", [("a", ("Intercept",), PQR, True)]),
        ("(x|a)", [("a", ("Intercept", "x"), PQR, True)]),
        ("(1 + x || a)", [("a", ("Intercept", "x"), PQR, False)]),
        ("(1|a) + (0 + x|a)", [("a", ("Intercept",), PQR, True), ("a", ("x",), PQR, True)]),
        ("(b - 1|a)", [("a", ("b[u]", "b[v]"), PQR, True)]),
        ("(1|a:b)", [("a:b", ("Intercept",), CELLS, True)]),
        ("(1|a/b)", [("a", ("Intercept",), PQR, True), ("a:b", ("Intercept",), CELLS, True)]),
        ("(log(x)|k)", [("k", ("Intercept", "log(x)"), ("4", "6", "10"), True)]),
    ],
)
@pytest.mark.quick
def test_group_terms(learn, plots, right, expected):
    design, _ = learn(f"y ~ z + {right}", plots)

    assert design.groups == tuple(GroupTerm(*each) for each in expected)
    assert design.intercept
    assert design.names == ("z",)


def test_codes_and_slopes(learn, plots):
    design, matrices = learn("y ~ (x + c | a:b)", plots)
    (rows,) = matrices.groups

    assert_array_equal(np.array(design.groups[0].levels)[rows.codes], plots.a + ":" + plots.b)
    assert_array_equal(rows.z, np.c_[np.ones(len(plots)), plots.x, plots.c == "n"])
    assert rows.new == ()


def test_new_groups_follow_the_fitted_ones(learn, plots):
    design, _ = learn("y ~ (1|a/b)", plots)

    outer, inner = design.build(pd.DataFrame({"a": list("zqzq"), "b": list("uvuw")}), response=False).groups

    assert (outer.new, outer.codes.tolist()) == (("z",), [3, 1, 3, 1])
    assert (inner.new, inner.codes.tolist()) == (("q:w", "z:u"), [7, 3, 7, 6])


def test_a_column_can_be_both_a_trend_and_a_group(learn, plots):
    design, _ = learn("y ~ k + (1|k)", plots)

    matrices = design.build(pd.DataFrame({"k": [6, 12]}), response=False)

    assert (matrices.x.tolist(), matrices.groups[0].codes.tolist()) == ([[6], [12]], [1, 3])


def test_labels_with_colons_stay_apart(learn):
    design, _ = learn("y ~ (1|a:b)", {"y": [1.0, 2.0], "a": ["x:y", "x"], "b": ["z", "y:z"]})
    assert len(set(design.groups[0].levels)) == 2


@pytest.mark.parametrize(
    "labels",
    [
        [2**60, 2**60 + 1, 2**60 + 2],
        ["1.5", "2.5", "2.5b"],
        pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-03"]),
    ],
)
def test_anything_can_label_a_group(learn, labels):
    table = pd.DataFrame({"y": [1.0, 2.0, 3.0], "g": labels})
    design, matrices = learn("y ~ (1|g)", table)

    assert matrices.groups[0].codes.tolist() == [0, 1, 2]
    assert design.build(table.iloc[[1]], response=False).groups[0].codes.tolist() == [1]


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        ([308, 309], "308.0"),
        (["007", "008"], 7),
        ([True, False], "TRUE"),
        (["north", "south"], "north "),
        (["north", "south"], 0),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), "2020-01-01"),
    ],
)
def test_a_respelt_group_is_never_taken_for_a_new_one(learn, fitted, new):
    design, _ = learn("y ~ (1|g)", {"y": [1.0, 2.0], "g": fitted})

    with pytest.raises(DataError, match=r'"g" has .*fitted group'):
        design.build(pd.DataFrame({"g": [new]}), response=False)
