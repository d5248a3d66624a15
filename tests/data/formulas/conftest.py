import numpy as np
import pandas as pd
import pytest

from postbayes._data.formulas import FittedFormula, Formula


@pytest.fixture(scope="session")
def learn():
    return lambda text, table, **options: FittedFormula.learn(Formula(text), pd.DataFrame(table), **options)


@pytest.fixture(scope="session")
def plots():
    """Every combination of the factors a, b, c and k occurs, and the index is not 0, 1, 2, ..."""
    rng = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product([list("pqr"), list("uv"), list("mn"), [4, 10, 6]], names=list("abck"))
    table = pd.concat([cells.to_frame(index=False)] * 2).sample(frac=1, random_state=0)
    n = len(table)
    table = table.assign(y=rng.normal(size=n), x=rng.uniform(1, 3, n), z=rng.normal(size=n))
    return table.assign(wet=rng.random(n) < 0.5).set_axis(range(100, 100 + n))
