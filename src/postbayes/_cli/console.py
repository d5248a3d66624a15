"""Results go to standard output, and everything else to standard error."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(*parts: str) -> None:
    """Print a result, with a blank line between its parts."""
    print(inert("\n\n".join(filter(None, parts))), flush=True)


def tell(message: str) -> None:
    """Print a warning, an error or a word on what was done."""
    print(inert(message), file=sys.stderr, flush=True)


def inert(text: str) -> str:
    """Spell out control characters, so that a table's cells cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
