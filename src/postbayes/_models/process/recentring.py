"""The robust conjugate process: ordinary regression on shifted targets, with a noise variance for each row.

A row at r = y − centre has the weight 1 / (1 + r²/c²). The paper centres on the prior mean, which discounts
real signal and believes outliers near that mean. Here each row's centre and c come from its prediction by the
other rows, and the two steps are repeated until they agree.
"""

from dataclasses import dataclass

import numpy as np

from postbayes._engines.runtime.progress import Tick
from postbayes._models.process.curve import Curve, Moments
from postbayes._models.process.forms import Form

WIDTH = 3.0
"""c, in sds of a row's prediction by the others."""

CUT = 4.0
"""Rows beyond this many sds end with weight 0. Left alone each would pull by about c²/r, which on one side of
the curve is a bias that does not shrink with more rows, while the bands do."""

_SWEEPS = 12
_SETTLED = 0.05


@dataclass(frozen=True)
class Weighed:
    """A posterior, and how it regards each row.

    Attributes:
        curve: The posterior.
        at_sites: Its moments.
        weights: The factor on each row's precision.
        centre: The mean of the function at each row, with one copy of that row left out.
        variance: Its variance.
        residuals: Each row's distance from its centre, in sds of a new response.
        moved: The most that the last sweep moved a centre, in sds of the function.
    """

    curve: Curve
    at_sites: Moments
    weights: np.ndarray
    centre: np.ndarray
    variance: np.ndarray
    residuals: np.ndarray
    moved: float

    @property
    def log_scores(self) -> np.ndarray:
        """Each row's leave-one-out log predictive density, at these weights and hyperparameters."""
        return -(self.residuals**2 + np.log(2 * np.pi * (self.variance + self.curve.kernel.noise))) / 2


def ordinary(form: Form, rate: float = 1.0) -> Weighed:
    """Every row believed, with its likelihood raised to the power `rate`."""
    return _weighed(form, np.ones(len(form.rows.y)), form.rows.y, rate, None)


def centred(form: Form, centre: np.ndarray, c: np.ndarray, cut: float = np.inf) -> Weighed:
    """The robust conjugate posterior for given centres. Rows beyond `cut` times c are left out."""
    distance = (form.rows.y - centre) / c
    weights = (np.abs(distance) <= cut) / (1 + distance**2)
    return _weighed(form, weights, form.rows.y + 2 * form.kernel.noise * weights * distance / c, 1.0, centre)


def swept(
    form: Form, last: Weighed | None, cut: float = np.inf, sweeps: int = _SWEEPS, tick: Tick | None = None
) -> Weighed:
    """Recentre until nothing moves, from an earlier answer or else from the prior."""
    count = len(form.rows.y)
    centre, variance = (
        (last.centre, last.variance) if last else (np.zeros(count), np.full(count, form.kernel.variance))
    )
    for sweep in range(sweeps):
        last = centred(form, centre, WIDTH * np.sqrt(variance + form.kernel.noise), cut / WIDTH)
        if last.moved < _SETTLED:
            break
        step = 1.0 if sweep < 4 else 0.5  # Two rows that contradict each other would otherwise take turns.
        centre, variance = (
            centre + step * (last.centre - centre),
            variance + step * (last.variance - variance),
        )
        if tick:
            tick((sweep + 1) / sweeps)
    assert last is not None
    return last


def robust(form: Form, tick: Tick | None = None) -> Weighed:
    """The smooth weights first, under which a misjudged row can win back its place, and then the cut."""
    return swept(form, swept(form, None, tick=tick), CUT, tick=tick)


def _weighed(
    form: Form, weights: np.ndarray, targets: np.ndarray, rate: float, before: np.ndarray | None
) -> Weighed:
    rows, noise = form.rows, form.kernel.noise
    precision = rate * weights / noise
    curve = form.given(rows.by_site(precision), rows.by_site(precision * targets))
    at_sites = form.at_sites(curve)
    mean, resolved, unresolved = (each[rows.site] for each in at_sites)
    others = np.maximum(1 - resolved * precision, 1e-12)  # The other rows' share of what is known here.
    centre = (mean - resolved * precision * targets) / others
    variance = unresolved + resolved / others
    moved = 0.0 if before is None else np.max(np.abs(centre - before) / np.sqrt(variance + 1e-6 * noise))
    residuals = (rows.y - centre) / np.sqrt(variance + noise)
    return Weighed(curve, at_sites, weights, centre, variance, residuals, float(moved))
