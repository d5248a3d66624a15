"""The user's own coordinates, for rules whose answer depends on the units of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem


def to_users(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The Jacobian of the map from our vector to the user's parameters, constrained ones on the real line."""
    return (
        _jacobian(problem.model, theta, problem.parameters.standardised)
        if problem.parameters.standardised
        else np.eye(theta.size)
    )


@compiled
def _jacobian(model: CompiledModel, theta: Array, standardised: tuple[str, ...]) -> Array:
    def users(point: Array) -> Array:
        values, blocks = model(point).values, model.split(point)
        return jnp.concatenate(
            [(values if name in standardised else blocks)[name].ravel() for name in blocks]
        )

    return jax.jacfwd(users)(theta)
