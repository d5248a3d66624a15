"""The one form that every model takes once it is bound to data."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import equinox as eqx
import numpy as np
import pandas as pd
from jax import Array
from numpyro.distributions import Distribution

from postbayes._errors import ModelError

Blocks = dict[str, Any]
"""Arrays by name."""

EXISTS = "the density exists"
"""The key of a log prior that is −∞ where the rows have no distribution, and 0 elsewhere."""


class Site(NamedTuple):
    """Observed rows, and their distribution, whose parameters broadcast against them."""

    distribution: Distribution
    y: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows, without that of one observation."""
        return self.y.shape[: self.y.ndim - len(self.distribution.event_shape)]


class State(NamedTuple):
    """A model at one value of its parameters.

    Attributes:
        log_priors: Each block's log prior, as the user wrote it. Other keys belong to no block.
        log_jacobians: What the change to unconstrained coordinates adds, for each block.
        values: The parameters and derived quantities, on the user's scale.
        sites: The observations.
        theta: The vector itself, once the state has come through a `Model`.
    """

    log_priors: Blocks
    log_jacobians: Blocks
    values: Blocks
    sites: tuple[Site, ...]
    theta: Any = None


class Model(eqx.Module):
    """The part of a problem that is compiled: a map from a flat unconstrained vector to a `State`.

    Attributes:
        function: A pytree that maps the unconstrained blocks to a `State`.
        layout: The name and shape of each block in the vector.
        fixed: Blocks that are held at a value and have no prior.
    """

    function: Callable[[Blocks], State]
    layout: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    fixed: Blocks = eqx.field(default_factory=dict)

    def __call__(self, theta: Array) -> State:
        return self.function(self.split(theta) | self.fixed)._replace(theta=theta)

    def log_prior(self, theta: Array) -> Array | float:
        """The log prior density of the vector, Jacobian included."""
        state = self(theta)
        terms = [*state.log_priors.items(), *state.log_jacobians.items()]
        return sum(term for name, term in terms if name not in self.fixed)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for _, shape in self.layout)

    def split(self, theta: Any) -> Blocks:
        """Cut a vector into its blocks."""
        blocks, start = {}, 0
        for name, shape in self.layout:
            blocks[name] = theta[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return blocks


@dataclass(frozen=True)
class Pilot:
    """A rough fit that outliers cannot move.

    Attributes:
        start: Its parameters.
        scales: For each site, the robust scale of each coordinate's residuals. It is 0 when most rows are
            fitted exactly, and None for discrete rows.
        others: Gives up to so many starts that may lie in other basins, the likeliest first.
    """

    start: np.ndarray
    scales: tuple[np.ndarray | None, ...]
    others: Callable[[int], list[np.ndarray]]


@dataclass(frozen=True)
class ConjugateForm:
    """A model with known tempered posteriors: y ~ N(xβ, σ²), β ~ N(mean, σ² root rootᵀ), σ² ~ IG(a, b).

    `unconstrained` maps draws of β and σ to the flat vector.
    """

    x: np.ndarray
    y: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    a: float
    b: float
    unconstrained: Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Forecast:
    """New rows made ready for prediction.

    Attributes:
        sites: A pytree that maps one of `draws` and one of `rows` to the sites of that row.
        draws: A pytree with draws first.
        rows: A pytree with rows first. A model that cannot be cut into rows has one, which holds them all.
        index: A label for each observation.
        outcome_index: A label for each coordinate of each observation.
        levels: The names of the categories, if the response has any.
        doubts: What the user should be told.
        present: Which observations are not masked; None if none is.
    """

    sites: Callable[[Any, Any], tuple[Site, ...]]
    draws: Any
    rows: Any
    index: pd.Index
    outcome_index: pd.Index
    levels: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    present: np.ndarray | None = None


class Predictor(abc.ABC):
    """What is left of a model without its rows: enough to predict from draws on the user's scale."""

    @abc.abstractmethod
    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        """Prepare new rows, which must hold the response if `response` is true."""


@dataclass(frozen=True)
class RowOptions:
    """The arguments of `fit` that say how to read the rows."""

    frequency: Any = None
    cluster: Any = None
    dropna: bool = False
    factors: Mapping[str, Literal["prior", "data"]] | None = None

    @property
    def reserved(self) -> list[str]:
        """The columns that `frequency` and `cluster` name, which are not the model's to use."""
        return [each for each in (self.frequency, self.cluster) if isinstance(each, str)]

    def refuse_factors(self) -> None:
        """For a kind of model that has none."""
        if self.factors:
            raise ModelError("factors is for NumPyro and PyMC models, and this model has none.")


@dataclass(frozen=True)
class Problem:
    """A prior on a flat vector, rows with their weights, and a map from the vector to the rows' distribution.

    Attributes:
        model: The compiled part.
        index: The label of each row, the rows of all sites in turn.
        y: Each site's observations.
        scale: The factor that the model itself puts on each row's loss.
        frequency: How many copies each row stands for; 0 for a masked row.
        cluster: The code of each row's independent unit, if rows are not independent.
        coordinates: A name for each coordinate of the vector, for messages.
        name: Turns `State.values`, with any leading axes, into the user's names.
        labels: For an array-valued name, the labels along each of its axes.
        data: Gives what a custom loss receives as its data.
        predictor: None if nothing is observed.
        pilot: A robust start, if the model knows how to find one.
        improper: The parameters whose prior has no finite mass.
        unassigned: Terms of the log density that the user has called neither prior nor data.
        levels: Known groupings of the rows, by name.
        effects: The blocks of latent values, which a few rows and the prior decide: group effects, imputed values
            and states.
        hyperparameters: In a program, the blocks that the rows inform only through those.
        complete_rows: Which rows read none of those; None if that is not known.
        as_written: The same problem with the rows that hold imputed values still among its data, as earlier
            releases saved it. None if there are no such rows.
        may_separate: Whether the likelihood's supremum may lie at infinity.
        noise_blocks: The blocks that set only the noise around the linear predictor; None if that is not known.
        mean_needs_noise: Whether the rows' mean depends on those blocks all the same.
        may_spike: Whether a row's density may be unbounded.
        noise_is_floored: Whether the priors are known to keep the noise from vanishing.
        integral_effort: How many Normal rows' work a row takes under a beta or gamma loss.
        held_scales: Residual scales from an earlier fit, to use in place of the pilot's.
        anchors: What the priors and coordinates took from the rows, to give to `bind` again.
        standardised: The blocks that are not in the user's units. `State.values` has them in those units.
        conjugate: The same model in closed form, if it has one.
        opaque: The values whose single elements mean nothing, as a network's weights. Such a posterior has
            countless modes.
        only: `simulates` or `unnormalised`, if that is all that the rows' distribution offers.
        prior_draws: Fixed draws of the vector from the prior, where no likelihood can find a start.
        simulate_on_host: For a simulator that cannot be compiled, maps `State.values` and keys, shaped
            (count, 2), to one observation for each key.
        bound_from: The model, data and options that `bind` was given, to bind it to more rows.
    """

    model: Model
    index: pd.Index
    y: tuple[np.ndarray, ...]
    scale: np.ndarray
    frequency: np.ndarray
    cluster: np.ndarray | None
    coordinates: Sequence[str]
    name: Callable[[Blocks], Blocks]
    labels: Mapping[str, tuple[tuple[str, ...], ...]]
    data: Callable[[], Mapping[str, Any]]
    predictor: Predictor | None
    pilot: Pilot | None = None
    improper: tuple[str, ...] = ()
    unassigned: tuple[str, ...] = ()
    levels: Mapping[str, pd.Categorical] = field(default_factory=dict)
    effects: tuple[str, ...] = ()
    hyperparameters: tuple[str, ...] = ()
    complete_rows: np.ndarray | None = None
    as_written: "Problem | None" = None
    may_separate: bool = False
    noise_blocks: tuple[str, ...] | None = None
    mean_needs_noise: bool = False
    may_spike: bool = True
    noise_is_floored: bool = False
    integral_effort: int = 1
    held_scales: tuple[np.ndarray | None, ...] | None = None
    anchors: Mapping[str, Any] | None = None
    standardised: tuple[str, ...] = ()
    conjugate: ConjugateForm | None = None
    opaque: tuple[str, ...] = ()
    only: Literal["simulates", "unnormalised"] | None = None
    prior_draws: np.ndarray | None = None
    simulate_on_host: Callable[[Blocks, np.ndarray], np.ndarray] | None = None
    bound_from: tuple[Any, Any, RowOptions] | None = None

    @property
    def has_density(self) -> bool:
        """Whether the rows have a normalised density, and so the model a likelihood."""
        return self.only is None

    @property
    def has_group_effects(self) -> bool:
        """Whether there are group effects or other latent values, which only the prior pins down."""
        return bool(self.effects)

    @property
    def count(self) -> int:
        """The number of observations, copies included."""
        return int(self.frequency.sum())

    def holding(self, blocks: set[str], values: set[str], at: np.ndarray) -> tuple["Problem", np.ndarray]:
        """Take these blocks out of the vector, fixed as in `at`, and hide these values.

        Also gives the positions in the old vector of the coordinates that remain.
        """
        positions = self.model.split(np.arange(self.model.size))
        kept = np.concatenate([each.ravel() for name, each in positions.items() if name not in blocks])
        model = Model(
            self.model.function,
            tuple(entry for entry in self.model.layout if entry[0] not in blocks),
            self.model.fixed | {name: at[positions[name]] for name in blocks},
        )
        smaller = replace(
            self,
            model=model,
            coordinates=[self.coordinates[position] for position in kept],
            name=lambda found: self.name({key: each for key, each in found.items() if key not in values}),
            improper=tuple(name for name in self.improper if name not in blocks),
            effects=tuple(name for name in self.effects if name not in blocks),
            pilot=None,
            prior_draws=None if self.prior_draws is None else self.prior_draws[:, kept],
        )
        return smaller, kept


def element_names(
    name: str, shape: tuple[int, ...], labels: Sequence[Sequence[str]] | None = None
) -> list[str]:
    """`b[0]`, `b[1]`, … for an array, and the bare name for a scalar."""
    if not shape:
        return [name]
    axes = labels or [[str(position) for position in range(length)] for length in shape]
    return [
        f"{name}[{', '.join(axes[axis][int(i)] for axis, i in enumerate(at))}]" for at in np.ndindex(shape)
    ]
