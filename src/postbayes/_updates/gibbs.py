"""Posteriors of the form prior × exp(−rate × loss): Bayes, power, Gibbs and the robust preset."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._errors import ModelError
from postbayes._models.model import Capability
from postbayes._models.problem import ExactPosterior, Problem
from postbayes._objective import landscape, propriety, sampling
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.quadratic import Quadratic
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.default import Default, warn_of_shrunk_groups
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._objective.robust.reading import robust_task
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task, prepare, refuse_unassigned
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update, believed_weights, predicts
from postbayes._updates.powers import choose_power
from postbayes._validation import number
from postbayes.losses._base import Loss, check_loss
from postbayes.losses._density import Log
from postbayes.losses._distances import MMD
from postbayes.losses._score_based import ScoreMatching, Stein

_MOST_STEIN_ROWS = 5000

_SAMPLED_OR_EXACT = Capability.PARAMETERS | Capability.EXACT_CONDITIONING
_FEW_MODES = Need(
    Capability.IDENTIFIED,
    refusal="A network's posterior has countless modes, and no sampler here converges on it. Use Variational(), "
    "Flow() or Ensemble(); to resist outliers, Variational(losses.Beta(), rate=1). For a linear model, "
    "use the formula alone.",
)

_Drawn = tuple[Calibration, Objective, landscape.Landscape, sampling.Draws]


@dataclass(frozen=True)
class Bayes(Update):
    r"""The ordinary posterior, $\propto p(y \mid \theta)\, \pi(\theta)$."""

    _is_bayes: ClassVar[bool] = True

    def _requires(self) -> Requirements:
        return Requirements(
            (Need(_SAMPLED_OR_EXACT, "Bayes()"), Need(Capability.LIKELIHOOD, "Bayes()"), _FEW_MODES)
        )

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

    def _requires(self) -> Requirements:
        # A rule for the rate needs the derivatives of the loss.
        fitted_by = Capability.PARAMETERS if isinstance(self.rate, Rate) else _SAMPLED_OR_EXACT
        return Requirements((Need(fitted_by, repr(self)), Need(Capability.LIKELIHOOD, "Power"), _FEW_MODES))

    def _run(self, problem: Problem, run: Run) -> Outcome:
        return _tempered(problem, self.rate, run)


@dataclass(frozen=True)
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

    @property
    def _rate_for_simulations(self) -> float | None:
        return self.rate if isinstance(self.rate, float) else None

    def _requires(self) -> Requirements:
        return Requirements((Need(Capability.PARAMETERS, repr(self)), _FEW_MODES, Need.of_loss(self.loss)))

    def _run(self, problem: Problem, run: Run) -> Outcome:
        return _gibbs(problem, self.loss, Default() if self.rate is None else self.rate, run)


@dataclass(frozen=True)
class Robust(Update):
    """A posterior that resists outliers and has calibrated intervals, with nothing to set.

    It takes one of two readings, and says which. If the bulk of the rows has the family's shape, it fits
    `losses.Beta(0.25)` from a high-breakdown start, without any bad leverage points. If the noise is skewed, uneven
    or overdispersed, or there are few rows for each coefficient, that loss would miss the mean. Gross errors are
    then set aside, and `losses.Log()` is fitted to the other rows. Both are calibrated by the sandwich.

    The beta loss needs a likelihood. So a `Simulator` gets `losses.MMD(normalised=True)` instead, and an
    `Unnormalised` model `losses.Stein()`, or beyond 5,000 rows `losses.ScoreMatching()`.
    """

    def _requires(self) -> Requirements:
        return Requirements((Need(_SAMPLED_OR_EXACT, "Robust()"), _FEW_MODES))

    def _run(self, problem: Problem, run: Run) -> Outcome:
        if problem.exact is not None:
            return _exact_outcome(problem.exact.condition(run, robust=True), 1.0)
        if not problem.has_density:
            loss = _robust_without_likelihood(problem)
            run.record.note(f"The model has no likelihood, so Robust() uses the loss {loss!r}.")
            return _gibbs(problem, loss, Default(), run)
        refuse_unassigned(problem)
        run.progress.stage("Finding a start")
        task, band = robust_task(problem, run)
        return with_gross_errors(_posterior(task, Default()), problem.frequency, band)


def with_gross_errors(outcome: Outcome, frequency: np.ndarray, band: Band | None) -> Outcome:
    """Put back the rows that a robust fit set aside. They are rows of the problem, with no weight in the objective."""
    if band is None:
        return outcome
    assert outcome.fitted is not None
    task, present = outcome.fitted.task, frequency > 0
    weights = np.zeros(frequency.size)
    weights[task.problem.frequency > 0] = outcome.weights
    task = replace(
        task,
        problem=task.problem.with_frequency(frequency),
        objective=task.objective.replace(weights=on_device(task.problem.scale * frequency)),
    )
    return replace(
        outcome,
        weights=pd.Series(weights[present], task.problem.index[present], name="weight"),
        fitted=replace(outcome.fitted, task=task, band=band),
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
    return Stein() if problem.count <= _MOST_STEIN_ROWS else ScoreMatching()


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


def _gibbs(problem: Problem, loss: Loss, rate: float | Rate, run: Run) -> Outcome:
    """Bind the loss, and draw from its posterior."""
    if not (loss._is_log_loss and rate == 1):
        refuse_unassigned(problem)
    run.progress.stage("Finding a start")
    if loss._power_rule:
        task = choose_power(problem, loss, rate if isinstance(rate, float) else 1.0, run)
    else:
        task = prepare(problem, loss, run, rate=rate if isinstance(rate, float) else None)
    return _posterior(task, rate)


def _posterior(task: Task, rate: float | Rate) -> Outcome:
    """Choose the rate, survey the posterior, and draw from it."""
    loss = task.loss
    calibration, objective, found, draws = _closed_form(task, rate) or _sampled(task, rate)
    sampling.report(task, draws)
    propriety.check_draws(task, objective, draws.theta)
    landscape.check_fence(task, objective, draws.theta)
    propriety.check_integrals(task, draws.theta[:: max(1, len(draws.theta) // 3)])

    # Rows are judged at the mode if there is one, where chance in the draws cannot tip a row over.
    peak = found.peaks[0].theta if len(found.peaks) == 1 else None
    typical = objective.warped(draws.theta[:: max(1, len(draws.theta) // 64)] if peak is None else peak[None])
    weights = believed_weights(task, objective, typical)
    propriety.check_spikes(task, typical[0])
    if loss._stretches_tails and task.problem.likelihood.form == "simulations":
        _note_stretched_tails(task, weights)

    count = task.run.draws
    return Outcome(
        draws={name: each[:count] for name, each in draws.values.items()},
        chains=len(draws.sample.theta) if len(draws.theta) == count else 1,
        diagnostics=draws.diagnostics,
        weights=weights,
        rate=float(calibration.rate),
        predicts=predicts(task),
        fitted=Fitted(task, objective, draws.theta[:count], peak),
    )


def _note_stretched_tails(task: Task, weights: pd.Series) -> None:
    units = task.problem.units
    share = np.average(weights.to_numpy() < 0.1, weights=units.frequency[units.present])
    if share > 0.04:
        task.run.record.note(
            f"{share:.0%} of the rows are discounted, and the plain MMD makes up for them by stretching the model's "
            "tails, which biases scale and tail parameters. Robust() and losses.MMD(normalised=True) do not."
        )


def _sampled(task: Task, rate: float | Rate) -> _Drawn:
    loss, start = task.loss, task.pilot.start
    propriety.check_start(task, start)
    propriety.check_integrals(task, start[None])
    is_proper = not loss.bounded or propriety.is_proper(task, start)

    calibration = _calibrated(task, rate)
    objective, found = surveyed(task, calibration, is_proper)
    return (
        calibration,
        objective,
        found,
        sampling.draw(task, objective, found, calibration.start, task.run.draws),
    )


def surveyed(task: Task, calibration: Calibration, is_proper: bool) -> tuple[Objective, landscape.Landscape]:
    """The posterior under a calibration, fenced in if its loss is bounded, and where its mass lies."""
    objective, start = calibration.applied_to(task.objective), calibration.start
    if not has_useful_mode(task.problem):
        found = landscape.Landscape([])
    elif task.loss.bounded and (calibration.is_local or not is_proper):
        objective, found = landscape.basin(task, objective, start)
    elif calibration.warp is not None:
        found = landscape.Landscape([mode] if (mode := task.find_mode(objective, start)).is_maximum else [])
    else:
        propriety.check_separation(task, start)
        found = landscape.whole(task, objective, start)
    return objective, found


def _closed_form(task: Task, rate: float | Rate) -> _Drawn | None:
    """Independent draws, if the loss is quadratic and the prior Gaussian."""
    if task.run.engine != "auto" or (form := Quadratic.of(task)) is None:
        return None
    calibration = _calibrated(form.condensed() if isinstance(rate, Default | Sandwich) else task, rate)
    objective = calibration.applied_to(task.objective)
    sample = form.sample(objective, sampling.chain_length(task.run.draws))
    return sample and (calibration, objective, landscape.Landscape([]), sampling.diagnosed(task, sample))


def _calibrated(task: Task, rate: float | Rate) -> Calibration:
    task.run.progress.stage("Calibrating")
    return rate._calibrate(task) if isinstance(rate, Rate) else fixed(task, rate)


def fixed(task: Task, rate: float) -> Calibration:
    """A rate that the user chose, with a warning where it will not do what they may expect."""
    if task.problem.units.is_clustered:
        task.run.record.warn(
            "cluster has no effect at a fixed rate, so these intervals treat the rows as independent. "
            "Gibbs(losses.Log()) and Robust() calibrate them by cluster."
        )
    warn_of_shrunk_groups(task, rate)
    return Calibration(rate, task.pilot.start)
