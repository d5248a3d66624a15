"""The reader's options: their checks, and how messages name them."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from postbayes._errors import DataError, listing, suggestion

WantedColumns = str | Iterable[str] | Callable[[list[str]], Iterable[str]] | None
"""Which columns to keep: all, some by name, or those that a function picks from the table's names."""

Notes = dict[str, Any]
"""The record of what the reader decided, as JSON values by name. Users see it in `attrs["postbayes.read"]`."""

TOO_LARGE_ADVICE = (
    "Save fewer rows or columns to a new file. Or fit a formula without group terms to the file itself, by "
    "Bayes, Power, Gibbs or Robust, which read it in batches."
)

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class Options:
    """The checked arguments of `read_table`, which describes them.

    With `spare`, a file's spare columns are read too, as they come: no fault in them is looked for. `codes` lists
    columns whose numbers only name things. One of those is read as labels if it has, say, both 01 and 1.
    """

    sep: str | None
    decimal: str | None
    encoding: str | None
    sheet: str | int | None
    header: int | None
    skip: tuple[int, ...]
    missing: tuple[str, ...]
    text: tuple[str, ...]
    columns: WantedColumns
    dates: str | None = None
    spare: bool = False
    codes: tuple[str, ...] = ()

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        """Check the arguments as a user gave them, and bring each to one form. Any may be left out."""
        sep = _check_separator(given.pop("sep", None))
        decimal = given.pop("decimal", None)
        if decimal not in (None, ".", ","):
            raise DataError(f'decimal must be "." or ",", not {decimal!r}.')
        if given.get("dates") not in (None, "dmy", "mdy", "ymd"):
            raise DataError(f'dates must be "dmy", "mdy" or "ymd", not {given["dates"]!r}.')
        header = given.pop("header", None)
        if header is not None and not is_count(header):
            raise DataError(f"header must be a line number from 1, or 0 for no header, not {header!r}.")
        return cls(
            sep=sep,
            decimal=decimal,
            encoding=given.pop("encoding", None),
            sheet=given.pop("sheet", None),
            header=header,
            skip=_check_skip(given.pop("skip", None)),
            missing=tuple(str(mark).strip() for mark in _as_tuple(given.pop("missing", None))),
            text=tuple(str(name) for name in _as_tuple(given.pop("text", None))),
            columns=given.pop("columns", None),
            **given,
        )

    def refuse(self, kind: str, *names: str) -> None:
        """Raise if any of these options was given, as they mean nothing for this kind of file."""
        for name in names:
            if getattr(self, name) not in (None, ()):
                raise DataError(f"{name} (--{name}) does not apply to {kind}. Leave it out.")


def option(name: str, value: object) -> str:
    """An option as both Python and the command line spell it: `decimal="," (--decimal ",")`."""
    spelled = json.dumps(value, ensure_ascii=False)
    return f"{name}={spelled} (--{name} {spelled})"


def excerpt(text: object, most: int = 60) -> str:
    """A cell or a line, cut to a length that suits a message."""
    text = str(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def require_columns(wanted: Iterable[str], names: Sequence[str]) -> None:
    """Raise unless each of the wanted columns is among a table's names."""
    known = set(names)
    for name in wanted:
        if name not in known:
            raise DataError(f'The table has no column "{name}". {suggestion(name, map(excerpt, names))}')


def choose(names: Sequence[str], columns: WantedColumns) -> list[int]:
    """Find the positions of the wanted columns, in the table's order. Each must be there exactly once."""
    if columns is None:
        columns = names
    elif callable(columns):
        columns = columns(list(names))
    requested = [str(name) for name in _as_tuple(columns)]
    require_columns(requested, names)
    wanted = set(requested)
    repeated = [name for name, count in Counter(names).items() if count > 1 and name in wanted]
    if repeated:
        raise DataError(f"More than one column is named {listing(repeated)}. Give each column its own name.")
    return [position for position, name in enumerate(names) if name in wanted]


def is_count(value: object) -> bool:
    """Whether a value is a whole number of 0 or more."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _check_separator(given: object) -> str | None:
    if given is None:
        return None
    sep = _SEPARATOR_NAMES.get(str(given), str(given))
    if len(sep) != 1 or not sep.isascii() or sep.isalnum() or sep in '"\r\n\0':
        raise DataError(f'sep must be one character such as ";", or "tab" or "space", not {sep!r}.')
    return sep


def _check_skip(given: object) -> tuple[int, ...]:
    lines = _as_tuple(given)
    if not all(is_count(line) and line > 0 for line in lines):
        raise DataError(f"skip must hold line numbers from 1, not {given!r}.")
    return lines


def _as_tuple(value: object) -> tuple[Any, ...]:
    """The values of an option that takes none, one or several."""
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return (value,)
