"""Look in a saved file for anything about single rows."""

from collections.abc import Iterator, Mapping

import numpy as np

from postbayes._results.storage import container


def leaks(path, labels, *columns) -> list[str]:
    """The labels and the values that the file holds, and each array in it that has one entry a row.

    Values are sought as stored doubles and as text. Use an even number of rows, so that no median is a row's own.
    """
    content, count = path.read_bytes(), len(columns[0])
    draws, record = container.read(path)
    values = np.concatenate(columns).astype(float)
    found = [str(label) for label in labels if str(label).encode() in content]
    found += [
        repr(value)
        for value in values
        if value.tobytes() in content or f"{value:.12f}"[:9].encode() in content
    ]
    for name, array in _arrays({"draws": {name: each[0] for name, each in draws.items()}, **record}, ""):
        if count in np.shape(array):
            found.append(name)
    return found


def _arrays(value, name: str) -> Iterator[tuple[str, object]]:
    if hasattr(value, "shape"):
        yield name, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _arrays(each, f"{name}/{key}")
    elif isinstance(value, list | tuple):
        yield name, range(len(value))
        for each in value:
            yield from _arrays(each, name)
