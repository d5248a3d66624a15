"""What `Posterior.plot` and `Comparison.plot` do."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from postbayes._errors import ModelError, listing
from postbayes._report import curves, fits, parameters
from postbayes._report.panels import INSTALL, Plot, has_matplotlib
from postbayes._results.posterior import Posterior
from postbayes._validation import choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = {
    "marginals": (parameters.marginals, {"names"}),
    "fit": (fits.fit, {"x"}),
    "rate": (curves.search, set()),
    "influence": (lambda posterior, **given: curves.influence({"": posterior}, **given), {"names", "values"}),
    "traces": (parameters.traces, {"names"}),
}


def of_posterior(posterior: Posterior, kind: str, **options: Any) -> "Figure":
    """One kind of plot. Options that are None were not given."""
    _require_matplotlib()
    choice("plot", kind, _KINDS)
    make, takes = _KINDS[kind]
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - takes:
        takers = [other for other, (_, names) in _KINDS.items() if name in names]
        raise ModelError(f'{name} does not apply to the plot "{kind}", only to {listing(takers)}.')
    return drawn(make(posterior, **given))


def of_comparison(posteriors: Mapping[str, Posterior], names: parameters.Names) -> "Figure":
    """The forest plot."""
    _require_matplotlib()
    return drawn(parameters.forest(posteriors, names))


def _require_matplotlib() -> None:
    if not has_matplotlib():
        raise ImportError(f"Plots need matplotlib. {INSTALL}", name="matplotlib")


def drawn(plot: Plot) -> "Figure":
    """The plot as a figure."""
    _require_matplotlib()
    from postbayes._report.figures import figure

    return figure(plot)
