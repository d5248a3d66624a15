"""A fit with given draws, for tests whose answer does not depend on a sampler and so need not compile one."""

import numpy as np

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._objective.task import prepare
from postbayes._updates.base import Fitted


def unsampled_fit(model, data, **side):
    """The model under the log loss, with 2,000 draws scattered about its start. Call it under `float64`."""
    task = prepare(bind(model, Rows.of(data, **side), Record()), pb.losses.Log(), Run.quiet(1))
    start = task.pilot.start
    theta = start + 0.3 * np.random.default_rng(0).normal(size=(2000, start.size))
    return Fitted(task, task.objective, theta, start)
