"""`fit` and `compare`, on the Belgian phone calls, whose rows 14 to 20 were recorded in the wrong unit."""

import re
from pathlib import Path

import numpy as np
import pytest

import postbayes as pb

PHONES = pb.datasets.load("phones")
FIT = ("fit", "phones.csv", "calls ~ year", "--seed", 1)
ROBUST = ("--update", "robust")
BAD_ROWS = list(range(14, 21))


@pytest.mark.quick
def test_flat_priors_give_least_squares(run):
    found = run(*FIT, "--priors", "flat", "--json").json
    slope = found["summary"]["year"]
    expected = np.polyfit(PHONES["year"], PHONES["calls"], 1)[0]
    assert abs(slope["mean"] - expected) < 4 * slope["sd"] / slope["ess_bulk"] ** 0.5
    assert found["discounted"] == []
    assert found["info"]["update"] == "Bayes()"


def test_a_robust_fit_gives_the_librarys_numbers_and_its_discounted_rows(run):
    found = run(*FIT, *ROBUST, "--draws", 2000, "--json").json
    posterior = pb.fit("calls ~ year", PHONES, pb.Robust(), seed=1, draws=2000)
    assert found["summary"] == posterior.summary().to_dict("index")
    assert 1.0 < found["summary"]["year"]["mean"] < 1.2
    assert [each["row"] for each in found["discounted"]] == BAD_ROWS


def test_the_text_says_which_line_of_the_file_a_row_is(run):
    Path("titled.csv").write_text("Belgian phone calls\n" + Path("phones.csv").read_text())
    out = run("fit", "titled.csv", "calls ~ year", *ROBUST, "--seed", 1).out
    first = int(re.search(r"Discounted .*: (\d+),", out)[1])
    line = int(re.search(r"row 0 is line (\d+) of titled.csv", out)[1]) + first
    assert Path("titled.csv").read_text().splitlines()[line - 1] == "64,119.0"


def test_no_line_is_promised_when_some_were_left_out(run):
    lines = Path("phones.csv").read_text().splitlines()
    Path("gaps.csv").write_text("\n".join([*lines[:5], "", *lines[5:]]))
    out = " ".join(run("fit", "gaps.csv", "calls ~ year", *ROBUST, "--seed", 1).out.split())
    assert "row 0 is line" not in out
    assert "blank and skipped lines do not count" in out


def test_reading_flags_reach_the_reader_and_unused_columns_may_be_faulty(run):
    notes = [*range(23), "see below"]
    rows = [
        f"{year};{calls};{note}".replace(".", ",")
        for (year, calls), note in zip(PHONES.values, notes, strict=True)
    ]
    Path("odd.csv").write_text("\n".join(["year;calls;note", "a;millions;", *rows, "74;-999;1"]), "utf-16-le")
    flags = ["--sep", ";", "--decimal", ",", "--encoding", "utf-16-le", "--header", 1, "--skip", 2]
    found = run("fit", "odd.csv", *FIT[2:], *flags, "--missing", -999, "--dropna", "--json").json
    assert found["info"]["rows_dropped"] == 1
    assert found["summary"] == run(*FIT, "--json").json["summary"]


def test_compare_reads_standard_input_once_for_all_its_fits(run):
    found = run("compare", "-", *FIT[2:], "--json", stdin=PHONES.to_csv(index=False)).json["posteriors"]
    assert list(found) == ["Bayes", "Robust"]
    assert found["Robust"]["summary"] == run(*FIT, *ROBUST, "--json").json["summary"]


def test_compare_takes_any_updates(run):
    result = run("compare", *FIT[1:], "--update", "bayes", "--update", "power", "--rate", 0.5)
    assert result.code == 0
    assert re.search(r"Bayes +Power", result.out)


def test_compare_leaves_out_the_groups_of_a_column_that_the_formula_does_not_read(run):
    table = PHONES.assign(spell=PHONES["year"] // 3)
    table.to_csv("spells.csv", index=False)
    scores = run(
        "compare", "spells.csv", *FIT[2:], "--update", "bayes", "--leave-out", "spell", "--json"
    ).json["scores"]
    in_python = pb.compare("calls ~ year", table, {"Bayes": pb.Bayes()}, leave_out="spell", seed=1).scores
    assert scores["Bayes"]["log_score"] == pytest.approx(in_python.loc["Bayes", "log_score"])


def test_a_warning_goes_to_standard_error_only(run):
    PHONES.assign(decade=PHONES["year"] // 10).to_csv("decades.csv", index=False)
    for command in ("fit", "compare"):
        result = run(command, "decades.csv", *FIT[2:], "--cluster", "decade", "--update", "bayes")
        assert result.code == 0
        assert result.err.count("cluster has no effect") == 1
        assert "cluster has no effect" not in result.out


def test_frequencies_count_as_copies(run):
    PHONES.assign(n=2).to_csv("twice.csv", index=False)
    assert run("fit", "twice.csv", "calls ~ .", "--frequency", "n", "--json").json["info"]["rows"] == 48


def test_a_closed_pipe_is_left_to_the_owner_of_the_process(run, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr("postbayes._cli.commands.show", closed)
    with pytest.raises(BrokenPipeError):
        run(*FIT)
