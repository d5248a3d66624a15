"""Find where a simulated model meets the data, and roughly how far its parameters can move there."""

from dataclasses import replace

import numpy as np

from postbayes._data import scales
from postbayes._engines import evolution, modes
from postbayes._engines.runtime.parallel import in_blocks
from postbayes._errors import FitError
from postbayes._models.problem import Pilot
from postbayes._objective.objective import Objective
from postbayes._objective.simulation.runs import Simulations
from postbayes._objective.values import log_priors
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log
from postbayes.losses._simulated import Distance, SimulatedScore, fresh_keys

_ROWS = 256
_SIMULATIONS = 64
_OTHER_STARTS = 12


def located(simulations: Simulations, pilot: Pilot) -> tuple[Pilot, np.ndarray]:
    """A start, and a matrix whose columns are steps of about a posterior sd or a few."""
    problem = simulations.problem
    if problem.parameters.prior_draws is None:
        likelihood = Objective.of(problem, SiteScorer((Log(),)))
        bends = np.abs(np.diag(modes.derivatives(likelihood, pilot.start)[2]))
        return pilot, np.diag(np.nan_to_num(bends, nan=100, posinf=100).clip(1e-12) ** -0.5)

    # The logarithm of the distance leads towards the data from anywhere, and outliers barely move it.
    unit = np.where(np.asarray(pilot.scales[0]) > 0, pilot.scales[0], simulations.score.distance.scale)  # pyright: ignore
    search = replace(simulations, score=SimulatedScore(Distance("log", unit), None, True))
    y, rng = problem.y[0][scales.representatives(problem.frequency, _ROWS)], np.random.default_rng(0)
    # Rows that are far out would lead the search to a model with very heavy tails.
    reach = np.abs((y - np.median(y, axis=0)) / unit).reshape(len(y), -1).max(axis=1)
    y, seen = np.resize(y[reach <= max(10, np.quantile(reach, 0.7))], y.shape), []

    def heights(points: np.ndarray) -> np.ndarray:
        keys = np.tile(fresh_keys(rng, 1, 1, _SIMULATIONS), (len(points), 1, 1, 1))
        prior = in_blocks(lambda block: log_priors(problem.model, block), points, 32)
        seen.append(
            np.nan_to_num(prior - problem.count * search.losses(points, keys, y=y).mean(axis=1), nan=-np.inf)
        )
        return seen[-1]

    start, root = evolution.maximise(heights, problem.parameters.prior_draws, rng)
    if not seen[-1].max() > -1e300:
        raise FitError("The simulations were not finite at any parameters that were tried. Narrow the prior.")
    others = list(problem.parameters.prior_draws[np.argsort(-seen[0])[:_OTHER_STARTS]])
    return Pilot(start, pilot.scales, lambda most: others[:most]), root
