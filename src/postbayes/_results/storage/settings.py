"""Models, updates, losses and priors as tags and numbers. Reading builds only classes of postbayes and NumPyro.

The tags are the file format: none is ever changed or reused. A setting's tag is the public name under which it was
first saved. Public names never go away, so a tag finds its class through them, and imports nothing else.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from postbayes._models.bare import NoModel
from postbayes._models.kinds import PyMCModel
from postbayes._models.model import Model
from postbayes._models.prediction import DrawsOnly, Predictor
from postbayes._models.process.predictor import FittedProcess
from postbayes._models.programs.numpyro_model import NumPyroModel
from postbayes._models.regression.model import Regression
from postbayes._names import public
from postbayes._results.storage.container import Contents
from postbayes._updates.martingale.copula_draws import CopulaClassifier, CopulaDensity, CopulaJoint
from postbayes._updates.martingale.quantile import QuantileFit
from postbayes._updates.martingale.rules import CompletedData
from postbayes._updates.martingale.urn import UrnFit


class Tags(NamedTuple):
    """The public namespace of one kind of setting, or None for the top level, and its tags, with spaces between."""

    namespace: str | None
    words: str


SETTINGS = {
    "update": Tags(
        None, "Bagged Bayes Bootstrap Calibrated Ensemble Flow Gibbs Martingale Power Robust Variational"
    ),
    "regression": Tags(None, "Regression"),
    "conjugate": Tags(None, "NormalInverseGamma"),
    "model": Tags(None, "GaussianProcess Network Simulator Unnormalised"),
    "loss": Tags(
        "losses",
        "Alpha Beta Custom DiscreteFisher Energy Gamma Hellinger Hinge Huber Log MMD PartialLikelihood "
        "Quantile ScoreMatching Squared Stein TotalVariation",
    ),
    "rate": Tags("rates", "Coarsened Coverage HolmesWalker Information LeaveOneOut SafeBayes Sandwich"),
    "divergence": Tags("divergences", "Alpha Beta Gamma KL MMD Renyi ReverseKL Wasserstein"),
    "predictive": Tags("predictives", "Copula Parametric Quantile Urn"),
}
"""By kind. There is one more kind, `distribution`, whose tags are NumPyro's public names."""

MODELS: dict[str, type[Model]] = {kind._tag: kind for kind in (NoModel, Regression, NumPyroModel, PyMCModel)}
"""The kinds of model whose tag is not also that of a setting."""

_COPULAS = (CopulaClassifier, CopulaDensity, CopulaJoint)
PREDICTORS: dict[str | None, type[Predictor]] = {
    kind.tag: kind for kind in (*_COPULAS, CompletedData, DrawsOnly, FittedProcess, QuantileFit, UrnFit)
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
    elif tag in SETTINGS[kind].words.split():
        module = SETTINGS[kind].namespace
        return public(tag) if module is None else getattr(public(module), tag)
    raise LookupError(f"{kind} {tag}")


def setting_tag(cls: type) -> tuple[str, str]:
    """The kind and the tag of a setting's class. A class of the user's has none, and is a `LookupError`."""
    if issubclass(cls, dist.Distribution):
        candidates = [("distribution", cls.__name__)]
    elif cls.__module__.startswith("postbayes."):
        candidates = [(kind, tag) for kind, tags in SETTINGS.items() for tag in tags.words.split()]
        candidates.sort(key=lambda candidate: candidate[1] != cls.__name__)  # The likeliest, to import least.
    else:
        candidates = []
    for kind, tag in candidates:
        if setting_class(kind, tag) is cls:
            return kind, tag
    raise LookupError(f"{cls.__name__} has no tag")


def namespace(kind: str) -> str:
    """How a script refers to the module that holds this kind of setting."""
    if kind == "distribution":
        return "dist"
    module = SETTINGS[kind].namespace
    return "pb" if module is None else f"pb.{module}"


def to_stored(setting: object) -> Contents | None:
    """A setting's stored form, or None if reading would not give it back, as with a user's function."""
    try:
        stored = _encode(setting)
        return stored if _has_same_priors(_decode(stored), setting) else None
    except Exception:  # Constructors that we do not know can fail in any way.
        return None


def from_stored(stored: Contents | None) -> Any:
    """The setting, or None if it was not stored or this installation cannot build it."""
    try:
        return _decode(stored)
    except Exception:  # The fit must still open. What needs the setting asks for it.
        return None


def _encode(value: object) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.array(value) if value.ndim else value.item()
    if isinstance(value, Mapping):
        return {"items": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return type(value)(map(_encode, value))
    kind, tag = setting_tag(type(value))
    arguments = {name: _encode(argument) for name, argument in _arguments(value).items()}
    return {"kind": kind, "name": tag, "arguments": arguments}


def _decode(stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return type(stored)(map(_decode, stored))
    if not isinstance(stored, dict):
        return stored
    if "items" in stored:
        return {key: _decode(item) for key, item in stored["items"].items()}
    cls = setting_class(stored["kind"], stored["name"])
    return cls(**{name: _decode(argument) for name, argument in stored["arguments"].items()})


def _arguments(value: object) -> dict[str, object]:
    """The constructor's arguments, which these classes keep as attributes of the same names."""
    names = list(inspect.signature(type(value).__init__).parameters)[1:]
    return {name: getattr(value, name) for name in names if name != "validate_args"}


def _has_same_priors(first: Any, second: Any) -> bool:
    """Whether the distributions in two settings agree. NumPyro's need not keep their arguments as they got them."""
    if isinstance(first, dist.Distribution):
        pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
        return all(np.allclose(np.asarray(one), np.asarray(other), rtol=1e-6, atol=0) for one, other in pairs)
    if isinstance(first, Mapping):
        return all(_has_same_priors(item, second[key]) for key, item in first.items())
    if dataclasses.is_dataclass(first):
        return _has_same_priors(_arguments(first), _arguments(second))
    return True
