"""Robust() under bad leverage points: the classic hard cases, and planted clusters."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import quiet_fit
from robust_fits import NOISES, assert_least_squares, discounted, robust, table_with, warned

import postbayes as pb


def test_phones():
    assert 1.0 < robust("calls ~ year", pb.datasets.load("phones")).draws["year"].mean() < 1.2


def test_stars_keeps_to_the_main_sequence_and_reports_the_rival():
    posterior = robust("log.light ~ log.Te", pb.datasets.load("stars"))

    assert posterior.draws["log.Te"].mean() > 2
    assert discounted(posterior) == [10, 19, 29, 33]  # the four red giants
    assert posterior.info["rival_modes"][0]["parameters"]["log.Te"] < 0
    assert warned(posterior, "rival mode")


def test_hbk_discounts_exactly_the_bad_leverage_points():
    assert discounted(robust("Y ~ .", pb.datasets.load("hbk"))) == list(range(10))


def test_hbk_as_a_numpyro_model():
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 10).expand([4]))
        numpyro.sample(
            "y", dist.Normal(b[0] + x @ b[1:], numpyro.sample("s", dist.InverseGamma(1, 1))), obs=y
        )

    table = pb.datasets.load("hbk").to_numpy()
    assert discounted(robust(model, {"x": table[:, :3], "y": table[:, 3]})) == list(range(10))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("count", "position"), [(20, 5), (30, 6), (40, 10)])
def test_a_cluster_of_bad_leverage_points_is_set_aside(noise, count, position):
    table = table_with(noise)
    table.iloc[:count] = np.random.default_rng(1).normal([position, -1], 0.2, (count, 2))

    posterior = quiet_fit("y ~ x", table, pb.Robust())

    assert discounted(posterior) == list(range(count))
    # The beta loss is 94% efficient, so it lies a quarter of a standard error from least squares.
    assert_least_squares(posterior, "y ~ x", table.iloc[count:], mean_in_sds=0.75, sd_share=0.25)
    assert pb.check(quiet_fit("y ~ x", table)).outliers == list(range(count))


def test_the_line_through_a_cluster_is_reported_as_the_rival():
    table = table_with("normal")
    table.iloc[:40] = np.random.default_rng(1).normal([10, -1], 0.2, (40, 2))

    with pytest.warns(pb.FitWarning, match="rival mode"):
        posterior = pb.fit("y ~ x", table, pb.Robust(), seed=0)

    assert posterior.info["reading"] == "bulk"
    assert posterior.info["rival_modes"][0]["parameters"]["x"] < 0
    assert not pb.check(posterior).ok
    assert pb.check(quiet_fit("y ~ x", table, pb.Gibbs(pb.losses.Beta()))).advice == pb.Robust()


def test_good_leverage_points_are_kept():
    table = table_with("normal")
    table.iloc[:20] += [8, 16]

    posterior = pb.fit("y ~ x", table, pb.Robust(), seed=0)

    assert not discounted(posterior)
    assert_least_squares(posterior, "y ~ x", table, mean_in_sds=0.75, sd_share=0.25)


@pytest.mark.parametrize("kind", ["y often 0", "x often 0", "x of three values", "the cluster at 0"])
def test_a_cluster_is_found_among_tied_values(kind):
    rng = np.random.default_rng(0)
    x = {
        "x often 0": rng.exponential(size=200) * (rng.random(200) < 0.35),
        "x of three values": rng.integers(0, 3, 200),
    }
    table = pd.DataFrame({"x": x.get(kind, rng.normal(size=200)) * 1.0})
    table["y"] = 1 + table["x"] + rng.normal(size=200)
    table["y"] = {"y often 0": table["y"].clip(0), "the cluster at 0": table["y"] + 3}.get(kind, table["y"])
    table.iloc[:30] = rng.normal([9, 0.5], 0.1, (30, 2)) * [1, kind != "the cluster at 0"]

    posterior = quiet_fit("y ~ x", table, pb.Robust())

    assert discounted(posterior) == list(range(30))
    assert_least_squares(posterior, "y ~ x", table.iloc[30:], mean_in_sds=0.75, sd_share=0.25)
