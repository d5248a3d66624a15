"""Fits that several storage tests share."""

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit

import postbayes as pb


@pytest.fixture(scope="session")
def table():
    rows = line(60).assign(unused=np.arange(60) * 1.5)
    rows.loc[7, "y"] += 30
    return rows.set_axis(pd.Index([f"r{i}" for i in range(60)], name="id"))


@pytest.fixture(scope="session")
def robust(table):
    return quiet_fit("y ~ x", table, pb.Robust(), draws=400)


@pytest.fixture(scope="session")
def bayes(table):
    return quiet_fit("y ~ x", table.assign(y=line(60)["y"].to_numpy()), draws=2000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"
