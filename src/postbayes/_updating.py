"""Add rows to a fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.tables import as_table
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, ModelError
from postbayes._fit import fit_quietly
from postbayes._models.joining import joined_arrays, joined_tables
from postbayes._models.problem import Problem
from postbayes._models.rows import per_row
from postbayes._models.specification import Specification
from postbayes._objective.values import log_priors
from postbayes._results.posterior import Posterior


def updated(posterior: Posterior, more: Any, beside: Mapping[str, Any], seed: int) -> Posterior:
    """Fit the old rows and the new together. `beside` holds the new rows' frequencies and clusters."""
    fitted, source = posterior._fitted("update"), posterior._source
    if source is None or source.update is None:
        raise ModelError(f"update needs {posterior._info['update']} itself. Use load(path, update=...).")
    if not (fitted.task.loss._is_sum and getattr(fitted.task.loss, "per_row", True)):
        raise ModelError("update needs a loss that is a sum over rows. Fit all the rows at once instead.")
    problem = fitted.task.problem
    if isinstance(source.model, Specification) and not source.model._has_formula:
        more = source.model._private_data(more, source.options)
    is_table = isinstance(source.data, pd.DataFrame)
    if is_table:
        labels = posterior._design.labels(response=True) if posterior._design else None
        more = as_table(more, columns=list(source.data), labels=labels)
    data = joined_tables(source.data, more) if is_table else joined_arrays(source.data, more, problem)

    options = dict(vars(source.options))
    for argument, given in beside.items():
        before = options[argument]
        if (given is None) != (before is None or isinstance(before, str)):
            raise DataError(
                f"Give update the new rows' {argument} if, and only if, the fit had it as an array."
            )
        if given is not None:
            if is_table:
                before, given = (
                    per_row(argument, before, source.data.index),
                    per_row(argument, given, more.index),
                )
            options[argument] = pd.concat([pd.Series(before), pd.Series(given)]).to_numpy()

    result = fit_quietly(
        source.model,
        data,
        source.update,
        draws=posterior._info["draws"],
        seed=seed,
        engine=source.engine,
        earlier=fitted.task,
        **options,
    )
    if not is_table and _prior_moved(problem, result._fitted("update").task.problem, fitted.theta[:4]):
        doubt = (
            "The model's prior depends on the data, so it has changed with the new rows and is not frozen."
        )
        return replace(result, _info={**result._info, "warnings": [*result._info["warnings"], doubt]})
    return result


def _prior_moved(before: Problem, after: Problem, theta: np.ndarray) -> bool:
    if before.model.layout != after.model.layout:
        return False  # New latent values have come with the rows, so there is nothing to compare.
    with float64():
        return not np.allclose(log_priors(before.model, theta), log_priors(after.model, theta), rtol=1e-9)
