"""Does the response have more zeros than its family allows? If so, spell the model that gives them a parameter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize, special

from postbayes._checks.findings import Finding
from postbayes._checks.limits import spell_censored
from postbayes._checks.noise_formula import right_side
from postbayes._data import scales
from postbayes._data.formulas.smooths import SMOOTH
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._models.compiled import CompiledModel
from postbayes._models.distributions import log_density
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.families.base import is_count
from postbayes._objective.leave_out import thin_draws
from postbayes._results.display import as_python

_NAME = "zeros"
_CRITICAL_Z = 2.58
_LEAST_SHARE = 0.01
_FEWEST_AMOUNTS = 8
_MAX_ROWS = 4000

_COST_OF_PARAMETER = 3.3
"""A size or a probability of extra zeros must raise the log likelihood by this much, which is a test at 0.5%."""

_COUNT_FAMILIES = {
    (False, False): "poisson",
    (True, False): "negative_binomial",
    (False, True): "zero_inflated_poisson",
    (True, True): "zero_inflated_negative_binomial",
}
"""By whether the counts are overdispersed, and whether they have extra zeros."""


def check_zeros(
    problem: Problem, rows: Rows, theta: np.ndarray, is_error: np.ndarray | None, *, is_calibrated: bool
) -> list[Finding]:
    """A finding if a regression's zeros call for another family, and otherwise none.

    `theta` holds draws of the ordinary posterior, and `is_error` says which rows are gross outliers.
    """
    regression = problem.regression
    if regression is None or regression.levels or problem.parameters.opaque or problem.likelihood.is_censored:
        return []
    family = FAMILIES[regression.family]
    if family.models_zeros or family.has_trials or regression.design.parsed.left.errors is not None:
        return []
    text = _of_counts(problem, rows, theta, is_error) if family.is_discrete else _of_amounts(problem, rows)
    if text is None:
        return []
    if regression.design.parsed.has_fixed_effects:
        text += " Families for zeros take no fixed effects after a bar, so write those as in factor(g)."
    count = problem.frequency @ (problem.y[0] == 0)
    if is_calibrated:
        return [
            Finding(_NAME, count, "note", f"{text} This fit's intervals are calibrated for the mean.", "A1")
        ]
    return [Finding(_NAME, count, "warn", text, "A1")]


# Amounts.


def _of_amounts(problem: Problem, rows: Rows) -> str | None:
    """The advice if the least response is 0, and that clearly has over twice the rows of each of the next values."""
    present = problem.units.present
    values, codes = np.unique(problem.y[0][present], return_inverse=True)
    counts = np.bincount(codes, problem.frequency[present]).astype(int)
    is_rating = values.size < _FEWEST_AMOUNTS and (values.size < 5 or np.ptp(np.diff(values)) == 0)
    if values[0] != 0 or is_rating or counts[0] < _LEAST_SHARE * counts.sum():
        return None
    if special.bdtrc(counts[0] - 1, counts[0] + counts[1:4].max(), 2 / 3) > 0.05:
        return None
    assert problem.regression is not None
    text = (
        f'"{problem.regression.design.response}" is exactly 0 in {counts[0] / counts.sum():.0%} of the rows'
    )
    as_floor = ""
    if FAMILIES[problem.regression.family].is_unbounded:
        as_floor = (
            f" If 0 is a floor that hides lower values, fit {spell_censored(problem.regression, None, '0')}."
        )
    if is_count(values).all() and values[1] == 1:
        model = _spell(problem, rows, "hurdle_negative_binomial")
        return f"{text}, which a continuous family cannot give. To model those apart, fit {model}.{as_floor}"
    return (
        f"{text}, which a continuous family cannot give. To model those apart, fit "
        f'{_spell(problem, rows, "hurdle_gamma")}, or "hurdle_lognormal" for a longer tail.{as_floor}'
    )


# Counts.


def _of_counts(problem: Problem, rows: Rows, theta: np.ndarray, is_error: np.ndarray | None) -> str | None:
    """The advice if the zeros are clearly too many, or if there are none where many were expected."""
    y, weights = problem.y[0], problem.units.effective_frequency
    draws = thin_draws(theta, int(np.clip(2**22 // y.size, 32, 1000)))
    size = block_size(y.size, 2**18, 64)
    chances, means = in_blocks(lambda block: _zero_chances_and_means(problem.model, block), draws, size)
    chances = np.where(weights > 0, chances, 0)
    by_draw, observed = chances @ weights, weights @ (y == 0)
    expected = by_draw.mean()
    total = weights.sum()
    text = f"{observed / total:.1%} of the counts are 0, where the model expects {expected / total:.1%}."
    if observed == 0 and expected > 10:
        family = "hurdle_negative_binomial" if _is_overdispersed(problem) else "hurdle_poisson"
        model = _spell(problem, rows, family, with_formula=False)
        return f"{text} If a 0 could not have been recorded, fit {model}, whose counts are positive."

    # The fit has moved towards the zeros: Var(observed − expected) = Σ p (1 − p) − Var(Σ p | rows).
    variance = np.mean(chances * (1 - chances), axis=0) @ weights
    variance = max(variance - by_draw.var(), 0.15 * variance)
    if observed - expected < max(_CRITICAL_Z * np.sqrt(variance), _LEAST_SHARE * total):
        return None

    # Overdispersion and large errors give too many zeros as well, so the rival families are compared without errors.
    is_kept = True if is_error is None else ~is_error | (y == 0)
    sample = scales.representatives(problem.units.population_frequency * is_kept, _MAX_ROWS)
    share = min(1.0, total / sample.size)
    is_overdispersed, is_inflated = _best_counts(y[sample], np.log(means[0, sample]), share)
    if not is_inflated:
        if _is_overdispersed(problem) or not is_overdispersed:
            return None
        return f"{text} Overdispersion explains that, so fit {_spell(problem, rows, 'negative_binomial')}."
    family = _COUNT_FAMILIES[is_overdispersed, True]
    return (
        f"{text} To model the extra zeros, fit {_spell(problem, rows, family)}. If every 0 has another cause than "
        f'the positive counts do, use "{family.replace("zero_inflated", "hurdle")}".'
    )


def _is_overdispersed(problem: Problem) -> bool:
    """Whether the fitted family has a parameter for overdispersion."""
    assert problem.regression is not None
    return bool(FAMILIES[problem.regression.family].extras)


@compiled
def _zero_chances_and_means(model: CompiledModel, theta: Array) -> tuple[Array, Array]:
    def at_point(point: Array) -> tuple[Array, Array]:
        distribution, y = model(point).sites[0]
        return jnp.exp(log_density(distribution, 0 * y)), jnp.broadcast_to(distribution.mean, y.shape)

    return jax.vmap(at_point)(theta)


def _best_counts(y: np.ndarray, predictor: np.ndarray, share: float) -> tuple[bool, bool]:
    """The key in `_COUNT_FAMILIES` of the best regression on the fitted log means. Each row counts for this share."""
    predictor = predictor.clip(-20, 30)
    centred, is_zero = predictor - predictor.mean(), y == 0

    def loss(parameters: np.ndarray, is_overdispersed: bool, is_inflated: bool) -> float:
        shift, tilt, log_size, log_odds = parameters
        log_mean = predictor + shift + tilt * centred
        log_mass = y * log_mean - np.exp(log_mean)  # Both masses lack the term −log y!.
        if is_overdispersed:
            size, log_total = np.exp(log_size), np.logaddexp(log_size, log_mean)
            log_mass = special.gammaln(y + size) - special.gammaln(size)
            log_mass += size * (log_size - log_total) + y * (log_mean - log_total)
        if is_inflated:
            log_mass = np.where(is_zero, np.logaddexp(log_odds, log_mass), log_mass) - np.logaddexp(
                0, log_odds
            )
        return float(np.mean(special.gammaln(y + 1) - log_mass))

    def penalised(kind: tuple[bool, bool]) -> float:
        bounds = [(-10, 10), (-2, 2), (-5, 8), (-10, 8)]
        best = optimize.minimize(loss, [0, 0, 0, -1], kind, "L-BFGS-B", bounds=bounds)
        return share * y.size * best.fun + _COST_OF_PARAMETER * sum(kind)

    return min(_COUNT_FAMILIES, key=penalised)


# The advice.


def _spell(problem: Problem, rows: Rows, family: str, *, with_formula: bool = True) -> str:
    """The Python for the same formula under this family. Any `zero` follows the formula's plain predictors."""
    assert problem.regression is not None
    formula, takes = problem.regression.design.parsed, FAMILIES[family].parts
    parts = {name: text for name, text in formula.parts if name in takes}
    variables = right_side(problem, rows).fixed.variables
    terms = [node.text for node in variables if not (node.kind == "call" and node.value == SMOOTH)]
    if with_formula and terms and "zero" in takes:
        parts["zero"] = f"~ {' + '.join(terms)}"
    arguments = f"{as_python(formula.text)}, family={as_python(family)}"
    return f"Regression({arguments}, parts={as_python(parts)})" if parts else f"Regression({arguments})"
