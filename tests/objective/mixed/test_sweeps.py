"""The sampler that draws the effects along with the other parameters."""

from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pytest
from mixed_models import grouped, mixed

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._objective.mixed import sampling, sweeps


def test_draws_are_those_with_the_effects_integrated_out():
    """Slopes on a far column, nested and crossed factors, a rate, rows left out, an extra covariance and a prior."""
    table = grouped().assign(school=lambda table: table.g // 4, rater=np.arange(200) % 7)
    table = table.assign(y=table.y + np.sin(table.rater), x=table.x + 100)
    model = mixed("y ~ x + (x|g) + (1|school) + (1|rater)", table, priors={"x": dist.Normal(0.2, 0.1)})
    assert model.coordinates.linear.groups[0].centre is not None
    raters = replace(model.factors[2], extra=np.array([[[9.0, 0, 0, 0, 0, 0, 0]]]))
    model = replace(model, weights=0.5 * (np.arange(200) % 9 > 0), factors=(*model.factors[:2], raters))

    with float64():
        drawn, _ = sweeps.sample(model, Run.quiet(4000))
        exact = sampling._draw_marginally(model, Run.quiet(4000, engine="independence"))
        phi = exact.draws.theta
        wanted = model.coordinates.named(phi, exact.effects(phi, np.random.default_rng(0)))

    assert drawn.least_ess > 1000
    assert list(drawn.values) == list(wanted)
    for name, values in wanted.items():
        # With 1000 effective draws on each side, a quartile's Monte Carlo error is 0.045 of their distance.
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        gaps = (np.quantile(drawn.values[name], [0.25, 0.5, 0.75], axis=0) - [low, middle, high]) / (
            high - low
        )
        assert gaps == pytest.approx(0, abs=0.15), name
