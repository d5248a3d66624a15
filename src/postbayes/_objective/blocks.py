"""The sums that a fit needs from one block of a regression's rows.

A row's loss depends on the parameters only through its linear predictors and the family's few extras, its *inputs*.
So each row is differentiated in those alone, and matrix products do the rest. A *point* here holds the coefficients
of the block's columns, then the unconstrained coordinates of the extras, and then the coefficients of any parts.
"""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import WITHOUT_YNN, PyTree, compiled
from postbayes._models.compiled import CompiledModel
from postbayes._models.regression import families
from postbayes._models.regression.linear import Constrained, Linear
from postbayes._models.regression.partitions import Block
from postbayes._objective.curvature import Axes, Meat
from postbayes.losses._base import Loss


def point_of(model: CompiledModel, theta: Array) -> Array:
    """The point that a regression's unconstrained vector stands for."""
    linear, blocks = Linear.of(model), model.split(theta) | model.fixed
    assert linear is not None
    coefficients = linear.coefficients(blocks["coefficients"])[0]
    extras = [blocks[name] for name in sorted(linear.extras)]
    parts = [linear.parts[name](blocks[families.part_block(name)])[0] for name in sorted(linear.parts)]
    return jnp.concatenate([jnp.ravel(piece) for piece in (coefficients, *extras, *parts)])


class BlockLoss(eqx.Module):
    """A loss on a family's rows.

    Attributes:
        extras: The map from each extra's coordinates to its value.
        noise_scale: The scale of the residuals, in the units of the linear predictor.
        bandwidth: For a loss with kinks, how far to move each input to see the gradient change, which for a linear
            predictor is in noise scales. None for a smooth loss.
    """

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    extras: dict[str, Constrained]
    loss: Loss
    noise_scale: float
    bandwidth: float | None

    def inputs(self, block: Block, point: Array) -> tuple[Array, Array]:
        """The linear predictors without the offset, shaped (predictors, rows), and the extras."""
        count = len(point) - sum(jnp.size(extra.shift) for extra in self.extras.values())
        count -= sum(len(columns) for columns in (block.known.parts or {}).values())
        return point[:count].reshape(len(block.x), -1).T @ block.x, point[count:]

    def distribution(self, block: Block, eta: Array, extras: Array) -> Distribution:
        """The rows' distribution at these inputs."""
        eta = eta.T if families.FAMILIES[self.family].is_multinomial else eta[0]
        if block.offset is not None:
            eta = eta + block.offset
        values = {}
        for name, extra in sorted(self.extras.items()):
            coordinates, extras = jnp.split(extras, [jnp.size(extra.shift)])
            values[name] = extra(coordinates.reshape(jnp.shape(extra.shift)))[0]
        for name, columns in sorted((block.known.parts or {}).items()):
            values[families.part_multipliers(name)], extras = jnp.split(extras, [len(columns)])
        return families.distribution(self.family, self.link, eta, values, block.known.map(jnp.asarray))

    def __call__(self, block: Block, eta: Array, extras: Array) -> Array:
        losses = self.loss(self.distribution(block, eta, extras), jnp.asarray(block.y))
        return jnp.broadcast_to(losses, block.y.shape)

    def expand(self, block: Block, point: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, gradient and Hessian in its inputs. Rows run along the last axis."""
        eta, extras = self.inputs(block, point)
        count, axes = len(eta), jnp.eye(len(eta) + len(extras))

        def losses(shift: Array) -> Array:
            return self(block, eta + shift[:count, None], extras + shift[count:])

        def with_gradients(shift: Array) -> tuple[Array, Array]:
            return _value_and_jacobian(losses, shift)

        (values, gradients), (_, hessians) = _value_and_jacobian(with_gradients, 0 * axes[0])
        if self.bandwidth is not None:  # Powell's estimate: the change in the gradient across a narrow band.
            steps = self.bandwidth * jnp.append(jnp.full(count, self.noise_scale), jnp.ones_like(extras))
            above, below = (jax.vmap(with_gradients)(side * steps * axes)[1] for side in (1, -1))
            hessians = (above - below) / (2 * steps[:, None, None])
        return values, gradients, hessians


def _value_and_jacobian(function: Callable[[Array], PyTree], point: Array) -> tuple[PyTree, PyTree]:
    """A function's value, and its derivative in each coordinate along a new first axis."""
    return jax.vmap(lambda axis: jax.jvp(function, (point,), (axis,)), out_axes=(None, 0))(
        jnp.eye(point.size)
    )


@compiled
def derivatives(loss: BlockLoss, block: Block, point: Array) -> tuple[Array, Array, Array]:
    """The total loss, with its gradient and its Hessian in the point."""
    values, gradients, hessians = (terms * block.frequency for terms in loss.expand(block, point))
    x, count = block.x, len(loss.inputs(block, point)[0])
    gradient = jnp.append(x @ gradients[:count].T, gradients[count:].sum(axis=-1))

    # Among the coefficients the Hessian is Σ x xᵀ ⊗ W, with W a row's Hessian in its linear predictors.
    weighted = (x[:, None, None] * hessians[:count, :count]).reshape(-1, x.shape[1])
    inner = jax.lax.optimization_barrier(weighted) @ x.T  # Fused into the product, it is twice as slow.
    inner = inner.reshape(len(x), count, count, len(x)).transpose(0, 1, 3, 2).reshape(len(x) * count, -1)
    mixed = jnp.einsum("pn,ken->pke", x, hessians[:count, count:]).reshape(len(inner), len(gradients) - count)
    hessian = jnp.block([[inner, mixed], [mixed.T, hessians[count:, count:].sum(axis=-1)]])
    return values.sum(), gradient, hessian


@compiled
def totals(loss: BlockLoss, block: Block, points: Array) -> Array:
    """The total loss at each point."""
    return jax.vmap(lambda point: loss(block, *loss.inputs(block, point)))(points) @ block.frequency


@compiled
def believed_weights(loss: BlockLoss, block: Block, point: Array) -> Array:
    """How far the loss believes each row."""
    weights = loss.loss.weights(loss.distribution(block, *loss.inputs(block, point)), jnp.asarray(block.y))
    return jnp.broadcast_to(weights, block.y.shape)


@compiled
def meat(
    loss: BlockLoss, block: Block, point: Array, directions: Array, axes: Axes, corrected: Array
) -> Meat:
    """The block's part of the sandwich's meat. The columns of `directions` are the axes, as moves of the point."""
    along = _differentiate(loss, block, point)
    second_by_contrast = along(directions @ axes.contrasts)[1]
    return Meat.of_rows(*along(directions), second_by_contrast, block.frequency, axes, corrected)


@partial(compiled, options=WITHOUT_YNN)
def row_derivatives(loss: BlockLoss, block: Block, point: Array, directions: Array) -> Array:
    """Each row's first and second derivatives along the columns of `directions`, shaped (2, columns, rows)."""
    return jnp.where(block.frequency != 0, jnp.stack(_differentiate(loss, block, point)(directions)), 0)


def _differentiate(loss: BlockLoss, block: Block, point: Array) -> Callable[[Array], tuple[Array, Array]]:
    """A function that gives each row's first and second derivatives along some columns, as moves of the point."""
    _, gradients, hessians = loss.expand(block, point)

    def along(columns: Array) -> tuple[Array, Array]:
        # How each column moves each row's inputs, shaped (columns, inputs, rows).
        eta, extras = jax.vmap(lambda column: loss.inputs(block, column))(columns.T)
        extras = jnp.broadcast_to(extras[..., None], (*extras.shape, eta.shape[2]))
        moves = jnp.concatenate([eta, extras], axis=1)
        second = jnp.sum(moves[:, :, None] * hessians * moves[:, None], axis=(1, 2))
        return jnp.sum(moves * gradients, axis=1), second

    return along
