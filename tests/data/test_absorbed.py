"""The algebra of fixed effects, beside least squares on the dummies themselves."""

import numpy as np
import pandas as pd
import pytest

import postbayes as pb
from postbayes._data.absorbed import demeaning, links
from postbayes._data.absorbed.demeaning import Demeaning, Levels
from postbayes._data.absorbed.leverage import free_shares
from postbayes._data.formulas import FittedFormula, Formula


def dummies(*factors):
    return np.hstack([np.eye(codes.max() + 1)[codes] for codes in factors])


def levels_of(*factors):
    return Levels(factors, tuple(int(codes.max()) + 1 for codes in factors))


def random_factors(*sizes, rows=300):
    rng = np.random.default_rng(0)
    return [rng.permutation(np.arange(rows) % size) for size in sizes]


def chain(firms):
    """Each firm has a worker who stays, and shares one with the next firm."""
    firm = np.arange(firms)
    stayers, movers = np.repeat(firm, 2), np.repeat(firm[:-1], 2)
    return np.append(stayers, firms + movers), np.append(stayers, movers + np.tile([0, 1], firms - 1))


A, B, C = random_factors(40, 7, 5)
DESIGNS = {
    "one factor": [A],
    "crossed": [B, A],
    "three crossed": [A, B, C],
    "nested": [A // 4, A],
    "unlinked halves": [A, B + 7 * (A < 20)],
    "a trend in each region": [A, B, A // 10 * 7 + B],
    "a chain": list(chain(80)),
}


@pytest.mark.parametrize("factors", DESIGNS.values(), ids=DESIGNS)
def test_demeaning_and_the_rank_are_those_of_the_dummies(factors):
    rng, levels, matrix = np.random.default_rng(1), levels_of(*factors), dummies(*factors)
    column, weights = rng.normal(size=len(matrix)), rng.gamma(1, size=len(matrix))
    roots = np.sqrt(weights)
    expected, _, rank, _ = np.linalg.lstsq(matrix * roots[:, None], column * roots, rcond=1e-10)

    fitted = levels.sum_of(Demeaning(levels, weights).effects([column]))[0]

    np.testing.assert_allclose(fitted, matrix @ expected, atol=1e-6)
    assert sum(partition.sign * partition.size for partition in links.partitions(factors)) == rank


def test_the_rank_of_age_period_and_cohort_needs_more_than_their_pairs():
    factors = [B, C, B - C + 4]
    assert Demeaning(levels_of(*factors), np.ones(B.size)).rank() == np.linalg.matrix_rank(dummies(*factors))


def test_a_demeaning_that_does_not_converge_is_an_error(monkeypatch):
    monkeypatch.setattr(demeaning, "_TOLERANCE", np.nan)
    with pytest.raises(pb.FitError, match="did not converge"):
        Demeaning(levels_of(A, B), np.ones(A.size)).effects([np.sin(np.arange(A.size))])


def test_the_free_shares_of_a_balanced_panel_are_one_less_the_leverages():
    unit, period = np.divmod(np.arange(60), 5)
    factors, ones = [unit, unit // 4 * 5 + period], np.ones(60)
    matrix = dummies(*factors)
    leverages = np.diag(matrix @ np.linalg.pinv(matrix))
    np.testing.assert_allclose(free_shares(links.partitions(factors), ones, ones, None), 1 - leverages)


# Formulas.

TABLE = pd.DataFrame(
    {"y": np.sin(np.arange(300)), "x": np.cos(np.arange(300)), "a": A, "b": B, "c": C.astype(str)}
)


@pytest.mark.parametrize(
    ("formula", "names", "absorbed"),
    [
        ("y ~ x | a + b", ("x",), {"a": 40, "b": 7}),
        ("y ~ 1 | b^c", (), {"b:c": 35}),
        (
            "y ~ 0 + c | (b:c + factor(a))",
            tuple(f"c[T.{level}]" for level in "1234"),
            {"b:c": 35, "factor(a)": 40},
        ),
        ("y ~ . | a + b^c", ("x",), {"a": 40, "b:c": 35}),
        ("a | trials(a + 1) ~ x | b", ("x",), {"b": 7}),
    ],
)
def test_the_factors_after_a_bar_take_the_place_of_the_intercept(formula, names, absorbed):
    design, built = FittedFormula.learn(Formula(formula), TABLE)
    restored = FittedFormula.from_json(design.to_json())

    assert (restored.intercept, restored.names) == (False, names)
    assert {term.factor: len(term.levels) for term in restored.absorbed} == absorbed
    np.testing.assert_array_equal(
        restored.build(TABLE[::-1], response=False).absorbed, np.flip(built.absorbed, 1)
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | a | b", "one bar"),
        ("y ~ 1 | a | x ~ z", "instruments"),
        ("y ~ x | a[x]", "Varying slopes"),
        ("y ~ x + (1|b) | a", "Group terms"),
        ("y ~ x | a * b", '"a \\* b" cannot be absorbed'),
        ("y ~ x | a + offset(x)", "goes before the bar"),
        ("y ~ x | y", "also on the right side"),
    ],
)
def test_what_cannot_be_absorbed_is_refused(formula, message):
    with pytest.raises(pb.ModelError, match=message):
        Formula(formula)
