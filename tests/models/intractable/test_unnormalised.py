"""Fits of models that lack their constant, against published closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from oracles import assert_moments, grid_moments

import postbayes as pb
from postbayes import losses

TINY = np.array([-0.8, 0.3, 0.9, 1.1, 1.6, 2.2, 10])
LOCATION = pb.Unnormalised({"mu": dist.Normal(0, 1)}, lambda p, y: -((y - p["mu"]) ** 2) / 2)
POISSON = pb.Unnormalised(
    {"m": dist.LogNormal(0, 1)},
    lambda p, y: y * jnp.log(p["m"]) - gammaln(y + 1),
    support=constraints.nonnegative_integer,
)


def natural(params, y):
    return params["shift"] * y - params["precision"] * y**2 / 2


def test_stein_has_the_conjugate_posterior_of_matsubara():
    posterior = pb.fit(LOCATION, TINY, pb.Gibbs(losses.Stein(1, centre=0, unit=1), 1), seed=0)
    assert posterior.info["engine"] == "exact"
    assert_moments(posterior, {"mu": (0.8027740406, 0.4707501315)})


@pytest.mark.parametrize("precision", [dist.Normal(1, 1), dist.TruncatedNormal(1, 1, low=0)])
def test_the_closed_form_is_cut_to_where_the_density_exists(precision):
    # The Gaussian is that of Altamirano's code, before truncation.
    mean, cov = [0.5460354818, 0.5197522094], [[0.2931073819, 0.0999836076], [0.0999836076, 0.2338740705]]
    draws = np.random.default_rng(0).multivariate_normal(mean, cov, 400_000)
    draws = draws[draws[:, 1] > 0]
    model = pb.Unnormalised({"shift": dist.Normal(0, 1), "precision": precision}, natural)
    posterior = pb.fit(model, TINY, pb.Gibbs(losses.ScoreMatching(centre=0, unit=1), 0.5), seed=0)
    assert posterior.info["engine"] == "exact"
    assert posterior.draws["precision"].min() > 0
    assert_moments(
        posterior, dict(zip(model.prior, zip(draws.mean(0), draws.std(0), strict=True), strict=True))
    )


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_closed_form_does_not_depend_on_the_units(unit):
    def fit(scale):
        array = np.array([scale])  # An array is data, so every scale shares the compiled programs.
        prior = {"shift": dist.Normal(0, 1 / array), "precision": dist.HalfNormal(array**-2)}
        update = pb.Gibbs(losses.ScoreMatching(), 0.5)
        return pb.fit(pb.Unnormalised(prior, natural), scale * TINY, update, seed=0)

    plain, scaled = fit(1.0), fit(unit)
    assert scaled.info["engine"] == "exact"
    np.testing.assert_allclose(scaled.draws["precision"] * unit**2, plain.draws["precision"], rtol=1e-6)


@pytest.fixture(scope="module")
def robust():
    """A fit whose rows have frequencies, with the jackknife of its estimating equation over the expanded rows."""
    rng = np.random.default_rng(0)
    y, frequency = rng.normal(0.2, 1, 200), rng.integers(1, 4, 200)
    posterior = pb.fit(LOCATION, y, pb.Robust(), frequency=frequency, seed=0)
    y, unit = np.repeat(y, frequency), posterior.info["unit"]
    z = (y - posterior.info["centre"]) / unit
    w, gaps = (1 + z**2) ** -0.5, z[:, None] - z
    k = (1 + gaps**2) ** -0.5
    a, b = unit * w[:, None] * k * w, w[:, None] * (k * (unit * y * w + w**3 * z) - gaps * k**3 * w)
    left = [terms.sum() - terms.sum(0) - terms.sum(1) + np.diag(terms) for terms in (a, b)]
    return posterior, b.sum() / a.sum(), np.std(left[1] / left[0]) * (len(y) - 1) ** 0.5


def test_robust_takes_stein_and_gives_it_the_variance_of_a_pairwise_loss(robust):
    posterior, estimate, sd = robust
    assert "uses the loss Stein()" in posterior.info["notes"][0]
    assert_moments(posterior, {"mu": (estimate, sd)}, sd_share=0.06)


def test_bootstrap_of_stein_has_that_variance_too(robust):
    posterior, estimate, sd = robust
    source = posterior._result.source
    bootstrap = pb.fit(
        LOCATION,
        source.rows.data,
        pb.Bootstrap(losses.Stein()),
        frequency=source.rows.side["frequency"],
        draws=1000,
        seed=0,
    )
    assert_moments(bootstrap, {"mu": (estimate, sd)}, mean_in_sds=0.2)
    curves = [pb.influence(fit, [-2.0, 1.0, 1e3, 1e6])["mu"].to_numpy() for fit in (bootstrap, posterior)]
    np.testing.assert_allclose(*curves, atol=0.1 * np.abs(curves[0]).max())
    assert abs(curves[1][3] - curves[1][2]) < 0.05 * np.abs(curves[1]).max()


def test_a_positive_support_does_not_lose_the_data(totals):
    # On the half line with no map to the real one, this loss would be n rate², whatever the rows.
    model = pb.Unnormalised(
        {"rate": dist.HalfNormal(10)}, lambda p, y: -p["rate"] * y, support=constraints.positive
    )
    y = -np.log((np.arange(200) + 0.5) / 200) / 3
    rates = np.linspace(2, 4, 101)
    total_losses = totals(losses.ScoreMatching(), model, y, np.log(rates))
    assert rates[total_losses.argmin()] == pytest.approx(3, abs=0.1)


def test_discrete_fisher_matches_quadrature():
    y = np.array([0, 1, 1, 2, 3, 5, 2, 4])
    expected = grid_moments(
        lambda m: -(np.sum(y**2) / m**2 - 2 * np.sum(y + 1) / m) - np.log(m) - np.log(m) ** 2 / 2,
        m=np.linspace(0.3, 100, 20_000),
    )
    assert_moments(pb.fit(POISSON, y, pb.Gibbs(losses.DiscreteFisher(), 1), seed=0), expected, sd_share=0.15)


@pytest.mark.quick
def test_discrete_fisher_of_spins_matches_a_sum_over_flips(totals):
    y = np.random.default_rng(0).choice([-1, 1], (30, 2, 3))
    model = pb.Unnormalised(
        {"j": dist.Normal(0, 1)}, lambda p, s: p["j"] * jnp.sum(s[0] * s[1]), support=(-1, 1)
    )
    pulls = np.tile(y[:, 0] * y[:, 1], 2).ravel()
    j = np.array([-0.7, 0.1, 0.4])
    ratios = np.exp(-2 * j[:, None] * pulls)
    total_losses = totals(losses.DiscreteFisher(), model, y, j)
    np.testing.assert_allclose(total_losses, np.sum(ratios**2 - 2 / ratios, axis=1))


@pytest.mark.parametrize(
    ("model", "y", "update", "error", "message"),
    [
        (LOCATION, TINY, pb.Bayes(), pb.ModelError, r"normalising constant.*Robust\(\)"),
        (LOCATION, TINY, pb.Gibbs(losses.MMD()), pb.ModelError, "normalising constant"),
        (LOCATION, TINY, pb.Gibbs(losses.DiscreteFisher()), pb.ModelError, "is for discrete data"),
        (LOCATION, np.ones((7, 2)), pb.Robust(), pb.ModelError, "Sum it over"),
        (LOCATION, [1.0, np.nan], pb.Robust(), pb.DataError, "missing"),
        (POISSON, np.arange(8), pb.Robust(), pb.ModelError, "does not resist outliers"),
        (POISSON, np.arange(8), pb.Gibbs(losses.Stein()), pb.ModelError, "DiscreteFisher"),
        (POISSON, [1, 2.5], pb.Gibbs(losses.DiscreteFisher()), pb.DataError, "2.5 in row 1"),
        (
            pb.Unnormalised(LOCATION.prior, lambda p, y: -abs(y - p["mu"])),
            TINY,
            pb.Robust(),
            pb.ModelError,
            "kink",
        ),
    ],
)
def test_refusals(model, y, update, error, message):
    with pytest.raises(error, match=message):
        pb.fit(model, y, update)


@pytest.mark.quick
def test_settings_are_checked_when_they_are_made():
    with pytest.raises(pb.ModelError, match="support must be"):
        pb.Unnormalised(LOCATION.prior, natural, support=constraints.simplex)
    with pytest.raises(pb.ModelError, match="NumPyro distribution"):
        pb.Unnormalised({"mu": 1.0}, natural)
    with pytest.raises(pb.ModelError, match="no sum over rows"):
        pb.Gibbs(losses.Stein(), pb.rates.SafeBayes())
