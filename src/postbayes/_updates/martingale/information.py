"""The Fisher information of a row's distribution, in closed form.

Each family gives a few features of its parameters. The squared change in them, summed, is the information in
that direction. So the information about any model's parameters is J'J, with J the features' Jacobian.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from postbayes._errors import ModelError, listing
from postbayes._models.compiled import Site
from postbayes._models.distributions import unwrap
from postbayes._models.distributions.properties import (
    classes_with_fisher_information,
    closed_forms,
    innermost,
)


def features(site: Site) -> list[Array]:
    """The features of every row, each shaped (rows, any)."""
    inner = _family(site)
    formula = closed_forms(inner).fisher_features
    assert formula is not None
    return [
        jnp.broadcast_to(feature, (*site.y.shape, feature.shape[-1])).reshape(math.prod(site.shape), -1)
        for feature in formula(inner)
    ]


def one_row(site: Site, row: Array) -> dist.Distribution:
    """The distribution of the coordinates of one row."""
    inner = _family(site)

    def pick(name: str, constraint: Any) -> Array:
        value = jnp.asarray(getattr(inner, name))
        own = value.shape[value.ndim - constraint.event_dim :]
        return jnp.broadcast_to(value, site.y.shape + own).reshape(math.prod(site.shape), -1, *own)[row]

    return type(inner)(
        **{name: pick(name, each) for name, each in inner.arg_constraints.items()}, validate_args=False
    )


def effort(site: Site) -> int:
    """How many Normal rows' work a row's information takes."""
    return closed_forms(_family(site)).fisher_effort


def _family(site: Site) -> Any:
    whole = site.distribution
    while type(whole) in (dist.ExpandedDistribution, dist.MaskedDistribution):
        whole = whole.base_dist  # pyright: ignore[reportAttributeAccessIssue]
    # A mask on whole rows is in their frequencies. One within a row is refused with the unknown families.
    inner = unwrap(whole.base_dist) if type(whole) is dist.Independent else whole  # pyright: ignore
    if closed_forms(inner).fisher_features is None:
        known = dict.fromkeys(
            each.__name__.removesuffix("Logits").removesuffix("Probs")
            for each in classes_with_fisher_information()
        )
        raise ModelError(
            f"Parametric() needs the Fisher information, which it has for {listing(known, 20)}, but not for this "
            f"{type(innermost(whole)).__name__}. Use predictives.Urn()."
        )
    return inner
