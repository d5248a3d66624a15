"""Bind a PyMC model: its own graphs give the prior, the transforms and the derived quantities."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from pymc.distributions.continuous import FlatRV, HalfFlatRV

from postbayes._data.rows import Rows
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models import programs
from postbayes._models.compiled import Blocks, State
from postbayes._models.problem import Problem
from postbayes._models.programs import Counted, Program
from postbayes._models.pymc_model import graphs, sites
from postbayes._models.pymc_model.prediction import PyMCForecaster


def copy_data(model: Any, rows: Rows) -> dict[str, np.ndarray]:
    """A copy of each `pm.Data`'s value, as the user's data override it, and of any side columns among those data."""
    data, side = rows.data, {}
    if isinstance(data, Mapping):
        side = {
            name: np.array(data[name])
            for name in rows.reserved
            if name in data and name not in model.named_vars
        }
        data = {name: value for name, value in data.items() if name not in side}
    return graphs.data_values(model, data) | side


def bind(model: Any, rows: Rows, record: Record) -> Problem:
    """Refuse what cannot be fitted, and make the model a problem."""
    _refuse_unfittable(model)
    values = graphs.shared_values(model, _data_values(model, rows))
    roles = programs.roles([each.name for each in model.potentials], rows)
    observed = [each.name for each in model.observed_RVs]
    factors = [name for name, role in roles.items() if role == "data"]
    record.choose(model=model.name or "a PyMC model", observed_sites=observed + factors)

    with graphs.converting():
        shapes = _unconstrained_shapes(model, values)
        evaluate = graphs.function(
            [model.rvs_to_values[each] for each in model.free_RVs], _parts(model), values
        )

        def run(blocks: Blocks) -> tuple[State, tuple[Counted, ...]]:
            return _state(model, evaluate(*(blocks[name] for name in shapes)), factors)

        named = [*model.free_RVs, *model.deterministics]
        program = Program(
            run,
            shapes,
            [each.name for each in named],
            observed + factors,
            forecaster(model, rows, tuple(observed)) if observed else None,
            tuple(each.name for each in model.free_RVs if isinstance(each.owner.op, (FlatRV, HalfFlatRV))),
            tuple(name for name, role in roles.items() if role is None),
            _labels(model, named, values),
        )
        problem = programs.program_problem(program, rows)
    if len(program.sites) == 1 and len(dims := model.named_vars_to_dims.get(program.sites[0], ())) == 1:
        labels = model.coords.get(dims[0])
        if labels is not None and len(labels) == len(problem.index):
            index = pd.Index(list(labels), name=dims[0], tupleize_cols=False)
            return replace(problem, units=replace(problem.units, index=index))
    return problem


def forecaster(model: Any, rows: Rows, observed: tuple[str, ...]) -> PyMCForecaster:
    """What predicts the observed variables, after a fit to these rows."""
    return PyMCForecaster(observed, rows.reserved, model, _data_values(model, rows))


def _data_values(model: Any, rows: Rows) -> dict[str, np.ndarray]:
    """The values of the `pm.Data` among the rows."""
    names = {variable.name for variable in model.data_vars}
    return {name: value for name, value in rows.data.items() if name in names}


def _parts(model: Any) -> dict[str, Any]:
    """The graphs of all that a state holds, in terms of the unconstrained variables."""
    substitution = sites.Substitution(model.rvs_to_values, model.rvs_to_transforms)

    def by_name(variables: list[Any], found: list[Any]) -> dict[str, Any]:
        return {variable.name: graph for variable, graph in zip(variables, found, strict=True)}

    latent, named = list(model.free_RVs), [*model.free_RVs, *model.deterministics]
    return {
        "priors": by_name(latent, substitution.log_densities(latent)),
        "with_jacobians": by_name(latent, substitution.log_densities(latent, jacobian=True)),
        "values": by_name(named, substitution(named)),
        "potentials": by_name(model.potentials, substitution(list(model.potentials))),
        "observed": [sites.observed_graphs(each, substitution) for each in model.observed_RVs],
    }


def _state(model: Any, found: dict[str, Any], factors: list[str]) -> tuple[State, tuple[Counted, ...]]:
    priors = {name: jnp.sum(jnp.asarray(each, dtype=float)) for name, each in found["priors"].items()}
    jacobians = {
        name: jnp.where(jnp.isfinite(prior), jnp.sum(found["with_jacobians"][name]) - prior, 0.0)
        for name, prior in priors.items()
    }
    priors |= {name: jnp.sum(each) * 1.0 for name, each in found["potentials"].items() if name not in factors}
    rows = (
        *(sites.site(*each) for each in zip(model.observed_RVs, found["observed"], strict=True)),
        *(sites.of_log_density(found["potentials"][name]) for name in factors),
    )
    values = {name: jnp.asarray(each) for name, each in found["values"].items()}
    counted = tuple(Counted(jnp.ones(site.shape), jnp.ones(site.shape, dtype=bool)) for site in rows)
    return State(priors, jacobians, values, rows), counted


def _unconstrained_shapes(model: Any, values: graphs.Values) -> dict[str, tuple[int, ...]]:
    free = [
        each
        if (transform := model.rvs_to_transforms[each]) is None
        else transform.forward(each, *each.owner.inputs)
        for each in model.free_RVs
    ]
    return {each.name: shape for each, shape in zip(model.free_RVs, graphs.shapes(free, values), strict=True)}


def _labels(model: Any, named: list[Any], values: graphs.Values) -> dict[str, tuple[tuple[str, ...], ...]]:
    """The model's coordinates along each variable's dimensions, and positions along those that have none."""
    with_dims = [each for each in named if len(model.named_vars_to_dims.get(each.name, ())) == each.ndim > 0]
    found = {}
    for variable, shape in zip(with_dims, graphs.shapes(with_dims, values), strict=True):
        axes = [model.coords.get(dim) for dim in model.named_vars_to_dims[variable.name]]
        found[variable.name] = tuple(
            tuple(map(str, axis if axis is not None and len(axis) == length else range(length)))
            for axis, length in zip(axes, shape, strict=True)
        )
    return found


def _refuse_unfittable(model: Any) -> None:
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
        read = graphs.reads([variable, model.rvs_to_values.get(variable, variable)])
        if any(each.owner and "Minibatch" in type(each.owner.op).__name__ for each in read):
            raise ModelError(
                f'"{variable.name}" uses pm.Minibatch or total_size, but a posterior needs every row. '
                "Give it all of the data."
            )
