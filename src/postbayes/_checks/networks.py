"""A1 for a network, which cannot be refitted by ordinary Bayes."""

from postbayes._checks.model import Judgement, _skipped
from postbayes._updates.base import Fitted


def examine(fitted: Fitted) -> Judgement:
    """Judge the fit that was made."""
    return _skipped("a network has no ordinary fit to judge it by")
