"""Tell which kind of model the user brought, and bind it."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._models import numpyro_model
from postbayes._models.bare import bare_table
from postbayes._models.problem import Problem, RowOptions
from postbayes._models.regression.anchors import for_more_rows
from postbayes._models.regression.binding import bind_regression
from postbayes._models.regression.specification import Regression
from postbayes._models.regression.table import used_columns
from postbayes._models.specification import Specification


def kind_of(model: Any) -> str:
    """`regression`, `numpyro`, `pymc`, `none`, or the name of one of our other model classes."""
    if model is None:
        return "none"
    if isinstance(model, Specification):
        return next(each.__name__ for each in type(model).__mro__ if each.__module__.startswith("postbayes."))
    if isinstance(model, str | Regression):
        return "regression"
    pymc = sys.modules.get("pymc")  # Whoever holds a PyMC model has imported it already.
    if isinstance(model, getattr(pymc, "Model", ())):
        return "pymc"
    if callable(model) and not isinstance(model, type):
        return "numpyro"
    raise ModelError(
        'The model must be a formula such as "y ~ x", a model object such as Regression(...), a NumPyro '
        f"model function or a PyMC model, not {type(model).__name__}. The order is fit(model, data, update)."
    )


def private_copies(model: Any, data: Any, options: RowOptions) -> tuple[Any, Any, RowOptions]:
    """The arguments of `bind`, in a form that later changes to the user's objects or files cannot reach."""
    kind = kind_of(model)
    if kind in ("numpyro", "pymc"):
        _check_labels_agree(data, options)
    if kind == "regression":
        model = Regression(model) if isinstance(model, str) else model
        data = used_columns(model.formula, data, options).copy()
    elif kind == "none":
        data = bare_table(data)
    elif isinstance(model, Specification):
        data = model._private_data(data, options)
    elif kind == "pymc":
        from postbayes._models import pymc_model

        data = pymc_model.data_values(model, data)
    else:
        data = numpyro_model.arrays(data)
    copies = {name: _copied(getattr(options, name)) for name in ("frequency", "cluster", "factors")}
    return model, data, replace(options, **copies)


def bind(
    model: Any, data: Any, options: RowOptions, record: Record, *, anchors: Mapping[str, Any] | None = None
) -> Problem:
    """Check a model and its data, and join them.

    With the `anchors` of an earlier problem, a regression keeps its default priors, unit and coordinates.
    """
    model = Regression(model) if isinstance(model, str) else model
    return replace(_bound(model, data, options, record, anchors), bound_from=(model, data, options))


def bind_after(earlier: Problem, model: Any, data: Any, options: RowOptions, record: Record) -> Problem:
    """Bind a model to more rows than it had, with the same unit and formula state, and default priors no narrower."""
    held = earlier.anchors
    if held and kind_of(model) == "regression":
        held = for_more_rows(held)
    return bind(model, data, options, record, anchors=held)


def _bound(
    model: Any, data: Any, options: RowOptions, record: Record, anchors: Mapping[str, Any] | None
) -> Problem:
    kind = kind_of(model)
    if kind == "regression":
        return bind_regression(model, data, options, record, anchors)
    if kind == "none":
        raise ModelError(
            'This update needs a model. Give a formula such as "y ~ 1", or with no model use Martingale or Bootstrap.'
        )
    if isinstance(model, Specification):
        return model._bind(data, options, record, anchors)
    if kind == "pymc":
        from postbayes._models import pymc_model

        return pymc_model.bind(model, data, options, record)
    return numpyro_model.bind(model, data, options, record)


def _check_labels_agree(data: Any, options: RowOptions) -> None:
    """A program's rows go by position, so a Series beside them must be in the order of any among them."""
    columns = (
        [each for _, each in data.items() if isinstance(each, pd.Series)] if hasattr(data, "items") else []
    )
    for argument in ("frequency", "cluster"):
        given = getattr(options, argument)
        alike = [each for each in columns if isinstance(given, pd.Series) and len(each) == len(given)]
        if not all(each.index.equals(given.index) for each in alike):
            raise DataError(
                f"The index of {argument} differs from that of the data. Put them in the same order, or "
                f"pass {argument}.to_numpy() to match them by position."
            )


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.copy() if isinstance(value, pd.Series | pd.Categorical) else copy.copy(value)
