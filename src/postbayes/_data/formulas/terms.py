"""The algebra of a formula's terms: `a * b` expands to `a`, `b` and `a:b`, as in R and lme4."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from postbayes._data.formulas.functions import MAX_ORDER, literal_value, names_read
from postbayes._data.formulas.smooths import SMOOTH, split_by
from postbayes._data.formulas.syntax import BACKTICKS, Node, column_node, shorten
from postbayes._errors import ModelError

MAX_TERMS = 10_000

MAX_PRODUCTS = 50_000
"""The most pairs of terms that are multiplied while one formula is expanded."""

Term = tuple[Node, ...]
"""The variables that are multiplied together, in the order written."""


@dataclass(frozen=True)
class Terms:
    """A sum of terms in R's order: main effects first, then pairs, and so on."""

    intercept: bool
    terms: tuple[Term, ...]

    @property
    def variables(self) -> list[Node]:
        """The variables of all the terms, each once."""
        return list(_variables_of(self.terms))


@dataclass(frozen=True)
class Group:
    """The group term `(effects | factor)`, or `(effects || factor)` if it is not correlated."""

    effects: Terms
    factor: Term
    correlated: bool

    @property
    def factor_name(self) -> str:
        """The name in output of the right of the bar."""
        return term_name(self.factor)


class Summand(NamedTuple):
    """A part of a sum, which is added or taken away."""

    is_added: bool
    node: Node


def flatten_sum(node: Node, is_added: bool = True) -> Iterator[Summand]:
    """Flatten a sum, through signs and through brackets that make no difference."""
    if node.joins("+", "-"):
        for sign, part in signed_parts(node):
            yield from flatten_sum(part, is_added == (sign == "+"))
    elif node.kind == "unary" and node.value != "!":
        yield from flatten_sum(node.parts[0], is_added == (node.value == "+"))
    elif is_added and node.kind == "brackets" and not is_group_term(node) and not _removes_terms(node.bare()):
        yield from flatten_sum(node.bare())
    else:
        yield Summand(is_added, node)


def signed_parts(node: Node) -> list[tuple[str, Node]]:
    """The parts of a sum, each with the "+" or "-" before it."""
    if not node.joins("+", "-"):
        return [("+", node)]
    return list(zip(("+", *node.labels), node.parts, strict=True))


def _removes_terms(node: Node) -> bool:
    """Whether a sum may remove terms, so that the brackets round it matter."""
    negated = [part for sign, part in signed_parts(node) if sign == "-" or part.kind == "unary"]
    return any(literal_value(part) is None for part in negated)


def is_group_term(node: Node) -> bool:
    return node.kind == "brackets" and node.bare().joins("|", "||")


def contains_dot(node: Node) -> bool:
    return any(part.kind == "dot" for part in node.walk())


class TermAlgebra:
    """The operators on lists of terms. It counts the products that it forms, and stops at the limit."""

    def __init__(self, others: tuple[str, ...], *, has_dot: bool) -> None:
        self._dot_terms: list[Term] = [(column_node(name),) for name in others]
        self._has_dot = has_dot
        self._products = 0

    def expand_sum(self, summands: Iterable[Summand]) -> Terms:
        """Expand a whole sum, in which 0 and 1 decide the intercept."""
        intercept, others = True, []
        for summand in summands:
            node = summand.node.bare()
            if node.kind == "number" and float(node.value) in (0, 1):
                intercept = summand.is_added == (float(node.value) == 1)
            else:
                others.append(summand)
        return Terms(intercept, tuple(sorted(self._add(others), key=len)))

    def expand_group_term(self, bar: Node) -> list[Group]:
        """Expand `effects | factors` into one group term for each grouping factor."""
        where = f'In "({shorten(bar.text)})"'
        if len(bar.labels) > 1 or contains_dot(bar):
            raise ModelError(f'{where}: a group term has one bar and no ".", as in (1 + x | g).')
        effects = self.expand_sum(flatten_sum(bar.parts[0]))
        factors = self._expand(bar.parts[1])
        if not factors or not (effects.intercept or effects.terms):
            raise ModelError(f"{where}: the group term is empty. Write (1|g) for an intercept by group.")
        return [Group(effects, factor, correlated=bar.labels == ("|",)) for factor in factors]

    def _expand(self, node: Node) -> list[Term]:
        node = node.bare()
        if node.calls(SMOOTH) and "by" in node.labels:
            names_read(node)  # It checks the call as it was written.
            smooth, by = split_by(node)
            assert by is not None
            return self._multiply(":", [(), (smooth,)], self._expand(by))
        if node.kind in ("name", "call"):
            return [(node,)]
        if node.kind == "dot":
            self._count_products(len(self._dot_terms))
            return self._dot_terms
        if node.joins("+", "-"):
            return self._add(flatten_sum(node))
        if node.joins("^"):
            return self._expand_power(node)
        if node.joins("*", "/", ":", "%in%"):
            return self._expand_product(node)
        raise _not_a_term(node)

    def _add(self, summands: Iterable[Summand]) -> list[Term]:
        total: dict[frozenset[Node], Term] = {}
        for is_added, node in summands:
            terms = by_variables(self._expand(node))
            if is_added:
                total |= {key: term for key, term in terms.items() if key not in total}
            else:
                removed = [total.pop(key) for key in terms if key in total]
                if not removed and not self._may_be_absent(node):
                    raise ModelError(
                        f'The formula removes "{shorten(node.text)}", which is not among the terms before it. '
                        f"To subtract numbers, write I(a - b). {BACKTICKS}"
                    )
            if len(total) > MAX_TERMS:
                raise too_many_terms()
        return list(total.values())

    def _may_be_absent(self, removed: Node) -> bool:
        """Whether a removed term could be a column that "." has left out, or "." is not filled in yet."""
        if not self._has_dot:
            return False
        return not self._dot_terms or all(part.kind != "call" for part in removed.walk())

    def _expand_product(self, node: Node) -> list[Term]:
        terms = self._expand(node.parts[0])
        if len(terms) == 1 and node.parts[0] == node.parts[1] and not contains_dot(node):
            raise ModelError(
                f'"{shorten(node.text)}" crosses a term with itself. For a square, write I(x^2).'
            )
        for operator, part in zip(node.labels, node.parts[1:], strict=True):
            terms = self._multiply(operator, terms, self._expand(part))
        return terms

    def _expand_power(self, node: Node) -> list[Term]:
        """Expand `(a + b + c)^k` into the interactions of up to k of its terms."""
        base, exponent = self._expand(node.parts[0]), node.parts[1].bare()
        order = float(exponent.value) if exponent.kind == "number" else 0.0
        is_single_term = len(base) == 1 and not contains_dot(node)
        if order < 1 or not order.is_integer() or is_single_term:
            raise ModelError(
                f'In a formula, "{shorten(node.text)}" is not a power: (a + b)^2 means a, b and their '
                f"interaction. For the power, write I({shorten(node.text)})."
            )
        total, newest = by_variables(base), base
        for _ in range(min(int(order), len(base)) - 1):
            products = by_variables(self._multiply(":", newest, base))
            newest = [term for key, term in products.items() if key not in total]
            total |= by_variables(newest)
        return list(total.values())

    def _multiply(self, operator: str, left: list[Term], right: list[Term]) -> list[Term]:
        """Apply ":", "*", "/" or "%in%" to two lists of terms."""
        if not (left and right):
            return [*left, *right] if operator in ("*", "/") else []
        if operator in ("/", "%in%"):
            return self._nest(operator, left, right)
        self._count_products(len(left) * len(right))
        terms = [interaction([first, second]) for first in left for second in right]
        if operator == "*":
            terms = [*left, *right, *terms]
        # A variable that is written in two ways, as log(x) and log( x ), takes the first.
        spelling = {variable: variable for variable in _variables_of([*left, *right])}
        return [tuple(spelling[variable] for variable in term) for term in by_variables(terms).values()]

    def _nest(self, operator: str, left: list[Term], right: list[Term]) -> list[Term]:
        """Nest one side in the other: a product with the term that holds every variable of the outer side."""
        self._count_products(len(left) + len(right))
        if operator == "%in%":
            return self._multiply(":", left, [interaction(right)])
        nested = self._multiply(":", [interaction(left)], right)
        return list(by_variables([*left, *nested]).values())

    def _count_products(self, count: int) -> None:
        self._products += count
        if self._products > MAX_PRODUCTS:
            raise too_many_terms()


def _variables_of(terms: Iterable[Term]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(variable for term in terms for variable in term))


def interaction(terms: Iterable[Term]) -> Term:
    """The term that holds every variable of these terms."""
    variables = _variables_of(terms)
    if len(variables) > MAX_ORDER:
        raise ModelError(f"An interaction has over {MAX_ORDER} variables. Use fewer.")
    return variables


def by_variables(terms: Iterable[Term]) -> dict[frozenset[Node], Term]:
    """The distinct terms, keyed by their sets of variables. Of `a:b` and `b:a`, the first is kept."""
    distinct: dict[frozenset[Node], Term] = {}
    for term in terms:
        distinct.setdefault(frozenset(term), term)
    return distinct


def term_name(term: Term) -> str:
    """A term's name in output, such as `a:b`."""
    return ":".join(variable.name for variable in term)


def _not_a_term(node: Node) -> ModelError:
    text = shorten(node.text)
    if node.joins("|", "||"):
        advice = "A group term is added on its own, in brackets, as in y ~ x + (1|g)."
    elif node.kind == "string":
        advice = f"To name a column, use backticks: `{shorten(node.value)}`."
    elif node.kind in ("number", "boolean"):
        advice = (
            f"A 0 or 1 on its own sets the intercept; arithmetic goes in I(), as in I(2 * x). {BACKTICKS}"
        )
    else:
        advice = f"To compute it, write I({text})."
    return ModelError(f'"{text}" is not a term. {advice}')


def too_many_terms() -> ModelError:
    return ModelError(
        f"The formula expands to too many terms: the limits are {MAX_TERMS:,} terms, and "
        f"{MAX_PRODUCTS:,} products on the way. Lower the power, or write only the terms that you need."
    )
