"""Any text or stored layout ends in a right result or in one of our errors."""

import contextlib
import copy
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from postbayes import Error, ModelError
from postbayes._data.formulas import FittedFormula, functions

pytestmark = pytest.mark.filterwarnings("ignore::postbayes.FitWarning")
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

COLUMNS = ["x", "z", "a", "b", "k", "wet", "`x`"]
LITERALS = ["0", "1", "2", "3", "0.5", "1e999", "TRUE", '"p"', "pi", ".", "c(4, 6)", "c()", "Treatment('q')"]
OPERATORS = ["+", "-", "*", "/", ":", "^", "|", "||", "&", "==", "!=", "<", "%in%", "%%"]
FUNCTIONS = [*functions.SIGNATURES, "offset", "cbind", "trials", *["I", "C", "scale", "poly", "bs", "ns"] * 5]
KEYWORDS = ["", "", "", "df=", "ref=", "knots=", "levels=", "raw=", "degree=", "Boundary.knots=", "center="]


def grow(inner):
    option = st.builds(", {}{}".format, st.sampled_from(KEYWORDS), st.sampled_from(LITERALS) | inner)
    return st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds("{}({})".format, st.sampled_from(["", "", "-", "!", "I"]), inner),
        st.builds("{}({}{})".format, st.sampled_from(FUNCTIONS), inner, st.just("") | option),
    )


expressions = st.recursive(st.sampled_from(COLUMNS * 4 + LITERALS), grow, max_leaves=5)
soup = st.lists(st.sampled_from([*COLUMNS, *LITERALS, *OPERATORS, *"()[],=~`' \n", "log("]), max_size=12)
formulas = st.one_of(
    st.text(max_size=20),
    st.builds("y ~ {}".format, st.text(max_size=20) | soup.map("".join)),
    st.builds("y ~ {}".format, expressions),
    st.builds("y ~ I({})".format, expressions),
    st.builds("y ~ ({} | {})".format, expressions, expressions),
    st.builds("{} ~ c".format, expressions),
)


@settings(seeded, max_examples=500)
@given(text=formulas)
def test_any_text_is_refused_or_gives_a_design_that_repeats_itself(learn, plots, text):
    try:
        design, whole = learn(text, plots)
    except Error:
        return
    restored = FittedFormula.from_json(json.loads(json.dumps(design.to_json(), allow_nan=False)))
    alone = restored.build(plots.iloc[[7]], response=True)

    assert np.isfinite(whole.x).all()
    assert whole.x.shape == (len(plots), len(set(design.names)))
    assert_allclose(alone.x, whole.x[[7]], atol=1e-12)
    pd.testing.assert_series_equal(alone.y, whole.y.iloc[[7]])
    for ours, theirs in zip(alone.groups, whole.groups, strict=True):
        assert ours.codes[0] == theirs.codes[7]


arithmetic = st.recursive(
    st.sampled_from(["x", "z", "2.0", "0.5"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*/^"), inner)
        | st.builds("-{}".format, inner)
        | st.builds("({})".format, inner)
    ),
    max_leaves=8,
)


@seeded
@given(text=arithmetic)
def test_arithmetic_binds_as_in_python(learn, plots, text):
    names = {"x": plots.x.to_numpy(), "z": plots.z.to_numpy(), "two": np.float64(2), "half": np.float64(0.5)}
    with np.errstate(all="ignore"):
        expected = eval(text.replace("^", "**").replace("2.0", "two").replace("0.5", "half"), names)

    if np.isfinite(expected).all():
        assert_allclose(learn(f"y ~ offset({text})", plots)[1].offset, expected, rtol=1e-9, atol=1e-12)
    else:
        with pytest.raises(Error, match="infinite or undefined"):
            learn(f"y ~ offset({text})", plots)


def columns_by_cell(table, term):
    """An indicator for each combination of the term's factors, times x if the term has it."""
    cells = np.zeros(len(table), dtype=int)
    for name in set(term) - {"x"}:
        cells = 10 * cells + pd.factorize(table[name])[0]
    indicators = cells[:, None] == np.unique(cells)
    return indicators * table["x"].to_numpy()[:, None] if "x" in term else indicators


@seeded
@example(terms=[["a", "b", "c"]], intercept=True)
@given(
    terms=st.lists(st.lists(st.sampled_from("abcx"), min_size=1, unique=True), min_size=1, max_size=4),
    intercept=st.booleans(),
)
def test_columns_are_independent_and_span_every_term(learn, plots, terms, intercept):
    _, matrices = learn(f"y ~ {int(intercept)} + {' + '.join(map(':'.join, terms))}", plots)
    ones = np.ones((len(plots), int(intercept)))
    cells = [columns_by_cell(plots, term) for term in terms]
    ours, theirs = np.c_[ones, matrices.x], np.hstack([ones, *cells])

    rank = np.linalg.matrix_rank
    assert ours.shape[1] == rank(ours) == rank(theirs) == rank(np.c_[ours, theirs])


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "x", "number", "category"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xp"), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def stored(learn, plots):
    return learn("wet ~ scale(x)*a + poly(z, 2) + ns(x, 2) + bs(z) + (x|b:k)", plots)[0].to_json()


@seeded
@given(path=st.lists(st.integers(0, 50), min_size=1, max_size=5), value=json_values)
def test_any_damage_to_a_stored_design_is_refused_or_harmless(stored, plots, path, value):
    damaged = holder = {"design": copy.deepcopy(stored)}
    key = "design"
    for step in path:
        if isinstance(holder[key], dict | list) and holder[key]:
            holder = holder[key]
            key = list(holder)[step % len(holder)] if isinstance(holder, dict) else step % len(holder)
    holder[key] = value

    try:
        design = FittedFormula.from_json(damaged["design"])
    except ModelError:
        return
    with contextlib.suppress(Error):
        assert np.isfinite(design.build(plots, response=True).x).all()
