import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def wave():
    """Makes rows of height × sin x, with noise of sd 0.3."""

    def make(rows=100, seed=0, height=1.0):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 10, rows)
        return pd.DataFrame({"x": x, "y": height * np.sin(x) + 0.3 * rng.normal(size=rows)})

    return make


@pytest.fixture(scope="session")
def grid():
    return pd.DataFrame({"x": np.linspace(0, 10, 41)})
