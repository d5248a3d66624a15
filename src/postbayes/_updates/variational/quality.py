"""Judge a variational fit: did the search settle, has it collapsed, and what does the guide's shape cost?"""

import jax
import numpy as np
from jax import Array

from postbayes._engines.importance import k_limit, pareto_smooth
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import listing
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._objective.values import flatten_values, named_values, scalars_at
from postbayes._updates.variational.noise import balanced
from postbayes._updates.variational.search import Found, peak_near
from postbayes.divergences._builtin import KL
from postbayes.divergences._densities import Gaussian

_HALVING = np.log(2) - 3 / 8
"""How much a Gaussian's KL divergence from its target rises, for each coordinate, when its sd is halved."""

_DRAWS = 1024
_TOO_NARROW = 1.2
"""A 95% interval that is so many times too narrow covers 90%."""

_LEFT_OUT = "the mean-field guide leaves out correlations"


def judge(task: Task, found: Found) -> None:
    """Record each measure for `check`, and warn where the result should not be used as it is."""
    is_kl = isinstance(found.criterion.divergence, KL)
    if is_kl or not _has_collapsed(task, found):
        _convergence(task, found)
    if found.criterion.divergence._needs_many_draws(found.criterion.prior):
        _estimator(task, found)
    if task.problem.parameters.opaque:
        text = "One Gaussian describes one of a network's many modes. Judge the fit by log_score on held-out rows."
        task.run.record.assess("approximation", np.nan, "note", text)
        _withhold(task, found, "one Gaussian describes only one of a network's many modes")
        return
    if not found.criterion.predictive:
        _correlations(task, found)
    _hierarchy(task, found)
    if found.criterion.objective.cost <= 2**20 and found.solution.q.mean.size <= 2000:
        log_ratios = _log_ratios(task, found)
        if is_kl and not found.criterion.predictive:
            _importance(task, found.solution.q, log_ratios)


def _withhold(task: Task, found: Found, reason: str, names: list[str] | None = None) -> None:
    """Give no interval for these scalars, by default for all, unless the user chose the guide."""
    if found.settings.guide is None:
        task.run.record.withhold(
            shown_names(task.problem, found.solution.q.mean) if names is None else names, reason
        )


def shown_names(problem: Problem, point: np.ndarray) -> list[str]:
    """The rows of the summary, which a network's single weights are not among."""
    values = named_values(problem, point[None])
    shown = {name: each for name, each in values.items() if name not in problem.parameters.opaque}
    return flatten_values(shown, problem.parameters.labels)[0]


def _hierarchy(task: Task, found: Found) -> None:
    """A program's effects and their scale form a curved ridge, of which a Gaussian covers only a part."""
    problem = task.problem
    if problem.latent.hyperparameters:
        values = named_values(problem, found.solution.q.mean[None])
        tops = {name: each for name, each in values.items() if name in problem.latent.hyperparameters}
        names = flatten_values(tops, problem.parameters.labels)[0] if tops else []
        _withhold(task, found, "a Gaussian guide understates the spread at the top of a hierarchy", names)


def _convergence(task: Task, found: Found) -> None:
    solution, record = found.solution, task.run.record
    steps = f"{solution.details['steps']:,} steps"
    # A network's weights drift along directions that change nothing, so only its objective is judged.
    error = np.nan if task.problem.parameters.opaque else solution.error
    if not solution.has_settled and task.problem.parameters.opaque and found.settings.steps:
        verdict, text = "note", f"The search was stopped after {steps}, as asked, and had not settled."
        record.note(text)
    elif not solution.has_settled:
        text = (
            f"The search had not settled after {steps}. Allow more with steps=, and look for parameters "
            "that neither the data nor the prior pin down."
        )
        verdict = "warn" if task.problem.parameters.opaque else "fail"
    elif error > 0.2:
        cure = "Use a larger batch" if "batch" in solution.details else "Compare with Gibbs"
        verdict, text = "warn", f"Chance in the search leaves errors of up to {error:.2f} sds. {cure}."
    else:
        within = "" if np.isnan(error) else f", to within about {max(error, 0.001):.1g} sds"
        verdict, text = "pass", f"The search settled in {steps}{within}."
    record.assess("optimisation", error, verdict, text)
    if verdict in ("warn", "fail"):
        record.warn(text)


def _has_collapsed(task: Task, found: Found) -> bool:
    """Under KL, halving the sds costs a known amount. If it costs next to nothing, nothing holds them up."""
    q, estimate, record = found.solution.q, found.solution.estimate, task.run.record
    firmness = (estimate(q.stretched(0.5), 0)[0] - estimate(q, 0)[0]) / (_HALVING * q.mean.size)
    if not firmness < 0.01:
        record.assess(
            "collapse", firmness, "pass", "The divergence keeps the guide from shrinking to a point."
        )
        return False
    text = (
        f"The posterior has collapsed: under {found.criterion.divergence!r} its sds are about a tenth of what "
        "the data support, or less, so its intervals mean nothing. KL(), Renyi(order) and Gamma(order) do not collapse."
    )
    record.assess("collapse", firmness, "fail", text)
    record.withhold(shown_names(task.problem, q.mean), "the posterior has collapsed")
    record.warn(text)
    return True


def _estimator(task: Task, found: Found) -> None:
    """The log of a mean is biased, by about half its variance."""
    spread = float(np.std([found.solution.estimate(found.solution.q, seed)[1] for seed in range(6)], ddof=1))
    if spread < 0.5:
        verdict, text = "pass", f"The divergence is estimated to within {max(spread, 0.001):.1g}."
    else:
        verdict = "warn"
        text = (
            f"Estimates of {found.criterion.divergence!r} scatter by {spread:.2g}, and are probably biased too. "
            "Use an order nearer to 1, or Gaussian priors, which have a closed form."
        )
        task.run.record.warn(text)
    task.run.record.assess("divergence estimate", spread, verdict, text)


def _correlations(task: Task, found: Found) -> None:
    """Compare the guide with a Gaussian that has its conditional sds, but the curvature's correlations."""
    q, record = found.solution.q, task.run.record
    if q.scale is None or q.mean.size == 1:
        return
    peak = peak_near(task, found)
    if peak is None:
        _withhold(task, found, f"{_LEFT_OUT}, at a cost that could not be measured here")
        return
    stretch = np.sqrt(np.diag(peak.curvature) / np.diag(_precision(q)))
    noise = balanced(max(_DRAWS, 4 * q.width), q.width, np.random.default_rng(0))
    fuller = q.mean + noise[:, : q.mean.size] @ (stretch[:, None] * peak.root).T
    (names, narrow), (_, wide) = scalars_at(task.problem, q.at(noise)), scalars_at(task.problem, fuller)
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(wide.std(axis=0) / narrow.std(axis=0), nan=1.0, posinf=1.0)
    sizes = np.abs(np.log(ratios.clip(1e-6)))
    worst = ratios[sizes.argmax()]
    narrowed = [name for name, ratio in zip(names, ratios, strict=True) if ratio >= _TOO_NARROW]
    _withhold(task, found, f"{_LEFT_OUT}, which would make it too narrow", narrowed)
    if sizes.max() < np.log(_TOO_NARROW):
        record.assess(
            "correlations", worst, "pass", "The correlations that the guide leaves out hardly matter."
        )
        return
    is_narrow = worst > 1
    marked = [
        names[at]
        for at in np.argsort(-sizes)
        if sizes[at] >= np.log(_TOO_NARROW) and (ratios[at] > 1) == is_narrow
    ]
    text = (
        f"The guide leaves out correlations, which makes the intervals of {listing(marked, 4)} up to "
        f'{np.exp(sizes.max()):.1f} times too {"narrow" if is_narrow else "wide"}. guide="full-rank" keeps them.'
    )
    record.assess("correlations", worst, "warn", text)
    record.note(text)


def _log_ratios(task: Task, found: Found) -> np.ndarray:
    """The log ratio of the Gibbs posterior to the guide, up to a constant, at some draws. Warns if it is undefined."""
    q, objective = found.solution.q, found.criterion.objective
    count = max(block_size(objective.cost, 2**19, _DRAWS), 256)
    points = q.at(np.random.default_rng(0).standard_normal((count, q.width)))
    heights = in_blocks(
        lambda block: _heights(objective, block), points, block_size(objective.cost, 2**18, 256)
    )
    if undefined := int(np.sum(~np.isfinite(heights))):
        task.run.record.warn(
            f"The loss is undefined at {undefined} of {count:,} draws, since a Gaussian cannot keep a mean inside "
            "its range. Use a link that does, or use Gibbs."
        )
    offsets = points - q.mean
    return (
        np.where(np.isfinite(heights), heights, -np.inf)
        + np.sum(offsets @ _precision(q) * offsets, axis=1) / 2
    )


@compiled
def _heights(objective: Objective, points: Array) -> Array:
    return jax.vmap(objective)(points)


def _importance(task: Task, q: Gaussian, log_ratios: np.ndarray) -> None:
    """Under KL the aim is the Gibbs posterior, whose ratio to the guide should be even (Yao and others 2018)."""
    weights, (k,) = pareto_smooth(log_ratios[None])
    share, limit = 1 / np.sum(weights**2) / weights.size, k_limit(weights.size)
    worth = f"reweighted to it, draws from the guide are worth {share:.0%} of their number"
    if share > 0.8 or (share > 0.3 and k < limit):
        verdict, text = "pass", f"The guide is close to the Gibbs posterior: {worth}."
    else:
        verdict = "note" if k < limit else "warn"
        cure = (
            "Gibbs samples it exactly"
            if q.scale is None
            else 'Try guide="full-rank", or sample it with Gibbs'
        )
        text = f"The guide differs from the Gibbs posterior: {worth} (Pareto k {k:.2f}). {cure}."
    task.run.record.assess("approximation", share, verdict, text)


def _precision(q: Gaussian) -> np.ndarray:
    sd = np.sqrt(q.variance)
    root = (q.at(np.eye(q.width)) - q.mean) / sd
    return np.linalg.inv(root.T @ root) / np.outer(sd, sd)
