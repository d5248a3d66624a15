"""A2 against ArviZ and published cases, and A3 from what a fit stores."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes._checks import computation, prior
from postbayes._checks.prior import sensitivity
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._objective.task import prepare
from postbayes._objective.values import named_values
from postbayes._updates.base import Fitted

GROUPS = np.arange(60) // 5


def prior_row(posterior):
    return pb.check(posterior).table.set_index("check").loc["prior sensitivity"]


# Prior N(0, v0) and one y ~ N(theta, 1). The values are those of ArviZ's psens and psense.
@pytest.mark.parametrize(
    ("v0", "y", "by_prior", "by_data"),
    [(100, 1, 0.002, 0.0807), (1, 0, 0.0403, 0.0403), (1, 4, 0.2334, 0.2334), (0.01, 0, 0.0798, 0.0008)],
)
def test_power_scaling_gives_the_known_values(v0, y, by_prior, by_data):
    variance = v0 / (1 + v0)
    theta = stats.norm.ppf(np.arange(0.5, 4000) / 4000, variance * y, variance**0.5)[:, None]

    assert sensitivity(theta, -(theta[:, 0] ** 2) / v0 / 2) == pytest.approx(by_prior, abs=0.001)
    assert sensitivity(theta, -((theta[:, 0] - y) ** 2) / 2) == pytest.approx(by_data, abs=0.001)


def test_the_prior_is_scaled_as_written_and_agrees_with_arviz():
    from arviz_base import from_dict
    from arviz_stats import psense

    priors = {"Intercept": dist.Normal(0, 5), "x": dist.Normal(1.8, 0.2), "sigma": dist.LogNormal(0.3, 0.1)}
    posterior = quiet_fit(pb.Regression("y ~ x", priors=priors), line())
    draws = {name: each.reshape(4, -1) for name, each in posterior.draws.items()}
    log_prior = {
        "Intercept": stats.norm.logpdf(draws["Intercept"], 0, 5),
        "x": stats.norm.logpdf(draws["x"], 1.8, 0.2),
        "sigma": stats.lognorm.logpdf(draws["sigma"], 0.1, scale=np.exp(0.3)),
    }

    expected = psense(from_dict({"posterior": draws, "log_prior": log_prior}), group="prior")

    assert prior_row(posterior)["value"] == pytest.approx(
        max(map(float, expected.data_vars.values())), abs=0.002
    )


@pytest.mark.parametrize(
    ("centre", "sd", "verdict", "words"),
    [
        (0.0, 10.0, "pass", "hardly"),
        (1.0, 0.1, "warn", 'conflicts with the data for "x"'),
        (2.0, 0.01, "warn", 'decides "x"'),
    ],
)
def test_a_prior_is_blamed_and_the_model_is_not(centre, sd, verdict, words):
    result = pb.check(quiet_fit(pb.Regression("y ~ x", priors={"x": dist.Normal(centre, sd)}), line()))
    row = result.table.set_index("check").loc["prior sensitivity"]

    assert row["verdict"] == verdict
    assert words in row["advice"]
    assert result.table.query("verdict == 'warn' and assumption != 'A2'").empty
    assert result.advice is None


def test_flat_priors_leave_nothing_to_scale():
    row = prior_row(quiet_fit(pb.Regression("y ~ x", priors="flat"), line()))

    assert row["verdict"] == "not applicable"
    assert "flat" in row["advice"]


def centred(y):
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    effects = numpyro.sample("effects", dist.Normal(0, tau).expand([12]))
    numpyro.sample("y", dist.Normal(effects[GROUPS], 1), obs=y)


def non_centred(y):
    tau = numpyro.sample("tau", dist.HalfNormal(3))
    effects = numpyro.sample("effects", dist.Normal(0, 1).expand([12]))
    numpyro.sample("y", dist.Normal(tau * effects[GROUPS], 1), obs=y)


def grouped():
    rng = np.random.default_rng(0)
    return 2 * rng.normal(size=12)[GROUPS] + rng.normal(size=60)


@pytest.mark.parametrize("model", [centred, non_centred])
def test_only_the_top_of_a_hierarchy_is_scaled(model):
    # Which terms are scaled does not depend on where the draws come from, so no sampler is compiled.
    rng = np.random.default_rng(0)
    with float64():
        problem = bind(model, Rows({"y": grouped()}), Record())
        task = prepare(problem, pb.losses.Log(), Run(1, "auto", rng, Progress(False), Record()))
        theta = 0.3 * rng.normal(size=(2000, 13))
        draws = named_values(problem, theta)

        found = prior.examine(Fitted(task, task.objective, theta, None), draws)

    assert found.value == pytest.approx(sensitivity(draws["tau"][:, None], -(draws["tau"] ** 2) / 18)[0])


def test_group_terms_are_checked_as_far_as_they_can_be():
    table = pd.DataFrame({"y": grouped(), "g": GROUPS})
    table.loc[7, "y"] += 12

    result = pb.check(quiet_fit("y ~ (1|g)", table, draws=2000))
    rows = result.table.set_index("check")

    assert (result.outliers, result.advice) == ([7], pb.Robust())
    assert rows.loc["information ratio", "verdict"] == "not applicable"
    assert "group effects" in rows.loc["information ratio", "advice"]
    assert rows.loc["prior sensitivity", "value"] < 0.08
    assert rows.loc["divergences", "verdict"] != "not applicable"


@pytest.mark.parametrize(
    ("r_hat", "size", "divergences", "verdicts"),
    [
        (1.005, 900, 0, ["pass", "pass", "pass"]),
        (1.015, 399, 1, ["note", "warn", "warn"]),
        (1.03, 99, 41, ["warn", "fail", "fail"]),
        (np.inf, 900, 0, ["fail", "pass", "pass"]),
    ],
)
def test_convergence_verdicts(r_hat, size, divergences, verdicts):
    columns = {"ess_bulk": [4000, np.nan], "ess_tail": [size, np.nan], "r_hat": [r_hat, np.nan]}
    info = {"draws": 4000, "sampler": {"divergences": divergences}}

    found = computation.examine(pd.DataFrame(columns, ["a", "constant"]), info)

    assert [each.verdict for each in found] == verdicts


def test_too_few_draws_are_blamed_on_the_computation():
    result = pb.check(quiet_fit("y ~ x", line(), draws=60))

    assert set(result.table.query("verdict in ['warn', 'fail']")["assumption"]) == {"A3"}
    assert result.advice is None


def test_without_its_rows_a_fit_is_checked_as_far_as_it_can_be(tmp_path):
    posterior = quiet_fit("y ~ x", line())

    posterior.save(tmp_path / "fit.nc")

    table = pb.check(pb.load(tmp_path / "fit.nc")).table

    assert table.query("check == 'R-hat'")["value"].item() == posterior.summary()["r_hat"].max()
    assert table.query("assumption != 'A3'")["advice"].str.contains("data=").all()
