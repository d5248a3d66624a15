"""Tables with groups, and their models in NumPy."""

import numpy as np
import pandas as pd

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._models.mixed.model import Mixed


def grouped(groups=20, rows=10, sd=1.0, seed=0):
    """y = 1 + x / 2 + w / 4 + an effect + standard Normal noise, where w is the same throughout a group."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(groups), rows)
    x, w = rng.normal(size=g.size), rng.normal(size=groups)[g]
    y = 1 + x / 2 + w / 4 + sd * rng.normal(size=groups)[g] + rng.normal(size=g.size)
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g})


def mixed(formula, table, **options):
    """The `Mixed` of a formula."""
    with float64():
        return Mixed.of(bind(pb.Regression(formula, **options), Rows(table), Record()))
