"""Tell which kind of model the user brought, and bind it."""

from typing import Any

from postbayes._errors import ModelError
from postbayes._models import numpyro_model
from postbayes._models.problem import Problem, RowOptions
from postbayes._models.regression.binding import bind_regression
from postbayes._models.regression.specification import Regression
from postbayes._runtime.record import Record


def bind(model: Any, data: Any, options: RowOptions, record: Record) -> Problem:
    """Check a model and its data, and join them."""
    if isinstance(model, str):
        model = Regression(model)
    if isinstance(model, Regression):
        return bind_regression(model, data, options, record)
    if callable(model) and not isinstance(model, type):
        return numpyro_model.bind(model, data, options, record)
    raise ModelError(
        'The model must be a formula such as "y ~ x", a Regression, a NumPyro model function or a PyMC '
        f"model, not {type(model).__name__}. The order is fit(model, data, update)."
    )
