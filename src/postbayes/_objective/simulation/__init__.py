"""Losses that are estimated by simulation. `smoothing` is the way in; it and `emulator` both use `runs`."""
