"""The base class of divergences."""

import abc
from typing import ClassVar

import equinox as eqx
from jax import Array

from postbayes._validation import call_text, refuse_overrides
from postbayes.divergences._densities import Gaussian, Prior


class Divergence(eqx.Module):
    """How far a Gaussian `q` lies from the `prior`, both over the flat vector of unconstrained parameters.

    Subclass it with a `__call__` written in JAX. Both arguments have `mean`, `variance`, `covariance_matrix`,
    `log_prob(x)`, `entropy()` and `draws`, which is shaped (draws, parameters). Gradients flow through those of
    `q`. Return NaN or infinity where the divergence is infinite, and the search will keep away.

    Attributes:
        whole_prior: Set it to False if only `prior.log_prob` is read, and a constant added to that does not
            move the minimiser. The divergence then works with hierarchical and improper priors too.

    Examples:
        >>> class Jeffreys(Divergence):
        ...     def __call__(self, q, prior):
        ...         def log_ratio(x):
        ...             return q.log_prob(x) - prior.log_prob(x)
        ...
        ...         return log_ratio(q.draws).mean() - log_ratio(prior.draws).mean()
    """

    whole_prior: ClassVar[bool] = True
    _is_sealed: ClassVar[bool] = False
    """Whether a fit may replace the divergence or rely on its formula, so that `__call__` must not be redefined."""
    _targets_gibbs: ClassVar[bool] = False
    """Whether the minimiser over all distributions would be the Gibbs posterior, as it is under KL."""

    @abc.abstractmethod
    def __call__(self, q: Gaussian, prior: Prior) -> Array:
        """The divergence, one number."""

    def __check_init__(self) -> None:
        if self._is_sealed:
            refuse_overrides(type(self), ("__call__",), "divergences.Divergence")

    def __repr__(self) -> str:
        return call_text(self)

    def _simplify(self) -> "Divergence":
        """The same divergence in the form that is easiest to compute."""
        return self

    def _bind(self, prior: Prior, q: Gaussian) -> "Divergence":
        """The divergence with its defaults filled in from the prior. A prior or guide that does not suit is refused."""
        return self

    def _takes_correlations(self, prior: Prior) -> bool:
        """Whether the divergence can be computed from this prior for a guide that is not mean-field."""
        return True

    def _needs_many_draws(self, prior: Prior) -> bool:
        """Whether few draws would bias the divergence, because it is not simply a mean over `q.draws`."""
        return True
