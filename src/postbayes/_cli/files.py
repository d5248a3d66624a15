"""The tables and saved fits that a command reads, and the paths that it will write."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import postbayes as pb
from postbayes._cli.flags import ReadFlags, given
from postbayes._data.formulas import Formula
from postbayes._data.rows import Rows
from postbayes._data.tables import as_table
from postbayes._data.tables.options import Options, WantedColumns
from postbayes._data.tables.sources import Batches
from postbayes._results.display import explain_row_labels
from postbayes._results.result import Result


def read_table(path: str, flags: ReadFlags, columns: WantedColumns) -> pd.DataFrame:
    """Read only these columns, so that faults in the others do not matter."""
    return pb.read_table(path, columns=columns, **given(flags))


def open_table(path: str, flags: ReadFlags, columns: WantedColumns = None) -> Batches:
    """A file with its options, still unread, for the library to read as a formula needs it."""
    return Batches(path, Options.checked(columns=columns, **given(flags)))


def read_for_formula(
    formula: Formula, path: str, flags: ReadFlags, side: Mapping[str, Any], *, whole: bool = False
) -> pd.DataFrame | Batches:
    """Read the formula's, side and spare columns. Unless it is wanted `whole`, a large file stays in batches."""
    rows = Rows.of(None, **side)
    batches = open_table(path, flags, partial(rows.columns_for, formula))
    is_large = batches.is_large()
    if is_large and not whole:
        return batches
    return as_table(
        Batches(path, replace(batches.options, spare=not is_large)), codes=rows.codes_for(formula)
    )


def read_new_rows(result: Result, path: str, flags: ReadFlags) -> pd.DataFrame:
    """Read the columns that a loaded fit's predictions use."""
    formula = result.predictor.formula
    if formula is not None:
        return formula.read(open_table(path, flags), response=False)
    fitted = _stored_model(result)["columns"]
    return read_table(path, flags, lambda names: [name for name in names if name in fitted] or names)


@contextmanager
def explaining_rows(table: pd.DataFrame | Batches) -> Iterator[None]:
    """Add to any error that names a row a note on how to find that row in the file."""
    try:
        yield
    except pb.Error as error:
        file = getattr(table, "attrs", {}).get("postbayes.read")
        if file and re.search(r'\brows? "?\d', str(error)):
            error.add_note(explain_row_labels(file))
        raise


def is_saved_fit(path: str) -> bool:
    """Whether a path leads to a netCDF file, going by its contents. A pipe is left unread."""
    resolved = _resolve(path)
    if path == "-" or not os.path.isfile(resolved) or not os.access(resolved, os.R_OK):
        return False
    with resolved.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def load(path: str) -> pb.Posterior:
    """Load a saved fit, and refuse one whose model is the user's own code."""
    posterior = pb.load(path)
    stored = _stored_model(posterior._result)
    if "columns" not in stored or stored.get("settings", {}) is None:
        raise pb.ModelError(
            f'{path} is a fit of the model "{posterior.info["model"]}", whose code a file cannot hold. '
            "Use it from Python: postbayes.load(path, model=...)."
        )
    return posterior


def load_with_rows(path: str, table: str | None, flags: ReadFlags) -> pb.Posterior:
    """Load a saved fit, with the table that it was fitted to if that is given."""
    posterior = load(path)
    if table is None:
        for flag in given(flags):
            raise pb.ModelError(f"--{flag} applies only to a table, and none is given.")
        return posterior
    if posterior._result.forecaster:
        return pb.load(path, data=open_table(table, flags))
    return pb.load(path, data=read_table(table, flags, _stored_model(posterior._result)["columns"]))


def check_targets(*sources: str | None, **targets: Path | None) -> None:
    """Refuse, before any slow work, a path that cannot be written or that would destroy a file in use."""
    in_use = {_resolve(path): "a file that is being read" for path in sources if path not in (None, "-")}
    for flag, target in targets.items():
        if target is not None:
            fault = _why_unwritable(target, in_use)
            if fault:
                raise pb.DataError(f"--{flag} {target} cannot be used: {fault}.")
            in_use[_resolve(target)] = f"the file of --{flag}"


def _why_unwritable(target: Path, in_use: Mapping[Path, str]) -> str | None:
    path = _resolve(target)
    if str(target) == "-":
        return "it needs a file's name"
    if path in in_use:
        return f"it would replace {in_use[path]}"
    if os.path.exists(path) and not os.path.isfile(path):
        return "it is a folder" if os.path.isdir(path) else "it is not an ordinary file"
    if not os.path.isdir(path.parent):
        return f"there is no folder {path.parent}"
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "it is read-only"
    if not os.access(path.parent, os.W_OK):
        return f"you may not write in {path.parent}"
    return None


def _stored_model(result: Result) -> dict[str, Any]:
    """The entries in which a loaded fit's file describes its model."""
    assert result.rows.record is not None
    return result.rows.record["model"]


def _resolve(path: str | Path | None) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path or "")))
