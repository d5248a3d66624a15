"""A model whose density is known up to a constant that depends on the parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro.distributions import constraints

from postbayes._data import scales
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, plural
from postbayes._models import iid
from postbayes._models.compiled import Blocks
from postbayes._models.distributions.implicit import Range, Unscaled
from postbayes._models.model import Capability
from postbayes._models.prediction import Forecast, Forecaster
from postbayes._models.problem import Anchors, Likelihood, Problem

_MOST_AXES = 16


@dataclass(frozen=True, eq=False, repr=False)
class Unnormalised(iid.IidModel):
    """Independent rows from a density whose normalising constant is unknown.

    Fit it with `Robust()`, or with the `Stein`, `ScoreMatching` or `DiscreteFisher` loss. Parameters at which
    the density is seen to grow without limit, such as a negative precision, get no mass.

    Attributes:
        prior: A NumPyro distribution for each parameter, by name.
        log_density: `log_density(params, y)` gives the log density of one observation, leaving out any term
            without `y`. It is written in `jax.numpy`; derivatives are taken for you.
        support: The values that each coordinate of an observation can take. It is a NumPyro constraint, such
            as `positive`, `interval(0, 1)`, `nonnegative_integer` or `boolean`, or else evenly spaced whole
            numbers, such as `(-1, 1)` for spins.

    Examples:
        >>> import numpyro.distributions as dist
        >>> model = Unnormalised({"mu": dist.Normal(0, 10)}, lambda params, y: -((y - params["mu"]) ** 2) / 2)
    """

    prior: Mapping[str, dist.Distribution]
    log_density: Callable[[Mapping[str, Any], Any], Any]
    _: KW_ONLY
    support: Any = field(default_factory=lambda: constraints.real)

    _tag: ClassVar[str] = "Unnormalised"
    _called: ClassVar[str] = "the Unnormalised"
    _offers: ClassVar[Capability] = (
        Capability.PARAMETERS | Capability.IDENTIFIED | Capability.UNNORMALISED_DENSITY
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "prior", iid.checked_prior("Unnormalised", self.prior))
        if not callable(self.log_density):
            raise ModelError(
                f"Unnormalised needs a function log_density(params, y), not {self.log_density!r}."
            )
        _range(self.support)

    def __repr__(self) -> str:
        return f"Unnormalised({iid.function_name(self.log_density)})"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            f"{asker} needs the normalising constant, which an Unnormalised model lacks. For continuous data use "
            "Robust(), Gibbs(losses.Stein()) or Gibbs(losses.ScoreMatching()); for discrete data, "
            "Gibbs(losses.DiscreteFisher()), which does not resist outliers."
        )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        allowed = _range(self.support)
        y, units = iid.observations(rows, record)
        _check_within(y, units.index, allowed)
        if allowed.step:
            y = y.astype(np.int64)
        prior = iid.Prior.of(self.prior)
        function = self._trace(prior.example(0), y[0])
        family = _Family(function, _probes(y, units.frequency, allowed), allowed, y.shape[1:])
        self._check_finite(family, prior, y, units.index)
        record.choose(model=repr(self))
        return iid.iid_problem(prior, y, units, family, Likelihood("unnormalised"), _NoForecast())

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster:
        return _NoForecast()

    def _trace(self, params: Blocks, y: np.ndarray) -> Frozen:
        def scalar(values: Blocks, one: Array) -> Array:
            result = jnp.asarray(self.log_density(values, one), dtype=float)
            if result.size != 1:
                raise ModelError(
                    f"The log density of {self!r} should be one number for one observation, but has shape "
                    f"{result.shape}. Sum it over the observation's coordinates."
                )
            return result.reshape(())

        try:
            return freeze(scalar, params, np.array(y))
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"The log density of {self!r} failed, given the parameters {listing(params)} and an observation "
                f"of shape {y.shape}. It must be written in jax.numpy. {type(error).__name__}: {error}"
            ) from error

    def _check_finite(self, family: "_Family", prior: iid.Prior, y: np.ndarray, labels: pd.Index) -> None:
        for index in range(0, len(prior.draws), 8):
            if np.isfinite(_log_densities(family, prior.example(index), y)).all():
                return
        wrong = ~np.isfinite(_log_densities(family, prior.example(0), y))
        raise ModelError(
            f"The log density of {self!r} is NaN or infinite in rows {listing(labels[wrong], 5)}, at "
            f"{iid.values_text(prior.example(0))} and at other draws from the prior. Check the support, and that the "
            "prior keeps each parameter in its range."
        )


class _Family(eqx.Module):
    function: Frozen
    probes: np.ndarray
    allowed: Range = eqx.field(static=True)
    event: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, params: Blocks) -> Unscaled:
        return Unscaled(self.function, params, self.probes, self.allowed, self.event)


class _NoForecast(Forecaster):
    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        raise ModelError(
            "An Unnormalised model can neither simulate nor score new rows, since that takes its constant. "
            "Pass the fit's draws to a sampler of your own."
        )


def _range(support: Any) -> Range:
    """The bounds and the step of a support, or an error if it is not of a kind that the losses can use."""
    if isinstance(support, list | tuple | range | np.ndarray):
        states = np.unique(np.asarray(support))
        is_whole = states.dtype.kind in "iuf" and states.size > 1 and (states == np.floor(states)).all()
        if is_whole and np.ptp(np.diff(states)) == 0:
            return Range(float(states[0]), float(states[-1]), int(states[1] - states[0]))
    base: Any = getattr(support, "base_constraint", support)
    if isinstance(base, type(constraints.boolean)):
        return Range(0.0, 1.0, 1)
    low, high = getattr(base, "lower_bound", -math.inf), getattr(base, "upper_bound", math.inf)
    has_bound = hasattr(base, "lower_bound") or hasattr(base, "upper_bound")
    is_plain = (
        isinstance(base, constraints.Constraint)
        and base.event_dim == 0
        and np.ndim(low) == np.ndim(high) == 0
    )
    if is_plain and (has_bound or isinstance(base, type(constraints.real))):
        return Range(float(low), float(high), int(base.is_discrete))
    raise ModelError(
        "Unnormalised: support must be a NumPyro constraint with the same bounds for each coordinate, such as "
        "constraints.real, positive, interval(0, 1), nonnegative_integer or boolean, or evenly spaced whole "
        f"numbers such as (-1, 1), not {support!r}."
    )


def _check_within(values: np.ndarray, labels: pd.Index, allowed: Range) -> None:
    y = values.reshape(len(values), -1)
    wrong = (y < allowed.low) | (y > allowed.high)
    if allowed.step:
        wrong |= (y - (allowed.low if math.isfinite(allowed.low) else 0)) % allowed.step != 0
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        steps = f" in steps of {allowed.step}" if allowed.step else ""
        raise DataError(
            f"The support runs from {allowed.low:g} to {allowed.high:g}{steps}, but the data have "
            f"{plural(int(wrong.sum()), 'other value')} (first: {y[row, column]:g} in row {labels[row]})."
        )


def _probes(y: np.ndarray, frequency: np.ndarray, allowed: Range) -> np.ndarray:
    """Pairs of points on rays from the data's centre, along the axes and some other directions that never end."""
    columns = y.reshape(len(y), -1).T * 1.0
    size = len(columns)
    signs = [sign for sign, end in [(1, allowed.high), (-1, allowed.low)] if math.isinf(end)]
    if not signs:
        return np.zeros((0, 2, *y.shape[1:]))
    others = np.random.default_rng(0).standard_normal((_MOST_AXES if size > 1 else 0, size))
    rays = np.vstack([np.eye(size)[:_MOST_AXES], others if len(signs) == 2 else np.abs(others)])
    rays = np.vstack([sign * rays for sign in signs])
    centre = np.array([scales.median(column, frequency) for column in columns])
    unit = np.array([scales.spread(column, frequency) or 1.0 for column in columns])
    reach = np.array([1e3, 1e5] if allowed.step else [1e4, 1e8])  # Whole numbers overflow sooner.
    return (centre + unit * rays[:, None] * reach[:, None]).reshape(-1, 2, *y.shape[1:])


@compiled
def _log_densities(family: _Family, params: Blocks, y: Array) -> Array:
    return family(params).log_unscaled(y)
