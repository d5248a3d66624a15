"""A rule of the user's: simulate it step by step, and check that it is a martingale that settles."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtrit

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import TRACING, compiled
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.runtime.record import Record
from postbayes._errors import Error, FitError, ModelError
from postbayes._updates.martingale.answers import Answers, Read
from postbayes._updates.martingale.future import Future, batch_size, new_seed, over_draws
from postbayes._updates.martingale.laws import Sorted
from postbayes._updates.martingale.rows import ExpandedRows

MOST_ROWS = 1_000_000
_KEPT = 512
_PROBES = 64
_PROBED_LEVELS = np.array([0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_FEWEST_CHECKED = 30


@dataclass(frozen=True, eq=False)
class CompletedData(Answers):
    """What is kept of each draw's observed and simulated rows.

    Attributes:
        reported: Their mean and sd, and what the rule reports.
        values: For one column, their values in order; if there are many, the means of equal shares of them.
    """

    reported: dict[str, np.ndarray]
    values: np.ndarray | None

    tag: ClassVar[str | None] = "CompletedData"

    def read(self, x: np.ndarray, what: Read, tick: Tick | None = None) -> Any:
        if self.values is None:
            raise ModelError("Of several columns, only the mean, the sd and what the rule reports are kept.")
        return what(Sorted(self.values), np.arange(self.draws))

    def statistics(self, tick: Tick) -> dict[str, np.ndarray]:
        return dict(self.reported)

    def first(self, draws: int) -> Self:
        return replace(super().first(draws), values=None if self.values is None else self.values[:draws])


def fit(rule: Any, rows: ExpandedRows, future: Future, run: Run) -> CompletedData:
    """Complete the data in each draw by the user's `rule`."""
    assert future.horizon is not None
    y = rows.y[run.rng.permutation(len(rows.y))]
    y = y[:, 0] if y.shape[1] == 1 else y
    start, sample, advance, report = _traced(rule, y)
    halves = (future.horizon // 2, future.horizon - future.horizon // 2)

    def simulate(rng: np.random.Generator, batch: np.ndarray) -> dict[str, Any]:
        states = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(batch), *leaf.shape)), start)
        keys = rng.integers(2**32, size=(3, 2), dtype=np.uint32)
        # The same random numbers probe each stage, so that most of their noise cancels in a difference.
        parts, probes = [np.broadcast_to(y, (len(batch), *y.shape))], [_probe(sample, states, keys[0])]
        for steps, key in zip(halves, keys[1:], strict=True):
            states, new = _run(advance, states, key, steps)
            parts.append(new)
            probes.append(_probe(sample, states, keys[0]))
        if not np.isfinite(completed := np.concatenate(parts, axis=1, dtype=float)).all():
            raise FitError(f"{rule!r} simulated a row that is not finite. Its state has left its range.")
        moments = {"mean": completed.mean(axis=1), "sd": completed.std(axis=1)}
        values = _in_shares(completed) if y.ndim == 1 else None
        return {"probes": probes, "values": values, "reported": moments | _reports(report, states)}

    seed, size = new_seed(run.rng), batch_size(run.draws, future.end * y[0].size)
    found = over_draws(simulate, seed, run.draws, size, run.progress.stage("Simulating"))
    if failed := [name for name, each in found["reported"].items() if not np.isfinite(each).all()]:
        raise FitError(f'{rule!r} reported a value of "{failed[0]}" that is not finite.')
    future.report(run.record, "")
    _check(rule, [each.reshape(run.draws, _PROBES, -1) for each in found["probes"]], future, run.record)
    return CompletedData(rows.columns, future, seed, run.draws, found["reported"], found["values"])


def _traced(rule: Any, y: np.ndarray) -> tuple[Any, Frozen, Frozen, Frozen]:
    """The rule's first state, and its functions: to sample, to sample and update, and to report."""

    def sample(key: Array, state: Any) -> Array:
        new = jnp.asarray(rule.sample(jax.random.wrap_key_data(key), state))
        if new.shape != y.shape[1:]:
            raise ModelError(f"{rule!r}: sample must give one row, of shape {y.shape[1:]}, not {new.shape}.")
        return new

    def advance(key: Array, state: Any) -> tuple[Any, Array]:
        new = sample(key, state)
        return jax.tree.map(jnp.asarray, rule.update(state, new)), new

    def report(state: Any) -> dict[str, Array]:
        if not isinstance(values := rule.report(state), Mapping):
            raise ModelError(f"{rule!r}: report must give a dict from names to arrays.")
        return {str(name): jnp.asarray(each, dtype=float) for name, each in values.items()}

    key = np.zeros(2, dtype=np.uint32)
    try:
        state = jax.tree.map(np.array, rule.start(y.copy()))
        with TRACING:
            after = jax.eval_shape(advance, key, state)[0]
        if not jax.tree.leaves(state) or _outline(after) != _outline(state):
            raise ModelError(
                f"{rule!r}: the state must hold arrays, and update must keep their structure and shapes, but "
                f"{jax.tree.map(np.shape, state)} became {jax.tree.map(lambda leaf: leaf.shape, after)}."
            )
        state = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), state, after)
        return state, freeze(sample, key, state), freeze(advance, key, state), freeze(report, state)
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"{rule!r} failed. Its sample, update and report must be written in JAX. {type(error).__name__}: {error}"
        ) from error


def _outline(state: Any) -> Any:
    return jax.tree.structure(state), [leaf.shape for leaf in jax.tree.leaves(state)]


def _keys(key: Array, *shape: int) -> Array:
    return jax.random.key_data(jax.random.split(jax.random.wrap_key_data(key), shape))


@compiled
def _run(advance: Frozen, states: Any, key: Array, steps: int) -> tuple[Any, Array]:
    keys = _keys(key, steps, len(jax.tree.leaves(states)[0]))
    states, new = jax.lax.scan(lambda now, each: jax.vmap(advance)(each, now), states, keys)
    return states, new.swapaxes(0, 1)


@compiled
def _probe(sample: Frozen, states: Any, key: Array) -> Array:
    keys = _keys(key, len(jax.tree.leaves(states)[0]), _PROBES)
    return jax.vmap(jax.vmap(sample, (0, None)))(keys, states).astype(float)


@compiled
def _reports(report: Frozen, states: Any) -> dict[str, Array]:
    return jax.vmap(report)(states)


def _in_shares(completed: np.ndarray) -> np.ndarray:
    ordered, count = np.sort(completed), completed.shape[1]
    if count <= _KEPT:
        return ordered
    middle = ordered[:, [count // 2]]
    totals, ends = (
        np.pad((ordered - middle).cumsum(axis=1), ((0, 0), (1, 0))),
        np.linspace(0, count, _KEPT + 1),
    )
    means = middle + np.diff([np.interp(ends, np.arange(count + 1), each) for each in totals]) * _KEPT / count
    # A share that lies within a run of ties keeps their exact value.
    return np.clip(means, ordered[:, ends[:-1].astype(int)], ordered[:, np.ceil(ends[1:]).astype(int) - 1])


def _check(rule: Any, probes: list[np.ndarray], future: Future, record: Record) -> None:
    """Compare the predictive's cdf at the start, halfway and at the end, by samples from each."""
    if (draws := len(probes[0])) < _FEWEST_CHECKED:
        return record.note(
            f"With under {_FEWEST_CHECKED} draws, {rule!r} is not checked for being a martingale."
        )
    cuts = np.quantile(probes[0], _PROBED_LEVELS, axis=(0, 1))
    # Two halves of the samples give two estimates, whose product has no noise on average.
    first, middle, last = (
        np.mean(each.reshape(draws, 2, -1, 1, each.shape[-1]) <= cuts, axis=2).reshape(draws, 2, -1)
        for each in probes
    )
    change = (last - first).mean(axis=1)
    drift, error = np.abs(change.mean(axis=0)), change.std(axis=0, ddof=1) / np.sqrt(draws)
    is_clear = drift > -stdtrit(draws - 1, 1e-4 / drift.size) * error
    whole, late = (np.prod(last - each, axis=1).mean(axis=0) for each in (first, middle))
    size = float(np.max(is_clear * drift) / max(np.sqrt(np.max(np.maximum(whole - drift**2, 0))), 1e-3))
    text = f"On average the predictive cdf of {rule!r} moves by {np.max(is_clear * drift):.2g} over the future rows"
    if not size:
        record.assess(
            "martingale", 0, "pass", "On average the future predictive is the present one.", assumption="A1"
        )
    elif size < 0.1:
        record.assess(
            "martingale", size, "note", f"{text}, which is little beside its spread.", assumption="A1"
        )
    else:
        text += f", or {size:.2g} posterior sds. It is not a martingale: its own simulated rows change its beliefs."
        record.assess("martingale", size, "fail", text, assumption="A1")
        record.warn(text)

    share = float(late.sum() / whole.sum()) if whole.sum() > 0 else 0.0
    noise = np.prod(last - middle, axis=1).sum(axis=1).std() / np.sqrt(draws) / max(whole.sum(), 1e-12)
    expected = future.count / (future.count + future.end)  # of a rule whose steps shrink as 1/i
    if share - 3 * noise > expected + 0.15:
        text = (
            f"{rule!r} has not settled: {share:.0%} of its movement came in the second half of the future rows. "
            "The spread depends on the horizon. Let its steps shrink as 1/i, or lengthen the horizon."
        )
        record.assess("settling", share, "fail", text)
        return record.warn(text)
    return record.assess("settling", share, "pass", "The predictive moves little towards the horizon.")
