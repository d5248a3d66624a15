"""Belief updates: each maps a problem to a posterior, as a short composition of the parts below."""
