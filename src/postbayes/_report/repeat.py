"""The Python that repeats a fit."""

import inspect
import json
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

import postbayes as pb
from postbayes._errors import plural
from postbayes._results.posterior import Posterior
from postbayes._results.storage import settings, tags

_WIDTH = 88


def code(posteriors: Mapping[str, Posterior], *, is_comparison: bool, data: str | None) -> str:
    """A script that gives the same draws. Comments name what cannot be written out, for the reader to set.

    Args:
        posteriors: Fits of one model to the same data, by name.
        is_comparison: Whether they came from `compare`.
        data: An expression for the data, if one is known.
    """
    first = next(iter(posteriors.values()))
    source, info, script = first._result.source, first._result.info, _Script()
    is_formula = "family" in info
    kind = source.kind._tag
    described = f"{'the Regression of ' * (kind == 'regression')}{info['model']}"
    arguments = ["None" if kind == "none" else script.setting(source.model, "model", described)]
    if data is not None:
        arguments.append(data)
    elif is_formula:
        origin = f", first read from {info['file']['source']}" if "file" in info else ""
        arguments.append(script.given("data", f"the table that was fitted{origin}"))
    elif source.kind._holds_data:
        arguments.append("None")
    else:
        arguments.append(script.given("data", "the data that were fitted"))

    updates = {}
    for number, (name, each) in enumerate(posteriors.items(), 1):
        variable = f"update_{number}" if is_comparison else "update"
        updates[name] = script.setting(each._result.source.update, variable, each._result.info["update"])
    named = ", ".join(f"{literal(name)}: {update}" for name, update in updates.items())
    arguments.append(f"{{{named}}}" if is_comparison else next(iter(updates.values())))

    options = {"seed": info["seed"], "draws": info["draws"], "engine": source.engine}
    options |= {**source.rows.side, "dropna": source.rows.dropna, "factors": source.rows.factors}
    for name, value in _without_defaults(pb.fit, options).items():
        is_array = name in source.rows.side_arrays
        arguments.append(
            f"{name}={script.given(name, 'the array that was given') if is_array else literal(value)}"
        )
    if "updated_from_rows" in info:
        script.remark(
            f"This fit added rows to one of {plural(info['updated_from_rows'], 'row')}, whose priors and unit it "
            "kept. Set data to those, and then call posterior.update(...) with the rest, as before."
        )
    return script.ending("comparison = pb.compare" if is_comparison else "posterior = pb.fit", arguments)


def literal(value: Any) -> str:
    """Plain data as Python."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, np.generic):
        return literal(value.item())
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


class _Script:
    """Gathers the imports and the comments that a call needs."""

    def __init__(self) -> None:
        self._imports = {"import postbayes as pb"}
        self._comments: list[str] = []

    def given(self, variable: str, meaning: str) -> str:
        """A variable that the reader has to set."""
        self._comments.append(f"# {variable}: {' '.join(meaning.split())}")
        return variable

    def remark(self, text: str) -> None:
        """A comment before the call."""
        self._comments += [f"# {line}" for line in textwrap.wrap(text, _WIDTH - 2)]

    def setting(self, setting: Any, variable: str, meaning: str) -> str:
        """A model or an update written out, or a variable if it holds the user's own code."""
        stored = settings.written(setting)
        return self.given(variable, meaning) if stored is None else self._expression(stored)

    def ending(self, call: str, arguments: list[str]) -> str:
        """The whole script, with this call last."""
        line = f"{call}({', '.join(arguments)})"
        if len(line) > _WIDTH:
            line = "\n".join([f"{call}(", *(f"    {each}," for each in arguments), ")"])
        comments = ["# Set these first.", *self._comments] * bool(self._comments)
        return "\n".join([*sorted(self._imports), "", *comments, line])

    def _expression(self, stored: Any) -> str:
        if isinstance(stored, np.ndarray):
            self._imports.add("import numpy as np")
            return f"np.array({literal(stored.tolist())})"
        if isinstance(stored, list | tuple):
            return f"[{', '.join(map(self._expression, stored))}]"
        if not isinstance(stored, dict):
            return literal(stored)
        if "items" in stored:
            items = [f"{literal(key)}: {self._expression(each)}" for key, each in stored["items"].items()]
            return f"{{{', '.join(items)}}}"

        kind, name = stored["kind"], stored["name"]
        if kind == "distribution":
            self._imports.add("import numpyro.distributions as dist")
        arguments = _without_defaults(tags.setting_class(kind, name).__init__, stored["arguments"])
        if kind == "regression" and list(arguments) == ["formula"]:
            return literal(arguments["formula"])
        shown = [
            f"{'' if key in ('formula', 'loss') else f'{key}='}{self._expression(each)}"
            for key, each in arguments.items()
        ]
        return f"{settings.namespace(kind)}.{name}({', '.join(shown)})"


def _without_defaults(function: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}

    def is_default(name: str, value: Any) -> bool:
        return isinstance(value, str | int | float | None) and name in defaults and value == defaults[name]

    return {name: value for name, value in arguments.items() if not is_default(name, value)}
