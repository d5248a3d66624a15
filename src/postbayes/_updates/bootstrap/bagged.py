"""BayesBag: pool the posteriors of bootstrap data sets."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.parallel import on_workers
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError
from postbayes._models.model import Capability
from postbayes._models.prediction import DrawsOnly
from postbayes._models.problem import Problem
from postbayes._objective.task import refuse_unassigned
from postbayes._objective.values import flattened, named_values
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update
from postbayes._updates.bootstrap import bags, groups
from postbayes._updates.bootstrap.bags import Bag
from postbayes._updates.bootstrap.doubts import count_units
from postbayes._updates.gibbs import Bayes
from postbayes._validation import whole_number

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
        if not isinstance(self.update, Update) or self.update._on_all_rows is not self.update:
            hint = " Add the brackets." if isinstance(self.update, type) else ""
            raise ModelError(
                f"Bagged needs another update, such as Bayes() or Robust(), not {self.update!r}.{hint}"
            )
        loss = self._stated_loss
        if loss is not None and not loss._has_rows:
            raise ModelError("A loss that is one total has no rows to resample. Give it one value a row.")
        object.__setattr__(self, "bags", whole_number("Bagged", "bags", self.bags, 2))
        if self.size is not None:
            object.__setattr__(self, "size", whole_number("Bagged", "size", self.size, 1))

    def __repr__(self) -> str:
        options = f", bags={self.bags}" * (self.bags != 100) + f", size={self.size}" * (self.size is not None)
        return f"Bagged({self.update!r}{options})"

    @property
    def _on_all_rows(self) -> Update:
        return self.update

    def _requires(self) -> Requirements:
        inner = self.update._requires()
        needs = [Need(Capability.PARAMETERS | Capability.BARE_ROWS, repr(self))]
        if inner.own_model:
            advice = (
                f"On a formula, {self.update!r} takes its levels and its typical row from the data, so each "
                "bag's draws would describe something else. Use it without Bagged, or use Bagged() alone."
            )
            needs.append(Need(Capability.BARE_ROWS, refusal=advice))
        return replace(inner, needs=(*needs, *inner.needs))

    def _run(self, problem: Problem, run: Run) -> Outcome:
        refuse_unassigned(problem)
        has_groups, is_clustered = bool(groups.terms(problem)), problem.units.is_clustered
        units = problem.units
        if has_groups and not is_clustered:
            units = replace(units, cluster=groups.outermost(problem))
        if len(problem.index):
            count_units(units)

        # The bags allow for the clusters, so the fit within each is of independent rows.
        independent = problem.with_independent_rows()
        whole = self.update._run(independent, self._inner(run))
        if whole.fitted is None:
            fits = self._bags(partial(_refit, self.update, independent), self._resamples(units, run), run)
            return replace(_pooled(whole, fits, run)[0], predictor=DrawsOnly())

        scored = whole.fitted.task.problem  # A custom loss may have decided what the rows are.
        independent = replace(independent, units=scored.units)
        units = replace(scored.units, cluster=units.cluster)
        resamples, count = self._resamples(units, run), count_units(units)
        refit = partial(_refit, self.update, independent)
        are_halves = problem.has_latent_values and not has_groups and self.size is None
        if has_groups:
            resamples = list(resamples)
            maker = groups.GroupBags.of(independent, units.codes, resamples)
            refit = partial(_refit_groups, self.update, maker, whole.fitted)
            noun = "clusters" if is_clustered else "groups"
            run.record.note(f"The bags hold whole {noun}, drawn from the {count:,} that there are.")
        elif are_halves:
            resamples = units.halves(self.bags, run.rng.spawn(1)[0])
            run.record.note(
                "Repeated rows would inflate the spread of the model's effects, so each bag is a random half of the "
                "data. If the model is right, the variance is then three times that of Bayes."
            )
        elif problem.has_latent_values:
            bags.doubt_groups(run.record)
        fits = self._bags(refit, resamples, run)
        outcome, theta = _pooled(whole, fits, run)

        names, values = flattened(whole.draws, problem.parameters.labels)
        if not (problem.has_latent_values or problem.parameters.opaque):
            expected = values.var(axis=0) * max(1, count / (self.size or count))
            bags.doubt_absences(names, expected, fits, run.record)
        if self.update._is_bayes:
            bags.report_mismatch(names, fits, count, run.record, are_halves=are_halves)
        clustered = replace(scored, units=units if is_clustered else scored.units)
        fitted = replace(
            whole.fitted,
            task=replace(whole.fitted.task, problem=clustered, run=run),
            theta=theta,
            is_gibbs=False,
            is_calibrated=(self.size or count) <= count,
        )
        return replace(outcome, fitted=fitted)

    def _inner(self, run: Run) -> Run:
        """The run of one fit. Its draws are thinned, so they need not be worth as many as a whole fit's."""
        if run.draws < self.bags:
            raise ModelError(
                f"{run.draws} draws cannot come from {self.bags} bags. Ask for more, or fewer bags."
            )
        return replace(run, draws=max(_LEAST_DRAWS, 2 * -(-run.draws // self.bags)), enough=100)

    def _resamples(self, units: Units, run: Run) -> Iterable[np.ndarray]:
        return units.balanced_resamples(self.bags, self.size, run.rng.spawn(1)[0])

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
    return update._run(problem.with_frequency(frequency), run)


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
    return replace(whole, draws=draws, chains=1, diagnostics=pd.DataFrame()), theta
