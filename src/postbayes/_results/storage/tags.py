"""The names by which a saved file refers to classes. They are the file format: a tag is never changed or reused.

A setting's tag is the public name under which it was first saved. Public names never go away, so the tag finds
its class through them, and imports nothing that the file does not use.
"""

from typing import NamedTuple

import numpyro.distributions as dist

from postbayes._models.bare import NoModel
from postbayes._models.kinds import PyMCModel
from postbayes._models.model import Model
from postbayes._models.prediction import DrawsOnly, Predictor
from postbayes._models.process.predictor import FittedProcess
from postbayes._models.programs.numpyro_model import NumPyroModel
from postbayes._models.regression.model import Regression
from postbayes._names import public
from postbayes._updates.martingale.copula_draws import CopulaClassifier, CopulaDensity, CopulaJoint
from postbayes._updates.martingale.quantile import QuantileFit
from postbayes._updates.martingale.rules import CompletedData
from postbayes._updates.martingale.urn import UrnFit


class Settings(NamedTuple):
    """The tags of one kind of setting, and the public namespace that holds them. None means the top level."""

    namespace: str | None
    tags: list[str]


SETTINGS = {
    "update": Settings(
        None,
        [
            "Bagged",
            "Bayes",
            "Bootstrap",
            "Ensemble",
            "Flow",
            "Gibbs",
            "Martingale",
            "Power",
            "Robust",
            "Variational",
        ],
    ),
    "regression": Settings(None, ["Regression"]),
    "conjugate": Settings(None, ["NormalInverseGamma"]),
    "model": Settings(None, ["GaussianProcess", "Network", "Simulator", "Unnormalised"]),
    "loss": Settings(
        "losses",
        [
            "Alpha",
            "Beta",
            "Custom",
            "DiscreteFisher",
            "Energy",
            "Gamma",
            "Hellinger",
            "Hinge",
            "Huber",
            "Log",
            "MMD",
            "Quantile",
            "ScoreMatching",
            "Squared",
            "Stein",
            "TotalVariation",
        ],
    ),
    "rate": Settings(
        "rates",
        ["Coarsened", "Coverage", "HolmesWalker", "Information", "LeaveOneOut", "SafeBayes", "Sandwich"],
    ),
    "divergence": Settings(
        "divergences", ["Alpha", "Beta", "Gamma", "KL", "MMD", "Renyi", "ReverseKL", "Wasserstein"]
    ),
    "predictive": Settings("predictives", ["Copula", "Parametric", "Quantile", "Urn"]),
}
"""By kind. There is one more kind, `distribution`, whose tags are NumPyro's public names."""

MODELS: dict[str, type[Model]] = {kind._tag: kind for kind in (NoModel, Regression, NumPyroModel, PyMCModel)}
"""The kinds of model whose tag is not also that of a setting."""

PREDICTORS: dict[str | None, type[Predictor]] = {
    kind.tag: kind
    for kind in (
        CompletedData,
        CopulaClassifier,
        CopulaDensity,
        CopulaJoint,
        DrawsOnly,
        FittedProcess,
        QuantileFit,
        UrnFit,
    )
}


def model_class(tag: str) -> type[Model]:
    """The kind of model with this tag."""
    return MODELS.get(tag) or setting_class("model", tag)


def setting_class(kind: str, tag: str) -> type:
    """The class that a stored setting names. Anything but a listed class or a distribution is a `LookupError`."""
    if kind == "distribution":
        cls = getattr(dist, tag, None)
        if isinstance(cls, type) and issubclass(cls, dist.Distribution):
            return cls
    elif tag in SETTINGS[kind].tags:
        namespace = SETTINGS[kind].namespace
        return public(tag) if namespace is None else getattr(public(namespace), tag)
    raise LookupError(f"{kind} {tag}")


def setting_tag(cls: type) -> tuple[str, str]:
    """The kind and the tag of a setting's class. A class of the user's has none, and is a `LookupError`."""
    if issubclass(cls, dist.Distribution):
        candidates = [("distribution", cls.__name__)]
    elif cls.__module__.startswith("postbayes."):
        candidates = [(kind, tag) for kind, settings in SETTINGS.items() for tag in settings.tags]
        candidates.sort(key=lambda candidate: candidate[1] != cls.__name__)  # The likeliest, to import least.
    else:
        candidates = []
    for kind, tag in candidates:
        if setting_class(kind, tag) is cls:
            return kind, tag
    raise LookupError(f"{cls.__name__} has no tag")
