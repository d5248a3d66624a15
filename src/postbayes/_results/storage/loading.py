"""Open a saved fit."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from postbayes._data.formulas import FittedFormula
from postbayes._data.rows import SIDE_COLUMNS, Rows, TableOrArrays
from postbayes._data.tables import as_table
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, Error, FitWarning, ModelError
from postbayes._models.kinds import as_model
from postbayes._models.model import Model
from postbayes._models.prediction import DrawsOnly, Forecaster, Predictor
from postbayes._objective.values import flatten_values, named_values
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result, Source
from postbayes._results.storage import container, fingerprints, settings, tags
from postbayes._results.storage.rebuilding import SavedRows
from postbayes._updates.base import Update, check_update
from postbayes.losses._base import Loss
from postbayes.losses._density import Log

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
            rows = _saved_rows(draws, record, model, data, update)
            result = _result(draws, record, rows)
        except Error:
            raise
        except (LookupError, TypeError, AttributeError) as error:
            raise container.damaged(path) from error
        is_users_code = rows.source.kind._settings_key is None
        if model is not None and is_users_code:
            _verify_code(result.forecaster, draws, rows)

    was_given_more = data is not None or update is not None or (model is not None and not is_users_code)
    if was_given_more and rows.are_available:
        rows.fitted("load")
    if record.get("derived_by_row") and rows.are_available:
        with suppress(DataError):  # A PyMC model may have been given other data, to predict for.
            result = _with_derived_draws(result)
    return Posterior(result)


def _result(draws: dict[str, np.ndarray], record: dict[str, Any], rows: SavedRows) -> Result:
    source = rows.source
    return Result(
        draws=draws,
        labels=record["labels"],
        chains=record["chains"],
        diagnostics=record["diagnostics"],
        rate=record["rate"],
        predicts=record["predicts"],
        info=record["info"],
        source=source,
        rows=rows,
        forecaster=source.kind._restore_forecaster(record["model"], source.model, source.rows),
        own_predictor=None if rows.has_objective or rows.are_partitioned else _own_predictor(record),
    )


def _own_predictor(record: Mapping[str, Any]) -> Predictor:
    stored = record.get("standalone")
    return DrawsOnly() if stored is None else tags.PREDICTORS[stored["name"]].restored(stored["state"])


def _saved_rows(
    draws: dict[str, np.ndarray], record: dict[str, Any], model: Any, data: Any, update: Any
) -> SavedRows:
    """Put together what the file holds and what `load` was given. The stored rows are taken out of the record."""
    stored_rows = record.pop("rows")
    kind = tags.model_class(record["model"]["kind"])
    model = _model(kind, record["model"], model)
    rows = _rows(kind, model, data, record, stored_rows)
    update, loss = _update_and_loss(record, update)
    source = Source(kind, model, rows, update, record["engine"])
    return SavedRows(record, draws, source, loss, are_stored=stored_rows is not None and data is None)


def _model(kind: type[Model], stored: Mapping[str, Any], given: Any) -> Model | None:
    """The model that was given, if it can be the fitted one, or else the one that the file holds."""
    if given is None:
        if kind._tag == "none":
            return as_model(None)
        return settings.restored(stored.get(kind._settings_key)) if kind._settings_key else None
    model = as_model(given)
    if model._tag != kind._tag:
        raise ModelError(f"This is a fit of {kind._called}, but model is {model._called}.")
    model._check_is_saved_model(stored)
    return model


def _update_and_loss(record: Mapping[str, Any], given: Any) -> tuple[Update | None, Loss | None]:
    """The update that was given, if it is the fitted one, or else the file's; and the loss that it fitted."""
    loss = settings.restored(record["fit"] and record["fit"]["loss"])
    if given is None:
        return settings.restored(record["update"]), loss
    check_update(given)
    if _INCIDENTAL.sub("", repr(given)) != _INCIDENTAL.sub("", record["info"]["update"]):
        raise ModelError(f"This fit was made by {record['info']['update']}, not by {given!r}.")
    return given, given._stated_loss or loss or Log()


def _rows(
    kind: type[Model],
    model: Model | None,
    data: Any,
    record: Mapping[str, Any],
    stored: Mapping[str, Any] | None,
) -> Rows:
    """The rows that were given, or else those of the file. A side array that it lacks must be a column of `data`."""
    options, side, lost_arrays = record["options"], {}, {}
    for name in SIDE_COLUMNS:
        column = options.get(name)
        if stored is not None and name in stored:
            side[name] = stored[name]
        elif column:
            side[name] = column["column"]
            if column["was_array"]:
                lost_arrays[name] = column["column"]
    rows = Rows(None if stored is None else stored["data"], side, options["dropna"], options["factors"])

    has_own_data = kind._holds_data and model is not None and stored is None
    if data is None and not has_own_data:
        return rows
    if kind._has_formula and (model is not None or "design" in record["model"]):
        return replace(rows, data=_fitted_columns(data, record["model"], lost_arrays))
    if model is None:
        raise ModelError(f"The rows are of no use without {kind._called}. Pass it as model= too.")
    copied = model._copy_data(replace(rows, data=data))
    if data is not None:
        _require_lost_arrays(lost_arrays, list(copied))
    return replace(rows, data=copied)


def _fitted_columns(data: Any, stored: Mapping[str, Any], lost_arrays: Mapping[str, str]) -> TableOrArrays:
    """A private copy of the columns that a formula was fitted to, with labels read as they were then."""

    def wanted(available: list[str]) -> list[str]:
        _require_lost_arrays(lost_arrays, available)
        return list(dict.fromkeys([*stored["columns"], *lost_arrays.values()]))

    design = stored.get("design") or stored.get("state", {}).get("design")
    labels = FittedFormula.from_json(design).labels(response=True) if design else None
    return as_table(data, columns=wanted, labels=labels).copy()


def _require_lost_arrays(lost_arrays: Mapping[str, str], available: Collection[Any]) -> None:
    for argument, column in lost_arrays.items():
        if column not in available:
            raise DataError(
                f'The fit took {argument} as an array, which was not saved. Add it to data as "{column}".'
            )


def _verify_code(forecaster: Forecaster | None, draws: Mapping[str, np.ndarray], rows: SavedRows) -> None:
    """Refuse a NumPyro or PyMC model that is not the fitted one, as far as that can be told."""
    probe, name = rows.contents["model"]["probe"], rows.info["model"]
    if probe is not None:
        if forecaster is not None and not fingerprints.is_program(forecaster, draws, probe):
            raise ModelError(
                f'This is not the model that was fitted ("{name}"): under the saved draws it gives other log '
                "densities, or takes other data. Pass that model unchanged."
            )
    elif rows.are_available:
        rows.fitted("load")
    elif forecaster is not None:
        warnings.warn(
            f'Without the rows, nothing shows that this is the model that was fitted ("{name}"). If it has '
            "changed, predictions will be wrong. Pass data= to have it checked.",
            FitWarning,
            stacklevel=3,
        )


def _with_derived_draws(result: Result) -> Result:
    """The fit with the deterministic sites that its file left out, as they have a value for each row."""
    fitted = result.rows.fitted("load")
    problem = fitted.task.problem
    with float64():
        draws = named_values(problem, fitted.theta) | result.draws
    labels = {**problem.parameters.labels, **result.labels}
    diagnostics = result.diagnostics.reindex(flatten_values(draws, labels)[0])
    return replace(result, draws=draws, labels=labels, diagnostics=diagnostics)
