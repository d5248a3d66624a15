"""How results are shown: the digits of a number, the sentences about a fit, and HTML that escapes its text.

A notebook, the command line and the report all print through this module, so that they agree.
"""

import html
import json
import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from postbayes._errors import listing, plural
from postbayes._objective.student_tails import FEW_DF
from postbayes._results.fitted_rows import Discounted, Info
from postbayes.losses._base import DISCOUNTED

_MAX_LINES = 40
_LONG_TERM = 6
"""A factor or an array with more coefficients than this is seldom what the reader is after."""
_TERMINAL_WIDTH = 100
_EFFECTS_IN = ".summary() and .draws"
_DIAGNOSTIC_FORMATS = {"df": ".1f", "ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}


def text(
    summary: pd.DataFrame,
    discounted: Discounted | None,
    info: Info,
    effects: Sequence[str],
    *,
    max_rows: int | None = _MAX_LINES,
    effects_in: str = _EFFECTS_IN,
    all_priors_in: str = '.info["priors"]',
    footnotes: Sequence[str] = (),
) -> str:
    """A posterior as text: its heading, its table, its priors, and the remarks followed by any footnotes.

    `effects` names the group effects, which the summary leaves out.
    """
    table, left_out = shortened(table_of(summary, info), info, max_rows)
    parts = [
        "\n".join(heading(info)),
        "\n".join([table.to_string(), *left_out]),
        wrapped([*explain_icc(info), *point_to_effects(effects, effects_in)]),
        _list_priors(info, all_priors_in),
        wrapped([*remarks(discounted, info), *footnotes]),
    ]
    return "\n\n".join(filter(None, parts))


def markup(summary: pd.DataFrame, discounted: Discounted | None, info: Info, effects: Sequence[str]) -> str:
    """A posterior as HTML for a notebook, with the same parts as its text."""
    shown, left_out = shortened(table_of(summary, info), info)
    below = [*left_out, *explain_icc(info), *point_to_effects(effects)]
    table = join_html([Html(shown.to_html()), paragraphs(below)])
    priors = tag("pre", _list_priors(info, '.info["priors"]')) if info.get("priors") else ""
    return str(tag("div", paragraphs(heading(info)), table, priors, paragraphs(remarks(discounted, info))))


# Numbers and values


def table_of(summary: pd.DataFrame, info: Info) -> pd.DataFrame:
    """A fit's summary as text, with the degrees of freedom beside the intervals that have few."""
    return rounded(with_few_df(summary, info))


def with_few_df(summary: pd.DataFrame, info: Info) -> pd.DataFrame:
    """A summary with a column `df` after its intervals, if any of them has few degrees of freedom."""
    few = few_df(info)
    if not summary.index.isin(list(few)).any():
        return summary
    columns = list(summary.columns)
    columns.insert(columns.index("upper") + 1, "df")
    return summary.assign(df=pd.Series(few)).loc[:, columns]


def shortened(
    table: pd.DataFrame, info: Info, max_rows: int | None = _MAX_LINES
) -> tuple[pd.DataFrame, list[str]]:
    """A table of parameters and a line on any that are left out. A long table is put `in_reading_order`."""
    if len(table) <= _MAX_LINES:
        return table, []
    names = in_reading_order(list(table.index), info)
    shown, hidden = names[:max_rows], names[len(names[:max_rows]) :]
    if not hidden:
        return table.loc[shown], []
    terms = listing(dict.fromkeys(map(_term_of, hidden)), 4)
    return table.loc[shown], [f"and {len(hidden):,} more, of {terms}"]


def in_reading_order(names: Sequence[str], info: Info) -> list[str]:
    """Parameters with those of long factors and arrays last, and last of all such of those as have no interval."""
    sizes, withheld = Counter(map(_term_of, names)), info.get("no_interval", {})

    def rank(name: str) -> int:
        if sizes[_term_of(name)] <= _LONG_TERM:
            return 0
        return 2 if name in withheld else 1

    return sorted(names, key=rank)


def _term_of(name: str) -> str:
    """A parameter's name without its levels or positions."""
    return re.sub(r"\[.*?\]", "", name)


def few_df(info: Info) -> dict[str, float]:
    """The degrees of freedom of the parameters that have so few as to be worth showing."""
    return {name: df for name, df in info.get("df", {}).items() if df < FEW_DF}


def rounded(summary: pd.DataFrame) -> pd.DataFrame:
    """A summary as text, with each row to the digits that its sd makes worth reading."""
    cells = [
        [_format_cell(value, column, row["sd"]) for column, value in row.items()]
        for row in summary.to_dict("records")
    ]
    return pd.DataFrame(cells, summary.index, summary.columns)


def _format_cell(value: float, column: object, sd: float) -> str:
    """An estimate to the third significant digit of its sd. A number that is not known is left blank."""
    if math.isnan(value):
        return ""
    if column in _DIAGNOSTIC_FORMATS:
        return format(value, _DIAGNOSTIC_FORMATS[str(column)])
    if not (math.isfinite(value) and 0 < sd < math.inf):
        return f"{value:.4g}"
    last_place = math.floor(math.log10(sd)) - 2
    if -7 <= last_place <= 6:
        return f"{value:.{max(0, -last_place)}f}"
    first_place = math.floor(math.log10(abs(value) or sd))
    return f"{value:.{max(0, first_place - last_place)}e}"


def as_python(value: object) -> str:
    """Plain data as a Python expression."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_python(key)}: {as_python(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_python, value))}]"
    if isinstance(value, np.generic):
        return as_python(value.item())
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


# Sentences


def heading(info: Info) -> list[str]:
    """A line on what was fitted, and one or two on how."""
    family = f" ({info['family']}, {info['link']} link)" if "link" in info else ""
    parts = "".join(
        f", {name} ~ {text.partition('~')[2].strip()}" for name, text in info.get("parts", {}).items()
    )
    title = f"{info['update']} {info.get('kind', 'posterior')} of {info['model']}{parts}{family}"
    draws, seed = f"{plural(info['draws'], 'draw')} by {info['engine']}", f"seed {info['seed']}"
    if "groups" not in info:
        calibration = f", {info['calibration']}" if "calibration" in info else ""
        return [title, f"{describe_rows(info)}; rate {info['rate']:.3g}{calibration}; {draws}; {seed}"]
    if info["engine"] == "independence":
        draws += " sampling"
    if "effects" in info:
        draws += f", with the effects {info['effects']}"
    return [title, "; ".join([describe_rows(info), *_describe_intervals(info)]), f"{draws}; {seed}"]


def _describe_intervals(info: Info) -> list[str]:
    """A few words on what sets the width of a mixed model's intervals."""
    if info["update"] == "Bayes()":
        return ["the ordinary posterior, which trusts the model"]
    words = [] if info["rate"] == 1 else [f"rate {info['rate']:.3g}"]
    if calibration := info.get("calibration"):
        is_sandwich = calibration.startswith("sandwich")
        words.append(f"intervals calibrated by the {calibration}" if is_sandwich else calibration)
    return words


def describe_rows(info: Info) -> str:
    """How many rows there are, and how they were gathered: `550 rows (50 clusters)`, `180 rows (18 groups of id)`."""
    parts = [f"{plural(count, 'group')} of {factor}" for factor, count in info.get("groups", {}).items()]
    if "design" in info:
        parts.append(info["design"])
    return plural(info["rows"], "row") + (f" ({', '.join(parts)})" if parts else "")


def explain_icc(info: Info) -> list[str]:
    """A sentence on the intraclass correlation, or on each factor's share of the variance, if the fit has such."""
    shares = {
        factor: f"{share['mean']:.3f} (95% interval {share['lower']:.3f} to {share['upper']:.3f})"
        for factor, share in info.get("icc", {}).items()
    }
    if not shares:
        return []
    scale = "" if info["icc_scale"] == "response" else f" on the {info['icc_scale']} scale"
    if len(shares) == 1:
        return [f"Intraclass correlation{scale}: {next(iter(shares.values()))}."]
    by_factor = "; ".join(f"{factor} {share}" for factor, share in shares.items())
    return [
        f"Intraclass correlations{scale}, as each factor's share of the unexplained variance: {by_factor}."
    ]


def point_to_effects(effects: Sequence[str], place: str = _EFFECTS_IN) -> list[str]:
    """A sentence on where to find the group effects that a table leaves out."""
    return [f"Each group's effects are in {place}: {listing(effects)}."] if effects else []


def remarks(discounted: Discounted | None, info: Info) -> list[str]:
    """Sentences on the discounted rows and groups and the intervals that are not given, then the notes and warnings."""
    sentences = [] if discounted is None else [_describe_discounted(discounted)]
    sentences += describe_discounted_groups(info)
    sentences += explain_df(info)
    sentences += explain_missing_intervals(info)
    sentences += [f"Note: {note}" for note in info["notes"]]
    sentences += [f"Warning: {warning}" for warning in info["warnings"]]
    return sentences


def describe_discounted_groups(info: Info) -> list[str]:
    """A sentence for each factor that has discounted groups, if the fit looked for any."""
    if "discounted_groups" not in info:
        return []
    sentences = [
        f"Discounted {len(labels):,} of {plural(info['groups'][factor], 'group')} of {factor} "
        f"(weight below {DISCOUNTED}): {_first_labels(list(labels))}"
        for factor, labels in info["discounted_groups"].items()
        if labels
    ]
    return sentences or ["No group was discounted."]


def explain_df(info: Info) -> list[str]:
    """A sentence on the degrees of freedom, if any are shown."""
    if not few_df(info):
        return []
    return ["Where df is shown, so few degrees of freedom give the interval Student's width and tails."]


def explain_missing_intervals(info: Info) -> list[str]:
    """A sentence for each reason why some quantities have no interval."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in info.get("no_interval", {}).items():
        by_reason.setdefault(reason, []).append(name)
    return [
        f"No interval is given for {listing(names)}, since {reason}." for reason, names in by_reason.items()
    ]


def explain_row_labels(file: Mapping[str, Any]) -> str:
    """A sentence on how row labels relate to a file, from the reader's notes on that file."""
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


def wrapped(sentences: Iterable[str]) -> str:
    """Sentences folded to the width of a terminal."""
    return "\n".join(textwrap.fill(line, _TERMINAL_WIDTH, subsequent_indent="  ") for line in sentences)


def _list_priors(info: Info, all_priors_in: str) -> str:
    priors = info.get("priors", {})
    if not priors:
        return ""
    names = (
        list(priors) if len(priors) <= _MAX_LINES else in_reading_order(list(priors), info)[: _MAX_LINES // 2]
    )
    width = max(map(len, names))
    lines = [f"  {name:{width}}  {priors[name]}" for name in names]
    if len(priors) > len(names):
        lines.append(f"  and {len(priors) - len(names)} more, in {all_priors_in}")
    return "\n".join(["Priors", *lines])


def _describe_discounted(discounted: Discounted) -> str:
    if not discounted.rows:
        return "No row was discounted."
    count, labels = f"Discounted {discounted} (weight below {DISCOUNTED})", discounted.weights.index
    if labels.empty:
        return f"{count}. The file does not say which."
    return f"{count}: {_first_labels(labels)}"


def _first_labels(labels: Sequence[str] | pd.Index) -> str:
    return ", ".join(map(str, labels[:_MAX_LINES])) + (", …" if len(labels) > _MAX_LINES else "")


# HTML


class Html(str):
    """Markup that is safe as it stands. Any other string is text, and is escaped wherever it joins markup."""


def join_html(parts: Iterable[object]) -> Html:
    """Markup and text, one after another."""
    return Html("".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An HTML element. Its name may carry classes, as in `p.muted`."""
    name, *classes = name.split(".")
    if classes:
        attributes = {"class": " ".join(classes), **attributes}
    opening = name + "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{opening}>" if name == "img" else f"<{opening}>{join_html(children)}</{name}>")


def paragraphs(sentences: Iterable[str]) -> Html:
    """A paragraph of HTML for each sentence."""
    return join_html(tag("p", sentence) for sentence in sentences)
