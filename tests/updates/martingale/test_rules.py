from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_moments, quiet_fit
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
    atoms = posterior._result.own_predictor.read(np.zeros(0), lambda drawn, _: drawn.atoms().moments())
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
