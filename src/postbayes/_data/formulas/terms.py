"""Expand the right side of a formula into terms: `a * b` into `a`, `b` and `a:b`.

Intercepts, offsets and group terms are lifted out here, and formulaic multiplies out the rest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from postbayes._data.formulas import limits
from postbayes._data.formulas.functions import literal
from postbayes._data.formulas.syntax import BACKTICKS, Node, column, shorten
from postbayes._errors import ModelError

Term = tuple[Node, ...]
"""The variables that are multiplied together, in the order written."""


@dataclass(frozen=True)
class Terms:
    """A sum of terms in R's order: main effects first, then pairs, and so on."""

    intercept: bool
    terms: tuple[Term, ...]

    @property
    def variables(self) -> list[Node]:
        """Each variable once."""
        return list(dict.fromkeys(variable for term in self.terms for variable in term))


@dataclass(frozen=True)
class Group:
    """The term `(effects | factor)`."""

    effects: Terms
    factor: Term
    correlated: bool


@dataclass(frozen=True)
class RightSide:
    """Everything to the right of the tilde."""

    fixed: Terms
    offsets: tuple[Node, ...]
    groups: tuple[Group, ...]


def expand(right: Node, others: tuple[str, ...]) -> RightSide:
    """Expand a right side in which "." stands for the columns `others`."""
    algebra = _Algebra(others, has_dot=has_dot(right))
    fixed, offsets, groups = [], [], []
    for added, node in _summands(right):
        if node.calls("offset"):
            if node.labels != ("",) or not added:
                raise ModelError(f'In "{shorten(node.text)}": offset() takes one argument, and is added.')
            if node in offsets:
                raise ModelError(f'The formula has "{shorten(node.text)}" twice. Remove one.')
            offsets.append(node)
        elif added and _is_group(node):
            groups += algebra.groups(node.bare())
            if len(groups) > limits.GROUP_TERMS:
                raise ModelError(f"The formula has over {limits.GROUP_TERMS} group terms. Use fewer.")
            if sum(len(group.effects.terms) for group in groups) > limits.TERMS:
                raise _too_many()
        else:
            fixed.append((added, node))
    return RightSide(algebra.total(fixed), tuple(offsets), tuple(groups))


def has_dot(node: Node) -> bool:
    """Whether "." appears in it."""
    return any(part.kind == "dot" for part in node.walk())


def _is_group(node: Node) -> bool:
    return node.kind == "brackets" and node.bare().joins("|", "||")


def _summands(node: Node, added: bool = True) -> Iterator[tuple[bool, Node]]:
    """The parts of a sum, each with whether it is added or taken away."""
    if node.joins("+", "-"):
        for sign, part in zip(("+", *node.labels), node.parts, strict=True):
            yield from _summands(part, added == (sign == "+"))
    elif node.kind == "unary" and node.value != "!":
        yield from _summands(node.parts[0], added == (node.value == "+"))
    elif added and node.kind == "brackets" and not _is_group(node) and not _takes_away(node.bare()):
        yield from _summands(node.bare())
    else:
        yield added, node


def _takes_away(node: Node) -> bool:
    """Whether a sum may remove terms, so that the brackets round it matter."""
    parts = zip(("+", *node.labels), node.parts, strict=True) if node.joins("+", "-") else [("+", node)]
    return any(
        (sign == "-" or part.kind == "unary") and literal(part) is NotImplemented for sign, part in parts
    )


def _unique(terms: Iterable[Term]) -> dict[frozenset[Node], Term]:
    found: dict[frozenset[Node], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    return found


def _too_many() -> ModelError:
    return ModelError(
        f"The formula expands to too many terms: the limits are {limits.TERMS:,} terms, and "
        f"{limits.PRODUCTS:,} products on the way. Lower the power, or write only the terms that you need."
    )


@cache
def _formulaic_operators() -> dict[str, Any]:
    # formulaic takes a third of a second to import, which a plain sum of terms never pays.
    from formulaic.parser import DefaultOperatorResolver

    return {each.symbol: each for each in DefaultOperatorResolver().operators if each.arity == 2}


class _Algebra:
    """The operators on lists of terms, with a count of the work that they have done."""

    def __init__(self, others: tuple[str, ...], *, has_dot: bool) -> None:
        self.others = [(column(name),) for name in others]
        self.has_dot = has_dot
        self.work = 0

    def total(self, summands: Iterable[tuple[bool, Node]]) -> Terms:
        """Add up a whole side, where 0 and 1 decide the intercept."""
        intercept, rest = True, []
        for added, node in summands:
            if node.bare().kind == "number" and node.bare().value in (0, 1):
                intercept = added == bool(node.bare().value)
            else:
                rest.append((added, node))
        return Terms(intercept, tuple(sorted(self._add(rest), key=len)))

    def groups(self, bar: Node) -> list[Group]:
        """One group for each grouping factor in `effects | factors`."""
        where = f'In "({shorten(bar.text)})"'
        if bar.labels[1:] or has_dot(bar):
            raise ModelError(f'{where}: a group term has one bar and no ".", as in (1 + x | g).')
        effects = self.total(_summands(bar.parts[0]))
        factors = self._terms(bar.parts[1])
        if not (factors and (effects.intercept or effects.terms)):
            raise ModelError(f"{where}: the group term is empty. Write (1|g) for an intercept by group.")
        return [Group(effects, factor, bar.labels == ("|",)) for factor in factors]

    def _add(self, summands: Iterable[tuple[bool, Node]]) -> list[Term]:
        total: dict[frozenset[Node], Term] = {}
        for added, node in summands:
            terms = _unique(self._terms(node))
            if added:
                total.update({key: term for key, term in terms.items() if key not in total})
            elif not [total.pop(key) for key in terms if key in total] and not self._may_be_absent(node):
                raise ModelError(
                    f'The formula removes "{shorten(node.text)}", which is not among the terms before it. '
                    f"To subtract numbers, write I(a - b). {BACKTICKS}"
                )
            if len(total) > limits.TERMS:
                raise _too_many()
        return list(total.values())

    def _may_be_absent(self, removed: Node) -> bool:
        """Whether it could be a column that "." has left out, or "." is not filled in yet."""
        return self.has_dot and not (self.others and any(part.kind == "call" for part in removed.walk()))

    def _terms(self, node: Node) -> list[Term]:
        node = node.bare()
        if node.kind in ("name", "call"):
            return [(node,)]
        if node.kind == "dot":
            self._spend(len(self.others))
            return self.others
        if node.joins("+", "-"):
            return self._add(_summands(node))
        if node.joins("^"):
            return self._power(node)
        if node.joins("*", "/", ":", "%in%"):
            terms = self._terms(node.parts[0])
            if len(terms) == 1 and node.parts[0] == node.parts[1] and not has_dot(node):
                raise ModelError(
                    f'"{shorten(node.text)}" crosses a term with itself. For a square, write I(x^2).'
                )
            for operator, part in zip(node.labels, node.parts[1:], strict=True):
                terms = self._multiply(operator, terms, self._terms(part))
            return terms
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
        raise ModelError(f'"{text}" is not a term. {advice}')

    def _power(self, node: Node) -> list[Term]:
        base, exponent = self._terms(node.parts[0]), node.parts[1].bare()
        whole = exponent.kind == "number" and exponent.value >= 1 and exponent.value.is_integer()
        if not whole or (len(base) == 1 and not has_dot(node)):
            raise ModelError(
                f'In a formula, "{shorten(node.text)}" is not a power: (a + b)^2 means a, b and their '
                f"interaction. For the power, write I({shorten(node.text)})."
            )
        total, newest = _unique(base), base
        for _ in range(min(int(exponent.value), len(base)) - 1):
            products = _unique(self._multiply(":", newest, base))
            newest = [term for key, term in products.items() if key not in total]
            total.update(_unique(newest))
        return list(total.values())

    def _multiply(self, operator: str, left: list[Term], right: list[Term]) -> list[Term]:
        if not (left and right):
            return [*left, *right] if operator in ("*", "/") else []
        self._spend(len(left) + len(right) if operator in ("/", "%in%") else len(left) * len(right))
        if operator in ("/", "%in%"):
            # Nesting is a product with one term that holds every variable of the outer side.
            outer = left if operator == "/" else right
            joined = [self._checked(tuple(dict.fromkeys(variable for term in outer for variable in term)))]
            if operator == "%in%":
                return self._multiply(":", left, joined)
            return list(_unique([*left, *self._multiply(":", joined, right)]).values())
        from formulaic.parser import types

        variables = list(dict.fromkeys(variable for term in (*left, *right) for variable in term))
        aliases = {variable: types.Factor(str(index)) for index, variable in enumerate(variables)}
        sides = [
            types.OrderedSet(types.Term(aliases[variable] for variable in term) for term in side)
            for side in (left, right)
        ]
        product = _formulaic_operators()[operator].to_terms(*sides)
        return [self._checked(tuple(variables[int(each.expr)] for each in term.factors)) for term in product]

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > limits.PRODUCTS:
            raise _too_many()

    def _checked(self, term: Term) -> Term:
        if len(term) > limits.ORDER:
            raise ModelError(f"An interaction has over {limits.ORDER} variables. Use fewer.")
        return term
