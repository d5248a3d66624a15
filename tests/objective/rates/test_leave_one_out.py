"""The LeaveOneOut rule, against batch refits of the conjugate model."""

import numpy as np
import pandas as pd
import pytest
from oracles import quiet_fit

import postbayes as pb
from postbayes import losses, rates

BOSTON = pb.Regression("y ~ nox + rm + lstat + crim", priors=pb.NormalInverseGamma(0, 1, 2, 1))
RNG = np.random.default_rng(0)
SMALL = pd.DataFrame({"x": 1 + RNG.normal(size=40)}).assign(y=lambda t: 0.5 + t.x + RNG.normal(size=40))


def test_leave_one_out_matches_refits_and_keeps_one_within_two_errors(standard_boston):
    rule = rates.LeaveOneOut(grid=[0.0625, 0.125, 0.25, 0.5])
    posterior = pb.fit(BOSTON, standard_boston, pb.Power(rule), seed=0)
    refits = [-398.25728, -397.40269, -400.77012, -404.20589, -406.5769]
    assert posterior.info["rate_search"]["y"] == pytest.approx(refits, abs=1.2)
    assert posterior.rate == 1
    assert any("within two standard errors" in note for note in posterior.info["notes"])


def test_leave_one_out_moves_for_a_clear_gain_and_reports_the_edge():
    # The prior is tight and far off, so the more that the data count, the better.
    model = pb.Regression("y ~ x", priors=pb.NormalInverseGamma(-2, 0.01, 6, 5))
    with pytest.warns(pb.FitWarning, match="the largest that LeaveOneOut tried"):
        assert pb.fit(model, SMALL, pb.Power(rates.LeaveOneOut()), seed=0).rate == 4


def test_outliers_do_not_choose_the_rate_of_a_robust_fit():
    table = SMALL.assign(y=SMALL.y + 30 * (SMALL.index < 5))
    posterior = quiet_fit("y ~ x", table, pb.Gibbs(losses.Beta(), rates.LeaveOneOut(grid=[0.2, 0.5])))
    assert posterior.rate == pytest.approx(quiet_fit("y ~ x", table, pb.Robust()).rate, rel=1e-12)
    assert "LeaveOneOut did not score 5 discounted rows." in posterior.info["notes"]
