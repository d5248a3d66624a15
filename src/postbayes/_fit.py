"""`fit`, and the route that every fit takes: model → rows → problem → update → result."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from postbayes._data.partitions.rows import PartitionedRows
from postbayes._data.rows import Rows
from postbayes._data.side_columns import other_values
from postbayes._data.tables.sources import Batches
from postbayes._engines.run import Run
from postbayes._engines.runtime import parallel
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitWarning, ModelError
from postbayes._models.kinds import as_model
from postbayes._models.model import Model
from postbayes._models.problem import Problem
from postbayes._models.regression.cox.design import WITHOUT_FRAILTY
from postbayes._objective.sampling import ENGINES
from postbayes._objective.task import Task
from postbayes._objective.values import log_priors
from postbayes._results.groups import describe_groups
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result, Source
from postbayes._results.smooths import describe_smooths
from postbayes._updates.base import Outcome, Update, check_update, obstacle_to_partitions, refusal
from postbayes._updates.gibbs import Bayes, Calibrated
from postbayes._validation import choice, seed_or_new, whole_number


def fit(
    model: Any,
    data: Any = None,
    update: Update | None = None,
    *,
    draws: int = 4000,
    seed: int | None = None,
    frequency: Any = None,
    cluster: Any = None,
    time: Any = None,
    weights: Any = None,
    strata: Any = None,
    dropna: bool = False,
    progress: bool | None = None,
    engine: Literal["auto", "independence", "nuts", "smc"] = "auto",
    factors: Mapping[str, Literal["prior", "data"]] | None = None,
    executor: Any = None,
) -> Posterior:
    """Compute a posterior.

    Args:
        model: A formula, a `Regression`, a NumPyro model function or a PyMC model.
        data: For a formula, a pandas, polars or Dask DataFrame, a dict of columns or a file's path. For a
            NumPyro model, a dict of its keyword arguments. For a PyMC model, None.
        update: How the data change the prior: `Bayes()`, `Calibrated()`, `Robust()`, `Power(rate)` or
            `Gibbs(loss)`. By default `Bayes()`, or `Calibrated()` if `cluster`, `time`, `weights` or `strata` is given.
        draws: How many draws to return.
        seed: The same seed gives the same draws. Without one, a seed is drawn and kept in `.info`.
        frequency: A column's name or an array: how many copies each row stands for. The fit equals that of
            the expanded table. These are not survey weights.
        cluster: A column's name or an array: the independent unit. A list of two, such as `["firm", "year"]`,
            allows for correlation within either.
        time: A column's name or an array of numbers or dates, which orders the rows of a series. With `cluster`,
            those of a panel. Neighbouring times may then be correlated.
        weights: A column's name or an array: survey or inverse-probability weights. Their scale does not matter.
            A row of weight 0 lies outside the subpopulation of interest.
        strata: A column's name or an array: the strata within which a survey drew its clusters, or its rows.
        dropna: Leave out rows with a missing value in a column that is used. Otherwise they are an error.
        progress: By default it shows on a terminal or in a notebook, once the work is slow.
        engine: By default the cheapest sampler that passes its own checks.
        factors: For each `numpyro.factor` or PyMC `Potential`, whether it belongs to the prior or is data.
        executor: A `concurrent.futures.Executor` or a Dask client, for chains, bootstraps, bags, calibration and
            ensembles. The draws do not depend on it.

    Raises:
        DataError: If the data cannot be used as given.
        ModelError: If the model or a setting is invalid, or the update does not suit the model.
        FitError: If the posterior cannot be computed.

    Warns:
        FitWarning: For each doubt about the result. They are kept in `.info["warnings"]` too.

    Examples:
        >>> import postbayes as pb
        >>> posterior = pb.fit("log(medv) ~ rm + log(lstat)", pb.datasets.load("boston"), pb.Robust(), seed=1)
        >>> list(posterior.draws)
        ['Intercept', 'rm', 'log(lstat)', 'sigma']
    """
    design = {"cluster": cluster, "time": time, "weights": weights, "strata": strata}
    rows = Rows.of(data, frequency=frequency, dropna=dropna, factors=factors, **design)
    if update is None:
        update = Calibrated() if rows.has_design else Bayes()
    result = fit_quietly(
        model, rows, update, draws=draws, seed=seed, progress=progress, engine=engine, executor=executor
    )
    for message in result.info["warnings"]:
        warnings.warn(message, FitWarning, stacklevel=2)
    return Posterior(result)


def fit_quietly(
    model: Any,
    rows: Rows,
    update: Update,
    *,
    draws: int = 4000,
    seed: int | None = None,
    progress: bool | None = None,
    engine: str = "auto",
    executor: Any = None,
    earlier: Task | None = None,
) -> Result:
    """`fit`, with its warnings left in the result's `info` for the caller to pass on.

    The default priors, the unit and the formula's state are those of the `earlier` fit, if there is one. The
    priors are widened if the new rows need that.
    """
    check_update(update)
    draws, engine = whole_number("", "draws", draws, 1), choice("engine", engine, ENGINES)
    seed = seed_or_new(seed)
    record = Record({"update": repr(update), "seed": seed, "draws": draws})
    with float64(), Progress(progress) as shown, parallel.use_executor(executor, record):
        run = Run(draws, engine, np.random.default_rng(seed), shown, record)
        model = as_model(model)
        rows, problem, outcome = _route(model, rows, update, run, earlier)
    record.choose(rate=outcome.rate)
    describe_groups(problem.regression, outcome, record)
    describe_smooths(problem, record)
    return Result.of(Source(type(model), model, rows, update, engine), problem, outcome, record.as_info())


def _route(
    model: Model, given: Rows, update: Update, run: Run, earlier: Task | None
) -> tuple[Rows, Problem, Outcome]:
    """Take the user's rows through a model and an update."""
    if reason := refusal(model, update, run.engine, given):
        raise ModelError(reason)
    with ExitStack() as cleanup:  # It removes any partitions that had to wait on disk.
        rows = _read(model, given, update, run, cleanup)
        problem = _bind(model, rows, update, run, earlier)
        _refuse_weighted_effects(problem)
        _refuse_frailty(problem, update)
        _refuse_uncalibrated_quasi_likelihood(problem, update)
        if problem.profile is not None:
            problem = update._on_all_rows._fit_effects(problem, run.record)
        outcome = update._run(problem, run)

    # A custom loss may have decided what the rows are.
    scored = outcome.fitted.task.problem if outcome.fitted else problem
    run.record.choose(rows=(problem.partitions or scored).count)
    return rows.without_partitions(), problem, outcome


def _read(model: Model, given: Rows, update: Update, run: Run, cleanup: ExitStack) -> Rows:
    """Read the rows into memory or, if they are many and the fit can be made by passes, into partitions."""
    if given.are_unread:
        obstacle = obstacle_to_partitions(model, update, run.engine, given)
        if obstacle is None:
            return model._read_in_partitions(given, run, cleanup)
        if isinstance(given.data, Batches):
            run.record.note(
                f"The file was read whole. In batches it would be fitted by partitions, and {obstacle}."
            )
    return model._read(given)


def _bind(model: Model, rows: Rows, update: Update, run: Run, earlier: Task | None) -> Problem:
    """Make the problem that the update works on."""
    if own_model := update._requires().own_model:
        return model._bind_columns(rows, run.record, own_model)
    if isinstance(rows, PartitionedRows):
        return model._bind_partitions(rows, run)
    if earlier is None:
        return update._bind(model, rows, run.record)
    if earlier.problem.smooths:  # The earlier basis is a straight line beyond the earlier rows.
        run.record.choose(updated_from_rows=earlier.problem.count)
        return update._bind(model, rows, run.record)
    problem = model._bind(rows, run.record, model._anchors_for_more_rows(earlier.problem.origin.anchors))
    run.record.choose(updated_from_rows=earlier.problem.count)
    return problem.with_origin(held_scales=earlier.pilot.scales)


def _refuse_frailty(problem: Problem, update: Update) -> None:
    """Refuse Cox's model with group terms, unless the update takes them and there is no design to allow for."""
    if (
        problem.is_partial
        and problem.has_latent_values
        and (problem.units.arguments or not update._takes_frailty)
    ):
        raise ModelError(
            'With group terms, family "cox" takes only Bayes(), Power with a number and Variational(), and no design '
            f"such as cluster. {WITHOUT_FRAILTY}"
        )


def _refuse_weighted_effects(problem: Problem) -> None:
    """Refuse sampling weights beside latent values. Their priors would need weights too, or the fit is biased."""
    if problem.units.is_weighted and problem.has_latent_values:
        raise ModelError(
            "weights does not go with group effects or other latent values, which would need weights of their own. "
            "Leave the group term out, and pass the group as cluster."
        )


def _refuse_uncalibrated_quasi_likelihood(problem: Problem, update: Update) -> None:
    if not problem.likelihood.is_quasi or update._calibrates_log_loss:
        return
    assert problem.regression is not None
    amounts, name = pd.Series(problem.y[0], problem.index), problem.regression.design.response
    is_broken = problem.y[0] % 1 != 0
    fault = (
        f'but "{name}" has {other_values(amounts, is_broken)}'
        if is_broken.any()
        else 'under family="poisson"'
    )
    raise DataError(
        f"{update!r} needs a likelihood, and the Poisson loss is one only for whole counts, {fault}. For the mean "
        "of amounts, use Calibrated(), Robust() or Bootstrap(). If these are rates, model the count and add "
        "offset(log(exposure))."
    )


def fit_with_more_rows(result: Result, more: Rows, seed: int) -> Result:
    """Fit a result's rows and more together, as `Posterior.update` does."""
    fitted, source = result.rows.fitted("update"), result.source
    if source.update is None:
        raise ModelError(f"update needs {result.info['update']} itself. Use load(path, update=...).")
    task = fitted.task
    if not (task.problem.is_partial or (task.loss._is_sum and task.loss._has_rows)):
        raise ModelError("update needs a loss that is a sum over rows. Fit all the rows at once instead.")
    assert source.model is not None
    rows = source.model._join(source.rows, more, task.problem)
    updated = fit_quietly(
        source.model,
        rows,
        source.update,
        draws=result.info["draws"],
        seed=seed,
        engine=source.engine,
        earlier=task,
    )
    problem = updated.rows.fitted("update").task.problem
    if rows.is_table or not _prior_changed(task.problem, problem, fitted.theta[:4]):
        return updated
    message = "The model's prior depends on the data, so it has changed with the new rows and is not frozen."
    return replace(updated, info={**updated.info, "warnings": [*updated.info["warnings"], message]})


def _prior_changed(before: Problem, after: Problem, theta: np.ndarray) -> bool:
    """Whether two bindings of one model give these points different log priors."""
    if before.model.layout != after.model.layout:
        return False  # New latent values have come with the rows, so there is nothing to compare.
    with float64():
        return not np.allclose(log_priors(before.model, theta), log_priors(after.model, theta), rtol=1e-9)
