"""`check` on regressions with group terms. Each table has one fault, which was put there."""

import numpy as np
import pytest
import statsmodels.api as sm
from mixed_models import grouped
from oracles import quiet_fit
from scipy import signal, stats

import postbayes as pb
from postbayes._checks.mixed.score_statistics import Residuals, tail_area

FORMULA = "y ~ x + w + (1|g)"
TABLE = grouped()
GROUP = TABLE["g"].to_numpy()


def normal(size, seed=1):
    return np.random.default_rng(seed).normal(size=size)


def checked(table, update=None, model=FORMULA, **options):
    result = pb.check(quiet_fit(model, table, update, draws=2000, **options))
    return result, result.table.set_index("check")


def alarms(rows):
    return set(rows.index[rows["verdict"].isin(["warn", "fail"])])


def test_a_right_model_passes():
    result, rows = checked(TABLE)

    assert (result.ok, result.advice) == (True, None)
    made = ["missing slopes", "uneven noise", "outlying groups", "information ratio", "group means"]
    assert set(rows.loc[made, "verdict"]) == {"pass"}


def test_missing_slopes_are_named_and_calibration_allows_for_them():
    table = TABLE.assign(y=TABLE["y"] + 0.8 * normal(20)[GROUP] * TABLE["x"])
    within = table[["y", "x"]] - table.groupby("g")[["y", "x"]].transform("mean")
    ols = sm.OLS(within["y"], within["x"])
    narrowing = ols.fit(cov_type="cluster", cov_kwds={"groups": GROUP}).bse.item() / ols.fit().bse.item()

    result, rows = checked(table)

    assert "use (x|g) in place of (1|g)" in rows.loc["missing slopes", "advice"]
    assert rows.loc["information ratio", "value"] == pytest.approx(narrowing, rel=0.15)
    assert result.advice == pb.Calibrated()
    mended, rows = checked(table, result.advice)
    assert (mended.ok, rows.loc["missing slopes", "verdict"]) == (True, "note")


def test_noise_that_varies_by_group():
    noise = np.where(GROUP % 2, 2.0, 0.0) * normal(200)
    result, rows = checked(TABLE.assign(y=TABLE["y"] + noise))

    assert 'between the groups of "g"' in rows.loc["uneven noise", "advice"]
    # The sds are 1 and √5, which vary by 38%. The effects' draws add noise to every group, and hide some of that.
    assert 0.2 < rows.loc["uneven noise", "value"] < 0.4
    assert result.advice in (
        pb.Calibrated(),
        pb.Robust(),
    )  # A far row of a noisy group may pass for an error.


def test_serial_correlation_is_found_along_a_time_in_shuffled_rows():
    series = signal.lfilter([2.0], [1, -0.7], normal((20, 10))).ravel()
    table = TABLE.assign(y=TABLE["y"] + series, day=np.tile(np.arange(10), 20)).sample(frac=1, random_state=0)

    _, rows = checked(table)

    assert "serial correlation" in alarms(rows)
    assert 'along "day"' in rows.loc["serial correlation", "advice"]


def test_an_outlying_group_is_no_outlying_row():
    table = TABLE.assign(y=TABLE["y"] + 12 * (GROUP == 3))

    result, rows = checked(table)

    assert (alarms(rows), result.outliers, result.advice) == ({"outlying groups"}, [], pb.Robust())
    assert '1 group of "g": "3"' in rows.loc["outlying groups", "advice"]
    assert checked(table, result.advice)[0].ok


def test_a_coarser_unit_is_advised_as_the_cluster():
    table = grouped(50, 4).assign(school=np.arange(200) // 20)
    table["y"] += 2 * normal(10)[table["school"]]

    result, rows = checked(table)

    assert "add (1|school)" in rows.loc["correlation within units", "advice"]
    assert (result.advice, result.design) == (pb.Calibrated(), {"cluster": "school"})


def test_effects_that_follow_the_groups_means_are_noted():
    table = TABLE.assign(x=TABLE["x"] + normal(20)[GROUP])
    table["y"] += 3 * table.groupby("g")["x"].transform("mean")

    assert checked(table)[1].loc["group means", "verdict"] == "note"


def test_overdispersed_counts():
    rng, mean = np.random.default_rng(0), np.exp(1.5 + 0.3 * normal(20)[GROUP])
    table = TABLE.assign(y=rng.negative_binomial(4, 4 / (4 + mean)))

    result, rows = checked(table, model=pb.Regression(FORMULA, family="poisson"))

    assert 'family="negative_binomial"' in rows.loc["dispersion", "advice"]
    assert rows.loc["dispersion", "value"] == pytest.approx(1 + mean.mean() / 4, rel=0.25)
    assert result.advice == pb.Calibrated()


def test_a_high_count_in_a_small_group_is_an_outlier_only_if_the_model_cannot_explain_it():
    table = grouped(100, 2)
    table["y"] = np.random.default_rng(0).poisson(np.exp(0.5 + normal(100)[table["g"]]))
    table.loc[:3, "y"] = [10, 1, 300, 1]

    assert checked(table, model=pb.Regression(FORMULA, family="poisson"))[0].outliers == [2]


def test_the_tail_area_of_a_statistic_that_no_draw_changes_is_that_of_its_chi_squared():
    area = tail_area(np.full(50, 20.0 - 6), np.full(50, 2.0 * 6), np.full(50, 8.0 * 6))

    assert area == pytest.approx(stats.chi2.sf(20, 6))


def test_independent_residuals_share_an_effect_as_seldom_as_the_level_says():
    values, ones = normal((500, 200, 1)).repeat(2, axis=2), np.ones((200, 2))
    p_values = [Residuals(one, ones, ones[:, 0]).share_an_effect(GROUP).p_value for one in values]

    assert 0.02 < np.mean(np.array(p_values) < 0.05) < 0.07
