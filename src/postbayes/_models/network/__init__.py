"""Neural networks on a table: the layers, their prior, and the way to and from the user's units."""
