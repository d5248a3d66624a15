"""Join more rows to a model's data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import Formula
from postbayes._data.tables import as_table
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, listing, suggestion
from postbayes._models.binding import bind
from postbayes._models.numpyro_model import arrays
from postbayes._models.problem import Problem, RowOptions
from postbayes._models.rows import usable_rows


def with_rows(problem: Problem, more: Any) -> Problem:
    """The model bound to its rows and then these, in the same coordinates and with the same priors.

    It has no frequencies or clusters. Within each site, the added rows come last.
    """
    assert problem.bound_from is not None
    model, data, options = problem.bound_from
    if isinstance(data, pd.DataFrame):
        used = Formula(model.formula).columns(list(data), exclude=options.reserved)
        kept = usable_rows(data, used, options, Record())[0]
        data = pd.concat([kept.loc[:, used], as_table(more, columns=used)], ignore_index=True)
    else:
        more = arrays(more)
        data = {name: each for name, each in data.items() if name in more or name not in options.reserved}
        data = joined_arrays(data, more, problem)
    return bind(model, data, RowOptions(factors=options.factors), Record(), anchors=problem.anchors)


def joined_tables(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Rows keep their labels, unless both tables merely count from 0."""
    is_counted = all(each.index.equals(pd.RangeIndex(len(each))) for each in (old, new))
    return pd.concat([old, new], ignore_index=is_counted)


def joined_arrays(old: Mapping[str, Any], more: Any, problem: Problem) -> dict[str, Any]:
    """Join the arrays that are as long as the observations. The other entries must stay as they are."""
    lengths = {len(y) for y in problem.y if y.ndim} or {len(problem.index)}
    joined, new = dict(old), arrays(more)
    by_row = [name for name, each in old.items() if np.ndim(each) and len(each) in lengths]
    if not set(new) & set(by_row):
        raise DataError(
            f"The added rows need new values of the arrays that have one for each row: {listing(by_row)}."
        )
    for name, value in new.items():
        if name not in old:
            raise DataError(f'The fitted data have no "{name}". {suggestion(name, old)}')
        if name in by_row and np.ndim(value) and np.shape(value)[1:] == np.shape(old[name])[1:]:
            joined[name] = np.concatenate([old[name], value])
        elif isinstance(value, int) and isinstance(old[name], int):
            # A size, such as the number of groups, which holds for all the rows together.
            joined[name] = value
        elif name in by_row or not np.array_equal(value, old[name]):
            raise DataError(
                f'"{name}" cannot be joined to the fitted one, of shape {np.shape(old[name])}. Pass only arrays '
                "with a value for each new row, and any sizes that change, counted over all the rows."
            )
    return joined
