"""Default prediction intervals of calibrated and robust fits, against noise whose quantiles are known."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes._models.noise.learning import Shape

CALIBRATED = pb.Gibbs(pb.losses.Log())
NEW = pd.DataFrame({"x": [-1.6, 0.0, 1.6]})
LAWS = {
    "uneven": lambda x: stats.norm(1 + x, np.sqrt(0.2 + 0.8 * x**2)),
    "skewed": lambda x: stats.gamma(2, scale=(4 + x) / 2),
    "counts": lambda x: stats.nbinom(3, 3 / (3 + np.exp(3 + 0.5 * x))),
}


def rows(law, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200).clip(-3, 3)
    return pd.DataFrame({"x": x, "y": LAWS[law](x).rvs(random_state=rng)})


def coverage(predicted, law):
    truth = LAWS[law](NEW["x"].to_numpy())
    return truth.cdf(predicted["upper"]) - truth.cdf(predicted["lower"] - 1e-9)


@pytest.mark.parametrize(
    ("law", "update", "gross"),
    [*((law, CALIBRATED, 0) for law in LAWS), ("uneven", pb.Robust(), 10), ("skewed", pb.Robust(), 10)],
)
def test_quiet_and_noisy_rows_are_both_covered(law, update, gross):
    model, covered = pb.Regression("y ~ x", family="poisson" if law == "counts" else "gaussian"), []
    for seed in range(12):
        table = rows(law, seed)
        table.loc[: gross - 1, "y"] += 50
        posterior = quiet_fit(model, table, update, draws=400)
        covered.append(coverage(posterior.predict(NEW), law))
    # At one x, a data set's coverage has an sd of up to 0.05. So 0.89 is four standard errors below 0.95.
    assert 0.92 < np.mean(covered) < 0.98
    assert np.mean(covered, axis=0).min() > 0.89
    if law == "uneven":
        assert coverage(posterior.predict(NEW, conformal=False), law).min() < 0.89


def test_the_familys_own_interval_is_kept_where_it_is_right():
    fits = [quiet_fit("y ~ x", line(seed=seed), CALIBRATED, draws=400) for seed in range(12)]
    assert sum(fit.predict(NEW).equals(fit.predict(NEW, conformal=False)) for fit in fits) >= 10


def test_samples_the_plot_and_a_loaded_fit_have_the_same_noise(tmp_path):
    posterior = quiet_fit("y ~ x", rows("uneven", 0), CALIBRATED)
    predicted, samples = posterior.predict(NEW), posterior.sample_predictive(NEW)
    posterior.save(tmp_path / "fit.nc")
    band = posterior.plot("fit").axes[0].collections[0].get_paths()[0].vertices
    at_zero = band[np.abs(band[:, 0]) == np.abs(band[:, 0]).min(), 1]

    inside = (samples >= predicted["lower"].to_numpy()) & (samples <= predicted["upper"].to_numpy())
    np.testing.assert_allclose(inside.mean(axis=0), 0.95, atol=0.015)
    np.testing.assert_allclose(samples.std(axis=0), predicted["sd"], rtol=0.06)
    np.testing.assert_allclose(
        [at_zero.min(), at_zero.max()], predicted.loc[1, ["lower", "upper"]], atol=0.15
    )
    pd.testing.assert_frame_equal(pb.load(tmp_path / "fit.nc").predict(NEW), predicted, check_exact=True)
    pd.testing.assert_frame_equal(posterior.predict(NEW[2:]), predicted[2:])


def test_conformal_intervals_follow_the_local_spread():
    fits = [quiet_fit("y ~ x", rows("uneven", seed), draws=1000) for seed in range(12)]
    covered = [coverage(fit.predict(NEW, conformal=True), "uneven") for fit in fits]
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.03)


def level(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 9)), 1.0), obs=y)


def test_a_functions_noise_follows_its_arguments_and_never_its_response():
    table = rows("uneven", 0).assign(y=lambda t: t["y"] - t["x"])
    posterior = quiet_fit(level, table, CALIBRATED, draws=1000)
    predicted = posterior.predict(NEW.assign(y=0.0))
    np.testing.assert_allclose(predicted["sd"], LAWS["uneven"](NEW["x"]).std(), rtol=0.3)
    pd.testing.assert_frame_equal(posterior.predict(NEW.assign(y=9.0)), predicted)


@pytest.mark.parametrize("count", [40, 200])
def test_the_stored_quantiles_cover_exponential_tails(count):
    rng, none = np.random.default_rng(0), np.zeros(count, dtype=bool)
    shapes = [Shape.of(rng.laplace(size=count), np.ones(count), none, none) for _ in range(500)]
    levels = np.array([0.005, 0.025, 0.25, 0.975, 0.995])
    reached = stats.laplace.cdf([shape.quantiles(levels) for shape in shapes])
    assert np.all(np.abs(reached.mean(axis=0) - levels) < 4 * reached.std(axis=0) / np.sqrt(500) + 0.001)
