"""Martingale posteriors: simulate the unseen rows from a predictive rule, and look at the distribution reached.

`future` says which rows are simulated, `rows` reads the data, and `laws` holds a batch of drawn distributions.
`answers` turns those into what users ask for. The other modules each carry out one rule.
"""
