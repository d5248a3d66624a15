"""Sentences that the report and the command line share."""

from collections.abc import Mapping
from typing import Any


def row_labels(file: Mapping[str, Any]) -> str:
    """How row labels relate to a file, from the reader's notes on it."""
    source, header = file["source"], file.get("header", 0)
    if file.get("row_labels"):
        return f"Rows are named by the unnamed first column of {source}."
    if file.get("format") not in ("text", "workbook"):
        return f"Rows are named by the index stored in {source}, or else counted from 0."
    line = "line" if file["format"] == "text" else "sheet row"
    if file.get("blank_rows") or file.get("skipped"):
        start = f"below the header on {line} {header}" if header else "at the top"
        return (
            f"Rows are counted from 0, starting {start} of {source}; blank and skipped {line}s do not count."
        )
    return f"Rows are counted from 0: row 0 is {line} {header + 1} of {source}."


def why_no_rows(is_partitioned: bool) -> str:
    """Why a fit cannot show its rows, as a clause."""
    return "the fit read its rows in partitions" if is_partitioned else "the fit was loaded without its rows"
