"""One line of progress on standard error, for work that turns out to be slow."""

import sys
import threading
import time
from collections.abc import Callable

Tick = Callable[[float], None]
"""A function that is told what share of a stage is done."""

_QUIET_SECONDS = 1.5
_SECONDS_BETWEEN_DRAWS = 0.1
_BAR_WIDTH = 24


class Progress:
    """A context that shows the current stage of the work.

    With `show=None` the line appears only on a terminal or in a notebook, and only once the work is slow.
    """

    def __init__(self, show: bool | None) -> None:
        self._is_enabled = _is_interactive() if show is None else show
        self._next_draw = time.monotonic() + (0 if show else _QUIET_SECONDS)
        self._line = ""
        self._width_on_screen = 0
        self._timer = threading.Timer(_QUIET_SECONDS, self._draw)  # A stage may be slow without ticking.

    def stage(self, label: str) -> Tick:
        """Begin a stage, and return the function that reports how far the stage has come."""

        def tick(share: float) -> None:
            self._line = _format_line(label, share)
            due = self._next_draw
            if share == 0:  # A new stage does not wait for the pause between draws.
                due -= _SECONDS_BETWEEN_DRAWS
            if self._is_enabled and time.monotonic() >= due:
                self._draw()

        tick(0.0)
        return tick

    def __enter__(self) -> "Progress":
        if self._is_enabled:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_enabled:
            self._timer.cancel()
            self._timer.join()
        if self._width_on_screen:
            self._overwrite("", end="\r")

    def _draw(self) -> None:
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        self._overwrite(self._line)

    def _overwrite(self, line: str, end: str = "") -> None:
        """Write a line over the one on the screen."""
        text = "\r" + line.ljust(self._width_on_screen) if self._width_on_screen else line
        print(text, end=end, file=sys.stderr, flush=True)
        self._width_on_screen = len(line)


def _format_line(label: str, share: float) -> str:
    if not share:
        return f"{label} ..."
    filled = round(_BAR_WIDTH * share)
    bar = ("#" * filled).ljust(_BAR_WIDTH, ".")
    return f"{label} [{bar}] {share:4.0%}"


def _is_interactive() -> bool:
    """Whether standard error goes to a notebook or a terminal."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
