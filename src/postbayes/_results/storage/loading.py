"""Open a saved fit."""

import importlib
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula, Formula
from postbayes._data.tables import as_table
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, Error, FitWarning, ModelError
from postbayes._fit import check_update
from postbayes._models.bare import bare_table
from postbayes._models.binding import kind_of, private_copies
from postbayes._models.numpyro_model import NumPyroPredictor
from postbayes._models.problem import Forecast, Predictor, RowOptions
from postbayes._models.regression.predictor import RegressionPredictor
from postbayes._models.regression.specification import Regression
from postbayes._models.specification import Specification
from postbayes._models.standalone import Standalone
from postbayes._objective.values import flattened, named_values
from postbayes._results.posterior import Posterior
from postbayes._results.source import Source
from postbayes._results.storage import container, fingerprints, settings
from postbayes._results.storage.rebuilding import Saved
from postbayes._updates.base import Outcome, Update
from postbayes.losses._density import Log

_KINDS = {
    "none": "no model",
    "regression": "a formula",
    "numpyro": "a NumPyro model function",
    "pymc": "a PyMC model",
}
_STANDALONE_HOMES = ("_models.process.result", "_updates.bootstrap.update", "_updates.martingale.update")
_INCIDENTAL = re.compile(r"(?<=Custom\()[^,)]*| at 0x[0-9a-fA-F]+")
"""The parts of an update's text that may differ between runs: a function's name, and an address."""


def load(
    path: str | os.PathLike[str], *, model: Any = None, data: Any = None, update: Update | None = None
) -> Posterior:
    """Open a fit that `Posterior.save` wrote. Nothing in the file is unpickled or run.

    The draws, summary and info need only the file, and so do a formula's predictions.

    Args:
        path: The file.
        model: The NumPyro function or PyMC model that was fitted, which is needed to predict. For a formula,
            the `Regression`, only if its priors were of a kind that a file cannot hold.
        data: The fitted rows as `fit` took them, if they were not saved. `weights`, `check` and whatever
            else looks at the rows need them.
        update: The update that was fitted, only if its loss is `Custom` or a class of your own.

    Raises:
        DataError: If the file is missing, damaged, newer or no saved fit, or the rows are other rows.
        ModelError: If the model is not the fitted one.
    """
    with float64():
        draws, record = container.read(path)
        if data is not None and "partitions" in record.get("info", ()):
            raise DataError(
                "This fit read its rows in partitions, and cannot take them back. Leave data out."
            )
        try:
            saved = _saved(draws, record, model, data, update)
            predictor = _predictor(saved) if saved.has_problem or "design" in record["model"] else None
            outcome = Outcome(
                draws=draws,
                chains=record["chains"],
                diagnostics=record["diagnostics"],
                weights=pd.Series([], dtype=float),  # `saved` has them, or finds them.
                rate=record["rate"],
                predicts=record["predicts"],
                fitted=None,
                standalone=_standalone(record.get("standalone")),
            )
            posterior = Posterior(
                outcome,
                record["labels"],
                predictor,
                record["info"],
                _source=saved.source,
                _saved=saved,
            )
        except Error:
            raise
        except (LookupError, TypeError, AttributeError) as error:
            raise container.damaged(path) from error
        is_program = record["model"]["kind"] in ("numpyro", "pymc")
        if model is not None and is_program:
            _verify_program(predictor, saved)
    was_given = data is not None or update is not None or (not is_program and model is not None)
    if was_given and saved.has_problem and not saved.missing():
        saved.fitted("load")
    if record.get("derived_by_row") and not saved.missing():
        with suppress(DataError):  # A PyMC model may have been given other data, to predict for.
            return _with_derived_draws(posterior, saved)
    return posterior


def _with_derived_draws(posterior: Posterior, saved: Saved) -> Posterior:
    """The fit with the deterministic sites that its file left out, as they have a value for each row."""
    fitted = saved.fitted("load")
    problem = fitted.task.problem
    with float64():
        draws = named_values(problem, fitted.theta) | saved.draws
    labels = {**problem.labels, **posterior._labels}
    diagnostics = posterior._outcome.diagnostics.reindex(flattened(draws, labels)[0])
    outcome = replace(posterior._outcome, draws=draws, diagnostics=diagnostics)
    return replace(posterior, _outcome=outcome, _labels=labels)


def _saved(draws: dict[str, np.ndarray], record: dict[str, Any], model: Any, data: Any, update: Any) -> Saved:
    rows, stored = record.pop("rows"), record["model"]
    model = _model(stored, model)
    options = RowOptions(dropna=record["options"]["dropna"], factors=record["options"]["factors"])
    is_stored = rows is not None and data is None
    if data is not None or (stored["kind"] == "pymc" and model is not None and rows is None):
        data = _copied(stored, model, data, record["options"], rows)
    elif rows is not None:
        data = rows["data"]
    for argument in ("frequency", "cluster"):
        if column := record["options"][argument]:
            options = replace(options, **{argument: (rows or {}).get(argument, column["column"])})

    loss = settings.restored(record["fit"] and record["fit"]["loss"])
    if update is None:
        update = settings.restored(record["update"])
    else:
        check_update(update)
        if _INCIDENTAL.sub("", repr(update)) != _INCIDENTAL.sub("", record["info"]["update"]):
            raise ModelError(f"This fit was made by {record['info']['update']}, not by {update!r}.")
        loss = getattr(getattr(update, "update", update), "loss", None) or loss or Log()
    return Saved(record, draws, Source(model, data, update, options, record["engine"]), loss, is_stored)


def _model(stored: dict[str, Any], model: Any) -> Any:
    if model is None:
        return settings.restored(stored.get("regression") or stored.get("settings"))
    if kind_of(model) != stored["kind"]:
        raise ModelError(
            f"This is a fit of {_called(stored['kind'])}, but model is {_called(kind_of(model))}."
        )
    model = Regression(model) if isinstance(model, str) else model
    if "design" not in stored:
        return model
    formula = stored["design"]["formula"]
    is_same = Formula(model.formula).text.replace(" ", "") == formula.replace(" ", "")
    if not is_same or model.family != stored["family"] or model.link not in (None, stored["link"]):
        raise ModelError(
            f'This is a fit of "{formula}" ({stored["family"]}, {stored["link"]} link), which model is not.'
        )
    return model


def _copied(stored: dict[str, Any], model: Any, data: Any, options: dict[str, Any], rows: Any) -> Any:
    """A private copy of the rows that were passed, with the columns that stand in for per-row arrays."""
    beside = {
        name: options[name] for name in ("frequency", "cluster") if options[name] and name not in (rows or {})
    }
    arrays = {name: each["column"] for name, each in beside.items() if each["was_array"]}

    def require(available: Any) -> None:
        for argument, column in arrays.items():
            if column not in available:
                raise DataError(
                    f'The fit took {argument} as an array, which was not saved. Add it to data as "{column}".'
                )

    def wanted(available: list[str]) -> list[str]:
        require(available)
        return list(dict.fromkeys([*stored["columns"], *arrays.values()]))

    if stored["kind"] == "none":
        return bare_table(data)
    if stored["kind"] == "regression" or getattr(model, "_has_formula", False):
        design = stored.get("design") or stored.get("state", {}).get("design")
        labels = FittedFormula.from_json(design).labels(response=True) if design else None
        return as_table(data, columns=wanted, labels=labels).copy()
    if model is None:
        raise ModelError(f"The rows are of no use without {_called(stored['kind'])}. Pass it as model= too.")
    if isinstance(model, Specification):
        require(getattr(data, "columns", ()))
        return model._private_data(
            data, RowOptions(**{name: each["column"] for name, each in beside.items()})
        )
    extra = {}
    if data is not None and isinstance(data, Mapping):
        require(data)
        extra = {name: np.array(data[name]) for name in arrays.values()}
        data = {name: each for name, each in data.items() if name not in extra}
    return private_copies(model, data, RowOptions())[1] | extra


def _predictor(saved: Saved) -> Predictor | None:
    stored, source = saved.record["model"], saved.source
    if stored["kind"] == "regression":
        design = FittedFormula.from_json(stored["design"])
        return RegressionPredictor(design, stored["family"], stored["link"], stored["levels"])
    if "state" in stored:
        found = settings.class_named("model", stored["kind"])._predictor(stored["state"], source.model)
        return _Absent(_called(stored["kind"])) if found is None and source.model is None else found
    if not stored["sites"]:
        return None
    if source.model is None:
        return _Absent(_KINDS[stored["kind"]])
    if stored["kind"] == "numpyro":
        return NumPyroPredictor(source.model, stored["sites"])
    from postbayes._models import pymc_model

    return pymc_model.predictor(source.model, source.data, stored["sites"])


def _standalone(stored: dict[str, Any] | None) -> Standalone | None:
    if stored is None:
        return None
    for home in _STANDALONE_HOMES:
        if stored["name"] not in Standalone.KNOWN:
            importlib.import_module(f"postbayes.{home}")
    return Standalone.KNOWN[stored["name"]].restored(stored["state"])


def _called(kind: str) -> str:
    return _KINDS.get(kind, f"the {kind}")


def _verify_program(predictor: Predictor | None, saved: Saved) -> None:
    """Refuse a model that is not the fitted one, as far as that can be told."""
    probe, name = saved.record["model"]["probe"], saved.record["info"]["model"]
    if (
        predictor is not None
        and probe is not None
        and not fingerprints.is_program(predictor, saved.draws, probe)
    ):
        raise ModelError(
            f'This is not the model that was fitted ("{name}"): under the saved draws it gives other log '
            "densities, or takes other data. Pass that model unchanged."
        )
    if probe is None and not saved.missing():
        saved.fitted("load")
    elif probe is None and predictor is not None:
        warnings.warn(
            f'Without the rows, nothing shows that this is the model that was fitted ("{name}"). If it has '
            "changed, predictions will be wrong. Pass data= to have it checked.",
            FitWarning,
            stacklevel=3,
        )


@dataclass(frozen=True)
class _Absent(Predictor):
    """Stands in for a model that a file cannot hold."""

    kind: str

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        raise ModelError(
            f"This is a fit of {self.kind}, which a file cannot hold. To predict, pass it again: "
            "load(path, model=...)."
        )
