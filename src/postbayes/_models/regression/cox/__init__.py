"""Cox's proportional hazards model, whose baseline hazard is left free.

`design` suits a formula's columns to it, and `rows` reads them from a bound problem. `risk_sets` sorts the rows and
sums over those at risk at each event. The loss is `losses.PartialLikelihood`, and `partial` has its derivatives and
residuals in NumPy, for rough fits and checks. `screening` finds gross errors for `Robust()`. `baseline` estimates the
cumulative hazard, from which `forecaster` makes survival curves.
"""
