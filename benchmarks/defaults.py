"""Are the defaults right on awkward data? A row for each setting in `settings/`.

    python benchmarks/defaults.py [word ...] [--count 400] [--workers 2]

With words, only the settings whose module or name holds one of them are run. It fails if a target is missed.
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import settings

import postbayes as pb

Measures = Mapping[str, float | bool | None]


def quietly(trial: Callable[[int], Measures], seed: int) -> Measures:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.FitWarning)
        return trial(seed)


def described(name: str, trials: list[Measures], target: tuple[float, float] | None) -> tuple[str, bool]:
    """A measure's average in words, and whether it is on target."""
    values = [each[name] for each in trials if each.get(name) is not None]
    if not values:
        return f"{name}: none given", True
    average = float(np.mean(values))
    text = f"{name} {average:.1%}" if isinstance(values[0], bool | np.bool_) else f"{name} {average:.3g}"
    if len(values) < len(trials):
        text += f" (of {len(values)})"
    is_met = target is None or target[0] <= average <= target[1]
    return text if is_met else f"**{text}**", is_met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    print("| Setting | Data sets | Results; a missed target is in bold |\n|---|---|---|")
    all_met = True
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for module in pkgutil.iter_modules(settings.__path__):
            for setting in importlib.import_module(f"settings.{module.name}").SETTINGS:
                if not any(word in f"{module.name}: {setting.name}" for word in options.words):
                    continue
                seeds = range(setting.count or options.count)
                trials = list(pool.map(partial(quietly, setting.trial), seeds, chunksize=10))
                names = dict.fromkeys(name for each in trials for name in each)
                texts, met = zip(
                    *(described(name, trials, setting.targets.get(name)) for name in names), strict=True
                )
                print(f"| {setting.name} | {len(trials)} | {'; '.join(texts)} |", flush=True)
                all_met &= all(met)
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
