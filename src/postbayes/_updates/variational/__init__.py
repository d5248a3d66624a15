"""The steps of an optimisation-centric posterior: the rate, the guide, the search and its checks."""
