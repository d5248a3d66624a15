"""Parse the text of a formula into a tree, by R's grammar."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from postbayes._errors import ModelError

MAX_CHARACTERS = 100_000
MAX_NESTING = 100

BACKTICKS = "A column name with spaces or signs in it goes in backticks, as in `leaf area`."
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

_TOKEN = re.compile(
    r"""\s*(?:
      (?P<number>(?>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)(?![\w.]))
    | (?P<word>[\w.]+)
    | (?P<quoted>`[^`]*`)
    | (?P<string>"[^"]*"|'[^']*')
    | (?P<symbol>%in%|%%|%/%|\*\*|\|\||[<>=!]=|[-+*/^:~|&<>!=,()\[\]])
    | (?P<other>\S)
    )""",
    re.VERBOSE,
)

# An operator with a higher precedence binds more tightly.
_NOT_PRECEDENCE = 3
_SIGN_PRECEDENCE = 9
_POWER_PRECEDENCE = 10
_PRECEDENCE = {
    **dict.fromkeys(("|", "||"), 1),
    "&": 2,
    **dict.fromkeys(COMPARISONS, 4),
    **dict.fromkeys(("+", "-"), 5),
    **dict.fromkeys(("*", "/"), 6),
    **dict.fromkeys(("%in%", "%%", "%/%"), 7),
    ":": 8,
    "^": _POWER_PRECEDENCE,
}

NodeKind = Literal["name", "dot", "number", "string", "boolean", "call", "unary", "chain", "brackets"]


@dataclass(eq=False)
class Node:
    """A part of a formula. Two nodes are equal when they differ only in spacing, quoting or brackets.

    Attributes:
        kind: A chain is a run of operators of one precedence, as in `a + b - c`. It is kept flat, so that
            a long formula is not a deep one.
        text: What the user wrote.
        value: A column's name, a function's name, a unary operator, or a literal as `str` would spell it.
        parts: The operands or arguments.
        labels: The operators between a chain's parts, or each argument's keyword ("" for none).
    """

    kind: NodeKind
    text: str
    value: str = ""
    parts: tuple["Node", ...] = ()
    labels: tuple[str, ...] = ()
    _key: str = field(init=False, repr=False)
    _depth: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._depth = 1 + max((part._depth for part in self.parts), default=0)
        if self._depth > MAX_NESTING:
            raise _nesting_error()
        inner = ",".join(part._key for part in self.parts)
        self._key = inner if self.kind == "brackets" else f"{self.kind}{self.value!r}{self.labels}({inner})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def name(self) -> str:
        """The node's name in output: the user's text, without backticks for a bare column."""
        return self.value if self.kind == "name" else self.text

    def bare(self) -> "Node":
        """The node without the brackets round it."""
        return self.parts[0].bare() if self.kind == "brackets" else self

    def calls(self, *functions: str) -> bool:
        """Whether the node is a call of one of these functions."""
        return self.kind == "call" and self.value in functions

    def joins(self, *operators: str) -> bool:
        """Whether the node is a chain of these operators alone."""
        return self.kind == "chain" and all(label in operators for label in self.labels)

    def walk(self) -> Iterator["Node"]:
        """The node and all its descendants, in reading order."""
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.parts))


def column_node(name: str) -> Node:
    """The node that reads a column."""
    return Node("name", f"`{name}`", name)


def shorten(text: str) -> str:
    """Cut a piece of a formula to a length that suits a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."


def parse(text: str) -> tuple[Node, Node]:
    """Parse a formula into its left and right sides."""
    if len(text) > MAX_CHARACTERS:
        raise ModelError(
            f"The formula has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            'Write "y ~ ." for all the other columns.'
        )
    parser = _Parser(text.strip())
    kinds = [token.kind for token in parser.tokens[:-1]]
    _refuse_beyond_fixed_effects(parser.tokens)
    if kinds.count("~") != 1 or "~" in (kinds[0], kinds[-1]):
        raise ModelError(
            f'A formula has a response, one "~" and predictors, as in "y ~ x" or "y ~ 1"; got '
            f'"{shorten(text)}".'
        )
    left = parser.read_expression()
    parser.expect("~")
    right = parser.read_expression()
    parser.expect("end")
    return left, right


def _refuse_beyond_fixed_effects(tokens: "list[_Token]") -> None:
    """Refuse the rest of fixest's syntax to the right of a bar: varying slopes, and instruments after a second bar."""
    depth, is_right_side, has_bar = 0, False, False
    for before, token in pairwise(tokens):
        is_right_side |= before.kind == "~"
        if has_bar and depth == 0 and token.kind == "[" and before.kind in ("word", "quoted", ")"):
            raise ModelError(
                "Varying slopes such as g[x] cannot be absorbed. Write them before the bar: y ~ x:factor(g) | g."
            )
        if is_right_side and depth == 0 and token.kind in ("|", "||"):
            if has_bar or token.kind == "||":
                raise ModelError(
                    "A formula has one bar before its fixed effects, as in y ~ x | a + b, and takes no instruments. "
                    "A group term goes in brackets, as in y ~ x + (1|g), and clusters are given by cluster=."
                )
            has_bar = True
        depth += (token.kind in ("(", "[")) - (token.kind in (")", "]"))


def _nesting_error() -> ModelError:
    return ModelError(
        f"The formula nests brackets, calls and operators more than {MAX_NESTING} deep. "
        "Compute the inner part as a column of the table."
    )


class _Token(NamedTuple):
    """A piece of the text. Its kind is a group of `_TOKEN`, "end", or for a symbol the symbol itself."""

    kind: str
    text: str
    start: int


class _Parser:
    """A parser of one formula, by the method of precedence climbing."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [self._make_token(match) for match in _TOKEN.finditer(text)]
        self.tokens.append(_Token("end", "", len(text)))
        self.position = 0
        self.depth = 0

    def expect(self, kind: str) -> None:
        """Step over a token of this kind, or raise."""
        if self._next.kind != kind:
            is_unclosed = kind in (")", "]") and self._next.kind in ("end", "~")
            raise self._error(self._next, f'a "{kind}" is missing' if is_unclosed else "")
        self._take()

    def read_expression(self, above: int = 0) -> Node:
        """Read operands and operators for as long as the operators' precedence exceeds `above`."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise _nesting_error()
        first = self._next
        node = self._read_operand()
        while self._next_precedence > above:
            precedence = self._next_precedence
            # A power groups to the right: 2^3^2 is 2^9.
            operand_above = _SIGN_PRECEDENCE if precedence == _POWER_PRECEDENCE else precedence
            operands, operators = [node], []
            while self._next_precedence == precedence:
                operators.append(self._take().kind)
                operands.append(self.read_expression(operand_above))
            node = Node("chain", self._text_since(first), parts=tuple(operands), labels=tuple(operators))
        self.depth -= 1
        return node

    def _read_operand(self) -> Node:
        token = self._take()
        match token.kind:
            case "-" | "+" | "!":
                operand = self.read_expression(_NOT_PRECEDENCE if token.kind == "!" else _SIGN_PRECEDENCE)
                return Node("unary", self._text_since(token), token.kind, (operand,))
            case "(":
                inner = self.read_expression()
                self.expect(")")
                return Node("brackets", self._text_since(token), parts=(inner,))
            case "[":
                return self._read_call(token, "c", closer="]")
            case "number":
                return Node("number", token.text, str(float(token.text.removesuffix("L"))))
            case "string":
                return Node("string", token.text, token.text[1:-1])
            case "quoted":
                return column_node(token.text[1:-1])
            case "word" if self._next.kind == "(":
                self._take()
                return self._read_call(token, re.sub(r"^(np|numpy)\.", "", token.text), closer=")")
            case "word" if token.text in ("TRUE", "True", "FALSE", "False"):
                return Node("boolean", token.text, token.text.title())
            case "word":
                return Node("dot" if token.text == "." else "name", token.text, token.text)
        raise self._error(token)

    def _read_call(self, first: _Token, function: str, closer: str) -> Node:
        """Read a call's arguments, after its opening bracket."""
        arguments: list[Node] = []
        keywords: list[str] = []
        while self._next.kind != closer:
            if arguments:
                if self._next.kind != ",":
                    break
                self._take()
            keywords.append(self._read_keyword())
            arguments.append(self.read_expression())
        self.expect(closer)
        if function == "Q" and [argument.kind for argument in arguments] == ["string"]:
            return column_node(arguments[0].value)
        return Node("call", self._text_since(first), function, tuple(arguments), tuple(keywords))

    def _read_keyword(self) -> str:
        """Read the `name =` before an argument. The result is "" if there is none."""
        if self._next.kind != "word" or self.tokens[self.position + 1].kind != "=":
            return ""
        keyword = self._take().text
        self._take()
        return keyword

    @property
    def _next(self) -> _Token:
        return self.tokens[self.position]

    @property
    def _next_precedence(self) -> int:
        """The precedence of the next token, which is 0 unless it is a binary operator."""
        return _PRECEDENCE.get(self._next.kind, 0)

    def _take(self) -> _Token:
        token = self._next
        self.position += 1
        return token

    def _text_since(self, first: _Token) -> str:
        """The text from this token to the last one taken, on one line."""
        last = self.tokens[self.position - 1]
        text = self.text[first.start : last.start + len(last.text)]
        return " ".join(line.strip() for line in text.splitlines())

    def _make_token(self, match: re.Match[str]) -> _Token:
        group = str(match.lastgroup)
        text = match[group]
        kind = text.replace("**", "^") if group == "symbol" else group
        token = _Token(kind, text, match.start(group))
        if kind == "other" and text in "`'\"":
            raise self._error(token, f"the quote {text} is never closed")
        if kind == "other" or (kind == "word" and text[0].isdigit()):
            raise self._error(token)
        return token

    def _error(self, token: _Token, problem: str = "") -> ModelError:
        if not problem:
            problem = (
                "it ends too soon" if token.kind == "end" else f'"{shorten(token.text)}" is not expected'
            )
        nearby = self.text[max(token.start - 30, 0) : token.start + 30]
        return ModelError(
            f'The formula cannot be read at character {token.start + 1}, near "{nearby}": '
            f"{problem}. {BACKTICKS}"
        )
