"""A posterior as text for a terminal and as HTML for a notebook."""

import html
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd

from postbayes._errors import listing, plural
from postbayes._results.fitted_rows import Discounted
from postbayes.losses._base import DISCOUNTED

_MOST_ROWS = 40
_WIDTH = 100


def text(summary: pd.DataFrame, discounted: Discounted | None, info: Mapping[str, Any]) -> str:
    """The heading, the table, the priors and the remarks."""
    parts = ["\n".join(heading(info)), rounded(summary).to_string(max_rows=_MOST_ROWS), priors_text(info)]
    return "\n\n".join(filter(None, [*parts, wrapped(remarks(discounted, info))]))


def markup(summary: pd.DataFrame, discounted: Discounted | None, info: Mapping[str, Any]) -> str:
    """The same as `text`, with everything that the user wrote escaped."""
    table = rounded(summary).to_html(max_rows=_MOST_ROWS)
    priors = f"<pre>{html.escape(priors_text(info))}</pre>" if info.get("priors") else ""
    return f"<div>{paragraphs(heading(info))}{table}{priors}{paragraphs(remarks(discounted, info))}</div>"


def heading(info: Mapping[str, Any]) -> list[str]:
    """What was fitted, and how."""
    family = f" ({info['family']}, {info['link']} link)" if "link" in info else ""
    calibration = f", {info['calibration']}" if "calibration" in info else ""
    return [
        f"{info['update']} {info.get('kind', 'posterior')} of {info['model']}{family}",
        f"{plural(info['rows'], 'row')}; rate {info['rate']:.3g}{calibration}; "
        f"{plural(info['draws'], 'draw')} by {info['engine']}; seed {info['seed']}",
    ]


def priors_text(info: Mapping[str, Any]) -> str:
    """Each parameter's prior, a line each."""
    priors = list(info.get("priors", {}).items())
    width = max((len(name) for name, _ in priors), default=0)
    lines = [f"  {name:{width}}  {prior}" for name, prior in priors[:_MOST_ROWS]]
    lines += [f'  and {len(priors) - _MOST_ROWS} more, in .info["priors"]'] * (len(priors) > _MOST_ROWS)
    return "\n".join(["Priors", *lines]) if lines else ""


def remarks(discounted: Discounted | None, info: Mapping[str, Any]) -> list[str]:
    """The discounted rows, the intervals that are not given, then the notes and the warnings."""
    return [
        *([] if discounted is None else [discounted_rows(discounted)]),
        *missing_intervals(info),
        *(f"Note: {each}" for each in info["notes"]),
        *(f"Warning: {each}" for each in info["warnings"]),
    ]


def missing_intervals(info: Mapping[str, Any]) -> list[str]:
    """A sentence for each reason why some quantities have no interval."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in info.get("no_interval", {}).items():
        by_reason.setdefault(reason, []).append(name)
    return [
        f"No interval is given for {listing(names)}, since {reason}." for reason, names in by_reason.items()
    ]


def discounted_rows(discounted: Discounted) -> str:
    """How many rows were discounted, and which if that is known."""
    if not discounted.rows:
        return "No row was discounted."
    count, labels = f"Discounted {discounted} (weight below {DISCOUNTED})", discounted.weights.index
    if labels.empty:
        return f"{count}. The file does not say which."
    return f"{count}: {', '.join(map(str, labels[:_MOST_ROWS]))}" + ", …" * (len(labels) > _MOST_ROWS)


def rounded(summary: pd.DataFrame) -> pd.DataFrame:
    """The summary as text, each row to the digits that its sd makes worth reading."""
    fixed = {"ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
    rows = [
        [
            format(value, fixed[column])
            if column in fixed and not math.isnan(value)
            else figure(value, row["sd"])
            for column, value in row.items()
        ]
        for row in summary.to_dict("records")
    ]
    return pd.DataFrame(rows, summary.index, summary.columns)


def figure(value: float, sd: float) -> str:
    """A number, to the third significant digit of its sd. One that is not known is left blank."""
    if math.isnan(value):
        return ""
    if not (math.isfinite(value) and 0 < sd < math.inf):
        return f"{value:.4g}"
    place = math.floor(math.log10(sd)) - 2
    if -7 <= place <= 6:
        return f"{value:.{max(0, -place)}f}"
    return f"{value:.{max(0, math.floor(math.log10(abs(value) or sd)) - place)}e}"


def wrapped(lines: list[str]) -> str:
    """Sentences folded to the width of a terminal."""
    return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines)


def paragraphs(lines: list[str]) -> str:
    """Sentences as escaped HTML."""
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines)
