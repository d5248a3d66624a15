"""Choose the spare columns: those that a model does not read, but that may show how its rows were gathered.

`check` looks among them for a unit, a time, and whatever the rows were sorted by. They stay in memory, and are never
saved. A small table keeps them all unseen. A large one keeps a few, chosen by their names and their first rows.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import pandas as pd

from postbayes._data.tables.columns import DATE

FIRST_ROWS = 200

_MAX_CELLS = 1_000_000
_FEWEST_COLUMNS = 5
_MAX_COLUMNS = 40

_UNIT_WORDS = re.compile(
    "id|ids|idcode|idnum|idno|ident|identifier|key|nr|code|fips|iso|zip|zipcode|postcode|ticker|gvkey|permno"
    "|cluster|clust|unit|entity|psu|subject|subj|participant|patient|person|individual|respondent|user|customer"
    "|student|pupil|child|mother|teacher|doctor|rater|judge|operator|worker|employee|player|speaker|item"
    "|family|household|hh|couple|pair|team|firm|company|bank|store|plant|school|classroom|hospital|clinic|ward"
    "|site|center|centre|lab|laboratory|study|station|village|town|city|district|county|state|province|country"
    "|farm|field|plot|block|batch|lot|tree|animal|litter|herd|brood|nest|cage|tank|chick|rat|mouse|dog|cow|pig"
)
_GROUP_NAMES = re.compile(r"(g|grp|group)\d?|[a-z]{1,8}(?<![aeiou])id")
_WORDS_IN_ID = re.compile(r".*(acid|valid|solid|lipid|rapid|covid|grid|brid|humid|bid|kid|mid|rigid|lid)")
_TIME_WORDS = re.compile(
    "t|time|date|datetime|timestamp|year|yr|quarter|qtr|months?|weeks?|days?|hour|minute|period|wave|visit|occasion"
)


def sounds_like_unit(name: str) -> bool:
    """Whether a column is named as units are: `id`, `Subject`, `school_no`, `firmID`."""
    words = _words(name)
    if len(words) > 1 and words[-1] in ("no", "num", "number", "name", "idx", "index"):
        words = words[:-1]
    if not words or words[0] in ("n", "num", "per"):
        return False
    if _UNIT_WORDS.fullmatch(words[-1].removesuffix("id") or "id") or words[0] == "id":
        return True
    return len(words) == 1 and bool(_GROUP_NAMES.fullmatch(words[0])) and not _WORDS_IN_ID.fullmatch(words[0])


def sounds_like_time(name: str) -> bool:
    """Whether a column is named as times are: `date`, `Year`, `visit_no`, `order_date`."""
    words = _words(name)
    return bool(words) and any(_TIME_WORDS.fullmatch(word) for word in (words[0], words[-1]))


def holds_dates(column: pd.Series) -> bool:
    """Whether a column's type, or else its first cell, is that of a date."""
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    return column.dtype.kind == "O" and any(DATE.fullmatch(str(cell)) for cell in column.iloc[:1])


def choose_spare(
    names: Sequence[str], taken: Collection[str], rows: int, first_rows: Callable[[str], pd.Series]
) -> list[str]:
    """The columns to keep beside those that are `taken`, in a table of so many rows."""
    others = [name for name, count in Counter(names).items() if count == 1 and name not in taken]
    room = min(max(_MAX_CELLS // max(rows, 1), _FEWEST_COLUMNS), _MAX_COLUMNS)
    if len(others) <= room:
        return others

    # Units and times are mostly named as such, or else stand at one end of a table.
    ends = others[: _MAX_COLUMNS - 10] + others[-10:]
    named = [name for name in others[:1000] + ends if sounds_like_unit(name) or sounds_like_time(name)]
    promise = {}
    for name in dict.fromkeys(named[:_MAX_COLUMNS] + ends):
        with suppress(TypeError, ValueError):  # Its cells are no single values.
            promise[name] = _promise(name, first_rows(name))
    return sorted(filter(promise.get, promise), key=lambda name: -promise[name])[:room]


def _promise(name: str, column: pd.Series) -> int:
    """How much a column's name and first rows promise, from 0 for a mere measurement to 5."""
    is_measured = column.dtype.kind == "f" and bool((column.to_numpy(float, na_value=0) % 1).any())
    if holds_dates(column) or (sounds_like_unit(name) and not is_measured):
        return 5
    if sounds_like_time(name):
        return 4
    if column.is_monotonic_increasing or column.is_monotonic_decreasing:
        return 3
    distinct = column.nunique()
    if is_measured or distinct == len(column):
        return 0
    return 2 if distinct >= 10 else 1


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", name[:100])]
