"""Give a loaded fit its rows and log density again, and prove that they are the fitted ones."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64, on_device
from postbayes._errors import DataError, Error, FitError, ModelError, plural
from postbayes._models.kinds import bind
from postbayes._models.noise.learning import Noise
from postbayes._objective import pilots
from postbayes._objective.objective import CurvatureAdjustment, Fence
from postbayes._objective.robust.reading import gross_errors
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import named_values
from postbayes._results.conformal import Residuals
from postbayes._results.fitted_rows import Discounted, FittedRows
from postbayes._results.result import Source
from postbayes._results.storage import fingerprints
from postbayes._updates.base import Fitted, believed_weights
from postbayes.losses._base import Loss

_MODEL_TO_PASS = {
    "regression": "the Regression, whose priors a file cannot hold",
    "numpyro": "the NumPyro model function",
    "pymc": "the PyMC model",
}
_FINGERPRINT_FAULTS = {
    "counts": "The frequencies, clusters or masks differ",
    "densities": "The rows' log densities differ",
    "losses": "The rows' losses differ",
    "priors": "The priors differ",
}


def saved_row_count(record: Mapping[str, Any]) -> int:
    """How many rows had a weight in the fit that a file's record describes."""
    return record["row_count"] if record["weights"] is None else len(record["weights"])


class SavedRows(FittedRows):
    """The rows of a loaded fit, which are bound and verified only when something first needs them.

    Attributes:
        contents: The file's record.
        source: The model, rows and update, as far as the file and `load` had them.
    """

    def __init__(
        self,
        record: Mapping[str, Any],
        draws: Mapping[str, np.ndarray],
        source: Source,
        loss: Loss | None,
        *,
        are_stored: bool,
    ) -> None:
        """`loss` is None if it is the user's own and was not passed again. `are_stored` is for rows from the file."""
        super().__init__(record["info"])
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

    def misses(self) -> dict[str, list[float]] | None:
        return self.contents["misses"]

    def learnt_noise(self) -> Noise | None:
        stored = self.contents.get("noise")
        return None if stored is None else Noise.restored(stored)

    def residuals(self) -> Residuals:
        return self._residuals

    @cached_property
    def _residuals(self) -> Residuals:
        with float64():
            return Residuals.of(self.fitted("A conformal interval"), self.contents["predicts"] == "response")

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
                return _weights_of(self.fitted("weights"), are_chains="r_hat" in self.contents["diagnostics"])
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
        if missing := self._missing_arguments():
            arguments = ", ".join(f"{name}={'rows' if name == 'data' else '...'}" for name in missing)
            message = (
                f"{purpose} needs what this fit was loaded without: {'; '.join(missing.values())}. "
                f"Use load(path, {arguments})"
            )
            if "data" in missing:
                raise DataError(f"{message}, or save it with data=True.")
            raise ModelError(f"{message}.")
        if self._verified is None:
            with float64():
                fitted = self._rebuild()
                self._check_same_fit(fitted)
            self._verified = fitted
        return self._verified

    def _missing_arguments(self) -> dict[str, str]:
        """The arguments of `load` that a rebuild still lacks, with what each should be."""
        kind, missing = self.source.kind, {}
        if self.source.model is None:
            missing["model"] = _MODEL_TO_PASS.get(kind._tag, kind._called)
        if self.source.rows.data is None and not kind._holds_data:
            missing["data"] = "the fitted rows"
        if self._loss is None:
            missing["update"] = f"{self.info['update']}, whose loss a file cannot hold"
        return missing

    def _rebuild(self) -> Fitted:
        """The sampled density, from the task and the stored calibration."""
        stored, task = self.contents["fit"], self._rebuild_task()
        objective = task.objective.replace(
            rate=stored["rate"],
            warp=stored["warp"] and CurvatureAdjustment(**stored["warp"]),
            fence=stored["fence"] and Fence(**stored["fence"]),
        )
        band = Band.restored(stored["band"]) if stored.get("band") else None
        if band is not None:
            kept = task.problem.frequency * ~gross_errors(task.problem, band)
            objective = objective.replace(weights=on_device(task.problem.scale * kept))
        flags = {name: stored[name] for name in ("is_gibbs", "is_calibrated") if name in stored}
        return Fitted(task, objective, stored["theta"], stored["mode"], band=band, **flags)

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
        present = int(np.count_nonzero(units.frequency))
        if present != count:
            raise self._mismatch(f"There are {plural(present, 'row')} where {count:,} were fitted")
        if task.problem.model.size != stored["theta"].shape[1]:
            raise self._mismatch("The model has other parameters")

        if self.contents["weights"] is not None and present == len(units.index):
            units = replace(units, index=self.contents["weights"].index)
        problem = replace(task.problem, units=units, pilot=problem.pilot and task.problem.pilot)
        return replace(task, problem=problem, pilot=replace(task.pilot, start=stored["start"]))

    def _check_same_fit(self, fitted: Fitted) -> None:
        """Raise an error unless the rebuilt fit gives the stored sums and the stored draws."""
        sums, left_out = self.contents["fit"]["sums"], self.contents.get("derived_by_row", ())
        values = named_values(fitted.task.problem, fitted.theta)
        shapes = {
            name: array.shape for name, array in values.items() if name in self._draws or name not in left_out
        }
        if shapes != {name: array.shape for name, array in self._draws.items()}:
            raise self._mismatch("The model has other parameters")
        new_sums = fingerprints.of_fit(fitted, densities="densities" in sums)
        for part, fault in _FINGERPRINT_FAULTS.items():
            if part in sums and not fingerprints.agree_in(part, sums, new_sums):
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
        if self._are_stored and self.contents["model"].get("regression") and self.contents["fit"]["loss"]:
            return FitError(f"{fault} on binding the saved rows again: {other_version}")
        own_data = ", or the pm.Data values that were fitted" if self.source.kind._holds_data else ""
        message = (
            f"These are not the rows and the model that were fitted. {fault}. Pass the same rows in the same "
            f"order{own_data}, and the same model and update. If they are the same, {other_version}"
        )
        return ModelError(message) if self._are_stored else DataError(message)


def _weights_of(fitted: Fitted, *, are_chains: bool) -> pd.Series:
    """The rows' weights as the updates find them: at the mode, or else averaged over 64 draws."""
    problem, theta = fitted.task.problem, fitted.theta
    if fitted.mode is not None:
        points = fitted.mode[None]
    elif are_chains:
        points = theta[:: max(1, len(theta) // 64)]
    else:
        points = theta[:64]
    weights = believed_weights(fitted.task, fitted.objective, fitted.objective.warped(points))
    if fitted.band is None:
        return weights
    return weights.mask(gross_errors(problem, fitted.band)[problem.units.present], 0.0)
