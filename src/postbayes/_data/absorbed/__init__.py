"""The algebra of fixed effects, done on the rows' level codes and never on a matrix of dummies.

`links` finds how the factors' levels are connected, `demeaning` fits effects by weighted least squares, and
`leverage` says how much of the noise those effects take up.
"""
