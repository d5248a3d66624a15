"""The coverage of mixed models that are wrong, beside lme4.

    python benchmarks/mixed_coverage.py [word ...] [--count 500] [--workers 2]

Every table has groups of ten rows, half of the groups treated, and is fitted by `y ~ x + treated + (1|g)`. It needs R
with lme4 and clubSandwich. With words, only the settings whose name holds one of them are run. It fails if a target
is missed.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from designs import by_r, quiet_fit
from scipy import signal, special

import postbayes as pb

FORMULA, TERMS = "y ~ x + treated + (1|g)", ["x", "treated"]
TARGETS = {8: (90, 100), 20: (92, 97), 100: (92, 97)}
DRAWS = 1000

# clubSandwich takes no glmer fit, so those get their own Wald intervals.
LMER = f"""{{ fit <- suppressMessages(lme4::lmer({FORMULA}, d))
    test <- coef_test(fit, vcov = "CR2")
    data.frame(estimate = test$beta, se = test$SE, df = test$df_Satt, row.names = rownames(test)) }}"""
GLMER = """{{ fit <- suppressMessages(suppressWarnings(lme4::glmer({}, d, {}, nAGQ = {})))
    data.frame(estimate = lme4::fixef(fit), se = sqrt(diag(as.matrix(suppressWarnings(vcov(fit))))), df = Inf) }}"""


class Groups(NamedTuple):
    """What every table starts from. The predictor varies within the groups and between them."""

    rng: np.random.Generator
    count: int
    g: np.ndarray
    x: np.ndarray
    eta: np.ndarray
    effects: np.ndarray

    @classmethod
    def of(cls, seed: int, count: int) -> "Groups":
        rng, g = np.random.default_rng([seed, count]), np.repeat(np.arange(count), 10)
        x = 0.5 * rng.normal(size=count)[g] + rng.normal(size=g.size)
        return cls(rng, count, g, x, 0.5 * x + 0.5 * (g % 2), rng.normal(size=count)[g])

    def by_group(self) -> np.ndarray:
        return self.rng.normal(size=self.count)[self.g]

    def noise(self) -> np.ndarray:
        return self.rng.normal(size=self.g.size)

    def some(self, size: int, share: float) -> np.ndarray:
        return self.rng.permutation(size) < round(share * size)


def missing_slopes(at: Groups) -> np.ndarray:
    return at.eta + at.effects + 0.7 * at.by_group() * at.x + at.noise()


def uneven_noise(at: Groups) -> np.ndarray:
    return at.eta + at.effects + np.exp(0.3 * at.by_group()) * np.sqrt(0.2 + 0.8 * at.x**2) * at.noise()


def overdispersed(at: Groups) -> np.ndarray:
    return at.rng.poisson(np.exp(1.5 + at.eta + 0.5 * at.effects) * at.rng.gamma(2, 0.5, at.g.size))


def binary_slopes(at: Groups) -> np.ndarray:
    return 1 * (at.rng.logistic(size=at.g.size) < at.eta - 0.25 + at.effects + 0.7 * at.by_group() * at.x)


def autoregressive(at: Groups) -> np.ndarray:
    """The predictor becomes a trend, and neighbouring rows' noise has a correlation of 0.7."""
    trend = (np.arange(at.g.size) % 10 - 4.5) / 3
    noise = signal.lfilter([np.sqrt(0.51)], [1, -0.7], at.rng.normal(size=(at.count, 40)))[:, 30:]
    at.x[:] = trend
    return 0.5 * trend + 0.5 * (at.g % 2) + at.effects + noise.ravel()


def outlying_rows(at: Groups) -> np.ndarray:
    return at.eta + at.effects + at.noise() + 10 * at.some(at.g.size, 0.05)


def outlying_groups(at: Groups) -> np.ndarray:
    """They are all among the treated, where they do most harm."""
    is_outlying = at.some(at.count // 2, 0.2)[at.g // 2] & (at.g % 2 == 1)
    return at.eta + at.effects + at.noise() + 10 * is_outlying


def outlying_both(at: Groups) -> np.ndarray:
    return outlying_groups(at) + 10 * at.some(at.g.size, 0.05)


class Setting(NamedTuple):
    name: str
    response: Callable[[Groups], np.ndarray]
    family: str = "gaussian"
    is_contaminated: bool = False

    def table(self, seed: int, count: int) -> pd.DataFrame:
        at = Groups.of(seed, count)
        return pd.DataFrame({"y": self.response(at), "x": at.x, "treated": at.g % 2, "g": at.g})

    def peer(self, nodes: int = 1) -> str:
        if self.family == "gaussian":
            return LMER
        return GLMER.format(FORMULA, self.family.replace("bernoulli", "binomial"), nodes)


SETTINGS = [
    Setting("missing slopes", missing_slopes),
    Setting("uneven noise", uneven_noise),
    Setting("overdispersed counts", overdispersed, "poisson"),
    Setting("binary rows, missing slopes", binary_slopes, "bernoulli"),
    Setting("AR(1) within groups", autoregressive),
    Setting("5% outlying rows", outlying_rows, is_contaminated=True),
    Setting("10% outlying groups", outlying_groups, is_contaminated=True),
    Setting("both kinds of outlier", outlying_both, is_contaminated=True),
]


@cache
def truth(setting: Setting) -> np.ndarray:
    """The true coefficients. Missing slopes flatten a logistic curve, so there they are glmer's on 20,000 groups."""
    if setting.family != "bernoulli":
        return np.array([0.5, 0.5])
    return by_r(setting.peer(7), [setting.table(0, 20_000)]).set_index("term").estimate[TERMS].to_numpy()


def ours(setting: Setting, update: object, groups: int, true: np.ndarray, seed: int) -> np.ndarray:
    """Whether each of our intervals holds the truth. One that is withheld does not."""
    model = pb.Regression(FORMULA, family=setting.family)
    posterior = quiet_fit(model, setting.table(seed, groups), update, seed=seed, draws=DRAWS)
    lower, upper = np.quantile([posterior.draws[term] for term in TERMS], [0.025, 0.975], axis=1)
    is_given = [term not in posterior.info.get("no_interval", ()) for term in TERMS]
    return (lower < true) & (true < upper) & is_given


def theirs(setting: Setting, groups: int, true: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The same for lme4, on several tables."""
    results = by_r(setting.peer(), [setting.table(seed, groups) for seed in seeds])
    results = results[results.term.isin(TERMS)]
    estimate, se, df = (results[name].to_numpy(float).reshape(-1, 2) for name in ("estimate", "se", "df"))
    return np.abs(estimate - true) < special.stdtrit(df.clip(max=1e9), 0.975) * se


def cell(covered: np.ndarray, target: tuple[float, float] = (0, 100)) -> str:
    """The coverage of each term, in bold if one misses the target."""
    rates = (100 * np.mean(covered, axis=0)).round(1)
    text = ", ".join(f"{rate:.1f}" for rate in rates)
    return text if np.all((target[0] <= rates) & (rates <= target[1])) else f"**{text}**"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    options, all_met = parser.parse_args(), True
    seeds = np.arange(options.count)
    print("| Data | Groups | `Calibrated()` | `Robust()` | lme4 |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for setting in SETTINGS:
            if not any(word in setting.name for word in options.words):
                continue
            for groups, target in TARGETS.items():
                cells = [""] if setting.is_contaminated else []
                for update in (pb.Calibrated(), pb.Robust())[len(cells) :]:
                    trial = partial(ours, setting, update, groups, truth(setting))
                    cells.append(cell(np.array(list(pool.map(trial, seeds.tolist(), chunksize=25))), target))
                parts = np.array_split(seeds, options.workers)
                cells.append(
                    cell(np.vstack(list(pool.map(partial(theirs, setting, groups, truth(setting)), parts))))
                )
                all_met &= not any("*" in text for text in cells)
                print(f"| {setting.name} | {groups} | {' | '.join(cells)} |", flush=True)
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
