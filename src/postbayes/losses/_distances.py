"""Losses that need only draws from the model: the kernel score and the energy score."""

import abc
import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import erf
from numpy.typing import ArrayLike

from postbayes._errors import ModelError
from postbayes._models.distributions import unwrap
from postbayes._models.distributions.cumulative import OrderedCategory
from postbayes._models.distributions.properties import innermost
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._validation import call_text, flag
from postbayes.losses._base import (
    Loss,
    Scale,
    Scales,
    Scorer,
    SiteScale,
    SiteScorer,
    coordinate_axes,
    scales_by_site,
)
from postbayes.losses._simulated import Distance, SimulatedScore, fresh_keys
from postbayes.losses._sites import ObservedSite, checked_scale, fitted_scale, observed_sites, with_fields

BINARY = (dist.BernoulliLogits, dist.BernoulliProbs)
CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs, OrderedCategory)


class DistanceScore(Loss):
    r"""The base of both scores: $\ell = 2\,E\,d(X, y) - E\,d(X, X')$, with $X$ and $X'$ drawn from the model."""

    _scale_name: ClassVar[str]
    _is_sealed = True
    _takes = Capability.LIKELIHOOD | Capability.SIMULATIONS

    def __call__(self, distribution: dist.Distribution, y: Array) -> Array:
        inner: Any = unwrap(distribution)
        if not self._has_closed_form(inner):
            raise ModelError(f"{self!r} has no closed form for {type(inner).__name__}; fit simulates it.")
        if type(inner) not in BINARY + CATEGORICAL:
            return self._gaussian_score(distribution, y)
        # Any two categories are one step mean_distance, which makes both scores multiples of Brier's.
        step = self._distance().of_squared(jnp.asarray(self._scale) ** -2.0)
        probs = jnp.stack([1 - inner.probs, inner.probs], axis=-1) if type(inner) in BINARY else inner.probs
        observed = jnp.sum(probs * (y[..., None] == jnp.arange(probs.shape[-1])), axis=-1)
        return self._distance().score(step * (1 - observed), step * (1 - jnp.sum(probs**2, axis=-1)))

    @property
    def _scale(self) -> Scale:
        value = getattr(self, self._scale_name)
        return 1.0 if value is None else value

    @abc.abstractmethod
    def _distance(self) -> Distance: ...

    @abc.abstractmethod
    def _gaussian_score(self, distribution: dist.Distribution, y: Array) -> Array: ...

    def _has_closed_form(self, distribution: dist.Distribution) -> bool:
        return type(unwrap(distribution)) in (dist.Normal, *BINARY, *CATEGORICAL)

    def _default_mads(self, coordinates: int) -> float:
        """The default scale, in MADs."""
        return 1.0

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        self._check_model(problem)
        sites = observed_sites(problem, self)
        bound = list(map(self._with_scale, sites, scales_by_site(problem, scales)))
        if all(self._has_closed_form(site.examples[0]) for site in sites):
            return SiteScorer(tuple(bound))
        if len(sites) > 1:
            raise ModelError(
                f"{self!r} has no closed form for these rows, and can simulate only one observed site. Join the "
                "sites into one, or use losses.Beta()."
            )
        distance, is_iid = bound[0]._distance(), sites[0].is_iid
        if distance.is_normalised and not is_iid:
            raise ModelError(
                f"{self!r} would be biased by the few simulations that each row has to itself. With predictors and "
                "this family, use losses.MMD() or losses.Gamma()."
            )
        keys = fresh_keys(np.random.default_rng(0), 1, 64)
        return SimulatedScore(distance, keys, is_iid).scorer(keys, len(problem.index))

    def _with_scale(self, site: ObservedSite, residual_scale: SiteScale) -> "DistanceScore":
        def default() -> Scale:
            if type(site.examples[0]) in BINARY + CATEGORICAL:
                return 1.0
            scale = residual_scale()
            return self._default_mads(site.y[0].size) * (site.spreads() if scale is None else scale)

        name = self._scale_name
        value = fitted_scale(self, name, getattr(self, name), default, site.y.shape[1:])
        return with_fields(self, **{name: value})


class MMD(DistanceScore):
    r"""The kernel score, $\ell = 1 + E\,k(X, X') - 2\,E\,k(X, y)$, whose sum is $n\,MMD^2$ plus a constant.

    $X$ and $X'$ are draws from the model, and $k(x, y) = \exp(-|x - y|^2 / 2h^2)$. It lies between 0 and 2, so
    no row can count for much. Gaussian, Bernoulli and categorical rows have a closed form. Any other
    distribution, and a `Simulator`, is simulated.

    Attributes:
        bandwidth: $h$: one number, or one for each coordinate of a row. By default it is the multiple of the
            residuals' MAD that keeps 95% efficiency for a Normal mean: 1.86 in one dimension.
        normalised: Use $\ell = 2 - 2\,E\,k(X, y) / \sqrt{E\,k(X, X')}$, which is to the plain score as `Gamma` is
            to `Beta`. The plain score pushes mass into the model's tails to make up for far outliers, which
            biases any scale or tail parameter. This one does not. Its default bandwidth keeps 85%, which is
            1.06 MADs in one dimension: a narrower kernel sees much more of a distribution's shape.

    References:
        Chérief-Abdellatif and Alquier (2020); Pacchiardi, Khoo and Dutta (2024); Alquier and Gerber (2024).
    """

    bandwidth: Scale | None
    normalised: bool = eqx.field(static=True)
    bounded: ClassVar[bool] = True
    _scale_name: ClassVar[str] = "bandwidth"
    _scores_mixtures = True

    def __init__(self, bandwidth: ArrayLike | None = None, *, normalised: bool = False) -> None:
        self.bandwidth = checked_scale("MMD", "bandwidth", bandwidth)
        self.normalised = flag("MMD", "normalised", normalised)

    def __repr__(self) -> str:
        return call_text(self, normalised=False)

    @property
    def _stretches_tails(self) -> bool:
        return not self.normalised

    def weights(self, distribution: dist.Distribution, y: Array) -> Array:
        if type(unwrap(distribution)) in BINARY + CATEGORICAL:
            return jnp.ones(())
        return jnp.exp(-self._convolve(distribution, y, 1)[1] / 2)

    def _distance(self) -> Distance:
        return Distance("kernel", self._scale, is_normalised=self.normalised)

    def _has_closed_form(self, distribution: dist.Distribution) -> bool:
        return (
            super()._has_closed_form(distribution)
            or type(innermost(distribution)) is dist.Normal
            or type(unwrap(distribution)) is dist.MultivariateNormal
        )

    def _default_mads(self, coordinates: int) -> float:
        # For a Normal mean in d coordinates, the efficiency is (1 − (h² + 2)⁻²)^((d + 2) / 2).
        efficiency = 0.85 if self.normalised else 0.95
        return round(math.sqrt((1 - efficiency ** (2 / (coordinates + 2))) ** -0.5 - 2), 2)

    def _gaussian_score(self, distribution: dist.Distribution, y: Array) -> Array:
        # E k(X, y) = det(I + S)^−½ exp(−½ rᵀ (I + S)⁻¹ r), and E k(X, X') = det(I + 2S)^−½.
        log_determinant, squared = self._convolve(distribution, y, 1)
        within = jnp.exp(-self._convolve(distribution, y, 2)[0] / 2)
        across = jnp.exp(-log_determinant / 2) * jnp.exp(-squared / 2)
        return 2 - 2 * across / jnp.sqrt(within) if self.normalised else 1 + within - 2 * across

    def _convolve(self, distribution: dist.Distribution, y: Array, times: int) -> tuple[Array, Array]:
        """With S the covariance in bandwidths, log det(I + times × S) and the squared residual under that matrix."""
        inner = innermost(distribution)
        residual = (y - inner.loc) / self._scale
        if type(inner) is dist.Normal:
            variance = 1 + times * (jnp.asarray(inner.scale) / self._scale) ** 2 * jnp.ones(
                distribution.event_shape
            )
            axes = coordinate_axes(distribution)
            return jnp.log(variance).sum(axes), (residual**2 * (1 / variance)).sum(axes)
        size = distribution.event_shape[0]
        root = inner.scale_tril / jnp.broadcast_to(self._scale, (size,))[:, None]
        factor = jnp.linalg.cholesky(jnp.eye(size) + times * root @ jnp.swapaxes(root, -1, -2))
        inverse = solve_triangular(factor, jnp.broadcast_to(jnp.eye(size), factor.shape), lower=True)
        whitened = jnp.sum(inverse * residual[..., None, :], axis=-1)
        return 2 * jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1), jnp.sum(whitened**2, axis=-1)


class Energy(DistanceScore):
    r"""The energy score, $\ell = 2\,E|X - y| - E|X - X'|$, which for one number a row is twice the CRPS.

    It has no bandwidth. An outlier's pull is bounded, as on a median, but does not fade, and the model must
    have a finite mean. Normal, Bernoulli and categorical rows have a closed form, and the rest are simulated.

    Attributes:
        unit: Distances are measured in it: one number, or one for each coordinate. By default it is the MAD of
            the residuals.

    References:
        Gneiting and Raftery (2007); Pacchiardi, Khoo and Dutta (2024).
    """

    unit: Scale | None
    _scale_name: ClassVar[str] = "unit"

    def __init__(self, *, unit: ArrayLike | None = None) -> None:
        self.unit = checked_scale("Energy", "unit", unit)

    def _distance(self) -> Distance:
        return Distance("energy", self._scale)

    def _gaussian_score(self, distribution: dist.Distribution, y: Array) -> Array:
        inner = innermost(distribution)
        z = (y - inner.loc) / inner.scale
        # E|Z − z| for a standard Normal Z, and E|Z − Z'| = 2 / √π.
        mean_distance = z * erf(z / math.sqrt(2)) + math.sqrt(2 / math.pi) * jnp.exp(-(z**2) / 2)
        return 2 * inner.scale / self._scale * (mean_distance - 1 / math.sqrt(math.pi))
