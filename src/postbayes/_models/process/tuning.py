"""Fit the hyperparameters: the maximum of the marginal likelihood under weak priors.

A robust fit maximises it on the rows that the others predict to within three sds, and repeats until that set
stands still. Weighting the rows instead would not do: each outlier would still add c² to the sum of squares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize
from scipy.spatial import KDTree

from postbayes._data.scales import NORMAL_QUARTILE, median
from postbayes._engines.runtime.progress import Tick
from postbayes._models.process import recentring
from postbayes._models.process.candidates import Candidate, choose
from postbayes._models.process.forms import Exact, Form
from postbayes._models.process.kernel import SIGMA, Kernel
from postbayes._models.process.observations import Observations

MakeForm = Callable[[Kernel, Observations], Form]

PRIOR_SD = 2.0
"""Of the log of each hyperparameter, about that of its typical value."""

_REACH = 16.0
_TRIM = 3.0
_TRIMMED_SD = 0.98658  # Of a standard Normal within ±_TRIM.
_ROUNDS = 6
_LENGTHS = 7


@dataclass(frozen=True)
class Tuning:
    """The search for hyperparameters.

    Attributes:
        typical: The centre of their prior, which holds those that were given.
        free: Which of its values are to be fitted.
        is_robust: Whether outlying rows are left out.
    """

    typical: Kernel
    free: np.ndarray
    is_robust: bool

    def search(self, blocks: Sequence[Observations], tick: Tick) -> tuple[Kernel, Kernel | None]:
        """The best of several starts, on blocks of rows that are small enough to try many, and any rival."""
        grid = self._grid(blocks)
        if not self.is_robust:
            return self._best(grid, blocks), None
        # A value far beyond any peak of a real curve would only overflow the ordinary fit.
        tame = [each.only(np.abs(each.y) < 1e4) for each in blocks]
        ends = [self.refine(self._best(grid, tame), blocks, Exact)]
        tick(0.3)
        # Outliers can hide from that fit, so start also from the kernels that best predict all, or most, rows.
        matched = [self._matched(each, blocks) for each in grid]
        tick(0.6)
        for start in {
            int(np.argmax([getattr(each, score) for each in matched])) for score in ("tolerant", "bulk")
        }:
            kernel = matched[start].kernel
            ends.append(
                self.refine(self._best([kernel, *grid], _trimmed(kernel, blocks, Exact)), blocks, Exact)
            )
        return choose(
            [
                Candidate(each, blocks, [recentring.robust(Exact(each, rows)) for rows in blocks])
                for each in ends
            ]
        )

    def refine(
        self, kernel: Kernel, blocks: Sequence[Observations], form: MakeForm, rounds: int = _ROUNDS
    ) -> Kernel:
        """Climb from a good start."""
        if not self.is_robust:
            return self._climbed(kernel, blocks, form)[1]
        kept = None
        for _ in range(rounds):
            before, kept = kept, _trimmed(kernel, blocks, form)
            if before and all(
                np.array_equal(old.count, new.count) for old, new in zip(before, kept, strict=True)
            ):
                break
            kernel = self._climbed(kernel, kept, form)[1]
            kernel = self._with_sigma(kernel, kernel.values[SIGMA] / _TRIMMED_SD)
        return kernel

    def objective(
        self, kernel: Kernel, blocks: Sequence[Observations], form: MakeForm
    ) -> tuple[float, np.ndarray]:
        """The log posterior density of the logs of the free values, and its gradient."""
        distance = np.log(kernel.values / self.typical.values)[self.free] / PRIOR_SD
        try:
            values, gradients = zip(*(form(kernel, each).evidence() for each in blocks), strict=True)
        except np.linalg.LinAlgError:
            return -1e30, np.zeros(len(distance))
        return float(sum(values) - distance @ distance / 2), np.sum(gradients, axis=0)[
            self.free
        ] - distance / PRIOR_SD

    def _climbed(self, start: Kernel, blocks: Sequence[Observations], form: MakeForm) -> tuple[float, Kernel]:
        # Steps of about one standard error, as sigma is known far better than the rest.
        steps = np.full(len(self.free), 0.3)
        steps[SIGMA] = (2 * sum(each.count.sum() for each in blocks) + 10) ** -0.5
        steps, centre = steps[self.free], np.log(self.typical.values[self.free])

        def kernel_at(position: np.ndarray) -> Kernel:
            values = start.values.copy()
            values[self.free] = np.exp(centre + steps * position)
            return start.at(values)

        def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.objective(kernel_at(position), blocks, form)
            return -value, -gradient * steps

        found = optimize.minimize(
            loss,
            (np.log(start.values[self.free]) - centre) / steps,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(-_REACH / steps, _REACH / steps),  # pyright: ignore[reportArgumentType]
            options={"gtol": 0.01, "ftol": 1e-9, "maxfun": 200, "maxls": 12},
        )
        return -found.fun, kernel_at(found.x)

    def _grid(self, blocks: Sequence[Observations]) -> list[Kernel]:
        """Lengthscales from the gap between neighbours to beyond the whole range."""
        is_length = self.free & (np.arange(len(self.free)) < len(self.free) - 2)
        if not is_length.any():
            return [self.typical]
        scaled = [self.typical.scaled(each.sites) for each in blocks]
        gap = min(np.median(np.asarray(KDTree(each).query(each, 2)[0])[:, 1]) for each in scaled)
        factors = np.geomspace(np.clip(2 * gap, 1e-6, 0.5), 2 * np.sqrt(is_length.sum()), _LENGTHS)
        return [self.typical.at(self.typical.values * np.where(is_length, each, 1)) for each in factors]

    def _best(self, starts: Sequence[Kernel], blocks: Sequence[Observations]) -> Kernel:
        """Climb from the likeliest start at each of two levels of noise, which often lead to different peaks."""
        ends = []
        for factor in (0.2, 2.0) if self.free[SIGMA] else (1.0,):
            tried = [self._with_sigma(each, factor * each.values[SIGMA]) for each in starts]
            ends.append(
                self._climbed(
                    max(tried, key=lambda each: self.objective(each, blocks, Exact)[0]), blocks, Exact
                )
            )
        return max(ends, key=lambda found: found[0])[1]

    def _matched(self, kernel: Kernel, blocks: Sequence[Observations]) -> Candidate:
        """Move sigma until the median left-out residual is a Normal's."""
        fits: list[Any] = [None] * len(blocks)
        count = np.concatenate([each.count for each in blocks])
        for _ in range(4):
            fits = [
                recentring.swept(Exact(kernel, each), last, sweeps=2)
                for each, last in zip(blocks, fits, strict=True)
            ]
            size = median(np.abs(np.concatenate([each.residuals for each in fits])), count) / NORMAL_QUARTILE
            kernel = self._with_sigma(kernel, kernel.values[SIGMA] * np.clip(size, 0.1, 10))
        return Candidate(kernel, blocks, fits)

    def _with_sigma(self, kernel: Kernel, sigma: float) -> Kernel:
        return kernel.at(np.r_[kernel.values[:SIGMA], sigma]) if self.free[SIGMA] else kernel


def blocks_of(rows: Observations, kernel: Kernel, size: int) -> list[Observations]:
    """Up to `size` sites from all over, then from ever smaller neighbourhoods, down to adjacent ones.

    A sample from all over would take fine detail for noise, and adjacent sites alone would miss the trend.
    """
    rng, scaled = np.random.default_rng(0), kernel.scaled(rows.sites)
    blocks, reach = [rows.sample(size)], len(scaled)
    while reach > size:
        reach = max(size, reach // 10)
        distance = np.sum((scaled - scaled[rng.integers(len(scaled))]) ** 2, axis=1)
        blocks.append(rows.at(rng.choice(np.argsort(distance, kind="stable")[:reach], size, replace=False)))
    return blocks


def _trimmed(kernel: Kernel, blocks: Sequence[Observations], form: MakeForm) -> list[Observations]:
    """Each block without its outlying rows, but with half of them at least."""
    sizes = [np.abs(recentring.robust(form(kernel, each)).residuals) for each in blocks]
    return [
        each.only(size <= max(_TRIM, median(size, each.count)))
        for each, size in zip(blocks, sizes, strict=True)
    ]
