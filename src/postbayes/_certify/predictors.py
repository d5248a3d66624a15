"""The bounded loss that is certified, and the randomised predictor whose risk it measures.

Rows reach the predictor only through the formula and the units that were learnt on the prior's rows, for the bound
as in `predict`.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike
from scipy.special import ndtr

from postbayes._data.scales import NORMAL_MAD
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, suggestion
from postbayes._models.compiled import Site
from postbayes._models.distributions import log_density
from postbayes._models.prediction import Forecast, RegressionForecaster
from postbayes._models.problem import Problem
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.families.links import LINKS
from postbayes._objective.values import named_values
from postbayes._validation import number
from postbayes.losses._residual import fitted_value

_ROWS_PER_DRAW = 16
_NAMED_LOSSES = {
    "absolute": lambda prediction, y: jnp.abs(prediction - y),
    "squared": lambda prediction, y: (prediction - y) ** 2,
}


class BoundedLoss(eqx.Module):
    """How a row's distribution becomes a prediction, and what that costs, from 0 to 1 in units of the `cap`."""

    cap: float

    def __call__(self, site: Site) -> Array:
        loss = self.unclipped(site)
        return jnp.where(loss < 1, jnp.maximum(loss, 0), 1.0)

    @abc.abstractmethod
    def outputs(self, site: Site) -> Array:
        """The numbers from which predictions are made."""

    @abc.abstractmethod
    def predict(self, site: Site) -> Array:
        """A class's code, or a number."""

    @abc.abstractmethod
    def unclipped(self, site: Site) -> Array:
        """The loss over its cap, before it is clipped."""

    @abc.abstractmethod
    def prior_surrogate(self, site: Site, typical_loss: float) -> Array:
        """The loss that fits the prior's centre, on about the scale of a log likelihood."""

    def posterior_surrogate(self, site: Site, temperature: ArrayLike) -> Array:
        """The loss that trains the posterior. It has a useful gradient, and may blur the outputs to get one."""
        return self(site)

    def output_unit(self, residuals: np.ndarray) -> float:
        """The unit in which the outputs' noise is stated: a logit, or the residuals' sd."""
        return 1.0


class _ErrorRate(BoundedLoss):
    """The loss that is 1 if the likeliest class is not the true one."""

    is_binary: bool = eqx.field(static=True)

    def outputs(self, site: Site) -> Array:
        logits = site.distribution.logits  # pyright: ignore[reportAttributeAccessIssue]
        return jnp.stack([jnp.zeros_like(logits), logits], axis=-1) if self.is_binary else logits

    def predict(self, site: Site) -> Array:
        return jnp.argmax(self.outputs(site), axis=-1)

    def unclipped(self, site: Site) -> Array:
        return (self.predict(site) != site.y) * 1.0

    def prior_surrogate(self, site: Site, typical_loss: float) -> Array:
        return -log_density(*site)

    def posterior_surrogate(self, site: Site, temperature: ArrayLike) -> Array:
        logits = self.outputs(site)
        is_true = site.y[..., None] == jnp.arange(logits.shape[-1])
        best_other = jnp.max(jnp.where(is_true, -jnp.inf, logits), axis=-1)
        margin = jnp.sum(logits, axis=-1, where=is_true) - best_other
        return jax.nn.sigmoid(-margin / temperature)


class _CappedLoss(BoundedLoss):
    """The user's loss of the predicted mean, cut off at the user's cap."""

    function: Frozen

    def outputs(self, site: Site) -> Array:
        return self.predict(site)[..., None]

    def predict(self, site: Site) -> Array:
        return jnp.broadcast_to(fitted_value(site.distribution), site.y.shape)

    def unclipped(self, site: Site) -> Array:
        losses = jax.vmap(self.function)(self.predict(site).ravel(), site.y.ravel() * 1.0)
        return losses.reshape(site.y.shape) / self.cap

    def prior_surrogate(self, site: Site, typical_loss: float) -> Array:
        # The logarithm levels off as the cap does, but still pulls on a row beyond it.
        return jnp.log1p(jnp.maximum(self.unclipped(site), 0)) / typical_loss

    def output_unit(self, residuals: np.ndarray) -> float:
        return spread_about_zero(residuals)


def spread_about_zero(values: np.ndarray) -> float:
    """A robust sd about 0 of the values that are not 0."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return NORMAL_MAD * float(np.median(sizes)) if sizes.size else 1.0


def choose_loss(family: Family, loss: Any, cap: Any, record: Record) -> BoundedLoss:
    """The error rate for a classifier, and for a regression the user's `loss` and `cap`."""
    if family.has_levels:
        if loss is not None or cap is not None:
            raise ModelError("A classifier is certified for its error rate. Leave out loss and cap.")
        record.choose(loss="error rate", cap=1.0)
        return _ErrorRate(1.0, family.is_binary)
    if loss is None or cap is None:
        raise ModelError(
            'A regression is certified for a loss that you bound, as in loss="absolute", cap=10. Choose the cap '
            'from what an error costs, not from the data. For classes use family="bernoulli" or "categorical".'
        )
    cap = number("certify", "cap", cap, 0)
    if isinstance(loss, str):
        if loss not in _NAMED_LOSSES:
            raise ModelError(f'certify has no loss "{loss}". {suggestion(loss, _NAMED_LOSSES)}')
        function, name = _NAMED_LOSSES[loss], f"{loss} error"
    elif callable(loss) and not isinstance(loss, eqx.Module | type):
        function, name = loss, f'loss "{getattr(loss, "__name__", "function")}"'
    else:
        raise ModelError(
            f'loss must be "absolute", "squared" or a function of (prediction, y), not {loss!r}.'
        )
    scalar = np.zeros(())
    try:
        frozen = freeze(lambda *pair: jnp.asarray(function(*pair), float).reshape(()), scalar, scalar)
    except Exception as error:
        raise ModelError(
            "The loss must take one prediction and one response, give one number, and be written in jax.numpy. "
            f"{type(error).__name__}: {error}"
        ) from error
    record.choose(loss=f"mean {name} capped at {cap:g}", cap=cap)
    return _CappedLoss(cap, frozen)


@dataclass(frozen=True)
class RandomisedPredictor:
    """A model whose unconstrained parameters are drawn afresh, from independent Normals, for each prediction.

    Attributes:
        problem: The model on the prior's rows.
        loss: What it predicts, and at what cost.
        mean: The mean of each parameter.
        sd: The sd of each. Zeros make the predictor deterministic.
    """

    problem: Problem
    loss: BoundedLoss
    mean: np.ndarray
    sd: np.ndarray

    @property
    def regression(self) -> RegressionForecaster:
        """The formula and the family, as the prior's rows taught them."""
        assert self.problem.regression is not None
        return self.problem.regression

    def forecast(self, table: pd.DataFrame, theta: np.ndarray | None = None, *, response: bool) -> Forecast:
        """These rows, made ready for these parameters; by default for the mean."""
        draws = named_values(self.problem, self.mean[None] if theta is None else theta)
        return self.regression.forecast(draws, table, response=response, seed=0)

    def predict(self, table: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """A prediction for each row, each from a draw of its own."""
        return self._evaluate(table, np.arange(len(table))[:, None], rng, as_losses=False)[:, 0]

    def losses(self, table: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """The loss of each row. Neighbouring rows share a draw."""
        draws = math.ceil(len(table) / _ROWS_PER_DRAW)
        positions = np.minimum(np.arange(draws * _ROWS_PER_DRAW), len(table) - 1).reshape(draws, -1)
        return self._evaluate(table, positions, rng, as_losses=True).ravel()[: len(table)]

    def sampled_risk(
        self,
        table: pd.DataFrame,
        shares: np.ndarray,
        draws: int,
        rng: np.random.Generator,
        progress: Progress,
    ) -> float:
        """The mean of so many independent terms in [0, 1], each of which has the empirical risk as its mean.

        A term is one draw's loss on a few random rows, so the cost does not grow with the table.
        """
        positions = rng.choice(len(table), (draws, _ROWS_PER_DRAW), p=shares)
        tick = progress.stage("Measuring the risk")
        return float(self._evaluate(table, positions, rng, as_losses=True, tick=tick).mean())

    def exact_errors(self, table: pd.DataFrame) -> np.ndarray:
        """Each row's chance of a wrong class under a binary linear model, Φ(∓ margin / sd).

        The coefficients are linear in the parameters, so a step of one sd along each gives the margin's sd.
        """
        forecast = self.forecast(table, self.mean + np.vstack([0 * self.sd, np.diag(self.sd)]), response=True)
        x, y, coefficients = forecast.rows["x"], forecast.rows["y"], forecast.draws["coefficients"]
        threshold = LINKS[self.regression.link].predictor(np.array(0.5))
        margin = x @ coefficients[0] + forecast.rows["offset"] - threshold
        sd = np.linalg.norm(x @ (coefficients[1:] - coefficients[0]).T, axis=1)
        return np.where(sd > 0, ndtr((1 - 2 * y) * margin / np.where(sd > 0, sd, 1)), (margin > 0) != y)

    def _evaluate(
        self,
        table: pd.DataFrame,
        positions: np.ndarray,
        rng: np.random.Generator,
        *,
        as_losses: bool,
        tick: Tick | None = None,
    ) -> np.ndarray:
        """The predictions or losses of the rows at `positions`, which is shaped (fresh draws, rows for each)."""
        forecast, size = self.forecast(table, response=as_losses), self.mean.size

        def evaluate_block(block: tuple[PyTree, np.ndarray]) -> np.ndarray:
            draws, chosen = block
            rows = jax.tree.map(lambda column: column[chosen], forecast.rows)
            values, least_loss = _evaluate_rows(forecast.sites, self.loss, draws, rows, as_losses)
            if least_loss < 0:
                raise ModelError(
                    "The loss is negative for some rows. It must be 0 or more: add a constant to it."
                )
            return values

        draws_in_memory, results = block_size(size, 2**23, 2**14), []
        for start in range(0, len(positions), draws_in_memory):
            chunk = positions[start : start + draws_in_memory]
            theta = self.mean + self.sd * rng.standard_normal((len(chunk), size))
            draws = self.forecast(table.iloc[:1], theta, response=False).draws
            results.append(in_blocks(evaluate_block, (draws, chunk), block_size(size, 2**18, 1024)))
            if tick:
                tick((start + len(chunk)) / len(positions))
        return np.concatenate(results)


@compiled
def _evaluate_rows(
    sites: Callable[..., tuple[Site, ...]], loss: BoundedLoss, draws: PyTree, rows: PyTree, as_losses: bool
) -> tuple[Array, Array]:
    """The prediction or loss of each draw's rows, and the least loss before clipping."""

    def for_row(draw: PyTree, row: PyTree) -> tuple[Array, ArrayLike]:
        (site,) = sites(draw, row)
        return (loss(site), loss.unclipped(site)) if as_losses else (loss.predict(site), 0.0)

    values, unclipped = jax.vmap(jax.vmap(for_row, (None, 0)))(draws, rows)
    return values, jnp.nanmin(unclipped)
