"""NumPyro models: find the sites of a model function, refuse what cannot be fitted, and bind it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_feasible

from postbayes._data.rows import Rows, TableOrArrays
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.freezing import Frozen, check_indexes, freeze
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, Error, ModelError, listing
from postbayes._models import programs
from postbayes._models.compiled import Blocks, Site, State
from postbayes._models.distributions import unwrap
from postbayes._models.prediction import Forecast, Forecaster
from postbayes._models.problem import Anchors, Problem
from postbayes._models.programs import Counted, Program, ProgramForecaster, ProgramModel, copy_arrays

Message = dict[str, Any]


@dataclass(frozen=True, eq=False)
class NumPyroModel(ProgramModel):
    """A NumPyro model function, whose data are its keyword arguments."""

    function: Callable[..., Any]

    _tag: ClassVar[str] = "numpyro"
    _called: ClassVar[str] = "a NumPyro model function"

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        return copy_arrays(rows.data)

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        arguments = _arguments(self.function, rows.data, spare=rows.reserved)
        with _faults_named(self.function):
            outline = _outline(self.function, arguments)
            roles = programs.roles(outline.factors, rows)
            sites = [*outline.observed, *(name for name, role in roles.items() if role == "data")]
            record.choose(model=_function_name(self.function), observed_sites=sites)
            program = Program(
                run=partial(_state_at, self.function, arguments, sites),
                shapes=outline.shapes,
                values=outline.values,
                sites=sites,
                forecaster=self._forecaster(tuple(outline.observed), rows) if outline.observed else None,
                improper=outline.improper,
                unassigned=tuple(name for name, role in roles.items() if role is None),
                labels={},
            )
            return programs.program_problem(program, rows)

    def _forecaster(self, sites: tuple[str, ...], rows: Rows) -> Forecaster:
        return NumPyroForecaster(sites, rows.reserved, self.function)


def _state_at(
    model: Callable[..., Any], arguments: dict[str, Any], sites: list[str], blocks: Blocks
) -> tuple[State, tuple[Counted, ...]]:
    """Run the model at these unconstrained blocks."""

    def constrained(site: Message) -> Any:
        is_latent = site["type"] == "sample" and site["name"] in blocks
        return biject_to(site["fn"].support)(blocks[site["name"]]) if is_latent else None

    return _state(_run(model, arguments, constrained), blocks, sites)


def _function_name(model: Callable[..., Any]) -> str:
    return getattr(model, "__name__", type(model).__name__)


@dataclass(frozen=True)
class _Outline:
    """The shapes of a model's unconstrained blocks, and the names of its other sites by their part."""

    shapes: dict[str, tuple[int, ...]]
    values: list[str]
    observed: list[str]
    factors: list[str]
    improper: tuple[str, ...]


def _outline(model: Callable[..., Any], arguments: dict[str, Any]) -> _Outline:
    """The model's sites, from one abstract run that compiles nothing."""
    outlines = []

    def look() -> tuple[()]:
        shapes, values, observed, factors, improper = {}, [], [], [], []
        for name, site in _trace(model, arguments, {}).items():
            _refuse_unfittable(name, site)
            if site["type"] == "deterministic":
                values.append(name)
            if site["type"] != "sample":
                continue
            inner, present = _unmasked(site["fn"])
            if not site["is_observed"]:
                shapes[name] = tuple(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"])))
                values.append(name)
                if _is_improper(inner, present):
                    improper.append(name)
            elif isinstance(inner, dist.Unit):
                factors.append(name)
            else:
                observed.append(name)
                _check_rows(name, site)
        outlines.append(_Outline(shapes, values, observed, factors, tuple(improper)))
        return ()

    freeze(look)
    return outlines[-1]


def _run(
    model: Callable[..., Any], arguments: dict[str, Any], value_of: Callable[[Message], Any]
) -> dict[str, Message]:
    supplied = handlers.substitute(handlers.seed(model, 0), substitute_fn=value_of)
    return handlers.trace(supplied).get_trace(**arguments)


def _trace(model: Callable[..., Any], arguments: dict[str, Any], values: Blocks) -> dict[str, Message]:
    """The sites at these values on the user's scale, whose shapes are checked."""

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
        if len(shape) >= jnp.ndim(values[name]):  # Inside a scan, this is one step of the whole value.
            check_shape(name, shape)
        return values[name]

    trace = _run(model, arguments, value_of)
    for name, site in trace.items():
        if name in values and site["type"] == "sample":
            check_shape(name, jnp.shape(site["value"]))
    return trace


def _state(
    trace: dict[str, Message], blocks: Blocks, observed: list[str]
) -> tuple[State, tuple[Counted, ...]]:
    log_priors, log_jacobians, values = {}, {}, {}
    for name, site in trace.items():
        if site["type"] == "deterministic" or name in blocks:
            values[name] = site["value"]
        if site["type"] == "sample" and name not in observed:
            scale = 1.0 if site["scale"] is None else site["scale"]
            log_priors[name] = jnp.sum(scale * site["fn"].log_prob(site["value"]))
        if name in blocks:
            change = biject_to(site["fn"].support).log_abs_det_jacobian(blocks[name], site["value"])
            log_jacobians[name] = jnp.sum(change)
    rows = [_rows(trace[name]) for name in observed]
    sites = tuple(site for site, _ in rows)
    return State(log_priors, log_jacobians, values, sites), tuple(counted for _, counted in rows)


def _rows(message: Message) -> tuple[Site, Counted]:
    """An observed site as rows, with a harmless value in each masked one."""
    inner, present = _unmasked(message["fn"])
    event, y = inner.event_shape, jnp.asarray(message["value"])
    shape = jnp.broadcast_shapes(message["fn"].batch_shape, y.shape[: y.ndim - len(event)])
    y = jnp.broadcast_to(y.astype(int) if y.dtype == bool else y, shape + event)
    if present is not True:
        y = jnp.where(
            jnp.reshape(present, jnp.shape(present) + (1,) * len(event)), y, inner.support.feasible_like(y)
        )
    if isinstance(inner, dist.CategoricalLogits | dist.CategoricalProbs):
        y = y.astype(int)
    if not _survives_flattening(inner):
        inner, y = dist.Unit(jnp.broadcast_to(inner.log_prob(y), shape)), jnp.zeros((*shape, 0))
    scale = 1.0 if message["scale"] is None else message["scale"]
    return Site(inner, y), Counted(jnp.broadcast_to(scale * 1.0, shape), jnp.broadcast_to(present, shape))


def _unmasked(distribution: Any) -> tuple[Any, Any]:
    """The distribution without its broadcasts and masks, and which of its rows are present."""
    present: Any = True
    distribution = unwrap(distribution)
    while isinstance(distribution, dist.MaskedDistribution):
        present = present & distribution._mask
        distribution = unwrap(distribution.base_dist)
    return distribution, present


def _survives_flattening(distribution: Any) -> bool:
    """A user's own class may keep parameters where JAX does not look. Then only its log density is kept."""
    if type(distribution).__module__.startswith("numpyro."):
        return True
    declared = {*distribution.gather_pytree_data_fields(), *distribution.gather_pytree_aux_fields()}
    return declared.issuperset(vars(distribution))


def _is_improper(distribution: Any, present: Any) -> bool:
    while isinstance(distribution, dist.Independent):
        distribution = unwrap(distribution.base_dist)
    support = getattr(distribution.support, "base_constraint", distribution.support)
    is_bounded = hasattr(support, "lower_bound") and hasattr(support, "upper_bound")
    return present is False or (isinstance(distribution, dist.ImproperUniform) and not is_bounded)


def _refuse_unfittable(name: str, site: Message) -> None:
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ModelError(
            f'The plate "{name}" subsamples, but a posterior needs every row. Remove subsample_size.'
        )
    if site["type"] in ("param", "mutable"):
        raise ModelError(f'"{name}" is a numpyro.{site["type"]}, which has no prior. Use numpyro.sample.')
    if site["type"] == "sample" and not site["is_observed"]:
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


def _check_rows(name: str, site: Message) -> None:
    inner, present = _unmasked(site["fn"])
    value, event = site["value"], inner.event_shape
    rows = np.shape(value)[: np.ndim(value) - len(event)]
    if np.prod(np.broadcast_shapes(rows, site["fn"].batch_shape)) != np.prod(rows):
        raise DataError(
            f'The observed site "{name}" has rows of shape {rows}, but its distribution has shape '
            f"{site['fn'].batch_shape}, so each value would be counted several times. Make the shapes agree."
        )
    if not np.prod(rows):
        raise DataError(f'The observed site "{name}" has no rows.')
    if not isinstance(value, jax.core.Tracer) and not isinstance(present, jax.core.Tracer):  # pyright: ignore
        programs.check_observed(name, np.asarray(value), inner.support, np.asarray(present))


def _arguments(model: Callable[..., Any], data: dict[str, Any], spare: list[str]) -> dict[str, Any]:
    """The data as the model's keyword arguments. The `spare` entries need not be among them."""
    signature = inspect.signature(model)
    arguments = {
        name: value for name, value in data.items() if name in signature.parameters or name not in spare
    }
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise DataError(
            f"The data must hold the model's arguments {listing(signature.parameters)}: {error}."
        ) from None
    return arguments


@contextmanager
def _faults_named(model: Callable[..., Any]) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        name = _function_name(model)
        raise ModelError(
            f'The model "{name}" failed on these data. {type(error).__name__}: {error}'
        ) from error


@dataclass(frozen=True)
class NumPyroForecaster(ProgramForecaster):
    """Predicts by running the model function on new arguments."""

    model: Callable[..., Any]

    may_compute_response: ClassVar[bool] = True

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        required = [
            name
            for name, parameter in inspect.signature(self.model).parameters.items()
            if parameter.default is parameter.empty
        ]
        absent = dict.fromkeys(set(required) & set(self.sites))
        arguments = _arguments(self.model, absent | copy_arrays(new), spare=[])

        def rows(draw: Blocks) -> tuple[tuple[Site, ...], Any]:
            trace = _trace(self.model, arguments, draw)
            for name in self.sites if response else ():
                if not trace[name]["is_observed"]:
                    raise DataError(f'The data must hold the observed values of "{name}".')
                _check_rows(name, trace[name])
            site_rows = [_rows(trace[name]) for name in self.sites]
            present = jnp.concatenate([counted.present.ravel() for _, counted in site_rows])
            return tuple(site for site, _ in site_rows), present

        with _faults_named(self.model):
            forecast, frozen = programs.forecast(self.sites, rows, draws)
        first = {name: np.array(values[0]) for name, values in draws.items()}
        check_indexes(frozen, first)
        return replace(forecast, present=_present(frozen, first)) if response else forecast


@compiled
def _present(frozen: Frozen, draw: Blocks) -> Any:
    return frozen(draw)[1]
