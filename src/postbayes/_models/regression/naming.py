"""The names that users see for a regression's parameters."""

from itertools import combinations

from postbayes._data.formulas import FittedFormula, GroupTerm
from postbayes._models.compiled import Blocks
from postbayes._models.regression.families import FAMILIES


def coefficients(design: FittedFormula) -> list[str]:
    """`Intercept`, `log(dis)`, `soil[T.sand]`."""
    return ["Intercept"] * design.intercept + list(design.names)


def effects(term: GroupTerm) -> list[str]:
    """`Days|Subject`."""
    return [f"{name}|{term.factor}" for name in term.names]


def sds(term: GroupTerm) -> list[str]:
    """`sd(Days|Subject)`."""
    return [f"sd({name})" for name in effects(term)]


def correlations(term: GroupTerm) -> dict[str, tuple[int, int]]:
    """`cor(Intercept,Days|Subject)`, with its place in the matrix."""
    pairs = combinations(range(len(term.names)), 2) if term.correlated else ()
    return {f"cor({term.names[i]},{term.names[j]}|{term.factor})": (i, j) for i, j in pairs}


def by_name(design: FittedFormula, family: str, values: Blocks) -> Blocks:
    """Give the model's values, which may have leading axes, the user's names. Hidden values are left out."""
    named = {}
    if "coefficients" in values:
        outcomes = (slice(None),) * (FAMILIES[family].response == "category")
        for row, name in enumerate(coefficients(design)):
            named[name] = values["coefficients"][(..., row, *outcomes)]
    named |= {name: values[name] for name in FAMILIES[family].extras if name in values}
    present = [
        (f"group{index}", term) for index, term in enumerate(design.groups) if f"group{index}.sd" in values
    ]
    for key, term in present:
        named |= {name: values[f"{key}.sd"][..., column] for column, name in enumerate(sds(term))}
        named |= {name: values[f"{key}.cor"][..., i, j] for name, (i, j) in correlations(term).items()}
    for key, term in present:
        named |= {name: values[f"{key}.effects"][..., column] for column, name in enumerate(effects(term))}
    return named
