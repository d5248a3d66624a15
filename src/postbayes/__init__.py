"""Post-Bayesian inference: robust, calibrated posteriors for the models you already have."""

from typing import TYPE_CHECKING

from postbayes._errors import DataError, Error, FitError, FitWarning, ModelError
from postbayes._names import public as _public

if TYPE_CHECKING:
    from postbayes import bounds, datasets, divergences, losses, predictives, rates, streams
    from postbayes._certify import Certificate, certify
    from postbayes._checks import Check, check
    from postbayes._checks.compare import Comparison, compare
    from postbayes._checks.influence import influence
    from postbayes._data.tables import read_table
    from postbayes._fit import fit
    from postbayes._models.intractable.simulator import Simulator
    from postbayes._models.intractable.unnormalised import Unnormalised
    from postbayes._models.network.model import Network
    from postbayes._models.process.model import GaussianProcess
    from postbayes._models.regression.model import Regression
    from postbayes._models.regression.priors import NormalInverseGamma
    from postbayes._results.posterior import Posterior
    from postbayes._results.storage.loading import load
    from postbayes._updates.bootstrap.bagged import Bagged
    from postbayes._updates.bootstrap.update import Bootstrap
    from postbayes._updates.gibbs import Bayes, Calibrated, Gibbs, Power, Robust
    from postbayes._updates.martingale.update import Martingale
    from postbayes._updates.particles.update import Ensemble, Flow
    from postbayes._updates.variational.update import Variational

__all__ = [
    "Bagged",
    "Bayes",
    "Bootstrap",
    "Calibrated",
    "Certificate",
    "Check",
    "Comparison",
    "DataError",
    "Ensemble",
    "Error",
    "FitError",
    "FitWarning",
    "Flow",
    "GaussianProcess",
    "Gibbs",
    "Martingale",
    "ModelError",
    "Network",
    "NormalInverseGamma",
    "Posterior",
    "Power",
    "Regression",
    "Robust",
    "Simulator",
    "Unnormalised",
    "Variational",
    "bounds",
    "certify",
    "check",
    "compare",
    "datasets",
    "divergences",
    "fit",
    "influence",
    "load",
    "losses",
    "predictives",
    "rates",
    "read_table",
    "streams",
]

if not TYPE_CHECKING:
    __getattr__ = _public


def __dir__() -> list[str]:
    return __all__
