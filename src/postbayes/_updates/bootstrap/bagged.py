"""BayesBag: pool the posteriors of bootstrap data sets, which are called bags (Huggins and Miller 2019)."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from postbayes._data.design_limits import ANY_DESIGN, DesignLimit
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.parallel import on_workers
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError, listing
from postbayes._models.mixed.model import has_group_terms
from postbayes._models.model import Capability, Model
from postbayes._models.prediction import DrawsOnly
from postbayes._models.problem import Problem
from postbayes._objective.objective import has_useful_mode
from postbayes._objective.smoothness import Smoothness
from postbayes._objective.task import refuse_unassigned
from postbayes._objective.values import flatten_values, named_values
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update
from postbayes._updates.bootstrap import group_bags
from postbayes._updates.bootstrap.dirichlet import count_units
from postbayes._updates.bootstrap.mixed_errors import MixedErrors
from postbayes._updates.bootstrap.model_errors import widen_model_draws
from postbayes._updates.bootstrap.widening import FEWEST_DRAWS, Errors, Widening
from postbayes._updates.gibbs import Bayes
from postbayes._validation import whole_number

_MIN_DRAWS = 1000
"""Each bag takes so many draws, for its sampler to be checked, although few of them are kept."""

_NUMBERS_AND_NAMES = re.compile(r'[-+\d.,%]+|"[^"]*"|\band\b|\s')

_Refit = Callable[[np.ndarray, Run], tuple[Outcome, np.ndarray | None]]
"""Fits the rows with these frequencies. It gives the unconstrained draws too, if there is a model."""


@dataclass(frozen=True)
class _Bag:
    """What is kept of one bag's fit.

    Attributes:
        draws: Some of its draws, by name.
        theta: The same draws unconstrained; None if there is no model.
        mean: Each scalar's mean, over all the draws.
        variance: Each scalar's variance.
        r_hat: The largest R-hat; NaN if the draws are no Markov chains.
        warnings: The fit's warnings.
    """

    draws: dict[str, np.ndarray]
    theta: np.ndarray | None
    mean: np.ndarray
    variance: np.ndarray
    r_hat: float
    warnings: list[str]


@dataclass(frozen=True)
class Bagged(Update):
    """The equal mixture of an update's posteriors on bootstrap resamples of the rows, or of the clusters.

    Its variance is the mean variance within a bag plus the variance between them, so it does not shrink
    to a point when the model is wrong. If the model is right, it is twice that of Bayes.

    The bags follow the design that `fit` is given, and no interval is then left narrower than the sandwich's.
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
        bags = "" if self.bags == 100 else f", bags={self.bags}"
        size = "" if self.size is None else f", size={self.size}"
        return f"Bagged({self.update!r}{bags}{size})"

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
        # Each bag reweights single rows, which sums over partitions do not offer.
        return Requirements((*needs, *inner.needs), inner.without_sampler, inner.own_model)

    def _design_limits(self, model: Model) -> list[DesignLimit]:
        # The bags allow for dependence, so the inner update meets only the weights. Bayes' rule can then take them.
        dependence = tuple(name for name in ANY_DESIGN if name != "weights")
        inner = [] if self.update._is_bayes else self.update._design_limits(model)
        limits = [limit._replace(takes=limit.takes + dependence) for limit in inner]
        if self.size is not None:
            advice = "That design sets the size of a bag, so leave size out."
            limits.append(DesignLimit("Bagged with a size", ("cluster", "weights"), advice))
        if Capability.BARE_ROWS in model._offers:
            takes = tuple(name for name in ANY_DESIGN if name != "time")
            limits.append(DesignLimit("With no model, Bagged", takes, "Use Bootstrap()."))
        return limits

    def _run(self, problem: Problem, run: Run) -> Outcome:
        refuse_unassigned(problem)
        if problem.has_latent_values and problem.units.resampler is not None:
            raise ModelError(
                "With group effects or other latent values, the bags must hold whole groups, so they cannot follow "
                "time, strata or two cluster columns. Leave the group term out, and pass the group as cluster."
            )
        if run.draws < self.bags:
            raise ModelError(
                f"{run.draws} draws cannot come from {self.bags} bags. Ask for more, or fewer bags."
            )
        # The fit to all the rows gives the rate and the rows' weights. The bags allow for the design, so every
        # fit is of independent rows, whose sampling weights only scale their losses.
        independent = replace(problem, units=replace(problem.units.independent(), is_weighted=False))
        if has_group_terms(problem):
            return self._run_on_groups(problem, independent, run)
        units = problem.units
        if len(problem.index):
            count_units(units)
        whole = self.update._run(independent, self._inner_run(run))
        if whole.on_rows is None:
            resamples = units.balanced_resamples(self.bags, self.size, run.rng.spawn(1)[0])
            bags = self._fit_bags(partial(_refit, self.update, independent), resamples, run)
            outcome = _pool(whole, bags, run)[0]
            if units.arguments:
                _withhold_if_narrow(outcome, bags, units, run.record)
            return replace(outcome, predictor=DrawsOnly())

        scored = whole.on_rows.task.problem  # A custom loss may have decided what the rows are.
        independent = _with_smoothness_of(whole, replace(independent, units=scored.units))
        if not units.arguments:
            units = scored.units
        elif len(scored.index) != len(units.index):
            raise ModelError("Designs such as cluster need a loss with one value for each row.")
        count = count_units(units)
        resamples = units.balanced_resamples(self.bags, self.size, run.rng.spawn(1)[0])
        refit = partial(_refit, self.update, independent)
        are_halves = problem.has_latent_values and self.size is None
        if are_halves:
            resamples = units.halves(self.bags, run.rng.spawn(1)[0])
            run.record.note(
                "Repeated rows would inflate the spread of the model's effects, so each bag is a random half of the "
                "data. If the model is right, the variance is then three times that of Bayes."
            )
        elif problem.has_latent_values:
            run.record.warn(
                "Repeating rows makes groups differ more than they do, which inflates the group sds where groups "
                "are small. Leave out size, and no row is repeated."
            )
        bags = self._fit_bags(refit, resamples, run)
        outcome, theta = _pool(whole, bags, run)

        names, values = flatten_values(whole.draws, problem.parameters.labels)
        size = self.size or count
        if not (problem.has_latent_values or problem.parameters.opaque):
            _check_absent_rows(names, values.var(axis=0) * max(1, count / size), bags, run.record)
        if self.update._is_bayes:
            resizable = count if units.resampler is None else None
            _report_mismatch(names, bags, resizable, run.record, are_halves=are_halves)
        if problem.units.arguments:
            scored = replace(scored, units=units)
        task = replace(whole.on_rows.task, problem=scored, run=run)
        fitted = replace(
            whole.on_rows,
            task=task,
            theta=theta,
            with_tails=None,
            is_gibbs=False,
            is_calibrated=size <= count,
        )
        outcome = replace(outcome, fitted=fitted)
        has_design = bool(problem.units.arguments or problem.units.effects)
        if not has_design or size > count or problem.has_latent_values or problem.parameters.opaque:
            return outcome
        if has_useful_mode(problem):
            return _widen_to_design(outcome, fitted)
        _withhold_if_narrow(outcome, bags, units, run.record)
        return outcome

    def _run_on_groups(self, problem: Problem, independent: Problem, run: Run) -> Outcome:
        """The route for a regression with group terms."""
        record = run.record
        units, clusters = group_bags.resampled_units(problem, record)
        count = count_units(units)
        size = self.size or count
        # Each pooled draw may take its effects from one of this fit's.
        whole = self.update._run(independent, replace(self._inner_run(run), draws=max(_MIN_DRAWS, run.draws)))
        if whole.fitted and len(whole.fitted.task.problem.index) != len(problem.index):
            raise ModelError("Group terms need a loss with one value for each row.")

        independent = _with_smoothness_of(whole, independent)
        resamples = list(units.balanced_resamples(self.bags, self.size, run.rng.spawn(1)[0]))
        refit = partial(group_bags.GroupBags.of(independent, units.codes, resamples).refit, self.update)
        bags = self._fit_bags(refit, resamples, run)
        pooled, phi = _pool(whole, bags, run)
        assert phi is not None
        names, values = flatten_values({name: whole.draws[name] for name in pooled.draws}, {})
        _check_absent_rows(names, values.var(axis=0) * max(1, count / size), bags, record)
        if self.update._is_bayes:
            _report_mismatch(names, bags, count, record, are_halves=False)
        if clusters and whole.without_effects and size <= count and len(phi) >= FEWEST_DRAWS:
            errors = MixedErrors.of(whole.without_effects.ordinary, problem.units, run).with_prior()
            widening = Widening(clusters.units, errors.model.coordinates.names.tolist(), record)
            phi = errors.widen_coefficients(phi, widening)
        outcome = group_bags.with_effects(whole, phi, run, is_calibrated=size <= count)
        return replace(outcome, chains=1, diagnostics=pooled.diagnostics)

    def _draws_kept(self, run: Run) -> int:
        """How many draws each bag keeps: enough even if nearly half of the bags fail."""
        return 2 * math.ceil(run.draws / self.bags)

    def _inner_run(self, run: Run) -> Run:
        """The run of one fit. Its draws are thinned, so they need not be worth as many as a whole fit's."""
        return replace(run, draws=max(_MIN_DRAWS, self._draws_kept(run)), enough=100)

    def _fit_bags(self, refit: _Refit, resamples: Iterable[np.ndarray], run: Run) -> list[_Bag]:
        """The fits of the bags, without those that failed."""
        tick, inner, kept = run.progress.stage("Fitting bags"), self._inner_run(run), self._draws_kept(run)

        def fit_bag(job: tuple[np.ndarray, np.random.Generator]) -> _Bag | str:
            frequency, rng = job
            bag_run = replace(inner, rng=rng, progress=Progress(False), record=Record())
            try:
                outcome, theta = refit(frequency, bag_run)
            except (DataError, FitError) as error:
                return str(error)
            return _summarise(outcome, theta, kept, bag_run.record.warnings)

        bags, errors = [], []
        jobs = zip(resamples, run.rng.spawn(self.bags), strict=True)
        for result in on_workers(fit_bag, jobs, otherwise=map):
            if isinstance(result, _Bag):
                bags.append(result)
            else:
                errors.append(result)
            if len(errors) >= self.bags / 2:
                raise FitError(f"At least half of the bags could not be fitted. {errors[0]}")
            tick((len(bags) + len(errors)) / self.bags)
        text = "Every bag was fitted."
        if errors:
            text = f"{len(errors)} of {self.bags} bags could not be fitted, and are left out. {errors[0]}"
            run.record.warn(text)
        run.record.assess("failed bags", len(errors), "warn" if errors else "pass", text)
        run.record.choose(bags=len(bags), failed_bags=len(errors))
        # A bag's position and the seed would give its resample, which a saved fit must not.
        return sorted(bags, key=lambda bag: bag.mean[0])


def _with_smoothness_of(whole: Outcome, problem: Problem) -> Problem:
    """The problem with the smoothness that all the rows chose. A bag would take its repeated rows for wiggles."""
    fitted = whole.on_rows_thinned if problem.smooths else None
    chosen = fitted and Smoothness.held_by(fitted.task.problem)
    return chosen.applied_to(problem) if chosen else problem


def _refit(
    update: Update, problem: Problem, frequency: np.ndarray, run: Run
) -> tuple[Outcome, np.ndarray | None]:
    """Fit a bag by its rows' frequencies. The rows keep their shape, so nothing is compiled anew."""
    outcome = update._run(problem.with_frequency(frequency), run)
    return outcome, outcome.on_rows.reported if outcome.on_rows else None


def _summarise(outcome: Outcome, theta: np.ndarray | None, count: int, warnings: list[str]) -> _Bag:
    values = flatten_values(outcome.draws, {})[1]
    kept = _evenly_spaced(len(values), count)
    diagnostics = outcome.diagnostics
    return _Bag(
        draws={name: draws[kept] for name, draws in outcome.draws.items()},
        theta=None if theta is None else theta[kept],
        mean=values.mean(axis=0),
        variance=values.var(axis=0),
        r_hat=float(np.fmax.reduce(diagnostics["r_hat"].to_numpy(float)))
        if "r_hat" in diagnostics
        else np.nan,
        warnings=warnings,
    )


def _evenly_spaced(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length, min(count, length), endpoint=False).astype(int)


# What the bags say when taken together.


def _pool(whole: Outcome, bags: list[_Bag], run: Run) -> tuple[Outcome, np.ndarray | None]:
    """The fit to all the rows with the bags' draws in place of its own, and those draws unconstrained.

    The draws are taken from each bag in turn, so that any run of them is a fair part.
    """
    lengths = [len(next(iter(bag.draws.values()))) for bag in bags]
    per_bag = min(math.ceil(run.draws / len(bags)), *lengths)

    def interleave(arrays: list[np.ndarray]) -> np.ndarray:
        stacked = np.stack([array[_evenly_spaced(len(array), per_bag)] for array in arrays], axis=1)
        return stacked.reshape(-1, *stacked.shape[2:])[: run.draws]

    draws = {name: interleave([bag.draws[name] for bag in bags]) for name in bags[0].draws}
    thetas = [bag.theta for bag in bags if bag.theta is not None]

    record = run.record
    _pass_on_warnings(bags, record)
    _report_mixing(bags, record)
    if len(bags) < 20:
        error = 0.35 / len(bags) ** 0.5
        record.warn(f"With only {len(bags)} bags, chance moves each sd by about {error:.0%}.")
    for name in ("chains", "sampler", "df", "standard_errors"):
        record.choices.pop(name, None)
    engine = f"{record.choices.get('engine', 'refitting')} in {len(bags)} bags"
    record.choose(engine=engine, draws=min(run.draws, per_bag * len(bags)))
    pooled = replace(whole, draws=draws, chains=1, diagnostics=pd.DataFrame())
    return pooled, interleave(thetas) if thetas else None


def _pass_on_warnings(bags: list[_Bag], record: Record) -> None:
    """Repeat once each kind of warning that the fit to all the rows did not give. A rare one becomes a note."""
    without_details = partial(_NUMBERS_AND_NAMES.sub, "")
    known = {without_details(warning) for warning in record.warnings}
    counts, examples = Counter[str](), {}
    for bag in bags:
        by_kind = {without_details(warning): warning for warning in bag.warnings}
        counts.update(kind for kind in by_kind if kind not in known)
        examples = by_kind | examples
    for kind, count in counts.items():
        tell = record.warn if count > 0.25 * len(bags) else record.note
        tell(f"In {count} of {len(bags)} bags: {examples[kind]}")


def _report_mixing(bags: list[_Bag], record: Record) -> None:
    """Judge the largest R-hat within each bag. Across bags it would mean nothing."""
    r_hats = [bag.r_hat for bag in bags if not np.isnan(bag.r_hat)]
    if not r_hats:
        return
    worst, stuck = max(r_hats), sum(r_hat > 1.1 for r_hat in r_hats)
    if not stuck:
        record.assess("R-hat within bags", worst, "pass", "The chains agree within every bag.")
        return
    text = f"The chains disagree within {stuck} of {len(r_hats)} bags: R-hat is up to {worst:.3g}."
    record.assess("R-hat within bags", worst, "fail" if stuck > 0.1 * len(r_hats) else "warn", text)
    record.warn(text)


def _report_mismatch(
    names: Sequence[str], bags: list[_Bag], count: int | None, record: Record, *, are_halves: bool
) -> None:
    """Compare Bayes' variance W with the variance B of its mean over the bags. If the model is right, W = B.

    The mismatch index is 1 − 2W / (W + B), and the bag size that calibrates the posterior is n (W + B) / B.
    There is no such size if the design allows no other than its own, for which the `count` n is None.
    """
    within = np.mean([bag.variance for bag in bags], axis=0) / (2 if are_halves else 1)
    between = np.var([bag.mean for bag in bags], axis=0, ddof=1)
    varies = (within > 0) & (between > 0)
    labels, within, between = np.array(names)[varies], within[varies], between[varies]
    mismatch = 1 - 2 * within / (within + between)
    record.choose(mismatch=dict(zip(labels.tolist(), mismatch.tolist(), strict=True)))
    if count is not None:
        sizes = np.round(count * (within + between) / between)
        record.choose(calibrating_size=dict(zip(labels.tolist(), sizes.tolist(), strict=True)))
    overconfident = labels[mismatch > 0.25 + 1.5 / np.sqrt(len(bags))]
    if overconfident.size:
        record.note(
            f"Bayes is overconfident about {listing(overconfident, 4)}: the mismatch index is up to "
            f"{mismatch.max():.2f}, where a right model gives 0."
        )


def _check_absent_rows(names: Sequence[str], expected: np.ndarray, bags: list[_Bag], record: Record) -> None:
    """Warn where the variance within the bags is far above what is `expected` of a bag of their size."""
    within = np.mean([bag.variance for bag in bags], axis=0)
    between = np.var([bag.mean for bag in bags], axis=0)
    widened = np.array(names)[(within > 3 * expected) & (within > between / 4)]
    if widened.size:
        record.warn(
            f"Some bags lack the few rows that determine {listing(widened, 4)}, as happens with a rare level. There "
            "the prior decides, so it widens and shifts the pooled draws. Merge rare levels, or use the update "
            "without Bagged."
        )


# Designs. Where rows depend on one another, nearly all of the variance lies between the bags. As in any bootstrap of
# a few clusters or blocks, that is too small and is taken as known. Fixed effects shrink it too.


def _widen_to_design(outcome: Outcome, fitted: Fitted) -> Outcome:
    """The outcome with each parameter's interval at least as wide as Student's, on the design's sandwich."""
    problem, centre, hessian = fitted.task.problem, np.median(fitted.theta, axis=0), None
    # Rows that a robust fit set aside have no weight in the objective that it sampled.
    task = replace(fitted.task, objective=fitted.task.objective.replace(weights=fitted.objective.weights))
    if task.loss.smooth:
        mode = task.find_mode(task.objective.replace(rate=outcome.rate), centre)
        if mode.is_maximum:
            centre, hessian = mode.theta, mode.curvature / outcome.rate
    widening = Widening(problem.units, problem.parameters.coordinates, task.run.record)
    theta = widen_model_draws(task, fitted.theta, centre, hessian, widening, moves_noise=False)
    return replace(outcome, draws=named_values(problem, theta), fitted=replace(fitted, theta=theta))


def _withhold_if_narrow(outcome: Outcome, bags: list[_Bag], units: Units, record: Record) -> None:
    """Give no interval where the design has too few degrees of freedom, and there is no sandwich to widen it to."""
    names, values = flatten_values(outcome.draws, outcome.labels)
    if len(values) >= FEWEST_DRAWS:
        errors = Errors.of_draws(np.array([bag.mean for bag in bags]), units).seen_in(values)
        Widening(units, names, record, widens=False).choose(errors, values)
