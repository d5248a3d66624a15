import numpy as np
import pandas as pd
import pytest

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._models.kinds import bind
from postbayes._objective.task import prepare


@pytest.fixture(scope="session")
def rate_of():
    """Gives the rate that a rule chooses, without compiling a sampler for the posterior."""

    def calibrate(model, data, loss, rule, **side_columns):
        run = Run.quiet(4000)
        with float64():
            problem = bind(model, Rows.of(data, **side_columns), run.record)
            return rule._calibrate(prepare(problem, loss, run)).rate

    return calibrate


@pytest.fixture(scope="session")
def boston():
    return pb.datasets.load("boston")


@pytest.fixture(scope="session")
def standard_boston(boston):
    """log(medv) and four predictors, each centred and divided by its sd."""
    table = pd.DataFrame({"y": np.log(boston["medv"]), **boston[["nox", "rm", "lstat", "crim"]]})
    return (table - table.mean()) / table.std(ddof=0)
