"""Regressions with group terms, with their effects integrated out.

`model` has the rows and the factors in NumPy, and `coordinates` the parameters that remain and their prior. `marginal`
says what an integral offers. It is taken exactly by `elimination`, by `quadrature`, or by `laplace`'s approximation.
"""
