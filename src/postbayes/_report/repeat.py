"""Write the Python that repeats a fit."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from postbayes._checks.compare import Comparison
from postbayes._data.rows import Rows
from postbayes._errors import plural
from postbayes._fit import fit
from postbayes._models.model import Capability
from postbayes._results.display import as_python
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result
from postbayes._results.storage import settings

_LINE_WIDTH = 88


def code(posteriors: Mapping[str, Posterior], comparison: Comparison | None, data: str | None) -> str:
    """A script that gives the same draws. Comments name what cannot be written out, for the reader to set.

    Args:
        posteriors: Fits to the same data, by name.
        comparison: What `compare` made of them, if they came from it.
        data: An expression for the data, if one is known.
    """
    results = {name: posterior._result for name, posterior in posteriors.items()}
    first, script = next(iter(results.values())), _Script()
    info, source = first.info, first.source
    if comparison is None:
        model = script.model(first)
        table = data or script.data(first)
        update = script.setting(source.update, "update", info["update"])
    else:
        model = _models(script, comparison, list(results.values()))
        table = data or script.data(first)
        update = _updates(script, comparison, list(results.values()))
    arguments = [model, table, update]

    options = {"seed": info["seed"], "draws": info["draws"], "engine": source.engine}
    options |= {"dropna": source.rows.dropna, "factors": source.rows.factors}
    keywords = {name: as_python(value) for name, value in _without_defaults(fit, options).items()}
    if comparison and comparison._groups and comparison._groups.name:
        keywords["leave_out"] = as_python(comparison._groups.name)
    keywords |= script.side_columns(source.rows)
    arguments += [f"{name}={expression}" for name, expression in keywords.items()]
    if "updated_from_rows" in info:
        script.comment(
            f"This fit added rows to one of {plural(info['updated_from_rows'], 'row')}, whose priors and unit it "
            "kept. Set data to those, and then call posterior.update(...) with the rest, as before."
        )
    return script.finish("comparison = pb.compare" if comparison else "posterior = pb.fit", arguments)


def _models(script: "_Script", comparison: Comparison, results: list[Result]) -> str:
    """The expression for a comparison's model, or its dict of models. The results run through the updates first."""
    names = comparison._model_names
    if len(names) == 1:
        return script.model(results[0])
    firsts = results[:: len(results) // len(names)]
    items = [f"{as_python(name)}: {script.model(result)}" for name, result in zip(names, firsts, strict=True)]
    return f"{{{', '.join(items)}}}"


def _updates(script: "_Script", comparison: Comparison, results: list[Result]) -> str:
    """The expression for a comparison's dict of updates."""
    items = []
    for position, name in enumerate(comparison._update_names or comparison.posteriors):
        result = results[position]
        update = script.setting(result.source.update, f"update_{position + 1}", result.info["update"])
        items.append(f"{as_python(name)}: {update}")
    return f"{{{', '.join(items)}}}"


class _Script:
    """Writes the arguments of a call, and gathers the imports and the comments that they need."""

    def __init__(self) -> None:
        self._imports = {"import postbayes as pb"}
        self._comments: list[str] = []

    def variable(self, name: str, meaning: str) -> str:
        """A variable that the reader has to set."""
        self._comments.append(f"# {name}: {' '.join(meaning.split())}")
        return name

    def comment(self, text: str) -> None:
        """Add a comment before the call."""
        self._comments += [f"# {line}" for line in textwrap.wrap(text, _LINE_WIDTH - 2)]

    def model(self, result: Result) -> str:
        """The expression for a fit's model."""
        kind, name = result.source.kind, result.info["model"]
        if Capability.BARE_ROWS in kind._offers:
            return "None"
        if kind._tag == "regression":  # Its name is only its formula.
            name = f"the Regression of {name}"
        return self.setting(result.source.model, "model", name)

    def data(self, result: Result) -> str:
        """The expression for a fit's data, where their origin is not known."""
        if "family" in result.info:
            origin = f", first read from {result.info['file']['source']}" if "file" in result.info else ""
            return self.variable("data", f"the table that was fitted{origin}")
        if result.source.kind._holds_data:
            return "None"
        return self.variable("data", "the data that were fitted")

    def side_columns(self, rows: Rows) -> dict[str, str]:
        """The expression for each argument that says how the rows were gathered."""
        expressions = {name: as_python(column) for name, column in rows.side_names.items()}
        expressions |= {name: self.variable(name, "the array that was given") for name in rows.side_arrays}
        if "second_cluster" in expressions:
            expressions["cluster"] = f"[{expressions['cluster']}, {expressions.pop('second_cluster')}]"
        return expressions

    def setting(self, setting: object, variable: str, meaning: str) -> str:
        """A model or an update written out, or a variable if it holds the user's own code."""
        stored = settings.to_stored(setting)
        return self.variable(variable, meaning) if stored is None else self._expression(stored)

    def finish(self, call: str, arguments: list[str]) -> str:
        """The whole script, with this call last."""
        statement = f"{call}({', '.join(arguments)})"
        if len(statement) > _LINE_WIDTH:
            statement = "\n".join([f"{call}(", *(f"    {argument}," for argument in arguments), ")"])
        comments = ["# Set these first.", *self._comments] if self._comments else []
        return "\n".join([*sorted(self._imports), "", *comments, statement])

    def _expression(self, stored: Any) -> str:
        """The Python for a setting, from the plain data that a file would hold of it."""
        if isinstance(stored, np.ndarray):
            self._imports.add("import numpy as np")
            return f"np.array({as_python(stored.tolist())})"
        if isinstance(stored, list | tuple):
            return f"[{', '.join(map(self._expression, stored))}]"
        if not isinstance(stored, dict):
            return as_python(stored)
        if "items" in stored:
            items = [f"{as_python(key)}: {self._expression(item)}" for key, item in stored["items"].items()]
            return f"{{{', '.join(items)}}}"

        kind, name = stored["kind"], stored["name"]
        if kind == "distribution":
            self._imports.add("import numpyro.distributions as dist")
        arguments = _without_defaults(settings.setting_class(kind, name).__init__, stored["arguments"])
        if kind == "regression" and list(arguments) == ["formula"]:
            return as_python(arguments["formula"])
        words = []
        for key, value in arguments.items():
            expression = self._expression(value)
            words.append(expression if key in ("formula", "loss") else f"{key}={expression}")
        return f"{settings.namespace(kind)}.{name}({', '.join(words)})"


def _without_defaults(function: Callable[..., object], arguments: Mapping[str, object]) -> dict[str, object]:
    parameters = inspect.signature(function).parameters

    def is_default(name: str, value: object) -> bool:
        is_plain = isinstance(value, str | int | float | None)
        return is_plain and name in parameters and value == parameters[name].default

    return {name: value for name, value in arguments.items() if not is_default(name, value)}
