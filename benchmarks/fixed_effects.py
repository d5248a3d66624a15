"""Fixed effects: speed beside pyfixest, and the coverage of panels with few rows a level.

    python benchmarks/fixed_effects.py [speed] [coverage] [python=INTERPRETER] [count=DATA_SETS]

Our time is the whole call of `fit`, and pyfixest's that of `feols` or `fepois` with clustered errors. Each side has a
process of its own, whose peak memory includes its imports and the table. `python` names an interpreter that has
pyfixest, if this one has not. It needs Linux or macOS.
"""

import json
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

ROWS, WORKERS, FIRMS = 1_000_000, 50_000, 1000
SLOPES = {"x1": 0.5, "x2": -0.2, "x3": 0.1}
FORMULA = "y ~ x1 + x2 + x3 | worker + firm"
CASES = [("gaussian", "worker"), ("gaussian", "firm"), ("poisson", "worker")]
WARM_RUNS = 3


def table(family: str) -> pd.DataFrame:
    """Rows that are dealt to workers and firms at random, with predictors that are correlated with the effects."""
    rng = np.random.default_rng(0)
    worker, firm = rng.integers(WORKERS, size=ROWS), rng.integers(FIRMS, size=ROWS)
    effects = 0.5 * rng.normal(size=WORKERS)[worker] + 0.5 * rng.normal(size=FIRMS)[firm]
    x = {name: rng.normal(size=ROWS) + effects for name in SLOPES}
    eta = effects + sum(slope * x[name] for name, slope in SLOPES.items())
    y = rng.poisson(np.exp(eta)) if family == "poisson" else eta + rng.normal(size=ROWS)
    return pd.DataFrame({"y": y, **x, "worker": worker, "firm": firm})


def by_postbayes(rows: pd.DataFrame, family: str, cluster: str) -> list[list[float]]:
    import postbayes as pb

    posterior = pb.fit(pb.Regression(FORMULA, family=family), rows, cluster=cluster, seed=1)
    errors = posterior.info["standard_errors"]
    return [[posterior.draws[name].mean() for name in SLOPES], [errors[name] for name in SLOPES]]


def by_pyfixest(rows: pd.DataFrame, family: str, cluster: str) -> list[list[float]]:
    import pyfixest

    fitted = (pyfixest.fepois if family == "poisson" else pyfixest.feols)(
        FORMULA, rows, vcov={"CRV1": cluster}
    )
    return [fitted.coef().tolist(), fitted.se().tolist()]


def measure(side: str, family: str, cluster: str) -> None:
    """Print one side's first call, its quickest warm call, its peak memory and its answer."""
    warnings.filterwarnings("ignore", ".*observations removed")
    fit, rows, clocks = {"postbayes": by_postbayes, "pyfixest": by_pyfixest}[side], table(family), []
    for _ in range(1 + WARM_RUNS):
        began = np.array([time.perf_counter(), time.process_time()])
        answer = fit(rows, family, cluster)
        clocks.append([time.perf_counter(), time.process_time()] - began)
    wall, cpu = np.min(clocks[1:], axis=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(json.dumps({"first": clocks[0][0], "wall": wall, "cpu": cpu, "peak": peak, "answer": answer}))


def speed(peer_python: str) -> None:
    def run(python: str, *case: str) -> dict:
        done = subprocess.run(
            [python, __file__, "measure", *case], stdout=subprocess.PIPE, text=True, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])

    print(
        f"#### Fixed effects\n\n{ROWS:,} rows and 3 predictors, with {WORKERS:,} and {FIRMS:,} absorbed levels.\n"
    )
    print(
        "| Family | Clusters | First call, s | Warm call, s | pyfixest, s | Wall ratio | CPU ratio | Peak GB | Gap |"
    )
    print("|---" * 9 + "|")
    is_met = True
    for family, cluster in CASES:
        ours, theirs = (
            run(sys.executable, "postbayes", family, cluster),
            run(peer_python, "pyfixest", family, cluster),
        )
        (means, errors), (their_means, their_errors) = np.array(ours["answer"]), np.array(theirs["answer"])
        gap, error_gap = (
            np.abs((means - their_means) / their_errors).max(),
            np.abs(errors / their_errors - 1).max(),
        )
        if gap > 0.1 or error_gap > 0.02:
            raise SystemExit(
                f"pyfixest disagrees, by {gap:.2f} standard errors, and by {error_gap:.1%} in those."
            )
        ratio = ours["wall"] / theirs["wall"]
        is_met &= ratio <= 2 and ours["peak"] < 2
        print(
            f"| {family} | {WORKERS if cluster == 'worker' else FIRMS:,} | {ours['first']:.1f} | {ours['wall']:.2f} | "
            f"{theirs['wall']:.2f} | {ratio:.1f} | {ours['cpu'] / theirs['cpu']:.1f} | {ours['peak']:.2f} | "
            f"{gap:.2f} sd, {error_gap:.1%} |",
            flush=True,
        )
    print(f"\nThe target of 2 times and 2 GB is {'met' if is_met else 'MISSED'}.\n")


# Coverage. The slope is 1 in every setting.


def panel(rng: np.random.Generator, periods: int, rows: int = 300) -> pd.DataFrame:
    """A balanced panel, with its linear predictor and Normal noise."""
    unit, period = np.divmod(np.arange(rows), periods)
    effects = rng.normal(size=unit.max() + 1)[unit]
    x = rng.normal(size=rows) + 0.5 * effects
    eta = x + effects + 0.3 * np.sin(period)
    return pd.DataFrame(
        {"unit": unit, "period": period, "x": x, "eta": eta, "y": eta + rng.normal(size=rows)}
    )


def uneven(rng: np.random.Generator) -> pd.DataFrame:
    return panel(rng, 2).eval("y = eta + (y - eta) * (0.5 + abs(x) / 2)")


def few_clusters(rng: np.random.Generator) -> pd.DataFrame:
    """Three of eight units are treated from the middle on, and each unit has a trend of its own."""
    rows = panel(rng, 36, 288)
    x = 1.0 * ((rows.unit < 3) & (rows.period >= 18))
    return rows.assign(x=x, y=rows.y - rows.x + x + 0.05 * rng.normal(size=8)[rows.unit] * rows.period)


def with_errors(periods: int) -> Callable[[np.random.Generator], pd.DataFrame]:
    """One row in twenty is off by 20 sds, in the direction that raises the slope."""

    def make(rng: np.random.Generator) -> pd.DataFrame:
        rows = panel(rng, periods)
        side = np.sign(rows.x - rows.x.groupby(rows.unit).transform("mean"))
        return rows.assign(y=rows.y + 20 * side * (rng.random(len(rows)) < 0.05))

    return make


def overdispersed(rng: np.random.Generator) -> pd.DataFrame:
    rows = panel(rng, 3)
    x = rows.x / 3
    return rows.assign(
        x=x, y=rng.poisson(np.exp(x + (rows.eta - rows.x) / 2) * rng.gamma(3, 2 / 3, len(rows)))
    )


def miscounted(periods: int) -> Callable[[np.random.Generator], pd.DataFrame]:
    """Poisson counts of about 2, of which one in twenty is too large by 500."""

    def make(rng: np.random.Generator) -> pd.DataFrame:
        rows = panel(rng, periods)
        counts = rng.poisson(2 * np.exp(rows.x / 3 + (rows.eta - rows.x) / 2))
        return rows.assign(x=rows.x / 3, y=counts + 500 * (rng.random(len(rows)) < 0.05))

    return make


def binary(rng: np.random.Generator) -> pd.DataFrame:
    rows = panel(rng, 8, 1200)
    return rows.assign(y=1 * (rng.logistic(size=len(rows)) < rows.eta))


def coverage(count: int) -> None:
    import postbayes as pb

    calibrated, robust = pb.Calibrated(), pb.Robust()
    settings = {
        "2 rows a unit": (lambda rng: panel(rng, 2), "gaussian", pb.Bayes(), None),
        "2 rows a unit, uneven noise": (uneven, "gaussian", calibrated, None),
        "3 of 8 clusters treated": (few_clusters, "gaussian", calibrated, "unit"),
        "3 rows a unit": (lambda rng: panel(rng, 3), "gaussian", robust, None),
        "10 rows a unit": (lambda rng: panel(rng, 10), "gaussian", robust, None),
        "2 rows a unit, 5% gross errors": (with_errors(2), "gaussian", robust, None),
        "3 rows a unit, 5% gross errors": (with_errors(3), "gaussian", robust, None),
        "10 rows a unit, 5% gross errors": (with_errors(10), "gaussian", robust, None),
        "Poisson, 3 rows a unit, overdispersed": (overdispersed, "poisson", calibrated, "unit"),
        "Poisson, 2 rows a unit, 5% gross errors": (miscounted(2), "poisson", robust, "unit"),
        "Poisson, 3 rows a unit, 5% gross errors": (miscounted(3), "poisson", robust, "unit"),
        "logit, 8 rows a unit": (binary, "bernoulli", calibrated, None),
    }
    print(f"#### `y ~ x | unit + period`, over {count:,} data sets\n")
    print("| Panel | Update | Bias, in sds of the estimate | 95% intervals that cover |\n|---|---|---|---|")
    warnings.simplefilter("ignore", pb.FitWarning)
    for name, (make, family, update, cluster) in settings.items():
        model, slopes = pb.Regression("y ~ x | unit + period", family=family), []
        for seed in range(count):
            rows = make(np.random.default_rng(seed))
            slopes.append(pb.fit(model, rows, update, cluster=cluster, draws=1000, seed=seed).draws["x"])
        means, (lower, upper) = np.mean(slopes, axis=1), np.quantile(slopes, [0.025, 0.975], axis=1)
        bias, covered = (means.mean() - 1) / means.std(), np.mean((lower < 1) & (upper > 1))
        print(f"| {name} | `{update!r}` | {bias:.2f} | {covered:.1%} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
        raise SystemExit
    options = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    parts = [word for word in sys.argv[1:] if "=" not in word] or ["speed"]
    if "speed" in parts:
        speed(options.get("python", sys.executable))
    if "coverage" in parts:
        coverage(int(options.get("count", 1000)))
