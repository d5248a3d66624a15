"""Recognise the Gibbs posteriors that need nothing of the rows but sums over them."""

from typing import NamedTuple

from postbayes._objective.rates.base import Rate
from postbayes._objective.rates.default import Default
from postbayes._objective.rates.sandwich import Sandwich
from postbayes._updates.base import Update
from postbayes._updates.gibbs import Bayes, Gibbs, Power, Robust
from postbayes.losses._base import Loss
from postbayes.losses._density import Beta, Log


class Recipe(NamedTuple):
    """An update, as a loss and a rate."""

    loss: Loss
    rate: float | Rate

    @classmethod
    def of(cls, update: Update) -> "Recipe | None":
        """None unless it is a Gibbs posterior of a sum over rows, at a fixed rate or by the sandwich."""
        if type(update) not in (Bayes, Power, Gibbs, Robust):
            return None
        loss = getattr(update, "loss", Beta(0.25) if isinstance(update, Robust) else Log())
        rate = 1.0 if isinstance(update, Bayes) else getattr(update, "rate", None) or Default()
        if not loss._sums_over_blocks or loss._power_rule:
            return None
        return cls(loss, rate) if type(rate) in (float, Default, Sandwich) else None
