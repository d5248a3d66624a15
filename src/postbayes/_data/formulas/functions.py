"""The functions that a formula may call, their arguments, and the check that it calls nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from postbayes._data.formulas.smooths import SMOOTH, SURFACES, check_smooth_call, split_by
from postbayes._data.formulas.syntax import BACKTICKS, COMPARISONS, Node, shorten
from postbayes._errors import ModelError, listing, plural, suggestion

MAX_DEGREE = 20
MAX_SPLINE_COLUMNS = 100
MAX_ORDER = 20
"""The most variables in one interaction."""

Scalar = float | bool | str
LiteralValue = Scalar | tuple[Scalar, ...]

CONSTANTS = {"pi": math.pi, "np.pi": math.pi}

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("log2", "log10", "log1p", "exp", "expm1", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "trunc", "square")},
    **{name: getattr(np, name) for name in _TRIGONOMETRIC},
    **{prefix + name: getattr(np, f"arc{name}") for name in _TRIGONOMETRIC for prefix in ("a", "arc")},
    "log": np.log,
    "round": np.round,
    "ceiling": np.ceil,
    "as.numeric": np.positive,
    "as.integer": np.trunc,
    **dict.fromkeys(("logit", "qlogis"), lambda p: np.log(p) - np.log1p(-p)),
    **dict.fromkeys(("expit", "plogis"), lambda x: 1 / (1 + np.exp(-x))),
    **dict.fromkeys(("pmin", "minimum"), np.minimum),
    **dict.fromkeys(("pmax", "maximum"), np.maximum),
    "power": np.power,
}
SUMMARIES = ("mean", "median", "sd", "var", "min", "max")
BASES = ("poly", "bs", "ns", "cr", SMOOTH)
FACTORS = ("C", "factor", "as.factor", "ordered", "as.ordered", "relevel")
_TREATMENTS = ("Treatment", "contr.treatment")


@dataclass(frozen=True)
class CallOptions:
    """The arguments of a call that are written out in the formula, and not computed from columns.

    They have R's names. The defaults here are for functions that lack the option: `center(x)` does not scale,
    and `ns` has one column more than it has knots, like a spline of degree 1.
    """

    base: float | None = None
    digits: int = 0
    center: bool | float = True
    scale: bool | float = False
    degree: int = 1
    raw: bool = False
    df: int | None = None
    k: int | None = None
    knots: list[float] | None = None
    boundary_knots: list[float] | None = None
    ref: Scalar | None = None
    levels: tuple[Scalar, ...] | None = None
    ordered: bool = False


class _Option(NamedTuple):
    """The rule for one field of `CallOptions`. `requirement` puts `accepts` into words."""

    default: Scalar | None
    requirement: str
    accepts: Callable[[object], bool]
    convert: Callable[[Any], object] = lambda value: value


class _Signature(NamedTuple):
    """A function's parameters: first those computed from columns, then the options."""

    operands: tuple[str, ...]
    options: dict[str, _Option]


def _is_number(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | bool) or _is_number(value)


def _is_base(value: object) -> bool:
    return isinstance(value, float) and 0 < value < math.inf and value != 1


def _whole_number(default: int | None, least: int, most: int) -> _Option:
    def accepts(value: object) -> bool:
        return isinstance(value, float) and value.is_integer() and least <= value <= most

    return _Option(default, f"a whole number from {least} to {most}", accepts, int)


def _distinct_numbers(requirement: str, least: int, most: int) -> _Option:
    def as_tuple(value: object) -> tuple[Any, ...]:
        return value if isinstance(value, tuple) else (value,)

    def accepts(value: object) -> bool:
        values = as_tuple(value)
        are_distinct = len(set(values)) == len(values)
        return all(map(_is_number, values)) and are_distinct and least <= len(values) <= most

    return _Option(None, requirement, accepts, lambda value: sorted(as_tuple(value)))


_FLAG = _Option(False, "TRUE or FALSE", lambda value: isinstance(value, bool))
_FLAG_OR_NUMBER = _Option(
    True, "TRUE, FALSE or a number", lambda value: isinstance(value, bool) or _is_number(value)
)
_REFERENCE = _Option(None, 'a level in quotes, such as "b" (treatment coding is the only one)', _is_scalar)
_LEVELS = _Option(None, 'a list such as c("a", "b")', lambda value: isinstance(value, tuple))
_DF = _whole_number(None, 1, MAX_SPLINE_COLUMNS)
_KNOTS = _distinct_numbers(
    f"up to {MAX_SPLINE_COLUMNS} distinct numbers, as in c(2, 5)", 0, MAX_SPLINE_COLUMNS
)
_BOUNDARY = _distinct_numbers("two distinct numbers, as in c(0, 10)", 2, 2)
_X = ("x",)

SIGNATURES = {
    **dict.fromkeys([*ELEMENTWISE, *SUMMARIES, "I", "center", "as.factor", "as.ordered"], _Signature(_X, {})),
    **dict.fromkeys(("pmin", "pmax", "minimum", "maximum", "power"), _Signature(("x", "y"), {})),
    **dict.fromkeys(("ifelse", "where"), _Signature(("test", "yes", "no"), {})),
    "log": _Signature(_X, {"base": _Option(None, "a positive number other than 1", _is_base)}),
    "round": _Signature(_X, {"digits": _whole_number(0, -15, 15)}),
    "scale": _Signature(_X, {"center": _FLAG_OR_NUMBER, "scale": _FLAG_OR_NUMBER}),
    "poly": _Signature(_X, {"degree": _whole_number(1, 1, MAX_DEGREE), "raw": _FLAG}),
    "bs": _Signature(
        _X,
        {"df": _DF, "knots": _KNOTS, "degree": _whole_number(3, 1, MAX_DEGREE), "Boundary.knots": _BOUNDARY},
    ),
    **dict.fromkeys(("ns", "cr"), _Signature(_X, {"df": _DF, "knots": _KNOTS, "Boundary.knots": _BOUNDARY})),
    SMOOTH: _Signature(_X, {"k": _whole_number(10, 3, MAX_SPLINE_COLUMNS)}),
    **dict.fromkeys(("C", "relevel"), _Signature(_X, {"ref": _REFERENCE, "levels": _LEVELS})),
    "factor": _Signature(_X, {"levels": _LEVELS, "ref": _REFERENCE, "ordered": _FLAG}),
    "ordered": _Signature(_X, {"levels": _LEVELS}),
    "interaction": _Signature((), {}),
}
_KEYWORD_SYNONYMS = {"reference": "ref", "contr": "ref", "contrasts": "ref"}

# These are read where they belong, before any call is checked, so a check that meets one finds it misplaced.
_PROPER_PLACES = {
    "offset": "is added on its own to the right side, as in y ~ x + offset(log(n))",
    "strata": "is added on its own, as in x + strata(g). For a slope in each stratum, add x:factor(g) too",
    "frailty": "is written as a group term, as in x + (1|g)",
    "pspline": "is written as a smooth, as in s(x)",
    "cluster": 'is no term. Leave it out, and pass the column to fit, as in cluster="id"',
    "cbind": "is the whole left side, as in cbind(successes, failures) ~ x",
    "trials": "goes on the left side, as in successes | trials(n) ~ x",
    "se": "goes on the left side, as in estimate | se(error) ~ x",
    "Surv": "is the whole left side, as in Surv(time, event) ~ x",
    "cens": "goes on the left side, as in y | cens(c) ~ x",
    "c": "lists knots or levels, or follows %in% inside I()",
    **dict.fromkeys(_TREATMENTS, 'goes inside C(), as in C(g, Treatment("b"))'),
}


def apply_elementwise(function: str, operands: Sequence[np.ndarray], options: CallOptions) -> np.ndarray:
    """Compute one of the `ELEMENTWISE` functions."""
    if function == "round":
        return np.round(operands[0], options.digits)
    if function == "log" and options.base is not None:
        return np.log(operands[0]) / np.log(options.base)
    return ELEMENTWISE[function](*operands)


def names_read(expression: Node) -> list[str]:
    """The names of the columns and constants that an expression reads.

    Raises:
        ModelError: If the expression holds anything but arithmetic and calls of the listed functions.
    """
    match expression.kind:
        case "name":
            return [expression.value]
        case "dot":
            raise ModelError('"." stands for the other columns only as a term on the right, as in "y ~ .".')
        case "call":
            operands, _ = bind_arguments(expression)
        case "chain":
            operands = _chain_operands(expression)
        case _:
            operands = expression.parts
    return [name for operand in operands for name in names_read(operand)]


def bind_arguments(call: Node) -> tuple[tuple[Node, ...], CallOptions]:
    """Split a call's arguments into the expressions that it acts on and the values of its options."""
    function = call.value
    if function in _PROPER_PLACES:
        raise _error_in(call, f"{function}() {_PROPER_PLACES[function]}.")
    if call.calls(SMOOTH, *SURFACES):
        check_smooth_call(call)
        smooth, by = split_by(call)
        if by is not None:
            operands, options = bind_arguments(smooth)
            return (*operands, by), options
    if function not in SIGNATURES:
        raise _error_in(
            call,
            f'a formula cannot call "{shorten(function)}". {suggestion(function[:80], SIGNATURES)} '
            f"Anything else can be computed as a column of the table. {BACKTICKS}",
        )
    if function == "interaction":
        if any(call.labels) or not 1 <= len(call.parts) <= MAX_ORDER:
            raise _error_in(call, f"interaction() takes from 1 to {MAX_ORDER} factors and no options.")
        return call.parts, CallOptions()

    signature = SIGNATURES[function]
    arguments = match_arguments(call, [*signature.operands, *signature.options])
    if any(name not in arguments for name in signature.operands):
        raise _error_in(call, f"{function}() needs {listing(signature.operands)}.")
    operands = tuple(arguments[name] for name in signature.operands)
    return operands, _read_options(call, arguments, signature.options)


def literal_value(node: Node) -> LiteralValue | None:
    """The value of a number, text, flag or list that is written out, and None for anything else."""
    node = node.bare()
    if node.kind == "number":
        return float(node.value)
    if node.kind == "string":
        return node.value
    if node.kind == "boolean":
        return node.value == "True"
    if node.kind == "name" and node.text in ("T", "F"):
        return node.text == "T"
    if node.kind == "unary" and node.value != "!" and node.parts[0].kind == "number":
        magnitude = float(node.parts[0].value)
        return -magnitude if node.value == "-" else magnitude
    return literal_list(node)


def literal_list(node: Node) -> tuple[Scalar, ...] | None:
    """The values in a list such as `c("a", "b")`, and None for anything else."""
    node = node.bare()
    if not node.calls("c"):
        return None
    values: tuple[Any, ...] = tuple(map(literal_value, node.parts))
    return values if all(map(_is_scalar, values)) else None


def match_arguments(call: Node, parameters: list[str]) -> dict[str, Node]:
    """Give keywords their arguments, then fill the other parameters in order, as R does."""
    by_keyword: dict[str, Node] = {}
    positional = []
    for keyword, argument in zip(call.labels, call.parts, strict=True):
        name = _KEYWORD_SYNONYMS.get(keyword, keyword)
        if not name:
            positional.append(argument)
        elif name in by_keyword:
            raise _error_in(call, f"{name} is given twice.")
        elif name not in parameters:
            nearest = suggestion(keyword[:80], parameters)
            raise _error_in(call, f'{call.value}() has no argument "{keyword}". {nearest}')
        else:
            by_keyword[name] = argument
    unfilled = [name for name in parameters if name not in by_keyword]
    if len(positional) > len(unfilled):
        hint = f" For row-by-row values use p{call.value}()." if call.calls("min", "max") else ""
        raise _error_in(call, f"{call.value}() takes at most {plural(len(parameters), 'argument')}.{hint}")
    return by_keyword | dict(zip(unfilled, positional, strict=False))


def _read_options(call: Node, arguments: dict[str, Node], rules: dict[str, _Option]) -> CallOptions:
    """Check the options that a call gives, and fill in the defaults of the rest."""
    values: dict[str, Any] = {}
    for name, rule in rules.items():
        field = name.lower().replace(".", "_")
        argument = arguments.get(name)
        if argument is None or (name == "ref" and _is_plain_treatment(argument)):
            values[field] = rule.default
            continue
        value = _reference_level(argument) if name == "ref" else literal_value(argument)
        if not rule.accepts(value):
            raise _error_in(call, f'{name} must be {rule.requirement}, not "{shorten(argument.text)}".')
        values[field] = rule.convert(value)

    options = CallOptions(**values)
    if options.df is not None and options.knots is not None:
        raise _error_in(call, "give df or knots, not both.")
    if options.df is not None and options.df < options.degree:
        raise _error_in(call, f"df must be at least the degree, {options.degree}.")
    return options


def _is_plain_treatment(node: Node) -> bool:
    """Whether an argument is `Treatment` or `Treatment()`, which ask for the default coding."""
    return node.kind in ("name", "call") and node.value in _TREATMENTS and not node.parts


def _reference_level(node: Node) -> LiteralValue | None:
    """The level in `"b"`, `Treatment("b")` and the like, or None if the argument names none."""
    if not (node.calls(*_TREATMENTS) and node.labels in (("",), ("reference",), ("ref",), ("base",))):
        return literal_value(node)
    level = literal_value(node.parts[0])
    if node.calls("contr.treatment") and isinstance(level, float):
        return None  # R reads a number here as a count or a position, and formulaic as a level.
    return level


def _chain_operands(chain: Node) -> tuple[Node, ...]:
    """Check that a chain's operators are arithmetic, and return the parts that are computed."""
    operators = chain.labels
    if ":" in operators:
        raise _error_in(chain, '":" joins terms on the right side only. To multiply, write I(a * b).')
    if "||" in operators:
        raise _error_in(chain, '"||" belongs in a group term, such as (x||g). For "or", write "|".')
    if operators[0] in COMPARISONS and len(operators) > 1:
        raise _error_in(chain, 'comparisons cannot be chained. Join them by "&", as in a < x & x < b.')
    if "%in%" in operators:
        if len(operators) > 1 or literal_list(chain.parts[1]) is None:
            raise _error_in(chain, '%in% needs a list on its right, as in I(g %in% c("a", "b")).')
        return chain.parts[:1]
    return chain.parts


def _error_in(node: Node, problem: str) -> ModelError:
    return ModelError(f'In "{shorten(node.text)}": {problem}')
