"""A formula that has been parsed and checked, but has met no data."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from postbayes._data.formulas import functions, groups, syntax, terms
from postbayes._data.formulas.syntax import Node, shorten
from postbayes._errors import DataError, ModelError, listing, suggestion


@dataclass(frozen=True)
class Response:
    """The left side. A binomial one has `failures` or `trials`."""

    name: str
    value: Node
    failures: Node | None = None
    trials: Node | None = None

    @property
    def parts(self) -> list[Node]:
        """The expressions that it reads."""
        return [part for part in (self.value, self.failures, self.trials) if part is not None]


@dataclass(frozen=True)
class Expansion:
    """A formula with its "." filled in by `others`, and the names that it reads.

    Attributes:
        removed_names: Those that the right side mentions only to take them away.
        label_names: Those used only as labels: to the right of a bar, or in `factor()` and the like.
    """

    text: str
    others: tuple[str, ...]
    left: Response
    right: terms.RightSide
    left_names: tuple[str, ...]
    right_names: tuple[str, ...]
    removed_names: tuple[str, ...]
    label_names: frozenset[str]
    has_dot: bool


class Formula:
    """A checked formula, such as `log(y) ~ x * g + (1|site)`. Making one evaluates nothing.

    Raises:
        ModelError: If the text is not a formula, or calls a function that is not listed.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ModelError(f'A formula is text such as "y ~ x", not {type(text).__name__}.')
        self.text = text
        self._without_dot = expand(text, ())

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"

    @property
    def left(self) -> Response:
        """Its left side."""
        return self._without_dot.left

    @property
    def has_groups(self) -> bool:
        """Whether it has a group term."""
        return bool(self._without_dot.right.groups)

    def columns(self, available: Sequence[str], *, exclude: Collection[str] = ()) -> list[str]:
        """The columns that the formula reads, the response's first.

        Args:
            available: The table's columns.
            exclude: Columns that "." leaves out.

        Raises:
            DataError: If the formula names a column that is not available.
        """
        expansion = self.expand(available, exclude=exclude)
        known = set(map(str, available))
        return [name for name in dict.fromkeys(expansion.left_names + expansion.right_names) if name in known]

    def to_keep(self, available: Sequence[str], *, exclude: Collection[str] = ()) -> list[str]:
        """The columns that a table must keep: those read, those that `- x` removes, and the excluded ones."""
        removed = [name for name in self._without_dot.removed_names if name in available]
        return list(dict.fromkeys([*self.columns(available, exclude=exclude), *removed, *exclude]))

    def expand(self, available: Sequence[str], *, exclude: Collection[str] = ()) -> Expansion:
        """Fill in "." from a table's columns, having checked that those named are among them."""
        plain = self._without_dot
        names = list(dict.fromkeys(map(str, available)))
        named = plain.left_names + plain.right_names + plain.removed_names
        require([name for name in named if name not in functions.CONSTANTS], names)
        if not plain.has_dot:
            return plain
        grouping = _names(variable for group in plain.right.groups for variable in group.factor)
        taken = {*plain.left_names, *grouping, *exclude}
        others = tuple(name for name in names if name not in taken)
        if not others:
            raise DataError('The "." in the formula stands for the other columns, but the table has none.')
        return expand(self.text, others)


def require(needed: Iterable[str], available: Sequence[str]) -> None:
    """Refuse a table that lacks a column."""
    known = set(available)
    absent = [name for name in dict.fromkeys(needed) if name not in known]
    if not absent:
        return
    name = absent[0]
    rest = f" It also lacks {listing(absent[1:])}." if absent[1:] else ""
    for each in available:
        # The parser has read a name such as dose-mg as several.
        if name in re.split(r"[^\w.]+", each):
            raise DataError(f'The table has no column "{name}". For "{each}", use backticks: `{each}`.{rest}')
    raise DataError(f'The table has no column "{shorten(name)}". {suggestion(name[:200], available)}{rest}')


@lru_cache(maxsize=32)
def expand(text: str, others: tuple[str, ...]) -> Expansion:
    """Parse, expand and check a formula in which "." stands for the columns `others`."""
    left_tree, right_tree = syntax.parse(text)
    left, right = _response(left_tree), terms.expand(right_tree, others)
    groups.check_distinct(right.groups)
    predictors = [*right.fixed.variables, *(offset.parts[0] for offset in right.offsets)]
    predictors += [variable for group in right.groups for variable in group.effects.variables]
    grouping = [variable for group in right.groups for variable in group.factor]
    right_names = _names(predictors + grouping)
    outcome = set(_names([left.value]))
    if not outcome:
        raise ModelError(f'The response "{shorten(left.name)}" names no column. {syntax.BACKTICKS}')
    if outcome <= set(right_names):
        raise ModelError(
            f"The response {listing(sorted(outcome))} is also on the right side of the formula, where it "
            "would explain itself. Remove it there."
        )
    return Expansion(
        text,
        others,
        left,
        right,
        left_names=_names(left.parts),
        right_names=right_names,
        removed_names=tuple(sorted(set(_names(_mentioned(right_tree))) - set(right_names))),
        label_names=_label_names(left.parts + predictors, grouping),
        has_dot=terms.has_dot(right_tree),
    )


def _label_names(expressions: list[Node], grouping: list[Node]) -> frozenset[str]:
    roots = [*dict.fromkeys(expressions), *dict.fromkeys(grouping)]
    nodes = [node for root in roots for node in root.walk()]
    labels = list(dict.fromkeys(grouping))
    for node in nodes:
        if node.calls("interaction", *functions.FACTORS):
            labels += node.parts
    uses, as_labels = (
        Counter(each.value for each in found if each.kind == "name") for found in (nodes, labels)
    )
    return frozenset(name for name, count in as_labels.items() if count == uses[name])


def _names(expressions: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in dict.fromkeys(expressions) for name in functions.check(each)))


def _mentioned(node: Node) -> list[Node]:
    """The variables written on a right side, even those that it removes again."""
    if node.kind in ("name", "call") and not node.calls("offset"):
        return [node]
    return [variable for part in node.parts for variable in _mentioned(part)] if node.kind != "call" else []


def _response(left: Node) -> Response:
    if left.calls("cbind"):
        if len(left.parts) != 2:
            raise ModelError(f'In "{shorten(left.text)}": write cbind(successes, failures).')
        return Response(left.text, left.parts[0], failures=left.parts[1])
    if left.joins("|", "||"):
        successes, *rest = left.parts
        if left.labels != ("|",) or not rest[0].calls("trials") or rest[0].labels != ("",):
            raise ModelError(
                f'In "{shorten(left.text)}": a bar on the left side is for successes | trials(n). '
                'For "or", write I(a | b).'
            )
        return Response(left.text, successes, trials=rest[0].parts[0])
    if left.joins("+") and all(part.kind == "name" for part in left.parts):
        raise ModelError(f"A formula has one response. For the sum, write I({shorten(left.text)}).")
    return Response(left.name, left)
