"""Predict from a PyMC model at new values of its `pm.Data`."""

# Older PyTensor does not declare what `pytensor.tensor` exports.
# pyright: reportPrivateImportUsage=false

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt

from postbayes._errors import DataError, ModelError, listing
from postbayes._models import programs
from postbayes._models.compiled import Blocks, Site
from postbayes._models.prediction import Forecast, SpreadVariables
from postbayes._models.programs import ProgramForecaster, copy_arrays
from postbayes._models.pymc_model import distributions, graphs, sites
from postbayes._models.pymc_model.sites import Substitution


@dataclass(frozen=True)
class PyMCForecaster(ProgramForecaster):
    """The model, and the values that its `pm.Data` had in the fit."""

    model: Any
    data: Mapping[str, np.ndarray]

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        """A `pm.Data` that is not given keeps its fitted value."""
        return super().spread_variables(forecast, {**self.data, **copy_arrays(new)})

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        given = graphs.checked_data(self.data, new)
        with graphs.converting():
            observed = [self.model[name] for name in self.sites]
            random = [*self.model.free_RVs, *self.model.observed_RVs]
            read = {each: graphs.reads(each.owner.inputs, random) for each in observed}
            self._check_responses(read, given, response)
            values = graphs.shared_values(self.model, self._current(read, given))
            latent = [each for each in self.model.free_RVs if any(each in used for used in read.values())]
            inputs, substitution = self._substitution(latent, draws, values)
            outputs = [
                sites.observed_graphs(each, substitution)
                if response
                else _unobserved_graphs(each, substitution)
                for each in observed
            ]
            evaluate = graphs.function(list(inputs.values()), outputs, values)

            def at(draw: Blocks) -> tuple[tuple[Site, ...], None]:
                results = zip(observed, evaluate(*(draw[name] for name in inputs)), strict=True)
                return tuple((sites.site if response else _unobserved_site)(*each) for each in results), None

            return programs.forecast(self.sites, at, {name: draws[name] for name in inputs} or draws)[0]

    def _current(self, read: Mapping[Any, set[Any]], given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The new values, and the fitted ones of the rest, but for responses that no distribution reads."""
        needed = {each.name for used in read.values() for each in used if each in self.model.data_vars}
        responses = {name for each in read for name in self._data_behind(each)}
        stale = responses - needed if given else set()
        return {name: each for name, each in self.data.items() if name not in stale} | given

    def _data_behind(self, variable: Any) -> set[str]:
        """The names of the `pm.Data` that hold an observed variable's values."""
        return {each.name for each in graphs.reads([self.model.rvs_to_values[variable]])} & set(self.data)

    def _check_responses(
        self, read: Mapping[Any, set[Any]], given: Mapping[str, Any], response: bool
    ) -> None:
        """Never pair new predictors with the fitted responses."""
        for variable in read if given else ():
            if not (response or any(variable in used for used in read.values())):
                continue
            if not (behind := self._data_behind(variable)):
                raise ModelError(
                    f'This needs new values of "{variable.name}", but the model holds them as a constant. '
                    "Write observed=pm.Data(...) in the model."
                )
            if behind.isdisjoint(given):
                raise DataError(
                    f'The data must hold {listing(behind)}, the observed values of "{variable.name}".'
                )

    def _substitution(
        self, latent: list[Any], draws: Mapping[str, np.ndarray], values: dict[Any, np.ndarray]
    ) -> tuple[dict[str, Any], Substitution]:
        """An input for each latent variable, on the user's scale. One that the loss never read is 1."""
        stand_ins = {each: each.type() for each in self.model.free_RVs}
        for variable, shape in zip(latent, graphs.shapes(latent, values), strict=True):
            if variable.name not in draws:
                stand_ins[variable] = pt.as_tensor(np.ones(shape))
            elif shape != draws[variable.name].shape[1:]:
                raise DataError(
                    f'"{variable.name}" was fitted with shape {draws[variable.name].shape[1:]}, but has '
                    f"shape {shape} for the new data, so its draws do not apply to them."
                )
        inputs = {each.name: stand_ins[each] for each in latent if each.name in draws}
        stand_ins |= {each: self.model.rvs_to_values[each] for each in self.model.observed_RVs}
        return inputs, Substitution(stand_ins, dict.fromkeys(stand_ins))


def _unobserved_graphs(variable: Any, substitution: Substitution) -> dict[str, Any]:
    if (known := distributions.translated(variable)) is None:
        raise ModelError(
            f'Only the log density of "{variable.name}" ({type(variable.owner.op).__name__}) is known, '
            "so the fit gives log_score but cannot predict. Use pm.sample_posterior_predictive on to_arviz()."
        )
    size = variable.owner.op.size_param(variable.owner)
    rows = variable.ndim - variable.owner.op.ndim_supp
    lengths = [size[axis] if isinstance(size.type, pt.TensorType) else pt.constant(1) for axis in range(rows)]
    return {"parameters": substitution(known[1]), "size": substitution(lengths)}


def _unobserved_site(variable: Any, found: Mapping[str, Any]) -> Site:
    """As many new rows as the parameters have, since the declared size is often the fitted response's."""
    inner, node = sites.distribution(variable, found["parameters"]), variable.owner
    shape = [int(each) for each in found["size"]]
    for parameter, core in zip(node.op.dist_params(node), node.op.ndims_params, strict=True):
        batch = parameter.type.shape[: parameter.ndim - core]
        for axis in range(-len(batch), 0):
            if batch[axis] != 1:
                shape[axis] = inner.batch_shape[axis]
    return Site(inner, jnp.zeros((*shape, *inner.event_shape), dtype=sites.value_type(inner)))
