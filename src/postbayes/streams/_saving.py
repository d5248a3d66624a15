"""Keep a live state in a JSON file, which is replaced in one step and holds no code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from postbayes._errors import DataError, Error
from postbayes._results.storage.files import checked_path, replace, writable

FORMAT = 1


def write(path: Any, kind: str, contents: dict[str, Any]) -> None:
    """Save plain data and arrays. Python writes floats so that they are read back exactly."""
    record = {"postbayes": kind, "format": FORMAT, **contents}
    replace(
        writable(path), [json.dumps(record, allow_nan=False, default=lambda each: each.tolist()).encode()]
    )


@contextmanager
def reading(path: Any, kind: str) -> Iterator[dict[str, Any]]:
    """A file's contents. What goes wrong in using them is reported as damage."""
    try:
        record = json.loads(checked_path(path).read_bytes())
    except DataError:
        raise
    except OSError as error:
        raise DataError(f'Cannot read "{path}": {error.strerror}.') from error
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or record.get("postbayes") != kind:
        raise DataError(f'"{path}" is not a whole file written by {kind}.save.')
    if record.get("format") != FORMAT:
        raise DataError(
            f'"{path}" is in format {record.get("format")}, and this version reads format {FORMAT}. '
            "Upgrade postbayes."
        )
    try:
        yield record
    except Error:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(f'"{path}" is damaged ({type(error).__name__}: {error}).') from error


def shaped_like(template: Any, stored: Any) -> Any:
    """Stored numbers as finite arrays, with the structure, shapes and types of the template."""

    def restore(like: Any, value: Any) -> np.ndarray:
        array = np.array(value, dtype=np.asarray(like).dtype)
        if array.shape != np.shape(like) or not np.isfinite(array).all():
            raise ValueError("the state does not suit the model")
        return array

    return jax.tree.map(restore, template, stored)
