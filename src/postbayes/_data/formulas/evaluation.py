"""Compute the variables of a formula from a table, by walking their trees."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import bases, factors, functions, limits
from postbayes._data.formulas.columns import KINDS, Column, Columns
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.samples import Sample
from postbayes._data.formulas.syntax import COMPARISONS, Node, shorten
from postbayes._data.tables.columns import label_of
from postbayes._errors import DataError, ModelError, listing

_ARITHMETIC = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARE: dict[str, Any] = dict(
    zip(
        COMPARISONS,
        (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
        strict=True,
    )
)


@dataclass(frozen=True)
class Memory:
    """All that is learnt from the fitted rows.

    Attributes:
        kinds: The kind of each column that is read.
        levels: The levels of each categorical variable, by its text (a column's name in backticks).
        group_levels: The same for each variable to the right of a bar, which may be a number elsewhere.
        states: The numbers learnt by each call such as `scale(x)`, by its text.
        empty_cells: For each crossing of factors such as `a:b` that has any, `cells.EmptyCells.positions`.
    """

    kinds: dict[str, str] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    group_levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    states: dict[str, bases.State] = field(default_factory=dict)
    empty_cells: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def labels(self, variable: Node) -> tuple[str, ...]:
        """The fitted levels of a variable, in either of its uses; none for a number."""
        return self.levels.get(_key(variable), ()) + self.group_levels.get(_key(variable), ())


def width(variable: Node) -> int:
    """How many columns a variable makes if it is numeric."""
    return bases.width(variable.value, functions.bind(variable)[1]) if variable.calls(*functions.BASES) else 1


def _key(variable: Node) -> str:
    return f"`{variable.value}`" if variable.kind == "name" else variable.text


class Evaluator:
    """Evaluates expressions on one table. It fills `memory` when learning, and otherwise follows it."""

    def __init__(
        self, columns: Columns, memory: Memory, *, learning: bool, frequency: np.ndarray | None = None
    ) -> None:
        self.columns = columns
        self.memory = memory
        self.learning = learning
        self.frequency = frequency

    def predictor(self, node: Node) -> np.ndarray | Factor:
        """A variable of a term: a factor with the fitted levels, or finite numbers of shape (columns, n)."""
        if self.learning or _key(node) not in self.memory.levels:
            value = (
                self._call(node) if node.calls(*functions.BASES) else self._by_row(node, self._value(node))
            )
            if not (isinstance(value, Factor) or value.dtype == bool):
                return np.atleast_2d(value if node.kind == "name" else self._finite(node, value))
            factor = value if isinstance(value, Factor) else Factor.of(value, node.name)
        else:
            factor = self._factor(node)
        factor = self._fitted_levels(node, factor)
        if len(factor.levels) > limits.LEVELS:
            raise DataError(
                f'"{node.name}" has {len(factor.levels):,} levels, and the limit is {limits.LEVELS:,}. Use a '
                f"group term such as (1|{node.text}), merge its levels or leave it out."
            )
        return factor

    def grouping(self, node: Node) -> Factor:
        """A variable to the right of a bar. Levels that were not fitted follow those that were."""
        factor = self._factor(node)
        if self.learning:
            self.memory.group_levels[_key(node)] = factors.varying_levels(factor, node.name)
            return factor.recoded(self.memory.group_levels[_key(node)])
        known = self.memory.group_levels[_key(node)]
        if new := factor.unseen(known):
            names = [name for name in functions.check(node) if name in self.memory.kinds]
            changed = any(self.columns.kind(name) != self.memory.kinds[name] for name in names)
            factors.check_new_groups(new, known, node.name, kind_changed=changed)
        return factor.recoded(known + new)

    def response(self, node: Node) -> Column:
        """The left side: floats, booleans, or a Categorical with the fitted levels."""
        node = node.bare()
        if not self.learning and _key(node) in self.memory.levels:
            return self._fitted_levels(node, self._factor(node)).categorical()
        value = self._by_row(node, self._value(node))
        if not isinstance(value, Factor):
            return self._finite(node, value)
        if self.learning:
            # When every row says "no", a declared level "yes" still tells which way round the two are.
            self.memory.levels[_key(node)] = value.levels if len(value.levels) == 2 else value.present()
        return value.recoded(self.memory.levels[_key(node)]).categorical()

    def numbers(self, node: Node) -> np.ndarray:
        """One finite float for each row."""
        return self._finite(node, np.broadcast_to(self._number(node, node), self.columns.rows))

    def own_levels(self, node: Node, *, of_numbers: bool = False) -> Factor | None:
        """A variable with the levels that these rows give it, whatever was fitted; None if it is a number."""
        if node.calls(*functions.BASES):
            return None
        value = self._by_row(node, self._value(node))
        if isinstance(value, Factor):
            return value
        return self._factor(node) if of_numbers or value.dtype == bool else None

    def _fitted_levels(self, node: Node, factor: Factor) -> Factor:
        if self.learning:
            self.memory.levels[_key(node)] = factors.varying_levels(factor, node.name)
        known = self.memory.levels[_key(node)]
        if factor.levels != known and (new := factor.unseen(known)):
            raise DataError(
                f'"{node.name}" has {listing(new)} in {self.columns.where(factor.among(new))}, which the '
                f"fitted rows did not have. The known levels are {listing(known, 20)}."
            )
        return factor.recoded(known)

    def _by_row(self, node: Node, value: Any) -> Any:
        if not isinstance(value, Factor) and np.ndim(value) == 0:
            raise ModelError(f'"{shorten(node.text)}" is a single value, where one for each row is needed.')
        return value

    def _finite(self, node: Node, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise self._undefined(node, ~np.asarray(np.isfinite(np.atleast_2d(values)).all(axis=0)))
        return values

    def _undefined(self, node: Node, faulty: np.ndarray) -> DataError:
        faulty = np.broadcast_to(faulty, max(self.columns.rows, 1))
        where = f" in {self.columns.where(faulty)}" if self.columns.rows else ""
        return DataError(
            f'"{shorten(node.name)}" is infinite or undefined{where}, as after a log of 0 or less or a '
            "division by 0. Change the expression, or correct those rows."
        )

    def _column(self, name: str, *, as_levels: bool = False) -> Any:
        """A column in its fitted kind. Levels are matched by their text, so for them any kind will do."""
        if name not in self.memory.kinds:
            return np.float64(functions.CONSTANTS[name])
        values = self.columns[name]
        fitted, kind = self.memory.kinds[name], self.columns.kind(name)
        if (fitted, kind) == ("number", "boolean"):
            return np.asarray(values, dtype=float)
        if (fitted, kind) == ("boolean", "number") and np.isin(values, (0, 1)).all():
            return values == 1
        if fitted != kind and not as_levels:
            raise DataError(
                f'Column "{name}" held {KINDS[fitted]} in the fitted rows, but now holds {KINDS[kind]}. '
                "Give it the same type."
            )
        return Factor.of(values, name) if isinstance(values, pd.Categorical) else values

    def _factor(self, node: Node) -> Factor:
        node = node.bare()
        value = self._column(node.value, as_levels=True) if node.kind == "name" else self._value(node)
        if isinstance(self._by_row(node, value), Factor):
            return value
        if np.abs(self._finite(node, value)).max(initial=0) >= 2**53:
            raise DataError(f'"{node.name}" has numbers too long to tell apart as floats. Store it as text.')
        return Factor.of(value, node.name)

    def _number(self, node: Node, within: Node) -> Any:
        value = self._value(node)
        if isinstance(value, Factor | str):
            raise DataError(
                f'"{shorten(within.name)}" needs numbers, but {shorten(node.text)} is {KINDS["category"]}. '
                "Turn it into numbers, or use it as a factor."
            )
        return np.asarray(value, dtype=float)

    def _defined(self, node: Node, values: Any) -> Any:
        """Refuse NaN before a test turns it into an innocent False."""
        if np.isnan(values).any():
            raise self._undefined(node, np.isnan(values))
        return values

    def _truth(self, node: Node, within: Node) -> Any:
        return self._defined(node, self._number(node, within)) != 0

    def _value(self, node: Node) -> Any:
        """An array or scalar of floats or booleans, a Factor, or a piece of text."""
        match node.kind:
            case "name":
                return self._column(node.value)
            case "string":
                return node.value
            case "number" | "boolean":
                return np.asarray(node.value)
            case "brackets":
                return self._value(node.parts[0])
            case "unary" if node.value == "!":
                return ~self._truth(node.parts[0], node)
            case "unary":
                return self._number(node.parts[0], node) * (-1 if node.value == "-" else 1)
            case "call" if node.calls(*functions.BASES):
                raise ModelError(f'"{shorten(node.text)}" makes columns, so it can only be used as a term.')
            case "call":
                return self._call(node)
        return self._chain(node)

    def _chain(self, node: Node) -> Any:
        first, *rest = node.parts
        if node.labels[0] in COMPARISONS or node.joins("%in%"):
            return self._compare(node)
        logical = node.joins("&", "|")
        operand = self._truth if logical else self._number
        operators = {"&": np.logical_and, "|": np.logical_or} if logical else _ARITHMETIC
        result = operand(first, node)
        for operator, part in zip(node.labels, rest, strict=True):
            result = operators[operator](result, operand(part, node))
        return result

    def _compare(self, node: Node) -> Any:
        (operator,), (first, second) = node.labels, node.parts
        left = self._value(first)
        choices = functions.literal(second) if operator == "%in%" else (self._value(second),)
        if any(isinstance(each, Factor | str) for each in (left, *choices)):
            return self._compare_levels(node, left, choices)
        self._defined(first, left)
        if operator == "%in%":
            return np.isin(left, choices)
        return _COMPARE[operator](left, self._defined(second, choices[0]))

    def _compare_levels(self, node: Node, left: Any, choices: tuple[Any, ...]) -> np.ndarray:
        (operator,) = node.labels
        if operator in ("==", "!=") and isinstance(right := choices[0], Factor):
            if isinstance(left, Factor):
                both = tuple(dict.fromkeys(left.levels + right.levels))
                return _COMPARE[operator](left.recoded(both).codes, right.recoded(both).codes)
            left, choices = right, (left,)
        if not isinstance(left, Factor) or operator not in ("==", "!=", "%in%") or any(map(np.ndim, choices)):
            raise DataError(
                f'"{shorten(node.text)}" cannot be decided. Compare numbers with numbers, and a text column '
                'with its levels by ==, != or %in%, as in g == "a".'
            )
        levels = [label_of(np.asarray(each).item()) for each in choices]
        if self.learning:
            factors.check_present(levels, left, node.text)
        return left.among(levels) != (operator == "!=")

    def _call(self, node: Node) -> Any:
        function = node.value
        arguments, options = functions.bind(node)
        if function == "I":
            return self._value(arguments[0])
        if function == "interaction":
            return factors.cross([self._factor(each) for each in arguments], node.text)
        if function in functions.FACTORS:
            factor = self._factor(arguments[0])
            if not self.learning:
                return factor
            if function == "relevel":
                factors.check_not_a_position(options["ref"], factor, node.text)
            return factors.arrange(factor, node.text, **options)
        if function in ("ifelse", "where"):
            test, *branches = arguments
            return np.where(self._truth(test, node), *(self._number(each, node) for each in branches))
        values = [self._number(each, node) for each in arguments]
        if function in functions.ELEMENTWISE:
            return functions.ELEMENTWISE[function](*values, **options)
        x = self._by_row(arguments[0], values[0])
        if self.learning or function not in functions.SUMMARIES:
            self._finite(arguments[0], x)
        if self.learning and node.text not in self.memory.states:
            self.memory.states[node.text] = bases.learnt(
                function, Sample(node.text, x, self.frequency), options
            )
        if function == "bs":
            bases.warn_outside(node.text, x, self.memory.states[node.text])
        return bases.TRANSFORMS[function].apply(x, self.memory.states[node.text], options)
