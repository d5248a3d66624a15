"""`track` and `changepoints`, on a German file of a level with one spike and one jump."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from postbayes.streams import track

T = np.arange(200)
DAYS = pd.date_range("2024-01-01", periods=200)
LOAD = (np.random.default_rng(0).normal(size=200) + 12 * (T >= 150) + 30 * (T == 120)).round(2)
LINES = [
    "Tag;Last\n",
    *(f"{day:%d.%m.%Y};{str(y).replace('.', ',')}\n" for day, y in zip(DAYS, LOAD, strict=True)),
]


@pytest.fixture(autouse=True)
def table(tmp_path):
    (tmp_path / "load.csv").write_text("".join(LINES))


def test_track_prints_a_summary_json_csv_and_a_plot(run, tmp_path):
    assert "1 jump: 2024-05-30" in run("track", "load.csv", "--plot", "load.png").out
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
    result = run("track", "load.csv", "--json", "--forecast", "2").json
    assert "2024-04-30" in result["outliers"]
    assert result["columns"]["level"] == pytest.approx(track(LOAD).level.tolist())
    assert result["forecast"]["rows"] == ["2024-07-19", "2024-07-20"]
    table = pd.read_csv(io.StringIO(run("track", "-", "--csv", stdin="".join(LINES)).out))
    assert (table["row"][0], table["value"].tolist()) == ("2024-01-01", LOAD.tolist())


def test_changepoints_prints_text_and_json(run):
    assert "1 change: 2024-05-30" in run("changepoints", "load.csv", "--column", "Last").out
    result = run("changepoints", "load.csv", "--json").json
    assert (result["changes"], result["positions"], result["segments"][1]["rows"]) == (
        ["2024-05-30"],
        [150],
        50,
    )


def test_an_empty_column_and_labels_in_two_spellings_are_left_out(run, tmp_path):
    table = pd.DataFrame({"date": DAYS, "site": ["north", "North"] * 100, "note": None, "load": LOAD})
    table.to_csv(tmp_path / "wide.csv", index=False)
    out = run("changepoints", "wide.csv").out
    assert "1 change: 2024-05-30" in out
    assert 'hold no numbers: "site" and "note"' in out


def test_a_title_takes_no_rows_from_the_warm_up(run):
    plain, titled = (
        run("track", "-", "--follow", stdin="".join(top + LINES[:105]))
        for top in ([], ["Netz\n", "Entwurf\n"])
    )
    assert (plain[0], titled) == (0, plain)


def test_times_in_a_column_that_was_not_read_are_not_passed_over_in_silence(run, tmp_path):
    pd.DataFrame({"load": LOAD, "logged": DAYS})[::-1].to_csv(tmp_path / "back.csv", index=False)
    words = ("changepoints", "back.csv", "--column", "load")
    assert "give --time" in run(*words).err
    _, out, err = run(*words, "--time", "logged")
    assert ("1 change: 2024-05-30" in out, "give --time" in err) == (True, False)


def test_following_answers_each_row_before_it_reads_the_next(run, capsys):
    answered = []

    class Slow(io.RawIOBase):
        lines = iter(LINES)

        def readable(self):
            return True

        def readinto(self, buffer):
            answered.append(capsys.readouterr().out)
            line = next(self.lines, "").encode()
            buffer[: len(line)] = line
            return len(line)

    assert run("track", "-", "--follow", "--warmup", "60", stdin=io.BufferedReader(Slow())).code == 0
    assert [text.count("\n") for text in answered] == [0] * 61 + [61] + [1] * 140
    table = pd.read_csv(io.StringIO("".join(answered)))
    live = track(LOAD[:60], smooth=False).resume()
    assert table["level"][60:].tolist() == pytest.approx([live.step(y).mean[0] for y in LOAD[60:]])
    assert table["row"][table["jump"]].tolist() == ["2024-06-03"]


def test_following_survives_bad_lines_and_announces_a_change_once(run):
    lines = [*LINES[:131], "\n", "garbled\n", "10.05.2024;ERR\n", "01.01.2020;1\n", LINES[0], *LINES[132:]]
    code, out, err = run("changepoints", "-", "--follow", "--json", stdin="".join(lines))
    rows = [json.loads(line) for line in out.splitlines()]
    assert (code, len(rows)) == (0, 199)
    assert [row["change"] for row in rows if row["change"]] == ["2024-05-30"]
    assert [line.split()[2] for line in err.splitlines()] == ["133", "134", "135"]


def test_following_bare_numbers(run):
    lines = [f"{y}\n" for y in LOAD[:50]] + ["\n", "oops\n", "0.5\n"]
    _, out, err = run(
        "track", "-", "--follow", "--header", "0", "--warmup", "40", "--json", stdin="".join(lines)
    )
    assert [(row["row"], row["value"]) for row in map(json.loads, out.splitlines()[-3:])] == [
        (50, None),
        (51, None),
        (52, 0.5),
    ]
    assert "Line 52" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["track", "load.csv", "--follow"], "reads standard input"),
        (["track", "load.csv", "--warmup", "20"], "only with --follow"),
        (["track", "-", "--follow"], "empty"),
        (["track", "-", "--follow", "--forecast", "3"], "does not apply"),
        (["track", "load.csv", "--column", "last"], 'Did you mean "Last"'),
        (["track", "load.csv", "--plot", "load.csv"], ".png"),
        (["track", "load.csv", "--dates", "mdy"], '"13.01.2024" in row 12'),
        (["changepoints", "load.csv", "--method", "standard", "--no-trend"], "does not apply"),
    ],
)
def test_refusals(run, words, message):
    code, out, err = run(*words)
    assert (code, out) == (2, "")
    assert message in err
