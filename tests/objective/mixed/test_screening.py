"""The screening finds the outliers that were planted, and few where there are none."""

import numpy as np
import pandas as pd
import pytest
from mixed_models import grouped, mixed
from scipy import special

from postbayes._objective.mixed.screening import find_outliers
from postbayes._objective.robust.stepwise import Estimates, outliers_among

FORMULA = "y ~ x + w + (1|g)"


def found(table, formula=FORMULA, **options):
    """The positions of the gross errors, and then each factor's discounted groups."""
    outliers = find_outliers(mixed(formula, table, **options))
    return [np.flatnonzero(is_out).tolist() for is_out in (outliers.rows, *(w < 1 for w in outliers.groups))]


def raised(table, by):
    return table.assign(y=table["y"] + by)


@pytest.mark.parametrize("size", [20, -1e9])
@pytest.mark.parametrize(("groups", "rows"), [(8, 10), (20, 10), (40, 3)])
def test_a_raised_group_is_told_from_a_raised_row(groups, rows, size):
    table = grouped(groups, rows, seed=2)
    assert found(raised(table, size * (table["g"] == 3) + size * (table.index == 1))) == [[1], [3]]


def test_many_outliers_do_not_hide_each_other():
    table = grouped()
    errors = list(range(65, 200, 9))
    assert found(raised(table, 20 * (table["g"] < 6) + 10 * table.index.isin(errors))) == [
        errors,
        [*range(6)],
    ]


def test_clean_tables_seldom_lose_anything():
    # The levels add up to about 8%, at which 9 or more of 40 has a chance of 0.4%.
    assert sum(any(found(grouped(seed=seed))) for seed in range(40)) < 9


def test_units_and_the_order_of_rows_do_not_matter():
    table = grouped()
    table = raised(table, 20 * (table["g"] == 3) + 20 * (table.index == 0))
    other = table.assign(y=1e6 - table["y"] / 1000, x=2000 + 50 * table["x"])[::-1]
    first, second = (find_outliers(mixed(FORMULA, own)) for own in (table, other))
    np.testing.assert_array_equal(first.rows, second.rows[::-1])
    np.testing.assert_allclose(first.groups[0], second.groups[0], rtol=0.01)


def test_a_steep_group_is_outlying_if_slopes_may_vary_and_is_set_aside_if_not():
    table = grouped(seed=2)
    table = raised(table, 20 * table["x"] * (table["g"] == 3))
    assert found(table, "y ~ x + w + (x|g)") == [[], [3]]
    assert found(table) == [[*range(30, 40)], [3]]


def test_a_group_of_wild_noise_is_set_aside():
    table = grouped()
    noise = 30 * np.random.default_rng(1).normal(size=200) * (table["g"] == 3)
    outliers = find_outliers(mixed(FORMULA, raised(table, noise)))
    np.testing.assert_array_equal(outliers.groups[0], np.arange(20) != 3)


def test_slopes_that_the_formula_lacks_make_no_errors():
    errors = 0
    for seed in range(12):
        table = grouped(seed=seed)
        table["x"] = np.exp(table["x"])
        slopes = np.random.default_rng([seed, 1]).normal(size=20)[table["g"]]
        errors += len(found(raised(table, slopes * table["x"] / 2))[0])
    assert errors < 6


@pytest.mark.parametrize("seed", [2, 12])
def test_a_cluster_of_bad_leverage_points_is_set_aside_whole(seed):
    table = grouped(seed=seed)
    table.loc[::20, "x"] = 30
    assert found(table) == [[*range(0, 200, 20)], []]


@pytest.mark.parametrize("seed", range(4))
def test_a_nested_outlier_is_laid_to_the_right_factor(seed):
    table = grouped(seed=seed)
    table["c"] = 2 * table["g"] + table.index % 2
    table = raised(table, np.random.default_rng([seed, 1]).normal(size=40)[table["c"]])
    formula = f"{FORMULA} + (1|c)"
    assert found(raised(table, 25 * (table["c"] == 7)), formula) == [[], [], [7]]
    assert found(raised(table, 25 * (table["g"] == 3)), formula) == [[], [3], []]


def test_each_crossed_factor_has_its_own_outliers():
    table = grouped(seed=2).assign(h=np.arange(200) % 10)
    by = (
        np.random.default_rng(2).normal(size=10)[table["h"]] + 20 * (table["h"] == 2) - 40 * (table["g"] == 3)
    )
    assert found(raised(table, by), f"{FORMULA} + (1|h)") == [[], [3], [2]]


@pytest.mark.parametrize("shift", [0, 8, -8])
@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma"])
def test_other_families(family, shift):
    table, rng = grouped(), np.random.default_rng(1)
    eta = table["x"] / 2 + 0.4 * rng.normal(size=20)[table["g"]] + shift * (table["g"] == 3)
    responses = {
        "poisson": rng.poisson(np.exp(2 + eta)),
        "binomial": rng.binomial(20, special.expit(eta)),
        "gamma": np.exp(eta) * rng.gamma(3, size=200),
    }
    formula = FORMULA.replace("y", "y | trials(n)") if family == "binomial" else FORMULA
    assert found(table.assign(y=responses[family], n=20), formula, family=family) == [[], [3] * bool(shift)]


def test_a_high_count_in_a_small_group_is_no_error_unless_it_is_gross():
    errors = 0
    for seed in range(10):
        table = grouped(100, 2, seed=seed)
        rng = np.random.default_rng([seed, 1])
        table["y"] = rng.poisson(np.exp(0.5 + table["x"] / 2 + rng.normal(size=100)[table["g"]]))
        errors += len(found(table, family="poisson")[0])
    assert errors <= 1
    assert found(raised(table, 1000 * (table.index == 7)), family="poisson") == [[7], []]


def test_binary_rows_are_never_errors():
    table = grouped()
    y = pd.Series(table["x"] > 0).astype(int).mask(table["x"] == table["x"].max(), 0)
    assert found(table.assign(y=y), family="bernoulli")[0] == []


@pytest.mark.quick
def test_a_long_tail_is_kept_and_a_lump_beyond_it_is_not():
    values = -np.log((np.arange(400) + 0.5) / 400) - 1
    for lump in (0, 20):
        z = np.append(values, np.linspace(19, 21, lump))
        is_out = outliers_among(Estimates(z, np.full(z.size, 0.1)), np.ones(z.size), z > 3, 0.02)
        assert np.flatnonzero(is_out).tolist() == [*range(400, 400 + lump)]
