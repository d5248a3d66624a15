"""Predictive rules for `Martingale`: how to guess the next row, and how to learn from it."""

from postbayes._updates.martingale.copula import Copula
from postbayes._updates.martingale.parametric import Parametric
from postbayes._updates.martingale.quantile import Quantile
from postbayes._updates.martingale.rules import Predictive
from postbayes._updates.martingale.urn import Urn

__all__ = ["Copula", "Parametric", "Predictive", "Quantile", "Urn"]
