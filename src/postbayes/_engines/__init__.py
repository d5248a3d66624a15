"""Optimisers and samplers. They see a log density on a flat vector, and never a model."""
