"""Choose the power of a beta or gamma loss, by efficiency or by the Hyvärinen score."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitError, ModelError
from postbayes._models.compiled import Site
from postbayes._models.problem import Problem
from postbayes._objective import mode_search, propriety, sampling
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.rates.model_rate import model_moments
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import location_coordinates, site_residuals
from postbayes.losses._base import Loss

_EFFICIENCY = 0.95
_EFFICIENCY_GRID = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 1.0)
_HYVARINEN_GRID = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.35, 0.5)


def choose_power(problem: Problem, loss: Loss, rate: float, run: Run) -> Task:
    """The task at the power that the loss's rule picks. The Hyvärinen score is taken at `rate`."""
    task = prepare(problem, loss._at_default_power(), run)
    propriety.check_start(task, task.pilot.start)
    if loss._power_rule == "efficiency":
        grid, label = _EFFICIENCY_GRID, "efficiency of the location at the model"
        curve = _efficiencies(task)
        power = round(float(np.interp(-_EFFICIENCY, -np.minimum.accumulate(curve), grid)), 3)
    else:
        grid, label = _HYVARINEN_GRID, "Hyvärinen score (lower is better)"
        curve = _hyvarinen_scores(task, rate)
        power = grid[int(np.argmin(curve))]
    if power in (grid[0], grid[-1]):
        end = "least" if power == grid[0] else "greatest"
        run.record.note(f"The chosen power, {power:g}, is the {end} that was tried.")
    task = _at_power(task, power)
    search = {
        "rule": loss._power_rule,
        "x_label": "power",
        "y_label": label,
        "x": list(grid),
        "y": curve,
        "chosen": power,
    }
    run.record.choose(loss=repr(task.loss), power_search=search)
    return task


def _at_power(task: Task, power: float) -> Task:
    loss = eqx.tree_at(lambda loss: loss.power, task.loss, power)
    scorer = eqx.tree_at(
        lambda scorer: [loss.power for loss in scorer.losses],
        task.objective.scorer,
        replace_fn=lambda _: power,
    )
    return replace(task, loss=loss, objective=task.objective.replace(scorer=scorer))


def _efficiencies(task: Task) -> list[float]:
    """The squared correlation of the loss's gradient with the score along the location, at each power of the grid."""
    start = task.pilot.start
    is_location = location_coordinates(task.problem, start)
    moments = [model_moments(_at_power(task, power), start[None], is_location) for power in _EFFICIENCY_GRID]
    return [float(gs**2 / (gg * ss)) for gs, gg, ss in moments]


def _hyvarinen_scores(task: Task, rate: float) -> list[float]:
    problem = task.problem
    is_continuous = all(site is not None for site in site_residuals(problem.model, task.pilot.start)[0])
    if not is_continuous or sum(y.size for y in problem.y) != len(problem.index):
        raise ModelError('The Hyvärinen score needs one continuous number a row. Use power="efficiency".')
    tick, scores = task.run.progress.stage("Choosing the power"), []
    for power in _HYVARINEN_GRID:
        # One seed for all, so that chance moves neighbouring scores together.
        run = replace(task.run, rng=np.random.default_rng(0), record=Record())
        trial = replace(_at_power(task, power), run=run)
        objective, regions = trial.objective.replace(rate=rate), mode_search.PosteriorModes([])
        if has_useful_mode(problem):
            objective, regions = mode_search.restrict_to_basin(trial, objective, task.pilot.start)
        draws = sampling.draw(trial, objective, regions, task.pilot.start, 4000)
        if draws.least_ess < 100:
            raise FitError(f"The fit at power {power:g} did not converge, so the powers cannot be compared.")
        scores.append(_hyvarinen_score(problem, objective, draws.theta))
        tick(len(scores) / len(_HYVARINEN_GRID))
    return scores


def _hyvarinen_score(problem: Problem, objective: Objective, theta: np.ndarray) -> float:
    """The score Σ 2 E(g² − g′) − (E g)², with g the derivative of a row's tempered loss in its own value."""
    size = block_size(objective.cost, 2**20, 256)
    affordable = min(len(theta), max(256, 2**26 // objective.cost))
    theta = thin_draws(theta, max(size, affordable // size * size))
    blocks = np.split(theta, max(1, len(theta) // size))
    # A sampling weight counts a row's score so many times, whereas a program's own scale tempers its density.
    scale, counts = problem.scale, problem.frequency
    if problem.units.is_weighted:
        scale, counts = np.ones(scale.size), problem.units.loss_weights
    first, second = np.mean([_moments_in_y(objective, block, scale) for block in blocks], axis=0)
    return float(counts @ (2 * second - first**2))


@compiled
def _moments_in_y(objective: Objective, theta: Array, scale: Array) -> Array:
    """Each row's g and g² − g′, averaged over the rows of `theta`."""

    def at_point(point: Array) -> Array:
        state = objective.model(point)

        def losses(shift: Array) -> Array:
            sites = tuple(Site(site.distribution, site.y + shift) for site in state.sites)
            return objective.rate * scale * objective.scorer(state._replace(sites=sites))

        first, second = jax.jvp(lambda shift: jax.jvp(losses, (shift,), (1.0,))[1], (0.0,), (1.0,))
        return jnp.stack([first, first**2 - second])

    return jax.vmap(at_point)(theta).mean(axis=0)
