"""The interface of an update: what it requires of a model, and what it returns.

The updates are public classes, so their methods have a leading underscore although other packages call them.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from postbayes._data.design_limits import ANY_DESIGN, DesignLimit
from postbayes._data.rows import Rows
from postbayes._data.tables.sources import is_dask
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.mixed.model import Mixed
from postbayes._models.model import Capability, Model
from postbayes._models.prediction import Predictor
from postbayes._models.problem import Labels, Problem
from postbayes._objective import propriety
from postbayes._objective.mixed.sampling import MixedDraws
from postbayes._objective.mixed.screening import Outliers
from postbayes._objective.objective import Objective, row_weights
from postbayes._objective.rates.base import Rate
from postbayes._objective.robust.residuals import Band
from postbayes._objective.task import Task
from postbayes._objective.values import named_values
from postbayes.losses._base import Loss

_FEW_DRAWS = 128

Predicts = Literal["response", "centre", "decision"]
"""What a fit can predict: a new response with its distribution, or only the number that its loss fitted."""


class Need(NamedTuple):
    """One thing that an update needs of a model.

    Attributes:
        any_of: The model must offer at least one of these.
        asker: The update or the loss that needs it, for the model to name in its own refusal.
        refusal: The whole message, where the update can give better advice than the model.
    """

    any_of: Capability
    asker: str = ""
    refusal: str = ""

    @classmethod
    def of_loss(cls, loss: Loss) -> "Need":
        """What a loss needs. On bare rows an update supplies a model that suits it."""
        return cls(loss._takes | Capability.BARE_ROWS, repr(loss))


@dataclass(frozen=True)
class Requirements:
    """What an update declares, so that a fit that makes no sense is refused before anything compiles.

    Attributes:
        needs: The first that a model does not meet gives the message.
        without_sampler: The update's name, if it runs no sampler and so takes no `engine`.
        own_model: The name of its rule, if that is a model of its own and wants only the columns bound.
        needs_only_sums: Whether it needs nothing of the rows but sums over them, which partitions can give.
    """

    needs: tuple[Need, ...]
    without_sampler: str | None = None
    own_model: str | None = None
    needs_only_sums: bool = False


@dataclass(frozen=True)
class Fitted:
    """The rows and the log density behind a fit, for whatever has to look at them again.

    Attributes:
        task: The problem and the loss.
        objective: The posterior that was sampled, calibration included.
        theta: The unconstrained draws.
        mode: The one mode around which they lie, if there is one.
        is_gibbs: Whether the draws follow the objective, so that reweighting them means something.
        is_calibrated: Whether draws that do not follow it have a spread that holds when the model is wrong.
        band: Outside it a robust fit sets rows aside, if it does so. Their weight in `objective` is 0.
        with_tails: The draws after they were given Student's tails or calibrated by groups, if they were. Those do
            not follow the objective.
        outliers: What `Robust()` discounted beside group terms. The objective has their rows' weights, but its prior
            on the effects lacks their groups' extra covariance.
    """

    task: Task
    objective: Objective
    theta: np.ndarray
    mode: np.ndarray | None
    is_gibbs: bool = True
    is_calibrated: bool = False
    band: Band | None = None
    with_tails: np.ndarray | None = None
    outliers: Outliers | None = None

    @property
    def reported(self) -> np.ndarray:
        """The unconstrained form of the draws that the user gets."""
        return self.theta if self.with_tails is None else self.with_tails

    @cached_property
    def mixed(self) -> Mixed:
        """For a log loss with group terms, the model whose posterior `theta` follows."""
        model = Mixed.of(self.task.problem)
        model = replace(model, weights=float(self.objective.rate) * model.weights)
        return model if self.outliers is None else self.outliers.applied_to(model)


class WithoutEffects(NamedTuple):
    """A mixed model's fit as its bags need it, which is far less than `Fitted`.

    Attributes:
        phi: The reported draws of φ.
        ordinary: The posterior before any calibration. It gives the effects that go with any φ.
    """

    phi: np.ndarray
    ordinary: MixedDraws


@dataclass(frozen=True)
class Outcome:
    """What an update returns. It has `fitted`, `deferred` or `predictor`.

    Attributes:
        draws: By the user's names, draws first and chain after chain.
        weights: How far each row was believed.
        rate: The scalar learning rate.
        predicts: What the draws can predict.
        chains: How many chains of equal length the draws form.
        diagnostics: Convergence measures by scalar name; it has no columns where they mean nothing.
        labels: The labels of the axes of any draws that are not parameters of the problem.
        fitted: The rows and the log density, for a model with parameters. Of partitions it has a sample.
        deferred: What makes `fitted` from a slice of the draws when it is needed, where that takes as much memory
            again as the draws.
        without_effects: The draws of φ, if a mixed model was fitted by its marginal likelihood.
        predictor: What answers for the fit, if there are no parameters.
    """

    draws: dict[str, np.ndarray]
    weights: pd.Series
    rate: float = 1.0
    predicts: Predicts = "response"
    chains: int = 1
    diagnostics: pd.DataFrame = field(default_factory=pd.DataFrame)
    labels: Labels = field(default_factory=dict)
    fitted: Fitted | None = None
    deferred: Callable[[slice], Fitted] | None = None
    without_effects: WithoutEffects | None = None
    predictor: Predictor | None = None

    @cached_property
    def on_rows(self) -> Fitted | None:
        """`fitted`, whether or not it was deferred."""
        if self.deferred is None:
            return self.fitted
        with float64():
            return self.deferred(slice(None))

    @cached_property
    def on_rows_thinned(self) -> Fitted | None:
        """`on_rows` for whatever reads only a few draws. If it was deferred, it has not many more than those."""
        if self.deferred is None:
            return self.fitted
        count = len(next(iter(self.draws.values())))
        with float64():
            return self.deferred(slice(None, None, max(1, count // _FEW_DRAWS)))


class Update(abc.ABC):
    """A rule that turns a prior and data into a posterior."""

    _is_bayes: ClassVar[bool] = False
    """Whether it is Bayes' rule itself."""

    @abc.abstractmethod
    def _requires(self) -> Requirements:
        """What the update needs of a model, whatever the data."""

    @abc.abstractmethod
    def _run(self, problem: Problem, run: Run) -> Outcome:
        """Compute the posterior of a problem whose model meets the requirements."""

    def _design_limits(self, model: Model) -> list[DesignLimit]:
        """What limits the sampling designs that the update takes on this model. By default, only its rule does."""
        if self._is_bayes:
            advice = (
                "Its intervals would treat a weighted row as so many observations. Use Calibrated(), or leave the "
                "update out. If the weights count copies of each row, pass them as frequency."
            )
            return [DesignLimit("Bayes()", tuple(name for name in ANY_DESIGN if name != "weights"), advice)]
        rule = getattr(self, "rate", None)
        return [rule._design_limit] if isinstance(rule, Rate) else []

    @property
    def _on_all_rows(self) -> "Update":
        """The update whose fit to all the rows gives the rate and the rows' weights."""
        return self

    def _bind(self, model: Model, rows: Rows, record: Record) -> Problem:
        """Bind a model to its rows, in the form that suits the update best."""
        return model._bind(rows, record)

    def _fit_effects(self, problem: Problem, record: Record) -> Problem:
        """The problem with its absorbed fixed effects fitted as this update needs them."""
        raise ModelError(
            f"{self!r} takes no fixed effects after a bar. Use Calibrated(), Robust(), Bayes(), Power, Gibbs, "
            "Bootstrap or Bagged, or write the effects as predictors, as in y ~ x + factor(g)."
        )

    @property
    def _takes_frailty(self) -> bool:
        """Whether it can fit Cox's model with group terms, whose effects no sandwich or minimiser allows for."""
        return self._is_bayes

    @property
    def _stated_loss(self) -> Loss | None:
        """The loss that the update was given, if it takes one."""
        return getattr(self._on_all_rows, "loss", None)

    @property
    def _calibrates_log_loss(self) -> bool:
        """Whether it fits the log loss, and takes the width of its intervals from the rows and not from the model."""
        return False

    @property
    def _rate_for_simulations(self) -> float | None:
        """The fixed rate for which a loaded fit must prepare a simulated loss again."""
        return None

    @property
    def _minimises_loss_alone(self) -> bool:
        """Whether its draws are minimisers of the reweighted rows' loss, with no prior of any kind."""
        return False


def check_update(update: Any) -> None:
    """Refuse anything that is not an update, and say what was probably meant."""
    if isinstance(update, type) and issubclass(update, Update):
        raise ModelError(f"update needs its brackets: {update.__name__}().")
    if not isinstance(update, Update):
        raise ModelError(f"update must be one such as Bayes(), Robust() or Gibbs(loss), not {update!r}.")


def refusal(model: Model, update: Update, engine: str = "auto", rows: Rows | None = None) -> str | None:
    """Why this model, update, engine and kind of data do not combine, with what would work. None if they do."""
    side, requirements = () if rows is None else rows.side, update._requires()
    if model._design_limit and (reason := model._design_limit.refusal(side)):
        return reason
    for need in requirements.needs:
        if not need.any_of & model._offers:
            return need.refusal or model._refusal(need.asker)
    for limit in update._design_limits(model):
        if reason := limit.refusal(side):
            return reason
    if engine != "auto" and requirements.without_sampler:
        return f'engine="{engine}" chooses a sampler, and {requirements.without_sampler} takes none. Leave it out.'
    # A file can be read whole instead, but a Dask DataFrame may be far too large for that.
    if rows is not None and is_dask(rows.data):
        obstacle = obstacle_to_partitions(model, update, engine, rows)
        if obstacle is not None:
            return (
                f"A Dask DataFrame is fitted where its partitions lie, and {obstacle}. If the columns used fit in "
                "memory, call .compute() on it first."
            )
    return None


def obstacle_to_partitions(model: Model, update: Update, engine: str, rows: Rows) -> str | None:
    """Why this fit cannot be made by passes over partitions, as a clause about such a fit. None if it can."""
    if obstacle := model._obstacle_to_partitions():
        return obstacle
    if not update._requires().needs_only_sums:
        return (
            f"that cannot do {update!r}. It can do Bayes, Power, Gibbs and Robust, with a loss for each row, "
            "at a fixed rate or by the sandwich"
        )
    if obstacle := rows.obstacle_to_partitions():
        return obstacle
    return None if engine in ("auto", "independence") else f'that cannot use the engine "{engine}"'


def believed_weights(task: Task, objective: Objective, points: np.ndarray) -> pd.Series:
    """How far the loss believes each row that is not masked, on average over these parameter vectors."""
    units = task.problem.units
    if task.loss._is_log_loss:
        weights = np.ones(len(units.index))
    else:
        weights = row_weights(objective, points[:1] if task.loss._is_score_loss else points)
    return pd.Series(weights[units.present], units.index[units.present], name="weight")


def predicts(task: Task) -> Predicts:
    """What a fit of this task can predict."""
    if task.loss.predictive and not task.problem.model.fixed:
        return "response"
    return "decision" if task.loss._is_margin_loss else "centre"


def outcome_of(fitted: Fitted, typical: np.ndarray) -> Outcome:
    """The outcome of draws that are no Markov chains. The rows are judged at the `typical` points."""
    task = fitted.task
    propriety.check_draws(task, fitted.objective, fitted.theta)
    return Outcome(
        draws=named_values(task.problem, fitted.theta),
        weights=believed_weights(task, fitted.objective, typical),
        rate=float(fitted.objective.rate),
        predicts=predicts(task),
        fitted=fitted,
    )


def describe_mixture(record: Record) -> None:
    """Say that the draws are those of a prediction-centric fit."""
    record.choose(kind="prediction-centric distribution")
    record.note(
        "The spread of these draws is that of the mixture which predicts best. It does not shrink to a "
        "true value, and its intervals are not credible intervals."
    )


def update_text(update: Any) -> str:
    """The call that makes an update, without its defaults. Arguments go by position for as long as they can."""
    shown = []
    for position, setting in enumerate(fields(update)):
        value = getattr(update, setting.name)
        if type(value) is not setting.default_factory and value != setting.default:
            by_position = position == len(shown) and not setting.kw_only
            shown.append(repr(value) if by_position else f"{setting.name}={value!r}")
    return f"{type(update).__name__}({', '.join(shown)})"
