"""A model that can only be simulated."""
