"""The commands that work on the user's table. Each is a thin call of the library."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import postbayes as pb
from postbayes._cli import files, results, updates
from postbayes._cli.console import show, tell
from postbayes._cli.flags import OUTPUT, UPDATE, Fitting, Model, Reading, Source, Tuning, UpdateName, given

if TYPE_CHECKING:
    from postbayes import Comparison, Posterior

Update = Annotated[UpdateName | None, Parameter(group=UPDATE)]
Target = Annotated[Path | None, Parameter(group=OUTPUT)]
Switch = Annotated[bool, Parameter(group=OUTPUT)]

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
        save_data: Keep the fitted rows in that file too.
        report: Write an HTML report to this file.
        json: Print one JSON object instead of text.
    """
    if save_data and save is None:
        raise pb.ModelError("--save-data applies only with --save.")
    files.check_targets(table, save=save, report=report)
    posterior = _fit(table, formula, update, model, tuning, fitting, reading)
    if save is not None:
        posterior.save(save, data=save_data)
        tell(f"Saved the fit to {save}")
    write_report(posterior, report)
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
    chosen = updates.build(update or ["bayes", "robust"], tuning)
    regression = pb.Regression(formula, **given(model))
    rows = files.read_for(formula, table, reading, fitting)
    with files.explaining_rows(rows):
        comparison = pb.compare(regression, rows, chosen, **given(fitting))
    write_report(comparison, report)
    if json:
        found = {name: results.posterior_json(each) for name, each in comparison.posteriors.items()}
        results.show_json({"posteriors": found})
    else:
        show(*results.comparison_text(comparison))


def write_report(result: "Posterior | Comparison", path: Path | None) -> None:
    """Write the report if one is wanted, and say where it is."""
    if path is not None:
        result.report(path)
        tell(f"Wrote the report to {path}")


def _fit(
    table: str,
    formula: str,
    update: str | None,
    model: Model,
    tuning: Tuning,
    fitting: Fitting,
    reading: Reading,
) -> "Posterior":
    (chosen,) = updates.build([update or "bayes"], tuning).values()
    regression = pb.Regression(formula, **given(model))
    rows = files.read_for(formula, table, reading, fitting)
    with files.explaining_rows(rows):
        return pb.fit(regression, rows, chosen, **given(fitting))
