"""The numbers and names in a design matrix, against other software and by hand."""

import re

import formulaic
import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from postbayes import FitWarning

X = np.array([1.0, 2.0, 3.0, 5.0])
Y = np.array([2.0, 7.0, 1.0, 4.0])


@pytest.mark.parametrize("intercept", ["", "0 + "])
@pytest.mark.parametrize(
    "right",
    [
        *("x + a", "a + b", "x*a", "x:a", "a*b", "a:b", "a + a:b", "b + a:b", "a/b", "a/x", "(a + b)/x"),
        *(
            "a*b*c",
            "a*b + a:b:c",
            "a:b + a:c",
            "x:a:b",
            "x:a + z:a",
            "a*b*x - a:b:x",
            "(a + b + x)^2",
            "C(k)*x",
        ),
        *("(a + b + c + x)**3", "(x + z):(a + b)", "x:z + a:b + c"),
    ],
)
def test_columns_are_formulaics(learn, plots, right, intercept):
    design, matrices = learn(f"y ~ {intercept}{right}", plots)
    expected = formulaic.model_matrix(intercept + right, plots)

    assert design.intercept == ("Intercept" in expected)
    assert sorted(design.names) == sorted(set(expected.columns) - {"Intercept"})
    assert_allclose(matrices.x, expected[list(design.names)].to_numpy(dtype=float))
    assert matrices.x.flags.f_contiguous
    assert matrices.x.dtype == np.float64


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("x:z + z + x", "z x x:z"),
        ("(x + z + k)^2", "x z k x:z x:k z:k"),
        ("(x + z + k)^40", "x z k x:z x:k z:k x:z:k"),
        ("x*z*k - x:z:k", "x z k x:z x:k z:k"),
        ("x:z + z:x + (x)", "x x:z"),
        ("k + (x + z - z) + log( x ) - log(x)", "k x"),
        ("z + (x*z - z)", "z x x:z"),
        ("x %in% b", "x:b[u] x:b[v]"),
        ("a*b - a - b + 0", "a[p]:b[u] a[q]:b[u] a[r]:b[u] a[p]:b[v] a[q]:b[v] a[r]:b[v]"),
        ("wet + factor(k)", "wet[T.True] factor(k)[T.6] factor(k)[T.10]"),
        (". - a - b - c", "k x z wet[T.True]"),
        ("(. - a - b - c - wet)^2 - k:x", "k x z k:z x:z"),
        ("1", ""),
    ],
)
@pytest.mark.quick
def test_terms_come_in_the_order_of_r(learn, plots, right, names):
    assert learn(f"y ~ {right}", plots)[0].names == tuple(names.split())


def test_a_variable_in_a_product_keeps_its_first_spelling(learn, plots):
    assert learn("y ~ log( x ):z*log(x)", plots)[0].names == ("log( x )", "log( x ):z")


@pytest.mark.parametrize("right", ["0 + x", "x + 0", "x - 1", "-1 + x", "x + -1", "(x - 1)", "1 + x - 1"])
def test_ways_to_drop_the_intercept(learn, plots, right):
    assert not learn(f"y ~ {right}", plots)[0].intercept
    assert learn(f"y ~ {right} + 1", plots)[0].intercept


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x^2)", [1, 4, 9, 25]),
        ("I(x**2)", [1, 4, 9, 25]),
        ("I(-x^2)", [-1, -4, -9, -25]),
        ("I(1 + 2*x^2)", [3, 9, 19, 51]),
        ("I(x^-1*30)", [30, 15, 10, 6]),
        ("I(x^3^0)", X),
        ("I(10 - x - 1)", 9 - X),
        ("I(60/x/2)", 30 / X),
        ("I(2*x %% 2)", [2, 0, 2, 2]),
        ("I(x %/% 2)", [0, 1, 1, 2]),
        ("I(x > 2)", [0, 0, 1, 1]),
        ("I(!x > 2 | x == 5 & TRUE)", [1, 1, 0, 1]),
        ("I((x > 1) + (x > 2))", [0, 1, 2, 2]),
        ("I(x %in% c(2, 5))", [0, 1, 0, 1]),
        ('I(g != "a")', [0, 1, 1, 0]),
        ('I("b" == g)', [0, 1, 0, 0]),
        ("I(g %in% ['a', 'c'])", [1, 0, 1, 1]),
        ("ifelse(x > 2, log(x - 2), -1)", [-1, -1, 0, np.log(3)]),
        ("log(x^2 + 1)", np.log(X**2 + 1)),
        ("np.log(x)", np.log(X)),
        ("log(x, base=2)", np.log2(X)),
        ("log10(x)", np.log10(X)),
        ("sin(2*pi*x/12)", np.sin(np.pi * X / 6)),
        ("logit(x/10)", np.log(X / (10 - X))),
        ("pmax(x, 2.5)", [2.5, 2.5, 3, 5]),
        ("center(x)", X - 2.75),
        ("scale(x)", (X - 2.75) / X.std(ddof=1)),
        ("scale(x, scale=FALSE)", X - 2.75),
        ("scale(x, center=F)", X / np.sqrt(39 / 3)),
        ("scale(x, 1, 2)", (X - 1) / 2),
        ("I((x - median(x)) / var(x) + max(x) - min(x))", (X - 2.5) / X.var(ddof=1) + 4),
    ],
)
@pytest.mark.quick
def test_expressions_follow_r(learn, term, expected):
    design, matrices = learn(f"y ~ {term}", {"y": Y, "x": X.astype(int), "g": list("abca")})

    assert_allclose(matrices.x[:, 0], expected, atol=1e-14)
    assert design.names[0].removesuffix("[T.True]") == term


def test_integers_become_floats_before_arithmetic(learn):
    counts = 4_000_000_000 + np.array([0, 1000, 2000, 5000])
    assert_allclose(
        learn("y ~ I(n^2)", {"y": Y, "n": counts})[1].x[:, 0], [int(n) ** 2 * 1.0 for n in counts]
    )


@pytest.mark.parametrize(
    "term",
    [
        *('C(a, ref="q")', 'C(a, "q")', "factor(a, ref='q')", 'relevel(a, "q")', 'C(a, Treatment("q"))'),
        *('relevel(as.factor(a), ref = "q")', 'C(a, Treatment(reference="q"))', 'C(a, contr.treatment("q"))'),
        *('C(a, contr.treatment(base="q"))', 'factor(a, levels=c("q", "p", "r", "unused"))'),
    ],
)
def test_reference_level(learn, plots, term):
    design, matrices = learn(f"y ~ {term}", plots)

    assert design.names == (f"{term}[T.p]", f"{term}[T.r]")
    assert_array_equal(matrices.x, np.c_[plots.a == "p", plots.a == "r"])
    assert list(matrices.factors[term]) == list(plots.a)


def test_a_categorical_keeps_its_order_and_loses_unused_levels(learn):
    dose = pd.Categorical(["high", "low", "mid", "low"], ["none", "low", "mid", "high"], ordered=True)
    assert learn("y ~ dose", {"y": Y, "dose": dose})[0].names == ("dose[T.mid]", "dose[T.high]")


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (1.7e12, 1000), (0, 1e-30)])
def test_poly_is_orthonormal_at_any_scale(learn, shift, unit):
    design, matrices = learn("y ~ poly(t, 3)", {"y": np.arange(5.0), "t": shift + unit * np.arange(5.0)})

    tabulated = np.array([[-2, -1, 0, 1, 2], [2, -1, -2, -1, 2], [-1, 2, 0, -2, 1]]).T
    assert_allclose(matrices.x, tabulated / np.sqrt([10, 14, 10]), atol=1e-12)
    assert design.names == ("poly(t, 3)[1]", "poly(t, 3)[2]", "poly(t, 3)[3]")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("poly(x, 4)", "poly(x, 4)"),
        ("poly(x, degree=3, raw=TRUE)", "poly(x, 3, raw=True)"),
        ("bs(x)", "bs(x, df=3)"),
        ("bs(x, 6)", "bs(x, df=6)"),
        ("bs(x, df=4, degree=1)", "bs(x, df=4, degree=1)"),
        (
            "bs(x, knots=c(2, 1.5), Boundary.knots=c(0, 4))",
            "bs(x, knots=[1.5,2], lower_bound=0, upper_bound=4)",
        ),
    ],
)
def test_bases_are_formulaics_on_fitted_and_new_rows(learn, plots, ours, theirs):
    design, matrices = learn(f"y ~ {ours}", plots)
    expected = formulaic.model_matrix(f"0 + {theirs}", plots)
    new = pd.DataFrame({"x": [1.2, 2.0, 2.9]})

    assert_allclose(matrices.x, expected, atol=1e-12)
    assert_allclose(
        design.build(new, response=False).x, expected.model_spec.get_model_matrix(new), atol=1e-12
    )


@pytest.mark.parametrize("function", ["ns", "cr"])
@pytest.mark.parametrize("df", [2, 3, 5])
def test_natural_splines_span_patsys_inside_and_beyond_the_range(learn, plots, function, df):
    design, matrices = learn(f"y ~ {function}(x, df={df})", plots)
    knots = np.quantile(plots.x, np.linspace(0, 1, df + 1)[1:-1]).tolist()
    theirs = patsy.dmatrix(f"0 + cr(x, knots={knots})", plots)
    new = pd.DataFrame({"x": [-3.0, 0.5, 2.0, 3.5, 10.0]})

    change, _, rank, _ = np.linalg.lstsq(np.c_[np.ones(len(plots)), matrices.x], theirs)

    assert rank == df + 1
    ours = np.c_[np.ones(len(new)), design.build(new, response=False).x]
    assert_allclose(ours @ change, patsy.build_design_matrices([theirs.design_info], new)[0], atol=1e-9)


@pytest.mark.quick
def test_ns_has_the_columns_of_r(learn):
    x = learn("y ~ ns(height, df=5)", {"y": 0.0, "height": np.arange(58, 73)})[1].x

    # Rows 2 and 3 of ns(women$height, df = 5) in R.
    assert_allclose(x[1], [7.592323e-03, 0, -0.08670223, 0.2601067, -0.1734045], atol=1e-7)
    assert_allclose(x[2], [6.073858e-02, 0, -0.15030440, 0.4509132, -0.3006088], atol=1e-7)


def test_bs_warns_beyond_its_range_and_continues_the_polynomial(learn):
    design, _ = learn("y ~ bs(x)", {"y": Y, "x": X})

    with pytest.warns(FitWarning, match=re.escape('"bs(x)" covers 1 to 5') + r".*1 row.*first: 9"):
        x = design.build(pd.DataFrame({"x": [9.0]}), response=False).x

    t = 2  # without inner knots, the basis is Bernstein's in t = (x - 1) / 4
    assert_allclose(x[0], [3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])


@pytest.mark.parametrize(
    "term",
    [
        *("scale(x)", "center(x)", "poly(x, 3)", "bs(x, df=6)", "ns(x, 4)", "scale(log(x)):a"),
        *("I(x/sd(z) - median(x))", "ns(x, 3, Boundary.knots=c(1.5, 2.5))"),
    ],
)
def test_frequencies_equal_the_expanded_table(learn, plots, term):
    frequency = np.random.default_rng(1).integers(1, 9, len(plots))
    rows = np.repeat(np.arange(len(plots)), frequency)

    _, weighted = learn(f"y ~ {term}", plots, frequency=frequency)

    assert_allclose(weighted.x[rows], learn(f"y ~ {term}", plots.iloc[rows])[1].x, atol=1e-12)
    assert not np.allclose(weighted.x, learn(f"y ~ {term}", plots)[1].x)


def test_rows_are_right_across_chunks(learn):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"y": 0.0, "x": rng.normal(size=3000), "g": rng.integers(100, size=3000)})
    dummies = table.g.to_numpy()[:, None] == np.arange(100)

    _, matrices = learn("y ~ 0 + factor(g)/x", table)

    assert_array_equal(matrices.x, np.c_[dummies, dummies * table.x.to_numpy()[:, None]])


def test_offsets_add_up(learn):
    design, matrices = learn("y ~ offset(log(x)) + offset(x^2) + offset(-1)", {"y": Y, "x": X})

    assert_allclose(matrices.offset, np.log(X) + X**2 - 1)
    assert (design.names, design.columns, matrices.x.shape) == ((), ("x",), (4, 0))


@pytest.mark.parametrize(("left", "expected"), [("y^2", Y**2), ("log(y)", np.log(Y)), ("y > 3", Y > 3)])
def test_the_left_side_is_arithmetic(learn, left, expected):
    design, matrices = learn(f"{left} ~ x", pd.DataFrame({"y": Y, "x": X}, index=list("abcd")))

    pd.testing.assert_series_equal(matrices.y, pd.Series(expected, index=list("abcd"), name=left))
    assert design.response == left


@pytest.mark.parametrize("left", ["cbind(y, n - y)", "y | trials(n)"])
def test_binomial_response(learn, left):
    table = pd.DataFrame({"y": Y, "n": [9, 8, 7, 6], "x": X})
    design, matrices = learn(f"{left} ~ x", table)
    unobserved = design.build(table, response=False)

    assert_array_equal(matrices.y, Y)
    assert_array_equal(matrices.known.trials, table.n)
    assert_array_equal(unobserved.known.trials, table.n)
    assert unobserved.y is None
    assert design.build(table[["x"]], response=False).known.trials is None
    assert (design.build(table.assign(y=np.nan), response=False).known.trials is None) == ("cbind" in left)


def test_columns_with_awkward_names(learn):
    names = ["leaf area", "Petal.Width", "2nd-dose", "log", "C", "lambda", "pi", "sigma", "Intercept", "höhe"]
    table = pd.DataFrame(np.random.default_rng(3).uniform(1, 2, (20, 11)), columns=[*names, "dry mass"])
    right = "`leaf area` + Petal.Width + Q('2nd-dose') + log + C + lambda + pi + sigma + Intercept + höhe"

    design, matrices = learn(f"`dry mass` ~ {right} + log(`leaf area`) + log(log):C", table)

    shown = [f"`{name}`" if name in ("sigma", "Intercept") else name for name in names]
    assert design.names == (*shown, "log(`leaf area`)", "log(log):C")
    assert design.response == "dry mass"
    assert_allclose(matrices.x, np.c_[table[names], np.log(table["leaf area"]), np.log(table.log) * table.C])


def test_a_column_named_like_a_coefficient_keeps_its_backticks(learn, plots):
    table = plots.assign(**{"log(x)": plots.z, "x:z": plots.k})
    design, _ = learn("y ~ log(x) + `log(x)` + `x:z` + x:z", table)
    assert design.names == ("log(x)", "`log(x)`", "`x:z`", "x:z")


@pytest.mark.parametrize("text", [object, "string", "category"])
@pytest.mark.parametrize(("whole", "flag"), [("Int64", "boolean"), (object, object), ("float32", bool)])
def test_column_types_do_not_matter(learn, plots, text, whole, flag):
    formula = "y ~ a*k + wet + (1|b)"
    plain, expected = learn(formula, plots)

    design, matrices = learn(formula, plots.astype({"a": text, "b": text, "k": whole, "wet": flag}))

    assert (design.names, design.groups) == (plain.names, plain.groups)
    assert_array_equal(matrices.x, expected.x)
