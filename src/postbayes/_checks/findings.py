"""What the checks answer: a `Finding` from each, and the `Check` that gathers and prints them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import pandas as pd

from postbayes._errors import plural
from postbayes._results.display import as_python, paragraphs, tag, wrapped
from postbayes._updates.base import Update

Verdict = Literal["fail", "warn", "note", "pass", "not applicable"]
_WORST_FIRST: tuple[Verdict, ...] = ("fail", "warn", "note", "pass", "not applicable")

SUBJECTS = {"A1": "the model", "A2": "the prior", "A3": "the computation"}

SERIAL = "serial correlation"
WITHIN_UNITS = "correlation within units"

ASSUMPTIONS = {
    "information ratio": "A1",
    "outlying rows": "A1",
    "influential rows": "A1",
    "predictive checks": "A1",
    "dispersion": "A1",
    SERIAL: "A1",
    WITHIN_UNITS: "A1",
    "prior sensitivity": "A2",
    "R-hat": "A3",
    "effective sample size": "A3",
    "divergences": "A3",
}
"""The assumption that each of the standing checks tests. An update may add checks of its own."""

_OF_GROUP_TERMS = dict.fromkeys(("outlying groups", "missing slopes", "uneven noise", "group means"), "A1")

UNCHECKED = "model unchecked"
WARNED = "warning of the fit"


@dataclass(frozen=True)
class Finding:
    """A check's name, its number, its verdict, and in plain words what it found and what to do.

    Attributes:
        about: The assumption, for a check that this module does not list.
        sees_rows: False for a check of the model that gross errors could pass.
    """

    check: str
    value: float
    verdict: Verdict
    text: str
    about: str | None = None
    sees_rows: bool = True

    @property
    def assumption(self) -> str:
        """A1, A2 or A3."""
        return self.about or (ASSUMPTIONS | _OF_GROUP_TERMS)[self.check]

    @property
    def is_alarm(self) -> bool:
        """Whether the check warns or fails."""
        return self.verdict in ("fail", "warn")


def inapplicable(check: str, reason: str) -> Finding:
    """The finding of a check that cannot be made."""
    return Finding(check, math.nan, "not applicable", f"{reason[0].upper()}{reason[1:]}.")


def list_rows(labels: pd.Index) -> str:
    """The first few labels, for a message."""
    first = ", ".join(map(str, labels[:12]))
    return first if len(labels) <= 12 else f"{first} and {len(labels) - 12:,} more"


class Argument(NamedTuple):
    """A value for an argument of `fit`, and the Python that spells it."""

    value: Any
    text: str

    @classmethod
    def of(cls, given: Any) -> Self:
        """A column's name, or else an array that the user has."""
        return cls(given, as_python(given) if isinstance(given, str) else "...")

    @classmethod
    def pair(cls, first: "Argument", second: "Argument") -> Self:
        """A list of two columns."""
        values = [
            pd.Series(part).to_numpy() if isinstance(part, pd.Index) else part for part, _ in (first, second)
        ]
        return cls(values, f"[{first.text}, {second.text}]")


def spell(arguments: Mapping[str, Argument]) -> str:
    """Keyword arguments as a call would have them."""
    return ", ".join(f"{name}={argument.text}" for name, argument in arguments.items())


class Judgement(NamedTuple):
    """Some findings, the labels of the outlying rows, the update to fit instead, and any other design for it."""

    findings: Sequence[Finding]
    outliers: Sequence[Hashable] = ()
    advice: Update | None = None
    design: Mapping[str, Argument] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """What the checks of a posterior found. It is made by `check`, and prints in plain words, worst first."""

    _findings: tuple[Finding, ...]
    _outliers: tuple[Hashable, ...]
    _advice: Update | None
    _design: Mapping[str, Argument]
    _heading: str

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check, worst first: its `assumption`, `check`, `value`, `verdict` and `advice`.

        A verdict is `fail`, `warn`, `note`, `pass` or `not applicable`. A pass means that nothing was found.
        Each warning of the fit itself has a row too, under A3.
        """
        rows = [
            (finding.assumption, finding.check, float(finding.value), finding.verdict, finding.text)
            for finding in self._with_verdicts(*_WORST_FIRST)
        ]
        return pd.DataFrame(rows, columns=pd.Index(["assumption", "check", "value", "verdict", "advice"]))

    @property
    def ok(self) -> bool:
        """Whether no check warns or fails, the fit gave no warning, and the model could be checked."""
        return not any(finding.is_alarm for finding in self._findings)

    @property
    def outliers(self) -> list[Hashable]:
        """The labels of the rows that the model cannot explain."""
        return list(self._outliers)

    @property
    def advice(self) -> Update | None:
        """An update to pass to `fit`; None if none is needed or none helps, as with a conflicting prior.

        It goes with the arguments in `design`: `fit(model, data, result.advice, **result.design)`.
        """
        return self._advice

    @property
    def design(self) -> dict[str, Any]:
        """The `cluster`, `time`, `weights` and `strata` to pass to `fit`: those that it had, and any that it lacked."""
        return {name: argument.value for name, argument in self._design.items()}

    @property
    def _instruction(self) -> str:
        """What to fit, as a sentence without its full stop."""
        if self._design:
            return f"Fit {self._advice!r} with {spell(self._design)}"
        return f"Fit {self._advice!r} instead"

    def __repr__(self) -> str:
        remarks = [f"{label} {text}" for label, text in self._remarks()]
        parts = [[self._heading, self._summary()], remarks, self._passed_and_skipped()]
        return "\n\n".join(wrapped(lines) for lines in parts if lines)

    def _repr_html_(self) -> str:
        items = [tag("li", tag("b", label), " ", text) for label, text in self._remarks()]
        top, bottom = paragraphs([self._heading, self._summary()]), paragraphs(self._passed_and_skipped())
        return str(tag("div", top, tag("ul", *items) if items else "", bottom))

    def _with_verdicts(self, *verdicts: Verdict) -> list[Finding]:
        """The findings with each of these verdicts in turn."""
        return [finding for verdict in verdicts for finding in self._findings if finding.verdict == verdict]

    def _summary(self) -> str:
        if self.ok:
            made = plural(len(self._with_verdicts("note", "pass")), "check")
            return f"Nothing needs mending, as far as the {made} that could be made can tell."
        alarms, sentences = self._with_verdicts("fail", "warn"), []
        blamed = sorted({alarm.assumption for alarm in alarms if alarm.check not in (UNCHECKED, WARNED)})
        if blamed:
            subjects = " and ".join(f"{SUBJECTS[assumption]} ({assumption})" for assumption in blamed)
            sentences.append(f"There is a problem with {subjects}.")
        if any(alarm.check in (SERIAL, WITHIN_UNITS) for alarm in alarms):
            sentences.append("The rows are not independent.")
        if any(alarm.check == UNCHECKED for alarm in alarms):
            sentences.append("The model could not be checked, and that is no pass.")
        if any(alarm.check == WARNED for alarm in alarms):
            sentences.append("The fit warned of its own result.")
        if self._advice is None:
            return " ".join([*sentences, "The findings below say what can be done."])
        where = ".advice and .design" if self._design else ".advice"
        return " ".join([*sentences, f"{self._instruction}; it is in {where}."])

    def _remarks(self) -> list[tuple[str, str]]:
        """A label and a text for each failure, warning and note."""
        return [
            (f"{finding.verdict.upper()} {finding.assumption}, {finding.check}:", finding.text)
            for finding in self._with_verdicts("fail", "warn", "note")
        ]

    def _passed_and_skipped(self) -> list[str]:
        """A line for the passes, and one for each reason why checks were not made."""
        passed = [finding.check for finding in self._with_verdicts("pass")]
        lines = [f"Passed: {', '.join(passed)}."] if passed else []
        skipped: dict[str, list[str]] = {}
        for finding in self._with_verdicts("not applicable"):
            skipped.setdefault(finding.text, []).append(finding.check)
        return lines + [f"Not checked: {', '.join(names)}. {reason}" for reason, names in skipped.items()]
