"""The report's tables: the estimates, the discounted rows, and the choices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from postbayes._checks.compare import Comparison
from postbayes._errors import plural
from postbayes._report import parameters, rows, wording
from postbayes._report.curves import SEARCHES
from postbayes._report.markup import Html, folded, joined, muted, table, tag
from postbayes._results.display import figure, missing_intervals
from postbayes._results.posterior import Posterior
from postbayes.losses._base import DISCOUNTED

_IN_VIEW = 30
_MOST_PARAMETERS = 2000
_MOST_ROWS = 200
_MOST_COLUMNS = 40
_MOST_ENTRIES = 100


def estimates(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """A row for each parameter and a column for each posterior."""
    summaries = [each.summary().to_dict("index") for each in posteriors.values()]
    names = list(dict.fromkeys(name for each in posteriors.values() for name in _in_order(each)))
    withheld = [each._result.info.get("no_interval", {}) for each in posteriors.values()]
    lines = [
        [
            name,
            *(_estimate(own.get(name), name in none) for own, none in zip(summaries, withheld, strict=True)),
        ]
        for name in names[:_MOST_PARAMETERS]
    ]
    reasons = [
        muted(f"{name}: " * (len(posteriors) > 1) + sentence)
        for name, posterior in posteriors.items()
        for sentence in missing_intervals(posterior._result.info)
    ]
    return [
        muted("Each cell gives the mean ± the standard deviation, and below them the central 95% interval."),
        _long_table(["Parameter", *posteriors], lines, len(names), "parameter"),
        *reasons,
    ]


def scores(comparison: Comparison) -> list[Html]:
    """How well each posterior predicts a row that it has not seen."""
    lines = [
        [
            name,
            f"{row['log_score']:.1f} ± {row['se']:.1f}",
            f"{row['difference']:.1f} ± {row['difference_se']:.1f}",
        ]
        for name, row in comparison.scores.iterrows()
    ]
    meaning = "Leave-one-out log scores, with their standard errors. Higher is better."
    scored = [muted(meaning), table(["Update", "Log score", "From the best"], lines)] * bool(lines)
    return [tag("h3", "Predicting unseen rows"), *scored, *map(muted, comparison._scores.remarks)]


def discounted(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """For each posterior that weighs its rows, the ones that it all but ignored, least believed first."""
    parts = []
    for name, posterior in posteriors.items():
        count = posterior._result.rows.discounted()
        if count is None or not count.rows:
            verdict = "believes every row in full" if count is None else "discounted no row"
            parts.append(tag("p", f"{name} {verdict}."))
            continue
        meaning = f"A weight of 1 is believed in full, and one below {DISCOUNTED} is all but ignored."
        parts.append(tag("p", f"{name} discounted {count}. {meaning}"))
        if count.weights.empty:
            parts.append(muted(f"They are not listed, as {wording.why_no_rows(is_partitioned=False)}."))
            continue
        weights = posterior.weights
        out = np.flatnonzero(weights < DISCOUNTED)
        shown = out[np.argsort(weights.to_numpy()[out], kind="stable")[:_MOST_ROWS]]
        if not posterior._result.has_parameters:
            values = _labelled_rows(posterior, weights.index[shown])
        elif not posterior._result.rows.are_available:
            values = pd.DataFrame(index=weights.index[shown])
            parts.append(
                muted(
                    f"Their values are left out, as {wording.why_no_rows(posterior._result.rows.are_partitioned)}."
                )
            )
        else:
            values = rows.values(posterior).iloc[shown]
        if len(values.columns) > _MOST_COLUMNS:
            parts.append(muted(f"These are the first {_MOST_COLUMNS} of {len(values.columns):,} columns."))
            values = values.iloc[:, :_MOST_COLUMNS]
        lines = [
            [_text(label), f"{weight:.3f}", *map(_text, cells)]
            for weight, (label, *cells) in zip(weights.iloc[shown], values.itertuples(name=None), strict=True)
        ]
        parts.append(_long_table(["Row", "Weight", *values.columns], lines, len(out), "row"))
    return parts


def choices(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """Everything in each `info`, with what all the posteriors share given once."""
    infos = {name: _choices(each.info) for name, each in posteriors.items()}
    first, *others = infos.values()
    shared = {key: value for key, value in first.items() if all(each.get(key) == value for each in others)}
    cards = {"The model and the fit" if not others else "Shared by all": shared} | {
        f"{name} only": {key: value for key, value in info.items() if key not in shared}
        for name, info in infos.items()
    }
    shown = [tag("div.card", tag("h3", title), _entries(each)) for title, each in cards.items() if each]
    return [tag("div.cards", shown[0], tag("div.cards", *shown[1:]) if shown[1:] else "")]


def _in_order(posterior: Posterior) -> list[str]:
    return [*posterior._result.predictor.point_estimates(), *parameters.scalars(posterior)]


def _labelled_rows(posterior: Posterior, labels: pd.Index) -> pd.DataFrame:
    """The data of these rows, if they are at hand and their labels tell them apart."""
    data = posterior._result.source.rows.data
    is_known = data is not None and data.index.is_unique and labels.isin(data.index).all()
    return data.loc[labels] if data is not None and is_known else pd.DataFrame(index=labels)


def _estimate(row: Mapping[str, float] | None, is_withheld: bool) -> Html:
    if row is None:
        return joined(["not fitted"])
    mean, sd, lower, upper = (figure(row[key], row["sd"]) for key in ("mean", "sd", "lower", "upper"))
    if not sd:
        return joined([mean, tag("small", "no interval" if is_withheld else "a point estimate")])
    return joined([f"{mean} ± {sd}", tag("small", f"{lower} to {upper}")])


def _long_table(header: list[Any], lines: list[list[Any]], count: int, noun: str) -> Html:
    parts = [table(header, lines[:_IN_VIEW])]
    if rest := lines[_IN_VIEW:]:
        parts.append(folded(plural(len(rest), f"more {noun}"), table(header, rest)))
    if count > len(lines):
        parts.append(muted(f"The last {plural(count - len(lines), noun)} would not fit in this report."))
    return joined(parts)


def _choices(info: dict[str, Any]) -> dict[str, Any]:
    for key in info.keys() & set(SEARCHES):
        info[key] = {name: info[key][name] for name in ("rule", "chosen")}
    return {key.replace("_", " "): value for key, value in info.items() if key not in ("notes", "warnings")}


def _entries(value: Any) -> Html:
    """Plain data as nested lists of names and values."""
    if isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, Mapping):
        items = list(value.items())
        items[_MOST_ENTRIES:] = [("…", f"{len(items) - _MOST_ENTRIES:,} more")] * (len(items) > _MOST_ENTRIES)
        return tag("dl", *(joined([tag("dt", key), tag("dd", _entries(each))]) for key, each in items))
    if isinstance(value, list | tuple):
        more = f" and {len(value) - _MOST_ENTRIES:,} more" * (len(value) > _MOST_ENTRIES)
        return joined([", ".join(map(_entries_text, value[:_MOST_ENTRIES])) or "none", more])
    return joined([_entries_text(value)])


def _entries_text(value: Any) -> str:
    if isinstance(value, str) and (not value.strip() or value in ",.;"):
        return f'"{value}"'.replace("\t", "\\t")
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_text, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)
