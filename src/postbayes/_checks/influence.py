"""How far one observation can move a posterior, found by reweighting its draws."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._checks.ordinary import draws_of_objective
from postbayes._data.formulas.known import EXACT, INTERVAL
from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.target import log_densities
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.mixed.model import Mixed
from postbayes._models.problem import Problem
from postbayes._models.regression import dummies
from postbayes._models.regression.linear import Linear
from postbayes._objective.leave_out import centres, thin_draws
from postbayes._objective.mixed.screening import would_keep
from postbayes._objective.objective import Objective
from postbayes._objective.simulation.emulator import underlying_score
from postbayes._objective.simulation.runs import Simulations
from postbayes._objective.values import flatten_values, named_values
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result
from postbayes._updates.base import Fitted
from postbayes.losses._base import Scorer, by_row
from postbayes.losses._simulated import fresh_keys
from postbayes.losses._sites import unnormalised_log_density

_VALUES_AT_ONCE = 16
_SIMULATIONS = 64
_GAUSSIAN_PAIRS = 2048


def influence(posterior: Posterior, values: ArrayLike, *, row: Hashable | None = None) -> pd.DataFrame:
    r"""How each posterior mean moves as one observation takes each value.

    An entry is the change, to first order and in the parameter's own units, when one of the $n$ observations
    is replaced by one at $z$: $-\lambda\, Cov(\theta, \ell(z, \theta) - \bar\ell(\theta))$, with $\bar\ell$
    the mean loss. Multiply by $n$ for the influence function, the slope in the *share* of the data that moves
    to $z$. The prior, the loss's unit and the calibrated widths are held fixed. A curve that keeps rising
    means that one bad row can move the answer far. Beyond a posterior sd or so it is only a rough guide. The
    observation has the sampling weight of its `row`, and its censoring: the value of a censored row is its bound.

    Args:
        posterior: A fit that has its rows.
        values: Values of the response, on the scale of the formula's left side; categories by their number.
        row: The label of the row whose predictors the observation has. By default it is a typical row: the
            one whose fitted value has the median uncertainty. `.attrs["row"]` of the result names it.

    Returns:
        A row for each value, and a column for each scalar of `posterior.summary()`.

    Examples:
        >>> import postbayes as pb
        >>> robust = pb.fit("y ~ 1", {"y": range(30)}, pb.Robust(), seed=1)
        >>> curve = pb.influence(robust, [25, 1000])["Intercept"]
        >>> bool(abs(curve[1000]) < curve[25] / 5)
        True
    """
    if not isinstance(posterior, Posterior):
        raise ModelError(f"influence takes the Posterior that fit returns, not {type(posterior).__name__}.")
    result = posterior._result
    fitted = result.rows.fitted("influence")
    problem = fitted.task.problem
    if problem.is_partial:
        raise ModelError(
            'influence varies one response, and under family "cox" a time counts only by its place among the others. '
            "check names the rows that rule the fit."
        )
    if fitted.task.loss._reads_parameters:
        raise ModelError(
            f"influence cannot change an observation inside {fitted.task.loss!r}, which reads the data "
            "itself. Fit again with the value changed."
        )
    with float64():
        named_draws = draws_of_objective(fitted, result.draws)
        if not fitted.is_gibbs:
            fitted = _gaussian_at_minimiser(fitted, result)
            named_draws = named_values(problem, fitted.theta)
        spreads, site_of_row, examples = _describe_rows(problem.model, thin_draws(fitted.theta, 64))
        position = _typical_row(problem, spreads) if row is None else _find_row(problem, row)
        _refuse_interval(problem, position)
        site = int(site_of_row[position])
        points = _checked_values(values, examples[site].shape)
        scored = points if problem.profile is None else problem.profile.as_scored(position, points)
        losses = _losses_at_values(fitted, site, position - int(np.argmax(site_of_row == site)), scored)
        is_kept = np.ones(len(points), dtype=bool)
        if fitted.band is not None:  # A value outside the band would be set aside, and so has no pull.
            models = [replace(problem.model, function=_Observing(problem.model.function, z)) for z in scored]
            is_kept = np.array([not fitted.band.errors(model)[position] for model in models])
        elif fitted.outliers is not None:
            is_kept = would_keep(Mixed.of(problem), position, scored)
        # Replacing a row tilts the posterior by exp(−tilt), which moves a mean by −Cov(θ, tilt).
        tilts = fitted.objective.rate * (
            problem.scale[position] * losses * is_kept - _mean_loss(fitted)[:, None]
        )

    names, draws = flatten_values(named_draws, result.labels)
    tilts = _let_centre_follow(fitted, tilts - tilts.mean(axis=0))
    shifts = -tilts.T @ (draws - draws.mean(axis=0)) / len(draws)
    flat = points.reshape(len(points), -1)
    index = pd.Index(points, name="value") if points.ndim == 1 else pd.MultiIndex.from_arrays(list(flat.T))
    table = pd.DataFrame(shifts, index, pd.Index(names))
    design = problem.regression and problem.regression.design
    if design and problem.profile and dummies.has_dummies(design):  # Their draws do not follow the loss.
        moves = table[list(design.names)].to_numpy()
        derived = dummies.influence(design, problem.profile, position, points, is_kept, moves)
        table[derived.columns] = derived.to_numpy()
    if design:
        table = table.drop(columns=list(design.smooth_coefficients))
    table.attrs["row"] = problem.index[[position]].tolist()[0]
    return table


def _gaussian_at_minimiser(fitted: Fitted, result: Result) -> Fitted:
    """Replace a bootstrap's draws by a narrow Gaussian, which reweighting moves just as the loss's minimiser moves."""
    task, update, mode = fitted.task, result.source.update, None
    objective = task.objective.replace(with_prior=0.0)
    if update is not None and update._minimises_loss_alone and task.loss.smooth and fitted.mode is not None:
        mode = task.find_mode(objective, fitted.mode)
    if mode is None or not mode.is_maximum:
        raise ModelError(
            f"influence reweights the draws, and those of {result.info['update']} follow no density. "
            "It takes Bayes, Power, Gibbs, Robust, and the plain Bootstrap of a smooth loss with one minimum."
        )
    # Orthogonal columns in antithetic pairs have exactly the mean and the covariance of a standard Normal.
    normal = np.random.default_rng(0).standard_normal((_GAUSSIAN_PAIRS, mode.theta.size))
    noise = np.linalg.qr(normal)[0] * math.sqrt(_GAUSSIAN_PAIRS)
    rate = 4 * mode.theta.size / np.mean(mode.distance(fitted.theta) ** 2)  # Half of the bootstrap's width.
    theta = mode.theta + np.vstack([noise, -noise]) @ mode.root.T / math.sqrt(rate)
    return replace(fitted, objective=objective.replace(rate=float(rate)), theta=theta)


def _mean_loss(fitted: Fitted) -> np.ndarray:
    """The mean loss of the rows under each draw."""
    loss_only = fitted.objective.replace(with_prior=0.0, rate=1.0, fence=fitted.task.objective.fence)
    return -log_densities(loss_only, fitted.theta) / fitted.task.problem.count


def _let_centre_follow(fitted: Fitted, tilts: np.ndarray) -> np.ndarray:
    """Change the tilts so that the sandwich's centre follows the loss's minimiser, as it would in a new fit.

    With the centre held, a tilt of gradient b would move the posterior by C⁻¹ times the minimiser's move. One of
    gradient Cᵀb moves it by just as much as the minimiser.
    """
    adjustment, theta = fitted.objective.adjustment, fitted.theta - fitted.theta.mean(axis=0)
    if adjustment is None:
        return tilts
    gradients = np.linalg.lstsq(theta, tilts)[0]
    return tilts + theta @ (adjustment.matrix.T - np.eye(theta.shape[1])) @ gradients


# The row, and the values that it takes.


@compiled
def _describe_rows(model: CompiledModel, theta: Array) -> tuple[Array, Array, list[Array]]:
    """The sd of each row's centre, the site of each row, and for each site an array like one observation."""
    sites = model(theta[0]).sites
    spreads = jax.vmap(lambda point: centres(model(point).sites))(theta).std(axis=0)
    site_of_row = by_row(sites, list(jnp.arange(len(sites))))
    return spreads, site_of_row, [jnp.zeros(site.distribution.event_shape) for site in sites]


def _typical_row(problem: Problem, spreads: np.ndarray) -> int:
    """The position of the row whose spread is the median, counting copies. It is not censored if any row is not."""
    is_exact = problem.units.present & (_censoring(problem) == EXACT)
    present = np.flatnonzero(is_exact if is_exact.any() else problem.units.present)
    order = present[np.argsort(spreads[present], kind="stable")]
    cumulative = np.cumsum(problem.frequency[order])
    return int(order[np.searchsorted(cumulative, cumulative[-1] / 2)])


def _censoring(problem: Problem) -> np.ndarray:
    linear = Linear.of(problem.model)
    if linear is None or linear.known.censoring is None:
        return np.full(len(problem.index), EXACT)
    return np.asarray(linear.known.censoring)


def _refuse_interval(problem: Problem, position: int) -> None:
    if _censoring(problem)[position] == INTERVAL:
        raise ModelError(
            f"influence changes one value of a row, and row {problem.index[position]} has the two ends of an interval. "
            "Fit again with the ends changed."
        )


def _find_row(problem: Problem, row: Hashable) -> int:
    present = np.flatnonzero(problem.units.present)
    labels = problem.index[present]
    matches = present[[bool(label == row) for label in labels]]
    if len(matches) != 1:
        raise DataError(
            f"row must be the label of one fitted row, but {len(matches)} have the label {row!r}. "
            f"The labels are {listing(labels, 4)}."
        )
    return int(matches[0])


def _checked_values(values: Any, event_shape: tuple[int, ...]) -> np.ndarray:
    wanted = f"a list of finite arrays of shape {event_shape}" if event_shape else "a list of finite numbers"
    try:
        points = np.array(values, dtype=float, ndmin=1 + len(event_shape))
    except (TypeError, ValueError) as error:
        raise DataError(f"values must be {wanted}: {error}.") from None
    if not points.size or points.shape[1:] != event_shape or not np.isfinite(points).all():
        raise DataError(f"values must be {wanted}, not {np.array2string(points, threshold=6)}.")
    return points


def _refuse_impossible(points: np.ndarray, is_possible: np.ndarray) -> None:
    if not is_possible.all():
        raise DataError(
            f"The model cannot give the values {listing(points[~is_possible], 5)}. Choose values within the range "
            "of the response's distribution."
        )


# The row's loss at each value.


def _losses_at_values(fitted: Fitted, site: int, position: int, points: np.ndarray) -> np.ndarray:
    """The loss of the row at this position within a site, shaped (draws, values)."""
    problem, objective, row = fitted.task.problem, fitted.objective, np.int64(position)
    model, scorer, theta = objective.model, objective.scorer, objective.adjust(fitted.theta)
    if fitted.task.loss.predictive and problem.likelihood.form != "simulations":
        few = thin_draws(theta, 16)
        is_possible = in_blocks(lambda z: _is_possible(model, few, site, row, z), points, _VALUES_AT_ONCE)
        _refuse_impossible(points, is_possible)

    simulated_score = underlying_score(scorer)
    if simulated_score is not None:
        # Each draw has simulations of its own, so their noise averages out of the covariance.
        keys = fresh_keys(np.random.default_rng(0), len(theta), 1, _SIMULATIONS)
        losses = Simulations(problem, simulated_score).losses(theta, keys, y=points, position=position)
    elif scorer.is_pooled:
        joined, size = (
            scorer.with_new_rows(points),
            max(32, block_size(objective.cost * len(points), 2**24, 256)),
        )
        losses = in_blocks(lambda draws: _pooled_losses(model, joined, draws, len(points)), theta, size)
    else:
        size = block_size(objective.cost * _VALUES_AT_ONCE, 2**22, 1024)

        def under_all_draws(z: np.ndarray) -> np.ndarray:
            return in_blocks(lambda draws: _site_losses(objective, draws, site, row, z), theta, size).T

        losses = in_blocks(under_all_draws, points, _VALUES_AT_ONCE).T
    _refuse_impossible(points, np.asarray(np.isfinite(losses).all(axis=0)))
    return losses


@compiled
def _site_losses(objective: Objective, theta: Array, site: int, row: Array, points: Array) -> Array:
    return _evaluate_row(objective.scorer.site_losses[site], objective.model, theta, site, row, points)


@compiled
def _pooled_losses(model: CompiledModel, scorer: Scorer, theta: Array, count: int) -> Array:
    return jax.vmap(lambda point: scorer.new_row_losses(model(point), count))(theta)


@compiled
def _is_possible(model: CompiledModel, theta: Array, site: int, row: Array, points: Array) -> Array:
    """Whether the row's distribution can give each value, under any of the draws."""
    fits_type = points.astype(model(theta[0]).sites[site].y.dtype) == points
    densities = _evaluate_row(unnormalised_log_density, model, theta, site, row, points)
    return (densities > -math.inf).any(axis=0) & fits_type.reshape(len(points), -1).all(axis=1)


def _evaluate_row(
    function: Callable[[Distribution, Array], Array],
    model: CompiledModel,
    theta: Array,
    site: int,
    row: Array,
    points: Array,
) -> Array:
    """A function of one row's distribution and its response, shaped (draws, values)."""

    def evaluate(draw: Array, value: Array) -> Array:
        rows = model(draw).sites[site]
        y = jnp.broadcast_to(value.astype(rows.y.dtype), rows.y.shape)
        return by_row((rows,), [function(rows.distribution, y)])[row]

    return jax.vmap(jax.vmap(evaluate, (None, 0)), (0, None))(theta, points)


class _Observing(eqx.Module):
    """A model's function, with one value observed in every row."""

    function: Callable[[Blocks], State]
    value: float

    def __call__(self, blocks: Blocks) -> State:
        state = self.function(blocks)
        sites = tuple(site._replace(y=jnp.full_like(site.y, self.value)) for site in state.sites)
        return state._replace(sites=sites)
