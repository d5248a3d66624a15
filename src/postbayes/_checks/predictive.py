"""Does the noise look as the model says? Posterior predictive checks of the residuals, and the dispersion of counts."""

from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from postbayes._checks.findings import Finding, inapplicable
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.runtime.parallel import block_size
from postbayes._models.compiled import CompiledModel, Site
from postbayes._models.distributions.censored import Censored
from postbayes._models.distributions.properties import bounds, centre, innermost, is_discrete
from postbayes._models.problem import Problem
from postbayes._objective.leave_out import thin_draws
from postbayes.losses._base import by_row


class _Statistic(NamedTuple):
    """A test statistic in words, and the least gap from its simulated value that matters, however large the table."""

    too_high: str
    too_low: str
    least_gap: float


_STATISTICS = (
    _Statistic("residuals more skewed to the right", "residuals more skewed to the left", 0.2),
    _Statistic("heavier tails", "lighter tails", 0.5),
    _Statistic("a larger extreme residual", "a smaller extreme residual", 0.0),
    _Statistic("more zeros", "fewer zeros", 0.01),
)
MEAN_ALONE = "the family describes only the mean"

_LARGEST = 2
_MIN_REPLICATES = 64
_MAX_REPLICATES = 1000


# Data sets simulated from the model, with the predictors and the frequencies of the real one.


def copies_by_layer(problem: Problem) -> np.ndarray:
    """Spread each row's frequency over layers, each of which gets a simulated value of its own.

    The result is shaped (layers, rows). With too few layers for every copy, the simulated data vary more than
    real ones would, so that a test can only lose power.
    """
    frequency = problem.frequency
    layers = int(min(frequency.max(), max(1, 2**14 // frequency.size)))
    return frequency // layers + (np.arange(layers)[:, None] < frequency % layers)


def simulate_sites(sites: tuple[Site, ...], key: Array, layers: int) -> list[Array]:
    """New values for each site, with layers first."""
    return [
        jnp.asarray(site.distribution.expand(site.shape).sample(site_key, (layers,)), site.y.dtype)
        for site, site_key in zip(sites, jax.random.split(key, len(sites)), strict=True)
    ]


def can_simulate(problem: Problem) -> bool:
    """Whether every site has a sampler, and not just a density."""
    return bool(_can_simulate(problem.model, np.zeros(problem.model.size)))


@compiled
def _can_simulate(model: CompiledModel, theta: Array) -> bool:
    sites = model(theta).sites
    if any(isinstance(innermost(site.distribution), dist.Unit) for site in sites):
        return False
    try:
        simulate_sites(sites, jax.random.key(0), 1)
    except NotImplementedError:
        return False
    return True


# The residuals' shape.


def check_residuals(problem: Problem, theta: np.ndarray) -> Finding:
    """Compare the third moment, kurtosis, largest residual and share of zeros with those of replicated data.

    Simulation stops as soon as more of it would not change the verdict.
    """
    name = "predictive checks"
    if problem.likelihood.is_quasi:
        return inapplicable(name, MEAN_ALONE)
    if not (problem.likelihood.is_censored or can_simulate(problem)):
        return inapplicable(name, "the model gives only a density for its rows, and cannot simulate them")
    if problem.profile and _share_of_effects(problem) > (
        0.25 if problem.profile.rows.is_least_squares else 0.05
    ):
        return inapplicable(name, "the fixed effects have so few rows each that they distort the residuals")
    is_weighted = problem.units.is_weighted
    copies = on_device(copies_by_layer(problem) * (problem.units.design_scale if is_weighted else 1))
    shuffled = theta[np.random.default_rng(0).permutation(len(theta))]
    block, gaps = block_size(copies.size, 2**15, 64), np.zeros((0, len(_STATISTICS)))
    while True:
        seeds = np.arange(len(gaps), len(gaps) + block)
        gaps = np.vstack([gaps, _gaps(problem.model, copies, shuffled[seeds % len(theta)], seeds)])
        if is_weighted:  # A survey may have sought out extreme rows.
            gaps[:, _LARGEST] = np.nan
        is_defined = np.isfinite(gaps).all(axis=0)
        if not is_defined.any():
            reason = "the rows are not single numbers with a mean, so they have no residuals"
            return inapplicable(name, reason)
        gaps[:, ~is_defined] = 0

        # The tail holds the replicates that lie beyond the real statistic. Each test is two-sided, at 1%.
        tail_counts = np.minimum(np.sum(gaps >= 0, axis=0), np.sum(gaps <= 0, axis=0))
        medians = np.median(gaps, axis=0)
        is_usual = tail_counts >= 0.005 * _MAX_REPLICATES
        is_far_out = (tail_counts == 0) & (np.abs(medians) > 5 * gaps.std(axis=0))
        is_odd = ~is_usual if len(gaps) >= _MAX_REPLICATES else is_far_out
        matters = is_odd & (np.abs(medians) > [statistic.least_gap for statistic in _STATISTICS])
        if len(gaps) >= _MIN_REPLICATES and (matters.any() or (is_usual | is_odd).all()):
            break

    p_value = min(1.0, 2 * tail_counts.min() / len(gaps))
    if not is_odd.any():
        return Finding(name, p_value, "pass", "The data look like data simulated from the model.")
    faults = [
        _STATISTICS[index].too_low if medians[index] < 0 else _STATISTICS[index].too_high
        for index in np.flatnonzero(is_odd)
    ]
    text = f"Beside data simulated from the model, the real data have {', '.join(faults)}"
    if matters.any():
        return Finding(name, p_value, "warn", f"{text}.")
    return Finding(name, p_value, "note", f"{text}, but by too little to matter.")


def _share_of_effects(problem: Problem) -> float:
    """The share of the rows' noise that absorbed fixed effects take up."""
    effects = problem.units.effects
    return 0.0 if effects is None else 1 - float(effects.free.mean())


@compiled
def _gaps(model: CompiledModel, copies: Array, theta: Array, seeds: Array) -> Array:
    """Each statistic of the real rows less that of simulated ones, shaped (draws, statistics); NaN if it has none."""

    def for_draw(point: Array, seed: Array) -> Array:
        sites = model(point).sites
        if isinstance(sites[0].distribution, Censored):
            return _gaps_of_scores(sites[0].distribution, sites[0].y, copies, jax.random.key(seed))
        real = _statistics(sites, [site.y[None] for site in sites], copies.sum(axis=0, keepdims=True))
        return real - _statistics(sites, simulate_sites(sites, jax.random.key(seed), len(copies)), copies)

    return jax.vmap(for_draw)(theta, seeds)


def _gaps_of_scores(rows: Censored, y: Array, copies: Array, key: Array) -> Array:
    """The same for censored rows, whose Normal scores are drawn between their ends and compared with Normal values."""
    for_real, for_simulated = jax.random.split(key)
    real = rows.normal_scores(y, jax.random.uniform(for_real, copies.shape))
    simulated = jax.random.normal(for_simulated, copies.shape)
    sites = (Site(dist.Normal(validate_args=False), y),)
    return _statistics(sites, [real], copies) - _statistics(sites, [simulated], copies)


def _statistics(sites: tuple[Site, ...], ys: list[Array], copies: Array) -> Array:
    """The values of `_STATISTICS` for one data set, whose arrays have layers first."""

    def mean(values: Array) -> Array:
        is_known = (copies > 0) & ~jnp.isnan(values)
        return jnp.sum(jnp.where(is_known, copies * values, 0)) / jnp.sum(jnp.where(is_known, copies, 0))

    z, is_zero = jax.vmap(lambda layer: _residuals(sites, layer))(ys)
    largest = jnp.max(jnp.where((copies > 0) & ~jnp.isnan(z), jnp.abs(z), -jnp.inf))
    return jnp.array([mean(z**3), mean(z**4) / mean(z**2) ** 2, largest, mean(is_zero)])


def _residuals(sites: tuple[Site, ...], ys: list[Array]) -> tuple[Array, Array]:
    """Each row's standardised residual, and whether it is a count of zero; NaN where that means nothing."""
    residuals, zeros = [jnp.array(jnp.nan)] * len(sites), [jnp.array(jnp.nan)] * len(sites)
    for index, ((distribution, _), y) in enumerate(zip(sites, ys, strict=True)):
        location = None if distribution.event_shape else centre(distribution)
        if location is None:
            continue
        variance = jnp.nan
        with suppress(NotImplementedError):
            variance = distribution.variance
        # Any scale will do where there is no variance, since real and simulated rows share it.
        residuals[index] = (y - location) / jnp.sqrt(jnp.where(jnp.isfinite(variance), variance, 1))
        if is_discrete(distribution):
            _, highest = bounds(innermost(distribution))
            zeros[index] = jnp.where(highest > 1, y == 0, jnp.nan)
    return by_row(sites, residuals), by_row(sites, zeros)


# The dispersion of counts.


def check_dispersion(problem: Problem, theta: np.ndarray, estimate: Mode | None) -> Finding:
    """Test whether Poisson or binomial counts vary more than their means allow.

    The value is Pearson's dispersion. The test is the score test of Dean (1992) against a negative or a beta
    binomial, one-sided at 0.5%, with the mean leverage h in its correction: z = (S + h I) / √(2 I).
    """
    # Under a posterior draw, unlike at the estimate, the residuals have lost no degrees of freedom.
    points = thin_draws(theta, 32) if estimate is None else estimate.theta[None]
    copies = problem.units.effective_frequency
    leverage = 0 if estimate is None else estimate.theta.size / copies.sum()
    leverage += _share_of_effects(problem)
    sums = [_dispersion_sums(problem.model, copies, point) for point in points]
    count, pearson, score, information = np.mean(sums, axis=0)
    if not count or leverage >= 1:
        return inapplicable("dispersion", "it is for Poisson counts, and binomial ones of several trials")
    dispersion = pearson / (count * (1 - leverage))
    if dispersion > 1.2 and (score + leverage * information) / np.sqrt(2 * information) > 2.58:
        text = f"The counts vary {dispersion:.1f} times as much as the model allows."
        return Finding("dispersion", dispersion, "warn", text)
    text = "The counts do not clearly vary more than the model allows."
    return Finding("dispersion", dispersion, "pass", text)


@compiled
def _dispersion_sums(model: CompiledModel, frequency: Array, theta: Array) -> Array:
    """The number of counts, Pearson's statistic, the score S, and half of the score's variance, I."""
    sites = model(theta).sites
    y, mean, trials = (by_row(sites, list(column)) for column in zip(*map(_counts, sites), strict=True))
    chance = mean / trials
    variance = mean * (1 - chance)
    pearson = (y - mean) ** 2 / variance
    score = pearson - 1 - (1 - 2 * chance) * (y - mean) / variance
    terms = jnp.stack([jnp.ones_like(mean), pearson, score, 1 - 1 / trials])
    return jnp.where((frequency > 0) & (variance > 0) & (trials > 1), terms, 0) @ frequency


def _counts(site: Site) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """A site's values, their means and their numbers of trials: infinite for Poisson counts, and 0 for other rows."""
    distribution = site.distribution
    if type(distribution) is dist.Poisson:
        return site.y, distribution.mean, jnp.inf
    if type(distribution) is dist.BinomialLogits or type(distribution) is dist.BinomialProbs:
        return site.y, distribution.mean, jnp.asarray(distribution.total_count)
    return 0.0, jnp.nan, 0.0
