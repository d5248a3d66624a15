"""What is printed stays data, whatever the user's cells hold."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from postbayes._cli import console

pytestmark = pytest.mark.quick


def test_json_has_null_for_what_is_not_finite(capsys):
    console.show_json({"a": np.array([np.nan, 1.0]), "b": (np.inf, np.int64(2)), 3: pd.Timestamp(0)})
    assert json.loads(capsys.readouterr().out) == {
        "a": [None, 1.0],
        "b": [None, 2],
        "3": "1970-01-01 00:00:00",
    }


def test_labels_cannot_become_spreadsheet_formulas(capsys):
    labels = ["=1+1", "@SUM(A1)", " +cmd", "-2+3", "-2.5", 'a,"b"\nc']
    console.show_csv(pd.DataFrame({"=A1": -1.5}, labels))
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["row", "'=A1"]
    assert rows == [[each, "-1.5"] for each in ["'=1+1", "'@SUM(A1)", "' +cmd", "'-2+3", "-2.5", 'a,"b"\nc']]


def test_live_labels_cannot_either(capsys):
    console.show_as_they_come([{"row": "=1+1", "value": np.nan}, {"row": 2, "value": -1.5}], as_json=False)
    assert capsys.readouterr().out == "row,value\n'=1+1,\n2,-1.5\n"


def test_cells_cannot_drive_the_terminal(run):
    Path("escape.csv").write_text("calls,ye\x1b[2Jar\n1,2\n")
    result = run("fit", "escape.csv", "calls ~ zzz")
    assert result.code == 2
    assert "\x1b" not in result.err


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('Add cluster=["a b", "c"] or time="t".', 'Add --cluster "a b" --cluster "c" or --time "t".'),
        (
            "cluster and time have no effect. Pass it as frequency.",
            "--cluster and --time have no effect. Pass it as --frequency.",
        ),
        ('Pass time="t" (--time "t").', 'Pass time="t" (--time "t").'),
        (
            'A cluster at one time has "time=3. weights does harm".',
            'A cluster at one time has "time=3. weights does harm".',
        ),
    ],
)
def test_messages_name_flags_and_leave_the_users_text_alone(message, expected):
    assert console.with_flags(message) == expected
