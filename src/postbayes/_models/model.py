"""The interface of every kind of model: read the user's data, bind them, join more, and say what to save.

Several subclasses are public, so the methods have a leading underscore although other packages call them.
"""

import abc
import enum
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from postbayes._data.design_limits import DesignLimit
from postbayes._data.formulas import Formula
from postbayes._data.partitions.rows import PartitionedRows
from postbayes._data.rows import Rows, TableOrArrays
from postbayes._data.tables.sources import with_spare_columns
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import Anchors, Problem


class Capability(enum.Flag):
    """What a kind of model offers to an update, whatever its data."""

    PARAMETERS = enum.auto()
    """A prior on a finite vector of parameters."""

    IDENTIFIED = enum.auto()
    """A posterior with few modes, which a network's is not."""

    LIKELIHOOD = enum.auto()
    """A normalised density for each row."""

    UNNORMALISED_DENSITY = enum.auto()
    SIMULATIONS = enum.auto()

    EXACT_CONDITIONING = enum.auto()
    """Ordinary, tempered and robust posteriors in closed form."""

    BARE_ROWS = enum.auto()
    """Rows that come with no model at all."""

    PLAIN_FORMULA = enum.auto()
    """A formula that can be read without its family and priors."""


class Model(abc.ABC):
    """A model as the user states it, before it meets any data.

    A public subclass keeps its constructor's arguments as attributes of the same names. If they are plain data or
    NumPyro distributions, a saved fit holds them; otherwise `load` takes the model again.
    """

    _tag: ClassVar[str]
    """The name of this kind in a saved file, which must never change."""

    _called: ClassVar[str]
    """What a message calls it."""

    _offers: ClassVar[Capability]

    _design_limit: ClassVar[DesignLimit | None] = None
    """The sampling designs that it takes under any update; None if it takes them all."""

    _has_formula: ClassVar[bool] = False
    """Whether a formula picks its columns from a table."""

    _holds_data: ClassVar[bool] = False
    """Whether it comes with data of its own."""

    _settings_key: ClassVar[str | None] = "settings"
    """Where a file keeps its constructor's arguments. None for a model that is nothing but the user's code."""

    @classmethod
    def _refusal(cls, asker: str) -> str:
        """Why this kind of model cannot serve an update or a loss that needs more than it offers."""
        return f"{asker} does not apply to {cls._called}."

    # Reading.

    def _read(self, rows: Rows) -> Rows:
        """The rows that the model reads, out of reach of later changes to the user's objects and files."""
        return rows.with_private_copy(self._copy_data(rows))

    def _obstacle_to_partitions(self) -> str | None:
        """Why a fit by partitions cannot take this model, as a clause about that fit."""
        return "that takes a formula or a Regression"

    def _read_in_partitions(self, rows: Rows, run: Run, cleanup: ExitStack) -> Rows:
        """Read a file or a Dask DataFrame as `_read` does, but leave a large one in partitions."""
        return self._read(rows)

    @abc.abstractmethod
    def _copy_data(self, rows: Rows) -> TableOrArrays:
        """A copy of the user's data, with their side columns, in a form that a file can hold."""

    def _used_columns(self, rows: Rows) -> list[str]:
        """The columns of a table that the model reads."""
        return [name for name in rows.data if name not in rows.reserved]

    def _needed_columns(self, rows: Rows) -> list[str | tuple[str, ...]]:
        """Those in which a missing value matters, as `Rows.usable` takes them."""
        return list(self._used_columns(rows))

    # Binding.

    def _bind(self, rows: Rows, record: Record, anchors: Anchors | None = None) -> Problem:
        """Bind the model to rows that it has read.

        With the `anchors` of an earlier problem, it keeps that one's default priors, unit and coordinates.
        """
        problem = self._problem(rows, record, anchors)
        return problem.with_origin(bind_with_more=partial(self._bind_with_more, rows))

    def _bind_absorbing(self, rows: Rows, record: Record, *, by_likelihood: bool) -> Problem:
        """Bind the model for an update that would rather have factors of many levels absorbed, if the model can."""
        return self._bind(rows, record)

    @abc.abstractmethod
    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        """Check the model against the rows, and make their problem."""

    def _bind_columns(self, rows: Rows, record: Record, asker: str) -> Problem:
        """A problem with the rows alone, for an `asker` that is a model of its own.

        Only a model that offers `BARE_ROWS` or `PLAIN_FORMULA` has one.
        """
        raise NotImplementedError

    def _bind_partitions(self, rows: PartitionedRows, run: Run) -> Problem:
        """Bind the model to rows that lie in partitions. Only a model with no `_obstacle_to_partitions` can."""
        raise NotImplementedError

    # Adding rows.

    def _join(self, rows: Rows, more: Rows, problem: Problem) -> Rows:
        """The rows that `problem` was bound to, followed by more that the model has not read yet."""
        lengths = {len(y) for y in problem.y if y.ndim} or {len(problem.index)}
        return rows.followed_by(replace(more, data=self._copy_more_data(more.data, rows, problem)), lengths)

    def _copy_more_data(self, data: Any, rows: Rows, problem: Problem) -> TableOrArrays:
        """A copy of data that are to follow these rows."""
        return self._copy_data(replace(rows, data=data))

    def _anchors_for_more_rows(self, anchors: Anchors | None) -> Anchors | None:
        """Those of a problem's anchors that still hold once it has more rows."""
        return anchors

    def _bind_with_more(self, rows: Rows, problem: Problem, more: Any) -> Problem:
        """Carry out `Problem.with_more_rows`, for a problem that was bound to these rows."""
        if rows.is_table:
            used = self._used_columns(rows)
            data = rows.usable(self._needed_columns(rows), Record())[0].loc[:, used].reset_index(drop=True)
        else:
            given = self._copy_more_data(more, rows, problem)
            data = {
                name: value for name, value in rows.data.items() if name in given or name not in rows.reserved
            }
        joined = self._join(Rows(data, factors=rows.factors), Rows(more), problem)
        return self._bind(self._read(joined), Record(), problem.origin.anchors)

    # Saving.

    def _stored(self, forecaster: Forecaster | None) -> dict[str, Any]:
        """The entries of a file's record of the model from which `_restore_forecaster` works."""
        return {"state": {} if forecaster is None else forecaster.stored()}

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster | None:
        """A loaded fit's forecaster. `model` is None if the file lacks it and `load` was not given it."""
        return None

    def _check_is_saved_model(self, stored: Mapping[str, Any]) -> None:
        """Refuse a model that `load` was given, if the file's record shows that it is not the fitted one."""
        return


class FormulaModel(Model):
    """A model whose formula picks its columns from a table."""

    formula: str
    _has_formula: ClassVar[bool] = True
    _absorbs: ClassVar[bool] = False
    """Whether its formula may have fixed effects and smooths."""

    @property
    def _parsed(self) -> Formula:
        return Formula(self.formula)

    def _read(self, rows: Rows) -> Rows:
        formula = self._parsed
        if not self._absorbs:
            formula.refuse_fixed_effects(f"A {type(self).__name__}")
            formula.refuse_smooths(f"A {type(self).__name__}")
        wanted, codes = partial(rows.columns_for, formula), rows.codes_for(formula)
        table, spare = with_spare_columns(rows.data, columns=wanted, codes=codes)
        return replace(rows.with_private_copy(table), spare=spare or rows.spare or {})

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        return self._read(rows).data

    def _used_columns(self, rows: Rows) -> list[str]:
        return self._parsed.columns(list(rows.data), exclude=rows.reserved)

    def _needed_columns(self, rows: Rows) -> list[str | tuple[str, ...]]:
        return self._parsed.needs(list(rows.data), exclude=rows.reserved)

    def _join(self, rows: Rows, more: Rows, problem: Problem) -> Rows:
        assert problem.regression is not None
        labels = rows.known_labels() | problem.regression.design.labels(response=True)
        table, spare = with_spare_columns(more.data, columns=list(rows.data), labels=labels)
        return rows.followed_by(replace(more, data=table, spare=spare), lengths=())
