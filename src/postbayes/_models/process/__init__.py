"""Gaussian-process regression, ordinary and robust, in closed form.

The formula gives coordinates (`inputs`), and equal rows are merged (`observations`). A `kernel` and a form,
exact or sparse (`forms`), turn weighted rows into a `curve`. The robust weights come from `recentring`, and
the hyperparameters from `tuning`. All of it is NumPy, in a unit in which the response's spread is 1.
"""
