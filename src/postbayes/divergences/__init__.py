"""Divergences from a posterior to its prior, for `Variational`."""

from postbayes.divergences._base import Divergence
from postbayes.divergences._builtin import KL, MMD, Alpha, Beta, Gamma, Renyi, ReverseKL, Wasserstein

__all__ = ["KL", "MMD", "Alpha", "Beta", "Divergence", "Gamma", "Renyi", "ReverseKL", "Wasserstein"]
