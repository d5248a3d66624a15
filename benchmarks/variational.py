"""Mean-field KL beside NumPyro's SVI in one run, and the cost of a minibatch step as the table grows.

    python benchmarks/variational.py [race] [network] [steps]

Both sides fit the same posterior, and NumPyro's Trace_ELBO judges both. Our time is the whole call of `fit`,
checks and draws included. NumPyro's is its compiled loop alone, at whichever step size and number of steps,
found by trial beforehand, comes within the stated margin of our objective soonest.
"""

import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import SVI, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoNormal

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines import adam
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._updates.variational.optimisers import StepLoss, StochasticSearch

STEP_SIZES = (0.3, 0.1, 0.03)


def linear(x: Any, y: Any) -> None:
    b = numpyro.sample("b", dist.Normal(0, 100).expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ b, jnp.exp(numpyro.sample("log_sigma", dist.Normal(0, 2)))), obs=y)


def logistic(x: Any, y: Any) -> None:
    b = numpyro.sample("b", dist.Normal(0, 2.5).expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)


def timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(work())
    return result, time.perf_counter() - wall, time.process_time() - cpu


def race(title: str, model: Any, data: dict, fit: Callable[[], Any], draws: Callable, margin: float) -> None:
    """`draws` turns our posterior into draws of the NumPyro model's sites."""
    _, _, our_cold = timed(fit)
    posterior, our_wall, our_cpu = timed(fit)
    with jax.enable_x64(True):
        given = {name: jnp.array(values) for name, values in data.items()}
        guide = AutoNormal(model, init_loc_fn=init_to_median)

        def svi(schedule: Any) -> SVI:
            return SVI(model, guide, numpyro.optim.Adam(schedule), Trace_ELBO())

        first = svi(0.1)
        start, _, setting_up = timed(lambda: first.init(jax.random.key(0), **given))

        @jax.jit
        def run(size: float, steps: int) -> dict:
            scheduled = svi(lambda step: size * (1 + jnp.cos(jnp.pi * step / steps)) / 2)
            scheduled.constrain_fn = first.constrain_fn
            end = jax.lax.fori_loop(0, steps, lambda _, state: scheduled.update(state, **given)[0], start)
            return scheduled.get_params(end)

        negative_elbo = jax.jit(
            lambda params: Trace_ELBO(2000).loss(jax.random.key(1), params, model, guide, **given)
        )
        our_draws = draws(posterior)
        ours = {f"{name}_auto_loc": values.mean(axis=0) for name, values in our_draws.items()}
        target = negative_elbo(
            ours | {f"{name}_auto_scale": values.std(axis=0) for name, values in our_draws.items()}
        )

        _, _, compiling = timed(lambda: run(0.1, 1))
        for steps in 250 * 2 ** np.arange(8):
            trials = [timed(lambda size=size, steps=steps: run(size, int(steps))) for size in STEP_SIZES]
            gaps = np.nan_to_num([float(negative_elbo(params) - target) for params, *_ in trials], nan=np.inf)
            if gaps.min() < margin:
                break
    _, wall, cpu = trials[gaps.argmin()]
    ending = "" if gaps.min() < margin else f", and still {gaps.min():.3g} short"
    print(
        f"| {title} | {target:.2f} + {margin:g} | {our_wall:.3f} | {wall:.3f} ({steps:,} steps{ending}) | "
        f"{wall / our_wall:.1f} | {cpu / our_cpu:.1f} | {(setting_up + compiling + cpu) / our_cold:.1f} |",
        flush=True,
    )


def regressions() -> None:
    homes, rng = pb.datasets.load("boston"), np.random.default_rng(0)
    raw, y = homes.drop(columns="medv").to_numpy(float), homes["medv"].to_numpy()
    x = rng.normal(size=(5000, 20))
    cases = {
        "Boston, standardised": (
            linear,
            np.column_stack([np.ones(506), (raw - raw.mean(0)) / raw.std(0)]),
            y,
        ),
        "Boston, as it comes": (linear, np.column_stack([np.ones(506), raw]), y),
        "logistic, 5,000 × 20": (logistic, x, 1.0 * (rng.logistic(size=5000) < x @ rng.normal(0, 0.5, 20))),
    }
    for title, (model, x, y) in cases.items():
        data = {"x": x, "y": y}
        race(
            title,
            model,
            data,
            lambda model=model, data=data: pb.fit(model, data, pb.Variational(guide="mean-field"), seed=0),
            lambda posterior: posterior.draws,
            0.1,
        )


def network() -> None:
    homes = pb.datasets.load("boston")

    def fit() -> pb.Posterior:
        return pb.fit(pb.Network("medv ~ ."), homes, pb.Variational(), seed=0)

    with float64():
        inner = bind(pb.Network("medv ~ ."), Rows(homes), Record()).model

    def model() -> None:
        theta = numpyro.sample("theta", dist.Normal(0, 1).expand([inner.size]).to_event(1))
        (site,) = inner(theta).sites
        numpyro.sample("y", site.distribution, obs=site.y)

    race(
        "Boston, 50 hidden units",
        model,
        {},
        fit,
        lambda posterior: {"theta": posterior._result.rows.fitted("The benchmark").theta},
        2,
    )


def steps() -> None:
    """Watch the stretches of steps inside real fits."""
    print(
        "\n| Model | Rows | Microseconds a step, CPU | Bytes of scratch | Bytes from NumPy |\n"
        + "|---" * 5
        + "|"
    )
    rng, original, last = np.random.default_rng(0), StochasticSearch.take_steps, []

    def watched(*args: Any) -> Any:
        last[:] = args
        return original(*args)

    StochasticSearch.take_steps = watched
    for rows in (10_000, 1_000_000):
        table = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde"))
        table["y"] = table["a"] + rng.normal(size=rows)
        for title, model in [("formula", "y ~ ."), ("Network", pb.Network("y ~ ."))]:
            with warnings.catch_warnings(
                action="ignore", category=pb.FitWarning
            ):  # It is cut short on purpose.
                pb.fit(model, table, pb.Variational(batch=256, steps=2048), draws=16, seed=0)
            search, state, step_size, _ = last
            seconds = min(timed(lambda: original(*last))[2] for _ in range(10))
            tracemalloc.start()
            original(*last)
            host = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            noise = np.zeros((search.stretch, search.pairs, search.guide.start.noise_size))
            inputs = noise, search.batches.draw(search.stretch, rng)
            loss, step_sizes = (
                StepLoss(search.criterion, search.guide, None),
                np.full(search.stretch, step_size),
            )
            with float64():
                lowered = eqx.filter_jit(adam.take_steps.__wrapped__).lower(
                    loss, state, step_sizes, inputs, guarded=True
                )
                scratch = lowered.compile().compiled.memory_analysis().temp_size_in_bytes
            print(
                f"| {title} | {rows:,} | {1e6 * seconds / search.stretch:.0f} | {scratch:,} | {host:,} |",
                flush=True,
            )


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["race", "network", "steps"]
    print(f"JAX {jax.__version__}, NumPyro {numpyro.__version__}. Ratios are NumPyro's time over ours.\n")
    if {"race", "network"} & set(wanted):
        print(
            "| Posterior | Objective | Ours, s | NumPyro, s | Wall | CPU | CPU, first call |\n"
            + "|---" * 7
            + "|"
        )
    for name in wanted:
        {"race": regressions, "network": network, "steps": steps}[name]()
