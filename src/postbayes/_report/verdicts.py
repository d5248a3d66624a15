"""The report's first section: what the checks found, and what the fit itself had to say."""

from collections.abc import Mapping
from typing import Any

from postbayes._checks import check
from postbayes._checks.findings import SUBJECTS
from postbayes._errors import Error, plural
from postbayes._report.markup import Html, folded, joined, muted, tag
from postbayes._results.posterior import Posterior


def verdicts(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """A card for each posterior."""
    cards = [tag("div.card", *_findings(name, each), *_notes(each)) for name, each in posteriors.items()]
    return [
        muted(
            "Bayes' rule assumes that the model is right, that the prior is right, and that the posterior "
            "can be computed. Each check tests one of the three. A pass means only that nothing was found."
        ),
        tag("div.cards", *cards),
    ]


def _findings(name: str, posterior: Posterior) -> list[Html]:
    try:
        result = check(posterior)
    except Error as error:
        return [
            tag("h3", _badge("not checked"), name),
            tag("p", f"The checks could not be made. {error}"),
            *(tag("p.warning", tag("b", "Warning. "), each) for each in posterior._result.info["warnings"]),
        ]
    rows = result.table.to_dict("records")
    found, passed, skipped = (
        [row for row in rows if row["verdict"] in verdicts]
        for verdicts in [("fail", "warn", "note"), ("pass",), ("not applicable",)]
    )
    if result.ok:
        verdict, summary = "pass", "The checks that could be made found nothing to mend."
    else:
        verdict = result.table["verdict"].iloc[0]
        summary = f"Fit {result.advice!r} instead." if result.advice else "The findings say what can be done."
    parts = [tag("h3", _badge(verdict), name), tag("p", summary), _list(found)]
    for some, outcome in [(passed, "passed"), (skipped, "could not be made")]:
        parts += [folded(f"{plural(len(some), 'check')} {outcome}", _list(some))] * bool(some)
    return parts


def _notes(posterior: Posterior) -> list[Html]:
    """The fit's notes. Its warnings are among the findings."""
    return [muted(f"Note. {each}") for each in posterior._result.info["notes"]]


def _list(rows: list[dict[Any, Any]]) -> Html:
    def item(row: dict[str, Any]) -> Html:
        subject = tag("span.muted", f" · {SUBJECTS[row['assumption']]} ({row['assumption']})")
        return tag("li", _badge(row["verdict"]), tag("b", row["check"]), subject, tag("p", row["advice"]))

    return tag("ul.findings", *map(item, rows)) if rows else joined([])


def _badge(verdict: str) -> Html:
    return tag("span.badge" + f".{verdict}" * (verdict in ("pass", "warn", "fail")), verdict)
