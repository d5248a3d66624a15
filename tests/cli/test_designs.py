"""The flags that say how the rows were gathered, and the files that hold their columns."""

import html
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracles import gathered, quiet_fit, warnings_ignored

import postbayes as pb
from postbayes._data.tables import as_table

TABLE = gathered().round(6)
FIT = ("fit", "rows.csv", "y ~ x", "--seed", 0, "--draws", 400)


def assert_same_summary(found, **design):
    expected = quiet_fit("y ~ x", TABLE, pb.Calibrated(), draws=400, **design).summary()
    pd.testing.assert_frame_equal(pd.DataFrame(found["summary"]).T, expected, rtol=1e-6)


def test_a_design_makes_calibrated_the_default(run):
    TABLE.to_csv("rows.csv", index=False)
    found = run(*FIT, "--cluster", "firm", "--cluster", "year", "--json").json

    assert (found["info"]["update"], found["info"]["design"]) == ("Calibrated()", "20 × 10 clusters")
    assert found["info"]["df"]["x"] < 28
    assert_same_summary(found, cluster=["firm", "year"])


def test_codes_stay_apart_and_the_fit_is_repeated_and_checked(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr("postbayes._report.page._verdicts", lambda posteriors: [])
    codes = TABLE.assign(firm=[f"{'0' * (firm // 10)}{firm % 10}" for firm in TABLE["firm"]])
    codes.assign(region=codes["region"].map(["1", "01", "2", "02"].__getitem__)).to_csv(
        "rows.csv", sep=";", decimal=",", index=False
    )
    flags = ["--cluster", "firm", "--strata", "region", "--weights", "w", "--sep", ";"]
    found = run(*FIT, *flags, "--save", "fit.nc", "--report", "fit.html", "--json").json

    assert_same_summary(found, cluster="firm", strata="region", weights="w")
    command, script = map(
        html.unescape, re.findall("(?s)<code>(.*?)</code>", Path("fit.html").read_text("utf-8"))
    )
    assert run(*shlex.split(command)[1:], "--json").json["summary"] == found["summary"]
    names = {}
    with warnings_ignored():
        exec(script, names)
    assert names["posterior"].summary().to_dict("index") == found["summary"]
    assert len(pb.load("fit.nc", data="rows.csv").weights) == 200
    assert "--time does not apply to a saved fit" in run("check", "fit.nc", "--time", "year").err


def test_dates_whose_order_is_in_doubt_need_the_flag(run):
    month, day = np.divmod(TABLE["year"] - 2000, 5)
    TABLE.assign(year=[f"{d + 1}/{m + 1}/2024" for d, m in zip(day, month, strict=True)]).to_csv("rows.csv")
    panel = (*FIT, "--cluster", "firm", "--time", "year")

    assert '(--dates "dmy")' in run(*panel).err
    assert_same_summary(run(*panel, "--dates", "dmy", "--json").json, cluster="firm", time="year")


def test_a_large_file_with_a_design_is_read_whole(run, monkeypatch):
    monkeypatch.setattr("postbayes._data.tables.sources.LARGE_TEXT_BYTES", 100)
    TABLE.to_csv("rows.csv", index=False)
    found = run(*FIT, "--time", "day", "--json").json

    assert "read whole" in found["info"]["notes"][0]
    assert_same_summary(found, time="day")


def test_a_repeated_time_is_found_in_the_file(run):
    TABLE.to_csv("rows.csv", index=False)
    error = run(*FIT, "--time", "year").err

    assert re.search(r'--time column "year" has 20\d\d in row \d+ and again.*unit with --cluster\.', error)
    assert "row 0 is line 2 of rows.csv" in error


@pytest.mark.parametrize("cells", [["1", "1.0", "2"], ["1", "NA", "2"], ["01", "02", "02"]])
def test_codes_that_no_number_merges_are_read_as_numbers(run, cells):
    Path("rows.csv").write_text("y,g\n" + "".join(f"1.5,{cell}\n" for cell in cells))
    pd.testing.assert_frame_equal(as_table("rows.csv", codes=["g"]), pb.read_table("rows.csv"))
