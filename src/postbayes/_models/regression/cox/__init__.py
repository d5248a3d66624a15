"""Cox's proportional hazards model, whose baseline hazard is left free.

`design` suits a formula's columns to it, and `rows` reads them from a bound problem. `risk_sets` sorts the rows once and sums over those at risk at each event. The loss is in `losses.PartialLikelihood`,
and `partial` has its derivatives and residuals in NumPy, for rough fits and checks. `screening` finds gross errors for
`Robust()`, and `baseline` estimates the cumulative hazard behind survival curves.
"""
