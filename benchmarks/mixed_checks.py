"""How often `check` raises an alarm on regressions with group terms, when the model is right and when it is wrong.

    python benchmarks/mixed_checks.py [word ...] [--count 100]

With words, only the settings whose name holds one of them are run.
"""

import argparse
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import postbayes as pb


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

    def table(self, seed: int) -> pd.DataFrame:
        rng, sizes = np.random.default_rng([seed, self.groups]), np.resize(self.sizes, self.groups)
        g = np.repeat(np.arange(self.groups), sizes)
        time, site = np.arange(g.size) - (np.cumsum(sizes) - sizes)[g], g // 4

        def effect(codes: np.ndarray) -> np.ndarray:
            return rng.normal(size=codes.max() + 1)[codes]

        x, w, noise = 0.5 * effect(g) + rng.normal(size=g.size), effect(g), rng.normal(size=g.size)
        eta = 0.5 + 0.5 * x + 0.3 * w + self.sd * effect(g)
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
    Setting("wrong: slopes of sd 0.7", cause="missing slopes"),
    Setting("wrong: slopes of sd 0.7, 8 groups", groups=8, cause="missing slopes"),
    Setting("wrong: slopes of sd 0.7, crossed", terms="(1|g) + (1|time)", cause="missing slopes"),
    Setting("wrong: slopes of sd 0.7, Poisson", "poisson", cause="missing slopes"),
    Setting(
        "wrong: slopes of sd 0.7, binary, 40 groups of 20", "bernoulli", 40, (20,), cause="missing slopes"
    ),
    Setting("wrong: noise whose log varies by group with sd 0.5", cause="uneven noise"),
    Setting("wrong: noise of variance 0.2 + 0.8 x²", cause="uneven noise"),
    Setting("wrong: negative binomial counts of size 4", "poisson", cause="dispersion"),
    Setting("wrong: AR(0.5) within groups", cause="serial correlation"),
    Setting("wrong: a coarser unit, 20 of them", groups=80, sizes=(2, 3), cause="correlation within units"),
    Setting("wrong: 5% of rows raised by 10", cause="outlying rows"),
    Setting("wrong: 10% of groups raised by 10", cause="outlying groups"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--count", type=int, default=100, help="tables for each setting")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.FitWarning)
    print("| Data | Alarms | Cause named | Advice | Alarms by check |\n|---|---|---|---|---|")
    for setting in SETTINGS:
        if options.words and not any(word in setting.name for word in options.words):
            continue
        model = pb.Regression(f"y ~ x + w + {setting.terms}", family=setting.family)
        alarms, by_check, advice = 0, Counter(), Counter()
        for seed in range(options.first_seed, options.first_seed + options.count):
            result = pb.check(pb.fit(model, setting.table(seed), draws=2000, seed=seed))
            table = result.table
            by_check.update(set(table.loc[table["verdict"].isin(["warn", "fail"]), "check"]))
            advice.update([repr(result.advice)] if result.advice else [])
            alarms += not result.ok
        named = f"{by_check[setting.cause] / options.count:.0%}" if setting.cause else ""
        counts = [", ".join(f"{name} {n}" for name, n in own.most_common()) for own in (advice, by_check)]
        print(
            f"| {setting.name} | {alarms / options.count:.0%} | {named} | {' | '.join(counts)} |", flush=True
        )


if __name__ == "__main__":
    main()
