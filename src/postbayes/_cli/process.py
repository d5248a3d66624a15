"""What only the owner of a process may do: handle signals, tune the collector, and leave at once."""

import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from postbayes._cli import cache

INTERRUPTED = 130
PIPE_CLOSED = 141
_CLEAN_UP_SECONDS = 1.0


class Process:
    """One run of the `postbayes` program."""

    def __init__(self) -> None:
        self._interrupted = False
        self._cache: cache.Cache | None = None

    def run(self, command: Callable[[], int]) -> NoReturn:
        """Run the command, then exit without Python's teardown, which is slow and waits for busy threads."""
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._interrupt)
        gc.disable()
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is None:
                setattr(sys, name, io.StringIO())
            elif isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        try:
            code = command()
            sys.stdout.flush()
            if self._cache:
                self._cache.trim()
        except BrokenPipeError:
            code = PIPE_CLOSED
        except BaseException:
            # An interrupt that lands inside an import can come out as any exception.
            if not self._interrupted:
                raise
            code = INTERRUPTED
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(INTERRUPTED if self._interrupted else code)

    def load_library(self) -> None:
        """Set the disk cache and import the library, whose objects the collector then never looks at."""
        self._cache = cache.start()
        import postbayes._fit  # noqa: F401

        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()

    def _interrupt(self, *_: object) -> None:
        """Unwind, so that half-written files are removed, but leave anyway if the interrupt is swallowed."""
        if not self._interrupted:
            self._interrupted = True
            sys.unraisablehook = lambda _: None
            threading.Timer(_CLEAN_UP_SECONDS, os._exit, [INTERRUPTED]).start()
            raise KeyboardInterrupt
