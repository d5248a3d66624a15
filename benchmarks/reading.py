"""Time and peak memory of reading and preparing a CSV file of 20 columns, beside pandas.read_csv.

Run: python benchmarks/reading.py

Each reader runs in a process of its own, so that its peak memory is its own. Times are the best of three,
and memory is the rise of the peak above that after the imports. Ratios are given for CPU and for wall time,
since recent pandas reads a large file on several threads. Needs Linux or macOS.
"""

import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows
from postbayes._data.tables import read_table
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind

FORMULA = "x1 ~ . - x0"
PLAIN: dict[str, Any] = {}
EUROPEAN = {"sep": ";", "decimal": ","}
CASES = [
    ("plain", 100_000, PLAIN),
    ("plain", 1_000_000, PLAIN),
    ("semicolons, decimal commas, CRLF, quotes", 1_000_000, EUROPEAN),
]


def write(path: Path, rows: int, dialect: dict[str, Any]) -> None:
    """Fourteen columns of measurements, one with gaps, three of counts and three of labels."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{j}": rng.normal(100, 30, rows).round(4) for j in range(14)})
    table.loc[::50, "x0"] = np.nan
    for j in range(3):
        table[f"n{j}"] = rng.poisson(20, rows)
        table[f"g{j}"] = rng.choice(["clay", "sand", "peat", "loam; wet"], rows)
    table.to_csv(path, index=False, lineterminator="\r\n" if dialect else "\n", **dialect)


def with_pandas(path: Path, dialect: dict[str, Any]) -> pd.DataFrame:
    return pd.read_csv(path, **dialect)


def with_postbayes(path: Path, dialect: dict[str, Any]) -> pd.DataFrame:
    return read_table(path)


def with_problem(path: Path, dialect: dict[str, Any]) -> object:
    with float64():
        return bind(FORMULA, Rows(path), Record())


def measure(reader: Callable[..., object], path: Path, dialect: dict[str, Any]) -> tuple[float, float, float]:
    """CPU seconds, wall seconds and megabytes."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cpu, wall, peaks = [], [], []
    for _ in range(3):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        reader(path, dialect)
        cpu.append(time.process_time() - cpu_start)
        wall.append(time.perf_counter() - wall_start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return min(cpu), min(wall), (peaks[0] - before) / (2**20 if sys.platform == "darwin" else 2**10)


def check_agreement(path: Path, dialect: dict[str, Any]) -> None:
    pd.testing.assert_frame_equal(with_postbayes(path, dialect), with_pandas(path, dialect), check_exact=True)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    print(f"Python {platform.python_version()}, pandas {pd.__version__}, {platform.machine()}\n")
    print("| File | Rows | Up to | Seconds | Wall ratio | CPU ratio | Peak MB |\n" + "|---" * 7 + "|")
    steps = {
        "`pandas.read_csv`": with_pandas,
        "the table": with_postbayes,
        "priors and a robust start": with_problem,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, rows, dialect in CASES:
            alone(write, path, rows, dialect)
            alone(check_agreement, path, dialect)
            found = [alone(measure, reader, path, dialect) for reader in steps.values()]
            for step, (cpu, wall, peak) in zip(steps, found, strict=True):
                ratios = f"{wall / found[0][1]:.1f} | {cpu / found[0][0]:.1f}"
                print(f"| {name} | {rows:,} | {step} | {wall:.3f} | {ratios} | {peak:.0f} |", flush=True)
    print("\nThe target is a wall ratio of at most 3 for reading and preparing a million rows.")


if __name__ == "__main__":
    main()
