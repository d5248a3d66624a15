"""Posteriors of the form prior × exp(−rate × loss): Bayes, power, Gibbs, and the calibrated and robust presets.

All of them take the steps of `_gibbs`, whether the rows are few, many or in partitions.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError
from postbayes._models.mixed.model import has_group_terms
from postbayes._models.model import Capability, Model
from postbayes._models.problem import ExactPosterior, Problem
from postbayes._models.regression import stand_ins
from postbayes._models.regression.linear import Linear
from postbayes._objective import effects, mode_search, passes, propriety, sampling
from postbayes._objective.closed_forms import Quadratic
from postbayes._objective.mode_search import PosteriorModes
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.rates.base import Calibration, Rate, warn_of_unused_design
from postbayes._objective.rates.default import Default, warn_of_shrunk_groups
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.robust.reading import robust_task
from postbayes._objective.robust.residuals import Band
from postbayes._objective.sampling import Draws, GaussianApproximation
from postbayes._objective.student_tails import growth_rates, within_support
from postbayes._objective.task import Task, prepare, refuse_unassigned
from postbayes._objective.values import named_values
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update, believed_weights, predicts
from postbayes._updates.mixed import mixed_posterior, robust_posterior
from postbayes._updates.powers import choose_power
from postbayes._validation import number
from postbayes.losses._base import Loss, check_loss
from postbayes.losses._density import Beta, Log
from postbayes.losses._distances import MMD
from postbayes.losses._partial import PartialLikelihood
from postbayes.losses._score_based import ScoreMatching, Stein

MANY_ROWS = 50_000
"""From so many rows in memory, checking a Gaussian approximation costs a small part of what sampling would."""

_MANY_CLUSTERS = 5000
_MAX_STEIN_ROWS = 5000

_SAMPLED_OR_EXACT = Capability.PARAMETERS | Capability.EXACT_CONDITIONING
_FEW_MODES = Need(
    Capability.IDENTIFIED,
    refusal="A network's posterior has countless modes, and no sampler here converges on it. Use Variational(), "
    "Flow() or Ensemble(); to resist outliers, Variational(losses.Beta(), rate=1). For a linear model, "
    "use the formula alone.",
)


@dataclass(frozen=True)
class Bayes(Update):
    r"""The ordinary posterior, $\propto p(y \mid \theta)\, \pi(\theta)$."""

    _is_bayes: ClassVar[bool] = True

    def _requires(self) -> Requirements:
        needs = (Need(_SAMPLED_OR_EXACT, "Bayes()"), Need(Capability.LIKELIHOOD, "Bayes()"), _FEW_MODES)
        return Requirements(needs, needs_only_sums=True)

    def _fit_effects(self, problem: Problem, record: Record) -> Problem:
        return effects.fit_effects(problem, Log(), record)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        return _tempered(problem, 1.0, run)


@dataclass(frozen=True)
class Power(Update):
    r"""The tempered posterior, $\propto p(y \mid \theta)^\lambda\, \pi(\theta)$.

    Attributes:
        rate: $\lambda$: a positive number, or a rule from `rates`. Below 1 the data count for less. No rate
            makes the posterior resist outliers.
    """

    rate: float | Rate

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", _checked_rate("Power", self.rate))

    @property
    def _takes_frailty(self) -> bool:
        return isinstance(self.rate, float)

    def _requires(self) -> Requirements:
        # A rule for the rate needs the derivatives of the loss.
        fitted_by = Capability.PARAMETERS if isinstance(self.rate, Rate) else _SAMPLED_OR_EXACT
        needs = (Need(fitted_by, repr(self)), Need(Capability.LIKELIHOOD, "Power"), _FEW_MODES)
        return Requirements(needs, needs_only_sums=_needs_only_sums(Log(), self.rate))

    def _fit_effects(self, problem: Problem, record: Record) -> Problem:
        _refuse_rule_beside_effects(self.rate)
        return effects.fit_effects(problem, Log(), record)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        return _tempered(problem, self.rate, run)


@dataclass(frozen=True, eq=False)
class Gibbs(Update):
    r"""The posterior of any loss, $\propto \exp(-\lambda \sum_i \ell_i(\theta))\, \pi(\theta)$.

    Attributes:
        loss: One of `losses`, or a subclass of `losses.Loss`.
        rate: By default the posterior is calibrated by `rates.Sandwich`; where that is refused, by the scalar
            rate that is right if the model is. A number gives exactly the density above, all modes weighed.

    Examples:
        >>> from postbayes import losses
        >>> Gibbs(losses.Quantile(0.9))
        Gibbs(Quantile(level=0.9))
    """

    loss: Loss
    rate: float | Rate | None = None

    def __post_init__(self) -> None:
        check_loss("Gibbs", self.loss)
        if self.rate is not None:
            object.__setattr__(self, "rate", _checked_rate("Gibbs", self.rate))
        if not self.loss._has_rows and not isinstance(self.rate, float):
            raise ModelError("A loss that is one total cannot be calibrated. Give a number as the rate.")
        if isinstance(self.rate, Rate):
            self.rate._check_loss(self.loss)

    def __repr__(self) -> str:
        return f"Gibbs({self.loss!r}{'' if self.rate is None else f', rate={self.rate!r}'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gibbs) and (self.loss, self.rate) == (other.loss, other.rate)

    def __hash__(self) -> int:
        return hash((self.loss, self.rate))

    @property
    def _rate_for_simulations(self) -> float | None:
        return self.rate if isinstance(self.rate, float) else None

    @property
    def _calibrates_log_loss(self) -> bool:
        return self.loss._is_log_loss and (self.rate is None or isinstance(self.rate, Sandwich))

    def _requires(self) -> Requirements:
        needs = (Need(Capability.PARAMETERS, repr(self)), _FEW_MODES, Need.of_loss(self.loss))
        return Requirements(needs, needs_only_sums=_needs_only_sums(self.loss, self.rate))

    def _bind(self, model: Model, rows: Rows, record: Record) -> Problem:
        is_calibrated = not isinstance(self.rate, float) and _needs_only_sums(self.loss, self.rate)
        if is_calibrated and effects.takes_loss(self.loss):
            return model._bind_absorbing(rows, record, by_likelihood=self.loss._is_log_loss)
        return model._bind(rows, record)

    def _fit_effects(self, problem: Problem, record: Record) -> Problem:
        _refuse_rule_beside_effects(self.rate)
        return effects.fit_effects(problem, self.loss, record)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        return _gibbs(problem, self.loss, Default() if self.rate is None else self.rate, run)


class Calibrated(Gibbs):
    """Bayes' estimates, with intervals that have the right width even if the model's noise is wrong.

    It is `Gibbs(losses.Log())`. It allows for uneven noise and overdispersion, and for the `cluster`, `time`,
    `weights` and `strata` that `fit` is given. With any of those, it is the default.

    Examples:
        >>> Calibrated() == Gibbs(Log())
        True
    """

    def __init__(self) -> None:
        super().__init__(Log())

    def __repr__(self) -> str:
        return "Calibrated()"


@dataclass(frozen=True)
class Robust(Update):
    """A posterior that resists outliers and has calibrated intervals, with nothing to set.

    It takes one of two readings, and says which. If the bulk of the rows has the family's shape, it fits
    `losses.Beta(0.25)` from a high-breakdown start, without any bad leverage points. If the noise is skewed, uneven
    or overdispersed, or there are few rows for each coefficient, that loss would miss the mean. Gross errors are
    then set aside, and `losses.Log()` is fitted to the other rows. Both are calibrated by the sandwich.

    With a formula's group terms it sets gross errors aside, lets outlying groups be fitted by their own rows alone,
    and is `Calibrated()` on what remains. `Posterior.group_weights` shows those groups.

    The beta loss needs a likelihood. So a `Simulator` gets `losses.MMD(normalised=True)` instead, and an
    `Unnormalised` model `losses.Stein()`, or beyond 5,000 rows `losses.ScoreMatching()`.
    """

    @property
    def _calibrates_log_loss(self) -> bool:
        return True

    def _requires(self) -> Requirements:
        return Requirements((Need(_SAMPLED_OR_EXACT, "Robust()"), _FEW_MODES), needs_only_sums=True)

    def _bind(self, model: Model, rows: Rows, record: Record) -> Problem:
        return model._bind_absorbing(rows, record, by_likelihood=True)

    def _fit_effects(self, problem: Problem, record: Record) -> Problem:
        if _has_binary_effects(problem):
            return effects.fit_effects(problem, Beta(), record)
        return effects.fit_effects(problem, Log(), record, is_robust=True)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        if problem.is_partial:
            return _gibbs(problem, PartialLikelihood(robust=True), Default(), run)
        if _has_binary_effects(problem):
            return _gibbs(problem, Beta(), Default(), run)
        if has_group_terms(problem):
            return robust_posterior(problem, run)
        if problem.exact is not None:
            return _exact_outcome(problem.exact.condition(run, robust=True), 1.0)
        if not problem.has_density:
            loss = _robust_without_likelihood(problem)
            run.record.note(f"The model has no likelihood, so Robust() uses the loss {loss!r}.")
            return _gibbs(problem, loss, Default(), run)
        return _gibbs(problem, Beta(), Default(), run, is_robust=True)


def _has_binary_effects(problem: Problem) -> bool:
    """Whether there are fixed effects on binary rows, which have no gross errors and no noise to shrink."""
    return problem.profile is not None and problem.profile.panel.family.is_binary


def _refuse_rule_beside_effects(rate: float | Rate | None) -> None:
    """Refuse a rule that reweights or predicts single rows, since the effects would not follow."""
    if isinstance(rate, Rate) and not rate._needs_only_sums:
        raise ModelError(
            f"{rate!r} does not allow for what fixed effects take of the noise. Use Calibrated() or "
            "rates.Sandwich(), or give a number as the rate."
        )


def _robust_without_likelihood(problem: Problem) -> Loss:
    if problem.likelihood.form == "simulations":
        return MMD(normalised=True)
    if problem.y[0].dtype.kind == "i":
        raise ModelError(
            "Robust() has no loss for a discrete Unnormalised model: DiscreteFisher, the one that needs no "
            "constant, does not resist outliers. Use Gibbs(losses.DiscreteFisher()) for calibrated intervals. To "
            "resist outliers, write a Simulator, or normalise the density in a NumPyro model."
        )
    return Stein() if problem.count <= _MAX_STEIN_ROWS else ScoreMatching()


def _checked_rate(owner: str, rate: object) -> float | Rate:
    return rate if isinstance(rate, Rate) else number(owner, "rate", rate, 0)


def _tempered(problem: Problem, rate: float | Rate, run: Run) -> Outcome:
    """The posterior under a power of the likelihood."""
    if problem.exact is None:
        return _gibbs(problem, Log(), rate, run)
    assert isinstance(rate, float)
    return _exact_outcome(problem.exact.condition(run, rate=rate), rate)


def _exact_outcome(exact: ExactPosterior, rate: float) -> Outcome:
    diagnostics = pd.DataFrame(index=pd.Index(list(exact.draws)))
    return Outcome(exact.draws, exact.weights, rate, diagnostics=diagnostics, predictor=exact.predictor)


def _needs_only_sums(loss: Loss, rate: float | Rate | None) -> bool:
    """Whether this posterior needs nothing of the rows but sums over them."""
    if isinstance(rate, Rate) and not rate._needs_only_sums:
        return False
    return loss._sums_over_blocks and not loss._power_rule


class _Posterior(NamedTuple):
    """A calibrated posterior, and where its mass lies."""

    calibration: Calibration
    objective: Objective
    regions: PosteriorModes


def _gibbs(problem: Problem, loss: Loss, rate: float | Rate, run: Run, *, is_robust: bool = False) -> Outcome:
    """Prepare the task, calibrate and draw with the cheapest engine that holds, report, and weigh the rows."""
    loss = loss._for_problem(problem)
    if has_group_terms(problem) and loss._is_log_loss and isinstance(rate, float | Sandwich | Default):
        return mixed_posterior(problem, Sandwich() if isinstance(rate, Default) else rate, run)
    if not (loss._is_log_loss and rate == 1):
        refuse_unassigned(problem)
    if not isinstance(rate, Rate):
        warn_of_unused_design(problem, run.record, "Calibrated() and Robust() allow for that.")
    has_many_rows = _has_many_rows(problem, loss, rate, run)
    stand_in = problem if has_many_rows else _stand_in(problem, loss, rate)
    task, band = _prepare(stand_in, loss, rate, run, is_robust)

    drawn = _by_gaussian(task, rate) if has_many_rows else _by_closed_form(task, rate)
    posterior, draws = drawn or _by_sampler(task, rate)
    objective, modes, theta = posterior.objective, posterior.regions.modes, draws.theta

    # Rows are judged at the mode if there is one, where chance in the draws cannot tip a row over.
    mode = modes[0].theta if len(modes) == 1 else None
    typical = objective.adjust(theta[:: max(1, len(theta) // 64)] if mode is None else mode[None])
    sampling.report(task, draws)
    propriety.check_draws(task, objective, theta)
    mode_search.check_fence(task, objective, theta)
    propriety.check_integrals(task, theta[:: max(1, len(theta) // 3)])
    propriety.check_spikes(task, typical[0])

    effects.check_dummies(problem, draws.values, run.record)

    values, with_tails = draws.values, None
    if tails := posterior.calibration.tails:
        with_tails = tails.apply(theta, growth_rates(task.problem, theta, tails.parameters, tails.df))
        with_tails = within_support(task.objective, with_tails)
        values, with_tails = named_values(task.problem, with_tails), with_tails[: run.draws]
    fitted = Fitted(task, objective, theta[: run.draws], mode, band=band, with_tails=with_tails)
    return Outcome(
        draws={name: array[: run.draws] for name, array in values.items()},
        chains=len(draws.sample.theta) if len(theta) == run.draws else 1,
        diagnostics=draws.diagnostics,
        weights=_weigh_rows(problem, fitted, typical),
        rate=float(posterior.calibration.rate),
        predicts=predicts(task),
        fitted=_on_rows_of(problem, fitted),
    )


# Preparing.


def _has_many_rows(problem: Problem, loss: Loss, rate: float | Rate, run: Run) -> bool:
    """Whether to go by passes over blocks of rows, and so to try a Gaussian approximation first."""
    if problem.partitions is not None:
        return True
    linear = Linear.of(problem.model)
    if linear is None or len(problem.index) < MANY_ROWS or run.engine != "auto":
        return False
    if problem.conjugate or (_is_tempered(loss, rate) and linear.is_least_squares):
        return False  # Exact draws or sufficient statistics are cheaper still.
    return _needs_only_sums(loss, rate) and loss.smooth and has_useful_mode(problem) and len(linear.x) > 0


def _is_tempered(loss: Loss, rate: float | Rate) -> bool:
    return loss._is_log_loss and not isinstance(rate, Rate)


def _stand_in(problem: Problem, loss: Loss, rate: float | Rate) -> Problem:
    """The problem on other rows that give the same posterior in less time, if there are any."""
    if not (_needs_only_sums(loss, rate) and loss._reads_rows_singly):
        return problem
    condensed = stand_ins.condense(problem) if _is_tempered(loss, rate) else None
    return condensed or stand_ins.pad(problem)


def _prepare(
    problem: Problem, loss: Loss, rate: float | Rate, run: Run, is_robust: bool
) -> tuple[Task, Band | None]:
    """The task, and the band outside which `Robust()` has set rows aside, if it has."""
    run.progress.stage("Finding a start")
    partitions, fixed_rate, band = problem.partitions, None if isinstance(rate, Rate) else rate, None
    if is_robust:
        task, band = robust_task(problem, run, None if partitions is None else partitions.count)
    elif loss._power_rule:
        task = choose_power(problem, loss, fixed_rate or 1.0, run)
    else:
        task = prepare(problem, loss, run, rate=fixed_rate)
    return (task if partitions is None else passes.sum_by_passes(task, band)), band


# Calibrating, finding the modes, and drawing.


def _by_closed_form(task: Task, rate: float | Rate) -> tuple[_Posterior, Draws] | None:
    """Independent draws, if the loss is quadratic and the prior Gaussian."""
    form = Quadratic.of(task) if task.run.engine == "auto" else None
    if form is None:
        return None
    is_by_sums = isinstance(rate, Rate) and rate._needs_only_sums
    calibration = _calibrate(form.cheap_task() if is_by_sums else task, rate)
    objective = calibration.apply_to(task.objective)
    sample = form.sample(objective, sampling.chain_length(task.run.draws))
    if sample is None:
        return None
    return _Posterior(calibration, objective, PosteriorModes([])), Draws.of(task, sample)


def _by_gaussian(task: Task, rate: float | Rate) -> tuple[_Posterior, Draws] | None:
    """Independent draws from a Gaussian at the one mode, if it passes its check. A failure leaves no trace."""
    run, gaussian = task.run, None
    if run.engine != "auto":
        return None
    before = copy.deepcopy(vars(run.record))
    with suppress(FitError):  # The samplers know more remedies, and raise whatever has none.
        summed = task if task.objective.is_summed else passes.sum_by_passes(task)
        # However many the rows, a few clusters can leave the loss far from quadratic over the posterior.
        is_gaussian = all(grouping.rank >= _MANY_CLUSTERS for grouping in task.problem.units.groupings)
        posterior = _locate(replace(summed, is_gaussian=is_gaussian), rate)
        if posterior.regions.modes and not posterior.regions.are_several:
            run.progress.stage("Checking a Gaussian approximation")
            gaussian = GaussianApproximation.at(posterior.objective, posterior.regions.modes[0])
            if gaussian.holds_within(posterior.objective.fence):
                return posterior, gaussian.draw(task)
    vars(run.record).update(before)
    if gaussian is not None and task.objective.is_summed:
        gaussian.report_failure(run.record)  # It explains why the fit took so many more passes.
    return None


def _by_sampler(task: Task, rate: float | Rate) -> tuple[_Posterior, Draws]:
    calibration, objective, regions = _locate(task, rate)
    if objective.is_summed:
        regions = mode_search.heaviest_mode_only(task, regions)
    draws = sampling.draw(task, objective, regions, calibration.start, task.run.draws)
    return _Posterior(calibration, objective, regions), draws


def _locate(task: Task, rate: float | Rate) -> _Posterior:
    """Calibrate the posterior and find its modes. A bounded loss may be fenced in around the first."""
    propriety.check_start(task, task.pilot.start)
    propriety.check_integrals(task, task.pilot.start[None])
    is_proper = not task.loss.bounded or propriety.is_proper(task, task.pilot.start)

    calibration = _calibrate(task, rate)
    objective, start = calibration.apply_to(task.objective), calibration.start
    if not has_useful_mode(task.problem):
        return _Posterior(calibration, objective, PosteriorModes([]))
    task.run.progress.stage("Finding the mode")
    if task.loss.bounded and (calibration.is_local or not is_proper):
        objective, regions = mode_search.restrict_to_basin(task, objective, start)
    elif calibration.adjustment is not None:
        mode = task.find_mode(objective, start)
        regions = PosteriorModes([mode] if mode.is_maximum else [])
    else:
        propriety.check_separation(task, start)
        regions = mode_search.find_all_modes(task, objective, start)
    return _Posterior(calibration, objective, regions)


def _calibrate(task: Task, rate: float | Rate) -> Calibration:
    """Apply the rule for the rate, or warn where the user's own number will not do what they may expect."""
    task.run.progress.stage("Calibrating")
    if isinstance(rate, Rate):
        rate._check_loss(task.loss)  # The log loss may have become a partial likelihood.
        return rate._calibrate(task)
    warn_of_shrunk_groups(task, rate)
    return Calibration(rate, task.pilot.start)


# Returning to the problem's own rows. A task may have had more, fewer or other rows, but only under a loss that
# reads them singly.


def _kept_frequency(problem: Problem, fitted: Fitted) -> np.ndarray:
    """The frequency of each of the problem's rows, or 0 if it was set aside as a gross error."""
    return problem.frequency if fitted.band is None else fitted.task.problem.frequency[: len(problem.index)]


def _weigh_rows(problem: Problem, fitted: Fitted, typical: np.ndarray) -> pd.Series:
    """How far each row was believed at the `typical` points. Of partitions, only discounted rows are listed."""
    task, loss = fitted.task, fitted.task.loss
    if problem.partitions is not None:
        return passes.discounted_rows(task, typical[0], is_screened=fitted.band is not None)
    believed = believed_weights(task, fitted.objective.in_memory(), typical)
    if loss._stretches_tails and problem.likelihood.form == "simulations":
        _note_stretched_tails(task, believed)
    if not loss._reads_rows_singly:
        return believed
    weights, present = np.zeros(len(problem.index)), problem.units.present
    weights[_kept_frequency(problem, fitted) > 0] = 1 if loss._is_log_loss else believed
    return pd.Series(weights[present], problem.index[present], name="weight")


def _note_stretched_tails(task: Task, weights: pd.Series) -> None:
    units = task.problem.units
    share = np.average(weights.to_numpy() < 0.1, weights=units.frequency[units.present])
    if share > 0.04:
        task.run.record.note(
            f"{share:.0%} of the rows are discounted, and the plain MMD makes up for them by stretching the model's "
            "tails, which biases scale and tail parameters. Robust() and losses.MMD(normalised=True) do not."
        )


def _on_rows_of(problem: Problem, fitted: Fitted) -> Fitted:
    """The fit on the rows that the problem holds in memory. Gross errors lack weight only in the sampled density."""
    task, sampled = fitted.task, fitted.objective.in_memory()
    own, unit_rate = replace(task.problem, partitions=None), task.objective.in_memory()
    if task.loss._reads_rows_singly and own.units is not problem.units:
        model = stand_ins.with_rows_of(own.model, problem.model)
        own = replace(own, model=model, data=problem.data, units=problem.units)
        unit_rate = unit_rate.replace(model=model, weights=on_device(problem.units.loss_weights))
        sampled = sampled.replace(
            model=model, weights=on_device(problem.scale * _kept_frequency(problem, fitted))
        )
    return replace(fitted, task=replace(task, problem=own, objective=unit_rate), objective=sampled)
