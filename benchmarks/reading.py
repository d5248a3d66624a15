"""Time and peak memory of reading a CSV file of 20 columns, beside pandas.read_csv.

Run: python benchmarks/reading.py

Each reader runs in a process of its own, so that its peak memory is its own. Times are the best of five,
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

from postbayes._tables import plain_column, read_table

PLAIN: dict[str, Any] = {}
EUROPEAN = {"sep": ";", "decimal": ","}
CASES = [
    ("plain", 10_000, PLAIN),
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


def with_plain_columns(path: Path, dialect: dict[str, Any]) -> list[pd.Series]:
    return [plain_column(column) for _, column in read_table(path).items()]


def measure(reader: Callable[..., object], path: Path, dialect: dict[str, Any]) -> tuple[float, float, float]:
    """CPU seconds, wall seconds and megabytes."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cpu, wall, peaks = [], [], []
    for _ in range(5):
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
    print(
        "| File | Rows | MB | pandas | read_table | CPU ratio | Wall ratio | Typed, CPU | Peak MB (pandas) |"
    )
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, rows, dialect in CASES:
            alone(write, path, rows, dialect)
            alone(check_agreement, path, dialect)
            peer, peer_wall, peer_peak = alone(measure, with_pandas, path, dialect)
            ours, our_wall, our_peak = alone(measure, with_postbayes, path, dialect)
            typed, _, _ = alone(measure, with_plain_columns, path, dialect)
            print(
                f"| {name} | {rows:,} | {path.stat().st_size / 2**20:.1f} | {peer:.3f} s | {ours:.3f} s "
                f"| {ours / peer:.2f} | {our_wall / peer_wall:.2f} | {typed / peer:.2f} "
                f"| {our_peak:.0f} ({peer_peak:.0f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
