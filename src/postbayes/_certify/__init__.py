"""PAC-Bayes certificates: a predictor, with a bound on its risk that holds with a stated probability."""

from postbayes._certify.certificate import Certificate, certify

__all__ = ["Certificate", "certify"]
