"""Minus the log of Cox's partial likelihood."""

from typing import ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import on_device
from postbayes._errors import ModelError
from postbayes._models.compiled import State
from postbayes._models.problem import Problem
from postbayes._models.regression.cox.risk_sets import RiskSets
from postbayes._models.regression.cox.rows import errors_of, rows_of
from postbayes._models.regression.families.cox import RelativeHazard
from postbayes._validation import flag
from postbayes.losses._base import Loss, Scales, Scorer


class PartialLikelihood(Loss):
    r"""Minus the log partial likelihood of `family="cox"`, for which `Log()` stands there.

    Each event adds $\log \sum_j e^{\eta_j} - \eta_i$, with the sum over the rows of its stratum that are then at risk.
    Ties follow Efron's rule. The rows are coupled, so a row's own loss is the derivative of the total in its weight.

    Attributes:
        robust: Set gross errors aside first, as `Robust()` does.

    References:
        Cox (1972); Efron (1977); Bissiri, Holmes and Walker (2016).
    """

    robust: bool = eqx.field(static=True, default=False, kw_only=True)
    predictive: ClassVar[bool] = False
    _is_sum = False
    _is_sealed = True

    def __post_init__(self) -> None:
        self.robust = flag("PartialLikelihood", "robust", self.robust)

    def __repr__(self) -> str:
        return f"PartialLikelihood({'robust=True' if self.robust else ''})"

    def __call__(self, distribution: Distribution, y: Array) -> NoReturn:
        raise ModelError(
            "PartialLikelihood compares rows with each other, so it has no value for one row alone."
        )

    @property
    def _is_likelihood(self) -> bool:
        return True

    def _for_problem(self, problem: Problem) -> Loss:
        if not problem.is_partial:
            raise ModelError(
                f'{self!r} is the loss of Regression("Surv(time, event) ~ x", family="cox") alone.'
            )
        return self

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        rows, is_kept = rows_of(problem), problem.units.present
        if self.robust:
            is_kept = is_kept & ~errors_of(problem, rows)
            rows = rows_of(problem.with_frequency(problem.frequency * is_kept))
        return on_device(PartialScorer(rows.sets.padded(), 1.0 * is_kept, problem.units.loss_weights))


class PartialScorer(Scorer):
    """The partial likelihood on some rows.

    Attributes:
        kept: 1 for each row, or 0 if it is set aside.
        counts: The rows' own weights.
    """

    sets: RiskSets
    kept: np.ndarray
    counts: np.ndarray

    def __call__(self, state: State) -> Array:
        return self.row_losses(state, jnp.asarray(self.counts))

    def total(self, state: State, weights: Array) -> Array:
        rows, weights = state.sites[0].distribution, weights * self.kept
        assert isinstance(rows, RelativeHazard)
        # A constant cancels from η, so the largest that counts is made 0, and nothing overflows.
        eta = rows.eta - jax.lax.stop_gradient(jnp.where(weights > 0, rows.eta, -jnp.inf).max())
        eta = jnp.where(weights > 0, eta, 0)
        events = self.sets.event_sums(weights)
        # Σ d log S − Σ w δ η. With S as a share of all the weight, the total doubles when the weights do.
        shares = self.sets.sums(weights * jnp.exp(eta)) / weights.sum()
        return events @ jnp.log(jnp.where(events > 0, shares, 1)) - (weights * self.sets.is_event) @ eta

    def row_losses(self, state: State, weights: Array) -> Array:
        """Their gradients are minus the score residuals of Lin and Wei's (1989) sandwich."""
        return jax.grad(self.total, argnums=1)(state, weights)

    def weights(self, state: State) -> Array:
        return jnp.asarray(self.kept)

    @property
    def effort(self) -> int:
        return 4
