"""Gather what a file holds of a fit."""

import dataclasses
import importlib.metadata
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, FitWarning, ModelError, listing
from postbayes._models.binding import kind_of
from postbayes._models.regression.predictor import RegressionPredictor
from postbayes._models.specification import Specification
from postbayes._models.standalone import Standalone
from postbayes._objective.values import flattened
from postbayes._results import export
from postbayes._results.source import Source
from postbayes._results.storage import container, derived, files, fingerprints, plain, settings, single_rows

if TYPE_CHECKING:
    from postbayes._results.posterior import Posterior


def save(posterior: "Posterior", path: Any, *, data: bool) -> None:
    """Write the file. A fit that was loaded passes its record on, whatever it was loaded without."""
    if not isinstance(data, bool | np.bool_):
        raise ModelError(f"save: data must be True or False, not {type(data).__name__}.")
    target, saved, source = files.writable(path), posterior._saved, posterior._source
    assert source is not None
    with float64():
        record: dict[str, Any] = _record(posterior, source) if saved is None else dict(saved.record)
        draws, groups = posterior.draws, {}
        if data:
            record |= _with_rows(posterior, source)
        elif saved is None or saved.record["weights"] is not None:
            draws, record = _without_rows(posterior, record)
        else:
            draws, record["rows"] = saved.draws, None
        if record["rows"] is not None and not posterior._alone and (saved is None or saved.is_rebuilt):
            problem = posterior._fitted("save").task.problem
            groups["observed_data"] = export.observed_data(export.observed_sites(posterior, problem))
    groups = {"posterior": export.by_draw(draws, posterior._outcome.chains, record["labels"]), **groups}
    container.write(target, groups, export.attributes(posterior), record)


def _with_rows(posterior: "Posterior", source: Source) -> dict[str, Any]:
    """The parts of the record that are about single rows."""
    saved = posterior._saved
    if posterior._is_apart or (saved is not None and saved.has_problem and not saved.rows_are_stored):
        posterior._fitted("save(data=True)")  # Rows that were passed are stored only once they are verified.
    if saved is not None and source.data is None and not (saved.record.get("standalone") or {}).get("state"):
        raise DataError("This fit was loaded without its rows, so save(data=True) has none to store.")
    weights = posterior.weights
    return {
        "rows": None if source.data is None else _rows(source),
        "weights": weights.set_axis(_storable_index(weights.index)),
        "labels": dict(posterior._labels),
        "diagnostics": posterior._outcome.diagnostics,
    }


def _without_rows(posterior: "Posterior", record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The draws and the record, less all that is about single rows."""
    single_rows.refuse_if_made_of_rows(posterior)
    weights, discounted, by_row = posterior.weights, posterior._discounted, derived.by_row(posterior)
    left_out = {name: record["labels"].get(name) for name in by_row}
    draws = {name: values for name, values in posterior.draws.items() if name not in by_row}
    diagnostics = record["diagnostics"]
    if by_row and len(diagnostics):
        diagnostics = diagnostics.loc[flattened(draws, record["labels"])[0]]
    return draws, record | {
        "rows": None,
        "weights": None,
        "row_count": len(weights),
        "discounted": discounted and {"rows": discounted.rows, "of": discounted.of},
        "derived_by_row": by_row,
        "labels": {name: labels for name, labels in record["labels"].items() if name not in by_row},
        "diagnostics": diagnostics,
        "info": single_rows.anonymous_info(record["info"], weights.index, left_out),
        "fit": record["fit"] and record["fit"] | {"sums": fingerprints.blurred(record["fit"]["sums"])},
        "model": _without_extremes(posterior, record["model"]),
    }


def _without_extremes(posterior: "Posterior", model: dict[str, Any]) -> dict[str, Any]:
    """A loaded model's record. The probe of a file of format 1 holds the extremes of arrays of whole numbers."""
    saved, probe = posterior._saved, model.get("probe")
    if saved is None or probe is None or not fingerprints.has_ranges(probe["outline"]):
        return model
    if posterior._predictor is None or not posterior._has_rows:
        return model | {"probe": None}
    return model | {
        "probe": fingerprints.of_program(posterior._predictor, posterior.draws, saved.source.data)
    }


def _record(posterior: "Posterior", source: Source) -> dict[str, Any]:
    outcome, options = posterior._outcome, source.options
    return {
        "written_by": importlib.metadata.version("postbayes"),
        "info": _storable(posterior._info),
        "labels": dict(posterior._labels),
        "chains": outcome.chains,
        "diagnostics": outcome.diagnostics,
        "rate": outcome.rate,
        "predicts": outcome.predicts,
        "misses": posterior._misses,
        "noise": posterior._noise and posterior._noise.stored(),
        "model": _model(posterior, source),
        "update": settings.written(source.update),
        "engine": source.engine,
        "options": {
            "frequency": _per_row(options.frequency, "frequency"),
            "cluster": _per_row(options.cluster, "cluster"),
            "dropna": bool(options.dropna),
            "factors": options.factors,
        },
        "fit": None if posterior._alone or posterior._is_apart else _fit(posterior),
        "standalone": _standalone(outcome.standalone),
    }


def _model(posterior: "Posterior", source: Source) -> dict[str, Any]:
    predictor = posterior._predictor
    found: dict[str, Any] = {"kind": kind_of(source.model)}
    if isinstance(source.data, pd.DataFrame):
        found["columns"] = list(source.data.columns)
    elif posterior._is_apart:
        found["columns"] = posterior._info["columns"]
    if isinstance(source.model, Specification):
        return found | {"settings": settings.written(source.model), "state": source.model._stored(predictor)}
    if posterior._alone:
        return found | {"regression": settings.written(source.model)}
    if isinstance(predictor, RegressionPredictor):
        return found | {
            "design": predictor.design.to_json(),
            "family": predictor.family,
            "link": predictor.link,
            "levels": predictor.levels,
            "regression": settings.written(source.model),
        }
    if predictor is None:
        return found | {"sites": (), "probe": None}
    probe = fingerprints.of_program(predictor, posterior.draws, source.data)
    return found | {"sites": tuple(getattr(predictor, "sites")), "probe": probe}  # noqa: B009


def _fit(posterior: "Posterior") -> dict[str, Any]:
    """What, with the model and the rows, gives the sampled density again without any search."""
    fitted = posterior._fitted("save")
    task, objective = fitted.task, fitted.objective
    return {
        "loss": settings.written(task.loss),
        "anchors": task.problem.anchors,
        "scales": task.pilot.scales,
        "start": task.pilot.start,
        "theta": fitted.theta,
        "mode": fitted.mode,
        "is_gibbs": fitted.is_gibbs,
        "is_calibrated": fitted.is_calibrated,
        "rate": float(objective.rate),
        "warp": _fields(objective.warp),
        "fence": _fields(objective.fence),
        "band": fitted.band and dataclasses.asdict(fitted.band),
        "sums": fingerprints.of_fit(fitted, densities=posterior._has_densities),
    }


def _standalone(found: Standalone | None) -> dict[str, Any] | None:
    if found is None or type(found) is Standalone:
        return None
    if plain.is_storable(state := found.stored()):
        return {"name": type(found).__name__, "state": state}
    message = "A file cannot hold your own rule, so the loaded fit will have its draws but no curves or predictions."
    warnings.warn(message, FitWarning, stacklevel=5)
    return None


def _per_row(given: Any, argument: str) -> dict[str, Any] | None:
    """The column in which to find `frequency` or `cluster`. An array is stored only with the rows."""
    if given is None:
        return None
    name = given if isinstance(given, str) else getattr(given, "name", None)
    return {"column": name if isinstance(name, str) else argument, "was_array": not isinstance(given, str)}


def _rows(source: Source) -> dict[str, Any] | None:
    data, beside = source.data, {}
    for argument in ("frequency", "cluster"):
        given = getattr(source.options, argument)
        if given is not None and not isinstance(given, str):
            beside[argument] = given if isinstance(given, pd.Series) else np.asarray(given)
    if isinstance(data, pd.DataFrame) and not plain.is_storable(data.index):
        data = data.set_axis(_storable_index(data.index))
        beside = {name: _by_position(each, source.data.index) for name, each in beside.items()}
    rows = {"data": data, **beside}
    if plain.is_storable(rows):
        return rows
    faulty = [
        name
        for name, each in [*getattr(data, "items", list)(), *beside.items()]
        if not plain.is_storable(each)
    ]
    warnings.warn(
        f"The fit is saved without its data, since a file cannot hold {listing(faulty)}. It has the rows' "
        "labels and weights. Pass the rows again with load(path, data=...).",
        FitWarning,
        stacklevel=5,
    )
    return None


def _by_position(values: Any, index: pd.Index) -> np.ndarray:
    is_shuffled = isinstance(values, pd.Series) and not values.index.equals(index)
    return np.asarray(values.reindex(index) if is_shuffled else values)


def _storable_index(index: pd.Index) -> pd.Index:
    if plain.is_storable(index):
        return index
    message = "A file cannot hold the objects that label the rows, so their labels are saved as text."
    warnings.warn(message, FitWarning, stacklevel=5)
    return pd.Index([str(label) for label in index])


def _storable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _storable(each) for key, each in value.items()}
    return value if plain.is_storable(value) else repr(value)


def _fields(part: Any) -> dict[str, Any] | None:
    return part and {each.name: np.asarray(getattr(part, each.name)) for each in dataclasses.fields(part)}
