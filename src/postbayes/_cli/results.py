"""Posteriors, comparisons, checks and certificates as the commands give them: as text, as JSON or as a report.

The text leaves out a fit's warnings, which have gone to standard error already.
"""

import re
import shlex
import sys
from pathlib import Path

import pandas as pd

import postbayes as pb
from postbayes._cli.console import as_csv_text, show, show_csv, show_json, tell, with_flags
from postbayes._report.panels import HOW_TO_INSTALL, has_matplotlib
from postbayes._results import display
from postbayes._results.result import Result

_CERTIFIED_FIGURES = ("bound", "risk", "kl", "n", "delta", "holdout_bound", "is_vacuous")


def posterior_text(posterior: pb.Posterior) -> str:
    """A posterior as it prints in Python, but with every parameter other than the group effects."""
    result = posterior._result
    return display.text(
        result.summary(effects=False),
        result.rows.discounted(),
        {**result.info, "warnings": []},
        result.effect_names,
        max_rows=None,
        effects_in="--json",
        all_priors_in="--json",
        footnotes=_row_key(result),
    )


def posterior_json(posterior: pb.Posterior) -> dict[str, object]:
    """A posterior's summary, discounted rows and choices."""
    discounted = posterior._result.rows.discounted()
    weights = [] if discounted is None else discounted.weights.items()
    return {
        "summary": posterior.summary().to_dict("index"),
        "discounted": [{"row": label, "weight": weight} for label, weight in weights],
        "info": posterior.info,
    }


def comparison_text(comparison: "pb.Comparison") -> list[str]:
    """A comparison's heading, its table with every parameter, the remarks and the scores."""
    from postbayes._checks.compare import Layout  # A plain fit does not wait for the checks to load.

    footnotes = _row_key(*(posterior._result for posterior in comparison.posteriors.values()))
    return Layout.of(comparison, with_warnings=False).command_text(footnotes)


def comparison_json(comparison: "pb.Comparison") -> dict[str, object]:
    """Each posterior of a comparison, and the scores."""
    posteriors = {name: posterior_json(posterior) for name, posterior in comparison.posteriors.items()}
    return {"posteriors": posteriors, "scores": comparison.scores.to_dict("index")}


def check_text(posterior: pb.Posterior) -> list[str]:
    """Check a posterior, and give the findings with their advice as flags."""
    checks, result = pb.check(posterior), posterior._result
    findings = re.sub(r";\s+it\s+is\s+in\s+\.advice(\s+and\s+\.design)?", "", repr(checks))
    findings = re.sub(
        r"time=(range|pd\.)\S*\)", "--time and a column that numbers the rows in time", findings
    )
    parts = [with_flags(re.sub(r"use\s+load\(path,\s+data=rows\)", "name their table after it", findings))]
    if result.rows.are_available and "file" in result.info:
        parts.append(display.explain_row_labels(result.info["file"]))
    flags = _advice_as_flags(checks)
    if flags:
        parts.append(f"To follow the advice, fit with: {flags}")
    return parts


def check_json(posterior: pb.Posterior) -> dict[str, object]:
    """Check a posterior, and give each finding and the advice."""
    checks, discounted = pb.check(posterior), posterior._result.rows.discounted()
    return {
        "ok": checks.ok,
        "checks": checks.table.to_dict("records"),
        "outliers": checks.outliers,
        "rows_discounted": 0 if discounted is None else discounted.rows,
        "advice": None if checks.advice is None else repr(checks.advice),
        "design": {name: given if _names_columns(given) else None for name, given in checks.design.items()},
        "advice_flags": _advice_as_flags(checks),
        "info": posterior.info,
    }


def show_certificate(certificate: "pb.Certificate", predictions: pd.Series | None, *, json: bool) -> None:
    """Print a certificate. If there are predictions, they take standard output unless both go into JSON."""
    from postbayes._certify.certificate import (
        describe_certificate,  # A plain fit does not wait for it to load.
    )

    if json:
        fields = {name: getattr(certificate, name) for name in (*_CERTIFIED_FIGURES, "info")}
        if predictions is not None:
            fields |= {"rows": predictions.index, "predictions": predictions}
        show_json(fields)
    elif predictions is None:
        show(describe_certificate(certificate, with_warnings=False))
    else:
        tell(describe_certificate(certificate, with_warnings=False))
        show_csv(predictions.map(as_csv_text).to_frame())


def write_report(fit: "pb.Posterior | pb.Comparison", path: Path, data: str = "", command: str = "") -> None:
    """Write the HTML report, and say where it is. `data` and `command` are as for `page.write`."""
    from postbayes._report import page  # A fit with no report does not wait for the checks and plots to load.

    if sys.stderr.isatty():
        tell("Checking the fit and drawing the report...")
    page.write(fit, path, data, command)
    if not has_matplotlib():
        tell(f"The report has no plots, as matplotlib is not installed. {HOW_TO_INSTALL}")
    tell(f"Wrote the report to {path}")


def explain_demo(comparison: "pb.Comparison") -> str:
    """A guide to the demo's comparison of ordinary and robust Bayes."""
    bayes, robust = (fit.summary().drop(["Intercept", "sigma"]) for fit in comparison.posteriors.values())
    shifts = (robust["mean"] - bayes["mean"]).abs() / bayes["sd"]
    widening = robust["sd"] / bayes["sd"]
    lines = [
        "- Bayes believes every row, and its intervals are right only if the model is.",
        "- Robust discounts any rows that the rest make implausible (counted from 0 above), and calibrates "
        "its intervals to the scatter that is really there.",
        f"- The interval of {widening.idxmax()} widens most: it is {widening.max():.1f} times as wide as "
        "Bayes claims.",
    ]
    if shifts.to_numpy().max() > 0.5:
        name = shifts.idxmax()
        before, after = bayes.at[name, "mean"], robust.at[name, "mean"]
        lines.append(
            f"- A few rows drive the ordinary answer. The coefficient of {name} moves most: from {before:.3g} "
            f"to {after:.3g}, which is {shifts.max():.1f} of Bayes' sds."
        )
    lines.append('- For your own table: postbayes compare table.csv "y ~ x1 + x2" --report report.html')
    return f"How to read this\n{display.wrapped(lines)}"


def _row_key(*results: Result) -> list[str]:
    """The sentence on how row labels relate to the file, if the remarks on these fits name any rows."""
    info = results[0].info
    discounted = (result.rows.discounted() for result in results)
    names_rows = info.get("rows_dropped") or any(rows and not rows.weights.empty for rows in discounted)
    return [display.explain_row_labels(info["file"])] if names_rows and "file" in info else []


def _advice_as_flags(checks: "pb.Check") -> str | None:
    """The flags for the update and the design that `check` advises, if there are any that give them."""
    updates = {repr(pb.Robust()): "robust", repr(pb.Calibrated()): "calibrated"}
    if repr(checks.advice) not in updates or not all(map(_names_columns, checks.design.values())):
        return None
    words = ["--update", updates[repr(checks.advice)]]
    for name, given in checks.design.items():
        for column in given if isinstance(given, list) else [given]:
            words += [f"--{name}", column]
    return shlex.join(words)


def _names_columns(given: object) -> bool:
    return all(isinstance(part, str) for part in (given if isinstance(given, list) else [given]))
