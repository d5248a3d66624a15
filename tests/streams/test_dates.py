"""Dates as people type them, and the choice of a table's time."""

import numpy as np
import pandas as pd
import pytest

import postbayes as pb
from postbayes.streams._series import as_series

DAYS = pd.date_range("2024-01-05", periods=40)
HOURS = pd.date_range("2024-01-12 09:30", periods=40, freq="5h")
MONTHS = pd.date_range("2020-01-01", periods=40, freq="MS")


def rows(times, **options):
    return as_series(pd.DataFrame({"when": times, "y": np.arange(len(times))}), **options)


@pytest.mark.parametrize(
    ("times", "spelling"),
    [
        *((DAYS, form) for form in ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y"]),
        *((DAYS, form) for form in ["%d-%b-%Y", "%b %d, %Y", "%A, %d %B %Y", "%Y年%m月%d日", " %d. %m. %Y "]),
        *((DAYS, form) for form in ["%d-%b-%y", "%d/%m/%y", "%y-%m-%d"]),
        *((HOURS, form) for form in ["%Y-%m-%dT%H:%M:%S", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S,000"]),
        *((MONTHS, form) for form in ["%Y-%m", "%m/%Y", "%B %Y", "%b-%y", "%YM%m"]),
    ],
)
def test_spellings(times, spelling):
    assert rows([time.strftime(spelling) for time in times]).index.tolist() == times.tolist()


@pytest.mark.parametrize(
    ("cells", "last", "step"),
    [
        (["2023Q3", "2023-Q4", "Q1 2024"], "2024-01-01", "3 months"),
        (["2024-W01", "2024-W02"], "2024-01-08", "7 days"),
        (["1st March 2024", "2nd March 2024"], "2024-03-02", "1 day"),
        (["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"], "2024-03-31 01:00Z", "1 hour"),
        (["31/12/1998", "31/12/1999"], "1999-12-31", "1 year"),
        (["12/30/99", "12/31/99", "1/1/00"], "2000-01-01", "1 day"),
    ],
)
def test_other_spellings(cells, last, step):
    series = rows(cells)
    assert (series.index[-1], series.info["step"]) == (pd.Timestamp(last), step)


def test_an_ambiguous_day_and_month_is_an_error_until_the_order_is_given():
    cells = [time.strftime("%d/%m/%Y") for time in MONTHS]
    with pytest.raises(
        pb.DataError, match=r'"01/02/2020" in row 1.*01 February 2020 or 02 January 2020.*--dates'
    ):
        rows(cells)
    assert rows(cells, dates="dmy").index.tolist() == MONTHS.tolist()
    assert rows(cells, dates="mdy").index[1] == pd.Timestamp("2020-01-02")


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["13/01/2024", "01/14/2024"], "order of the others"),
        (["2024-02-28", "2024-02-29", "2024-02-30"], '"2024-02-30" in row 2, which is not a date'),
        (["24-01-13", "24-01-14"], "could be"),
        (["2024-01-01", None, "2024-01-03"], "no time in row 1"),
        (["2024-01-01", "2024-01-02", "2024-01-02"], "comes again in row 2"),
        (["2024-01-01", "2042-01-02", "2024-01-03", "2024-01-04"], "out of order"),
        (["2024-01-01 10:00", "2024-01-01 11:00Z"], "all or none a zone"),
    ],
)
@pytest.mark.quick
def test_faults_name_the_row(cells, words):
    with pytest.raises(pb.DataError, match=words):
        rows(cells)


@pytest.mark.parametrize(
    ("columns", "times"),
    [
        ({"Date": DAYS.strftime("%Y%m%d").astype(int)}, DAYS),
        ({"day": HOURS.strftime("%Y-%m-%d"), "clock": HOURS.strftime("%H:%M")}, HOURS),
        ({"Year": MONTHS.year, "Month": MONTHS.strftime("%b")}, MONTHS),
        ({"t": np.arange(40) / 2}, np.arange(40) / 2),
        ({"when": DAYS.date}, DAYS),
    ],
)
@pytest.mark.quick
def test_the_time_is_found(columns, times):
    series = as_series({**columns, "y": np.ones(40)})
    assert (series.index.tolist(), series.names) == (times.tolist(), ["y"])


def test_newest_first_is_reversed_and_an_index_of_text_is_kept():
    series = as_series(pd.Series([3, 2, 1], ["Jan 9, 2024", "Jan 6, 2024", "Jan 5, 2024"]))
    assert (series.index[0], series.values.ravel().tolist(), series.gaps.tolist()) == (
        "Jan 5, 2024",
        [1, 2, 3],
        [1, 1, 3],
    )
    assert "newest first" in series.info["notes"][0]


def test_an_index_of_falling_numbers_is_reversed_only_if_its_name_says_time():
    y = pd.Series([3, 2, 1], [2024, 2021, 2020])
    assert as_series(y).values.ravel().tolist() == [3, 2, 1]
    series = as_series(y.rename_axis("Year"))
    assert (series.values.ravel().tolist(), series.gaps.tolist()) == ([1, 2, 3], [1, 1, 3])


def test_business_days_continue_as_such():
    labels, gaps = rows(pd.bdate_range("2024-01-01", "2024-01-19")).future(2)
    assert (labels[0], gaps.tolist()) == (pd.Timestamp("2024-01-22"), [3, 1])


@pytest.mark.parametrize(
    ("day", "labels"),
    [
        ("03-30", ["03-31 02:00+0100", "04-01 01:30+0100"]),
        ("10-26", ["10-27 01:30+0100", "10-28 01:30+0000"]),
    ],
)
def test_days_continue_through_an_hour_that_the_clocks_skip_or_repeat(day, labels):
    days = pd.date_range(end=f"2024-{day} 01:30", periods=5).tz_localize("Europe/London")
    assert rows(days).future(2)[0].strftime("%m-%d %H:%M%z").tolist() == labels


def test_times_never_wrap_round():
    series = as_series(pd.DataFrame({0: np.int8([-100, 0, 100]), 1: [1, 2, 3]}), time=0)
    assert (series.gaps.tolist(), series.future(1)[0].tolist()) == ([1, 1, 1], [200])
    with pytest.raises(pb.ModelError, match="Forecast fewer"):
        rows(MONTHS.as_unit("ns")).future(3000)


def test_counts_of_days_stay_numbers_with_a_note():
    series = as_series({"Date": [45292, 45293], "y": [1, 2]})
    assert series.index.tolist() == [45292, 45293]
    assert "spreadsheet" in series.info["notes"][0]
