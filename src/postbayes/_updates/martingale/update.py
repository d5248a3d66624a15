"""Martingale posteriors, by predictive resampling."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import pandas as pd

from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective.task import prepare, refuse_unassigned
from postbayes._objective.values import flatten_values
from postbayes._updates.base import Fitted, Need, Outcome, Requirements, Update, outcome_of
from postbayes._updates.bootstrap import bare, dirichlet
from postbayes._updates.bootstrap.dirichlet import Scheme
from postbayes._updates.bootstrap.update import Bootstrap
from postbayes._updates.martingale import parametric, urn
from postbayes._updates.martingale.answers import checked_loss, without_failures
from postbayes._updates.martingale.future import Future
from postbayes._updates.martingale.predictive import Predictive
from postbayes._updates.martingale.rules import BuiltIn, Copula, Parametric, Urn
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
        if not isinstance(self.predictive, Predictive | None):
            hint = " Add the brackets." * isinstance(self.predictive, type)
            hint += " Pass a loss as loss=." * isinstance(self.predictive, Loss)
            raise ModelError(
                f"Martingale needs a rule such as predictives.Copula(), not {self.predictive!r}.{hint}"
            )
        if self.loss is not None:
            checked_loss("Martingale", self.loss)
        if isinstance(self.predictive, Parametric) and not self._is_log:
            raise ModelError(
                f"Parametric() gives the model's own parameters, which minimise the log loss and not {self.loss!r}. "
                "Use predictives.Urn()."
            )
        if self.horizon is not None:
            object.__setattr__(self, "horizon", whole_number("Martingale", "horizon", self.horizon, 1))
        object.__setattr__(self, "forward", flag("Martingale", "forward", self.forward))

    def __repr__(self) -> str:
        shown = [repr(self.predictive)] * (self.predictive is not None)
        shown += [
            f"{name}={value!r}" for name in ("loss", "horizon", "forward") if (value := getattr(self, name))
        ]
        return f"Martingale({', '.join(shown)})"

    @property
    def _is_log(self) -> bool:
        return self.loss is None or self.loss._is_log_loss

    def _future(self, count: int) -> Future:
        """The rows to simulate after so many observed ones. The user's own rule has no shortcut."""
        is_own = not isinstance(self.predictive, BuiltIn | None)
        return Future.of(count, self.horizon, forward=self.forward or is_own)

    def _requires(self) -> Requirements:
        rule = self.predictive
        needs = [Need(Capability.PARAMETERS | Capability.BARE_ROWS, repr(self))]
        if rule is not None:
            needs += rule._needs()
        if rule is not None and not rule._uses_model:
            return Requirements(tuple(needs), without_sampler="Martingale", own_model=repr(rule))
        advice = (
            "A network's weights are not identified, so no predictive rule settles on them. Use Ensemble() "
            "or Variational(); for a flexible regression, Martingale(predictives.Copula()) on the formula."
        )
        needs += [Need(Capability.IDENTIFIED, refusal=advice), Need.of_loss(self.loss or Log())]
        return Requirements(tuple(needs), without_sampler="Martingale")

    def _run(self, problem: Problem, run: Run) -> Outcome:
        rule = self.predictive or self._default_rule(problem)
        run.record.choose(predictive=repr(rule))
        if not problem.has_parameters:
            return self._on_bare_rows(rule, problem, run)
        if isinstance(rule, Parametric):
            return self._parametric(rule, problem, run)
        future = self._future(dirichlet.count_units(problem.units))
        outcome = _UrnOnModel(self.loss or Log(), widen=False, future=future)._run(problem, run)
        future.report(run.record, run.record.choices["engine"])
        return outcome

    def _default_rule(self, problem: Problem) -> Predictive:
        if not problem.has_parameters:
            return Copula()
        return Parametric() if self._is_log else Urn()

    def _on_bare_rows(self, rule: Predictive, problem: Problem, run: Run) -> Outcome:
        """The posterior of a rule that reads the columns themselves."""
        answers, record = rule._fit(problem, run, self._future), run.record
        tick = run.progress.stage("Simulating")
        if self.loss is None:
            draws = answers.statistics(tick)
        else:
            record.choose(loss=repr(self.loss))
            draws, doubt = without_failures(answers.minimisers(self.loss, tick), self.loss)
            if doubt:
                record.warn(doubt)
        labels = answers.describe(draws, self.loss, record)
        names, values = flatten_values(draws, labels)
        bare.check_variation(names, values, record)
        answers.withhold_intervals(self.loss, names, values, record)
        weights = pd.Series(1.0, problem.index[problem.units.present], name="weight")
        return Outcome(draws, weights, labels=labels, predictor=answers)

    def _parametric(self, rule: Parametric, problem: Problem, run: Run) -> Outcome:
        refuse_unassigned(problem)
        if problem.units.is_clustered or (problem.scale != 1).any():
            raise ModelError(
                "Parametric() simulates independent rows from the model as it stands, so it cannot honour clusters "
                "or a scaled likelihood. Use predictives.Urn()."
            )
        run.progress.stage("Finding a start")
        task = prepare(problem, Log(), run)
        future = self._future(problem.count)
        theta, mode = parametric.sample(task, future, rule.steps)
        run.record.choose(priors={})
        run.record.note(
            "The prior is not used, and the spread is the model's own: it holds only if the model does."
        )
        return outcome_of(Fitted(task, task.objective, theta, mode, is_gibbs=False), mode[None])


@dataclass(frozen=True, kw_only=True)
class _UrnOnModel(Bootstrap):
    """The bootstrap, with the urn's weights at the horizon in place of their limit."""

    future: Future

    def _scheme(self) -> Scheme:
        return replace(super()._scheme(), reweigh=partial(urn.up_to, self.future))
