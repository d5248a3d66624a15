import jax
import pytest


@pytest.fixture
def unoptimised(monkeypatch):
    """Compile without optimising, for a test that runs a program of its own on a few rows.

    The other tests here run the main paths, compiled as they are for users.
    """
    before = jax.config.values["jax_disable_most_optimizations"]
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "True")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
