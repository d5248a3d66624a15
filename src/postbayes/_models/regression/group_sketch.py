"""A rough fit of group effects, by penalised quasi-likelihood with weights against outliers."""

from dataclasses import dataclass

import numpy as np

from postbayes._data import scales
from postbayes._data.formulas import Matrices
from postbayes._models.regression.families import FAMILIES, LINKS, PROBABILITIES

_SWEEPS = 16


@dataclass(frozen=True)
class GroupSketch:
    """One group term's sds, the typical size of its columns, and the quadratic that `Group` describes."""

    sd: np.ndarray
    column_scale: np.ndarray
    information: np.ndarray
    pull: np.ndarray
    overlap: np.ndarray


def sketch_groups(
    x: np.ndarray,
    y: np.ndarray,
    rows: Matrices,
    frequency: np.ndarray,
    family: str,
    link: str,
    coefficients: np.ndarray,
    working: np.ndarray,
    spread: float,
) -> tuple[np.ndarray, tuple[GroupSketch, ...], np.ndarray, float]:
    """Add independent group effects to a robust fit of the linearised response `working`, by EM.

    Returns:
        The coefficients, each term's sketch, the residuals of `working`, and the typical variance of the
        fitted effects, which those residuals lack.
    """
    terms, kind = rows.groups, FAMILIES[family]
    is_scored = kind.is_discrete and link in ("log", *PROBABILITIES)  # by Fisher scoring
    sizes = [np.sqrt(np.average(term.z**2, axis=0, weights=frequency)) for term in terms]
    sds = [(1.0 if is_scored else spread) / size for size in sizes]
    fitted, variances = np.zeros((len(terms), len(y))), np.zeros(len(terms))
    sketches = {}

    def linearised(sweep: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's residual on the scale of the linear predictor, and its weight."""
        eta = x @ coefficients + fitted.sum(axis=0)
        if is_scored:
            left, precision = _scoring(
                eta + (0 if rows.offset is None else rows.offset), y, rows.trials, family, link
            )
        else:
            left = working - eta
            precision = 1 / max(scales.spread(left, frequency) ** 2 + variances.sum(), 1e-14 * spread**2)
        if kind.response != "binary":  # Huber's weights at first, and Cauchy's once the effects are near.
            precision = precision / np.maximum(np.abs(left) * np.sqrt(precision) / 2, 1) ** (
                1 if sweep < 10 else 2
            )
        return left, precision * frequency

    for sweep in range(_SWEEPS):
        for index, term in enumerate(terms):
            left, weights = linearised(sweep)
            weighted = weights[:, None] * term.z
            information = _by_level(term.codes, weighted[:, :, None] * term.z[:, None, :])
            pull = _by_level(term.codes, weighted * (left + fitted[index])[:, None])
            covariance = np.linalg.inv(information + np.diag(sds[index] ** -2.0))
            effects = np.einsum("gij,gj->gi", covariance, pull)
            floor = 0.05 / np.sqrt(np.mean(weights) + 1e-300) / sizes[index]
            sds[index] = np.maximum(
                np.sqrt(np.mean(effects**2 + np.einsum("gii->gi", covariance), axis=0)), floor
            )
            fitted[index] = np.einsum("ni,ni->n", term.z, effects[term.codes])
            variances[index] = np.median(
                np.einsum("gij,gji->g", covariance, information) / _by_level(term.codes, weights + 1e-300)
            )
            if sweep == _SWEEPS - 1:
                # Each term answers for its share of a move in the coefficients.
                overlap = np.array(
                    [_by_level(term.codes, weighted * column[:, None]).T for column in x.T]
                ) / len(terms)
                overlap = overlap.reshape(x.shape[1], *pull.T.shape)
                sketches[index] = GroupSketch(sds[index], sizes[index], information.T, pull.T, overlap)
        if is_scored and sweep < _SWEEPS - 1:
            left, weights = linearised(sweep)
            step = np.linalg.solve(x.T * weights @ x + 0.2 * np.eye(x.shape[1]), x.T @ (weights * left))
            coefficients = coefficients + step / max(1, np.abs(x @ step).max() / 2)
    return (
        coefficients,
        tuple(sketches.values()),
        working - x @ coefficients - fitted.sum(axis=0),
        float(variances.sum()),
    )


def _scoring(
    eta: np.ndarray, y: np.ndarray, trials: np.ndarray | None, family: str, link: str
) -> tuple[np.ndarray, np.ndarray]:
    """Fisher scoring's working residual and weight for each discrete row."""
    if link == "log":
        mean = LINKS[link].parameter(np.clip(eta, -20, 40), np)
        # Where a count is far above its mean the linear step would overshoot, and the log does not.
        left = np.where(y > mean + 3, np.log1p(y) - np.log1p(mean), (y - mean) / mean)
        return left, mean / (1 + mean / 4 * (family == "negative_binomial"))
    count, probability = 1.0 if trials is None else np.maximum(trials, 1e-9), PROBABILITIES[link]
    eta = np.clip(eta, *LINKS[link].predictor(np.array([1e-4, 1 - 1e-4])))
    p, slope = probability(eta), (probability(eta + 1e-4) - probability(eta - 1e-4)) / 2e-4
    return (y / count - p) / slope, count * slope**2 / (p * (1 - p))


def _by_level(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    return np.stack([np.bincount(codes, column) for column in flat.T], axis=1).reshape(-1, *values.shape[1:])
