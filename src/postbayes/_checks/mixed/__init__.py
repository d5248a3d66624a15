"""The checks and the leave-out scores of a regression with group terms.

`fit` holds the draws that they all read. `judging` turns the `score_tests` and the sandwich of the groups into findings
and advice, and `leave_out` predicts rows and whole groups from the others.
"""
