"""Rules that choose the learning rate from the data."""

from postbayes.rates._base import Rate
from postbayes.rates._coarsened import Coarsened
from postbayes.rates._coverage import Coverage
from postbayes.rates._holmes_walker import HolmesWalker
from postbayes.rates._information import Information
from postbayes.rates._leave_one_out import LeaveOneOut
from postbayes.rates._safe_bayes import SafeBayes
from postbayes.rates._sandwich import Sandwich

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
