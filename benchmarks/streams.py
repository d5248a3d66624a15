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
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import gammaln

from postbayes.streams import KalmanFilter, changepoints, track

Detector = Callable[[np.ndarray], list[int]]
"""A function from a series to the positions of its changes."""

# The tracking model: a position and a velocity in two dimensions, of which the position is observed.
F, H, Q, R = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.1 * np.eye(4), 10 * np.eye(2)
M0, P0 = np.array([0.0, 0, 1, 1]), np.eye(4)
NOISE_SD = 10**0.5


def print_table(heading: list[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for row in rows:
        cells = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)


# The tracking experiment


def simulate_positions(rng: np.random.Generator, runs: int, steps: int) -> np.ndarray:
    """The true paths of the tracking model, (runs, steps, 2)."""
    velocity = 1 + rng.normal(0, 0.1**0.5, (runs, steps, 2)).cumsum(axis=1)
    last_velocity = np.concatenate([np.ones((runs, 1, 2)), velocity[:, :-1]], axis=1)
    return (0.1 * last_velocity + rng.normal(0, 0.1**0.5, (runs, steps, 2))).cumsum(axis=1)


def filter_positions(y: np.ndarray, **options: Any) -> np.ndarray:
    return KalmanFilter(F, H, Q, R, M0, P0, **options).filter(y).mean[..., :2]


def tracking() -> None:
    """Print the median position RMSE over 500 runs of 1000 steps, and the recovery from jumps."""
    rng = np.random.default_rng(0)
    truth = simulate_positions(rng, 500, 1000)
    noise = rng.normal(0, NOISE_SD, truth.shape)
    observations = {
        "clean": truth + noise,
        "Student": truth + noise / np.sqrt(rng.chisquare(2.01, (500, 1000, 1)) / 2.01),
        "mixture": truth * (1 + (rng.random((500, 1000, 1)) < 0.05)) + noise,
    }

    def accuracy(options: dict[str, Any]) -> list[object]:
        row = [options.get("weight", "pred")]
        for y in observations.values():
            rmse = np.sqrt(((filter_positions(y, **options) - truth) ** 2).mean(axis=(1, 2)))
            row.append(f"{np.median(rmse):.3f}")
        return row

    def recovery(jump: float) -> list[object]:
        moved = truth[:200, :400] + jump * (np.arange(400) >= 200)[:, None]
        errors = np.abs(filter_positions(moved + noise[:200, :400]) - moved)
        has_recovered = errors[:, 200:].max(axis=2) < 3 * NOISE_SD
        steps = 1 + np.where(has_recovered.any(axis=1), has_recovered.argmax(axis=1), 200)
        return [f"{jump:g}", int(np.median(steps)), int(np.quantile(steps, 0.95)), steps.max()]

    settings = [{"weight": None}, {}, {"weight": "md"}, {"weight": "tmd"}, {"weight": "imq", "c": 10}]
    print_table(["weight", *observations], map(accuracy, settings))
    heading = ["jump", "median steps to come within 3 noise sd", "95%", "most"]
    print_table(heading, map(recovery, (15, 20, 30, 100, 1e4)))


# Speed


class Job(NamedTuple):
    """Work to time, and the number of steps that it takes."""

    steps: int
    run: Callable[[], object]

    def measure(self) -> np.ndarray:
        """The steps in a second of wall time, and in a second of CPU time."""
        wall, cpu = time.perf_counter(), time.process_time()
        self.run()
        return self.steps / np.array([time.perf_counter() - wall, time.process_time() - cpu])


def best_speeds(jobs: dict[str, Job], repeats: int = 3) -> dict[str, np.ndarray]:
    """The best of several measurements of each job, with the jobs taken in turn after a warm-up."""
    for job in jobs.values():
        job.run()
    best = {name: np.zeros(2) for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            best[name] = np.maximum(best[name], job.measure())
    return best


def print_speeds(speeds: dict[str, np.ndarray], reference: np.ndarray, reference_name: str) -> None:
    rows = ([name, f"{speed[0]:,.0f}", *(speed / reference).tolist()] for name, speed in speeds.items())
    print_table(["", "steps a second", f"ratio to {reference_name}", "the same in CPU time"], rows)


def filter_speed() -> None:
    """Time the robust filter beside the ordinary filters of three other packages."""
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params
    from filterpy.kalman import KalmanFilter as Filterpy
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter as Statsmodels

    rng, steps = np.random.default_rng(0), 100_000
    y = simulate_positions(rng, 1, steps)[0] + rng.normal(0, NOISE_SD, (steps, 2))
    first_prediction = F @ M0, F @ P0 @ F.T + Q
    ours = KalmanFilter(F, H, Q, R, M0, P0)
    # Its default stops updating the covariance once that has settled, which a weighted filter cannot do.
    statsmodels = Statsmodels(2, 4, design=H, obs_cov=R, transition=F, selection=np.eye(4), state_cov=Q)
    statsmodels.bind(y.copy())
    statsmodels.initialize_known(*first_prediction)
    jitted = jax.jit(lgssm_filter)

    def dynamax() -> None:
        with jax.enable_x64(True):
            parameters = make_lgssm_params(*map(jax.numpy.array, (*first_prediction, F, Q, H, R)))
            jax.block_until_ready(jitted(parameters, y.copy()))

    def filterpy() -> None:
        peer = Filterpy(4, 2)
        peer.x, peer.P, peer.F, peer.H, peer.Q, peer.R = M0.copy(), P0.copy(), F, H, Q, R
        peer.batch_filter(y[:3000])

    peers = {
        "statsmodels": Job(steps, statsmodels.filter),
        "dynamax": Job(steps, dynamax),
        "filterpy": Job(3000, filterpy),
    }
    jobs = {
        "postbayes, robust": Job(steps, lambda: ours.filter(y)),
        **peers,
        "postbayes, `step`": Job(500, lambda: [ours.step(row) for row in y[:500]]),
    }
    speeds = best_speeds(jobs)
    print_speeds(speeds, np.max([speeds[name] for name in peers], axis=0), "the fastest peer")


def numpy_beta_method(x: np.ndarray, hazard: float = 0.01, power: float = 0.2, kept: int = 50) -> list[int]:
    """The method "beta" as a NumPy loop, vectorised over the candidates, which are the columns of `state`."""
    newcomer = np.array([0.0, 1, 1, 1, 0, 0, 0])[:, None]
    state, best_starts = newcomer.copy(), np.zeros(len(x), int)
    log_change, log_no_change = np.log(hazard), np.log1p(-hazard)
    for t, value in enumerate(x):
        mean, kappa, a, b, log_probability, path_score, start = state

        # The beta score of the Student t prediction is p^β / β − ∫ p^(1 + β) / (1 + β).
        error = value - mean
        width = 2 * b * (kappa + 1) / kappa
        exponent = (1 + power) * (a + 0.5)
        log_gamma_ratio = gammaln(a + 0.5) - gammaln(a)
        log_peak = log_gamma_ratio - np.log(np.pi * width) / 2
        log_density = log_peak - (a + 0.5) * np.log1p(error**2 / width)
        log_integral = power * log_peak + log_gamma_ratio + gammaln(exponent - 0.5) - gammaln(exponent)
        score = np.exp(power * log_density) / power - np.exp(log_integral) / (1 + power)

        log_probability, path_score = log_probability + score, path_score + score
        log_probability -= np.logaddexp.reduce(log_probability)
        best_starts[t] = start[path_score.argmax()]

        weight = 1 / (1 + error**2 * 2 * a / (16 * width))
        posterior = [
            mean + weight * error / (kappa + weight),
            kappa + weight,
            a + weight / 2,
            b + weight * kappa * error**2 / (2 * (kappa + weight)),
        ]
        state = np.array([*posterior, log_probability + log_no_change, path_score + log_no_change, start])
        if len(start) >= kept:
            state = np.delete(state, log_probability.argmin(), axis=1)
        newcomer[4:, 0] = log_change, path_score.max() + log_change, t + 1
        state = np.hstack([state, newcomer])

    changes, start = [], best_starts[-1]
    while start > 0:
        changes.append(int(start))
        start = best_starts[start - 1]
    return changes[::-1]


def detector_speed() -> None:
    """Time `changepoints` beside the NumPy loop."""
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(0, 2, 2000), 500) + rng.normal(size=1_000_000)
    beta = {"method": "beta", "centre": 0, "scale": 1}
    assert numpy_beta_method(x[:3000]) == changepoints(x[:3000], **beta).changes
    jobs = {
        "NumPy loop of `beta`": Job(3000, lambda: numpy_beta_method(x[:3000])),
        "`beta`, 100,000 rows": Job(100_000, lambda: changepoints(x[:100_000], **beta)),
        "default, 10,000 rows": Job(10_000, lambda: changepoints(x[:10_000])),
        "default, 100,000 rows": Job(100_000, lambda: changepoints(x[:100_000])),
    }
    speeds = best_speeds(jobs, repeats=2)
    speeds["default, 1,000,000 rows"] = Job(len(x), lambda: changepoints(x)).measure()
    print_speeds(speeds, speeds["NumPy loop of `beta`"], "the loop")


# Scores of a segmentation


def f1(annotations: Iterable[Iterable[int]], changes: Iterable[int]) -> float:
    """Van den Burg and Williams' F1, with a margin of 5 rows. Position 0 always counts as a change."""
    detected = {0, *changes}
    truths = [{0, *annotation} for annotation in annotations]

    def true_positives(truth: set[int]) -> int:
        unmatched = set(detected)
        for change in sorted(truth):
            near = [(abs(guess - change), guess) for guess in unmatched if abs(guess - change) <= 5]
            if near:
                _, nearest = min(near)
                unmatched.remove(nearest)
        return len(detected) - len(unmatched)

    precision = true_positives(set().union(*truths)) / len(detected)
    recall = float(np.mean([true_positives(truth) / len(truth) for truth in truths]))
    return 2 * precision * recall / (precision + recall)


def covering(annotations: Iterable[Iterable[int]], changes: Iterable[int], rows: int) -> float:
    """Van den Burg and Williams' covering: each annotated segment's best overlap, weighted by its length."""
    detected = list(pairwise([0, *changes, rows]))

    def best_overlap(start: int, stop: int) -> float:
        return max((min(stop, b) - max(start, a)) / (max(stop, b) - min(start, a)) for a, b in detected)

    def cover(annotation: Iterable[int]) -> float:
        segments = pairwise([0, *annotation, rows])
        return sum((stop - start) * best_overlap(start, stop) for start, stop in segments) / rows

    return float(np.mean([cover(annotation) for annotation in annotations]))


# Annotated series


def our_detector(**options: Any) -> Detector:
    return lambda x: changepoints(x, **options).positions


def ruptures_detector(search: Any) -> Detector:
    """A search of ruptures for changes in the mean of the z-scored series, with the penalty 3 log n a variable."""

    def detect(x: np.ndarray) -> list[int]:
        z = (x - x.mean(0)) / x.std(0)
        penalty = 3 * x.shape[1] * np.log(len(x))
        return copy.deepcopy(search).fit_predict(z, pen=penalty)[:-1]

    return detect


def annotated(folder: Path) -> None:
    """Score each method on the annotated series, and then other settings of the default on the well log."""
    import ruptures

    def read(name: str) -> np.ndarray:
        return pd.read_csv(folder / f"{name}.csv").drop(columns="time", errors="ignore").to_numpy(float)

    by_annotator = json.loads((folder / "annotations.json").read_text())
    annotations = {name: list(changes.values()) for name, changes in by_annotator.items()}
    series = {name: read(name) for name in annotations}
    full_log = read("well_log_full")
    detectors = {
        "default": our_detector(),
        **{f"`{method}`": our_detector(method=method) for method in ("beta", "score-matching", "standard")},
        "ruptures `Binseg`": ruptures_detector(ruptures.Binseg(model="l2", jump=1)),
        "no change": lambda x: [],
        "ruptures PELT": ruptures_detector(ruptures.KernelCPD("linear")),
    }

    def score_method(method: str) -> list[object]:
        detect, scores = detectors[method], []
        for name, x in series.items():
            changes = detect(x)
            scores.append((f1(annotations[name], changes), covering(annotations[name], changes, len(x))))
        cells = [f"{f1_score:.2f} / {cover:.2f}" for f1_score, cover in [*scores, np.mean(scores, axis=0)]]
        return [method, *cells, len(detect(full_log))]

    heading = ["F1 / covering", *series, "mean", "changes in the full well log"]
    print_table(heading, map(score_method, detectors))

    def score_setting(name: str, value: object) -> list[object]:
        detect = our_detector(**{name: value})
        score = f1(annotations["well_log"], detect(series["well_log"]))
        return [f"`{name}={value}`", score, len(detect(full_log))]

    settings = {
        "hazard": [0.003, 0.03],
        "power": [0.1, 0.4],
        "c": [3, 6],
        "burst": [0, 30],
        "rate": [1],
        "trend": [True],
    }
    rows = (score_setting(name, value) for name, values in settings.items() for value in values)
    print_table(["setting", "F1 on well_log", "changes in the full well log"], rows)

    shifted = [f1(annotations["well_log"], detectors["default"](full_log[first::6])) for first in range(1, 6)]
    listed = ", ".join(f"{score:.2f}" for score in shifted)
    print(f"\nF1 on the five other series of every sixth row of the full well log: {listed}")


# Simulated series


def simulated_changes(runs: int = 40) -> None:
    """Score the methods of `changepoints` on series made from standard Normal noise, `e`."""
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
    methods = {
        "default": {},
        "`burst=0`": {"burst": 0},
        "`beta`": {"method": "beta"},
        "`standard`": {"method": "standard"},
    }

    def score_case(name: str) -> list[object]:
        from_noise, truth = cases[name]
        series = [from_noise(rng.normal(size=200)) for _ in range(runs)]
        row: list[object] = [name, len(truth)]
        for options in methods.values():
            results = [changepoints(x, **options).changes for x in series]
            count, score = np.mean([(len(changes), f1([truth], changes)) for changes in results], axis=0)
            row.append(f"{count:.2f} / {score:.2f}")
        return row

    print_table(["changes found / F1", "true", *methods], map(score_case, cases))


def simulated_levels(runs: int = 5) -> None:
    """Score `track` on random walks with noise, with and without spikes."""
    rng = np.random.default_rng(1)

    def score_case(drift_sd: float, noise_sd: float, spike_share: float) -> list[object]:
        results = []
        for _ in range(runs):
            level = rng.normal(0, drift_sd, 500).cumsum()
            y = level + rng.normal(0, noise_sd, 500)
            y += (rng.random(500) < spike_share) * rng.choice([-20, 20], 500)
            robust, ordinary = track(y), track(y, robust=False)
            errors = [np.sqrt(np.mean((result.level - level) ** 2)) for result in (robust, ordinary)]
            coverage = ((robust.table["lower"] < level) & (level < robust.table["upper"])).mean()
            results.append([*errors, coverage, robust.variances["noise"] ** 0.5])
        return [f"{drift_sd:g}", f"{noise_sd:g}", f"{spike_share:.0%}", *np.mean(results, axis=0).tolist()]

    heading = [
        "drift sd",
        "noise sd",
        "spikes of 20",
        "RMSE",
        "with `robust=False`",
        "95% band covers",
        "noise sd found",
    ]
    print_table(
        heading, (score_case(*sds, share) for sds in [(0.3, 1), (1, 1), (1, 0.1)] for share in (0, 0.05))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "tracking", "simulated", "annotated"])
    parser.add_argument("folder", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.part == "speed":
        print(f"JAX {jax.__version__}")
        filter_speed()
        detector_speed()
    elif arguments.part == "tracking":
        tracking()
    elif arguments.part == "simulated":
        simulated_changes()
        simulated_levels()
    elif arguments.folder is None:
        parser.error("annotated needs the folder of the series")
    else:
        annotated(arguments.folder)


if __name__ == "__main__":
    main()
