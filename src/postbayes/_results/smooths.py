"""What a result says of its smooths: their effective degrees of freedom, in place of their coefficients."""

from postbayes._engines.runtime.record import Record
from postbayes._models.problem import Problem

_BY_PARAMETER = ("priors", "df", "standard_errors", "no_interval")

_NEARLY_FULL = 0.9
"""A smooth that uses more than this share of its basis may be held back by it."""


def describe_smooths(problem: Problem, record: Record) -> None:
    """Replace what the record says of each smooth's coefficients by a word on the smooth."""
    choices = record.choices
    for term in problem.smooths:
        withheld = choices.get("no_interval", {})
        if reason := next((withheld[name] for name in term.columns if name in withheld), None):
            # A lone row is given the noise of the others. Nothing stands in for that of a lone cluster.
            tell = record.note if problem.units.are_independent else record.warn
            tell(f'Part of the band of "{term.name}" is not calibrated, since there {reason}.')
        for key in choices.keys() & _BY_PARAMETER:
            choices[key] = {name: value for name, value in choices[key].items() if name not in term.columns}
        choices.setdefault("priors", {})[term.name] = (
            "a thin plate spline, with its smoothness chosen by REML"
        )

        edf, most = choices["edf"][term.name], len(term.columns)
        if edf > _NEARLY_FULL * most and most >= 5:
            record.note(
                f'"{term.name}" uses {edf:.1f} of its {most} degrees of freedom. If the curve may bend more than '
                f"that allows, try k={2 * (most + 1)}."
            )
