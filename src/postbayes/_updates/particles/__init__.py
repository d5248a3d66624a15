"""Posteriors held as particles: gradient flows, and ensembles of minimisers. Start reading at `update`."""
