"""A formula before it meets data: its response, and its right side multiplied out into terms.

Group terms are those of lme4. Fixed effects follow a bar, as in fixest.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Self

from postbayes._data.formulas.functions import CONSTANTS, FACTORS, names_read
from postbayes._data.formulas.response import Response, read_response
from postbayes._data.formulas.smooths import SMOOTH
from postbayes._data.formulas.syntax import BACKTICKS, Node, parse, shorten
from postbayes._data.formulas.terms import (
    MAX_TERMS,
    Group,
    Summand,
    Term,
    TermAlgebra,
    Terms,
    by_variables,
    contains_dot,
    flatten_sum,
    interaction,
    is_group_term,
    signed_parts,
    term_name,
    too_many_terms,
)
from postbayes._errors import DataError, ModelError, listing, suggestion

MAX_GROUP_TERMS = 100


Parts = tuple[tuple[str, str], ...]
"""Other parameters of the family, each with the text of its own formula."""


@dataclass(frozen=True)
class RightSide:
    """Everything to the right of the tilde.

    `absorbed` has the factors of the fixed effects, and `parts` the terms for other parameters of the family.
    `strata` has the variables inside `strata()`, each of whose combinations has a baseline hazard of its own.
    """

    fixed: Terms
    offsets: tuple[Node, ...]
    groups: tuple[Group, ...]
    absorbed: tuple[Term, ...] = ()
    parts: tuple[tuple[str, Terms], ...] = ()
    strata: Term = ()

    @property
    def sums(self) -> list[Terms]:
        """The sums of terms that each make a matrix: the fixed terms, each group term's effects, then the parts."""
        return [self.fixed, *(group.effects for group in self.groups), *(terms for _, terms in self.parts)]

    @property
    def grouping_variables(self) -> list[Node]:
        """The variables to the right of the bars, and those of the strata."""
        factors = [*(group.factor for group in self.groups), *self.absorbed, self.strata]
        return [variable for factor in factors for variable in factor]

    @property
    def lone_variables(self) -> list[Node]:
        """The variables that are a fixed term by themselves, and enter no other."""
        uses = Counter(variable for term in self.fixed.terms for variable in term)
        return [term[0] for term in self.fixed.terms if len(term) == 1 and uses[term[0]] == 1]


@dataclass(frozen=True)
class Expansion:
    """A formula multiplied out, with the names that it reads.

    Attributes:
        others: The columns that "." stands for.
        removed_names: The names that the right side mentions only to take them away.
        label_names: The names used only as labels: to the right of a bar, or in `factor()` and the like.
    """

    text: str
    parts: Parts
    others: tuple[str, ...]
    left: Response
    right: RightSide
    left_names: tuple[str, ...]
    right_names: tuple[str, ...]
    removed_names: tuple[str, ...]
    label_names: frozenset[str]
    has_dot: bool

    @property
    def open_ends(self) -> set[str]:
        """The names that serve only as the ends of intervals, and so may be missing or infinite."""
        ends = self.left.open_ends
        others = [node for node in self.left.expressions if node not in ends]
        return set(_distinct_names(ends)).difference(_distinct_names(others), self.right_names)

    def absorbing(self, names: Collection[str]) -> Self:
        """The formula with the `lone_variables` of these names taken from its fixed terms, and absorbed."""
        right = self.right
        moved = [(variable,) for variable in right.lone_variables if variable.name in names]
        fixed = replace(right.fixed, terms=tuple(term for term in right.fixed.terms if term not in moved))
        absorbed = tuple(dict.fromkeys([*right.absorbed, *moved]))
        return replace(self, right=replace(right, fixed=fixed, absorbed=absorbed))


class Formula:
    """A checked formula, such as `log(y) ~ x * g + (1|site)`. Making one evaluates nothing.

    Its `parts` are formulas for other parameters of the family, such as `{"sigma": "~ g"}`.

    Raises:
        ModelError: If the text is not a formula, or calls a function that is not listed.
    """

    def __init__(self, text: str, parts: Mapping[str, str] | None = None) -> None:
        if not isinstance(text, str):
            raise ModelError(f'A formula is text such as "y ~ x", not {type(text).__name__}.')
        self.text = text
        self.parts: Parts = tuple((parts or {}).items())
        self._without_dot = expand_formula(text, (), self.parts)

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"

    @property
    def left(self) -> Response:
        """The formula's left side."""
        return self._without_dot.left

    @property
    def has_groups(self) -> bool:
        """Whether the formula has a group term."""
        return bool(self._without_dot.right.groups)

    @property
    def has_fixed_effects(self) -> bool:
        """Whether the formula has factors after a bar."""
        return bool(self._without_dot.right.absorbed)

    @property
    def is_plain(self) -> bool:
        """Whether the rows' distribution depends on nothing but the linear predictor and any trials."""
        return not self.parts and (self.left.is_binomial or len(self.left.expressions) == 1)

    @property
    def has_smooths(self) -> bool:
        """Whether the formula has a term `s(x)`."""
        return any(variable.calls(SMOOTH) for variable in self._without_dot.right.fixed.variables)

    def refuse_smooths(self, asker: str) -> None:
        """Raise an error if the formula has a smooth, which this `asker` would not penalise."""
        if self.has_smooths:
            raise ModelError(
                f"{asker} takes no s(). Write x alone, or ns(x, 4) for a spline with no penalty."
            )

    def refuse_fixed_effects(self, asker: str) -> None:
        """Raise an error if the formula has fixed effects or strata, which this `asker` cannot take."""
        if self._without_dot.right.strata:
            raise ModelError(
                f'{asker} takes no strata(), which are for family "cox". Write the column as a predictor.'
            )
        if self.has_fixed_effects:
            raise ModelError(
                f"{asker} takes no fixed effects after a bar. Write them as predictors, as in y ~ x + factor(g)."
            )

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

    def needs(
        self, available: Sequence[str], *, exclude: Collection[str] = ()
    ) -> list[str | tuple[str, ...]]:
        """The `columns` that a complete row has. Of those in a tuple, which are an interval's ends, it needs one."""
        used, open_ends = self.columns(available, exclude=exclude), self._without_dot.open_ends
        needed: list[str | tuple[str, ...]] = [name for name in used if name not in open_ends]
        if self.left.value in self.left.open_ends:
            needed.append(tuple(name for name in _distinct_names(self.left.open_ends) if name in used))
        return needed

    def may_read_numbers(self, name: str) -> bool:
        """Whether the formula names this column as anything but labels."""
        written = self._without_dot
        return name in written.left_names + written.right_names and name not in written.label_names

    def to_keep(self, available: Sequence[str], *, exclude: Collection[str] = ()) -> list[str]:
        """The columns that a table must keep: those read, those that `- x` removes, and the excluded ones."""
        removed = [name for name in self._without_dot.removed_names if name in available]
        return list(dict.fromkeys([*self.columns(available, exclude=exclude), *removed, *exclude]))

    def expand(self, available: Sequence[str], *, exclude: Collection[str] = ()) -> Expansion:
        """Check that a table has the columns that the formula names, and fill in "." from the others."""
        written = self._without_dot
        columns = list(dict.fromkeys(map(str, available)))
        named = written.left_names + written.right_names + written.removed_names
        require_variables([name for name in named if name not in CONSTANTS], columns)
        if not written.has_dot:
            return written
        taken = {*written.left_names, *_distinct_names(written.right.grouping_variables), *exclude}
        others = tuple(name for name in columns if name not in taken)
        if not others:
            raise DataError('The "." in the formula stands for the other columns, but the table has none.')
        return expand_formula(self.text, others, self.parts)


def require_variables(needed: Iterable[str], available: Sequence[str]) -> None:
    """Refuse a table that lacks a column which a formula names."""
    known = set(available)
    absent = [name for name in dict.fromkeys(needed) if name not in known]
    if not absent:
        return
    name, *others = absent
    also = f" It also lacks {listing(others)}." if others else ""
    for column in available:
        # The parser has read a name such as dose-mg as several.
        if name in re.split(r"[^\w.]+", column):
            raise DataError(
                f'The table has no column "{name}". For "{column}", use backticks: `{column}`.{also}'
            )
    raise DataError(f'The table has no column "{shorten(name)}". {suggestion(name[:200], available)}{also}')


@lru_cache(maxsize=32)
def expand_formula(text: str, others: tuple[str, ...], parts: Parts = ()) -> Expansion:
    """Parse, expand and check a formula in which "." stands for the columns `others`."""
    left_tree, right_tree = parse(text)
    left = read_response(left_tree)
    if right_tree.joins("|") and not _lacks_brackets(right_tree):
        right = _with_fixed_effects(_expand_right_side(right_tree.parts[0], others), right_tree.parts[1])
    else:
        right = _expand_right_side(right_tree, others)
    _check_distinct_groups(right.groups)
    part_trees = {name: _parse_part(name, terms) for name, terms in parts}
    right = replace(
        right, parts=tuple((name, _expand_part(name, tree, others)) for name, tree in part_trees.items())
    )
    trees = [right_tree, *part_trees.values()]
    _check_smooths(right)

    predictors = [*right.fixed.variables, *(offset.parts[0] for offset in right.offsets)]
    predictors += [variable for terms in right.sums[1:] for variable in terms.variables]
    right_names = _distinct_names(predictors + right.grouping_variables)
    _check_response(left, right_names)
    left_names = _distinct_names(left.expressions)
    removed_names = set(_distinct_names(chain.from_iterable(map(_written_variables, trees)))) - set(
        right_names
    )
    return Expansion(
        text,
        parts,
        others,
        left,
        right,
        left_names=left_names,
        right_names=right_names,
        removed_names=tuple(sorted(removed_names)),
        label_names=_label_names(left.expressions + predictors, right.grouping_variables),
        has_dot=any(map(contains_dot, trees)),
    )


def _parse_part(name: str, text: str) -> Node:
    """Parse the formula of one of the family's parameters, which is written `~ x` or, with its name, `sigma ~ x`."""
    left, tilde, terms = text.partition("~")
    if not tilde or left.strip() not in ("", name):
        raise ModelError(f'parts: the formula for "{name}" is written as in "~ x", not "{shorten(text)}".')
    return parse(f"{name} ~ {terms}")[1]


def _expand_part(name: str, tree: Node, others: tuple[str, ...]) -> Terms:
    if tree.joins("|") or any(is_group_term(node) or node.calls("offset") for _, node in flatten_sum(tree)):
        raise ModelError(
            f'parts: the formula for "{name}" takes no group terms, fixed effects or offsets. Write them as '
            "predictors, as in ~ factor(g)."
        )
    if any(node.calls("strata") for _, node in flatten_sum(tree)):
        raise ModelError(f'parts: the formula for "{name}" takes no strata(). Write ~ factor(g).')
    expanded = _expand_right_side(tree, others).fixed
    if not (expanded.intercept or expanded.terms or contains_dot(tree)):
        raise ModelError(f'parts: the formula for "{name}" is empty. Write "~ 1" for a constant.')
    return expanded


def _check_response(left: Response, right_names: tuple[str, ...]) -> None:
    """Refuse a response that reads no column, or only columns that the right side reads too."""
    names = set(names_read(left.value))
    if not names:
        raise ModelError(f'The response "{shorten(left.name)}" names no column. {BACKTICKS}')
    if names <= set(right_names):
        raise ModelError(
            f"The response {listing(sorted(names))} is also on the right side of the formula, where it "
            "would explain itself. Remove it there."
        )


def _check_smooths(right: RightSide) -> None:
    """Refuse a smooth anywhere but among the fixed terms, and a product of two."""
    others = [
        *(variable for terms in right.sums[1:] for variable in terms.variables),
        *right.grouping_variables,
    ]
    for variable in others:
        if variable.calls(SMOOTH):
            raise ModelError(
                f'"{shorten(variable.text)}" can stand only among the main terms, not in a group term, in parts or '
                "after a bar. There, write ns(x, 3). For a smooth in each level of a factor, write s(x, by=g)."
            )
    for term in right.fixed.terms:
        if sum(variable.calls(SMOOTH) for variable in term) > 1:
            raise ModelError(f'"{shorten(term_name(term))}" multiplies two smooths. Join them with "+".')


def _check_distinct_groups(groups: Sequence[Group]) -> None:
    """Refuse group terms that let the same term vary over the same factor twice."""
    seen = set()
    for group in groups:
        intercept: list[Term] = [()] if group.effects.intercept else []
        for term in [*intercept, *group.effects.terms]:
            # A column called "a:b" and the interaction a:b differ, but their parameters would not.
            keys = {(frozenset(term), frozenset(group.factor)), (frozenset(term), group.factor_name)}
            if keys & seen:
                raise ModelError(
                    f'Two group terms let "{term_name(term) or "Intercept"}" vary by "{group.factor_name}". '
                    "Keep one: (x|g) already has an intercept, and (0 + x|g) leaves it out."
                )
            seen |= keys


def _distinct_names(expressions: Iterable[Node]) -> tuple[str, ...]:
    """The names that these expressions read, each once."""
    names = [name for expression in dict.fromkeys(expressions) for name in names_read(expression)]
    return tuple(dict.fromkeys(names))


def _label_names(expressions: list[Node], grouping_variables: list[Node]) -> frozenset[str]:
    """The names whose every use is as a grouping variable, or as an argument of `factor()` and the like."""
    label_uses = list(dict.fromkeys(grouping_variables))
    all_uses = [node for root in [*dict.fromkeys(expressions), *label_uses] for node in root.walk()]
    for node in all_uses:
        if node.calls("interaction", *FACTORS):
            label_uses += node.parts
    all_counts = Counter(node.value for node in all_uses if node.kind == "name")
    label_counts = Counter(node.value for node in label_uses if node.kind == "name")
    return frozenset(name for name, count in label_counts.items() if count == all_counts[name])


def _written_variables(node: Node) -> list[Node]:
    """The variables written on a right side, even those that it removes again."""
    if node.calls("offset") or node.calls("strata"):
        return []
    if node.kind in ("name", "call"):
        return [node]
    return [variable for part in node.parts for variable in _written_variables(part)]


def _expand_right_side(right: Node, others: tuple[str, ...]) -> RightSide:
    """Lift the offsets, strata and group terms out of a right side, and multiply out the rest."""
    algebra = TermAlgebra(others, has_dot=contains_dot(right))
    fixed, offsets, groups = [], [], []
    strata: list[Node] = []
    for is_added, node in flatten_sum(right):
        if node.calls("offset"):
            if node.labels != ("",) or not is_added:
                raise ModelError(f'In "{shorten(node.text)}": offset() takes one argument, and is added.')
            if node in offsets:
                raise ModelError(f'The formula has "{shorten(node.text)}" twice. Remove one.')
            offsets.append(node)
        elif is_added and node.calls("strata"):
            if not node.parts or any(node.labels):
                raise ModelError(
                    f'In "{shorten(node.text)}": write strata(g), or strata(a, b) for combinations.'
                )
            strata += [part.bare() for part in node.parts]
        elif is_added and is_group_term(node):
            groups += algebra.expand_group_term(node.bare())
            if len(groups) > MAX_GROUP_TERMS:
                raise ModelError(f"The formula has over {MAX_GROUP_TERMS} group terms. Use fewer.")
            if sum(len(group.effects.terms) for group in groups) > MAX_TERMS:
                raise too_many_terms()
        else:
            fixed.append(Summand(is_added, node))
    return RightSide(
        algebra.expand_sum(fixed), tuple(offsets), tuple(groups), strata=interaction([tuple(strata)])
    )


def _lacks_brackets(bar: Node) -> bool:
    """Whether a bar outside brackets reads as `x + 1|g`, which was surely meant for a group term."""
    _, *later = signed_parts(bar.parts[0])
    return bool(later) and later[-1][0] == "+" and later[-1][1].text == "1"


def _with_fixed_effects(right: RightSide, factors: Node) -> RightSide:
    """Add the factors after a bar. Their effects span a constant, so the terms are coded as beside an intercept."""
    summands = list(flatten_sum(factors))
    if right.groups or any(is_group_term(node) for _, node in summands):
        raise ModelError(
            "Group terms such as (1|g) do not go with fixed effects after a bar. Absorb the group too, or name it as "
            "cluster, or write the fixed effects as predictors: y ~ x + factor(a) + (1|g)."
        )
    absorbed = [_combined_factor(node, is_added) for is_added, node in summands]
    return replace(
        right, fixed=replace(right.fixed, intercept=True), absorbed=tuple(by_variables(absorbed).values())
    )


def _combined_factor(node: Node, is_added: bool = True) -> Term:
    """The variables of one absorbed factor, such as `a`, `a^b` or `a:b`."""
    node = node.bare()
    if is_added and node.joins("^", ":"):
        return interaction(map(_combined_factor, node.parts))
    if is_added and node.kind in ("name", "call") and not node.calls("offset"):
        return (node,)
    raise ModelError(
        f'"{shorten(node.text)}" cannot be absorbed. After the bar come factors joined by "+", such as a + b, with a^b '
        "for the combinations of two. Everything else goes before the bar."
    )
