"""Side columns of every type give the design that plain numbers do."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from postbayes._data.rows import Rows
from postbayes._data.tables import as_table
from postbayes._engines.runtime.record import Record
from postbayes._results.storage import container, saving

pytestmark = pytest.mark.quick

RANKS = np.array([2, 0, 3, 1])
DAYS = pd.DatetimeIndex(["2023-11-30", "2023-12-01", "2024-01-15", "2024-02-02"])[RANKS]
TABLE = pd.DataFrame({"y": [1.0, 2.0, 4.0, 3.0]}, list("abcd"))
TIMES = {
    "dates": DAYS,
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "periods": DAYS.to_period("M"),
    "durations": DAYS - DAYS[0],
    "date objects": DAYS.date,
    "day first": DAYS.strftime("%d/%m/%Y"),
    "month names": DAYS.strftime("%b %Y"),
    "months as numbers": DAYS.strftime("%m.%Y").astype(float),
    "numbers as text": ["10", "8", "11", "9"],
    "ordered": pd.Categorical.from_codes(RANKS, ["spring", "summer", "autumn", "winter"], ordered=True),
    "unordered": pd.Categorical(DAYS, DAYS),
    "nullable": pd.array(RANKS, "Int64"),
    "polars": pl.Series("day", DAYS.date.tolist()),
    "by label": pd.Series(RANKS, TABLE.index)[::-1],
}


def units_of(rows):
    return rows.usable(["y"], Record())[1]


@pytest.mark.parametrize("kind", TIMES)
def test_times_keep_their_order_in_a_fit_a_file_and_an_update(kind):
    times = TIMES[kind]
    rows, encoder = Rows.of(TABLE, time=times), container._Encoder()
    stored = container._decode(encoder.encode(saving._rows_record(rows)), encoder.arrays)
    pieces = (times, times) if kind == "by label" else (times[:2], times[2:])
    joined = Rows.of(TABLE[:2], time=pieces[0]).followed_by(Rows.of(TABLE[2:], time=pieces[1]), [2])

    for version in (rows, Rows.of(stored["data"], time=stored["time"]), joined):
        np.testing.assert_array_equal(units_of(version).period, RANKS)


@pytest.mark.parametrize(
    "labels", [[True, False, True, True], [7, "8", "7", 7.0], pd.Categorical(list("babb"))]
)
def test_strata_of_any_type_count_the_rows_that_were_left_out(labels):
    table = TABLE.assign(y=[1.0, 2.0, np.nan, 3.0])
    by_weight = Rows.of(table, strata=labels, weights=[2, 2, 0, 1])

    for rows in (by_weight, Rows.of(table, strata=labels, dropna=True)):
        units = units_of(rows)
        assert (list(units.index), list(units.stratum_size)) == (list("abd"), [3, 1, 3])


def test_new_rows_in_a_file_join_the_fitted_codes(tmp_path):
    (tmp_path / "more.csv").write_text("y,g\n5,01\n")
    rows = Rows.of(TABLE.assign(g=["1", "01", "1", "01"]), cluster="g")
    more = as_table(tmp_path / "more.csv", labels=rows.known_labels())

    assert list(units_of(rows.followed_by(Rows.of(more), [4])).cluster) == [0, 1, 0, 1, 1]
