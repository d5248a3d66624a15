"""Compute the variables of a formula from a table's columns, by walking their trees."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pandas as pd

from postbayes._data.formulas import factors, functions, transforms
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.functions import CallOptions
from postbayes._data.formulas.syntax import Node, shorten
from postbayes._data.tables.columns import plain_column
from postbayes._data.tables.spelling import EXACT_INTEGERS, label_of
from postbayes._data.threads import map_in_threads
from postbayes._errors import DataError, ModelError, listing, plural

Column = np.ndarray | pd.Categorical
"""A table's column, as floats, booleans or a Categorical."""

Variable = np.ndarray | Factor
"""A value for each row: floats, booleans or a factor."""

_Value = Variable | str
"""The value of any expression. Besides a variable, it may be a piece of text or an array with no axes."""

KINDS = {"number": "numbers", "boolean": "True and False", "category": "text or categories"}
"""The kinds of column, and how messages describe them."""

_ROWS_FOR_THREADS = 200_000
_MAX_FAULTS_LISTED = 20

_ARITHMETIC: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_LOGIC: dict[str, np.ufunc] = {"&": np.logical_and, "|": np.logical_or}
_COMPARISONS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


class Columns:
    """A table's columns by name. `read` converts and checks those that a formula uses."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._table = table
        self._labels_by_name: dict[str, list[object]] = {}
        for label in table.columns.tolist():
            self._labels_by_name.setdefault(str(label), []).append(label)
        self._values: dict[str, Column] = {}
        self.names = list(self._labels_by_name)
        self.rows = len(table)

    def __getitem__(self, name: str) -> Column:
        return self._values[name]

    def kind(self, name: str) -> str:
        """The kind of a column that has been read: a key of `KINDS`."""
        if isinstance(self[name], pd.Categorical):
            return "category"
        return "boolean" if self[name].dtype == bool else "number"

    def is_filled(self, name: str) -> bool:
        """Whether the table has this column with something in it."""
        if name not in self._labels_by_name:
            return False
        return self.rows == 0 or bool(self._original(name).notna().any())

    def describe_rows(self, is_faulty: np.ndarray) -> str:
        """Say how many rows are marked and which is the first, for a message."""
        first = self._table.index[int(is_faulty.argmax())]
        return f"{plural(int(is_faulty.sum()), 'row')} (first: row {first})"

    def read(
        self,
        names: Iterable[str],
        *,
        labels: Collection[str],
        learning: bool,
        open_ends: Collection[str] = (),
    ) -> None:
        """Make these columns available, or raise an error that names all with missing or infinite values.

        Args:
            names: The columns.
            labels: The columns known to hold labels, however much these look like numbers or dates.
            learning: Whether these are the rows to fit, which `dropna` applies to.
            open_ends: The columns of numbers that may be missing or infinite.
        """
        originals = {name: self._original(name) for name in names}

        def convert(name: str) -> pd.Series:
            return _convert_column(originals[name], holds_labels=name in labels)

        apply = map_in_threads if self.rows > _ROWS_FOR_THREADS else map
        missing, infinite = [], []
        for name, series in zip(originals, apply(convert, list(originals)), strict=True):
            if isinstance(series.array, pd.Categorical):
                values = series.array
                is_missing = values.codes < 0
            elif series.dtype.kind == "b":
                values = series.to_numpy(dtype=bool, na_value=False)
                is_missing = np.asarray(series.isna())
            elif name in open_ends:
                values, is_missing = series.to_numpy(), np.zeros(self.rows, dtype=bool)
            else:
                values = series.to_numpy()
                is_missing = np.isnan(values)
                if np.isinf(values).any():
                    infinite.append(f'"{name}" is infinite in {self.describe_rows(np.isinf(values))}')
            if is_missing.any():
                missing.append(f'"{name}" is missing in {self.describe_rows(is_missing)}')
            self._values[name] = values
        if missing or infinite:
            raise _faulty_values_error(missing + infinite, offer_dropna=learning and bool(missing))

    def _original(self, name: str) -> pd.Series:
        """A column as the user has it."""
        labels = self._labels_by_name[name]
        if len(labels) > 1:
            raise DataError(f'The table has {len(labels)} columns called "{name}". Rename all but one.')
        return cast(pd.Series, self._table[labels[0]])


def _convert_column(series: pd.Series, *, holds_labels: bool) -> pd.Series:
    if series.dtype == np.float64:
        return series  # It is plain already, and not worth a copy.
    if holds_labels and series.dtype.kind in "iufb":
        # Numbers stay numbers, so that a change of kind shows, unless floats would merge long identifiers.
        is_integer = series.dtype.kind in "iu"
        holds_labels = is_integer and bool((series.astype("Float64").abs() >= EXACT_INTEGERS).any())
    return plain_column(series, labels=holds_labels)


def _faulty_values_error(faults: list[str], *, offer_dropna: bool) -> DataError:
    listed = "; ".join(faults[:_MAX_FAULTS_LISTED])
    if len(faults) > _MAX_FAULTS_LISTED:
        listed += f"; and {len(faults) - _MAX_FAULTS_LISTED} more"
    advice = "Correct or remove those rows."
    if offer_dropna:
        advice = "Correct those rows, or pass dropna=True to leave out rows with missing values."
    return DataError(f"Column {listed}. {advice}")


@dataclass(frozen=True)
class FormulaState:
    """All that a formula learns from the fitted rows.

    Attributes:
        kinds: The kind of each column that is read.
        levels: The levels of each categorical variable, by its text (a column's name in backticks).
        group_levels: The same for each variable to the right of a bar, which may be a number elsewhere.
        states: The numbers learnt by each call such as `scale(x)`, by its text.
        empty_cells: `EmptyCells.positions` for each crossing of factors, such as `a:b`, that has any.
    """

    kinds: dict[str, str] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    group_levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    states: dict[str, transforms.State] = field(default_factory=dict)
    empty_cells: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def categorical_columns(self) -> set[str]:
        """The columns that held text or categories."""
        return {name for name, kind in self.kinds.items() if kind == "category"}

    def labels(self, variable: Node) -> tuple[str, ...]:
        """The fitted levels of a variable, as a predictor or as a grouping variable. A number has none."""
        key = _key(variable)
        return self.levels.get(key, ()) + self.group_levels.get(key, ())


def _key(variable: Node) -> str:
    """The key of a variable's levels in a `FormulaState`."""
    return f"`{variable.value}`" if variable.kind == "name" else variable.text


class Evaluator:
    """An interpreter of expressions on one table. It fills `state` when learning, and otherwise follows it."""

    def __init__(
        self, columns: Columns, state: FormulaState, *, learning: bool, frequency: np.ndarray | None = None
    ) -> None:
        self.columns = columns
        self.state = state
        self.learning = learning
        self.frequency = frequency

    def predictor(self, node: Node) -> Variable:
        """A variable of a term: a factor with the fitted levels, or finite numbers of shape (columns, rows)."""
        if self._was_fitted_as_factor(node):
            value = self._evaluate_factor(node)
        elif node.calls(*functions.BASES):
            value = self._evaluate_transform(node)
        else:
            value = self._evaluate_variable(node)

        if not isinstance(value, Factor):
            if value.dtype != bool:
                is_checked = node.kind == "name"  # `Columns.read` has checked a bare column.
                return np.atleast_2d(value if is_checked else self._require_finite(node, value))
            value = Factor.of(value, node.name)
        factor = self._with_fitted_levels(node, value)
        if len(factor.levels) > factors.MAX_LEVELS:
            raise DataError(
                f'"{node.name}" has {len(factor.levels):,} levels, and the limit is {factors.MAX_LEVELS:,}. '
                f"Use a group term such as (1|{node.text}), absorb it as in y ~ x | {node.text}, merge its levels or "
                "leave it out."
            )
        return factor

    def grouping(self, node: Node) -> Factor:
        """A variable to the right of a bar. Levels that were not fitted follow those that were."""
        factor = self._evaluate_factor(node)
        if self.learning:
            self.state.group_levels[_key(node)] = factors.varying_levels(factor, node.name)
            return factor.with_levels(self.state.group_levels[_key(node)])
        known = self.state.group_levels[_key(node)]
        new = factor.unseen(known)
        if new and known:
            names = [name for name in functions.names_read(node) if name in self.state.kinds]
            kind_changed = any(self.columns.kind(name) != self.state.kinds[name] for name in names)
            factors.check_new_groups(new, known, node.name, kind_changed=kind_changed)
        return factor.with_levels(known + new)

    def response(self, node: Node) -> Column:
        """The left side: floats, booleans, or a Categorical with the fitted levels."""
        node = node.bare()
        if self._was_fitted_as_factor(node):
            return self._with_fitted_levels(node, self._evaluate_factor(node)).to_categorical()
        value = self._evaluate_variable(node)
        if not isinstance(value, Factor):
            return self._require_finite(node, value)
        if self.learning:
            # When every row says "no", a declared level "yes" still tells which way round the two are.
            keeps_all = len(value.levels) == 2 or value.is_ordered
            self.state.levels[_key(node)] = value.levels if keeps_all else value.present()
        return value.with_levels(self.state.levels[_key(node)]).to_categorical()

    def numbers(self, node: Node) -> np.ndarray:
        """An expression as one finite float for each row."""
        values = self._evaluate_numbers(node, parent=node)
        return self._require_finite(node, np.broadcast_to(values, self.columns.rows))

    def open_ended_numbers(self, node: Node) -> np.ndarray:
        """An expression as one float for each row, which may be infinite, or NaN where a column is missing."""
        values = np.broadcast_to(self._evaluate_numbers(node, parent=node), self.columns.rows)
        is_missing = np.zeros(self.columns.rows, dtype=bool)
        for name in functions.names_read(node):
            if name in self.state.kinds:
                is_missing |= pd.isna(self.columns[name])
        self._require_not_nan(node, np.where(is_missing, 0, values))
        return values

    def labels_or_numbers(self, node: Node) -> Variable:
        """An expression as a factor with the levels of these rows, or else as one finite float for each row."""
        value = self._evaluate(node)
        return value if isinstance(value, Factor) else self.numbers(node)

    def observed_factor(self, node: Node, *, of_numbers: bool = False) -> Factor | None:
        """A variable as a factor with the levels of these rows, whatever was fitted.

        A numeric variable gives None, unless `of_numbers` asks for its values as levels.
        """
        if node.calls(*functions.BASES):
            return None
        value = self._evaluate_variable(node)
        if isinstance(value, Factor):
            return value
        if of_numbers or value.dtype == bool:
            return self._evaluate_factor(node)
        return None

    def _was_fitted_as_factor(self, node: Node) -> bool:
        return not self.learning and _key(node) in self.state.levels

    def _with_fitted_levels(self, node: Node, factor: Factor) -> Factor:
        """Code a factor by the fitted levels, and refuse any other level."""
        if self.learning:
            self.state.levels[_key(node)] = factors.varying_levels(factor, node.name)
        known = self.state.levels[_key(node)]
        if factor.levels == known:
            return factor
        new = factor.unseen(known)
        if new:
            raise DataError(
                f'"{node.name}" has {listing(new)} in {self.columns.describe_rows(factor.isin(new))}, which '
                f"the fitted rows did not have. The known levels are {listing(known, 20)}."
            )
        return factor.with_levels(known)

    def _evaluate(self, node: Node) -> _Value:
        match node.kind:
            case "name":
                return self._read_column(node.value)
            case "string":
                return node.value
            case "number" | "boolean":
                return np.asarray(functions.literal_value(node))
            case "brackets":
                return self._evaluate(node.parts[0])
            case "unary" if node.value == "!":
                return ~self._evaluate_condition(node.parts[0], parent=node)
            case "unary":
                sign = -1 if node.value == "-" else 1
                return sign * self._evaluate_numbers(node.parts[0], parent=node)
            case "call":
                return self._evaluate_call(node)
        if node.joins("%in%", *_COMPARISONS):
            return self._evaluate_comparison(node)
        return self._evaluate_chain(node)

    def _evaluate_variable(self, node: Node) -> Variable:
        """Evaluate an expression that must have a value for each row."""
        value = self._evaluate(node)
        if isinstance(value, Factor):
            return value
        if isinstance(value, str) or np.ndim(value) == 0:
            raise _single_value_error(node)
        return value

    def _evaluate_factor(self, node: Node) -> Factor:
        """Evaluate an expression whose values are taken as levels."""
        node = node.bare()
        if node.kind == "name" and node.value in self.state.kinds:
            value = self._read_column(node.value, as_levels=True)
        else:
            value = self._evaluate_variable(node)
        if isinstance(value, Factor):
            return value
        if np.abs(self._require_finite(node, value)).max(initial=0) >= EXACT_INTEGERS:
            raise DataError(f'"{node.name}" has numbers too long to tell apart as floats. Store it as text.')
        return Factor.of(value, node.name)

    def _evaluate_numbers(self, node: Node, parent: Node) -> np.ndarray:
        """Evaluate an operand that `parent` needs as floats."""
        value = self._evaluate(node)
        if isinstance(value, Factor | str):
            raise DataError(
                f'"{shorten(parent.name)}" needs numbers, but {shorten(node.text)} is {KINDS["category"]}. '
                "Turn it into numbers, or use it as a factor."
            )
        return np.asarray(value, dtype=float)

    def _evaluate_condition(self, node: Node, parent: Node) -> np.ndarray:
        """Evaluate an operand that `parent` needs as booleans."""
        return self._require_not_nan(node, self._evaluate_numbers(node, parent)) != 0

    def _read_column(self, name: str, *, as_levels: bool = False) -> Variable:
        """A column in its fitted kind. Levels are matched by their text, so for them any kind will do."""
        if name not in self.state.kinds:
            return np.asarray(functions.CONSTANTS[name])
        values = self.columns[name]
        fitted_kind, kind = self.state.kinds[name], self.columns.kind(name)
        if (fitted_kind, kind) == ("number", "boolean"):
            return np.asarray(values, dtype=float)
        if (fitted_kind, kind) == ("boolean", "number") and np.isin(values, (0, 1)).all():
            return np.asarray(values) == 1
        if fitted_kind != kind and not as_levels:
            raise DataError(
                f'Column "{name}" held {KINDS[fitted_kind]} in the fitted rows, but now holds {KINDS[kind]}. '
                "Give it the same type."
            )
        return Factor.of(values, name) if isinstance(values, pd.Categorical) else values

    def _evaluate_chain(self, node: Node) -> np.ndarray:
        """Evaluate arithmetic or logical operators, from left to right."""
        if node.joins(*_LOGIC):
            operators, evaluate = _LOGIC, self._evaluate_condition
        else:
            operators, evaluate = _ARITHMETIC, self._evaluate_numbers
        result = evaluate(node.parts[0], node)
        for operator, operand in zip(node.labels, node.parts[1:], strict=True):
            result = operators[operator](result, evaluate(operand, node))
        return result

    def _evaluate_comparison(self, node: Node) -> np.ndarray:
        (operator,) = node.labels
        left_node, right_node = node.parts
        left = self._evaluate(left_node)
        if operator == "%in%":
            choices = functions.literal_list(right_node) or ()
            if isinstance(left, Factor):
                return self._has_levels(node, left, choices)
            if isinstance(left, str) or any(isinstance(choice, str) for choice in choices):
                raise _comparison_error(node)
            return np.isin(self._require_not_nan(left_node, left), choices)

        right = self._evaluate(right_node)
        if isinstance(left, Factor | str) or isinstance(right, Factor | str):
            if operator not in ("==", "!="):
                raise _comparison_error(node)
            is_equal = self._have_equal_levels(node, left, right)
            return is_equal if operator == "==" else ~is_equal
        compare = _COMPARISONS[operator]
        return compare(self._require_not_nan(left_node, left), self._require_not_nan(right_node, right))

    def _have_equal_levels(self, node: Node, left: _Value, right: _Value) -> np.ndarray:
        """Compare a factor with another factor, or with a single level on either side."""
        if isinstance(left, Factor) and isinstance(right, Factor):
            levels = tuple(dict.fromkeys(left.levels + right.levels))
            return left.with_levels(levels).codes == right.with_levels(levels).codes
        factor, other = (right, left) if isinstance(right, Factor) else (left, right)
        level = np.asarray(other)
        if not isinstance(factor, Factor) or level.ndim > 0:
            raise _comparison_error(node)
        return self._has_levels(node, factor, [level.item()])

    def _has_levels(self, node: Node, factor: Factor, choices: Iterable[functions.Scalar]) -> np.ndarray:
        """Whether each row of a factor has one of these levels, all of which the fitted rows must have."""
        levels = [label_of(choice) for choice in choices]
        if self.learning:
            factors.check_levels_present(levels, factor, node.text)
        return factor.isin(levels)

    def _evaluate_call(self, node: Node) -> _Value:
        function = node.value
        if function in functions.BASES:
            raise ModelError(f'"{shorten(node.text)}" makes columns, so it can only be used as a term.')
        if function in transforms.TRANSFORMS:
            return self._evaluate_transform(node)
        operands, options = functions.bind_arguments(node)
        if function == "I":
            return self._evaluate(operands[0])
        if function == "interaction":
            return factors.cross([self._evaluate_factor(operand) for operand in operands], node.text)
        if function in functions.FACTORS:
            return self._evaluate_factor_call(node, operands[0], options)
        if function in ("ifelse", "where"):
            test, yes, no = operands
            condition = self._evaluate_condition(test, node)
            return np.where(condition, self._evaluate_numbers(yes, node), self._evaluate_numbers(no, node))
        values = [self._evaluate_numbers(operand, node) for operand in operands]
        return functions.apply_elementwise(function, values, options)

    def _evaluate_factor_call(self, node: Node, operand: Node, options: CallOptions) -> Factor:
        """Evaluate `factor()` and the like. Their options matter only when the levels are learnt."""
        factor = self._evaluate_factor(operand)
        if not self.learning:
            return factor
        if node.calls("relevel"):
            factors.check_not_a_position(options.ref, factor, node.text)
        return factors.order_levels(factor, node.text, options)

    def _evaluate_transform(self, node: Node) -> np.ndarray:
        """Evaluate a call that learns from the fitted rows, such as `scale(x)`."""
        function = node.value
        (operand,), options = functions.bind_arguments(node)
        x = self._evaluate_numbers(operand, node)
        if x.ndim == 0:
            raise _single_value_error(operand)
        if self.learning or function not in functions.SUMMARIES:
            self._require_finite(operand, x)
        if self.learning and node.text not in self.state.states:
            sample = transforms.Sample(node.text, x, self.frequency)
            self.state.states[node.text] = transforms.learn_state(function, sample, options)
        call_state = self.state.states[node.text]
        if function == "bs":
            transforms.warn_outside_boundary(node.text, x, call_state)
        return transforms.TRANSFORMS[function].apply(x, call_state, options)

    def _require_finite(self, node: Node, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            is_finite_row = np.asarray(np.isfinite(np.atleast_2d(values)).all(axis=0))
            raise self._undefined_error(node, ~is_finite_row)
        return values

    def _require_not_nan(self, node: Node, values: np.ndarray) -> np.ndarray:
        """Refuse NaN before a comparison silently turns it into False."""
        if np.isnan(values).any():
            raise self._undefined_error(node, np.isnan(values))
        return values

    def _undefined_error(self, node: Node, is_faulty: np.ndarray) -> DataError:
        where = ""
        if self.columns.rows:
            where = f" in {self.columns.describe_rows(np.broadcast_to(is_faulty, self.columns.rows))}"
        return DataError(
            f'"{shorten(node.name)}" is infinite or undefined{where}, as after a log of 0 or less or a '
            "division by 0. Change the expression, or correct those rows."
        )


def _single_value_error(node: Node) -> ModelError:
    return ModelError(f'"{shorten(node.text)}" is a single value, where one for each row is needed.')


def _comparison_error(node: Node) -> DataError:
    return DataError(
        f'"{shorten(node.text)}" cannot be decided. Compare numbers with numbers, and a text column '
        'with its levels by ==, != or %in%, as in g == "a".'
    )
