"""Give a mixed model's posterior the spread that its independent groups show.

With the effects integrated out, a group is a row of an ordinary loss, and CR2 applies to the coefficients as it does to
any clusters. They are drawn from their prior times a Normal of that covariance, and are then given Student's tails.
The variance parameters keep the model's own posterior, and are only ever widened. The effects are never adjusted.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from postbayes._data.side_columns import is_nested
from postbayes._data.units import Units
from postbayes._engines import adaptive, differences
from postbayes._engines.modes import Mode
from postbayes._engines.run import Run
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import listing
from postbayes._models.mixed.coordinates import Points
from postbayes._models.mixed.marginal import Marginal
from postbayes._models.mixed.model import Mixed, linked_sets
from postbayes._models.mixed.quadrature import Quadrature
from postbayes._models.regression.families import part_block
from postbayes._objective.cr2 import RowTerms
from postbayes._objective.curvature import Axes, Curvature, Meat
from postbayes._objective.penalty_terms import PenaltyTerms
from postbayes._objective.rates.sandwich import Sandwich, detach_from_priors
from postbayes._objective.small_samples import student_factor, widen_covariance

_STEP = 0.05
"""The length of a difference, in posterior sds."""

_LARGEST_SHARE = 0.5
"""If crossed factors link more than this share of the rows, there are no independent units to speak of."""

_LARGEST_ERROR = 2.0
"""The rows do not determine log odds or a log rate whose standard error is larger, as under separation."""

_MAX_FLAT_SHARE = 0.25
"""A coefficient is the prior's if more of its variance than this lies along such directions."""

_WIDEST_LOG_SD = 0.5
"""A variance parameter whose posterior is wider than this on its log scale may be 0, where no sandwich holds."""


@dataclass(frozen=True)
class Clusters:
    """The independent sets of `Mixed.units`.

    Attributes:
        units: The design, with a row for each of the model's units.
        name: What the clusters are, for a message.
    """

    units: Units
    name: str

    @classmethod
    def of(cls, model: Mixed, design: Units, record: Record) -> Self | None:
        """The least sets that hold whole groups and the user's whole clusters. None, with a warning, if one has all."""
        groupings = {f'"{factor.name}"': factor.codes for factor in model.factors}
        groupings |= {} if design.cluster is None else {"cluster": design.cluster}
        sets = linked_sets(list(groupings.values()))
        sizes = np.bincount(sets, model.weights)
        name = next((name for name, codes in groupings.items() if is_nested(sets, codes)), None)
        if np.count_nonzero(sizes) < 2 or (name is None and sizes.max() > _LARGEST_SHARE * sizes.sum()):
            _warn_of_no_units(list(groupings), name, record)
            return None
        if name is None:
            name = f"sets linked by {' and '.join(groupings)}"
        elif name != "cluster" and design.cluster is not None and not is_nested(sets, design.cluster):
            record.note(f"The groups of {name} hold several clusters, and so are the independent units.")

        first = np.unique(model.units, return_index=True)[1]
        has_rows = np.bincount(model.units, model.weights) > 0
        units = Units.of(1.0 * has_rows, sets[first])
        if design.second_cluster is not None and is_nested(model.units, design.second_cluster):
            units = replace(units, second_cluster=design.second_cluster[first])
        elif design.second_cluster is not None:
            record.warn("The second cluster splits the groups, so the intervals do not allow for it.")
        if design.stratum is not None:
            record.note("With group terms strata are not used, which can only widen the intervals.")
        if design.period is not None:
            record.note(
                "The intervals allow for any correlation over time within a group, but not for shocks that the groups "
                "share. Add the period to the formula for those."
            )
        return cls(units, name)


def _warn_of_no_units(names: list[str], only: str | None, record: Record) -> None:
    reason = f"{only} has only one group"
    if only is None:
        reason = f"{', '.join(names[:-1])} and {names[-1]} cross each other"
    record.choose(calibration="not calibrated")
    record.warn(
        f"These intervals are the model's own, since {reason} and no set of rows is independent of the rest. They do "
        "not allow for slopes that vary without a term in the formula, uneven noise or overdispersion. To allow for "
        "those, add such terms, or pass a cluster that holds whole groups of every factor."
    )


class Derivatives(NamedTuple):
    """The derivatives of each unit's loss at the centre of the ordinary posterior.

    Attributes:
        centre: φ there.
        scores: The gradients in the coefficients of `Mixed.x`, shaped (units, columns).
        hessians: The Hessians in those.
        influences: How far each unit moves the variance parameters' posterior mean, shaped (units, parameters).
        slopes: How the coefficients' posterior mean follows those parameters, shaped (parameters, columns).
    """

    centre: np.ndarray
    scores: np.ndarray
    hessians: np.ndarray
    influences: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, marginal: Marginal, phi: np.ndarray) -> Self:
        if isinstance(marginal, Quadrature):
            marginal = marginal.smooth()
        coordinates, count = marginal.model.coordinates, marginal.model.coordinates.coefficient_count
        centre, draws = np.median(phi, axis=0), coordinates.at(phi).coefficients.T
        point, psi = coordinates.at(centre[None]), phi[:, count:] - phi[:, count:].mean(axis=0)

        def at_coefficients(coefficients: np.ndarray) -> np.ndarray:
            points = point[np.zeros(len(coefficients), dtype=int)]
            return marginal.unit_losses(replace(points, coefficients=coefficients.T))

        hessians, scores = (
            np.zeros((marginal.model.unit_count, 0, 0)),
            np.zeros((marginal.model.unit_count, 0)),
        )
        if count:
            hessians = marginal.unit_hessians(point)
            steps = _STEP / np.sqrt(np.abs(np.diag(hessians.sum(axis=0))) + draws.var(axis=0) ** -1)
            scores = differences.jacobian(at_coefficients, point.coefficients[:, 0], np.diag(steps)).T / steps

        # A unit moves a posterior mean by minus its loss's covariance with it (Giordano and Broderick 2023).
        # For Normal rows the coefficients do not follow the variance parameters, on average over data sets.
        slopes = np.linalg.lstsq(psi, draws)[0] * (not marginal.model.rows.is_normal)
        variances, axes = np.linalg.eigh(psi.T @ psi / len(psi))
        root = (axes * np.sqrt(np.maximum(variances, 0))).T

        def along_ridge(moves: np.ndarray) -> np.ndarray:
            points = coordinates.at(centre + np.pad(moves, ((0, 0), (count, 0))))
            return marginal.unit_losses(replace(points, coefficients=point.coefficients + (moves @ slopes).T))

        influences = -differences.jacobian(along_ridge, np.zeros(len(root)), _STEP * root).T @ root / _STEP
        return cls(centre, scores, hessians, influences - influences.mean(axis=0), slopes)

    def coefficients(self, model: Mixed) -> np.ndarray:
        """Those of `Mixed.x` at the centre."""
        return model.coordinates.at(self.centre[None]).coefficients[:, 0]


def calibrate(marginal: Marginal, phi: np.ndarray, design: Units, rule: Sandwich, run: Run) -> np.ndarray:
    """Draws of the calibrated posterior, one for each draw `phi` of the ordinary one."""
    model = marginal.model
    clusters = Clusters.of(model, design, run.record)
    if clusters is None:
        return phi
    run.progress.stage("Calibrating")
    derivatives, count = Derivatives.of(marginal, phi), model.coordinates.coefficient_count
    calibrated, is_coefficient = phi.copy(), np.zeros(phi.shape[1] - count, dtype=bool)
    is_coefficient[_positions(model, list(map(part_block, model.rows.family.probabilities))) - count] = True
    calibrated[:, count:] = _widen_variances(
        phi[:, count:], derivatives.influences, clusters.units, is_coefficient
    )
    if count:
        calibrated[:, :count] = _draw_coefficients(model, derivatives, phi, clusters.units, rule, run)
        calibrated = _follow_coefficients(model, phi, calibrated)
    method = "HC0" if rule.correction == "HC0" else "CR2"
    run.record.choose(calibration=f"sandwich ({method}, by {clusters.name})")
    return calibrated


def error_ratios(marginal: Marginal, phi: np.ndarray, units: Units) -> tuple[np.ndarray, np.ndarray]:
    """Each coefficient's CR2 standard error over the model's own, and its df. It is 1 where the units show none."""
    model, derivatives = marginal.model, Derivatives.of(marginal, phi)
    values = model.coordinates.values(phi)
    change, reported = (values[name] - values[name].mean(axis=0) for name in ("change", "coefficients"))
    here = derivatives.coefficients(model)
    parameters = np.linalg.lstsq(change, reported)[0].T
    curvature, flat = sandwich(model, derivatives, here, parameters, units, Sandwich())
    assert curvature.spread is not None
    is_unseen = curvature.is_lone | (curvature.axes.variances(flat @ flat.T) > _MAX_FLAT_SHARE)
    # The model's own variance is that at fixed variance parameters, plus what their uncertainty adds.
    followed = (phi[:, model.coordinates.coefficient_count :] @ derivatives.slopes @ parameters.T).var(axis=0)
    own = 1 + followed / np.sum((parameters @ curvature.mode.root) ** 2, axis=1)
    return np.where(is_unseen, 1, np.sqrt(curvature.spread.variances / own)), curvature.df


def _widen_variances(
    psi: np.ndarray, influences: np.ndarray, units: Units, is_coefficient: np.ndarray
) -> np.ndarray:
    """The draws of the variance parameters, stretched until each varies as much as its posterior mean would.

    The coefficients in a probability's formula are among them, and get the width of Student's interval.
    """
    variances, middle = psi.var(axis=0), np.median(psi, axis=0)
    wanted = np.diag(units.score_covariance(influences)) * units.count / (units.count - 1)
    wanted = wanted * np.where(is_coefficient, student_factor(units.count - 1), 1)
    widest = np.maximum(variances, np.where(is_coefficient, _LARGEST_ERROR, _WIDEST_LOG_SD) ** 2)
    return middle + (psi - middle) * np.sqrt(np.clip(wanted, variances, widest) / (variances + 1e-300))


def _positions(model: Mixed, blocks: list[str]) -> np.ndarray:
    """The positions in φ of those of these blocks that the model has."""
    by_block = model.coordinates.model.split(np.arange(model.coordinates.size))
    return np.array(
        [place for name in blocks if name in by_block for place in by_block[name].ravel()], dtype=int
    )


def _follow_coefficients(model: Mixed, phi: np.ndarray, calibrated: np.ndarray) -> np.ndarray:
    """The calibrated draws, with the family's location extras joined to the coefficients again.

    A cutpoint is a sum of gaps less the intercept, and a mean under zero inflation is (1 − zero) exp(η). So their
    widths rest on a covariance. The extras keep their ordinary regression on the coefficients, and what that leaves
    of them is widened as they were. Under censoring the coefficients covary with all the variance parameters.
    """
    count, names = model.coordinates.coefficient_count, model.rows.family.location_extras
    extras = _positions(model, [*names, *map(part_block, names)])
    if model.rows.known.censoring is not None:
        extras = np.arange(count, phi.shape[1])
    if not extras.size:
        return calibrated
    ordinary, wide = phi - phi.mean(axis=0), calibrated - calibrated.mean(axis=0)
    slopes = np.linalg.lstsq(ordinary[:, :count], ordinary[:, extras])[0]
    stretch = wide[:, extras].std(axis=0) / ordinary[:, extras].std(axis=0)
    residuals = ordinary[:, extras] - ordinary[:, :count] @ slopes
    joined = calibrated.copy()
    joined[:, extras] = phi[:, extras].mean(axis=0) + wide[:, :count] @ slopes + stretch * residuals
    return joined


def _draw_coefficients(
    model: Mixed, derivatives: Derivatives, phi: np.ndarray, units: Units, rule: Sandwich, run: Run
) -> np.ndarray:
    """The coefficients' coordinates, calibrated in the directions that the rows determine."""
    coordinates, count, centre = model.coordinates, model.coordinates.coefficient_count, derivatives.centre

    def with_variances(points: np.ndarray) -> np.ndarray:
        return np.hstack([points, np.tile(centre[count:], (len(points), 1))])

    def values_at(points: np.ndarray) -> np.ndarray:
        values = coordinates.values(with_variances(points))
        return np.stack([values["change"], values["coefficients"]], axis=1)

    sds, here = phi[:, :count].std(axis=0), derivatives.coefficients(model)
    jacobians = differences.jacobian(values_at, centre[:count], np.diag(_STEP * sds)) / (
        _STEP * sds[:, None, None]
    )
    to_coefficients, to_reported = jacobians[:, 0].T, jacobians[:, 1].T
    parameters = to_reported @ np.linalg.inv(to_coefficients)

    curvature, flat = sandwich(model, derivatives, here, parameters, units, rule)
    covariance = curvature.axes.basis.T @ curvature.covariance @ curvature.axes.basis
    is_left = curvature.axes.variances(flat @ flat.T) > _MAX_FLAT_SHARE

    def log_prior(points: Points) -> np.ndarray:
        """The log prior without the penalty of any smooths, which the sandwich holds."""
        penalty = coordinates.linear.roughness
        return points.log_prior + (0 if penalty is None else penalty.on_host(points.coefficients.T))

    def prior_hessian() -> np.ndarray:
        own = differences.derivatives(
            lambda points: log_prior(coordinates.at(with_variances(points))), centre[:count], sds
        )
        return np.linalg.solve(to_coefficients.T, np.linalg.solve(to_coefficients.T, own[2]).T)

    if rule.correction == "HC3":
        covariance = detach_from_priors(curvature, covariance, prior_hessian)
        covariance = _widen_for_rare_events(model, curvature, covariance)
    covariance = covariance + flat @ flat.T
    names = coordinates.names[:count]
    tails = rule._report_limits(curvature, covariance, parameters, names, units, run.record, is_left)

    whiten = np.linalg.solve(np.linalg.cholesky(covariance), np.linalg.inv(curvature.directions))

    def evaluate(points: np.ndarray, tick: Tick | None = None) -> tuple[np.ndarray, np.ndarray]:
        moved = start + points @ root.T
        at = coordinates.at(with_variances(moved))
        white = (at.coefficients.T - curvature.mode.theta) @ whiten.T
        return log_prior(at) - np.sum(white**2, axis=1) / 2, moved

    # The sampler's coordinates are whitened by a guess at the posterior, with any bounded coefficients first.
    bounded = list(coordinates.linear.coefficients.bounded)
    order = [*bounded, *(column for column in range(count) if column not in bounded)]
    precision = (whiten @ to_coefficients).T @ (whiten @ to_coefficients) + np.diag((10 * sds) ** -2)
    start, root = (
        centre[:count],
        np.linalg.cholesky(np.linalg.inv(precision)[np.ix_(order, order)])[np.argsort(order)],
    )
    mode = differences.find_mode(lambda points: evaluate(points)[0], np.zeros(count), step=0.1)
    sampler = adaptive.Sampler(evaluate, mode, count if bounded else 0, run.rng)
    sampler.adapt()
    drawn = sampler.sample(-(-len(phi) // 4), run.progress, effort=2).theta.reshape(-1, count)[: len(phi)]

    if tails is not None:
        tails = replace(tails, parameters=tails.parameters @ to_coefficients)
        drawn = tails.apply(drawn, growth_rates(model, drawn, to_coefficients, tails.parameters))
    if is_left.any():
        run.record.warn(
            f"The prior decides {listing(names[is_left])}, since the rows do not determine "
            f"{'it' if is_left.sum() == 1 else 'them'}. The other intervals are calibrated."
        )
        along = np.linalg.solve(to_coefficients, curvature.directions @ flat)
        drawn += (
            (phi[:, :count] - drawn)
            @ (flat.T @ np.linalg.solve(curvature.directions, to_coefficients)).T
            @ along.T
        )
    return drawn


def sandwich(
    model: Mixed,
    derivatives: Derivatives,
    here: np.ndarray,
    parameters: np.ndarray,
    units: Units,
    rule: Sandwich,
    *,
    of_rows: bool = False,
) -> tuple[Curvature, np.ndarray]:
    """The sandwich of the coefficients at the loss's minimiser, and the whitened directions in which that is flat.

    If it is `of_rows` alone, its meat leaves out the penalty of any smooths.
    """
    hessian, gradient = derivatives.hessians.sum(axis=0), derivatives.scores.sum(axis=0)
    penalty, identity = model.coordinates.linear.roughness, np.eye(here.size)
    if penalty is not None:
        hessian, gradient = hessian + penalty.hessian(identity), gradient + penalty.gradient(here, identity)
    hessian, flat = _without_flat_directions(model, hessian)
    root = Mode(here, 0.0, hessian).root
    flat = np.linalg.qr(np.linalg.solve(root, flat))[0]
    determined = root @ (np.eye(len(root)) - flat @ flat.T)

    # One Newton step leads from the posterior's centre to the minimiser, and takes the scores with it.
    step = -determined @ determined.T @ gradient
    scores = (
        derivatives.scores
        + derivatives.hessians @ step
        - derivatives.influences @ derivatives.slopes @ hessian
    )
    scores, hessians = scores @ determined, determined.T @ derivatives.hessians @ determined

    contrasts = (parameters @ root).T
    contrasts /= np.linalg.norm(contrasts, axis=0)
    size = len(root)
    every_axis = np.ones(size, dtype=bool)
    axes = Axes(np.eye(size), every_axis, contrasts, np.arange(size), every_axis)
    second, shares = hessians.diagonal(axis1=1, axis2=2), np.sum(contrasts * (hessians @ contrasts), axis=1)
    meat = Meat.of_rows(scores.T, second.T, shares.T, units.frequency, axes, 0.0)

    def totals(weights: sparse.csr_array) -> np.ndarray:
        return (weights @ hessians.reshape(len(hessians), -1)).reshape(-1, size, size)

    terms = RowTerms(scores, second.sum(axis=1), contrasts, shares, totals)
    of_penalty = None if penalty is None or of_rows else PenaltyTerms.of(penalty, determined)
    if of_penalty is not None and rule.correction == "HC3":
        of_penalty = of_penalty.allowing_for_few_units(terms, units)
    curvature = Curvature.of(Mode(here + step, 0.0, hessian), axes, meat, of_penalty)
    return curvature.with_dependence(units, [terms], corrected=rule.correction == "HC3"), flat


def _without_flat_directions(model: Mixed, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian made invertible, and the directions that collinearity or separation leave to the prior."""
    x = model.x[model.weights > 0]
    lengths, axes = np.linalg.eigh(x.T @ x)
    is_null = lengths < 1e-11 * lengths[-1]
    basis = axes[:, ~is_null] / np.sqrt(lengths[~is_null])
    information, rotation = np.linalg.eigh(basis.T @ hessian @ basis)
    directions, is_flat = basis @ rotation, information <= 0
    if model.rows.family.has_fixed_unit(model.rows.link):
        is_flat |= _typical_moves(x @ directions) ** 2 > _LARGEST_ERROR**2 * information
    information = np.abs(information) + 1e-12 * np.abs(information).max()
    duals = np.linalg.pinv(directions)
    null = axes[:, is_null]
    hessian = duals.T * information @ duals + 1e-6 * np.diag(hessian).mean() * null @ null.T
    return hessian, np.hstack([null, directions[:, is_flat]])


def _typical_moves(moves: np.ndarray) -> np.ndarray:
    """For each column of moves of the rows' predictors, their size among the rows that move most."""
    return np.sqrt(np.sum(moves**4, axis=0) / (np.sum(moves**2, axis=0) + 1e-300))


def _widen_for_rare_events(model: Mixed, curvature: Curvature, covariance: np.ndarray) -> np.ndarray:
    """Widen the covariance towards the model's own, for each coefficient that rests on a few rare events."""
    if not model.rows.family.is_discrete or curvature.meat is None:
        return covariance
    variances = curvature.axes.variances(covariance)
    scarcity = curvature.meat.support.scarcity(len(covariance) / np.trace(curvature.meat.products))
    wanted = variances + scarcity * np.maximum(1 - variances, 0)
    return widen_covariance(covariance, curvature.axes.contrasts, wanted)


def growth_rates(
    model: Mixed, drawn: np.ndarray, to_coefficients: np.ndarray, parameters: np.ndarray
) -> np.ndarray | None:
    """Under a log link, how fast the rows' means grow with each of these parameters."""
    if model.rows.link != "log":
        return None
    covariance = np.atleast_2d(np.cov(drawn.T))
    directions = covariance @ parameters.T / np.sum(parameters @ covariance * parameters, axis=1)
    return _typical_moves(model.x @ (to_coefficients @ directions))
