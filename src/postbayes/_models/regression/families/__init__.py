"""The distributions that a response can have. To add one, subclass `base.Family` and list it in `FAMILY_CLASSES`."""

from collections.abc import Mapping
from pkgutil import resolve_name

import numpy as np
import pandas as pd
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


def learn_levels(y: pd.Series, family: str, label: str) -> tuple[str, ...]:
    """`Family.learn_levels`, for the family of this name."""
    return FAMILIES[family].learn_levels(y, label)


def code(
    y: pd.Series, trials: np.ndarray | None, family: str, label: str, levels: tuple[str, ...]
) -> np.ndarray:
    """`Family.code`, for the family of this name."""
    return FAMILIES[family].code(y, trials, label, levels)
