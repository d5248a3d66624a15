"""Predictive rules for `Martingale`: how to guess the next row, and how to learn from it."""

from postbayes.predictives._base import Predictive
from postbayes.predictives._rules import Copula, Parametric, Quantile, Urn

__all__ = ["Copula", "Parametric", "Predictive", "Quantile", "Urn"]
