"""The distributions that a response can have. To add one, subclass `base.Family` and list it in `FAMILY_CLASSES`."""

from collections.abc import Mapping
from pkgutil import resolve_name

from jax import Array
from numpyro.distributions import Distribution

from postbayes._models.regression import FAMILY_CLASSES
from postbayes._models.regression.families.base import LINKS, Family

FAMILIES: dict[str, Family] = {
    name: resolve_name(f"{__name__}.{path}")(name) for name, path in FAMILY_CLASSES.items()
}


def distribution(
    family: str, link: str, eta: Array, values: Mapping[str, Array], trials: Array | None
) -> Distribution:
    """The rows' distribution, from the linear predictor and the parameters' values by name."""
    arguments = {name: values[name] for name in FAMILIES[family].extras}
    if trials is not None:
        arguments["trials"] = trials
    return FAMILIES[family].distribution(LINKS[link].parameter(eta), **arguments)
