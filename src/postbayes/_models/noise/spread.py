"""How the size of the residuals varies from row to row: a small log-linear regression.

    E |r|ᵖ = sᵖ,    log s = intercept + Σ terms

The terms are chosen forwards, each by its marginal likelihood under a Normal prior on its coefficients. The
variables that they read have names that hold from fit to prediction.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

Variables = Mapping[str, np.ndarray]
"""One number for each row, by name. An array of integers holds the codes of levels."""

FEWEST_ROWS = 5
"""Nothing that is kept describes fewer rows than this."""

_PRIOR_SDS = (0.1, 0.3, 1.0)
_MAX_LEVELS = 100
_MAX_TERMS = 8
_MAX_COLUMNS = 200
_WIDEST_TERM = 8
_LARGEST_RATIO = 5.0
"""A residual counts as at most so many times its spread, so that no single row decides a term."""


@dataclass(frozen=True)
class Term:
    """A function of one variable, which adds to the log spread.

    Attributes:
        variable: Its name.
        kind: `slope` rises or falls with it, `bend` may also turn, `log` makes the spread a power of it,
            and `levels` gives each of the `levels` a spread of its own.
        centre: A round number near the variable's median.
        width: A round number near its spread.
        levels: The codes that have a coefficient.
        coefficients: One for each column.
    """

    variable: str
    kind: Literal["slope", "bend", "log", "levels"]
    centre: float = 0.0
    width: float = 1.0
    levels: tuple[int, ...] = ()
    coefficients: tuple[float, ...] = ()

    def columns(self, variables: Variables) -> np.ndarray:
        """The term's columns. Far out they grow as a logarithm, so that the spread grows as a power."""
        values = variables[self.variable]
        if self.kind == "levels":
            return np.equal.outer(values, self.levels).astype(float)
        if self.kind == "log":
            return np.log(np.maximum(values / self.centre, 1e-6))[:, None]
        u = (values - self.centre) / self.width
        if self.kind == "slope":
            return np.arcsinh(u)[:, None]
        return np.column_stack([np.arcsinh(u), np.log(np.hypot(1, 2 * u))])


@dataclass(frozen=True)
class Spread:
    """A row's typical size of residual.

    Attributes:
        intercept: The log spread where every term is 0.
        terms: Empty if the spread is even.
        limits: The least and the greatest log spread, which hold it in beyond the fitted rows.
    """

    intercept: float
    terms: tuple[Term, ...]
    limits: tuple[float, float]

    def at(self, variables: Variables, count: int) -> np.ndarray:
        """The spread of each of `count` rows."""
        total = np.full(count, self.intercept)
        for term in self.terms:
            total += term.columns(variables) @ term.coefficients
        return np.exp(np.clip(total, *self.limits))

    def stored(self) -> dict[str, Any]:
        """The spread as plain data."""
        return asdict(self)

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `stored`."""
        return cls(stored["intercept"], tuple(Term(**term) for term in stored["terms"]), stored["limits"])


def fit_spread(
    residuals: np.ndarray, copies: np.ndarray, variables: Variables, *, power: float = 1, odds: float = 1
) -> tuple[Spread, np.ndarray]:
    """The spread of the residuals, and each row's spread as the other rows estimate it.

    Args:
        residuals: Not all 0.
        copies: How many rows each stands for. A row with none takes no part, but is given a spread.
        variables: What the spread may depend on.
        power: The p of the moment that is fitted.
        odds: The prior odds against there being a further term.
    """
    sizes = np.abs(residuals)
    sizes = np.maximum(sizes, 0.01 * np.average(sizes, weights=copies))
    candidates = [(term, term.columns(variables)) for term in _candidate_terms(variables, copies)]
    regression = _SpreadRegression(sizes, copies, power)
    chosen: list[Term] = []
    while candidates and len(chosen) < _MAX_TERMS:
        evidence = np.array([regression.log_bayes_factors(columns) for _, columns in candidates])
        best, prior = np.unravel_index(evidence.argmax(), evidence.shape)
        variables_tried = len({term.variable for term, _ in candidates})
        if evidence.max() < np.log(odds * variables_tried):
            break
        term, columns = candidates.pop(best)
        regression.add(columns, _PRIOR_SDS[prior])
        chosen.append(term)

    (intercept,), *blocks = regression.coefficient_blocks()
    terms = tuple(replace(term, coefficients=block) for term, block in zip(chosen, blocks, strict=True))
    limits = (-np.inf, np.inf)
    if terms:
        fitted = regression.design @ regression.coefficients
        least, greatest = np.quantile(fitted[copies > 0], [0.02, 0.98])
        limits = (round(float(least), 1), round(float(greatest), 1) + 1.5)
    return Spread(intercept, terms, limits), np.exp(np.clip(regression.leave_one_out(), *limits))


def _candidate_terms(variables: Variables, copies: np.ndarray) -> list[Term]:
    """Every term that the rows could estimate."""
    terms = []
    for name, values in variables.items():
        distinct, position = np.unique(values[copies > 0], return_inverse=True)
        counts = np.bincount(position, copies[copies > 0])
        if counts.sum() - counts.max() < FEWEST_ROWS or not np.isfinite(values).all():
            continue
        if values.dtype.kind == "i":
            commonest = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
            levels = distinct[commonest[counts[commonest] >= FEWEST_ROWS]]
            if levels.size:
                terms.append(Term(name, "levels", levels=tuple(sorted(levels.tolist()))))
            continue
        median = float(distinct[np.searchsorted(np.cumsum(counts), counts.sum() / 2)])
        deviation = np.average(np.abs(distinct - median), weights=counts)
        if deviation <= 1e-13 * abs(median):
            continue
        width = _two_digits(1.25 * deviation)
        centre = float(np.round(4 * median / width) * width / 4)
        terms.append(Term(name, "slope", centre, width))
        if distinct.size > 2:
            terms.append(Term(name, "bend", centre, width))
            if distinct[0] > 0:
                terms.append(Term(name, "log", _two_digits(median)))
    return terms


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


class _SpreadRegression:
    """The penalised quasi-likelihood fit of log s = X γ, by Fisher scoring. Its first column is constant.

    The working residuals are ((|r| / s)ᵖ − 1) / p, and their variance is the dispersion.
    """

    def __init__(self, sizes: np.ndarray, copies: np.ndarray, power: float) -> None:
        self.sizes, self.copies, self.power = sizes, copies, power
        self.design = np.ones((len(sizes), 1))
        self.coefficients = np.log([np.average(sizes, weights=copies)])
        self.precisions = np.zeros(1)
        self.widths = [1]
        self._solve()

    def add(self, columns: np.ndarray, prior_sd: float) -> None:
        """Fit again with these columns too."""
        width = columns.shape[1]
        self.design = np.column_stack([self.design, columns])
        self.coefficients = np.append(self.coefficients, np.zeros(width))
        self.precisions = np.append(self.precisions, np.full(width, prior_sd**-2))
        self.widths.append(width)
        self._solve()

    def log_bayes_factors(self, columns: np.ndarray) -> np.ndarray:
        """The evidence for adding these columns, under each prior sd τ, from their score g and information H.

        log BF = ½ gᵀ (H + τ⁻² I)⁻¹ g − ½ log det(I + τ² H)
        """
        weighted = columns.T * self.weights
        overlap = weighted @ self.design
        information, axes = np.linalg.eigh(weighted @ columns - overlap @ self.covariance @ overlap.T)
        score = axes.T @ (weighted @ self.working)
        variances = np.square(_PRIOR_SDS)[:, None]
        growth = 1 + variances * np.maximum(information, 0)
        return np.sum(variances * score**2 / growth - np.log(growth), axis=1) / 2

    def coefficient_blocks(self) -> list[tuple[float, ...]]:
        """The intercept, then the coefficients of each call of `add`, to three decimals."""
        parts = np.split(self.coefficients.round(3), np.cumsum(self.widths)[:-1])
        return [tuple(part.tolist()) for part in parts]

    def leave_one_out(self) -> np.ndarray:
        """Each row's log spread without one copy of that row, by one Newton step."""
        leverage = np.sum(self.design @ self.covariance * self.design, axis=1) * (self.copies > 0)
        leverage = np.minimum(leverage / self.dispersion, 0.5)
        return self.design @ self.coefficients - self.working * leverage / (1 - leverage)

    def _solve(self) -> None:
        for _ in range(30):
            ratios = np.minimum(self.sizes / np.exp(self.design @ self.coefficients), _LARGEST_RATIO)
            self.working = (ratios**self.power - 1) / self.power
            self.dispersion = max(float(np.average(self.working**2, weights=self.copies)), 0.1)
            self.weights = self.copies / self.dispersion
            weighted = self.design.T * self.weights
            self.covariance = np.linalg.inv(weighted @ self.design + np.diag(self.precisions))
            step = self.covariance @ (weighted @ self.working - self.precisions * self.coefficients)
            largest_change = np.abs(self.design @ step).max()
            self.coefficients = self.coefficients + step / max(1, largest_change)
            if largest_change < 1e-3:
                break


def design_variables(names: Sequence[str], x: np.ndarray, groups: Variables) -> dict[str, np.ndarray]:
    """A formula's columns, the level of each factor that its dummies code, and each group term's level."""
    terms: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        without_level = re.sub(r"\[[^\]]*\]$", "", name)
        terms.setdefault(without_level, []).append(column)
    narrow = [column for columns in terms.values() if len(columns) <= _WIDEST_TERM for column in columns]
    variables = {names[column]: x[:, column].astype(float) for column in narrow[:_MAX_COLUMNS]}
    for term, columns in terms.items():
        if len(columns) > 1:
            is_level = x[:, columns] == 1
            variables[f"level of {term}"] = np.where(is_level.any(axis=1), is_level.argmax(axis=1), -1)
    return variables | {f"group {factor}": codes.astype(int) for factor, codes in groups.items()}


def array_variables(data: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
    """The arrays of a user's own model that have a number for each row. Integers may be codes as well."""
    variables = {}
    for name, given in data.items():
        array = np.asarray(given if hasattr(given, "shape") else None)
        if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or len(array) != count:
            continue
        if array.ndim == 2:
            for position, column in enumerate(array.T[:_MAX_COLUMNS]):
                variables[f"{name}[{position}]"] = column.astype(float)
            continue
        variables[name] = array.astype(float)
        if array.dtype.kind in "iu":
            variables[f"level of {name}"] = array.astype(int)
    return variables


def responses_among(variables: Variables, y: np.ndarray) -> set[str]:
    """The variables that rise or fall strictly with the response, and so are the response in some form."""
    ranks = pd.Series(y).rank()
    return {
        name
        for name, values in variables.items()
        if ranks.equals(pd.Series(values).rank()) or ranks.equals(pd.Series(-values).rank())
    }
