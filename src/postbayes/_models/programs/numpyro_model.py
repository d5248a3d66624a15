"""NumPyro models: find the sites of a model function, refuse what cannot be fitted, and predict."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.core import Tracer
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_feasible

from postbayes._data.rows import Rows, TableOrArrays
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.freezing import Frozen, check_indexes, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import Blocks, Site, State
from postbayes._models.distributions.properties import mask_of, unwrap
from postbayes._models.prediction import Forecast, Forecaster
from postbayes._models.problem import Anchors, Problem
from postbayes._models.programs import program
from postbayes._models.programs.program import Program, ProgramForecaster, ProgramModel, RowWeights

ModelFunction: TypeAlias = Callable[..., object]

Message: TypeAlias = dict[str, Any]
"""NumPyro's record of one site: its `type`, `name`, distribution `fn`, `value` and so on."""


@dataclass(frozen=True, eq=False)
class NumPyroModel(ProgramModel):
    """A NumPyro model function, whose data are its keyword arguments."""

    function: ModelFunction

    _tag: ClassVar[str] = "numpyro"
    _called: ClassVar[str] = "a NumPyro model function"

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        return program.copy_arrays(rows.data)

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        model = _with_arguments(self.function, rows.data, optional=rows.reserved)
        with _report_failures(self.function):
            outline = _find_outline(model)
            data_factors, unassigned = program.assign_factors(outline.factors, rows)
            sites = outline.observed + data_factors
            record.choose(model=program.function_name(self.function), observed_sites=sites)
            return Program(
                run=partial(_evaluate_state, model, sites),
                shapes=outline.shapes,
                values=outline.values,
                sites=sites,
                forecaster=self._forecaster(tuple(outline.observed), rows) if outline.observed else None,
                improper=tuple(outline.improper),
                unassigned=unassigned,
                labels={},
            ).bind(rows, record)

    def _forecaster(self, sites: tuple[str, ...], rows: Rows) -> Forecaster:
        return NumPyroForecaster(sites, rows.reserved, self.function)


@dataclass(frozen=True)
class NumPyroForecaster(ProgramForecaster):
    """A forecaster that runs the model function on new arguments."""

    function: ModelFunction

    may_compute_response: ClassVar[bool] = True

    def _reads(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        parameters = inspect.signature(self.function).parameters
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        no_responses = {name: None for name in required if name in self.sites}
        model = _with_arguments(self.function, no_responses | program.copy_arrays(self.arguments(new)))

        def sites_and_mask(draw: Blocks) -> tuple[tuple[Site, ...], Array]:
            trace = _trace_at_values(model, draw)
            if response:
                for name in self.sites:
                    _check_observed_site(name, trace[name])
            sites, weights = _observed_sites(trace, self.sites)
            return sites, jnp.concatenate([site.present.ravel() for site in weights])

        with _report_failures(self.function):
            forecast, traced = self._trace_forecast(sites_and_mask, draws)
        draw = program.first_draw(draws)
        check_indexes(traced, draw)
        return replace(forecast, present=_evaluate_mask(traced, draw)) if response else forecast


@compiled
def _evaluate_mask(traced: Frozen, draw: Blocks) -> Array:
    return traced(draw)[1]


# Running the model


def _with_arguments(
    function: ModelFunction, data: Mapping[str, Any], optional: Sequence[str] = ()
) -> ModelFunction:
    """The function with the data as its keyword arguments. It need not take the `optional` ones."""
    signature = inspect.signature(function)
    unused = set(optional) - set(signature.parameters)
    arguments = {name: value for name, value in data.items() if name not in unused}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise DataError(
            f"The data must hold the model's arguments {listing(signature.parameters)}: {error}."
        ) from None
    return partial(function, **arguments)


def _report_failures(function: ModelFunction) -> AbstractContextManager[None]:
    return program.report_failures(f'The model "{program.function_name(function)}" failed on these data.')


def _trace(model: ModelFunction, value_of: Callable[[Message], Array | None]) -> dict[str, Message]:
    """Run the model, with each site set to the value that `value_of` gives for it unless that is None."""
    return handlers.trace(handlers.substitute(handlers.seed(model, 0), substitute_fn=value_of)).get_trace()


def _trace_at_values(model: ModelFunction, values: Blocks) -> dict[str, Message]:
    """Run the model at values on the user's scale, and check their shapes. Other latent sites get any valid value."""

    def check_shape(name: str, shape: tuple[int, ...]) -> None:
        if shape != jnp.shape(values[name]):
            raise DataError(
                f'"{name}" was fitted with shape {jnp.shape(values[name])}, but has shape {shape} for these '
                "data, so its draws do not apply to them."
            )

    def value_of(site: Message) -> Any:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name = site["name"]
        if name not in values:
            return init_to_feasible(site)
        shape = site["fn"].shape(site["kwargs"]["sample_shape"] or ())
        if len(shape) >= jnp.ndim(values[name]):  # Inside a scan, a site is one step of the whole value.
            check_shape(name, shape)
        return values[name]

    trace = _trace(model, value_of)
    for name, site in trace.items():
        if name in values and site["type"] == "sample":
            check_shape(name, jnp.shape(site["value"]))
    return trace


def _evaluate_state(
    model: ModelFunction, observed: list[str], blocks: Blocks
) -> tuple[State, tuple[RowWeights, ...]]:
    """Run the model at unconstrained blocks. Every sample site that is not `observed` counts as prior."""

    def constrain(site: Message) -> Any:
        is_latent = site["type"] == "sample" and site["name"] in blocks
        return biject_to(site["fn"].support)(blocks[site["name"]]) if is_latent else None

    trace = _trace(model, constrain)
    log_priors, log_jacobians, values = {}, {}, {}
    for name, site in trace.items():
        if site["type"] == "deterministic" or name in blocks:
            values[name] = site["value"]
        if site["type"] == "sample" and name not in observed:
            log_priors[name] = jnp.sum(_scale_of(site) * site["fn"].log_prob(site["value"]))
        if name in blocks:
            transform = biject_to(site["fn"].support)
            log_jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(blocks[name], site["value"]))
    sites, weights = _observed_sites(trace, observed)
    return State(log_priors, log_jacobians, values, sites), weights


def _observed_sites(
    trace: dict[str, Message], names: Sequence[str]
) -> tuple[tuple[Site, ...], tuple[RowWeights, ...]]:
    """The named sites as rows, with a harmless value in each masked row, and the rows' weights."""
    sites, weights = [], []
    for site in (trace[name] for name in names):
        distribution, present = _unmask(site["fn"])
        event, y = distribution.event_shape, jnp.asarray(site["value"])
        shape = jnp.broadcast_shapes(site["fn"].batch_shape, y.shape[: y.ndim - len(event)])
        y = jnp.broadcast_to(y.astype(int) if y.dtype == bool else y, shape + event)
        if present is not True:
            by_element = jnp.reshape(present, jnp.shape(present) + (1,) * len(event))
            y = jnp.where(by_element, y, distribution.support.feasible_like(y))
        if isinstance(distribution, dist.CategoricalLogits | dist.CategoricalProbs):
            y = y.astype(int)
        if _survives_flattening(distribution):
            sites.append(Site(distribution, y))
        else:
            sites.append(Site.of_log_density(jnp.broadcast_to(distribution.log_prob(y), shape)))
        scale = jnp.broadcast_to(_scale_of(site) * 1.0, shape)
        weights.append(RowWeights(scale, jnp.broadcast_to(present, shape)))
    return tuple(sites), tuple(weights)


def _scale_of(site: Message) -> Array | float:
    return 1.0 if site["scale"] is None else site["scale"]


def _unmask(distribution: dist.Distribution) -> tuple[Any, Array | bool]:
    """The distribution without its broadcasts and masks, and which of its rows are present."""
    present = True
    distribution = unwrap(distribution)
    while isinstance(distribution, dist.MaskedDistribution):
        present = present & mask_of(distribution)
        distribution = unwrap(distribution.base_dist)
    return distribution, present


def _survives_flattening(distribution: dist.Distribution) -> bool:
    """Whether JAX sees all of a distribution's parameters. A user's own class may keep some elsewhere."""
    if type(distribution).__module__.startswith("numpyro."):
        return True
    declared = {*distribution.gather_pytree_data_fields(), *distribution.gather_pytree_aux_fields()}
    return declared.issuperset(vars(distribution))


# Finding and checking the sites


class _Outline(NamedTuple):
    """The shapes of a model's unconstrained blocks, and the names of its sites by the part that they play."""

    shapes: dict[str, tuple[int, ...]]
    values: list[str]
    observed: list[str]
    factors: list[str]
    improper: list[str]


def _find_outline(model: ModelFunction) -> _Outline:
    """Find the model's sites by an abstract run, which compiles nothing."""
    outlines = []
    freeze(lambda: outlines.append(_classify_sites(_trace_at_values(model, {}))))
    return outlines[-1]


def _classify_sites(trace: dict[str, Message]) -> _Outline:
    outline = _Outline({}, [], [], [], [])
    for name, site in trace.items():
        _refuse_unfittable(name, site)
        if site["type"] == "deterministic":
            outline.values.append(name)
        if site["type"] != "sample":
            continue
        if not site["is_observed"]:
            transform = biject_to(site["fn"].support)
            outline.shapes[name] = tuple(transform.inverse_shape(jnp.shape(site["value"])))
            outline.values.append(name)
            if _is_improper(site["fn"]):
                outline.improper.append(name)
        elif isinstance(_unmask(site["fn"])[0], dist.Unit):
            outline.factors.append(name)
        else:
            _check_observed_site(name, site)
            outline.observed.append(name)
    return outline


def _is_improper(prior: dist.Distribution) -> bool:
    """Whether a prior is masked out altogether, or is flat on an unbounded support."""
    prior, present = _unmask(prior)
    while isinstance(prior, dist.Independent):
        prior = unwrap(prior.base_dist)
    support = getattr(prior.support, "base_constraint", prior.support)
    is_bounded = hasattr(support, "lower_bound") and hasattr(support, "upper_bound")
    return present is False or (isinstance(prior, dist.ImproperUniform) and not is_bounded)


def _refuse_unfittable(name: str, site: Message) -> None:
    if site["type"] == "plate":
        size, subsample_size = site["args"]
        if subsample_size not in (None, size):
            raise ModelError(
                f'The plate "{name}" subsamples, but a posterior needs every row. Remove subsample_size.'
            )
    if site["type"] in ("param", "mutable"):
        raise ModelError(f'"{name}" is a numpyro.{site["type"]}, which has no prior. Use numpyro.sample.')
    if site["type"] != "sample" or site["is_observed"]:
        return
    if name.endswith("_unobserved"):
        raise ModelError(
            f'"{name.removesuffix("_unobserved")}" uses obs_mask, which adds latent values with no prior. '
            "Use distribution.mask(...) or numpyro.handlers.mask instead."
        )
    if site["fn"].support.is_discrete:
        raise ModelError(
            f'"{name}" is a discrete latent variable. Sum it out, as MixtureSameFamily does for a '
            "mixture; or, if it is the response, pass its observed values in the data."
        )


def _check_observed_site(name: str, site: Message) -> None:
    if not site["is_observed"]:
        raise DataError(f'The data must hold the observed values of "{name}".')
    distribution, present = _unmask(site["fn"])
    y, batch_shape = site["value"], site["fn"].batch_shape
    shape = np.shape(y)[: np.ndim(y) - len(distribution.event_shape)]
    if np.prod(np.broadcast_shapes(shape, batch_shape)) != np.prod(shape):
        raise DataError(
            f'The observed site "{name}" has rows of shape {shape}, but its distribution has shape '
            f"{batch_shape}, so each value would be counted several times. Make the shapes agree."
        )
    if not np.prod(shape):
        raise DataError(f'The observed site "{name}" has no rows.')
    if not isinstance(y, Tracer) and not isinstance(present, Tracer):
        program.check_observed(name, y, distribution.support, present)
