"""Losses that are no sum over rows, since they compare the model with the sample as a whole."""

import abc
from typing import Any, ClassVar

import numpy as np
from jax import Array

from postbayes._models.compiled import State
from postbayes.losses._base import Scorer


class PooledScorer(Scorer):
    """n times a discrepancy between the model and the weighted rows.

    A row's "loss" is the slope of that total in its weight. These slopes add up to the total, and their
    gradients give the sandwich the variance that a pairwise loss needs.

    Attributes:
        counts: The rows' own weights.
    """

    counts: Any
    is_pooled: ClassVar[bool] = True

    def __call__(self, state: State) -> Array:
        return self.under(state, self.counts)

    @abc.abstractmethod
    def under(self, state: State, weights: Array) -> Array: ...

    @abc.abstractmethod
    def joined_by(self, points: np.ndarray) -> "PooledScorer":
        """The same loss with further rows, of weight 0."""
