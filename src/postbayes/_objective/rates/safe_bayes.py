"""The rate under which each row is best predicted from the rows before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from postbayes._data.units import Units
from postbayes._engines.runtime.progress import Tick
from postbayes._errors import ModelError, plural
from postbayes._objective.rates import recursion, search
from postbayes._objective.rates.base import Calibration, Rate
from postbayes._objective.rates.particles import Particles
from postbayes._objective.rates.refusal import RefusedError
from postbayes._objective.rates.sequential import Course, Pass
from postbayes._objective.task import Task
from postbayes._validation import whole_number
from postbayes.losses._base import Loss, SiteScorer
from postbayes.losses._residual import Squared

_MOST_PARAMETERS = 64
_MOST_ROWS = 50_000
_MOST_COPIES = 10**7
_MOST_RERUNS = 8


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

    def __post_init__(self) -> None:
        search.checked_choice("SafeBayes", "score", self.score, ("R-log", "I-log", "R-square", "I-square"))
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
        if task.noise is not None:
            raise RefusedError(self, "a simulated loss is made accurate only near the fit to all the rows")
        units, is_log = task.problem.units, task.loss._is_log_loss
        if (self.skip or 1) >= units.count:
            raise RefusedError(self, f"{plural(units.count, units.noun)} leave nothing to predict")
        if task.problem.count > _MOST_COPIES:
            raise RefusedError(
                self, f"{plural(task.problem.count, 'row')} are too many to take one at a time"
            )
        usual = search.usual(task) if self.grid is None else Calibration(1.0, task.pilot.start)
        steps = usual.rate * (1 if is_log else 4) * 2.0 ** (np.arange(-24, 1) / 3)
        grid = steps if self.grid is None else np.array(self.grid)

        if form := task.problem.conjugate if is_log else None:
            tick = task.run.progress.stage("Predicting each row")
            totals, skip = recursion.scores(form, units, grid, self.score, self.skip or 0, tick)
            if skip > max(self.skip or 0, units.count / 2):
                reason = (
                    f"at the rate {grid[0]:.3g}, σ² has no posterior mean for the first {skip} {units.noun}s"
                )
                raise RefusedError(self, reason, 'Give the prior an a of 1 or more, or use the score "R-log"')
        else:
            totals, skip = self._by_particles(task, units, grid)
        best = _best(totals)
        if not np.isfinite(totals[best]):
            raise RefusedError(self, "its score is infinite at every rate", "Narrow the prior, or raise skip")

        task.run.record.note(
            f"SafeBayes took the {units.noun}s in the order given, and another order may give another rate."
            + f" It learnt from {plural(skip, units.noun)} without a score." * bool(skip)
        )
        search.report_edge(task, self, grid, best)
        if is_log:
            search.report_shrinking(task, grid[best])
        search.keep_curve(task, self, "rate", grid, f"total {self.score} score", totals, grid[best])
        task.run.record.choose(
            calibration=f"SafeBayes ({self.score}), {search.FOR_PREDICTION}",
            safe_bayes={"engine": "recursion" if form else "smc", "order": "as given", "skipped": skip},
        )
        return replace(usual, rate=float(grid[best]))

    def _by_particles(self, task: Task, units: Units, grid: np.ndarray) -> tuple[np.ndarray, int]:
        problem, size = task.problem, task.problem.model.size
        if size > _MOST_PARAMETERS or len(problem.index) > _MOST_ROWS:
            raise RefusedError(
                self,
                f"without a conjugate prior it takes at most {_MOST_PARAMETERS} parameters and "
                f"{_MOST_ROWS:,} rows",
                "Use a NormalInverseGamma prior, or rates.LeaveOneOut()",
            )
        judge, factor = task.objective, 1
        if self.score.endswith("square"):
            judge, factor = judge.replace(scorer=SiteScorer((Squared(),) * len(problem.y))), 2
        course = Course(task.objective, judge, self.score.startswith("I"), units)
        prior, stage = search.prior_draws(task, self, 4096), task.run.progress.stage

        def passes(chosen: np.ndarray, count: int, tick: Tick) -> dict[int, Pass]:
            found = {}
            for index in chosen.tolist():
                particles = Particles(prior[:: len(prior) // count].copy(), task.run.rng)
                found[index] = course.run(
                    particles, float(grid[index]), lambda share: tick((len(found) + share) / len(chosen))
                )
            return found

        count = 512 if size <= 16 else 1024 if size <= 32 else 2048
        found = passes(np.arange(len(grid)), count, stage("Predicting each row"))
        wild = np.any([found[index].wild() for index in found if grid[index] >= grid[-1] / 2], axis=0)
        scored = ~wild if self.skip is None else np.arange(units.count) >= self.skip
        if self.skip is None and scored.mean() < 0.5:
            raise RefusedError(
                self, "under so vague a prior most scores cannot be estimated", "Narrow the prior"
            )

        # The rates that chance could have kept from winning are run again, with more particles.
        _, rivals = _standings(found, scored)
        if len(rivals) > 1 and len(problem.index) * count <= 2**22:
            found |= passes(
                rivals[:_MOST_RERUNS], min(4 * count, len(prior)), stage("Checking the best rates")
            )
        totals, rivals = _standings(found, scored)
        if not 0.499 < np.min(spread := grid[rivals] / grid[rivals[0]]) <= np.max(spread) < 2.001:
            task.run.record.warn(
                f"SafeBayes chose {grid[rivals[0]]:.3g}, but within Monte Carlo error some rates from "
                f"{grid[rivals].min():.3g} to {grid[rivals].max():.3g} score as well."
            )
        if found[rivals[0]].memory > 0.7:
            task.run.record.warn("SafeBayes' particles moved too little, so its choice of rate is in doubt.")
        return factor * totals, int(np.sum(~scored))


def _standings(found: dict[int, Pass], scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each rate's total, and the best rate's position followed by those within Monte Carlo error of it."""
    totals, errors = np.array([each.total(scored) for each in found.values()]).T
    best = _best(totals)
    limits = totals[best] + 2.5 * np.hypot(errors, errors[best])
    near = [each for each in np.argsort(totals) if totals[each] < limits[each]]
    return totals, np.array([best, *(each for each in near if each != best)])


def _best(totals: np.ndarray) -> int:
    """The last of the lowest totals, which is that of the largest rate."""
    totals = np.where(np.isnan(totals), np.inf, totals)
    return int(np.flatnonzero(totals <= totals.min() + 1e-12 * abs(totals.min()))[-1])
