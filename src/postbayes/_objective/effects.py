"""Fit a regression's fixed effects under the loss that an update minimises.

Binding a model fits them by quasi-likelihood, which is the log loss for Normal and Poisson rows. Any other loss or
family is minimised here, by each row's derivatives in its linear predictor.

Those other fits have the incidental-parameter bias of Neyman and Scott (1948), of the order of one over the rows in a
level. Its first term is taken off, as by Hahn and Newey (2004) and Fernández-Val and Weidner (2016), and levels that
are too small for that are refused. A loss on Normal rows has none if the noise is symmetric.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._data import scales
from postbayes._data.formulas import Known
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError, listing
from postbayes._models.problem import Problem
from postbayes._models.regression import absorbing
from postbayes._models.regression.families.links import PROBABILITY_LINKS
from postbayes._models.regression.linear import Constrained, Linear
from postbayes._models.regression.panel import Estimate, Panel, complete, minimise, solve_scaled
from postbayes._models.regression.partitions import Block
from postbayes._models.regression.profile import FEWEST_ROWS_AN_EFFECT, Profile
from postbayes._models.regression.stand_ins import padded_length
from postbayes._objective.blocks import BlockLoss
from postbayes._objective.robust import levels
from postbayes.losses._base import Loss

_ROWS_A_BLOCK = 8192
_MAX_ROUNDS = 40
_TOLERANCE = 1e-7
"""The pull that is left on the effects moves the coefficients only to second order, so this may be loose."""

_LEAST_CURVATURE = 0.01
"""A row's curvature is kept above this share of what the family would give it."""

_MAX_BIAS = 0.5
"""A bias of so many standard errors leaves a 95% interval covering 92%."""

_FEWEST_DUMMIES = 10


def takes_loss(loss: Loss) -> bool:
    """Whether fixed effects can be fitted under this loss, as far as is known without the rows."""
    return loss.smooth and loss._is_sum and not (loss._reads_parameters or loss._power_rule)


def fit_effects(problem: Problem, loss: Loss, record: Record, *, is_robust: bool = False) -> Problem:
    """The problem with its fixed effects at this loss's minimiser, and if `is_robust` without its gross errors.

    A problem that has no fixed effects, or has them so already, is returned as it is.
    """
    profile = problem.profile
    if profile is None:
        return problem
    if not takes_loss(loss):
        raise _refusal(loss)
    assert problem.origin.anchors is not None
    held = problem.origin.anchors["effects"]
    if profile.loss != repr(loss):
        absorbing.refuse_biased(profile, by_likelihood=loss._is_log_loss)

    if is_robust or held["are_robust"]:
        profile = levels.without_errors(profile)
    is_least_squares = profile.panel.is_least_squares and loss._fits_mean and loss._is_built_in
    if profile.loss != repr(loss) and not is_least_squares:
        profile = _minimise(problem, profile, loss, held["residual_scale"], record)
    return problem if profile is problem.profile else problem.with_profile(profile, record)


def _refusal(loss: Loss) -> ModelError:
    advice = (
        "Use Calibrated(), Robust() or losses.Huber(), or write the effects as predictors, as in factor(g)."
    )
    if loss._power_rule:
        return ModelError(
            f"With fixed effects, {loss!r} cannot choose its power. Give a number, such as 0.25."
        )
    return ModelError(
        f"Fixed effects need a smooth loss of each row's distribution, which {loss!r} is not. {advice}"
    )


@dataclass(frozen=True)
class _RowLoss:
    """A loss on a panel's rows, as a function of their linear predictors.

    Attributes:
        stretch: For Normal rows, the factor on each residual that `profile` describes; otherwise None.
        scale: That of the Pearson residuals.
        extras: The coordinates of the family's own parameters.
    """

    panel: Panel
    loss: BlockLoss
    stretch: np.ndarray | None
    scale: float
    extras: np.ndarray

    def expand(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's gradient and Hessian, in its linear predictor and then in the extras."""
        panel, count = self.panel, eta.size
        if self.stretch is not None:
            eta = panel.values - (panel.values - eta) * self.stretch
        whole = Block(np.ones((1, count)), panel.y, eta, Known(trials=panel.trials), np.ones(count))
        blocks = whole.cut(min(padded_length(count), _ROWS_A_BLOCK))
        by_block = [_expand(self.loss, block, self.extras) for block in blocks]
        gradients, hessians = (
            np.concatenate(parts, axis=-1)[..., :count] for parts in zip(*by_block, strict=True)
        )
        if self.stretch is None:
            return gradients, hessians
        factors = np.vstack([np.ones(count), np.tile(1 / self.stretch, (self.extras.size, 1))])
        return gradients * factors / self.stretch, hessians * factors * factors[:, None]

    def derivatives(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's gradient and curvature in its linear predictor."""
        gradients, hessians = self.expand(eta)
        return gradients[0], hessians[0, 0]

    def safe_derivatives(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same with a curvature under which no row pulls further than to its response, or than one noise scale."""
        gradient, curvature = self.derivatives(eta)
        quasi_gradient, information = self.panel.quasi_derivatives(eta)
        reach = np.maximum(np.abs(quasi_gradient) / information, self.scale / np.sqrt(information))
        if self.panel.link != "identity":
            reach = np.minimum(reach, 1)
        return gradient, np.maximum(self.positive(curvature, eta), np.abs(gradient) / reach)

    def positive(self, curvature: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """The curvatures, kept above 0."""
        information = self.panel.quasi_derivatives(eta)[1]
        typical = np.mean(np.abs(curvature) / information) + 1e-150
        return np.maximum(curvature, _LEAST_CURVATURE * typical * information)

    def with_better_extras(self, eta: np.ndarray) -> tuple[Self, bool]:
        """The loss after one bounded Newton step of each extra, and whether that step was too slight to matter."""
        gradients, hessians = self.expand(eta)
        gradient = gradients[1:] @ self.panel.counts
        curvature = np.diag(hessians[1:, 1:] @ self.panel.counts)
        step = -gradient / np.maximum(curvature, 2 * np.abs(gradient) + 1e-300)
        is_slight = (np.abs(step) < 1e-3) | (np.abs(step * gradient) < 1e-3)
        return replace(self, extras=self.extras + step), bool(is_slight.all())


@compiled
def _expand(loss: BlockLoss, block: Block, extras: Array) -> tuple[Array, Array]:
    return loss.expand(block, jnp.append(0.0, extras))[1:]


def _minimise(problem: Problem, profile: Profile, loss: Loss, unit: float | None, record: Record) -> Profile:
    """The profile at the loss's minimiser. `unit` is the residual scale of an earlier fit, if that is to be kept."""
    panel, family = profile.core.panel, profile.panel.family
    free = profile.free[profile.fitted(profile.core.is_kept)]
    estimate, scale, _ = levels.RobustFit.of(profile)
    if family.counts_successes or (loss._fits_mean and not family.has_heavy_tails):
        estimate = profile.core_estimate
    if unit is None and not family.is_discrete:
        residuals = (panel.y - family.centre(estimate.eta, panel.link)) / np.sqrt(free)
        unit = scales.NORMAL_MAD * scales.median(np.abs(residuals), panel.frequency)

    site_losses = loss._bind(problem, lambda: (None if unit is None else np.array(unit),)).site_losses
    if not site_losses:
        raise _refusal(loss)
    defaults = family.defaults(scale, ())
    extras = {name: Constrained(extra.prior, float(np.log(extra.start))) for name, extra in defaults.items()}
    block_loss = BlockLoss(family.name, panel.link, extras, site_losses[0], 1.0, None)
    stretch = free**-0.5 if panel.is_least_squares else None
    rows = _RowLoss(panel, block_loss, stretch, scale, np.zeros(len(extras)))

    for _ in range(_MAX_ROUNDS):
        estimate = minimise(panel, estimate, rows.safe_derivatives, _TOLERANCE)
        rows, is_settled = rows.with_better_extras(estimate.eta)
        if is_settled:
            break
    if loss.bounded and family.extras == ("sigma",) and rows.extras[0] < -1:
        raise FitError(
            f"{loss!r} shrinks the noise around a few rows of each level of {listing(panel.factors)}, since the "
            "levels are small. Use Robust(), or a smaller power."
        )
    curvature = rows.positive(rows.derivatives(estimate.eta)[1], estimate.eta)
    estimate = estimate.regress(panel, estimate.eta, curvature)

    bias = 0.0
    if not panel.is_least_squares:
        bias = _correct_bias(rows, estimate, curvature, free, 1 / profile.rows_an_effect, record)
    estimate = complete(profile.panel, profile.core, estimate)
    return replace(profile, estimate=estimate, loss=repr(loss), residual_scale=unit, bias=bias)


def _correct_bias(
    rows: _RowLoss, estimate: Estimate, curvature: np.ndarray, free: np.ndarray, share: float, record: Record
) -> np.ndarray:
    """The bias to take off the coefficients. What the rest of it would mislead about gets no interval.

    `share` is the number of effects over that of the rows. In simulated logits, what is left is up to about 0.4 times
    that share of what was taken off. That is assumed of any correction, or else of the coefficient.
    """
    panel, x, loss = rows.panel, estimate.within, rows.loss.loss
    influence = solve_scaled(x * (panel.counts * curvature) @ x.T, x)
    squares = panel.counts * panel.weights * rows.derivatives(estimate.eta)[0] ** 2
    bias, doubt = np.zeros(len(x)), estimate.coefficients
    # Another loss, such as Huber's, may have no third derivative.
    if loss._scores_density or loss._fits_mean:
        bias = doubt = -influence @ (panel.counts * _mean_scores(rows, estimate.eta, curvature, squares))
        record.note(
            "The coefficients are corrected for the bias that the errors of the fixed effects give them."
        )

    reason = "the fixed effects have so few rows each that their errors bias it"
    errors = np.sqrt(influence**2 @ (squares / free))
    record.withhold(np.array(panel.names)[0.4 * share * np.abs(doubt) > _MAX_BIAS * errors], reason)
    # The noise's variance is too small by that share.
    if share * np.sqrt(panel.frequency.sum() / 2) > _MAX_BIAS:
        record.withhold(panel.family.extras, reason)
    return bias


def _mean_scores(rows: _RowLoss, eta: np.ndarray, curvature: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """What the errors of the effects add to each row's gradient, on average.

    With g, h and h′ a row's first three derivatives and W its level's total h, an effect has the error −Σ g / W, whose
    variance is v = Σ g² / W². So the gradient gains h′ v / 2 − h g / W.
    """
    panel, (gradient, second) = rows.panel, rows.derivatives(eta)
    step = 0.3 * np.minimum(rows.scale / np.sqrt(panel.quasi_derivatives(eta)[1]), 1)
    third = (rows.derivatives(eta + step)[1] - rows.derivatives(eta - step)[1]) / (2 * step)
    gains = np.zeros(eta.size)
    for sign, codes in panel.partitions:
        totals = np.bincount(codes, panel.counts * curvature)[codes]
        variance = np.bincount(codes, squares)[codes] / totals**2
        gains += sign * (third * variance / 2 - panel.weights * second * gradient / totals)
    return gains


def check_dummies(problem: Problem, draws: dict[str, np.ndarray], record: Record) -> None:
    """Give no interval for a coefficient of log odds that the dummies of many small levels bias.

    Such a coefficient is too large by about the share that those levels are of the rows (Hahn and Newey 2004).
    """
    linear, regression = Linear.of(problem.model), problem.regression
    if linear is None or regression is None or regression.link not in (*PROBABILITY_LINKS, "softmax"):
        return
    names = regression.design.names
    factors = {
        factor: [name for name in names if name.startswith(f"{factor}[")] for factor in problem.data.groupings
    }
    factors = {factor: dummies for factor, dummies in factors.items() if len(dummies) >= _FEWEST_DUMMIES}
    if not (factors and problem.likelihood.may_separate) or problem.partitions:
        return
    dummies = {name for own in factors.values() for name in own}
    trials = linear.known.trials
    count = problem.count if trials is None else problem.frequency @ np.asarray(trials)
    share = len(dummies) / count
    biased = [
        name
        for name in names
        if name not in dummies
        and (share * np.abs(draws[name].mean(axis=0)) > _MAX_BIAS * draws[name].std(axis=0)).any()
    ]
    if biased:
        reason = f"the dummies of {listing(factors)} have only {1 / share:.1f} rows each"
        record.withhold(biased, f"{reason}, and their errors bias it")
        record.warn(
            f"{listing(biased, 4)} may be too large by {share:.0%} or more, since {reason} (the incidental-parameter "
            "problem). Use a group term, (1|g), or absorb them as in y ~ x | g, which corrects the bias if the levels "
            f"have {FEWEST_ROWS_AN_EFFECT} rows or more."
        )
