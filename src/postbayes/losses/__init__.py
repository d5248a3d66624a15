"""Losses for Gibbs posteriors. Each gives one value a row, and the posterior uses their sum."""

from postbayes.losses._base import Loss
from postbayes.losses._custom import Custom
from postbayes.losses._density import Beta, Gamma, Log
from postbayes.losses._distances import MMD, Energy
from postbayes.losses._residual import Hinge, Huber, Quantile, Squared

__all__ = ["MMD", "Beta", "Custom", "Energy", "Gamma", "Hinge", "Huber", "Log", "Loss", "Quantile", "Squared"]
