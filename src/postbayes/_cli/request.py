"""Turn flags into the library's models and updates, and refuse the flags that do not apply."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import postbayes as pb
from postbayes._cli import files
from postbayes._cli.flags import DesignFlags, FitFlags, ModelFlags, ReadFlags, UpdateFlags, given
from postbayes._data.tables.sources import BATCH_ROWS
from postbayes._engines.runtime.parallel import connect_to_scheduler
from postbayes._errors import ModelError, listing, suggestion
from postbayes._models.model import FormulaModel
from postbayes._models.regression.families import FAMILIES
from postbayes._results.display import as_python
from postbayes._results.result import Result
from postbayes._updates.base import Update

Fit = TypeVar("Fit")

_UPDATES_OF_FLAG = {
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
_LOSSES_OF_FLAG = {
    "power": ("beta", "gamma"),
    "unit": ("beta", "gamma", "huber"),
    "level": ("quantile",),
    "threshold": ("huber",),
}
_DIVERGENCES_WITH_ORDER = ("renyi", "alpha", "beta", "gamma")
_RULES = ("sandwich", "information", "coverage", "safebayes", "leave-one-out", "holmes-walker", "coarsened")


@dataclass(frozen=True)
class Request:
    """The table, the formula and the flags that `fit`, `compare` and `check` are all given.

    Attributes:
        updates: The names of those that were asked for. With none, the library chooses.
    """

    table: str
    formula: str
    updates: Sequence[str]
    model_flags: ModelFlags
    design_flags: DesignFlags
    update_flags: UpdateFlags
    fit_flags: FitFlags
    read_flags: ReadFlags

    def fit(self) -> pb.Posterior:
        """Fit by the one update."""
        updates = build_updates(self.updates, self.update_flags)
        return self._call(pb.fit, next(iter(updates.values()), None))

    def compare(self, leave_out: str | None) -> "pb.Comparison":
        """Fit by all the updates, from one reading of the table."""
        updates = build_updates(self.updates, self.update_flags) or None
        return self._call(partial(pb.compare, leave_out=leave_out), updates, leave_out)

    def origin(self, command: str, posterior: pb.Posterior, leave_out: str | None = None) -> tuple[str, str]:
        """For a report, the Python that reads the table and the command that gives this posterior again."""
        result = posterior._result
        flags = given(self.update_flags, self.model_flags, self.design_flags, self.read_flags, self.fit_flags)
        flags = {"update": list(self.updates), **flags, "seed": result.info["seed"]}
        if leave_out:
            flags["leave-out"] = leave_out
        command_line = shlex.join(["postbayes", command, self.table, self.formula, *_as_words(flags)])
        if self.table == "-":
            return "", command_line
        options = given(self.read_flags)
        if not options:
            return as_python(self.table), command_line
        if result.rows.are_partitioned:
            options = {"columns": result.info["columns"], **options, "batch_rows": BATCH_ROWS}
        # Only `fit` knows which columns are codes.
        elif "codes_read_as_labels" in result.info.get("file", ()):
            options["batch_rows"] = BATCH_ROWS
        else:
            columns = list(dict.fromkeys([*result.source.rows.data, *_parts(leave_out)]))
            options = {"columns": columns, **options}
        keywords = ", ".join(f"{name}={as_python(value)}" for name, value in options.items())
        return f"pb.read_table({as_python(self.table)}, {keywords})", command_line

    def _call(
        self,
        function: Callable[..., Fit],
        update: Update | Mapping[str, Update] | None,
        leave_out: str | None = None,
    ) -> Fit:
        model = _build_model(self.formula, given(self.model_flags))
        clusters = self.design_flags.cluster or []
        if len(clusters) > 2:
            raise ModelError(f"--cluster takes one column or two, and was given {listing(clusters)}.")
        # The groups to leave out are read with the side columns, although no fit takes them.
        side = given(self.design_flags)
        side.update(zip(("leave_out", "second_leave_out"), _parts(leave_out), strict=False))
        rows = files.read_for_formula(model._parsed, self.table, self.read_flags, side)
        options = given(self.design_flags, self.fit_flags)
        address = options.pop("scheduler", None)
        connection = connect_to_scheduler(address) if address else nullcontext()
        with files.explaining_rows(rows), connection as client:
            return function(model, rows, update, executor=client, **options)


def _parts(factor: str | None) -> list[str]:
    """The columns of a factor such as `school:class`."""
    return factor.split(":") if factor else []


def _as_words(flags: Mapping[str, object]) -> list[str]:
    """Flags as the words of a command line."""
    words = []
    for name, setting in flags.items():
        for value in setting if isinstance(setting, list) else [setting]:
            if value is True:
                words.append(f"--{name}")
            elif str(value).startswith("-"):
                words.append(f"--{name}={value}")
            else:
                words += [f"--{name}", str(value)]
    return words


def _build_model(formula: str, flags: Mapping[str, Any]) -> FormulaModel:
    if "hidden" in flags:
        for flag in flags.keys() - {"hidden", "family"}:
            raise ModelError(f"--{flag} does not apply with --hidden.")
        return pb.Network(formula, **flags)
    if "kernel" in flags:
        for flag in flags.keys() - {"kernel"}:
            raise ModelError(f"--{flag} does not apply with --kernel.")
        return pb.GaussianProcess(formula, **flags)
    others = {name: value for name, value in flags.items() if name != "part"}
    return pb.Regression(formula, **others, parts=_parts_by_name(flags.get("part", ())))


def _parts_by_name(formulas: Sequence[str]) -> dict[str, str]:
    """The `parts` that --part gives."""
    parts = {}
    for formula in formulas:
        left, tilde, terms = formula.partition("~")
        if not (left.strip() and tilde):
            raise ModelError(f'--part takes a parameter and its formula, as in "sigma ~ g", not "{formula}".')
        if left.strip() in parts:
            raise ModelError(f'--part gives "{left.strip()}" two formulas. Join their terms with "+".')
        parts[left.strip()] = f"~{terms}"
    return parts


def certified_model(formula: str, flags: ModelFlags, loss: str | None) -> "str | pb.Regression | pb.Network":
    """The model that `certify` is given. A bare formula leaves it to choose the family."""
    if flags.hidden and flags.family is None and loss is None:
        raise ModelError(
            "--hidden needs --family bernoulli or categorical or, for a regression, --loss and --cap."
        )
    if flags.hidden:
        return pb.Network(formula, **given(flags))
    return formula if flags.family is None else pb.Regression(formula, family=flags.family)


def require_intervals(result: Result) -> None:
    """Refuse the flags that shape an interval, if a fit predicts the probabilities of categories."""
    family = result.regression and FAMILIES[result.regression.family]
    if family and family.has_levels and not family.is_binary:
        raise ModelError(f"--prob and --mean do not apply to a {family.name} fit, which gives probabilities.")


def build_updates(names: Sequence[str], flags: UpdateFlags) -> dict[str, Update]:
    """The named updates, each with the flags that it takes."""

    def require(flag: str, owner: str, takers: Sequence[str], chosen: Sequence[str | None]) -> None:
        if flag in given(flags) and set(takers).isdisjoint(chosen):
            *others, last = takers
            choices = f"{', '.join(others)} or {last}" if others else last
            raise ModelError(f"--{flag} applies only with --{owner} {choices}.")

    if len(set(names)) < len(names):
        raise ModelError("--update names the same update twice.")
    for flag, updates in _UPDATES_OF_FLAG.items():
        require(flag, "update", updates, names)
    require("order", "divergence", _DIVERGENCES_WITH_ORDER, [flags.divergence])
    require("alpha", "rate", ["coarsened"], [_fold(flags.rate or "")])
    for flag, losses in _LOSSES_OF_FLAG.items():
        require(flag, "loss", losses, [flags.loss])
    return {name.title(): _build_update(name, flags) for name in names}


def _build_update(name: str, flags: UpdateFlags) -> Update:
    if name == "gibbs" and flags.loss is None:
        raise ModelError("--update gibbs needs --loss. For the usual likelihood, use --update calibrated.")
    if name == "power" and flags.rate is None:
        raise ModelError("--update power needs --rate: a number, or a rule such as safebayes.")
    settings = {flag: value for flag, value in given(flags).items() if name in _UPDATES_OF_FLAG.get(flag, ())}
    if "rate" in settings:
        settings["rate"] = _build_rate(settings["rate"], flags.alpha)
    if "loss" in settings:
        settings["loss"] = _build_loss(settings["loss"], flags)
    if "predictive" in settings:
        settings["predictive"] = _build(pb.predictives, settings["predictive"])
    if "divergence" in settings:
        if flags.divergence in _DIVERGENCES_WITH_ORDER and flags.order is None:
            raise ModelError(f"--divergence {flags.divergence} needs --order, such as 0.5.")
        settings["divergence"] = _build(pb.divergences, settings["divergence"], flags.order)
    if "mixture" in settings:
        settings["predictive"] = settings.pop("mixture")
    if name == "bagged" and "loss" in settings:
        settings["update"] = pb.Gibbs(settings.pop("loss"))
    return _build(pb, name, **settings)


def _build_loss(name: str, flags: UpdateFlags) -> object:
    if name == "quantile" and flags.level is None:
        raise ModelError("--loss quantile needs --level, such as 0.5 for the median.")
    settings = {flag: value for flag, value in given(flags).items() if flag in _LOSSES_OF_FLAG}
    if flags.power is not None:
        settings["power"] = _number_or_word(flags.power)
    return _build(pb.losses, name, **settings)


def _build_rate(text: str, alpha: float | None) -> object:
    rate = _number_or_word(text)
    if isinstance(rate, float):
        return rate
    if _fold(text) not in map(_fold, _RULES):
        raise ModelError(f'--rate must be a number or a rule, not "{text}". {suggestion(text, _RULES)}')
    return _build(pb.rates, text, alpha)


def _build(namespace: ModuleType, word: str, argument: float | None = None, /, **settings: object) -> Any:
    """Make the public class that a word spells, such as `ReverseKL` for `reverse-kl`, with any first argument."""
    (name,) = (name for name in namespace.__all__ if _fold(name) == _fold(word))
    arguments = [] if argument is None else [argument]
    return getattr(namespace, name)(*arguments, **settings)


def _fold(word: str) -> str:
    """The one spelling that SafeBayes, safe-bayes and safe_bayes have in common."""
    return word.casefold().replace("-", "").replace("_", "")


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
