"""What one check answers."""

import math
from dataclasses import dataclass, replace
from typing import Literal

Verdict = Literal["fail", "warn", "note", "pass", "not applicable"]

WORST_FIRST: tuple[Verdict, ...] = ("fail", "warn", "note", "pass", "not applicable")

SUBJECTS = {"A1": "the model", "A2": "the prior", "A3": "the computation"}

ASSUMPTIONS = {
    "information ratio": "A1",
    "outlying rows": "A1",
    "influential rows": "A1",
    "predictive checks": "A1",
    "dispersion": "A1",
    "prior sensitivity": "A2",
    "R-hat": "A3",
    "effective sample size": "A3",
    "divergences": "A3",
}
"""The assumption that each of the standing checks tests. An update may add checks of its own."""

UNCHECKED = "model unchecked"
WARNED = "warning of the fit"


@dataclass(frozen=True)
class Finding:
    """A check's name, its number, its verdict, and in plain words what it found and what to do.

    `sees_rows` is False for a check of the model that gross errors could pass.
    """

    check: str
    value: float
    verdict: Verdict
    text: str
    tests: str | None = None
    sees_rows: bool = True

    @property
    def assumption(self) -> str:
        """A1, A2 or A3."""
        return self.tests or ASSUMPTIONS[self.check]

    @property
    def is_alarm(self) -> bool:
        """Whether it warns or fails."""
        return self.verdict in ("fail", "warn")


def inapplicable(check: str, reason: str) -> Finding:
    """The answer of a check that cannot be made."""
    return Finding(check, math.nan, "not applicable", f"{reason[0].upper()}{reason[1:]}.")


def with_next_step(findings: list[Finding], step: str, *, is_handled: bool) -> list[Finding]:
    """The first alarm ends with the step, and the others point to it. If they are handled, all become notes."""
    first, verdict = next(each for each in findings if each.is_alarm), "note" if is_handled else "warn"

    def ended(alarm: Finding) -> Finding:
        ending = step if alarm is first else f"See {first.check}."
        return replace(alarm, verdict=verdict, text=f"{alarm.text} {ending}")

    return [ended(each) if each.is_alarm else each for each in findings]
