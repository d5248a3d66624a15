"""Turn whatever the user calls a model into a `Model`."""

import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from postbayes._data.rows import Rows, TableOrArrays
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.bare import NoModel
from postbayes._models.model import Model
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import Anchors, Problem
from postbayes._models.programs.numpyro_model import NumPyroModel
from postbayes._models.programs.program import ProgramModel
from postbayes._models.regression.model import Regression


def as_model(model: Any) -> Model:
    """The model behind a formula, a NumPyro function, a PyMC model or None. A `Model` is returned as it is."""
    if isinstance(model, Model):
        return model
    if model is None:
        return NoModel()
    if isinstance(model, str):
        return Regression(model)
    pymc = sys.modules.get("pymc")  # Whoever holds a PyMC model has imported it already.
    if isinstance(model, getattr(pymc, "Model", ())):
        return PyMCModel(model)
    if callable(model) and not isinstance(model, type):
        return NumPyroModel(model)
    raise ModelError(
        'The model must be a formula such as "y ~ x", a model object such as Regression(...), a NumPyro '
        f"model function or a PyMC model, not {type(model).__name__}. The order is fit(model, data, update)."
    )


def bind(model: Any, rows: Rows, record: Record, anchors: Anchors | None = None) -> Problem:
    """Read and bind in one step, for a caller that needs only the problem."""
    wrapped = as_model(model)
    return wrapped._bind(wrapped._read(rows), record, anchors)


@dataclass(frozen=True, eq=False)
class PyMCModel(ProgramModel):
    """A PyMC model. Its work is done in `programs.pymc_model`, which is slow to import and needs PyMC."""

    model: Any

    _tag: ClassVar[str] = "pymc"
    _called: ClassVar[str] = "a PyMC model"
    _holds_data: ClassVar[bool] = True

    def _copy_data(self, rows: Rows) -> TableOrArrays:
        from postbayes._models.programs import pymc_model

        return pymc_model.copy_data(self.model, rows)

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        from postbayes._models.programs import pymc_model

        return pymc_model.bind(self.model, rows, record)

    def _forecaster(self, sites: tuple[str, ...], rows: Rows) -> Forecaster:
        from postbayes._models.programs import pymc_model

        return pymc_model.make_forecaster(self.model, rows, sites)
