"""Write a report, telling it the command and the table that it came from."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from postbayes._cli.console import tell
from postbayes._cli.flags import Reading, given

if TYPE_CHECKING:
    from postbayes import Comparison, Posterior


def write_report(
    result: "Posterior | Comparison", path: Path, *, data: str | None = None, command: str | None = None
) -> None:
    """Write the report, and say where it is. `data` is Python that gives the rows."""
    from postbayes._report import page, panels

    if sys.stderr.isatty():
        tell("Checking the fit and drawing the report...")
    page.write(result, path, page.Origin(data, command))
    if not panels.has_matplotlib():
        tell(f"The report has no plots, as matplotlib is not installed. {panels.INSTALL}")
    tell(f"Wrote the report to {path}")


def command_line(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    """A command as a shell takes it."""
    found = ["postbayes", *words]
    for name, value in flags.items():
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                found.append(f"--{name}")
            elif each is not None:
                found += [f"--{name}={each}"] if str(each).startswith("-") else [f"--{name}", str(each)]
    return shlex.join(found)


def reading_call(path: str, reading: Reading, columns: Sequence[str]) -> str | None:
    """Python that reads the table as the command did; None for standard input."""
    from postbayes._report.repeat import literal

    if path == "-":
        return None
    if not given(reading):
        return literal(path)
    options = [f"{name}={literal(value)}" for name, value in {"columns": columns, **given(reading)}.items()]
    return f"pb.read_table({literal(path)}, {', '.join(options)})"
