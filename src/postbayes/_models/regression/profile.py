"""A regression with its fixed effects profiled out, as an ordinary regression on demeaned rows.

At the loss's minimiser (β̂, α̂), demean the predictors under the rows' curvatures, which gives x̃. A regression on x̃
with the offset η̂ − x̃ β̂ then has the profile loss, min over α of L(β, α), to third order in β − β̂. For least squares it
is exact (Frisch, Waugh and Lovell). So every update, check and design works on it as on any other.

The K free effects also take up K degrees of freedom of the noise. So a Normal row with the leverage ℓ on the effects
has its predictors and its residual divided by √(1 − ℓ), and its loss multiplied by 1 − ℓ. The residuals then have the
sd σ, and the log loss adds up to (n − K) log σ + RSS / 2σ², which is the likelihood with the effects integrated out.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from postbayes._data.absorbed.demeaning import Demeaning
from postbayes._data.absorbed.leverage import LEAST_FREE, EffectLeverage, free_shares
from postbayes._data.absorbed.links import Partition
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing, plural
from postbayes._models.regression.fitted_effects import FittedEffects
from postbayes._models.regression.panel import (
    Core,
    Estimate,
    Panel,
    complete,
    fit_quasi_likelihood,
    refuse_absorbed_response,
    solve_scaled,
)

FEWEST_ROWS_AN_EFFECT = 5
"""With fewer, the bias that the effects' errors give to the coefficients is too large to correct."""


@dataclass(frozen=True, eq=False)
class Profile:
    """The effects at one loss's minimiser, and the regression that they leave.

    Attributes:
        panel: All the rows.
        is_fitted: Which of them that regression has: all but those counted out when the model was bound.
        core: The rows that the estimate was fitted to, which are fewer still if there are gross errors.
        estimate: On all the rows.
        is_error: Which of all the rows were set aside as gross errors; None if none were looked for.
        loss: The text of the loss that was minimised; None for a quasi-likelihood, which is only a start.
        residual_scale: The robust scale of the residuals, if the loss took its unit from one.
        bias: What is taken off the minimiser's coefficients.
        cuts: About where the gross errors begin, in studentised residuals.
    """

    panel: Panel
    is_fitted: np.ndarray
    core: Core
    estimate: Estimate
    is_error: np.ndarray | None = None
    loss: str | None = None
    residual_scale: float | None = None
    bias: np.ndarray | float = 0.0
    cuts: tuple[float, float] = (-np.inf, np.inf)

    @classmethod
    def of(cls, panel: Panel, response: str) -> Self:
        """The profile of a panel's log loss, or a start for it. `response` is a name for messages.

        Raises:
            DataError: If the effects leave too few rows, or absorb a predictor.
        """
        profile = cls.without(panel, None)
        refuse_absorbed_response(profile.core.panel, profile.core_estimate, response)
        return profile

    @classmethod
    def without(cls, panel: Panel, is_error: np.ndarray | None, is_fitted: np.ndarray | None = None) -> Self:
        """The same for a panel without its gross errors."""
        core = Core.of(panel, is_error)
        estimate = complete(panel, core, fit_quasi_likelihood(core.panel))
        is_fitted = core.is_kept if is_fitted is None else is_fitted
        return cls(panel, is_fitted, core, estimate, is_error, "Log()" if panel.is_unbiased else None)

    def fitted(self, values: np.ndarray) -> np.ndarray:
        """Of values for all the rows, those of the regression's rows."""
        return values if self.is_fitted.all() else values[..., self.is_fitted]

    @cached_property
    def rows(self) -> Panel:
        """The regression's rows."""
        return self.core.panel if self.is_fitted is self.core.is_kept else self.panel.take(self.is_fitted)

    @property
    def core_estimate(self) -> Estimate:
        """The estimate on the core's rows."""
        estimate, is_kept = self.estimate, self.core.is_kept
        if is_kept.all():
            return estimate
        return estimate._replace(eta=estimate.eta[is_kept], within=estimate.within[:, is_kept])

    @property
    def set_aside(self) -> np.ndarray:
        """Which of the regression's rows are gross errors."""
        return np.zeros(self.rows.y.size, dtype=bool) if self.is_error is None else self.fitted(self.is_error)

    @property
    def coefficients(self) -> np.ndarray:
        """The coefficients that minimise the regression's loss."""
        return self.estimate.coefficients - self.bias

    @property
    def rows_an_effect(self) -> float:
        """How many rows, or trials, there are for each free effect. Overdispersed trials count as one row."""
        panel = self.core.panel
        return (panel.frequency if panel.family.extras else panel.observations).sum() / panel.rank

    # The regression's rows.

    @cached_property
    def information(self) -> np.ndarray:
        """Each row's Fisher information in η, times its sampling weight."""
        return self.rows.weights * self.rows.quasi_derivatives(self.fitted(self.estimate.eta))[1]

    @cached_property
    def free(self) -> np.ndarray:
        """Each row's 1 − ℓ. A gross error has what it would if it were put back, or 1 if it would be alone."""
        rows, core, is_error = self.rows, self.core.panel, self.set_aside
        weights = rows.weights if np.ptp(rows.weights) > 1e-9 else None
        free = free_shares(rows.partitions, self.information, rows.frequency * ~is_error, weights)
        is_kept = self.fitted(self.core.is_kept)
        if weights is None:
            free *= (core.frequency.sum() - core.rank) / (rows.frequency * is_kept @ free)
        return np.select([is_kept, is_error & (free > 1e-3), is_error], [free, free, 1.0], LEAST_FREE)

    def columns_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        """The regression's predictors, shaped (rows, columns), and its offset."""
        within, eta = self.fitted(self.estimate.within), self.fitted(self.estimate.eta)
        if self.rows.is_least_squares:
            # This factor gives each residual the sd sigma. That of a gross error was a prediction's.
            stretch = np.where(self.set_aside, self.free, self.fitted(self.core.is_kept)) / np.sqrt(self.free)
            within, eta = within * stretch, self.rows.values - (self.rows.values - eta) * stretch
        elif self.rows.family.counts_successes:
            # The correction of the bias shrinks the coefficients, and so their errors, by about this much.
            within = within / (1 - 1 / self.rows_an_effect)
        return within.T, eta - self.coefficients @ within

    def as_scored(self, row: int, responses: np.ndarray) -> np.ndarray:
        """Other responses for one row, with their distance from its own stretched as its residual is."""
        rows = self.rows
        if not rows.is_least_squares:
            return responses
        moves = rows.family.modelled_value(responses, None) - rows.values[row]
        return rows.family.centre(rows.values[row] + moves / np.sqrt(self.free[row]), rows.link)

    def column_scales(self) -> np.ndarray:
        """The root mean square of each demeaned predictor."""
        within, frequency = self.fitted(self.estimate.within), self.rows.frequency * ~self.set_aside
        return np.sqrt(np.einsum("pn,pn,n->p", within, within, frequency) / frequency.sum())

    def leverage(self) -> EffectLeverage:
        """What the sandwich needs to know of the effects."""
        rows, factor = self.rows, np.ones(self.rows.y.size)
        if rows.is_least_squares:
            factor = self.free
        elif not rows.is_unbiased:  # The curvature overstates the information by about this share.
            factor *= 1 - 1 / self.rows_an_effect
        information = self.information * self.fitted(self.core.is_kept)
        roots = self.fitted(self.estimate.within) * np.sqrt(information)
        inverse = solve_scaled(roots * rows.frequency @ roots.T, np.eye(len(roots)))
        directions = inverse / (np.sqrt(np.abs(np.diag(inverse)))[:, None] + 1e-300) @ roots
        return EffectLeverage(self.free, factor, information, tuple(rows.partitions), directions)

    # What is kept of the effects, and said of them.

    def fitted_effects(self) -> FittedEffects:
        """The effects, for prediction."""
        panel, estimate = self.panel, self.estimate
        gradient, information = panel.quasi_derivatives(estimate.eta)
        squares, counts = gradient**2 / information, panel.counts * self.core.is_kept
        dispersion = counts @ squares / (self.fitted(counts) @ self.free)
        if panel.family.is_discrete:
            dispersion = max(dispersion, 1.0)
        if self.is_error is not None:
            # A gross error counts as a row whose noise is as large as its residual.
            information = information / np.maximum(self.is_error * squares / (dispersion + 1e-300), 1)

        # A level's effect is a weighted mean, whose variance is φ Σ w² h / (Σ w h)².
        totals = panel.levels.totals(panel.counts * information)
        variances = dispersion * panel.levels.totals(panel.counts * panel.weights * information) / totals**2
        loadings = estimate.loadings.copy()
        loadings[:, panel.levels.spans[0]] += panel.centre[:, None]
        at_zero = estimate.effects + estimate.coefficients @ estimate.loadings
        if panel.link == "log":  # These are the moments of a lognormal that has the fitted mean.
            variances = np.log1p(variances)
            at_zero = at_zero - variances / 2
        elif panel.link != "identity":
            variances = np.minimum(variances, np.pi**2)  # That is the variance under Jeffreys' prior.
        sigma = float(np.sqrt(dispersion)) if panel.is_least_squares else None
        return FittedEffects(at_zero, loadings, np.sqrt(variances), sigma)

    def report(self, record: Record) -> None:
        """Say what was absorbed, and which rows were counted out."""
        core, family = self.core.panel, self.panel.family
        counts = {
            name: Partition(1, codes).size
            for name, codes in zip(core.factors, core.levels.codes, strict=True)
        }
        record.choose(absorbed=counts, free_effects=core.rank)
        named = ", ".join(f"{name} ({plural(count, 'level')})" for name, count in counts.items())
        record.note(
            f"Absorbed the fixed effects of {named}. They are kept for prediction, where their own uncertainty rests "
            "on the model."
        )
        singletons, left_out = self.core.singletons, int(np.count_nonzero(~self.is_fitted))
        bound = "all successes or all failures" if family.counts_successes else "all 0"
        reasons = {
            "alone in a level": singletons,
            f"in levels whose responses are {bound}": left_out - singletons,
        }
        record.choose(rows_counted_out=left_out)
        if left_out:
            parts = " and ".join(f"{plural(count, 'row')} {why}" for why, count in reasons.items() if count)
            record.note(f"Counted out {parts}. The effects fit such rows exactly, so they say nothing else.")

    def refuse_few_rows(self, fitted: str, advice: str) -> None:
        """Refuse a fit whose coefficients would be biased. `fitted` names it in the message."""
        if self.rows_an_effect < FEWEST_ROWS_AN_EFFECT:
            raise ModelError(
                f"The fixed effects of {listing(self.panel.factors)} have {self.rows_an_effect:.1f} informative rows "
                f"each, and with fewer than {FEWEST_ROWS_AN_EFFECT} their errors bias the coefficients of {fitted} "
                f"(the incidental-parameter problem). {advice}"
            )

    def why_rows_show(self) -> str | None:
        """How the effects would give single rows away, as a clause; None if they do not."""
        panel, core = self.panel, self.core.panel
        copies = panel.frequency * self.core.is_believed
        for name, codes in zip(panel.factors, panel.levels.codes, strict=True):
            if (np.bincount(codes, copies) == 1).any() or (np.bincount(codes, panel.frequency) == 1).any():
                return f'some levels of "{name}" have only one row that is believed, and their effects describe it'
        # The effects and the coefficients fit such a row exactly, whatever its response.
        noise = np.random.default_rng(0).standard_normal(core.y.size)
        effects = Demeaning(core.levels, core.counts).effects([*core.x, noise])
        *within, left = np.vstack([core.x, noise]) - core.levels.sum_of(effects)
        x = np.reshape(within, core.x.shape)
        left = left - solve_scaled(x * core.counts @ x.T, x * core.counts @ left) @ x
        is_exact = (np.abs(left) < 1e-9) & (core.frequency == 1)
        return "the fixed effects and the coefficients fit some rows exactly" if is_exact.any() else None
