"""The commands, and the parser that runs one and turns what goes wrong into a message and an exit code.

A command's docstring is its help. The modules that do the work need pandas and JAX, so each command imports
them only when it runs.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter

import postbayes as pb
from postbayes._cli.console import show, show_csv, show_json, tell, with_flags
from postbayes._cli.flags import (
    MODEL,
    OUTPUT,
    UPDATE,
    DatedReadFlags,
    DesignFlags,
    DetectorFlags,
    FitFlags,
    LiveFlags,
    ModelFlags,
    OneUpdate,
    ReadFlags,
    Source,
    Switch,
    Target,
    TimeFlags,
    UpdateFlags,
    UpdateName,
    given,
)
from postbayes._cli.process import remove_damaged_entry

_FAILED = 1
_BAD_INPUT = 2
_DEMO_FORMULA = "log(medv) ~ I(nox^2) + rm + log(lstat) + log(dis) + crim"

# The defaults of the groups of flags.
_MODEL, _UPDATE, _FIT, _READ = ModelFlags(), UpdateFlags(), FitFlags(), ReadFlags()
_DESIGN, _DATED_READ = DesignFlags(), DatedReadFlags()
_TIME, _LIVE, _DETECTOR = TimeFlags(), LiveFlags(), DetectorFlags()


def run(argv: Sequence[str], load_library: Callable[[], None]) -> int:
    """Run one command, and return its exit code. `load_library` is called once more than help is wanted."""
    commands = (demo, fit, compare, check, predict, certify, track, changepoints)
    app = App(
        name="postbayes",
        help="Robust, calibrated posteriors from a table and a formula. Start with `postbayes demo`.",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for position, command in enumerate(commands):
        app.command(command, sort_key=position)
    try:
        chosen, arguments, _ = app.parse_args(list(argv), print_error=False, exit_on_error=False)
    except CycloptsError as error:
        named = [command.__name__ for command in commands if command.__name__ in argv[:1]]
        tell(f"Error: {error}\nSee: {' '.join(['postbayes', *named, '--help'])}")
        return _BAD_INPUT

    if chosen in commands:
        load_library()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", pb.FitWarning)
            warnings.showwarning = _show_warning
            chosen(*arguments.args, **arguments.kwargs)
    except BrokenPipeError:
        raise
    except (pb.Error, OSError) as error:
        tell("\n".join([f"Error: {with_flags(error)}", *getattr(error, "__notes__", [])]))
        return _FAILED if isinstance(error, pb.FitError | OSError) else _BAD_INPUT
    except MemoryError:
        tell("Error: There is not enough memory. Try fewer draws, rows or terms.")
        return _FAILED
    return 0


def _version() -> str:
    from importlib.metadata import version

    return version("postbayes")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not remove_damaged_entry(str(message)):
        tell(f"Warning: {with_flags(message)}")


def demo(*, report: Path = Path("postbayes-demo.html"), seed: int = 1) -> None:
    """Fit Boston house values by ordinary Bayes and robustly, and write a report.

    Args:
        report: Where to write the HTML report; postbayes-demo.html by default.
        seed: 1 by default.
    """
    from postbayes._cli import files, results

    files.check_targets(report=report)
    comparison = pb.compare(_DEMO_FORMULA, pb.datasets.load("boston"), seed=seed)
    title = "Median house values in Boston's census tracts (Harrison and Rubinfeld, 1978)"
    show(title, *results.comparison_text(comparison), results.explain_demo(comparison))
    results.write_report(comparison, report, data='pb.datasets.load("boston")')


def fit(
    table: Source,
    formula: str,
    /,
    *,
    update: OneUpdate = None,
    model: ModelFlags = _MODEL,
    design: DesignFlags = _DESIGN,
    tuning: UpdateFlags = _UPDATE,
    fitting: FitFlags = _FIT,
    reading: DatedReadFlags = _DATED_READ,
    save: Target = None,
    save_data: Switch = False,
    report: Target = None,
    json: Switch = False,
) -> None:
    """Fit a regression to a table, and print its posterior.

    For example: `postbayes fit homes.csv "log(medv) ~ nox + rm" --update robust --seed 1 --save homes.nc`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        formula: An R formula, in quotes.
        update: bayes by default, or calibrated with --cluster, --time, --weights or --strata. calibrated gives
            intervals of the right width even if the noise is not as modelled; robust resists outliers too.
        save: Keep the fit in this netCDF file, for `predict`.
        save_data: Keep the fitted rows in that file too, with their labels and weights.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    from postbayes._cli import files, request, results

    if save_data and save is None:
        raise pb.ModelError("--save-data applies only with --save.")
    files.check_targets(table, save=save, report=report)
    wanted = request.Request(
        table, formula, [update] if update else [], model, design, tuning, fitting, reading
    )
    posterior = wanted.fit()
    if save is not None:
        posterior.save(save, data=save_data)
        tell(f"Saved the fit to {save}")
    if report is not None:
        results.write_report(posterior, report, *wanted.origin("fit", posterior))
    if json:
        show_json(results.posterior_json(posterior))
    else:
        show(results.posterior_text(posterior))


def compare(
    table: Source,
    formula: str,
    /,
    *,
    update: Annotated[list[UpdateName] | None, Parameter(group=UPDATE)] = None,
    leave_out: str | None = None,
    model: ModelFlags = _MODEL,
    design: DesignFlags = _DESIGN,
    tuning: UpdateFlags = _UPDATE,
    fitting: FitFlags = _FIT,
    reading: DatedReadFlags = _DATED_READ,
    report: Target = None,
    json: Switch = False,
) -> None:
    """Fit a regression by several updates, and print them side by side.

    For example: `postbayes compare homes.csv "log(medv) ~ nox + rm" --report homes.html`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        formula: An R formula, in quotes.
        update: Give it once for each update; bayes and robust by default. With --cluster, --time, --weights
            or --strata, calibrated takes the place of bayes.
        leave_out: A column. The scores are then for a whole new group of it, and not for a new row.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    from postbayes._cli import files, request, results

    files.check_targets(table, report=report)
    wanted = request.Request(table, formula, update or [], model, design, tuning, fitting, reading)
    comparison = wanted.compare(leave_out)
    if report is not None:
        first, *_ = comparison.posteriors.values()
        results.write_report(comparison, report, *wanted.origin("compare", first, leave_out))
    if json:
        show_json(results.comparison_json(comparison))
    else:
        show(*results.comparison_text(comparison))


def check(
    table: Source,
    formula: str | None = None,
    /,
    *,
    update: OneUpdate = None,
    model: ModelFlags = _MODEL,
    design: DesignFlags = _DESIGN,
    tuning: UpdateFlags = _UPDATE,
    fitting: FitFlags = _FIT,
    reading: DatedReadFlags = _DATED_READ,
    report: Target = None,
    json: Switch = False,
) -> None:
    """Say whether the model, the prior or the computation lets a fit down, and what to do.

    For example: `postbayes check homes.csv "log(medv) ~ nox + rm"`, or `postbayes check homes.nc homes.csv`

    Args:
        table: A table, as for `fit`; or a saved fit.
        formula: An R formula; or, after a saved fit that does not hold its rows, their table.
        update: As for fit.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    from postbayes._cli import files, request, results

    if files.is_saved_fit(table):
        files.check_targets(table, formula, report=report)
        for flag in [*given(model, design, tuning, fitting), *(["update"] if update else [])]:
            raise pb.ModelError(f"--{flag} does not apply to a saved fit, which has been made already.")
        posterior = files.load_with_rows(table, formula, reading)
        for message in posterior.info["warnings"]:
            tell(f"Warning: {with_flags(message)}")
        if report is not None:
            results.write_report(posterior, report)
    elif formula is None:
        raise pb.DataError(f"There is no saved fit in {table}. To check a table, give a formula after it.")
    else:
        files.check_targets(table, report=report)
        wanted = request.Request(
            table, formula, [update] if update else [], model, design, tuning, fitting, reading
        )
        posterior = wanted.fit()
        if report is not None:
            results.write_report(posterior, report, *wanted.origin("fit", posterior))
    if json:
        show_json(results.check_json(posterior))
    else:
        show(*results.check_text(posterior))


def predict(
    saved: str,
    table: Source,
    /,
    *,
    prob: float | None = None,
    mean: bool = False,
    groups: Literal["own", "new", "population", "typical"] = "own",
    conformal: Annotated[bool | None, Parameter(negative="--no-conformal")] = None,
    seed: int | None = None,
    reading: DatedReadFlags = _DATED_READ,
    json: Switch = False,
) -> None:
    """Predict each row of a table from a saved fit, and print the predictions as CSV.

    For example: `postbayes predict homes.nc new.csv > predictions.csv`

    Args:
        saved: A file written by `fit --save`.
        table: The new rows, which need not hold the response; `-` for standard input.
        prob: The interval's probability; 0.95 by default.
        mean: Describe the mean response, without the noise of a single row.
        groups: With group terms: each row's own group, a new one, the average over all groups, or effects of 0.
        conformal: Cover outliers too, from a fit saved with its rows. --no-conformal always uses the family's noise.
        seed: By default that of the fit.
        json: Print one JSON object instead of CSV.
    """
    from postbayes._cli import files, request

    posterior = files.load(saved)
    if prob is not None or mean:
        request.require_intervals(posterior._result)
    rows = files.read_new_rows(posterior._result, table, reading)
    prob = 0.95 if prob is None else prob
    with files.explaining_rows(rows):
        predictions = posterior.predict(rows, prob, mean=mean, groups=groups, conformal=conformal, seed=seed)
    if predictions.columns.name:
        tell(f"Each prediction is a {predictions.columns.name}.")
    if json:
        show_json({"rows": predictions.index, "predictions": predictions.to_dict("list")})
    else:
        show_csv(predictions)


def certify(
    table: Source,
    formula: str,
    /,
    *,
    delta: float = 0.05,
    prior_share: float = 0.5,
    seed: int | None = None,
    family: Annotated[str | None, Parameter(group=MODEL)] = None,
    hidden: Annotated[list[int] | None, Parameter(group=MODEL)] = None,
    loss: Annotated[Literal["absolute", "squared"] | None, Parameter(group=MODEL)] = None,
    cap: Annotated[float | None, Parameter(group=MODEL)] = None,
    frequency: Annotated[str | None, Parameter(group=MODEL)] = None,
    cluster: Annotated[str | None, Parameter(group=MODEL)] = None,
    dropna: Annotated[bool, Parameter(group=MODEL)] = False,
    reading: ReadFlags = _READ,
    predict: Annotated[str | None, Parameter(group=OUTPUT)] = None,
    json: Switch = False,
) -> None:
    """Fit a predictor, and prove a bound on its error rate or its mean loss over new rows.

    For example: `postbayes certify tumours.csv "diagnosis ~ ." --seed 1`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        formula: An R formula, in quotes.
        delta: The chance that the bound is false; 0.05 by default.
        prior_share: The share of the rows that fit the prior; 0.5 by default.
        seed: The same seed gives the same certificate. Without one, a seed is drawn and printed.
        family: As for fit. By default labels, or only 0 and 1, are classes. For numbered classes give categorical.
        hidden: Certify a neural network with a hidden layer this wide. Can be repeated.
        loss: For a regression: the error to bound.
        cap: For a regression: where that error is cut off. It must not be read off the data.
        frequency: The column that says how many independent observations each row stands for.
        cluster: The column that names the independent unit.
        dropna: Leave out rows with a missing value. Otherwise they are an error.
        predict: Print the certified predictions for this table as CSV, and the certificate on standard error.
        json: Print one JSON object instead of text.
    """
    from postbayes._certify.certificate import read_new_rows
    from postbayes._cli import files, request, results
    from postbayes._data.formulas import Formula

    model = request.certified_model(formula, ModelFlags(family=family, hidden=hidden), loss)
    # The rows are split at random, so even a large file is read whole.
    rows = files.read_for_formula(
        Formula(formula), table, reading, {"frequency": frequency, "cluster": cluster}, whole=True
    )
    with files.explaining_rows(rows):
        certificate = pb.certify(
            model,
            rows,
            delta=delta,
            seed=seed,
            loss=loss,
            cap=cap,
            prior_share=prior_share,
            frequency=frequency,
            cluster=cluster,
            dropna=dropna,
        )
    predictions = None
    if predict is not None:
        new = read_new_rows(certificate, files.open_table(predict, reading))
        with files.explaining_rows(new):
            predictions = certificate.predict(new)
    results.show_certificate(certificate, predictions, json=json)


def track(
    table: Source,
    /,
    *,
    column: Annotated[str | None, Parameter(group=MODEL)] = None,
    trend: Annotated[bool, Parameter(group=MODEL, negative="--no-trend")] = True,
    prob: Annotated[float, Parameter(group=MODEL)] = 0.95,
    timing: TimeFlags = _TIME,
    live: LiveFlags = _LIVE,
    reading: ReadFlags = _READ,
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
    from postbayes._cli import series

    series.check_flags(table, live, plot, forecast=forecast, csv=csv or None)
    if csv and (json or forecast is not None):
        raise pb.ModelError("--csv prints the rows alone, so it does not go with --json or --forecast.")
    options = {"column": column, "trend": trend, "prob": prob, **given(timing)}
    columns = series.columns_to_read([column] if column else None, timing)
    if live.follow:
        series.follow_track(series.Feed(reading, columns, live, timing), options, json=json)
    else:
        result, row_key = series.run_on_table(pb.streams.track, table, reading, columns, options)
        series.show_track(result, row_key, forecast, plot, csv=csv, json=json)


def changepoints(
    table: Source,
    /,
    *,
    column: Annotated[list[str] | None, Parameter(group=MODEL)] = None,
    detecting: DetectorFlags = _DETECTOR,
    timing: TimeFlags = _TIME,
    live: LiveFlags = _LIVE,
    reading: ReadFlags = _READ,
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
    from postbayes._cli import series

    series.check_flags(table, live, plot)
    options = {"columns": column, **given(detecting, timing)}
    columns = series.columns_to_read(column, timing)
    if live.follow:
        series.follow_changepoints(series.Feed(reading, columns, live, timing), options, json=json)
    else:
        result, row_key = series.run_on_table(pb.streams.changepoints, table, reading, columns, options)
        series.show_segmentation(result, row_key, plot, json=json)
