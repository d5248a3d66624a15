"""What the updates that run no sampler share: their refusal of an engine, their text and their outcome."""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._objective import propriety
from postbayes._objective.task import Run
from postbayes._objective.values import named_values, row_weights
from postbayes._updates.base import Fitted, Outcome
from postbayes._updates.gibbs import predicts
from postbayes.losses._density import Log


def refuse_engine(owner: str, run: Run) -> None:
    """Refuse the user's choice of a sampler."""
    if run.engine != "auto":
        raise ModelError(f'engine="{run.engine}" chooses a sampler, and {owner} takes none. Leave it out.')


def update_text(update: Any) -> str:
    """The call that makes an update, without its defaults. Arguments go by position for as long as they can."""
    shown = []
    for at, each in enumerate(fields(update)):
        value = getattr(update, each.name)
        if type(value) is not each.default_factory and value != each.default:
            shown.append(repr(value) if at == len(shown) and not each.kw_only else f"{each.name}={value!r}")
    return f"{type(update).__name__}({', '.join(shown)})"


def outcome_of(fitted: Fitted, typical: np.ndarray) -> Outcome:
    """The outcome of draws that are no Markov chains. The rows are judged at the `typical` points."""
    task, problem = fitted.task, fitted.task.problem
    propriety.check_draws(task, fitted.objective, fitted.theta)
    present = problem.frequency > 0
    weights = np.ones(present.size) if isinstance(task.loss, Log) else row_weights(fitted.objective, typical)
    return Outcome(
        draws=named_values(problem, fitted.theta),
        chains=1,
        diagnostics=pd.DataFrame(),
        weights=pd.Series(weights[present], problem.index[present], name="weight"),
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
