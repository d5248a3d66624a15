"""The Kullback–Leibler divergence, in both directions."""

from typing import ClassVar

from jax import Array

from postbayes._errors import ModelError
from postbayes.divergences._base import Divergence
from postbayes.divergences._density import Prior
from postbayes.divergences._gaussian import Gaussian, cross_entropy


class KL(Divergence):
    r"""$\int q \log(q / \pi)$. Over all distributions it would give the Gibbs posterior."""

    whole_prior: ClassVar[bool] = False
    _is_sealed: ClassVar[bool] = True

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        if isinstance(prior, Gaussian):
            return cross_entropy(q, prior) - q.entropy()
        return -prior.log_prob(q.draws).mean() - q.entropy()

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False


class ReverseKL(Divergence):
    r"""$\int \pi \log(\pi / q)$. It makes $q$ reach towards all of the prior, which needs a finite variance."""

    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        moments = prior if isinstance(prior, Gaussian) else prior._known()
        return cross_entropy(moments, q) - prior.entropy()

    def _bind(self, prior: Prior, q: Gaussian) -> Divergence:
        require_variance(self, prior)
        return self

    def _needs_many_draws(self, prior: Prior) -> bool:
        return False


def require_variance(divergence: Divergence, prior: Prior) -> None:
    """Refuse a prior from which every Gaussian is infinitely far."""
    if not isinstance(prior, Gaussian) and prior.moments is None:
        raise ModelError(
            f"{divergence!r} is infinite for a prior with no finite variance. Use lighter tails, or KL() or Renyi(0.5)."
        )
