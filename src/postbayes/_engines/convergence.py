"""Rank-normalised split R-hat and effective sample sizes, for all quantities at once.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and the tests hold
them to ArviZ's. Every fit needs them, and importing ArviZ would take longer than most fits do.
Below `diagnose`, `chains` is shaped (quantity, chain, draw).
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

from postbayes._engines.runtime.parallel import in_threads

_FEW_LAGS = 20


class Convergence(NamedTuple):
    """The diagnostics of each quantity; NaN for a quantity that never varies."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray


def diagnose(draws: np.ndarray) -> Convergence:
    """Diagnose draws shaped (chain, draw, quantity)."""
    quantities = draws.shape[2]
    width = min(256, max(16, math.ceil(quantities / 2)))
    blocks = [draws[..., start : start + width] for start in range(0, quantities, width)]
    return Convergence(*np.hstack(list(in_threads(_diagnose_block, blocks))))


def _diagnose_block(draws: np.ndarray) -> np.ndarray:
    chains = np.ascontiguousarray(np.moveaxis(draws, 2, 0))
    half = chains.shape[2] // 2
    split = np.concatenate([chains[:, :, :half], chains[:, :, -half:]], axis=1)
    with np.errstate(all="ignore"):
        ordered = np.sort(chains.reshape(len(chains), -1), axis=1)
        low, median, high = (_sorted_quantile(ordered, level)[:, None, None] for level in (0.05, 0.5, 0.95))
        normalised, folded = _rank_normalise(split), _rank_normalise(np.abs(split - median))
        ess_bulk = _effective_size(normalised)
        ess_tail = np.minimum(_effective_size(split <= low), _effective_size(split <= high))
        r_hat = np.fmax(_r_hat(normalised), _r_hat(folded))
    return np.where(ordered[:, 0] < ordered[:, -1], [ess_bulk, ess_tail, r_hat], np.nan)


def _sorted_quantile(ordered: np.ndarray, level: float) -> np.ndarray:
    below, fraction = divmod(level * (ordered.shape[1] - 1), 1)
    return ordered[:, int(below)] + fraction * (ordered[:, int(below) + 1] - ordered[:, int(below)])


def _rank_normalise(chains: np.ndarray) -> np.ndarray:
    """Replace values by the normal quantiles of their ranks, ties sharing their mean rank."""
    values = chains.reshape(len(chains), -1)
    count = values.shape[1]
    order = (np.argsort(values, axis=1) + count * np.arange(len(values))[:, None]).ravel()
    ordered = values.ravel()[order]
    begins_tie = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    begins_tie[::count] = True
    tie_starts = np.flatnonzero(begins_tie)
    tie_sizes = np.diff(tie_starts, append=ordered.size)
    scores = np.empty(ordered.size)
    scores[order] = np.repeat(_normal_scores(count)[2 * (tie_starts % count) + tie_sizes - 1], tie_sizes)
    return scores.reshape(chains.shape)


@lru_cache(maxsize=4)
def _normal_scores(count: int) -> np.ndarray:
    """Φ⁻¹((r − 3/8) / (count + 1/4)) for the ranks r = 1, 1.5, 2, ..."""
    return ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4))


def _r_hat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[2]
    within = chains.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt((length - 1) / length + chains.mean(axis=2).var(axis=1, ddof=1) / within)


def _effective_size(chains: np.ndarray) -> np.ndarray:
    """Each quantity's effective sample size. Good chains forget so fast that a few lags settle it."""
    length, means = chains.shape[2], chains.mean(axis=2)
    centred = (chains - means[..., None]).astype(np.float32)
    sizes, needs_more = np.empty(len(chains)), np.ones(len(chains), dtype=bool)
    if length > 4 * _FEW_LAGS:
        products = [np.vecdot(centred[..., lag:], centred[..., : length - lag]) for lag in range(_FEW_LAGS)]
        sizes, needs_more = _geyer(np.mean(products, axis=2, dtype=np.float64).T / length, means, length)
    if needs_more.any():
        sizes[needs_more] = _geyer(_autocovariance_by_fft(centred[needs_more]), means[needs_more], length)[0]
    return sizes


def _autocovariance_by_fft(centred: np.ndarray) -> np.ndarray:
    length = centred.shape[2]
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = np.asarray(fft.rfft(centred, padded), dtype=np.complex64)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1, dtype=np.float64)
    return np.asarray(fft.irfft(power, padded))[:, :length] / length


def _geyer(autocovariance: np.ndarray, means: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Effective sizes by Geyer's initial monotone sequence, and whether each sum needs more lags than it had.

    The size is draws / τ, with τ = 2 Σₖ (ρ₂ₖ + ρ₂ₖ₊₁) − 1 over the pairs before the first that is not positive.
    """
    draws, lags = means.shape[1] * length, autocovariance.shape[1]
    within = autocovariance[:, :1] * length / (length - 1)
    variance = autocovariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    correlation = 1 - (within - autocovariance) / variance
    correlation[:, 0] = 1

    even = correlation[:, 0 : lags - 2 : 2]
    pairs = even + correlation[:, 1 : lags - 1 : 2]
    is_counted = np.logical_and.accumulate(pairs > 0, axis=1)
    needs_more = is_counted[:, -1].copy()
    is_counted[:, -1] = False
    next_even = even[np.arange(len(even)), is_counted.sum(axis=1)]
    tau = 2 * np.sum(np.minimum.accumulate(pairs, axis=1) * is_counted, axis=1) - 1 + np.maximum(next_even, 0)
    return np.where(variance[:, 0] > 0, draws / np.maximum(tau, 1 / np.log10(draws)), draws), needs_more
