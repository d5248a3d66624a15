import numpy as np
import pytest
from oracles import assert_moments, line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes.predictives import Urn

Y = np.random.default_rng(0).normal(size=20)


@pytest.mark.parametrize(("horizon", "forward"), [(None, False), (100, False), (100, True)])
def test_the_urns_mean(galaxies, horizon, forward):
    posterior = quiet_fit(None, galaxies, pb.Martingale(Urn(), horizon=horizon, forward=forward), draws=10000)
    sd = 0.4978737 * (1 if horizon is None else 100 / 182) ** 0.5

    assert_moments(posterior, {"mean": (20.82817, sd)}, mean_in_sds=0.04, sd_share=0.03)


@pytest.mark.quick
def test_the_urns_quantile_and_cdf():
    posterior = pb.fit(None, Y, pb.Martingale(Urn(), losses.Quantile(0.3)), seed=0)
    quantiles, ordered = posterior.draws["quantile"], np.sort(Y)

    np.testing.assert_allclose(
        (quantiles[:, None] == ordered).mean(axis=0), stats.binom(19, 0.3).pmf(range(20)), atol=0.025
    )
    np.testing.assert_array_equal(posterior.curve("quantile", 0.3)[0.3], quantiles)
    assert stats.kstest(posterior.curve("cdf", ordered[4]).iloc[:, 0], stats.beta(5, 15).cdf).pvalue > 1e-3
    assert np.isin(posterior.sample_predictive([0, 0]), Y).all()
    for ask in (
        lambda: posterior.curve("quantile", [0.5, 0.95]),
        lambda: posterior.minimiser(losses.Quantile(0.95)),
        lambda: pb.fit(None, Y, pb.Martingale(Urn(), losses.Quantile(0.95)), draws=50, seed=0),
    ):
        with pytest.warns(pb.FitWarning, match=r"about 1 of 20 rows lie beyond the 0\.95 quantile"):
            ask()


@pytest.mark.parametrize("horizon", [None, 30])
def test_the_urn_copies_clusters_and_counts_copies(horizon):
    update, share = pb.Martingale(Urn(), horizon=horizon), lambda units: 30 / (30 + units) if horizon else 1
    clustered = pb.fit(None, Y, update, cluster=np.arange(20) // 2, seed=0)
    copied = pb.fit(None, Y, update, frequency=np.arange(20) % 3, seed=0)
    long = np.repeat(Y, np.arange(20) % 3)

    sd = (Y.reshape(10, 2).mean(1).var() / 11 * share(10)) ** 0.5  # Ten clusters are too few for an interval.
    assert clustered.draws["mean"].mean() == pytest.approx(Y.mean(), abs=0.1 * sd)
    assert clustered.draws["mean"].std() == pytest.approx(sd, rel=0.05)
    assert_moments(copied, {"mean": (long.mean(), (long.var() / 20 * share(19)) ** 0.5)}, sd_share=0.05)


def test_the_urn_on_a_model():
    table, loss = line(100), losses.Squared()
    limit, bootstrap, half = (
        pb.fit("y ~ x", table, update, seed=0).draws["x"]
        for update in (pb.Martingale(loss=loss), pb.Bootstrap(loss), pb.Martingale(Urn(), loss, horizon=100))
    )

    np.testing.assert_array_equal(limit, bootstrap)
    assert half.var() / limit.var() == pytest.approx(0.5, rel=0.13)
