"""Martingale posteriors, by predictive resampling."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.problem import Problem, RowOptions
from postbayes._objective.task import Run, prepare, refuse_unassigned
from postbayes._objective.values import flattened
from postbayes._updates.base import Fitted, Outcome, Update
from postbayes._updates.bootstrap import doubts, tables
from postbayes._updates.bootstrap.sampling import Scheme
from postbayes._updates.bootstrap.update import Bootstrap
from postbayes._updates.martingale import parametric, urn
from postbayes._updates.martingale.answers import REMOTE, Answers, checked_loss, without_failures
from postbayes._updates.martingale.future import Future
from postbayes._updates.martingale.predictive import Predictive
from postbayes._updates.martingale.quantiles.fitting import QuantileFit
from postbayes._updates.martingale.quantiles.recursion import SHOWN
from postbayes._updates.martingale.rules import BuiltIn, Copula, Parametric, Urn
from postbayes._updates.unsampled import outcome_of, refuse_engine
from postbayes._validation import flag, whole_number
from postbayes.losses import Custom, Log, Loss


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
        return self.loss is None or type(self.loss) is Log

    def _future(self, count: int) -> Future:
        """The rows to simulate after so many observed ones. The user's own rule has no shortcut."""
        is_own = not isinstance(self.predictive, BuiltIn | None)
        return Future.of(count, self.horizon, forward=self.forward or is_own)

    def _is_standalone(self, model: Any) -> bool:
        return model is None or not isinstance(self.predictive, Urn | Parametric | None)

    def _run_alone(self, model: Any, table: pd.DataFrame, options: RowOptions, run: Run) -> Outcome:
        rule = self._begin(self.predictive or Copula(), run)
        answers, index = rule._fit(model, table, options, run, self._future)
        tick, record = run.progress.stage("Simulating"), run.record
        if self.loss is None:
            draws = answers.statistics(tick)
        else:
            record.choose(loss=repr(self.loss))
            draws, doubt = without_failures(answers.minimisers(self.loss, tick), self.loss)
            if doubt:
                record.warn(doubt)
        labels = self._describe(answers, draws, record)
        names, values = flattened(draws, labels)
        tables.check_variation(names, values, record)
        if isinstance(answers, urn.UrnFit):
            answers.withhold_narrow(self.loss or Log(), names, values, record)
        if isinstance(answers, QuantileFit):
            doubts.check_level(self.loss, answers.future.count, 1, names, record)
            answers.withhold_unreached(self.loss, record)
        weights = pd.Series(1.0, index, name="weight")
        return Outcome(draws, 1, pd.DataFrame(), weights, 1.0, "response", None, answers)

    def _run(self, problem: Problem, run: Run) -> Outcome:
        if problem.opaque:
            raise ModelError(
                "A network's weights are not identified, so no predictive rule settles on them. Use Ensemble() "
                "or Variational(); for a flexible regression, Martingale(predictives.Copula()) on the formula."
            )
        rule = self._begin(self.predictive or (Parametric() if self._is_log else Urn()), run)
        if isinstance(rule, Parametric):
            return self._parametric(rule, problem, run)
        future = self._future(doubts.count_units(problem.frequency, problem.cluster))
        outcome = _UrnOnModel(self.loss or Log(), widen=False, future=future)._run(problem, run)
        future.report(run.record, run.record.choices["engine"])
        return outcome

    def _begin(self, rule: Predictive, run: Run) -> Predictive:
        refuse_engine("Martingale", run)
        run.record.choose(predictive=repr(rule))
        return rule

    def _parametric(self, rule: Parametric, problem: Problem, run: Run) -> Outcome:
        refuse_unassigned(problem)
        if problem.cluster is not None or (problem.scale != 1).any():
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

    def _describe(self, answers: Answers, draws: dict[str, np.ndarray], record: Record) -> dict[str, Any]:
        """Say what the draws are of, and give the labels of their axes."""
        columns, labels, response = answers.columns, {}, answers.columns.names[-1]
        if isinstance(answers, QuantileFit):
            if columns.spans and self.loss is None:
                labels = dict.fromkeys(draws, (tuple(f"{level:g}" for level in SHOWN),))
        elif columns.typical is not None:
            row = ", ".join(f"{name} = {column.iloc[0]}" for name, column in columns.typical.items())
            record.note(f'The draws describe "{response}" at {row}. predict and curve take other rows.')
            if answers.is_remote(columns.predictors(None)[None])[0]:
                record.warn(f"The draws are for the predictors' middle values, which lie {REMOTE}")
        elif len(columns.names) > 1 and not isinstance(self.loss, Custom):
            by_column = {"mean", "sd", "quantile", "location"}
            labels = {
                name: (columns.names,)
                for name, each in draws.items()
                if name in by_column and each.shape[1:] == (len(columns.names),)
            }
        if columns.levels:
            record.note(f'The probability is that "{response}" is {columns.levels[1]}.')
        record.choose(labels=labels)
        return labels


@dataclass(frozen=True, kw_only=True)
class _UrnOnModel(Bootstrap):
    """The bootstrap, with the urn's weights at the horizon in place of their limit."""

    future: Future

    def _scheme(self, run: Run) -> Scheme:
        return replace(super()._scheme(run), reweigh=partial(urn.up_to, self.future))
