"""Results as text for a person, and as JSON or CSV for a program."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from postbayes._cli import updates
from postbayes._cli.console import inert, show

if TYPE_CHECKING:
    import pandas as pd

    from postbayes import Check, Comparison, Posterior

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def posterior_text(posterior: "Posterior") -> list[str]:
    """What a posterior prints, with every parameter but not the warnings, which were told already."""
    from postbayes._results import display

    info = posterior.info | {"warnings": []}
    return [
        "\n".join(display.heading(info)),
        display.rounded(posterior.summary()).to_string(),
        display.priors_text(info).replace('.info["priors"]', "--json"),
        display.wrapped([*display.remarks(posterior._result.rows.discounted(), info), *row_key(posterior)]),
    ]


def comparison_text(comparison: "Comparison") -> list[str]:
    """The same for several posteriors."""
    from postbayes._checks.compare import SCORES
    from postbayes._results import display

    posteriors = comparison.posteriors
    remarks = [
        f"{name}: {line}"
        for name, each in posteriors.items()
        for line in display.remarks(each._result.rows.discounted(), each.info | {"warnings": []})
    ]
    scores = comparison._rounded_scores()
    return [
        comparison._heading(),
        comparison._rounded().to_string(),
        display.wrapped([*remarks, *row_key(*posteriors.values())]),
        "" if scores.empty else f"{SCORES}\n{scores.to_string()}",
        display.wrapped(comparison._scores.remarks),
    ]


def check_text(result: "Check", posterior: "Posterior") -> list[str]:
    """What the checks print, with their advice as flags."""
    text = repr(result).replace("; it is in .advice", "")
    flags = updates.flags_of(result.advice)
    return [
        re.sub(r"use\s+load\(path,\s+data=rows\)", "name their table after it", text),
        "\n".join(row_key(posterior, always=True) if posterior._result.rows.are_available else []),
        f"To follow the advice, fit with: {flags}" if flags else "",
    ]


def check_json(result: "Check", posterior: "Posterior") -> dict[str, Any]:
    """Each check, and the advice."""
    return {
        "ok": result.ok,
        "checks": result.table.to_dict("records"),
        "outliers": result.outliers,
        "rows_discounted": _count_discounted(posterior),
        "advice": None if result.advice is None else repr(result.advice),
        "advice_flags": updates.flags_of(result.advice),
        "info": posterior.info,
    }


def row_key(*posteriors: "Posterior", always: bool = False) -> list[str]:
    """How row labels relate to the file, if any are printed."""
    from postbayes._report.wording import row_labels

    info = posteriors[0].info
    is_needed = always or info.get("rows_dropped") or any(_discounted(each) for each in posteriors)
    return [row_labels(info["file"])] if is_needed and "file" in info else []


def posterior_json(posterior: "Posterior") -> dict[str, Any]:
    """The summary, the discounted rows and the choices."""
    return {
        "summary": posterior.summary().to_dict("index"),
        "discounted": _discounted(posterior),
        "info": posterior.info,
    }


def show_json(result: Mapping[str, Any]) -> None:
    """Print one object of strict JSON, in which a number that is not finite is null."""
    show(json.dumps(as_json(result), indent=2, allow_nan=False))


def show_csv(table: "pd.DataFrame") -> None:
    """Print a table with its row labels as CSV, in UTF-8 unless a terminal is reading."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["row", *map(as_text, table.columns)])
    writer.writerows([as_text(row), *values] for row, *values in table.itertuples(name=None))
    sys.stdout.flush()


def as_text(label: object) -> str:
    """A label that a spreadsheet will not take for a formula."""
    text = inert(str(label))
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _discounted(posterior: "Posterior") -> list[dict[str, Any]]:
    found = posterior._result.rows.discounted()
    return [] if found is None else [{"row": row, "weight": weight} for row, weight in found.weights.items()]


def as_json(value: Any) -> Any:
    """Plain data that strict JSON can hold."""
    if isinstance(value, Mapping):
        return {str(key): as_json(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _count_discounted(posterior: "Posterior") -> int:
    discounted = posterior._result.rows.discounted()
    return 0 if discounted is None else discounted.rows
