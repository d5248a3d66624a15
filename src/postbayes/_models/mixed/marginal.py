"""What an integral over the effects offers: the likelihood of each independent unit, as a function of φ alone."""

import abc
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from postbayes._engines.runtime.parallel import in_threads
from postbayes._engines.runtime.progress import Tick
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.model import Mixed

T = TypeVar("T")

_TERMS_AT_ONCE = 2**16
"""Arrays of about so many numbers stay in the processor's cache."""


class Marginal(abc.ABC):
    """The marginal likelihood p(y | φ) = Π ∫ p(y | u, φ) p(u | φ) du, with a factor for each of `Mixed.units`."""

    model: Mixed

    @abc.abstractmethod
    def unit_losses(self, points: Points) -> np.ndarray:
        """Minus each unit's log likelihood, shaped (points, units)."""

    @abc.abstractmethod
    def unit_hessians(self, point: Points) -> np.ndarray:
        """The Hessian of each unit's loss in the coefficients at one point, shaped (units, columns, columns)."""


class Integral(Marginal):
    """A marginal likelihood that is exact, or checked, and cheap enough to sample from."""

    @abc.abstractmethod
    def draw_effects(self, points: Points, rng: np.random.Generator, tick: Tick | None = None) -> Effects:
        """One draw of the effects for each point, from p(u | y, φ)."""


def by_blocks(
    function: Callable[[slice], T], count: int, terms: int, tick: Tick | None = None
) -> Iterator[T]:
    """A function's results on runs of `count` points, each of which takes arrays of about so many terms."""
    size = max(1, _TERMS_AT_ONCE // max(terms, 1))

    def quietly(block: slice) -> T:
        with np.errstate(all="ignore"):  # A proposal far out in a tail may overflow, and is then rejected.
            return function(block)

    blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    for block, result in zip(blocks, in_threads(quietly, blocks), strict=True):
        if tick:
            tick(block.stop / count)
        yield result


def fill_effects(
    model: Mixed,
    draw: Callable[[Points, np.random.Generator], Effects],
    points: Points,
    terms: int,
    rng: np.random.Generator,
    tick: Tick | None,
) -> Effects:
    """Draw effects a block of points at a time, straight into their arrays. Threads do not change the result."""
    effects = [np.empty((factor.size, len(points), factor.count)) for factor in model.factors]
    seed = rng.integers(2**63)

    def fill(block: slice) -> None:
        drawn = draw(points[block], np.random.default_rng([seed, block.start]))
        for whole, part in zip(effects, drawn, strict=True):
            whole[:, block] = part

    list(by_blocks(fill, len(points), terms, tick))
    return effects
