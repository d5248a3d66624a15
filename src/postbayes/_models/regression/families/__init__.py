"""The distributions that a response can have. To add one, subclass `base.Family` and list it in `FAMILY_CLASSES`."""

from collections.abc import Mapping
from pkgutil import resolve_name

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution

from postbayes._data.formulas import Known
from postbayes._models.distributions.censored import Censored
from postbayes._models.regression import FAMILY_CLASSES
from postbayes._models.regression.families.base import Family

FAMILIES: dict[str, Family] = {
    name: resolve_name(f"{__name__}.{path}")(name) for name, path in FAMILY_CLASSES.items()
}


def part_block(name: str) -> str:
    """The block of the coefficients in this parameter's own formula. In `State.values` they are the user's."""
    return f"{name}:"


def part_multipliers(name: str) -> str:
    """Where `distribution` finds the coefficients that multiply this parameter's columns in `Known.parts`."""
    return f"{name}:working"


def distribution(
    family: str, link: str, eta: Array, values: Mapping[str, Array], known: Known
) -> Distribution:
    """The rows' distribution, from the linear predictor, the parameters' values by name, and what is known of them."""
    chosen, parts, arguments = FAMILIES[family], known.parts or {}, {}
    if chosen.is_partial:  # Its loss reads the censoring, through the risk sets.
        return chosen.distribution(eta)
    for name in chosen.extras:
        if name in parts:
            arguments[name] = chosen.part_link(name).mean(values[part_multipliers(name)] @ parts[name])
        else:
            arguments[name] = values[name]
    if known.trials is not None:
        arguments["trials"] = known.trials
    if known.errors is not None:
        arguments["sigma"] = jnp.sqrt(arguments["sigma"] ** 2 + known.errors**2)
    rows = chosen.distribution(chosen.parameter(link, eta), **arguments)
    return rows if known.censoring is None else Censored(rows, known._replace(parts=None))
