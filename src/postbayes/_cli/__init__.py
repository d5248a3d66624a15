"""The command line.

`commands`, `flags`, `console` and `process` import neither JAX nor pandas, so that the help comes at once. The
other modules do the work, and are imported only when a command runs.
"""

import sys
from collections.abc import Callable, Sequence

from postbayes._cli.process import Process


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code.

    Without `argv` this is the `postbayes` program, which owns its process: it sets the disk cache, and exits
    rather than returns. With `argv` it changes no global state.
    """
    if argv is not None:
        return _run(argv, load_library=lambda: None)
    process = Process()
    return process.run(lambda: _run(sys.argv[1:], process.load_library))


def _run(argv: Sequence[str], load_library: Callable[[], None]) -> int:
    from postbayes._cli.commands import run  # The parser is slow to import, so interrupts are handled first.

    return run(argv, load_library)
