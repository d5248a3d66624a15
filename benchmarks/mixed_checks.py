"""How often `check` raises an alarm on regressions with group terms, when the model is right and when it is wrong.

    python benchmarks/mixed_checks.py [word ...] [--count 100]

With words, only the settings whose name holds one of them are run. The last columns give how often the 95% interval of
the slope of x holds its true mean: under `Bayes()`, and after the advice is followed. That is to fit `.advice` and,
where no update mends it, to add a missing slope.
"""

import argparse
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import postbayes as pb

SLOPE = 0.5


class Setting(NamedTuple):
    """Tables with a predictor x that varies within groups, one w that does not, a time, and a spare unit.

    Attributes:
        sizes: The groups' sizes, which are repeated as need be.
        cause: The check that should raise the alarm; None if the model is right.
    """

    name: str
    family: str = "gaussian"
    groups: int = 20
    sizes: tuple[int, ...] = (10,)
    sd: float = 1.0
    terms: str = "(1|g)"
    cause: str | None = None

    @property
    def can_calibrate_slope(self) -> bool:
        """Whether calibration stands in for a missing slope: it takes Normal rows, and no crossing factor."""
        return self.family == "gaussian" and "(1|time)" not in self.terms

    def table(self, seed: int) -> pd.DataFrame:
        rng, sizes = np.random.default_rng([seed, self.groups]), np.resize(self.sizes, self.groups)
        g = np.repeat(np.arange(self.groups), sizes)
        time, site = np.arange(g.size) - (np.cumsum(sizes) - sizes)[g], g // 4

        def effect(codes: np.ndarray) -> np.ndarray:
            return rng.normal(size=codes.max() + 1)[codes]

        x, w, noise = 0.5 * effect(g) + rng.normal(size=g.size), effect(g), rng.normal(size=g.size)
        eta = 0.5 + SLOPE * x + 0.3 * w + self.sd * effect(g)
        if "(x|g)" in self.terms or self.cause == "missing slopes":
            eta += 0.7 * effect(g) * x
        if "(1|site)" in self.terms or self.cause == "correlation within units":
            eta += effect(site)
        if "(1|time)" in self.terms:
            eta += effect(time)
        if self.cause == "uneven noise":
            noise *= np.exp(0.5 * effect(g)) if "group" in self.name else np.sqrt(0.2 + 0.8 * x**2)
        if self.cause == "serial correlation":
            series = signal.lfilter([np.sqrt(0.75)], [1, -0.5], rng.normal(size=(self.groups, 40)))
            noise = series[g, 20 + time]
        if self.cause == "dispersion":
            eta += np.log(rng.gamma(4, 0.25, g.size))
        if self.cause == "outlying rows":
            eta += 10 * (rng.permutation(g.size) < 0.05 * g.size)
        if self.cause == "outlying groups":
            eta += 10 * (g < 0.1 * self.groups)

        y = eta + noise
        if self.family != "gaussian":
            y = (
                rng.poisson(np.exp(eta))
                if self.family == "poisson"
                else 1 * (rng.logistic(size=g.size) < eta)
            )
        return pd.DataFrame({"y": y, "x": x, "w": w, "g": g, "time": time, "site": site})


SETTINGS = [
    Setting("right: Normal, 8 groups", groups=8),
    Setting("right: Normal, 20 groups"),
    Setting("right: Normal, 200 groups of 1 or 2", groups=200, sizes=(1, 2)),
    Setting("right: Normal, groups of 1 to 60", groups=30, sizes=(1, 2, 3, 6, 12, 60)),
    Setting("right: Normal, sd of 0", sd=0),
    Setting("right: Normal, slopes", terms="(x|g)"),
    Setting("right: Normal, nested", groups=40, sizes=(5,), terms="(1|site) + (1|g)"),
    Setting("right: Normal, crossed", terms="(1|g) + (1|time)"),
    Setting("right: Poisson, 8 groups", "poisson", groups=8),
    Setting("right: Poisson, 100 groups of 1 to 3", "poisson", groups=100, sizes=(1, 3, 2, 2)),
    Setting("right: binary, 20 groups", "bernoulli"),
    Setting("right: binary, 100 groups of 2", "bernoulli", groups=100, sizes=(2,)),
    Setting("wrong: slopes of sd 0.7, 20 groups", cause="missing slopes"),
    Setting("wrong: slopes of sd 0.7, 8 groups", groups=8, cause="missing slopes"),
    Setting("wrong: slopes of sd 0.7, crossed", terms="(1|g) + (1|time)", cause="missing slopes"),
    Setting("wrong: slopes of sd 0.7, Poisson", "poisson", cause="missing slopes"),
    Setting(
        "wrong: slopes of sd 0.7, binary, groups of 20", "bernoulli", sizes=(20,), cause="missing slopes"
    ),
    Setting("wrong: noise whose log varies by group with sd 0.5", cause="uneven noise"),
    Setting("wrong: noise of variance 0.2 + 0.8 x²", cause="uneven noise"),
    Setting("wrong: negative binomial counts of size 4", "poisson", cause="dispersion"),
    Setting("wrong: AR(0.5) within groups", cause="serial correlation"),
    Setting("wrong: a coarser unit, 20 of them", groups=80, sizes=(2, 3), cause="correlation within units"),
    Setting("wrong: 5% of rows raised by 10", cause="outlying rows"),
    Setting("wrong: 10% of groups raised by 10", cause="outlying groups"),
]


def covers(posterior: pb.Posterior) -> bool:
    """Whether the interval of x holds the truth."""
    lower, upper = np.quantile(posterior.draws["x"], [0.025, 0.975])
    return lower < SLOPE < upper


def measure(setting: Setting, count: int) -> list[str]:
    """A setting's cells of the table."""
    model = pb.Regression(f"y ~ x + w + {setting.terms}", family=setting.family)
    with_slope = pb.Regression(model.formula.replace("(1|g)", "(x|g)"), family=setting.family)
    outcomes, by_check, advice = [], Counter(), Counter()
    for seed in range(count):
        table = setting.table(seed)
        posterior = advised = pb.fit(model, table, draws=2000, seed=seed)
        result = pb.check(posterior)
        alarms = set(result.table.query("verdict in ['warn', 'fail']")["check"])
        by_check.update(alarms)
        needs_slope = "missing slopes" in alarms and not setting.can_calibrate_slope
        if result.advice is not None or needs_slope:
            mended = with_slope if needs_slope else model
            advised = pb.fit(mended, table, result.advice, **result.design, draws=2000, seed=seed)
        if result.advice is not None:
            advice[repr(result.advice)] += 1
        outcomes.append([not result.ok, setting.cause in alarms, covers(posterior), covers(advised)])

    alarmed, named, *coverages = (f"{share:.0%}" for share in np.mean(outcomes, axis=0))
    counts = [", ".join(f"{name} {n}" for name, n in counter.most_common()) for counter in (by_check, advice)]
    return [setting.name, alarmed, named if setting.cause else "", *counts, *coverages]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--count", type=int, default=100, help="tables for each setting")
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.FitWarning)
    print("| Data | Alarms | Cause named | Alarms by check | Advice | `Bayes()` covers | Advised covers |")
    print("|---" * 7 + "|")
    for setting in SETTINGS:
        if not options.words or any(word in setting.name for word in options.words):
            print(f"| {' | '.join(measure(setting, options.count))} |", flush=True)


if __name__ == "__main__":
    main()
