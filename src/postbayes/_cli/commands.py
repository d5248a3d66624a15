"""The commands that work on the user's table. Each is a thin call of the library."""

from typing import Annotated

from cyclopts import Parameter

import postbayes as pb
from postbayes._cli import files, reports, results
from postbayes._cli.console import show, tell, with_flags
from postbayes._cli.flags import (
    UPDATE,
    Fitting,
    Model,
    Reading,
    Source,
    Switch,
    Target,
    Tuning,
    UpdateName,
    given,
)
from postbayes._cli.request import Request

Update = Annotated[UpdateName | None, Parameter(group=UPDATE)]

_MODEL, _TUNING, _FITTING, _READING = Model(), Tuning(), Fitting(), Reading()


def fit(
    table: Source,
    formula: str,
    /,
    *,
    update: Update = None,
    model: Model = _MODEL,
    tuning: Tuning = _TUNING,
    fitting: Fitting = _FITTING,
    reading: Reading = _READING,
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
        update: bayes by default; robust resists outliers and calibrates the intervals.
        save: Keep the fit in this netCDF file, for `predict`.
        save_data: Keep the fitted rows in that file too, with their labels and weights.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    if save_data and save is None:
        raise pb.ModelError("--save-data applies only with --save.")
    files.check_targets(table, save=save, report=report)
    request = Request(table, formula, [update or "bayes"], model, tuning, fitting, reading)
    posterior = request.fit()
    if save is not None:
        posterior.save(save, data=save_data)
        tell(f"Saved the fit to {save}")
    request.report(posterior, report)
    if json:
        results.show_json(results.posterior_json(posterior))
    else:
        show(*results.posterior_text(posterior))


def compare(
    table: Source,
    formula: str,
    /,
    *,
    update: Annotated[list[UpdateName] | None, Parameter(group=UPDATE)] = None,
    model: Model = _MODEL,
    tuning: Tuning = _TUNING,
    fitting: Fitting = _FITTING,
    reading: Reading = _READING,
    report: Target = None,
    json: Switch = False,
) -> None:
    """Fit a regression by several updates, and print them side by side.

    For example: `postbayes compare homes.csv "log(medv) ~ nox + rm" --report homes.html`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        formula: An R formula, in quotes.
        update: Give it once for each update; bayes and robust by default.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    files.check_targets(table, report=report)
    request = Request(table, formula, update or ["bayes", "robust"], model, tuning, fitting, reading)
    comparison = request.compare()
    request.report(comparison, report)
    if json:
        found = {name: results.posterior_json(each) for name, each in comparison.posteriors.items()}
        results.show_json({"posteriors": found, "scores": comparison.scores.to_dict("index")})
    else:
        show(*results.comparison_text(comparison))


def check(
    table: Source,
    formula: str | None = None,
    /,
    *,
    update: Update = None,
    model: Model = _MODEL,
    tuning: Tuning = _TUNING,
    fitting: Fitting = _FITTING,
    reading: Reading = _READING,
    report: Target = None,
    json: Switch = False,
) -> None:
    """Say whether the model, the prior or the computation lets a fit down, and what to do.

    For example: `postbayes check homes.csv "log(medv) ~ nox + rm"`, or `postbayes check homes.nc homes.csv`

    Args:
        table: A table, as for `fit`; or a saved fit.
        formula: An R formula; or, after a saved fit that does not hold its rows, their table.
        update: bayes by default.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    if files.is_saved_fit(table):
        files.check_targets(table, formula, report=report)
        for flag in given(model) | given(tuning) | given(fitting) | ({"update": update} if update else {}):
            raise pb.ModelError(f"--{flag} does not apply to a saved fit, which has been made already.")
        posterior = files.load_with_rows(table, formula, reading)
        for message in posterior.info["warnings"]:
            tell(f"Warning: {with_flags(message)}")
        if report is not None:
            reports.write_report(posterior, report)
    elif formula is None:
        raise pb.DataError(f"There is no saved fit in {table}. To check a table, give a formula after it.")
    else:
        files.check_targets(table, report=report)
        request = Request(table, formula, [update or "bayes"], model, tuning, fitting, reading)
        posterior = request.fit()
        request.report(posterior, report)
    result = pb.check(posterior)
    if json:
        results.show_json(results.check_json(result, posterior))
    else:
        show(*results.check_text(result, posterior))


def predict(
    saved: str,
    table: Source,
    /,
    *,
    prob: float | None = None,
    mean: bool = False,
    conformal: Annotated[bool | None, Parameter(negative="--no-conformal")] = None,
    seed: int | None = None,
    reading: Reading = _READING,
    json: Switch = False,
) -> None:
    """Predict each row of a table from a saved fit, and print the predictions as CSV.

    For example: `postbayes predict homes.nc new.csv > predictions.csv`

    Args:
        saved: A file written by `fit --save`.
        table: The new rows, which need not hold the response; `-` for standard input.
        prob: The interval's probability; 0.95 by default.
        mean: Describe the mean response, without the noise of a single row.
        conformal: Cover outliers too, from a fit saved with its rows. --no-conformal always uses the family's noise.
        seed: By default that of the fit.
        json: Print one JSON object instead of CSV.
    """
    posterior = files.load(saved)
    if posterior.info.get("family") == "categorical" and (prob is not None or mean):
        raise pb.ModelError("--prob and --mean do not apply to a categorical fit, which gives probabilities.")
    rows = files.read_new(posterior, table, reading)
    with files.explaining_rows(rows):
        found = posterior.predict(
            rows, 0.95 if prob is None else prob, mean=mean, conformal=conformal, seed=seed
        )
    if json:
        results.show_json({"rows": found.index, "predictions": found.to_dict("list")})
    else:
        results.show_csv(found)
