"""Judge a fitted process by its leave-one-out residuals, and record what `check` shows."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from postbayes._data.scales import NORMAL_QUARTILE, median
from postbayes._engines.runtime.record import Record
from postbayes._errors import listing, plural
from postbayes._models.process.conditioning import SIGMA, Form, Sparse, WeightedFit
from postbayes._models.process.tuning import Tuning

_FALSE_ALARM = 1e-3
"""The chance of each false alarm, at most."""

_NEIGHBOURS = 6
_MAX_SITES_TESTED = 3000


def check_fit(
    form: Form, fit: WeightedFit, tuning: Tuning, index: pd.Index, position: np.ndarray, record: Record
) -> None:
    """Make every check. `position` places each of the table's rows among the form's."""
    rows, is_believed = form.rows, fit.weights > 0
    has_noise = form.kernel.noise > 1e-10 * form.kernel.variance
    is_outlier = ~is_believed if tuning.is_robust else _find_outliers(fit.residuals, rows.count) & has_noise
    share = float(np.average(is_outlier, weights=rows.count))
    _report_outliers(index[is_outlier[position]], share, tuning.is_robust, record)
    if tuning.is_robust:
        _check_outlier_runs(form, np.sign(fit.residuals) * is_outlier, record)
        text = f"The last sweep moved a row's prediction by {fit.last_change:.2g} sds of the curve, at most."
        advice = "Some rows contradict one another, and the curve near them depends on which are believed."
        _assess(record, "recentring", fit.last_change, fit.last_change > 1, text, advice, "A3")
    if is_believed.any():
        _check_coverage(fit.residuals, rows.count * is_believed, record)
    if is_believed.any() and has_noise:
        _check_skewness(fit.residuals[is_believed], rows.count[is_believed], tuning.is_robust, record)
        _check_neighbours(form, fit.residuals, is_believed, record)
    if tuning.free.any():
        rows_per_value = rows.count.sum() / tuning.free.sum()
        text = f"There are {rows_per_value:,.1f} rows for each fitted hyperparameter."
        advice = "Intervals take them as known, so with so few they are too narrow. Give those that you know."
        _assess(record, "hyperparameters", rows_per_value, rows_per_value < 5, text, advice, "A2")
    if tuning.free[SIGMA] and not has_noise:
        _report_no_noise(rows.count.max() > 1, share > 0, record)
    if isinstance(form, Sparse):
        _check_inducing_points(form, fit, record)


def report_rival(values: dict[str, float], record: Record) -> None:
    """Warn of other hyperparameters under which some believed rows would be outliers."""
    record.choose(rival_hyperparameters=values)
    text = "The curve follows a peak or a run of rows that another fit discounts, to predict the rest much better."
    shown = ", ".join(f"{name} = {value:.3g}" for name, value in values.items())
    _assess(record, "rival fit", 1, True, text, f"If those rows are faults, give that fit's values: {shown}.")


def _assess(
    record: Record,
    check: str,
    value: float,
    is_bad: bool | np.bool_,
    text: str,
    advice: str,
    assumption: Literal["A1", "A2", "A3"] = "A1",
    *,
    is_urgent: bool = True,
) -> None:
    """Keep a verdict, with the advice if it is bad. An urgent fault also becomes a warning of the fit."""
    if is_bad:
        text = f"{text} {advice}"
    record.assess(check, value, "warn" if is_bad else "pass", text, assumption=assumption)
    if is_bad and is_urgent:
        record.warn(text)


def _find_outliers(residuals: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Mark rows beyond what the largest of so many Normal ones would be, in a scale that outliers do not inflate."""
    total, scale = count.sum(), median(np.abs(residuals), count) / NORMAL_QUARTILE
    # The median absolute residual is as precise as an sd from 37% of the rows.
    return np.abs(residuals) > max(scale, 1e-3) * stats.t.isf(0.005 / total, 0.37 * total)


def _report_outliers(labels: pd.Index, share: float, is_robust: bool, record: Record) -> None:
    record.choose(outliers=labels.tolist())
    check, count = "outlying rows", len(labels)
    text = f"{plural(count, 'row')} far from what the others predict: {listing(labels)}."
    if not count:
        record.assess(check, 0, "pass", "No row is far from what the others predict.", assumption="A1")
    elif not is_robust:
        record.choose(advice="Robust()")
        advice = "Such rows bend the curve and widen its bands. Robust() discounts them."
        _assess(record, check, count, True, text, advice, is_urgent=False)
    elif share > 0.25:
        advice = "That is a lot for outliers: the curve may jump, or the noise be far from Normal."
        _assess(record, check, count, True, f"{share:.0%} of the rows were discounted.", advice)
    else:
        record.assess(check, count, "note", f"{text} The fit discounts them.", assumption="A1")


def _check_outlier_runs(form: Form, signs: np.ndarray, record: Record) -> None:
    """Test whether discounted rows lie between others on the same side more often than by chance."""
    side = np.trunc(form.rows.sum_by_site(signs) / form.rows.sum_by_site())
    tested, enclosed, is_bad = np.flatnonzero(side)[:_MAX_SITES_TESTED], 0, False
    if len(tested) >= 3:
        nearest = _nearest_others(form.kernel.in_lengthscales(form.rows.sites), tested, 2)
        enclosed = int((side[nearest] == side[tested, None]).all(axis=1).sum())
        p_value = stats.binom.sf(enclosed / 2 - 1, len(tested), np.mean(side != 0) ** 2)
        is_bad = bool(enclosed >= 2 and p_value < 10 * _FALSE_ALARM)
    text = f"Discounted rows that lie between others discounted on the same side: {enclosed}."
    advice = 'They may be a burst of faults, or a real peak or step that the curve misses. See plot("fit").'
    _assess(record, "runs of outliers", enclosed, is_bad, text, advice)


def _check_coverage(residuals: np.ndarray, count: np.ndarray, record: Record) -> None:
    total, inside = count.sum(), count @ (np.abs(residuals) < 1.96)
    is_bad = bool(inside < 0.9 * total and stats.binom.cdf(inside, total, 0.95) < _FALSE_ALARM)
    text = f"95% intervals from the other rows cover {inside / total:.0%} of the believed rows."
    advice = "They are too narrow. Let the hyperparameters be fitted, or try a rougher kernel."
    _assess(record, "interval coverage", inside / total, is_bad, text, advice)


def _check_skewness(residuals: np.ndarray, count: np.ndarray, is_robust: bool, record: Record) -> None:
    centred = residuals - np.average(residuals, weights=count)
    second, third = (np.average(centred**power, weights=count) for power in (2, 3))
    skewness = float(third / max(second**1.5, 1e-300))
    is_bad = abs(skewness) > max(0.5, 4 * np.sqrt(6 / count.sum()))  # √(6/n) is its standard error.
    text = f"The believed rows' residuals have a skewness of {skewness:.2f}."
    if is_robust:
        advice = (
            "Robust() follows the bulk of the rows, which then lies apart from their mean. Try a transform."
        )
    else:
        advice = (
            "Intervals for new rows are off centre. Try a transform, or Robust() if outliers are the cause."
        )
    _assess(record, "symmetric noise", skewness, is_bad, text, advice, is_urgent=is_robust)


def _check_neighbours(form: Form, residuals: np.ndarray, is_believed: np.ndarray, record: Record) -> None:
    """Test whether the residuals of neighbouring rows agree in sign, or in size."""
    rows = form.rows.mask(is_believed)
    count = rows.sum_by_site()
    has_rows = count > 0
    if has_rows.sum() < 3 * _NEIGHBOURS:
        return
    tested = np.unique(np.linspace(0, has_rows.sum() - 1, _MAX_SITES_TESTED).astype(int))
    nearest = _nearest_others(form.kernel.in_lengthscales(rows.sites[has_rows]), tested, _NEIGHBOURS)
    # A pair can be counted from both its ends, which doubles the variance of a correlation.
    threshold = max(0.05, stats.norm.isf(_FALSE_ALARM / 5) * np.sqrt(2 / nearest.size))

    def correlation(values: np.ndarray) -> float:
        centred = values - np.average(values, weights=rows.count)
        sums = rows.sum_by_site(centred)[has_rows] / np.sqrt(count[has_rows])
        return float(np.mean(sums[tested, None] * sums[nearest]) / max(np.mean(sums**2), 1e-300))

    in_sign = correlation(residuals * is_believed)
    text = f"The residuals of neighbouring rows have a correlation of {in_sign:.2f}."
    advice = "The curve misses detail. Try a shorter lengthscale, a rougher kernel or more inducing points."
    _assess(record, "missed detail", in_sign, in_sign > threshold, text, advice)
    in_size = correlation(stats.rankdata(np.abs(residuals)))
    text = f"The sizes of neighbouring residuals have a rank correlation of {in_size:.2f}."
    advice = (
        "The noise varies from place to place, so intervals are too wide in some and too narrow in others, "
        "and noisy rows look like outliers. A transform of the response, such as its log, may even it out."
    )
    _assess(
        record, "equal noise", in_size, in_size > threshold, text, advice, is_urgent=not is_believed.all()
    )


def _report_no_noise(has_copies: bool, has_outliers: bool, record: Record) -> None:
    text = "The fitted noise is all but 0, so the curve passes through the believed rows."
    if has_outliers:
        record.warn(
            f"{text} If they are tied values, such as zeros, the others are no outliers: use Bayes()."
        )
    elif has_copies:
        record.warn(f"{text} Exact copies of a row say that there is none: remove them, or give sigma.")
    else:
        record.note(text)


def _check_inducing_points(form: Sparse, fit: WeightedFit, record: Record) -> None:
    count = form.rows.sum_by_site()
    unresolved = np.average(fit.at_sites.unresolved, weights=count)
    share = float(unresolved / form.kernel.noise)
    text = f"The inducing points miss a variance of {share:.2g} times that of the noise."
    if share <= 0.1 and unresolved > 0.25 * np.average(fit.at_sites.resolved, weights=count):
        text += " New responses are predicted well, but the mean's bands are wider than the exact form's."
        record.assess("sparse form", share, "note", text)
    else:
        advice = (
            f"The curve is too smooth and its bands too wide. Ask for more than {len(form.points):,} with "
            "inducing=, or fit the data in parts."
        )
        _assess(record, "sparse form", share, share > 0.1, text, advice, "A3")


def _nearest_others(points: np.ndarray, chosen: np.ndarray, count: int) -> np.ndarray:
    """The positions of the points nearest to each chosen one, (chosen, count)."""
    return np.asarray(KDTree(points).query(points[chosen], count + 1)[1])[:, 1:]
