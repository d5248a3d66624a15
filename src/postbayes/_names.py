"""The module in which each public name is defined.

Names are imported on first use, so that the command line's help does not wait for JAX. Saved fits name their
updates and models, and find them here too.
"""

import importlib
from typing import Any

NAMESPACES = ("bounds", "datasets", "divergences", "losses", "predictives", "rates", "streams")
HOMES = {
    "_certify": ("Certificate", "certify"),
    "_checks": ("Check", "check"),
    "_checks.compare": ("Comparison", "compare"),
    "_fit": ("fit",),
    "_checks.influence": ("influence",),
    "_results.storage.loading": ("load",),
    "_models.network.model": ("Network",),
    "_models.process.model": ("GaussianProcess",),
    "_models.regression.model": ("Regression",),
    "_models.regression.priors": ("NormalInverseGamma",),
    "_models.intractable.simulator": ("Simulator",),
    "_models.intractable.unnormalised": ("Unnormalised",),
    "_results.posterior": ("Posterior",),
    "_data.tables": ("read_table",),
    "_updates.bootstrap.bagged": ("Bagged",),
    "_updates.bootstrap.update": ("Bootstrap",),
    "_updates.gibbs": ("Bayes", "Calibrated", "Gibbs", "Power", "Robust"),
    "_updates.martingale.update": ("Martingale",),
    "_updates.particles.update": ("Ensemble", "Flow"),
    "_updates.variational.update": ("Variational",),
}


def public(name: str) -> Any:
    """The object that `postbayes.<name>` stands for, imported if need be."""
    if name in NAMESPACES:
        return importlib.import_module(f"postbayes.{name}")
    for home, names in HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"postbayes.{home}"), name)
    raise AttributeError(f"module 'postbayes' has no attribute {name!r}")
