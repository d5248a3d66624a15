"""Join a loss to a problem: freeze its unit, drop what it never reads, and find where to start."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jax import Array

from postbayes._data.units import Units
from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, PyTree, traced_once
from postbayes._engines.runtime.freezing import inputs_read
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._models.compiled import Blocks, CompiledModel, Site, State
from postbayes._models.problem import Pilot, Problem
from postbayes._models.regression import widening
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import Linear, RoundedSite
from postbayes._objective import pilots, smoothness
from postbayes._objective.effects import fit_effects
from postbayes._objective.objective import Objective
from postbayes._objective.simulation import smoothing
from postbayes._objective.simulation.runs import Simulations
from postbayes.losses._base import Loss, Scorer, SiteScorer
from postbayes.losses._simulated import simulated_score


@dataclass(frozen=True)
class Task:
    """A loss bound to a problem.

    Attributes:
        objective: The posterior at rate 1.
        pilot: Where to start.
        gradient_noise: For a simulated loss, the covariance of its gradient over other simulations.
        is_gaussian: Whether the draws are to come from a Gaussian at the mode, so that a calibration need not
            allow for the loss's higher derivatives.
    """

    problem: Problem
    loss: Loss
    objective: Objective
    pilot: Pilot
    run: Run
    gradient_noise: np.ndarray | None = None
    is_gaussian: bool = False

    def find_mode(self, objective: Objective, start: np.ndarray, *, steps: int = 100) -> Mode:
        """The mode reached from a start, by a method that suits the loss."""
        if self.loss.smooth:
            return modes.find_mode(objective, start, steps=steps)
        return objective.find_kinked_mode(start)

    def names_of(self, coordinates: Iterable[int]) -> str:
        """These coordinates' names, for a message."""
        return listing(self.problem.parameters.coordinates[position] for position in coordinates)

    def for_pilot_run(self) -> "Task":
        """The task for draws that calibrate the fit, and so must not depend on its seed or its engine."""
        return replace(self, run=replace(self.run, engine="auto", rng=np.random.default_rng(0)))


def refuse_unassigned(problem: Problem) -> None:
    """Refuse a model with a factor that the user has called neither prior nor data."""
    if unassigned := problem.likelihood.unassigned:
        raise ModelError(
            f"Is the factor {listing(unassigned)} part of the prior, or data that the rate and the loss "
            f'act on? Say so with fit(..., factors={{"{unassigned[0]}": "prior"}}) or "data".'
        )


def prepare(problem: Problem, loss: Loss, run: Run, *, rate: float | None = None) -> Task:
    """Bind the loss, suit the default priors to it, and take out the parameters that it leaves to their prior.

    A fixed `rate` tells a simulated loss how wide the posterior is, and a smooth how far to trust the rows. The task
    itself is at rate 1.
    """
    loss = loss._for_problem(problem)
    _refuse_loss_of_bounds(problem, loss)
    smoothness.refuse_unsuited(problem, loss, rate)
    problem = _with_weak_priors(fit_effects(problem, loss, run.record), loss, run.record)

    # The search for a robust start is slow, and some losses need none.
    @functools.cache
    def search() -> Pilot:
        return pilots.robust_pilot(problem) if problem.has_density else pilots.prior_pilot(problem)

    def robust_pilot() -> Pilot:
        pilot = problem.pilot or search()
        return replace(pilot, scales=problem.origin.held_scales or pilot.scales)

    scorer = _with_exact_residuals(loss._bind(problem, lambda: robust_pilot().scales), loss, problem)
    run.record.choose(loss=repr(loss), **scorer.choices)
    if score := simulated_score(scorer):
        # A saved fit must find the same keys again, so it cannot borrow its start from the file.
        pilot = problem.pilot if problem.pilot and problem.parameters.standardised else search()
        pilot = replace(pilot, scales=robust_pilot().scales)
        settled = smoothing.smooth_loss(Simulations(problem, score), pilot, rate, run.progress, run.record)
        return Task(problem, loss, Objective.of(problem, settled.scorer), settled.pilot, run, settled.noise)

    if problem.is_partial:
        pilot = robust_pilot()
    elif not problem.has_density:
        problem = _with_rows_of(scorer, problem) if loss._reads_parameters else problem
        pilot = pilots.sort_starts(Objective.of(problem, scorer), search())
    elif scorer.site_losses or scorer.is_pooled:
        pilot = problem.pilot or (pilots.scattered_pilot(problem) if loss._is_log_loss else robust_pilot())
    else:
        problem = _with_rows_of(scorer, problem)
        pilot = problem.pilot or pilots.scattered_pilot(problem)
    if not (loss._scores_density or problem.is_partial):
        problem, pilot = _drop_unread_parameters(problem, loss, scorer, pilot, run.record)
    objective = Objective.of(problem, scorer)
    start = pilots.finite_start(objective, pilot)
    if problem.smooths:
        problem, objective, start = smoothness.with_smoothness(
            problem, objective, loss, start, rate, run.record
        )
    return Task(problem, loss, objective, replace(pilot, start=start), run)


def _refuse_loss_of_bounds(problem: Problem, loss: Loss) -> None:
    """Refuse a loss that would take a censored row's bound for its value."""
    if problem.likelihood.is_censored and not (loss._is_likelihood or loss._reads_parameters):
        raise ModelError(
            f"{loss!r} needs the value of every row, and censored rows give only bounds. The log loss takes them: "
            "use Calibrated(), or Robust() against outliers. The fit's survival() then gives any quantile."
        )


def _with_weak_priors(problem: Problem, loss: Loss, record: Record) -> Problem:
    """Widen a regression's default priors for what this loss estimates, and record them."""
    if loss._is_margin_loss:  # It has no scale of its own: the prior is the penalty that defines its fit.
        return problem
    estimand = loss._estimand
    has_heavy_tails = problem.regression is not None and FAMILIES[problem.regression.family].has_heavy_tails
    if estimand == "mean" and has_heavy_tails and loss.predictive:
        estimand = 0.5
    problem = widening.widen_priors(problem, estimand)
    if described := widening.describe_priors(problem):
        record.choose(priors=record.choices.get("priors", {}) | described)
    return problem


def _with_rows_of(scorer: Scorer, problem: Problem) -> Problem:
    """Let a custom loss decide what the rows are, when the model is only a prior or the loss is one total."""
    with TRACING:
        count = jax.eval_shape(lambda theta: scorer(problem.model(theta)), np.zeros(problem.model.size)).size
    if count == len(problem.index):
        return problem
    if problem.units.arguments or (problem.frequency != 1).any():
        raise ModelError(
            "Frequencies, masks and designs such as cluster need a loss with one value for each row."
        )
    return replace(problem, units=Units.plain(pd.RangeIndex(count)))


def _drop_unread_parameters(
    problem: Problem, loss: Loss, scorer: Scorer, pilot: Pilot, record: Record
) -> tuple[Problem, Pilot]:
    """Hold at the pilot's start the parameters of which this loss says nothing, and record which they are."""
    blocks, values = _unread(problem.model, scorer)
    if loss._fits_one_number:
        if problem.likelihood.mean_needs_noise:
            raise ModelError(
                f"{loss!r} fits one number a row, which this family's mean would split between the intercept "
                'and its other parameters. Use family="gaussian", with link="log" or with log(y) as the response.'
            )
        # A mean can read the noise's blocks only for them to cancel.
        noise = set(problem.likelihood.noise_blocks or ())
        blocks, values = blocks | noise, values | noise
    if not blocks:
        return problem, pilot

    dropped = sorted(blocks & values)
    record.choose(parameters_dropped=dropped)
    priors = {name: prior for name, prior in record.choices.get("priors", {}).items() if name not in dropped}
    if priors:
        record.choose(priors=priors)
    problem, kept = problem.hold_fixed(blocks, values, pilot.start)
    return problem, Pilot(
        pilot.start[kept], pilot.scales, lambda most: [start[kept] for start in pilot.other_starts(most)]
    )


@traced_once
def _unread(model: CompiledModel, scorer: Scorer) -> tuple[set[str], set[str]]:
    """The blocks that neither the loss nor the prior of anything that it reads depends on, and their values."""

    def outputs(blocks: Blocks) -> PyTree:
        state = model.function(blocks)
        priors = {
            ("prior", name): (term, state.log_jacobians.get(name)) for name, term in state.log_priors.items()
        }
        values = {("value", name): value for name, value in state.values.items()}
        return {("loss", ""): scorer(state), **priors, **values}

    blocks = model.split(np.zeros(model.size))
    read = inputs_read(outputs, blocks)
    if not read["loss", ""]:
        raise ModelError("The loss does not depend on any parameter of the model.")
    factors = [used for (kind, name), used in read.items() if kind == "prior" and name not in blocks]
    needed, with_parents = set(), read["loss", ""].union(*factors)
    while with_parents != needed:
        needed = with_parents
        with_parents = needed.union(*(read["prior", name] for name in needed))
    unread = set(blocks) - needed
    return unread, {name for (kind, name), used in read.items() if kind == "value" and used & unread}


class _ResidualScorer(SiteScorer):
    """A scorer of each row's residual, against a distribution that is centred on 0.

    Near 1e12, floats lie 1e-4 apart. A loss is then a staircase in the coefficients, on which no optimiser converges.
    A loss that reads only the residuals can have them in full, since y − μ is exact and the rest of μ is known.
    """

    def __call__(self, state: State) -> Array:
        return super().__call__(state._replace(sites=tuple(map(_centre_on_zero, state.sites))))


def _with_exact_residuals(scorer: Scorer, loss: Loss, problem: Problem) -> Scorer:
    """The scorer on exact residuals, if the fitted values are visibly rounded and the loss reads nothing else."""
    linear = Linear.of(problem.model)
    reads_residuals = loss._reads_rows_singly and not loss._is_margin_loss
    if linear is not None and linear.is_rounded and reads_residuals:
        return _ResidualScorer(scorer.site_losses, scorer.effort)
    return scorer


def _centre_on_zero(site: Site) -> Site:
    if not isinstance(site, RoundedSite):
        return site
    location = site.distribution.loc  # pyright: ignore[reportAttributeAccessIssue]
    centred = eqx.tree_at(lambda distribution: distribution.loc, site.distribution, site.remainder)
    return Site(centred, site.y - location)
