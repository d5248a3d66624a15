"""The penalty of a regression's smooths.

A smooth's columns are ordinary columns of the design matrix. All but the first have coefficients u with a Normal prior
of one precision, P, which `_objective.smoothness` chooses. That prior is the one that a loss cannot do without, so an
objective adds it to the loss, as φ P |u|² / 2. The *dispersion* φ is one over the rate that suits the loss.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import numpy as np

from postbayes._data.formulas import SmoothTerm

AnyArray = Any
"""An array of NumPy's or JAX's."""


class Roughness(eqx.Module):
    """The penalised coefficients as a function of the model's vector, u = origin + matrix @ θ, and their penalty.

    Attributes:
        matrix: It has a column for each of the regression's coefficients, which come first in the vector.
        members: 1 where a smooth has a coefficient, shaped (smooths, penalised coefficients).
        precisions: Each smooth's P. They are 0 until they have been chosen.
        dispersions: Each smooth's φ.
    """

    origin: AnyArray
    matrix: AnyArray
    members: AnyArray
    precisions: AnyArray
    dispersions: AnyArray

    @classmethod
    def of(
        cls, terms: Sequence[SmoothTerm], names: Sequence[str], origin: np.ndarray, jacobian: np.ndarray
    ) -> Self:
        """The smooths of a regression whose coefficients have these names, and are `origin + jacobian @ θ`."""
        rows = [names.index(name) for term in terms for name in term.penalised]
        members = np.repeat(np.eye(len(terms)), [len(term.penalised) for term in terms], axis=1)
        return cls(origin[rows], jacobian[rows], members, np.zeros(len(terms)), np.ones(len(terms)))

    def __call__(self, theta: AnyArray) -> AnyArray:
        """The penalty at a vector, or at each row of several."""
        return self.coefficients(theta) ** 2 @ self.weights / 2

    def coefficients(self, theta: AnyArray) -> AnyArray:
        """The penalised coefficients u."""
        return self.origin + theta[..., : self.matrix.shape[1]] @ self.matrix.T

    @property
    def weights(self) -> AnyArray:
        """φ P for each of those."""
        return (self.dispersions * self.precisions) @ self.members

    def at(self, precisions: np.ndarray, dispersions: np.ndarray | float = 1.0) -> Self:
        """The same smooths in NumPy, with another penalty."""
        arrays = {name: np.asarray(getattr(self, name)) for name in ("origin", "matrix", "members")}
        precisions = np.asarray(precisions)
        return replace(
            self, **arrays, precisions=precisions, dispersions=dispersions * np.ones(precisions.size)
        )

    @property
    def positions(self) -> np.ndarray:
        """Each penalised coefficient's own place in the vector. The matrix is upper triangular there."""
        return np.argmax(np.asarray(self.matrix) != 0, axis=1)

    def light_penalties(self, curvatures: np.ndarray) -> np.ndarray:
        """The φ P that about halve each smooth's roughest curve, from the diagonal of the loss's Hessian."""
        matrix, positions = np.asarray(self.matrix), self.positions
        information = curvatures[positions] / matrix[np.arange(len(matrix)), positions] ** 2
        return np.array([information[own > 0].min() for own in np.asarray(self.members)])

    def moves(self, directions: np.ndarray) -> np.ndarray:
        """How far each column of `directions`, a move of the model's vector, moves u."""
        return np.asarray(self.matrix) @ directions[: self.matrix.shape[1]]

    def gradient(self, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The penalty's gradient along these directions."""
        own = self.on_host
        return (own.weights * own.coefficients(theta)) @ self.moves(directions)

    def hessian(self, directions: np.ndarray) -> np.ndarray:
        """The penalty's Hessian S along these directions."""
        moves = self.moves(directions)
        return moves.T * self.on_host.weights @ moves

    def score_root(self, directions: np.ndarray) -> np.ndarray:
        """A matrix B for which Bᵀ B = φ S. That is the covariance of the gradient over the curves that the prior gives.

        It is the penalty's part of the sandwich's meat, and makes a band allow for the bias of smoothing.
        """
        own = self.on_host
        return np.sqrt(own.weights * (own.dispersions @ own.members))[:, None] * self.moves(directions)

    @property
    def on_host(self) -> Self:
        """The same with NumPy's arrays."""
        return self.at(self.precisions, np.asarray(self.dispersions))
