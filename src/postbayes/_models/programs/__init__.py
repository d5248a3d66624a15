"""Models that the user writes as a probabilistic program, with named sites in place of a formula.

`numpyro_model` and `pymc_model` each describe theirs as a `program.Program`, and `program` makes that a problem.
The two PyMC modules import PyMC, so `kinds.PyMCModel` imports them only when it meets such a model.
"""
