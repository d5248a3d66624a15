"""The commands for series. Each is a thin call of `postbayes.streams`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter

import postbayes as pb
from postbayes._cli import files, results
from postbayes._cli.console import show, tell
from postbayes._cli.flags import MODEL, OUTPUT, READING, Reading, Source, Switch, Target, given

if TYPE_CHECKING:
    import pandas as pd

_MAY_BE_TIME = re.compile(
    "time|dat|day|month|year|week|period|step|index|when|_at$|^(t|ts|ds)$", re.IGNORECASE
)
LIVE = Group("Live data", sort_key=9)


@Parameter(name="*", group=READING)
@dataclass(frozen=True, kw_only=True)
class Timing:
    time: str | None = None
    """The column of times. By default it is the one with dates, or with a name such as time or year."""
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year, if the dates leave it open."""


@Parameter(name="*", group=LIVE)
@dataclass(frozen=True, kw_only=True)
class Live:
    follow: bool = False
    """Read standard input as it comes, and answer each row with a line of CSV or JSON."""
    warmup: int | None = None
    """With --follow, the rows from which the noise is estimated before any answer; 100 by default."""


@Parameter(name="*", group=MODEL)
@dataclass(frozen=True, kw_only=True)
class Detecting:
    method: Literal["robust", "beta", "score-matching", "standard"] | None = None
    """robust by default."""
    hazard: float | None = None
    """The prior probability of a change at each row; 0.01 by default."""
    trend: Annotated[bool | None, Parameter(negative="--no-trend")] = None
    """Whether segments have slopes. By default they do if that fits clearly better, or with --follow."""
    burst: float | None = None
    """The mean length of a burst of outliers, 10 by default; 0 for none."""
    rate: float | None = None
    """How much each row counts; lower gives fewer changes. By default it allows for noise that wanders."""
    scale: float | None = None
    """The size of the noise, by default estimated."""


_TIMING, _LIVE, _DETECTING, _READING = Timing(), Live(), Detecting(), Reading()


def track(
    table: Source,
    /,
    *,
    column: Annotated[str | None, Parameter(group=MODEL)] = None,
    trend: Annotated[bool, Parameter(group=MODEL, negative="--no-trend")] = True,
    prob: Annotated[float, Parameter(group=MODEL)] = 0.95,
    timing: Timing = _TIMING,
    live: Live = _LIVE,
    reading: Reading = _READING,
    forecast: Annotated[int | None, Parameter(group=OUTPUT)] = None,
    plot: Target = None,
    csv: Switch = False,
    json: Switch = False,
) -> None:
    """Follow the level and the trend of a series, and flag its outliers and jumps.

    For example: `postbayes track sensor.csv --plot sensor.png`, or `tail -n +1 -f log.csv | postbayes track - --follow`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        column: The column to follow, if several hold numbers.
        trend: Whether the level has a slope, as it does by default.
        prob: The probability of the bands; 0.95 by default.
        forecast: Predict this many steps ahead.
        plot: Draw the result in this PNG, SVG or PDF file.
        csv: Print every row as CSV instead of a summary.
        json: Print one JSON object instead of a summary.
    """
    from postbayes.streams._times import plain_labels

    _check_flags(table, live, plot, forecast=forecast, csv=csv or None)
    if csv and (json or forecast is not None):
        raise pb.ModelError("--csv prints the rows alone, so it does not go with --json or --forecast.")
    options = {"column": column, "trend": trend, "prob": prob, **given(timing)}
    wanted = _wanted([column] if column else None, timing)
    if live.follow:
        from postbayes._cli import feed, following

        following.track(feed.Feed(reading, wanted, live.warmup), options, json=json)
        return
    found, row_key = _run(pb.streams.track, table, reading, wanted, options)
    ahead = None if forecast is None else found.forecast(forecast)
    if plot is not None:
        _save(found.plot(steps=forecast or 0), plot)
    if json:
        listed = {"outliers": plain_labels(found.outliers), "jumps": plain_labels(found.jumps)}
        whole = {**_columns(found.table), **listed, "variances": found.variances, "info": found.info}
        results.show_json(whole | ({} if ahead is None else {"forecast": _columns(ahead)}))
    elif csv:
        cells = found.table.astype(object).where(found.table.notna(), "")
        results.show_csv(cells.set_axis(plain_labels(found.table.index)))
    else:
        show(repr(found), "" if ahead is None else ahead.to_string(), row_key)


def changepoints(
    table: Source,
    /,
    *,
    column: Annotated[list[str] | None, Parameter(group=MODEL)] = None,
    detecting: Detecting = _DETECTING,
    timing: Timing = _TIMING,
    live: Live = _LIVE,
    reading: Reading = _READING,
    plot: Target = None,
    json: Switch = False,
) -> None:
    """Find where the level, the slope or the noise of a series changes.

    For example: `postbayes changepoints sales.csv --column units --plot sales.png`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        column: A column to use; can be repeated. By default all of numbers but the time.
        plot: Draw the result in this PNG, SVG or PDF file.
        json: Print one JSON object instead of text.
    """
    from postbayes.streams._times import plain_labels

    _check_flags(table, live, plot)
    options, wanted = {"columns": column, **given(detecting), **given(timing)}, _wanted(column, timing)
    if live.follow:
        from postbayes._cli import feed, following

        following.changepoints(feed.Feed(reading, wanted, live.warmup), options, json=json)
        return
    found, row_key = _run(pb.streams.changepoints, table, reading, wanted, options)
    if plot is not None:
        _save(found.plot(), plot)
    segments = found.segments
    segments = segments.assign(start=plain_labels(segments["start"]), end=plain_labels(segments["end"]))
    if json:
        changes = {"changes": plain_labels(found.changes), "positions": found.positions}
        results.show_json(changes | {"segments": segments.to_dict("records"), "info": found.info})
    else:
        unused = ["variable"] * (len(found.info["columns"]) == 1) + ["slope"] * (not found.info.get("trend"))
        text = segments.drop(columns=unused).to_string(index=False, float_format="{:.6g}".format)
        show(repr(found), text, row_key)


def _check_flags(table: str, live: Live, plot: Path | None, **offline: Any) -> None:
    if live.warmup is not None and not live.follow:
        raise pb.ModelError("--warmup applies only with --follow.")
    if live.follow and table != "-":
        raise pb.ModelError("--follow reads standard input. Give - for the table, and pipe the rows in.")
    for flag, value in {"plot": plot, **offline}.items():
        if live.follow and value is not None:
            raise pb.ModelError(f"--{flag} does not apply with --follow, which answers row by row.")
    if plot is not None:
        from postbayes._report.panels import INSTALL, has_matplotlib

        if plot.suffix.casefold() not in (".png", ".svg", ".pdf"):
            raise pb.ModelError(f"--plot needs a name that ends in .png, .svg or .pdf, not {plot}.")
        if not has_matplotlib():
            raise pb.ModelError(f"--plot needs matplotlib. {INSTALL}")
    files.check_targets(table, plot=plot)


def _wanted(columns: list[str] | None, timing: Timing) -> Any:
    """The columns to read. If the user names some, then faults in the others do not matter."""
    if columns is None:
        return None

    def pick(names: list[str]) -> list[str]:
        likely = [name for name in names if name == names[0] or _MAY_BE_TIME.search(name)]
        return [*columns, *([timing.time] if timing.time else likely)]

    return pick


def _run(verb: Any, table: str, reading: Reading, wanted: Any, options: dict[str, Any]) -> tuple[Any, str]:
    """The verb's result on a whole table and, if its rows have no times, how to find them in the file."""
    from postbayes._report.wording import row_labels

    rows = files.read(table, reading, wanted)
    with files.explaining_rows(rows):
        found = verb(rows, **options)
    if found.info["time"]:
        return found, ""
    if wanted is not None:  # The times may be in a column that was not read.
        tell("The rows are taken as evenly spaced, oldest first. If a column holds their times, give --time.")
    return found, row_labels(rows.attrs["postbayes.read"])


def _save(figure: Any, path: Path) -> None:
    figure.savefig(path.expanduser(), dpi=130)
    tell(f"Wrote the plot to {path}")


def _columns(table: "pd.DataFrame") -> dict[str, Any]:
    from postbayes.streams._times import plain_labels

    return {"rows": plain_labels(table.index), "columns": table.to_dict("list")}
