"""A table, a formula and flags: what `fit`, `compare` and `check` are all given."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import postbayes as pb
from postbayes._cli import files, reports, updates
from postbayes._cli.flags import Fitting, Model, Reading, Tuning, given

if TYPE_CHECKING:
    from postbayes import Comparison, Posterior

_OTHER_MODELS = {"hidden": ("Network", ("family",)), "kernel": ("GaussianProcess", ())}
"""The flag that asks for each model, its class, and the other flags that it takes."""


@dataclass(frozen=True)
class Request:
    """The fits that were asked for."""

    table: str
    formula: str
    update: Sequence[str]
    model: Model
    tuning: Tuning
    fitting: Fitting
    reading: Reading

    def fit(self) -> "Posterior":
        """The fit by the one update."""
        (update,) = updates.build(self.update, self.tuning).values()
        return self._call(pb.fit, update)

    def compare(self) -> "Comparison":
        """The fits by all the updates, from one reading of the table."""
        return self._call(pb.compare, updates.build(self.update, self.tuning))

    def report(self, result: "Posterior | Comparison", path: Path | None) -> None:
        """Write the report if one is wanted, with the command that repeats the result."""
        if path is None:
            return
        from postbayes._data.tables.sources import BATCH_ROWS

        is_one = isinstance(result, pb.Posterior)
        first = result if is_one else next(iter(result.posteriors.values()))
        flags = {"update": list(self.update)}
        for each in (self.tuning, self.model, self.reading, self.fitting):
            flags |= given(each)
        words = ["fit" if is_one else "compare", self.table, self.formula]
        command = reports.command_line(words, flags | {"seed": first.info["seed"]})
        is_partitioned = first._result.rows.are_partitioned
        columns = first.info["columns"] if is_partitioned else list(first._result.source.rows.data)
        data = reports.reading_call(self.table, self.reading, columns)
        if data and is_partitioned and given(self.reading):
            data = f"{data.removesuffix(')')}, batch_rows={BATCH_ROWS})"
        reports.write_report(result, path, data=data, command=command)

    def _call(self, verb: Any, update: Any) -> Any:
        from postbayes._engines.runtime.parallel import connect_to_scheduler

        model = self._model()
        rows = files.read_for(self.formula, self.table, self.reading, self.fitting)
        options = given(self.fitting)
        address = options.pop("scheduler", None)
        with (
            files.explaining_rows(rows),
            connect_to_scheduler(address) if address else nullcontext() as client,
        ):
            return verb(model, rows, update, executor=client, **options)

    def _model(self) -> Any:
        flags = given(self.model)
        for flag, (name, takes) in _OTHER_MODELS.items():
            if flag in flags:
                for other in flags.keys() - {flag, *takes}:
                    raise pb.ModelError(f"--{other} does not apply with --{flag}.")
                return getattr(pb, name)(self.formula, **flags)
        return pb.Regression(self.formula, **flags)
