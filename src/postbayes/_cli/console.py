"""Print text, JSON and CSV. Results go to standard output, and everything else to standard error."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FLAG_OF_PYTHON = {
    "dropna=True": "--dropna",
    "predict(conformal=True)": "--conformal",
    "data=True": "--save-data",
    "Calibrated()": "--update calibrated",
}
_ARGUMENT = "(?:cluster|time|weights|strata|frequency)"
_PIECES = {
    "keyword": rf'\b{_ARGUMENT}=(?:"[^"]*"|\[[^\]]*\])?(?P<has_flag> \(--)?',
    "quoted": r'"[^"\n]*"',
    "phrase": f"(?<!of the )(?<!Fit )(?:{'|'.join(map(re.escape, _FLAG_OF_PYTHON))})",
    "subjects": rf"(?:^|(?<=[.:] )){_ARGUMENT}(?: and {_ARGUMENT})*(?= (?:column|names|does|has|have|makes) )",
    "object": rf"(?:(?<=\bas )|(?<=cannot honour )){_ARGUMENT}(?: or {_ARGUMENT})*(?=\.)",
}
"""What a message says in Python's terms. Quoted text is the user's own, and is matched only to be passed over."""
_PYTHON = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PIECES.items()))


def show(*parts: str) -> None:
    """Print a result, with a blank line between its parts."""
    print(_escape_controls("\n\n".join(filter(None, parts))), flush=True)


def tell(message: str) -> None:
    """Print a warning, an error or a word on what was done."""
    print(_escape_controls(message), file=sys.stderr, flush=True)


def with_flags(message: object) -> str:
    """A message of the library, with flags for the side columns' arguments, and beside any other Python."""

    def respell(match: re.Match[str]) -> str:
        if match["quoted"] or match["has_flag"]:
            return match[0]
        if match["phrase"]:
            return f"{match[0]} ({_FLAG_OF_PYTHON[match[0]]})"
        if match["keyword"]:
            name, _, value = match[0].partition("=")
            return " ".join(f"--{name} {column}" for column in re.findall('"[^"]*"', value)) or f"--{name}"
        return re.sub(_ARGUMENT, r"--\g<0>", match[0])

    return _PYTHON.sub(respell, str(message))


def show_json(result: Mapping[str, object]) -> None:
    """Print one object of strict JSON, in which a number that is not finite is null."""
    show(json.dumps(_as_json(result), indent=2, allow_nan=False))


def show_csv(table: "pd.DataFrame") -> None:
    """Print a table with its row labels as CSV, in UTF-8 unless a terminal is reading."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["row", *map(as_csv_text, table.columns)])
    writer.writerows([as_csv_text(label), *values] for label, *values in table.itertuples(name=None))
    sys.stdout.flush()


def show_as_they_come(records: Iterable[Mapping[str, object]], *, as_json: bool) -> None:
    """Print each record before the next is made, as a line of JSON or as a line of CSV under a header."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for position, record in enumerate(map(_as_json, records)):
        if as_json:
            print(json.dumps(record))
        else:
            if position == 0:
                writer.writerow(record)
            writer.writerow(as_csv_text(cell) if isinstance(cell, str) else cell for cell in record.values())
        sys.stdout.flush()


def as_csv_text(label: object) -> str:
    """A label as text that a spreadsheet will not take for a formula."""
    text = _escape_controls(str(label))
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _as_json(value: Any) -> Any:
    """Any value as plain data that strict JSON can hold."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _escape_controls(text: str) -> str:
    """Spell out control characters, so that a table's cells cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
