"""Judge a fitted process by its leave-one-out residuals, and record what `check` shows."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from postbayes._data.scales import NORMAL_QUARTILE, median
from postbayes._engines.runtime.record import Record
from postbayes._errors import listing, plural
from postbayes._models.process.forms import Form, Sparse
from postbayes._models.process.kernel import SIGMA
from postbayes._models.process.recentring import Weighed
from postbayes._models.process.tuning import Tuning

_ALARM = 1e-3
"""The chance of each false alarm, at most."""

_NEIGHBOURS = 6
_MOST_ASKED = 3000


def examine(
    form: Form, fit: Weighed, tuning: Tuning, index: pd.Index, position: np.ndarray, record: Record
) -> None:
    """Make every check. `position` places each of the table's rows among the form's."""
    rows, is_believed = form.rows, fit.weights > 0
    has_noise = form.kernel.noise > 1e-10 * form.kernel.variance
    outlying = ~is_believed if tuning.is_robust else _outlying(fit.residuals, rows.count) & has_noise
    share = float(np.average(outlying, weights=rows.count))
    _outliers(index[outlying[position]], share, tuning.is_robust, record)
    if tuning.is_robust:
        _bursts(form, np.sign(fit.residuals) * outlying, record)
        text = f"The last sweep moved a row's prediction by {fit.moved:.2g} sds of the curve, at most."
        advice = "Some rows contradict one another, and the curve near them depends on which are believed."
        _judge(record, "recentring", fit.moved, fit.moved > 1, text, advice, "A3")
    if is_believed.any():
        _coverage(fit.residuals, rows.count * is_believed, record)
    if is_believed.any() and has_noise:
        _skewness(fit.residuals[is_believed], rows.count[is_believed], tuning.is_robust, record)
        _patterns(form, fit.residuals, is_believed, record)
    if tuning.free.any():
        _rows_for_each(rows.count.sum() / tuning.free.sum(), record)
    if tuning.free[SIGMA] and not has_noise:
        _no_noise(rows.count.max() > 1, share, record)
    if isinstance(form, Sparse):
        _approximation(form, fit, record)


def report_rival(values: dict[str, float], record: Record) -> None:
    """Warn of other hyperparameters under which some believed rows would be outliers."""
    record.choose(rival_hyperparameters=values)
    text = "The curve follows a peak or a run of rows that another fit discounts, to predict the rest much better."
    shown = ", ".join(f"{name} = {value:.3g}" for name, value in values.items())
    _judge(record, "rival fit", 1, True, text, f"If those rows are faults, give that fit's values: {shown}.")


def _judge(
    record: Record,
    check: str,
    value: float,
    is_bad: bool,
    text: str,
    advice: str,
    assumption: str = "A1",
    *,
    is_urgent: bool = True,
) -> None:
    """Keep a verdict. An urgent fault also becomes a warning of the fit."""
    said = f"{text} {advice}" if is_bad else text
    record.assess(check, value, "warn" if is_bad else "pass", said, assumption=assumption)  # pyright: ignore[reportArgumentType]
    if is_bad and is_urgent:
        record.warn(said)


def _outlying(residuals: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Rows beyond what the largest of so many Normal ones would be, in a scale that outliers do not inflate."""
    total, scale = count.sum(), median(np.abs(residuals), count) / NORMAL_QUARTILE
    # The median absolute residual is as precise as an sd from 37% of the rows.
    return np.abs(residuals) > max(scale, 1e-3) * stats.t.isf(0.005 / total, 0.37 * total)


def _outliers(labels: pd.Index, share: float, is_robust: bool, record: Record) -> None:
    record.choose(outliers=labels.tolist())
    found = f"{plural(len(labels), 'row')} far from what the others predict: {listing(labels)}."
    if labels.empty:
        record.assess(
            "outlying rows", 0, "pass", "No row is far from what the others predict.", assumption="A1"
        )
    elif not is_robust:
        record.choose(advice="Robust()")
        advice = "Such rows bend the curve and widen its bands. Robust() discounts them."
        _judge(record, "outlying rows", len(labels), True, found, advice, is_urgent=False)
    elif share > 0.25:
        advice = "That is a lot for outliers: the curve may jump, or the noise be far from Normal."
        _judge(
            record, "outlying rows", len(labels), True, f"{share:.0%} of the rows were discounted.", advice
        )
    else:
        record.assess(
            "outlying rows", len(labels), "note", f"{found} The fit discounts them.", assumption="A1"
        )


def _bursts(form: Form, sides: np.ndarray, record: Record) -> None:
    """Whether discounted rows lie between others on the same side more often than chance would have it."""
    side = np.trunc(form.rows.by_site(sides) / form.rows.by_site(1.0))
    asked, found = np.flatnonzero(side)[:_MOST_ASKED], 0
    is_bad = False
    if len(asked) >= 3:
        nearest = _neighbours(form.kernel.scaled(form.rows.sites), asked, 2)
        found = int((side[nearest] == side[asked, None]).all(axis=1).sum())
        is_bad = (
            found >= 2 and stats.binom.sf(found / 2 - 1, len(asked), np.mean(side != 0) ** 2) < 10 * _ALARM
        )
    text = f"Discounted rows that lie between others discounted on the same side: {found}."
    advice = 'They may be a burst of faults, or a real peak or step that the curve misses. See plot("fit").'
    _judge(record, "runs of outliers", found, bool(is_bad), text, advice)


def _coverage(residuals: np.ndarray, count: np.ndarray, record: Record) -> None:
    total, inside = count.sum(), count @ (np.abs(residuals) < 1.96)
    is_bad = inside < 0.9 * total and stats.binom.cdf(inside, total, 0.95) < _ALARM
    text = f"95% intervals from the other rows cover {inside / total:.0%} of the believed rows."
    advice = "They are too narrow. Let the hyperparameters be fitted, or try a rougher kernel."
    _judge(record, "interval coverage", inside / total, bool(is_bad), text, advice)


def _skewness(residuals: np.ndarray, count: np.ndarray, is_robust: bool, record: Record) -> None:
    centred = residuals - np.average(residuals, weights=count)
    second, third = (np.average(centred**power, weights=count) for power in (2, 3))
    value = float(third / max(second**1.5, 1e-300))
    is_bad = abs(value) > max(0.5, 4 * np.sqrt(6 / count.sum()))
    text = f"The believed rows' residuals have a skewness of {value:.2f}."
    advice = (
        "Robust() follows the bulk of the rows, which then lies apart from their mean. Try a transform."
        if is_robust
        else "Intervals for new rows are off centre. Try a transform, or Robust() if outliers are the cause."
    )
    _judge(record, "symmetric noise", value, is_bad, text, advice, is_urgent=is_robust)


def _patterns(form: Form, residuals: np.ndarray, is_believed: np.ndarray, record: Record) -> None:
    """Whether neighbours' residuals agree in sign, or in size."""
    rows = form.rows.only(is_believed)
    count = rows.by_site(1.0)
    has_rows = count > 0
    if has_rows.sum() < 3 * _NEIGHBOURS:
        return
    asked = np.unique(np.linspace(0, has_rows.sum() - 1, _MOST_ASKED).astype(int))
    nearest = _neighbours(form.kernel.scaled(rows.sites[has_rows]), asked, _NEIGHBOURS)

    def agreement(values: np.ndarray) -> tuple[float, bool]:
        centred = values - np.average(values, weights=rows.count)
        sums = rows.by_site(centred)[has_rows] / np.sqrt(count[has_rows])
        correlation = float(np.mean(sums[asked, None] * sums[nearest]) / max(np.mean(sums**2), 1e-300))
        # A pair can be counted from both its ends.
        return correlation, correlation > max(0.05, stats.norm.isf(_ALARM / 5) * np.sqrt(2 / nearest.size))

    value, is_bad = agreement(residuals * is_believed)
    text = f"The residuals of neighbouring rows have a correlation of {value:.2f}."
    advice = "The curve misses detail. Try a shorter lengthscale, a rougher kernel or more inducing points."
    _judge(record, "missed detail", value, is_bad, text, advice)
    value, is_bad = agreement(stats.rankdata(np.abs(residuals)))
    text = f"The sizes of neighbouring residuals have a rank correlation of {value:.2f}."
    advice = (
        "The noise varies from place to place, so intervals are too wide in some and too narrow in others, "
        "and noisy rows look like outliers. A transform of the response, such as its log, may even it out."
    )
    _judge(record, "equal noise", value, is_bad, text, advice, is_urgent=not is_believed.all())


def _rows_for_each(each: float, record: Record) -> None:
    text = f"There are {each:,.1f} rows for each fitted hyperparameter."
    advice = "Intervals take them as known, so with so few they are too narrow. Give those that you know."
    _judge(record, "hyperparameters", each, each < 5, text, advice, "A2")


def _no_noise(has_copies: bool, discounted: float, record: Record) -> None:
    found = "The fitted noise is all but 0, so the curve passes through the believed rows."
    if discounted:
        record.warn(
            f"{found} If they are tied values, such as zeros, the others are no outliers: use Bayes()."
        )
    elif has_copies:
        record.warn(f"{found} Exact copies of a row say that there is none: remove them, or give sigma.")
    else:
        record.note(found)


def _approximation(form: Sparse, fit: Weighed, record: Record) -> None:
    missed, resolved = (
        np.average(each, weights=form.rows.by_site(1.0))
        for each in (fit.at_sites.unresolved, fit.at_sites.resolved)
    )
    share = float(missed / form.kernel.noise)
    text = f"The inducing points miss a variance of {share:.2g} times that of the noise."
    if share <= 0.1 and missed > 0.25 * resolved:
        text += " New responses are predicted well, but the mean's bands are wider than the exact form's."
        record.assess("sparse form", share, "note", text)
    else:
        advice = (
            f"The curve is too smooth and its bands too wide. Ask for more than {len(form.points):,} with "
            "inducing=, or fit the data in parts."
        )
        _judge(record, "sparse form", share, share > 0.1, text, advice, "A3")


def _neighbours(points: np.ndarray, asked: np.ndarray, count: int) -> np.ndarray:
    """The positions of the nearest other points, shaped (asked, count)."""
    return np.asarray(KDTree(points).query(points[asked], count + 1)[1])[:, 1:]
