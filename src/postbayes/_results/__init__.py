"""The one result of every update: its summary, its predictions and its storage."""
