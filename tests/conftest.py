"""Nearly all of the tests' time goes into compiling, so most of this file is there to cut that."""

import gc
import os

import jax
import numpy as np
import pytest

from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import TraceCache, compiled, float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._objective.objective import Objective

OPTIMISED = ("test_pairs", "particles/", "large_tables/", "streams/", "test_network")
"""These tests run optimised code, as users do. In the rest, optimising takes longer than it saves.

A single test departs from its file by the fixture `optimised` or `unoptimised`.
"""

# Each flag saves a quarter of the compiling: the first in JAX 0.12, and the second, which leaves each program in one
# piece, in JAX 0.10. `XLA_FLAGS= make test` sets neither, as users do.
FLAGS = (
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter",
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Importing PyMC writes files that two workers would race for, so do it once before they start."""
    import pymc  # noqa: F401


def pytest_collection_finish():
    """The imports and the traces hold millions of objects, which are slow to search for garbage."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def set_optimised(is_optimised):
    """Set XLA's level of optimisation, also for the processes that a test starts."""
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_optimised)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Set the level of the test's file, before any fixture fits anything."""
    file = item.nodeid.partition("::")[0]
    set_optimised(any(part in file for part in OPTIMISED))


@pytest.fixture
def optimised():
    """Compile as users do, for a test that takes longer to run than to compile."""
    set_optimised(True)


@pytest.fixture
def unoptimised():
    """Compile quickly, for a test that runs a program of its own on a few rows."""
    set_optimised(False)


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory, worker_id):
    """The workers share what they compile: for one run, or between runs if POSTBAYES_TEST_CACHE names a folder."""
    own = tmp_path_factory.getbasetemp()
    for_this_run = (own if worker_id == "master" else own.parent) / "jax"
    jax.config.update("jax_compilation_cache_dir", os.environ.get("POSTBAYES_TEST_CACHE", str(for_this_run)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)


@pytest.fixture(scope="session", autouse=True)
def programs_by_level():
    """Each level of optimisation keeps its own programs, so that no last digit depends on which tests ran before."""
    get = TraceCache.get

    def get_at_level(self, structure, *rest):
        return get(self, (os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"], structure), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TraceCache, "get", get_at_level)
        patch.setattr(
            "postbayes._engines.runtime.compiling._CACHE_SIZE", 256
        )  # Far more models than a user fits.
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry each time that XLA compiles something."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name", event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def totals():
    """Gives the total loss at unconstrained values of a model's one parameter, for far less compiling than a fit."""

    def at(loss, model, data, points):
        with float64():
            problem = bind(model, Rows(data), Record())
            objective, total = Objective.of(problem, loss._bind(problem, tuple)), compiled(Objective.total)
            return np.array([total(objective, np.array([each])) for each in points])

    return at
