"""Draw Dirichlet weights on the rows, and have a solver turn each set of weights into one posterior draw.

The weights are those of the Bayesian bootstrap (Rubin 1981), or else those that `Units` has for the design. A
Dirichlet-process prior adds pseudo-rows from its base measure (Fong, Lyddon and Holmes 2019).
"""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from postbayes._data.resampling import Resampler
from postbayes._data.units import Units
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import aligned_empty
from postbayes._engines.runtime.parallel import block_size, in_threads, on_workers
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError

_BASE_SAMPLES = 32
_MAX_PSEUDO_ROWS = 20_000
_MIN_TRIED = 64
_MAX_WEIGHTS = 2**24
"""No more weights are held at once, however many cores there are."""


@dataclass(frozen=True)
class Weighting:
    """Independent Gamma weights, one for each unit. Divided by their sum, they are Dirichlet.

    Attributes:
        shapes: Each unit's Gamma shape. The sum of k copies' Exp(1) weights has the shape k.
        codes: The unit of each row; None if the rows are the units.
        factors: What multiplies its unit's weight, for each row.
        is_penalty_random: Whether to divide all of a draw's weights by the penalty's own Exp(1) weight.
        resampler: Draws the weights of the first units in place of the Gammas, if the design ties them together.
        tied: How many units those are. Each is a row of the data.
    """

    shapes: np.ndarray
    codes: np.ndarray | None
    factors: np.ndarray
    is_penalty_random: bool = False
    resampler: Resampler | None = None
    tied: int = 0

    @classmethod
    def of(cls, units: Units) -> "Weighting":
        """One Exp(1) weight for each independent unit, or the design's own weights. Sampling weights multiply them."""
        if units.resampler is None:
            return cls(1.0 * units.copies, units.cluster, units.row_weights)
        return cls(1.0 * units.present, None, units.loss_weights, False, units.resampler, len(units.index))

    @property
    def is_by_row(self) -> bool:
        """Whether each row's weight is drawn on its own."""
        return self.codes is None and self.resampler is None

    @property
    def mean(self) -> np.ndarray:
        """Each row's expected weight. These are called the typical weights."""
        return self.of_rows(self.shapes)

    def of_rows(self, weights: np.ndarray) -> np.ndarray:
        """The rows' weights, from those of the units along the last axis."""
        return self.factors * (weights if self.codes is None else weights[..., self.codes])

    def with_pseudo_rows(
        self, is_pseudo: np.ndarray, factors: np.ndarray, concentration: float
    ) -> "Weighting":
        """The weights on a longer table, whose pseudo-rows have these factors and count as so many rows."""
        shapes = np.where(factors != 0, concentration / max(np.count_nonzero(factors), 1), 0)
        codes, all_factors = np.empty(is_pseudo.size, dtype=int), np.empty(is_pseudo.size)
        codes[~is_pseudo] = np.arange(self.shapes.size) if self.codes is None else self.codes
        codes[is_pseudo] = self.shapes.size + np.arange(factors.size)
        all_factors[~is_pseudo], all_factors[is_pseudo] = self.factors, factors
        return replace(self, shapes=np.concatenate([self.shapes, shapes]), codes=codes, factors=all_factors)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The rows' weights in so many draws, shaped (draws, rows)."""
        weights = aligned_empty((count, self.shapes.size))
        if self.resampler is not None:
            weights[:, : self.tied] = self.resampler.weights(rng, count)
            weights[:, self.tied :] = rng.standard_gamma(
                self.shapes[self.tied :], weights[:, self.tied :].shape
            )
        elif (self.shapes == 1).all():
            rng.standard_exponential(out=weights)
        else:
            rng.standard_gamma(self.shapes, out=weights)
        if self.codes is not None:
            weights = weights[:, self.codes]
        if (self.factors != 1).any():
            weights *= self.factors
        if self.is_penalty_random:
            weights /= rng.standard_exponential((count, 1))
        return weights


class Solver(abc.ABC):
    """Turns each row of weights into one draw.

    Attributes:
        engine: The solver's name in the result.
        is_thread_safe: False if it calls a function of the user's.
    """

    engine: str
    is_thread_safe = True

    @abc.abstractmethod
    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A row of numbers for each row of weights, with NaN where the solver failed."""

    def batch_size(self, rows: int) -> int:
        """How many draws to take at once."""
        return block_size(rows, 2**21, 512)


class Estimator(NamedTuple):
    """A solver for data with no model.

    Attributes:
        solver: Gives each draw as a row of numbers.
        name: Splits such rows into the named parameters.
        believed: How far the loss believes each row, if it may discount any.
    """

    solver: Solver
    name: Callable[[np.ndarray], dict[str, np.ndarray]]
    believed: np.ndarray | None = None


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


def count_units(units: Units) -> int:
    """The number of clusters, or else of rows with their copies. One alone is refused."""
    if units.count < 2:
        raise DataError(f"A bootstrap weighs the {units.noun}s against each other, but there is only one.")
    return units.count


def sample(
    set_up: Callable[[Any], tuple[Solver, Weighting]], scheme: Scheme, run: Run, advice: str
) -> tuple[np.ndarray, Solver]:
    """Make the run's draws, replacing any that fail. Returns them with the last solver that was used.

    Args:
        set_up: Takes the user's pseudo-rows, or None, and gives the solver and the weights for the data followed
            by those rows.
        scheme: The settings.
        run: Gives the number of draws and the randomness.
        advice: What to say if draws fail.
    """
    tick = run.progress.stage("Bootstrapping")
    batches, done, failed, solver = [], 0, 0, None
    for pseudo_rows, count in _base_samples(scheme, run):
        solver, weighting = set_up(pseudo_rows)
        if scheme.reweigh:
            weighting = scheme.reweigh(weighting)
        for draws, failures in _solve_in_batches(solver, weighting, count, run.rng, advice):
            batches.append(draws)
            done, failed = done + len(draws), failed + failures
            tick(done / run.draws)
    assert solver is not None
    run.record.choose(engine=solver.engine, failed_draws=failed)
    _report_failures(failed, done + failed, run.record, advice)
    return _shuffle(np.concatenate(batches), run.rng), solver


def _base_samples(scheme: Scheme, run: Run) -> Iterator[tuple[Any, int]]:
    """Each set of pseudo-rows, with the number of draws that use it.

    With the concentration c, a sample of m rows from the base adds at most the share c/m to the variance of a mean.
    Its error moves all the draws that use it alike, so there are many samples.
    """
    if not callable(scheme.base):
        yield scheme.base, run.draws
        return
    size = int(np.clip(100 * scheme.concentration, 100, _MAX_PSEUDO_ROWS))
    run.record.choose(pseudo_rows=size)
    excess_variance = scheme.concentration / size
    if excess_variance > 0.05:
        run.record.warn(
            f"{size:,} pseudo-rows are few for this concentration, and may add {excess_variance:.0%} to the variance. "
            "Pass a larger table of them as base."
        )
    for draws in np.array_split(np.arange(run.draws), min(_BASE_SAMPLES, run.draws)):
        try:
            rows = scheme.base(np.random.default_rng(run.rng.integers(2**63)), size)
        except Exception as error:
            raise ModelError(f"base(rng, {size}) failed. {type(error).__name__}: {error}") from error
        if rows is None:
            raise DataError("base(rng, count) must return the pseudo-rows, but it returned None.")
        yield rows, draws.size


def _solve_in_batches(
    solver: Solver, weighting: Weighting, count: int, rng: np.random.Generator, advice: str
) -> Iterator[tuple[np.ndarray, int]]:
    """Each batch's draws and the number that failed, until there are `count` draws.

    Each batch has its own seed, so the draws do not depend on which thread or worker makes them.
    """
    rows = weighting.factors.size
    seed, batch_size = int(rng.integers(2**63)), solver.batch_size(rows)

    def solve(batch: tuple[int, int]) -> np.ndarray:
        number, size = batch  # A job is only these, so the solver and the rows travel to a worker once.
        batch_rng = np.random.default_rng((seed, number))
        return solver(weighting.draw(batch_rng, size), batch_rng)

    done = failed = batches_begun = 0
    while done < count:
        sizes = [min(batch_size, count - first) for first in range(done, count, batch_size)]
        batches = list(enumerate(sizes, batches_begun))
        batches_begun += len(batches)
        threads = partial(in_threads, most=max(2, _MAX_WEIGHTS // (sizes[0] * rows)))
        for tried in on_workers(solve, batches, otherwise=threads, is_thread_safe=solver.is_thread_safe):
            draws = tried[np.isfinite(tried).all(axis=1)]
            failures = len(tried) - len(draws)
            done, failed = done + len(draws), failed + failures
            if failed > done and failed + done >= _MIN_TRIED:
                raise FitError(f"{failed:,} of the first {failed + done:,} bootstrap draws failed. {advice}")
            yield draws, failures


def _shuffle(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The draws in an order that mixes the samples from the base, and that the seed cannot undo.

    In the order of their weights, the draws and the seed could be solved for the rows. Sorting forgets that order.
    """
    return rng.permutation(draws[np.argsort(draws[:, 0], kind="stable")])


def _report_failures(failed: int, tried: int, record: Record, advice: str) -> None:
    text = f"{failed:,} of {tried:,} bootstrap draws failed and were replaced"
    if not failed:
        verdict, text = "pass", "No draw failed."
    elif failed / tried <= 0.002:
        verdict, text = "note", f"{text}, which is too few to matter."
        record.note(text)
    else:
        verdict = "warn" if failed / tried < 0.1 else "fail"
        text = f"{text}, so the posterior leaves out what they stand for. {advice}"
        record.warn(text)
    record.assess("failed draws", failed, verdict, text)
