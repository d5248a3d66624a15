"""Mixed models under `Bayes()`: their posteriors beside long NUTS runs, and their speed beside lme4 and nutpie.

    python benchmarks/mixed.py [posteriors] [lme4] [nutpie] [scale]

Our time is the whole warm call of `fit`. `lme4` needs R with that package. It fails if a target is missed.
"""

import json
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import peers
from arviz_stats.base import array_stats
from designs import real, run_r
from numpyro.infer import MCMC, NUTS

import postbayes as pb


def simulated(groups: int, rows: int, sd: float, *, binary: bool = False) -> pd.DataFrame:
    rng, g = np.random.default_rng(0), np.repeat(np.arange(groups), rows)
    x, w = rng.normal(size=g.size), rng.normal(size=groups)[g]
    eta = 0.5 * x + 0.3 * w + sd * rng.normal(size=groups)[g]
    y = 1 * (rng.logistic(size=g.size) < eta) if binary else eta + rng.normal(size=g.size)
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g})


# The posteriors


class Case(NamedTuple):
    """A model on numeric columns, with its group terms by factor. `one` stands for an intercept."""

    table: pd.DataFrame
    family: str
    fixed: list[str]
    terms: dict[str, list[str]]
    scale: float = 2.5
    sigma: dist.Distribution | None = None

    @staticmethod
    def named(columns: list[str]) -> list[str]:
        return ["Intercept" if column == "one" else column for column in columns]

    @property
    def priors(self) -> dict[str, dist.Distribution]:
        priors: dict[str, Any] = dict.fromkeys(self.named(self.fixed), dist.Normal(0.0, 4 * self.scale))
        for factor, columns in self.terms.items():
            priors |= {f"sd({name}|{factor})": dist.HalfNormal(self.scale) for name in self.named(columns)}
        return priors | (
            {"sigma": self.sigma or dist.HalfNormal(self.scale)} if self.family == "gaussian" else {}
        )

    def regression(self) -> pb.Regression:
        def side(columns: list[str]) -> str:
            return " + ".join(
                ["1" if "one" in columns else "0", *(name for name in columns if name != "one")]
            )

        right = [
            side(self.fixed),
            *(f"({side(columns)} | {factor})" for factor, columns in self.terms.items()),
        ]
        left = "y | trials(size)" if self.family == "binomial" else "y"
        return pb.Regression(f"{left} ~ {' + '.join(right)}", family=self.family, priors=self.priors)

    def numpyro_model(self) -> None:
        table = self.table.assign(one=1.0)
        drawn = {name: numpyro.sample(name, prior) for name, prior in self.priors.items()}
        eta = table[self.fixed].to_numpy(float) @ jnp.stack([drawn[name] for name in self.named(self.fixed)])
        for factor, columns in self.terms.items():
            codes, names = pd.factorize(table[factor], sort=True)[0], self.named(columns)
            white = list(
                numpyro.sample(f"white {factor}", dist.Normal().expand((len(names), codes.max() + 1)))
            )
            if len(names) == 2:  # LKJ(1) is uniform on the one correlation.
                r = numpyro.sample(f"cor({names[0]},{names[1]}|{factor})", dist.Uniform(-1, 1))
                white[1] = r * white[0] + jnp.sqrt(1 - r**2) * white[1]
            for name, column, own in zip(names, columns, white, strict=True):
                effects = numpyro.deterministic(f"{name}|{factor}", drawn[f"sd({name}|{factor})"] * own)
                eta += table[column].to_numpy(float) * effects[codes]
        rows = {
            "gaussian": lambda: dist.Normal(eta, drawn["sigma"]),
            "poisson": lambda: dist.Poisson(jnp.exp(eta)),
            "bernoulli": lambda: dist.Bernoulli(logits=eta),
            "binomial": lambda: dist.Binomial(table["size"].to_numpy(), logits=eta),
        }
        numpyro.sample("y", rows[self.family](), obs=table.y.to_numpy())


def cases() -> dict[str, Case]:
    sleep, cbpp, epil = real("lme4", "sleepstudy"), real("lme4", "cbpp"), real("MASS", "epil")
    sleep = sleep.assign(y=sleep.Reaction)
    cbpp = cbpp.join(pd.get_dummies(cbpp.period, "period", dtype=int)).assign(y=cbpp.incidence)
    epil = epil.assign(treated=1 * (epil.trt == "progabide"), both=lambda table: table.treated * table.lbase)
    verbs = real("lme4", "VerbAgg")
    dummies = pd.get_dummies(verbs[["Gender", "btype", "situ"]], drop_first=True, dtype=int)
    verbs = verbs.join(dummies).assign(y=1 * (verbs.r2 == "Y"), anger=(verbs.Anger - 20) / 5)
    # Divided by its known standard error, each school's row has noise of sd 1.
    effect, error = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    schools = pd.DataFrame({"y": effect / error, "precision": 1 / error, "school": range(8)})
    known = dist.LogNormal(0.0, 0.001)
    by_g = ["one", "x", "w"], {"g": ["one"]}
    return {
        "`sleepstudy`": Case(sleep, "gaussian", ["one", "Days"], {"Subject": ["one", "Days"]}, 100.0),
        "`cbpp`": Case(cbpp, "binomial", ["one", "period_2", "period_3", "period_4"], {"herd": ["one"]}),
        "`epil`": Case(
            epil, "poisson", ["one", "lbase", "treated", "both", "lage", "V4"], {"subject": ["one"]}
        ),
        "`VerbAgg`": Case(verbs, "bernoulli", ["one", "anger", *dummies], {"id": ["one"], "item": ["one"]}),
        "eight schools": Case(schools, "gaussian", ["precision"], {"school": ["precision"]}, 5.0, known),
        "a group sd of 0": Case(simulated(20, 10, 0), "gaussian", *by_g),
        "4 groups": Case(simulated(4, 10, 1), "gaussian", *by_g),
        "binary rows in 150 groups of 2": Case(simulated(150, 2, 2, binary=True), "bernoulli", *by_g),
    }


def posteriors() -> bool:
    print(
        "| Data | Our method | Quantities | Largest gap in means, sds | Largest gap in sds |\n|---|---|---|---|---|"
    )
    all_met = True
    for name, case in cases().items():
        posterior = pb.fit(case.regression(), case.table, draws=16_000, seed=0)
        length = 4000 if len(case.table) > 1000 else 10_000
        kernel = NUTS(case.numpyro_model, target_accept_prob=0.8 if len(case.table) > 1000 else 0.95)
        nuts = MCMC(kernel, num_warmup=1000, num_samples=length, num_chains=peers.CHAINS, progress_bar=False)
        nuts.run(jax.random.key(0))
        ours, theirs = (
            np.column_stack([draws[name] for name in posterior.draws])
            for draws in (posterior.draws, nuts.get_samples())
        )
        shift = np.abs((ours.mean(axis=0) - theirs.mean(axis=0)) / theirs.std(axis=0)).max()
        stretch = np.abs(ours.std(axis=0) / theirs.std(axis=0) - 1).max()
        all_met &= bool(shift <= 0.1 and stretch <= 0.1)
        method = posterior.info.get("effects", posterior.info["engine"]).removeprefix("integrated out ")
        print(f"| {name} | {method} | {ours.shape[1]} | {shift:.3f} | {stretch:.1%} |", flush=True)
    return all_met


# Speed


def timed(run: Callable[[int], Any], runs: int) -> tuple[float, float, list[Any]]:
    """The first call's seconds, the median of the later calls', and those calls' results."""
    seconds, results = [], []
    for seed in range(runs + 1):
        began = time.perf_counter()
        results.append(run(seed))
        seconds.append(time.perf_counter() - began)
    return seconds[0], float(np.median(seconds[1:])), results[1:]


def least_ess(posterior: pb.Posterior) -> float:
    return float(posterior.summary()[["ess_bulk", "ess_tail"]].min().min())


def ratio_cell(ratio: float, most: float) -> str:
    return f"{ratio:.2f} ({most:g})" if ratio <= most else f"**{ratio:.2f}** ({most:g})"


def lme4() -> bool:
    races = [
        ("nlme", "MathAchieve", "MathAch ~ SES + (SES|School)", "gaussian", 3, 7),
        ("nlme", "MathAchieve", "MathAch ~ SES + MEANSES + Sex + Minority + (SES|School)", "gaussian", 3, 7),
        ("MASS", "epil", "y ~ lbase * trt + lage + V4 + (1|subject)", "poisson", 3, 7),
        ("lme4", "VerbAgg", "r2 ~ Anger + Gender + btype + situ + (1|id) + (1|item)", "bernoulli", 1.5, 3),
        ("lme4", "InstEval", "y ~ service * factor(dept) + (1|s) + (1|d)", "gaussian", 5, 1),
    ]
    print(
        "| Model | lme4, s | First call, s | Warm call, s | Least ESS | Over lme4 | `Robust()` over `Bayes()` |"
    )
    print("|---" * 7 + "|")
    all_met = True
    for package, name, formula, family, target, runs in races:
        call = f"lmer({formula}, d)"
        if family != "gaussian":
            call = f"glmer({formula}, d, {family.replace('bernoulli', 'binomial')})"
        theirs = run_r(f"""
            suppressMessages(library(lme4)); d <- as.data.frame({package}::{name})
            seconds <- replicate({runs}, system.time(suppressMessages(suppressWarnings({call})))[[3]])
            write.csv(data.frame(seconds), row.names = FALSE)""").seconds.median()
        model, table = pb.Regression(formula, family=family), real(package, name)
        first, warm, fits = timed(lambda seed: pb.fit(model, table, seed=seed), runs)  # noqa: B023
        robust = timed(lambda seed: pb.fit(model, table, pb.Robust(), seed=seed), runs)[1]  # noqa: B023
        ess = min(map(least_ess, fits))
        all_met &= warm <= target * theirs and robust <= 5 * warm and ess >= 1000
        shown = formula.replace("|", "\\|")
        print(
            f"| `{name}`: `{shown}` | {theirs:.2f} | {first:.1f} | {warm:.2f} | {ess:.0f} | "
            f"{ratio_cell(warm / theirs, target)} | {ratio_cell(robust / warm, 5)} |",
            flush=True,
        )
    return all_met


def nutpie() -> bool:
    table = real("nlme", "MathAchieve")
    table = table.assign(y=table.MathAch)
    case = Case(table, "gaussian", ["one", "SES"], {"School": ["one", "SES"]}, 10.0)
    model, codes = case.regression(), pd.factorize(table.School, sort=True)[0]
    samplers = {
        "postbayes": lambda seed: pb.fit(model, table, seed=seed).draws,
        "nutpie": peers.nutpie_slopes(
            table.SES.to_numpy(), codes, table.y.to_numpy(), "SES", "School", case.priors
        ),
    }
    names, speeds = list(samplers["postbayes"](0)), []
    print("| Sampler | Warm call, s | Least bulk ESS | ESS a second |\n|---|---|---|---|")
    for label, sample in samplers.items():
        _, warm, results = timed(sample, 3)
        chains = [
            np.dstack([np.reshape(np.asarray(own[name]), (4, 1000, -1)) for name in names]) for own in results
        ]
        ess = np.median([array_stats.ess(own, chain_axis=0, draw_axis=1).min() for own in chains])
        speeds.append(ess / warm)
        print(f"| {label} | {warm:.2f} | {ess:.0f} | {ess / warm:,.0f} |")
    print(f"\nThat is {speeds[0] / speeds[1]:.0f} times nutpie, and the target is 20.")
    return speeds[0] >= 20 * speeds[1]


def peak_gigabytes() -> float:
    """This process's own peak, on Linux. `getrusage` would give its parent's if that were larger."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def measure_size(groups: int) -> None:
    """Print the seconds of a warm fit, and the gigabytes that it keeps and that it adds to the peak."""
    formula, table = "y ~ x + w + (1|g)", simulated(groups, 10, 1)
    pb.fit(formula, simulated(50, 10, 1), seed=0)
    before, began = peak_gigabytes(), time.perf_counter()
    posterior = pb.fit(formula, table, seed=0)
    seconds, peak = time.perf_counter() - began, peak_gigabytes()
    kept = sum(draws.nbytes for draws in posterior.draws.values())
    print(json.dumps([seconds, kept / 1e9, peak - before]))


def scale() -> bool:
    print("| Groups of 10 rows | Seconds | Draws kept, GB | Rise in peak memory, GB |\n|---|---|---|---|")
    times = []
    for groups in (5000, 50_000):
        done = subprocess.run(
            [sys.executable, __file__, str(groups)], capture_output=True, text=True, check=True
        )
        seconds, kept, rise = json.loads(done.stdout)
        times.append(seconds)
        print(f"| {groups:,} | {seconds:.2f} | {kept:.2f} | {rise:.2f} |")
    print(f"\nTen times the groups take {times[1] / times[0]:.1f} times as long, and the target is 12.")
    return times[1] <= 12 * times[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.FitWarning)
    parts = {part.__name__: part for part in (posteriors, lme4, nutpie, scale)}
    chosen = sys.argv[1:] or list(parts)
    if chosen[0].isdigit():  # Each size has a process of its own, whose peak memory is then its own.
        measure_size(int(chosen[0]))
    else:
        if "posteriors" in chosen:
            peers.use_all_cores()
        sys.exit(not all([parts[name]() for name in chosen]))  # noqa: C419
