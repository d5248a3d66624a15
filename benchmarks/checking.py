"""How often `check` is right, how long it takes, and how much memory it needs.

Run `python benchmarks/checking.py rates`, `independence`, `speed` or `memory`; `--help` lists the sizes.
"""

import argparse
import resource
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy.signal import lfilter
from scipy.special import expit

import postbayes as pb
from postbayes._checks.independence import check_independence
from postbayes._data.rows import Rows
from postbayes._engines.modes import find_mode
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._objective.objective import Objective

FORMULA = "y ~ x1 + x2 + x3"
BOSTON = "log(medv) ~ I(nox^2) + rm + log(lstat) + log(dis) + crim"
TRUTH = pd.Series({"Intercept": 1.0, "x1": 0.5, "x2": -0.3, "x3": 0.0})

Response = Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]


def noisy(rng: np.random.Generator, eta: np.ndarray, x1: np.ndarray) -> np.ndarray:
    return rng.normal(eta)


def with_outliers(rng: np.random.Generator, eta: np.ndarray, x1: np.ndarray) -> np.ndarray:
    return rng.normal(eta) + 8 * (np.arange(len(eta)) < 0.05 * len(eta))


# The family, the response, the assumption to blame, and the update to advise.
SCENARIOS: dict[str, tuple[str, Response, str | None, str | None]] = {
    "linear": ("gaussian", noisy, None, None),
    "logistic": ("bernoulli", lambda rng, eta, x1: rng.binomial(1, expit(eta)), None, None),
    "poisson": ("poisson", lambda rng, eta, x1: rng.poisson(np.exp(eta)), None, None),
    "heteroskedastic": (
        "gaussian",
        lambda rng, eta, x1: rng.normal(eta, np.sqrt(0.2 + 0.8 * x1**2)),
        "A1",
        "Calibrated()",
    ),
    "overdispersed": (
        "poisson",
        lambda rng, eta, x1: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        "A1",
        "Calibrated()",
    ),
    "outliers": ("gaussian", with_outliers, "A1", "Robust()"),
    "conflicting prior": ("gaussian", noisy, "A2", None),
    "skewed": (
        "gaussian",
        lambda rng, eta, x1: eta + rng.exponential(size=len(eta)) - 1,
        "A1",
        "Calibrated()",
    ),
}


def make_data(name: str, rows: int, seed: int) -> tuple[pb.Regression, pd.DataFrame]:
    family, response = SCENARIOS[name][:2]
    rng = np.random.default_rng([seed, rows, list(SCENARIOS).index(name)])
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=TRUTH.index[1:])
    eta = TRUTH["Intercept"] + (table @ TRUTH[1:]).to_numpy()
    priors = {"x1": dist.Normal(-0.5, 0.1)} if name == "conflicting prior" else None
    model = pb.Regression(FORMULA, family=family, priors=priors)
    return model, table.assign(y=response(rng, eta, table["x1"].to_numpy()))


def covers(posterior: pb.Posterior) -> np.ndarray:
    summary = posterior.summary().loc[TRUTH.index]
    return TRUTH.between(summary["lower"], summary["upper"]).to_numpy()


def measure_rates(name: str, rows: int, options: argparse.Namespace) -> str:
    """One line of the table."""
    culprit, wanted = SCENARIOS[name][2:]
    counts, alarms, before, after = Counter(), Counter(), [], []
    for seed in range(options.first_seed, options.first_seed + options.sets):
        model, table = make_data(name, rows, seed)
        posterior = pb.fit(model, table, draws=options.draws, seed=seed)
        result = pb.check(posterior)
        raised = result.table[result.table["verdict"].isin(["warn", "fail"])]
        alarms.update(raised["check"])
        counts["warns"] += not result.ok
        counts["blames"] += set(raised["assumption"]) == {culprit}
        counts["advises"] += repr(result.advice) == str(wanted)
        counts["robust"] += result.advice == pb.Robust()
        before.append(covers(posterior))
        if wanted and result.advice is not None:
            posterior = pb.fit(model, table, result.advice, draws=options.draws, seed=seed)
        after.append(covers(posterior))

    share = {key: counts[key] / options.sets for key in ("warns", "blames", "advises", "robust")}
    before, after = np.mean(before, axis=0), np.mean(after, axis=0)
    is_mended = not wanted or 0.92 <= after.min() <= after.max() <= 0.98
    is_met = (share["blames"] >= 0.95 and is_mended) if culprit else share["warns"] <= 0.05
    has_target = name != "skewed" and (culprit is None or rows >= 500)
    verdict = "met" if is_met else "MISSED"
    cells = [
        name,
        str(rows),
        f"{share['warns']:.1%}",
        f"{share['blames']:.1%}" if culprit else "",
        f"{share['advises']:.1%}" if wanted else "",
        f"{share['robust']:.1%}",
        *(
            f"{100 * coverage.min():.1f}–{coverage.max():.1%}" if wanted else ""
            for coverage in (before, after)
        ),
        verdict if has_target else "",
    ]
    if options.verbose:
        print(dict(alarms), file=sys.stderr)
    return f"| {' | '.join(cells)} |"


def rates(options: argparse.Namespace) -> None:
    print(f"{options.sets} data sets a line, {options.draws} draws a fit\n")
    print(
        "| Data | Rows | Warns | Blames only the right assumption | Advises the right update "
        "| Advises Robust() | Coverage before | Coverage after | Target |"
    )
    print("|---" * 9 + "|")
    for rows in options.rows or (100, 500):
        for name in options.scenarios:
            print(measure_rates(name, rows, options), flush=True)


# Independence. Every table has 200 rows: 20 firms over 10 years, or one series.

FIRM, YEAR = np.divmod(np.arange(200), 10)
SORT_KEYS = (["x"], ["y"], ["z"], ["kind"], ["kind", "y"], ["kind", "z"])


def autoregression(rng: np.random.Generator, rho: float, series: int = 1) -> np.ndarray:
    values = rng.normal(size=(series, 200 // series))
    values[:, 0] /= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], values).ravel()


def line_with(rng: np.random.Generator, noise: np.ndarray, **columns: object) -> pd.DataFrame:
    x = autoregression(rng, 0.7)
    return pd.DataFrame({"x": x, "y": x + noise, **columns})


def sorted_table(rng: np.random.Generator) -> pd.DataFrame:
    z, kind = rng.normal(size=200), rng.choice(list("abcd"), 200)
    table = line_with(rng, z + (kind == "a") + rng.normal(size=200), z=z, kind=kind)
    return table.sort_values(SORT_KEYS[rng.integers(len(SORT_KEYS))], ascending=rng.random() < 0.5)


DEPENDENCE: dict[str, Callable[[np.random.Generator], pd.DataFrame]] = {
    "clean, with a firm and a year": lambda rng: line_with(rng, rng.normal(size=200), firm=FIRM, year=YEAR),
    "clean, skewed and uneven, with a date and an id": lambda rng: line_with(
        rng,
        (rng.exponential(size=200) - 1) * rng.lognormal(0, 0.5, 200),
        date=pd.date_range("2020", periods=200),
        id=rng.integers(0, 40, 200),
    ),
    "clean and sorted": sorted_table,
    "AR(0.3), with a time": lambda rng: line_with(rng, autoregression(rng, 0.3), t=range(200)),
    "AR(0.7), in row order": lambda rng: line_with(rng, autoregression(rng, 0.7)),
    "firms with a fifth of the variance": lambda rng: line_with(
        rng, rng.normal(0, 0.5, 20)[FIRM] + rng.normal(size=200), firm=FIRM
    ),
    "firms with half of the variance": lambda rng: line_with(
        rng, rng.normal(size=20)[FIRM] + rng.normal(size=200), firm=FIRM
    ),
}


def independence(options: argparse.Namespace) -> None:
    """False alarms and power of the two tests of independence, on the residuals of a fit's mode."""
    print(f"{options.sets} data sets a line\n\n| Data | Alarms |\n|---|---|")
    for number, (name, make_table) in enumerate(DEPENDENCE.items()):
        alarms = 0
        for seed in range(options.first_seed, options.first_seed + options.sets):
            model = pb.Regression("y ~ x")
            rows = model._read(Rows.of(make_table(np.random.default_rng([seed, number]))))
            with float64():
                problem = model._bind(rows, Record())
                theta = find_mode(Objective.of(problem), problem.pilot.start).theta
                findings = check_independence(problem, rows, theta, None).findings
            alarms += any(finding.is_alarm for finding in findings)
        print(f"| {name} | {alarms / options.sets:.1%} |", flush=True)


def best_time(work: Callable[[], object]) -> tuple[float, float]:
    """The least wall and CPU seconds of three runs, after one that compiles."""
    times = []
    for _ in range(4):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return tuple(np.min(times[1:], axis=0))


def speed(options: argparse.Namespace) -> None:
    """The peer gets standardised columns, a dense mass matrix and one compiled program for its whole run."""
    homes = pb.datasets.load("boston")
    posterior = pb.fit(BOSTON, homes, seed=0)
    ours = best_time(lambda: pb.check(posterior))

    columns = [homes["nox"] ** 2, homes["rm"], np.log(homes["lstat"]), np.log(homes["dis"]), homes["crim"]]
    x, y = np.column_stack(columns), np.log(homes["medv"]).to_numpy()
    x = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)])

    def model() -> None:
        b = numpyro.sample("b", dist.StudentT(4, 0, 2.5).expand([x.shape[1]]))
        numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)

    @jax.jit
    def sample(key: jax.Array) -> dict:
        mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    with jax.enable_x64(True):
        peer = best_time(lambda: jax.block_until_ready([sample(jax.random.key(chain)) for chain in range(4)]))
    print("| Boston, after compilation | Wall | CPU |\n|---|---|---|")
    for name, (wall, cpu) in {"check": ours, "NumPyro, 4 chains of 1000 + 1000": peer}.items():
        print(f"| {name} | {wall:.3f} s | {cpu:.3f} s |")
    print(f"\nRatio {ours[0] / peer[0]:.2f}; at most 1: {'met' if ours[0] <= peer[0] else 'MISSED'}")


def memory(options: argparse.Namespace) -> None:
    """Each peak is that of the whole process so far, fits and compilation included."""
    print("| Data | Rows | Fit, CPU | Check, CPU | Peak | Under 2 GB |\n|---|---|---|---|---|---|")
    for rows in options.rows or (100_000,):
        for name in ("linear", "outliers", "overdispersed"):
            start = time.process_time()
            posterior = pb.fit(*make_data(name, rows, 0), seed=0)
            fitted = time.process_time()
            pb.check(posterior)
            units_per_gigabyte = 1e9 if sys.platform == "darwin" else 1e6
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gigabyte
            print(
                f"| {name} | {rows:,} | {fitted - start:.0f} s | {time.process_time() - fitted:.0f} s "
                f"| {peak:.2f} GB | {'met' if peak < 2 else 'MISSED'} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["rates", "independence", "speed", "memory"])
    parser.add_argument("--sets", type=int, default=500, help="data sets for each scenario and size")
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="count the alarms of each check")
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.FitWarning)
    {"rates": rates, "independence": independence, "speed": speed, "memory": memory}[options.part](options)


if __name__ == "__main__":
    main()
