"""The base class of losses, and what a loss becomes once it is bound to a problem."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._errors import ModelError
from postbayes._models.problem import Problem, Site, State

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
        if not problem.y:
            raise ModelError(
                f"The model has no observed site, so {self!r} has nothing to score. Pass the observed values "
                "in the data, or use the model as a prior with Gibbs(losses.Custom(...))."
            )
        return SiteScorer(
            tuple(self._for_site(y, lambda at=at: scales()[at]) for at, y in enumerate(problem.y))
        )

    def _for_site(self, y: np.ndarray, scale: Callable[[], np.ndarray | None]) -> "Loss":
        return self


class Scorer(eqx.Module):
    """A bound loss: the compiled map from a model's state to the losses of all its rows."""

    @abc.abstractmethod
    def __call__(self, state: State) -> Array:
        """The loss of each row."""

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
        units = [
            np.asarray(unit).tolist()
            for loss in self.losses
            if (unit := getattr(loss, "unit", None)) is not None
        ]
        return {"unit": units[0] if len(units) == 1 else units} if units else {}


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


def number(
    owner: str, name: str, value: Any, low: float, high: float = math.inf, *, closed: bool = False
) -> float:
    """A setting as a float strictly between two bounds, or equal to the lower one if that is `closed`."""
    is_scalar = issubclass(type(value), numbers.Real) or getattr(value, "shape", None) == ()
    if is_scalar and not isinstance(value, bool) and (low < value < high or (closed and value == low)):
        return float(value)
    wanted = f"of {low:g} or more" if closed else f"above {low:g}"
    wanted += f" and below {high:g}" if high < math.inf else ""
    raise ModelError(f"{owner}: {name} must be a number {wanted}, not {value!r}.")


def call_text(settings: Any) -> str:
    """The call that makes an object of settings, such as `Beta(power=0.25)`, leaving out those that are None."""
    values = {each.name: getattr(settings, each.name) for each in dataclasses.fields(settings)}
    shown = [
        f"{name}={value.tolist() if isinstance(value, np.ndarray) else value!r}"
        for name, value in values.items()
        if value is not None and not name.startswith("_")
    ]
    return f"{type(settings).__name__}({', '.join(shown)})"
