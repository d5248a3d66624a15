"""Judge a variational fit: did the search converge, has it collapsed, and what does the guide's shape cost?"""

from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from jax import Array

from postbayes._engines import modes
from postbayes._engines.importance import k_limit, pareto_smooth
from postbayes._engines.modes import Mode
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._errors import listing
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task
from postbayes._objective.values import flatten_values, named_values, scalars_at
from postbayes._updates.variational.criterion import Criterion, balanced_noise
from postbayes._updates.variational.optimisers import Solution
from postbayes.divergences._densities import Gaussian

_COST_OF_HALVING = np.log(2) - 3 / 8
"""How much a Gaussian's KL divergence from its target rises, for each coordinate, when its sd is halved."""

_DRAWS = 1024
_TOO_NARROW = 1.2
"""A 95% interval that is so many times too narrow covers 90%."""


def report(
    task: Task, check: str, value: float, verdict: Literal["pass", "note", "warn", "fail"], text: str
) -> None:
    """Keep a measure for `check`, and warn of it if it is bad."""
    task.run.record.assess(check, value, verdict, text)
    if verdict in ("warn", "fail"):
        task.run.record.warn(text)


def summary_names(problem: Problem, theta: np.ndarray) -> list[str]:
    """The rows of the summary, which a network's single weights are not among."""
    values = named_values(problem, theta[None])
    shown = {name: value for name, value in values.items() if name not in problem.parameters.opaque}
    return flatten_values(shown, problem.parameters.labels)[0]


@dataclass(frozen=True)
class Diagnostics:
    """The checks of a finished search.

    Attributes:
        mode: The Gibbs posterior's, if one was found.
        is_default_guide: If so, intervals that the guide would make wrong are withheld.
        has_step_limit: Whether the user limited the steps.
    """

    task: Task
    criterion: Criterion
    solution: Solution
    mode: Mode | None
    is_default_guide: bool
    has_step_limit: bool

    def run(self) -> None:
        """Record each measure for `check`, and warn where the result should not be used as it is."""
        problem, criterion, q = self.task.problem, self.criterion, self.solution.q
        if criterion.divergence._targets_gibbs or not self._has_collapsed():
            self._check_convergence()
        if criterion.divergence._needs_many_draws(criterion.prior):
            self._check_divergence_estimate()
        if problem.parameters.opaque:
            text = "One Gaussian describes one of a network's many modes. Judge the fit by log_score on held-out rows."
            report(self.task, "approximation", np.nan, "note", text)
            self._withhold("one Gaussian describes only one of a network's many modes")
            return
        if not criterion.predictive and q.scale is not None and q.mean.size > 1:
            self._check_correlations()
        if problem.latent.hyperparameters:
            self._withhold_hyperparameters()
        if criterion.objective.cost <= 2**20 and q.mean.size <= 2000:
            self._compare_with_gibbs()

    def _withhold(self, reason: str, names: list[str] | None = None) -> None:
        """Give no interval for these scalars, by default for all, unless the user chose the guide."""
        if self.is_default_guide:
            names = summary_names(self.task.problem, self.solution.q.mean) if names is None else names
            self.task.run.record.withhold(names, reason)

    def _withhold_hyperparameters(self) -> None:
        """A program's effects and their scale form a curved ridge, of which a Gaussian covers only a part."""
        problem = self.task.problem
        values = named_values(problem, self.solution.q.mean[None])
        values = {name: value for name, value in values.items() if name in problem.latent.hyperparameters}
        if values:
            names, _ = flatten_values(values, problem.parameters.labels)
            self._withhold("a Gaussian guide understates the spread at the top of a hierarchy", names)

    def _check_convergence(self) -> None:
        solution, is_network = self.solution, bool(self.task.problem.parameters.opaque)
        steps = f"{solution.details['steps']:,} steps"
        # A network's weights drift along directions that change nothing, so only its objective is judged.
        error = np.nan if is_network else solution.error
        if not solution.has_converged and is_network and self.has_step_limit:
            verdict, text = "note", f"The search was stopped after {steps}, as asked, and had not settled."
            self.task.run.record.note(text)
        elif not solution.has_converged:
            verdict = "warn" if is_network else "fail"
            text = (
                f"The search had not settled after {steps}. Allow more with steps=, and look for parameters "
                "that neither the data nor the prior pin down."
            )
        elif error > 0.2:
            cure = "Use a larger batch" if "batch" in solution.details else "Compare with Gibbs"
            verdict, text = "warn", f"Chance in the search leaves errors of up to {error:.2f} sds. {cure}."
        else:
            within = "" if np.isnan(error) else f", to within about {max(error, 0.001):.1g} sds"
            verdict, text = "pass", f"The search settled in {steps}{within}."
        report(self.task, "optimisation", error, verdict, text)

    def _has_collapsed(self) -> bool:
        """Whether halving the sds costs next to nothing beside what it would under KL, so nothing holds them up."""
        task, q, estimate = self.task, self.solution.q, self.solution.estimate
        cost = (estimate(q.scale_by(0.5), 0)[0] - estimate(q, 0)[0]) / (_COST_OF_HALVING * q.mean.size)
        if not cost < 0.01:
            report(
                task, "collapse", cost, "pass", "The divergence keeps the guide from shrinking to a point."
            )
            return False
        text = (
            f"The posterior has collapsed: under {self.criterion.divergence!r} its sds are about a tenth of what "
            "the data support, or less, so its intervals mean nothing. KL(), Renyi(order) and Gamma(order) do not "
            "collapse."
        )
        report(task, "collapse", cost, "fail", text)
        task.run.record.withhold(summary_names(task.problem, q.mean), "the posterior has collapsed")
        return True

    def _check_divergence_estimate(self) -> None:
        """Measure the scatter of the divergence's estimate. As the log of a mean, its bias is half its variance."""
        sd = float(np.std([self.solution.estimate(self.solution.q, seed)[1] for seed in range(6)], ddof=1))
        if sd < 0.5:
            verdict, text = "pass", f"The divergence is estimated to within {max(sd, 0.001):.1g}."
        else:
            verdict = "warn"
            text = (
                f"Estimates of {self.criterion.divergence!r} scatter by {sd:.2g}, and are probably biased too. "
                "Use an order nearer to 1, or Gaussian priors, which have a closed form."
            )
        report(self.task, "divergence estimate", sd, verdict, text)

    def _check_correlations(self) -> None:
        """Compare the guide with a Gaussian that has its conditional sds, but the curvature's correlations."""
        problem, record, q = self.task.problem, self.task.run.record, self.solution.q
        reason, mode = "the mean-field guide leaves out correlations", self.mode or self._curvature_at_mean()
        if mode is None:
            self._withhold(f"{reason}, at a cost that could not be measured here")
            return
        root = np.sqrt(np.diag(mode.curvature) / np.diag(_precision(q)))[:, None] * mode.root
        noise = balanced_noise(max(_DRAWS, 4 * q.noise_size), q.noise_size, np.random.default_rng(0))
        names, under_guide = scalars_at(problem, q.transform_noise(noise))
        _, correlated = scalars_at(problem, q.mean + noise[:, : q.mean.size] @ root.T)
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num(correlated.std(axis=0) / under_guide.std(axis=0), nan=1.0, posinf=1.0)
        too_narrow = [names[i] for i in np.flatnonzero(ratios >= _TOO_NARROW)]
        self._withhold(f"{reason}, which would make it too narrow", too_narrow)

        errors = np.abs(np.log(ratios.clip(1e-6)))
        worst, is_large = ratios[errors.argmax()], errors >= np.log(_TOO_NARROW)
        if not is_large.any():
            text = "The correlations that the guide leaves out hardly matter."
            record.assess("correlations", worst, "pass", text)
            return
        affected = [names[i] for i in np.argsort(-errors) if is_large[i] and (ratios[i] > 1) == (worst > 1)]
        text = (
            f"The guide leaves out correlations, which makes the intervals of {listing(affected, 4)} up to "
            f'{np.exp(errors.max()):.1f} times too {"narrow" if worst > 1 else "wide"}. guide="full-rank" keeps them.'
        )
        record.assess("correlations", worst, "warn", text)
        record.note(text)

    def _curvature_at_mean(self) -> Mode | None:
        """The guide's mean as a stand-in for the Gibbs posterior's mode, if the log density is concave there."""
        task, mean = self.task, self.solution.q.mean
        if not task.loss.smooth or mean.size > modes.MAX_COORDINATES:
            return None
        objective = task.objective.replace(rate=self.criterion.objective.rate)
        log_density, _, curvature = modes.derivatives(objective, mean)
        mode = Mode(mean, log_density, curvature)
        return mode if np.isfinite(log_density) and mode.is_maximum else None

    def _compare_with_gibbs(self) -> None:
        """Warn of draws where the loss is undefined, and compare the guide with the Gibbs posterior if it is the aim.

        The importance weights of a good guide are nearly even (Yao, Vehtari, Simpson and Gelman 2018).
        """
        record, objective, q = self.task.run.record, self.criterion.objective, self.solution.q
        count = max(block_size(objective.cost, 2**19, _DRAWS), 256)
        draws = q.transform_noise(np.random.default_rng(0).standard_normal((count, q.noise_size)))
        size = block_size(objective.cost, 2**18, 256)
        log_target = in_blocks(lambda block: _log_target(objective, block), draws, size)
        is_defined = np.isfinite(log_target)
        if not is_defined.all():
            record.warn(
                f"The loss is undefined at {np.sum(~is_defined)} of {count:,} draws, since a Gaussian cannot keep a "
                "mean inside its range. Use a link that does, or use Gibbs."
            )
        if not self.criterion.targets_gibbs:
            return

        offsets = draws - q.mean
        log_guide = -np.sum(offsets @ _precision(q) * offsets, axis=1) / 2
        weights, (k,) = pareto_smooth(np.where(is_defined, log_target - log_guide, -np.inf)[None])
        efficiency, has_light_tail = 1 / np.sum(weights**2) / count, k < k_limit(count)
        worth = f"reweighted to it, draws from the guide are worth {efficiency:.0%} of their number"
        if efficiency > 0.8 or (efficiency > 0.3 and has_light_tail):
            verdict, text = "pass", f"The guide is close to the Gibbs posterior: {worth}."
        else:
            verdict = "note" if has_light_tail else "warn"
            text = f"The guide differs from the Gibbs posterior: {worth} (Pareto k {k:.2f}). "
            is_full_rank = q.scale is None
            text += (
                "Gibbs samples it exactly."
                if is_full_rank
                else 'Try guide="full-rank", or sample it with Gibbs.'
            )
        record.assess("approximation", efficiency, verdict, text)


@compiled
def _log_target(objective: Objective, points: Array) -> Array:
    return jax.vmap(objective)(points)


def _precision(q: Gaussian) -> np.ndarray:
    """The inverse of the covariance, by way of the correlation matrix, which has no units."""
    sd = np.sqrt(q.variance)
    root = (q.transform_noise(np.eye(q.noise_size)) - q.mean) / sd
    return np.linalg.inv(root.T @ root) / np.outer(sd, sd)
