"""The base class of losses, and what a loss becomes once it is bound to a problem."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._errors import ModelError, listing
from postbayes._models.problem import Model, Problem, Site, State

Scales = Callable[[], tuple[np.ndarray | None, ...]]
"""Gives each site's robust residual scale, which may take a pilot fit to find."""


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

    def _bind(self, problem: Problem, scales: Scales) -> "Scorer":
        """Check that the loss suits the problem, and freeze what it takes from the data."""
        self._check_model(problem)
        return SiteScorer(
            tuple(self._for_site(y, lambda at=at: scales()[at]) for at, y in enumerate(problem.y))
        )

    def _for_site(self, y: np.ndarray, scale: Callable[[], np.ndarray | None]) -> "Loss":
        return self

    def _check_model(self, problem: Problem, also: str | None = None) -> None:
        """Refuse a model with no rows, or with no likelihood unless it is of the kind that the loss `also` takes."""
        if not problem.y:
            raise ModelError(
                f"The model has no observed site, so {self!r} has nothing to score. Pass the observed values "
                "in the data, or use the model as a prior with Gibbs(losses.Custom(...))."
            )
        if problem.only not in (None, also):
            raise without_likelihood(repr(self), problem)


def without_likelihood(asker: str, problem: Problem) -> ModelError:
    """The refusal of something that a simulator or an unnormalised model cannot serve, with what it can."""
    if problem.only == "simulates":
        return ModelError(
            f"{asker} needs a density, and a Simulator has none. Use Robust(), Gibbs(losses.MMD()) or "
            "Gibbs(losses.Energy())."
        )
    return ModelError(
        f"{asker} needs the normalising constant, which an Unnormalised model lacks. For continuous data use "
        "Robust(), Gibbs(losses.Stein()) or Gibbs(losses.ScoreMatching()); for discrete data, "
        "Gibbs(losses.DiscreteFisher()), which does not resist outliers."
    )


class Scorer(eqx.Module):
    """A bound loss: the compiled map from a model's state to the losses of all its rows."""

    @abc.abstractmethod
    def __call__(self, state: State) -> Array:
        """The loss of each row."""

    def under(self, state: State, weights: Array) -> Array:
        """The slope of the total loss in each row's weight, which for a sum is the row's own loss.

        Every total doubles when the weights do, so it is the weighted sum of these slopes.
        """
        return self(state)

    def doubts(self, model: Model, theta: np.ndarray) -> list[str]:
        """What the user should be told of the loss at these fitted parameters."""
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
        """What was taken from the data."""
        return {}


class SiteScorer(Scorer):
    """A loss on each observed site's distribution."""

    losses: tuple[Loss, ...]
    _effort: int = eqx.field(static=True, default=1)

    @property
    def effort(self) -> int:
        return self._effort

    def __call__(self, state: State) -> Array:
        return by_row(state.sites, [loss(*site) for loss, site in zip(self.losses, state.sites, strict=True)])

    def weights(self, state: State) -> Array:
        return by_row(
            state.sites, [loss.weights(*site) for loss, site in zip(self.losses, state.sites, strict=True)]
        )

    @property
    def choices(self) -> dict[str, Any]:
        return settings_of(self.losses)


def settings_of(losses: Sequence[Any]) -> dict[str, Any]:
    """The unit, centre and bandwidth of each site's bound loss, as far as it has them."""
    found = {}
    for name in ("unit", "centre", "bandwidth"):
        given = [getattr(loss, name, None) for loss in losses]
        if values := [np.asarray(each).tolist() for each in given if each is not None]:
            found[name] = values[0] if len(values) == 1 else values
    return found


def by_row(sites: tuple[Site, ...], values: list[Array]) -> Array:
    """Join one array for each site into one value a row."""
    rows = []
    for site, each in zip(sites, values, strict=True):
        if jnp.ndim(each) > len(site.shape):
            raise ModelError(
                f"The loss gave an array of shape {jnp.shape(each)} for rows of shape {site.shape}."
            )
        rows.append(jnp.broadcast_to(each, site.shape).ravel())
    return jnp.concatenate(rows)


def check_loss(owner: str, loss: Any, advice: str = "Wrap a function in losses.Custom.") -> None:
    """Refuse anything but a loss."""
    if not isinstance(loss, Loss):
        hint = "Add the brackets." if isinstance(loss, type) else advice
        raise ModelError(f"{owner} needs a loss such as losses.Beta(), not {loss!r}. {hint}")


def refuse_overrides(cls: type, methods: Sequence[str], base: str) -> None:
    """Refuse a user's subclass of a built-in class that redefines methods which a fit would not call."""
    own = itertools.takewhile(lambda each: not each.__module__.startswith("postbayes."), cls.__mro__)
    if names := [name for each in own for name in methods if name in vars(each)]:
        raise ModelError(
            f"{cls.__name__} redefines {listing(names)}, which the built-in class that it extends does not go "
            f"through, so the change would be ignored. Subclass {base} instead."
        )


def call_text(settings: Any, **usual: bool) -> str:
    """The call that makes an object of settings, such as `Beta(power=0.25)`, without those that are None or `usual`."""
    values = {each.name: getattr(settings, each.name) for each in dataclasses.fields(settings)}
    shown = [
        f"{name}={value.tolist() if isinstance(value, np.ndarray) else value!r}"
        for name, value in values.items()
        if value is not None and value is not usual.get(name) and not name.startswith("_")
    ]
    return f"{type(settings).__name__}({', '.join(shown)})"
