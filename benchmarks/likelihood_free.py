"""Accuracy, speed and memory of the posteriors that need no likelihood.

    python benchmarks/likelihood_free.py coverage [data sets, by default 200] [cases ...]
    python benchmarks/likelihood_free.py recovery | closed-form [nuts] | bootstrap [plain] | memory

Data sets of one case have one shape, so only the first fit compiles anything.
"""

import resource
import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from scipy import special

import postbayes as pb
from postbayes import losses

G_AND_K = {"a": 3.0, "b": 1.0, "g": 1.0, "k": 0.5}
COUNTS = {"rate": 4.0, "dispersion": 1.25}
ISING = {"temperature": 5.0}
NORMAL_PRIOR = {"Intercept": dist.Normal(0, 10), "sigma": dist.LogNormal(0, 1)}


def g_and_k(z, a, b, g, k, xp=jnp):  # noqa: ANN001, ANN201
    return a + b * (1 + 0.8 * xp.tanh(g * z / 2)) * z * (1 + z**2) ** k


def g_and_k_case(rng: np.random.Generator, rows: int) -> tuple[pb.Simulator, np.ndarray]:
    """A tenth of the rows are moved by ±50."""
    prior = {
        "a": dist.Normal(0, 10),
        "b": dist.LogNormal(0, 2),
        "g": dist.Normal(0, 3),
        "k": dist.HalfNormal(1),
    }
    y = g_and_k(rng.normal(size=rows), **G_AND_K, xp=np)
    y[: rows // 10] += rng.choice([-50, 50], rows // 10)
    return pb.Simulator(prior, lambda key, p: g_and_k(jax.random.normal(key), **p)), y


def counts_case(rng: np.random.Generator, rows: int) -> tuple[pb.Unnormalised, np.ndarray]:
    """Conway–Maxwell–Poisson counts."""
    values = np.arange(100)
    chances = special.softmax(
        values * np.log(COUNTS["rate"]) - COUNTS["dispersion"] * special.gammaln(values + 1)
    )
    model = pb.Unnormalised(
        {"rate": dist.LogNormal(0, 2), "dispersion": dist.LogNormal(0, 1)},
        lambda p, y: y * jnp.log(p["rate"]) - p["dispersion"] * gammaln(y + 1),
        support=constraints.nonnegative_integer,
    )
    return model, rng.choice(values, rows, p=chances)


def ising_case(rng: np.random.Generator, rows: int) -> tuple[pb.Unnormalised, np.ndarray]:
    """Grids of 10 × 10 spins, by Gibbs sweeps over the two colours of a chessboard."""
    spins, colour = rng.choice([-1, 1], (rows, 10, 10)), np.indices((10, 10)).sum(axis=0) % 2
    for sweep in range(100):
        padded = np.pad(spins, ((0, 0), (1, 1), (1, 1)))
        field = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
        is_up = rng.random(spins.shape) < special.expit(2 * field / ISING["temperature"])
        spins = np.where(colour == sweep % 2, 2 * is_up - 1, spins)
    model = pb.Unnormalised(
        {"temperature": dist.LogNormal(1, 1)},
        lambda p, y: (jnp.sum(y[1:] * y[:-1]) + jnp.sum(y[:, 1:] * y[:, :-1])) / p["temperature"],
        support=(-1, 1),
    )
    return model, spins


def normal_case(kind: str, rng: np.random.Generator) -> tuple[object, dict[str, np.ndarray]]:
    """100 rows from Normal(1, 2). A simulator that rounds has no gradient."""

    def simulate(key: jax.Array, p: dict) -> jax.Array:
        value = p["Intercept"] + p["sigma"] * jax.random.normal(key)
        return jnp.round(value, 2) if kind == "rounded" else value

    return "y ~ 1" if kind == "formula" else pb.Simulator(NORMAL_PRIOR, simulate), {
        "y": rng.normal(1, 2, 100)
    }


def coverage(*arguments: str) -> None:
    count, normal = int(arguments[0]) if arguments else 200, {"Intercept": 1.0, "sigma": 2.0}
    formula, simulator, rounded = (partial(normal_case, kind) for kind in ("formula", "simulator", "rounded"))
    cases = {
        "hellinger": (formula, losses.Hellinger(), normal),
        "total-variation": (formula, losses.TotalVariation(), normal),
        "alpha": (formula, losses.Alpha(0.25), normal),
        "stein": (formula, losses.Stein(), normal),
        "score-matching": (formula, losses.ScoreMatching(), normal),
        "mmd": (formula, losses.MMD(), normal),
        "energy": (formula, losses.Energy(), normal),
        "counts": (partial(counts_case, rows=1000), losses.DiscreteFisher(), COUNTS),
        "simulated-mmd": (simulator, losses.MMD(normalised=True), normal),
        "simulated-energy": (simulator, losses.Energy(), normal),
        "gradient-free": (rounded, losses.MMD(normalised=True), normal),
    }
    print(
        "| Case | Loss | Coverage of 95% intervals, % | Mean widths | Errors | CPU s a fit |\n"
        + "|---" * 6
        + "|"
    )
    for name in arguments[1:] or cases:
        make, loss, truth = cases[name]
        bounds, began = np.full((count, 2, 2), np.nan), time.process_time()
        for seed in range(count):
            try:
                draws = pb.fit(
                    *make(np.random.default_rng(seed)), pb.Gibbs(loss), draws=1000, seed=seed
                ).draws
            except pb.FitError:
                continue  # It counts as a miss.
            bounds[seed] = np.quantile([draws[each] for each in truth], [0.025, 0.975], axis=1)
        values = list(truth.values())
        covered = 100 * np.mean((bounds[:, 0] < values) & (values < bounds[:, 1]), axis=0)
        shown = ", ".join(f"{each} {share:.1f}" for each, share in zip(truth, covered, strict=True))
        widths, errors = (
            np.nanmean(bounds[:, 1] - bounds[:, 0], axis=0).round(2),
            np.isnan(bounds[:, 0, 0]).sum(),
        )
        seconds = (time.process_time() - began) / count
        print(f"| {name} | `{loss!r}` | {shown} | {widths} | {errors} | {seconds:.2f} |", flush=True)


def recovery() -> None:
    """Each worked problem's estimates beside the truth."""
    for (model, y), update, truth in [
        (g_and_k_case(np.random.default_rng(0), 500), pb.Robust(), G_AND_K),
        (counts_case(np.random.default_rng(0), 1000), pb.Gibbs(losses.DiscreteFisher()), COUNTS),
        (ising_case(np.random.default_rng(0), 100), pb.Gibbs(losses.DiscreteFisher()), ISING),
    ]:
        posterior, seconds = timed(pb.fit, model, y, update, draws=1000, seed=0)
        table = posterior.summary()[["mean", "sd", "lower", "upper"]].assign(truth=list(truth.values()))
        print(
            f"{posterior.info['loss']}, {len(y)} rows, {seconds[0]:.1f} CPU s\n{table.round(3)}\n", flush=True
        )


def natural_normal() -> pb.Unnormalised:
    prior = {"shift": dist.Normal(0, 10), "precision": dist.HalfNormal(10)}
    return pb.Unnormalised(prior, lambda p, y: p["shift"] * y - p["precision"] * y**2 / 2)


def closed_form() -> None:
    """Whole fits after compilation, by the closed form and by each sampler."""
    y = np.random.default_rng(0).normal(size=2000)
    for loss in (losses.Stein(), losses.ScoreMatching()):
        results = {}
        for engine in ("auto", "independence", *["nuts"] * (len(sys.argv) > 2)):
            fit = partial(pb.fit, natural_normal(), y, pb.Gibbs(loss, 1.0), engine=engine, seed=0)
            fit(draws=4000 if engine == "auto" else 32)
            posterior, results[engine] = timed(fit)
            ratio = results[engine] / results["auto"]
            means = posterior.summary()["mean"].round(3).tolist()
            print(f"{loss!r}, {posterior.info['engine']}: {results[engine][0]:.2f} CPU s, means {means}")
            print(
                f"  {ratio[0]:.1f} times the closed form's CPU time, {ratio[1]:.1f} times its wall time",
                flush=True,
            )


def bootstrap() -> None:
    """The MMD bootstrap against 1000 Adam steps a draw on 200 fresh simulations a step, on the same rows.

    The recipe is that of Dellaporta et al. (2022), with their 211 rows and bandwidth. It is compiled, in single
    precision, and is given the truth as its start. Both keep to one basin.
    """
    import optax

    (model, y), draws, bandwidth = g_and_k_case(np.random.default_rng(0), 211), 256, 0.15
    truth, optimiser, rows = np.array(list(G_AND_K.values())), optax.adam(0.1), jnp.asarray(y)

    def discrepancy(theta: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
        x = g_and_k(jax.random.normal(key, (200,)), *theta[:3], jnp.exp(theta[3]))
        within, across = (
            jnp.exp(-((x[:, None] - z) ** 2) / (2 * bandwidth**2)).sum(axis=0) for z in (x, rows)
        )
        return (within.sum() - 200) / (200 * 199) - 2 * weights @ across / 200

    @jax.jit
    def recipe(weights: jax.Array, key: jax.Array) -> jax.Array:
        def step(carry: tuple, key: jax.Array) -> tuple:
            value, slope = jax.value_and_grad(discrepancy)(carry[0], weights, key)
            change, state = optimiser.update(slope, carry[1])
            return (carry[0] + change, state), (value, carry[0])

        start = jnp.asarray([*truth[:3], np.log(truth[3])])
        values, path = jax.lax.scan(step, (start, optimiser.init(start)), jax.random.split(key, 1000))[1]
        best = path[jnp.nanargmin(values)]
        return best.at[3].set(jnp.exp(best[3]))

    weights = np.random.default_rng(0).dirichlet(np.ones(len(y)), 16)
    recipe(weights[0], jax.random.key(0)).block_until_ready()
    theirs, slow = timed(
        lambda: np.array([recipe(each, jax.random.key(at)) for at, each in enumerate(weights)])
    )

    def accuracy(found: np.ndarray) -> str:
        error = np.median(np.sqrt(np.mean((found / truth - 1) ** 2, axis=1)))
        return f"medians {np.median(found, axis=0).round(2)}, a draw's median relative error {error:.2f}"

    print(f"Adam: {1e3 * slow[0] / len(weights):.0f} CPU ms a draw; {accuracy(theirs)}")
    for normalised in (True, *[False] * (len(sys.argv) > 2)):
        fit = partial(
            pb.fit, model, y, pb.Bootstrap(losses.MMD(bandwidth, normalised=normalised), restarts=0), seed=0
        )
        fit(draws=8)
        posterior, fast = timed(fit, draws=draws)
        ratio, found = slow / len(weights) / (fast / draws), np.column_stack(list(posterior.draws.values()))
        print(f"{posterior.info['loss']}: {1e3 * fast[0] / draws:.1f} CPU ms a draw; {accuracy(found)}")
        print(f"  {ratio[0]:.1f} times less CPU time, {ratio[1]:.1f} times less wall time", flush=True)
        print(posterior.info["simulation"], *posterior.info["warnings"], sep="\n")


def memory() -> None:
    y = np.random.default_rng(0).normal(size=20_000)
    posterior, seconds = timed(pb.fit, natural_normal(), y, pb.Gibbs(losses.Stein()), seed=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"Stein on 20,000 rows: {peak:.2f} GB at most, {seconds[0]:.0f} CPU s\n{posterior.summary().round(3)}"
    )


def timed(function, *args, **options) -> tuple:  # noqa: ANN001, ANN002, ANN003
    """The result, and its CPU and wall seconds."""
    began = np.array([time.process_time(), time.perf_counter()])
    result = function(*args, **options)
    return result, np.array([time.process_time(), time.perf_counter()]) - began


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.FitWarning)
    commands = {each.__name__.replace("_", "-"): each for each in (recovery, closed_form, bootstrap, memory)}
    if sys.argv[1:2] == ["coverage"]:
        coverage(*sys.argv[2:])
    elif sys.argv[1:2] and sys.argv[1] in commands:
        commands[sys.argv[1]]()
    else:
        sys.exit(__doc__)
