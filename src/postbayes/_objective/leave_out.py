"""Predict each row from the posterior of all the others, without a fit for each.

Leaving a row out multiplies the posterior by exp(+rate × its loss), whatever the loss. The work is done in
three steps, each for fewer rows than the last, and a block of draws at a time:

1. Plain importance sampling for every row. Where the weights are nearly even, few draws are enough.
2. Pareto smoothing, with more draws, for the rows whose weights are not.
3. A fresh posterior without the row, where even smoothed weights cannot be trusted and that is cheap.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import logsumexp

from postbayes._engines.importance import Student, k_limit, pareto_smooth
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.target import log_densities
from postbayes._models import distributions
from postbayes._models.compiled import Site
from postbayes._models.distributions.properties import closed_forms, innermost
from postbayes._models.distributions.zeros import PositiveCounts, WithZeros
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.task import Task
from postbayes.losses._base import by_row

Measures = dict[str, np.ndarray]
"""Arrays under the names of `LeftOut`'s fields, with `log_weight` or `score_ess` as the step needs."""

_EVEN_EFFICIENCY = 0.85
"""Weights need no smoothing if their effective size is this share of the draws."""

_MAX_REFITS = 20


@dataclass(frozen=True)
class LeftOut:
    """Each row as the others predict it. One copy of the row is left out, or else its whole cluster.

    If the clusters have effects of their own, the others cannot predict one, and so single rows are left out.

    Values are NaN for masked rows, and where they do not exist or were not asked for.

    Attributes:
        log_score: The log predictive density of the row.
        below: The predictive probability of a value at most as large.
        above: That of a value at least as large.
        centre: The posterior mean of the row's centre.
        pareto_k: The tail index of the row's weights; -inf where they are too even to need a tail fitted.
        refitted: Whether the row's values come from a fresh posterior without it.
        unreliable: Whether its weights cannot be trusted and it was not refitted.
        remote: Whether it lies so far out that a few draws decide its score, which is then likely too low.
    """

    log_score: np.ndarray
    below: np.ndarray
    above: np.ndarray
    centre: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    unreliable: np.ndarray
    remote: np.ndarray


class _Request(NamedTuple):
    """What the compiled code needs: each row's weight in what is left out, its cluster, and the measures wanted.

    With `copies` of each row, a row's log score is that of its whole cluster.
    """

    objective: Objective
    row_weights: np.ndarray
    cluster: np.ndarray | None
    wanted: tuple[str, ...]
    copies: np.ndarray | None


def leave_one_out(
    task: Task,
    objective: Objective,
    theta: np.ndarray,
    *,
    score: bool = True,
    tails: bool = True,
    centre: bool = True,
    refit: bool = True,
    jointly: bool = False,
) -> LeftOut:
    """Predict every row from draws of the posterior that has them all.

    Args:
        task: The problem and the loss.
        objective: The posterior that was sampled, calibration included.
        theta: Its unconstrained draws.
        score: Whether `log_score` is wanted. A loss with no distribution has none.
        tails: Whether `below` and `above` are. They cost the most, so fewer draws are spent on each row.
        centre: Whether `centre` is.
        refit: Whether to refit rows whose weights cannot be trusted, where that is cheap.
        jointly: Whether each row's `log_score` is to be the joint one of all the rows of its cluster.
    """
    if has_cluster_effects(task.problem, of_group_terms=True):
        task = replace(task, problem=task.problem.with_independent_rows())
    units, count = task.problem.units, len(task.problem.index)
    has_density = task.loss.predictive and not task.problem.model.fixed
    score, tails = score and has_density, tails and has_density
    is_wanted = {"log_score": score, "below": tails, "above": tails, "centre": centre}
    wanted = tuple(name for name in is_wanted if is_wanted[name])
    # A row that was set aside is left out already.
    row_weights = units.row_weights * (np.asarray(objective.weights) != 0)
    copies = on_device(units.frequency) if jointly else None
    request = _Request(objective, on_device(row_weights), on_device(units.cluster), wanted, copies)

    few_draws = max(64, 2**15 // count) if tails else max(256, 2**23 // count)
    estimates, is_even = _plain_estimates(request, thin_draws(theta, few_draws))

    k, uneven = np.full(count, -np.inf), np.flatnonzero(units.present & ~is_even)
    draws = thin_draws(theta, max(1000, 2**27 // count))
    for start in range(0, uneven.size, _rows_at_once(count)):
        rows = uneven[start : start + _rows_at_once(count)]
        measures = _measure_rows(request, draws, rows)
        weights, k[rows] = pareto_smooth(measures.pop("log_weight"))
        _store_averages(estimates, rows, measures, weights)

    is_doubtful, refitted = k > k_limit(len(draws)), np.zeros(count, dtype=bool)
    if refit and is_doubtful.any() and (units.is_clustered or _gain_of(objective) == 1):
        worst_first = np.flatnonzero(is_doubtful)[np.argsort(-k[is_doubtful])]
        refitted[_refit(task, request, theta, worst_first, estimates)] = True

    def where_present(name: str) -> np.ndarray:
        return np.where(units.present, estimates.get(name, np.nan), np.nan)

    return LeftOut(
        **{name: where_present(name) for name in is_wanted},
        pareto_k=np.where(units.present, k, np.nan),
        refitted=refitted,
        unreliable=is_doubtful & ~refitted,
        remote=where_present("score_ess") < 5,
    )


def _gain_of(objective: Objective) -> float:
    return 1.0 if objective.adjustment is None else objective.adjustment.gain


def has_cluster_effects(problem: Problem, *, of_group_terms: bool = False) -> bool:
    """Whether most rows have a fixed effect, or if asked any effect, that only their own cluster informs."""
    cluster, regression = problem.units.cluster, problem.regression
    if cluster is None or regression is None:
        return False
    skipped = set() if of_group_terms else {term.factor for term in regression.design.groups}
    factors = [levels.codes for name, levels in problem.data.groupings.items() if name not in skipped]
    if problem.profile is not None:
        factors += problem.profile.rows.levels.codes
    clusters = pd.Series(cluster)
    return any(np.mean(clusters.groupby(codes).transform("nunique") == 1) > 0.5 for codes in factors)


def thin_draws(theta: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of the draws, evenly spaced."""
    return theta if len(theta) <= limit else theta[np.linspace(0, len(theta) - 1, limit).astype(int)]


def _rows_at_once(count: int) -> int:
    return int(np.clip(count // 16, min(count, 32), 2048))


@np.errstate(all="ignore")
def _plain_estimates(request: _Request, theta: np.ndarray) -> tuple[Measures, np.ndarray]:
    """Every row's measures by plain importance sampling, and whether its weights are even enough for that.

    Running sums over blocks of draws hold Σ w, Σ w², Σ w f for each measure f, and Σ w p and Σ (w p)² for the density.
    """
    size = block_size(request.row_weights.size, 2**19, 64)
    shifts, sums = {}, {}
    for start in range(0, len(theta), size):
        padded = theta[np.minimum(np.arange(start, start + size), len(theta) - 1)]
        measures = _measures(request, padded, None)
        measures = {name: values[: len(theta) - start] for name, values in measures.items()}
        logs = {"weight": measures.pop("log_weight")}
        if "log_score" in measures:
            logs["score"] = logs["weight"] + measures.pop("log_score")
        # A row whose terms overflow beside those of the first block is not even, and is done again.
        shifts = shifts or {name: values.max(axis=0) for name, values in logs.items()}
        terms = {name: np.exp(values - shifts[name]) for name, values in logs.items()}
        terms |= {f"{name}²": values**2 for name, values in terms.items()}
        terms |= {name: terms["weight"] * values for name, values in measures.items()}
        sums = {name: sums.get(name, 0) + values.sum(axis=0) for name, values in terms.items()}
    estimates = {name: sums[name] / sums["weight"] for name in request.wanted if name != "log_score"}
    is_even = sums["weight"] ** 2 / sums["weight²"] / len(theta) > _EVEN_EFFICIENCY
    if "score" in sums:
        estimates["log_score"] = np.log(sums["score"] / sums["weight"]) + shifts["score"] - shifts["weight"]
        estimates["score_ess"] = sums["score"] ** 2 / sums["score²"]
        is_even &= estimates["score_ess"] > min(20, len(theta) / 2)
    return estimates, is_even


def _measure_rows(request: _Request, theta: np.ndarray, rows: np.ndarray) -> Measures:
    """The measures of a few rows, shaped (rows, draws)."""
    count = request.row_weights.size
    padded, size = np.resize(rows, _rows_at_once(count)), block_size(count, 2**20, 512)
    measures = in_blocks(lambda block: _measures(request, block, padded), theta, size)
    return {name: np.ascontiguousarray(values[:, : rows.size].T) for name, values in measures.items()}


@np.errstate(all="ignore")
def _store_averages(estimates: Measures, rows: np.ndarray, measures: Measures, weights: np.ndarray) -> None:
    """Replace some rows' estimates by weighted averages over the draws."""
    for name, values in measures.items():
        if name == "log_score":
            terms = values + np.log(weights)
            estimates[name][rows] = total = np.asarray(logsumexp(terms, axis=1))
            estimates["score_ess"][rows] = 1 / np.exp(2 * (terms - total[:, None])).sum(axis=1)
        else:
            estimates[name][rows] = np.sum(weights * values, axis=1, where=weights != 0)


def _refit(
    task: Task, request: _Request, theta: np.ndarray, doubtful: np.ndarray, estimates: Measures
) -> list[int]:
    """Replace the doubtful rows' estimates by those of a posterior without them, and say for which that worked.

    That posterior is drawn from by importance sampling around its own mode. Half of the proposals come from
    the full posterior's mode, since that is where the density of an outlying row is decided.
    """
    units, objective, size = task.problem.units, request.objective, theta.shape[1]
    max_refits = min(_MAX_REFITS, 200_000 // objective.cost)
    if not (max_refits and has_useful_mode(task.problem) and size <= 50):
        return []
    full = task.find_mode(objective, theta.mean(axis=0))
    if not full.is_maximum or np.median(full.distance(theta)) > np.sqrt(size) + 1:
        return []
    if np.mean(full.distance(theta) > 2 * np.sqrt(size) + 6) > 0.01:  # There is mass around another mode.
        return []
    refitted, rng, codes = [], np.random.default_rng(0), units.codes[doubtful]
    for unit in list(dict.fromkeys(codes.tolist()))[:max_refits]:
        # A gain overstates each unit's pull by its root, so only that share of the unit is taken out.
        removed = np.asarray(objective.weights) - units.without_unit(objective.weights, unit)
        without = objective.replace(
            weights=np.asarray(objective.weights) - removed / _gain_of(objective) ** 0.5
        )
        mode = task.find_mode(without, full.theta)
        if not mode.is_maximum:
            continue
        proposals = [Student(peak.theta, 1.1 * peak.root, max(5.0, size)) for peak in (mode, full)]
        points = np.vstack([proposal.draw(rng, 2048)[0] for proposal in proposals])
        log_proposal = np.logaddexp(*(proposal.log_density(points) for proposal in proposals))
        log_weights = log_densities(without, points) - log_proposal
        points, log_weights = points[log_weights > -np.inf], log_weights[log_weights > -np.inf]
        weights, k = pareto_smooth(log_weights[None])
        if k[0] > k_limit(len(points)) or np.sum(weights**2) > 1 / 100:
            continue
        rows = doubtful[codes == unit]
        for part in np.array_split(rows, math.ceil(rows.size / _rows_at_once(units.codes.size))):
            measures = _measure_rows(request, points, part)
            del measures["log_weight"]
            _store_averages(estimates, part, measures, weights)
        refitted += rows.tolist()
    return refitted


@compiled
def _measures(request: _Request, theta: Array, rows: Array | None) -> dict[str, Array]:
    """The log weight and the wanted measures, for each of these draws and each of these rows (None: all)."""
    objective, row_weights, cluster, wanted, copies = request
    index = slice(None) if rows is None else rows

    def at_point(point: Array) -> dict[str, Array]:
        log_weights = jnp.where(row_weights != 0, objective.losses(point), 0) * (objective.rate * row_weights)
        if objective.adjustment is not None:
            log_weights = log_weights / jnp.sqrt(objective.adjustment.gain)
        if cluster is not None:
            log_weights = jax.ops.segment_sum(log_weights, cluster, row_weights.size)[cluster]
        measures = {"log_weight": log_weights[index]} | dict.fromkeys(wanted, jnp.nan * log_weights[index])
        sites = objective.model(point).sites
        if sum(math.prod(site.shape) for site in sites) != row_weights.size:
            return measures  # A custom loss has rows of its own.
        if "log_score" in wanted:
            log_scores = by_row(sites, [distributions.log_density(*site) for site in sites])
            if copies is not None and cluster is not None:
                log_scores = jax.ops.segment_sum(copies * log_scores, cluster, row_weights.size)[cluster]
            measures["log_score"] = log_scores[index]
        if "centre" in wanted:
            measures["centre"] = centres(sites)[index]
        if "below" in wanted:
            selected = index
            if rows is not None and _has_slow_tails(sites):
                sites, selected = (_select_rows(sites[0], rows),), slice(None)
            areas = [distributions.tails(*site) or jnp.full(2, jnp.nan) for site in sites]
            measures["below"] = by_row(sites, [below for below, _ in areas])[selected]
            measures["above"] = by_row(sites, [above for _, above in areas])[selected]
        return measures

    return jax.vmap(at_point)(theta)


def centres(sites: tuple[Site, ...]) -> Array:
    """Each row's centre; NaN for a row that has none, or is not a single number."""
    by_site = [None if law.event_shape else distributions.centre(law) for law, _ in sites]
    return by_row(sites, [jnp.asarray(jnp.nan if centre is None else centre, float) for centre in by_site])


def _has_slow_tails(sites: tuple[Site, ...]) -> bool:
    first = sites[0].distribution
    return len(sites) == 1 and not first.event_shape and bool(closed_forms(innermost(first)).has_slow_tails)


def _select_rows(site: Site, rows: Array) -> Site:
    """Only these rows of a site whose parameters are one number for each row."""

    def select(values: Array) -> Array:
        return jnp.broadcast_to(values, site.shape).ravel()[rows]

    def of_rows(inner: Any) -> Any:
        if isinstance(inner, WithZeros):
            return type(inner)(of_rows(inner.base_dist), select(inner.gate))
        if isinstance(inner, PositiveCounts):
            return type(inner)(of_rows(inner.base_dist))
        parameters = {name: select(getattr(inner, name)) for name in inner.arg_constraints}
        return type(inner)(**parameters, validate_args=False)

    return Site(of_rows(innermost(site.distribution)), select(site.y))
