"""Predictions from draws: evaluate each new row under each draw, a block of rows at a time, and summarise.

An *outcome* is one coordinate of one observation. Most models have one outcome a row.
"""

from collections.abc import Callable, Sequence
from typing import Literal, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jax.scipy.special import logsumexp, ndtri
from jax.typing import ArrayLike

from postbayes._engines.runtime.compiling import PyTree, compiled, on_device
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import centre, log_density, unwrap
from postbayes._models.distributions.censored import uncensored
from postbayes._models.distributions.cumulative import OrderedCategory
from postbayes._models.prediction import Forecast, Purpose
from postbayes.losses._base import by_row
from postbayes.losses._residual import decision_value, fitted_value

Sites = tuple[Site, ...]

Statistic = Callable[[Sites, PyTree, Array], PyTree]
"""What to compute for a row under a draw, from the row's sites, the draw's random numbers and the row's position."""

Summary = Callable[[PyTree, np.ndarray], np.ndarray]
"""What reduces the statistics of a block, given the positions of its rows or outcomes."""

ResponseKind = Literal["number", "binary", "category"]
_RESPONSE_KINDS: tuple[ResponseKind, ...] = ("number", "binary", "category")


class AllRows(eqx.Module):
    """The `sites` of a forecast of the fitted rows, whose draws are unconstrained vectors."""

    model: CompiledModel

    def __call__(self, theta: Array, row: PyTree) -> Sites:
        return tuple(Site(uncensored(rows), y) for rows, y in self.model(theta).sites)


def interval_table(forecast: Forecast, quantity: str, prob: float, seed: int) -> pd.DataFrame:
    """The mean, sd and central interval of a new `response`, or of the rows' `centre` or `decision`.

    Every row meets the same random numbers, so its prediction does not depend on the rows beside it.
    """
    count, rng = draw_count(forecast), np.random.default_rng(seed)
    seeds = rng.integers(2**62, size=count)
    levels = stratified_levels(rng, count)
    method = "inverted_cdf" if quantity == "response" else "linear"

    def summarise(statistics: tuple[np.ndarray, ...], positions: np.ndarray) -> np.ndarray:
        means, variances, values = statistics
        with np.errstate(invalid="ignore"):
            # Var y = E Var(y | θ) + Var E(y | θ). The simulated values stand in for moments that are not known.
            mean = np.where(np.isnan(means).any(axis=1), values.mean(axis=1), means.mean(axis=1))
            sd = np.sqrt(variances.mean(axis=1) + means.var(axis=1))
            sd = np.where(np.isnan(sd), values.std(axis=1), sd)
            ends = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=1, method=method)
        return np.column_stack([mean, sd, *ends])

    columns = map_outcomes(
        forecast, _QUANTITIES[quantity], summarise, (seeds, levels), cast(Purpose, quantity)
    )
    return checked_table(columns, forecast)


def probability_table(forecast: Forecast) -> pd.DataFrame:
    """The probability of each category, in a column of its own."""
    table = _map_rows(forecast, _probabilities, lambda probabilities, _: probabilities.mean(axis=1))
    table = table.reshape(len(forecast.index), -1)
    return pd.DataFrame(table, forecast.index, pd.Index(forecast.levels or range(table.shape[1])))


def sample_responses(forecast: Forecast, seed: int) -> np.ndarray:
    """New responses, shaped (draws, outcomes)."""
    seeds = np.random.default_rng(seed).integers(2**62, size=draw_count(forecast))
    values = map_outcomes(
        forecast, _independent_response, lambda statistics, _: statistics[0], seeds, "sample"
    )
    refuse_undefined(values, forecast.outcome_index)
    return values.T


def log_scores(forecast: Forecast) -> pd.Series:
    """The log of each row's density, averaged over the draws. Masked rows are left out."""
    scores = _map_rows(forecast, _log_densities, lambda averages, _: averages, purpose="density").ravel()
    present = np.ones(scores.size, dtype=bool) if forecast.present is None else forecast.present
    refuse_undefined(scores[present, None], forecast.index[present])
    return pd.Series(scores, forecast.index, name="log_score").loc[present]


def response_kind(forecast: Forecast) -> ResponseKind:
    """`binary` or `category` if that is all that the rows are, and otherwise `number`."""
    draw, row = jax.tree.map(lambda leaf: np.array(leaf[0]), (forecast.draws, forecast.rows))
    return _RESPONSE_KINDS[int(_response_code(forecast.sites, draw, row))]


@compiled
def _response_code(sites: Callable[..., Sites], draw: PyTree, row: PyTree) -> int:
    """A position in `_RESPONSE_KINDS`. It is compiled so that each model is traced only once."""
    distributions = [unwrap(site.distribution) for site in sites(draw, row)]
    if all(isinstance(inner, dist.BernoulliLogits | dist.BernoulliProbs) for inner in distributions):
        return _RESPONSE_KINDS.index("binary")
    if len(distributions) == 1 and isinstance(
        distributions[0], dist.CategoricalLogits | dist.CategoricalProbs | OrderedCategory
    ):
        return _RESPONSE_KINDS.index("category")
    return _RESPONSE_KINDS.index("number")


def draw_count(forecast: Forecast) -> int:
    """How many draws a forecast has."""
    return len(jax.tree.leaves(forecast.draws)[0])


def stratified_levels(rng: np.random.Generator, count: int) -> np.ndarray:
    """Evenly spread probabilities in random order. They take most of the chance out of an interval."""
    return (rng.permutation(count) + 0.5) / count


def checked_table(columns: np.ndarray, forecast: Forecast) -> pd.DataFrame:
    """Name the four columns of a prediction, and refuse rows that have none."""
    refuse_undefined(columns, forecast.outcome_index)
    return pd.DataFrame(
        columns, forecast.outcome_index, pd.Index(["mean", "sd", "lower", "upper"], name=forecast.quantity)
    )


def refuse_undefined(values: np.ndarray, index: pd.Index) -> None:
    """Raise an error that names the rows of a matrix that hold a NaN."""
    is_undefined = np.asarray(np.isnan(values).any(axis=1))
    if is_undefined.any():
        raise DataError(
            f"The model is undefined for rows {listing(index[is_undefined], 5)} under some draws. Look for missing "
            "values, or for predictors so far out that a mean leaves its range."
        )


# Blocks of rows


def map_outcomes(
    forecast: Forecast,
    statistic: Statistic,
    summarise: Summary,
    randomness: PyTree = None,
    purpose: Purpose = "response",
) -> np.ndarray:
    """A matrix with a line of summaries for each outcome.

    `statistic` gives a tuple of vectors with a value for each outcome of a row. `summarise` gets them for a block,
    each shaped (outcomes, draws). `randomness` has draws first.
    """

    def summarise_rows(statistics: tuple[np.ndarray, ...], row_positions: np.ndarray) -> np.ndarray:
        rows, draws, width = statistics[0].shape
        by_outcome = tuple(np.moveaxis(array, 1, 2).reshape(rows * width, draws) for array in statistics)
        positions = (row_positions[:, None] * width + np.arange(width)).ravel()
        return summarise(by_outcome, positions).reshape(rows, width, -1)

    summaries = _map_rows(forecast, statistic, summarise_rows, randomness, purpose)
    return summaries.reshape(-1, summaries.shape[-1])


def _map_rows(
    forecast: Forecast,
    statistic: Statistic,
    summarise: Summary,
    randomness: PyTree = None,
    purpose: Purpose = "response",
) -> np.ndarray:
    """Summarise each block of statistics, shaped (rows, draws, …), and join the blocks.

    For a `density` the statistic is its log, and the draws are averaged away on the device.
    """
    draws, randomness = on_device((forecast.draws, randomness))

    def of_block(block: tuple[PyTree, np.ndarray]) -> np.ndarray:
        rows, positions = block
        effects = forecast.effects and forecast.effects.at(positions, purpose)
        statistics = _evaluate(
            forecast.sites, statistic, draws, randomness, rows, effects, positions, purpose == "density"
        )
        return summarise(statistics, positions)

    count = len(jax.tree.leaves(forecast.rows)[0])
    is_indivisible = count == 1 and len(forecast.index) > 1
    size = 1 if is_indivisible else block_size(draw_count(forecast), 2**18, 256)
    return in_blocks(of_block, (forecast.rows, np.arange(count)), size)


@compiled
def _evaluate(
    sites: Callable[..., Sites],
    statistic: Statistic,
    draws: PyTree,
    randomness: PyTree,
    rows: PyTree,
    effects: PyTree,
    positions: Array,
    log_mean: bool,
) -> PyTree:
    def of_row(row: PyTree, row_effects: PyTree, position: Array) -> PyTree:
        def of_draw(draw: PyTree, random: PyTree, effect: PyTree) -> PyTree:
            return statistic(sites(draw, row if effect is None else row | effect), random, position)

        return jax.vmap(of_draw)(draws, randomness, row_effects)

    values = jax.vmap(of_row)(rows, effects, positions)
    return logsumexp(values, axis=1) - jnp.log(values.shape[1]) if log_mean else values


# Statistics of one row under one draw


def moment(distribution: dist.Distribution, name: Literal["mean", "variance"]) -> ArrayLike:
    """A distribution's mean or variance, or NaN if it does not give one."""
    try:
        location = centre(distribution) if name == "mean" else None
        return getattr(distribution, name) if location is None else location
    except NotImplementedError:
        return jnp.nan


def _response(sites: Sites, randomness: tuple[Array, Array], position: Array) -> tuple[Array, ...]:
    """Each outcome's mean, its variance and a new value. A Normal one takes its quantile at the draw's level."""
    seed, level = randomness
    values = _simulate(sites, jax.random.key(seed))
    for index, (distribution, _) in enumerate(sites):
        if type(distribution) is dist.Normal:
            values[index] = jnp.asarray(distribution.loc) + jnp.asarray(distribution.scale) * ndtri(level)
    means = [moment(site.distribution, "mean") for site in sites]
    variances = [moment(site.distribution, "variance") for site in sites]
    return _as_outcomes(sites, means), _as_outcomes(sites, variances), _as_outcomes(sites, values)


def _without_noise(quantity: Callable[[dist.Distribution], Array]) -> Statistic:
    """The statistic that stands for `_response` where a quantity is fixed by the draw."""

    def statistic(sites: Sites, randomness: PyTree, position: Array) -> tuple[Array, ...]:
        values = _as_outcomes(sites, [quantity(site.distribution) for site in sites])
        return values, jnp.zeros_like(values), values

    return statistic


_QUANTITIES: dict[str, Statistic] = {
    "response": _response,
    "centre": _without_noise(fitted_value),
    "decision": _without_noise(decision_value),
}


def _independent_response(sites: Sites, seed: Array, position: Array) -> tuple[Array]:
    key = jax.random.fold_in(jax.random.key(seed), position)
    return (_as_outcomes(sites, _simulate(sites, key)),)


def _probabilities(sites: Sites, randomness: None, position: Array) -> Array:
    probs = jnp.asarray(unwrap(sites[0].distribution).probs)  # pyright: ignore[reportAttributeAccessIssue]
    return jnp.broadcast_to(probs, sites[0].shape + probs.shape[-1:])


def _log_densities(sites: Sites, randomness: None, position: Array) -> Array:
    return by_row(sites, [log_density(*site) for site in sites])


def _simulate(sites: Sites, key: Array) -> list[Array]:
    """A new value of each site. A single number is NaN if a parameter is, which a sampler of counts would hide."""
    values = []
    for site, site_key in zip(sites, jax.random.split(key, len(sites)), strict=True):
        if isinstance(site.distribution, dist.Unit):
            raise ModelError(
                "This model gives only a log density for its rows, so it cannot simulate new ones."
            )
        value = site.distribution.expand(site.shape).sample(site_key)
        if site.y.size == 1:
            has_nan = [jnp.isnan(parameter).any() for parameter in jax.tree.leaves(site.distribution)]
            value = jnp.where(jnp.array(has_nan).any(), jnp.nan, value)
        values.append(value)
    return values


def _as_outcomes(sites: Sites, by_site: Sequence[ArrayLike]) -> Array:
    """Join a value for each site into one vector of floats, with a value for each outcome."""
    pairs = zip(sites, by_site, strict=True)
    return jnp.concatenate([jnp.broadcast_to(value, site.y.shape).ravel() * 1.0 for site, value in pairs])
