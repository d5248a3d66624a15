"""A3 from what a fit stores, and how the findings of all the checks are gathered and shown."""

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit

import postbayes as pb
from postbayes._checks.checking import check_convergence


@pytest.mark.quick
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

    findings = check_convergence(pd.DataFrame(columns, ["a", "constant"]), info)

    assert [finding.verdict for finding in findings] == verdicts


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


def test_a_fit_that_warned_is_no_pass():
    posterior = quiet_fit("y ~ x", line(), pb.Bayes(), cluster=np.arange(200))

    result = pb.check(posterior)

    assert (result.ok, result.advice) == (False, pb.Calibrated())
    assert result.table.query("verdict == 'warn'")["advice"].tolist() == posterior.info["warnings"]


def test_it_is_repeatable_worst_first_and_escaped():
    table = line()
    table.loc[:9, "y"] += 8
    posterior = quiet_fit("y ~ `<script>`", table.rename(columns={"x": "<script>"}, index="<b{}>".format))

    result = pb.check(posterior)

    pd.testing.assert_frame_equal(result.table, pb.check(posterior).table)
    assert result.table["verdict"].iloc[[0, -1]].tolist() == ["warn", "not applicable"]
    assert "<script>" not in result._repr_html_()
    assert "&lt;b0&gt;" in result._repr_html_()
    assert len(repr(result).splitlines()) <= 24


@pytest.mark.quick
def test_only_a_posterior_is_taken():
    with pytest.raises(pb.ModelError, match="Posterior that fit returns"):
        pb.check("y ~ x")
