"""Rules that choose the learning rate from the data."""

from postbayes._objective.rates.base import Rate
from postbayes._objective.rates.coarsened import Coarsened
from postbayes._objective.rates.coverage import Coverage
from postbayes._objective.rates.holmes_walker import HolmesWalker
from postbayes._objective.rates.information import Information
from postbayes._objective.rates.leave_one_out import LeaveOneOut
from postbayes._objective.rates.safe_bayes import SafeBayes
from postbayes._objective.rates.sandwich import Sandwich

__all__ = [
    "Coarsened",
    "Coverage",
    "HolmesWalker",
    "Information",
    "LeaveOneOut",
    "Rate",
    "SafeBayes",
    "Sandwich",
]
