import numpy as np
import pytest

from postbayes._gibbs.objective import Objective
from postbayes._models.binding import bind
from postbayes._models.problem import RowOptions
from postbayes._runtime.compiling import compiled, float64
from postbayes._runtime.record import Record


@pytest.fixture
def totals():
    """Gives the total loss at unconstrained values of a model's one parameter, for far less compiling than a fit."""

    def at(loss, model, data, points):
        with float64():
            problem = bind(model, data, RowOptions(), Record())
            objective, total = Objective.of(problem, loss._bind(problem, tuple)), compiled(Objective.total)
            return np.array([total(objective, np.array([each])) for each in points])

    return at
