"""How `s(x)` is written, and the basis that it makes."""

import numpy as np
import pandas as pd
import pytest

import postbayes as pb
from postbayes._data.formulas import FittedFormula

X = np.random.default_rng(0).gamma(3, size=300)
TABLE = pd.DataFrame(
    {"y": X**2, "x": X, "z": X[::-1], "g": np.resize(list("abc"), 300), "few": np.arange(300) % 4}
)


def columns_at(fitted, x):
    return fitted.build(pd.DataFrame({"x": x}), response=False).x


def test_the_roughness_of_a_curve_is_the_sum_of_its_squared_coefficients(learn):
    fitted, built = learn("y ~ s(x)", TABLE)
    step = 1 / 4000
    second = np.diff(columns_at(fitted, np.linspace(X.min(), X.max(), 4001)), 2, axis=0) / step**2
    assert second.T @ second * step == pytest.approx(np.diag([0, *[1] * 8]), abs=2e-3)
    assert built.x[:, 0] == pytest.approx(X - X.mean())
    assert np.corrcoef(built.x.T) == pytest.approx(np.eye(9), abs=1e-8)
    assert built.x.mean(axis=0) == pytest.approx(0, abs=1e-10)


def test_a_stored_basis_continues_as_a_straight_line(learn):
    fitted, built = learn("y ~ s(x, k=6)", TABLE)
    restored = FittedFormula.from_json(fitted.to_json())
    assert np.array_equal(columns_at(restored, X), built.x)
    inside, edge, beyond = columns_at(restored, X.max() + np.array([-1e-3, 0, 50]))
    assert (beyond - edge) / 50 == pytest.approx((edge - inside) / 1e-3, rel=1e-4)


def test_frequencies_count_as_copies(learn):
    copies = 1 + np.arange(300) % 3
    weighted = learn("y ~ s(x)", TABLE, frequency=copies)[0]
    expanded = learn("y ~ s(x)", TABLE.loc[TABLE.index.repeat(copies)])[0]
    assert columns_at(weighted, X) == pytest.approx(columns_at(expanded, X), abs=1e-9)


@pytest.mark.parametrize(
    ("right", "plain", "smooths"),
    [
        ("s(x, by=g, k=4)", ["g[T.b]", "g[T.c]"], ["s(x, k=4):g[a]", "s(x, k=4):g[b]", "s(x, k=4):g[c]"]),
        ("s(x) + s(x, by=g)", ["g[T.b]", "g[T.c]"], ["s(x)", "s(x):g[T.b]", "s(x):g[T.c]"]),
        ("s(x, by=z)", ["z"], ["s(x):z"]),
    ],
)
def test_by_gives_each_curve_a_penalty(learn, right, plain, smooths):
    fitted, _ = learn(f"y ~ {right}", TABLE)
    assert [term.name for term in fitted.smooths] == smooths
    assert [name for name in fitted.names if name not in fitted.smooth_coefficients] == plain
    assert fitted.smooth_coefficients <= set(fitted.names)


@pytest.mark.parametrize(
    ("right", "advice"),
    [
        ('s(g, bs="re")', "(1|g)"),
        ('s(x, g, bs="re")', "(0 + x|g)"),
        ("s(x, z)", "s(x) + s(z)"),
        ("te(x, z)", "s(x) + s(z)"),
        ("s(x, 5)", "s(x, k=5)"),
        ('s(x, bs="cr")', 'leave out "bs"'),
        ('s(x, bs="cc")', "no cyclic smooth"),
        ("s(x, by=g, by=z)", "by is given twice"),
        ("s(x, k=2)", "from 3 to 100"),
        ("s(few)", "k=4 or less"),
        ("s(few > 1)", "without s()"),
        ("s(x) * s(z)", "two smooths"),
        ("(s(x)|g)", "s(x, by=g)"),
    ],
)
def test_other_forms_are_refused_with_what_to_write(learn, right, advice):
    with pytest.raises((pb.ModelError, pb.DataError)) as refusal:
        learn(f"y ~ {right}", TABLE)
    assert advice in str(refusal.value)
