"""What the updates that run no sampler share: their text and their outcome."""

from dataclasses import fields
from typing import Any

import numpy as np

from postbayes._engines.runtime.record import Record
from postbayes._objective import propriety
from postbayes._objective.values import named_values
from postbayes._updates.base import Fitted, Outcome, believed_weights, predicts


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

    return Outcome(
        draws=named_values(problem, fitted.theta),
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
