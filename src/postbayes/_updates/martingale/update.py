"""The `Martingale` update, which chooses a predictive rule and turns the rule's fit into an outcome."""

from dataclasses import KW_ONLY, dataclass

import pandas as pd

from postbayes._data.design_limits import DesignLimit
from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.model import Capability, Model
from postbayes._models.problem import Problem
from postbayes._objective.values import flatten_values
from postbayes._updates.base import Need, Outcome, Requirements, Update
from postbayes._updates.bootstrap import bare
from postbayes._updates.martingale.copula import Copula
from postbayes._updates.martingale.distributions import MartingalePredictor, check_row_loss, drop_failed_draws
from postbayes._updates.martingale.parametric import Parametric
from postbayes._updates.martingale.rows import Horizon
from postbayes._updates.martingale.rules import Predictive
from postbayes._updates.martingale.urn import Urn
from postbayes._validation import flag, whole_number
from postbayes.losses import Log, Loss


@dataclass(frozen=True)
class Martingale(Update):
    """A posterior with no prior: simulate the rows that were not seen, and compute the answer from them all.

    A predictive rule draws the next row, learns from it as if it were real, and goes on. Each such future ends
    in one distribution, and so in one draw of any of its properties. See `Posterior.curve` and
    `Posterior.minimiser`.

    Attributes:
        predictive: One of `predictives`, or a subclass of `predictives.Predictive`. By default `Copula()` with
            no model, and with a model `Parametric()`, or `Urn()` for a loss other than the log loss.
        loss: The draws are its minimisers. By default they are the model's parameters, or else the mean and sd.
        horizon: How many unseen rows there are. By default infinitely many, and 50 for each observed row where
            they are simulated one by one.
        forward: Simulate the rows one by one, in place of the rule's shortcut. It is far slower.

    Examples:
        >>> from postbayes import predictives
        >>> Martingale(predictives.Copula(0.9), horizon=5000)
        Martingale(Copula(rho=0.9), horizon=5000)

    References:
        Fong, Holmes and Walker (2023).
    """

    predictive: Predictive | None = None
    loss: Loss | None = None
    _: KW_ONLY
    horizon: int | None = None
    forward: bool = False

    def __post_init__(self) -> None:
        _check_rule(self.predictive)
        if self.loss is not None:
            check_row_loss("Martingale", self.loss)
            if self.predictive is not None:
                self.predictive._check_loss(self.loss)
        if self.horizon is not None:
            object.__setattr__(self, "horizon", whole_number("Martingale", "horizon", self.horizon, 1))
        object.__setattr__(self, "forward", flag("Martingale", "forward", self.forward))

    def __repr__(self) -> str:
        settings = {"loss": self.loss, "horizon": self.horizon, "forward": self.forward}
        shown = [] if self.predictive is None else [repr(self.predictive)]
        shown += [f"{name}={value!r}" for name, value in settings.items() if value]
        return f"Martingale({', '.join(shown)})"

    def _requires(self) -> Requirements:
        rule = self.predictive
        needs = [Need(Capability.PARAMETERS | Capability.BARE_ROWS, repr(self))]
        if rule is not None:
            needs += rule._needs()
            if not rule._uses_model:
                return Requirements(tuple(needs), without_sampler="Martingale", own_model=repr(rule))
        advice = (
            "A network's weights are not identified, so no predictive rule settles on them. Use Ensemble() "
            "or Variational(); for a flexible regression, Martingale(predictives.Copula()) on the formula."
        )
        needs += [Need(Capability.IDENTIFIED, refusal=advice), Need.of_loss(self.loss or Log())]
        return Requirements(tuple(needs), without_sampler="Martingale")

    def _design_limits(self, model: Model) -> list[DesignLimit]:
        rule = self.predictive or self._default_rule(has_parameters=Capability.PARAMETERS in model._offers)
        advice = "Use Bootstrap(), which takes every design"
        if not rule._takes_design:
            advice += ", or for one cluster column predictives.Urn()"
        return [DesignLimit(repr(rule), rule._takes_design, f"{advice}.")]

    def _run(self, problem: Problem, run: Run) -> Outcome:
        rule = self.predictive or self._default_rule(has_parameters=problem.has_parameters)
        if problem.smooths:
            raise ModelError(
                "Martingale has no prior to keep s() smooth. Use Bootstrap(), or write ns(x, 4)."
            )
        run.record.choose(predictive=repr(rule))
        horizon = Horizon(self.horizon, forward=self.forward or not rule._has_shortcut)
        if problem.has_parameters:
            return rule._fit_model(problem, self.loss or Log(), horizon, run)
        return self._summarise(rule._fit_columns(problem, horizon, run), problem, run)

    def _default_rule(self, *, has_parameters: bool) -> Predictive:
        if not has_parameters:
            return Copula()
        return Parametric() if self.loss is None or self.loss._is_log_loss else Urn()

    def _summarise(self, predictor: MartingalePredictor, problem: Problem, run: Run) -> Outcome:
        """Reduce each drawn distribution to the loss's minimiser, or to the rule's default statistics."""
        record, tick = run.record, run.progress.stage("Simulating")
        if self.loss is None:
            draws = predictor.default_draws(tick)
        else:
            record.choose(loss=repr(self.loss))
            draws, warning = drop_failed_draws(predictor.minimise(self.loss, tick), self.loss)
            if warning:
                record.warn(warning)
        labels = predictor.describe(draws, self.loss, record)
        names, values = flatten_values(draws, labels)
        bare.check_variation(names, values, record)
        predictor.withhold_intervals(self.loss, names, values, record)
        weights = pd.Series(1.0, problem.index[problem.units.present], name="weight")
        return Outcome(draws, weights, labels=labels, predictor=predictor)


def _check_rule(rule: object) -> None:
    if isinstance(rule, Predictive | None):
        return
    message = f"Martingale needs a rule such as predictives.Copula(), not {rule!r}."
    if isinstance(rule, type):
        message += " Add the brackets."
    if isinstance(rule, Loss):
        message += " Pass a loss as loss=."
    raise ModelError(message)
