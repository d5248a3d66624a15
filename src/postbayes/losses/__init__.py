"""Losses for Gibbs posteriors. Most give one value a row, and the posterior uses their sum."""

from postbayes.losses._base import Loss
from postbayes.losses._custom import Custom
from postbayes.losses._density import Beta, Gamma, Log
from postbayes.losses._distances import MMD, Energy
from postbayes.losses._divergences import Alpha, Hellinger, TotalVariation
from postbayes.losses._partial import PartialLikelihood
from postbayes.losses._residual import Hinge, Huber, Quantile, Squared
from postbayes.losses._score_based import DiscreteFisher, ScoreMatching, Stein

__all__ = [
    "MMD",
    "Alpha",
    "Beta",
    "Custom",
    "DiscreteFisher",
    "Energy",
    "Gamma",
    "Hellinger",
    "Hinge",
    "Huber",
    "Log",
    "Loss",
    "PartialLikelihood",
    "Quantile",
    "ScoreMatching",
    "Squared",
    "Stein",
    "TotalVariation",
]
