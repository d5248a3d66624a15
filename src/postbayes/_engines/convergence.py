"""Rank-normalised split R-hat and effective sample sizes, for all quantities at once.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and the tests hold
them to ArviZ's. Every fit needs them, and importing ArviZ would take longer than most fits do.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

from postbayes._engines.runtime.parallel import in_threads

_FEW_LAGS = 20


class Convergence(NamedTuple):
    """One value of each for every quantity; NaN for a quantity that never varies."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray


def diagnose(draws: np.ndarray) -> Convergence:
    """Diagnose draws shaped (chain, draw, quantity)."""
    width = min(256, max(16, -(-draws.shape[2] // 2)))
    blocks = in_threads(
        _diagnose, [draws[..., start : start + width] for start in range(0, draws.shape[2], width)]
    )
    return Convergence(*map(np.concatenate, zip(*blocks, strict=True)))


def _diagnose(draws: np.ndarray) -> Convergence:
    whole = np.ascontiguousarray(np.moveaxis(draws, 2, 0))
    half = whole.shape[2] // 2
    split = np.concatenate([whole[:, :, :half], whole[:, :, -half:]], axis=1)
    with np.errstate(all="ignore"):
        ordered = np.sort(whole.reshape(len(whole), -1), axis=1)
        low, middle, high = (_quantile(ordered, level)[:, None, None] for level in (0.05, 0.5, 0.95))
        scores = _normal_scores(split)
        tail = np.minimum(_effective_size(split <= low), _effective_size(split <= high))
        r_hat = np.fmax(_r_hat(scores), _r_hat(_normal_scores(np.abs(split - middle))))
        results = _effective_size(scores), tail, r_hat
    return Convergence(*(np.where(ordered[:, 0] < ordered[:, -1], each, np.nan) for each in results))


def _quantile(ordered: np.ndarray, level: float) -> np.ndarray:
    below, part = divmod(level * (ordered.shape[1] - 1), 1)
    return ordered[:, int(below)] + part * (ordered[:, int(below) + 1] - ordered[:, int(below)])


def _normal_scores(chains: np.ndarray) -> np.ndarray:
    """Replace values by the normal quantiles of their ranks, ties sharing their mean rank."""
    values = chains.reshape(len(chains), -1)
    count = values.shape[1]
    order = (np.argsort(values, axis=1) + count * np.arange(len(values))[:, None]).ravel()
    ordered = values.ravel()[order]
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    is_first[::count] = True
    first = np.flatnonzero(is_first)
    tied = np.diff(first, append=ordered.size)
    scores = np.empty(ordered.size)
    scores[order] = np.repeat(_score_table(count)[2 * (first % count) + tied - 1], tied)
    return scores.reshape(chains.shape)


@lru_cache(maxsize=4)
def _score_table(count: int) -> np.ndarray:
    """The normal score of each whole and half rank."""
    return ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4))


def _r_hat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[2]
    within = chains.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt((length - 1) / length + chains.mean(axis=2).var(axis=1, ddof=1) / within)


def _effective_size(chains: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence estimator."""
    means = chains.mean(axis=2)
    centred = (chains - means[..., None]).astype(np.float32)
    sizes, is_cut_short = np.empty(len(chains)), np.ones(len(chains), dtype=bool)
    if chains.shape[2] > 4 * _FEW_LAGS:  # Good chains forget so fast that a few lags settle the sum.
        sizes, is_cut_short = _from_covariances(_few_covariances(centred), means, chains.shape[2])
    if is_cut_short.any():
        covariance = _all_covariances(centred[is_cut_short])
        sizes[is_cut_short] = _from_covariances(covariance, means[is_cut_short], chains.shape[2])[0]
    return sizes


def _few_covariances(centred: np.ndarray) -> np.ndarray:
    length = centred.shape[2]
    lagged = [np.vecdot(centred[..., lag:], centred[..., : length - lag]) for lag in range(_FEW_LAGS)]
    return np.mean(lagged, axis=2, dtype=np.float64).T / length


def _all_covariances(centred: np.ndarray) -> np.ndarray:
    length = centred.shape[2]
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum: Any = np.asarray(fft.rfft(centred, padded))
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1, dtype=np.float64)
    return np.asarray(fft.irfft(power, padded))[:, :length] / length


def _from_covariances(
    covariance: np.ndarray, means: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """The effective sizes, and whether each sum was still going at the last of these lags."""
    count, lags = means.shape[1], covariance.shape[1]
    within = covariance[:, :1] * length / (length - 1)
    total = covariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    correlation = 1 - (within - covariance) / total
    correlation[:, 0] = 1

    even = correlation[:, 0 : lags - 2 : 2]
    pairs = even + correlation[:, 1 : lags - 1 : 2]
    counted = np.logical_and.accumulate(pairs > 0, axis=1)
    is_cut_short = counted[:, -1].copy()
    counted[:, -1] = False
    following = even[np.arange(len(even)), counted.sum(axis=1)]
    time = 2 * np.sum(np.minimum.accumulate(pairs, axis=1) * counted, axis=1) - 1 + np.maximum(following, 0)
    size = count * length
    return np.where(total[:, 0] > 0, size / np.maximum(time, 1 / np.log10(size)), size), is_cut_short
