"""Fits that several tests of results share."""

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit

import postbayes as pb


@pytest.fixture(scope="session")
def table():
    rows = line(60).assign(unused=np.arange(60) * 1.5)
    rows.loc[7, "y"] += 30
    return rows.set_axis(pd.Index([f"Person{i:02}" for i in range(60)], name="id"))


@pytest.fixture(scope="session")
def robust(table):
    return quiet_fit("y ~ x", table, pb.Robust(), draws=400)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"
