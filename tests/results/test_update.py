"""Adding rows to a fit."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import assert_moments, line

import postbayes as pb
from postbayes import losses
from postbayes._report import repeat

FIRST, MORE = (
    line(100),
    line(100, seed=1).assign(x=lambda t: 3 * t.x + 2, y=lambda t: 1 + 2 * t.x + 3 * np.sin(t.index)),
)


def moments(posterior, names):
    return {name: (posterior.draws[old].mean(), posterior.draws[old].std()) for name, old in names.items()}


def test_priors_unit_and_formula_state_are_frozen(tmp_path):
    update = pb.Gibbs(losses.Beta(), rate=1)
    first = pb.fit("y ~ scale(x)", FIRST, update, seed=0)

    second = first.update(MORE)

    assert (second.info["priors"], second.info["unit"]) == (first.info["priors"], first.info["unit"])
    assert list(second.weights.index) == list(range(200))
    whole = pd.concat([FIRST, MORE]).assign(z=lambda t: (t.x - FIRST.x.mean()) / FIRST.x.std())
    at_once = pb.fit(
        "y ~ z", whole, pb.Gibbs(losses.Beta(unit=first.info["unit"]), rate=1), seed=1, draws=16000
    )
    assert_moments(second, moments(at_once, {"Intercept": "Intercept", "scale(x)": "z"}))

    second.save(tmp_path / "fit.nc", data=True)
    again = pb.load(tmp_path / "fit.nc").update(MORE.head(10))
    assert (again.info["rows"], again.info["priors"]) == (210, first.info["priors"])


def test_new_groups_join_and_new_categories_are_refused():
    sleep = pb.datasets.load("sleepstudy").astype({"Subject": int})
    priors = {"sigma": dist.HalfNormal(50.0), "sd(Intercept|Subject)": dist.HalfNormal(50.0)}
    model = pb.Regression("Reaction ~ Days + (1|Subject)", priors=priors)

    second = pb.fit(model, sleep[90:], seed=0).update(sleep[:90])

    at_once = pb.fit(model, sleep, seed=1, draws=16000).summary()
    names = ["Days", "sd(Intercept|Subject)", "Intercept|Subject[308]", "Intercept|Subject[372]"]
    assert_moments(second, {name: tuple(at_once.loc[name, ["mean", "sd"]]) for name in names})
    with pytest.raises(pb.DataError, match='"308"'):
        pb.fit("Reaction ~ factor(Subject)", sleep[160:], seed=0).update(sleep[:10])


def normal_mean(y, sd):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1)), sd), obs=y)


def test_a_numpyro_model_with_frequencies():
    first = pb.fit(normal_mean, {"y": [2.0, 3.0], "sd": 2.0}, pb.Power(0.5), frequency=[1, 2], seed=0)

    second = first.update({"y": [1.0, 5.0, 4.0]}, frequency=[3, 1, 1])

    precision = 1 + 0.5 * 8 / 4
    assert "added rows to one of 3 rows" in repeat.code({"": second}, None, None)
    assert_moments(second, {"mu": (0.5 * 20 / 4 / precision, precision**-0.5)})
    with pytest.raises(pb.DataError, match="frequency"):
        first.update({"y": [1.0]})
    with pytest.raises(pb.DataError, match='"sd" cannot be joined'):
        first.update({"y": [1.0], "sd": 3.0}, frequency=[1])


def test_a_numpyro_models_unit_is_frozen():
    first = pb.fit(normal_mean, {"y": FIRST.x, "sd": 1.0}, pb.Gibbs(losses.Beta(), rate=1), seed=0)
    assert first.update({"y": 2 * FIRST.x}).info["unit"] == first.info["unit"]


def test_a_prior_that_reads_the_data_is_reported():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(y.mean(), 1)), 1), obs=y)

    with pytest.warns(pb.FitWarning, match="prior depends on the data"):
        pb.fit(model, {"y": [2.0, 3.0]}, seed=0).update({"y": [9.0]})
