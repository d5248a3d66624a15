"""The first thing to run: ordinary and robust Bayes on a classic table."""

from pathlib import Path
from typing import TYPE_CHECKING

import postbayes as pb
from postbayes._cli import files, reports, results
from postbayes._cli.console import show

if TYPE_CHECKING:
    from postbayes import Comparison

FORMULA = "log(medv) ~ I(nox^2) + rm + log(lstat) + log(dis) + crim"


def demo(*, report: Path = Path("postbayes-demo.html"), seed: int = 1) -> None:
    """Fit Boston house values by ordinary Bayes and robustly, and write a report.

    Args:
        report: Where to write the HTML report; postbayes-demo.html by default.
        seed: 1 by default.
    """
    files.check_targets(report=report)
    comparison = pb.compare(FORMULA, pb.datasets.load("boston"), seed=seed)
    title = "Median house values in Boston's census tracts (Harrison and Rubinfeld, 1978)"
    show(title, *results.comparison_text(comparison), _how_to_read(comparison))
    reports.write_report(comparison, report, data='pb.datasets.load("boston")')


def _how_to_read(comparison: "Comparison") -> str:
    from postbayes._results.display import wrapped

    bayes, robust = (each.summary().drop(["Intercept", "sigma"]) for each in comparison.posteriors.values())
    shifts, widening = (robust["mean"] - bayes["mean"]).abs() / bayes["sd"], robust["sd"] / bayes["sd"]
    moved, widened = shifts.index[shifts.argmax()], widening.index[widening.argmax()]
    lines = [
        "- Bayes believes every row, and its intervals are right only if the model is.",
        "- Robust discounts any rows that the rest make implausible (counted from 0 above), and calibrates "
        "its intervals to the scatter that is really there.",
        f"- The interval of {widened} widens most: it is {widening.max():.1f} times as wide as Bayes claims.",
    ]
    if shifts.to_numpy().max() > 0.5:
        before, after = bayes.at[moved, "mean"], robust.at[moved, "mean"]
        lines.append(
            f"- A few rows drive the ordinary answer. The coefficient of {moved} moves most: from {before:.3g} "
            f"to {after:.3g}, which is {shifts.max():.1f} of Bayes' sds."
        )
    lines.append('- For your own table: postbayes compare table.csv "y ~ x1 + x2" --report report.html')
    return f"How to read this\n{wrapped(lines)}"
