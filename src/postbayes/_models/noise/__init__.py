"""The noise of a new row as the fitted rows show it, for when the family's own is wrong."""
