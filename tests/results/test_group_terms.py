"""What users see of a fit with group terms: predictions, the printout and the summary."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from oracles import quiet_fit, warnings_ignored
from scipy import special, stats

import postbayes as pb
from postbayes._data.formulas import FittedFormula, Formula
from postbayes._engines import convergence
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.noise.learning import Noise, Shape
from postbayes._models.noise.spread import Spread, Term
from postbayes._models.regression.forecaster import LinearForecaster
from postbayes._results import display, noise
from postbayes._results.groups import describe_groups
from postbayes._updates.base import Outcome

DAYS = pd.DataFrame({"Days": [0.0, 9.0]})
TABLE = pd.DataFrame({"y": [0, 1, 1, 0], "x": [0.0, 1, 2, 4], "a": list("ppqq"), "b": list("uvuv")})
COUNT = 4000


@pytest.fixture(scope="module")
def sleep():
    return quiet_fit("Reaction ~ Days + (Days|Subject)", pb.datasets.load("sleepstudy"))


def population_of(posterior):
    """The mean and the variance of a row from an unknown subject, shaped (draws, days)."""
    draws, days = {name: values[:, None] for name, values in posterior.draws.items()}, DAYS["Days"].to_numpy()
    level, slope = draws["sd(Intercept|Subject)"], draws["sd(Days|Subject)"] * days
    between = level**2 + slope**2 + 2 * draws["cor(Intercept,Days|Subject)"] * level * slope
    return draws["Intercept"] + draws["Days"] * days, between + draws["sigma"] ** 2


def forecaster(formula, family="gaussian", link="identity", groups="own"):
    return LinearForecaster(FittedFormula.learn(Formula(formula), TABLE)[0], family, link, (), groups=groups)


def constant(**values):
    """Draws that are all the same, of a model whose groups are those of `a` and `a:b`."""
    known = {
        "Intercept": 0.5,
        "sigma": 1.0,
        "Intercept|a": [1.0, -1.0],
        "Intercept|a:b": [0.1, 0.2, 0.3, 0.4],
    }
    known |= {f"sd(Intercept|{factor.replace('_', ':')})": sd for factor, sd in values.items()}
    return {name: np.repeat([value], COUNT, axis=0) for name, value in known.items()}


def test_fitted_and_typical_subjects_agree_with_lme4(sleep):
    # lme4 1.1-31: predict(lmer(Reaction ~ Days + (Days|Subject), sleepstudy), new), and with re.form=NA.
    own = sleep.predict(DAYS.assign(Subject=308), mean=True)
    typical = sleep.predict(DAYS, mean=True, groups="typical")
    assert (abs(own["mean"] - [253.6637, 430.66]) < 0.15 * own["sd"]).all()
    assert (abs(typical["mean"] - [251.4051, 345.6107]) < 0.1 * typical["sd"]).all()


def test_an_unknown_subject_has_the_normal_mixture_of_the_draws(sleep):
    means, variances = population_of(sleep)
    law = stats.norm(means, np.sqrt(variances))

    average = sleep.predict(DAYS, mean=True, groups="population")
    np.testing.assert_allclose(average[["mean", "sd"]].T, [means.mean(axis=0), means.std(axis=0)])
    for groups in ("population", "new"):
        row = sleep.predict(DAYS.assign(Subject=308), groups=groups)
        np.testing.assert_allclose(row["sd"], np.sqrt(variances.mean(axis=0) + means.var(axis=0)), rtol=0.04)
        levels = [law.cdf(row[end].to_numpy()).mean(axis=0) for end in ("lower", "upper")]
        np.testing.assert_allclose(levels, [[0.025] * 2, [0.975] * 2], atol=0.01)

    far = DAYS.assign(Reaction=[100.0, 650.0])
    expected = np.log(law.pdf(far["Reaction"].to_numpy()).mean(axis=0))
    np.testing.assert_allclose(sleep.log_score(far, groups="population"), expected, atol=0.01)


def test_rows_share_a_new_group_but_not_the_population(sleep):
    twice = {"Days": [9.0, 9.0]}
    means, variances = (values[:, 1] for values in population_of(sleep))
    total = variances.mean() + means.var()
    for groups, shared in [("new", total - np.mean(sleep.draws["sigma"] ** 2)), ("population", means.var())]:
        correlation = np.corrcoef(sleep.sample_predictive(twice, groups=groups).T)[0, 1]
        assert correlation == pytest.approx(shared / total, abs=0.06)


def test_an_absent_column_gives_the_population_and_a_warning(sleep):
    with pytest.warns(pb.FitWarning, match='no column "Subject".* population of "Subject"'):
        absent = sleep.predict(DAYS)
    pd.testing.assert_frame_equal(absent, sleep.predict(DAYS.assign(Subject=np.nan), groups="population"))
    with pytest.raises(pb.DataError, match='no column "Days"'):
        sleep.predict({"Subject": [308]}, groups="population")
    with pytest.raises(pb.DataError, match="groups that were fitted"):
        sleep.predict(DAYS, groups="typical", conformal=True)


def test_groups_is_checked(sleep):
    with pytest.raises(pb.ModelError, match="population"):
        sleep.predict(DAYS, groups="populaton")
    with pytest.raises(pb.ModelError, match="needs a formula with a group term"):
        replace(sleep._result.draws_predictor, forecaster=forecaster("y ~ x")).with_groups("new")


def test_a_column_that_is_also_a_predictor_is_needed():
    with pytest.raises(pb.DataError, match='no column "x"'):
        forecaster("y ~ x + (1|x)", groups="typical").forecast({}, {"a": ["p"]}, response=False, seed=0)


@pytest.mark.parametrize("sd", [0.5, 6.0])
@pytest.mark.parametrize(
    ("family", "link", "inverse"),
    [
        ("poisson", "log", np.exp),
        ("lognormal", "identity", np.exp),
        ("bernoulli", "logit", special.expit),
        ("bernoulli", "probit", special.ndtr),
        ("bernoulli", "cloglog", lambda eta: -np.expm1(-np.exp(eta))),
    ],
)
def test_a_known_school_is_averaged_over_its_classes(family, link, inverse, sd):
    model = forecaster("y ~ (1|a/b)", family, link)
    forecast = model.forecast(constant(a=9.0, a_b=sd), {"a": ["p", "q"]}, response=False, seed=0)

    shift = forecast.effects.at(np.arange(2), "centre")["effect"][:, 0]

    white = np.linspace(-15, 15, 30_001)[:, None]
    expected = 0.001 * np.sum(stats.norm.pdf(white) * inverse(np.array([1.5, -0.5]) + sd * white), axis=0)
    np.testing.assert_allclose(inverse(0.5 + shift), expected, rtol=1e-5)


def test_the_inverse_link_has_no_population_mean():
    model = forecaster("y ~ (1|a)", "gamma", "inverse", "population")
    with pytest.raises(pb.ModelError, match="does not exist"):
        model.forecast(constant(a=1.0), TABLE, response=False, seed=0)


def test_a_new_group_takes_the_noise_of_any_fitted_one():
    levels = special.expit(np.linspace(-9, 9, 73))
    normal = Shape(tuple(levels), tuple(special.ndtri(levels)), (0.0, 0.0), 10.0)
    by_group = Term("group a", "levels", levels=(0, 1), coefficients=(0.0, np.log(5)))
    learnt = Noise(Spread(0.0, (by_group,), (-9.0, 9.0)), normal, False, False, False, (-np.inf, np.inf))
    model, new = forecaster("y ~ (1|a)"), {"a": ["p", "q", "new"]}
    forecast = model.forecast(constant(a=2.0), new, response=False, seed=0)

    with float64():
        table = noise.interval_table(learnt, model.spread_variables(forecast, new), forecast, 0.95, 0)

    np.testing.assert_allclose(table["sd"], [1, 5, np.sqrt(4 + (1 + 25) / 2)], rtol=0.06)


@pytest.mark.parametrize(
    ("formula", "family", "link", "shares", "words"),
    [
        ("y ~ (1|a)", "gaussian", "identity", [4 / 5], "Intraclass correlation: 0.800"),
        ("y ~ (1|a/b)", "gaussian", "identity", [4 / 14, 9 / 14], "a:b 0.643"),
        ("y ~ (1|a)", "lognormal", "identity", [4 / 5], "on the log scale"),
        ("y ~ (1|a)", "bernoulli", "logit", [4 / (4 + stats.logistic.var())], "latent logit scale"),
        ("y ~ (1|a)", "binomial", "cloglog", [4 / (4 + stats.gumbel_l.var())], "latent cloglog scale"),
        ("y ~ (1|a)", "poisson", "log", [], ""),
        ("y ~ (1|a)", "gaussian", "log", [], ""),
        ("y ~ (x|a)", "gaussian", "identity", [], ""),
    ],
)
def test_intraclass_correlations(formula, family, link, shares, words):
    record = Record()
    describe_groups(forecaster(formula, family, link), Outcome(constant(a=2.0, a_b=3.0), pd.Series()), record)
    assert [share["mean"] for share in record.choices.get("icc", {}).values()] == pytest.approx(shares)
    assert words in "".join(display.explain_icc(record.choices))


def test_the_printout_counts_the_groups_and_leaves_out_their_effects(sleep):
    for shown in (repr(sleep), sleep._repr_html_()):
        assert "180 rows (18 groups of Subject); the ordinary posterior" in shown
        assert "sd(Days|Subject)" in shown
        assert "[308]" not in shown


@pytest.mark.parametrize("chains", [4, 1])
def test_the_summary_diagnoses_the_effects(sleep, chains):
    effects = sleep.draws["Days|Subject"]
    table = replace(sleep._result, chains=chains).summary().filter(like="Days|Subject[", axis=0)
    np.testing.assert_allclose(table["mean"], effects.mean(axis=0))
    np.testing.assert_allclose(table["upper"], np.quantile(effects, 0.975, axis=0))
    np.testing.assert_allclose(table.iloc[:, 4:].T, convergence.diagnose(effects.reshape(chains, -1, 18)))


def test_a_prediction_does_not_build_every_draw_of_the_whole_vector():
    update = pb.Calibrated()
    posterior = quiet_fit(
        "Reaction ~ Days + (Days|Subject)", pb.datasets.load("sleepstudy"), update, draws=600
    )
    posterior.predict(DAYS, groups="population")
    assert "on_rows" not in vars(posterior._result.rows._outcome)


def test_a_loaded_fit_predicts_prints_and_summarises_alike(sleep, path):
    sleep.save(path)
    loaded = pb.load(path)
    assert repr(loaded) == repr(sleep)
    pd.testing.assert_frame_equal(loaded.summary(), sleep.summary())
    with warnings_ignored():
        pd.testing.assert_frame_equal(loaded.predict(DAYS), sleep.predict(DAYS))
