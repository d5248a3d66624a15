"""`predict` and `check`, and the files that commands write."""

import html
import io
import re
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import postbayes as pb

PHONES = pb.datasets.load("phones")
FIT = ("fit", "phones.csv", "calls ~ year", "--seed", 1)


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The bytes of a saved fit."""
    path = tmp_path_factory.mktemp("saved") / "fit.nc"
    pb.fit("calls ~ year", PHONES, seed=1).save(path)
    return path.read_bytes()


def test_predict_gives_the_textbook_interval(run):
    assert run(*FIT, "--priors", "flat", "--save", "fit.nc").code == 0
    Path("new.csv").write_text("note;year\n1;55,5\nx;70\n")
    result = run("predict", "fit.nc", "new.csv", "--prob", 0.8, "--mean", "--decimal", ",")
    found = pd.read_csv(io.StringIO(result.out), index_col="row")
    (slope, intercept), cov = np.polyfit(PHONES["year"], PHONES["calls"], 1, cov=True)
    x = np.array([[55.5, 1], [70, 1]])
    sd = np.sqrt(np.diag(x @ cov @ x.T))
    assert np.all(np.abs(found["upper"] - (x @ [slope, intercept] + stats.t.ppf(0.9, 22) * sd)) < 0.15 * sd)
    assert run("predict", "fit.nc", "new.csv", "--decimal", ",", "--json").json["rows"] == [0, 1]


def test_labels_that_were_fitted_as_text_are_read_so_again(run):
    PHONES.assign(era=np.where(PHONES["year"] > 63, "1.10", "1.1")).to_csv("eras.csv", index=False)
    fit = run(
        "fit", "eras.csv", "calls ~ era", "--text", "era", "--seed", 1, "--save", "fit.nc", "--json"
    ).json
    Path("new.csv").write_text("era,calls,calls\n1.10,1,1\n1.1,2,2\n1.1,pending,3\n")

    late, early, _ = run("predict", "fit.nc", "new.csv", "--json").json["predictions"]["mean"]

    assert late - early == pytest.approx(fit["summary"]["era[T.1.10]"]["mean"])
    assert run("check", "fit.nc", "eras.csv").code == 0
    assert pb.load("fit.nc", data="eras.csv").update("eras.csv").draws["era[T.1.10]"].mean() > 50


def test_conformal_intervals_come_from_the_library(run):
    run(*FIT, "--save", "fit.nc", "--save-data")
    found = run("predict", "fit.nc", "phones.csv", "--conformal", "--prob", 0.8, "--json").json["predictions"]
    assert found == pb.load("fit.nc").predict(PHONES, 0.8, conformal=True).to_dict("list")


def test_a_mixed_model_prints_its_correlation_and_predicts_without_groups(run):
    pb.datasets.load("sleepstudy").to_csv("sleep.csv", index=False)
    printed = run("fit", "sleep.csv", "Reaction ~ Days + (1|Subject)", "--seed", 1, "--save", "fit.nc").out
    # lme4 1.1-31 gives the variances 1378.2 and 960.5, and so a correlation of 0.589.
    assert float(re.search(r"Intraclass correlation: (\S+)", printed)[1]) == pytest.approx(0.589, abs=0.03)
    assert "[308]" not in printed

    typical = run("predict", "fit.nc", "-", "--groups", "typical", "--mean", "--json", stdin="Days\n9\n")
    assert typical.json["predictions"]["mean"] == pytest.approx([345.61], abs=1)
    assert not typical.err


def test_check_finds_the_outliers_and_its_flags_mend_them(run):
    # As many rows and coefficients as the phone calls have, so that their compiled programs serve.
    calls = PHONES["year"] + np.random.default_rng(0).normal(size=24) + 40 * (PHONES.index == 9)
    PHONES.assign(calls=calls).to_csv("spike.csv", index=False)
    command = ("check", "spike.csv", *FIT[2:])
    found = run(*command, "--json").json
    assert (found["ok"], found["advice"]) == (False, "Robust()")
    assert 9 in found["outliers"]
    assert run(*command, *found["advice_flags"].split(), "--json").json["ok"]
    assert "fit with: --update robust" in run(*command).out


def test_a_saved_fit_is_checked_as_a_fresh_one_is_once_it_has_its_rows(run):
    run(*FIT, "--save", "bare.nc")
    run(*FIT, "--save", "whole.nc", "--save-data")
    fresh = run("check", *FIT[1:], "--json").json["checks"]
    assert run("check", "whole.nc", "--json").json["checks"] == fresh
    assert run("check", "bare.nc", "phones.csv", "--json").json["checks"] == fresh
    assert "name their table after it" in run("check", "bare.nc").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["predict", "absent.nc", "phones.csv"], "absent.nc"),
        (["predict", "phones.csv", "fit.nc"], "phones.csv"),
        (["predict", "fit.nc", "other.csv"], '"year"'),
        (["predict", "fit.nc", "phones.csv", "--prob", "95"], "prob"),
        (["check", "phones.csv"], "give a formula"),
        (["check", "fit.nc", "--update", "robust"], "--update does not apply"),
        (["check", "fit.nc", "--sep", ";"], "--sep applies only"),
    ],
)
def test_bad_input_is_named(run, saved, words, message):
    Path("fit.nc").write_bytes(saved)
    Path("other.csv").write_text("a,b\n1,2\n3,4\n")
    result = run(*words)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_report_holds_a_command_and_a_call_that_repeat_the_fit(run, no_matplotlib):
    Path("it's.csv").write_text(Path("phones.csv").read_text() + "74,-999\n")
    flags = ["--update", "power", "--rate", 0.5, "--missing", -999, "--dropna"]
    first = run("fit", "it's.csv", "calls ~ year", *flags, "--report", "a.html", "--json").json
    command, call = map(
        html.unescape, re.findall("<code>(.*?)</code>", Path("a.html").read_text("utf-8"), re.S)
    )
    assert run(*shlex.split(command)[1:], "--json").json == first
    names = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.FitWarning)
        exec(call, names)
    assert names["posterior"].summary().to_dict("index") == first["summary"]


def test_the_demo_prints_both_fits_and_writes_a_report_even_without_matplotlib(run, no_matplotlib):
    result = run("demo", "--report", "boston.html")
    assert result.code == 0
    assert re.search(r"Bayes +Robust", result.out)
    assert re.search(r"interval of crim widens most", result.out)
    assert "matplotlib is not installed" in result.err
    assert "pb.datasets.load(&quot;boston&quot;)" in Path("boston.html").read_text("utf-8")
