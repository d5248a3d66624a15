"""Gaussian-process regression, ordinary and robust, in closed form.

`model` leads from a table to the posterior: `tuning` fits the hyperparameters, `conditioning` has the algebra,
`checks` judges the fit, and `predictor` answers for new rows. All of it is NumPy, in a unit in which the response's
spread is 1. Saved fits hold `Kernel`, `Curve`, `Input` and `FittedProcess` under the names of their fields, which
therefore must not change.
"""
