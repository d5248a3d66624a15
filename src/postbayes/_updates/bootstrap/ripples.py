"""A loss at fixed simulations has fine ripples, which its Hessian mistakes for the shape of the whole basin."""

from dataclasses import replace

import numpy as np

from postbayes._updates.bootstrap.surface import Surface


def whitened_by_secants(surface: Surface) -> Surface:
    """The same surface, whitened by its curvature over one unit either way.

    A draw's first step is then as long as it should be, and does not end in a ripple beside the centre.
    """
    size = surface.centre.size
    arms = np.vstack([np.eye(size), -np.eye(size)])
    slopes = surface.evaluate(surface.typical(2 * size), np.arange(2 * size), arms)[1]
    secants = (slopes[size:] - slopes[:size]) / 2
    if not np.isfinite(secants).all():
        return surface
    values, vectors = np.linalg.eigh((secants + secants.T) / 2)
    return replace(surface, root=surface.root @ (vectors / np.sqrt(values.clip(1 / 4, 4))) @ vectors.T)
