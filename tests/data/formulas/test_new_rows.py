"""Prediction and storage: new rows are coded as the fitted ones were, or refused."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from postbayes import DataError, ModelError
from postbayes._data.formulas import FittedFormula

RICH = (
    'scale(y) ~ poly(x, 2)*b + ns(z, 3) + bs(log(x), df=4) + C(a, ref="r") + I(z - mean(z)):factor(k) + wet'
    " + interaction(b, c) + offset(center(x)) + (scale(z) | a/k)"
)
STORED = {
    "version": 1,
    "formula": "y ~ . + scale(x):g + poly(x, 1) + bs(x, degree=1) + (1|site)",
    "dot": ["x", "g"],
    "columns": {"y": "number", "x": "number", "g": "category", "site": "number"},
    "levels": {"`g`": ["a", "b"]},
    "group_levels": {"`site`": ["7", "8"]},
    "states": {
        "scale(x)": {"center": 2.0, "scale": 4.0},
        "poly(x, 1)": {"center": 2.0, "shifts": [0.0], "norms": [2.0, 0.25]},
        "bs(x, degree=1)": {"knots": [], "boundary": [0.0, 20.0]},
    },
    "coefficients": ["x", "g[T.b]", "poly(x, 1)[1]", "bs(x, degree=1)[1]", "scale(x):g[a]", "scale(x):g[b]"],
    "groups": [{"factor": "site", "names": ["Intercept"], "levels": ["7", "8"], "correlated": True}],
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("rows", [[5], [], [40, 3, 3, 71]])
@pytest.mark.quick
def test_rows_alone_equal_rows_among_others(learn, plots, rows, stored):
    fitted, whole = learn(RICH, plots)
    design = FittedFormula.from_json(json.loads(json.dumps(fitted.to_json()))) if stored else fitted

    part = design.build(plots.iloc[rows, ::-1], response=True)

    assert design.to_json() == fitted.to_json()
    assert_allclose(part.x, whole.x[rows], atol=1e-14)
    assert_allclose(part.offset, whole.offset[rows])
    pd.testing.assert_series_equal(part.y, whole.y.iloc[rows])
    for ours, theirs in zip(part.groups, whole.groups, strict=True):
        assert_array_equal(ours.codes, theirs.codes[rows])
        assert_allclose(ours.z, theirs.z[rows])


@pytest.mark.quick
def test_the_first_layout_stays_readable():
    design = FittedFormula.from_json(STORED)

    matrices = design.build(pd.DataFrame({"x": [10], "g": ["b"], "site": [8], "extra": [1]}), response=False)

    assert_allclose(matrices.x, [[10, 1, 16, 0.5, 0, 2]])
    assert matrices.groups[0].codes.tolist() == [1]
    assert design.to_json() == STORED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"formula": "y ~ eval(x)"}, 'cannot call "eval"'),
        ({"formula": "y ~ poly(x, 1e9)"}, "from 1 to 20"),
        ({"version": 2}, "Upgrade"),
        ({"dot": ["x"]}, "damaged"),
        ({"states": {}}, "damaged"),
        ({"states": STORED["states"] | {"scale(x)": {"center": float("nan"), "scale": 1}}}, "damaged"),
        ({"levels": STORED["levels"] | {"`g`": ["b", "a"]}}, "damaged"),
        ({"groups": []}, "damaged"),
        ({"groups": STORED["groups"] * 2}, "damaged"),
        ({"columns": None}, "damaged"),
    ],
)
def test_a_damaged_layout_is_refused(change, message):
    with pytest.raises(ModelError, match=message):
        FittedFormula.from_json(STORED | change)


def test_only_the_columns_in_use_are_needed(learn, plots):
    design, _ = learn("y ~ . - a - b - c - wet", plots, exclude=["k"])

    assert design.columns == ("x", "z")
    assert design.build(plots[["z", "x"]], response=False).y is None
    with pytest.raises(DataError, match='no column "y"'):
        design.build(plots[["z", "x"]], response=True)


@pytest.mark.parametrize("term", ["g", "C(g)", "interaction(g, h)", "(1|g)", 'I(g == "{}")'])
@pytest.mark.parametrize(
    "labels", [["1.1", "1.10"], ["7", "007"], ["b", "NA"], ["maybe", "true"], ["A3", "2.50"], ["1.5", "2"]]
)
def test_a_files_cells_are_matched_to_the_fitted_labels_as_written(learn, tmp_path, term, labels):
    table = pd.DataFrame({"y": [1, 2], "g": pd.Categorical(labels, labels), "h": "u"})
    design, whole = learn("y ~ " + term.format(labels[1]), table)
    table[1:].to_csv(tmp_path / "new.csv", index=False)

    part = design.build(design.read(tmp_path / "new.csv", response=False), response=False)

    assert_array_equal(part.x, whole.x[1:])
    assert [each.codes.tolist() for each in part.groups] == [[1]] * len(whole.groups)


def test_a_files_marks_stay_missing_among_labels_that_are_kept_as_written(learn, tmp_path):
    design, _ = learn("y ~ (1|g)", {"y": [1, 2], "g": ["01", "02"]})
    (tmp_path / "new.csv").write_text("y,g\n1,01\n2,NA\n3,#N/A\n")

    assert design.read(tmp_path / "new.csv", response=True)["g"].isna().tolist() == [False, True, True]


@pytest.mark.parametrize(("formula", "read"), [("y ~ humidity", ["humidity"]), ("y ~ 1", [])])
def test_faults_in_columns_that_a_prediction_does_not_use_are_ignored(learn, tmp_path, formula, read):
    design, _ = learn(formula, {"y": [1, 2], "humidity": [3, 5]})
    (tmp_path / "new.csv").write_text("id,humidity,y\n1,5,1.2\n2,6,0.4\nnew,7,pending\n")

    table = design.read(tmp_path / "new.csv", response=False)

    assert (list(table), len(table)) == (read, 3)


def test_an_unseen_level_is_named(learn):
    soil = pd.Categorical(["clay", "sand"], categories=["clay", "peat", "sand"])
    design, _ = learn("y ~ soil", {"y": [1.0, 2.0], "soil": soil})

    with pytest.raises(DataError, match=r'"soil" has "peat" in 1 row \(first: row 1\).*"clay" and "sand"'):
        design.build(pd.DataFrame({"soil": ["clay", "peat"]}), response=False)


@pytest.mark.parametrize("new", [[309], [309.0], ["309"], pd.Categorical([309], categories=[310, 309, 1])])
@pytest.mark.parametrize("fitted", [[308, 309], [308.0, 309.0], ["308", "309"], pd.Categorical([308, 309])])
def test_a_level_is_the_same_in_any_column_type(learn, fitted, new):
    design, _ = learn("y ~ factor(g) + (1|g)", {"y": [1.0, 2.0], "g": fitted})

    matrices = design.build(pd.DataFrame({"g": new}), response=False)

    assert (matrices.x.tolist(), matrices.groups[0].codes.tolist()) == ([[1]], [1])


@pytest.mark.parametrize("new", [True, "True", 1])
def test_a_boolean_is_the_same_in_any_column_type(learn, new):
    design, _ = learn("y ~ wet", {"y": [1.0, 2.0], "wet": [False, True]})
    assert design.build(pd.DataFrame({"wet": [new]}), response=False).x.tolist() == [[1]]


@pytest.mark.parametrize(
    ("right", "fitted", "new"),
    [
        ("x", [1, 2], "2"),
        ("I(x == 2)", [1, 2], "2.0"),
        ('I(x == "a")', ["a", "b"], 0),
        ("x", ["a", "b"], 0),
        ("x", [False, True], 2),
        ("I(!x)", [False, True], "False"),
    ],
)
def test_any_other_change_of_kind_is_refused(learn, right, fitted, new):
    design, _ = learn(f"y ~ {right}", {"y": [1.0, 2.0], "x": fitted})

    with pytest.raises(DataError, match='"x"'):
        design.build(pd.DataFrame({"x": [new]}), response=False)


def test_a_text_response_keeps_its_levels(learn):
    design, matrices = learn("y ~ 1", {"y": ["yes", "no", "yes"]})
    alone = design.build(pd.DataFrame({"y": ["yes"]}), response=True)

    assert matrices.y.cat.codes.tolist() == [1, 0, 1]
    assert (alone.y.cat.codes.tolist(), list(alone.y.cat.categories)) == ([1], ["no", "yes"])
    with pytest.raises(DataError, match='"maybe"'):
        design.build(pd.DataFrame({"y": ["maybe"]}), response=True)


def test_a_binary_response_keeps_a_declared_level_that_no_row_has(learn):
    _, matrices = learn("y ~ 1", {"y": pd.Categorical(["yes", "yes"], categories=["no", "yes"])})
    assert matrices.y.cat.codes.tolist() == [1, 1]


def test_matrices_share_no_memory_with_the_table(learn):
    table = pd.DataFrame(np.random.default_rng(0).random((5, 4)), columns=list("ynxo"))
    _, matrices = learn("y | trials(n) ~ x + offset(o)", table)

    for array in (matrices.x, matrices.y.to_numpy(), matrices.known.trials, matrices.offset):
        assert not any(np.shares_memory(array, table[name].to_numpy()) for name in table)
