"""The base of the model classes that know how to bind and store themselves."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from postbayes._engines.runtime.record import Record
from postbayes._models.problem import Predictor, Problem, RowOptions


class Specification(abc.ABC):
    """A model as the user states it, before it meets any data.

    A subclass keeps its constructor's arguments as attributes of the same names. If they are plain data or
    NumPyro distributions, a saved fit holds them; otherwise `load` takes the model again. The class's public
    name is its kind in the file.
    """

    _has_formula: ClassVar[bool] = False
    """Whether its data are a table."""

    _fitted_by: ClassVar[str | None] = None
    """For a model that is never bound, the package whose `fit(update, model, data, options, run)` fits it."""

    @abc.abstractmethod
    def _private_data(self, data: Any, options: RowOptions) -> Any:
        """A copy of the data that the model reads, which a file can hold and `_bind` takes."""

    @abc.abstractmethod
    def _bind(
        self, data: Any, options: RowOptions, record: Record, anchors: Mapping[str, Any] | None
    ) -> Problem:
        """Check the model and the data, and join them. `anchors` are those of an earlier problem."""

    def _stored(self, predictor: Predictor | None) -> dict[str, Any]:
        """The plain data from which `_predictor` makes this predictor again."""
        return {}

    @classmethod
    def _predictor(cls, stored: Mapping[str, Any], model: Self | None) -> Predictor | None:
        """A loaded fit's predictor. `model` is None if the file lacks it and `load` was not given it."""
        return None
