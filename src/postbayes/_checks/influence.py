"""How far one observation can move a posterior."""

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

from postbayes._engines.runtime.compiling import compiled, float64
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.target import log_densities
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import centres, thin_draws
from postbayes._objective.objective import Objective
from postbayes._objective.simulation.emulator import underlying_score
from postbayes._objective.simulation.runs import Simulations
from postbayes._objective.values import flatten_values, named_values
from postbayes._results.posterior import Posterior
from postbayes._updates.base import Fitted
from postbayes.losses._base import Scorer, by_row
from postbayes.losses._simulated import fresh_keys
from postbayes.losses._sites import unnormalised_log_density

_VALUES_AT_ONCE = 16
_SIMULATIONS = 64


def influence(posterior: Posterior, values: ArrayLike, *, row: Hashable | None = None) -> pd.DataFrame:
    r"""How each posterior mean moves as one observation takes each value.

    An entry is the change, to first order and in the parameter's own units, when one of the $n$ observations
    is replaced by one at $z$: $-\lambda\, Cov(\theta, \ell(z, \theta) - \bar\ell(\theta))$, with $\bar\ell$
    the mean loss. Multiply by $n$ for the influence function, the slope in the *share* of the data that moves
    to $z$. The prior, the loss's unit and the calibrated widths are held fixed. A curve that keeps rising
    means that one bad row can move the answer far. Beyond a posterior sd or so it is only a rough guide.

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
    fitted = posterior._result.rows.fitted("influence")
    problem = fitted.task.problem
    if fitted.task.loss._reads_parameters:
        raise ModelError(
            f"influence cannot change an observation inside {fitted.task.loss!r}, which reads the data "
            "itself. Fit again with the value changed."
        )
    with float64():
        named = posterior._result.draws
        if not fitted.is_gibbs:
            fitted = _around_minimiser(fitted, posterior)
            named = named_values(problem, fitted.theta)
        objective = fitted.objective
        spreads, sites, events = _rows(problem.model, thin_draws(fitted.theta, 64))
        position = _typical(problem, spreads) if row is None else _position(problem, row)
        site = int(sites[position])
        points = _checked(values, events[site].shape)
        tilts = _tilts(fitted, site, position - int(np.argmax(sites == site)), points)
        if fitted.band is not None:  # A value outside the band would be set aside, and so has no pull.
            tilts = tilts * [
                not fitted.band.errors(_observing(problem.model, each))[position] for each in points
            ]
        tilts = objective.rate * (problem.scale[position] * tilts - _mean_losses(fitted)[:, None])

    names, draws = flatten_values(named, posterior._result.labels)
    shifts = -_recentred(fitted, tilts - tilts.mean(axis=0)).T @ (draws - draws.mean(axis=0)) / len(draws)
    flat = points.reshape(len(points), -1)
    index = pd.Index(points, name="value") if points.ndim == 1 else pd.MultiIndex.from_arrays(list(flat.T))
    table = pd.DataFrame(shifts, index, pd.Index(names))
    table.attrs["row"] = problem.index[[position]].tolist()[0]
    return table


def _around_minimiser(fitted: Fitted, posterior: Posterior) -> Fitted:
    """For a bootstrap, a narrow Gaussian cloud that reweighting moves exactly as the loss's minimiser moves."""
    task, update = fitted.task, posterior._result.source.update
    is_plain = update is not None and update._minimises_loss_alone and task.loss.smooth
    objective = task.objective.replace(with_prior=0.0)
    if not (
        is_plain and fitted.mode is not None and (mode := task.find_mode(objective, fitted.mode)).is_maximum
    ):
        raise ModelError(
            f"influence reweights the draws, and those of {posterior._result.info['update']} follow no density. "
            "It takes Bayes, Power, Gibbs, Robust, and the plain Bootstrap of a smooth loss with one minimum."
        )
    half = np.linalg.qr(np.random.default_rng(0).standard_normal((2048, mode.theta.size)))[0] * math.sqrt(
        2048
    )
    rate = 4 * mode.theta.size / np.mean(mode.distance(fitted.theta) ** 2)
    theta = mode.theta + np.vstack([half, -half]) @ mode.root.T / math.sqrt(rate)
    return replace(fitted, objective=objective.replace(rate=float(rate)), theta=theta)


def _typical(problem: Problem, spreads: np.ndarray) -> int:
    present = np.flatnonzero(problem.frequency > 0)
    order = present[np.argsort(spreads[present], kind="stable")]
    return int(order[np.searchsorted(np.cumsum(problem.frequency[order]), problem.count / 2)])


def _position(problem: Problem, row: Hashable) -> int:
    present = np.flatnonzero(problem.frequency > 0)
    found = [at for at, label in zip(present, problem.index[present], strict=True) if label == row]
    if len(found) != 1:
        raise DataError(
            f"row must be the label of one fitted row, but {len(found)} have the label {row!r}. "
            f"The labels are {listing(problem.index[present], 4)}."
        )
    return int(found[0])


def _checked(values: Any, event: tuple[int, ...]) -> np.ndarray:
    wanted = f"a list of finite {f'arrays of shape {event}' if event else 'numbers'}"
    try:
        points = np.array(values, dtype=float, ndmin=1 + len(event))
    except (TypeError, ValueError) as error:
        raise DataError(f"values must be {wanted}: {error}.") from None
    if not points.size or points.shape[1:] != event or not np.isfinite(points).all():
        raise DataError(f"values must be {wanted}, not {np.array2string(points, threshold=6)}.")
    return points


def _tilts(fitted: Fitted, site: int, position: int, points: np.ndarray) -> np.ndarray:
    """The loss of one row of a site at each value, shaped (draws, values)."""
    objective, scorer, at = fitted.objective, fitted.objective.scorer, np.int64(position)
    theta = objective.warped(fitted.theta)
    if fitted.task.loss.predictive and fitted.task.problem.likelihood.form != "simulations":
        _refuse(
            points,
            ~in_blocks(
                lambda some: _possible(objective.model, thin_draws(theta, 16), site, at, some), points, 16
            ),
        )
    if score := underlying_score(scorer):
        # Each draw has simulations of its own, so their noise averages out of the covariance.
        keys = fresh_keys(np.random.default_rng(0), len(theta), 1, _SIMULATIONS)
        losses = Simulations(fitted.task.problem, score).losses(theta, keys, y=points, position=position)
    elif scorer.is_pooled:
        joined, size = scorer.joined_by(points), max(32, block_size(objective.cost * len(points), 2**24, 256))
        losses = in_blocks(lambda block: _newcomers(objective.model, joined, block, len(points)), theta, size)
    else:
        size = block_size(objective.cost * _VALUES_AT_ONCE, 2**22, 1024)

        def of_draws(some: np.ndarray) -> np.ndarray:
            return in_blocks(lambda block: _losses(objective, block, site, at, some), theta, size).T

        losses = in_blocks(of_draws, points, _VALUES_AT_ONCE).T
    _refuse(points, ~np.asarray(np.isfinite(losses).all(axis=0)))
    return losses


class _Observing(eqx.Module):
    """A model's function, with one value observed in every row."""

    function: Callable[[Blocks], State]
    value: Any

    def __call__(self, blocks: Blocks) -> State:
        state = self.function(blocks)
        return state._replace(
            sites=tuple(site._replace(y=jnp.full_like(site.y, self.value)) for site in state.sites)
        )


def _observing(model: CompiledModel, value: float) -> CompiledModel:
    return replace(model, function=_Observing(model.function, value))


def _refuse(points: np.ndarray, wrong: np.ndarray) -> None:
    if wrong.any():
        raise DataError(
            f"The model cannot give the values {listing(points[wrong], 5)}. Choose values within the range "
            "of the response's distribution."
        )


def _mean_losses(fitted: Fitted) -> np.ndarray:
    """The mean loss of the rows under each draw."""
    totals = -log_densities(
        fitted.objective.replace(with_prior=0.0, rate=1.0, fence=fitted.task.objective.fence), fitted.theta
    )
    return totals / fitted.task.problem.count


def _recentred(fitted: Fitted, tilts: np.ndarray) -> np.ndarray:
    """Let the sandwich's centre follow the loss's minimiser, as it would in a new fit.

    With the centre held, a tilt of slope b would move the posterior by C⁻¹ times the minimiser's move. One of
    slope Cᵀb moves it by just as much as the minimiser.
    """
    warp, theta = fitted.objective.warp, fitted.theta - fitted.theta.mean(axis=0)
    if warp is None:
        return tilts
    return tilts + theta @ (warp.matrix.T - np.eye(theta.shape[1])) @ np.linalg.lstsq(theta, tilts)[0]


@compiled
def _rows(model: CompiledModel, theta: Array) -> tuple[Array, Array, list[Array]]:
    """The sd of each row's centre, the site of each row, and for each site an array like one observation."""
    sites = model(theta[0]).sites
    spreads = jax.vmap(lambda point: centres(model(point).sites))(theta).std(axis=0)
    numbers = by_row(sites, list(jnp.arange(len(sites))))
    return spreads, numbers, [jnp.zeros(s.distribution.event_shape) for s in sites]


@compiled
def _losses(objective: Objective, theta: Array, site: int, position: Array, points: Array) -> Array:
    """One row's loss under each draw at each value."""
    return _at_values(objective.scorer.site_losses[site], objective.model, theta, site, position, points)


@compiled
def _possible(model: CompiledModel, theta: Array, site: int, position: Array, points: Array) -> Array:
    """Whether one row's distribution can give each value, under any of the draws."""
    is_exact = points.astype(model(theta[0]).sites[site].y.dtype) == points
    densities = _at_values(unnormalised_log_density, model, theta, site, position, points)
    return (densities > -math.inf).any(axis=0) & is_exact.reshape(len(points), -1).all(axis=1)


@compiled
def _newcomers(model: CompiledModel, scorer: Scorer, theta: Array, count: int) -> Array:
    return jax.vmap(lambda point: scorer.newcomers(model(point), count))(theta)


def _at_values(
    measure: Any, model: CompiledModel, theta: Array, site: int, position: Array, points: Array
) -> Array:
    def one(point: Array, value: Array) -> Array:
        rows = model(point).sites[site]
        y = jnp.broadcast_to(value.astype(rows.y.dtype), rows.y.shape)
        return by_row((rows,), [measure(rows.distribution, y)])[position]

    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(theta, points)
