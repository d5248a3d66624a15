"""The report's plots."""

import base64
from collections.abc import Callable, Mapping

from postbayes._errors import Error
from postbayes._posterior.posterior import Posterior
from postbayes._report import curves, fits, parameters
from postbayes._report.markup import Html, folded, joined, muted, tag
from postbayes._report.panels import INSTALL, Plot, has_matplotlib


def plots(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """The parameters, the fits, any searches, and the traces."""
    if not has_matplotlib():
        return [muted(f"The plots are left out, as matplotlib was not installed. {INSTALL}")]
    first, *others = posteriors.values()
    overview = parameters.forest(posteriors) if others else parameters.marginals(first)
    parts = [
        tag("h3", "Parameters"),
        _grid({"": overview}),
        tag("h3", "The fit"),
        _each(posteriors, fits.fit),
    ]
    searched = {name: each for name, each in posteriors.items() if each._info.keys() & set(curves.SEARCHES)}
    if searched:
        parts += [tag("h3", "How the rate or power was chosen"), _each(searched, curves.search)]
    if not others:
        parts.append(folded("Traces of the sampler", _grid({"": parameters.traces(first)})))
    return parts


def _each(posteriors: Mapping[str, Posterior], make: Callable[[Posterior], Plot]) -> Html:
    """One kind of plot for every posterior that can have it, and the reason for any that cannot."""
    made, reasons = {}, []
    for name, posterior in posteriors.items():
        prefix = f"{name}: " * (len(posteriors) > 1)
        try:
            made[prefix] = make(posterior)
        except Error as error:
            reasons.append(muted(f"{prefix}Left out. {error}"))
    return joined([_grid(made), *reasons])


def _grid(plots: Mapping[str, Plot]) -> Html:
    from postbayes._report.figures import image

    figures = []
    for prefix, plot in plots.items():
        for panel in plot.panels:
            source = "data:image/png;base64," + base64.b64encode(image(panel, plot.size)).decode()
            picture = tag("img", src=source, alt=f"Plot of {prefix}{panel.title}")
            figures.append(tag("figure", tag("figcaption", prefix, panel.title), picture))
    captions = dict.fromkeys(plot.caption for plot in plots.values())
    is_large = any(plot.size[0] > 4 for plot in plots.values())
    return joined([*map(muted, captions), tag("div.panels" + ".large" * is_large, *figures)])
