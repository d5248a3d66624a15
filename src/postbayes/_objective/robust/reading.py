"""Decide what a robust fit should describe, and set up the task that `Robust()` samples.

The beta loss describes the bulk of the rows. That is the model's mean only if the bulk has the family's shape. If
it has not, gross errors are judged against the data's own tails, and the log loss is fitted to the other rows.
A large regression is read on a sample of its rows, and what was learnt is applied a block at a time.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from postbayes._data import scales
from postbayes._engines import modes
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.record import Record
from postbayes._errors import plural
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._models.regression.stand_ins import sampled_rows, select_rows
from postbayes._objective import mode_search, pilots, propriety
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.robust import levels, leverage, misfit, tails
from postbayes._objective.robust.censored import read_censored_rows
from postbayes._objective.robust.misfit import Cause
from postbayes._objective.robust.residuals import FAR, Band, Residuals
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import modelled_zeros
from postbayes.losses._density import Beta, Log

_ROWS_PER_COEFFICIENT = 8
"""With fewer, the beta loss can shrink the noise around part of the rows."""

_WEAK_PRIOR_RATE = 100.0
"""The rate of the fits made here. The prior then only holds what no row does, and is not blamed on the data."""

_MAX_REFITS = 6

_ZEROS = Cause(
    "loss", "the zeros have a model of their own, whose misfit the beta loss would pass on to the rest"
)
_SPIKE = Cause("loss", "the fitted density has a spike, whose few rows would rule the beta loss")
_MEAN_ALONE = Cause("loss", "the family describes only the mean")
_ONLY_RISKS = Cause("loss", "the response is only 0 or 1, so the Poisson loss describes only its mean")
_FIXED_EFFECTS = Cause(
    "loss", "the model has fixed effects, around which the beta loss could shrink the noise"
)


@dataclass(frozen=True)
class Reading:
    """How to fit a table robustly.

    Attributes:
        start: A fit that the gross errors have not moved.
        cause: Why the log loss should be fitted. If it is None, the beta loss should.
        band: Rows outside it are set aside. None if the beta loss can be left to discount them.
        rival: The beta loss's mode on all the rows, if that follows rows which are set aside.
    """

    start: np.ndarray
    cause: Cause | None = None
    band: Band | None = None
    rival: np.ndarray | None = None


def robust_task(problem: Problem, run: Run, count: int | None = None) -> tuple[Task, Band | None]:
    """The task of `Robust()`, whose gross errors have frequency 0, and the band that found them.

    If the problem holds only a sample of a table, `count` is the size of the whole.
    """
    if problem.profile is None:
        reading, task = read(problem, run, count or problem.count)
    else:
        reading, task = _read_fixed_effects(problem), None
    is_error = np.zeros(len(problem.index), dtype=bool)
    if reading.band is not None:
        is_error = gross_errors(problem, reading.band)
    frequency = problem.frequency * ~is_error
    if task is not None and reading.rival is not None:
        mode_search.report_rivals(task, task.objective, reading.start, [reading.rival])
    _report(reading, problem, run.record, int(is_error.sum()) if count is None else None)

    if task is None or reading.cause is not None:
        run.record.choices.pop("unit", None)
        task = prepare(problem.with_frequency(frequency), Log(), run)
    elif reading.band is not None:
        task = replace(
            task,
            problem=task.problem.with_frequency(frequency),
            objective=task.objective.replace(weights=on_device(problem.scale * frequency)),
            pilot=replace(task.pilot, start=reading.start),
        )
    return task, reading.band


def read(problem: Problem, run: Run, count: int) -> tuple[Reading, Task | None]:
    """The reading of a table of `count` rows, and the beta loss's task on the problem's rows if it was needed."""
    if problem.profile is not None:
        return _with_misfit(problem, _read_fixed_effects(problem)), None
    if problem.likelihood.is_censored:
        sample = _sample_of(problem)
        cause, band = read_censored_rows(sample, _log_objective(sample), count)
        return Reading(band.theta, cause, band), None
    if problem.regression is not None and FAMILIES[problem.regression.family].models_zeros:
        return _read_positive_rows(_sample_of(problem), count), None
    reader = _Reader(_sample_of(problem), count)
    reading = reader.read_mean_alone() or reader.read_ties()
    if reading is not None:
        return reading, None
    task = prepare(problem, Beta(0.25), run)
    sample = _sample_of(task.problem)
    objective = task.objective.replace(model=sample.model, weights=on_device(sample.scale * sample.frequency))
    return _Reader(sample, count).read(replace(task, problem=sample, objective=objective)), task


def _read_positive_rows(problem: Problem, count: int) -> Reading:
    """The reading of a regression whose zeros have a parameter of their own. Only its positive rows are judged."""
    positive = problem.with_frequency(problem.frequency * ~modelled_zeros(problem))
    return _Reader(positive, round(count * positive.count / problem.count)).read_beside_zeros(problem)


def _read_fixed_effects(problem: Problem) -> Reading:
    """The reading of a regression with fixed effects. Its band only sketches the one by which `levels` found errors."""
    assert problem.profile is not None
    assert problem.pilot is not None
    start = problem.pilot.start
    return Reading(
        start, _FIXED_EFFECTS, Band(start, np.zeros((0, 0)), *levels.without_errors(problem.profile).cuts)
    )


def _with_misfit(problem: Problem, reading: Reading) -> Reading:
    """That reading with any way in which the rows depart from the family, unless errors have moved their effects."""
    assert problem.profile is not None
    assert reading.band is not None
    is_error = gross_errors(problem, reading.band)
    if is_error.any() and problem.profile.is_error is None:
        return reading
    sample = _sample_of(problem.with_frequency(problem.frequency * ~is_error))
    rows = Residuals.at(sample.model, reading.start)
    if _has_no_shape(rows):
        return reading
    cause = misfit.wrong_shape(rows, sample.frequency) or misfit.uneven_noise(sample, rows, sample.frequency)
    return replace(reading, cause=cause or reading.cause)


def _report(reading: Reading, problem: Problem, record: Record, errors: int | None) -> None:
    """Tell the user which reading was taken. The number of errors is None if only a sample has been seen."""
    cause = reading.cause
    record.choose(reading="bulk" if cause is None else "mean")
    if cause is None:
        record.note("Robust() read the bulk of the rows as the model says, and fitted it by the beta loss.")
        if reading.band is not None:
            record.note(
                "It first set aside the rows that are far out in the predictors and disagree with the rest."
            )
        return
    if errors is None:
        rest = "the rows that are not gross errors"
    elif errors:
        rest = f"all but {plural(errors, 'gross error')}"
    else:
        rest = "all the rows, none of which is a gross error"
    read_mean = "" if problem.likelihood.is_censored else "read the mean, and "
    record.note(f"Robust() found that {cause.text}. So it {read_mean}fitted the log loss to {rest}.")
    if problem.likelihood.may_separate and not has_useful_mode(problem):
        record.warn(
            f"With group effects, the intervals do not allow for this: {cause.text}. They may be too narrow, "
            f"so {cause.remedy}."
        )


class _Reader:
    """The steps of reading a problem, whose rows may be a sample of a table of `count` rows.

    Throughout, `believed` says how many copies of each row are not suspected of being errors.
    """

    def __init__(self, problem: Problem, count: int) -> None:
        self.problem, self.frequency, self.count = problem, problem.frequency, count
        self._design = self._distance = np.zeros(0)

    def read(self, task: Task) -> Reading:
        """Read the rows at the fit of the beta loss, whose task this is."""
        problem, start = self.problem, task.pilot.start
        if not has_useful_mode(problem):
            return self._read_without_mode(task)
        objective = on_device(task.objective.replace(rate=_WEAK_PRIOR_RATE))
        mode = modes.find_mode(objective, start, steps=40)
        initial = Residuals.at(problem.model, mode.theta if mode.is_maximum else start)
        if not self._has_scores(initial):
            return Reading(start)
        if cause := misfit.fits_only_zeros(problem, initial):
            return self._read_by_log_loss(cause, Residuals.at(problem.model, start), 0.0)

        rows, band = leverage.forward_search(problem, objective, initial, self._outlyingness(initial))
        is_bad_leverage = np.zeros(rows.y.size, dtype=bool) if band is None else band.excludes(rows)
        cause = None
        if not _has_no_shape(rows):
            cause, rows, band = self._check_shape(task, rows, band)
        if band is None:
            return Reading(rows.theta, cause)
        was_followed = (np.abs(initial.least_scores) < FAR) & (self.frequency > 0)
        is_rival = mode.is_maximum and (was_followed & is_bad_leverage & band.excludes(rows)).any()
        return Reading(rows.theta, cause, band, mode.theta if is_rival else None)

    def read_mean_alone(self) -> Reading | None:
        """Read a regression under the Poisson loss whose rows are amounts, or 0 and 1, and so have no Poisson shape."""
        problem = self.problem
        if problem.pilot is None or problem.regression is None:
            return None
        family, start = FAMILIES[problem.regression.family], problem.pilot.start
        if family.is_quasi:
            rows = Residuals.at(problem.model, start, with_gradients=has_useful_mode(problem))
            return self._read_by_log_loss(_MEAN_ALONE, rows, self._common_inner_value(rows))
        return Reading(start, _ONLY_RISKS) if problem.regression.is_of_risk_ratios else None

    def read_ties(self) -> Reading | None:
        """Read a regression whose response often takes one value, onto which the beta loss would collapse."""
        problem, frequency = self.problem, self.frequency
        if problem.pilot is None or problem.likelihood.may_separate:
            return None
        y = problem.y[0]
        if tails.common_value(y, frequency) is None:
            return None
        rows = Residuals.at(problem.model, problem.pilot.start, with_gradients=has_useful_mode(problem))
        value = self._common_inner_value(rows)
        if value is None:
            return None
        text = f"{np.average(y == value, weights=frequency):.0%} of the responses are exactly {value:g}"
        return self._read_by_log_loss(
            Cause("shape", text, "model that value apart from the others"), rows, value
        )

    def _read_by_log_loss(self, cause: Cause, rows: Residuals, value: float | None) -> Reading:
        """Read the rows without the beta loss, from their residuals at the robust start and any common `value`."""
        problem, frequency, y = self.problem, self.frequency, self.problem.y[0]
        if not has_useful_mode(problem):
            return Reading(rows.theta, cause, self._band_of_tails(rows, frequency))

        # The robust start may pass through the tied rows alone. The log loss, without wild responses, does not.
        others = y[scales.representatives(frequency * (y != value), MAX_ROWS)]
        others = others + tails.rounding_noise(y[frequency > 0], others.size)
        is_tame = (y >= -tails.upper_cut(-others, self.count)) & (y <= tails.upper_cut(others, self.count))
        tame = problem.with_frequency(frequency * (is_tame | (y == value)))
        rows = _fit_log_loss(tame, rows.theta)
        distance = leverage.outlyingness(rows.design, tame.frequency)
        rows, band = leverage.forward_search(tame, _log_objective(tame), rows, distance)
        believed = tame.frequency if band is None else tame.frequency * ~band.excludes(rows)
        return Reading(rows.theta, cause, self._band_of_tails(rows, believed))

    def read_beside_zeros(self, whole: Problem) -> Reading:
        """Read the positive rows of the `whole` problem, at the log loss's fit of all its rows but the gross errors."""
        assert whole.pilot is not None
        rows = Residuals.at(whole.model, whole.pilot.start, with_gradients=has_useful_mode(whole))
        band = self._band_of_tails(rows, self.frequency)
        if not has_useful_mode(whole):
            return Reading(rows.theta, _ZEROS, band)

        def outside(band: Band | None, rows: Residuals) -> np.ndarray:
            return np.zeros(rows.y.size, dtype=bool) if band is None else band.excludes(rows)

        # The robust start names the first suspects, and the forward search adds any bad leverage points.
        is_error = outside(band, rows)
        kept = whole.with_frequency(whole.frequency * ~is_error)
        rows = _fit_log_loss(kept, rows.theta)
        rows, band = leverage.forward_search(kept, _log_objective(kept), rows, self._outlyingness(rows))
        is_error |= outside(band, rows)
        for _ in range(_MAX_REFITS):
            rows = _fit_log_loss(whole.with_frequency(whole.frequency * ~is_error), rows.theta)
            band = self._band_of_tails(rows, self.frequency * ~is_error)
            was_error, is_error = is_error, outside(band, rows)
            if np.array_equal(was_error, is_error):
                break
        believed = self.frequency * ~is_error
        cause = misfit.wrong_shape(rows, believed) or misfit.uneven_noise(self.problem, rows, believed)
        return Reading(rows.theta, cause or _ZEROS, band)

    def _read_without_mode(self, task: Task) -> Reading:
        """Read a model with effects at its robust start or, if it is a program, at a rough posterior mean."""
        theta = task.pilot.start
        if self.problem.pilot is None:
            theta = pilots.rough_draws(task.objective.replace(rate=1.5), theta).mean(axis=0)
        rows = Residuals.at(self.problem.model, theta, with_gradients=False)
        has_shape = self._has_scores(rows) and not _has_no_shape(rows)
        cause = misfit.wrong_shape(rows, self.frequency) if has_shape else None
        if cause is None:
            return Reading(theta)
        return Reading(theta, cause, self._band_of_tails(rows, self.frequency))

    def _check_shape(
        self, task: Task, rows: Residuals, band: Band | None
    ) -> tuple[Cause | None, Residuals, Band | None]:
        """Any cause to fit the log loss, with the fit and the band that go with it. `band` is the forward search's."""
        coefficients = rows.coefficient_count(self.frequency)
        too_few_rows = None
        if self.count < _ROWS_PER_COEFFICIENT * coefficients and not rows.discrete.all():
            text = f"there are fewer than {_ROWS_PER_COEFFICIENT} rows for each coefficient"
            too_few_rows = Cause("loss", text)
            rows, band = _grow_from_best_half(self.problem, rows, coefficients)
        is_suspect = self._far_cluster(rows) if band is None else band.excludes(rows)
        believed = self.frequency * ~is_suspect

        if propriety.is_spiked(task, rows.theta):
            cause = _SPIKE
        else:
            cause = misfit.wrong_shape(rows, believed) or misfit.uneven_noise(self.problem, rows, believed)
        if cause is None and too_few_rows is None:
            cause = misfit.lone_row_of_smooth(rows, believed) or misfit.missed_mean(rows, believed)
        if cause is None:
            return too_few_rows, rows, band
        if rows.are_proportions and too_few_rows is None:
            # Normal scores depend on the fitted shapes, which the beta loss gets wrong where there is a spike.
            rows, _ = _grow_from_best_half(self.problem.with_frequency(believed), rows, coefficients)
            cause = _SPIKE if propriety.is_spiked(task, rows.theta) else cause
        return cause, rows, self._band_of_tails(rows, believed)

    def _band_of_tails(self, rows: Residuals, believed: np.ndarray) -> Band | None:
        """The band of the data's own tails. A common value is no part of those, and no error."""
        common_value, in_cluster = self._common_inner_value(rows), self._far_cluster(rows)
        is_judged = (rows.y != common_value) & ~in_cluster
        judged, believed = self.frequency * is_judged, believed * ~in_cluster
        if np.unique(rows.y[judged > 0]).size < 2:
            return None  # A response of two values has no tail.
        first_terms = tails.trending_terms(rows, judged)
        if first_terms or believed @ is_judged < 5:
            believed = self.frequency * ~in_cluster
        if misfit.noisy_level(self.problem, rows):
            dummies = [term for term, column in enumerate(rows.features.T) if np.unique(column).size == 2]
            first_terms = sorted({*first_terms, *dummies})
        scale = tails.fit_local_scale(rows, believed * is_judged, first_terms, is_eager=True)
        band = replace(tails.fit_band(rows, scale, believed, judged, self.count), common_value=common_value)
        return band.narrow_to_exclude(rows, in_cluster) if in_cluster.any() else band

    def _common_inner_value(self, rows: Residuals) -> float | None:
        """The common value, unless it is common only far out in the predictors, as among bad leverage points."""
        value = tails.common_value(rows.y, self.frequency)
        if value is None:
            return None
        inner = self.frequency * (self._outlyingness(rows) <= 2 * leverage.OUTER)
        return value if inner @ (rows.y == value) >= 0.05 * inner.sum() else None

    def _far_cluster(self, rows: Residuals) -> np.ndarray:
        return leverage.far_cluster(rows, self.frequency, self._outlyingness(rows))

    def _outlyingness(self, rows: Residuals) -> np.ndarray:
        """Each row's outlyingness, computed again only if the design has changed with the fit."""
        if not np.array_equal(rows.design, self._design):
            self._design, self._distance = rows.design, leverage.outlyingness(rows.design, self.frequency)
        return self._distance

    def _has_scores(self, rows: Residuals) -> bool:
        is_present = self.frequency > 0
        return bool(np.isfinite(rows.scores[is_present] + rows.pearson[is_present]).all())


def _has_no_shape(rows: Residuals) -> bool:
    """Whether the noise has no shape to get wrong: cutpoints fit any, or each row is at one end of its range."""
    if rows.are_ratings:
        return True
    return bool(np.all(rows.discrete & (np.maximum(rows.below, rows.above) == 1) & (rows.y <= 1)))


def _grow_from_best_half(problem: Problem, rows: Residuals, coefficients: int) -> tuple[Residuals, Band]:
    """Fit the log loss to the half of the rows that fit best, and let in those that it predicts until no more agree.

    The cut is Student's, at 5% for all the rows together. With under five rows a coefficient it is at 1.5%, since to
    lose one clean row then shrinks the noise by much.
    """
    sizes, count = np.abs(rows.least_scores), problem.count
    ranked = np.sort(sizes[scales.representatives(problem.frequency, count)])
    is_kept = sizes <= ranked[min(count - 1, (count + coefficients) // 2)]
    level = 0.05 if count >= 5 * coefficients else 0.015
    while True:
        kept = problem.frequency * is_kept
        rows = _fit_log_loss(problem.with_frequency(kept), rows.theta)
        freedom = max(1.0, kept.sum() - coefficients)
        cut = float(-stdtrit(freedom, level / 2 / count) * np.sqrt(kept.sum() / freedom))
        band = Band(rows.theta, rows.covariance(kept), -cut, cut)
        agreeing = np.flatnonzero(~is_kept & ~band.excludes(rows) & (problem.frequency > 0))
        if not agreeing.size:
            return rows, band
        nearest_first = agreeing[np.argsort(np.abs(band.studentise(rows))[agreeing])]
        is_kept[nearest_first[: max(2, count // 8)]] = True


def _fit_log_loss(problem: Problem, start: np.ndarray) -> Residuals:
    """The residuals of all the rows, masked ones too, at the log loss's mode."""
    return Residuals.at(problem.model, modes.find_mode(_log_objective(problem), start, steps=30).theta)


def _log_objective(problem: Problem) -> Objective:
    return Objective.of(problem).replace(rate=_WEAK_PRIOR_RATE)


# Large regressions


def gross_errors(problem: Problem, band: Band) -> np.ndarray:
    """Whether each row is present and lies outside the band."""
    count, is_present = len(problem.index), problem.frequency > 0
    if problem.profile is not None:  # Any rows that pad the table repeat its first ones.
        return np.resize(levels.without_errors(problem.profile).set_aside, count) & is_present
    if not _is_large(problem):
        return band.errors(problem.model) & is_present
    # The last block wraps around, so that all have one length and share compiled code.
    blocks = (np.arange(start, start + MAX_ROWS) % count for start in range(0, count, MAX_ROWS))
    is_outside = np.concatenate([band.errors(select_rows(problem.model, rows)) for rows in blocks])
    return is_outside[:count] & is_present


def _is_large(problem: Problem) -> bool:
    linear = Linear.of(problem.model)
    return linear is not None and not linear.groups and len(problem.index) > 1.5 * MAX_ROWS


def _sample_of(problem: Problem) -> Problem:
    """The problem on a sample of its rows if it is a large regression, and otherwise on all of them."""
    if not _is_large(problem):
        return problem
    rows, copies = sampled_rows(problem, MAX_ROWS)
    model = on_device(select_rows(problem.model, rows))
    units = problem.units.independent().take(rows).with_frequency(copies * 1.0)
    return replace(problem, model=model, data=problem.data.take(rows), units=units)
