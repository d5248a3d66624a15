"""The functions that a formula may call, and the check that it calls nothing else."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from postbayes._data.formulas import limits
from postbayes._data.formulas.syntax import BACKTICKS, COMPARISONS, Node, shorten
from postbayes._errors import ModelError, listing, plural, suggestion

CONSTANTS = {"pi": math.pi, "np.pi": math.pi}

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("log2", "log10", "log1p", "exp", "expm1", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "trunc", "square")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        prefix + name: getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
        for prefix in ("a", "arc")
    },
    "log": lambda x, base: np.log(x) if base is None else np.log(x) / np.log(base),
    "round": lambda x, digits: np.round(x, digits),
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
BASES = ("poly", "bs", "ns", "cr")
FACTORS = ("C", "factor", "as.factor", "relevel")
_TREATMENTS = ("Treatment", "contr.treatment")


class _Option(NamedTuple):
    """An argument that is written out in the formula, and not computed from columns."""

    default: Any
    wanted: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


class _Signature(NamedTuple):
    data: tuple[str, ...]
    options: dict[str, _Option]


def _is_number(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _whole(default: int | None, least: int, most: int) -> _Option:
    return _Option(
        default,
        f"a whole number from {least} to {most}",
        lambda value: _is_number(value) and value.is_integer() and least <= value <= most,
        int,
    )


def _numbers(wanted: str, least: int, most: int) -> _Option:
    def accepts(value: Any) -> bool:
        values = _as_tuple(value)
        return all(map(_is_number, values)) and least <= len(set(values)) == len(values) <= most

    return _Option(None, wanted, accepts, lambda value: sorted(_as_tuple(value)))


_FLAG = _Option(False, "TRUE or FALSE", lambda value: isinstance(value, bool))
_SHIFT = _Option(True, "TRUE, FALSE or a number", lambda value: isinstance(value, bool) or _is_number(value))
_BASE = _Option(None, "a positive number other than 1", lambda base: _is_number(base) and 0 < base != 1)
_REFERENCE = _Option(
    None,
    'a level in quotes, such as "b" (treatment coding is the only one)',
    lambda value: value is None or isinstance(value, str | bool) or _is_number(value),
)
_LEVELS = _Option(None, 'a list such as c("a", "b")', lambda value: isinstance(value, tuple))
_DF = _whole(None, 1, limits.SPLINE_COLUMNS)
_KNOTS = _numbers(f"up to {limits.SPLINE_COLUMNS} distinct numbers, as in c(2, 5)", 0, limits.SPLINE_COLUMNS)
_BOUNDARY = _numbers("two distinct numbers, as in c(0, 10)", 2, 2)
_X = ("x",)

SIGNATURES = {
    **dict.fromkeys([*ELEMENTWISE, *SUMMARIES, "I", "center", "as.factor"], _Signature(_X, {})),
    **dict.fromkeys(("pmin", "pmax", "minimum", "maximum", "power"), _Signature(("x", "y"), {})),
    **dict.fromkeys(("ifelse", "where"), _Signature(("test", "yes", "no"), {})),
    "log": _Signature(_X, {"base": _BASE}),
    "round": _Signature(_X, {"digits": _whole(0, -15, 15)}),
    "scale": _Signature(_X, {"center": _SHIFT, "scale": _SHIFT}),
    "poly": _Signature(_X, {"degree": _whole(1, 1, limits.DEGREE), "raw": _FLAG}),
    "bs": _Signature(
        _X, {"df": _DF, "knots": _KNOTS, "degree": _whole(3, 1, limits.DEGREE), "Boundary.knots": _BOUNDARY}
    ),
    **dict.fromkeys(("ns", "cr"), _Signature(_X, {"df": _DF, "knots": _KNOTS, "Boundary.knots": _BOUNDARY})),
    **dict.fromkeys(("C", "relevel"), _Signature(_X, {"ref": _REFERENCE, "levels": _LEVELS})),
    "factor": _Signature(_X, {"levels": _LEVELS, "ref": _REFERENCE}),
    "interaction": _Signature((), {}),
}
_SYNONYMS = {"reference": "ref", "contr": "ref", "contrasts": "ref"}
_PLACES = {
    "offset": "is added on its own to the right side, as in y ~ x + offset(log(n))",
    "cbind": "is the whole left side, as in cbind(successes, failures) ~ x",
    "trials": "goes on the left side, as in successes | trials(n) ~ x",
    "c": "lists knots or levels, or follows %in% inside I()",
    **dict.fromkeys(_TREATMENTS, 'goes inside C(), as in C(g, Treatment("b"))'),
}


def check(expression: Node) -> list[str]:
    """Refuse all but arithmetic and listed functions, and return the names that the expression reads."""
    operands = expression.parts
    match expression.kind:
        case "name":
            return [expression.value]
        case "dot":
            raise ModelError('"." stands for the other columns only as a term on the right, as in "y ~ .".')
        case "call":
            operands, _ = bind(expression)
        case "chain":
            operands = _operands(expression)
    return [name for operand in operands for name in check(operand)]


def bind(call: Node) -> tuple[tuple[Node, ...], dict[str, Any]]:
    """Split a call's arguments into the expressions that it acts on and the values of its options."""
    function, where = call.value, f'In "{shorten(call.text)}"'
    if function in _PLACES:
        raise ModelError(f"{where}: {function}() {_PLACES[function]}.")
    if function not in SIGNATURES:
        raise ModelError(
            f'{where}: a formula cannot call "{shorten(function)}". {suggestion(function[:80], SIGNATURES)} '
            f"Anything else can be computed as a column of the table. {BACKTICKS}"
        )
    if function == "interaction":
        if any(call.labels) or not 1 <= len(call.parts) <= limits.ORDER:
            raise ModelError(f"{where}: interaction() takes from 1 to {limits.ORDER} factors and no options.")
        return call.parts, {}
    data, options = SIGNATURES[function]
    given = _match(call, [*data, *options], where)
    if not given.keys() >= set(data):
        raise ModelError(f"{where}: {function}() needs {listing(data)}.")
    values = {name: option.default for name, option in options.items()}
    for name in (name for name in options if name in given):
        value = _reference(given[name]) if name == "ref" else literal(given[name])
        if not options[name].accepts(value):
            raise ModelError(
                f'{where}: {name} must be {options[name].wanted}, not "{shorten(given[name].text)}".'
            )
        values[name] = options[name].convert(value)
    if values.get("df") is not None:
        if values["knots"] is not None:
            raise ModelError(f"{where}: give df or knots, not both.")
        if values["df"] < values.get("degree", 1):
            raise ModelError(f"{where}: df must be at least the degree, {values['degree']}.")
    return tuple(given[name] for name in data), values


def literal(node: Node) -> Any:
    """The value of a number, text, flag or list that is written out; `NotImplemented` for anything else."""
    node = node.bare()
    if node.kind in ("number", "string", "boolean"):
        return node.value
    if node.kind == "name" and node.text in ("T", "F"):
        return node.text == "T"
    if node.kind == "unary" and node.value != "!" and node.parts[0].kind == "number":
        return node.parts[0].value * (-1 if node.value == "-" else 1)
    if node.calls("c"):
        values = tuple(map(literal, node.parts))
        if all(isinstance(value, str | bool) or _is_number(value) for value in values):
            return values
    return NotImplemented


def _match(call: Node, parameters: list[str], where: str) -> dict[str, Node]:
    """Give keywords their arguments, then fill the other parameters in order, as R does."""
    given: dict[str, Node] = {}
    unnamed = []
    for keyword, argument in zip(call.labels, call.parts, strict=True):
        name = _SYNONYMS.get(keyword, keyword)
        if not name:
            unnamed.append(argument)
        elif name in given:
            raise ModelError(f"{where}: {name} is given twice.")
        elif name not in parameters:
            raise ModelError(
                f'{where}: {call.value}() has no argument "{keyword}". {suggestion(keyword[:80], parameters)}'
            )
        else:
            given[name] = argument
    free = [name for name in parameters if name not in given]
    if len(unnamed) > len(free):
        hint = f" For row-by-row values use p{call.value}()." if call.calls("min", "max") else ""
        raise ModelError(
            f"{where}: {call.value}() takes at most {plural(len(parameters), 'argument')}.{hint}"
        )
    return given | dict(zip(free, unnamed, strict=False))


def _reference(node: Node) -> Any:
    """The level in `"b"`, `Treatment("b")` and the like; None for a plain `Treatment`."""
    if node.value in _TREATMENTS and node.kind != "string" and not node.parts:
        return None
    if node.calls(*_TREATMENTS) and node.labels in (("",), ("reference",), ("ref",), ("base",)):
        level = literal(node.parts[0])
        # R reads a number here as a count or a position, and formulaic as a level.
        return NotImplemented if node.calls("contr.treatment") and isinstance(level, float) else level
    return literal(node)


def _operands(chain: Node) -> tuple[Node, ...]:
    """The parts of a chain that are computed, once its operators are known to be arithmetic."""
    where = f'In "{shorten(chain.text)}"'
    if ":" in chain.labels:
        raise ModelError(f'{where}: ":" joins terms on the right side only. To multiply, write I(a * b).')
    if "||" in chain.labels:
        raise ModelError(f'{where}: "||" belongs in a group term, such as (x||g). For "or", write "|".')
    if chain.labels[0] in COMPARISONS and len(chain.labels) > 1:
        raise ModelError(f'{where}: comparisons cannot be chained. Join them by "&", as in a < x & x < b.')
    if "%in%" in chain.labels:
        if len(chain.labels) > 1 or not isinstance(literal(chain.parts[1]), tuple):
            raise ModelError(f'{where}: %in% needs a list on its right, as in I(g %in% c("a", "b")).')
        return chain.parts[:1]
    return chain.parts
