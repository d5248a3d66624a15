"""Predictive rules for `Martingale`: how to guess the next row, and how to learn from it."""

from postbayes._updates.martingale.predictive import Predictive
from postbayes._updates.martingale.rules import Copula, Parametric, Quantile, Urn

__all__ = ["Copula", "Parametric", "Predictive", "Quantile", "Urn"]
