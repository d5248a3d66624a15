"""The report's plots."""

import base64
from collections.abc import Callable, Mapping

from postbayes._errors import Error
from postbayes._report import curves, fits, parameters, wording
from postbayes._report.markup import Html, folded, joined, muted, tag
from postbayes._report.panels import INSTALL, Plot, has_matplotlib
from postbayes._results.posterior import Posterior

_MOST_CURVES = 3
_MOST_ROWS_FOR_CURVES = 2000


def plots(posteriors: Mapping[str, Posterior]) -> list[Html]:
    """The parameters, the fits, any searches, the influence of a row, and the traces."""
    if not has_matplotlib():
        return [muted(f"The plots are left out, as matplotlib was not installed. {INSTALL}")]
    first, *others = posteriors.values()
    overview = parameters.forest(posteriors) if others else parameters.marginals(first)
    parts, has_rows = (
        [tag("h3", "Parameters"), _grid({"": overview})],
        first._result.rows.are_available or not first._result.has_parameters,
    )
    reason = wording.why_no_rows(first._result.rows.are_partitioned)
    left_out = muted(f"The fit and the influence of a row are left out, as {reason}.")
    parts += [tag("h3", "The fit"), _each(posteriors, fits.fit) if has_rows else left_out]
    searched = {
        name: each for name, each in posteriors.items() if each._result.info.keys() & set(curves.SEARCHES)
    }
    if searched:
        parts += [tag("h3", "How the rate or power was chosen"), _each(searched, curves.search)]
    if has_rows and first._result.regression is not None:
        parts += [tag("h3", "The influence of one row"), _influence(posteriors)]
    if not others and "r_hat" in first._result.diagnostics:
        parts.append(folded("Traces of the sampler", _grid({"": parameters.traces(first)})))
    return parts


def _influence(posteriors: Mapping[str, Posterior]) -> Html:
    first = next(iter(posteriors.values()))
    if len(first.weights) > _MOST_ROWS_FOR_CURVES:
        return muted(
            f'Left out, as it is slow beyond {_MOST_ROWS_FOR_CURVES:,} rows. plot("influence") draws it.'
        )
    names = list(parameters.scalars(first))
    try:
        return _grid({"": curves.influence(posteriors, names[:_MOST_CURVES])})
    except Error as error:
        return muted(f"Left out. {error}")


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
