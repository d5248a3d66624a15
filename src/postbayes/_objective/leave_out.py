"""Predict each row from the posterior of all the others, without a fit for each.

Leaving a row out multiplies the posterior by exp(+rate × its loss), whatever the loss. The work is done in
three steps, each for fewer rows than the last, and a block of draws at a time:

1. Plain importance sampling for every row. Where the weights are nearly even, few draws are enough.
2. Pareto smoothing, with more draws, for the rows whose weights are not.
3. A fresh posterior without the row, where even smoothed weights cannot be trusted and that is cheap.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import logsumexp

from postbayes._engines import pareto
from postbayes._engines.proposals import Student
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._engines.target import log_densities
from postbayes._models import distributions
from postbayes._models.compiled import Site
from postbayes._models.distributions.discrete import NEGATIVE_BINOMIALS
from postbayes._models.distributions.properties import innermost
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.task import Task
from postbayes.losses._base import by_row

_EVEN = 0.85
"""Weights need no smoothing if their effective size is this share of the draws."""

_MOST_REFITS = 20
_SLOW_TAILS = (
    *(dist.Beta, dist.BinomialLogits, dist.BinomialProbs, dist.Gamma, dist.Poisson, dist.StudentT),
    *NEGATIVE_BINOMIALS,
)


@dataclass(frozen=True)
class LeftOut:
    """Each row as the others predict it. One copy of the row is left out, or else its whole cluster.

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


class _Rows(NamedTuple):
    """What the compiled code needs to know: how the rows count, and which measures are wanted."""

    objective: Objective
    counts: Any
    cluster: Any
    wanted: tuple[str, ...]


def leave_one_out(
    task: Task,
    objective: Objective,
    theta: np.ndarray,
    *,
    score: bool = True,
    tails: bool = True,
    centre: bool = True,
    refit: bool = True,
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
    """
    problem, count = task.problem, len(task.problem.index)
    has_density = task.loss.predictive and not problem.model.fixed
    wanted = ("log_score",) * (score and has_density) + ("below", "above") * (tails and has_density)
    wanted += ("centre",) * centre
    counts = problem.units.row_weights
    counts = counts * (np.asarray(objective.weights) != 0)  # A row that was set aside is left out already.
    rows = _Rows(objective, *on_device((counts, problem.units.cluster)), wanted)

    most = max(64, 2**15 // count) if "below" in wanted else max(256, 2**23 // count)
    found = _plainly(rows, thinned(theta, most))
    k, present = np.full(count, -np.inf), problem.frequency > 0
    uneven = np.flatnonzero(present & ~(found["evenness"] > _EVEN))
    draws = thinned(theta, max(1000, 2**27 // count))
    width = _width(count)
    for start in range(0, uneven.size, width):
        chosen = uneven[start : start + width]
        measures = _columns(rows, draws, chosen)
        weights, k[chosen] = pareto.smooth(measures.pop("log_weight"))
        _store(found, chosen, measures, weights)

    doubtful = k > pareto.k_limit(len(draws))
    refitted = np.zeros(count, dtype=bool)
    if refit and doubtful.any() and (objective.warp is None or objective.warp.gain == 1):
        worst = np.flatnonzero(doubtful)[np.argsort(-k[doubtful])]
        refitted[_refit(task, rows, theta, worst, found)] = True

    def shown(name: str) -> np.ndarray:
        return np.where(present, found.get(name, np.nan), np.nan)

    return LeftOut(
        *map(shown, ("log_score", "below", "above", "centre")),
        pareto_k=np.where(present, k, np.nan),
        refitted=refitted,
        unreliable=doubtful & ~refitted,
        remote=shown("score_draws") < 5,
    )


def thinned(theta: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the draws, evenly spaced."""
    return theta if len(theta) <= most else theta[np.linspace(0, len(theta) - 1, most).astype(int)]


def _width(count: int) -> int:
    """How many rows are smoothed at once."""
    return int(np.clip(count // 16, min(count, 32), 2048))


def _plainly(rows: _Rows, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Every row's measures under raw weights, from running sums over blocks of draws."""
    size = block_size(rows.counts.size, 2**19, 64)
    shifts, sums = {}, {}
    for start in range(0, len(theta), size):
        block = theta[np.minimum(np.arange(start, start + size), len(theta) - 1)]
        measures = {name: each[: len(theta) - start] for name, each in _measures(rows, block, None).items()}
        logs = {"weight": measures.pop("log_weight")}
        with np.errstate(all="ignore"):
            if "log_score" in measures:
                logs["score"] = logs["weight"] + measures.pop("log_score")
            # A row whose terms overflow beside those of the first block is not even, and is done again.
            shifts = shifts or {name: each.max(axis=0) for name, each in logs.items()}
            terms = {name: np.exp(each - shifts[name]) for name, each in logs.items()}
            terms |= {f"{name}²": each**2 for name, each in terms.items()}
            terms |= {name: terms["weight"] * each for name, each in measures.items()}
            sums = {name: sums.get(name, 0) + each.sum(axis=0) for name, each in terms.items()}
    with np.errstate(all="ignore"):
        found = {name: sums[name] / sums["weight"] for name in rows.wanted if name != "log_score"}
        found["evenness"] = sums["weight"] ** 2 / sums["weight²"] / len(theta)
        if "score" in sums:
            found["log_score"] = np.log(sums["score"] / sums["weight"]) + shifts["score"] - shifts["weight"]
            found["score_draws"] = sums["score"] ** 2 / sums["score²"]
            found["evenness"] *= found["score_draws"] > min(20, len(theta) / 2)
    return found


def _columns(rows: _Rows, theta: np.ndarray, chosen: np.ndarray) -> dict[str, np.ndarray]:
    """The measures of a few rows, shaped (rows, draws)."""
    padded, size = np.resize(chosen, _width(rows.counts.size)), block_size(rows.counts.size, 2**20, 512)
    found = in_blocks(lambda block: _measures(rows, block, padded), theta, size)
    return {name: np.ascontiguousarray(each[:, : chosen.size].T) for name, each in found.items()}


def _store(
    found: dict[str, np.ndarray], chosen: np.ndarray, measures: dict[str, np.ndarray], weights: np.ndarray
) -> None:
    with np.errstate(all="ignore"):
        for name, values in measures.items():
            if name == "log_score":
                terms = values + np.log(weights)
                found[name][chosen] = total = np.asarray(logsumexp(terms, axis=1))
                found["score_draws"][chosen] = 1 / np.exp(2 * (terms - total[:, None])).sum(axis=1)
            else:
                found[name][chosen] = np.sum(weights * values, axis=1, where=weights != 0)


def _refit(
    task: Task, rows: _Rows, theta: np.ndarray, doubtful: np.ndarray, found: dict[str, np.ndarray]
) -> list[int]:
    """Replace these rows' measures by those of a posterior without them, and say for which that worked.

    That posterior is drawn from by importance sampling around its own mode. Half of the proposals come from
    the full posterior's mode, since that is where the density of an outlying row is decided.
    """
    problem, objective, size = task.problem, rows.objective, theta.shape[1]
    most = min(_MOST_REFITS, 200_000 // objective.cost) if has_useful_mode(problem) and size <= 50 else 0
    full = task.find_mode(objective, theta.mean(axis=0)) if most else None
    if full is None or not full.is_maximum or np.median(full.distance(theta)) > np.sqrt(size) + 1:
        return []
    if np.mean(full.distance(theta) > 2 * np.sqrt(size) + 6) > 0.01:  # There is mass around another mode.
        return []
    done, rng = [], np.random.default_rng(0)
    units = problem.units.codes[doubtful]
    for unit in list(dict.fromkeys(units.tolist()))[:most]:
        chosen, kept = doubtful[units == unit], problem.units.without_unit(objective.weights, unit)
        without = objective.replace(weights=kept)
        if not (mode := task.find_mode(without, full.theta)).is_maximum:
            continue
        proposals = [Student(each.theta, 1.1 * each.root, max(5.0, size)) for each in (mode, full)]
        points = np.vstack([each.draw(rng, 2048)[0] for each in proposals])
        densities = [each.log_density(points) for each in proposals]
        log_weights = log_densities(without, points) - np.logaddexp(*densities)
        points, log_weights = points[log_weights > -np.inf], log_weights[log_weights > -np.inf]
        weights, k = pareto.smooth(log_weights[None])
        if k[0] > pareto.k_limit(len(points)) or np.sum(weights**2) > 1 / 100:
            continue
        for part in np.array_split(chosen, -(-chosen.size // _width(kept.size))):
            measures = _columns(rows, points, part)
            del measures["log_weight"]
            _store(found, part, measures, weights)
        done += chosen.tolist()
    return done


@compiled
def _measures(rows: _Rows, theta: Array, chosen: Array | None) -> dict[str, Array]:
    """The log weight and the wanted measures, for each of these draws and each chosen row (None: all)."""
    objective, count = rows.objective, rows.counts.size
    picked = slice(None) if chosen is None else chosen

    def at(point: Array) -> dict[str, Array]:
        terms = objective.rate * rows.counts * jnp.where(rows.counts != 0, objective.losses(point), 0)
        if objective.warp is not None:
            terms = terms / jnp.sqrt(objective.warp.gain)
        if rows.cluster is not None:
            terms = jax.ops.segment_sum(terms, rows.cluster, count)[rows.cluster]
        found = {"log_weight": terms[picked]} | dict.fromkeys(rows.wanted, jnp.nan * terms[picked])
        sites = objective.model(point).sites
        if sum(int(np.prod(site.shape)) for site in sites) != count:  # A custom loss has rows of its own.
            return found
        if "log_score" in found:
            found["log_score"] = by_row(sites, [distributions.log_density(*site) for site in sites])[picked]
        if "centre" in found:
            found["centre"] = centres(sites)[picked]
        if "below" in found and chosen is not None and _has_slow_tails(sites):
            found["below"], found["above"] = distributions.tails(*_narrowed(sites[0], chosen))  # pyright: ignore
        elif "below" in found:
            areas = [distributions.tails(*site) or (jnp.nan, jnp.nan) for site in sites]
            found["below"], found["above"] = (
                by_row(sites, list(a))[picked] for a in zip(*areas, strict=True)
            )
        return found

    return jax.vmap(at)(theta)


def centres(sites: tuple[Site, ...]) -> Array:
    """Each row's centre; NaN for a row that has none, or is not a single number."""
    found = [None if d.event_shape else distributions.centre(d) for d, _ in sites]
    return by_row(sites, [jnp.asarray(jnp.nan if each is None else each, float) for each in found])


def _has_slow_tails(sites: tuple[Site, ...]) -> bool:
    first = sites[0].distribution
    return len(sites) == 1 and not first.event_shape and type(innermost(first)) in _SLOW_TAILS


def _narrowed(site: Site, chosen: Array) -> Site:
    """Only these rows of a site whose parameters are numbers for each row."""
    inner, y = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, site.shape).ravel()[chosen],
        (innermost(site.distribution), site.y),
    )
    inner._batch_shape = chosen.shape
    return Site(inner, y)
