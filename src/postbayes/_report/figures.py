"""Draw plots on matplotlib's figures, without pyplot, so that no backend is chosen and no state is kept.

This module needs matplotlib, which is optional, so others import it only when they have a plot to draw.
"""

import io
import math
import textwrap
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from postbayes._report.panels import GREY, Panel, Plot, as_label


class ShownFigure(Figure):
    """A figure that a notebook shows whether or not pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return _as_png(self, dpi=110)


def draw(plot: Plot) -> Figure:
    """Draw all of a plot's panels in a grid, above its caption."""
    rows = math.ceil(len(plot.panels) / plot.columns)
    columns = math.ceil(len(plot.panels) / rows)
    width = max(plot.size[0] * columns, 5.6)
    caption = [as_label(line, 400) for line in textwrap.wrap(plot.caption, int(width * 14))]
    height = (plot.size[1] + 0.25) * rows + 0.16 * len(caption) + 0.1
    figure = ShownFigure(figsize=(width, height), layout="constrained")
    grid = figure.add_gridspec(rows, columns, wspace=0.06, hspace=0.04)
    for position, panel in enumerate(plot.panels):
        axes = figure.add_subplot(grid[divmod(position, columns)])
        axes.set_title(as_label(panel.title, int(width / columns * 10)), loc="left", fontsize=10)
        _draw_panel(panel, axes)
    figure.supxlabel("\n".join(caption), x=0.01, ha="left", fontsize=8.5, color=GREY)
    return figure


def image(panel: Panel, size: tuple[float, float]) -> bytes:
    """One panel as a PNG for the report, without its title."""
    figure = Figure(figsize=size, layout="constrained", facecolor="white")
    _draw_panel(panel, figure.add_subplot())
    with warnings.catch_warnings():
        # The report gives each title as text, in the reader's own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        return _as_png(figure, dpi=160)


def _draw_panel(panel: Panel, axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8.5, color=GREY)
    axes.ticklabel_format(scilimits=(-4, 6))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.label.set_fontsize(9)
        axis.get_offset_text().set_fontsize(8.5)
    panel.draw(axes)


def _as_png(figure: Figure, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()
