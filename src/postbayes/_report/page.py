"""Write one self-contained HTML file about a posterior, or about several side by side."""

import base64
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import metadata, resources
from typing import Any

import numpy as np
import pandas as pd

from postbayes._checks import check
from postbayes._checks.compare import Comparison, Layout
from postbayes._checks.findings import SUBJECTS
from postbayes._data.formulas import GroupTerm
from postbayes._errors import Error, plural
from postbayes._models.regression.linear import effect_names
from postbayes._report import fits, groups, plots, repeat, rootogram, survival
from postbayes._report.panels import HOW_TO_INSTALL, Plot, has_matplotlib
from postbayes._results import display
from postbayes._results.display import Html, join_html, tag
from postbayes._results.groups import weights_of_term
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result
from postbayes._results.storage import files
from postbayes.losses._base import DISCOUNTED

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_META = Html(
    '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
)
_LOADED_WITHOUT_ROWS = "the fit was loaded without its rows"

_LINES_IN_VIEW = 30
_MAX_PARAMETERS = 2000
_MAX_DISCOUNTED_ROWS = 200
_MAX_COLUMNS = 40
_MAX_ENTRIES = 100
_MAX_INFLUENCE_CURVES = 3
_MAX_ROWS_FOR_INFLUENCE = 2000


def write(
    fit: Posterior | Comparison, path: str | os.PathLike[str], data: str = "", command: str = ""
) -> None:
    """Write the report. If that fails, a file that was there stays whole.

    `data` is Python that gives the rows, and `command` makes the fit. Only the command line gives them, since only
    it knows that nothing changed the rows on their way from the file.
    """
    target = files.writable(path)
    files.replace(target, [_page(fit, data, command).encode(errors="backslashreplace")])


def _page(fit: Posterior | Comparison, data: str, command: str) -> str:
    is_comparison = isinstance(fit, Comparison)
    posteriors = fit.posteriors if is_comparison else {fit.info["update"]: fit}
    results = {name: posterior._result for name, posterior in posteriors.items()}
    info = next(iter(results.values())).info
    code = repeat.code(posteriors, fit if is_comparison else None, data)
    ours, jax = metadata.version("postbayes"), metadata.version("jax")
    versions = f"This report was made with postbayes {ours} and JAX {jax}."
    sections = {
        "Can it be trusted?": _verdicts(posteriors),
        "Estimates": _estimates(posteriors) + (_scores(fit) if is_comparison else []),
        "Plots": _plots(results),
        "Discounted rows": discounted(posteriors),
        "Discounted groups": _discounted_groups(results),
        "Every choice made": [_choices(results)],
        "To repeat it": [
            _muted(f"The same machine and versions give the same draws. {versions}"),
            *(tag("pre", tag("code", text)) for text in (command, code) if text),
        ],
    }
    sections = {title: parts for title, parts in sections.items() if parts}
    if command and "file" in info:
        sections["Discounted rows"].append(_muted(display.explain_row_labels(info["file"])))

    family = f" · {info['family']} family, {info['link']} link" if "link" in info else ""
    subtitle = f"{' and '.join(map(str, results))} · {display.describe_rows(info)}{family}"
    header = tag("header", _muted("A postbayes report"), tag("h1", info["model"]), tag("p", subtitle))
    main = tag("main", *(tag("section", tag("h2", title), *parts, "\n") for title, parts in sections.items()))
    style = Html(resources.files("postbayes._report").joinpath("report.css").read_text("utf-8"))
    head = tag("head", _META, tag("title", f"{info['model']} · postbayes"), tag("style", style))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', header, main), lang='en')}\n"


# What the checks found


def _verdicts(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """A card for each posterior, with its findings and its notes. Its warnings are among the findings."""
    cards = []
    for name, posterior in posteriors.items():
        notes = [_muted(f"Note. {note}") for note in posterior.info["notes"]]
        cards.append(tag("div.card", *_findings(name, posterior), *notes))
    introduction = (
        "Bayes' rule assumes that the model is right, that the prior is right, and that the posterior "
        "can be computed. Each check tests one of the three. A pass means only that nothing was found."
    )
    return [_muted(introduction), tag("div.cards", *cards)]


def _findings(name: str, posterior: Posterior) -> list[Html]:
    try:
        checks = check(posterior)
    except Error as error:
        return [
            tag("h3", _badge("not checked"), name),
            tag("p", f"The checks could not be made. {error}"),
            *(tag("p.warning", tag("b", "Warning. "), warning) for warning in posterior.info["warnings"]),
        ]
    findings = checks.table.to_dict("records")

    def items(*verdicts: str) -> list[Html]:
        return [_finding(finding) for finding in findings if finding["verdict"] in verdicts]

    if checks.ok:
        worst, summary = "pass", "The checks that could be made found nothing to mend."
    else:
        worst = findings[0]["verdict"]
        summary = f"{checks._instruction}." if checks.advice else "The findings say what can be done."
    parts = [tag("h3", _badge(worst), name), tag("p", summary)]
    remarks = items("fail", "warn", "note")
    if remarks:
        parts.append(tag("ul.findings", *remarks))
    for group, outcome in [(items("pass"), "passed"), (items("not applicable"), "could not be made")]:
        if group:
            parts.append(_folded(f"{plural(len(group), 'check')} {outcome}", tag("ul.findings", *group)))
    return parts


def _finding(finding: Mapping[Any, Any]) -> Html:
    subject = tag("span.muted", f" · {SUBJECTS[finding['assumption']]} ({finding['assumption']})")
    badge, name = _badge(finding["verdict"]), tag("b", finding["check"])
    return tag("li", badge, name, subject, tag("p", finding["advice"]))


def _badge(verdict: str) -> Html:
    return tag(f"span.badge.{verdict}" if verdict in ("pass", "warn", "fail") else "span.badge", verdict)


# The estimates


def _estimates(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """A table with a line for each parameter and a column for each posterior."""
    columns = [_estimate_cells(posterior) for posterior in posteriors.values()]
    names = list(dict.fromkeys(name for cells in columns for name in cells))
    shown = names[:_MAX_PARAMETERS]
    lines = [[name, *(cells.get(name, "not fitted") for cells in columns)] for name in shown]
    parts = [
        _muted("Each cell gives the mean ± the standard deviation, and below them the central 95% interval."),
        _long_table(["Parameter", *posteriors], lines, len(names), "parameter"),
    ]
    for name, posterior in posteriors.items():
        prefix = f"{name}: " if len(posteriors) > 1 else ""
        info = posterior._result.info
        remarks = [
            *display.explain_icc(info),
            *display.explain_df(info),
            *display.explain_missing_intervals(info),
        ]
        parts += [_muted(prefix + remark) for remark in remarks]
    return parts


def _estimate_cells(posterior: Posterior) -> dict[str, Html]:
    """Each scalar's cell, with point estimates first and the elements of long arrays and factors last."""
    result = posterior._result
    summary = display.table_of(posterior.summary(), result.info).to_dict("index")
    cells = {}
    for name in [*result.predictor.point_estimates(), *plots.scalar_draws(result)]:
        mean, sd, lower, upper = (summary[name][column] for column in ("mean", "sd", "lower", "upper"))
        if sd:
            df = f" ({summary[name]['df']} df)" if summary[name].get("df") else ""
            cells[name] = join_html([f"{mean} ± {sd}", tag("small", f"{lower} to {upper}{df}")])
        else:
            reason = "a point estimate" if plots.has_interval(result, name) else "no interval"
            cells[name] = join_html([mean, tag("small", reason)])
    return cells


def _scores(comparison: Comparison) -> list[Html]:
    """A table of how well each posterior predicts a row that it has not seen."""
    layout = Layout.of(comparison)
    lines = [
        [name, f"{score['log_score']} ± {score['se']}", f"{score['difference']} ± {score['difference_se']}"]
        for name, score in layout.scores.iterrows()
    ]
    parts = [tag("h3", "Predicting unseen rows")]
    if lines:
        parts.append(_muted(f"{layout.scores_name}, with their standard errors. Higher is better."))
        parts.append(_table(["Update", "Log score", "From the best"], lines))
    return [*parts, *map(_muted, layout.score_remarks)]


# The plots


def _plots(results: Mapping[str, Result]) -> list[Html]:
    """The parameters, the fits, any groups and searches, the influence of a row, and the traces."""
    if not has_matplotlib():
        return [_muted(f"The plots are left out, as matplotlib was not installed. {HOW_TO_INSTALL}")]
    first, *others = results.values()
    overview = plots.plot_forest(results) if others else plots.plot_marginals(first)
    parts = [tag("h3", "Parameters"), _images({"": overview}), tag("h3", "The fit")]
    has_rows = first.rows.are_available or not first.has_parameters
    if has_rows:
        parts.append(_plot_each(results, fits.plot_fit))
    else:
        parts.append(_muted(f"The fit and the influence of a row are left out, as {_why_no_rows(first)}."))
    if has_rows and survival.has_censoring(first):
        parts += [tag("h3", "Survival"), _plot_each(results, survival.plot_survival)]
    if has_rows and (curves := fits.smoothed_columns(first)):
        parts += [
            tag("h3", "The smooths"),
            *(_plot_each(results, partial(fits.plot_fit, x=x)) for x in curves),
        ]
    if has_rows and rootogram.has_counts(first):
        parts += [tag("h3", "The counts"), _plot_each(results, rootogram.plot_rootogram)]
    if first.effect_names:
        parts += [tag("h3", "The groups' effects"), _plot_each(results, groups.plot_groups)]
    searched = {name: result for name, result in results.items() if result.info.keys() & plots.SEARCH_KEYS}
    if searched:
        parts += [tag("h3", "How the rate or power was chosen"), _plot_each(searched, plots.plot_searches)]
    has_one_model = all(other.info["model"] == first.info["model"] for other in others)
    if has_rows and has_one_model and first.regression is not None:
        parts += [tag("h3", "The influence of one row"), _influence(results)]
    if not others and "r_hat" in first.diagnostics:
        parts.append(_folded("Traces of the sampler", _images({"": plots.plot_traces(first)})))
    return parts


def _influence(results: Mapping[str, Result]) -> Html:
    first = next(iter(results.values()))
    if len(first.rows.weights()) > _MAX_ROWS_FOR_INFLUENCE:
        reason = f"it is slow beyond {_MAX_ROWS_FOR_INFLUENCE:,} rows"
        return _muted(f'Left out, as {reason}. plot("influence") draws it.')
    names = list(plots.scalar_draws(first))[:_MAX_INFLUENCE_CURVES]
    try:
        return _images({"": plots.plot_influence(results, names)})
    except Error as error:
        return _muted(f"Left out. {error}")


def _plot_each(results: Mapping[str, Result], make_plot: Callable[[Result], Plot]) -> Html:
    """One kind of plot for every fit that can have it, and the reason for any that cannot."""
    by_prefix, reasons = {}, []
    for name, result in results.items():
        prefix = f"{name}: " if len(results) > 1 else ""
        try:
            by_prefix[prefix] = make_plot(result)
        except Error as error:
            reasons.append(_muted(f"{prefix}Left out. {error}"))
    return join_html([_images(by_prefix), *reasons])


def _images(by_prefix: Mapping[str, Plot]) -> Html:
    """The plots' captions, and an image for each panel, whose title follows its plot's prefix."""
    from postbayes._report.figures import image

    figures = []
    for prefix, plot in by_prefix.items():
        for panel in plot.panels:
            source = "data:image/png;base64," + base64.b64encode(image(panel, plot.size)).decode()
            picture = tag("img", src=source, alt=f"Plot of {prefix}{panel.title}")
            figures.append(tag("figure", tag("figcaption", prefix, panel.title), picture))
    captions = dict.fromkeys(plot.caption for plot in by_prefix.values())
    is_large = any(plot.size[0] > 4 for plot in by_prefix.values())
    grid = tag("div.panels.large" if is_large else "div.panels", *figures)
    return join_html([*map(_muted, captions), grid])


# The discounted rows and groups


def discounted(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """The section that says how many rows each posterior all but ignored, and lists them."""
    parts = []
    for name, posterior in posteriors.items():
        rows = posterior._result.rows.discounted()
        if rows is None:
            parts.append(tag("p", f"{name} believes every row in full."))
        elif not rows.rows:
            parts.append(tag("p", f"{name} discounted no row."))
        else:
            meaning = f"A weight of 1 is believed in full, and one below {DISCOUNTED} is all but ignored."
            parts.append(tag("p", f"{name} discounted {rows}. {meaning}"))
            if rows.weights.empty:
                parts.append(_muted(f"They are not listed, as {_LOADED_WITHOUT_ROWS}."))
            else:
                parts += _list_discounted(posterior._result)
    return parts


def _list_discounted(result: Result) -> list[Html]:
    """A table of the discounted rows, least believed first, after notes on what it leaves out."""
    weights, notes = result.rows.weights(), []
    positions = np.flatnonzero(weights < DISCOUNTED)
    shown = positions[np.argsort(weights.to_numpy()[positions], kind="stable")[:_MAX_DISCOUNTED_ROWS]]
    values = pd.DataFrame(index=weights.index[shown])
    if not result.has_parameters:
        data = result.source.rows.data  # Such a fit knows its rows only by their labels.
        if data is not None and data.index.is_unique and values.index.isin(data.index).all():
            values = data.loc[values.index]
    elif result.rows.are_available:
        values = fits.row_values(result).iloc[shown]
    else:
        notes.append(_muted(f"Their values are left out, as {_why_no_rows(result)}."))
    if len(values.columns) > _MAX_COLUMNS:
        notes.append(_muted(f"These are the first {_MAX_COLUMNS} of {len(values.columns):,} columns."))
        values = values.iloc[:, :_MAX_COLUMNS]
    lines = [
        [_format_data(label), f"{weight:.3f}", *map(_format_data, cells)]
        for weight, (label, *cells) in zip(weights.iloc[shown], values.itertuples(name=None), strict=True)
    ]
    return [*notes, _long_table(["Row", "Weight", *values.columns], lines, len(positions), "row")]


def _discounted_groups(results: Mapping[str, Result]) -> list[Html]:
    """The section that lists the discounted groups. It is empty unless some fit looked for them."""
    parts = []
    for name, result in results.items():
        if result.regression is None or "discounted_groups" not in result.info:
            continue
        if not any(result.info["discounted_groups"].values()):
            parts.append(tag("p", f"{name} discounted no group."))
        terms = result.regression.design.groups
        for factor in result.info["discounted_groups"]:
            parts += _list_groups(name, result, [term for term in terms if term.factor == factor])
    return parts


def _list_groups(name: str, result: Result, terms: Sequence[GroupTerm]) -> list[Html]:
    """A table of one factor's discounted groups, least believed first, with the means of their effects."""
    term, columns = terms[0], [column for own in terms for column in effect_names(own)]
    weights = weights_of_term(term, result.info)
    count = int((weights < DISCOUNTED).sum())
    if not count:
        return []
    lines = []
    for group in np.argsort(weights.to_numpy(), kind="stable")[: min(count, _MAX_DISCOUNTED_ROWS)]:
        means = [f"{result.draws[column][:, group].mean():.3g}" for column in columns]
        lines.append([term.levels[group], f"{weights.iloc[group]:.2g}", *means])
    sentence = (
        f"{name} discounted {count:,} of {plural(len(weights), 'group')} of {term.factor}. One with a small weight "
        "is fitted by its own rows, and one of weight 0 had all its rows set aside."
    )
    return [tag("p", sentence), _long_table([term.factor, "Weight", *columns], lines, count, "group")]


def _format_data(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_format_data, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _why_no_rows(result: Result) -> str:
    return "the fit read its rows in partitions" if result.rows.are_partitioned else _LOADED_WITHOUT_ROWS


# The choices


def _choices(results: Mapping[str, Result]) -> Html:
    """Cards with everything in each `info`, in which what all the fits share is given once."""
    choices = {name: _choices_of(result) for name, result in results.items()}
    first, *others = choices.values()
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    titled = {"Shared by all" if others else "The model and the fit": shared}
    for name, entries in choices.items():
        titled[f"{name} only"] = {key: value for key, value in entries.items() if key not in shared}
    cards = [tag("div.card", tag("h3", title), _entries(group)) for title, group in titled.items() if group]
    return tag("div.cards", cards[0], tag("div.cards", *cards[1:]) if cards[1:] else "")


def _choices_of(result: Result) -> dict[str, object]:
    """A fit's `info`, without the notes, warnings and curves that other sections show."""
    choices = {}
    for key, value in result.info.items():
        if key in plots.SEARCH_KEYS:
            value = {"rule": value["rule"], "chosen": value["chosen"]}
        if key not in ("notes", "warnings"):
            choices[key.replace("_", " ")] = value
    return choices


def _entries(value: object) -> Html:
    """Plain data as nested lists of names and values."""
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, Mapping):
        items: list[tuple[object, object]] = list(value.items())
        if len(items) > _MAX_ENTRIES:
            items[_MAX_ENTRIES:] = [("…", f"{len(items) - _MAX_ENTRIES:,} more")]
        return tag("dl", *(join_html([tag("dt", key), tag("dd", _entries(item))]) for key, item in items))
    if isinstance(value, list | tuple):
        more = f" and {len(value) - _MAX_ENTRIES:,} more" if len(value) > _MAX_ENTRIES else ""
        return join_html([", ".join(map(_format_choice, value[:_MAX_ENTRIES])) or "none", more])
    return join_html([_format_choice(value)])


def _format_choice(value: object) -> str:
    """One value as text. A separator or a blank is quoted, so that it can be seen."""
    if isinstance(value, str) and (not value.strip() or value in ",.;"):
        return f'"{value}"'.replace("\t", "\\t")
    return f"{value:.6g}" if isinstance(value, float) else str(value)


# Elements that the style sheet knows


def _muted(text: str) -> Html:
    return tag("p.muted", text)


def _folded(summary: str, content: Html) -> Html:
    return tag("details", tag("summary", summary), content)


def _table(header: Sequence[object], lines: Sequence[Sequence[object]]) -> Html:
    """A table whose first column names the lines. If it is too wide it scrolls, and the page does not."""
    head = tag("tr", *(tag("th", cell, scope="col") for cell in header))
    body = []
    for name, *cells in lines:
        body.append(tag("tr", tag("th", name, scope="row"), *(tag("td", cell) for cell in cells)))
    return tag("div.scroll", tag("table", tag("thead", head), tag("tbody", *body)), tabindex=0)


def _long_table(header: Sequence[object], lines: Sequence[Sequence[object]], total: int, noun: str) -> Html:
    """A table with its first lines in view and the rest folded, and a note if `total` lines would not fit."""
    parts, hidden = [_table(header, lines[:_LINES_IN_VIEW])], lines[_LINES_IN_VIEW:]
    if hidden:
        parts.append(_folded(plural(len(hidden), f"more {noun}"), _table(header, hidden)))
    if total > len(lines):
        parts.append(_muted(f"The last {plural(total - len(lines), noun)} would not fit in this report."))
    return join_html(parts)
