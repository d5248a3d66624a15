"""PAC-Bayes certificates: a predictor, with a bound on its risk that holds with a stated probability."""

from postbayes._certify.result import Certificate
from postbayes._certify.verb import certify

__all__ = ["Certificate", "certify"]
