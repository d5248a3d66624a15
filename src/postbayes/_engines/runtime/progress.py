"""One line of progress on standard error, for work that turns out to be slow."""

import sys
import threading
import time
from collections.abc import Callable

Tick = Callable[[float], None]
"""Takes the share of a stage that is done."""

_QUIET_SECONDS = 1.5
_BAR = 24


class Progress:
    """Shows the current stage. With `show=None` it appears on a terminal or in a notebook, once work is slow."""

    def __init__(self, show: bool | None) -> None:
        self._enabled = _someone_is_watching() if show is None else show
        self._due = time.monotonic() + (0 if show else _QUIET_SECONDS)
        self._width = 0
        self._line = ""
        self._alarm = threading.Timer(_QUIET_SECONDS, self._show)  # A stage may be slow without ticking.

    def stage(self, label: str) -> Tick:
        """Begin a stage, and return the function that reports how far it has come."""

        def tick(share: float) -> None:
            filled = round(_BAR * share)
            self._line = (
                f"{label} [{'#' * filled}{'.' * (_BAR - filled)}] {share:4.0%}" if share else f"{label} ..."
            )
            if self._enabled and time.monotonic() >= self._due - 0.1 * (share == 0):
                self._show()

        tick(0.0)
        return tick

    def __enter__(self) -> "Progress":
        if self._enabled:
            self._alarm.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._enabled:
            self._alarm.cancel()
            self._alarm.join()
        if self._width:
            self._write("", end="\r")

    def _show(self) -> None:
        self._due = time.monotonic() + 0.1
        self._write(self._line)

    def _write(self, line: str, end: str = "") -> None:
        print(f"\r{line:{self._width}}" if self._width else line, end=end, file=sys.stderr, flush=True)
        self._width = len(line)


def _someone_is_watching() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
