"""Give a loaded fit its rows and log density again, and prove that they are the fitted ones."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import float64, on_device
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError, plural
from postbayes._models.binding import bind
from postbayes._objective import pilots
from postbayes._objective.objective import Fence, Warp
from postbayes._objective.robust.residuals import Band
from postbayes._objective.robust.samples import gross_errors
from postbayes._objective.task import Run, Task, prepare
from postbayes._objective.values import named_values, row_weights
from postbayes._results.source import Source
from postbayes._results.storage import fingerprints
from postbayes._updates.base import Fitted
from postbayes._updates.gibbs import Gibbs
from postbayes.losses._base import Loss
from postbayes.losses._density import Log
from postbayes.losses._scores import ScoreLoss

_WHAT_TO_PASS = {
    "regression": "the Regression, whose priors a file cannot hold",
    "numpyro": "the NumPyro model function",
    "pymc": "the PyMC model",
}


@dataclass(eq=False)
class Saved:
    """A file's contents, with whatever `load` was given besides.

    Attributes:
        record: All that the file holds but the draws and the rows.
        draws: By the user's names.
        source: The model, rows and update, as far as they are known.
        loss: None if it is the user's own and was not passed again.
        rows_are_stored: Whether the source's rows came from the file.
    """

    record: dict[str, Any]
    draws: dict[str, np.ndarray]
    source: Source
    loss: Loss | None
    rows_are_stored: bool
    _fitted: Fitted | None = field(default=None, init=False)
    _weights: pd.Series | None = field(default=None, init=False)

    @property
    def has_rows(self) -> bool:
        """Whether there are rows to rebuild from."""
        return self.source.data is not None

    @property
    def has_problem(self) -> bool:
        """Whether the fit was made on a bound model, and so has anything to rebuild."""
        return self.record["fit"] is not None

    @property
    def is_rebuilt(self) -> bool:
        """Whether the rows have been bound and verified."""
        return self._fitted is not None

    @property
    def row_count(self) -> int:
        """How many rows had a weight."""
        return self.record["row_count"] if self.record["weights"] is None else len(self.record["weights"])

    @property
    def has_weights(self) -> bool:
        """Whether the weights are in the file, or come from rows that are known to be the fitted ones."""
        return (
            self.record["weights"] is not None or self.is_rebuilt or (self.has_rows and not self.has_problem)
        )

    def weights(self) -> pd.Series:
        """How far each row was believed, from the file or else computed again from the rows."""
        if self.record["weights"] is not None:
            return self.record["weights"]
        if self._weights is None:
            with float64():
                self._weights = self._weighed_again().rename("weight")
        return self._weights

    def _weighed_again(self) -> pd.Series:
        if self.has_problem:
            return _weights_of(self.fitted("weights"), are_chains="r_hat" in self.record["diagnostics"])
        if "partitions" in self.record["info"]:
            raise DataError(
                "A file holds no weights of single rows, and a fit by partitions cannot take its rows back. "
                "Keep .weights from the fit itself."
            )
        source, info = self.source, self.record["info"]
        if source.data is None:
            raise DataError(
                "weights needs the fitted rows, which this file lacks. Use load(path, data=rows)."
            )
        labels = source.rows()[0].index
        if len(labels) != self.row_count:
            raise DataError(f"There are {plural(len(labels), 'row')} where {self.row_count:,} were fitted.")
        if self.record["discounted"] is None:
            return pd.Series(1.0, labels)
        if source.update is None:
            raise ModelError(f"weights needs {info['update']} itself. Use load(path, update=...).")
        run = Run(2, source.engine, np.random.default_rng(info["seed"]), Progress(False), Record())
        update = getattr(source.update, "update", source.update)  # Bags take the weights of the whole fit.
        return update._run_alone(None, source.data, source.options, run).weights

    def missing(self) -> dict[str, str]:
        """The arguments of `load` that a rebuild still lacks, with what each should be."""
        kind = self.record["model"]["kind"]
        needs = [
            ("model", _WHAT_TO_PASS.get(kind, f"the {kind}"), self.source.model is None),
            ("data", "the fitted rows", not self.has_rows and kind != "pymc"),
            ("update", f"{self.record['info']['update']}, whose loss a file cannot hold", self.loss is None),
        ]
        return {argument: what for argument, what, is_missing in needs if is_missing}

    def fitted(self, purpose: str) -> Fitted:
        """The rebuilt fit, or an error that says what `purpose` lacks."""
        if missing := self.missing():
            arguments = ", ".join(f"{name}={'rows' if name == 'data' else '...'}" for name in missing)
            raise (DataError if "data" in missing else ModelError)(
                f"{purpose} needs what this fit was loaded without: {'; '.join(missing.values())}. "
                f"Use load(path, {arguments})"
                + (", or save it with data=True." if "data" in missing else ".")
            )
        if self._fitted is None:
            with float64():
                self._fitted = self._verified(self._rebuilt())
        return self._fitted

    def _rebuilt(self) -> Fitted:
        stored, task = self.record["fit"], self._task()
        parts = {
            name: stored[name] and kind(**stored[name]) for name, kind in [("warp", Warp), ("fence", Fence)]
        }
        objective = task.objective.but(rate=stored["rate"], **parts)
        band = Band.restored(stored["band"]) if stored.get("band") else None
        if band is not None:
            kept = task.problem.frequency * ~gross_errors(task.problem, band)
            objective = objective.but(weights=on_device(task.problem.scale * kept))
        flags = {name: stored[name] for name in ("is_gibbs", "is_calibrated") if name in stored}
        return Fitted(task, objective, stored["theta"], stored["mode"], band=band, **flags)

    def _task(self) -> Task:
        """Bind the model and the loss again, with the stored anchors and unit in place of any new search."""
        assert self.loss is not None
        stored, source, info = self.record["fit"], self.source, self.record["info"]
        run = Run(
            info["draws"], source.engine, np.random.default_rng(info["seed"]), Progress(False), Record()
        )
        problem = bind(source.model, source.data, source.options, run.record, anchors=stored["anchors"])
        if problem.as_written and np.count_nonzero(problem.as_written.frequency) == self.row_count:
            problem = problem.as_written  # Earlier releases counted the rows of imputed values as data.
        pilot = problem.pilot or replace(pilots.plain(problem), scales=stored["scales"])
        if pilot.scales and len(pilot.scales) != len(problem.y):
            raise self._differs("The model has other observed sites")
        rate = source.update.rate if isinstance(source.update, Gibbs) else None
        task = prepare(
            replace(problem, pilot=pilot), self.loss, run, rate=rate if isinstance(rate, float) else None
        )

        present = int(np.count_nonzero(task.problem.frequency))
        if present != self.row_count:
            raise self._differs(f"There are {plural(present, 'row')} where {self.row_count:,} were fitted")
        has_labels = self.record["weights"] is not None and present == len(task.problem.index)
        if task.problem.model.size != stored["theta"].shape[1]:
            raise self._differs("The model has other parameters")
        problem = replace(
            task.problem,
            index=self.weights().index if has_labels else task.problem.index,
            pilot=problem.pilot and task.problem.pilot,
        )
        return replace(task, problem=problem, pilot=replace(task.pilot, start=stored["start"]))

    def _verified(self, fitted: Fitted) -> Fitted:
        stored, by_row = self.record["fit"]["sums"], self.record.get("derived_by_row", ())
        values = named_values(fitted.task.problem, fitted.theta)
        values = {name: each for name, each in values.items() if name in self.draws or name not in by_row}
        shapes = [{name: each.shape for name, each in found.items()} for found in (values, self.draws)]
        if shapes[0] != shapes[1]:
            raise self._differs("The model has other parameters")
        found = fingerprints.of_fit(fitted, densities="densities" in stored)
        for part, fault in [
            ("counts", "The frequencies, clusters or masks differ"),
            ("densities", "The rows' log densities differ"),
            ("losses", "The rows' losses differ"),
            ("priors", "The priors differ"),
        ]:
            if part in stored and not fingerprints.agree_in(part, stored, found):
                raise self._differs(fault)
        for name, drawn in self.draws.items():
            margin = 1e-8 * np.abs(drawn[np.isfinite(drawn)] * 1.0).max(initial=0)
            if not np.allclose(values[name], drawn, rtol=0, atol=margin, equal_nan=True):
                raise self._differs(f'The values of "{name}" differ')
        return fitted

    def _differs(self, fault: str) -> Exception:
        kind, version = self.record["model"]["kind"], self.record["written_by"]
        later = (
            f"postbayes {version}, which saved the fit, computed it differently. Its draws, summary and "
            "predictions still hold; for anything else, repeat the fit."
        )
        is_all_stored = (
            kind == "regression" and self.record["model"]["regression"] and self.record["fit"]["loss"]
        )
        if self.rows_are_stored and is_all_stored:
            return FitError(f"{fault} on binding the saved rows again: {later}")
        return (ModelError if self.rows_are_stored else DataError)(
            f"These are not the rows and the model that were fitted. {fault}. Pass the same rows in the same "
            f"order{', or the pm.Data values that were fitted' * (kind == 'pymc')}, and the same model and "
            f"update. If they are the same, {later}"
        )


def _weights_of(fitted: Fitted, *, are_chains: bool) -> pd.Series:
    """The rows' weights as the updates find them: at the mode, or else averaged over 64 draws."""
    problem, loss, theta = fitted.task.problem, fitted.task.loss, fitted.theta
    if fitted.mode is not None:
        points = fitted.mode[None]
    else:
        points = theta[:: max(1, len(theta) // 64)] if are_chains else theta[:64]
    points = fitted.objective.warped(points[:1] if isinstance(loss, ScoreLoss) else points)
    weights = np.ones(len(problem.index)) if isinstance(loss, Log) else row_weights(fitted.objective, points)
    if fitted.band is not None:
        weights = np.where(gross_errors(problem, fitted.band), 0.0, weights)
    return pd.Series(weights, problem.index).loc[problem.frequency > 0]
