"""Clusters, times, weights and strata for a model of the user's own, against the same rows under a formula."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pymc as pm
import pytest
from oracles import gathered, quiet_fit

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind

TABLE = gathered().assign(w=lambda table: table["w"].where(table.index % 9 > 0, 0))
SURVEY = {"cluster": "firm", "strata": "region", "weights": "w"}
IS_SEEN = TABLE.index.to_numpy() % 7 > 0


def regression(x, y=None, is_seen=True):
    mean = numpyro.sample("Intercept", dist.Normal(0, 50)) + numpyro.sample("x", dist.Normal(0, 50)) * x
    sigma = numpyro.sample("sigma", dist.HalfNormal(20))
    with numpyro.handlers.scale(scale=3.0):
        numpyro.sample("y", dist.Normal(mean, sigma).mask(is_seen), obs=y)


def two_sites(first, second):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("first", dist.Normal(mean), obs=first)
    numpyro.sample("second", dist.Normal(mean), obs=second)


def units_of(model, data, **design):
    with float64():
        return bind(model, Rows.of(data, **design), Record()).units


@pytest.mark.parametrize("design", [SURVEY, {"cluster": "firm", "time": "year"}], ids=["survey", "panel"])
def test_masked_and_scaled_rows_give_the_formulas_errors(design, tmp_path):
    table = TABLE.assign(year=pd.to_datetime(TABLE["year"].astype(str), format="%Y"))
    table = table.assign(y=table["y"].where(IS_SEEN), w=table["w"].where(IS_SEEN))
    data = table[["x", "y", *design.values()]].assign(is_seen=IS_SEEN)

    posterior = quiet_fit(regression, data, draws=400, **design)

    expected = quiet_fit("y ~ x", table, draws=400, dropna=True, **design).info
    assert (posterior.info["design"], posterior.info["rows"]) == (expected["design"], expected["rows"])
    assert posterior.info["df"] == pytest.approx(expected["df"], rel=0.02)
    assert posterior.info["standard_errors"] == pytest.approx(expected["standard_errors"], rel=1e-3)
    posterior.save(tmp_path / "fit.nc")
    assert pb.load(tmp_path / "fit.nc", model=regression)._result.rows.record["model"]["probe"]


def test_the_values_at_one_position_of_the_first_axis_are_one_unit():
    data = {"first": np.arange(4.0), "second": np.ones((4, 2))}
    positions = [0, 1, 2, 3, 0, 0, 1, 1, 2, 2, 3, 3]
    seasons = pd.Categorical.from_codes([3, 2, 1, 0], ["spring", "summer", "autumn", "winter"], ordered=True)

    series = units_of(two_sites, data | {"season": seasons}, time="season")
    assert (list(3 - series.period), series.cluster) == (positions, None)
    survey = units_of(two_sites, data, strata=list("aaab"), weights=[1, 1, 1, 5])
    assert list(survey.cluster) == positions
    assert list(survey.stratum_size) == [1 if position == 3 else 3 for position in positions]
    with pytest.raises(pb.DataError, match="time has 7 in row 1 and again in row 3"):
        units_of(two_sites, data, time=[5, 7, 6, 7])
    with pytest.raises(pb.DataError, match=r"weights needs.*-1 in row 2"):
        units_of(two_sites, data, weights=[1, 1, -1, 1])


def test_more_rows_must_bring_the_side_columns():
    rows = Rows.of({"y": np.zeros(3), "w": np.ones(3)}, weights="w")

    assert list(rows.followed_by(Rows.of({"y": [1.0], "w": [2.0]}), [3]).data["w"]) == [1, 1, 1, 2]
    with pytest.raises(pb.DataError, match='lack "w"'):
        rows.followed_by(Rows.of({"y": [1.0]}), [3])


def test_a_pymc_model_takes_its_design_from_a_table():
    with pm.Model() as model:
        pm.Normal("observed", pm.Normal("mean"), observed=pm.Data("y", np.zeros(200)))

    found = units_of(model, TABLE, **SURVEY)

    expected = units_of("y ~ x", TABLE, **SURVEY)
    for name in ("cluster", "stratum", "stratum_size", "scale"):
        np.testing.assert_allclose(getattr(found, name)[found.present], getattr(expected, name))
