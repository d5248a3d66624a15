"""Which fits can go by partitions, and which tables should."""

import os
from typing import Any, cast

from postbayes._data.formulas import Formula
from postbayes._data.rows import Rows
from postbayes._data.tables.options import Options
from postbayes._data.tables.sources import Batches, is_dask
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.model import Capability, Model
from postbayes._models.regression.model import Regression
from postbayes._updates.base import Update
from postbayes._updates.partitions.rows import wanted_columns
from postbayes._updates.recipe import Recipe


def routed(model: Model, rows: Rows, update: Update, engine: str, record: Record) -> Any:
    """The data as partitions (a `Batches` or a Dask DataFrame), or None if the fit is to hold them in memory.

    Raises:
        ModelError: If they are a Dask DataFrame, and the fit cannot go by partitions.
    """
    data = rows.data
    if not (isinstance(data, str | os.PathLike | Batches) or is_dask(data)):
        return None
    obstacle = _obstacle(model, update, rows, engine)
    if obstacle and is_dask(data):
        raise ModelError(
            f"A Dask DataFrame is fitted where its partitions lie, and {obstacle}. If the columns used fit in "
            "memory, call .compute() on it first."
        )
    if isinstance(data, str | os.PathLike):
        if obstacle:
            return None
        data = Batches(os.fspath(data), Options.checked())
        formula = Formula(cast(Regression, model).formula)
        return data if data.keeping(wanted_columns(formula, rows)).is_large() else None
    if obstacle:
        record.note(f"The file was read whole. In batches it would be fitted by partitions, and {obstacle}.")
        return None
    return data


def _obstacle(model: Model, update: Update, rows: Rows, engine: str) -> str | None:
    """Why the fit cannot be made by passes alone, as a clause."""
    if Capability.PLAIN_FORMULA not in model._offers:
        return "that takes a formula or a Regression"
    if Formula(cast(Regression, model).formula).has_groups:
        return "that takes no group terms"
    if Recipe.of(update) is None:
        return (
            f"that cannot do {update!r}. It can do Bayes, Power, Gibbs and Robust, with a loss for each row, "
            "at a fixed rate or by the sandwich"
        )
    if "cluster" in rows.side:
        return "that takes no cluster, whose rows may lie in several partitions"
    if rows.factors:
        return "that takes no factors"
    if rows.side_arrays:
        return "that needs frequency to be a column's name"
    return None if engine in ("auto", "independence") else f'that cannot use the engine "{engine}"'
