"""Results go to standard output, and everything else to standard error."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FLAGS = {
    "dropna=True": "--dropna",
    "predict(conformal=True)": "--conformal",
    "data=True": "--save-data",
    "Gibbs(losses.Log())": "--update gibbs --loss log",
    "Gibbs(Log())": "--update gibbs --loss log",
}
_PYTHON = re.compile("|".join(map(re.escape, _FLAGS)))


def show(*parts: str) -> None:
    """Print a result, with a blank line between its parts."""
    print(inert("\n\n".join(filter(None, parts))), flush=True)


def tell(message: str) -> None:
    """Print a warning, an error or a word on what was done."""
    print(inert(message), file=sys.stderr, flush=True)


def with_flags(message: object) -> str:
    """A message of the library, with the flag beside each piece of Python that it recommends."""
    return _PYTHON.sub(lambda found: f"{found[0]} ({_FLAGS[found[0]]})", str(message))


def inert(text: str) -> str:
    """Spell out control characters, so that a table's cells cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
