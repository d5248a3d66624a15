"""The one form that every model takes once it is bound to rows."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from postbayes._data.formulas import Formula, SmoothTerm
from postbayes._data.partitions.parts import Parts
from postbayes._data.rows import TableOrArrays
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.compiled import Blocks, CompiledModel, State
from postbayes._models.prediction import Forecaster, Predictor, RegressionForecaster
from postbayes._models.regression.profile import Profile

Labels = Mapping[str, tuple[tuple[str, ...], ...]]
"""For each array-valued name, the labels along each of its axes."""

Anchors = Mapping[str, Any]
"""What a model's priors and coordinates took from its rows. Binding again with them gives the same ones."""

ResidualScales = tuple[np.ndarray | None, ...]
"""For each site, the robust scale of each coordinate's residuals; None for discrete rows."""


@dataclass(frozen=True)
class Parameters:
    """What the flat, unconstrained vector means.

    Attributes:
        coordinates: A name for each of its elements, for messages.
        name: Turns `State.values`, with any leading axes, into the user's names.
        labels: The labels along the axes of those.
        improper: The parameters whose prior has no finite mass.
        standardised: The blocks that are not in the user's units. `State.values` has them in those units.
        opaque: The values whose single elements mean nothing, as a network's weights. Such a posterior has
            countless modes.
        prior_draws: Fixed draws of the vector from the prior, where no likelihood can find a start.
    """

    coordinates: Sequence[str]
    name: Callable[[Blocks], Blocks]
    labels: Labels = field(default_factory=dict)
    improper: tuple[str, ...] = ()
    standardised: tuple[str, ...] = ()
    opaque: tuple[str, ...] = ()
    prior_draws: np.ndarray | None = None


def in_order(names: Sequence[str], values: Blocks) -> Blocks:
    """The values with these names, in this order. It is `Parameters.name` for a model that renames nothing."""
    return {name: values[name] for name in names if name in values}


class PlainFormula(NamedTuple):
    """A formula that only picks the response and the predictors, for an update that is a model of its own.

    Attributes:
        reserved: The side columns, which a dot must leave out.
        is_binary: Whether the user said that the response is binary.
    """

    formula: Formula
    reserved: list[str]
    is_binary: bool


@dataclass(frozen=True)
class Data:
    """What was observed.

    Attributes:
        y: Each site's observations.
        columns: The table of the rows that take part, or the named arrays that the model was given.
        groupings: Known groupings of the rows, by name.
        formula: What to read from the table, if no model has been bound to it.
    """

    y: tuple[np.ndarray, ...]
    columns: TableOrArrays
    groupings: Mapping[str, pd.Categorical] = field(default_factory=dict)
    formula: PlainFormula | None = None

    @property
    def table(self) -> pd.DataFrame:
        """The columns of a model that takes a table."""
        assert isinstance(self.columns, pd.DataFrame)
        return self.columns

    def arrays(self) -> Mapping[str, Any]:
        """What a custom loss receives: the named arrays, or a table's numeric columns."""
        if not isinstance(self.columns, pd.DataFrame):
            return self.columns
        numeric = self.columns.select_dtypes(["number", "bool"])
        return {str(name): column.to_numpy(float, copy=True) for name, column in numeric.items()}

    def take(self, rows: np.ndarray) -> Self:
        """Some rows of a table, by position."""
        groupings = {name: grouping.take(rows) for name, grouping in self.groupings.items()}
        return replace(self, y=(self.y[0][rows],), columns=self.table.take(rows), groupings=groupings)


@dataclass(frozen=True)
class Likelihood:
    """What is known of the rows' distribution without evaluating it. The defaults assume the worst.

    Attributes:
        form: Whether the rows have a normalised `density`, an `unnormalised` one, only `simulations`, or only
            a `partial` likelihood, as in Cox's model.
        unassigned: Terms of the log density that the user has called neither prior nor data.
        noise_blocks: The blocks that set only the noise around the linear predictor; None if that is not known.
        limit_blocks: Other blocks, whose loss may be least at infinity, where the family is a simpler one.
        mean_needs_noise: Whether the rows' mean depends on the family's own parameters.
        spacing_blocks: The blocks that space ordered levels. A rare level may have part of one to itself, which is
            no leverage on the coefficients, and along which a bounded loss soon levels off.
        noise_is_floored: Whether the priors are known to keep the noise from vanishing.
        is_censored: Whether some rows may be known only by their bounds, so that their y is no observed value.
        may_separate: Whether the likelihood's supremum may lie at infinity.
        may_spike: Whether a row's density may be unbounded.
        is_quasi: Whether the rows' "density" is a loss for their mean alone, which has a meaning only once calibrated.
        integral_effort: How many Normal rows' work a row takes under a beta or gamma loss.
        simulate_on_host: For a simulator that cannot be compiled, maps `State.values` and keys, shaped
            (count, 2), to one observation for each key.
    """

    form: Literal["density", "unnormalised", "simulations", "partial"] = "density"
    unassigned: tuple[str, ...] = ()
    noise_blocks: tuple[str, ...] | None = None
    limit_blocks: tuple[str, ...] = ()
    mean_needs_noise: bool = False
    spacing_blocks: tuple[str, ...] = ()
    noise_is_floored: bool = False
    is_censored: bool = False
    may_separate: bool = False
    may_spike: bool = True
    is_quasi: bool = False
    integral_effort: int = 1
    simulate_on_host: Callable[[Blocks, np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class LatentValues:
    """Values that a few rows and the prior decide: group effects, imputed values and states.

    Attributes:
        blocks: Their blocks of the vector.
        hyperparameters: In a NumPyro or PyMC model, the blocks that the rows inform only through those.
        complete_rows: Which rows read no latent value; None if that is not known.
    """

    blocks: tuple[str, ...] = ()
    hyperparameters: tuple[str, ...] = ()
    complete_rows: np.ndarray | None = None


@dataclass(frozen=True)
class Pilot:
    """A rough fit that outliers cannot move.

    Attributes:
        start: Its parameters.
        scales: For each site, the robust scale of each coordinate's residuals. It is 0 when most rows are
            fitted exactly, and None for discrete rows.
        other_starts: Gives up to so many starts that may lie in other basins, the likeliest first.
    """

    start: np.ndarray
    scales: ResidualScales
    other_starts: Callable[[int], list[np.ndarray]]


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


class ExactPosterior(NamedTuple):
    """A posterior in closed form: draws of a few of its values, each row's weight, and what predicts from it."""

    draws: dict[str, np.ndarray]
    weights: pd.Series
    predictor: Predictor


class ExactConditioning(abc.ABC):
    """The means of a model with no finite vector of parameters, such as a process, to condition on its rows."""

    @abc.abstractmethod
    def condition(self, run: Run, *, rate: float = 1.0, robust: bool = False) -> ExactPosterior:
        """The posterior under the likelihood raised to this power, or else the one that resists outliers."""


@dataclass(frozen=True)
class Partitions:
    """All the rows of a regression, in blocks of numbers over which a loss is summed by passes.

    Attributes:
        parts: Each is a `regression.partitions.Partition`.
        size: The number of rows.
        count: The number of observations, copies included.
    """

    parts: Parts
    size: int
    count: int


@dataclass(frozen=True)
class Origin:
    """What it takes to bind the same model again.

    Attributes:
        anchors: None for a model whose priors take nothing from its rows.
        held_scales: Residual scales from an earlier fit, to use in place of the pilot's.
        bind_with_more: Takes the problem and more data, and does the work of `Problem.with_more_rows`.
        as_written: The same problem with the rows that hold imputed values still among its data, as earlier
            releases saved it. None if there are no such rows.
        bind_profile: Gives the problem of the same rows under another profile of their fixed effects.
    """

    anchors: Anchors | None = None
    held_scales: ResidualScales | None = None
    bind_with_more: "Callable[[Problem, Any], Problem] | None" = None
    as_written: "Problem | None" = None
    bind_profile: "Callable[[Profile, Record], Problem] | None" = None


@dataclass(frozen=True)
class Problem:
    """A model bound to its rows: all that an update works on.

    Attributes:
        model: The prior on a flat vector, and the map from that vector to the rows' distribution. The vector is
            empty for a process and for bare data.
        parameters: What the vector means.
        data: What was observed.
        units: The labels and the sampling design of the rows, those of all sites in turn.
        likelihood: What is known of their distribution.
        latent: The latent values among the parameters.
        origin: How to bind the model again.
        forecaster: What predicts from a draw; None if nothing is observed.
        pilot: A robust start, if the model knows how to find one.
        conjugate: The same model in closed form, if it has one.
        exact: How to condition without a vector, for a process.
        partitions: All the rows of a table that is not in memory. The other fields then hold a sample of them.
        profile: The fixed effects that were absorbed. The model is then the regression that they leave.
    """

    model: CompiledModel
    parameters: Parameters
    data: Data
    units: Units
    likelihood: Likelihood = Likelihood()
    latent: LatentValues = LatentValues()
    origin: Origin = Origin()
    forecaster: Forecaster | None = None
    pilot: Pilot | None = None
    conjugate: ConjugateForm | None = None
    exact: ExactConditioning | None = None
    partitions: Partitions | None = None
    profile: Profile | None = None

    @classmethod
    def without_parameters(cls, data: Data, units: Units, exact: ExactConditioning | None = None) -> Self:
        """The problem of a process, or of rows that come with no model."""
        return cls(CompiledModel(_empty_state, ()), Parameters((), dict), data, units, exact=exact)

    @property
    def y(self) -> tuple[np.ndarray, ...]:
        """Each site's observations."""
        return self.data.y

    @property
    def index(self) -> pd.Index:
        """The rows' labels."""
        return self.units.index

    @property
    def frequency(self) -> np.ndarray:
        """How many copies each row stands for; 0 for a masked row."""
        return self.units.frequency

    @property
    def scale(self) -> np.ndarray:
        """The factor on each row's loss."""
        return self.units.scale

    @property
    def count(self) -> int:
        """The number of observations, copies included."""
        return self.units.observations

    @property
    def has_parameters(self) -> bool:
        """Whether there is a vector to draw, and so a loss for each row."""
        return bool(self.model.layout)

    @property
    def has_density(self) -> bool:
        """Whether the rows have a normalised density, and so the model a likelihood."""
        return self.likelihood.form == "density"

    @property
    def is_partial(self) -> bool:
        """Whether the rows have only a partial likelihood, which compares each event with the rows then at risk."""
        return self.likelihood.form == "partial"

    @property
    def has_latent_values(self) -> bool:
        """Whether there are group effects or other latent values, which only the prior pins down."""
        return bool(self.latent.blocks)

    @property
    def regression(self) -> RegressionForecaster | None:
        """The formula and the family of a regression or a network."""
        return None if self.forecaster is None else self.forecaster.regression

    @property
    def smooths(self) -> tuple[SmoothTerm, ...]:
        """The penalised curves of a regression."""
        return () if self.regression is None else self.regression.design.smooths

    def refuse_partial(self, asker: str) -> None:
        """Raise an error if the rows have only a partial likelihood, where this `asker` needs their distribution."""
        if self.is_partial:
            raise ModelError(
                f'{asker} needs a distribution for each row, and family "cox" leaves the baseline hazard free. Use '
                'Calibrated(), Robust() or Bootstrap(). For a whole distribution, fit family="weibull".'
            )

    def with_frequency(self, frequency: np.ndarray) -> Self:
        """The problem with so many copies of each row. Its arrays keep their shapes, so nothing compiles anew."""
        return replace(self, units=self.units.with_frequency(frequency))

    def with_independent_rows(self) -> Self:
        """The problem without its clusters."""
        return replace(self, units=self.units.independent())

    def with_origin(self, **changes: Any) -> Self:
        """The problem with some fields of its `origin` changed."""
        return replace(self, origin=replace(self.origin, **changes))

    def with_profile(self, profile: Profile, record: Record) -> "Problem":
        """The problem with its fixed effects fitted otherwise."""
        assert self.origin.bind_profile is not None
        problem = self.origin.bind_profile(profile, record)
        return replace(problem, origin=replace(self.origin, anchors=problem.origin.anchors))

    def with_more_rows(self, more: Any) -> "Problem":
        """The model bound to its rows and then these, in the same coordinates and with the same priors.

        The result has no frequencies or clusters. Within each site, the added rows come last.
        """
        assert self.origin.bind_with_more is not None
        return self.origin.bind_with_more(self, more)

    def hold_fixed(self, blocks: set[str], values: set[str], theta: np.ndarray) -> tuple[Self, np.ndarray]:
        """The problem with these blocks fixed as in `theta` and out of the vector, and these values hidden.

        Also gives the positions in the old vector of the coordinates that remain.
        """
        positions = self.model.split(np.arange(self.model.size))
        kept = np.concatenate([block.ravel() for name, block in positions.items() if name not in blocks])
        model = CompiledModel(
            self.model.function,
            tuple((name, shape) for name, shape in self.model.layout if name not in blocks),
            self.model.fixed | {name: theta[positions[name]] for name in blocks},
        )
        whole = self.parameters

        def name_shown(all_values: Blocks) -> Blocks:
            return whole.name({name: value for name, value in all_values.items() if name not in values})

        parameters = replace(
            whole,
            coordinates=[whole.coordinates[position] for position in kept],
            name=name_shown,
            improper=tuple(name for name in whole.improper if name not in blocks),
            prior_draws=None if whole.prior_draws is None else whole.prior_draws[:, kept],
        )
        latent = replace(self.latent, blocks=tuple(name for name in self.latent.blocks if name not in blocks))
        return replace(self, model=model, parameters=parameters, latent=latent, pilot=None), kept


def _empty_state(blocks: Blocks) -> State:
    return State({}, {}, {}, ())
