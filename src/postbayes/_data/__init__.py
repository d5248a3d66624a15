"""The user's data: tables from files and frames, their rows and independent units, and formulas."""
