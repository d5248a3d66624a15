"""A design stays with its fit: in a file, an update, ArviZ's tree, a report and the printout."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from leaks import leaks
from oracles import gathered, quiet_fit, warnings_ignored

import postbayes as pb
from postbayes._report import plots, repeat

TABLE = gathered()
DESIGNS = {
    "two clusters": {"cluster": ["firm", "year"]},
    "series": {"time": "day"},
    "panel": {"cluster": "firm", "time": "year", "weights": "w"},
    "survey": {"cluster": "firm", "strata": "region", "weights": "w"},
}


def as_arrays(design, table):
    return {
        name: [table[part].to_numpy() for part in given]
        if isinstance(given, list)
        else table[given].to_numpy()
        for name, given in design.items()
    }


@cache
def fit_of(name):
    return quiet_fit("y ~ x", TABLE, draws=400, **DESIGNS[name])


def swapped(column, table=TABLE):
    """The table with the values of two rows of one firm exchanged, which leaves every plain sum as it was."""
    rows = table.index[table["firm"] == 0][:2]
    return table.assign(**{column: table[column].rename(dict(zip(rows, rows[::-1], strict=True)))})


@pytest.mark.parametrize(
    ("name", "other_rows"),
    [
        ("two clusters", swapped("year")),
        ("series", TABLE.replace({"day": {150: 151, 151: 150}})),
        ("panel", swapped("w")),
        ("survey", TABLE.assign(region=TABLE["firm"] // 5)),
    ],
    ids=DESIGNS,
)
def test_a_file_takes_back_its_own_design_and_no_other(name, other_rows, path):
    posterior = fit_of(name)
    posterior.save(path)

    assert leaks(path, [], TABLE["x"], TABLE["y"], TABLE["w"]) == []
    assert repr(pb.load(path)) == repr(posterior)
    relabelled = TABLE.assign(firm=[f"f{firm}" for firm in TABLE["firm"]], w=3 * TABLE["w"])
    assert len(pb.load(path, data=relabelled).weights) == 200
    with pytest.raises(pb.DataError, match="clusters"):
        pb.load(path, data=other_rows)


def test_arrays_come_back_from_a_file_and_repeat_the_fit(path):
    arrays = {"cluster": [TABLE["firm"], TABLE["year"].to_numpy()], "weights": TABLE["w"].rename("x")}
    posterior = quiet_fit("y ~ x", TABLE, draws=400, **arrays)

    posterior.save(path, data=True)
    assert pb.load(path).to_arviz(log_likelihood=False).identical(posterior.to_arviz(log_likelihood=False))
    posterior.save(path)
    with pytest.raises(pb.DataError, match=r'took cluster as an array.* as "second_cluster"'):
        pb.load(path, data=TABLE)
    assert len(pb.load(path, data=TABLE.assign(second_cluster=TABLE["year"], x_=TABLE["w"])).weights) == 200

    names = {"data": TABLE, "cluster": TABLE["firm"], "second_cluster": TABLE["year"], "weights": TABLE["w"]}
    with warnings_ignored():
        exec(repeat.code({"": posterior}, None, None), names)
    np.testing.assert_array_equal(names["posterior"].draws["x"], posterior.draws["x"])


def test_a_file_without_rows_names_no_lonely_stratum_and_no_heavy_row(path):
    strata = np.where(TABLE.index == 7, 'Isle "of". Man', "mainland")
    posterior = quiet_fit("y ~ x", TABLE, draws=400, strata=strata)
    posterior.save(path)

    assert "Isle" in repr(posterior)
    assert leaks(path, ["Isle", "Man"], TABLE["y"]) == []
    assert "Only one row was sampled in a stratum." in pb.load(path).info["notes"][0]
    with pytest.raises(pb.DataError, match='row "7" a coefficient to itself'):
        quiet_fit("y ~ x", TABLE, draws=400, weights=np.where(TABLE.index == 7, 1e5, 1)).save(path)


def test_a_file_of_format_2_with_a_design_still_opens():
    """The panel, with 200 draws and without its rows. Never write it again: users have files like it."""
    path = Path(__file__).parent / "storage" / "format-2" / "panel.nc"
    posterior = pb.load(path, data=TABLE)

    assert posterior.info["design"] == "weighted, 20 clusters, 10 periods"
    assert posterior.summary().loc["x", ["lower", "upper"]].tolist() == pytest.approx(
        [1.6664593, 2.0666027], rel=1e-6
    )
    with pytest.raises(pb.DataError, match="times"):
        pb.load(path, data=swapped("year"))


@pytest.mark.parametrize(("name", "has_arrays"), [*zip(DESIGNS, [True, False, False, True], strict=True)])
def test_an_update_equals_the_fit_to_all_the_rows(name, has_arrays):
    is_new = (TABLE["region"] == 3) | (TABLE["year"] == 2004)  # New strata, clusters and times among the old.
    first, more = TABLE[~is_new], TABLE[is_new]
    old, new = (
        (as_arrays(DESIGNS[name], rows) for rows in (first, more)) if has_arrays else (DESIGNS[name], {})
    )

    with warnings_ignored():
        found, expected = (
            quiet_fit("y ~ x", first, draws=400, **old).update(more, **new).info,
            fit_of(name).info,
        )

    assert found["design"] == expected["design"]
    assert found["df"] == pytest.approx(expected["df"], abs=0.011)
    assert found["standard_errors"] == pytest.approx(expected["standard_errors"], rel=1e-5)


def test_an_update_refuses_a_repeated_time_and_another_design():
    with pytest.raises(pb.DataError, match=r'"day" has \d+ in row 0 and again in row 200'):
        fit_of("series").update(TABLE[:1])
    with pytest.raises(pb.DataError, match="did not take weights"):
        fit_of("series").update(TABLE, weights="w")
    with pytest.raises(pb.DataError, match='took time from "day"'):
        fit_of("series").update(TABLE, time=TABLE["day"] + 200)


def test_arviz_gets_the_draws_with_their_tails_and_a_caveat():
    posterior = fit_of("survey")
    tree, draws = posterior.to_arviz(), {name: values[:, None] for name, values in posterior.draws.items()}
    z = (TABLE["y"].to_numpy() - draws["Intercept"] - draws["x"] * TABLE["x"].to_numpy()) / draws["sigma"]

    expected = -(z**2) / 2 - np.log(draws["sigma"] * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(tree["log_likelihood"]["y"].to_numpy().reshape(400, -1), expected)
    np.testing.assert_allclose(tree["constant_data"]["scale"], TABLE["w"] / TABLE["w"].mean())
    np.testing.assert_array_equal(tree["constant_data"]["stratum"], pd.factorize(TABLE["region"])[0])
    bayes = quiet_fit("y ~ x", TABLE, pb.Bayes(), draws=400, cluster="firm")
    assert "independent rows" in bayes.to_arviz(log_likelihood=False).attrs["caveat"]


def test_a_report_shows_the_design_and_the_degrees_of_freedom(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr("postbayes._report.page._verdicts", lambda posteriors: [])
    posterior = fit_of("two clusters")
    posterior.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")

    assert "200 rows (20 × 10 clusters)" in page
    assert f"({posterior.info['df']['x']:.1f} df)</small>" in page
    assert "cluster=[&quot;firm&quot;, &quot;year&quot;]" in page


def test_dummies_do_not_hide_the_coefficient_of_interest():
    result = fit_of("series")._result
    units, years = ([f"factor({term})[T.{level}]" for level in range(30)] for term in ("unit", "year"))
    draws = dict.fromkeys([*units, "treated", *years, "sigma"], result.draws["x"])
    info = {**result.info, "no_interval": dict.fromkeys(units, "it is alone")}
    posterior = pb.Posterior(replace(result, draws=draws, info=info, diagnostics=pd.DataFrame()))

    lines = [line.split()[0] for line in repr(posterior).splitlines()[4:44]]
    assert lines == ["treated", "sigma", *years, *units[:8]]
    assert 'and 22 more, of "factor(unit)"' in repr(posterior)
    assert [panel.title for panel in plots.plot_marginals(posterior._result).panels] == lines[:12]
