"""Predictions from draws, a block of rows at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jax.scipy.special import logsumexp, ndtri

from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions import centre, log_density, unwrap
from postbayes._models.prediction import Forecast
from postbayes.losses._base import by_row
from postbayes.losses._residual import decision_value, fitted_value

Sites = tuple[Site, ...]


class AllRows(eqx.Module):
    """The sites of a forecast of the fitted rows, whose draws are unconstrained vectors."""

    model: CompiledModel

    def __call__(self, theta: Any, _: Any) -> Sites:
        return self.model(theta).sites


def interval_table(forecast: Forecast, quantity: str, prob: float, seed: int) -> pd.DataFrame:
    """The mean, sd and central interval of a new `response`, or of the `mean`, `centre` or `decision`.

    Every row meets the same random numbers, so its prediction does not depend on the rows beside it.
    """
    count = draw_count(forecast)
    rng = np.random.default_rng(seed)
    noise = (rng.integers(2**62, size=count), (rng.permutation(count) + 0.5) / count)

    def summarise(each: tuple[np.ndarray, np.ndarray, np.ndarray]) -> np.ndarray:
        mean, variance, value = each
        with np.errstate(invalid="ignore"):
            middle = np.where(np.isnan(mean).any(axis=1), value.mean(axis=1), mean.mean(axis=1))
            sd = np.sqrt(variance.mean(axis=1) + mean.var(axis=1))
            sd = np.where(np.isnan(sd), value.std(axis=1), sd)
            method = "inverted_cdf" if quantity == "response" else "linear"
            lower, upper = np.quantile(value, [(1 - prob) / 2, (1 + prob) / 2], axis=1, method=method)
        return np.stack([middle, sd, lower, upper], axis=-1)

    return checked_table(
        _by_block(forecast, _QUANTITIES[quantity], noise, summarise).reshape(-1, 4), forecast
    )


def checked_table(columns: np.ndarray, forecast: Forecast) -> pd.DataFrame:
    """Name the four columns of a prediction, and refuse rows that have none."""
    refuse_undefined(np.asarray(np.isnan(columns).any(axis=1)), forecast.outcome_index)
    return pd.DataFrame(columns, forecast.outcome_index, pd.Index(["mean", "sd", "lower", "upper"]))


def probability_table(forecast: Forecast) -> pd.DataFrame:
    """Each category's probability, a column each."""
    table = _by_block(forecast, _probabilities, None, lambda each: each.mean(axis=1)).reshape(
        len(forecast.index), -1
    )
    return pd.DataFrame(table, forecast.index, pd.Index(forecast.levels or range(table.shape[1])))


def samples(forecast: Forecast, seed: int) -> np.ndarray:
    """One new response for each draw and row, draws first."""
    noise = np.random.default_rng(seed).integers(2**62, size=draw_count(forecast))
    found = _by_block(forecast, _independent_sample, noise, lambda each: each)
    found = np.moveaxis(found, 1, 0).reshape(len(noise), -1)
    refuse_undefined(np.asarray(np.isnan(found).any(axis=0)), forecast.outcome_index)
    return found


def log_scores(forecast: Forecast) -> pd.Series:
    """The log of each row's density, averaged over the draws. Masked rows are left out."""
    found = _by_block(forecast, _log_densities, None, None).ravel()
    present = np.ones(found.size, dtype=bool) if forecast.present is None else forecast.present
    refuse_undefined(np.isnan(found) & present, forecast.index)
    return pd.Series(found, forecast.index, name="log_score").loc[present]


def by_outcome(
    forecast: Forecast,
    measure: Callable[..., tuple[Array, ...]],
    summarise: Callable[[tuple[np.ndarray, ...], np.ndarray], np.ndarray],
) -> np.ndarray:
    """A line of numbers for each outcome.

    `summarise` takes the measures of a block of outcomes, each shaped (outcomes, draws), and their positions.
    """
    draws = on_device(forecast.draws)

    def run(block: Any) -> np.ndarray:
        measures = _measured(forecast.sites, measure, draws, None, *block, False)
        rows, count, width = measures[0].shape
        by_draw = tuple(np.moveaxis(each, 1, 2).reshape(rows * width, count) for each in measures)
        positions = (block[1][:, None] * width + np.arange(width)).ravel()
        return summarise(by_draw, positions).reshape(rows, width, -1)

    found = _in_blocks_of_rows(run, forecast)
    return found.reshape(-1, found.shape[-1])


def response_kind(forecast: Forecast) -> str:
    """`binary` or `category` if that is all that the rows are, and otherwise `number`."""
    first = jax.tree.map(lambda leaf: np.array(leaf[0]), (forecast.draws, forecast.rows))
    return ("number", "binary", "category")[int(_kind(forecast.sites, *first))]


def draw_count(forecast: Forecast) -> int:
    """How many draws there are."""
    return len(jax.tree.leaves(forecast.draws)[0])


def _by_block(
    forecast: Forecast, measure: Callable[..., Any], noise: Any, reduce: Callable[[Any], Any] | None
) -> np.ndarray:
    """Apply `measure` to every row under every draw, and `reduce` each block of shape (rows, draws, …).

    With no `reduce`, the measure is a log density, whose mean over the draws is taken on the device.
    """
    draws, noise = on_device((forecast.draws, noise))

    def run(block: Any) -> Any:
        found = _measured(forecast.sites, measure, draws, noise, *block, reduce is None)
        return found if reduce is None else reduce(found)

    return _in_blocks_of_rows(run, forecast)


def _in_blocks_of_rows(run: Callable[[Any], Any], forecast: Forecast) -> np.ndarray:
    rows = len(jax.tree.leaves(forecast.rows)[0])
    size = 1 if rows == 1 and len(forecast.index) > 1 else block_size(draw_count(forecast), 2**18, 256)
    return in_blocks(run, (forecast.rows, np.arange(rows)), size)


def refuse_undefined(undefined: np.ndarray, index: pd.Index) -> None:
    """Raise an error that names the rows for which the model gave no number."""
    if undefined.any():
        raise DataError(
            f"The model is undefined for rows {listing(index[undefined], 5)} under some draws. Look for missing "
            "values, or for predictors so far out that a mean leaves its range."
        )


@compiled
def _measured(
    sites: Callable[..., Sites],
    measure: Callable[..., Any],
    draws: Any,
    noise: Any,
    rows: Any,
    positions: Array,
    pool: bool,
) -> Any:
    def one_row(row: Any, position: Array) -> Any:
        return jax.vmap(lambda draw, mine: measure(sites(draw, row), mine, position))(draws, noise)

    found = jax.vmap(one_row)(rows, positions)
    return logsumexp(found, axis=1) - jnp.log(found.shape[1]) if pool else found


@compiled
def _kind(sites: Callable[..., Sites], draw: Any, row: Any) -> int:
    found = [unwrap(site.distribution) for site in sites(draw, row)]
    if all(isinstance(each, dist.BernoulliLogits | dist.BernoulliProbs) for each in found):
        return 1
    return 2 * (len(found) == 1 and isinstance(found[0], dist.CategoricalLogits | dist.CategoricalProbs))


def _by_outcome(sites: Sites, values: list[Any]) -> Array:
    return jnp.concatenate(
        [jnp.broadcast_to(each, site.y.shape).ravel() * 1.0 for site, each in zip(sites, values, strict=True)]
    )


def _simulated(sites: Sites, key: Array) -> list[Array]:
    found = []
    for site, each in zip(sites, jax.random.split(key, len(sites)), strict=True):
        if isinstance(site.distribution, dist.Unit):
            raise ModelError(
                "This model gives only a log density for its rows, so it cannot simulate new ones."
            )
        value = site.distribution.expand(site.shape).sample(each)
        is_defined = jnp.isfinite(
            sum(
                jnp.sum(jnp.where(jnp.isnan(leaf), jnp.nan, 0)) for leaf in jax.tree.leaves(site.distribution)
            )
        )
        found.append(jnp.where(is_defined | (site.y.size > 1), value, jnp.nan))
    return found


def moment(distribution: dist.Distribution, name: str) -> Any:
    """NaN where the distribution does not give it, which leaves it to the simulated values."""
    try:
        return (
            centre(distribution)
            if name == "mean" and centre(distribution) is not None
            else getattr(distribution, name)
        )
    except NotImplementedError:
        return jnp.nan


def _response(sites: Sites, noise: tuple[Array, Array], position: Array) -> tuple[Array, Array, Array]:
    values = _simulated(sites, jax.random.key(noise[0]))
    for at, site in enumerate(sites):
        distribution: Any = site.distribution
        # Evenly spread quantiles take most of the chance out of the interval.
        if type(site.distribution) is dist.Normal:
            values[at] = distribution.loc + distribution.scale * ndtri(noise[1])
    mean, variance = ([moment(site.distribution, name) for site in sites] for name in ("mean", "variance"))
    return _by_outcome(sites, mean), _by_outcome(sites, variance), _by_outcome(sites, values)


def _without_noise(quantity: Callable[[dist.Distribution], Array]) -> Callable[..., Any]:
    def measure(sites: Sites, noise: Any, position: Array) -> tuple[Array, Array, Array]:
        values = _by_outcome(sites, [quantity(site.distribution) for site in sites])
        return values, jnp.zeros_like(values), values

    return measure


def _probabilities(sites: Sites, noise: None, position: Array) -> Array:
    probs = jnp.asarray(unwrap(sites[0].distribution).probs)  # pyright: ignore[reportAttributeAccessIssue]
    return jnp.broadcast_to(probs, sites[0].shape + probs.shape[-1:])


def _independent_sample(sites: Sites, seed: Array, position: Array) -> Array:
    return _by_outcome(sites, _simulated(sites, jax.random.fold_in(jax.random.key(seed), position)))


def _log_densities(sites: Sites, noise: None, position: Array) -> Array:
    return by_row(sites, [log_density(*site) for site in sites])


_QUANTITIES = {
    "response": _response,
    "centre": _without_noise(fitted_value),
    "decision": _without_noise(decision_value),
}
