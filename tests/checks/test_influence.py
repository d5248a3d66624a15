"""Influence against quadrature and real refits."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from oracles import line, quiet_fit

import postbayes as pb

TINY = np.array([-0.8, 0.3, 0.9, 1.1, 1.6, 2.2, 10])


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(0, 2)), 1), obs=y)


# The slope of the posterior mean in the share of the data that moves to 3 and to 50, by quadrature.
@pytest.mark.parametrize(
    ("loss", "expected"),
    [(pb.losses.Log(), [0.78620690, 46.16551724]), (pb.losses.Beta(0.25, unit=1), [1.77036825, -0.07311858])],
)
def test_influence_is_the_influence_function_over_n(loss, expected):
    posterior = quiet_fit(location, {"y": TINY}, pb.Gibbs(loss, 1.0), draws=40_000)

    table = pb.influence(posterior, [3, 50])

    assert table.index.tolist() == [3, 50]
    assert (7 * table["theta"]).tolist() == pytest.approx(expected, rel=0.05, abs=0.02)


@pytest.mark.parametrize("update", [pb.Bayes(), pb.Gibbs(pb.losses.Log())])
def test_a_regression_moves_as_least_squares_does_whatever_the_calibration(update):
    table = line()
    table["y"] = 1 + 2 * table["x"] + (table["y"] - 1 - 2 * table["x"]) * (0.2 + table["x"] ** 2)
    row, ols = table["x"].idxmax(), sm.OLS(table["y"], sm.add_constant(table["x"])).fit()
    residuals = np.array([-2.0, 3.0])
    expected = np.outer(residuals, ols.normalized_cov_params @ [1, table["x"][row]])

    shifts = pb.influence(
        quiet_fit("y ~ x", table, update, draws=20_000), ols.fittedvalues[row] + residuals, row=row
    )

    assert list(shifts) == ["Intercept", "x", "sigma"]
    np.testing.assert_allclose(shifts[["Intercept", "x"]], expected, rtol=0.1)


def test_the_default_row_is_typical_and_a_robust_curve_levels_off():
    table = line()

    shifts = pb.influence(quiet_fit("y ~ x", table, pb.Robust()), [*np.linspace(-4, 6, 21), 1e3, 1e6])

    assert 0.4 < (table["x"].abs() < abs(table["x"][shifts.attrs["row"]])).mean() < 0.6
    np.testing.assert_allclose(shifts.loc[1e3], shifts.loc[1e6])
    assert abs(shifts.loc[1e6, "Intercept"]) < shifts["Intercept"].abs().max() / 10


def test_influence_refuses_what_it_cannot_answer():
    model = pb.Regression("breaks ~ wool + tension", family="poisson")
    posterior = quiet_fit(model, pb.datasets.load("warpbreaks"))

    for values, words in [
        ([3, 2.5, -1], '"2.5" and "-1.0"'),
        ([np.nan], "finite"),
        ([], "finite"),
        (["a"], "finite"),
    ]:
        with pytest.raises(pb.DataError, match=words):
            pb.influence(posterior, values)
    with pytest.raises(pb.DataError, match="label 99"):
        pb.influence(posterior, [1], row=99)
