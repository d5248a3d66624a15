"""Fits by passes, against statsmodels and closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from combinations import KINDS, UPDATES
from oracles import assert_moments, quiet_fit
from scipy import special

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._data.tables import sources
from postbayes._engines.modes import Mode
from postbayes._engines.target import Target
from postbayes._objective.sampling import GaussianApproximation
from postbayes._updates import gibbs
from postbayes._updates.base import obstacle_to_partitions

POISSON = pb.Regression("visits ~ x + town + offset(log(years))", family="poisson")
CALIBRATED = pb.Gibbs(pb.losses.Log())


@pytest.fixture(scope="module")
def visits():
    """Overdispersed counts, sorted by town, on which the model's own intervals are far too narrow."""
    rng, rows = np.random.default_rng(0), 50_000
    frame = pd.DataFrame({"x": rng.normal(size=rows), "town": np.sort(rng.choice(list("abc"), rows))})
    frame["years"], frame["w"] = rng.uniform(1, 3, rows), rng.integers(1, 4, rows)
    mean = frame.years * np.exp(0.5 + 0.3 * frame.x + 0.4 * (frame.town == "c"))
    return frame.assign(visits=rng.negative_binomial(2, 2 / (2 + mean)))


@pytest.fixture(scope="module")
def sandwich(visits):
    expanded = visits.loc[visits.index.repeat(visits.w)]
    found = smf.poisson("visits ~ x + town", expanded, exposure=expanded.years).fit(cov_type="HC0", disp=0)
    return {name: (found.params[name], found.bse[name]) for name in found.params.index}


@pytest.fixture(scope="module")
def in_memory(visits):
    return pb.fit(POISSON, visits, CALIBRATED, frequency="w", seed=0)


@pytest.fixture(scope="module")
def from_file(visits, tmp_path_factory):
    visits.to_parquet(path := tmp_path_factory.mktemp("large") / "visits.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "LARGE_PARQUET_CELLS", 1000)
        return pb.fit(POISSON, path, CALIBRATED, frequency="w", seed=0)


def test_a_large_table_gets_the_sandwich_from_a_checked_approximation(in_memory, sandwich):
    assert_moments(in_memory, sandwich, mean_in_sds=0.07, sd_share=0.05)
    assert in_memory.info["engine"] == "gaussian approximation"
    assert "Gaussian approximation" in in_memory.info["notes"][-1]
    assert in_memory.info["quality"]["Gaussian approximation"]["verdict"] == "pass"


def test_a_large_file_is_read_in_batches_and_gives_the_same_draws(from_file, in_memory):
    assert "partitions" in from_file.info
    assert from_file.info["rows"] == in_memory.info["rows"]
    for name, draws in in_memory.draws.items():
        assert from_file.draws[name] == pytest.approx(draws, abs=1e-3 * draws.std())


def test_a_table_in_memory_keeps_its_rows_through_saving(in_memory, visits, tmp_path):
    in_memory.save(tmp_path / "fit.nc")
    loaded = pb.load(tmp_path / "fit.nc", data=visits)
    assert loaded.weights.index.equals(visits.index)
    assert loaded._result.rows.fitted("a test").objective.rate == pytest.approx(in_memory.rate)


@pytest.mark.usefixtures("unoptimised")
def test_a_fit_to_a_file_predicts_after_saving_and_refuses_what_needs_rows(from_file, visits, tmp_path):
    from_file.save(tmp_path / "fit.nc")
    loaded, new = pb.load(tmp_path / "fit.nc"), visits.tail(2)
    assert loaded.predict(new, mean=True)["mean"].to_numpy() == pytest.approx(
        new.years * np.exp(0.9 + 0.3 * new.x), rel=0.03
    )
    assert loaded.predict(new).equals(from_file.predict(new))
    with pytest.raises(pb.DataError, match="no weights of single rows"):
        loaded.weights  # noqa: B018
    assert list(loaded.to_arviz().children) == ["posterior"]
    for call in (lambda: from_file.update(new), lambda: from_file.save(tmp_path / "rows.nc", data=True)):
        with pytest.raises(pb.ModelError, match="in partitions"):
            call()


def test_a_skewed_posterior_fails_the_check_and_is_sampled_exactly(tmp_path, monkeypatch):
    """Five events under a flat prior on the log rate: the rate is Gamma(5, rows)."""
    rows = 21_000
    frame = pd.DataFrame({"y": (np.arange(rows) >= rows - 5) * 1})
    frame.to_csv(tmp_path / "events.csv", index=False)
    model = pb.Regression("y ~ 1", family="poisson", priors="flat")
    expected = {"Intercept": (special.digamma(5) - np.log(rows), special.polygamma(1, 5) ** 0.5)}

    in_batches = pb.fit(model, pb.read_table(tmp_path / "events.csv", batch_rows=8000), seed=0)

    assert in_batches.info["engine"] == "independence"
    assert "failed its check" in in_batches.info["notes"][-1]
    assert_moments(in_batches, expected, sd_share=0.06)

    monkeypatch.setattr(gibbs, "MANY_ROWS", 2)
    tried = pb.fit(model, {"y": [0, 1], "w": [rows - 5, 5]}, frequency="w", seed=0)
    assert tried.info["engine"] == "independence"
    assert tried.info["notes"] == []
    assert_moments(tried, expected, sd_share=0.06)


def test_partitions_calibrate_the_coefficients_beside_a_size_that_runs_to_infinity(visits, tmp_path):
    table = visits.head(21_000)
    table = table.assign(y=np.random.default_rng(0).binomial(8, 0.2 * np.exp(table.x / 4)))
    table.to_parquet(tmp_path / "counts.parquet")
    classical = smf.poisson("y ~ x", table).fit(cov_type="HC0", disp=0)

    batches = pb.read_table(tmp_path / "counts.parquet", batch_rows=8000)
    posterior = quiet_fit(pb.Regression("y ~ x", family="negative_binomial"), batches, CALIBRATED, draws=1000)

    assert posterior.info["calibration"] == "sandwich (HC3)"
    for name in ("Intercept", "x"):
        assert posterior.draws[name].mean() == pytest.approx(
            classical.params[name], abs=0.2 * classical.bse[name]
        )
        assert posterior.draws[name].std() == pytest.approx(classical.bse[name], rel=0.08)


@pytest.mark.usefixtures("unoptimised")
def test_a_response_in_tiny_units_gets_least_squares_with_its_sandwich(visits, tmp_path):
    table = visits.head(21_000).assign(y=lambda rows: 1e-14 * rows.visits)
    table.to_parquet(tmp_path / "tiny.parquet")
    classical = smf.ols("y ~ x", table).fit(cov_type="HC3")

    batches = pb.read_table(tmp_path / "tiny.parquet", batch_rows=8000)
    posterior = pb.fit("y ~ x", batches, pb.Gibbs(pb.losses.Squared()), seed=0)

    expected = {name: (classical.params[name], classical.bse[name]) for name in ("Intercept", "x")}
    assert_moments(posterior, expected)


class ShiftedAbsolute(pb.losses.Loss):
    """A kinked loss whose mean is negative."""

    smooth, predictive = False, False

    def __call__(self, distribution, y):
        return abs(y - distribution.mean) - 5


def test_a_kinked_loss_below_zero_finds_the_median_in_batches(visits, tmp_path):
    table = visits.head(21_000)
    table.to_parquet(tmp_path / "rows.parquet")
    batches = pb.read_table(tmp_path / "rows.parquet", batch_rows=8000)

    posterior = pb.fit("x ~ 1", batches, pb.Gibbs(ShiftedAbsolute(), rate=1), seed=0)

    # The loss's curvature is twice the Normal density at 0 for each row.
    sd = (len(table) * 2 / np.sqrt(2 * np.pi)) ** -0.5
    assert_moments(posterior, {"Intercept": (table.x.median(), sd)}, mean_in_sds=0.3, sd_share=0.15)


class LogGamma(Target):
    shape: float
    cost = 1

    def __call__(self, theta):
        return (self.shape * theta - np.e**theta).sum()


@pytest.mark.quick
@pytest.mark.parametrize(("shape", "holds"), [(2000.0, True), (30.0, False)])
def test_the_check_measures_the_distortion_and_corrects_the_mean(shape, holds):
    """In z, the log density has the term −z³/(6√shape), of which −He₃(z)/(6√shape) is no shift."""
    target, theta = LogGamma(shape), np.full(8, np.log(shape))

    found = GaussianApproximation.at(target, Mode(theta, float(target(theta)), shape * np.eye(8)))

    assert found.distortion == pytest.approx(np.sqrt(8 / (6 * shape)), rel=0.3)
    assert found.holds_within(None) == holds
    assert np.mean(found.centre - theta) == pytest.approx(special.digamma(shape) - np.log(shape), rel=0.25)


def test_what_cannot_go_by_partitions_reads_a_file_whole_and_says_so(tmp_path):
    pd.DataFrame({"y": np.arange(30.0)}).to_csv(tmp_path / "few.csv", index=False)
    posterior = pb.fit(None, pb.read_table(tmp_path / "few.csv", batch_rows=1000), pb.Bootstrap(), seed=0)
    assert "read whole" in posterior.info["notes"][0]
    assert posterior.summary()["mean"].iloc[0] == pytest.approx(14.5, abs=0.15)


@pytest.mark.quick
@pytest.mark.parametrize("name", UPDATES)
def test_only_gibbs_posteriors_go_by_partitions(name):
    """Any other update would reweight the sample of rows in memory, and leave the partitions as they are."""
    update = UPDATES[name](KINDS["formula"])
    obstacle = obstacle_to_partitions(pb.Regression("y ~ x"), update, "auto", Rows("large.csv"))
    assert (obstacle is None) == (name in ("Bayes", "Power", "Gibbs", "Calibrated", "Robust"))
