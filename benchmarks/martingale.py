"""The martingale posteriors' speed against a compiled plain simulation, their cost in n, and their coverage.

    python benchmarks/martingale.py [speed | cost [rows ...] | coverage [data sets]]

`speed`, the default, also holds the density's sds against a plain simulation's and against exact values.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.scipy.special import ndtr, ndtri
from scipy import special
from scipy.interpolate import CubicSpline

import postbayes as pb
from postbayes.predictives import Copula, Quantile

T = TypeVar("T")
DRAWS, STEPS, GRID = 1000, 5000, np.linspace(5, 40, 200)


def timed(work: Callable[[], T]) -> tuple[T, np.ndarray]:
    """The result, and the wall and CPU seconds."""
    before = np.array([time.perf_counter(), time.process_time()])
    result = work()
    return result, np.array([time.perf_counter(), time.process_time()]) - before


def plain_simulation(cdf: Array, density: Array, w: Array, count: int, rho: float) -> Array:
    """The last density of the textbook recursion, with no logarithms, for each column of Normal scores `w`."""
    s = (1 - rho**2) ** 0.5

    def step(state: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, None]:
        (u, p), (i, w) = state, new
        alpha, z = (2 - 1 / i) / (i + 1), ndtri(jnp.clip(u, 1e-15, 1 - 1e-15))
        e = (z - rho * w[:, None]) / s
        return (u + alpha * (ndtr(e) - u), p * (1 - alpha + alpha * jnp.exp((z**2 - e**2) / 2) / s)), None

    start = tuple(jnp.tile(values, (w.shape[1], 1)) for values in (cdf, density))
    return jax.lax.scan(step, start, (count + 1.0 + jnp.arange(len(w)), w))[0][1]


def exact_sds(cdf: np.ndarray, density: np.ndarray, count: int, rho: float) -> np.ndarray:
    """The plain simulation's density sds with no Monte Carlo error, by a backward recursion for E[ratio²]."""
    z, w, s = np.linspace(-6, 6, 61), np.linspace(-7, 7, 71), (1 - rho**2) ** 0.5
    probabilities, u, e = special.softmax(-(w**2) / 2), special.ndtr(z)[:, None], (z[:, None] - rho * w) / s
    shift, growth = special.ndtr(e) - u, np.exp((z[:, None] ** 2 - e**2) / 2) / s - 1
    log_squares = CubicSpline(z, np.zeros(len(z)))
    for i in range(count + STEPS, count, -1):
        alpha = (2 - 1 / i) / (i + 1)
        later = np.exp(log_squares(np.clip(special.ndtri(u + alpha * shift), -6, 6)))
        log_squares = CubicSpline(z, np.log((1 + alpha * growth) ** 2 * later @ probabilities))
    return density * np.sqrt(np.expm1(log_squares(np.clip(special.ndtri(cdf), -6, 6))))


def speed() -> None:
    """Time a density's draws beside the plain simulation, and compare the sds of both with exact ones."""
    y = pb.datasets.load("galaxies")["velocity"].to_numpy() / 1000

    def fit_and_curve(draws: int = DRAWS) -> tuple[pb.Posterior, np.ndarray]:
        posterior = pb.fit(None, y, pb.Martingale(Copula()), draws=draws, seed=0)
        return posterior, posterior.curve("density", GRID).to_numpy()

    fit_and_curve(10)
    runs = [timed(fit_and_curve) for _ in range(5)]
    (posterior, fast), our_times = runs[0][0], np.median([times for _, times in runs], axis=0)
    fine = np.linspace(-10, 55, 6501)
    density, rho = np.exp(posterior.log_score(GRID).to_numpy()), posterior.info["rho"]
    mass = np.exp(posterior.log_score(fine).to_numpy())
    cdf = np.interp(GRID, fine, (mass.cumsum() - mass / 2) / mass.sum())

    with jax.enable_x64(True):
        w = np.random.default_rng(0).normal(size=(STEPS, DRAWS))
        program = (
            jax.jit(plain_simulation, static_argnums=(3, 4)).lower(cdf, density, w, len(y), rho).compile()
        )
        slow, plain_times = timed(lambda: np.asarray(program(cdf, density, w)))
    print("| Galaxies, 1000 draws at 200 points | Wall s | CPU s |\n|---|---|---|")
    print(f"| `fit` and `curve`, with the search for rho | {our_times[0]:.3f} | {our_times[1]:.3f} |")
    print(f"| compiled plain simulation of 5000 steps | {plain_times[0]:.1f} | {plain_times[1]:.1f} |")
    ratios = plain_times / our_times
    print(f"| ratio (target 30) | {ratios[0]:.0f} | {ratios[1]:.0f} |\n")

    bulk, exact = (cdf > 0.02) & (cdf < 0.98), exact_sds(cdf, density, len(y), rho)
    many = fit_and_curve(40_000)[1]
    print(
        "Worst error in the density's sd where 0.02 < cdf < 0.98, against the exact sds of 5000 plain steps:"
    )
    methods = {"ours, 40,000 draws (target 3%)": many, "ours, 1000": fast, "plain, 1000": slow}
    for name, draws in methods.items():
        errors = np.abs(draws.std(axis=0) / exact - 1)[bulk]
        print(f"  {name}: {errors.max():.1%} (mean {errors.mean():.1%})")


def cost() -> None:
    """Time each kind of copula fit as the rows grow."""
    rng = np.random.default_rng(0)
    print("CPU seconds of a fit with 4000 draws.\n")
    print("| Rows | One column | Two columns | `y ~ x` | `label ~ x` |\n|---|---|---|---|---|")
    for rows in map(int, sys.argv[2:] or (100, 1000)):
        x = rng.normal(size=rows)
        table = pd.DataFrame({"x": x, "y": np.sin(2 * x) + rng.gamma(2, 0.3, rows)})
        table["label"] = table["y"] > 0.6
        cases = [(None, table["y"]), (None, table[["x", "y"]]), ("y ~ x", table), ("label ~ x", table)]
        cells = []
        for model, data in cases:
            try:
                _, (_, cpu) = timed(partial(pb.fit, model, data, pb.Martingale(Copula()), seed=0))
                cells.append(f"{cpu:.1f}")
            except pb.DataError:
                cells.append("refused")
        print(f"| {rows:,} | {' | '.join(cells)} |", flush=True)


def coverage() -> None:
    """Count how often 95% intervals from 100 Normal rows hold the truth."""
    count, truth = int(sys.argv[2]) if sys.argv[2:] else 100, np.array([0, 1, special.ndtri(0.9)])
    print("| Rule | Mean | Sd | 0.9 quantile |\n|---|---|---|---|")
    for rule in (Copula(), Quantile(orders=3)):
        covered = np.zeros(3)
        for seed in range(count):
            y = np.random.default_rng(seed).normal(size=100)
            posterior = pb.fit(None, y, pb.Martingale(rule), draws=250, seed=seed)
            draws = [posterior.draws["mean"], posterior.draws["sd"], posterior.curve("quantile", 0.9)[0.9]]
            lower, upper = np.quantile(draws, [0.025, 0.975], axis=1)
            covered += (lower < truth) & (truth < upper)
        print(f"| `{rule!r}` | {' | '.join(f'{share:.0%}' for share in covered / count)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.FitWarning)
    {"speed": speed, "cost": cost, "coverage": coverage}[sys.argv[1] if sys.argv[1:] else "speed"]()
