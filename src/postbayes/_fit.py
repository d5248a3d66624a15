"""The one verb: fit a model to data by an update."""

import importlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from postbayes._engines.runtime import parallel
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitWarning, ModelError, suggestion
from postbayes._models.binding import bind, bind_after, private_copies
from postbayes._models.problem import Problem, RowOptions
from postbayes._models.specification import Specification
from postbayes._objective.sampling import ENGINES
from postbayes._objective.task import Run, Task
from postbayes._results.posterior import Posterior
from postbayes._results.source import Source
from postbayes._updates import partitions
from postbayes._updates.base import Outcome, Update
from postbayes._updates.gibbs import Bayes
from postbayes._updates.stand_ins import run_cheaply
from postbayes._validation import seed_or_new

_BAYES = Bayes()


def fit(
    model: Any,
    data: Any = None,
    update: Update = _BAYES,
    *,
    draws: int = 4000,
    seed: int | None = None,
    frequency: Any = None,
    cluster: Any = None,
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
        update: How the data change the prior: `Bayes()`, `Robust()`, `Power(rate)` or `Gibbs(loss)`.
        draws: How many draws to return.
        seed: The same seed gives the same draws. Without one, a seed is drawn and kept in `.info`.
        frequency: A column's name or an array: how many copies each row stands for. The fit equals that of
            the expanded table. These are not survey weights.
        cluster: A column's name or an array: the independent unit, for calibration.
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
    posterior = fit_quietly(
        model,
        data,
        update,
        draws=draws,
        seed=seed,
        progress=progress,
        engine=engine,
        frequency=frequency,
        cluster=cluster,
        dropna=dropna,
        factors=factors,
        executor=executor,
    )
    for message in posterior._info["warnings"]:
        warnings.warn(message, FitWarning, stacklevel=2)
    return posterior


def fit_quietly(
    model: Any,
    data: Any,
    update: Update,
    *,
    draws: int = 4000,
    seed: int | None = None,
    progress: bool | None = None,
    engine: str = "auto",
    earlier: Task | None = None,
    executor: Any = None,
    **row_options: Any,
) -> Posterior:
    """`fit`, with its warnings left in the result's `info` for the caller to pass on.

    The default priors, the unit and the formula's state are those of the `earlier` fit, if there is one. The
    priors are widened if the new rows need that.
    """
    check_update(update)
    if isinstance(draws, bool) or not isinstance(draws, int | np.integer) or draws < 1:
        raise ModelError(f"draws must be a whole number of 1 or more, not {draws!r}.")
    if engine not in ENGINES:
        raise ModelError(f'There is no engine "{engine}". {suggestion(engine, ENGINES)}')
    seed = seed_or_new(seed)

    record = Record({"update": repr(update), "seed": seed, "draws": int(draws)})
    with float64(), Progress(progress) as shown, parallel.use_executor(executor, record):
        run = Run(int(draws), engine, np.random.default_rng(seed), shown, record)
        source, problem, outcome = _outcome(model, data, update, RowOptions(**row_options), run, earlier)
    record.choose(rate=outcome.rate)
    if problem is None:
        return Posterior(outcome, record.choices.pop("labels", {}), None, record.as_info(), _source=source)
    return Posterior(outcome, problem.labels, problem.predictor, record.as_info(), _source=source)


def _outcome(
    model: Any, data: Any, update: Update, options: RowOptions, run: Run, earlier: Task | None
) -> tuple[Source, Problem | None, Outcome]:
    """Fit by whichever way suits the model and the size of the data, and record the number of rows."""
    record = run.record
    data = partitions.fit_apart(model, data, update, options, run)
    if isinstance(data, partitions.Apart):
        return Source(data.model, None, update, options, run.engine), data.problem, data.outcome
    model, data, options = private_copies(model, data, options)
    source = Source(model, data, update, options, run.engine)
    if (outcome := _without_problem(source, run)) is not None:
        count = record.choices.get("rows") or int(source.rows()[1].sum())
        record.choose(model=record.choices.get("model", "the data"), rows=count)
        return source, None, outcome
    if earlier is None:
        problem = bind(model, data, options, record)
    else:
        problem = bind_after(earlier.problem, model, data, options, record)
        problem = replace(problem, held_scales=earlier.pilot.scales)
        record.choose(updated_from_rows=earlier.problem.count)
    outcome = partitions.shortcut(update, problem, run) or run_cheaply(update, problem, run)
    record.choose(rows=outcome.fitted.task.problem.count if outcome.fitted else problem.count)
    return source, problem, outcome


def _without_problem(source: Source, run: Run) -> Outcome | None:
    """The fit, if the model or the update works on the rows directly. It may record `labels` for its arrays."""
    model, update = source.model, source.update
    assert update is not None
    arguments = (model, source.data, source.options, run)
    if isinstance(model, Specification) and model._fitted_by:
        return importlib.import_module(f"postbayes.{model._fitted_by}").fit(update, *arguments)
    return update._run_alone(*arguments) if update._is_standalone(model) else None


def check_update(update: Any) -> None:
    """Refuse anything that is not an update, and say what was probably meant."""
    if isinstance(update, type) and issubclass(update, Update):
        raise ModelError(f"update needs its brackets: {update.__name__}().")
    if not isinstance(update, Update):
        raise ModelError(f"update must be one such as Bayes(), Robust() or Gibbs(loss), not {update!r}.")
