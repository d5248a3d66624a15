"""A2: how much the prior matters, by power scaling (Kallioinen, Paananen, Bürkner and Vehtari 2024)."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtri, softmax, xlogy

from postbayes._checks.findings import Finding, inapplicable
from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.ordinary import has_sandwich_width, parameter_jacobian, scalar_parameters
from postbayes._engines import modes
from postbayes._engines.target import log_densities
from postbayes._errors import listing
from postbayes._models.mixed.coordinates import SMOOTHS
from postbayes._models.mixed.marginal import Integral
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear, sd_names
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.objective import has_useful_mode
from postbayes._results.pointwise import log_priors
from postbayes._updates.base import Fitted

_NAME = "prior sensitivity"
_SENSITIVE = 0.05
_HARDLY_MOVED = "A stronger or weaker prior would hardly move any parameter."


def check_prior(fitted: Fitted, draws: Mapping[str, np.ndarray]) -> Finding:
    """Scale the prior up and down, and where that moves a parameter, scale the data term too."""
    problem, theta = fitted.task.problem, fitted.theta
    if problem.likelihood.unassigned:
        factors = listing(problem.likelihood.unassigned)
        return inapplicable(_NAME, f'the factor {factors} may be "prior" or "data": say which with factors=')
    latent = problem.latent.blocks  # Their distribution is part of the model, so it is not scaled.
    terms = [term for name, term in log_priors(problem, theta).items() if name not in latent]
    log_prior = sum(terms, np.zeros(len(theta)))
    if np.ptp(log_prior) < 1e-9:
        return inapplicable(_NAME, "the prior is flat where the draws lie, and scaling cannot see its bounds")

    names, values = scalar_parameters(problem, draws)
    positions = problem.model.split(np.arange(problem.model.size))
    latent_names = {
        problem.parameters.coordinates[index] for name in latent for index in positions[name].flat
    }
    tested = np.flatnonzero([name not in latent_names for name in names])
    to_prior = sensitivity(values[:, tested], log_prior)
    worst = to_prior.max()
    if worst < _SENSITIVE:
        return Finding(_NAME, worst, "pass", _HARDLY_MOVED)

    moved = tested[_most_moved(to_prior)]
    to_data = sensitivity(values[:, moved], log_densities(fitted.objective.replace(with_prior=0.0), theta))
    return _explain(fitted, worst, [names[index] for index in moved], to_data)


def _explain(fitted: Fitted, worst: float, names: list[str], to_data: np.ndarray) -> Finding:
    """Say why the prior moves these parameters, given their sensitivity to the data term."""
    conflicts = {name: gap for name, gap in _conflicts(fitted).items() if name in names}
    if conflicts:
        text = (
            f"The prior conflicts with the data for {listing(conflicts, 4)}: they lie up to "
            f"{max(conflicts.values()):.1f} standard errors apart. Check the prior's centre and units, widen it, "
            "or give it heavier tails."
        )
        return Finding(_NAME, worst, "warn", text)
    likelihood = fitted.task.problem.likelihood
    if likelihood.noise_is_floored and set(names) <= set(likelihood.noise_blocks or ()):
        text = f"The data say little about {listing(names, 4)}, so its default prior counts. No coefficient's does."
        return Finding(_NAME, worst, "note", text)
    is_widened = fitted.task.loss._is_log_loss and has_sandwich_width(fitted)
    is_due_to_calibration = is_widened and worst * fitted.objective.rate < _SENSITIVE
    return _weigh(worst, names, to_data, is_due_to_calibration=is_due_to_calibration)


def check_mixed_prior(fit: MixedFit) -> Finding:
    """Scale the prior of a mixed model's φ, on the draws that the user got. Its data term is the marginal likelihood.

    The default priors of the sds, the correlations and the noise are scaled apart, since few groups always feel them.
    """
    problem, coordinates = fit.task.problem, fit.model.coordinates
    defaults = _default_variance_terms(problem)

    def sensitivities(phi: np.ndarray, *, of_defaults: bool) -> np.ndarray:
        _, values = scalar_parameters(problem, coordinates.named(phi))
        scaled = np.zeros(len(phi))
        for name, log_prior in log_priors(replace(problem, model=coordinates.model), phi).items():
            if name != SMOOTHS and (name in defaults) == of_defaults:
                scaled += log_prior
        return sensitivity(values, scaled)

    names = np.array(scalar_parameters(problem, coordinates.named(fit.reported))[0])
    to_prior = sensitivities(fit.reported, of_defaults=False)
    to_defaults = sensitivities(fit.reported, of_defaults=True)
    worst = max(to_prior.max(), to_defaults.max())
    if worst < _SENSITIVE:
        return Finding(_NAME, worst, "pass", _HARDLY_MOVED)
    if to_prior.max() < _SENSITIVE:
        text = (
            "The groups say little about the variances, so their default priors count for "
            f"{listing(names[_most_moved(to_defaults)], 4)}."
        )
        return Finding(_NAME, worst, "note", text)
    moved, phi = _most_moved(to_prior), thin_draws(fit.phi, 1000)
    to_data = np.full(moved.size, np.inf)
    if isinstance(fit.marginal, Integral):
        values = scalar_parameters(problem, coordinates.named(phi))[1][:, moved]
        to_data = sensitivity(values, -fit.marginal.unit_losses(coordinates.at(phi)).sum(axis=1))
    is_due_to_calibration = sensitivities(fit.phi, of_defaults=False).max() < _SENSITIVE
    return _weigh(to_prior.max(), names[moved].tolist(), to_data, is_due_to_calibration=is_due_to_calibration)


def _default_variance_terms(problem: Problem) -> set[str]:
    """The terms of a mixed model's prior that are defaults, and are not the coefficients'."""
    linear, regression = Linear.of(problem.model), problem.regression
    assert linear is not None
    assert regression is not None
    default_scales = (problem.origin.anchors or {}).get("priors", {}).get("scales", {})
    terms = set(linear.extras) if problem.likelihood.noise_is_floored else set()
    for index, (group, term) in enumerate(zip(linear.groups, regression.design.groups, strict=True)):
        if default_scales.keys() >= set(sd_names(term)):
            terms.add(f"group{index}.sd")
        if group.concentration == 1:
            terms.add(f"group{index}.cor")
    return terms


def _most_moved(sensitivities: np.ndarray) -> np.ndarray:
    """The positions of the sensitive parameters, the most sensitive first."""
    return np.argsort(-sensitivities)[: np.sum(sensitivities >= _SENSITIVE)]


def _weigh(worst: float, names: list[str], to_data: np.ndarray, *, is_due_to_calibration: bool) -> Finding:
    """Say whether a prior that does not conflict with the data decides these parameters, or only moves them."""
    decided = [names[index] for index in np.flatnonzero(to_data < _SENSITIVE)]
    if decided:
        text = f"The prior decides {listing(decided, 4)} more than the data do. Be sure that you believe it."
        return Finding(_NAME, worst, "warn", text)
    text = f"The prior is influential for {listing(names, 4)}"
    if is_due_to_calibration:
        return Finding(_NAME, worst, "note", f"{text}, since calibration has made the data count for less.")
    text += ". Be sure that you believe it, or try a wider one."
    return Finding(_NAME, worst, "warn" if worst >= 2 * _SENSITIVE else "note", text)


def sensitivity(values: np.ndarray, log_term: np.ndarray) -> np.ndarray:
    """How fast each column's distribution moves as the power on one term of the density leaves 1.

    It is the cumulative Jensen–Shannon distance for each doubling of the power, averaged over 0.99 and 1.01.
    """
    rates = np.zeros(values.shape[1])
    cdf = np.arange(1, len(values)) / len(values)
    for start in range(0, len(rates), 128):
        columns = values[:, start : start + 128].T
        order = np.argsort(columns, axis=1)
        widths = np.diff(np.take_along_axis(columns, order, 1))
        for power in (0.99, 1.01):
            weights = softmax((power - 1) * log_term)
            scaled = np.cumsum(weights[order], axis=1)[:, :-1].clip(0, 1)
            distance = np.maximum(
                _cumulative_js(cdf, scaled, widths), _cumulative_js(1 - cdf, 1 - scaled, widths)
            )
            rates[start : start + 128] += distance / abs(np.log2(power)) / 2
    return rates


def _cumulative_js(p: np.ndarray, q: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The distance √(∫ P log₂(P/M) + Q log₂(Q/M) / ∫ P + Q) between step functions, with M = (P + Q) / 2."""
    middle = (p + q) / 2
    divergence = np.sum(widths * (xlogy(p, p / middle) + xlogy(q, q / middle)), axis=1) / np.log(2)
    return np.sqrt(np.maximum(divergence, 0) / np.maximum(np.sum(widths * (p + q), axis=1), 1e-300))


def _conflicts(fitted: Fitted) -> dict[str, float]:
    """The parameters that the prior and the loss alone put too many standard errors apart, worst first."""
    task = fitted.task
    if not has_useful_mode(task.problem) or fitted.mode is None:
        return {}
    objective = fitted.objective.replace(fence=task.objective.fence)
    data = task.find_mode(objective.replace(with_prior=0.0), fitted.mode)
    prior = modes.find_mode(objective.replace(rate=0.0), fitted.mode)
    if not prior.is_maximum:  # A few rows' worth of data pins down whatever has a flat prior.
        share = min(0.1, 4 / task.problem.count)
        prior = modes.find_mode(objective.replace(rate=objective.rate * share), fitted.mode)
    if not (data.is_maximum and prior.is_maximum):
        return {}
    # By the delta method, z = |J (θ_data − θ_prior)| / √(J (Σ_data + Σ_prior) Jᵀ), tested at 1% for them all.
    names, whitened = parameter_jacobian(task.problem, data.theta, data.root)
    jacobian = whitened @ np.linalg.inv(data.root)
    errors = np.linalg.norm(jacobian @ np.hstack([data.root, prior.root]), axis=1)
    z, critical = np.abs(jacobian @ (data.theta - prior.theta)) / errors, -ndtri(0.005 / len(names))
    return {names[index]: float(z[index]) for index in np.argsort(-z) if z[index] > critical}
