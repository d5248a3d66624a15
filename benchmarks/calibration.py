"""How often 95% intervals cover the truth, under right and wrong models; and Robust()'s warnings.

    python benchmarks/calibration.py [data sets, by default 1000]

The predictor is 1 + 0.5 x1 − 0.3 x2 + 0 x3 with standard Normal covariates. Each fit has 1000 draws.
"""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import postbayes as pb

TRUTH = {"Intercept": 1.0, "x1": 0.5, "x2": -0.3, "x3": 0.0}
CASES = {
    "Normal noise": "Gibbs(Log())",
    "noise variance 0.2 + 0.8 x1²": "Gibbs(Log())",
    "Poisson model, negative-binomial data": "Gibbs(Log())",
    "Normal noise, robust fit": "Robust()",
    "10% of responses raised by 8": "Robust()",
}


def simulate(case: int, rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([case, rows, seed])
    x, noise = rng.normal(size=(rows, 3)), rng.normal(size=rows)
    eta = 1 + x @ [0.5, -0.3, 0]
    y = [
        eta + noise,
        eta + noise * np.sqrt(0.2 + 0.8 * x[:, 0] ** 2),
        rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        eta + noise,
        eta + noise + 8 * (rng.random(rows) < 0.1),
    ][case]
    return pd.DataFrame(x, columns=list(TRUTH)[1:]).assign(y=y)


def run(case: int, rows: int, count: int) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Each coefficient's coverage under the calibrated update and under Bayes, the mean width and the share warned."""
    warnings.simplefilter("ignore", pb.FitWarning)
    model = pb.Regression("y ~ x1 + x2 + x3", family="poisson" if case == 2 else "gaussian")
    updates = (pb.Gibbs(pb.losses.Log()) if case < 3 else pb.Robust(), pb.Bayes())
    bounds, warned, truth = np.empty((2, count, 2, 4)), 0, list(TRUTH.values())
    for seed in range(count):
        table = simulate(case, rows, seed)
        for which, update in enumerate(updates):
            posterior = pb.fit(model, table, update, draws=1000, seed=seed)
            bounds[which, seed] = np.quantile(
                [posterior.draws[name] for name in TRUTH], [0.025, 0.975], axis=1
            )
            # At 1000 draws the effective sample size is sometimes short of 400, which is not the data's doing.
            warned += which == 0 and any("draws." not in each for each in posterior.info["warnings"])
    covered = 100 * np.mean((bounds[:, :, 0] < truth) & (truth < bounds[:, :, 1]), axis=1)
    return covered[0], covered[1], float(np.mean(bounds[0, :, 1] - bounds[0, :, 0])), warned / count


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    jobs = [(case, rows, count) for case in range(len(CASES)) for rows in (100, 500)]
    print(
        "| Data | n | Update | Coverage, % | Mean width | Fits with a warning | Bayes' coverage, % |\n"
        + "|---" * 7
        + "|"
    )
    met = True
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for (case, rows, _), (ours, bayes, width, warned) in zip(
            jobs, pool.map(run, *zip(*jobs, strict=True)), strict=True
        ):
            name, update = list(CASES.items())[case]
            spans = [f"{each.min():.1f}–{each.max():.1f}" for each in (ours, bayes)]
            print(
                f"| {name} | {rows} | `{update}` | {spans[0]} | {width:.3f} | {warned:.1%} | {spans[1]} |",
                flush=True,
            )
            met &= bool(ours.min() >= 92 and ours.max() <= 98)
    print(f"\nThe target of 92–98% for every coefficient is {'met' if met else 'MISSED'}.")
