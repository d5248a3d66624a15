"""How often the 95% intervals of `Bootstrap` and `Bagged` cover under each design, beside the sandwich's.

`python benchmarks/resampling.py [word ...]` prints the table in docs/bootstrap.md, or its rows with these words.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.signal import lfilter

import postbayes as pb
from postbayes import losses

Sample = tuple[np.ndarray, np.ndarray, dict[str, Any]]
"""A predictor, the noise, and the arguments of `fit` that give their design."""


def autoregression(rng: Generator, length: int) -> np.ndarray:
    """A stationary AR(0.7) of variance 1."""
    return lfilter([0.51**0.5], [1, -0.7], rng.normal(size=length + 50))[50:]


def series(rng: Generator) -> Sample:
    """100 times. The predictor and the noise are both AR(0.7)."""
    return autoregression(rng, 100), autoregression(rng, 100), {"time": np.arange(100)}


def weights(rng: Generator) -> Sample:
    """200 rows. One with positive noise is four times as likely to be drawn."""
    is_high = rng.random(200) < 0.8
    noise = np.abs(rng.normal(size=200)) * np.where(is_high, 1, -1)
    return rng.normal(size=200), noise, {"weights": np.where(is_high, 1.0, 4.0)}


def strata(rng: Generator) -> Sample:
    """15 strata of 2 clusters of 7 rows. The strata's means differ, and add up to 0."""
    cluster = np.arange(210) // 7
    x, noise = (rng.normal(size=30)[cluster] + rng.normal(size=210) for _ in range(2))
    return x, noise + np.linspace(-2, 2, 15)[cluster // 2], {"cluster": cluster, "strata": cluster // 2}


def clusters(rng: Generator) -> Sample:
    """10 clusters of 3 to 39 rows."""
    cluster = np.repeat(np.arange(10), np.arange(3, 40, 4))
    x, noise = (rng.normal(size=10)[cluster] + rng.normal(size=210) for _ in range(2))
    return x, noise, {"cluster": cluster}


def crossed(rng: Generator, effect: float = 1.0) -> Sample:
    """15 by 14 clusters, with effects of both in the predictor and in the noise."""
    a, b = np.divmod(np.arange(210), 14)
    x, noise = (
        effect * (rng.normal(size=15)[a] + rng.normal(size=14)[b]) + rng.normal(size=210) for _ in range(2)
    )
    return x, noise, {"cluster": [a, b]}


def crossed_without_effects(rng: Generator) -> Sample:
    """The same clusters of independent rows, where products of weights vary three times too much."""
    return crossed(rng, 0.0)


DESIGNS = (series, weights, strata, clusters, crossed, crossed_without_effects)

# The model, the update, what it estimates, that parameter's true value, and the number of data sets.
ROWS = {
    "Calibrated(), slope": ("y ~ x", pb.Calibrated(), "x", 1, 200),
    "Bootstrap(), slope": ("y ~ x", pb.Bootstrap(), "x", 1, 200),
    "Bootstrap(Quantile(0.5)), slope": ("y ~ x", pb.Bootstrap(losses.Quantile(0.5)), "x", 1, 200),
    "no model, mean": (None, pb.Bootstrap(losses.Squared()), "mean", 0, 500),
    "no model, median": (None, pb.Bootstrap(losses.Quantile(0.5)), "quantile", 0, 500),
    "Bagged(bags=20), slope": ("y ~ x", pb.Bagged(bags=20), "x", 1, 60),
}


def coverage(
    design: Callable[[Generator], Sample], model: str | None, update: Any, name: str, truth: float, count: int
) -> float:
    """The share of the intervals that hold the truth. One that is withheld counts as a miss."""
    covered = 0
    for seed in range(count):
        x, noise, arguments = design(np.random.default_rng(seed))
        data = noise if model is None else pd.DataFrame({"x": x, "y": x + noise})
        summary = pb.fit(model, data, update, draws=1000, seed=seed, **arguments).summary()
        covered += summary.loc[name, "lower"] <= truth <= summary.loc[name, "upper"]
    return covered / count


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.FitWarning)
    print(f"| | Data sets | {' | '.join(design.__name__ for design in DESIGNS)} |")
    for label, row in ROWS.items():
        if all(word in label for word in sys.argv[1:]):
            cells = " | ".join(f"{coverage(design, *row):.1%}" for design in DESIGNS)
            print(f"| {label} | {row[-1]} | {cells} |", flush=True)
