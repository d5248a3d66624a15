"""A plot is a few small panels. A figure lays them in a grid, and the report lets them flow with the page."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
ALERT = "#d55e00"
GREY = "#6b7280"

INSTALL = 'Install it with: pip install "postbayes[plot]"'


@dataclass(frozen=True)
class Panel:
    """One pair of axes and its title."""

    title: str
    draw: Callable[["Axes"], None]


@dataclass(frozen=True)
class Plot:
    """Panels of one size in inches, and a caption that says how to read them."""

    panels: Sequence[Panel]
    caption: str
    size: tuple[float, float] = (4.6, 3.4)
    columns: int = 3


def has_matplotlib() -> bool:
    """Whether plots can be drawn."""
    return importlib.util.find_spec("matplotlib") is not None


def literal(name: object, most: int = 40) -> str:
    """A user's name as matplotlib should show it: on one short line, and never as mathematics."""
    text = " ".join(str(name).split())
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return text.replace("$", r"\$")
