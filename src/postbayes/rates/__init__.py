"""Rules that choose the learning rate from the data."""

from postbayes.rates._sandwich import Sandwich

__all__ = ["Sandwich"]
