"""Keep a loss smooth when the response is so large beside its noise that the fitted values are visibly rounded.

Near 1e12, floats lie 1e-4 apart. A loss is then a staircase in the coefficients, and no climb can converge on it.
A loss that reads only the residuals can have them in full, since y − μ is exact and the rest of μ is known.
"""

import equinox as eqx
from jax import Array

from postbayes._models.problem import Problem, Site, State
from postbayes._models.regression.linear import RoundedSite
from postbayes.losses._base import Loss, Scorer, SiteScorer
from postbayes.losses._density import Beta, Gamma, Log
from postbayes.losses._residual import Huber, Quantile, Squared

_OF_RESIDUALS = (Log, Beta, Gamma, Squared, Huber, Quantile)


class ResidualScorer(SiteScorer):
    """Scores each row's residual against a distribution centred on 0."""

    def __call__(self, state: State) -> Array:
        return super().__call__(state._replace(sites=tuple(map(_centred, state.sites))))


def with_all_digits(scorer: Scorer, loss: Loss, problem: Problem) -> Scorer:
    """The scorer on exact residuals, if the problem needs them and the loss depends on nothing else."""
    is_rounded = getattr(problem.model.function, "is_rounded", False)
    if is_rounded and type(loss) in _OF_RESIDUALS and type(scorer) is SiteScorer:
        return ResidualScorer(scorer.losses, scorer.effort)
    return scorer


def _centred(site: Site) -> Site:
    if not isinstance(site, RoundedSite):
        return site
    location = site.distribution.loc  # pyright: ignore[reportAttributeAccessIssue]
    centred = eqx.tree_at(lambda distribution: distribution.loc, site.distribution, site.remainder)
    return Site(centred, site.y - location)
