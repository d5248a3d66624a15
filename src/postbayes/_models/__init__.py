"""Bind any kind of model to its data, giving one `Problem`."""
