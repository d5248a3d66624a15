"""Are the responses piled up at a ceiling or a floor? If so, spell the model that takes those rows as censored."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from postbayes._checks.findings import Finding
from postbayes._data.formulas.known import LEFT
from postbayes._data.formulas.syntax import parse
from postbayes._errors import plural
from postbayes._models.prediction import RegressionForecaster
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._results.display import as_python

_NEIGHBOURS = 3
_FEWEST_VALUES = 8
"""A response with fewer distinct values is a rating, and is no measurement that was cut off."""

_LEAST_EXCESS = 2.0
"""A pile has clearly more than so many times the rows of any neighbouring value."""

_LEAST_SHARE = 0.01
_LEVEL = 0.05


class _Pile(NamedTuple):
    """The rows at the greatest or the least response. `threshold` is a short number that parts them from the rest."""

    is_ceiling: bool
    value: float
    rows: int
    threshold: str


def check_limits(problem: Problem) -> list[Finding]:
    """A warning if an uncensored fit has such a pile, and otherwise no finding. Zeros have a check of their own."""
    regression = problem.regression
    if regression is None or problem.parameters.opaque or problem.likelihood.is_censored:
        return []
    if LEFT not in FAMILIES[regression.family].censorings:
        return []
    values, codes = np.unique(problem.y[0][problem.units.present], return_inverse=True)
    counts = np.bincount(codes, problem.frequency[problem.units.present])
    if values.size < _FEWEST_VALUES:
        return []
    ceiling = _pile_at_start(values[::-1], counts[::-1])
    floor = None if values[0] == 0 else _pile_at_start(values, counts)
    piles = [pile for pile in (ceiling, floor) if pile is not None]
    if not piles:
        return []

    places = [
        f"{plural(pile.rows, 'row')} at its {'greatest' if pile.is_ceiling else 'least'} value, {pile.value:.6g}"
        for pile in piles
    ]
    model = spell_censored(regression, ceiling and ceiling.threshold, floor and floor.threshold)
    text = (
        f'"{regression.design.response}" has {", and ".join(places)}: far more than at the values nearby. If values '
        "beyond a limit were recorded as that limit, the slopes are biased towards 0, and no update mends that. "
        f"Fit those rows as censored: {model}."
    )
    if regression.design.parsed.has_fixed_effects:
        text += " That takes no fixed effects after a bar, so write them as predictors, as in factor(g)."
    return [Finding("piled-up limit", sum(pile.rows for pile in piles), "warn", text, "A1")]


def _pile_at_start(values: np.ndarray, counts: np.ndarray) -> _Pile | None:
    """The pile at the first of these sorted values, by a binomial test against the commonest of its neighbours."""
    count, nearby = int(counts[0]), int(counts[1 : 1 + _NEIGHBOURS].max())
    p_value = bdtrc(count - 1, count + nearby, _LEAST_EXCESS / (1 + _LEAST_EXCESS))
    # If the other values hardly ever tie, a few ties are no chance either.
    is_continuous = counts[1:].sum() < 1.1 * (counts.size - 1)
    is_clear = p_value < _LEVEL or (is_continuous and count >= 4 * nearby)
    if count < _LEAST_SHARE * counts.sum() or not is_clear:
        return None
    limit, neighbour = float(values[0]), float(values[1])
    return _Pile(limit > neighbour, limit, count, _threshold(limit, neighbour))


def _threshold(limit: float, neighbour: float) -> str:
    """The limit itself if it is short, and otherwise the shortest number between it and the next value."""
    if float(f"{limit:.6g}") == limit:
        return f"{limit:.6g}"
    for digits in range(1, 17):
        text = f"{(limit + neighbour) / 2:.{digits}g}"
        if min(limit, neighbour) < float(text) < max(limit, neighbour):
            return text
    return repr(limit)


def spell_censored(regression: RegressionForecaster, ceiling: str | None, floor: str | None) -> str:
    """The Python for the same model with the rows censored that lie at or beyond these numbers."""
    formula = regression.design.parsed
    value = formula.left.value.text
    above, below = ceiling and f"{value} >= {ceiling}", floor and f"{value} <= {floor}"
    code = above
    if below:  # The code of a left-censored row is −1.
        code = f"({above}) - ({below})" if above else f"-({below})"
    errors = "" if formula.left.errors is None else f"se({formula.left.errors.text}) + "
    arguments = [as_python(f"{value} | {errors}cens({code}) ~ {parse(formula.text)[1].text}")]
    if regression.family != "gaussian":
        arguments.append(f"family={as_python(regression.family)}")
    if regression.link != FAMILIES[regression.family].links[0]:
        arguments.append(f"link={as_python(regression.link)}")
    if formula.parts:
        arguments.append(f"parts={as_python(dict(formula.parts))}")
    return f"Regression({', '.join(arguments)})"
