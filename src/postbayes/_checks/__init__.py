"""Which of the three assumptions of Bayes' rule fails for a fit, and what to do about it."""

from postbayes._checks.result import Check
from postbayes._checks.verb import check

__all__ = ["Check", "check"]
