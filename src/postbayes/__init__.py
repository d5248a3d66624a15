"""Post-Bayesian inference: robust, calibrated posteriors for the models you already have."""

import importlib
from typing import TYPE_CHECKING, Any

from postbayes._errors import DataError, Error, FitError, FitWarning, ModelError

if TYPE_CHECKING:
    from postbayes import datasets, losses, rates
    from postbayes._checks import Check, check
    from postbayes._compare import Comparison, compare
    from postbayes._fit import fit
    from postbayes._influence import influence
    from postbayes._load import load
    from postbayes._models.regression.specification import NormalInverseGamma, Regression
    from postbayes._posterior.posterior import Posterior
    from postbayes._tables import read_table
    from postbayes._updates.gibbs import Bayes, Gibbs, Power, Robust

__all__ = [
    "Bayes",
    "Check",
    "Comparison",
    "DataError",
    "Error",
    "FitError",
    "FitWarning",
    "Gibbs",
    "ModelError",
    "NormalInverseGamma",
    "Posterior",
    "Power",
    "Regression",
    "Robust",
    "check",
    "compare",
    "datasets",
    "fit",
    "influence",
    "load",
    "losses",
    "rates",
    "read_table",
]

# Names are imported on first use, so that the command line's help does not wait for JAX.
_NAMESPACES = ("datasets", "losses", "rates")
_HOMES = {
    "_checks": ("Check", "check"),
    "_compare": ("Comparison", "compare"),
    "_fit": ("fit",),
    "_load": ("load",),
    "_influence": ("influence",),
    "_models.regression.specification": ("NormalInverseGamma", "Regression"),
    "_posterior.posterior": ("Posterior",),
    "_tables": ("read_table",),
    "_updates.gibbs": ("Bayes", "Gibbs", "Power", "Robust"),
}


def _public(name: str) -> Any:
    if name in _NAMESPACES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _public


def __dir__() -> list[str]:
    return __all__
