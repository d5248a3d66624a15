"""SafeBayes: the rate under which each row is best predicted from the rows before it.

The rule comes first. Its scores come from an exact recursion under a conjugate prior, and otherwise from
sequential Monte Carlo.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import digamma, softmax

from postbayes._data.units import Units
from postbayes._engines import smc
from postbayes._engines.runtime.compiling import PyTree, compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.runtime.progress import Tick
from postbayes._errors import FitError, ModelError, plural
from postbayes._models.problem import ConjugateForm
from postbayes._objective.objective import Objective
from postbayes._objective.rates import search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.minimiser import RefusedError
from postbayes._objective.task import Task
from postbayes._validation import whole_number
from postbayes.losses._base import Loss, SiteScorer
from postbayes.losses._residual import Squared

_MAX_PARAMETERS = 64
_MAX_ROWS = 50_000
_MAX_COPIES = 10**7
_MAX_RERUNS = 8
_ROWS_PER_CALL = 100
_UNITS_PER_CHUNK = 32
_PARTICLE_GROUPS = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class SafeBayes(Rate):
    """Minimise the total score of each row under the posterior of the rows before it.

    It aims at prediction when rows are few for the parameters, and does not calibrate intervals. The answer
    depends on the order of the rows. It is exact under a `NormalInverseGamma` prior; elsewhere it takes a
    run of sequential Monte Carlo for each rate.

    Attributes:
        score: `R-` averages over the posterior, and `I-` plugs in its mean. `log` is the update's own loss,
            and `square` the squared error.
        grid: The rates to try; ties go to the larger. By default 25 steps from 1 down to 1/256. For a loss
            other than the log loss they begin at four times the rate that `Gibbs` finds by default.
        skip: So many first rows (or clusters) are learnt from but not scored. By default only those go
            unscored whose scores do not exist, or cannot be estimated because a vague prior decides them.

    References:
        Grünwald and van Ommen (2017).
    """

    score: Literal["R-log", "I-log", "R-square", "I-square"] = "R-log"
    grid: Sequence[float] | np.ndarray | None = None
    skip: int | None = None

    _takes_design: ClassVar[tuple[str, ...]] = ("cluster",)

    def __post_init__(self) -> None:
        search.check_choice("SafeBayes", "score", self.score, ("R-log", "I-log", "R-square", "I-square"))
        if self.grid is not None:
            object.__setattr__(self, "grid", search.checked_grid("SafeBayes", "grid", self.grid))
        if self.skip is not None:
            object.__setattr__(self, "skip", whole_number("SafeBayes", "skip", self.skip, 0))

    def _check_loss(self, loss: Loss) -> None:
        search.require_sum(self, loss)
        if loss.bounded:
            raise ModelError(
                f"SafeBayes learns from the first rows alone, and {loss!r} is flat far from the data, so "
                "those cannot find the robust fit. rates.LeaveOneOut() aims at prediction, and keeps to it."
            )
        if loss._reads_parameters and self.score.endswith("square"):
            raise ModelError(
                f'{loss!r} fits no mean for the score "{self.score}". '
                f'"{self.score[0]}-log" scores the loss itself.'
            )

    def _calibrate(self, task: Task) -> Calibration:
        problem, units, is_log_loss = task.problem, task.problem.units, task.loss._is_log_loss
        if task.gradient_noise is not None:
            raise RefusedError(self, "a simulated loss is made accurate only near the fit to all the rows")
        if (self.skip or 1) >= units.count:
            raise RefusedError(self, f"{plural(units.count, units.noun)} leave nothing to predict")
        if problem.count > _MAX_COPIES:
            raise RefusedError(self, f"{plural(problem.count, 'row')} are too many to take one at a time")
        if self.grid is None:
            usual = search.usual_calibration(task)
            grid = usual.rate * (1 if is_log_loss else 4) * 2.0 ** (np.arange(-24, 1) / 3)
        else:
            usual, grid = Calibration(1.0, task.pilot.start), np.array(self.grid)

        form = problem.conjugate if is_log_loss else None
        totals, skipped = self._exact_totals(task, form, grid) if form else self._smc_totals(task, grid)
        best = _last_minimum(totals)
        if not np.isfinite(totals[best]):
            raise RefusedError(self, "its score is infinite at every rate", "Narrow the prior, or raise skip")

        note = (
            f"SafeBayes took the {units.noun}s in the order given, and another order may give another rate."
        )
        if skipped:
            note += f" It learnt from {plural(skipped, units.noun)} without a score."
        task.run.record.note(note)
        search.report_edge(task, self, grid, best)
        if is_log_loss:
            search.report_shrinking(task, grid[best])
        search.record_curve(task, self, "rate", grid, f"total {self.score} score", totals, grid[best])
        task.run.record.choose(
            calibration=f"SafeBayes ({self.score}), {search.FOR_PREDICTION}",
            safe_bayes={"engine": "recursion" if form else "smc", "order": "as given", "skipped": skipped},
        )
        return replace(usual, rate=float(grid[best]))

    def _exact_totals(self, task: Task, form: ConjugateForm, grid: np.ndarray) -> tuple[np.ndarray, int]:
        """Each rate's total score under a conjugate prior, and the number of first units that are not scored."""
        units, skip = task.problem.units, self.skip or 0
        if units.is_clustered:
            rows = np.argsort(units.codes, kind="stable")
            rows = np.repeat(rows, units.row_weights[rows].astype(int))
            places = units.codes[rows]
        else:
            rows, places = units.sequence, np.arange(units.count)
        begins_unit = np.diff(places, prepend=-1) > 0
        if self.score in ("I-log", "R-square"):  # These need the mean of σ², b / (a − 1), at every rate.
            undefined = int(np.sum(form.a + grid.min() * np.flatnonzero(begins_unit) / 2 <= 1))
            if undefined > max(skip, units.count / 2):
                reason = f"at the rate {grid[0]:.3g}, σ² has no posterior mean for the first {undefined} {units.noun}s"
                raise RefusedError(self, reason, 'Give the prior an a of 1 or more, or use the score "R-log"')
            skip = max(skip, undefined)

        parts = form.mean, form.root.T, form.a, form.b
        prior = _NormalInverseGamma(*(np.array([part] * len(grid)) for part in parts))
        state = prior, (prior if units.is_clustered else None)
        tick, totals = task.run.progress.stage("Predicting each row"), np.zeros(len(grid))
        for first in range(0, len(rows), _ROWS_PER_CALL):
            positions = np.arange(first, first + _ROWS_PER_CALL)
            block = np.minimum(positions, len(rows) - 1)
            x, y = form.x[rows[block]], form.y[rows[block]]
            state, predictions = _predict_and_update(state, grid, x, y, begins_unit[block])
            is_scored = (places[block] >= skip) & (positions < len(rows))
            totals += _conjugate_scores(self.score, *predictions)[is_scored].sum(axis=0)
            tick(min(1.0, (first + _ROWS_PER_CALL) / len(rows)))
        return totals, skip

    def _smc_totals(self, task: Task, grid: np.ndarray) -> tuple[np.ndarray, int]:
        """Each rate's total score under any prior, and the number of units that are not scored."""
        problem, record, size = task.problem, task.run.record, task.problem.model.size
        if size > _MAX_PARAMETERS or len(problem.index) > _MAX_ROWS:
            reason = f"without a conjugate prior it takes at most {_MAX_PARAMETERS} parameters and {_MAX_ROWS:,} rows"
            raise RefusedError(self, reason, "Use a NormalInverseGamma prior, or rates.LeaveOneOut()")
        if self.score.endswith("square") and problem.likelihood.is_censored:
            raise RefusedError(self, "a censored row has no squared error", "Use one of its log scores")
        scoring, factor = task.objective, 1
        if self.score.endswith("square"):  # The loss `Squared` is half of the squared error.
            scoring, factor = scoring.replace(scorer=SiteScorer((Squared(),) * len(problem.y))), 2
        prequential = _Prequential(task.objective, scoring, self.score.startswith("I"), problem.units)
        prior = search.prior_draws(task, self, 4096)
        passes: dict[int, _Pass] = {}

        def run_passes(indices: Sequence[int], particles: int, stage: str) -> None:
            tick, points = task.run.progress.stage(stage), prior[:: len(prior) // particles]
            for done, index in enumerate(indices):

                def tick_pass(share: float, done: int = done) -> None:
                    tick((done + share) / len(indices))

                passes[index] = prequential.run(points, float(grid[index]), task.run.rng, tick_pass)

        particles = 512
        while particles < 32 * size:
            particles *= 2
        run_passes(range(len(grid)), particles, "Predicting each row")
        if self.skip is None:
            high_rates = np.flatnonzero(grid >= grid[-1] / 2).tolist()
            is_scored = ~np.any([passes[index].is_lost_in_noise() for index in high_rates], axis=0)
            if is_scored.mean() < 0.5:
                reason = "under so vague a prior most scores cannot be estimated"
                raise RefusedError(self, reason, "Narrow the prior")
        else:
            is_scored = np.arange(problem.units.count) >= self.skip

        # The rates that chance could have kept from winning are run again, with more particles.
        totals, contenders = _rank_rates(passes, is_scored)
        if len(contenders) > 1 and len(problem.index) * particles <= 2**22:
            run_passes(contenders[:_MAX_RERUNS], min(4 * particles, len(prior)), "Checking the best rates")
            totals, contenders = _rank_rates(passes, is_scored)
        best, lowest, highest = grid[contenders[0]], grid[contenders].min(), grid[contenders].max()
        if lowest / best <= 0.499 or highest / best >= 2.001:
            record.warn(
                f"SafeBayes chose {best:.3g}, but within Monte Carlo error some rates from "
                f"{lowest:.3g} to {highest:.3g} score as well."
            )
        if passes[contenders[0]].autocorrelation > 0.7:
            record.warn("SafeBayes' particles moved too little, so its choice of rate is in doubt.")
        return factor * totals, int(np.sum(~is_scored))


def _last_minimum(totals: np.ndarray) -> int:
    """The position of the lowest total. Ties go to the last, which is that of the largest rate."""
    totals = np.where(np.isnan(totals), np.inf, totals)
    return int(np.flatnonzero(totals <= totals.min() + 1e-12 * abs(totals.min()))[-1])


# The recursion under a conjugate prior


class _NormalInverseGamma(NamedTuple):
    """A posterior for each rate: σ² ~ IG(a, b), and β ~ N(mean, σ² rootᵀ root), which rounding cannot break."""

    mean: Array | np.ndarray
    root: Array | np.ndarray
    a: Array | np.ndarray
    b: Array | np.ndarray


@compiled
def _predict_and_update(state: PyTree, rates: Array, x: Array, y: Array, begins_unit: Array) -> PyTree:
    """Predict and then learn each row, and return the last state with the arguments of `_conjugate_scores`.

    The state is the current posterior and, if there are clusters, the one that stood at the cluster's start.
    """

    def step(state: PyTree, row: tuple[Array, ...]) -> PyTree:
        (current, before_cluster), (x, y, begins_unit) = state, row
        past = current
        if before_cluster is not None:
            past = before_cluster = jax.tree.map(partial(jnp.where, begins_unit), current, before_cluster)
        prediction = (y - past.mean @ x) ** 2, jnp.sum((past.root @ x) ** 2, axis=1), past.a, past.b
        return (_potter_update(current, rates, x, y), before_cluster), prediction

    return jax.lax.scan(step, state, (x, y, begins_unit))


def _potter_update(posterior: _NormalInverseGamma, rates: Array, x: Array, y: Array) -> _NormalInverseGamma:
    """Learn one row by Potter's square-root form of V' = V − g V x xᵀ V, with g = rate / (1 + rate xᵀ V x)."""
    root_x, residual = posterior.root @ x, y - posterior.mean @ x
    gain = rates / (1 + rates * jnp.sum(root_x**2, axis=1))
    covariance_x = jnp.einsum("ki,kij->kj", root_x, posterior.root)
    shrink = gain / (1 + jnp.sqrt(gain / rates))
    return _NormalInverseGamma(
        posterior.mean + (gain * residual)[:, None] * covariance_x,
        posterior.root - (shrink[:, None] * root_x)[:, :, None] * covariance_x[:, None, :],
        posterior.a + rates / 2,
        posterior.b + gain * residual**2 / 2,
    )


@np.errstate(all="ignore")
def _conjugate_scores(
    score: str, squared_error: np.ndarray, leverage: np.ndarray, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """The scores, shaped (rows, rates). The error is that of the posterior mean, and the leverage is xᵀ V x."""
    if score == "R-log":
        return (np.log(2 * np.pi * b) - digamma(a) + a / b * squared_error + leverage) / 2
    variance = b / (a - 1)
    if score == "I-log":
        return (np.log(2 * np.pi * variance) + squared_error / variance) / 2
    return squared_error + variance * leverage if score == "R-square" else squared_error


# Sequential Monte Carlo from the prior through the rows


class _Pass(NamedTuple):
    """The result of one pass through the data, at one rate.

    Attributes:
        scores: Each unit's score, under the posterior of those before it.
        errors: Shaped (groups, units): what each group of particles adds to each score's Monte Carlo error.
        stages: The first unit of each stage. Units of one stage share their particles, and so their errors.
        autocorrelation: How far the particles failed to move in a typical stage, from 0 to 1.
    """

    scores: np.ndarray
    errors: np.ndarray
    stages: list[int]
    autocorrelation: float

    @np.errstate(all="ignore")
    def total(self, is_scored: np.ndarray) -> tuple[float, float]:
        """The total score of some units, and its Monte Carlo error."""
        by_stage = np.add.reduceat(np.where(is_scored, self.errors, 0), self.stages, axis=1)
        return self.scores[is_scored].sum(), np.sqrt(np.sum(by_stage**2))

    @np.errstate(all="ignore")
    def is_lost_in_noise(self) -> np.ndarray:
        """Whether each unit's score is lost in Monte Carlo error, as it is while a vague prior still decides it.

        An outlier's score is large too, but is known to a small share of itself.
        """
        low, median, high = np.quantile(self.scores, [0.1, 0.5, 0.9], method="nearest")
        allowed = np.maximum(min(high - low, 10 * (median - low)), 0.03 * np.abs(self.scores - median))
        return ~(np.sqrt(np.sum(self.errors**2, axis=0)) <= allowed)


def _rank_rates(passes: dict[int, _Pass], is_scored: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Each rate's total, and the best rate's position followed by those within Monte Carlo error of it."""
    totals, errors = np.array([one_pass.total(is_scored) for one_pass in passes.values()]).T
    best = _last_minimum(totals)
    is_close = totals < totals[best] + 2.5 * np.hypot(errors, errors[best])
    rivals = [index for index in np.argsort(totals).tolist() if is_close[index] and index != best]
    return totals, [best, *rivals]


@dataclass(frozen=True)
class _Prequential:
    """Scores the units in order, each under the posterior of those before it.

    Attributes:
        objective: The loss that the posterior learns by.
        scoring: The loss that it is scored by.
        at_mean: Whether the score is taken at the posterior's mean, and not averaged over the posterior.
    """

    objective: Objective
    scoring: Objective
    at_mean: bool
    units: Units

    def run(self, points: np.ndarray, rate: float, rng: np.random.Generator, tick: Tick) -> _Pass:
        """Score every unit at one rate, starting from draws of the prior."""
        order, kernel = self.units.sequence, smc.CrankNicolson()
        scores, errors, stages, done = [], [], [], 0
        while done < order.size:
            stage_scores, stage_errors = self._score_stage(points, rate, order[done:])
            scores.append(stage_scores)
            errors.append(stage_errors)
            stages.append(done)
            done += len(stage_scores)
            if done < order.size:
                known, new = order[: stages[-1]], order[stages[-1] : done]
                particles = smc.Particles(points, self._path(rate, known, new), rng)
                try:
                    particles.temper(kernel)
                except FitError as error:
                    raise FitError(
                        "The particles could not follow the posterior from one row to the next. Narrow the prior."
                    ) from error
                points = particles.points
            tick(done / order.size)
        autocorrelation = float(np.median(kernel.autocorrelations or [0]))
        return _Pass(np.hstack(scores), np.hstack(errors), stages, autocorrelation)

    def _path(self, rate: float, known: np.ndarray, new: np.ndarray) -> smc.Path:
        """The path from the posterior of the known units to that of the new ones too."""
        copies = [np.bincount(part, minlength=self.units.copies.size) for part in (known, new)]
        both = self.objective.replace(weights=np.array([self.units.weights(part) for part in copies]))

        def path(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            log_prior, losses = search.prior_and_loss(both, points)
            return log_prior - rate * losses[:, 0], -rate * losses[:, 1]

        return path

    @np.errstate(all="ignore")
    def _score_stage(
        self, points: np.ndarray, rate: float, ahead: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next units' scores and errors by reweighting alone, while half of the particles stay effective."""
        losses = self._unit_losses(self.objective, points)
        totals, chunks = np.zeros((len(points), 1)), []
        for first in range(0, min(ahead.size, 2**22 // len(points)), _UNITS_PER_CHUNK):
            chunk = ahead[first : first + _UNITS_PER_CHUNK]
            totals = np.cumsum(np.hstack([totals[:, -1:], losses[:, chunk]]), axis=1)
            weights = softmax(-rate * totals[:, :-1], axis=0)
            is_usable = np.logical_and.accumulate(np.sum(weights**2, axis=0) < 2 / len(points))
            chunks.append(weights[:, is_usable])
            if not is_usable.all():
                break
        weights = np.hstack(chunks)
        scored = ahead[: weights.shape[1]]
        if self.at_mean:
            return self._score_at_means(points, weights, scored)
        if self.scoring is not self.objective:
            losses = self._unit_losses(self.scoring, points)
        scores = np.sum(weights * losses[:, scored], axis=0, where=weights > 0)
        deviations = np.where(weights > 0, weights * (losses[:, scored] - scores), 0)
        return scores, deviations.reshape(_PARTICLE_GROUPS, -1, scored.size).sum(axis=1)

    def _score_at_means(
        self, points: np.ndarray, weights: np.ndarray, scored: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The score at each unit's posterior mean, and how far each group of particles moves it."""
        means = weights.T @ points
        groups = zip(np.split(weights, _PARTICLE_GROUPS), np.split(points, _PARTICLE_GROUPS), strict=True)
        shifted = [means + w.T @ group - w.sum(axis=0)[:, None] * means for w, group in groups]
        centres, units = np.vstack([means, *shifted]), np.tile(scored, _PARTICLE_GROUPS + 1)
        losses = [
            self._unit_losses(self.scoring, centres[block])[np.arange(block.size), units[block]]
            for block in np.array_split(np.arange(units.size), math.ceil(units.size / 512))
        ]
        scores = np.concatenate(losses).reshape(_PARTICLE_GROUPS + 1, -1)
        return scores[0], scores[1:] - scores[0]

    def _unit_losses(self, objective: Objective, points: np.ndarray) -> np.ndarray:
        """The losses, shaped (points, distinct units); infinite where they are undefined."""
        size = block_size(objective.cost, 2**19, 128 if self.at_mean else 512)
        losses = self.units.totals(in_blocks(partial(_row_losses, objective), points, size))
        return np.where(np.isnan(losses), np.inf, losses)


@compiled
def _row_losses(objective: Objective, points: Array) -> Array:
    return jax.vmap(objective.losses)(points)
