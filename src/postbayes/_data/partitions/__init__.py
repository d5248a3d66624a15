"""Tables that are never in memory together: a large file's batches, and Dask DataFrames.

`parts` keeps partitions where they lie and sends functions to them. `rows` reads a table into such partitions, and
`pooling` lets a formula learn from all of them. `_models.regression.partitions` binds the result.
"""
