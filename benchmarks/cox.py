"""Cox's model: the time of a warm fit, as a ratio to that of R's `coxph` in the same run.

    python benchmarks/cox.py

Each table has five Normal predictors, times in whole days and about 40% of its rows censored. Our time is the whole
call of `fit`, with 4,000 draws. Both sides take the least CPU time of a few calls. R computes no sandwich, and the
target of 3 is for `Bayes()`. It fails if that is missed. It needs R with survival and the packages of `designs.py`.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from designs import run_r

import postbayes as pb

FORMULA = "Surv(time, event) ~ x0 + x1 + x2 + x3 + x4"
MOST_RATIO = 3
CALLS = {5000: 8, 100_000: 2}


def table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    time, end = rng.exponential(size=rows) / np.exp(x @ [0.5, -0.3, 0.2, 0.1, 0]), rng.exponential(1.5, rows)
    return (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(time=np.ceil(365 * np.minimum(time, end)), event=1 * (time <= end))
    )


def by_r(rows: pd.DataFrame) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        rows.to_csv(path, index=False)
        return run_r(f"""
            library(survival); d <- read.csv("{path.as_posix()}")
            times <- replicate({CALLS[len(rows)]}, sum(system.time(coxph({FORMULA}, d))[1:2]))
            write.csv(data.frame(least = min(times)), row.names = FALSE)""").least.item()


def by_postbayes(rows: pd.DataFrame, update: pb.Bayes | pb.Calibrated | pb.Robust) -> float:
    model, times = pb.Regression(FORMULA, family="cox"), []
    for _ in range(1 + CALLS[len(rows)]):
        began = time.process_time()
        pb.fit(model, rows, update, seed=1)
        times.append(time.process_time() - began)
    return min(times[1:])


def main() -> int:
    print("| Rows | Update | Seconds | `coxph` | Ratio |\n|---|---|---|---|---|")
    is_missed = False
    for count in CALLS:
        rows = table(count)
        theirs = by_r(rows)
        for update in (pb.Bayes(), pb.Calibrated(), pb.Robust()):
            ours = by_postbayes(rows, update)
            print(
                f"| {count:,} | `{update!r}` | {ours:.3f} | {theirs:.3f} | {ours / theirs:.1f} |", flush=True
            )
            is_missed |= ours > MOST_RATIO * theirs and update == pb.Bayes()
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
