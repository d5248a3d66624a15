"""The checks and the leave-out scores of a regression with group terms. All of them read the draws in `fit`.

- `judging` gathers the findings, and chooses the advice.
- `misfit` has the findings on outliers, noise and widths, and `terms` those on what the formula lacks.
- `score_tests` has the tests behind them, and `score_statistics` their statistics and tail areas.
- `leave_out` predicts rows and whole groups from the others, by the importance weights of `left_out_terms`.
"""
