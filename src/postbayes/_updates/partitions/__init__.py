"""Fit a regression to a large table by passes over its partitions.

A table in memory, a file's batches and a Dask DataFrame all become `Parts` of `Block`s. Losses, gradients,
curvature and the sandwich's terms are summed where those lie, behind an `Objective` that the usual engines take.
"""

from postbayes._updates.partitions.fitting import Apart, fit_apart, shortcut

__all__ = ["Apart", "fit_apart", "shortcut"]
