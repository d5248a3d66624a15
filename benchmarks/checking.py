"""How often `check` is right, how long it takes, and how much memory it needs.

Run `python benchmarks/checking.py rates`, `speed` or `memory`; `--help` lists the sizes.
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
from scipy.special import expit

import postbayes as pb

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
        "Gibbs(Log())",
    ),
    "overdispersed": (
        "poisson",
        lambda rng, eta, x1: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        "A1",
        "Gibbs(Log())",
    ),
    "outliers": ("gaussian", with_outliers, "A1", "Robust()"),
    "conflicting prior": ("gaussian", noisy, "A2", None),
    "skewed": (
        "gaussian",
        lambda rng, eta, x1: eta + rng.exponential(size=len(eta)) - 1,
        "A1",
        "Gibbs(Log())",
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
    parser.add_argument("part", choices=["rates", "speed", "memory"])
    parser.add_argument("--sets", type=int, default=500, help="data sets for each scenario and size")
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="count the alarms of each check")
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.FitWarning)
    {"rates": rates, "speed": speed, "memory": memory}[options.part](options)


if __name__ == "__main__":
    main()
