"""A PyMC model's observed variables as sites: first their graphs, then their rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.scalar import Cast

from postbayes._errors import DataError
from postbayes._models import programs
from postbayes._models.compiled import Site
from postbayes._models.pymc_model import distributions


@dataclass(frozen=True)
class Substitution:
    """What stands for each random variable in a graph, and through which transform."""

    values: Mapping[Any, Any]
    transforms: Mapping[Any, Any]

    def __call__(self, graphs: list[Any]) -> list[Any]:
        """The graphs, with no random variable left in them."""
        return list(
            replace_rvs_by_values(
                graphs, rvs_to_values=dict(self.values), rvs_to_transforms=dict(self.transforms)
            )
        )

    def log_densities(self, variables: list[Any], *, jacobian: bool = False) -> list[Any]:
        """PyMC's own log density of each variable, not summed."""
        return transformed_conditional_logp(
            variables,
            rvs_to_values=dict(self.values),
            rvs_to_transforms=dict(self.transforms),
            jacobian=jacobian,
        )


def observed_graphs(variable: Any, substitution: Substitution) -> dict[str, Any]:
    """What `site` needs of an observed variable: its parameters and values, or else its log density."""
    if (known := distributions.translated(variable)) is None:
        return {"log_density": substitution.log_densities([variable])[0]}
    y = substitution.values[variable]
    if y.owner and isinstance(getattr(y.owner.op, "scalar_op", None), Cast):
        y = y.owner.inputs[0]  # PyMC would round a count of 2.5 down.
    return {"parameters": substitution(known[1]), "y": y}


def site(variable: Any, found: Mapping[str, Any]) -> Site:
    """A site, from the values of `observed_graphs`."""
    if "log_density" in found:
        return of_log_density(found["log_density"])
    inner, y = distribution(variable, found["parameters"]), found["y"]
    rows = np.shape(y)[: np.ndim(y) - len(inner.event_shape)]
    if not _fits(inner.batch_shape, rows):
        raise DataError(
            f'The observed variable "{variable.name}" has rows of shape {rows}, but its distribution has '
            f"shape {inner.batch_shape}. Make the shapes agree."
        )
    if not isinstance(y, jax.core.Tracer):  # pyright: ignore[reportAttributeAccessIssue]
        programs.check_observed(variable.name, np.asarray(y), inner.support)
    return Site(inner, jnp.asarray(y, dtype=value_type(inner)))


def of_log_density(log_density: Any) -> Site:
    """Rows of which only the log density is known."""
    log_density = jnp.asarray(log_density, dtype=float)
    return Site(dist.Unit(log_density), jnp.zeros((*log_density.shape, 0)))


def distribution(variable: Any, parameters: list[Any]) -> dist.Distribution:
    """The variable's distribution at these values of its parameters."""
    known = distributions.translated(variable)
    assert known is not None
    return known[0](*(jnp.asarray(each, dtype=float) for each in parameters))


def value_type(inner: dist.Distribution) -> type:
    """Categories index an array. All other values are floats."""
    return int if isinstance(inner, dist.CategoricalProbs) else float


def _fits(batch: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    pairs = zip(batch[::-1], rows[::-1], strict=False)
    return len(batch) <= len(rows) and all(length in (1, wanted) for length, wanted in pairs)
