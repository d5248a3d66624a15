"""The filter against the authors' code, statsmodels, and its own invariances."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import postbayes as pb
from postbayes.streams import KalmanFilter

F, H = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)
MODEL = {
    "F": F,
    "H": H,
    "Q": 0.1 * np.eye(4),
    "R": 10 * np.eye(2),
    "m0": np.array([0.0, 0, 1, 1]),
    "P0": np.eye(4),
}
CORRELATED = MODEL | {"R": np.array([[10.0, 3], [3, 5]])}
LEVEL = {"F": 1, "H": 1, "Q": 0.01, "R": 1, "m0": 0, "P0": 1}
FIVE = [[1, -2], [3, 0.5], [60, -45], [-1.5, 2.5], [2, 4]]


def simulate(steps, runs=1, seed=0):
    rng = np.random.default_rng(seed)
    state, path = np.tile(MODEL["m0"], (runs, 1)), np.empty((runs, steps, 2))
    for t in range(steps):
        state = state @ F.T + rng.normal(0, 0.1**0.5, state.shape)
        path[:, t] = state[:, :2]
    return path, path + rng.normal(0, 10**0.5, path.shape)


def dirty(steps=60):
    y = simulate(steps)[1][0]
    y[7] += 40
    y[12, 0] = y[20] = y[31, 1] = np.nan
    return y


def statsmodels(model, y, weights=None):
    """Its smoother, with the noise R/weight. It starts from the first prediction."""
    F, Q, states = model["F"], model["Q"], len(model["F"])
    weights = np.ones(len(y)) if weights is None else np.nan_to_num(weights, nan=1)
    weights = np.broadcast_to(weights.reshape(len(y), -1), y.shape)
    peer = KalmanSmoother(y.shape[1], states, tolerance=0)
    peer.bind(np.where(weights == 0, np.nan, y))
    root = np.sqrt(np.where(weights == 0, 1, weights)).T
    peer["obs_cov"] = model["R"][..., None] / root[:, None] / root
    peer["design"], peer["transition"], peer["selection"], peer["state_cov"] = (
        model["H"],
        F,
        np.eye(states),
        Q,
    )
    peer.initialize_known(F @ model["m0"], F @ model["P0"] @ F.T + Q)
    return peer.smooth()


@pytest.mark.parametrize(
    ("options", "mean", "variances"),
    [
        (
            {"weight": "imq", "c": 4},
            [0.72289703151, 0.788470146687, 1.02842558011, 1.1360932483],
            [1.36921200393, 1.47135526104],
        ),
        (
            {"weight": "tmd", "c": 3},
            [0.77340102248, 1.01946396684, 1.03396785038, 1.22970524027],
            [1.20241917536, 1.45584682123],
        ),
    ],
)
@pytest.mark.usefixtures("unoptimised")
def test_matches_the_authors_code(options, mean, variances):
    """The figures are from gerdm/rebayes-mini at e45f08d, as are those of the next test."""
    estimates = KalmanFilter(**MODEL, **options).filter(FIVE)
    assert_allclose(estimates.mean[-1], mean, atol=1e-9)
    assert_allclose(np.diagonal(estimates.cov[-1])[1:3], variances, atol=1e-9)


@pytest.mark.usefixtures("unoptimised")
def test_extended_form_matches_the_authors_code_and_is_saved_without_its_functions(tmp_path):
    def swing(x):
        return jnp.array([x[0] + 0.1 * x[1], x[1] - 0.981 * jnp.sin(x[0])])

    functions = {"F": swing, "H": lambda x: jnp.sin(x[0])}
    estimates = KalmanFilter(**functions, Q=0.01, R=0.1, m0=[1, 0], P0=0.2, weight="imq", c=0.5).filter(
        [0.85, 0.7, -4, 0.45, 0.1]
    )
    assert_allclose(estimates.mean[-1], [0.135518132212, -3.3766995393], atol=1e-9)
    assert_allclose(estimates.cov[-1, 1], [-0.0247995414318, 0.747282713554], atol=1e-9)

    estimates.resume().save(tmp_path / "state.json")
    assert_array_equal(
        KalmanFilter.load(tmp_path / "state.json", **functions).forecast(3).mean, estimates.forecast(3).mean
    )
    with pytest.raises(pb.ModelError, match="F was a function"):
        KalmanFilter.load(tmp_path / "state.json")


@pytest.mark.parametrize("options", [{"weight": None}, {"c": np.inf}, {}])
def test_smoother_equals_statsmodels_given_the_weights(options, request):
    if options:
        request.getfixturevalue("unoptimised")
    y = dirty()
    estimates = KalmanFilter(**CORRELATED, **options).smooth(y)
    peer = statsmodels(CORRELATED, y, None if options else estimates.weights)
    assert_allclose(estimates.mean, peer.smoothed_state.T, atol=1e-9)
    assert_allclose(estimates.cov, peer.smoothed_state_cov.T, atol=1e-9)
    assert_allclose(estimates.predicted, peer.predicted_state.T[:-1, :2], atol=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"weight": "md"}, {"weight": "imq", "c": 4}, {"weight": "tmd", "c": 3}]
)
def test_filter_equals_statsmodels_and_weights_follow_their_formulas(options, request):
    if options:
        request.getfixturevalue("unoptimised")
    y, R = dirty(), CORRELATED["R"]
    estimates = KalmanFilter(**CORRELATED, **options).filter(y)
    peer = statsmodels(CORRELATED, y, estimates.weights)
    assert_allclose(estimates.mean, peer.filtered_state.T, atol=1e-9)
    assert_allclose(estimates.cov, peer.filtered_state_cov.T, atol=1e-9)

    kind = options.get("weight", "pred")
    for t in set(range(60)) - {20}:
        seen = np.isfinite(y[t])
        error = (y[t] - peer.predicted_state[:2, t])[seen]
        block = np.ix_(seen, seen)
        total = (peer.predicted_state_cov[:2, :2, t] + R)[block]
        metric = {"pred": total, "imq": np.eye(2)[block]}.get(kind, R[block])
        assert estimates.outliers[t] == (chi2.sf(error @ np.linalg.solve(total, error), seen.sum()) < 0.001)
        distance = error @ np.linalg.solve(metric, error)
        assert estimates.weights[t] == pytest.approx(
            float(distance <= 9) if kind == "tmd" else 1 / (1 + distance / 16)
        )
    assert np.isnan(estimates.weights[20])


@pytest.mark.usefixtures("unoptimised")
def test_many_sensors_weighed_one_by_one_and_a_singular_state():
    rng = np.random.default_rng(0)
    spread = np.diag([1.0] * 7 + [0])  # The last state is a known constant.
    model = {
        "F": np.eye(8),
        "H": rng.normal(size=(9, 8)),
        "Q": spread / 100,
        "R": np.eye(9),
        "m0": np.ones(8),
        "P0": spread / 10,
    }
    y = model["H"].sum(axis=1) + rng.normal(size=(40, 9))
    y[10:, 3] = 1000
    y[5, :4] = np.nan
    estimates = KalmanFilter(**model, per_sensor=True).smooth(y)
    assert_allclose(estimates.mean, statsmodels(model, y, estimates.weights).smoothed_state.T, atol=1e-7)
    assert estimates.weights[10:, 3].max() < 1e-3 < 0.9 < np.median(estimates.weights[10:, 4:])
    assert not estimates.restarts.any()


@pytest.fixture(scope="module")
def exact():
    return KalmanFilter(**CORRELATED).smooth(dirty())


@pytest.mark.usefixtures("unoptimised")
def test_on_a_linear_model_the_extended_form_is_exact_and_the_ensemble_converges(exact):
    y = dirty()
    functions = CORRELATED | {"F": lambda x: F @ x, "H": lambda x: x[:2]}
    assert_allclose(KalmanFilter(**functions).smooth(y).mean, exact.mean, atol=1e-10)

    ensemble = KalmanFilter(**functions, members=5000, seed=0)
    estimates, sd = ensemble.smooth(y), np.sqrt(np.diagonal(exact.cov, axis1=1, axis2=2))
    assert np.abs((estimates.mean - exact.mean) / sd).max() < 12 / 5000**0.5
    assert_allclose(np.sqrt(np.diagonal(estimates.cov, axis1=1, axis2=2)), sd, rtol=0.08)

    y[30:] += 300
    jumped = ensemble.smooth(y)
    assert_array_equal(jumped.predicted[:31], estimates.predicted[:31])  # The same seed gives the same noise.
    assert np.flatnonzero(jumped.restarts)[0] in (34, 35)
    assert np.abs(jumped.mean[45:, :2] - y[45:]).max() < 15


@pytest.mark.parametrize("wild", [1e9, 1e99, 1e200, -1.7e308, np.inf, -np.inf])
def test_a_wild_value_counts_as_missing(wild):
    y, gapped = dirty(), dirty()
    y[[0, 40, 41]], gapped[[0, 40, 41]] = wild, np.nan
    estimates, expected = KalmanFilter(**MODEL).smooth(y), KalmanFilter(**MODEL).smooth(gapped)
    assert_allclose(estimates.mean, expected.mean, atol=1e-6)
    assert_allclose(estimates.cov, expected.cov, atol=1e-6)


@pytest.mark.parametrize("stuck", [1e6, 1e30, 1e99, 1e200])
def test_the_filter_returns_after_a_sensor_was_stuck(stuck):
    truth, y = (runs[0] for runs in simulate(400))
    y[100:120] = stuck
    estimates = KalmanFilter(**MODEL).filter(y)
    assert np.abs(estimates.mean[-50:, :2] - truth[-50:]).max() < 6
    assert np.linalg.eigvalsh(estimates.cov[-50:]).min() > 0


def test_covariance_stays_positive_definite_over_a_million_dirty_steps():
    rng = np.random.default_rng(0)
    y = rng.normal(0, 10**0.5, (1_000_000, 2)) + np.repeat(rng.normal(0, 500, (1000, 2)), 1000, axis=0)
    spoilt = rng.random(y.shape) < 0.03
    y[spoilt] = rng.choice([np.nan, np.inf, 1e200, -1e9], spoilt.sum())
    estimates = KalmanFilter(**MODEL).filter(y)
    np.linalg.cholesky(estimates.cov)
    assert_array_equal(estimates.cov, estimates.cov.swapaxes(1, 2))
    assert np.nanmedian(np.abs(estimates.mean[:, :2] - y)) < 3


def test_the_largest_move_of_the_mean_is_bounded():
    y = np.geomspace(0.1, 1e4, 4000)[:, None, None]
    moves = KalmanFilter(**LEVEL | {"R": 2}).filter(y).mean
    assert moves.max() == pytest.approx(4 * 1.01 / (2 * 2**0.5), rel=1e-5)


def test_tracking_experiment():
    truth, y = simulate(1000, runs=40)
    mixture = y + truth * (np.random.default_rng(1).random((40, 1000, 1)) < 0.05)

    def rmse(y, **options):
        positions = KalmanFilter(**MODEL, **options).filter(y).mean[..., :2]
        return np.median(np.sqrt(((positions - truth) ** 2).mean(axis=(1, 2))))

    ordinary = {"c": 1e100, "patience": None}  # Every weight is exactly 1, and no other program is compiled.
    assert rmse(y) < 1.05 * rmse(y, **ordinary)
    assert rmse(mixture) < 0.1 * rmse(mixture, **ordinary)


@pytest.mark.quick
def test_a_true_jump_is_believed_at_its_fifth_step():
    y = np.random.default_rng(0).normal(size=400)
    assert not KalmanFilter(**LEVEL).filter(y).restarts.any()
    y[200:] += 100
    cured, locked = KalmanFilter(**LEVEL).filter(y), KalmanFilter(**LEVEL, patience=None).filter(y)
    assert np.flatnonzero(cured.restarts).tolist() == [204]
    assert np.abs(cured.mean[204:] - 100).max() < 3
    assert locked.mean[250, 0] < 50
    y[202] = np.nan
    assert np.flatnonzero(KalmanFilter(**LEVEL).filter(y).restarts).tolist() == [205]


@pytest.mark.usefixtures("unoptimised")
def test_jumps_do_not_widen_what_no_sensor_can_see():
    """Only the sum of two equal walks is seen. It is a level, and their difference learns nothing."""
    rng = np.random.default_rng(0)
    y = np.repeat(rng.normal(0, 50, 20), 50) + rng.normal(size=1000)
    level = KalmanFilter(**LEVEL).smooth(y)
    pair = KalmanFilter(1, [[1, 1]], 0.005, 1, [0, 0], 0.5).smooth(y)
    assert level.restarts.sum() > 15
    assert_allclose(pair.mean.sum(axis=1), level.mean[:, 0], atol=1e-6)
    assert_allclose(pair.cov @ [1, -1] @ [1, -1], 1 + 0.01 * np.arange(1, 1001), rtol=1e-6)


def test_many_series_equal_each_alone_across_the_pieces_of_the_loop():
    y = simulate(1500, runs=3)[1]
    y[0, -4:] += 100  # A run of outliers must not carry over to the next series.
    y[1, 0] += 100
    together = KalmanFilter(**MODEL).smooth(y)
    for i in range(3):
        alone = KalmanFilter(**MODEL).smooth(y[i])
        assert_allclose(together.mean[i], alone.mean, atol=1e-9)
        assert_allclose(together.cov[i], alone.cov, atol=1e-9)


def test_pandas_index_is_kept_and_continued_by_forecasts():
    y = pd.DataFrame(dirty(), pd.date_range("2024-01-31", periods=60, freq="ME"), ["east", "north"])
    estimates = KalmanFilter(**MODEL).filter(y)
    assert estimates.mean.index.equals(y.index)
    assert estimates.weights.idxmin() == y.index[7]

    ahead = estimates.forecast(2)
    assert ahead.predicted.index.tolist() == [pd.Timestamp("2029-01-31"), pd.Timestamp("2029-02-28")]
    cov = F @ (F @ estimates.cov[-1] @ F.T + MODEL["Q"]) @ F.T + MODEL["Q"]
    assert_allclose(ahead.mean.iloc[1], F @ F @ estimates.mean.iloc[-1].to_numpy())
    assert_allclose(ahead.predicted_sd["north"].iloc[1], (cov[1, 1] + 10) ** 0.5)
    assert len(estimates.plot().axes) == len(ahead.plot().axes) == 6


def test_new_lengths_and_numbers_compile_nothing(compilations):
    KalmanFilter(**MODEL).filter(FIVE)
    compilations.clear()
    KalmanFilter(**CORRELATED, c=3, patience=None).filter(np.zeros((3, 5000, 2)))
    assert compilations == []


def test_a_model_that_explodes_is_reported():
    with pytest.raises(pb.FitError, match="not finite at step"):
        KalmanFilter(**LEVEL | {"F": 10}).filter(np.full(400, np.nan))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"F": np.eye(3)}, "one column for each of the 4"),
        ({"F": H}, "as many numbers as m0"),
        ({"F": lambda x: np.sin(x)}, "jax.numpy"),
        ({"R": np.eye(3)}, "2 × 2 covariance"),
        ({"R": 0}, "positive definite"),
        ({"R": [[1, 2], [2, 1]]}, "negative variance"),
        ({"R": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"Q": np.nan}, "finite"),
        ({"m0": "zero"}, "real numbers"),
        ({"weight": "IMQ"}, 'Did you mean "imq"'),
        ({"weight": "imq"}, "needs c"),
        ({"c": -1}, "above 0"),
        ({"patience": 1}, "2 or more"),
        ({"seed": 1}, "only with members"),
        ({"R": CORRELATED["R"], "per_sensor": True}, "diagonal R"),
    ],
)
@pytest.mark.quick
def test_bad_models_are_refused(change, words):
    with pytest.raises(pb.ModelError, match=words):
        KalmanFilter(**MODEL | change)


@pytest.mark.parametrize(
    "y", [[1, 2, 3], np.zeros((2, 5)), np.zeros((0, 2)), [[1, 2], [3]], [["a", "b"]], [[1j, 2]]]
)
@pytest.mark.quick
def test_bad_data_are_refused(y):
    with pytest.raises(pb.DataError):
        KalmanFilter(**MODEL).filter(y)
