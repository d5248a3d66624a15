"""Choose the form, and fit the hyperparameters: the maximum of the marginal likelihood under weak priors.

A robust fit maximises it on the rows that the others predict to within three sds, and repeats until that set
stands still. Weighting the rows instead would not do: each outlier would still add c² to the sum of squares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import optimize, stats
from scipy.spatial import KDTree

from postbayes._data.scales import NORMAL_QUARTILE, median
from postbayes._engines.runtime.progress import Progress, Tick
from postbayes._errors import DataError, ModelError, plural
from postbayes._models.process.conditioning import (
    SIGMA,
    Exact,
    Form,
    Kernel,
    Observations,
    Sparse,
    WeightedFit,
    choose_inducing_points,
    fit_robust,
    recentre,
)

MakeForm = Callable[[Kernel, Observations], Form]

Blocks = Sequence[Observations]
"""Sets of rows that are treated as independent, so that their log evidences add up."""

_PRIOR_SD = 2.0
"""Of the log of each hyperparameter, about that of its typical value."""

_MAX_LOG_RATIO = 16.0
_TRIM = 3.0
_TRIMMED_SD = 0.98658  # Of a standard Normal within ±_TRIM.
_MAX_TRIMMINGS = 6
_GRID_SIZE = 7
_CLEAR_GAIN = 2.0  # In log score, to displace the first candidate.
_RIVAL_GAIN = 10.0  # In log score, to be worth a warning.
_EXACT_BY_DEFAULT, _EXACT_AT_MOST = 2000, 10_000
_SEARCH_SITES, _REFINE_SITES, _REFINE_CELLS = 250, 1000, 4 * 10**6
_MAX_CHOICES_OF_POINTS = 4
_TIGHT_BOUND = 10.0
_MIN_ROWS = 4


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

    def fit(
        self, rows: Observations, inducing: int | str | None, progress: Progress
    ) -> tuple[Form, Kernel | None]:
        """Search on small blocks, and refine on as many rows as can be afforded. Gives the form and any rival."""
        sites, kernel, rival = len(rows.sites), self.typical, None
        if isinstance(inducing, int):
            is_exact, max_points = sites <= inducing, inducing
        else:
            is_exact = inducing == "all" or sites <= _EXACT_BY_DEFAULT
            max_points = int(np.clip(5e7 // sites, 500, 1000))
        if (sites if is_exact else max_points) > _EXACT_AT_MOST:
            raise ModelError(
                f"inducing={inducing!r} needs too much memory for {sites:,} distinct rows. "
                f"Give at most {_EXACT_AT_MOST:,}."
            )
        choose_points = partial(
            choose_inducing_points, rows=rows, max_points=max_points, stop_early=inducing is None
        )
        if self.free.any():
            if rows.count.sum() < _MIN_ROWS:
                raise DataError(
                    f"Hyperparameters cannot be fitted to {plural(int(rows.count.sum()), 'row')}. "
                    "Give lengthscale, amplitude and sigma."
                )
            tick = progress.stage("Searching for hyperparameters")
            kernel, rival = self._search(_nested_blocks(rows, kernel, _SEARCH_SITES), tick)
        if self.free.any() and sites > _SEARCH_SITES:
            progress.stage("Refining the hyperparameters")
            if is_exact:
                kernel = self._refine(kernel, [rows], Exact, rounds=1 if sites > _REFINE_SITES else 2)
            else:
                kernel = self._refine_sparse(kernel, rows, choose_points)
        form = Exact(kernel, rows) if is_exact else Sparse(kernel, rows, choose_points(kernel))
        return form, rival

    def _search(self, blocks: Blocks, tick: Tick) -> tuple[Kernel, Kernel | None]:
        """The best of several starts, on blocks of rows that are small enough to try many, and any rival."""
        grid = self._lengthscale_grid(blocks)
        if not self.is_robust:
            return self._maximise_from_best(grid, blocks), None
        # A value far beyond any peak of a real curve would only overflow the ordinary fit.
        moderate = [rows.mask(np.abs(rows.y) < 1e4) for rows in blocks]
        optima = [self._refine(self._maximise_from_best(grid, moderate), blocks, Exact)]
        tick(0.3)
        # Outliers can hide from that fit, so start also from the kernels that best predict all, or most, rows.
        starts = [self._match_sigma(kernel, blocks) for kernel in grid]
        tick(0.6)
        best_for_all = int(np.argmax([start.mixture_score for start in starts]))
        best_for_most = int(np.argmax([start.trimmed_score for start in starts]))
        for position in {best_for_all, best_for_most}:
            kernel = starts[position].kernel
            kernel = self._maximise_from_best([kernel, *grid], _trim_outliers(kernel, blocks, Exact))
            optima.append(self._refine(kernel, blocks, Exact))
        candidates = []
        for kernel in optima:
            fits = [fit_robust(Exact(kernel, rows)) for rows in blocks]
            candidates.append(_Candidate(kernel, blocks, fits))
        return _best_and_rival(candidates)

    def _refine(self, kernel: Kernel, blocks: Blocks, form: MakeForm, rounds: int = _MAX_TRIMMINGS) -> Kernel:
        """Maximise from a good start. A robust fit trims the outliers before each of at most so many rounds."""
        if not self.is_robust:
            return self._maximise(kernel, blocks, form)[1]
        previous_counts = np.zeros(0)
        for _ in range(rounds):
            trimmed = _trim_outliers(kernel, blocks, form)
            counts = np.concatenate([rows.count for rows in trimmed])
            if np.array_equal(counts, previous_counts):
                break
            previous_counts = counts
            _, kernel = self._maximise(kernel, trimmed, form)
            kernel = self._with_sigma(kernel, kernel.values[SIGMA] / _TRIMMED_SD)
        return kernel

    def _refine_sparse(
        self, kernel: Kernel, rows: Observations, choose_points: Callable[[Kernel], np.ndarray]
    ) -> Kernel:
        """Refine by the variational bound where it is tight. A loose one would call noise whatever the points miss."""
        for attempt in range(_MAX_CHOICES_OF_POINTS):
            points = choose_points(kernel)
            sample = rows.sample(_REFINE_CELLS // len(points))
            if Sparse(kernel, sample, points).unresolved() > _TIGHT_BOUND:
                if attempt:
                    return kernel
                return self._refine(kernel, _nested_blocks(rows, kernel, _REFINE_SITES), Exact, rounds=1)
            kernel = self._refine(kernel, [sample], partial(Sparse, points=points), rounds=1)
            if Sparse(kernel, sample, points).unresolved() < _TIGHT_BOUND / 10:
                break  # Otherwise the points held the search back.
        return kernel

    def _log_posterior(self, kernel: Kernel, blocks: Blocks, form: MakeForm) -> tuple[float, np.ndarray]:
        """The log posterior density of the logs of the free values, and its gradient."""
        z = np.log(kernel.values / self.typical.values)[self.free] / _PRIOR_SD
        try:
            values, gradients = zip(*(form(kernel, rows).log_evidence() for rows in blocks), strict=True)
        except np.linalg.LinAlgError:
            return -1e30, np.zeros(len(z))
        gradient = np.sum(gradients, axis=0)[self.free] - z / _PRIOR_SD
        return float(sum(values) - z @ z / 2), gradient

    def _maximise(self, start: Kernel, blocks: Blocks, form: MakeForm) -> tuple[float, Kernel]:
        """The highest log posterior near a start, and the kernel that has it."""
        # Each coordinate is in units of about one standard error, as sigma is known far better than the rest.
        units = np.full(len(self.free), 0.3)
        units[SIGMA] = (2 * sum(rows.count.sum() for rows in blocks) + 10) ** -0.5
        units, centre = units[self.free], np.log(self.typical.values[self.free])

        def kernel_at(position: np.ndarray) -> Kernel:
            values = start.values.copy()
            values[self.free] = np.exp(centre + units * position)
            return start.with_values(values)

        def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._log_posterior(kernel_at(position), blocks, form)
            return -value, -gradient * units

        result = optimize.minimize(
            loss,
            (np.log(start.values[self.free]) - centre) / units,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-limit, limit) for limit in _MAX_LOG_RATIO / units],
            options={"gtol": 0.01, "ftol": 1e-9, "maxfun": 200, "maxls": 12},
        )
        return -result.fun, kernel_at(result.x)

    def _maximise_from_best(self, starts: Sequence[Kernel], blocks: Blocks) -> Kernel:
        """Maximise from the likeliest start at each of two levels of noise, which often lead to different peaks."""
        optima = []
        for factor in (0.2, 2.0) if self.free[SIGMA] else (1.0,):
            kernels = [self._with_sigma(kernel, factor * kernel.values[SIGMA]) for kernel in starts]
            likeliest = max(kernels, key=lambda kernel: self._log_posterior(kernel, blocks, Exact)[0])
            optima.append(self._maximise(likeliest, blocks, Exact))
        return max(optima, key=lambda optimum: optimum[0])[1]

    def _lengthscale_grid(self, blocks: Blocks) -> list[Kernel]:
        """Kernels whose free lengthscales run from the gap between neighbours to beyond the whole range."""
        typical, is_length = self.typical, np.r_[self.free[:-2], False, False]
        if not is_length.any():
            return [typical]
        sites = [typical.in_lengthscales(rows.sites) for rows in blocks]
        gap = min(np.median(np.asarray(KDTree(points).query(points, 2)[0])[:, 1]) for points in sites)
        factors = np.geomspace(np.clip(2 * gap, 1e-6, 0.5), 2 * np.sqrt(is_length.sum()), _GRID_SIZE)
        return [typical.with_values(typical.values * np.where(is_length, factor, 1)) for factor in factors]

    def _match_sigma(self, kernel: Kernel, blocks: Blocks) -> "_Candidate":
        """Move sigma until the median leave-one-out residual is a Normal's."""
        counts, fits = np.concatenate([rows.count for rows in blocks]), []
        for _ in range(4):
            earlier = zip(blocks, fits or [None] * len(blocks), strict=True)
            fits = [recentre(Exact(kernel, rows), fit, sweeps=2) for rows, fit in earlier]
            scale = median(np.abs(np.concatenate([fit.residuals for fit in fits])), counts) / NORMAL_QUARTILE
            kernel = self._with_sigma(kernel, kernel.values[SIGMA] * np.clip(scale, 0.1, 10))
        return _Candidate(kernel, blocks, fits)

    def _with_sigma(self, kernel: Kernel, sigma: float) -> Kernel:
        """The kernel with this sigma, unless the user gave one."""
        return kernel.with_values(np.r_[kernel.values[:SIGMA], sigma]) if self.free[SIGMA] else kernel


class _Candidate:
    """Hyperparameters for a robust fit, and how well the rows predict one another under them.

    Attributes:
        count: The copies of each row, over all the blocks.
        scores: Each row's leave-one-out log score.
        is_believed: Whether it has any weight.
        mixture_score: The total score if a tenth of the rows could lie anywhere.
        trimmed_score: The total score of the three quarters of the rows that are predicted best.
    """

    def __init__(self, kernel: Kernel, blocks: Blocks, fits: Sequence[WeightedFit]) -> None:
        self.kernel = kernel
        self.count = np.concatenate([rows.count for rows in blocks])
        self.scores = np.concatenate([fit.log_scores for fit in fits])
        self.is_believed = np.concatenate([fit.weights > 0 for fit in fits])

        anywhere = stats.cauchy.logpdf(np.concatenate([rows.y for rows in blocks]).clip(-1e6, 1e6), scale=3)
        mixture = np.logaddexp(np.log(0.9) + self.scores, np.log(0.1) + anywhere)
        self.mixture_score = float(self.count @ mixture)
        order = np.argsort(-self.scores)
        taken = np.diff(np.minimum(np.cumsum(self.count[order]), 0.75 * self.count.sum()), prepend=0)
        self.trimmed_score = float(taken @ self.scores[order])


def _best_and_rival(candidates: Sequence[_Candidate]) -> tuple[Kernel, Kernel | None]:
    """The best kernel, and any rival: one that gives up a few rows and predicts the rest much better.

    A run of faults and a narrow peak look alike, so the user is told when both readings were found.
    """
    scores = np.array([candidate.mixture_score for candidate in candidates])
    scores[0] += _CLEAR_GAIN
    best = candidates[int(scores.argmax())]
    for other in candidates:
        gain = (best.count * (best.is_believed & other.is_believed)) @ (other.scores - best.scores)
        if gain > _RIVAL_GAIN and (best.is_believed & ~other.is_believed).sum() >= 3:
            return best.kernel, other.kernel
    return best.kernel, None


def _nested_blocks(rows: Observations, kernel: Kernel, size: int) -> Blocks:
    """Up to `size` sites from all over, then from ever smaller neighbourhoods, down to adjacent ones.

    A sample from all over would take fine detail for noise, and adjacent sites alone would miss the trend.
    """
    rng, sites = np.random.default_rng(0), kernel.in_lengthscales(rows.sites)
    blocks, neighbours = [rows.sample(size)], len(sites)
    while neighbours > size:
        neighbours = max(size, neighbours // 10)
        distance = np.sum((sites - sites[rng.integers(len(sites))]) ** 2, axis=1)
        nearest = np.argsort(distance, kind="stable")[:neighbours]
        blocks.append(rows.take_sites(rng.choice(nearest, size, replace=False)))
    return blocks


def _trim_outliers(kernel: Kernel, blocks: Blocks, form: MakeForm) -> Blocks:
    """Each block without its outlying rows, but with half of them at least."""
    trimmed = []
    for rows in blocks:
        sizes = np.abs(fit_robust(form(kernel, rows)).residuals)
        trimmed.append(rows.mask(sizes <= max(_TRIM, median(sizes, rows.count))))
    return trimmed
