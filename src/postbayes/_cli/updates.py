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
    _only_with("rate", tuning, "update", ("power", "gibbs"), names)
    _only_with("loss", tuning, "update", ("gibbs",), names)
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
        raise ModelError(f"--{flag} applies only with --{owner} {' or '.join(takers)}.")


def _update(name: str, tuning: Tuning) -> "Update":
    if name == "gibbs":
        return pb.Gibbs(_loss(tuning), _rate(tuning))
    if name == "power":
        if tuning.rate is None:
            raise ModelError("--update power needs --rate: a number, or a rule such as safebayes.")
        return pb.Power(_rate(tuning))
    return pb.Robust() if name == "robust" else pb.Bayes()


def _loss(tuning: Tuning) -> Any:
    if tuning.loss is None:
        raise ModelError("--update gibbs needs --loss. With --loss log it calibrates the usual likelihood.")
    if tuning.loss == "quantile" and tuning.level is None:
        raise ModelError("--loss quantile needs --level, such as 0.5 for the median.")
    settings = {flag: value for flag, value in given(tuning).items() if flag in _LOSS_FLAGS}
    if tuning.power is not None:
        settings["power"] = _number_or_word(tuning.power)
    return getattr(pb.losses, tuning.loss.title())(**settings)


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
