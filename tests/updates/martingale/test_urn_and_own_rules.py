from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_moments, line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes import losses
from postbayes.predictives import Copula, Parametric, Predictive, Quantile, Urn

Y = np.random.default_rng(0).normal(size=20)


@dataclass(frozen=True)
class NormalMean(Predictive):
    """Bayes' rule for N(mean, 1) rows under a N(0, 1) prior, and two ways to spoil it."""

    drift: float = 0.0
    growth: float = 1.0

    def start(self, y):
        return {"mean": y.sum() / (len(y) + 1), "precision": len(y) + 1}

    def sample(self, key, state):
        return state["mean"] + jnp.sqrt(1 + 1 / state["precision"]) * jax.random.normal(key)

    def update(self, state, y):
        mean = state["mean"] + (y + self.drift - state["mean"]) / (state["precision"] + 1)
        return {"mean": mean, "precision": state["precision"] + self.growth}

    def report(self, state):
        return {"mu": state["mean"]}


@pytest.mark.parametrize(("horizon", "forward"), [(None, False), (100, False), (100, True)])
def test_the_urns_mean(galaxies, horizon, forward):
    posterior = quiet_fit(None, galaxies, pb.Martingale(Urn(), horizon=horizon, forward=forward), draws=10000)
    sd = 0.4978737 * (1 if horizon is None else 100 / 182) ** 0.5

    assert_moments(posterior, {"mean": (20.82817, sd)}, mean_in_sds=0.04, sd_share=0.03)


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


@pytest.fixture(scope="module")
def posterior():
    return pb.fit(None, Y, pb.Martingale(NormalMean()), draws=1000, seed=0)


def test_doobs_theorem(posterior):
    mean, mu = Y.sum() / 21, posterior.draws["mu"]

    assert stats.kstest(mu, stats.norm(mean, (1 / 21 - 1 / 1021) ** 0.5).cdf).pvalue > 1e-3
    assert set(
        pb.check(posterior).table.set_index("check").loc[["martingale", "settling", "horizon"], "verdict"]
    ) == {"pass"}
    assert abs(posterior.curve("quantile", stats.norm.cdf(1)).iloc[:, 0] - mu - 1).mean() < 0.06
    assert abs(posterior.curve("cdf", 0).iloc[:, 0] - stats.norm.cdf(-mu)).mean() < 0.02
    np.testing.assert_allclose(posterior.minimiser(losses.Squared())["mean"], posterior.draws["mean"])
    atoms = posterior._result.own_predictor.read(np.zeros(0), lambda laws, _: laws.atoms().moments())
    np.testing.assert_allclose(atoms["mean"], posterior.draws["mean"], atol=1e-9)
    np.testing.assert_allclose(atoms["sd"], posterior.draws["sd"], rtol=0.01)


@pytest.mark.parametrize(
    ("rule", "doubt"), [(NormalMean(drift=0.02), "not a martingale"), (NormalMean(growth=0.0), "not settled")]
)
def test_a_rule_that_drifts_or_never_settles_is_caught(rule, doubt):
    posterior = quiet_fit(None, Y, pb.Martingale(rule), draws=1000)

    assert any(doubt in each for each in posterior.info["warnings"])
    assert not pb.check(posterior).ok


def test_a_rule_for_several_columns_and_whole_numbers():
    class Coins(Predictive):
        def start(self, y):
            return 1 + y.sum(axis=0), 2 + len(y)

        def sample(self, key, state):
            return jax.random.bernoulli(key, state[0] / state[1])

        def update(self, state, y):
            return state[0] + y, state[1] + 1

    flips = {"a": [1] * 3 + [0] * 7, "b": [1] * 9 + [0]}
    posterior = pb.fit(None, flips, pb.Martingale(Coins(), horizon=200), draws=2000, seed=0)

    laws = {"mean[a]": stats.betabinom(200, 4, 8, loc=3), "mean[b]": stats.betabinom(200, 10, 2, loc=9)}
    assert_moments(
        posterior, {name: (law.mean() / 210, law.std() / 210) for name, law in laws.items()}, sd_share=0.06
    )


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"update": Predictive.update}, r"does not define update\(state, y\)"),
        (
            {"update": lambda self, state, y: {"mean": jnp.zeros(2), "precision": 1}},
            "keep their structure and shapes",
        ),
        ({"sample": lambda self, key, state: jnp.zeros(3)}, r"one row, of shape \(\)"),
        ({"sample": lambda self, key, state: float(state["mean"])}, "written in JAX"),
    ],
)
def test_a_faulty_rule_is_refused(methods, message):
    with pytest.raises(pb.ModelError, match=message):
        pb.fit(None, Y, pb.Martingale(type("Faulty", (NormalMean,), methods)()))


@pytest.mark.parametrize(
    ("rule", "method"), [(Copula, "update"), (Urn, "sample"), (Quantile, "start"), (Parametric, "report")]
)
def test_a_change_that_a_built_in_rule_would_ignore_is_refused(rule, method):
    mixin = type("Mixin", (), {method: getattr(NormalMean, method)})
    for bases, methods in [((rule,), {method: getattr(mixin, method)}), ((mixin, rule), {})]:
        with pytest.raises(pb.ModelError, match=f'redefines "{method}".*predictives.Predictive'):
            type("Changed", bases, methods)
    assert repr(type("Named", (rule,), {})()) == "Named()"


def test_a_fit_by_the_users_rule_is_loaded_without_the_rule(posterior, tmp_path):
    posterior.save(tmp_path / "fit.nc", data=True)

    np.testing.assert_array_equal(pb.load(tmp_path / "fit.nc").curve("cdf"), posterior.curve("cdf"))
