import pandas as pd
import pytest

from postbayes import DataError
from postbayes._data.tables.spelling import read_dates


def row_name(position):
    return f"row {position}"


def test_a_year_of_two_digits_stands_where_the_rows_are_in_order():
    dates, order = read_dates(["24/01/31", "24/02/01", "24/02/15"], "day", None, row_name)

    assert (list(dates), order) == (list(pd.to_datetime(["2024-01-31", "2024-02-01", "2024-02-15"])), "ymd")


def test_a_time_of_day_among_dates_with_short_years_is_refused():
    with pytest.raises(DataError, match='Column "day" has'):
        read_dates(["01/02/03", "12:30"], "day", None, row_name)
