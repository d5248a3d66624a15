"""Posteriors by reweighting the rows: each draw minimises a loss under random weights, or refits a resample.

- `update`: `Bootstrap`, and its route for a model (Lyddon, Holmes and Walker 2019).
- `bare`: its route for data with no model (Rubin 1981).
- `mixed`: its route for a regression with group terms.
- `dirichlet`: the weights, with any pseudo-rows of a prior (Fong, Lyddon and Holmes 2019), and the loop over draws.
- `solvers`, `weighted_objective`: how a model's loss is minimised under each draw's weights.
- `widening`, `model_errors`, `bare_errors`, `mixed_errors`: the corrections for small samples and for designs.
- `bagged`: `Bagged`, or BayesBag (Huggins and Miller 2019). `group_bags` has its bags of whole groups.
"""
