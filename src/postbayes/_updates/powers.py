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
from postbayes._objective import landscape, propriety, sampling
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.pilots import residuals
from postbayes._objective.rates.model_rate import model_moments
from postbayes._objective.task import Task, prepare
from postbayes._objective.values import locating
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
        run.record.note(
            f"The chosen power, {power:g}, is the {'least' if power == grid[0] else 'greatest'} that was tried."
        )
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
    loss = eqx.tree_at(lambda each: each.power, task.loss, power)
    scorer = eqx.tree_at(
        lambda each: [one.power for one in each.losses], task.objective.scorer, replace_fn=lambda _: power
    )
    return replace(task, loss=loss, objective=task.objective.replace(scorer=scorer))


def _efficiencies(task: Task) -> list[float]:
    """The squared correlation of the loss's slope with the score, along the coordinates that move the centre."""
    start = task.pilot.start
    moving = locating(task.problem, start)
    moments = [model_moments(_at_power(task, power), start[None], moving * 1.0) for power in _EFFICIENCY_GRID]
    return [float(cross**2 / (own * score)) for cross, own, score in moments]


def _hyvarinen_scores(task: Task, rate: float) -> list[float]:
    problem = task.problem
    if any(each is None for each in residuals(problem.model, task.pilot.start)[0]) or sum(
        y.size for y in problem.y
    ) != len(problem.index):
        raise ModelError('The Hyvärinen score needs one continuous number a row. Use power="efficiency".')
    tick, scores = task.run.progress.stage("Choosing the power"), []
    for power in _HYVARINEN_GRID:
        # One seed for all, so that chance moves neighbouring scores together.
        trial = replace(
            _at_power(task, power), run=replace(task.run, rng=np.random.default_rng(0), record=Record())
        )
        objective, found = trial.objective.replace(rate=rate), landscape.Landscape([])
        if has_useful_mode(problem):
            objective, found = landscape.basin(trial, objective, task.pilot.start)
        draws = sampling.draw(trial, objective, found, task.pilot.start, 4000)
        if draws.least_ess < 100:
            raise FitError(f"The fit at power {power:g} did not converge, so the powers cannot be compared.")
        scores.append(hyvarinen_score(problem, objective, draws.theta))
        tick(len(scores) / len(_HYVARINEN_GRID))
    return scores


def hyvarinen_score(problem: Problem, objective: Objective, theta: np.ndarray) -> float:
    """Σ 2 E(g² − g′) − (E g)², with g the slope of a row's tempered loss in its own value."""
    size = block_size(objective.cost, 2**20, 256)
    theta = thin_draws(theta, max(size, min(len(theta), max(256, 2**26 // objective.cost)) // size * size))
    blocks = [
        _slopes_in_y(objective, block, problem.scale) for block in np.split(theta, max(1, len(theta) // size))
    ]
    slope, second = np.mean(blocks, axis=0)
    return float(problem.frequency @ (2 * second - slope**2))


@compiled
def _slopes_in_y(objective: Objective, theta: Array, scale: Array) -> Array:
    def at(point: Array) -> Array:
        state = objective.model(point)

        def losses(shift: Array) -> Array:
            sites = tuple(Site(site.distribution, site.y + shift) for site in state.sites)
            return objective.rate * scale * objective.scorer(state._replace(sites=sites))

        slope, bend = jax.jvp(lambda shift: jax.jvp(losses, (shift,), (1.0,))[1], (0.0,), (1.0,))
        return jnp.stack([slope, slope**2 - bend])

    return jax.vmap(at)(theta).mean(axis=0)
