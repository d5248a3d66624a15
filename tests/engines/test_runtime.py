"""What a fit does to the process around it."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import line, quiet_fit
from threadpoolctl import threadpool_info

import postbayes as pb
from postbayes import losses
from postbayes._engines.runtime.compiling import compiled


def test_the_counter_of_compilations_counts(compilations):
    compiled(lambda x: x + 1)(np.zeros(3))
    assert len(compilations) == 1


def test_a_refit_with_new_values_names_or_rates_compiles_nothing(compilations):
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x, 1), obs=y)

    def fits(seed, rate, name):
        table = line(seed=seed).rename(columns={"x": name})
        quiet_fit(f"y ~ {name}", table, pb.Power(rate))
        quiet_fit(f"y ~ {name}", table, pb.Robust())
        quiet_fit(f"y ~ {name}", table, pb.Gibbs(losses.Beta(rate / 2), rate))
        quiet_fit(model, line(seed=seed), pb.Power(rate))

    fits(0, 0.5, "x")
    compilations.clear()
    fits(1, 0.8, "dose")
    assert not compilations


@pytest.mark.parametrize("jitted_helper", [False, True])
@pytest.mark.parametrize("user_goes_first", [False, True])
def test_float32_code_on_the_same_arrays_works_before_and_after(user_goes_first, jitted_helper):
    offsets, y = np.array([1e8 + 1, 1e8 + 2, 1e8 + 3]), np.array([1e8 + 1.5, 1e8 + 2.5, 1e8 + 3.5])

    def shift(mu):
        return mu + jnp.asarray(offsets) * 0.5 + mu * 0 * offsets + 0.5 * offsets

    helper = jax.jit(shift) if jitted_helper else shift

    def model(y):
        numpyro.sample("y", dist.Normal(helper(numpyro.sample("mu", dist.Normal())), 0.01), obs=y)

    users = jax.jit(lambda mu, y: helper(mu) - y)
    before = users(1.0, y) if user_goes_first else None

    posterior = pb.fit(model, {"y": y}, seed=0)

    assert posterior.draws["mu"].mean() == pytest.approx(0.5, abs=0.001)
    assert not jax.config.jax_enable_x64
    for after in (users(1.0, y), jax.jit(lambda mu: helper(mu) * 2 - y)(1.0)):
        assert after.dtype == np.float32
    if user_goes_first:
        np.testing.assert_array_equal(users(1.0, y), before)


def test_a_fit_restores_the_blas_threads_and_leaves_the_table_alone():
    table, before = line(), threadpool_info()
    pb.fit("y ~ x", table, seed=0)
    assert threadpool_info()[: len(before)] == before
    assert table.equals(line())


def test_importing_changes_no_global_state():
    script = """
import os, warnings, logging, jax, numpyro, pandas, scipy.special, equinox
state = lambda: (dict(os.environ), list(warnings.filters), list(logging.root.handlers), dict(jax.config.values))
before = state()
from postbayes import *
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("engine", ["independence", "nuts"])
def test_the_same_seed_gives_the_same_draws_even_in_threads(engine):
    def draws(seed):
        return pb.fit("y ~ x", line(), seed=seed, engine=engine).draws["x"]

    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(draws, [1, 1, 2])
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_drawn_seed_is_recorded():
    posterior = pb.fit("y ~ x", line())
    np.testing.assert_array_equal(
        pb.fit("y ~ x", line(), seed=posterior.info["seed"]).draws["x"], posterior.draws["x"]
    )


def test_progress_goes_to_standard_error_only_when_wanted(capsys):
    pb.fit("y ~ x", line(), seed=0)
    assert capsys.readouterr() == ("", "")
    pb.fit("y ~ x", line(), seed=0, progress=True)
    shown = capsys.readouterr()
    assert not shown.out
    assert "Finding a start" in shown.err


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_stops_a_fit_that_would_take_hours():
    pb.fit("y ~ x", line(), seed=0, engine="nuts")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            pb.fit("y ~ x", line(), seed=0, engine="nuts", draws=10**9)
    finally:
        signal.signal(signal.SIGINT, previous)
