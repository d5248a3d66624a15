"""The table that a command reads, and the paths that it will write."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import postbayes as pb
from postbayes._cli.flags import Fitting, Reading, given
from postbayes._errors import DataError, ModelError

if TYPE_CHECKING:
    import pandas as pd

    from postbayes import Posterior
    from postbayes._data.tables.options import WantedColumns
    from postbayes._data.tables.sources import Batches


def read(path: str, reading: Reading, columns: "WantedColumns") -> "pd.DataFrame":
    """Read only these columns, so that faults in the others do not matter."""
    return pb.read_table(path, columns=columns, **given(reading))


def unread(path: str, reading: Reading, columns: "WantedColumns" = None) -> "Batches":
    """A file with its options, for the library to read as a formula needs it."""
    from postbayes._data.tables.options import Options
    from postbayes._data.tables.sources import Batches

    return Batches(path, Options.checked(columns=columns, **given(reading)))


def read_for(formula: str, path: str, reading: Reading, fitting: Fitting) -> "pd.DataFrame | Batches":
    """Read the columns that a fit of this formula uses. A large file is left to be read in batches."""
    from postbayes._data.formulas import Formula

    reserved = [name for name in (fitting.frequency, fitting.cluster) if name is not None]
    wanted = partial(Formula(formula).to_keep, exclude=reserved)
    batches = unread(path, reading, wanted)
    return batches if batches.is_large() else read(path, reading, wanted)


def is_saved_fit(path: str) -> bool:
    """Whether this is a netCDF file, going by its contents. A pipe is left unread."""
    if path == "-" or not os.path.isfile(found := _resolved(path)) or not os.access(found, os.R_OK):
        return False
    with found.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def load(path: str) -> "Posterior":
    """A saved fit of a formula."""
    posterior = pb.load(path)
    stored = _stored_model(posterior)
    if "columns" not in stored or ("settings" in stored and stored["settings"] is None):
        raise ModelError(
            f'{path} is a fit of the model "{posterior.info["model"]}", whose code a file cannot hold. '
            "Use it from Python: postbayes.load(path, model=...)."
        )
    return posterior


def load_with_rows(path: str, table: str | None, reading: Reading) -> "Posterior":
    """A saved fit, with the table that it was fitted to if that is given."""
    posterior = load(path)
    if table is None:
        for flag in given(reading):
            raise ModelError(f"--{flag} applies only to a table, and none is given.")
        return posterior
    columns = _stored_model(posterior)["columns"]
    return pb.load(path, data=(unread if posterior._result.forecaster else read)(table, reading, columns))


def read_new(posterior: "Posterior", path: str, reading: Reading) -> "pd.DataFrame":
    """Read the columns that a formula's predictions use."""
    formula = posterior._result.predictor.formula
    if formula is not None:
        return formula.read(unread(path, reading), response=False)
    fitted = _stored_model(posterior)["columns"]
    return read(path, reading, lambda names: [name for name in names if name in fitted] or names)


@contextmanager
def explaining_rows(table: "pd.DataFrame | Batches") -> Iterator[None]:
    """Add to any error that names a row how to find that row in the file."""
    from postbayes._report.wording import row_labels

    try:
        yield
    except pb.Error as error:
        how = getattr(table, "attrs", {}).get("postbayes.read")
        if how and re.search(r'\brows? "?\d', str(error)):
            error.add_note(row_labels(how))
        raise


def check_targets(*sources: str | None, **targets: Path | None) -> None:
    """Refuse, before any slow work, a path that cannot be written or that would destroy a file in use."""
    taken = {
        _resolved(source): "a file that is being read" for source in sources if source not in (None, "-")
    }
    for flag, target in targets.items():
        if target is None:
            continue
        path = _resolved(target)
        if str(target) == "-":
            fault = "it needs a file's name"
        elif path in taken:
            fault = f"it would replace {taken[path]}"
        elif os.path.exists(path) and not os.path.isfile(path):
            fault = "it is a folder" if os.path.isdir(path) else "it is not an ordinary file"
        elif not os.path.isdir(path.parent):
            fault = f"there is no folder {path.parent}"
        elif os.path.exists(path) and not os.access(path, os.W_OK):
            fault = "it is read-only"
        elif not os.access(path.parent, os.W_OK):
            fault = f"you may not write in {path.parent}"
        else:
            taken[path] = f"the file of --{flag}"
            continue
        raise DataError(f"--{flag} {target} cannot be used: {fault}.")


def _stored_model(posterior: "Posterior") -> dict[str, Any]:
    """What the file of a loaded fit says of its model."""
    record = posterior._result.rows.record
    assert record is not None
    return record["model"]


def _resolved(path: str | Path | None) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path or "")))
