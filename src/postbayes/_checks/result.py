"""The result of `check`."""

import html
from collections.abc import Hashable
from dataclasses import dataclass

import pandas as pd

from postbayes._checks.findings import SUBJECTS, UNCHECKED, WARNED, WORST_FIRST, Finding
from postbayes._errors import plural
from postbayes._results import display
from postbayes._updates.base import Update


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """What the checks of a posterior found. It is made by `check`, and prints in plain words, worst first."""

    _findings: tuple[Finding, ...]
    _outliers: tuple[Hashable, ...]
    _advice: Update | None
    _heading: str

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check, worst first: its `assumption`, `check`, `value`, `verdict` and `advice`.

        A verdict is `fail`, `warn`, `note`, `pass` or `not applicable`. A pass means that nothing was found.
        Each warning of the fit itself has a row too, under A3.
        """
        rows = [(f.assumption, f.check, float(f.value), f.verdict, f.text) for f in self._ordered()]
        return pd.DataFrame(rows, columns=pd.Index(["assumption", "check", "value", "verdict", "advice"]))

    @property
    def ok(self) -> bool:
        """Whether no check warns or fails, the fit gave no warning, and the model could be checked."""
        return not any(each.is_alarm for each in self._findings)

    @property
    def outliers(self) -> list[Hashable]:
        """The labels of the rows that the model cannot explain."""
        return list(self._outliers)

    @property
    def advice(self) -> Update | None:
        """An update to pass to `fit`; None if none is needed or none helps, as with a conflicting prior."""
        return self._advice

    def __repr__(self) -> str:
        found = [f"{label}: {text}" for label, text in self._remarks()]
        parts = [[f"Checks of the {self._heading}", self._summary()], found, self._rest()]
        return "\n\n".join(display.wrapped(lines) for lines in parts if lines)

    def _repr_html_(self) -> str:
        found = "".join(
            f"<li><b>{html.escape(label)}:</b> {html.escape(text)}</li>" for label, text in self._remarks()
        )
        top = display.paragraphs([f"Checks of the {self._heading}", self._summary()])
        return f"<div>{top}{f'<ul>{found}</ul>' * bool(found)}{display.paragraphs(self._rest())}</div>"

    def _ordered(self) -> list[Finding]:
        return sorted(self._findings, key=lambda each: WORST_FIRST.index(each.verdict))

    def _summary(self) -> str:
        alarms = [each for each in self._findings if each.is_alarm]
        if not alarms:
            made = sum(each.verdict != "not applicable" for each in self._findings)
            return (
                f"Nothing needs mending, as far as the {plural(made, 'check')} that could be made can tell."
            )
        sentences = []
        if blamed := sorted({each.assumption for each in alarms if each.check not in (UNCHECKED, WARNED)}):
            subjects = " and ".join(f"{SUBJECTS[each]} ({each})" for each in blamed)
            sentences.append(f"There is a problem with {subjects}.")
        if any(each.check == UNCHECKED for each in alarms):
            sentences.append("The model could not be checked, and that is no pass.")
        if any(each.check == WARNED for each in alarms):
            sentences.append("The fit warned of its own result.")
        if self._advice is None:
            return " ".join([*sentences, "The findings below say what can be done."])
        return " ".join([*sentences, f"Fit {self._advice!r} instead; it is in .advice."])

    def _remarks(self) -> list[tuple[str, str]]:
        return [
            (f"{each.verdict.upper()} {each.assumption}, {each.check}", each.text)
            for each in self._ordered()
            if each.verdict in ("fail", "warn", "note")
        ]

    def _rest(self) -> list[str]:
        """The passes, and the checks that were not made, by reason."""
        passed = [each.check for each in self._findings if each.verdict == "pass"]
        skipped: dict[str, list[str]] = {}
        for each in self._findings:
            if each.verdict == "not applicable":
                skipped.setdefault(each.text, []).append(each.check)
        lines = [f"Passed: {', '.join(passed)}."] * bool(passed)
        return lines + [f"Not checked: {', '.join(names)}. {reason}" for reason, names in skipped.items()]
