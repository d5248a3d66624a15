"""Large logistic regressions of 20 predictors, beside nutpie, NumPyro and statsmodels.

    python benchmarks/scale.py [logistic] [million] [parquet]

Our time is the whole call of `fit`. Each figure of memory is the peak of a process of its own, with its imports
and any table that it holds. It needs Linux or macOS, and `parquet` needs 4 GB of temporary disk.
"""

import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import peers
from arviz_stats.base import array_stats
from reading import alone
from scipy.special import expit
from speed import by_chain

import postbayes as pb

NAMES = [f"x{j}" for j in range(20)]
TRUTH = np.append(-0.5, np.linspace(-0.5, 0.5, 20))
MODEL = pb.Regression("y ~ .", family="bernoulli")
CALIBRATED = pb.Gibbs(pb.losses.Log())
PRIOR_SD = 5.0
WARM_UP, DRAWS = 40, 200


def table(rows: int, seed: int = 0) -> pd.DataFrame:
    """Predictors with a correlation of 0.2, and a response that follows the model."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((len(NAMES), rows))
    x += 0.5 * rng.standard_normal(rows)
    y = rng.random(rows) < expit(TRUTH[0] + TRUTH[1:] @ x)
    return pd.DataFrame(x.T, columns=NAMES, copy=False).assign(y=y * 1.0)


def by_statsmodels(rows: pd.DataFrame) -> Any:
    import statsmodels.api as sm

    return sm.Logit(rows.y, sm.add_constant(rows[NAMES])).fit(cov_type="HC0", disp=0)


class Whitened:
    """The peers' posterior, in coordinates that the mode and its curvature whiten, so they need little warm-up."""

    def __init__(self, rows: pd.DataFrame) -> None:
        estimate, y = by_statsmodels(rows), rows.y.to_numpy()
        self.mode, self.root = estimate.params.to_numpy(), np.linalg.cholesky(estimate.cov_params())
        signed = np.column_stack([np.ones(len(y)), rows[NAMES]]) * (1 - 2 * y[:, None])
        self.centre, self.gradients = signed @ self.mode, np.ascontiguousarray((signed @ self.root).T)

    def log_density(self, z: Any, dot: Any, softplus: Any) -> Any:
        prior = (((self.mode + dot(self.root, z)) / PRIOR_SD) ** 2).sum() / 2
        return -softplus(self.centre + dot(z, self.gradients)).sum() - prior

    def numpyro_model(self) -> None:
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), self.mode.shape))
        numpyro.factor("posterior", self.log_density(z, jax.numpy.dot, jax.nn.softplus))


def by_numpyro(posterior: Whitened | None, seed: int, compiled: list[Any] = []) -> np.ndarray:  # noqa: B006
    """It has a process of its own for an XLA flag, without which it is four times slower and fills the memory."""
    if posterior is not None:
        os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
        peers.use_all_cores()
        peers.WARM_UP, peers.DRAWS = WARM_UP, DRAWS
        settings = {"adapt_mass_matrix": False, "step_size": 0.7}
        compiled.append(peers.numpyro_sampler(posterior.numpyro_model, {"z": 0 * posterior.mode}, **settings))
    return compiled[0](seed)["z"]


def logistic() -> None:
    import nutpie
    import pymc as pm
    import pytensor.tensor as pt

    theirs = Whitened(rows := table(100_000))
    with pm.Model() as program:
        pm.Potential("posterior", theirs.log_density(pm.Flat("z", shape=TRUTH.size), pt.dot, pt.softplus))
    built = nutpie.compile_pymc_model(program)

    def by_nutpie(seed: int) -> np.ndarray:
        """It is compiled already, so the untimed first call is kept short."""
        lengths = {"draws": DRAWS, "tune": WARM_UP} if seed else {"draws": 5, "tune": 2}
        return nutpie.sample(built, seed=seed + 1, chains=4, progress_bar=False, **lengths).posterior["z"]

    priors = dict.fromkeys(["Intercept", *NAMES], dist.Normal(0.0, PRIOR_SD))
    ours = pb.Regression("y ~ .", family="bernoulli", priors=priors)
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        peer_samplers = {
            "nutpie, whitened": by_nutpie,
            "NumPyro, whitened": lambda seed: pool.submit(
                by_numpyro, None if seed else theirs, seed
            ).result(),
        }
        print("\n#### Logistic regression, 100,000 × 20, Bayes()\n")
        print(
            "| Sampler | First call, s | Warm call, s | Bulk ESS | Bulk ESS a second | Gap, Monte Carlo errors |"
        )
        print("|---" * 6 + "|")
        speed, our_draws = timed("postbayes", lambda seed: by_chain(pb.fit(ours, rows, seed=seed)), None)
        speeds = [
            timed(
                name, lambda seed, draw=draw: theirs.mode + np.asarray(draw(seed)) @ theirs.root.T, our_draws
            )[0]
            for name, draw in peer_samplers.items()
        ]
    ratio = speed / max(speeds)
    print(f"\n{ratio:.1f} times the faster peer; the target of 10 is {'met' if ratio >= 10 else 'MISSED'}.")


def timed(name: str, sample: peers.Sampler, ours: np.ndarray | None) -> tuple[float, np.ndarray]:
    """Print a sampler's row. The peers' runs are short, so agreement is judged by Monte Carlo error."""
    first, _ = measured(partial(sample, 0), 1)
    warm, draws = measured(partial(sample, 1), 1)
    axes = {"chain_axis": 0, "draw_axis": 1}
    both, gap = (draws, draws if ours is None else ours), 0.0
    for method, moment in [("mean", np.mean), ("sd", np.std)]:
        error = np.hypot(*(array_stats.mcse(run, method=method, **axes) for run in both))
        gap = max(gap, np.abs((moment(both[0], axis=(0, 1)) - moment(both[1], axis=(0, 1))) / error).max())
    if gap > 4:
        raise SystemExit(f"{name} disagrees, by {gap:.1f} Monte Carlo errors.")
    size = array_stats.ess(draws, **axes).min()
    speed = size / warm["wall"]
    print(
        f"| {name} | {first['wall']:.1f} | {warm['wall']:.2f} | {size:.0f} | {speed:,.0f} | {gap:.1f} |",
        flush=True,
    )
    return speed, draws


def measured(work: Callable[[], Any], runs: int) -> tuple[dict[str, float], Any]:
    """The first call's seconds, those of the last by the clock and the processor, and the peak memory in GB."""
    clocks = []
    for _ in range(runs):
        began = np.array([time.perf_counter(), time.process_time()])
        result = work()
        clocks.append([time.perf_counter(), time.process_time()] - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"first": clocks[0][0], "wall": clocks[-1][0], "cpu": clocks[-1][1], "peak": peak / 1e9}, result


def fitted(data: Any, update: Any) -> np.ndarray:
    return pb.fit(MODEL, data, update, seed=0).summary()[["mean", "sd"]].to_numpy().T


def in_memory(update: Any) -> tuple[dict[str, float], np.ndarray]:
    rows = table(1_000_000)
    if update is not None:
        return measured(partial(fitted, rows, update), 2)
    costs, estimate = measured(partial(by_statsmodels, rows), 2)
    return costs, np.array([estimate.params, estimate.bse])


def million() -> None:
    print("\n#### Logistic regression, 1,000,000 × 20\n")
    print("| Fit | First call, s | Warm call, s | Wall ratio | CPU ratio | Peak GB | Gap in means, sds |")
    print("|---" * 7 + "|")
    theirs, (mean, sd) = alone(in_memory, None)
    print(
        f"| statsmodels, HC0 | {theirs['first']:.1f} | {theirs['wall']:.2f} | 1 | 1 | {theirs['peak']:.2f} | |"
    )
    verdicts = []
    # The beta loss has a minimiser of its own, which differs from the likelihood's by a part of an sd.
    for update, target, tolerance in [(CALIBRATED, 3, 0.06), (pb.Robust(), 10, 0.5)]:
        ours, estimate = alone(in_memory, update)
        gaps = np.abs((estimate[0] - mean) / sd).max(), np.abs(estimate[1] / sd - 1).max()
        if gaps[0] > tolerance or gaps[1] > 0.06:
            raise SystemExit(f"{update!r} disagrees: means by {gaps[0]:.2f} sd, sds by {gaps[1]:.0%}.")
        ratio = ours["wall"] / theirs["wall"]
        print(
            f"| {update!r} | {ours['first']:.1f} | {ours['wall']:.2f} | {ratio:.1f} | "
            f"{ours['cpu'] / theirs['cpu']:.1f} | {ours['peak']:.2f} | {gaps[0]:.2f} sd, {gaps[1]:.0%} |"
        )
        is_met = ratio <= target and ours["peak"] < 2
        verdicts.append(
            f"For {update!r}, the target of {target} times and 2 GB is {'met' if is_met else 'MISSED'}."
        )
    print("", *verdicts, sep="\n")


def write(path: Path, millions: int) -> None:
    import pyarrow
    import pyarrow.parquet

    pieces = (pyarrow.Table.from_pandas(table(1_000_000, seed)) for seed in range(millions))
    with pyarrow.parquet.ParquetWriter(path, (first := next(pieces)).schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for piece in pieces:
            writer.write_table(piece)


def from_file(path: Path, runs: int) -> tuple[dict[str, float], np.ndarray]:
    return measured(partial(fitted, path, CALIBRATED), runs)


def parquet() -> None:
    """The larger file is timed on its first call, compilation included, against a warm call on the smaller."""
    print("\n#### A calibrated logistic regression from Parquet\n")
    print("| Rows | Seconds | Wall ratio | CPU ratio | Peak GB | Farthest from the truth, sds |")
    print("|---" * 6 + "|")
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for millions, runs in [(1, 2), (10, 1)]:
            alone(write, path := Path(folder, "table.parquet"), millions)
            cost, (mean, sd) = alone(from_file, path, runs)
            costs.append(cost)
            if (gap := np.abs((mean - TRUTH) / sd).max()) > 4:
                raise SystemExit(f"A coefficient is {gap:.1f} sds from the truth.")
            ratios = f"{cost['wall'] / costs[0]['wall']:.1f} | {cost['cpu'] / costs[0]['cpu']:.1f}"
            print(
                f"| {millions * 10**6:,} | {cost['wall']:.1f} | {ratios} | {cost['peak']:.2f} | {gap:.1f} |"
            )
    is_met = costs[1]["wall"] <= 12 * costs[0]["wall"] and costs[1]["peak"] < 4
    print(f"\nThe target of 12 times and 4 GB is {'met' if is_met else 'MISSED'}.")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (logistic, million, parquet)}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
