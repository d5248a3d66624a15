"""The `Unnormalised` model, whose density is known up to a constant that depends on the parameters."""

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
from postbayes._models.compiled import Blocks
from postbayes._models.distributions.implicit import Range, Unscaled
from postbayes._models.intractable import base
from postbayes._models.model import Capability
from postbayes._models.prediction import Forecast, Forecaster
from postbayes._models.problem import Anchors, Likelihood, Problem
from postbayes._models.programs.program import function_name, report_failures

_MAX_RAYS = 16
"""The most axes, and the most random directions, along which the density's tails are probed."""


@dataclass(frozen=True, eq=False, repr=False)
class Unnormalised(base.IidModel):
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
        object.__setattr__(self, "prior", base.check_prior("Unnormalised", self.prior))
        if not callable(self.log_density):
            raise ModelError(
                f"Unnormalised needs a function log_density(params, y), not {self.log_density!r}."
            )
        _parse_support(self.support)

    def __repr__(self) -> str:
        return f"Unnormalised({function_name(self.log_density)})"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            f"{asker} needs the normalising constant, which an Unnormalised model lacks. For continuous data use "
            "Robust(), Gibbs(losses.Stein()) or Gibbs(losses.ScoreMatching()); for discrete data, "
            "Gibbs(losses.DiscreteFisher()), which does not resist outliers."
        )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        support = _parse_support(self.support)
        y, units = base.usable_observations(rows, record)
        _check_in_support(y, units.index, support)
        if support.step:
            y = y.astype(np.int64)
        prior = base.TracedPrior.of(self.prior)
        traced = self._trace(prior.examples[0], y[0])
        family = _Family(traced, _tail_probes(y, units.frequency, support), support, y.shape[1:])
        self._check_finite(family, prior.examples[::8], y, units.index)
        record.choose(model=repr(self))
        return base.iid_problem(prior, y, units, family, Likelihood("unnormalised"), _NoForecast())

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster:
        return _NoForecast()

    def _trace(self, params: Blocks, observation: np.ndarray) -> Frozen:
        def scalar_log_density(params: Blocks, y: Array) -> Array:
            log_p = jnp.asarray(self.log_density(params, y), dtype=float)
            if log_p.size != 1:
                raise ModelError(
                    f"The log density of {self!r} should be one number for one observation, but has shape "
                    f"{log_p.shape}. Sum it over the observation's coordinates."
                )
            return log_p.reshape(())

        with report_failures(
            f"The log density of {self!r} failed, given the parameters {listing(params)} and an observation "
            f"of shape {observation.shape}. It must be written in jax.numpy."
        ):
            return freeze(scalar_log_density, params, np.array(observation))

    def _check_finite(self, family: "_Family", trials: list[Blocks], y: np.ndarray, labels: pd.Index) -> None:
        """Refuse a log density that is not finite in every row at any of these parameters."""
        if any(np.isfinite(_log_densities(family, params, y)).all() for params in trials):
            return
        is_invalid = ~np.isfinite(_log_densities(family, trials[0], y))
        raise ModelError(
            f"The log density of {self!r} is NaN or infinite in rows {listing(labels[is_invalid], 5)}, at "
            f"{base.format_parameters(trials[0])} and at other draws from the prior. Check the support, and "
            "that the prior keeps each parameter in its range."
        )


class _Family(eqx.Module):
    """The map from parameters to the distribution of one observation. The fields are those of `Unscaled`."""

    traced: Frozen
    probes: np.ndarray
    support: Range = eqx.field(static=True)
    event: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, params: Blocks) -> Unscaled:
        return Unscaled(self.traced, params, self.probes, self.support, self.event)


@compiled
def _log_densities(family: _Family, params: Blocks, y: Array) -> Array:
    return family(params).log_unscaled(y)


class _NoForecast(Forecaster):
    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        raise ModelError(
            "An Unnormalised model can neither simulate nor score new rows, since that takes its constant. "
            "Pass the fit's draws to a sampler of your own."
        )


def _parse_support(support: Any) -> Range:
    """The bounds and the step of a support, or an error if it is not of a kind that the losses can use."""
    if isinstance(support, list | tuple | range | np.ndarray):
        states = np.unique(np.asarray(support))
        is_whole = states.dtype.kind in "iuf" and states.size > 1 and (states == np.floor(states)).all()
        if is_whole and np.ptp(np.diff(states)) == 0:
            return Range(float(states[0]), float(states[-1]), int(states[1] - states[0]))
    constraint: Any = getattr(support, "base_constraint", support)
    if isinstance(constraint, type(constraints.boolean)):
        return Range(0.0, 1.0, 1)
    if isinstance(constraint, type(constraints.real)):
        return Range()
    has_bound = hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")
    low, high = getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
    is_scalar = isinstance(constraint, constraints.Constraint) and constraint.event_dim == 0
    if is_scalar and has_bound and np.ndim(low) == np.ndim(high) == 0:
        return Range(float(low), float(high), int(constraint.is_discrete))
    raise ModelError(
        "Unnormalised: support must be a NumPyro constraint with the same bounds for each coordinate, such as "
        "constraints.real, positive, interval(0, 1), nonnegative_integer or boolean, or evenly spaced whole "
        f"numbers such as (-1, 1), not {support!r}."
    )


def _check_in_support(y: np.ndarray, labels: pd.Index, support: Range) -> None:
    y = y.reshape(len(y), -1)
    is_outside = (y < support.low) | (y > support.high)
    if support.step:
        origin = support.low if math.isfinite(support.low) else 0
        is_outside |= (y - origin) % support.step != 0
    if is_outside.any():
        row, column = np.argwhere(is_outside)[0]
        steps = f" in steps of {support.step}" if support.step else ""
        raise DataError(
            f"The support runs from {support.low:g} to {support.high:g}{steps}, but the data have "
            f"{plural(int(is_outside.sum()), 'other value')} (first: {y[row, column]:g} in row {labels[row]})."
        )


def _tail_probes(y: np.ndarray, frequency: np.ndarray, support: Range) -> np.ndarray:
    """A far and a very far point on each of some rays from the data's centre, shaped (rays, 2, *event).

    The rays follow the axes and some random directions, wherever the support has no end.
    """
    signs = [sign for sign, end in [(1, support.high), (-1, support.low)] if math.isinf(end)]
    if not signs:
        return np.zeros((0, 2, *y.shape[1:]))
    columns = y.reshape(len(y), -1).T.astype(float)
    directions = np.eye(len(columns))[:_MAX_RAYS]
    if len(columns) > 1:
        random = np.random.default_rng(0).standard_normal((_MAX_RAYS, len(columns)))
        directions = np.vstack([directions, random if len(signs) == 2 else np.abs(random)])
    rays = np.vstack([sign * directions for sign in signs])
    centre = np.array([scales.median(column, frequency) for column in columns])
    scale = np.array([scales.spread(column, frequency) or 1.0 for column in columns])
    distances = np.array([1e3, 1e5] if support.step else [1e4, 1e8])  # Whole numbers overflow sooner.
    return (centre + scale * rays[:, None] * distances[:, None]).reshape(-1, 2, *y.shape[1:])
