"""The interface of a family."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpyro.distributions import Distribution

from postbayes._data.formulas import Known
from postbayes._data.formulas.known import INTERVAL, LEFT, RIGHT
from postbayes._data.side_columns import other_values
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.regression.families.links import (
    LINKS,
    LOG_PART,
    LOGIT_PART,
    CanonicalLink,
    PartLink,
)

ANY_CENSORING = (LEFT, RIGHT, INTERVAL)


class Prior(Protocol):
    """The part of a NumPyro distribution that a prior needs."""

    @property
    def support(self) -> Any: ...

    def log_prob(self, value: Array, /) -> Any: ...


class FlooredLogNormal(eqx.Module):
    """A log-normal parameter above a floor, as a function of a standard Normal coordinate."""

    median: float
    log_sd: float
    floor: float = 0.0

    def __call__(self, coordinate: Array) -> Array:
        return self.floor + self.median * jnp.exp(self.log_sd * coordinate)


class Extra(NamedTuple):
    """The defaults for one of a family's own parameters.

    Attributes:
        prior: Its prior in a regression. The parameter has the support of this, which may be any.
        start: Its initial value. The parameter has the shape of this.
        network_prior: Its prior in a network; None if a network cannot have it.
    """

    prior: Prior
    start: float | np.ndarray
    network_prior: FlooredLogNormal | None = None


class RoughResiduals(NamedTuple):
    """What a robust fit leaves of a continuous response, or of shares of successes.

    Attributes:
        fitted: Each row's fitted centre, on the response's own scale.
        mad: The MAD of `y - fitted`; 0 if most rows are fitted exactly.
        noise: The positive scale of the residuals on the scale of η.
    """

    link: str
    y: np.ndarray
    fitted: np.ndarray
    frequency: np.ndarray
    mad: float
    noise: float


class PlainRows(NamedTuple):
    """Rows as those of an ordinary `family`, whose link describes their mean. Only those that are `used` count."""

    family: "Family"
    y: np.ndarray
    is_used: np.ndarray


class Response(NamedTuple):
    """A formula's left side as a family reads it. `family` and `label` are the names for messages."""

    family: str
    label: str
    column: pd.Series
    known: Known = Known()
    levels: tuple[str, ...] = ()

    def numbers(self) -> np.ndarray:
        """The values as floats. Labels are refused."""
        if isinstance(self.column.dtype, pd.CategoricalDtype):
            better = "bernoulli" if self.column.nunique() == 2 else "categorical"
            raise DataError(
                f'Family "{self.family}" needs numbers, but "{self.label}" holds the labels '
                f'{listing(self.column.cat.categories)}. Use Regression(formula, family="{better}") '
                f"(--family {better})."
            )
        return self.column.to_numpy(dtype=float)

    def level_codes(self, advice: str = "") -> np.ndarray:
        """Each value's position among the levels."""
        codes = pd.Index(self.levels).get_indexer(np.asarray(as_labels(self.column)))
        self.require(codes >= 0, f"one of {listing(self.levels)}", advice)
        return codes.astype(np.int64)

    def require(self, is_valid: np.ndarray, needs: str, advice: str = "") -> None:
        """Refuse the response unless every row is valid."""
        if not is_valid.all():
            invalid = other_values(self.column, ~is_valid)
            message = f'Family "{self.family}" needs {needs}, but "{self.label}" has {invalid}. {advice}'
            raise DataError(message.rstrip())


@dataclass(frozen=True)
class Family(abc.ABC):
    """One kind of response. A subclass gives its `links`, `distribution` and `variance`, and what else differs.

    Code elsewhere asks these questions, and never compares a family's name. If the distribution is of a new class,
    the family's file also gives its closed forms to `distributions.register`.

    Attributes:
        links: The names of the links that it allows, the usual one first.
        extras: The names of its parameters other than the linked one. One called `sigma` is taken for the scale
            of the noise, which shares the handling of the Gaussian's.
        probabilities: Those of the extras that are probabilities. The others are positive.
        location_extras: Those of the extras that move the response as the coefficients do, and are calibrated jointly
            with them. The others set only the noise.
        limit_extras: Those of the location extras that may run to a limit at which the family is a simpler one.
        separable_parts: Those of them whose formulas are logistic regressions, in which such a run is separation.
        support: The bounds of the response.
        models_zeros: Whether the zeros have a parameter of their own.
        mean_follows_link: Whether the response's mean is a multiple of the one that the link describes.
        is_discrete: Whether the response takes separate values.
        is_quasi: Whether it describes only the mean, by a loss that is no likelihood.
        has_levels: Whether the response is a label, coded by its position among the levels.
        is_binary: Whether there are exactly two levels.
        is_multinomial: Whether each level after the first has a linear predictor of its own.
        is_ordinal: Whether the levels have an order, and `cutpoints` between them take the intercept's place.
        has_trials: Whether the response counts successes, out of the trials that the formula gives.
        takes_errors: Whether known standard errors may be added to `sigma`, by `y | se(s)`.
        censorings: The kinds of censored row that it can score, out of `LEFT`, `RIGHT` and `INTERVAL`.
        takes_entry: Whether it can score rows that came under watch late, by `Surv(start, stop, event)`.
        is_partial: Whether it leaves the baseline hazard free, and so has only a partial likelihood.
        has_normal_noise: Whether the response is its mean plus Normal noise of sd `sigma`.
        models_normal_value: Whether `modelled_value` is.
        has_constant_variance: Whether `variance` is the same at every mean.
        has_heavy_tails: Whether its likelihood estimates something nearer to the median than to the mean.
        canonical_link: Its canonical link, if it then has no parameters but the coefficients.
        mean_needs_noise: As in `Likelihood`, like `may_spike` and `integral_effort`.
    """

    name: str

    links: ClassVar[tuple[str, ...]]
    extras: ClassVar[tuple[str, ...]] = ()
    probabilities: ClassVar[tuple[str, ...]] = ()
    location_extras: ClassVar[tuple[str, ...]] = ()
    limit_extras: ClassVar[tuple[str, ...]] = ()
    separable_parts: ClassVar[tuple[str, ...]] = ()
    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    models_zeros: ClassVar[bool] = False
    mean_follows_link: ClassVar[bool] = True
    is_discrete: ClassVar[bool] = False
    is_quasi: ClassVar[bool] = False
    has_levels: ClassVar[bool] = False
    is_binary: ClassVar[bool] = False
    is_multinomial: ClassVar[bool] = False
    is_ordinal: ClassVar[bool] = False
    has_trials: ClassVar[bool] = False
    takes_errors: ClassVar[bool] = False
    censorings: ClassVar[tuple[int, ...]] = ()
    takes_entry: ClassVar[bool] = False
    is_partial: ClassVar[bool] = False
    has_normal_noise: ClassVar[bool] = False
    models_normal_value: ClassVar[bool] = False
    has_constant_variance: ClassVar[bool] = False
    has_heavy_tails: ClassVar[bool] = False
    canonical_link: ClassVar[CanonicalLink | None] = None
    mean_needs_noise: ClassVar[bool] = False
    may_spike: ClassVar[bool] = False
    integral_effort: ClassVar[int] = 1

    # The model.

    def parameter(self, link: str, eta: Array) -> Any:
        """What `distribution` takes first."""
        return LINKS[link].parameter(eta)

    @abc.abstractmethod
    def distribution(self, parameter: Array, /, *extras: Any, **named_extras: Any) -> Distribution:
        """The rows' distribution from `parameter`, and from the extras and any `trials`, given by name."""

    def predicted(self, fitted: Distribution, levels: tuple[str, ...]) -> Distribution:
        """A new row's distribution, given the one that would score it in a fit and the response's levels."""
        return fitted

    def defaults(self, sigma: float, levels: tuple[str, ...]) -> dict[str, Extra]:
        """The priors and starts of the extras, given the `noise_scale` and the response's levels."""
        return {}

    @property
    def parts(self) -> tuple[str, ...]:
        """The extras that may be given a formula."""
        return self.extras

    def part_link(self, name: str) -> PartLink:
        """The link of one of the extras, if it is given a formula."""
        return LOGIT_PART if name in self.probabilities else LOG_PART

    # Reading the response.

    def for_response(self, y: pd.Series) -> str:
        """The name of the family that fits this response when this one is asked for."""
        return self.name

    def learn_levels(self, y: pd.Series, label: str, frequency: np.ndarray | None = None) -> tuple[str, ...]:
        """The response's levels, the baseline first."""
        return ()

    def code(self, y: pd.Series, known: Known, label: str, levels: tuple[str, ...]) -> np.ndarray:
        """Check the response, and turn it into the numbers that the distribution scores."""
        if (known.trials is not None) != self.has_trials:
            raise ModelError(
                'Families "binomial" and "beta_binomial" go with a left side such as cbind(successes, failures) or '
                f'successes | trials(n), but the family is "{self.name}" and the left side is "{label}". '
                'For a response of 0 and 1 use family="bernoulli".'
            )
        self.check_conditions(known, y.index, label)
        self._check_censoring(known, y.index, label)
        return self.checked_values(Response(self.name, label, y, known, levels))

    def checked_values(self, response: Response) -> np.ndarray:
        """The part of `code` that differs between families."""
        return response.numbers()

    def check_conditions(self, known: Known, index: pd.Index, label: str) -> None:
        """Refuse numbers of trials that are not whole, and standard errors that are negative or do not apply."""
        if known.strata is not None and not self.is_partial:
            raise ModelError(
                f'strata() in a formula gives each stratum its own baseline hazard under family="cox", and this family '
                f'is "{self.name}". Write the column as a predictor. The strata of a survey go in fit(..., strata=).'
            )
        if known.trials is not None:
            trials = Response(self.name, label, pd.Series(known.trials, index))
            trials.require(is_count(known.trials), "whole numbers of trials")
        if known.errors is not None:
            if not self.takes_errors:
                raise ModelError(
                    f'se() is for the families "gaussian" and "student", not "{self.name}". Give the estimates on '
                    "the scale of their standard errors, such as that of log odds ratios."
                )
            errors = Response(self.name, label, pd.Series(known.errors, index))
            errors.require(known.errors >= 0, "standard errors of 0 or more")

    def _check_censoring(self, known: Known, index: pd.Index, label: str) -> None:
        """Refuse the kinds of censoring that the family cannot score."""
        if known.censoring is None:
            return
        others = 'the continuous families, such as "weibull", "lognormal" and "gaussian"'
        if not self.censorings:
            raise ModelError(
                f'Family "{self.name}" takes no censoring, which "{label}" asks for. That is for {others}.'
            )
        if known.entry is not None and not self.takes_entry:
            raise ModelError(
                f'Family "{self.name}" takes no delayed entry, which "{label}" asks for. That is for {others}.'
            )
        for code, kind in {LEFT: "left", RIGHT: "right", INTERVAL: "interval"}.items():
            is_of_kind = known.censoring == code
            if code not in self.censorings and is_of_kind.any():
                raise DataError(
                    f'Family "{self.name}" takes no {kind}-censored rows, but "{label}" has {int(is_of_kind.sum()):,} '
                    f"(first: row {index[is_of_kind.argmax()]}). They are for {others}."
                )

    def check_variation(self, y: np.ndarray, label: str, record: Record) -> None:
        """Refuse coded responses that together leave some part of the family nothing to fit."""
        return

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        """Tell the user what the coefficients are about, if the formula does not show it."""
        return

    # For the rough fits that set starts and default priors. These are in NumPy.

    def plain_rows(self, y: np.ndarray) -> PlainRows:
        """The rows that show the linear predictor. The methods below are asked of their family."""
        return PlainRows(self, y, np.ones(y.size, dtype=bool))

    @abc.abstractmethod
    def variance(self, mean: np.ndarray) -> np.ndarray:
        """The variance function V(μ) of one trial, up to a constant. It is NaN where the mean is impossible."""

    def fitted_variance(self, mean: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The variance function, with any parameter of its shape estimated from these residuals."""
        return self.variance(mean)

    def modelled_value(self, y: np.ndarray, trials: np.ndarray | None) -> np.ndarray:
        """The quantity whose mean μ the link describes."""
        return y

    def log_jacobian(self, y: np.ndarray) -> np.ndarray:
        """The log of `modelled_value`'s derivative in a continuous response."""
        return np.zeros(y.size)

    def linearise(self, y: np.ndarray, trials: np.ndarray | None, link: str) -> np.ndarray:
        """A rough and finite image of the response on the scale of η."""
        return LINKS[link].predictor(self.modelled_value(y, trials))

    def centre(self, eta: np.ndarray, link: str) -> np.ndarray:
        """The typical value of a continuous response."""
        return LINKS[link].mean(eta)

    def noise_scale(self, residuals: RoughResiduals) -> float:
        """A positive, robust scale of a continuous response's noise, in whatever terms `defaults` wants it."""
        return residuals.noise

    def has_units(self, link: str) -> bool:
        """Whether η changes its scale with the units of the response."""
        return LINKS[link].has_units

    # What follows from the above.

    def has_fixed_unit(self, link: str) -> bool:
        """Whether coefficients are log odds or log rates, which separation can send to infinity."""
        return self.is_discrete and not self.has_units(link)

    @property
    def may_separate(self) -> bool:
        """Whether a level's responses may all lie at a bound, which sends its coefficient to infinity."""
        return self.is_discrete or self.is_quasi or self.models_zeros or self.is_partial

    @property
    def is_unbounded(self) -> bool:
        """Whether the response may be any real number."""
        return self.support == (-np.inf, np.inf)

    @property
    def counts_successes(self) -> bool:
        """Whether the response is a share of one or more trials, and so can hold no gross error."""
        return self.is_binary or self.has_trials


def require_events(known: Known, label: str) -> None:
    """Refuse a table whose rows are all censored on the same side, which bounds the response and no more."""
    if known.censoring is None:
        return
    for code, side in {LEFT: "left", RIGHT: "right"}.items():
        if (known.censoring == code).all():
            raise DataError(
                f'"{label}" has no events: every row is {side}-censored, so there is nothing to fit. In '
                "Surv(time, event), an event is 1 or True, and a censored time 0 or False. In y | cens(c) it is the "
                "other way round."
            )


def positive_or_nan(mean: Array) -> Array:
    """The mean, or NaN where a link has proposed one at which the likelihood must be undefined."""
    return jnp.where(mean > 0, mean, jnp.nan)


def is_count(values: np.ndarray) -> np.ndarray:
    """Which values are whole numbers of 0 or more."""
    return (values >= 0) & (values == np.floor(values))


def as_labels(y: pd.Series) -> pd.Categorical:
    """The values as text, in which 1 and 1.0 are the same."""
    labels = pd.Categorical(y)
    return labels.rename_categories(lambda level: f"{level:.15g}" if isinstance(level, float) else str(level))
