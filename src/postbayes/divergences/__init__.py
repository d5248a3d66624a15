"""Divergences from a posterior to its prior, for `Variational`."""

from postbayes.divergences._base import Divergence
from postbayes.divergences._distances import MMD, Wasserstein
from postbayes.divergences._kl import KL, ReverseKL
from postbayes.divergences._powers import Alpha, Beta, Gamma, Renyi

__all__ = ["KL", "MMD", "Alpha", "Beta", "Divergence", "Gamma", "Renyi", "ReverseKL", "Wasserstein"]
