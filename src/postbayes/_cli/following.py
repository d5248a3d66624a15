"""Answer standard input row by row. The first rows settle how noisy the series is."""

import csv
import json as json_module
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from postbayes import streams
from postbayes._cli import results
from postbayes._cli.feed import Feed
from postbayes._errors import DataError
from postbayes.streams._loop import advance
from postbayes.streams._series import REVERSED, TimeSeries
from postbayes.streams._times import plain_labels
from postbayes.streams._track import track_columns


def track(feed: Feed, options: dict[str, Any], *, json: bool) -> None:
    """Print the filtered level and trend after each row."""
    found = streams.track(feed.history, smooth=False, **options)
    state, write = found._model.start, _writer(json)
    for label, values, gap in _all_rows(feed, found._rows, options):
        state, step = advance(found._model, state, (values, gap, np.int8(0)))
        columns = track_columns(
            values[None], {name: each[None] for name, each in step.items()}, options["prob"]
        )
        write(label, {name: each.item() for name, each in columns.items()})


def changepoints(feed: Feed, options: dict[str, Any], *, json: bool) -> None:
    """Print where the current segment began after each row, and announce each change once."""
    if options.get("method", "robust") == "robust":
        options = {"trend": True} | options  # The first rows cannot show that no trend will come.
    found = streams.changepoints(feed.history, **options)
    recipe, write = found._pass.recipe, _writer(json)
    state = recipe.search().begin(recipe.settings["candidates"], len(recipe.centre))
    detector, labels = streams.ChangeDetector(_recipe=recipe, _state=state, _paths={0: []}, _announced=0), {}
    for label, values, gap in _all_rows(feed, found._rows, options):
        step = detector.step(values, gap=gap)
        labels[step.position] = plain_labels([label])[0]
        start = labels[step.start]
        write(label, {"start": start, "probability": step.probability, "change": step.change and start})
        labels = {position: each for position, each in labels.items() if position in detector._paths}


def _all_rows(
    feed: Feed, rows: TimeSeries, options: dict[str, Any]
) -> Iterable[tuple[Any, np.ndarray, float]]:
    if REVERSED in rows.info["notes"]:
        raise DataError("--follow needs the oldest row first, but these rows come newest first.")
    history = zip(rows.index, rows.values, rows.gaps.tolist(), strict=True)
    return chain(history, feed.later(rows, options.get("dates")))


def _writer(json: bool) -> Callable[[Any, dict[Any, Any]], None]:
    """A function that prints one row at once, as a line of JSON, or of CSV under a header."""
    writer, is_first = csv.writer(sys.stdout, lineterminator="\n"), True

    def write(label: Any, values: dict[Any, Any]) -> None:
        nonlocal is_first
        row = results.as_json({"row": plain_labels([label])[0], **values})
        if json:
            print(json_module.dumps(row))
        else:
            cells = [results.as_text(each) if isinstance(each, str) else each for each in row.values()]
            writer.writerows([row, cells] if is_first else [cells])
        is_first = False
        sys.stdout.flush()

    return write
