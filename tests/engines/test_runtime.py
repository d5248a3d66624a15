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
from postbayes._engines.runtime.freezing import freeze

call = compiled(lambda frozen, x: frozen(x))


def beyond_float32():
    """Three numbers that single precision rounds to the same one."""
    return 1e8 + np.array([1.0, 2.0, 3.0])


@pytest.mark.quick
def test_the_counter_of_compilations_counts(compilations):
    compiled(lambda x: x + 1)(np.zeros(3))
    assert len(compilations) == 1


def test_a_refit_with_new_values_names_or_rates_compiles_nothing(compilations):
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x, 1), obs=y)

    def fit_all(seed, rate, name):
        table = line(seed=seed).rename(columns={"x": name})
        quiet_fit(f"y ~ {name}", table, pb.Power(rate))
        quiet_fit(f"y ~ {name}", table, pb.Robust())
        quiet_fit(f"y ~ {name}", table, pb.Gibbs(losses.Beta(rate / 2), rate))
        quiet_fit(model, line(seed=seed), pb.Power(rate))

    fit_all(0, 0.5, "x")
    compilations.clear()
    fit_all(1, 0.8, "dose")
    assert not compilations


def in_a_loop(function):
    """The same function as the body of a scan, whose trace JAX keeps as long as the body lives."""

    def body(_, x):
        return None, function(x)

    return lambda x: jax.lax.scan(body, None, jnp.stack([x]))[1][0]


@pytest.mark.quick
@pytest.mark.parametrize(
    "wrap", [lambda function: function, jax.jit, in_a_loop], ids=["plain", "jit", "scan"]
)
@pytest.mark.parametrize("user_goes_first", [False, True])
def test_float32_code_on_the_same_arrays_works_before_and_after(user_goes_first, wrap):
    offsets, index = beyond_float32(), np.array([2, 1, 0])
    helper = wrap(lambda x: x + jnp.asarray(offsets) * 0.5 + x * 0 * offsets + 0.5 * offsets + index * x)
    users = jax.jit(lambda x: helper(x) - offsets)
    before = users(1.0) if user_goes_first else None

    frozen = freeze(helper, np.float64(0))

    assert call(frozen, 0.25).tolist() == (offsets + 0.25 + 0.25 * index).tolist()
    for after in (users(1.0), jax.jit(lambda x: helper(x) * 2 - offsets)(1.0)):
        assert after.dtype == np.float32
    if user_goes_first:
        np.testing.assert_array_equal(users(1.0), before)


def test_a_derivative_rule_that_is_traced_later_sees_the_array_in_float64():
    offsets = beyond_float32()

    @jax.custom_jvp
    def scale(x):
        return x * offsets

    scale.defjvps(lambda tangent, _, x: tangent * offsets)
    users = jax.jit(scale)
    users(1.0)
    derivative = compiled(lambda frozen, x: jax.jacfwd(frozen)(x))
    assert derivative(freeze(scale, np.float64(0)), 1.0).tolist() == offsets.tolist()


def test_a_fit_is_exact_on_shared_arrays_and_the_users_code_is_not_compiled_again(compilations):
    offsets = beyond_float32()
    y = offsets + 0.5
    helper = jax.jit(lambda mu: mu + offsets)

    def model(y):
        numpyro.sample("y", dist.Normal(helper(numpyro.sample("mu", dist.Normal())), 0.01), obs=y)

    users = [helper, jax.jit(lambda mu: helper(mu) - y), jax.jit(lambda mu: mu * 2)]
    before = [function(1.0) for function in users]

    posterior = pb.fit(model, {"y": y}, seed=0)

    assert posterior.draws["mu"].mean() == pytest.approx(0.5, abs=0.001)
    assert not jax.config.jax_enable_x64
    compilations.clear()
    np.testing.assert_equal([function(1.0).tolist() for function in users], [old.tolist() for old in before])
    assert not compilations
    assert jax.jit(lambda mu: helper(mu) * 2 - y)(1.0).dtype == np.float32


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_an_array_that_is_edited_or_replaced_changes_the_next_trace_and_not_the_last(wrap):
    offsets = np.zeros(3)
    helper = wrap(lambda x: x + offsets)
    first = freeze(helper, np.float64(0))
    offsets += 1
    second = freeze(helper, np.float64(0))
    offsets = np.full(3, 2.0)
    third = freeze(helper, np.float64(0))
    assert [call(frozen, 0.0)[0] for frozen in (first, second, third)] == [0, 1, 2]
    assert freeze(helper, np.float64(0)).trace == third.trace


def in_a_branch(function):
    return lambda x: jax.lax.cond(x < 1, function, function, x)


def in_a_counted_loop(function):
    def body(_, x):
        return function(x)

    return lambda x: jax.lax.fori_loop(0, 1, body, x)


@pytest.mark.parametrize("wrap", [jax.jit, in_a_loop, in_a_counted_loop, in_a_branch, jax.checkpoint])
@pytest.mark.parametrize("make", [float, np.array, jnp.array], ids=["number", "NumPy", "JAX"])
def test_a_global_that_is_replaced_reaches_code_whose_trace_jax_remembers(wrap, make):
    offset = make(0.0)
    helper = wrap(lambda x: x + offset)
    first = freeze(helper, np.float64(0))
    offset = make(5.0)
    second = freeze(helper, np.float64(0))
    assert [call(frozen, 0.0) for frozen in (first, second)] == [0, 5]


def test_a_gradient_at_an_array_that_float32_code_has_traced_is_taken_in_float64():
    offsets = beyond_float32()
    users = jax.jit(lambda x: x + offsets)
    users(1.0)
    frozen = freeze(lambda x: x + jax.grad(lambda point: point @ point / 2)(offsets), np.float64(0))
    assert call(frozen, 0.0).tolist() == offsets.tolist()


def test_a_fit_restores_the_blas_threads_and_leaves_the_table_alone():
    table, before = line(), threadpool_info()
    pb.fit("y ~ x", table, seed=0)
    assert threadpool_info()[: len(before)] == before
    assert table.equals(line())


@pytest.mark.slow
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
    again = pb.fit("y ~ x", line(), seed=posterior.info["seed"])
    np.testing.assert_array_equal(again.draws["x"], posterior.draws["x"])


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
    threading.Timer(0.25, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            pb.fit("y ~ x", line(), seed=0, engine="nuts", draws=10**9)
    finally:
        signal.signal(signal.SIGINT, previous)
