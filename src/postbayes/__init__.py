"""Post-Bayesian inference: robust, calibrated posteriors for the models you already have."""

from postbayes._errors import DataError, Error, FitError, FitWarning, ModelError

__all__ = ["DataError", "Error", "FitError", "FitWarning", "ModelError"]
