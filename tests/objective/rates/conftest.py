import numpy as np
import pandas as pd
import pytest

import postbayes as pb


@pytest.fixture(scope="session")
def boston():
    return pb.datasets.load("boston")


@pytest.fixture(scope="session")
def standard_boston(boston):
    """log(medv) and four predictors, each centred and divided by its sd."""
    table = pd.DataFrame({"y": np.log(boston["medv"]), **boston[["nox", "rm", "lstat", "crim"]]})
    return (table - table.mean()) / table.std(ddof=0)
