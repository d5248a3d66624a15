"""How `Robust()` reads a table: which rows are gross errors, and whether the rest have the family's shape."""
