"""Generalised variational inference over Gaussians. Start reading at `update`."""
