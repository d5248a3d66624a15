"""Martingale posteriors: simulate the unseen rows from a predictive rule, and look at the distribution reached.

`update` hands the problem to a rule. `rules` has the rules' base class, which also runs a rule of the user's, and
`urn`, `parametric`, `copula` and `quantile` each hold a built-in one. All of them read the observed rows and number
the future ones through `rows`, and answer the user's questions through `distributions`.
"""
