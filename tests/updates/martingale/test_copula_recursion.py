"""The copula rules against closed forms, and against an independent float64 implementation.

Its figures agree with the authors' code (edfong/MP), and its posterior sds come from quadrature.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import postbayes as pb
from postbayes._updates.martingale import copula_recursion as recursion
from postbayes._updates.martingale.rows import Future
from postbayes.predictives import Copula

MULTIPLIERS = [5, 9, 13, 17, 23, 29, 31, 37, 47, 59]
POINTS = [10.0, 16.0, 20.0, 23.0, 26.0, 33.0]
CDF = [0.03484646, 0.09471591, 0.3226829, 0.7287394, 0.9277542, 0.9828902]
DENSITY = [0.02876846, 0.007291275, 0.1998146, 0.1265046, 0.01556525, 0.009826259]
SDS = {
    (5000, "cdf"): [0.02915, 0.04867, 0.0813, 0.07695, 0.04252, 0.01998],
    (5000, "density"): [0.01889, 0.003023, 0.04842, 0.03275, 0.007309, 0.008969],
    (None, "cdf"): [0.02939, 0.04907, 0.08197, 0.07758, 0.04287, 0.02015],
    (None, "density"): [0.01908, 0.00305, 0.04885, 0.03304, 0.007376, 0.009063],
}
STANDARD_POINTS = np.array([[0, 0], [-1, -1], [1, 0.5]])


def in_units(table):
    return table.mean() + table.std(ddof=0) * pd.DataFrame(STANDARD_POINTS, columns=table.columns)


@pytest.mark.quick
def test_galaxies_fit(galaxies, fixed_orders):
    fixed_orders(MULTIPLIERS, galaxies)
    given, chosen = (
        pb.fit(None, galaxies, pb.Martingale(Copula(rho)), draws=2, seed=0) for rho in (0.93, None)
    )

    np.testing.assert_allclose(np.exp(given.log_score(POINTS)), DENSITY, rtol=1e-5)
    assert given.info["prequential_score"] + np.log(4.535845) == pytest.approx(-1.279127, rel=1e-5)
    assert chosen.info["rho"] == pytest.approx(0.9506, abs=1e-3)
    assert chosen.info["prequential_score"] + np.log(4.535845) == pytest.approx(-1.269733, rel=1e-5)


@pytest.mark.parametrize(
    ("horizon", "forward", "draws"), [(None, False, 15000), (5000, False, 10000), (5000, True, 1000)]
)
@pytest.mark.usefixtures("optimised")
def test_galaxies_draws_have_the_exact_means_and_sds(
    galaxies, fixed_orders, with_draws, horizon, forward, draws
):
    fixed_orders(MULTIPLIERS, galaxies)
    rule = Copula(0.93)
    posterior = pb.fit(None, galaxies, pb.Martingale(rule, horizon=horizon, forward=forward), draws=2, seed=0)
    many = with_draws(posterior, draws)

    for kind, means in [("cdf", CDF), ("density", DENSITY)][forward:]:
        curve, sds = many.curve(kind, POINTS), np.array(SDS[horizon, kind])
        assert (abs(curve.mean() - means) < 4 * sds / draws**0.5).all()
        np.testing.assert_allclose(curve.std()[:5], sds[:5], rtol=0.1 if forward else 0.03)


@pytest.mark.quick
def test_one_row_gives_a_mixture_of_two_normals():
    y, none, rho = np.linspace(-9, 9, 37)[:, None], np.zeros((37, 0)), np.array([0.8])
    (state,) = recursion.evaluate(y, none, np.full((1, 1, 1), 1.5), np.zeros((1, 1, 0)), rho, np.zeros(0))

    parts = stats.norm(), stats.norm(0.8 * 1.5, 0.6)
    np.testing.assert_allclose(
        np.exp(recursion.log_density(y[:, 0], state.ratio)), sum(p.pdf(y[:, 0]) for p in parts) / 2
    )
    np.testing.assert_allclose(state.cdf, sum(p.cdf(y[:, 0]) for p in parts) / 2)
    np.testing.assert_allclose(state.survival, sum(p.sf(y[:, 0]) for p in parts) / 2)


@pytest.mark.parametrize(("count", "horizon"), [(10, None), (82, None), (82, 5000), (82, 40), (2000, 1)])
def test_equal_steps_have_the_sums_of_the_true_ones(count, horizon):
    i = count + np.arange(1, (horizon or 10**6) + 1)
    true, equal = (2 - 1 / i) / (i + 1), recursion.future_weights(Future(count, horizon, forward=False))

    assert np.sum(equal**2) == pytest.approx(np.sum(true**2), rel=1e-4)
    assert np.sum(equal**3) == pytest.approx(np.sum(true**3), rel=0.02)
    for near in (0.05, 1, count / 3) if count > 10 else ():
        local = true * near / (1 - true + true * near)
        matched = recursion.equal_local_weight(Future(count, horizon, forward=False), 1, np.log(near))
        assert len(equal) * matched**2 == pytest.approx(np.sum(local**2), rel=0.02)


def test_cars_joint_density(cars, fixed_orders):
    fixed_orders([19], cars["speed"], cars["dist"])
    posterior = pb.fit(None, cars, pb.Martingale(Copula(0.8)), draws=2, seed=0)
    area, state = (
        cars.std(ddof=0).prod(),
        posterior._result.own_predictor.evaluate(in_units(cars).to_numpy())[0],
    )

    assert posterior.info["prequential_score"] + np.log(area) == pytest.approx(-2.630112, rel=1e-5)
    density = area * np.exp(posterior.log_score(in_units(cars)))
    np.testing.assert_allclose(density, [0.2665311, 0.2870468, 0.1301697], rtol=1e-5)
    np.testing.assert_allclose(state[0].cdf, [0.4761823, 0.1629094, 0.8112447], rtol=1e-5)
    np.testing.assert_allclose(state[1].cdf, [0.607211, 0.4806662, 0.3623911], rtol=1e-5)


@pytest.mark.quick
def test_cars_regression(cars, fixed_orders):
    fixed_orders([19], cars["speed"], cars["dist"])
    posterior = pb.fit("dist ~ speed", cars, pb.Martingale(Copula(0.8, rho_x=0.8)), draws=2, seed=0)
    sd, (state,) = (
        cars["dist"].std(ddof=0),
        posterior._result.own_predictor.evaluate(in_units(cars).to_numpy())[0],
    )

    assert posterior.info["prequential_score"] + np.log(sd) == pytest.approx(-1.078484, rel=1e-5)
    np.testing.assert_allclose(
        sd * np.exp(posterior.log_score(in_units(cars))), [0.6460894, 1.196429, 0.4788148], rtol=1e-5
    )
    np.testing.assert_allclose(state.cdf, [0.6057667, 0.4713237, 0.342857], rtol=1e-5)


def test_mtcars_classification(mtcars, fixed_orders):
    fixed_orders([13], mtcars["wt"], mtcars["hp"], mtcars["am"])
    posterior = pb.fit("am ~ wt + hp", mtcars, pb.Martingale(Copula(0.8, rho_x=0.8)), draws=64, seed=0)
    new, expected = in_units(mtcars[["wt", "hp"]]), [0.272633, 0.9612113, 0.02274603]

    assert posterior.info["prequential_score"] == pytest.approx(-0.447663, rel=1e-5)
    np.testing.assert_allclose(posterior.predict(new)["mean"], expected, rtol=1e-5)
    np.testing.assert_allclose(np.exp(posterior.log_score(new.assign(am=1))), expected, rtol=1e-5)


def test_averaged_orders_keep_the_conditional_cdf_of_their_mixture(cars):
    posterior = pb.fit(None, cars, pb.Martingale(Copula(0.9)), draws=2, seed=0)
    line = pd.DataFrame({"speed": 9.0, "dist": np.linspace(-150, 250, 4001)})
    mass = np.exp(posterior.log_score(line)).to_numpy()

    state = posterior._result.own_predictor.evaluate(line.to_numpy()[::100])[0]
    np.testing.assert_allclose(state[1].cdf, ((mass.cumsum() - mass / 2) / mass.sum())[::100], atol=1e-4)


@pytest.mark.parametrize("rho", [0.75, 0.995])
def test_running_the_fit_backwards_inverts_it(rho):
    rng = np.random.default_rng(0)
    y, rho, none = rng.standard_t(2, (1, 40, 3)), np.full(3, rho), np.zeros((1, 40, 0))
    scores, _ = recursion.learn_density(y, none, rho, np.zeros(0))
    z = 1.3 * rng.normal(size=(300, 3))

    points = recursion.invert(z, scores, rho, lambda _: None)
    state = recursion.evaluate(points, np.zeros((300, 0)), scores, none, rho, np.zeros(0))
    np.testing.assert_allclose(np.column_stack([column.score() for column in state]), z, atol=5e-3)
