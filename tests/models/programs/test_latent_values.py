"""Effects, imputed values and states are told by structure, and are neither warped nor walled in."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from numpyro.infer.reparam import LocScaleReparam

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind

RNG = np.random.default_rng(0)
GROUPS = np.arange(240) // 8
Y = RNG.normal(size=30)[GROUPS] + RNG.normal(size=240)
X = RNG.normal(size=(240, 5))


def normal(name, *shape, mean=0, sd=1):
    return numpyro.sample(name, dist.Normal(mean, sd).expand(shape))


def scale(name, *shape):
    return numpyro.sample(name, dist.HalfNormal(3).expand(shape))


def observe(mean, y=Y):
    numpyro.sample("y", dist.Normal(mean, scale("sigma")), obs=y)


def centred():
    observe(normal("z", 30, mean=normal("mu", sd=5), sd=scale("tau"))[GROUPS])


def non_centred():
    observe(normal("mu", sd=5) + scale("tau") * normal("z", 30)[GROUPS])


def correlated():
    root = scale("sds", 2)[:, None] * numpyro.sample("root", dist.LKJCholesky(2))
    effects = (normal("z", 30, 2) @ root.T)[GROUPS]
    observe(X @ normal("b", 5) + effects[:, 0] + effects[:, 1] * X[:, 0])


def states():
    observe(numpyro.sample("z", dist.GaussianRandomWalk(0.3, 240)))


def vague_dummies():
    observe(normal("z", 30, sd=100)[GROUPS])


def saturating():
    observe(normal("z", 3)[GROUPS % 3] / (1 + scale("k") * X[:, 0] ** 2))


def network():
    observe(jax.nn.relu(X @ normal("z", 5, 8)) @ normal("v", 8))


@pytest.mark.parametrize(
    ("model", "effects"),
    [
        pytest.param(centred, ("z",), marks=pytest.mark.quick),
        (numpyro.handlers.reparam(centred, {"z": LocScaleReparam(0.5)}), ("z_decentered",)),
        (correlated, ("z",)),
        (states, ("z",)),
        (vague_dummies, ()),
        (saturating, ()),
        (network, ()),
    ],
)
def test_latent_values_are_told_from_parameters(model, effects):
    with float64():
        assert bind(model, Rows({}), Record()).latent.blocks == effects


def test_a_non_centred_hierarchy_gives_its_group_sd_under_robust():
    posterior = pb.fit(non_centred, {}, pb.Robust(), seed=0, draws=2000)
    by_group = Y.reshape(30, 8)
    by_variances = np.sqrt(by_group.mean(axis=1).var(ddof=1) - by_group.var(axis=1, ddof=1).mean() / 8)

    assert posterior.draws["tau"].mean() == pytest.approx(by_variances, rel=0.1)
    assert "latent values" in " ".join(posterior.info["notes"])
    with pytest.raises(pb.ModelError, match="joint minimum over latent values"):
        pb.fit(non_centred, {}, pb.Bootstrap())


def test_imputed_values_keep_their_spread_while_the_slope_is_calibrated():
    x = X[:, 0]
    y = x + X[:, 1] * np.sqrt(0.1 + 0.9 * x**2)

    def imputing():
        whole = jnp.concatenate([numpyro.sample("missing", dist.Normal().expand([30]).mask(False)), x[30:]])
        numpyro.sample("x", dist.Normal(), obs=whole)
        observe(normal("b", sd=5) * whole, y)

    posterior = pb.fit(imputing, {}, pb.Gibbs(pb.losses.Log()), seed=0)
    complete = sm.OLS(y[30:], x[30:]).fit(cov_type="HC3")
    conditional_sd = (1 + complete.params[0] ** 2 / complete.scale) ** -0.5

    assert posterior.info["rows"] == 450
    np.testing.assert_allclose(posterior.draws["missing"].std(axis=0), conditional_sd, rtol=0.12)
    assert posterior.draws["b"].std() == pytest.approx(complete.bse[0], rel=0.15)
    assert complete.bse[0] > 1.4 * np.sqrt(complete.scale / np.sum(x[30:] ** 2))
