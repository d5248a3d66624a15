"""Bad formulas and unsuitable tables get errors that name the cause."""

import re

import numpy as np
import pandas as pd
import pytest

from postbayes import DataError, ModelError
from postbayes._data.formulas import FittedFormula, Formula


def total(count):
    return " + ".join(f"x{i}" for i in range(count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, 'one "~"') for text in ("", "y", "~ x", "y ~", "y ~ x ~ z")),
        (None, "is text"),
        ("y ~ x^2", "write I(x^2)"),
        ("y ~ z + log(x)**2", "write I(log(x)**2)"),
        ("y ~ (x + z)^0.5", "write I((x + z)^0.5)"),
        ("y ~ x + x*x", "I(x^2)"),
        ("y ~ 2*x", "arithmetic goes in I()"),
        ("y ~ x > 2", "write I(x > 2)"),
        ("y ~ x - z", "write I(a - b)"),
        ("y ~ I(1 < x < 2)", "cannot be chained"),
        ("y ~ log(a:b)", "To multiply"),
        *((f"y ~ {name}", "backticks") for name in ("leaf area", "2nd-dose", "dose-mg", "'a b'", "mass (g)")),
        ("y ~ log(x", '")" is missing'),
        ("y ~ `x", "never closed"),
        ("y ~ x +", "ends too soon"),
        ("y ~ lgo(x)", 'cannot call "lgo". Did you mean "log"?'),
        ("y ~ __import__('os')", "cannot call"),
        ("y ~ np.load('x')", "cannot call"),
        ("y ~ I(x - x.mean())", "cannot call"),
        ("y ~ . - open(x)", "cannot call"),
        ("y ~ x[0]", "cannot be read"),
        ("y ~ I(lambda: x)", '":" joins terms'),
        ("y ~ {x}", "cannot be read"),
        ("y ~ log()", 'needs "x"'),
        ("y ~ max(x, 0)", "pmax()"),
        ("y ~ poly(x, z)", "degree must be"),
        ("y ~ poly(x, degre=2)", 'Did you mean "degree"?'),
        ("y ~ bs(x, df=2)", "at least the degree"),
        ("y ~ ns(x, df=3, knots=2)", "not both"),
        ("y ~ C(g, Sum)", "treatment coding"),
        ("y ~ C(g, contr.treatment(3))", "a level in quotes"),
        ("y ~ x:offset(n)", "on its own"),
        ("y ~ offset(n) + offset(n)", "twice"),
        ("y ~ log(.)", "only as a term"),
        ("y ~ x + y", "also on the right"),
        ("log(y) ~ x:I(y > 0)", "also on the right"),
        ("y ~ (1|y)", "also on the right"),
        ("y + z ~ x", "one response"),
        ("1 ~ x", "names no column"),
        ("cbind(a, b, c) ~ x", "cbind(successes, failures)"),
        ("y | weights(w) ~ x", "trials(n)"),
        ("y ~ x + 1|g", "in brackets"),
        ("y ~ x*(1|g)", "on its own"),
        ("y ~ (0|g)", "empty"),
        ("y ~ (1|g) + (x|g)", '"Intercept" vary by "g"'),
        ("y ~ (1|a/b) + (1|b:a)", '"Intercept" vary by "b:a"'),
        ("y ~ (x|g) + (0 + x||g)", '"x" vary by "g"'),
    ],
)
@pytest.mark.quick
def test_bad_formulas(text, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        Formula(text)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        pytest.param("x + " * 30_000 + "x", "100,000", id="length"),
        pytest.param("(" * 5000 + "x" + ")" * 5000, "100 deep", id="brackets"),
        pytest.param("log(" * 5000 + "x" + ")" * 5000, "100 deep", id="calls"),
        pytest.param("I(" + "-" * 5000 + "x)", "100 deep", id="signs"),
        pytest.param("I(" + "x^" * 5000 + "x)", "100 deep", id="powers"),
        pytest.param(f"({total(40)})^40", "too many terms", id="power"),
        pytest.param(total(40).replace("+", "*"), "too many terms", id="product"),
        pytest.param(total(40).replace("+", ":"), "over 20 variables", id="order"),
        pytest.param(total(10_001), "too many terms", id="terms"),
        pytest.param(f"(1|{total(101)})", "100 group terms", id="groups"),
        ("poly(x, 1e9)", "from 1 to 20"),
        ("ns(x, df=1e9)", "from 1 to 100"),
    ],
)
def test_limits_on_the_text(right, message):
    with pytest.raises(ModelError, match=message):
        Formula(f"y ~ {right}")


def test_long_and_nested_formulas_within_the_limits(learn):
    table = pd.DataFrame(np.random.default_rng(0).random((5, 1000))).add_prefix("x").assign(y=1.0)
    nested = "".join(f"(x{i} + " for i in range(40)) + "x40" + ")" * 40

    assert np.array_equal(learn(f"y ~ {total(1000)}", table)[1].x, table.iloc[:, :1000])
    assert np.allclose(learn(f"y ~ I({total(1000)})", table)[1].x[:, 0], table.iloc[:, :1000].sum(axis=1))
    assert len(learn(f"y ~ {nested}", table)[0].names) == 41


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("factor(id)", r"300,000 levels.*\(1\|factor\(id\)\)"),
        ("factor(id %% 200):factor(id %% 199)", "limit is 10,000"),
        ("factor(id %% 2000)", "500,000,000 cells"),
        ("bs(id, 100):poly(id, 20)", "500,000,000 cells"),
    ],
)
def test_limits_on_the_matrix(learn, right, message):
    with pytest.raises(DataError, match=message):
        learn(f"y ~ {right}", {"y": 0.0, "id": np.arange(300_000)})


def test_columns_read_by_a_formula():
    available = ["y", "id", "x", "n", "site", "w"]

    assert Formula("log(y) ~ x + offset(n) + (1|site)").columns(available) == ["y", "x", "n", "site"]
    assert Formula("y ~ . - id - w + (1|site)").columns(available, exclude=["w"]) == ["y", "x", "n", "site"]
    assert Formula("cbind(y, n - y) ~ log(n) + I(pi*x)").columns(available) == ["y", "n", "x"]


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("Heigth", 'no column "Heigth". Did you mean "height"?'),
        (". - heigth", 'Did you mean "height"?'),
        ("mg/kg", "use backticks: `mg/kg`"),
    ],
)
def test_unknown_columns(right, message):
    with pytest.raises(DataError, match=re.escape(message)):
        Formula(f"y ~ {right}").columns(["y", "height", "mg/kg"])


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x + dose", '"dose" is 5 in every row'),
        ("(dose|a)", '"dose" is 5 in every row'),
        ("0 + I(0*x)", "is 0 in every row"),
        ("scale(dose)", "a constant cannot be scaled"),
        ("factor(dose)", '"factor(dose)" is "5" in every row'),
        ("(1|dose)", '"dose" is "5" in every row'),
        ("I(x > 9)", '"I(x > 9)" is "False" in every row'),
        ("log(k - 4)", '"log(k - 4)" is infinite or undefined in 24 rows (first: row 10'),
        ("offset(log(z))", '"log(z)" is infinite or undefined'),
        ("I(log(z) > 0)", '"log(z)" is infinite or undefined'),
        ("scale(log(z))", '"log(z)" is infinite or undefined'),
        ("I(x + 9^9^9)", "infinite or undefined"),
        ("I(x*1e200):I(z*1e200)", "overflows"),
        ("log(a)", '"log(a)" needs numbers, but a is text'),
        ("as.numeric(factor(k))", "needs numbers"),
        ('I(a > "p")', "cannot be decided"),
        ('I(k == "4")', "cannot be decided"),
        ('I(a == "P")', 'no row has the level "P". Did you mean "p"?'),
        ('C(a, ref="s")', 'no row has the level "s"'),
        ("relevel(factor(k), ref=2)", "a level or a position"),
        ('factor(a, levels=c("p", "q"))', 'also have "r"'),
        ("poly(k, 3)", "at least 4 distinct values, but the rows have 3"),
        ("ns(pmax(x, 2.5), 4)", "Many rows share a value"),
        ("bs(x, knots=7)", "strictly between"),
        ("day", '"day"'),
    ],
)
def test_unsuitable_data(learn, plots, right, message):
    with pytest.raises(DataError, match=re.escape(message)):
        learn(f"y ~ {right}", plots.assign(dose=5, day=pd.date_range("2020", periods=len(plots))))


def test_a_constant_is_fine_without_an_intercept(learn, plots):
    assert learn("y ~ 0 + dose + x", plots.assign(dose=5))[0].names == ("dose", "x")


@pytest.mark.parametrize("cell", [("p", "u"), ("q", "u"), ("r", "v")])
@pytest.mark.parametrize(
    "right", ["a*b", "a:b", "0 + a:b", "a/b", "a*b*c", "a*b*x", "a:poly(x, 2):b", "a:c + a:b", "x + (a*b|k)"]
)
def test_an_empty_cell_costs_no_span_and_is_refused_in_new_rows(learn, plots, cell, right):
    is_empty = ((plots.a == cell[0]) & (plots.b == cell[1])).to_numpy()
    design, built = learn(f"y ~ {right}", plots[~is_empty])

    def columns(built):
        return (
            built.groups[0].z
            if built.groups
            else np.column_stack([np.ones((len(built.x), int(design.intercept))), built.x])
        )

    ours = columns(built)
    whole = columns(learn(f"y ~ {right}", plots, states=design.to_json()["states"])[1])[~is_empty]
    ranks = [np.linalg.matrix_rank(each) for each in (ours, whole, np.hstack([ours, whole]))]
    assert ranks == [ours.shape[1]] * 3
    words = f'a = "{cell[0]}" and b = "{cell[1]}"'
    assert words in design.notes()[0]
    for each in (design, FittedFormula.from_json(design.to_json())):
        np.testing.assert_array_equal(columns(each.build(plots[~is_empty], response=False)), ours)
        np.testing.assert_array_equal(each.in_empty_cells(plots), is_empty)
        with pytest.raises(DataError, match=words):
            each.build(plots, response=False)


def test_an_empty_cell_leaves_out_the_coefficient_that_r_does(learn, plots):
    design = learn("y ~ a*b", plots[(plots.a != "p") | (plots.b != "v")])[0]
    assert design.names == ("a[T.q]", "a[T.r]", "b[T.v]", "a[T.q]:b[T.v]")


def test_missing_and_infinite_values(learn, plots):
    formula = "y ~ x + wet + (1|a)"
    table = plots.astype({"wet": "boolean"}).assign(unused=np.nan)
    design, _ = learn(formula, table)
    table.loc[102, "y"], table.loc[[105, 107], "a"] = np.nan, None
    table.loc[108, "wet"], table.loc[109, "x"] = pd.NA, np.inf

    with pytest.raises(DataError, match="dropna=True") as fitting:
        learn(formula, table)
    with pytest.raises(DataError) as predicting:
        design.build(table, response=False)

    for fault in (
        '"a" is missing in 2 rows (first: row 105)',
        '"wet" is missing',
        '"x" is infinite in 1 row',
    ):
        assert fault in str(fitting.value)
        assert fault in str(predicting.value)
    assert '"y" is missing in 1 row (first: row 102)' in str(fitting.value)
    assert not re.search('dropna|"y"|unused', str(predicting.value))


def test_no_rows_and_twin_columns(learn, plots):
    with pytest.raises(DataError, match="no rows"):
        learn("y ~ x", plots.iloc[:0])
    with pytest.raises(DataError, match='2 columns called "x"'):
        learn("y ~ x", plots.rename(columns={"z": "x"}))
