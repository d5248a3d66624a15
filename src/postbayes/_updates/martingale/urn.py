"""The Pólya urn, in which each new row copies one of those before it. Its limit is the Bayesian bootstrap."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from postbayes._data.rows import present_rows
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import FitWarning
from postbayes._models.bare import numeric_matrix
from postbayes._models.problem import Problem
from postbayes._updates.base import Need, Outcome
from postbayes._updates.bootstrap import bare
from postbayes._updates.bootstrap.bare_errors import widen_bare_draws
from postbayes._updates.bootstrap.dirichlet import Scheme, Weighting, count_units
from postbayes._updates.bootstrap.update import Bootstrap
from postbayes._updates.bootstrap.widening import Widening, beyond_the_rows, check_level
from postbayes._updates.martingale.distributions import Draws, RandomWeights, check_row_loss
from postbayes._updates.martingale.rows import Columns, Future, Horizon, batch_size, new_seed
from postbayes._updates.martingale.rules import BuiltIn
from postbayes.losses import Log, Loss


@dataclass(frozen=True, repr=False)
class Urn(BuiltIn):
    """Each new row copies one of the rows before it. At an infinite horizon this is the Bayesian bootstrap.

    It takes bare values, or any model and loss that `Bootstrap` takes. With `cluster`, whole clusters are
    copied, and a horizon counts clusters.
    """

    _uses_model: ClassVar[bool] = True
    _takes_design: ClassVar[tuple[str, ...]] = ("cluster",)

    def _needs(self) -> tuple[Need, ...]:
        return ()

    def _fit_columns(self, problem: Problem, horizon: Horizon, run: Run) -> "UrnFit":
        table, units = present_rows(problem.data.table, problem.units)
        columns, values = Columns(tuple(table)), numeric_matrix(table)
        future = horizon.after(count_units(units))
        future.report(run.record, "Dirichlet weights")
        return UrnFit(columns, future, new_seed(run.rng), run.draws, values, units.frequency, units.cluster)

    def _fit_model(self, problem: Problem, loss: Loss, horizon: Horizon, run: Run) -> Outcome:
        future = horizon.after(count_units(problem.units))
        outcome = _UrnBootstrap(loss, widen=False, future=future)._run(problem, run)
        future.report(run.record, run.record.choices["engine"])
        return outcome


@dataclass(frozen=True, kw_only=True)
class _UrnBootstrap(Bootstrap):
    """The bootstrap, with the urn's weights at the horizon in place of their limit."""

    future: Future

    def _scheme(self) -> Scheme:
        return replace(super()._scheme(), reweigh=partial(_weighting_at_horizon, self.future))


@dataclass(frozen=True)
class _UrnCounts(Weighting):
    """How often each unit occurs among the observed and the future ones, scaled to the bootstrap's mean.

    The copies that the urn adds are Multinomial(horizon, p), with p ~ Dirichlet(the observed copies).
    """

    horizon: int = 1
    forward: bool = False

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if self.forward:
            size = batch_size(count, self.horizon / 4, count)
            sizes = [min(size, count - start) for start in range(0, count, size)]
            added = np.concatenate([self._run_urn(rng, draws) for draws in sizes])
        else:
            gammas = rng.standard_gamma(self.shapes, (count, self.shapes.size))
            added = rng.multinomial(self.horizon, gammas / gammas.sum(axis=1, keepdims=True))
        return self.of_rows((self.shapes + added) / (1 + self.horizon / self.shapes.sum()))

    def _run_urn(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """The copies added to each unit, (draws, units), one ball at a time."""
        observed = np.repeat(np.arange(self.shapes.size), self.shapes.astype(int))
        balls = np.tile(np.pad(observed, (0, self.horizon))[:, None], draws)
        every_draw = np.arange(draws)
        for count in range(len(observed), len(balls)):
            balls[count] = balls[rng.integers(count, size=draws), every_draw]
        added = balls[len(observed) :].T
        return np.array([np.bincount(units, minlength=self.shapes.size) for units in added])


def _weighting_at_horizon(future: Future, limit: Weighting) -> Weighting:
    if future.horizon is None:
        return limit
    return _UrnCounts(
        limit.shapes, limit.codes, limit.factors, horizon=future.horizon, forward=future.forward
    )


@dataclass(frozen=True, eq=False)
class UrnFit(RandomWeights):
    """The urn on bare values, with their frequencies and the codes of their clusters."""

    frequency: np.ndarray
    cluster: np.ndarray | None

    tag: ClassVar[str | None] = "UrnFit"

    @property
    def _limit(self) -> Weighting:
        """The weights at an infinite horizon."""
        return Weighting.of(Units.of(self.frequency, self.cluster))

    def weighting(self) -> Weighting:
        return _weighting_at_horizon(self.future, self._limit)

    def draw_weights(self, rng: np.random.Generator, size: int) -> np.ndarray:
        weights = self.weighting().draw(rng, size)
        return weights / weights.sum(axis=1, keepdims=True)

    def checked_levels(self, levels: np.ndarray) -> np.ndarray:
        warning = beyond_the_rows(super().checked_levels(levels), self.frequency.sum())
        if warning:
            warnings.warn(warning, FitWarning, stacklevel=2)
        return levels

    def minimiser(self, loss: Any) -> Draws:
        check_row_loss("minimiser", loss)
        if loss._quantile_level is not None:
            self.checked_levels(np.array([loss._quantile_level]))
        return super().minimiser(loss)

    def withhold_intervals(
        self, loss: Loss | None, names: list[str], draws: np.ndarray, record: Record
    ) -> None:
        """Give no interval where the rows are too few. The draws are not widened, since curves must match them."""
        loss, limit = loss or Log(), self._limit
        check_level(loss, self.frequency.sum(), 1, names, record)
        estimator = bare.loss_estimator(loss, self.values, self.columns.names, limit)
        widening = Widening(Units.of(self.frequency, self.cluster), names, record, widens=False)
        widen_bare_draws(loss, estimator.solver, limit, draws, widening)
