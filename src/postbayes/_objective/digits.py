"""Keep a loss smooth when the response is so large beside its noise that the fitted values are visibly rounded.

Near 1e12, floats lie 1e-4 apart. A loss is then a staircase in the coefficients, and no climb can converge on it.
A loss that reads only the residuals can have them in full, since y − μ is exact and the rest of μ is known.
"""

import equinox as eqx
from jax import Array

from postbayes._models.compiled import Site, State
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear, RoundedSite
from postbayes.losses._base import Loss, Scorer, SiteScorer


class ResidualScorer(SiteScorer):
    """Scores each row's residual against a distribution centred on 0."""

    def __call__(self, state: State) -> Array:
        return super().__call__(state._replace(sites=tuple(map(_centred, state.sites))))


def with_all_digits(scorer: Scorer, loss: Loss, problem: Problem) -> Scorer:
    """The scorer on exact residuals, if the problem needs them and the loss depends on nothing else."""
    linear = Linear.of(problem.model)
    reads_residuals = loss._reads_rows_singly and not loss._is_margin_loss
    if linear is not None and linear.is_rounded and reads_residuals:
        return ResidualScorer(scorer.site_losses, scorer.effort)
    return scorer


def _centred(site: Site) -> Site:
    if not isinstance(site, RoundedSite):
        return site
    location = site.distribution.loc  # pyright: ignore[reportAttributeAccessIssue]
    centred = eqx.tree_at(lambda distribution: distribution.loc, site.distribution, site.remainder)
    return Site(centred, site.y - location)
