"""Check the arguments of `KalmanFilter`, and build its recursion from them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.freezing import freeze
from postbayes._errors import ModelError, suggestion
from postbayes.streams._input import count, numbers, setting
from postbayes.streams._recursions import EnsembleFilter, Filter, initial
from postbayes.streams._systems import System, observable_part
from postbayes.streams._weighting import WEIGHTS, Weighting


def build(F: Any, H: Any, Q: Any, R: Any, m0: Any, P0: Any, options: dict[str, Any]) -> Filter:
    """The filter that these arguments describe."""
    mean = np.atleast_1d(_finite("m0", m0))
    if mean.ndim != 1 or not mean.size:
        raise ModelError(
            f"m0 must be a vector with one number for each state, but its shape is {mean.shape}."
        )
    states = len(mean)
    F, moved = _mapping("F", F, mean)
    if moved != states:
        raise ModelError(f"F must give as many numbers as m0 has, {states}, but it gives {moved}.")
    H, sensors = _mapping("H", H, mean)
    Q, R, cov = _covariance("Q", Q, states), _covariance("R", R, sensors), _covariance("P0", P0, states)
    if _least_eigenvalue(R) < 1e-14:
        raise ModelError("R must be positive definite. Give a sensor without noise a very small variance.")
    system, weighting = System(F, H, Q, R, observable_part(F, H)), _weighting(R, options)
    if options["members"] is None:
        if options["seed"] is not None:
            raise ModelError("seed applies only with members: without an ensemble nothing is random.")
        return Filter(system, weighting, initial(mean, cov, sensors))
    seed = count("seed", options["seed"], 0)
    shocks = np.random.default_rng(seed).normal(size=(count("members", options["members"], 2), states))
    start = initial(mean + (shocks - shocks.mean(axis=0)) @ _root(cov).T, np.zeros(0), sensors)
    return EnsembleFilter(system, weighting, start, seed=np.int64(seed % 2**63), roots=(_root(Q), _root(R)))


def _weighting(R: np.ndarray, options: dict[str, Any]) -> Weighting:
    kind, c, per_sensor = options["weight"], options["c"], bool(options["per_sensor"])
    if kind is not None and kind not in WEIGHTS:
        raise ModelError(
            f'There is no weight "{kind}". {suggestion(kind, WEIGHTS)} None gives the ordinary filter.'
        )
    if kind is None and c is not None:
        raise ModelError("c applies only with a weight.")
    if kind == "imq" and c is None:
        raise ModelError(
            'The weight "imq" needs c: the size of error, in the units of y, that gets weight 1/2.'
        )
    if per_sensor and np.count_nonzero(R) > len(R):
        raise ModelError("per_sensor needs sensors with independent noise, that is a diagonal R.")
    patience = math.inf if options["patience"] is None else count("patience", options["patience"], 2)
    if kind is None or (isinstance(c, float) and c == math.inf):
        return Weighting(None, math.inf, None, per_sensor)
    if c is None and kind != "tmd":
        c = 4.0 if per_sensor else max(4.0, math.sqrt(8 * len(R)))
    return Weighting(None if c is None else setting("c", c, 0), float(patience), kind, per_sensor)


def _finite(name: str, value: Any) -> np.ndarray:
    array = numbers(value, name, ModelError)
    if not np.isfinite(array).all():
        raise ModelError(f"{name} must hold finite numbers, but it has None, NaN or infinity.")
    return array


def _mapping(name: str, value: Any, mean: np.ndarray) -> tuple[Any, int]:
    """A matrix or a traced function of the state, and how many numbers it gives."""
    if not callable(value):
        matrix = _finite(name, value)
        matrix = matrix * np.eye(len(mean)) if matrix.ndim == 0 else np.atleast_2d(matrix)
        if matrix.ndim != 2 or matrix.shape[1] != len(mean) or not matrix.size:
            raise ModelError(
                f"{name} must be a matrix with one column for each of the {len(mean)} numbers in m0, "
                f"but its shape is {matrix.shape}."
            )
        return matrix, len(matrix)
    try:
        traced = freeze(lambda state: jnp.atleast_1d(jnp.asarray(value(state), dtype=float)), np.array(mean))
    except Exception as error:
        raise ModelError(
            f"{name} must be a function of the state alone, written with jax.numpy and without an if on its "
            f"values, but it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error
    with float64():
        shape = jax.eval_shape(lambda state: traced(state), np.array(mean)).shape
    if len(shape) != 1:
        raise ModelError(f"{name} must give a vector, but it gives an array of shape {shape}.")
    return traced, shape[0]


def _covariance(name: str, value: Any, size: int) -> np.ndarray:
    """A full covariance from itself, from its diagonal, or from one variance for all."""
    matrix = _finite(name, value)
    if matrix.shape in ((), (size,)):
        matrix = matrix * np.eye(size)
    if matrix.shape != (size, size):
        raise ModelError(
            f"{name} must be a {size} × {size} covariance, its diagonal or one variance, "
            f"but its shape is {matrix.shape}."
        )
    unit = np.sqrt(np.abs(np.diagonal(matrix)))
    if (np.abs(matrix - matrix.T) > 1e-8 * np.outer(unit, unit)).any():
        raise ModelError(f"{name} must be a covariance, but it is not symmetric.")
    if _least_eigenvalue(matrix) < -1e-8:
        raise ModelError(f"{name} must be a covariance, but it gives some direction a negative variance.")
    return (matrix + matrix.T) / 2


def _least_eigenvalue(matrix: np.ndarray) -> float:
    """That of the correlations, so that the units of the coordinates do not matter."""
    unit = np.sqrt(np.abs(np.diagonal(matrix)))
    unit[unit == 0] = 1
    return float(np.linalg.eigvalsh(matrix / np.outer(unit, unit))[0])


def _root(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0))
