"""Where the sweeps start.

The rough fit ignores gross errors, and the likelihood does not. One such row can put the posterior so far away that no
Metropolis move is accepted. So the family's parameters and each factor's effects first go to their modes, in turn.
"""

from dataclasses import replace

import numpy as np

from postbayes._engines import differences
from postbayes._models.mixed import small
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.laplace import Laplace
from postbayes._models.mixed.model import Mixed
from postbayes._models.regression.families import part_block

_ROUNDS = 2


def find_start(model: Mixed) -> tuple[np.ndarray, Effects]:
    """φ, and the effects for that one point. The coefficients and the group sds are the rough fit's."""
    phi, effects = np.zeros(model.coordinates.size), _rough_effects(model)
    for _ in range(_ROUNDS):
        phi = _fit_family(model, phi, effects)
        point = model.coordinates.at(phi[None])
        for position in range(len(effects)):
            effects[position] = _fit_factor(model, point, effects, position)
    return phi, effects


def _rough_effects(model: Mixed) -> Effects:
    coordinates = model.coordinates
    values, by_term = coordinates.values(np.zeros((1, coordinates.size))), []
    for term, group in enumerate(coordinates.linear.groups):
        prior_precision = small.inverse_from(values[f"group{term}.root"][0][..., None])
        lower = small.cholesky(prior_precision + np.asarray(group.information))
        by_term.append(small.solve_upper(lower, small.solve_lower(lower, np.asarray(group.pull))))
    return [np.vstack([by_term[term] for term in terms])[:, None] for terms in coordinates.terms]


def _fit_family(model: Mixed, phi: np.ndarray, effects: Effects) -> np.ndarray:
    """φ with the family's own parameters at their mode, given all else."""
    coordinates, is_present = model.coordinates, model.weights > 0
    blocks = coordinates.model.split(np.arange(coordinates.size))
    names = [*coordinates.linear.extras, *map(part_block, coordinates.linear.parts)]
    axes = np.eye(coordinates.size)[[position for name in names for position in blocks[name].ravel()]]
    if not len(axes):
        return phi
    eta = model.predictor(coordinates.at(phi[None]).coefficients, effects)

    def log_density(moves: np.ndarray) -> np.ndarray:
        points = coordinates.at(phi + moves @ axes)
        by_row = model.rows.log_density(np.broadcast_to(eta, (len(eta), len(points))), points.extras)
        return points.log_prior + model.weights[is_present] @ by_row[is_present]

    return phi + differences.find_mode(log_density, np.zeros(len(axes))).theta @ axes


def _fit_factor(model: Mixed, point: Points, effects: Effects, position: int) -> np.ndarray:
    """The mode of one factor's effects, given all else."""
    factor = model.factors[position]
    shares = [own.predictor(u)[:, 0] for own, u in zip(model.factors, effects, strict=True)]
    alone = replace(model, factors=(factor,), offset=model.offset + sum(shares) - shares[position])
    mode = Laplace(alone, [effects[position]]).mode(replace(point, roots=(point.roots[position],)))
    return mode.effects.reshape(factor.count, 1, factor.size).T
