"""The user's data: tables from files and frames, and the formulas that turn them into matrices."""
