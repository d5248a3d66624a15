"""Draw plots on matplotlib's figures, without pyplot, so that no backend is chosen and no state is kept."""

import io
import math
import textwrap
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from postbayes._report.panels import GREY, Panel, Plot, literal

REPORT_DPI = 160


class ShownFigure(Figure):
    """A figure that a notebook shows whether or not pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return _png(self, 110)


def figure(plot: Plot) -> Figure:
    """All the panels in a grid, above the caption."""
    rows = math.ceil(len(plot.panels) / plot.columns)
    columns = math.ceil(len(plot.panels) / rows)
    width = max(plot.size[0] * columns, 5.6)
    caption = [literal(line, 400) for line in textwrap.wrap(plot.caption, int(width * 14))]
    height = (plot.size[1] + 0.25) * rows + 0.16 * len(caption) + 0.1
    whole = ShownFigure(figsize=(width, height), layout="constrained")
    grid = whole.add_gridspec(rows, columns, wspace=0.06, hspace=0.04)
    for position, panel in enumerate(plot.panels):
        axes = whole.add_subplot(grid[divmod(position, columns)])
        axes.set_title(literal(panel.title, int(width / columns * 10)), loc="left", fontsize=10)
        _draw(panel, axes)
    whole.supxlabel("\n".join(caption), x=0.01, ha="left", fontsize=8.5, color=GREY)
    return whole


def image(panel: Panel, size: tuple[float, float]) -> bytes:
    """One panel as a PNG, without its title."""
    alone = Figure(figsize=size, layout="constrained", facecolor="white")
    _draw(panel, alone.add_subplot())
    with warnings.catch_warnings():
        # The report gives each title as text, in the reader's own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        return _png(alone, REPORT_DPI)


def _draw(panel: Panel, axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8.5, color=GREY)
    axes.ticklabel_format(scilimits=(-4, 6))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.label.set_fontsize(9)
        axis.get_offset_text().set_fontsize(8.5)
    panel.draw(axes)


def _png(drawn: Figure, dpi: int) -> bytes:
    buffer = io.BytesIO()
    drawn.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()
