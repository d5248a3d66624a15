"""PyMC models. Importing this package imports PyMC, so it is imported only when one is met."""

from postbayes._models.pymc_model.binding import bind, predictor
from postbayes._models.pymc_model.graphs import data_values

__all__ = ["bind", "data_values", "predictor"]
