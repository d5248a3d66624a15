"""What the rules for the rate share: their settings, their printed form and their draws from the prior."""

import pytest
from oracles import line, quiet_fit

import postbayes as pb
from postbayes import losses, rates


@pytest.mark.parametrize(
    "call",
    [
        "Information()",
        "Information(method='lyddon', correction='HC0')",
        "Coverage(parameter='x', prob=0.9)",
        "SafeBayes(score='I-log', grid=(0.5, 1.0), skip=0)",
        "LeaveOneOut()",
        "HolmesWalker()",
        "Coarsened()",
        "Coarsened(100.0)",
        "Coarsened((1.0, 2.0, 3.0))",
    ],
)
def test_a_rule_shows_the_call_that_makes_it(call):
    assert repr(eval(call, vars(rates))) == call


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rates.SafeBayes(score="r-log"), 'Did you mean "R-log"'),
        (lambda: rates.SafeBayes(grid=0.5), "2 or more"),
        (lambda: rates.LeaveOneOut(grid=[0, 1]), "above 0"),
        (lambda: rates.Coverage(prob=95), "0.95 for 95%"),
        (lambda: rates.Coverage(prob=0.99, resamples=100), "200 or more"),
        (lambda: rates.Information(resamples=500), "no effect"),
        (lambda: rates.Coarsened("many"), "above 0"),
        (lambda: pb.Gibbs(losses.Beta(), rates.SafeBayes()), "LeaveOneOut"),
        (lambda: pb.Gibbs(losses.Squared(), rates.LeaveOneOut()), "SafeBayes"),
        (lambda: pb.Gibbs(losses.Beta(), rates.Coarsened(10)), r"Power\(rates.Coarsened"),
        (lambda: pb.Gibbs(losses.Huber(), rates.HolmesWalker()), "Information"),
        (lambda: pb.Gibbs(losses.Quantile(0.5), rates.Information(method="bootstrap")), "kinks"),
    ],
)
def test_senseless_settings_are_refused_at_once(make, message):
    with pytest.raises(pb.ModelError, match=message):
        make()


@pytest.mark.parametrize("rule", [rates.SafeBayes(), rates.HolmesWalker()])
def test_rules_that_draw_from_the_prior_refuse_a_flat_one(rule):
    with pytest.raises(pb.FitError, match="flat prior"):
        quiet_fit(pb.Regression("y ~ x", priors="flat"), line(), pb.Power(rule))
