"""Generalised linear models with group effects, from a formula."""
