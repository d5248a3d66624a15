"""The account of one fit: the choices made for the user, the notes and the warnings."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Record:
    """A collector of what becomes `Posterior.info`. Its values are plain data that JSON can hold."""

    choices: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def choose(self, **choices: Any) -> None:
        """Keep choices that were made for the user."""
        self.choices.update(choices)

    def note(self, message: str) -> None:
        """Keep a remark that is printed with the result."""
        if message not in self.notes:
            self.notes.append(message)

    def warn(self, message: str) -> None:
        """Keep a warning, which is raised as a `FitWarning` when the fit returns."""
        if message not in self.warnings:
            self.warnings.append(message)

    def withhold(self, names: Iterable[str], reason: str) -> None:
        """Give no interval for these rows of the summary, since none would be right. The reason is a clause."""
        withheld = dict.fromkeys(map(str, names), reason)
        if withheld:
            earlier = self.choices.get("no_interval", {})
            self.choices["no_interval"] = withheld | earlier  # A row keeps the first reason given.

    def assess(
        self,
        check: str,
        value: float,
        verdict: Literal["pass", "note", "warn", "fail"],
        text: str,
        *,
        assumption: Literal["A1", "A2", "A3"] = "A3",
    ) -> None:
        """Keep a measure of the fit's quality, for `check` to show. This raises no warning by itself."""
        measure = {"assumption": assumption, "value": float(value), "verdict": verdict, "text": text}
        self.choices["quality"] = {**self.choices.get("quality", {}), check: measure}

    def as_info(self) -> dict[str, Any]:
        """Everything kept so far, as one dict."""
        return {**self.choices, "notes": list(self.notes), "warnings": list(self.warnings)}
