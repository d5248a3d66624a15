import gc

import jax
import pytest


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Importing PyMC writes files that two workers would race for, so do it once before they start."""
    import pymc  # noqa: F401


def pytest_collection_finish():
    """The imports and the traces hold millions of objects, which are slow to search for garbage."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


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
