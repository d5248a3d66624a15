"""The posterior of a regression with group terms.

`sampling` draws the ordinary one, with the effects integrated out where that can be done. `calibration` then gives it
the spread that the groups show. Before either, `smoothness` chooses that of any smooths.

Where it cannot, `sweeps` draws the effects too. From a `start`, it makes the `moves` on the `joint` density, along the
`ridges` and in the coordinates of `whitening`.
"""
