"""The base class of predictive rules, and the simulation and checks that carry out a rule of the user's."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtrit

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, PyTree, compiled
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import Error, FitError, ModelError
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._updates.base import Need, Outcome
from postbayes._updates.martingale.distributions import Draws, Functional, MartingalePredictor, SortedValues
from postbayes._updates.martingale.rows import (
    ExpandedRows,
    Future,
    Horizon,
    batch_size,
    new_seed,
    read_rows,
    simulate_in_batches,
)
from postbayes._validation import refuse_overrides
from postbayes.losses._base import Loss

_MAX_ROWS = 1_000_000
_VALUES_KEPT = 512
_PROBES = 64
_PROBED_LEVELS = np.array([0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_MIN_DRAWS_CHECKED = 30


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
    """Whether the rule works on the user's model, by `_fit_model`. Otherwise it is a model of its own."""

    _has_shortcut: ClassVar[bool] = False
    """Whether the rule can reach the horizon without simulating the rows one by one."""

    _takes_design: ClassVar[tuple[str, ...]] = ()
    """The side columns that the rule honours. Most rules take the rows as exchangeable."""

    def start(self, y: np.ndarray) -> Any:
        """The state after the observed rows: arrays, or tuples and dicts of them. This may be plain Python.

        Args:
            y: Shaped (rows,) or (rows, columns), in a random order.
        """
        raise ModelError(f"{type(self).__name__} does not define start(y).")

    def sample(self, key: Array, state: Any) -> Array:
        """One new row, drawn with a JAX key."""
        raise ModelError(f"{type(self).__name__} does not define sample(key, state).")

    def update(self, state: Any, y: Array) -> Any:
        """The state after one more row, in JAX. Its shapes must not change."""
        raise ModelError(f"{type(self).__name__} does not define update(state, y).")

    def report(self, state: Any) -> Mapping[str, Array]:
        """Values of the last state to keep among the draws, by name. By default there are none."""
        return {}

    def __repr__(self) -> str:
        shown = []
        for field in dataclasses.fields(self) if dataclasses.is_dataclass(self) else ():
            value = repr(getattr(self, field.name))
            if value != repr(field.default):
                shown.append(f"{field.name}={value}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _needs(self) -> tuple[Need, ...]:
        """What the rule needs of the model."""
        advice = f"{self!r} is a model of its own, and takes bare values: fit(None, data, ...)."
        return (Need(Capability.BARE_ROWS, refusal=advice),)

    def _check_loss(self, loss: Loss) -> None:
        """Refuse a loss whose minimisers the rule cannot give."""

    def _fit_columns(self, problem: Problem, horizon: Horizon, run: Run) -> MartingalePredictor:
        """Fit the rule to the columns of a problem that has no parameters."""
        rows = read_rows(self, problem, _MAX_ROWS)
        return _complete_data(self, rows, horizon.after(len(rows.y)), run)

    def _fit_model(self, problem: Problem, loss: Loss, horizon: Horizon, run: Run) -> Outcome:
        """Draw the parameters of the user's model. Only a rule that `_uses_model` is asked to."""
        raise NotImplementedError


class BuiltIn(Predictive):
    """A rule that is carried out as a whole, and never a row at a time through the public methods."""

    _has_shortcut: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        refuse_overrides(cls, ("start", "sample", "update", "report"), "predictives.Predictive")

    def _needs(self) -> tuple[Need, ...]:
        advice = (
            f"{self!r} is a model of its own. Fit it to a formula, or to bare values with fit(None, data, ...); "
            "or use predictives.Parametric() or predictives.Urn() on this model."
        )
        return (Need(Capability.BARE_ROWS | Capability.PLAIN_FORMULA, refusal=advice),)


@dataclass(frozen=True, eq=False)
class CompletedData(MartingalePredictor):
    """What is kept of each draw's observed and simulated rows, under a rule of the user's.

    Attributes:
        reported: Their mean and sd, and what the rule reports.
        values: For one column, their values in order; if there are many, the means of equal shares of them.
    """

    reported: Draws
    values: np.ndarray | None

    tag: ClassVar[str | None] = "CompletedData"

    def read(self, x: np.ndarray, functional: Functional, tick: Tick | None = None) -> PyTree:
        if self.values is None:
            raise ModelError("Of several columns, only the mean, the sd and what the rule reports are kept.")
        return functional(SortedValues(self.values), np.arange(self.draws))

    def default_draws(self, tick: Tick) -> Draws:
        return dict(self.reported)

    def first(self, draws: int) -> Self:
        return replace(super().first(draws), values=None if self.values is None else self.values[:draws])


class _TracedRule(NamedTuple):
    """A user's rule, ready to compile. `step` samples a row and then updates the state with it."""

    initial_state: PyTree
    sample: Frozen
    step: Frozen
    report: Frozen


def _complete_data(rule: Predictive, rows: ExpandedRows, future: Future, run: Run) -> CompletedData:
    """Simulate the future rows of each draw, and probe the predictive at the start, halfway and at the end."""
    assert future.horizon is not None
    y = rows.y[run.rng.permutation(len(rows.y))]
    y = y[:, 0] if y.shape[1] == 1 else y
    traced = _trace(rule, y)
    halves = (future.horizon // 2, future.horizon - future.horizon // 2)

    def simulate(rng: np.random.Generator, batch: np.ndarray) -> PyTree:
        states, observed = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (len(batch), *leaf.shape)), (traced.initial_state, y)
        )
        # The same random numbers probe each stage, so that most of their noise cancels in a difference.
        probe_key, *keys = rng.integers(2**32, size=(3, 2), dtype=np.uint32)
        parts, probes = [observed], [_probe(traced.sample, states, probe_key)]
        for steps, key in zip(halves, keys, strict=True):
            states, new_rows = _simulate_rows(traced.step, states, key, steps)
            parts.append(new_rows)
            probes.append(_probe(traced.sample, states, probe_key))
        completed = np.concatenate(parts, axis=1, dtype=float)
        if not np.isfinite(completed).all():
            raise FitError(f"{rule!r} simulated a row that is not finite. Its state has left its range.")
        reported = {"mean": completed.mean(axis=1), "sd": completed.std(axis=1)}
        reported |= _report(traced.report, states)
        return probes, reported, _sort_and_compress(completed) if y.ndim == 1 else None

    seed, size = new_seed(run.rng), batch_size(run.draws, future.end * y[0].size)
    tick = run.progress.stage("Simulating")
    probes, reported, values = simulate_in_batches(simulate, seed, run.draws, size, tick)
    for name, draws in reported.items():
        if not np.isfinite(draws).all():
            raise FitError(f'{rule!r} reported a value of "{name}" that is not finite.')
    future.report(run.record)
    if run.draws < _MIN_DRAWS_CHECKED:
        run.record.note(
            f"With under {_MIN_DRAWS_CHECKED} draws, {rule!r} is not checked for being a martingale."
        )
    else:
        first, middle, last = _estimate_cdfs(probes)
        _check_martingale(rule, last - first, run.record)
        _check_settling(rule, last - first, last - middle, future, run.record)
    return CompletedData(rows.columns, future, seed, run.draws, reported, values)


def _trace(rule: Predictive, y: np.ndarray) -> _TracedRule:
    """Start the rule on the observed rows, and check and trace its other methods."""

    def sample(key: Array, state: PyTree) -> Array:
        row = jnp.asarray(rule.sample(jax.random.wrap_key_data(key), state))
        if row.shape != y.shape[1:]:
            raise ModelError(f"{rule!r}: sample must give one row, of shape {y.shape[1:]}, not {row.shape}.")
        return row

    def step(key: Array, state: PyTree) -> tuple[PyTree, Array]:
        row = sample(key, state)
        return jax.tree.map(jnp.asarray, rule.update(state, row)), row

    def report(state: PyTree) -> dict[str, Array]:
        values = rule.report(state)
        if not isinstance(values, Mapping):
            raise ModelError(f"{rule!r}: report must give a dict from names to arrays.")
        return {str(name): jnp.asarray(value, dtype=float) for name, value in values.items()}

    key = np.zeros(2, dtype=np.uint32)
    try:
        state = jax.tree.map(np.array, rule.start(y.copy()))
        with TRACING:
            updated, _ = jax.eval_shape(step, key, state)
        if not jax.tree.leaves(state) or _layout(state) != _layout(updated):
            shapes, new_shapes = jax.tree.map(lambda leaf: leaf.shape, (state, updated))
            raise ModelError(
                f"{rule!r}: the state must hold arrays, and update must keep their structure and shapes, but "
                f"{shapes} became {new_shapes}."
            )
        state = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), state, updated)
        return _TracedRule(state, freeze(sample, key, state), freeze(step, key, state), freeze(report, state))
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"{rule!r} failed. Its sample, update and report must be written in JAX. {type(error).__name__}: {error}"
        ) from error


def _layout(state: PyTree) -> object:
    return jax.tree.structure(state), [leaf.shape for leaf in jax.tree.leaves(state)]


def _split_key(key: Array, *shape: int) -> Array:
    return jax.random.key_data(jax.random.split(jax.random.wrap_key_data(key), shape))


@compiled
def _simulate_rows(step: Frozen, states: PyTree, key: Array, steps: int) -> tuple[PyTree, Array]:
    keys = _split_key(key, steps, len(jax.tree.leaves(states)[0]))
    states, rows = jax.lax.scan(lambda states, keys: jax.vmap(step)(keys, states), states, keys)
    return states, rows.swapaxes(0, 1)


@compiled
def _probe(sample: Frozen, states: PyTree, key: Array) -> Array:
    """Sample rows from each state's predictive, without learning from them."""
    keys = _split_key(key, len(jax.tree.leaves(states)[0]), _PROBES)
    return jax.vmap(jax.vmap(sample, (0, None)))(keys, states).astype(float)


@compiled
def _report(report: Frozen, states: PyTree) -> dict[str, Array]:
    return jax.vmap(report)(states)


def _sort_and_compress(completed: np.ndarray) -> np.ndarray:
    """Each draw's values in order or, if there are too many to keep, the means of equal shares of them."""
    ordered, count = np.sort(completed), completed.shape[1]
    if count <= _VALUES_KEPT:
        return ordered
    median = ordered[:, [count // 2]]
    partial_sums = np.pad((ordered - median).cumsum(axis=1), ((0, 0), (1, 0)))
    edges = np.linspace(0, count, _VALUES_KEPT + 1)
    share_sums = np.diff([np.interp(edges, np.arange(count + 1), sums) for sums in partial_sums])
    means = median + share_sums * _VALUES_KEPT / count
    # A share that lies within a run of ties keeps their exact value.
    return np.clip(means, ordered[:, edges[:-1].astype(int)], ordered[:, np.ceil(edges[1:]).astype(int) - 1])


def _estimate_cdfs(probes: list[np.ndarray]) -> list[np.ndarray]:
    """Two estimates of each stage's predictive cdf, (draws, 2, points), one from each half of the probes.

    The halves are independent, so the product of two estimates of a change is unbiased for its square.
    """
    draws = len(probes[0])
    points = np.quantile(probes[0].reshape(draws * _PROBES, -1), _PROBED_LEVELS, axis=0)
    halves = [rows.reshape(draws, 2, _PROBES // 2, 1, -1) for rows in probes]
    return [np.mean(rows <= points, axis=2).reshape(draws, 2, -1) for rows in halves]


def _check_martingale(rule: Predictive, change: np.ndarray, record: Record) -> None:
    """Test that the cdf's change has the mean 0, and measure any drift against the posterior sd."""
    draws, by_draw = len(change), change.mean(axis=1)
    drift = np.abs(by_draw.mean(axis=0))
    standard_error = by_draw.std(axis=0, ddof=1) / np.sqrt(draws)
    is_significant = drift > -stdtrit(draws - 1, 1e-4 / drift.size) * standard_error
    largest = np.max(is_significant * drift)
    variance = np.maximum(change.prod(axis=1).mean(axis=0) - drift**2, 0)
    in_sds = float(largest / max(np.sqrt(variance.max()), 1e-3))
    text = f"On average the predictive cdf of {rule!r} moves by {largest:.2g} over the future rows"
    if not in_sds:
        verdict, text = "pass", "On average the future predictive is the present one."
    elif in_sds < 0.1:
        verdict, text = "note", f"{text}, which is little beside its spread."
    else:
        verdict = "fail"
        text += f", or {in_sds:.2g} posterior sds. It is not a martingale: its own simulated rows change its beliefs."
        record.warn(text)
    record.assess("martingale", in_sds, verdict, text, assumption="A1")


def _check_settling(
    rule: Predictive, change: np.ndarray, late_change: np.ndarray, future: Future, record: Record
) -> None:
    """Test that little of the cdf's mean squared change comes in the second half of the future rows."""
    total = change.prod(axis=1).mean(axis=0).sum()
    late = late_change.prod(axis=1).sum(axis=1)
    share = float(late.mean() / total) if total > 0 else 0.0
    standard_error = late.std() / np.sqrt(len(late)) / max(total, 1e-12)
    expected = future.count / (future.count + future.end)  # The share of a rule whose steps shrink as 1/i.
    if share - 3 * standard_error > expected + 0.15:
        text = (
            f"{rule!r} has not settled: {share:.0%} of its movement came in the second half of the future rows. "
            "The spread depends on the horizon. Let its steps shrink as 1/i, or lengthen the horizon."
        )
        record.assess("settling", share, "fail", text)
        record.warn(text)
    else:
        record.assess("settling", share, "pass", "The predictive moves little towards the horizon.")
