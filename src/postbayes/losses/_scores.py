"""The slope of the log density in the observation, which no normalising constant affects."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.compiled import CompiledModel
from postbayes._models.model import Capability
from postbayes._validation import flag
from postbayes.losses._base import Loss, call_text
from postbayes.losses._real_line import RealLine
from postbayes.losses._sites import Observed, filled, first_row, fitted_scale, per_coordinate
from postbayes.losses._units import checked_unit


class ScoreLoss(Loss):
    """What the Stein and score-matching losses share: standardised coordinates z, and a weight on each row."""

    centre: Any
    unit: Any
    robust: bool = eqx.field(static=True)
    _line: RealLine
    _is_score_loss: ClassVar[bool] = True
    _takes: ClassVar[Capability] = Capability.LIKELIHOOD | Capability.UNNORMALISED_DENSITY

    def __init__(
        self, *, centre: ArrayLike | None = None, unit: ArrayLike | None = None, robust: bool = True
    ) -> None:
        name = type(self).__name__
        self.centre, self.unit = _checked_centre(name, centre), checked_unit(name, unit)
        self.robust, self._line = flag(name, "robust", robust), RealLine()

    def __repr__(self) -> str:
        return call_text(self, robust=True)

    def weights(self, distribution: Distribution, y: Array) -> Array:
        # A typical row has |z|² near its number of coordinates, so w² alone would discount every long row.
        z = self._standardised(y, distribution.event_shape)
        return jnp.minimum(z.shape[-1] * self._weight(z) ** 2, 1)

    def _standardised(self, y: Array, event: tuple[int, ...]) -> Array:
        """The observations as z, each flattened to a vector."""
        z = (self._line.straighten(y) - self._centre) / self._unit
        return z.reshape(*y.shape[: y.ndim - len(event)], math.prod(event))

    def _score(self, distribution: Distribution, z: Array) -> Array:
        """The slope of the log density of z, for each row."""

        def total(at: Array) -> Array:
            straight = self._centre + self._unit * at.reshape((*at.shape[:-1], *distribution.event_shape))
            return self._line.log_density(distribution, straight).sum()

        return jax.grad(total)(z)

    def _weight(self, z: Array) -> Array:
        """Each row's w."""
        return jax.lax.rsqrt(1 + jnp.sum(z**2, axis=-1)) if self.robust else jnp.ones(z.shape[:-1])

    def _weighted_score(self, distribution: Distribution, z: Array) -> Array:
        """The slope of w p over p."""
        weight = self._weight(z)[..., None]
        return weight * self._score(distribution, z) - (weight**3 * z if self.robust else 0)

    def _tail_doubts(self, model: CompiledModel, theta: np.ndarray) -> list[str]:
        """A warning if the fitted density falls so fast that the weight cannot hold an outlier down."""
        if not self.robust or not _outgrows_weight(self, model, theta):
            return []
        return [
            "The fitted log density falls faster than a Normal's, and the weight of this loss bounds an outlier's "
            "pull only up to that. A row far out in that tail can move the fit far. Transform the data so that "
            "the tail is heavier."
        ]

    @property
    def _centre(self) -> Any:
        return 0.0 if self.centre is None else self.centre

    @property
    def _unit(self) -> Any:
        return 1.0 if self.unit is None else self.unit

    def _fitted_to(self, site: Observed) -> Any:
        """The same loss, with the map to the real line, the centre and the unit taken from these rows."""
        if site.is_discrete:
            raise ModelError(
                f"{self!r} differentiates in the data, which are discrete. Use losses.DiscreteFisher()."
            )
        line, straight = RealLine.of(site, self)
        event = site.y.shape[1:]
        centre = (
            straight.medians()
            if self.centre is None
            else per_coordinate("centre", np.array(self.centre), event)
        )
        unit = fitted_scale(self, "unit", self.unit, straight.spreads, event)
        return filled(self, centre=centre, unit=unit, _line=line)

    def _has_kink(self, site: Observed) -> bool:
        """Whether the score jumps, as Laplace's does. Derivatives would miss the jump without complaint."""
        return any(_jumps(self, each) for each in site.examples)


def _checked_centre(owner: str, centre: Any) -> Any:
    try:
        array = None if centre is None else np.array(centre, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array is not None and not (array.size and np.isfinite(array).all()):
        raise ModelError(f"{owner}: centre must be a number on the scale of the data, not {centre!r}.")
    return array if array is None or array.ndim else float(array)


@compiled
def _jumps(loss: ScoreLoss, distribution: Distribution) -> Array:
    """Along a line through the centre, whether the score changes by far more than its slope accounts for."""
    steps = jnp.sinh(jnp.linspace(-12, 12, 1024) + 1e-3)
    ray = 1 + 0.37 * jnp.cos(jnp.arange(math.prod(distribution.event_shape)))
    z = steps[:, None] * ray
    score, slope = jax.jvp(lambda at: loss._score(distribution, at), (z,), (jnp.broadcast_to(ray, z.shape),))
    gaps = jnp.diff(steps)[:, None]
    unexplained = jnp.abs(jnp.diff(score, axis=0) - gaps * (slope[1:] + slope[:-1]) / 2)
    allowed = gaps * (jnp.abs(slope[1:]) + jnp.abs(slope[:-1])) + 0.05 * (
        jnp.abs(score[1:]) + jnp.abs(score[:-1])
    )

    # A smooth but steep change looks the same on the grid, so close in on the worst place by halving.
    worst = jnp.argmax(jnp.nan_to_num(unexplained / (allowed + 1e-9), nan=0, posinf=0).max(axis=1) * 1.0)

    def halve(_: Array, ends: Array) -> Array:
        points = jnp.array([ends[0], ends.mean(), ends[1]])
        changes = jnp.abs(jnp.diff(loss._score(distribution, points[:, None] * ray), axis=0)).sum(axis=1)
        return jnp.where(changes[0] > changes[1], points[:2], points[1:])

    ends = jax.lax.fori_loop(0, 24, halve, jnp.array([steps[worst], steps[worst + 1]]))
    left = jnp.abs(jnp.diff(loss._score(distribution, ends[:, None] * ray), axis=0))[0]
    return (jnp.abs(steps[worst]) < 1e5) & jnp.any(
        (left > 0.5 * unexplained[worst]) & (left > allowed[worst] + 1e-9)
    )


@compiled
def _outgrows_weight(loss: ScoreLoss, model: CompiledModel, theta: Array) -> Array:
    distribution = first_row(model(theta).sites[0].distribution)
    axes = jnp.eye(math.prod(distribution.event_shape))[:64]
    z = jnp.array([20.0, 200.0])[:, None, None] * jnp.vstack([axes, -axes])
    near, far = jnp.linalg.norm(loss._weighted_score(distribution, z), axis=-1).max(axis=1)
    return far > 5 * near + 1
