"""`Network`: its density against plain NumPy, what it learns, and its files."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from oracles import quiet_fit
from scipy import special, stats

import postbayes as pb

SMALL = pb.Network("y ~ x", hidden=(16,))


def wave(n, seed):
    """A curve in large units, with noise of sd 20."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(1000, 7000, n)
    truth = 5000 + 200 * np.sin(x / 1000)
    return pd.DataFrame({"x": x, "truth": truth, "y": truth + rng.normal(0, 20, n)})


ROWS, NEW = wave(400, 0), wave(200, 1)


@pytest.fixture(scope="module")
def fitted():
    return pb.fit(SMALL, ROWS, pb.Variational(), draws=256, seed=0)


def miss(posterior):
    return np.sqrt(np.mean((posterior.predict(NEW, mean=True)["mean"] - NEW["truth"]) ** 2))


def test_it_learns_a_curve_in_the_users_units(fitted):
    assert miss(fitted) < 15  # A line misses by 100.
    assert 19 < fitted.draws["sigma"].mean() < 30


def test_scores_equal_a_forward_pass_written_out(fitted):
    draws, head = fitted.draws, fitted._result.forecaster.head
    z = ((NEW["x"] - ROWS["x"].mean()) / ROWS["x"].std(ddof=0)).to_numpy()
    hidden = np.maximum(draws["layer1.weight"] * z + draws["layer1.bias"][..., None], 0)
    mean = head.level + head.reach * ((draws["layer2.weight"] @ hidden)[:, 0] + draws["layer2.bias"])
    densities = stats.norm.logpdf(NEW["y"].to_numpy(), mean, draws["sigma"][:, None])

    np.testing.assert_allclose(fitted.log_score(NEW), special.logsumexp(densities, axis=0) - np.log(256))


def test_units_change_nothing_but_the_units(fitted):
    rescaled = pb.fit(SMALL, ROWS.eval("x = x / 1024").eval("y = y * 4"), pb.Variational(), draws=256, seed=0)

    np.testing.assert_allclose(rescaled.draws["sigma"], 4 * fitted.draws["sigma"], rtol=0.02)


def test_the_summary_leaves_out_single_weights(fitted):
    assert list(fitted.summary().index) == ["rms(layer1.weight)", "rms(layer2.weight)", "sigma"]
    assert "49 weights" in repr(fitted)


def test_a_saved_fit_predicts_without_its_rows(fitted, tmp_path):
    fitted.save(tmp_path / "net.nc")

    pd.testing.assert_frame_equal(
        pb.load(tmp_path / "net.nc").predict(NEW, mean=True), fitted.predict(NEW, mean=True)
    )
    with pytest.raises(pb.ModelError, match="This is a fit of Network"):
        pb.load(tmp_path / "net.nc", model=pb.Network("y ~ x", hidden=(16,), activation="tanh"))


def test_check_finds_outliers_and_its_advice_resists_them(fitted):
    spoilt = ROWS.assign(y=ROWS["y"] + 2000 * (ROWS.index < 8))
    plain = pb.fit(SMALL, spoilt, pb.Variational(), draws=256, seed=0)

    result = pb.check(plain)
    robust = pb.fit(SMALL, spoilt, result.advice, draws=256, seed=0)

    assert result.outliers == list(range(8))
    assert pb.check(fitted).ok
    assert miss(robust) < 15 < 30 < miss(plain)
    assert set(range(8)) <= set(robust.weights.index[robust.weights < 0.1])


def test_a_users_module_classifies_and_is_known_again(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    rows["kind"] = np.where(
        np.hypot(rows["a"], rows["b"]) < 1, "core", np.where(rows["a"] > 0, "east", "west")
    )

    def network(activation):
        module = eqx.nn.MLP(2, 3, 12, 1, activation, key=jax.random.key(0))
        return pb.Network("kind ~ a + b", family="categorical", module=module)

    posterior = pb.fit(network(jax.nn.relu), rows, pb.Variational(), draws=64, seed=0)
    posterior.save(tmp_path / "own.nc")

    chances = pb.load(tmp_path / "own.nc", model=network(jax.nn.relu)).predict(rows)
    assert np.mean(chances.idxmax(axis=1) == rows["kind"]) > 0.9
    with pytest.raises(pb.ModelError, match="not the module that was fitted"):
        pb.load(tmp_path / "own.nc", model=network(jax.nn.tanh))
    with pytest.raises(pb.ModelError, match="pass it again"):
        pb.load(tmp_path / "own.nc").predict(rows)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hidden": (0,)}, "widths"),
        ({"family": "normal"}, "no family"),
        ({"activation": "rel"}, 'Did you mean "relu"'),
        ({"prior_scale": 0}, "above 0"),
        ({"module": np.tanh}, "Equinox module"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(pb.ModelError, match=words):
        pb.Network("y ~ x", **options)


class Affine(eqx.Module):
    matrix: np.ndarray

    def __call__(self, x):
        return self.matrix @ x


@pytest.mark.parametrize(
    ("model", "update", "words"),
    [
        (SMALL, pb.Bayes(), "Use Variational"),
        (SMALL, pb.Robust(), r"Variational\(losses.Beta\(\)"),
        (SMALL, pb.Variational(pb.losses.Squared()), "Give a number as the rate"),
        (pb.Network("y ~ 1"), pb.Variational(), "no input"),
        (pb.Network("y ~ x + (1|g)"), pb.Variational(), "no group terms"),
        (pb.Network("y ~ x", module=Affine(np.ones((2, 1)))), pb.Variational(), "needs 1 output"),
        (pb.Network("y ~ x", module=Affine(np.ones((1, 3)))), pb.Variational(), "a vector of 1 number"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_the_way_out(model, update, words):
    with pytest.raises(pb.ModelError, match=words):
        quiet_fit(model, ROWS.assign(g=["a", "b"] * 200), update)
