"""The sizes beyond which a formula is refused, so that none can exhaust time or memory."""

from postbayes._errors import DataError, plural

CHARACTERS = 100_000
NESTING = 100
TERMS = 10_000
PRODUCTS = 50_000  # pairs of terms multiplied while expanding one formula
ORDER = 20  # variables in one interaction
GROUP_TERMS = 100
DEGREE = 20
SPLINE_COLUMNS = 100
LEVELS = 2_000
GROUP_LEVELS = 2_000_000
COLUMNS = 10_000
CELLS = 500_000_000


def check_size(rows: int, columns: int) -> None:
    """Refuse a design matrix that is too large, before it is allocated."""
    if columns > COLUMNS:
        raise DataError(
            f"The formula makes at least {columns:,} columns, and the limit is {COLUMNS:,}. Use fewer "
            "interactions, or a group term such as (1|g) for a factor with many levels."
        )
    if rows * columns > CELLS:
        raise DataError(
            f"The design matrix would have {plural(rows, 'row')} and at least {plural(columns, 'column')}, "
            f"and the limit is {CELLS:,} cells. Use fewer terms or rows, a group term such as (1|g) for a "
            "factor with many levels, or frequency= for rows that repeat."
        )
