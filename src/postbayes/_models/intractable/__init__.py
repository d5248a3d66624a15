"""Models with no likelihood to evaluate: `simulator` and `unnormalised`, whose shared part is `base`."""
