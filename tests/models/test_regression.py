"""Families, priors and group effects against other software, and tables that commonly break regressions."""

from fractions import Fraction

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars
import pytest
import statsmodels.api as sm
from oracles import assert_moments, grid_moments, line, quiet_fit, warnings_ignored
from scipy import special, stats
from statsmodels.miscmodels.tmodel import TLinearModel

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._engines import modes
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._engines.target import Target
from postbayes._models.kinds import bind
from postbayes._models.regression.widening import widen_priors

N = 2000
X = np.random.default_rng(0).uniform(-1, 1, N)
DESIGN = sm.add_constant(X)
CALIBRATED = pb.Gibbs(pb.losses.Log())
links, families = sm.families.links, sm.families


def assert_near_likelihood_fit(posterior, names, fit):
    """With 2000 rows the posterior is the likelihood's Normal approximation, to about a tenth of an sd."""
    moments = zip(np.ravel(fit.params, "F"), np.ravel(fit.bse, "F"), strict=True)
    assert_moments(posterior, dict(zip(names, moments, strict=False)), mean_in_sds=0.2)


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("family", "link", "theirs", "simulate"),
    [
        ("gaussian", "log", families.Gaussian(links.Log()), lambda r: r.normal(np.exp(1 + X), 0.5)),
        ("gamma", None, families.Gamma(links.Log()), lambda r: r.gamma(4, np.exp(1 + X) / 4)),
        ("gamma", "inverse", families.Gamma(), lambda r: r.gamma(4, 1 / (2 + X) / 4)),
        ("poisson", None, families.Poisson(), lambda r: r.poisson(np.exp(1 + X))),
        ("poisson", "identity", families.Poisson(links.Identity()), lambda r: r.poisson(5 + 3 * X)),
        ("bernoulli", None, families.Binomial(), lambda r: r.binomial(1, special.expit(1 + X))),
        ("bernoulli", "probit", families.Binomial(links.Probit()), lambda r: r.binomial(1, special.ndtr(X))),
        (
            "bernoulli",
            "cloglog",
            families.Binomial(links.CLogLog()),
            lambda r: r.binomial(1, special.expit(X)),
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_families_agree_with_statsmodels(family, link, theirs, simulate):
    y = simulate(np.random.default_rng(1))
    fit = sm.GLM(y, DESIGN, theirs).fit()

    posterior = pb.fit(pb.Regression("y ~ x", family=family, link=link), {"x": X, "y": y}, seed=0)

    assert_near_likelihood_fit(posterior, ["Intercept", "x"], fit)
    predicted = posterior.predict({"x": X[:3]}, mean=True)
    assert np.all(np.abs(predicted["mean"] - fit.predict(DESIGN[:3])) < 0.25 * predicted["sd"])


def test_student():
    y = 1 + X + 0.5 * np.random.default_rng(1).standard_t(3, N)
    fit = TLinearModel(y, DESIGN).fit(start_params=[1, 1, 3, 0.5], method="bfgs", disp=0)
    posterior = pb.fit(pb.Regression("y ~ x", family="student"), {"x": X, "y": y}, seed=0)
    assert_near_likelihood_fit(posterior, ["Intercept", "x"], fit)
    assert abs(posterior.draws["nu"].mean() - fit.params[2]) < 0.5 * fit.bse[2]


def test_lognormal_is_a_gaussian_on_the_log_scale_but_scores_the_response_itself():
    table = line().assign(y=lambda t: np.exp(t.y / 3))
    ours, logged = (
        pb.fit(pb.Regression("y ~ x", family="lognormal"), table, seed=0),
        pb.fit("log(y) ~ x", table, seed=0),
    )
    assert_moments(ours, {name: (row["mean"], row["sd"]) for name, row in logged.summary().iterrows()})
    np.testing.assert_allclose(ours.log_score(table), logged.log_score(table) - np.log(table.y), atol=0.05)


def test_negative_binomial_with_an_offset():
    rng = np.random.default_rng(1)
    exposure = rng.uniform(1, 30, N)
    y = rng.negative_binomial(2, 2 / (2 + exposure * np.exp(X - 1)))
    fit = sm.NegativeBinomial(y, DESIGN, exposure=exposure).fit(disp=0)

    model = pb.Regression("y ~ x + offset(log(t))", family="negative_binomial")
    posterior = pb.fit(model, {"x": X, "y": y, "t": exposure}, seed=0)

    assert_near_likelihood_fit(posterior, ["Intercept", "x"], fit)
    assert np.mean(1 / posterior.draws["size"]) == pytest.approx(fit.params[2], abs=0.3 * fit.bse[2])
    means = posterior.predict({"x": [0, 0], "t": [1, 10]})["mean"]
    assert means[1] == pytest.approx(10 * means[0])


def test_binomial():
    rng = np.random.default_rng(1)
    trials = rng.integers(1, 30, N)
    wins = rng.binomial(trials, special.expit(X))
    fit = sm.GLM(np.column_stack([wins, trials - wins]), DESIGN, families.Binomial()).fit()

    posterior = pb.fit(
        pb.Regression("wins | trials(n) ~ x", family="binomial"), {"x": X, "wins": wins, "n": trials}, seed=0
    )

    assert_near_likelihood_fit(posterior, ["Intercept", "x"], fit)
    assert posterior.predict({"x": [0], "n": [100]})["mean"][0] == pytest.approx(
        100 * special.expit(fit.params[0]), abs=0.1
    )
    with pytest.raises(pb.DataError, match="trials"):
        posterior.predict({"x": [0]})


def test_categorical():
    codes = np.argmax(np.outer(X, [0, 1, -1]) + np.random.default_rng(1).gumbel(size=(N, 3)), axis=1)
    fit = sm.MNLogit(codes, DESIGN).fit(disp=0)
    table = pd.DataFrame({"x": X, "y": np.array(["ash", "elm", "oak"])[codes]})

    posterior = pb.fit(pb.Regression("y ~ x", family="categorical"), table, seed=0)

    assert_near_likelihood_fit(posterior, ["Intercept[elm]", "x[elm]", "Intercept[oak]", "x[oak]"], fit)
    predicted = posterior.predict(table[:4])
    assert list(predicted) == ["ash", "elm", "oak"]
    np.testing.assert_allclose(predicted, fit.predict(DESIGN[:4]), atol=0.003)
    np.testing.assert_allclose(
        np.exp(posterior.log_score(table[:4])), predicted.to_numpy()[range(4), codes[:4]]
    )


def test_bounded_priors_apply_on_the_users_scale():
    x, y = np.array([10.0, 11, 12, 13, 14, 15]), np.array([2.1, 1.2, 2.6, 1.4, 2.0, 1.7])
    priors = {"Intercept": dist.Uniform(0, 3), "x": dist.HalfNormal(0.1), "sigma": dist.Gamma(8, 10)}

    def log_density(a, b, s):
        rows = stats.norm.logpdf(y, a[..., None] + b[..., None] * x, s[..., None]).sum(axis=-1)
        return rows - 50 * b**2 + stats.gamma.logpdf(s, 8, scale=0.1)

    middles = (np.arange(60) + 0.5) / 60
    exact = grid_moments(log_density, Intercept=3 * middles, x=0.3 * middles, sigma=2 * middles)
    assert_moments(pb.fit(pb.Regression("y ~ x", priors=priors), {"x": x, "y": y}, seed=0, draws=8000), exact)


def test_correlated_group_effects_against_the_marginal_likelihood():
    """With the coefficients and sigma pinned down by their priors, the rest is a three-dimensional integral."""
    rng, x = np.random.default_rng(3), np.array([-1.0, 0, 1, 2])
    z = np.column_stack([np.ones(4), x])
    y = rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.3]], 8) @ z.T + rng.normal(size=(8, 4))

    def log_density(first, second, correlation):
        cross = first * second * correlation
        between = np.stack([first**2, cross, cross, second**2], axis=-1).reshape(*first.shape, 2, 2)
        covariance = z @ between @ z.T + np.eye(4)
        fit = (
            np.einsum("gi,...ij,gj->...", y, np.linalg.inv(covariance), y)
            + 8 * np.linalg.slogdet(covariance)[1]
        )
        return -fit / 2 - (first**2 + second**2) / 2 + 1.5 * np.log1p(-(correlation**2))

    middles = (np.arange(36) + 0.5) / 36
    axes = {"sd(Intercept|g)": 3 * middles, "sd(x|g)": 2.5 * middles, "cor(Intercept,x|g)": 2 * middles - 1}
    priors = dict.fromkeys(list(axes)[:2], dist.HalfNormal(1.0)) | {"cor(Intercept, x | g)": dist.LKJ(2, 2.5)}
    priors |= {"Intercept": dist.Normal(0, 0.001), "sigma": dist.Uniform(0.999, 1.001)}
    table = {"x": np.tile(x, 8), "y": y.ravel(), "g": np.repeat(list("abcdefgh"), 4)}

    posterior = pb.fit(pb.Regression("y ~ 1 + (x|g)", priors=priors), table, seed=0, draws=8000)

    assert_moments(posterior, grid_moments(log_density, **axes))
    assert "x|g[c]" in posterior.summary().index


def test_the_prior_on_three_correlations_is_lkj():
    """With sds far below the noise the rows say nothing, so each correlation is a Beta(3/2, 3/2) on (-1, 1)."""
    table = line(60).assign(w=lambda t: np.sin(t.index), g=lambda t: t.index % 4)
    priors = {f"sd({name}|g)": dist.Uniform(1e-4, 2e-4) for name in ("Intercept", "x", "w")}
    posterior = pb.fit(pb.Regression("y ~ (x + w|g)", priors=priors), table, seed=0)
    assert_moments(
        posterior,
        {f"cor({pair}|g)": (0, 0.5) for pair in ("Intercept,x", "Intercept,w", "x,w")},
        sd_share=0.05,
    )


def test_a_new_group_gets_one_effect_from_the_population():
    sleep = pb.datasets.load("sleepstudy")
    posterior = pb.fit("Reaction ~ Days + (Days|Subject)", sleep, seed=0)
    draws, new = posterior.draws, pd.DataFrame({"Days": [5, 5, 5, 5], "Subject": [999, 999, 998, 308]})
    first, second, correlation = (
        draws[name] for name in ["sd(Intercept|Subject)", "sd(Days|Subject)", "cor(Intercept,Days|Subject)"]
    )
    between = np.mean(first**2 + 25 * second**2 + 10 * correlation * first * second)

    with pytest.warns(pb.FitWarning, match='new to the fit.*"999"'):
        means, rows = posterior.predict(new, mean=True), posterior.sample_predictive(new)

    assert means.sd[0] ** 2 == pytest.approx(
        between + np.var(draws["Intercept"] + 5 * draws["Days"]), rel=0.1
    )
    assert np.cov(rows.T)[0, 1] == pytest.approx(means.sd[0] ** 2, rel=0.1)
    assert abs(np.corrcoef(rows.T)[0, 2]) < 0.12
    own = (
        draws["Intercept"]
        + draws["Intercept|Subject"][:, 0]
        + 5 * (draws["Days"] + draws["Days|Subject"][:, 0])
    )
    assert means["mean"][3] == pytest.approx(own.mean())


@pytest.mark.parametrize(
    ("term", "update"),
    [("(Days|Subject)", pb.Power(0.5)), ("(1|Subject)", pb.Variational(rate=0.5, guide="full-rank"))],
)
def test_a_low_rate_with_group_effects_warns(term, update):
    posterior = quiet_fit(f"Reaction ~ Days + {term}", pb.datasets.load("sleepstudy"), update)
    assert "shrinks the group sds" in posterior.info["warnings"][0]


def test_dropna_removes_the_same_rows_from_everything():
    table = line(202).assign(unused=np.nan, shift=lambda t: t.index / 50, copies=lambda t: 1 + t.index % 2)
    table.loc[2, "y"] = table.loc[5, "x"] = np.nan
    formula = "y ~ x + offset(shift)"
    with pytest.raises(pb.DataError, match=r'(?s)"y".*"x"|"x".*"y"'):
        pb.fit(formula, table)

    dropped = pb.fit(formula, table, dropna=True, frequency=table.copies.to_numpy(), seed=0)

    clean = pb.fit(formula, table.drop([2, 5]), frequency="copies", seed=0)
    np.testing.assert_array_equal(dropped.draws["x"], clean.draws["x"])
    assert dropped.info["rows_dropped"] == 2
    assert list(table.index.difference(dropped.weights.index)) == [2, 5]


def test_a_series_beside_the_table_is_matched_by_label():
    table = line()
    copies = pd.Series(1 + (table.x > 0), name="copies")
    shuffled = pb.fit("y ~ x", table, frequency=copies.sample(frac=1, random_state=0), seed=0)
    np.testing.assert_array_equal(
        shuffled.draws["x"], pb.fit("y ~ x", table, frequency=copies, seed=0).draws["x"]
    )


def test_every_kind_of_table_gives_the_same_fit(tmp_path):
    table = line().assign(x=lambda t: np.round(10 * t.x), kind=["a", "b"] * 100)
    table.to_csv(tmp_path / "table.csv", index=False)
    expected = pb.fit("y ~ x + kind", table, seed=0).draws["x"]
    columns = table.to_dict("list")
    others = [
        table.astype({"x": "Int64", "kind": "category"}),
        table.astype({"x": "float32", "kind": "string"}),
    ]
    for each in [*others, table.astype(object), columns, polars.DataFrame(columns), tmp_path / "table.csv"]:
        np.testing.assert_allclose(pb.fit("y ~ x + kind", each, seed=0).draws["x"], expected, rtol=1e-9)


def test_binary_responses_in_any_spelling():
    table, model = line(), pb.Regression("y ~ x", family="bernoulli")
    high = (table.y > 1).to_numpy()
    spellings = {
        "1": high.astype(int),
        "True": high,
        "yes": np.where(high, "yes", "no"),
        "Yes": np.where(high, "Yes", "no"),
    }
    fits = {level: pb.fit(model, table.assign(y=y), seed=0) for level, y in spellings.items()}
    for level, posterior in fits.items():
        np.testing.assert_array_equal(posterior.draws["x"], fits["1"].draws["x"])
        assert f'"y" is {level}' in repr(posterior)
        scores = posterior.log_score(table.assign(y=spellings[level])[high])
        np.testing.assert_allclose(np.exp(scores), posterior.predict(table[high])["mean"])
    with pytest.raises(pb.DataError, match='"a", "b" and "c"'):
        pb.fit(model, table.assign(y=list("abca") * 50))


def test_separation_gives_a_finite_posterior_and_a_warning():
    table = {"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1]}
    with pytest.warns(pb.FitWarning, match='separation.*"x".*prior decides'):
        posterior = pb.fit(pb.Regression("y ~ x", family="bernoulli"), table, seed=0)
    assert 0.5 < posterior.draws["x"].mean() < 10
    with pytest.raises(pb.FitError, match="separated"):
        pb.fit(pb.Regression("y ~ x", family="bernoulli", priors="flat"), table)


def test_an_all_zero_binary_response_fits_with_a_warning():
    with pytest.warns(pb.FitWarning, match="in every row|separation"):
        posterior = pb.fit(pb.Regression("y ~ x", family="bernoulli"), line().assign(y=0), seed=0)
    assert posterior.predict({"x": [0]})["mean"][0] < 0.01


def test_collinear_predictors_are_named_and_their_sum_is_right():
    table = line().assign(cm=lambda t: 2.54 * t.x)
    with pytest.warns(pb.FitWarning, match='"x" and "cm" are collinear'):
        draws = pb.fit("y ~ x + cm", table, seed=0).draws
    alone = pb.fit("y ~ x", table, seed=0).draws["x"]
    assert abs(np.mean(draws["x"] + 2.54 * draws["cm"]) - alone.mean()) < 0.1 * alone.std()
    with pytest.raises(pb.ModelError, match="collinear"):
        pb.fit(pb.Regression("y ~ x + cm", priors="flat"), table)


def test_default_priors_do_not_hold_back_nearly_collinear_powers():
    year = np.arange(1900.0, 2100)
    table = pd.DataFrame(
        {"year": year, "y": ((year - 2000) / 50) ** 2 + np.random.default_rng(0).normal(size=200)}
    )
    fit = sm.OLS(table.y, np.vander(year - 2000, 3)).fit()
    assert_moments(
        pb.fit("y ~ year + I(year^2)", table, seed=0), {"I(year^2)": (fit.params.iloc[0], fit.bse.iloc[0])}
    )


def test_a_timestamp_predictor_and_a_response_that_float32_would_flatten():
    table = line().assign(x=lambda t: np.round(1000 * t.x))
    near = pb.fit("y ~ x", table, seed=0)
    far = pb.fit("y ~ x", table.assign(x=table.x + 1.7e12, y=table.y + 1e8), seed=0)

    np.testing.assert_allclose(far.draws["x"], near.draws["x"], rtol=1e-4)
    np.testing.assert_allclose(
        far.predict({"x": [1.7e12 + 5]})["mean"] - 1e8, near.predict({"x": [5]})["mean"], atol=1e-4
    )


def test_outliers_barely_move_the_default_priors_of_a_robust_fit():
    def scales(table):
        priors = quiet_fit("Reaction ~ Days", table, pb.Robust(), draws=40).info["priors"]
        return np.array(
            [float(priors[name].split(", ")[-1].split(")")[0]) for name in ("Intercept", "Days", "sigma")]
        )

    sleep = pb.datasets.load("sleepstudy")
    spoilt = sleep.assign(Reaction=sleep.Reaction * np.where(sleep.index.isin([9, 48, 87, 129, 168]), 10, 1))
    np.testing.assert_allclose(scales(spoilt), scales(sleep), rtol=0.2)


def costs(n=200):
    """Mostly small, with an sd many times their MAD, and far larger in the tenth of the rows where x is 1."""
    rng = np.random.default_rng(3)
    x = 1.0 * (np.arange(n) % 10 == 0)
    return pd.DataFrame({"x": x, "y": np.exp(3 * x + 2 * rng.normal(size=n)) * (rng.random(n) < 0.8)})


def assert_not_held_back(posterior, table):
    fit = sm.OLS(table.y, sm.add_constant(table.x)).fit(cov_type="HC3")
    assert fit.bse["x"] > 10 * stats.median_abs_deviation(table.y, scale="normal")
    assert abs(posterior.draws["x"].mean() - fit.params["x"]) < 0.25 * fit.bse["x"]


@pytest.mark.parametrize("update", [pb.Bayes(), CALIBRATED], ids=repr)
def test_default_priors_do_not_hold_back_a_mean_of_skewed_data(update, tmp_path):
    posterior = quiet_fit("y ~ x", costs(), update)
    assert_not_held_back(posterior, costs())
    assert float(posterior.info["priors"]["x"].split(", ")[-1][:-1]) > 3 * posterior.draws["x"].std()

    posterior.save(tmp_path / "fit.nc")
    pb.load(tmp_path / "fit.nc", data=costs())._result.rows.fitted("A test")  # It refuses priors that differ.


def test_added_rows_widen_the_priors_that_they_outgrow():
    first, more = line(100).assign(x=lambda t: 1.0 * (t.index % 10 == 0)), costs(100)
    with warnings_ignored():
        posterior = quiet_fit("y ~ x", first, CALIBRATED).update(more, seed=0)
    assert_not_held_back(posterior, pd.concat([first, more], ignore_index=True))


def test_masked_rows_do_not_widen_the_priors():
    table = line()
    table.loc[:4, "y"] = 1e4
    with float64():
        problem = bind("y ~ x", Rows(table), Record())
    masked = problem.with_frequency(1.0 * (table.index.to_numpy() > 4))
    before, whole, without = (
        each.origin.anchors["priors"]["scales"]["x"]
        for each in (problem, widen_priors(problem, "mean"), widen_priors(masked, "mean"))
    )
    assert without == before < whole / 20


def test_default_priors_do_not_hold_back_a_high_quantile():
    update = pb.Gibbs(pb.losses.Quantile(0.8))
    flat = quiet_fit(pb.Regression("y ~ x", priors="flat"), costs(), update).draws["x"]
    assert abs(quiet_fit("y ~ x", costs(), update).draws["x"].mean() - flat.mean()) < 0.25 * flat.std()


def test_the_prior_on_sigma_does_not_inflate_it_when_nearly_all_responses_are_equal():
    table = line().assign(y=lambda t: 1.0 * (t.index < 2))
    scale = np.sqrt(sm.OLS(table.y, sm.add_constant(table.x)).fit().scale)
    assert quiet_fit("y ~ x", table).draws["sigma"].mean() == pytest.approx(scale, rel=0.015)


def exact_least_squares(x, y):
    """Estimates and standard errors from the normal equations in rational arithmetic."""
    x, y = (np.vectorize(Fraction, otypes=[object])(each) for each in (x, y))
    size = x.shape[1]
    system = np.column_stack([x.T @ x, x.T @ y, np.eye(size, dtype=int).astype(object)])
    for pivot in range(size):
        row = system[pivot] / system[pivot, pivot]
        system = system - np.outer(system[:, pivot], row)
        system[pivot] = row
    estimates, left = system[:, size], y - x @ system[:, size]
    variances = left @ left / (len(y) - size) * np.diag(system[:, size + 1 :])
    return estimates.astype(float), np.sqrt(variances.astype(float))


@pytest.mark.parametrize(
    ("low", "high", "degree"), [(2000, 2020, 3), (-8.8, -3.1, 10)], ids=["years", "Filip"]
)
def test_raw_powers_are_not_taken_for_collinear(low, high, degree):
    x = np.linspace(low, high, 200)
    y = np.tanh(8 * (x - x.mean()) / (high - low)) + np.random.default_rng(0).normal(0, 0.003, 200)
    estimates, errors = exact_least_squares(np.vander(x, degree + 1, increasing=True), y)
    posterior = pb.fit(f"y ~ poly(x, {degree}, raw=TRUE)", {"x": x, "y": y}, seed=0)
    assert_moments(posterior, dict(zip(posterior.draws, zip(estimates, errors, strict=True), strict=False)))


@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_a_rounded_copy_and_a_repeated_power_are_collinear_all_the_same(kind):
    table = line().assign(year=lambda t: 2010 + 5 * t.x, cm=lambda t: (2.54 * t.x).astype(kind))
    for right, names in [
        ("x + cm", '"x" and "cm"'),
        ("year + I(year^2) + I(year^3) + I(3 * year^3)", '"I(year^3)" and "I(3 * year^3)"'),
    ]:
        record = Record()
        with float64():
            bind(f"y ~ {right}", Rows(table), record)
        assert record.warnings[0].startswith(f"{names} are collinear")


@pytest.mark.parametrize("update", [CALIBRATED, pb.Bootstrap()], ids=repr)
def test_a_huge_constant_in_the_response_changes_nothing(update):
    far = line().assign(x=lambda t: 1.0 * (t.x > 0), y=lambda t: 1e12 + t.y / 10)
    found, expected = (
        pb.fit("y ~ x", each, update, seed=0).draws for each in (far, far.assign(y=far.y - 1e12))
    )
    for name in ("x", "sigma"):
        assert abs(found[name].mean() - expected[name].mean()) < 0.1 * expected[name].std()
        assert found[name].std() == pytest.approx(expected[name].std(), rel=0.07)


def test_noise_far_below_the_spread_of_the_response_is_not_taken_for_an_exact_fit():
    table = line()
    scale = np.sqrt(sm.OLS(table.y, sm.add_constant(table.x)).fit().scale)
    posterior = pb.fit("y ~ x", table.assign(y=table.y + 1e11 * table.x), seed=0)
    assert posterior.draws["sigma"].mean() == pytest.approx(scale, rel=0.015)


def test_a_climb_that_rounding_stalls_has_converged():
    y = 1e12 + np.random.default_rng(0).normal(0, 0.1, 50)
    mode = modes.find_mode(Staircase(y), np.array([0.3]))
    assert mode.is_maximum
    assert mode.theta[0] / 10 == pytest.approx(np.mean(y - 1e12), abs=2e-4)


class Staircase(Target):
    y: np.ndarray

    def __call__(self, theta):
        return -50 * ((self.y - (1e12 + theta[0] / 10)) ** 2).sum()

    @property
    def cost(self):
        return self.y.size


def test_an_empty_cell_is_named_and_the_others_get_their_means(tmp_path):
    table = line().assign(site=list("aabbc") * 40, arm=list("pqpqp") * 40)
    posterior = pb.fit("y ~ site * arm", table, seed=0)
    assert 'No row has site = "c" and arm = "q"' in repr(posterior).replace("\n", " ")

    posterior.save(tmp_path / "fit.nc")
    means = table.groupby(["site", "arm"], as_index=False).y.mean()
    for each in (posterior, pb.load(tmp_path / "fit.nc")):
        predicted = each.predict(means, mean=True)
        assert np.all(np.abs(predicted["mean"] - means.y) < 0.15 * predicted["sd"])
        with pytest.raises(pb.DataError, match='site = "c" and arm = "q"'):
            each.predict({"site": ["a", "c"], "arm": ["q", "q"]})


def test_rows_with_no_trials_are_as_if_absent():
    trials = np.where(np.arange(N + 68) < N, 10, 0)
    table = pd.DataFrame({"x": np.append(X, [50.0] * 67 + [np.nan]), "n": trials})
    table["wins"] = np.random.default_rng(1).binomial(trials, 0.3)
    model = pb.Regression("wins | trials(n) ~ x", family="binomial")

    posterior = pb.fit(model, table, seed=0)

    np.testing.assert_array_equal(posterior.draws["x"], pb.fit(model, table[:N], seed=0).draws["x"])
    assert posterior.info["rows"] == N
    assert "68 rows with 0 trials" in posterior.info["notes"][0]
    with pytest.raises(pb.DataError, match="from 0 to the number of trials"):
        pb.fit(model, table.dropna().assign(wins=1))


def test_more_coefficients_than_rows():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 9)), rng.normal(size=6)
    design = np.column_stack([np.ones(6), x])
    cov = np.linalg.inv(np.eye(10) + design.T @ design)
    mean = cov @ design.T @ y
    variance = (3 + (y @ y - mean @ np.linalg.solve(cov, mean)) / 2) / (5 + 3 - 1)
    table = pd.DataFrame(x, columns=list("abcdefghi")).assign(y=y)

    posterior = quiet_fit(pb.Regression("y ~ .", priors=pb.NormalInverseGamma(0, 1, 5, 3)), table)
    assert_moments(posterior, {"a": (mean[1], np.sqrt(variance * cov[1, 1]))})


def test_a_column_removed_from_the_dot_is_not_used_and_drops_no_rows():
    table = line().assign(note=[np.nan, 1.0] * 100)
    posterior = pb.fit("y ~ . - note", table, dropna=True, seed=0)
    np.testing.assert_array_equal(posterior.draws["x"], pb.fit("y ~ x", table, seed=0).draws["x"])
    assert len(posterior.predict({"x": [0.0]})) == 1


def test_a_residual_loss_drops_a_gammas_shape_and_refuses_the_lognormal():
    table = line().assign(y=lambda t: np.exp(t.y / 3))
    update = pb.Gibbs(pb.losses.Quantile(0.5))
    gamma = pb.fit(pb.Regression("y ~ x", family="gamma"), table, update, seed=0)
    assert list(gamma.draws) == ["Intercept", "x"]
    assert abs(gamma.predict({"x": [0.0]})["mean"][0] - np.exp(1 / 3)) < 0.15
    with pytest.raises(pb.ModelError, match=r"log\(y\)"):
        pb.fit(pb.Regression("y ~ x", family="lognormal"), table, update)
