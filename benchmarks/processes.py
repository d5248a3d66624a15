"""Gaussian processes: accuracy under outliers, the sparse form at scale, and speed beside scikit-learn.

    python benchmarks/processes.py accuracy [data sets, by default 50]
    python benchmarks/processes.py large [rows, by default 100000]
    python benchmarks/processes.py speed

The noise sd is 0.3, and a tenth of the rows are outliers. The benchmark is the ordinary process fitted to the
other rows.
"""

import resource
import sys
import time
import warnings

import numpy as np
import pandas as pd

import postbayes as pb

CASES = {
    "sin x, clean": 1.0,
    "sin x, outliers +U(3, 9)": 1.0,
    "5 sin x, values near the peaks drop to 0": 5.0,
}
GRID = pd.DataFrame({"x": np.linspace(0, 10, 200)})


def simulate(case: int, rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The table, and which rows are outliers."""
    rng = np.random.default_rng([case, seed])
    x = rng.uniform(0, 10, rows)
    y = list(CASES.values())[case] * np.sin(x) + 0.3 * rng.normal(size=rows)
    eligible = np.flatnonzero(np.abs(np.sin(x)) > 0.8) if case == 2 else np.arange(rows)
    is_outlier = np.isin(np.arange(rows), rng.choice(eligible, rows // 10 if case else 0, replace=False))
    if case == 2:
        y[is_outlier] = 0.3 * rng.normal(size=is_outlier.sum())
    else:
        y[is_outlier] += rng.uniform(3, 9, is_outlier.sum())
    return pd.DataFrame({"x": x, "y": y}), is_outlier


def error_and_coverage(posterior: pb.Posterior, amplitude: float) -> tuple[float, float]:
    """The curve's root mean squared error, and the share of it that its 95% band covers."""
    band, truth = posterior.predict(GRID, mean=True), amplitude * np.sin(GRID["x"])
    return np.sqrt(np.mean((band["mean"] - truth) ** 2)), truth.between(band["lower"], band["upper"]).mean()


def accuracy(count: int = 50) -> None:
    """Compare the ordinary and the robust fit with a fit to the inliers, in each case."""
    lines = {}
    for case, (name, amplitude) in enumerate(CASES.items()):
        models = {
            "given": pb.GaussianProcess(
                "y ~ x", kernel="rbf", lengthscale=1.5, amplitude=amplitude, sigma=0.3
            ),
            "fitted, rbf": pb.GaussianProcess("y ~ x", kernel="rbf"),
            "fitted, default kernel": pb.GaussianProcess("y ~ x"),
        }
        for setting, model in models.items():
            results, warned = [], 0
            for seed in range(count):
                table, is_outlier = simulate(case, 100, seed)
                fits = [(table, pb.Bayes()), (table, pb.Robust()), (table[~is_outlier], pb.Bayes())]
                posteriors = [pb.fit(model, data, update, seed=seed, draws=10) for data, update in fits]
                results.append([error_and_coverage(posterior, amplitude) for posterior in posteriors])
                warned += bool(posteriors[1].info["warnings"])
            errors, covered = np.array(results).T
            medians = np.median(errors, axis=1)
            ratio, far_worse = medians[1] / medians[2], np.mean(errors[1] > 2 * errors[2])
            lines[name, setting] = [*medians, ratio, far_worse, *covered[1:].mean(axis=1), warned / count]
    columns = ["Bayes", "Robust", "inliers", "ratio", "over 2x", "Robust covers", "inliers covers", "warned"]
    print(f"Median RMSE over {count} data sets of 100 rows")
    print(pd.DataFrame(lines, columns).T.round(3).to_string())


def large(rows: int = 100_000) -> None:
    """Time the sparse form on a large table with outliers."""
    table, is_outlier = simulate(1, rows, 0)
    for name, data, update in [("Robust", table, pb.Robust()), ("inliers", table[~is_outlier], pb.Bayes())]:
        wall, cpu = time.perf_counter(), time.process_time()
        posterior = pb.fit(pb.GaussianProcess("y ~ x"), data, update, seed=0)
        print(f"{name}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU")
        print(f"  by {posterior.info['engine']}")
        error, covered = error_and_coverage(posterior, 1.0)
        print(f"  RMSE {error:.4f}, band covers {covered:.2f}", posterior.info["hyperparameters"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak memory of the process: {peak / 1e9:.2f} GB")


def speed() -> None:
    """Time the search for hyperparameters beside scikit-learn's."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels
    from threadpoolctl import threadpool_limits

    model, table = pb.GaussianProcess("y ~ x"), simulate(0, 1000, 0)[0]
    peer = GaussianProcessRegressor(kernels.ConstantKernel() * kernels.Matern(nu=2.5) + kernels.WhiteKernel())
    pb.fit(model, table.head(30))
    calls = {
        "scikit-learn": lambda: peer.fit(table[["x"]], table["y"]),
        "Bayes": lambda: pb.fit(model, table, seed=0),
        "Robust": lambda: pb.fit(model, table, pb.Robust(), seed=0),
    }
    print("Fitting hyperparameters to 1000 rows, on one thread")
    for name, call in calls.items():
        wall, cpu = time.perf_counter(), time.process_time()
        with threadpool_limits(1):
            call()
        print(f"  {name}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU")


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.FitWarning)
    {"accuracy": accuracy, "large": large, "speed": speed}[sys.argv[1]](*map(int, sys.argv[2:]))
