"""Check the rows, choose the bandwidths, and pass over the rows in several orders."""

from typing import Any

import numpy as np

from postbayes._engines.run import Run
from postbayes._errors import DataError, ModelError, listing
from postbayes._updates.martingale.copula import bandwidths, classifier, recursion, sampling
from postbayes._updates.martingale.copula.classifier import CopulaClassifier
from postbayes._updates.martingale.copula.densities import CopulaDensity, CopulaFit
from postbayes._updates.martingale.copula.joint import CopulaCloud, CopulaJoint
from postbayes._updates.martingale.future import Future, new_seed
from postbayes._updates.martingale.rows import ExpandedRows, check_size

MOST_ROWS = 10_000
_MOST_CLASSIFIED = 1000
_MOST_COLUMNS_FORWARD = 3
_FARTHEST = 25
_FEWEST_VALUES = 10
_LEAST_POINTS = 4096


def fit(rule: Any, rows: ExpandedRows, future: Future, run: Run) -> CopulaFit:
    """The predictive of `rule`, a `predictives.Copula`, after the rows."""
    is_binary, (count, width) = bool(rows.columns.levels), rows.y.shape
    _check(rule, rows, future, run)
    both = np.hstack([rows.x, rows.y])
    centre, scale = both.mean(axis=0), both.std(axis=0)
    x, y = np.split((both - centre) / scale, [rows.x.shape[1]], axis=1)
    if is_binary:
        y = untied = rows.y
    else:
        _check_reach(rule, rows, y)
        untied = bandwidths.without_ties(y, run.rng)

    learn = classifier.learn if is_binary else recursion.learn
    orders = rows.orders(rule.orders, run.rng)
    searched = orders[: bandwidths.orders_searched(count)]
    rho, rho_x = bandwidths.choose(
        lambda rho, rho_x: learn(untied[searched], x[searched], rho, rho_x)[1],
        *(rule.rho, rule.rho_x, rows.columns.names, rows.predictors, run),
    )
    if not is_binary:
        _report_ties(rows, rho if rule.rho is None else None, run)
    scores, prequential = learn(
        y[orders], x[orders], rho, rho_x, run.progress.stage("Fitting the predictive")
    )
    run.record.choose(
        prequential_score=prequential - (0 if is_binary else float(np.log(scale[-width:]).sum()))
    )

    common = (rows.columns, future, new_seed(run.rng), run.draws)
    kept = (*common, centre, scale, x, orders, rho, rho_x)
    future.report(run.record, "equal steps" if is_binary else "blocks of equal steps")
    if is_binary:
        return CopulaClassifier(*kept, y[:, 0], scores)
    reach = np.array([y[:, -1].min(), y[:, -1].max()])
    if width == 1:
        return CopulaDensity(*kept, scores, reach)
    size = max(_LEAST_POINTS, 1 << (2 * count - 1).bit_length())
    z, nodes = (
        sampling.normal_points(size, width, run.rng),
        sampling.normal_points(_LEAST_POINTS, width, run.rng),
    )
    points = centre + scale * sampling.with_scores(
        z, scores, rho, run.progress.stage("Sampling the predictive")
    )
    if not future.forward:
        run.record.note(
            "With several columns, the draws of means, sds, margins and minimisers are right to first order in "
            "1/n, and are not paired with the draws of the density."
        )
    return CopulaJoint(*kept, scores, reach, CopulaCloud(*common, points, z, nodes, rho))


def _check(rule: Any, rows: ExpandedRows, future: Future, run: Run) -> None:
    count, width = rows.y.shape
    if rows.columns.levels:
        check_size(rule, count, _MOST_CLASSIFIED, " to classify")
    check_size(rule, count, MOST_ROWS // width, f" of {width} columns")
    if future.forward and width > _MOST_COLUMNS_FORWARD:
        raise ModelError(
            f"The forward simulation weighs a fixed set of points, which is too coarse beyond "
            f"{_MOST_COLUMNS_FORWARD} columns. Leave out forward=True."
        )
    rows.require_variation(rule)
    run.record.choose(orders=rule.orders)


def _check_reach(rule: Any, rows: ExpandedRows, y: np.ndarray) -> None:
    row, column = np.unravel_index(np.abs(y).argmax(), y.shape)
    if abs(y[row, column]) > _FARTHEST:
        raise DataError(
            f'"{rows.columns.names[column]}" has the value {rows.y[row, column]:.6g}, which is '
            f"{abs(y[row, column]):.0f} sds from its mean, and {rule!r} starts from a Normal that cannot reach it. "
            "Transform the column, as by a logarithm, or use predictives.Urn()."
        )


def _report_ties(rows: ExpandedRows, chosen: np.ndarray | None, run: Run) -> None:
    """A density suits rounded values, but not a few separate ones or a point mass."""
    record, count, doubts, rounded = run.record, len(rows.y), [], []
    for name, column in zip(rows.columns.names, rows.y.T, strict=True):
        values, copies = np.unique(column, return_counts=True)
        top = copies.argmax()
        if len(values) < min(_FEWEST_VALUES, count / 2):
            doubts.append(f'"{name}" takes only {len(values)} values')
        elif copies[top] > max(5, 0.05 * count, 5 * np.median(copies)) and _is_spike(copies, top):
            doubts.append(f'"{name}" is {values[top]:.6g} in {copies[top]:,} of {count:,} rows')
        elif len(values) < 0.9 * count:
            rounded.append(name)
    if rounded and chosen is not None:
        record.note(f"In choosing rho, the ties in {listing(rounded)} were taken to come from rounding.")
    if doubts:
        text = (
            f"{' and '.join(doubts)}. A density does not describe such ties, and its peaks there depend on rho "
            "alone. predictives.Urn() suits discrete values."
        )
    elif chosen is not None and chosen[0] > bandwidths.HIGHEST - 1e-5:
        text = (
            f"rho reached its bound of {bandwidths.HIGHEST}: the values have ties, or lie in clusters that are "
            "tight beside their sd. The density is too smooth there. Transform them, or use predictives.Urn()."
        )
    else:
        return record.assess("ties", 0, "pass", "The values suit a density.", assumption="A1")
    record.assess("ties", len(doubts), "warn", text, assumption="A1")
    return record.warn(text)


def _is_spike(copies: np.ndarray, top: np.intp) -> bool:
    """Rounding gives a value about as many copies as its neighbours."""
    return copies[top] > 4 * np.pad(copies, 1)[[top, top + 2]].max()
