"""The sampler that draws the effects along with the other parameters."""

from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pytest
from mixed_models import grouped, mixed
from oracles import assert_moments

import postbayes as pb
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._objective.mixed import sampling, sweeps


def test_draws_are_those_with_the_effects_integrated_out():
    """Slopes on a far column, nested and crossed factors, a rate, rows left out, an extra covariance and a prior."""
    table = grouped().assign(school=lambda table: table.g // 2, rater=np.arange(200) % 2)
    table["rater"] += 2 * (table.g // 4)  # Raters cross the groups within five sites.
    effects = table.x * np.sin(table.g) + np.cos(table.school) + np.sin(table.rater)
    table = table.assign(y=table.y + effects, x=table.x + 100)
    model = mixed("y ~ x + (x|g) + (1|school) + (1|rater)", table, priors={"x": dist.Normal(0.2, 0.1)})
    assert model.coordinates.linear.groups[0].centre is not None
    raters = replace(model.factors[2], extra=9.0 * (np.arange(10) == 0).reshape(1, 1, 10))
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


def test_crossed_counts_with_a_gross_error_are_those_of_nuts():
    """The figures are from 40,000 draws of the same model, written out for NumPyro 0.22's NUTS."""
    table = grouped().assign(rater=np.arange(200) % 5)
    table["y"] = np.round(np.exp(table.y / 2 + np.sin(table.rater)))
    table.loc[7, "y"] = 3000
    sds = ["sd(Intercept|g)", "sd(Intercept|rater)"]
    priors = dict.fromkeys(["Intercept", "x"], dist.Normal(0.0, 3.0)) | dict.fromkeys(
        sds, dist.HalfNormal(3.0)
    )
    posterior = pb.fit(
        pb.Regression("y ~ x + (1|g) + (1|rater)", family="poisson", priors=priors), table, seed=0
    )

    assert posterior.info["engine"] == "hmc"
    assert posterior.summary().ess_bulk.min(skipna=False) > 1000
    wanted = {
        "Intercept": (-1.346, 0.932),
        "x": (2.421, 0.0806),
        sds[0]: (1.781, 0.314),
        sds[1]: (1.885, 0.777),
        "Intercept|g[0]": (4.271, 0.406),
        "Intercept|g[1]": (0.659, 0.553),
        "Intercept|rater[2]": (2.333, 0.852),
    }
    assert_moments(posterior, wanted)
