"""The moves of a sweep, compiled. Each leaves the joint posterior of φ and the effects as it is.

First comes a Newton proposal along the `Ridges`, and then any `Transfer`. The last is Hamiltonian, and moves everything
in white coordinates. There the posterior is so nearly a standard Normal that a few gradients reach a new draw.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from postbayes._engines.runtime.compiling import WITHOUT_YNN, PyTree, XlaOptions, compiled
from postbayes._objective.mixed.joint import JointDensity
from postbayes._objective.mixed.ridges import Ridges, Transfer
from postbayes._objective.mixed.whitening import Hierarchy, SdTransform, unwhiten, whiten

_OPTIONS: XlaOptions = dict(WITHOUT_YNN)
if jax.__version_info__[:2] == (0, 10):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = True  # It compiles slower, but its sweeps take a fifth less.


class Tuning(NamedTuple):
    """What the warm-up learns.

    Attributes:
        root: That of the inverse mass matrix of t, which is φ before the `transform`. The white effects have mass 1.
        angle: How far a move along the ridges turns towards an independent draw, which π / 2 reaches.
        accepts_gains: Whether to accept every move along the ridges that raises the density. That is not exact, and is
            for the first sweeps of the warm-up: far from the posterior, Metropolis's rule rejects Newton's steps.
    """

    hierarchies: list[Hierarchy]
    ridges: Ridges
    transfers: list[Transfer]
    transform: SdTransform
    root: PyTree
    angle: float
    accepts_gains: np.bool_


class Point(NamedTuple):
    """Where a chain stands.

    Attributes:
        position: t, and then the white effects.
        log_density: That of the position. After a change of coordinates it is −∞, and only t and `effects` hold.
        gradient: Its gradient in the position.
        effects_gradient: Its gradient in the effects themselves.
    """

    position: PyTree
    effects: list[PyTree]
    log_density: PyTree
    gradient: PyTree
    effects_gradient: list[PyTree]


class Noise(NamedTuple):
    """The random numbers of a sweep, or of several along the first axis.

    Attributes:
        ridge: A standard Normal for each of the ridges.
        transfers: For each transfer, one for each of its sets.
        thresholds: For each Metropolis move, minus the least log Metropolis ratio that is accepted.
        steps: The number of the integrator's steps.
    """

    ridge: PyTree
    transfers: list[PyTree]
    momentum: PyTree
    thresholds: PyTree
    step_size: PyTree
    steps: PyTree


class Kept(NamedTuple):
    """What is kept of a sweep, or of several along the first axes.

    Attributes:
        gradient: That in t.
        log_ratios: The log Metropolis ratio of the move along the ridges, and that of the path.
    """

    phi: PyTree
    gradient: PyTree
    log_ratios: PyTree
    effects: list[PyTree]


Evaluate = Callable[[Array], Point]


@partial(compiled, options=_OPTIONS)
def advance(
    density: JointDensity, tuning: Tuning, point: Point, noise: Noise, count: Array
) -> tuple[Point, Kept]:
    """The point after `count` sweeps, and what is kept of each, in arrays as long as those of the noise."""
    size = len(tuning.root)
    evaluate = jax.jit(partial(_evaluate, density, tuning))  # This way the model is traced only once.

    def sweep(index: Array, carry: tuple[Point, Kept]) -> tuple[Point, Kept]:
        point, kept = carry
        own = jax.tree.map(lambda leaf: leaf[index], noise)
        point, of_ridges = _move_along_ridges(density, tuning, evaluate, point, own)
        if tuning.transfers:
            point = _make_transfers(density, tuning, evaluate, point, own)
        point, of_path = _follow_path(tuning, evaluate, point, own)
        phi = tuning.transform(point.position[:size])[0]
        row = Kept(phi, point.gradient[:size], jnp.stack([of_ridges, of_path]), point.effects)
        return point, jax.tree.map(lambda rows, value: rows.at[index].set(value), kept, row)

    row = Kept(jnp.zeros(size), jnp.zeros(size), jnp.zeros(2), point.effects)
    blank = jax.tree.map(lambda value: jnp.zeros((len(noise.steps), *value.shape)), row)
    return jax.lax.fori_loop(0, count, sweep, (point, blank))


def _evaluate(density: JointDensity, tuning: Tuning, position: Array) -> Point:
    shapes = [basis.shape[1:] for basis in tuning.ridges.bases]
    ends = np.cumsum([len(tuning.root), *map(math.prod, shapes)])

    def log_density(position: Array, shifts: list[Array]) -> tuple[Array, list[Array]]:
        """The shifts are zeros that are added to the effects, for the sake of the gradient in those."""
        t, *parts = jnp.split(position, ends[:-1])
        phi, of_transform = tuning.transform(t)
        state = density.prior(phi)
        log_prior = sum([*state.log_priors.values(), *state.log_jacobians.values()], of_transform)

        white = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        precisions = [precision for precision, _ in density.precisions(state.values)]
        effects, log_jacobian = unwhiten(tuning.hierarchies, precisions, white)
        effects = jax.tree.map(jnp.add, effects, shifts)
        return log_prior + log_jacobian + density.log_density(state.values, effects), effects

    zeros = [jnp.zeros(shape) for shape in shapes]
    (value, effects), gradients = jax.value_and_grad(log_density, (0, 1), has_aux=True)(position, zeros)
    return Point(position, effects, value, *gradients)


def _move_along_ridges(
    density: JointDensity, tuning: Tuning, evaluate: Evaluate, point: Point, noise: Noise
) -> tuple[Point, Array]:
    """Propose the step L⁻ᵀ ((1 − cos a) L⁻¹ gradient + sin a × noise), where L Lᵀ is the curvature and a the angle.

    If the posterior is a Normal of that curvature, this is always accepted. The variance parameters stay as they are,
    and so do L and the Jacobian of the white effects.
    """
    ridges, t = tuning.ridges, point.position[: len(tuning.root)]
    values = density.prior(tuning.transform(t)[0]).values
    lower = ridges.cholesky([precision for precision, _ in density.precisions(values, with_extras=False)])

    def drift(at: Point) -> Array:
        gradient = ridges.gradient(at.gradient, at.effects_gradient)
        return (1 - jnp.cos(tuning.angle)) * solve_triangular(lower, gradient, lower=True)

    # A point that has not been evaluated takes a step of 0, which evaluates it with no second program to compile.
    is_evaluated = point.log_density > -jnp.inf
    white_step = drift(point) + jnp.sin(tuning.angle) * noise.ridge
    step = jnp.where(is_evaluated, solve_triangular(lower, white_step, lower=True, trans=1), 0)
    t, effects = ridges.move(t, point.effects, step)
    proposed = evaluate(
        _position(tuning, t, effects, [precision for precision, _ in density.precisions(values)])
    )

    noise_back = (white_step + drift(proposed)) / jnp.sin(tuning.angle)
    log_ratio = proposed.log_density - point.log_density + jnp.sum(noise.ridge**2 - noise_back**2) / 2
    is_gain = proposed.log_density > point.log_density
    log_ratio = jnp.where(~is_evaluated | (tuning.accepts_gains & is_gain), 0, log_ratio)
    return _accept(point, proposed, log_ratio, noise.thresholds[0])


def _make_transfers(
    density: JointDensity, tuning: Tuning, evaluate: Evaluate, point: Point, noise: Noise
) -> Point:
    t, effects = point.position[: len(tuning.root)], point.effects
    values = density.prior(tuning.transform(t)[0]).values
    precisions = [precision for precision, _ in density.precisions(values)]
    for transfer, own in zip(tuning.transfers, noise.transfers, strict=True):
        effects = transfer.apply(effects, precisions, own)
    return evaluate(_position(tuning, t, effects, precisions))


def _position(tuning: Tuning, t: Array, effects: list[Array], precisions: list[Array]) -> Array:
    return jnp.concatenate([t, *(own.ravel() for own in whiten(tuning.hierarchies, precisions, effects))])


def _follow_path(tuning: Tuning, evaluate: Evaluate, point: Point, noise: Noise) -> tuple[Point, Array]:
    """A Hamiltonian move by a two-stage integrator.

    A step of size h changes the momentum by b h, (1 − 2b) h and b h times the gradient, and between those the position
    by h / 2 times the velocity. It conserves the energy of a standard Normal if h² b² (2b − 1) = 4b² − 6b + 1, so the
    step need not shrink much as the effects grow in number.
    """
    size, h = len(tuning.root), noise.step_size
    b = 0.191 + 0.0055 * h**2  # This nearly solves that equation.

    def times(root: Array, vector: Array) -> Array:
        return jnp.concatenate([jnp.sum(root * vector[:size], axis=1), vector[size:]])

    def stage(index: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
        at, momentum = carry
        # The last change of momentum in one step is made together with the first in the next.
        share = jnp.where(index == 0, b, jnp.where(index % 2, 1 - 2 * b, 2 * b))
        momentum += share * h * times(tuning.root.T, at.gradient)
        return evaluate(at.position + h / 2 * times(tuning.root, momentum)), momentum

    proposed, momentum = jax.lax.fori_loop(0, 2 * noise.steps, stage, (point, noise.momentum))
    momentum += b * h * times(tuning.root.T, proposed.gradient)
    log_ratio = proposed.log_density - point.log_density + jnp.sum(noise.momentum**2 - momentum**2) / 2
    return _accept(point, proposed, log_ratio, noise.thresholds[1])


def _accept(point: Point, proposed: Point, log_ratio: Array, threshold: Array) -> tuple[Point, Array]:
    """The next point by Metropolis's rule, and the log ratio, which is −∞ if the proposal has no finite density."""
    log_ratio = jnp.where(jnp.isfinite(log_ratio + proposed.log_density), log_ratio, -jnp.inf)
    return jax.tree.map(partial(jnp.where, log_ratio > -threshold), proposed, point), log_ratio
