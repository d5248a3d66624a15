"""A2: how much the prior matters, by power scaling (Kallioinen, Paananen, Bürkner and Vehtari 2024)."""

from collections.abc import Mapping

import numpy as np
from scipy.special import ndtri, softmax, xlogy

from postbayes._checks.findings import Finding, inapplicable
from postbayes._checks.ordinary import is_sandwiched
from postbayes._checks.parameters import gradients, parameters
from postbayes._engines import modes
from postbayes._engines.target import log_densities
from postbayes._errors import listing
from postbayes._objective.objective import has_useful_mode
from postbayes._results.pointwise import log_priors
from postbayes._updates.base import Fitted

_NAME = "prior sensitivity"
_SENSITIVE = 0.05


def examine(fitted: Fitted, draws: Mapping[str, np.ndarray]) -> Finding:
    """Scale the prior up and down, and where that moves a parameter, scale the data term too."""
    problem = fitted.task.problem
    if unassigned := problem.likelihood.unassigned:
        reason = f'the factor {listing(unassigned)} may be "prior" or "data": say which with factors='
        return inapplicable(_NAME, reason)
    latent = problem.latent.blocks  # Their distribution is part of the model, so it is not scaled.
    terms = log_priors(problem, fitted.theta)
    log_prior = sum((each for name, each in terms.items() if name not in latent), np.zeros(len(fitted.theta)))
    if np.ptp(log_prior) < 1e-9:
        return inapplicable(_NAME, "the prior is flat where the draws lie, and scaling cannot see its bounds")

    names, values = parameters(problem, draws)
    positions = problem.model.split(np.arange(problem.model.size))
    effects = {problem.parameters.coordinates[at] for name in latent for at in positions[name].ravel()}
    kept = [at for at, name in enumerate(names) if name not in effects]
    by_prior = sensitivity(values[:, kept], log_prior)
    worst = by_prior.max()
    if worst < _SENSITIVE:
        return Finding(_NAME, worst, "pass", "A stronger or weaker prior would hardly move any parameter.")

    moved = np.array(kept)[np.argsort(-by_prior)[: np.sum(by_prior >= _SENSITIVE)]]
    by_data = sensitivity(
        values[:, moved], log_densities(fitted.objective.replace(with_prior=0.0), fitted.theta)
    )
    names = [names[at] for at in moved]
    return _explained(fitted, worst, names, by_data)


def _explained(fitted: Fitted, worst: float, names: list[str], by_data: np.ndarray) -> Finding:
    """Why the prior moves these parameters, given how much the data term does."""
    if apart := {name: gap for name, gap in _conflicts(fitted).items() if name in names}:
        text = (
            f"The prior conflicts with the data for {listing(apart, 4)}: they lie up to "
            f"{max(apart.values()):.1f} standard errors apart. Check the prior's centre and units, widen it, "
            "or give it heavier tails."
        )
        return Finding(_NAME, worst, "warn", text)
    problem = fitted.task.problem
    if problem.likelihood.noise_is_floored and set(names) <= set(problem.likelihood.noise_blocks or ()):
        text = f"The data say little about {listing(names, 4)}, so its default prior counts. No coefficient's does."
        return Finding(_NAME, worst, "note", text)
    if decided := [name for name, each in zip(names, by_data, strict=True) if each < _SENSITIVE]:
        text = f"The prior decides {listing(decided, 4)} more than the data do. Be sure that you believe it."
        return Finding(_NAME, worst, "warn", text)
    text = f"The prior is influential for {listing(names, 4)}"
    is_widened = fitted.task.loss._is_log_loss and is_sandwiched(fitted)
    if is_widened and worst * fitted.objective.rate < _SENSITIVE:
        return Finding(_NAME, worst, "note", f"{text}, since calibration has made the data count for less.")
    text += ". Be sure that you believe it, or try a wider one."
    return Finding(_NAME, worst, "warn" if worst >= 2 * _SENSITIVE else "note", text)


def sensitivity(values: np.ndarray, log_term: np.ndarray) -> np.ndarray:
    """How fast each column's distribution moves as the power on one term of the density leaves 1.

    It is the cumulative Jensen–Shannon distance for each doubling of the power, at 0.99 and 1.01.
    """
    found = np.zeros(values.shape[1])
    plain = np.arange(1, len(values)) / len(values)
    for start in range(0, len(found), 128):
        columns = values[:, start : start + 128].T
        order = np.argsort(columns, axis=1)
        gaps = np.diff(np.take_along_axis(columns, order, 1))
        for power in (0.99, 1.01):
            weighted = np.cumsum(softmax((power - 1) * log_term)[order], axis=1)[:, :-1].clip(0, 1)
            distance = np.maximum(_distance(plain, weighted, gaps), _distance(1 - plain, 1 - weighted, gaps))
            found[start : start + 128] += distance / abs(np.log2(power)) / 2
    return found


def _distance(p: np.ndarray, q: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    middle = (p + q) / 2
    divergence = np.sum(gaps * (xlogy(p, p / middle) + xlogy(q, q / middle)), axis=1) / np.log(2)
    return np.sqrt(np.maximum(divergence, 0) / np.maximum(np.sum(gaps * (p + q), axis=1), 1e-300))


def _conflicts(fitted: Fitted) -> dict[str, float]:
    """The parameters that the prior and the loss alone put too many standard errors apart, worst first."""
    task = fitted.task
    if not has_useful_mode(task.problem) or fitted.mode is None:
        return {}
    objective = fitted.objective.replace(fence=task.objective.fence)
    data = task.find_mode(objective.replace(with_prior=0.0), fitted.mode)
    prior = modes.find_mode(objective.replace(rate=0.0), fitted.mode)
    if not prior.is_maximum:  # A few rows' worth of data pins down whatever has a flat prior.
        prior = modes.find_mode(
            objective.replace(rate=objective.rate * min(0.1, 4 / task.problem.count)), fitted.mode
        )
    if not (data.is_maximum and prior.is_maximum):
        return {}
    names, slopes = gradients(task.problem, data.theta, data.root)
    slopes = slopes @ np.linalg.inv(data.root)
    spread = np.linalg.norm(slopes @ np.hstack([data.root, prior.root]), axis=1)
    gaps = np.abs(slopes @ (data.theta - prior.theta)) / spread
    return {names[at]: float(gaps[at]) for at in np.argsort(-gaps) if gaps[at] > -ndtri(0.005 / len(names))}
