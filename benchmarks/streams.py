"""Accuracy and speed of the methods for series.

Run: python benchmarks/streams.py speed | tracking | simulated | annotated FOLDER

`speed` times the filter and the detector beside their peers. `tracking` repeats Duran-Martin et al.'s
experiment. `simulated` scores `track` and `changepoints` on series whose truth is known. `annotated` scores
the detector on series of the Turing Change Point Dataset: FOLDER holds NAME.csv for each series in its
annotations.json, and well_log_full.csv.
"""

import argparse
import copy
import json
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import gammaln

from postbayes.streams import KalmanFilter, changepoints, track

F, H, Q, R = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.1 * np.eye(4), 10 * np.eye(2)
M0, P0 = np.array([0.0, 0, 1, 1]), np.eye(4)


def table(heading: list[str], rows: Iterable[list[Any]]) -> None:
    print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for row in rows:
        print(f"| {' | '.join(f'{x:.2f}' if isinstance(x, float) else str(x) for x in row)} |", flush=True)


def positions(rng: np.random.Generator, runs: int, steps: int) -> np.ndarray:
    """The true paths of the tracking model."""
    velocity = 1 + rng.normal(0, 0.1**0.5, (runs, steps, 2)).cumsum(axis=1)
    before = np.concatenate([np.ones((runs, 1, 2)), velocity[:, :-1]], axis=1)
    return (0.1 * before + rng.normal(0, 0.1**0.5, (runs, steps, 2))).cumsum(axis=1)


def tracking() -> None:
    """The median position RMSE over 500 runs of 1000 steps, and the recovery from jumps."""
    rng = np.random.default_rng(0)
    truth = positions(rng, 500, 1000)
    noise = rng.normal(0, 10**0.5, truth.shape)
    seen = {
        "clean": truth + noise,
        "Student": truth + noise / np.sqrt(rng.chisquare(2.01, (500, 1000, 1)) / 2.01),
        "mixture": truth * (1 + (rng.random((500, 1000, 1)) < 0.05)) + noise,
    }

    def rmse(y: np.ndarray, **options: Any) -> float:
        found = KalmanFilter(F, H, Q, R, M0, P0, **options).filter(y).mean[..., :2]
        return float(np.median(np.sqrt(((found - truth) ** 2).mean(axis=(1, 2)))))

    settings = [{"weight": None}, {}, {"weight": "md"}, {"weight": "tmd"}, {"weight": "imq", "c": 10}]
    rows = (
        [each.get("weight", "pred"), *(f"{rmse(y, **each):.3f}" for y in seen.values())] for each in settings
    )
    table(["weight", *seen], rows)

    def recovery(size: float) -> list[Any]:
        moved = truth[:200, :400] + size * (np.arange(400) >= 200)[:, None]
        found = KalmanFilter(F, H, Q, R, M0, P0).filter(moved + noise[:200, :400]).mean[..., :2]
        is_back = np.abs(found - moved)[:, 200:].max(axis=2) < 3 * 10**0.5
        steps = 1 + np.where(is_back.any(axis=1), is_back.argmax(axis=1), 200)
        return [f"{size:g}", int(np.median(steps)), int(np.quantile(steps, 0.95)), steps.max()]

    table(
        ["jump", "median steps to come within 3 noise sd", "95%", "most"],
        map(recovery, (15, 20, 30, 100, 1e4)),
    )


def best_times(jobs: dict[str, tuple[int, Callable[[], Any]]], repeats: int = 3) -> dict[str, np.ndarray]:
    """The most steps in a second of wall time and of CPU time, with the jobs taken in turn after a warm-up."""
    best = {name: np.zeros(2) for name in jobs}
    for repeat in range(repeats + 1):
        for name, (steps, job) in jobs.items():
            began = np.array([time.perf_counter(), time.process_time()])
            job()
            rates = steps / (np.array([time.perf_counter(), time.process_time()]) - began)
            best[name] = np.maximum(best[name], rates * (repeat > 0))
    return best


def show_rates(rates: dict[str, np.ndarray], peer: np.ndarray, versus: str) -> None:
    rows = ([name, f"{each[0]:,.0f}", *(each / peer).tolist()] for name, each in rates.items())
    table(["", "steps a second", f"ratio to {versus}", "the same in CPU time"], rows)


def filter_speed() -> None:
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params
    from filterpy.kalman import KalmanFilter as Filterpy
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter as Statsmodels

    rng, steps = np.random.default_rng(0), 100_000
    y = positions(rng, 1, steps)[0] + rng.normal(0, 10**0.5, (steps, 2))
    first = F @ M0, F @ P0 @ F.T + Q
    ours = KalmanFilter(F, H, Q, R, M0, P0)
    # Its default stops updating the covariance once that has settled, which a weighted filter cannot do.
    statsmodels = Statsmodels(2, 4, design=H, obs_cov=R, transition=F, selection=np.eye(4), state_cov=Q)
    statsmodels.bind(y.copy())
    statsmodels.initialize_known(*first)
    jitted = jax.jit(lgssm_filter)

    def dynamax() -> None:
        with jax.enable_x64(True):
            parts = (jax.numpy.array(each) for each in (*first, F, Q, H, R))
            jax.block_until_ready(jitted(make_lgssm_params(*parts), y.copy()))

    def filterpy() -> None:
        plain = Filterpy(4, 2)
        plain.x, plain.P, plain.F, plain.H, plain.Q, plain.R = M0.copy(), P0.copy(), F, H, Q, R
        plain.batch_filter(y[:3000])

    peers = {
        "statsmodels": (steps, statsmodels.filter),
        "dynamax": (steps, dynamax),
        "filterpy": (3000, filterpy),
    }
    live = {"postbayes, `step`": (500, lambda: [ours.step(row) for row in y[:500]])}
    rates = best_times({"postbayes, robust": (steps, lambda: ours.filter(y))} | peers | live)
    show_rates(rates, np.max([rates[name] for name in peers], axis=0), "the fastest peer")


def plain_loop(x: np.ndarray, hazard: float = 0.01, power: float = 0.2, kept: int = 50) -> list[int]:
    """The method "beta" in NumPy, vectorised over the candidates."""
    new = np.array([0.0, 1, 1, 1, 0, 0, 0])[:, None]
    state, back = new.copy(), np.zeros(len(x), int)
    for t, value in enumerate(x):
        mean, kappa, a, b, mass, path, start = state
        width, error, g = 2 * b * (kappa + 1) / kappa, value - mean, (1 + power) * (a + 0.5)
        ratio = gammaln(a + 0.5) - gammaln(a)
        peak = ratio - np.log(np.pi * width) / 2
        score = np.exp(power * (peak - (a + 0.5) * np.log1p(error**2 / width))) / power
        score -= np.exp(power * peak + ratio + gammaln(g - 0.5) - gammaln(g)) / (1 + power)
        mass, path = mass + score, path + score
        back[t] = start[path.argmax()]
        mass -= np.logaddexp.reduce(mass)
        u, stay = 1 / (1 + error**2 * 2 * a / (16 * width)), np.log1p(-hazard)
        moved = [
            mean + u * error / (kappa + u),
            kappa + u,
            a + u / 2,
            b + u * kappa * error**2 / (2 * (kappa + u)),
        ]
        state = np.array([*moved, mass + stay, path + stay, start])
        new[4:, 0] = np.log(hazard), path.max() + np.log(hazard), t + 1
        state = np.hstack([state if len(mass) < kept else np.delete(state, mass.argmin(), axis=1), new])
    changes, end = [], len(x)
    while end := back[end - 1]:
        changes.append(int(end))
    return changes[::-1]


def detector_speed() -> None:
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(0, 2, 2000), 500) + rng.normal(size=1_000_000)
    beta = {"method": "beta", "centre": 0, "scale": 1}
    assert plain_loop(x[:3000]) == changepoints(x[:3000], **beta).changes
    jobs = {
        "NumPy loop of `beta`": (3000, lambda: plain_loop(x[:3000])),
        "`beta`, 100,000 rows": (100_000, lambda: changepoints(x[:100_000], **beta)),
        "default, 10,000 rows": (10_000, lambda: changepoints(x[:10_000])),
        "default, 100,000 rows": (100_000, lambda: changepoints(x[:100_000])),
    }
    rates = best_times(jobs, 2)
    began = np.array([time.perf_counter(), time.process_time()])
    changepoints(x)
    rates["default, 1,000,000 rows"] = len(x) / (np.array([time.perf_counter(), time.process_time()]) - began)
    show_rates(rates, rates["NumPy loop of `beta`"], "the loop")


def f1(marked: Iterable[Iterable[int]], found: Iterable[int]) -> float:
    """Van den Burg and Williams' F1, with a margin of 5 rows."""

    def hits(truth: set[int]) -> int:
        free = set(guesses)
        for change in sorted(truth):
            free -= set(
                sorted((x for x in free if abs(x - change) <= 5), key=lambda x: (abs(x - change), x))[:1]
            )
        return len(guesses) - len(free)

    guesses, truths = {0, *found}, [{0, *each} for each in marked]
    precision = hits(set().union(*truths)) / len(guesses)
    recall = float(np.mean([hits(each) / len(each) for each in truths]))
    return 2 * precision * recall / (precision + recall)


def covering(marked: Iterable[Iterable[int]], found: Iterable[int], rows: int) -> float:
    """Their covering: the best overlap of each marked segment with a found one, weighted by its length."""
    pieces = list(pairwise([0, *found, rows]))

    def overlap(start: int, stop: int) -> float:
        return max((min(stop, b) - max(start, a)) / (max(stop, b) - min(start, a)) for a, b in pieces)

    return float(
        np.mean([sum((b - a) * overlap(a, b) for a, b in pairwise([0, *m, rows])) / rows for m in marked])
    )


def annotated(folder: Path) -> None:
    import ruptures

    def peer(search: Any) -> Callable[[np.ndarray], list[int]]:
        """Changes in the mean of the z-scored series, with the penalty 3 log n for each variable."""

        def changes(x: np.ndarray) -> list[int]:
            z, penalty = (x - x.mean(0)) / x.std(0), 3 * x.shape[1] * np.log(len(x))
            return copy.deepcopy(search).fit_predict(z, pen=penalty)[:-1]

        return changes

    def ours(**options: Any) -> Callable[[np.ndarray], list[int]]:
        return lambda x: changepoints(x, **options).positions

    def read(name: str) -> np.ndarray:
        return pd.read_csv(folder / f"{name}.csv").drop(columns="time", errors="ignore").to_numpy(float)

    marks = {
        name: list(each.values())
        for name, each in json.loads((folder / "annotations.json").read_text()).items()
    }
    series, full = {name: read(name) for name in marks}, read("well_log_full")
    methods = {"default": ours()} | {
        f"`{name}`": ours(method=name) for name in ("beta", "score-matching", "standard")
    }
    methods |= {"ruptures `Binseg`": peer(ruptures.Binseg(model="l2", jump=1)), "no change": lambda x: []}
    methods["ruptures PELT"] = peer(ruptures.KernelCPD("linear"))

    def row(name: str, method: Callable[[np.ndarray], list[int]]) -> list[Any]:
        found = {each: method(x) for each, x in series.items()}
        scores = np.array(
            [(f1(marks[n], c), covering(marks[n], c, len(series[n]))) for n, c in found.items()]
        )
        return [name, *(f"{a:.2f} / {b:.2f}" for a, b in [*scores, scores.mean(axis=0)]), len(method(full))]

    table(
        ["F1 / covering", *series, "mean", "changes in the full well log"],
        (row(*each) for each in methods.items()),
    )

    others = [
        {"hazard": 0.003},
        {"hazard": 0.03},
        {"power": 0.1},
        {"power": 0.4},
        {"c": 3},
        {"c": 6},
        {"burst": 0},
    ]
    others += [{"burst": 30}, {"rate": 1}, {"trend": True}]
    rows = (
        [
            "`{}={}`".format(*next(iter(o.items()))),
            f1(marks["well_log"], ours(**o)(series["well_log"])),
            len(ours(**o)(full)),
        ]
        for o in others
    )
    table(["setting", "F1 on well_log", "changes in the full well log"], rows)
    shifted = [f"{f1(marks['well_log'], ours()(full[first::6])):.2f}" for first in range(1, 6)]
    print(f"\nF1 on the five other series of every sixth row of the full well log: {', '.join(shifted)}")


def simulated(runs: int = 40) -> None:
    rng, t = np.random.default_rng(1), np.arange(200)
    cases: dict[str, tuple[Callable[[np.ndarray], np.ndarray], list[int]]] = {
        "noise alone": (lambda e: e, []),
        "one spike of 10": (lambda e: e + 10 * (t == rng.integers(200)), []),
        "a burst of 8 rows with sd 8": (lambda e: e + (t // 8 == 12) * rng.normal(0, 8, 200), []),
        "a trend of 0.2 a row": (lambda e: e + 0.2 * t, []),
        "autocorrelation 0.7": (lambda e: lfilter([1], [1, -0.7], e), []),
        "a random walk": (np.cumsum, []),
        "a step of 1.5": (lambda e: e + 1.5 * (t >= 100), [100]),
        "a step of 4 on a trend": (lambda e: e + 0.05 * t + 4 * (t >= 100), [100]),
        "three stairs of 3": (lambda e: e + 3 * (t // 50), [50, 100, 150]),
        "the noise triples": (lambda e: e * (1 + 2 * (t >= 100)), [100]),
    }

    def row(name: str) -> list[Any]:
        make, truth = cases[name]
        series = [make(rng.normal(size=200)) for _ in range(runs)]
        found = [[changepoints(x, **options).changes for x in series] for options in methods.values()]
        scores = [np.mean([(len(c), f1([truth], c)) for c in each], axis=0) for each in found]
        return [name, len(truth), *(f"{number:.2f} / {score:.2f}" for number, score in scores)]

    methods = {
        "default": {},
        "`burst=0`": {"burst": 0},
        "`beta`": {"method": "beta"},
        "`standard`": {"method": "standard"},
    }
    table(["changes found / F1", "true", *methods], map(row, cases))

    rng = np.random.default_rng(1)

    def tracked(drift: float, noise: float, share: float) -> list[Any]:
        found = []
        for _ in range(runs // 8):
            level = rng.normal(0, drift, 500).cumsum()
            y = level + rng.normal(0, noise, 500) + (rng.random(500) < share) * rng.choice([-20, 20], 500)
            robust, plain = track(y), track(y, robust=False)
            errors = [np.sqrt(np.mean((each.level - level) ** 2)) for each in (robust, plain)]
            covered = ((robust.table["lower"] < level) & (level < robust.table["upper"])).mean()
            found.append([*errors, covered, robust.variances["noise"] ** 0.5])
        return [f"{drift:g}", f"{noise:g}", f"{share:.0%}", *np.mean(found, axis=0).tolist()]

    heading = [
        "drift sd",
        "noise sd",
        "spikes of 20",
        "RMSE",
        "with `robust=False`",
        "95% band covers",
        "noise sd found",
    ]
    table(heading, (tracked(*sds, share) for sds in [(0.3, 1), (1, 1), (1, 0.1)] for share in (0, 0.05)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "tracking", "simulated", "annotated"])
    parser.add_argument("folder", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.part == "speed":
        print(f"JAX {jax.__version__}")
        filter_speed()
        detector_speed()
    elif arguments.part == "annotated":
        annotated(arguments.folder or parser.error("annotated needs the folder of the series"))
    else:
        {"tracking": tracking, "simulated": simulated}[arguments.part]()
