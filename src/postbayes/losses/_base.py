"""The base class of losses, and the scorer that a loss becomes once it is bound to a problem."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel, Site, State
from postbayes._models.model import Capability
from postbayes._models.problem import Problem, ResidualScales
from postbayes._validation import call_text, refuse_overrides

DISCOUNTED = 0.1
"""A row is discounted when its weight is below this."""


Scale: TypeAlias = float | np.ndarray
"""A unit, bandwidth or centre: one number, or one for each coordinate of a row."""

Statistic: TypeAlias = Literal["moments", "mean", "quantile"]

Scales: TypeAlias = Callable[[], ResidualScales]
"""Gives each site's robust residual scale, which may take a pilot fit to find."""

SiteScale: TypeAlias = Callable[[], np.ndarray | None]
"""Gives that of one site; None for discrete rows."""


class Loss(eqx.Module):
    """A loss for each row, from the row's distribution under the parameters and its observed value.

    Subclass it with a `__call__` written in JAX. Float fields are traced, so changing one compiles nothing.

    Attributes:
        smooth: Whether it has second derivatives. Set it to False for a loss with kinks, whose Hessian
            automatic differentiation would silently give as 0.
        bounded: Whether it levels off far from the data. Such a loss gets robust starts, a search for
            several modes, and a check that the prior is proper.
        predictive: Whether it fits the whole distribution, so that the fit can give predictive intervals.

    Examples:
        >>> import jax.numpy as jnp
        >>> from postbayes.losses import Loss
        >>> class LogCosh(Loss):
        ...     predictive = False
        ...
        ...     def __call__(self, distribution, y):
        ...         residual = y - distribution.mean
        ...         return jnp.logaddexp(residual, -residual)
    """

    smooth: ClassVar[bool] = True
    bounded: ClassVar[bool] = False
    predictive: ClassVar[bool] = True

    # What the rest of the package may ask of a loss. The defaults suit a subclass of the user's.
    _takes: ClassVar[Capability] = Capability.LIKELIHOOD
    """The loss applies to a model that offers any of these."""

    _is_log_loss: ClassVar[bool] = False
    """Whether the loss is minus the log likelihood, so that the rate 1 is Bayes' rule and every row is believed."""

    _scores_density: ClassVar[bool] = False
    """Whether the loss is a log or a power of the density, and so reads every parameter of the distribution."""

    _fits_one_number: ClassVar[bool] = False
    """Whether the loss reads only each row's location, and so no parameter of the noise."""

    _fits_mean: ClassVar[bool] = False
    """Whether the loss's minimiser is the ordinary estimate, on which every row pulls in proportion to its residual."""

    _is_margin_loss: ClassVar[bool] = False
    """Whether the loss scores a classifier's margin. Such a loss has no scale, and the prior defines its fit."""

    _is_score_loss: ClassVar[bool] = False
    """Whether the loss reads the density's gradient in y. Then it is quadratic for an exponential family, and its
    weights do not depend on the parameters."""

    _scores_mixtures: ClassVar[bool] = False
    """Whether the loss can score a mixture of the model's distributions."""

    _reads_parameters: ClassVar[bool] = False
    """Whether the loss is a function of the parameters and the data, and so decides for itself what the rows are."""

    _collapses_only_on_ties: ClassVar[bool] = False
    """For a power of the density, whether it falls without limit only if many rows can be fitted exactly."""

    _minimiser: ClassVar[Statistic | None] = None
    """The statistic that minimises the loss on bare values. Ask `_closed_form`, which allows for a subclass."""

    _is_sum: ClassVar[bool] = True
    """False if a row's loss depends on the other rows."""
    _is_sealed: ClassVar[bool] = False
    """True if a fit may compute it by other means than the public methods."""

    def __check_init__(self) -> None:
        if self._is_sealed:
            refuse_overrides(type(self), ("__call__", "weights"), "losses.Loss")

    @abc.abstractmethod
    def __call__(self, distribution: Distribution, y: Array) -> Array:
        """The loss of each row."""

    def weights(self, distribution: Distribution, y: Array) -> Array:
        """How far each row is believed, from 1 (in full) to 0 (ignored)."""
        return jnp.ones(())

    def __repr__(self) -> str:
        return call_text(self)

    @property
    def _has_rows(self) -> bool:
        """False for a loss that gives only one total."""
        return True

    @property
    def _is_likelihood(self) -> bool:
        """Whether the rate 1 is right if the model is, as for a likelihood or a partial one."""
        return self._is_log_loss

    def _for_problem(self, problem: Problem) -> "Loss":
        """The loss that this one stands for on a problem."""
        problem.refuse_partial(repr(self))
        return self

    @property
    def _quantile_level(self) -> float | None:
        """The level of the quantile that a check loss fits."""
        return None

    @property
    def _estimand(self) -> Literal["mean", "bulk"] | float:
        """What the loss estimates: the mean, the centre of the rows that are no outliers, or a quantile's level."""
        return "bulk" if self.bounded else "mean"

    @property
    def _density_power(self) -> float | None:
        """The power to which the loss raises the density, if it does so and the power has been chosen."""
        return None

    @property
    def _power_rule(self) -> str | None:
        """The rule by which a fit is still to choose the power of the density."""
        return None

    def _at_default_power(self) -> "Loss":
        """The same loss with the default power in place of a rule."""
        return self

    @property
    def _stretches_tails(self) -> bool:
        """Whether a simulator makes up for discounted rows by stretching its tails under this loss."""
        return False

    @property
    def _is_built_in(self) -> bool:
        """False for a subclass of the user's, whose `__call__` no shortcut may bypass."""
        return type(self).__module__.startswith("postbayes.")

    @property
    def _closed_form(self) -> Statistic | None:
        """The statistic of bare values that may stand in for minimising the loss."""
        return self._minimiser if self._is_built_in else None

    @property
    def _reads_rows_singly(self) -> bool:
        """Whether the loss is known to read each row by itself, so that masked rows cannot reach it."""
        return self._is_built_in and (self._scores_density or self._fits_one_number)

    @property
    def _sums_over_blocks(self) -> bool:
        """Whether the loss's total may be added up over separate blocks of rows."""
        is_users_row_loss = not self._is_built_in and type(self)._bind is Loss._bind
        return self._reads_rows_singly or is_users_row_loss

    def _bind(self, problem: Problem, scales: Scales) -> "Scorer":
        """Check that the loss suits the problem, and freeze what it takes from the data."""
        self._check_model(problem)
        return SiteScorer(tuple(map(self._for_site, problem.y, scales_by_site(problem, scales))))

    def _for_site(self, y: np.ndarray, scale: SiteScale) -> "Loss":
        """The loss, checked against one site's responses and with its unit set for them."""
        return self

    def _check_model(self, problem: Problem) -> None:
        """Refuse a model with no rows."""
        if not problem.y:
            raise ModelError(
                f"The model has no observed site, so {self!r} has nothing to score. Pass the observed values "
                "in the data, or use the model as a prior with Gibbs(losses.Custom(...))."
            )


class Scorer(eqx.Module):
    """A bound loss: the compiled map from a model's state to the losses of all its rows."""

    is_pooled: ClassVar[bool] = False
    """Whether the loss compares the model with the sample as a whole, as a `PooledScorer` does."""

    @abc.abstractmethod
    def __call__(self, state: State) -> Array:
        """The loss of each row."""

    def row_losses(self, state: State, weights: Array) -> Array:
        """The derivative of the total loss in each row's weight, which for a sum is the row's own loss.

        Every total doubles when the weights do, so it is the weighted sum of these derivatives.
        """
        return self(state)

    def total(self, state: State, weights: Array) -> Array:
        """The weighted loss."""
        return jnp.sum(weights * self.row_losses(state, weights))

    @property
    def site_losses(self) -> tuple[Loss, ...]:
        """The bound loss of each observed site. It is empty unless each row is scored by its own distribution."""
        return ()

    def with_new_rows(self, points: np.ndarray) -> "Scorer":
        """A pooled loss with further rows, of weight 0."""
        raise NotImplementedError

    def new_row_losses(self, state: State, count: int) -> Array:
        """The loss that one observation would have at each of the last rows of a pooled loss."""
        return self(state)[-count:]

    def with_rounded_kinks(self) -> "Scorer | None":
        """For a divergence on cells, the same with each kink rounded off over its cell's standard error."""
        return None

    def warnings(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        """Warnings about the loss at these draws, shaped (draws, parameters)."""
        return []

    def weights(self, state: State) -> Array:
        """How far each row is believed."""
        return jnp.ones_like(self(state))

    @property
    def effort(self) -> int:
        """How many Normal rows' work one row takes."""
        return 1

    @property
    def choices(self) -> dict[str, Any]:
        """The settings that were taken from the data."""
        return {}


class SiteScorer(Scorer):
    """A loss on each observed site's distribution."""

    losses: tuple[Loss, ...]
    _effort: int = eqx.field(static=True, default=1)

    @property
    def effort(self) -> int:
        return self._effort

    @property
    def site_losses(self) -> tuple[Loss, ...]:
        return self.losses

    def __call__(self, state: State) -> Array:
        return by_row(state.sites, [loss(*site) for loss, site in zip(self.losses, state.sites, strict=True)])

    def weights(self, state: State) -> Array:
        weights = [loss.weights(*site) for loss, site in zip(self.losses, state.sites, strict=True)]
        return by_row(state.sites, weights)

    @property
    def choices(self) -> dict[str, Any]:
        return settings_of(self.losses)


class PooledScorer(Scorer):
    """A loss that is no sum over rows: n times a discrepancy between the model and the weighted sample.

    A row's "loss" is the derivative of that total in its weight. These add up to the total, and their gradients
    give the sandwich the variance that a pairwise loss needs. A subclass also defines `with_new_rows`.

    Attributes:
        counts: The rows' own weights.
    """

    counts: np.ndarray
    is_pooled: ClassVar[bool] = True

    def __call__(self, state: State) -> Array:
        return self.row_losses(state, jnp.asarray(self.counts))

    @abc.abstractmethod
    def row_losses(self, state: State, weights: Array) -> Array: ...


def scales_by_site(problem: Problem, scales: Scales) -> list[SiteScale]:
    """For each site, a function that finds its residual scale only when it is called."""
    return [lambda site=site: scales()[site] for site in range(len(problem.y))]


def settings_of(losses: Sequence[Loss]) -> dict[str, Any]:
    """The unit, centre and bandwidth of each site's bound loss, as far as it has them."""
    settings = {}
    for name in ("unit", "centre", "bandwidth"):
        by_site = [getattr(loss, name, None) for loss in losses]
        values = [np.asarray(value).tolist() for value in by_site if value is not None]
        if values:
            settings[name] = values[0] if len(values) == 1 else values
    return settings


def by_row(sites: tuple[Site, ...], values: list[Array]) -> Array:
    """Join one array for each site into one value a row."""
    rows = []
    for site, value in zip(sites, values, strict=True):
        shape = jnp.shape(value)
        if len(shape) > len(site.shape):
            raise ModelError(f"The loss gave an array of shape {shape} for rows of shape {site.shape}.")
        rows.append(jnp.broadcast_to(value, site.shape).ravel())
    return jnp.concatenate(rows)


def coordinate_axes(distribution: Distribution) -> tuple[int, ...]:
    """The last axes of an array of rows, along which the coordinates of one observation lie."""
    return tuple(range(-len(distribution.event_shape), 0))


def check_loss(owner: str, loss: Any, advice: str = "Wrap a function in losses.Custom.") -> None:
    """Refuse anything but a loss."""
    if not isinstance(loss, Loss):
        hint = "Add the brackets." if isinstance(loss, type) else advice
        raise ModelError(f"{owner} needs a loss such as losses.Beta(), not {loss!r}. {hint}")
