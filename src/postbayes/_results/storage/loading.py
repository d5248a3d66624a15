"""Open a saved fit, give it its rows and log density again, and prove that they are the fitted ones."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._data.rows import SIDE_COLUMNS, Rows, argument_of
from postbayes._data.tables.sources import with_spare_columns
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64, on_device
from postbayes._errors import DataError, Error, FitError, FitWarning, ModelError, listing, plural
from postbayes._models.kinds import as_model, bind
from postbayes._models.mixed.model import Mixed
from postbayes._models.model import Model
from postbayes._models.noise.learning import Noise
from postbayes._models.prediction import DrawsOnly, Forecaster, Predictor
from postbayes._models.regression.cox.baseline import Baseline
from postbayes._objective import pilots
from postbayes._objective.mixed.screening import GroupOutliers, Outliers, find_outliers
from postbayes._objective.objective import CurvatureAdjustment, Fence
from postbayes._objective.robust.reading import gross_errors
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import flatten_values, named_values
from postbayes._results.fitted_rows import Discounted, FittedRows
from postbayes._results.noise import Misses
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result, Source
from postbayes._results.storage import container, fingerprints, settings
from postbayes._results.storage.container import Contents, saved_row_count
from postbayes._updates.base import Fitted, Update, believed_weights, check_update
from postbayes.losses._base import Loss
from postbayes.losses._density import Log

_VARIES_BETWEEN_RUNS = re.compile(r"(?<=Custom\()[^,)]*| at 0x[0-9a-fA-F]+")
"""The parts of an update's text that may differ between runs: a function's name, and an address."""
_MODEL_TO_PASS = {
    "regression": "the Regression, whose priors a file cannot hold",
    "numpyro": "the NumPyro model function",
    "pymc": "the PyMC model",
}
_FINGERPRINT_FAULTS = {
    "counts": "The frequencies, weights, clusters or masks differ",
    "design": "The clusters, times, weights or strata differ",
    "densities": "The rows' log densities differ",
    "losses": "The rows' losses differ",
    "priors": "The priors differ",
}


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
            result = _restore_result(draws, record, rows)
        except Error:
            raise
        except (LookupError, TypeError, AttributeError) as error:
            raise container.damage_error(path) from error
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


def _restore_result(draws: dict[str, np.ndarray], record: Contents, rows: "SavedRows") -> Result:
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
        own_predictor=None if rows.has_objective or rows.are_partitioned else _restore_predictor(record),
    )


def _restore_predictor(record: Contents) -> Predictor:
    stored = record.get("standalone")
    return DrawsOnly() if stored is None else settings.PREDICTORS[stored["name"]].restored(stored["state"])


def _saved_rows(
    draws: dict[str, np.ndarray], record: Contents, model: Any, data: Any, update: Any
) -> "SavedRows":
    """Put together what the file holds and what `load` was given. The stored rows are taken out of the record."""
    stored_rows = record.pop("rows")
    kind = settings.model_class(record["model"]["kind"])
    model = _choose_model(kind, record["model"], model)
    rows = _choose_rows(kind, model, data, record, stored_rows)
    update, loss = _choose_update_and_loss(record, update)
    source = Source(kind, model, rows, update, record["engine"])
    return SavedRows(record, draws, source, loss, are_stored=stored_rows is not None and data is None)


def _choose_model(kind: type[Model], stored: Contents, given: Any) -> Model | None:
    """The model that was given, if it can be the fitted one, or else the one that the file holds."""
    if given is None:
        if kind._tag == "none":
            return as_model(None)
        return settings.from_stored(stored.get(kind._settings_key)) if kind._settings_key else None
    model = as_model(given)
    if model._tag != kind._tag:
        raise ModelError(f"This is a fit of {kind._called}, but model is {model._called}.")
    model._check_is_saved_model(stored)
    return model


def _choose_update_and_loss(record: Contents, given: Any) -> tuple[Update | None, Loss | None]:
    """The update that was given, if it is the fitted one, or else the file's; and the loss that it fitted."""
    loss = settings.from_stored(record["fit"] and record["fit"]["loss"])
    if given is None:
        return settings.from_stored(record["update"]), loss
    check_update(given)
    if _VARIES_BETWEEN_RUNS.sub("", repr(given)) != _VARIES_BETWEEN_RUNS.sub("", record["info"]["update"]):
        raise ModelError(f"This fit was made by {record['info']['update']}, not by {given!r}.")
    return given, given._stated_loss or loss or Log()


def _choose_rows(
    kind: type[Model],
    model: Model | None,
    data: Any,
    record: Contents,
    stored: Contents | None,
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
    if not options.get("had_spare_columns", True):
        rows = replace(rows, spare={})

    has_own_data = kind._holds_data and model is not None and stored is None
    if data is None and not has_own_data:
        return rows
    if kind._has_formula and (model is not None or "design" in record["model"]):
        table, spare = _fitted_columns(replace(rows, data=data), record["model"], lost_arrays)
        return replace(rows, data=table, spare=spare)
    if model is None:
        raise ModelError(f"The rows are of no use without {kind._called}. Pass it as model= too.")
    copied = model._copy_data(replace(rows, data=data))
    if data is not None:
        _require_lost_arrays(lost_arrays, list(copied))
    return replace(rows, data=copied)


def _fitted_columns(
    rows: Rows, stored: Contents, lost_arrays: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """A private copy of a formula's fitted columns, with labels read as they were then, and of the spare ones."""

    def wanted(available: list[str]) -> list[str]:
        _require_lost_arrays(lost_arrays, available)
        return list(dict.fromkeys([*stored["columns"], *lost_arrays.values()]))

    design = stored.get("design") or stored.get("state", {}).get("design")
    if not design:
        return with_spare_columns(rows.data, columns=wanted)
    fitted = FittedFormula.from_json(design)
    labels, codes = fitted.labels(response=True), rows.codes_for(fitted.parsed)
    return with_spare_columns(rows.data, columns=wanted, labels=labels, codes=codes)


def _require_lost_arrays(lost_arrays: Mapping[str, str], available: Collection[Any]) -> None:
    for argument, column in lost_arrays.items():
        if column not in available:
            raise DataError(
                f'The fit took {argument_of(argument)} as an array, which was not saved. Add it to data as "{column}".'
            )


def _verify_code(forecaster: Forecaster | None, draws: Mapping[str, np.ndarray], rows: "SavedRows") -> None:
    """Refuse a NumPyro or PyMC model that is not the fitted one, as far as that can be told."""
    probe, name = rows.contents["model"]["probe"], rows.info["model"]
    if probe is not None:
        if forecaster is not None and not fingerprints.matches_probe(forecaster, draws, probe):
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
        draws = named_values(problem, fitted.reported) | result.draws
    labels = {**problem.parameters.labels, **result.labels}
    scalar_names, _ = flatten_values(draws, labels)
    return replace(result, draws=draws, labels=labels, diagnostics=result.diagnostics.reindex(scalar_names))


class SavedRows(FittedRows):
    """The rows of a loaded fit, which are bound and verified only when something first needs them.

    Attributes:
        contents: The `record`, which a loaded fit always has.
        source: The model, rows and update, as far as the file and `load` had them.

    Args:
        loss: None if it is the user's own and was not passed again.
        are_stored: Whether the rows came from the file.
    """

    def __init__(
        self,
        record: Contents,
        draws: Mapping[str, np.ndarray],
        source: Source,
        loss: Loss | None,
        *,
        are_stored: bool,
    ) -> None:
        super().__init__(record["info"], record["predicts"])
        self.record = self.contents = record
        self.source, self._draws, self._loss, self._are_stored = source, draws, loss, are_stored
        self._verified: Fitted | None = None

    @property
    def has_objective(self) -> bool:
        """Whether the fit was of a model with parameters on rows in memory, and so has anything to rebuild."""
        return self.contents["fit"] is not None

    @property
    def are_available(self) -> bool:
        return self.has_objective and not self._missing_arguments()

    @property
    def are_bound(self) -> bool:
        return self._verified is not None

    def verify(self, purpose: str) -> None:
        if self.are_partitioned or (self.has_objective and not self._are_stored):
            self.fitted(purpose)

    def weights(self) -> pd.Series:
        stored = self.contents["weights"]
        return self._recomputed_weights if stored is None else stored

    def discounted(self) -> Discounted | None:
        has_bare_rows = self.source.rows.data is not None and not self.has_objective
        if self.contents["weights"] is not None or self.are_bound or has_bare_rows:
            return super().discounted()
        counts = self.contents["discounted"]
        return Discounted(counts["rows"], counts["of"], pd.Series([], dtype=float)) if counts else None

    def misses(self) -> Misses | None:
        return self.contents["misses"]

    def learnt_noise(self) -> Noise | None:
        stored = self.contents.get("noise")
        return None if stored is None else Noise.restored(stored)

    def baseline(self) -> Baseline:
        return super().baseline() if self.are_available else Baseline.restored(self.contents["baseline"])

    # The rows' weights, for a file that lacks them.

    @cached_property
    def _recomputed_weights(self) -> pd.Series:
        if self.are_partitioned:
            raise DataError(
                "A file holds no weights of single rows, and a fit by partitions cannot take its rows back. "
                "Keep .weights from the fit itself."
            )
        with float64():
            if self.has_objective:
                return _row_weights(
                    self.fitted("weights"), are_chains="r_hat" in self.contents["diagnostics"]
                )
            return self._weights_of_bare_rows()

    def _weights_of_bare_rows(self) -> pd.Series:
        """The weights of a fit with no model, from a run of its update that takes next to no draws."""
        source, count = self.source, saved_row_count(self.contents)
        if source.rows.data is None:
            raise DataError(
                "weights needs the fitted rows, which this file lacks. Use load(path, data=rows)."
            )
        labels = source.usable_rows()[0].index
        if len(labels) != count:
            raise DataError(f"There are {plural(len(labels), 'row')} where {count:,} were fitted.")
        if self.contents["discounted"] is None:
            return pd.Series(1.0, labels, name="weight")
        if source.update is None:
            raise ModelError(f"weights needs {self.info['update']} itself. Use load(path, update=...).")
        run = Run.quiet(2, self.info["seed"], source.engine)
        return source.update._on_all_rows._run(bind(source.model, source.rows, run.record), run).weights

    # The log density.

    def _fitted(self, purpose: str) -> Fitted | None:
        if not self.has_objective:
            return None
        self._require_arguments(purpose)
        if self._verified is None:
            with float64():
                fitted = self._rebuild()
                self._check_same_fit(fitted)
                self._verified = self._with_outliers(fitted)
        return self._verified

    def _missing_arguments(self) -> dict[str, str]:
        """The arguments of `load` that a rebuild still lacks, with what each should be."""
        kind, missing = self.source.kind, {}
        data, reserved = self.source.rows.data, self.source.rows.reserved
        if self.source.model is None:
            missing["model"] = _MODEL_TO_PASS.get(kind._tag, kind._called)
        if data is None and not kind._holds_data:
            missing["data"] = "the fitted rows"
        elif isinstance(data, dict) and not data.keys() >= set(reserved):
            missing["data"] = f"a dict that holds {listing(name for name in reserved if name not in data)}"
        if self._loss is None:
            missing["update"] = f"{self.info['update']}, whose loss a file cannot hold"
        return missing

    def _require_arguments(self, purpose: str) -> None:
        missing = self._missing_arguments()
        if not missing:
            return
        arguments = ", ".join("data=rows" if name == "data" else f"{name}=..." for name in missing)
        message = (
            f"{purpose} needs what this fit was loaded without: {'; '.join(missing.values())}. "
            f"Use load(path, {arguments})"
        )
        if "data" in missing:
            raise DataError(f"{message}, or save it with data=True.")
        raise ModelError(f"{message}.")

    def _rebuild(self) -> Fitted:
        """The sampled density, from the task and the stored calibration."""
        stored, task = self.contents["fit"], self._rebuild_task()
        adjustment, fence = stored["warp"], stored["fence"]
        if adjustment is not None:
            adjustment = CurvatureAdjustment(
                adjustment["centre"],
                adjustment["matrix"],
                adjustment.get("gain", 1.0),
                adjustment.get("shift"),
            )
        if fence is not None:
            fence = Fence(
                fence["centre"], fence["whiten"], fence["radius"], fence["normals"], fence["reaches"]
            )
        objective = task.objective.replace(rate=stored["rate"], adjustment=adjustment, fence=fence)
        band = Band.restored(stored["band"]) if stored.get("band") else None
        if band is not None:
            kept = task.problem.frequency * ~gross_errors(task.problem, band)
            objective = objective.replace(weights=on_device(task.problem.scale * kept))
        extras = {
            name: stored[name] for name in ("is_gibbs", "is_calibrated", "with_tails") if name in stored
        }
        return Fitted(task, objective, stored["theta"], stored["mode"], band=band, **extras)

    def _with_outliers(self, fitted: Fitted) -> Fitted:
        """The fit with any outliers of a mixed model. A file without rows lacks the errors, which are found anew."""
        stored, weights = self.contents["fit"].get("screened"), self.contents["weights"]
        if not stored:
            return fitted
        problem = fitted.task.problem
        model, is_error = Mixed.of(problem), np.zeros(len(problem.index), dtype=bool)
        if weights is not None:
            is_error[problem.units.present] = weights.to_numpy() == 0
        elif stored["errors"]:
            is_error = find_outliers(model).rows
        if is_error.sum() != stored["errors"]:
            raise self._mismatch("Other rows are gross errors")
        outliers = Outliers(is_error, tuple(GroupOutliers(**own) for own in stored["factors"]))
        objective = fitted.objective.replace(weights=on_device(outliers.applied_to(model).weights))
        return replace(fitted, objective=objective, outliers=outliers)

    def _rebuild_task(self) -> Task:
        """Bind the model and the loss again, with the stored anchors and unit in place of any new search."""
        assert self._loss is not None
        stored, source, count = self.contents["fit"], self.source, saved_row_count(self.contents)
        run = Run.quiet(self.info["draws"], self.info["seed"], source.engine)
        problem = bind(source.model, source.rows, run.record, stored["anchors"])
        as_written = problem.origin.as_written
        if as_written is not None and np.count_nonzero(as_written.frequency) == count:
            problem = as_written  # Earlier releases counted the rows of imputed values as data.
        pilot = problem.pilot or replace(pilots.scattered_pilot(problem), scales=stored["scales"])
        if pilot.scales and len(pilot.scales) != len(problem.y):
            raise self._mismatch("The model has other observed sites")

        rate = None if source.update is None else source.update._rate_for_simulations
        task = prepare(replace(problem, pilot=pilot), self._loss, run, rate=rate)
        units = task.problem.units
        bound_count = int(np.count_nonzero(units.frequency))
        if bound_count != count:
            raise self._mismatch(f"There are {plural(bound_count, 'row')} where {count:,} were fitted")
        if task.problem.model.size != stored["theta"].shape[1]:
            raise self._mismatch("The model has other parameters")

        if self.contents["weights"] is not None and count == len(units.index):
            units = replace(units, index=self.contents["weights"].index)
        problem = replace(task.problem, units=units, pilot=problem.pilot and task.problem.pilot)
        return replace(task, problem=problem, pilot=replace(task.pilot, start=stored["start"]))

    def _check_same_fit(self, fitted: Fitted) -> None:
        """Raise an error unless the rebuilt fit gives the stored sums and the stored draws."""
        sums, left_out = self.contents["fit"]["sums"], self.contents.get("derived_by_row", ())
        values = named_values(fitted.task.problem, fitted.reported)
        shapes = {
            name: array.shape for name, array in values.items() if name in self._draws or name not in left_out
        }
        if shapes != {name: array.shape for name, array in self._draws.items()}:
            raise self._mismatch("The model has other parameters")
        new_sums = fingerprints.sums_of_fit(fitted, densities="densities" in sums)
        for part, fault in _FINGERPRINT_FAULTS.items():
            if part in sums and not fingerprints.part_agrees(part, sums, new_sums):
                raise self._mismatch(fault)
        for name, drawn in self._draws.items():
            margin = 1e-8 * np.abs(drawn[np.isfinite(drawn)] * 1.0).max(initial=0)
            if not np.allclose(values[name], drawn, rtol=0, atol=margin, equal_nan=True):
                raise self._mismatch(f'The values of "{name}" differ')

    def _mismatch(self, fault: str) -> Error:
        """The error for a rebuilt fit that is not the saved one. It blames only what the user has supplied."""
        other_version = (
            f"postbayes {self.contents['written_by']}, which saved the fit, computed it differently. Its draws, "
            "summary and predictions still hold; for anything else, repeat the fit."
        )
        has_stored_settings = self.contents["model"].get("regression") and self.contents["fit"]["loss"]
        if self._are_stored and has_stored_settings:
            return FitError(f"{fault} on binding the saved rows again: {other_version}")
        model_data = ", or the pm.Data values that were fitted" if self.source.kind._holds_data else ""
        message = (
            f"These are not the rows and the model that were fitted. {fault}. Pass the same rows in the same "
            f"order{model_data}, and the same model and update. If they are the same, {other_version}"
        )
        return ModelError(message) if self._are_stored else DataError(message)


def _row_weights(fitted: Fitted, *, are_chains: bool) -> pd.Series:
    """The rows' weights as the updates find them: at the mode, or else averaged over 64 draws."""
    problem, theta = fitted.task.problem, fitted.theta
    if fitted.mode is not None:
        points = fitted.mode[None]
    elif are_chains:
        points = theta[:: max(1, len(theta) // 64)]
    else:
        points = theta[:64]
    weights = believed_weights(fitted.task, fitted.objective, fitted.objective.adjust(points))
    if fitted.outliers is not None:
        return weights.mask(fitted.outliers.rows[problem.units.present], 0.0)
    if fitted.band is None:
        return weights
    return weights.mask(gross_errors(problem, fitted.band)[problem.units.present], 0.0)
