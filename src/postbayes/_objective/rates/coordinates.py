"""The user's own coordinates, for rules whose answer depends on the units of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem


def jacobian_to_user(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The Jacobian of the map from our vector to the user's parameters, constrained ones on the real line."""
    if not problem.parameters.standardised:
        return np.eye(theta.size)
    return _jacobian(problem.model, theta, problem.parameters.standardised)


@compiled
def _jacobian(model: CompiledModel, theta: Array, standardised: tuple[str, ...]) -> Array:
    def user_parameters(point: Array) -> Array:
        values, blocks = model(point).values, model.split(point)
        parts = [values[name] if name in standardised else block for name, block in blocks.items()]
        return jnp.concatenate([part.ravel() for part in parts])

    return jax.jacfwd(user_parameters)(theta)
