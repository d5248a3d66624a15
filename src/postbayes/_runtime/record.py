"""The account of one fit: each choice made for the user, and each doubt."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Record:
    """Collects what becomes `Posterior.info`. Values are plain data that JSON can hold."""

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
        """Keep a doubt, which is raised as a `FitWarning` when the fit returns."""
        if message not in self.warnings:
            self.warnings.append(message)

    def as_info(self) -> dict[str, Any]:
        """Everything kept so far, as one dict."""
        return {**self.choices, "notes": list(self.notes), "warnings": list(self.warnings)}
