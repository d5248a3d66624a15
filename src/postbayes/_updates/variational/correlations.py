"""Give a mean-field Gaussian the correlations of the posterior's curvature, where a full-rank search costs too much.

Under KL, a mean-field fit to a Gaussian posterior has the right mean and the right diagonal of the precision
matrix. Adding the rest of that matrix makes it exact.
"""

import jax
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.parallel import block_size, in_blocks
from postbayes._objective.objective import Objective
from postbayes.divergences._densities import Gaussian

MOST_COORDINATES = 2000


def with_correlations(q: Gaussian, objective: Objective) -> Gaussian | None:
    """The Gaussian whose conditional sds are those of `q`. None if it is too large, or the curvature is no peak's."""
    if q.mean.size > MOST_COORDINATES:
        return None
    # Secants one sd long, in units of those sds: Pᵢⱼ = sᵢ (∇ᵢ(m − sⱼ eⱼ) − ∇ᵢ(m + sⱼ eⱼ)) / 2.
    steps = np.diag(q.scale)
    size = block_size(objective.cost, 2**18, 64)
    gradients = in_blocks(
        lambda block: _gradients(objective, block), q.mean + np.vstack([-steps, steps]), size
    )
    below, above = np.split(gradients, 2)
    secants = (below - above) * q.scale / 2
    if not np.isfinite(secants).all():
        return None
    precision = (secants + secants.T) / 2
    # Only the correlations are taken from the secants, so that the conditional sds stay the guide's.
    diagonal = np.diag(precision)
    if not (diagonal > 0).all():
        return None
    precision = precision / np.sqrt(np.outer(diagonal, diagonal))
    try:
        root = np.linalg.cholesky(np.linalg.inv(precision))
    except np.linalg.LinAlgError:
        return None
    return Gaussian(q.mean, None, q.scale[:, None] * root)


@compiled
def _gradients(objective: Objective, points: Array) -> Array:
    return jax.vmap(jax.grad(objective))(points)
