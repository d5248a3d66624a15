"""The module in which each public name lives.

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
    "_models.network.specification": ("Network",),
    "_models.process.specification": ("GaussianProcess",),
    "_models.regression.specification": ("NormalInverseGamma", "Regression"),
    "_models.simulator.specification": ("Simulator",),
    "_models.unnormalised": ("Unnormalised",),
    "_results.posterior": ("Posterior",),
    "_data.tables": ("read_table",),
    "_updates.bootstrap.bagged": ("Bagged",),
    "_updates.bootstrap.update": ("Bootstrap",),
    "_updates.gibbs": ("Bayes", "Gibbs", "Power", "Robust"),
    "_updates.martingale.update": ("Martingale",),
    "_updates.particles.update": ("Ensemble", "Flow"),
    "_updates.variational.update": ("Variational",),
}


def public(name: str) -> Any:
    """What `postbayes.<name>` is."""
    if name in NAMESPACES:
        return importlib.import_module(f"postbayes.{name}")
    for home, names in HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"postbayes.{home}"), name)
    raise AttributeError(f"module 'postbayes' has no attribute {name!r}")
