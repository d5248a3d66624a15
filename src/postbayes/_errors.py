"""The errors and the warning that users can catch, and the phrases that their messages share."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base of every error that postbayes raises on purpose."""


class DataError(Error, ValueError):
    """The data cannot be used as given."""


class ModelError(Error, ValueError):
    """The model, the update or one of their settings is invalid."""


class FitError(Error):
    """The posterior could not be computed."""


class FitWarning(UserWarning):
    """The fit finished, but there is a reason to doubt it."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote names for a message: `"a", "b" and 3 more`."""
    quoted = [f'"{name}"' for name in names]
    if len(quoted) > most:
        quoted[most:] = [f"{len(quoted) - most} more"]
    if len(quoted) < 2:
        return "".join(quoted)
    return f"{', '.join(quoted[:-1])} and {quoted[-1]}"


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = [str(candidate) for candidate in known]
    if not names:
        return "There are none."
    by_lower_case = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_lower_case, n=1)
    if nearest:
        return f'Did you mean "{by_lower_case[nearest[0]]}"?'
    return f"The choices are {listing(names, 20)}."


def plural(count: int, noun: str) -> str:
    """A count with its noun: `1 row`, `2 rows`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
