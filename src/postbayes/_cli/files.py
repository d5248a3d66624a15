"""The table that a command reads, and the paths that it will write."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import postbayes as pb
from postbayes._cli.flags import Fitting, Reading, given
from postbayes._errors import DataError

if TYPE_CHECKING:
    import pandas as pd

    from postbayes._tables.options import Wanted


def read(path: str, reading: Reading, columns: "Wanted") -> "pd.DataFrame":
    """Read only these columns, so that faults in the others do not matter."""
    return pb.read_table(path, columns=columns, **given(reading))


def read_for(formula: str, path: str, reading: Reading, fitting: Fitting) -> "pd.DataFrame":
    """Read the columns that a fit of this formula uses."""
    from postbayes._formulas import Formula

    reserved = [name for name in (fitting.frequency, fitting.cluster) if name is not None]
    return read(path, reading, lambda names: [*Formula(formula).columns(names, exclude=reserved), *reserved])


@contextmanager
def explaining_rows(table: "pd.DataFrame") -> Iterator[None]:
    """Add to any error that names a row how to find that row in the file."""
    from postbayes._report.wording import row_labels

    try:
        yield
    except pb.Error as error:
        if re.search(r'\brows? "?\d', str(error)):
            error.add_note(row_labels(table.attrs["postbayes.read"]))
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
        elif not os.access(path.parent, os.W_OK):
            fault = f"you may not write in {path.parent}"
        else:
            taken[path] = f"the file of --{flag}"
            continue
        raise DataError(f"--{flag} {target} cannot be used: {fault}.")


def _resolved(path: str | Path | None) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path or "")))
