"""BayesBag: pool the posteriors of bootstrap data sets."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.parallel import on_workers
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError
from postbayes._models.problem import Problem, RowOptions
from postbayes._objective.task import Run, refuse_unassigned
from postbayes._objective.values import flattened, named_values
from postbayes._updates.base import Fitted, Outcome, Update
from postbayes._updates.bootstrap import bags, groups
from postbayes._updates.bootstrap.bags import Bag
from postbayes._updates.bootstrap.doubts import count_units
from postbayes._updates.bootstrap.tables import Resampled, usable
from postbayes._updates.gibbs import Bayes
from postbayes._validation import whole_number
from postbayes.losses._custom import Custom

_LEAST_DRAWS = 1000
"""Each bag takes so many, for its sampler to be checked, although few of them are kept."""

_Refit = Callable[[np.ndarray, Run], Outcome]
"""Fits the rows with these frequencies."""


@dataclass(frozen=True)
class Bagged(Update):
    """The equal mixture of an update's posteriors on bootstrap resamples of the rows, or of the clusters.

    Its variance is the mean variance within a bag plus the variance between them, so it does not shrink
    to a point when the model is wrong. If the model is right, it is twice that of Bayes.

    With group terms the bags hold whole groups, and a group that is drawn twice counts as two.

    Attributes:
        update: What to fit to each bag.
        bags: How many. Chance leaves an error of about 35%/√bags in each sd.
        size: The rows, clusters or groups in a bag; by default as many as the data have. Twice that gives a right
            model the variance of Bayes, and `info["calibrating_size"]` estimates the size for a wrong one.

    Examples:
        >>> Bagged(bags=50)
        Bagged(Bayes(), bags=50)

    References:
        Huggins and Miller (2019).
    """

    update: Update = field(default_factory=Bayes)
    _: KW_ONLY
    bags: int = 100
    size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.update, Update) or isinstance(self.update, Bagged):
            hint = " Add the brackets." if isinstance(self.update, type) else ""
            raise ModelError(
                f"Bagged needs another update, such as Bayes() or Robust(), not {self.update!r}.{hint}"
            )
        loss = getattr(self.update, "loss", None)
        if isinstance(loss, Custom) and not loss.per_row:
            raise ModelError("A loss that is one total has no rows to resample. Give it one value a row.")
        object.__setattr__(self, "bags", whole_number("Bagged", "bags", self.bags, 2))
        if self.size is not None:
            object.__setattr__(self, "size", whole_number("Bagged", "size", self.size, 1))

    def __repr__(self) -> str:
        options = f", bags={self.bags}" * (self.bags != 100) + f", size={self.size}" * (self.size is not None)
        return f"Bagged({self.update!r}{options})"

    def _run(self, problem: Problem, run: Run) -> Outcome:
        refuse_unassigned(problem)
        # The bags allow for the clusters, so the fit within each is of independent rows.
        cluster, problem = problem.cluster, replace(problem, cluster=None)
        resampled = cluster
        if groups.terms(problem) and cluster is None:
            resampled = groups.outermost(problem)
        if len(problem.index):
            count_units(problem.frequency, resampled)
        whole = self.update._run(problem, self._inner(run))
        assert whole.fitted is not None
        rows = whole.fitted.task.problem  # A custom loss may have decided what the rows are.
        problem = replace(problem, index=rows.index, scale=rows.scale, frequency=rows.frequency)
        resamples = self._resamples(problem.frequency, resampled, run)
        refit, units = partial(_refit, self.update, problem), count_units(problem.frequency, resampled)
        are_halves = problem.has_group_effects and not groups.terms(problem) and self.size is None
        if groups.terms(problem):
            assert resampled is not None
            resamples = list(resamples)
            maker = groups.GroupBags.of(problem, resampled, resamples)
            refit = partial(_refit_groups, self.update, maker, whole.fitted)
            noun = "groups" if cluster is None else "clusters"
            run.record.note(f"The bags hold whole {noun}, drawn from the {units:,} that there are.")
        elif are_halves:
            resamples = bags.halves(problem.frequency, cluster, self.bags, run.rng.spawn(1)[0])
            run.record.note(
                "Repeated rows would inflate the spread of the model's effects, so each bag is a random half of the "
                "data. If the model is right, the variance is then three times that of Bayes."
            )
        elif problem.has_group_effects:
            bags.doubt_groups(run.record)

        found = self._bags(refit, resamples, run)
        outcome, theta = _pooled(whole, found, run)
        names, values = flattened(whole.draws, problem.labels)
        if not (problem.has_group_effects or problem.opaque):
            expected = values.var(axis=0) * max(1, units / (self.size or units))
            bags.doubt_absences(names, expected, found, run.record)
        if isinstance(self.update, Bayes):
            bags.report_mismatch(names, found, units, run.record, are_halves=are_halves)
        fitted = replace(
            whole.fitted,
            task=replace(whole.fitted.task, problem=replace(rows, cluster=cluster), run=run),
            theta=theta,
            is_gibbs=False,
            is_calibrated=(self.size or units) <= units,
        )
        return replace(outcome, fitted=fitted)

    def _is_standalone(self, model: Any) -> bool:
        return self.update._is_standalone(model)

    def _run_alone(self, model: Any, table: pd.DataFrame, options: RowOptions, run: Run) -> Outcome:
        if model is not None:
            raise ModelError(
                f"On a formula, {self.update!r} takes its levels and its typical row from the data, so each "
                "bag's draws would describe something else. Use it without Bagged, or use Bagged() alone."
            )
        rows, frequency, cluster = usable(table, options, run.record, numeric=False)
        count_units(frequency, cluster)
        refit = partial(_refit_alone, self.update, rows)
        dropped = run.record.choices["rows_dropped"]
        whole = refit(frequency, self._inner(run))
        run.record.choose(rows_dropped=dropped)
        found = self._bags(refit, self._resamples(frequency, cluster, run), run)
        outcome = _pooled(whole, found, run)[0]
        return replace(outcome, standalone=Resampled())

    def _inner(self, run: Run) -> Run:
        """The run of one fit. Its draws are thinned, so they need not be worth as many as a whole fit's."""
        if run.draws < self.bags:
            raise ModelError(
                f"{run.draws} draws cannot come from {self.bags} bags. Ask for more, or fewer bags."
            )
        return replace(run, draws=max(_LEAST_DRAWS, 2 * -(-run.draws // self.bags)), enough=100)

    def _resamples(self, frequency: np.ndarray, cluster: np.ndarray | None, run: Run) -> Iterable[np.ndarray]:
        return bags.frequencies(frequency, cluster, self.bags, self.size, run.rng.spawn(1)[0])

    def _bags(self, refit: _Refit, resamples: Iterable[np.ndarray], run: Run) -> list[Bag]:
        """The fits of the bags, without those that failed."""
        tick, inner, found, errors = run.progress.stage("Fitting bags"), self._inner(run), [], []
        most = 2 * -(-run.draws // self.bags)  # Enough even if nearly half of the bags fail.

        def fit_bag(job: tuple[np.ndarray, np.random.Generator]) -> Bag | str:
            own = replace(inner, rng=job[1], progress=Progress(False), record=Record())
            return _fit_bag(refit, job[0], own, most)

        jobs = zip(resamples, run.rng.spawn(self.bags), strict=True)
        for result in on_workers(fit_bag, jobs, otherwise=map):
            if isinstance(result, Bag):
                found.append(result)
            else:
                errors.append(result)
            if len(errors) >= self.bags / 2:
                raise FitError(f"At least half of the bags could not be fitted. {errors[0]}")
            tick((len(found) + len(errors)) / self.bags)
        text = "Every bag was fitted."
        if errors:
            text = f"{len(errors)} of {self.bags} bags could not be fitted, and are left out. {errors[0]}"
            run.record.warn(text)
        run.record.assess("failed bags", len(errors), "warn" if errors else "pass", text)
        run.record.choose(bags=len(found), failed_bags=len(errors))
        # A bag's position and the seed would give its resample, which a saved fit must not.
        return sorted(found, key=lambda bag: bag.mean[0])


def _fit_bag(refit: _Refit, frequency: np.ndarray, run: Run, most: int) -> Bag | str:
    """Up to so many draws of one bag's fit, or why there is none."""
    try:
        outcome = refit(frequency, run)
    except (DataError, FitError) as error:
        return str(error)
    values = flattened(outcome.draws, {})[1]
    kept = bags.spaced(len(values), most)
    return Bag(
        draws={name: each[kept] for name, each in outcome.draws.items()},
        theta=outcome.fitted.theta[kept] if outcome.fitted else None,
        mean=values.mean(axis=0),
        variance=values.var(axis=0),
        r_hat=float(outcome.diagnostics["r_hat"].max()) if "r_hat" in outcome.diagnostics else np.nan,  # pyright: ignore
        warnings=run.record.warnings,
    )


def _refit(update: Update, problem: Problem, frequency: np.ndarray, run: Run) -> Outcome:
    """The rows keep their shape, so nothing is compiled anew."""
    return update._run(replace(problem, frequency=frequency), run)


def _refit_groups(
    update: Update, maker: groups.GroupBags, whole: Fitted, frequency: np.ndarray, run: Run
) -> Outcome:
    """The fit to a bag of whole groups, with effects for the table's groups in place of the bag's."""
    outcome = update._run(maker.bag(frequency), run)
    fitted, problem = outcome.fitted, whole.task.problem
    assert fitted is not None
    shuffled = run.rng.permutation(whole.theta)
    theta = maker.with_fitted_groups(fitted.task.problem.model, fitted.theta, problem.model, shuffled)
    return replace(outcome, draws=named_values(problem, theta), fitted=replace(whole, theta=theta))


def _refit_alone(update: Update, rows: pd.DataFrame, frequency: np.ndarray, run: Run) -> Outcome:
    return update._run_alone(None, rows, RowOptions(frequency=frequency), run)


def _pooled(whole: Outcome, found: list[Bag], run: Run) -> tuple[Outcome, np.ndarray | None]:
    """The fit to all the rows, which gives the rate and the rows' weights, with the bags' draws for its own."""
    record = run.record
    draws, theta = bags.pooled(found, run.draws)
    bags.pass_on_warnings(found, record)
    bags.report_mixing(found, record)
    if len(found) < 20:
        record.warn(
            f"With only {len(found)} bags, chance moves each sd by about {0.35 / len(found) ** 0.5:.0%}."
        )
    for name in ("chains", "sampler"):
        record.choices.pop(name, None)
    engine = f"{record.choices.get('engine', 'refitting')} in {len(found)} bags"
    record.choose(engine=engine, draws=len(next(iter(draws.values()))))
    return replace(whole, draws=draws, chains=1, diagnostics=pd.DataFrame(), standalone=None), theta
