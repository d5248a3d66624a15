"""Plots and the HTML report.

`plots` chooses a plot, `fits`, `effects` and `predictives` draw a fit, `groups` its group effects, and `series`
a stream. They all describe their plots as `panels`, which only `figures` hands to matplotlib. `page` writes the
report, and `repeat` the code at its end.
"""
