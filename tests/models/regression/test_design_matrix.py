"""Collinear columns, and columns that are only ill-conditioned."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import assert_moments, line

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind


def test_collinear_predictors_are_named_and_their_sum_is_right():
    table = line().assign(cm=lambda t: 2.54 * t.x)
    with pytest.warns(pb.FitWarning, match='"x" and "cm" are collinear'):
        draws = pb.fit("y ~ x + cm", table, seed=0).draws
    alone = pb.fit("y ~ x", table, seed=0).draws["x"]
    assert abs(np.mean(draws["x"] + 2.54 * draws["cm"]) - alone.mean()) < 0.1 * alone.std()
    with pytest.raises(pb.ModelError, match="collinear"):
        pb.fit(pb.Regression("y ~ x + cm", priors="flat"), table)


def test_default_priors_do_not_hold_back_nearly_collinear_powers():
    year = np.arange(1900.0, 2100)
    table = pd.DataFrame(
        {"year": year, "y": ((year - 2000) / 50) ** 2 + np.random.default_rng(0).normal(size=200)}
    )
    fit = sm.OLS(table.y, np.vander(year - 2000, 3)).fit()
    assert_moments(
        pb.fit("y ~ year + I(year^2)", table, seed=0), {"I(year^2)": (fit.params.iloc[0], fit.bse.iloc[0])}
    )


def exact_least_squares(x, y):
    """Estimates and standard errors from the normal equations in rational arithmetic."""
    x, y = (np.vectorize(Fraction, otypes=[object])(variant) for variant in (x, y))
    size = x.shape[1]
    system = np.column_stack([x.T @ x, x.T @ y, np.eye(size, dtype=int).astype(object)])
    for pivot in range(size):
        row = system[pivot] / system[pivot, pivot]
        system = system - np.outer(system[:, pivot], row)
        system[pivot] = row
    estimates, left = system[:, size], y - x @ system[:, size]
    variances = left @ left / (len(y) - size) * np.diag(system[:, size + 1 :])
    return estimates.astype(float), np.sqrt(variances.astype(float))


@pytest.mark.parametrize(
    ("low", "high", "degree"), [(2000, 2020, 3), (-8.8, -3.1, 10)], ids=["years", "Filip"]
)
def test_raw_powers_are_not_taken_for_collinear(low, high, degree):
    x = np.linspace(low, high, 200)
    y = np.tanh(8 * (x - x.mean()) / (high - low)) + np.random.default_rng(0).normal(0, 0.003, 200)
    estimates, errors = exact_least_squares(np.vander(x, degree + 1, increasing=True), y)
    posterior = pb.fit(f"y ~ poly(x, {degree}, raw=TRUE)", {"x": x, "y": y}, seed=0)
    assert_moments(posterior, dict(zip(posterior.draws, zip(estimates, errors, strict=True), strict=False)))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_a_rounded_copy_and_a_repeated_power_are_collinear_all_the_same(kind):
    table = line().assign(year=lambda t: 2010 + 5 * t.x, cm=lambda t: (2.54 * t.x).astype(kind))
    for right, names in [
        ("x + cm", '"x" and "cm"'),
        ("year + I(year^2) + I(year^3) + I(3 * year^3)", '"I(year^3)" and "I(3 * year^3)"'),
    ]:
        record = Record()
        with float64():
            bind(f"y ~ {right}", Rows(table), record)
        assert record.warnings[0].startswith(f"{names} are collinear")
