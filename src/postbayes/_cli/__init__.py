"""The command line. No module here imports JAX or pandas until a command runs."""

import sys
from collections.abc import Callable, Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code.

    Without `argv` this is the `postbayes` program, which owns its process: it sets the disk cache, and exits
    rather than returns. With `argv` it changes no global state.
    """
    if argv is not None:
        return _run(argv, lambda: None)

    from postbayes._cli.process import Process

    process = Process()
    return process.run(lambda: _run(sys.argv[1:], process.load_library))


def _run(argv: Sequence[str], load_library: Callable[[], None]) -> int:
    from postbayes._cli.app import run

    return run(argv, load_library)
