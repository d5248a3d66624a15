"""Gather what a file holds of a fit. The keys of the record are the file format, and never change."""

import dataclasses
import importlib.metadata
import warnings
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from postbayes._data.rows import SIDE_COLUMNS, Rows, per_row, side_values
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, FitWarning, ModelError, listing
from postbayes._models.prediction import Predictor
from postbayes._objective.objective import CurvatureAdjustment, Fence
from postbayes._objective.values import flatten_values
from postbayes._results import export
from postbayes._results.result import Result
from postbayes._results.storage import container, files, fingerprints, privacy, settings
from postbayes._results.storage.container import Contents, is_storable

_POOLED_BASELINE = (
    "The file has no rows, so its baseline hazard pools the events in fives or more, and survival curves differ a "
    "little from the fit's own. load(path, data=rows) gives those."
)


def save(result: Result, path: files.FilePath, *, data: bool) -> None:
    """Write the file. A fit that was loaded passes its record on, whatever it was loaded without."""
    if not isinstance(data, bool | np.bool_):
        raise ModelError(f"save: data must be True or False, not {type(data).__name__}.")
    target, loaded = files.writable(path), result.rows.record
    with float64():
        record = _new_record(result) if loaded is None else dict(loaded)
        draws = result.draws
        if data:
            record |= _about_single_rows(result)
        elif loaded is None or loaded["weights"] is not None:
            draws, record = _without_single_rows(result, record)
        else:  # Its file had nothing about single rows either.
            draws = _without(draws, record.get("derived_by_row", ()))
            record["rows"] = None

        groups = {"posterior": export.draws_dataset(draws, result.chains, record["labels"])}
        if record["rows"] is not None and result.rows.are_bound:
            problem = result.rows.fitted("save").task.problem
            groups["observed_data"] = export.observed_data(export.observed_sites(result, problem))
    container.write(target, groups, export.root_attributes(result), record)


def _new_record(result: Result) -> Contents:
    """The record of a fit that has never been saved, before it is known whether its rows go with it."""
    source, noise = result.source, result.rows.learnt_noise()
    return {
        "written_by": importlib.metadata.version("postbayes"),
        "info": _storable_info(result.info),
        "labels": dict(result.labels),
        "chains": result.chains,
        "diagnostics": result.diagnostics,
        "rate": result.rate,
        "predicts": result.predicts,
        "misses": result.rows.misses(),
        "noise": None if noise is None else noise.stored(),
        **({"baseline": result.rows.hazards.pooled()} if result.has_baseline else {}),
        "model": _model_record(result),
        "update": settings.to_stored(source.update),
        "engine": source.engine,
        "options": {
            **_side_column_records(result),
            "dropna": bool(source.rows.dropna),
            "had_spare_columns": bool(source.rows.spare),
            "factors": source.rows.factors,
        },
        "fit": _objective_record(result) if result.rows.are_available else None,
        "standalone": _predictor_record(result.predictor),
    }


def _model_record(result: Result) -> Contents:
    """The kind of model, what it stores, and its settings or else a probe by which to know its code again."""
    model, rows, forecaster = result.source.model, result.source.rows, result.forecaster
    assert model is not None
    stored: Contents = {"kind": model._tag}
    if rows.is_table:
        stored["columns"] = list(rows.data.columns)
    elif result.rows.are_partitioned:
        stored["columns"] = result.info["columns"]
    stored |= model._stored(forecaster)
    if model._settings_key:
        stored[model._settings_key] = settings.to_stored(model)
    else:
        stored["probe"] = forecaster and fingerprints.probe_program(forecaster, result.draws, rows.data)
    return stored


def _objective_record(result: Result) -> Contents:
    """What, with the model and the rows, gives the sampled density again without any search."""
    fitted = result.rows.fitted("save")
    task, objective = fitted.task, fitted.objective
    return {
        "loss": settings.to_stored(task.loss),
        "anchors": task.problem.origin.anchors,
        "scales": task.pilot.scales,
        "start": task.pilot.start,
        "theta": fitted.theta,
        "with_tails": fitted.with_tails,
        "mode": fitted.mode,
        "is_gibbs": fitted.is_gibbs,
        "is_calibrated": fitted.is_calibrated,
        "rate": float(objective.rate),
        "warp": objective.adjustment and _adjustment_record(objective.adjustment),
        "fence": objective.fence and _fence_record(objective.fence),
        "band": fitted.band and dataclasses.asdict(fitted.band),
        "screened": fitted.outliers and fitted.outliers.stored(),
        "sums": fingerprints.sums_of_fit(fitted, densities=result.has_densities),
    }


def _adjustment_record(adjustment: CurvatureAdjustment) -> Contents:
    parts = {
        "centre": adjustment.centre,
        "matrix": adjustment.matrix,
        "gain": adjustment.gain,
        "shift": adjustment.shift,
    }
    return {key: np.asarray(part) for key, part in parts.items()}


def _fence_record(fence: Fence) -> Contents:
    ball = {"centre": fence.centre, "whiten": fence.whiten, "radius": fence.radius}
    walls = {"normals": fence.normals, "reaches": fence.reaches}
    return {key: np.asarray(part) for key, part in (ball | walls).items()}


def _predictor_record(predictor: Predictor) -> Contents | None:
    """The tag and the state of a predictor that has any."""
    if predictor.tag is None:
        return None
    state = predictor.stored()
    if is_storable(state):
        return {"name": predictor.tag, "state": state}
    message = "A file cannot hold your own rule, so the loaded fit will have its draws but no curves or predictions."
    warnings.warn(message, FitWarning, stacklevel=5)
    return None


def _side_column_records(result: Result) -> Contents:
    """The column in which `load` is to find each side column. An array itself is stored only with the rows."""
    rows, formula = result.source.rows, result.predictor.formula
    records: Contents = dict.fromkeys(SIDE_COLUMNS)
    records |= {name: {"column": column, "was_array": False} for name, column in rows.side_names.items()}
    taken = {} if rows.data is None else dict(rows.data.items())
    if formula is not None:
        taken[formula.response] = ()  # `fit` refuses the response's name as that of a side column.
    for name, given in rows.side_arrays.items():
        own_name = getattr(given, "name", None)
        column = own_name if isinstance(own_name, str) and own_name else name
        while column in taken and not _are_same(taken[column], given):
            column += "_"  # The name is that of other values, as with weights=1 / table["x"].
        taken[column] = given
        records[name] = {"column": column, "was_array": True}
    return records


def _are_same(first: object, second: object) -> bool:
    return pd.Index(side_values(first).ravel()).equals(pd.Index(side_values(second).ravel()))


def _about_single_rows(result: Result) -> Contents:
    """The parts of the record that `data=True` adds."""
    result.rows.verify("save(data=True)")
    rows = result.source.rows
    if rows.data is None and not result.predictor.stored():
        raise DataError("This fit was loaded without its rows, so save(data=True) has none to store.")
    weights = result.rows.weights()
    return {
        "rows": None if rows.data is None else _rows_record(rows),
        "weights": weights.set_axis(_storable_index(weights.index)),
        "labels": dict(result.labels),
        "diagnostics": result.diagnostics,
    }


def _rows_record(rows: Rows) -> Contents | None:
    """The data and their side arrays. None, with a warning, if a file cannot hold them."""
    data = rows.data
    side = {
        name: given if isinstance(given, pd.Series) else side_values(given)
        for name, given in rows.side_arrays.items()
    }
    if rows.is_table and not is_storable(data.index):
        side = {name: side_values(per_row(name, values, data.index)) for name, values in side.items()}
        data = data.set_axis(_storable_index(data.index))
    stored = {"data": data, **side}
    if is_storable(stored):
        return stored
    faulty = [name for name, values in [*data.items(), *side.items()] if not is_storable(values)]
    warnings.warn(
        f"The fit is saved without its data, since a file cannot hold {listing(faulty)}. It has the rows' "
        "labels and weights. Pass the rows again with load(path, data=...).",
        FitWarning,
        stacklevel=5,
    )
    return None


def _without_single_rows(result: Result, record: Contents) -> tuple[dict[str, np.ndarray], Contents]:
    """The draws and the record, less all that is about single rows."""
    privacy.refuse_if_made_of_rows(result)
    weights, discounted = result.rows.weights(), result.rows.discounted()
    left_out = {name: record["labels"].get(name) for name in privacy.sites_about_rows(result)}
    draws = _without(result.draws, left_out)
    diagnostics, objective = record["diagnostics"], record["fit"]
    if left_out and len(diagnostics):
        scalar_names, _ = flatten_values(draws, record["labels"])
        diagnostics = diagnostics.loc[scalar_names]
    if objective is not None:
        objective = objective | {"sums": fingerprints.blur(objective["sums"])}
    info = privacy.anonymous_info(record["info"], weights.index, left_out)
    if result.has_baseline:
        info["notes"] = [*info["notes"], _POOLED_BASELINE]
    return draws, record | {
        "rows": None,
        "weights": None,
        "row_count": len(weights),
        "discounted": discounted and {"rows": discounted.rows, "of": discounted.of},
        "derived_by_row": list(left_out),
        "labels": _without(record["labels"], left_out),
        "diagnostics": diagnostics,
        "info": info,
        "fit": objective,
        "model": _without_extremes(result, record["model"]),
    }


def _without_extremes(result: Result, model: Contents) -> Contents:
    """A model's record without a probe of format 1, which holds the extremes of arrays of whole numbers."""
    probe = model.get("probe")
    if result.rows.record is None or probe is None or not fingerprints.has_ranges(probe["outline"]):
        return model
    probe = None
    if result.forecaster is not None and result.rows.are_available:
        probe = fingerprints.probe_program(result.forecaster, result.draws, result.source.rows.data)
    return model | {"probe": probe}


def _without(mapping: Contents, names: Collection[str]) -> Contents:
    return {name: value for name, value in mapping.items() if name not in names}


def _storable_index(index: pd.Index) -> pd.Index:
    if is_storable(index):
        return index
    message = "A file cannot hold the objects that label the rows, so their labels are saved as text."
    warnings.warn(message, FitWarning, stacklevel=5)
    return pd.Index([str(label) for label in index])


def _storable_info(value: object) -> object:
    """A value of `info`, with anything that a file cannot hold replaced by its text."""
    if isinstance(value, Mapping):
        return {key: _storable_info(item) for key, item in value.items()}
    return value if is_storable(value) else repr(value)
