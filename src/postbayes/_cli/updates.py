"""Turn `--update` and its flags into updates, and refuse the flags that do not apply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import postbayes as pb
from postbayes._cli.flags import Tuning, given
from postbayes._errors import ModelError, suggestion

if TYPE_CHECKING:
    from postbayes._updates.base import Update

_RULES = {
    "sandwich": "Sandwich",
    "information": "Information",
    "coverage": "Coverage",
    "safebayes": "SafeBayes",
    "leave-one-out": "LeaveOneOut",
    "holmes-walker": "HolmesWalker",
    "coarsened": "Coarsened",
}
_UPDATE_FLAGS = {
    "rate": ("power", "gibbs", "variational", "flow", "ensemble"),
    "loss": ("gibbs", "bootstrap", "bagged", "martingale", "variational", "flow", "ensemble"),
    "penalty": ("bootstrap",),
    "bags": ("bagged",),
    "predictive": ("martingale",),
    "guide": ("variational",),
    "divergence": ("variational",),
    "batch": ("variational",),
    "mixture": ("variational", "flow"),
    "repulsion": ("flow",),
    "particles": ("flow",),
    "members": ("ensemble",),
    "anchored": ("ensemble",),
}
_ORDERED = ("renyi", "alpha", "beta", "gamma")
_SPELLINGS = {"kl": "KL", "reverse-kl": "ReverseKL", "mmd": "MMD"}
_LOSS_FLAGS = {
    "power": ("beta", "gamma"),
    "unit": ("beta", "gamma", "huber"),
    "level": ("quantile",),
    "threshold": ("huber",),
}


def build(names: Sequence[str], tuning: Tuning) -> dict[str, "Update"]:
    """The named updates, each with the flags that it takes."""
    if len(set(names)) < len(names):
        raise ModelError("--update names the same update twice.")
    for flag, takers in _UPDATE_FLAGS.items():
        _only_with(flag, tuning, "update", takers, names)
    _only_with("order", tuning, "divergence", _ORDERED, [tuning.divergence])
    _only_with("alpha", tuning, "rate", ("coarsened",), [_rule(tuning.rate or "")])
    for flag, losses in _LOSS_FLAGS.items():
        _only_with(flag, tuning, "loss", losses, [tuning.loss])
    return {name.title(): _update(name, tuning) for name in names}


def flags_of(update: "Update | None") -> str | None:
    """The flags that give an update of the kind that `check` advises, if there are any."""
    known = [(pb.Robust(), "robust"), (pb.Bayes(), "bayes"), (pb.Gibbs(pb.losses.Log()), "gibbs --loss log")]
    return next((f"--update {flags}" for each, flags in known if repr(each) == repr(update)), None)


def _only_with(flag: str, tuning: Tuning, owner: str, takers: Sequence[str], chosen: Sequence[Any]) -> None:
    if flag in given(tuning) and not set(takers) & set(chosen):
        raise ModelError(f"--{flag} applies only with --{owner} {_either(takers)}.")


def _either(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _update(name: str, tuning: Tuning) -> "Update":
    if name == "gibbs" and tuning.loss is None:
        raise ModelError("--update gibbs needs --loss. With --loss log it calibrates the usual likelihood.")
    if name == "power" and tuning.rate is None:
        raise ModelError("--update power needs --rate: a number, or a rule such as safebayes.")
    readers = {
        "loss": _loss,
        "rate": _rate,
        "divergence": _divergence,
        "predictive": lambda tuning: _named(pb.predictives, tuning.predictive)(),
    }
    settings = {
        flag: readers[flag](tuning) if flag in readers else value
        for flag, value in given(tuning).items()
        if name in _UPDATE_FLAGS.get(flag, ())
    }
    if "mixture" in settings:
        settings["predictive"] = settings.pop("mixture")
    if name == "bagged" and "loss" in settings:
        settings["update"] = pb.Gibbs(settings.pop("loss"))
    return _named(pb, name)(**settings)


def _loss(tuning: Tuning) -> Any:
    if tuning.loss == "quantile" and tuning.level is None:
        raise ModelError("--loss quantile needs --level, such as 0.5 for the median.")
    settings = {flag: value for flag, value in given(tuning).items() if flag in _LOSS_FLAGS}
    if tuning.power is not None:
        settings["power"] = _number_or_word(tuning.power)
    return _named(pb.losses, tuning.loss)(**settings)


def _divergence(tuning: Tuning) -> Any:
    if tuning.divergence in _ORDERED and tuning.order is None:
        raise ModelError(f"--divergence {tuning.divergence} needs --order, such as 0.5.")
    return _named(pb.divergences, tuning.divergence)(*([] if tuning.order is None else [tuning.order]))


def _named(namespace: Any, word: Any) -> Any:
    return getattr(namespace, _SPELLINGS.get(word) or word.title())


def _rate(tuning: Tuning) -> Any:
    if tuning.rate is None:
        return None
    if isinstance(number := _number_or_word(tuning.rate), float):
        return number
    if (rule := _rule(tuning.rate)) is None:
        raise ModelError(
            f'--rate must be a number or a rule, not "{tuning.rate}". {suggestion(number, _RULES)}'
        )
    return getattr(pb.rates, _RULES[rule])(*([] if tuning.alpha is None else [tuning.alpha]))


def _rule(word: str) -> str | None:
    """A rule's name as the help spells it, from any usual spelling: SafeBayes, safe-bayes, safe_bayes."""
    folded = word.casefold().replace("-", "").replace("_", "")
    return next((name for name, rule in _RULES.items() if rule.casefold() == folded), None)


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
