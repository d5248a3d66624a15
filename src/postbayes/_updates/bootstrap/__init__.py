"""Posteriors by reweighting the rows: each draw minimises a loss under random weights, or refits a resample."""
