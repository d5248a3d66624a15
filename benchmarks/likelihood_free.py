"""Accuracy, speed and memory of the posteriors that need no likelihood.

    python benchmarks/likelihood_free.py coverage [data sets, by default 200] [cases ...]
    python benchmarks/likelihood_free.py recovery | closed-form | bootstrap | memory

Data sets of one case have one shape, so only the first fit compiles anything.
"""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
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
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import float64
from postbayes._objective.values import named_values
from postbayes._updates.bootstrap.dirichlet import Weighting
from postbayes._updates.bootstrap.solvers import solver_for

G_AND_K = {"a": 3.0, "b": 1.0, "g": 1.0, "k": 0.5}
BANDWIDTH = 0.15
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
    """Whole fits of 2,000 rows after compilation, by the closed form and by each sampler."""
    y = np.random.default_rng(0).normal(size=2000)
    print("| Loss | Sampler | Closed form, s | Sampler, s | Times faster | In CPU time | Target of 20 |")
    print("|---" * 7 + "|")
    for loss, engines in [
        (losses.Stein(), ["independence"]),
        (losses.ScoreMatching(), ["independence", "nuts"]),
    ]:
        fit = partial(pb.fit, natural_normal(), y, pb.Gibbs(loss, 1.0), seed=0)
        exact, fast = min((timed(fit) for _ in range(4)), key=lambda run: run[1][1])
        for engine in engines:
            # A first fit compiles. Sampling Stein takes so long that this one is kept short.
            fit(engine=engine, draws=32 if isinstance(loss, losses.Stein) else 4000)
            sampled, slow = timed(fit, engine=engine)
            ours, theirs = exact.summary(), sampled.summary()
            if (
                exact.info["engine"] != "exact"
                or (abs(ours["mean"] - theirs["mean"]) > 0.15 * ours["sd"]).any()
            ):
                sys.exit(f"The closed form and {engine} disagree:\n{ours}\n{theirs}")
            cpu, wall = slow / fast
            print(
                f"| `{loss!r}` | {engine} | {fast[1]:.2f} | {slow[1]:.2f} | {wall:.0f} | {cpu:.0f} | "
                f"{verdict(wall >= 20)} |",
                flush=True,
            )


def adam_recipe(y: np.ndarray, start: np.ndarray) -> Callable[[np.ndarray, int], np.ndarray]:
    """One draw as Dellaporta et al. (2022) make it, but compiled, and in single precision.

    It takes 1000 Adam steps, each on 200 fresh simulations, and keeps the point with the lowest noisy loss.
    """
    import optax

    optimiser, rows = optax.adam(0.1), jnp.asarray(y)

    def discrepancy(theta: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
        x = g_and_k(jax.random.normal(key, (200,)), *theta[:3], jnp.exp(theta[3]))
        within, across = (
            jnp.exp(-((x[:, None] - z) ** 2) / (2 * BANDWIDTH**2)).sum(axis=0) for z in (x, rows)
        )
        return (within.sum() - 200) / (200 * 199) - 2 * weights @ across / 200

    @jax.jit
    def draw(weights: jax.Array, seed: int) -> jax.Array:
        def step(carry: tuple, key: jax.Array) -> tuple:
            value, slope = jax.value_and_grad(discrepancy)(carry[0], weights, key)
            change, state = optimiser.update(slope, carry[1])
            return (carry[0] + change, state), (value, carry[0])

        first, keys = (
            jnp.asarray([*start[:3], np.log(start[3])]),
            jax.random.split(jax.random.key(seed), 1000),
        )
        values, path = jax.lax.scan(step, (first, optimiser.init(first)), keys)[1]
        best = path[jnp.nanargmin(values)]
        return best.at[3].set(jnp.exp(best[3]))

    return lambda weights, seed: np.array(draw(weights, seed), dtype=float)


def true_loss(theta: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """n MMD², less its constant, with no simulation: by quadrature over the Normal noise, binned on a fine grid."""
    z, step = np.linspace(-5, 5, 20_001), 0.01
    grid, mass = step * np.arange(-8000, 8001), special.softmax(-(z**2) / 2)
    cells, part = np.divmod((g_and_k(z, *theta, xp=np) - grid[0]) / step, 1)
    inside = (cells >= 0) & (cells < len(grid) - 1)
    cells, part, mass = cells[inside].astype(int), part[inside], mass[inside]
    binned = np.bincount(cells, mass * (1 - part), len(grid)) + np.bincount(cells + 1, mass * part, len(grid))
    smoothed = np.convolve(binned, np.exp(-((step * np.arange(-100, 101) / BANDWIDTH) ** 2) / 2), "same")
    return len(y) * (binned @ smoothed - 2 * weights @ np.interp(y, grid, smoothed))


def bootstrap() -> None:
    """The MMD bootstrap against the published recipe, with its 211 rows, its bandwidth and its 500 draws.

    Both minimise the same loss, from the minimum under equal weights. Our time includes finding that start, and
    Adam is given it. Accuracy is compared under the same weights: by the true loss that is reached, and by the
    distance from the true parameters. Neither may be worse by more than two standard errors.
    """
    (model, y), draws, paired = g_and_k_case(np.random.default_rng(0), 211), 500, 32
    fit = partial(pb.fit, model, y, pb.Bootstrap(losses.MMD(BANDWIDTH), restarts=0), seed=0)
    fit(draws=draws)  # Some code is compiled only for a rare draw.
    posterior, fast = timed(fit, draws=draws)

    task, rng = posterior._result.rows.fitted("The benchmark").task, np.random.default_rng(0)
    task = replace(task, objective=task.objective.replace(with_prior=0.0))
    weights = rng.dirichlet(np.ones(len(y)), paired)
    with float64():
        solver = solver_for(task, Weighting.of(Units.of(np.ones(len(y)))), 0)
        found = solver(np.vstack([np.ones(len(y)), len(y) * weights]), rng)
        start, *ours = np.column_stack(list(named_values(task.problem, found).values()))
    recipe = adam_recipe(y, start)
    recipe(weights[0], 0)
    theirs, slow = timed(lambda: [recipe(each, seed) for seed, each in enumerate(weights)])

    both, times = np.array([theirs, ours]), np.array([slow / paired, fast / draws])
    reached = np.array(
        [[true_loss(each, y, own) for each, own in zip(side, weights, strict=True)] for side in both]
    )
    errors = np.sqrt(np.mean((both / list(G_AND_K.values()) - 1) ** 2, axis=2))
    is_as_good = [
        np.mean(gaps) <= 2 * np.std(gaps, ddof=1) / paired**0.5
        for gaps in (reached[1] - reached[0], errors[1] - errors[0])
    ]
    excess, (cpu, wall) = (reached - reached.min(axis=0)).mean(axis=1), times[0] / times[1]
    print(
        "| g-and-k | ms a draw | CPU ms | Loss above the better of the two | Relative error from the truth |"
    )
    print("|---" * 5 + "|")
    for at, name in enumerate(["1,000 Adam steps", f"`Bootstrap(MMD({BANDWIDTH}), restarts=0)`"]):
        print(
            f"| {name} | {1e3 * times[at, 1]:.1f} | {1e3 * times[at, 0]:.1f} | {excess[at]:.3f} | "
            f"{errors[at].mean():.2f} ± {errors[at].std(ddof=1) / paired**0.5:.2f} |"
        )
    print(
        f"| Target: 10 times faster, and no less accurate | {wall:.1f} times: {verdict(wall >= 10)} | "
        f"{cpu:.1f} times | {verdict(is_as_good[0])} | {verdict(is_as_good[1])} |"
    )


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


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
