"""Run a bootstrap: over one table, or over several with fresh pseudo-rows. Count the draws that fail."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError
from postbayes._updates.bootstrap import batches
from postbayes._updates.bootstrap.batches import Solver
from postbayes._updates.bootstrap.weighting import Weighting

Plan = Callable[[Any], tuple[Solver, Weighting]]
"""Sets up the work on the rows followed by these pseudo-rows, which may be None."""

_POOLS = 32
_MOST_PSEUDO_ROWS = 20_000


@dataclass(frozen=True)
class Scheme:
    """The settings of `Bootstrap` that say how the rows are weighed and the loss is minimised.

    `reweigh` replaces the Dirichlet weights, as a Pólya urn with a finite horizon does.
    """

    penalty: float | Literal["random"] = 0.0
    concentration: float = 0.0
    base: Any = None
    restarts: int | None = None
    widen: bool = True
    reweigh: Callable[[Weighting], Weighting] | None = None

    @property
    def rate(self) -> float:
        """The weight of the loss against the prior."""
        return 1 / self.penalty if isinstance(self.penalty, float) and self.penalty else 1.0


def sample(plan: Plan, scheme: Scheme, run: Run, advice: str) -> tuple[np.ndarray, Solver]:
    """The draws, and a solver that made them. The `advice` is for when draws fail."""
    tick, parts, failed, solver = run.progress.stage("Bootstrapping"), [], 0, None
    for pseudo_rows, count in _pools(scheme, run):
        solver, weighting = plan(pseudo_rows)
        weighting = scheme.reweigh(weighting) if scheme.reweigh else weighting
        done = sum(map(len, parts))
        found, lost = batches.draw(
            solver,
            weighting,
            count,
            run.rng,
            lambda share, done=done, count=count: tick((done + share * count) / run.draws),
            advice,
        )
        parts.append(found)
        failed += lost
    assert solver is not None
    run.record.choose(engine=solver.engine, failed_draws=failed)
    _report_failures(failed, run.draws + failed, run.record, advice)
    return _shuffled(np.concatenate(parts), run.rng), solver


def _shuffled(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The draws in an order that mixes the pools, and that the seed cannot undo.

    In the order of their weights, the draws and the seed could be solved for the rows. Sorting forgets that order.
    """
    return rng.permutation(draws[np.argsort(draws[:, 0], kind="stable")])


def _pools(scheme: Scheme, run: Run) -> Iterator[tuple[Any, int]]:
    """Each set of pseudo-rows, with the number of draws that use it.

    A sample of m rows from the base adds at most the share c/m to the variance of a mean. Its error moves
    all the draws that use it alike, so there are many samples.
    """
    if not scheme.concentration or not callable(scheme.base):
        yield scheme.base if scheme.concentration else None, run.draws
        return
    size = int(np.clip(100 * scheme.concentration, 100, _MOST_PSEUDO_ROWS))
    run.record.choose(pseudo_rows=size)
    if (excess := scheme.concentration / size) > 0.05:
        run.record.warn(
            f"{size:,} pseudo-rows are few for this concentration, and may add {excess:.0%} to the variance. "
            "Pass a larger table of them as base."
        )
    for share in np.array_split(np.arange(run.draws), min(_POOLS, run.draws)):
        try:
            rows = scheme.base(np.random.default_rng(run.rng.integers(2**63)), size)
        except Exception as error:
            raise ModelError(f"base(rng, {size}) failed. {type(error).__name__}: {error}") from error
        if rows is None:
            raise DataError("base(rng, count) must return the pseudo-rows, but it returned None.")
        yield rows, share.size


def _report_failures(failed: int, tried: int, record: Record, advice: str) -> None:
    if not failed:
        record.assess("failed draws", 0, "pass", "No draw failed.")
        return
    share = failed / tried
    text = f"{failed:,} of {tried:,} bootstrap draws failed and were replaced"
    if share <= 0.002:
        record.note(text := f"{text}, which is too few to matter.")
    else:
        record.warn(text := f"{text}, so the posterior leaves out what they stand for. {advice}")
    record.assess(
        "failed draws", failed, "note" if share <= 0.002 else "warn" if share < 0.1 else "fail", text
    )
