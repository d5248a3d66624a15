"""Keep the state of a live filter or detector in a JSON file, which is replaced in one step and holds no code.

A file's tag and keys are part of the format. Each caller spells them out, so they do not follow Python's names.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from postbayes._errors import DataError, Error
from postbayes._results.storage.files import checked_path, replace, writable

FORMAT = 1

Tag: TypeAlias = Literal["KalmanFilter", "ChangeDetector"]
FilePath: TypeAlias = str | os.PathLike[str]

Contents: TypeAlias = dict[str, Any]
"""A file's entries, or a part of them: plain data and arrays, in nested dicts."""


def write_state(path: FilePath, tag: Tag, contents: Contents) -> None:
    """Write a file of this kind. Python writes floats so that they are read back exactly."""
    target = writable(path)
    tagged = {"postbayes": tag, "format": FORMAT, **contents}
    text = json.dumps(tagged, allow_nan=False, default=lambda array: array.tolist())
    replace(target, [text.encode()])


@contextmanager
def open_state(path: FilePath, tag: Tag) -> Iterator[Contents]:
    """Read a file of this kind. Whatever goes wrong in using its contents is reported as damage to the file."""
    try:
        contents = json.loads(checked_path(path).read_bytes())
    except DataError:
        raise
    except OSError as error:
        raise DataError(f'Cannot read "{path}": {error.strerror}.') from error
    except (ValueError, RecursionError):
        contents = None
    if not isinstance(contents, dict) or contents.get("postbayes") != tag:
        raise DataError(f'"{path}" is not a whole file written by {tag}.save.')
    if contents.get("format") != FORMAT:
        raise DataError(
            f'"{path}" is in format {contents.get("format")}, and this version reads format {FORMAT}. '
            "Upgrade postbayes."
        )
    try:
        yield contents
    except Error:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(f'"{path}" is damaged ({type(error).__name__}: {error}).') from error


def restore_arrays(template: Contents, stored: Contents) -> Contents:
    """Turn stored numbers into finite arrays, with the keys, shapes and dtypes of the template's."""

    def restore(expected: np.ndarray, value: object) -> np.ndarray:
        array = np.array(value, dtype=np.asarray(expected).dtype)
        if array.shape != np.shape(expected) or not np.isfinite(array).all():
            raise ValueError("the state does not suit the model")
        return array

    return jax.tree.map(restore, template, stored)
