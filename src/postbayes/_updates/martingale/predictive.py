"""The base class of predictive rules."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from jax import Array

from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._updates.base import Need
from postbayes._updates.martingale import own_rule
from postbayes._updates.martingale.answers import Answers
from postbayes._updates.martingale.future import Future
from postbayes._updates.martingale.rows import read_rows

After = Callable[[int], Future]
"""Gives the future that follows so many observed rows."""


class Predictive:
    """A rule that predicts the next row and then learns from it. To add one, write the three methods below.

    The rule must be a martingale: learning from a row that it drew itself must not change its prediction on
    average. `fit` checks that, and that it settles. Its draws are of the completed data, observed and simulated.

    Examples:
        >>> import jax
        >>> class NormalMean(Predictive):
        ...     '''Bayes' rule for the mean of Normal rows of variance 1, under a flat prior.'''
        ...
        ...     def start(self, y):
        ...         return y.mean(), len(y)
        ...
        ...     def sample(self, key, state):
        ...         mean, count = state
        ...         return mean + (1 + 1 / count) ** 0.5 * jax.random.normal(key)
        ...
        ...     def update(self, state, y):
        ...         mean, count = state
        ...         return mean + (y - mean) / (count + 1), count + 1
    """

    _uses_model: ClassVar[bool] = False
    """Whether it works on the user's model. Otherwise it is a model of its own."""

    def start(self, y: np.ndarray) -> Any:
        """The state after the observed rows: arrays, or tuples and dicts of them. This may be plain Python.

        Args:
            y: Shaped (rows,) or (rows, columns), in a random order.
        """
        raise self._lacks("start(y)")

    def sample(self, key: Array, state: Any) -> Array:
        """One new row, drawn with a JAX key."""
        raise self._lacks("sample(key, state)")

    def update(self, state: Any, y: Array) -> Any:
        """The state after one more row, in JAX. Its shapes must not change."""
        raise self._lacks("update(state, y)")

    def report(self, state: Any) -> Mapping[str, Array]:
        """Values of the last state to keep among the draws, by name. By default there are none."""
        return {}

    def __repr__(self) -> str:
        fields = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        values = [(each.name, repr(getattr(self, each.name)), repr(each.default)) for each in fields]
        shown = [f"{name}={value}" for name, value, default in values if value != default]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _lacks(self, method: str) -> ModelError:
        return ModelError(f"{type(self).__name__} does not define {method}.")

    def _needs(self) -> tuple[Need, ...]:
        """What the rule needs of the model."""
        advice = f"{self!r} is a model of its own, and takes bare values: fit(None, data, ...)."
        return (Need(Capability.BARE_ROWS, refusal=advice),)

    def _fit(self, problem: Problem, run: Run, after: After) -> Answers:
        """The fit to a problem with no parameters."""
        rows = read_rows(self, problem, own_rule.MOST_ROWS)
        return own_rule.fit(self, rows, after(len(rows.y)), run)
