"""PyMC models: read their `pm.Data`, describe them as programs, and predict at new values of the `pm.Data`.

The model's own graphs give the prior, the transforms and the derived quantities.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pymc as pm
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import as_tensor_variable

from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import PyTree
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, suggestion
from postbayes._models.compiled import Blocks, Site, State
from postbayes._models.prediction import Forecast, SpreadVariables
from postbayes._models.problem import Labels, Problem
from postbayes._models.programs import program
from postbayes._models.programs import pymc_graphs as graphs
from postbayes._models.programs.program import Program, ProgramForecaster, RowWeights
from postbayes._models.programs.pymc_graphs import SharedValues, Substitution, Variable

# Reading the data


def copy_data(model: pm.Model, rows: Rows) -> dict[str, np.ndarray]:
    """Copy each `pm.Data`'s value, as the user's data override it, and any side columns among those data."""
    given, side = rows.data, {}
    shared = [variable for variable in model.data_vars if isinstance(variable, SharedVariable)]
    held = {str(variable.name): np.array(variable.get_value()) for variable in shared}
    if isinstance(given, Mapping | pd.DataFrame):
        side = program.copy_arrays(
            {name: given[name] for name in rows.reserved if name in given and name not in held}
        )
        others = [name for name in given if name not in side]
        given = given[others] if isinstance(given, pd.DataFrame) else {name: given[name] for name in others}
    return held | _check_overrides(held, given) | side


def _check_overrides(held: Mapping[str, np.ndarray], given: Any) -> dict[str, np.ndarray]:
    """The user's values for some of the model's `pm.Data`, as arrays that can take their place."""
    if isinstance(given, pd.DataFrame):
        # A table may have other columns too. If none is a `pm.Data`, the first is refused by name below.
        given = {name: column for name, column in given.items() if name in held} or dict(given.items())
    if not isinstance(given, Mapping | None):
        raise DataError(
            f"A PyMC model holds its data, so it takes None, or a dict of values for its pm.Data, not "
            f"{type(given).__name__}. The order is fit(model, None, update)."
        )
    return {name: _check_override(name, value, held) for name, value in (given or {}).items()}


def _check_override(name: str, value: Any, held: Mapping[str, np.ndarray]) -> np.ndarray:
    if name not in held:
        raise DataError(f'"{name}" is not a pm.Data of the model. {suggestion(name, held)}')
    old = held[name]
    try:
        floats = np.ma.filled(np.ma.array(value, dtype=float), np.nan)
    except (TypeError, ValueError):
        raise DataError(f'"{name}" must hold numbers.') from None
    if not np.isfinite(floats).all() and not np.array_equal(floats, old, equal_nan=True):
        raise DataError(f'"{name}" has missing or infinite values.')
    if floats.ndim != old.ndim:
        raise DataError(f'"{name}" has shape {floats.shape}, but its pm.Data has shape {old.shape}.')
    new = floats.astype(old.dtype)
    if old.dtype.kind != "f" and (new != floats).any():
        raise DataError(f'"{name}" is a pm.Data of dtype {old.dtype}, which cannot hold these values.')
    return new


def _shared_values(model: pm.Model, data: Mapping[str, np.ndarray]) -> SharedValues:
    """The model's `pm.Data` at these values, and the lengths that they give to its dimensions."""
    values = {variable: data[variable.name] for variable in model.data_vars if variable.name in data}
    lengths: dict[str, dict[str, int]] = {}
    for variable, value in values.items():
        for dim, length in zip(model.named_vars_to_dims.get(variable.name, ()), value.shape, strict=False):
            lengths.setdefault(dim, {})[variable.name] = length
    for dim, by_name in lengths.items():
        dim_length = model.dim_lengths.get(dim)
        if not isinstance(dim_length, SharedVariable):
            continue
        if len(set(by_name.values())) > 1:
            raise DataError(
                f'{listing(by_name)} share the dimension "{dim}", but have lengths '
                f"{list(by_name.values())}. Give new values for all of them."
            )
        values[dim_length] = np.array(max(by_name.values()), dtype=dim_length.type.dtype)
    return values


def _names(variables: Iterable[Variable]) -> list[str]:
    return [variable.name for variable in variables]


# Binding


def bind(model: pm.Model, rows: Rows, record: Record) -> Problem:
    """Refuse what cannot be fitted, and make the model a problem."""
    _refuse_unfittable(model)
    values = _shared_values(model, rows.data)
    data_factors, unassigned = program.assign_factors(_names(model.potentials), rows)
    observed = _names(model.observed_RVs)
    sites = observed + data_factors
    record.choose(model=model.name or "a PyMC model", observed_sites=sites)
    shown = [*model.free_RVs, *model.deterministics]
    flat = [variable for variable in model.free_RVs if isinstance(variable.owner.op, (FlatRV, HalfFlatRV))]

    with graphs.jax_backend():
        shapes = _unconstrained_shapes(model, values)
        inputs = [model.rvs_to_values[variable] for variable in model.free_RVs]
        evaluate = graphs.to_jax(inputs, _term_graphs(model, shown), values)

        def run(blocks: Blocks) -> tuple[State, tuple[RowWeights, ...]]:
            return _make_state(model, evaluate(*(blocks[name] for name in shapes)), data_factors)

        problem = Program(
            run=run,
            shapes=shapes,
            values=_names(shown),
            sites=sites,
            forecaster=make_forecaster(model, rows, tuple(observed)) if observed else None,
            improper=tuple(_names(flat)),
            unassigned=unassigned,
            labels=_axis_labels(model, shown, values),
        ).bind(rows, record)
    return _label_rows(model, sites, problem)


class _Terms(NamedTuple):
    """All that a state is made from: first as graphs of the unconstrained variables, and then as their values."""

    observed: list[dict[str, PyTree]]
    potentials: Blocks
    log_priors: Blocks
    values: Blocks
    log_priors_with_jacobians: Blocks


def _term_graphs(model: pm.Model, shown: list[Variable]) -> _Terms:
    substitution = Substitution(dict(model.rvs_to_values), dict(model.rvs_to_transforms))
    latent = model.free_RVs

    def by_name(variables: Sequence[Variable], terms: list[Variable]) -> Blocks:
        return dict(zip(_names(variables), terms, strict=True))

    return _Terms(
        log_priors=by_name(latent, substitution.log_densities(latent)),
        log_priors_with_jacobians=by_name(latent, substitution.log_densities(latent, jacobian=True)),
        values=by_name(shown, substitution.apply(shown)),
        potentials=by_name(model.potentials, substitution.apply(model.potentials)),
        observed=[graphs.observed_graphs(variable, substitution) for variable in model.observed_RVs],
    )


def _make_state(
    model: pm.Model, terms: _Terms, data_factors: list[str]
) -> tuple[State, tuple[RowWeights, ...]]:
    log_priors, log_jacobians = {}, {}
    for name, log_prior in terms.log_priors.items():
        log_priors[name] = jnp.sum(jnp.asarray(log_prior, dtype=float))
        difference = jnp.sum(terms.log_priors_with_jacobians[name]) - log_priors[name]
        log_jacobians[name] = jnp.where(jnp.isfinite(log_priors[name]), difference, 0.0)
    for name, potential in terms.potentials.items():
        if name not in data_factors:
            log_priors[name] = jnp.sum(potential) * 1.0
    sites = list(map(graphs.observed_site, model.observed_RVs, terms.observed))
    sites += [Site.of_log_density(terms.potentials[name]) for name in data_factors]
    values = {name: jnp.asarray(value) for name, value in terms.values.items()}
    weights = tuple(RowWeights(jnp.ones(site.shape), jnp.ones(site.shape, dtype=bool)) for site in sites)
    return State(log_priors, log_jacobians, values, tuple(sites)), weights


def _unconstrained_shapes(model: pm.Model, values: SharedValues) -> dict[str, tuple[int, ...]]:
    unconstrained = []
    for variable in model.free_RVs:
        transform = model.rvs_to_transforms[variable]
        unconstrained.append(transform.forward(variable, *variable.owner.inputs) if transform else variable)
    return dict(zip(_names(model.free_RVs), graphs.find_shapes(unconstrained, values), strict=True))


def _axis_labels(model: pm.Model, shown: list[Variable], values: SharedValues) -> Labels:
    """The labels along the axes of each variable that has a named dimension for every axis."""
    dims = model.named_vars_to_dims
    with_dims = [variable for variable in shown if len(dims.get(variable.name, ())) == variable.ndim > 0]

    def label_axis(dim: str, length: int) -> tuple[str, ...]:
        return tuple(map(str, _coordinates(model, dim, length) or range(length)))

    shapes = zip(_names(with_dims), graphs.find_shapes(with_dims, values), strict=True)
    return {name: tuple(map(label_axis, dims[name], shape)) for name, shape in shapes}


def _label_rows(model: pm.Model, sites: list[str], problem: Problem) -> Problem:
    """Label the rows by the model's coordinates, if they all belong to one site with one dimension."""
    dims = model.named_vars_to_dims.get(sites[0], []) if len(sites) == 1 else []
    labels = _coordinates(model, dims[0], len(problem.index)) if len(dims) == 1 else []
    if not labels:
        return problem
    index = pd.Index(labels, name=dims[0], tupleize_cols=False)
    return replace(problem, units=replace(problem.units, index=index))


def _coordinates(model: pm.Model, dim: str, length: int) -> list[object]:
    """A dimension's coordinates; empty if it has none, or if the data have given it another length."""
    coordinates = model.coords.get(dim)
    return list(coordinates) if coordinates is not None and len(coordinates) == length else []


def _refuse_unfittable(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ModelError("The model has no latent parameter, so there is nothing to fit.")
    for variable in model.free_RVs:
        name = variable.name.removesuffix("_unobserved")
        if name != variable.name and f"{name}_observed" in model.named_vars:
            raise ModelError(
                f'"{name}" has missing values, which PyMC imputes as parameters with no prior. '
                "Leave those rows out."
            )
        if not variable.dtype.startswith("float"):
            raise ModelError(
                f'"{variable.name}" is a discrete latent variable. Sum it out, as pm.Mixture does; '
                "or, if it is the response, give it observed values."
            )
        if variable.dtype != "float64":
            raise ModelError(
                f'"{variable.name}" is {variable.dtype}, but postbayes needs float64. Build the model with '
                'pytensor.config.floatX = "float64".'
            )
    for variable in [*model.basic_RVs, *model.potentials, *model.deterministics]:
        inputs = ancestors([variable, model.rvs_to_values.get(variable, variable)])
        if any("Minibatch" in type(step.owner.op).__name__ for step in inputs if step.owner):
            raise ModelError(
                f'"{variable.name}" uses pm.Minibatch or total_size, but a posterior needs every row. '
                "Give it all of the data."
            )


# Prediction


@dataclass(frozen=True)
class PyMCForecaster(ProgramForecaster):
    """A forecaster that holds the model, and the values that its `pm.Data` had in the fit."""

    model: pm.Model
    data: Mapping[str, np.ndarray]

    def _reads(self, name: str) -> bool:
        return name in self.data

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        return super().spread_variables(forecast, {**self.data, **program.copy_arrays(new)})

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        overrides = _check_overrides(self.data, self.arguments(new))
        graphs_of = graphs.observed_graphs if response else graphs.predictive_graphs
        site_of = graphs.observed_site if response else graphs.predictive_site
        with graphs.jax_backend():
            observed: list[Variable] = [self.model[name] for name in self.sites]
            parameters = [parameter for variable in observed for parameter in variable.owner.inputs]
            read = set(ancestors(parameters, blockers=self.model.basic_RVs))
            data = self._merge_data(overrides, observed, read, response) if overrides else self.data
            values = _shared_values(self.model, data)

            latent = [variable for variable in self.model.free_RVs if variable in read]
            inputs, substitution = self._substitute_draws(latent, draws, values)
            outputs = [graphs_of(variable, substitution) for variable in observed]
            evaluate = graphs.to_jax(list(inputs.values()), outputs, values)

            def run(draw: Blocks) -> tuple[tuple[Site, ...], None]:
                return tuple(map(site_of, observed, evaluate(*(draw[name] for name in inputs)))), None

            used_draws = {name: draws[name] for name in inputs}
            return self._trace_forecast(run, used_draws or draws)[0]

    def _merge_data(
        self, overrides: dict[str, np.ndarray], observed: list[Variable], read: set[Variable], response: bool
    ) -> dict[str, np.ndarray]:
        """The new values, with the fitted ones of the rest. New predictors are never paired with fitted responses.

        `read` holds the variables that the observed ones' distributions are computed from.
        """
        stale = set()
        for variable in observed:
            sources = set(_names(ancestors([self.model.rvs_to_values[variable]]))) & set(self.data)
            stale |= {name for name in sources if self.model[name] not in read}
            if not response and variable not in read:
                continue
            if not sources:
                raise ModelError(
                    f'This needs new values of "{variable.name}", but the model holds them as a constant. '
                    "Write observed=pm.Data(...) in the model."
                )
            if sources.isdisjoint(overrides):
                raise DataError(
                    f'The data must hold {listing(sources)}, the observed values of "{variable.name}".'
                )
        return {name: value for name, value in self.data.items() if name not in stale} | overrides

    def _substitute_draws(
        self, latent: list[Variable], draws: Mapping[str, np.ndarray], values: SharedValues
    ) -> tuple[dict[str, Variable], Substitution]:
        """An input on the user's scale for each latent variable. One that the loss never read is set to 1."""
        inputs, stand_ins = {}, {variable: variable.type() for variable in self.model.free_RVs}
        for variable, shape in zip(latent, graphs.find_shapes(latent, values), strict=True):
            if variable.name not in draws:
                stand_ins[variable] = as_tensor_variable(np.ones(shape))
                continue
            fitted_shape = draws[variable.name].shape[1:]
            if shape != fitted_shape:
                raise DataError(
                    f'"{variable.name}" was fitted with shape {fitted_shape}, but has shape {shape} for the '
                    "new data, so its draws do not apply to them."
                )
            inputs[variable.name] = stand_ins[variable]
        stand_ins |= {variable: self.model.rvs_to_values[variable] for variable in self.model.observed_RVs}
        return inputs, Substitution(stand_ins, dict.fromkeys(stand_ins))


def make_forecaster(model: pm.Model, rows: Rows, observed: tuple[str, ...]) -> PyMCForecaster:
    """The forecaster of these observed variables, after a fit to these rows."""
    data = {name: value for name, value in rows.data.items() if name in _names(model.data_vars)}
    return PyMCForecaster(observed, rows.reserved, model, data)
