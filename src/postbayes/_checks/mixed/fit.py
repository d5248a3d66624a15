"""A mixed model with draws of its posterior, from a finished fit or made for the purpose."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from postbayes._engines.run import Run
from postbayes._models.mixed.coordinates import Effects, Points
from postbayes._models.mixed.elimination import Elimination
from postbayes._models.mixed.laplace import Laplace
from postbayes._models.mixed.marginal import Integral, Marginal
from postbayes._models.mixed.model import Mixed, has_group_terms
from postbayes._models.mixed.quadrature import Quadrature
from postbayes._objective.leave_out import thin_draws
from postbayes._objective.mixed.sampling import can_integrate, draw
from postbayes._objective.mixed.screening import Outliers
from postbayes._objective.task import Task
from postbayes._objective.values import model_values
from postbayes._results.result import Result


@dataclass(frozen=True, eq=False)
class MixedFit:
    """Draws of φ under a mixed model's likelihood.

    Attributes:
        model: With any rate in its weights, and without any outliers that were discounted.
        phi: Draws of its posterior.
        reported: Those that the user got, which differ if they were calibrated.
        sampled_effects: Gives the effects of the draws at some positions.
        outliers: What `Robust()` found, if it made the draws.
    """

    task: Task
    model: Mixed
    phi: np.ndarray
    reported: np.ndarray
    sampled_effects: Callable[[np.ndarray], Effects]
    outliers: Outliers | None = None

    @classmethod
    def of(cls, result: Result) -> Self | None:
        """The draws of a fit that has its rows. None unless it has group terms and follows their likelihood."""
        fitted = result.rows.fitted("check")
        task = fitted.task
        if not (has_group_terms(task.problem) and task.loss._is_log_loss and fitted.is_gibbs):
            return None
        model = fitted.mixed
        positions = model.coordinates.positions

        def effects(chosen: np.ndarray) -> Effects:
            return model.coordinates.effects_of(model_values(task.problem, fitted.theta[chosen]))

        phi, reported = fitted.theta[:, positions], fitted.reported[:, positions]
        return cls(task, model, phi, reported, effects, fitted.outliers)

    @classmethod
    def drawn(cls, model: Mixed, task: Task, draws: int, engine: str = "auto") -> Self:
        """New draws, which are always the same.

        Raises:
            FitError: If the engine fails.
        """
        sample = draw(model, replace(task, run=Run.quiet(draws, engine=engine)))
        phi = sample.draws.theta

        def effects(chosen: np.ndarray) -> Effects:
            return [own[:, chosen] for own in sample.effects(phi, np.random.default_rng(0))]

        return cls(task, model, phi, phi, effects)

    @cached_property
    def centre(self) -> Points:
        """The median of the draws."""
        return self.model.coordinates.at(np.median(self.phi, axis=0)[None])

    @cached_property
    def marginal(self) -> Marginal:
        """The likelihood of φ."""
        return self.marginal_of(self.model)

    def marginal_of(self, model: Mixed) -> Marginal:
        """The likelihood of φ under the same model with other weights, for values of φ near these draws."""
        if can_integrate(model):
            return Elimination(model) if model.rows.is_normal else Quadrature.around(model, self.centre)
        return Laplace(model, self.sampled_effects(np.zeros(1, dtype=int)))

    def points(self, most: int) -> Points:
        """At most so many of the draws."""
        return self.model.coordinates.at(thin_draws(self.phi, most))

    def effects(self, most: int) -> Effects:
        """The effects that go with `points`."""
        if isinstance(self.marginal, Integral):
            return self.marginal.draw_effects(self.points(most), np.random.default_rng(0))
        return self.sampled_effects(thin_draws(np.arange(len(self.phi)), most))
