"""Read the text of a formula into a tree, by R's grammar."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from postbayes._data.formulas import limits
from postbayes._errors import ModelError

BACKTICKS = "A column name with spaces or signs in it goes in backticks, as in `leaf area`."

_TOKEN = re.compile(
    r"""\s*(?:
      (?P<number>(?>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)(?![\w.]))
    | (?P<word>[\w.]+)
    | (?P<quoted>`[^`]*`)
    | (?P<string>"[^"]*"|'[^']*')
    | (?P<sign>%in%|%%|%/%|\*\*|\|\||[<>=!]=|[-+*/^:~|&<>!=,()\[\]])
    | (?P<other>\S)
    )""",
    re.VERBOSE,
)
_BOOLEANS = {"TRUE": True, "True": True, "FALSE": False, "False": False}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

# How tightly each operator binds. Negation sits above & and unary minus above the colon.
_NOT, _MINUS, _POWER = 3, 9, 10
_BINDING = {
    **dict.fromkeys(("|", "||"), 1),
    "&": 2,
    **dict.fromkeys(COMPARISONS, 4),
    **dict.fromkeys(("+", "-"), 5),
    **dict.fromkeys(("*", "/"), 6),
    **dict.fromkeys(("%in%", "%%", "%/%"), 7),
    ":": 8,
    "^": _POWER,
}

Kind = Literal["name", "dot", "number", "string", "boolean", "call", "unary", "chain", "brackets"]


@dataclass(eq=False)
class Node:
    """A part of a formula. Two nodes are equal when they differ only in spacing, quoting or brackets.

    Attributes:
        kind: A chain is a run of operators that bind alike, as in `a + b - c`. It is kept flat, so that a
            long formula is not a deep one.
        text: What the user wrote.
        value: A column's name, a literal's value, a function's name or a unary operator.
        parts: The operands or arguments.
        labels: The operators between a chain's parts, or each argument's keyword ("" for none).
    """

    kind: Kind
    text: str
    value: Any = None
    parts: tuple["Node", ...] = ()
    labels: tuple[str, ...] = ()
    _key: str = field(init=False, repr=False)
    _height: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._height = 1 + max((part._height for part in self.parts), default=0)
        if self._height > limits.NESTING:
            raise _too_deep()
        inner = ",".join(part._key for part in self.parts)
        self._key = inner if self.kind == "brackets" else f"{self.kind}{self.value!r}{self.labels}({inner})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def name(self) -> str:
        """What output calls it: the user's text, without backticks for a bare column."""
        return self.value if self.kind == "name" else self.text

    def bare(self) -> "Node":
        """The node without the brackets round it."""
        return self.parts[0].bare() if self.kind == "brackets" else self

    def calls(self, *functions: str) -> bool:
        """Whether it is a call of one of these functions."""
        return self.kind == "call" and self.value in functions

    def joins(self, *operators: str) -> bool:
        """Whether it is a chain of these operators alone."""
        return self.kind == "chain" and all(label in operators for label in self.labels)

    def walk(self) -> Iterator["Node"]:
        """The node and all below it, in reading order."""
        waiting: list[Node] = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting.extend(reversed(node.parts))


def column(name: str) -> Node:
    """The node that reads a column."""
    return Node("name", f"`{name}`", name)


def shorten(text: str) -> str:
    """Text cut to a length that suits a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."


def parse(text: str) -> tuple[Node, Node]:
    """The left and right sides of a formula."""
    if len(text) > limits.CHARACTERS:
        raise ModelError(
            f"The formula has {len(text):,} characters, and the limit is {limits.CHARACTERS:,}. "
            'Write "y ~ ." for all the other columns.'
        )
    parser = _Parser(text.strip())
    signs = [token.sign for token in parser.tokens]
    if signs.count("~") != 1 or "~" in (signs[0], signs[-2]):
        raise ModelError(
            f'A formula has a response, one "~" and predictors, as in "y ~ x" or "y ~ 1"; got '
            f'"{shorten(text)}".'
        )
    left = parser.expression()
    parser.expect("~")
    right = parser.expression()
    parser.expect("end")
    return left, right


def _too_deep() -> ModelError:
    return ModelError(
        f"The formula nests brackets, calls and operators more than {limits.NESTING} deep. "
        "Compute the inner part as a column of the table."
    )


class _Token(NamedTuple):
    sign: str  # the operator or bracket itself, or else the kind of token
    text: str
    start: int


class _Parser:
    """Precedence climbing over the tokens of one text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [*map(self._token, _TOKEN.finditer(text)), _Token("end", "", len(text))]
        self.position = 0
        self.depth = 0

    def _token(self, match: re.Match[str]) -> _Token:
        kind = str(match.lastgroup)
        text = match[kind]
        token = _Token(text.replace("**", "^") if kind == "sign" else kind, text, match.start(kind))
        if kind == "other" and text in "`'\"":
            raise self._error(token, f"the quote {text} is never closed")
        if kind == "other" or (kind == "word" and text[0].isdigit()):
            raise self._error(token)
        return token

    def _error(self, token: _Token, problem: str = "") -> ModelError:
        found = "it ends too soon" if token.sign == "end" else f'"{shorten(token.text)}" is not expected'
        nearby = self.text[max(token.start - 30, 0) : token.start + 30]
        return ModelError(
            f'The formula cannot be read at character {token.start + 1}, near "{nearby}": '
            f"{problem or found}. {BACKTICKS}"
        )

    @property
    def _next(self) -> _Token:
        return self.tokens[self.position]

    def _take(self) -> _Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def _since(self, first: _Token) -> str:
        last = self.tokens[self.position - 1]
        text = self.text[first.start : last.start + len(last.text)]
        return " ".join(line.strip() for line in text.splitlines())

    def expect(self, sign: str) -> None:
        if self._next.sign != sign:
            unclosed = self._next.sign in ("end", "~") and sign in (")", "]")
            raise self._error(self._next, f'a "{sign}" is missing' if unclosed else "")
        self._take()

    def expression(self, above: int = 0) -> Node:
        """Read on while operators bind more tightly than `above`."""
        self.depth += 1
        if self.depth > limits.NESTING:
            raise _too_deep()
        first = self._next
        node = self._operand()
        while (binding := _BINDING.get(self._next.sign, 0)) > above:
            parts, operators = [node], []
            while _BINDING.get(self._next.sign) == binding:
                operators.append(self._take().sign)
                # A power groups to the right: 2^3^2 is 2^9.
                parts.append(self.expression(_MINUS if binding == _POWER else binding))
            node = Node("chain", self._since(first), None, tuple(parts), tuple(operators))
        self.depth -= 1
        return node

    def _operand(self) -> Node:
        token = self._take()
        match token.sign:
            case "-" | "+" | "!":
                operand = self.expression(_NOT if token.sign == "!" else _MINUS)
                return Node("unary", self._since(token), token.sign, (operand,))
            case "(":
                inner = self.expression()
                self.expect(")")
                return Node("brackets", self._since(token), None, (inner,))
            case "[":
                return self._call(token, "c", "]")
            case "number":
                return Node("number", token.text, float(token.text.removesuffix("L")))
            case "string":
                return Node("string", token.text, token.text[1:-1])
            case "quoted":
                return column(token.text[1:-1])
            case "word" if self._next.sign == "(":
                self._take()
                return self._call(token, re.sub(r"^(np|numpy)\.", "", token.text), ")")
            case "word" if token.text in _BOOLEANS:
                return Node("boolean", token.text, _BOOLEANS[token.text])
            case "word":
                return Node("dot" if token.text == "." else "name", token.text, token.text)
        raise self._error(token)

    def _call(self, first: _Token, function: str, closer: str) -> Node:
        arguments: list[Node] = []
        keywords = []
        while self._next.sign != closer:
            if arguments and self._next.sign != ",":
                break
            self.position += bool(arguments)
            named = self._next.sign == "word" and self.tokens[self.position + 1].sign == "="
            keywords.append(self._next.text if named else "")
            self.position += 2 * named
            arguments.append(self.expression())
        self.expect(closer)
        if function == "Q" and [argument.kind for argument in arguments] == ["string"]:
            return column(arguments[0].value)
        return Node("call", self._since(first), function, tuple(arguments), tuple(keywords))
