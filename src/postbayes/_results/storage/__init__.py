"""Saved fits: one netCDF file each, laid out as docs/saved-fits.md describes."""
