"""The left sides that say which rows are censored."""

import numpy as np
import pandas as pd
import pytest

from postbayes import DataError, ModelError
from postbayes._data.formulas import FittedFormula, Formula
from postbayes._data.rows import has_values

TABLE = pd.DataFrame(
    {
        "start": [0.0, 1, 1, 2],
        "time": [1.0, 2, 3, 4],
        "event": [1, 0, 0, 1],
        "status": [2, 1, 1, 2],
        "fate": ["dead", "alive", "alive", "dead"],
        "side": ["left", "none", "right", "interval"],
        "code": [-1, 0, 1, 2],
        "r_code": [2, 1, 0, 3],
        "low": [np.nan, 2, 3, 4],
        "high": [1, 2, np.inf, 6],
        "end": [np.nan, np.nan, np.nan, 6],
        "x": [0.1, 0.5, 0.2, 0.9],
    }
)


def learn(left, table=TABLE):
    return FittedFormula.learn(Formula(f"{left} ~ x"), table)


@pytest.mark.parametrize(
    "left",
    [
        "Surv(time, event)",
        "Surv(time, status)",
        "Surv(time, status == 2)",
        'Surv(time, fate == "dead")',
        'Surv(event=event, time=time, type="right")',
        "time | cens(1 - event)",
        'time | cens(fate == "alive")',
    ],
)
def test_each_spelling_of_right_censoring_gives_the_same_rows(left):
    _, built = learn(left)

    assert built.y.tolist() == [1, 2, 3, 4]
    assert built.known.censoring.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    "left",
    [
        'Surv(low, high, type="interval2")',
        'Surv(time, end, r_code, type="interval")',
        "time | cens(side, end)",
        "time | cens(code, end)",
    ],
)
def test_each_spelling_of_intervals_gives_the_same_rows(left):
    design, built = learn(left)
    again = FittedFormula.from_json(design.to_json()).build(TABLE, response=True)

    for rows in (built, again):
        assert rows.y.tolist() == [1, 2, 3, 5]
        assert rows.known.censoring.tolist() == [-1, 0, 1, 2]
        assert rows.known.lower.tolist() == [1, 2, 3, 4]
        assert rows.known.upper.tolist() == [1, 2, 3, 6]


def test_left_censoring_delayed_entry_and_no_censoring():
    assert learn('Surv(time, event, type="left")')[1].known.censoring.tolist() == [0, -1, -1, 0]
    assert learn("Surv(time)")[1].known.is_empty
    _, late = learn("Surv(start, time, event)")
    assert (late.y.tolist(), late.known.entry.tolist()) == ([1, 2, 3, 4], [0, 1, 1, 2])


def test_the_coding_of_events_is_remembered_and_a_prediction_needs_none():
    design, _ = learn("Surv(time, status)")
    design = FittedFormula.from_json(design.to_json())

    assert design.build(TABLE.iloc[1:3], response=True).known.censoring.tolist() == [1, 1]
    assert design.build(TABLE[["x"]], response=False).known.is_empty
    assert "2 is an event" in design.notes()[0]
    with pytest.raises(DataError, match="how the fitted rows were coded"):
        design.build(TABLE.assign(status=0), response=True)


def test_a_row_with_one_open_end_is_complete():
    table = TABLE.assign(high=[np.nan, 2, np.nan, 6])
    needs = Formula('Surv(low, high, type="interval2") ~ x').needs(list(table))

    assert has_values(table, needs).tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("left", "error", "message"),
    [
        ("Surv(time, r_code)", DataError, '"r_code" has "2" and "3" in 2 rows.*r_code == 3'),
        ("Surv(time, fate)", DataError, 'fate == "dead"'),
        ("time | cens(status)", DataError, r"write Surv\(time, status\)"),
        ("time | cens(fate)", DataError, '"fate" has "alive" and "dead"'),
        ("Surv(time, start, event)", DataError, '"start" must be later than "time"'),
        ('Surv(time, start, type="interval2")', DataError, "below the lower one in 4 rows"),
        ('Surv(low, end, type="interval2")', DataError, "both open in 1 row"),
        ('Surv(time, event, type="mstate")', ModelError, r"write Surv\(time, event\)"),
        ("log(Surv(time, event))", ModelError, "whole left side"),
    ],
)
def test_a_fault_names_the_column_and_says_what_to_write(left, error, message):
    with pytest.raises(error, match=message):
        learn(left)
