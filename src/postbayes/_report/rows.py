"""The fitted rows as a reader knows them: their values, and what the fit expects of each."""

import equinox as eqx
import numpy as np
import pandas as pd

from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError
from postbayes._models.prediction import Forecast
from postbayes._results import noise, prediction
from postbayes._results.posterior import Posterior

DRAWS = 400
"""The most draws that a plot averages over."""


def evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` positions, spread over `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def expected(posterior: Posterior) -> tuple[str, pd.DataFrame]:
    """Whether the response is a `number`, `binary` or a `category`, and a line for each observed number.

    The columns are `site`, `row` (a position in `.weights`), `weight`, `observed` and `fitted`, which for a
    category is the probability of the one observed. `lower` and `upper` hold 95% prediction intervals, where
    there are any.
    """
    fitted = posterior._result.rows.fitted("A plot of the fit")
    problem = fitted.task.problem
    observed = np.concatenate([np.zeros(0), *(np.ravel(each) for each in problem.y)])
    if not problem.has_density:
        raise ModelError("The model has no likelihood, so there is no fitted value for each row to plot.")
    if not observed.size or len(observed) < len(problem.index):
        raise ModelError("The model gives no distribution for its rows, so there is no fit to plot.")
    theta = fitted.theta[evenly(len(fitted.theta), int(np.clip(4e6 // len(observed), 40, DRAWS)))]
    forecast = Forecast(
        prediction.AllRows(problem.model), theta, np.zeros(1), problem.index, pd.RangeIndex(len(observed))
    )
    with float64():
        shapes = [site.shape for site in eqx.filter_eval_shape(problem.model, theta[0]).sites]
    counts = [int(np.prod(shape)) for shape in shapes]
    if sum(counts) != len(problem.index):
        raise ModelError("The loss does not score the model's own rows, so there is no fit to plot.")

    kind, quantity = prediction.response_kind(forecast), posterior._result.predicts
    if kind == "category":
        chances = prediction.probability_table(forecast).to_numpy()
        table = pd.DataFrame({"fitted": chances[np.arange(len(observed)), observed.astype(int)]})
    else:
        quantity = "centre" if kind == "binary" and quantity == "response" else quantity
        seed, learnt = posterior._result.info["seed"], posterior._result.rows.learnt_noise()
        if learnt is None:
            table = prediction.interval_table(forecast, quantity, 0.95, seed)
        else:
            table = noise.interval_table(learnt, noise.fitted_predictors(problem), forecast, 0.95, seed)
        table = table.rename(columns={"mean": "fitted"})
        table = table.drop(columns=["sd"] if quantity == "response" else ["sd", "lower", "upper"])

    widths = np.repeat([np.size(y) // count for y, count in zip(problem.y, counts, strict=True)], counts)
    row, present = np.repeat(np.arange(len(widths)), widths), problem.frequency > 0
    table["observed"], table["site"] = observed, np.repeat(range(len(counts)), counts)[row]
    table["row"] = np.cumsum(present)[row] - 1
    table["weight"] = posterior.weights.to_numpy()[table["row"]]
    return kind, table.loc[present[row]].reset_index(drop=True)


def values(posterior: Posterior) -> pd.DataFrame:
    """The data that the model read, a line for each entry of `.weights`."""
    problem = posterior._result.rows.fitted("Showing the rows").task.problem
    if problem.regression is not None:
        return problem.data.table.set_axis(problem.index)
    columns = {
        str(name): np.asarray(each)
        for name, each in problem.data.arrays().items()
        if getattr(each, "shape", None) == (len(problem.index),)
    }
    return pd.DataFrame(columns, problem.index).loc[problem.frequency > 0]
