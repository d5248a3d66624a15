"""What cannot honour a design refuses it before anything compiles, or at a fixed rate says so."""

import numpy as np
import pytest
from oracles import line, quiet_fit

import postbayes as pb
from postbayes import predictives, rates

ROWS = np.arange(200)
TABLE = line().assign(unit=ROWS // 25)
DESIGNS = {
    "cluster": {"cluster": ROWS // 4},
    "two": {"cluster": [ROWS // 4, ROWS % 4]},
    "time": {"time": ROWS},
    "weights": {"weights": 1 + ROWS % 3},
    "strata": {"strata": ROWS // 50},
}
ALL = " ".join(DESIGNS)


class Halved(rates.Rate):
    def choose(self, gradients, hessian):
        return 0.5


REFUSED = [
    ("y ~ x", pb.Bayes(), "weights"),
    ("y ~ x", pb.Power(rates.Coverage()), "two time"),
    ("y ~ x", pb.Power(rates.Information(method="bootstrap")), "two time"),
    ("y ~ x", pb.Power(Halved()), "two time strata"),
    ("y ~ x", pb.Variational(rate=rates.SafeBayes()), "two time weights strata"),
    ("y ~ x", pb.Power(rates.LeaveOneOut()), "two time weights strata"),
    ("y ~ x", pb.Power(rates.HolmesWalker()), ALL),
    ("y ~ x", pb.Martingale(), ALL),
    ("y ~ x", pb.Martingale(predictives.Quantile()), ALL),
    (None, pb.Martingale(), ALL),
    (None, pb.Martingale(predictives.Urn()), "two time weights strata"),
    (None, pb.Bagged(pb.Martingale(predictives.Urn())), "time weights"),
    ("y ~ x", pb.Bagged(size=50), "two time strata"),
    (pb.GaussianProcess("y ~ x"), None, ALL),
]


@pytest.mark.quick
@pytest.mark.parametrize(("model", "update", "refused"), REFUSED, ids=str)
def test_a_design_that_cannot_be_honoured_is_refused_by_name(model, update, refused, compilations):
    for name in refused.split():
        with pytest.raises(pb.ModelError, match="cannot honour " + name.replace("two", "(two )?cluster")):
            pb.fit(model, TABLE, update, **DESIGNS[name])
    assert not compilations


def test_bags_of_groups_and_certificates_need_independent_units():
    with pytest.raises(pb.ModelError, match="whole groups"):
        pb.fit("y ~ x + (1|unit)", TABLE, pb.Bagged(), **DESIGNS["time"])
    with pytest.raises(pb.ModelError, match="two cluster columns"):
        pb.certify("y ~ x", TABLE, loss="absolute", cap=3, **DESIGNS["two"])


def test_one_rate_is_not_chosen_from_as_few_clusters_as_parameters():
    for rule in (rates.Information(), rates.Coverage(), Halved()):
        with pytest.raises(pb.FitError, match="3 clusters cannot show the spread of 3 parameters"):
            pb.fit("y ~ x", TABLE, pb.Power(rule), cluster=ROWS % 3)


def test_a_coarsened_fit_says_what_it_ignores():
    posterior = quiet_fit("y ~ x", TABLE, pb.Power(rates.Coarsened(100)), draws=200, **DESIGNS["time"])

    assert any("time has no effect under Coarsened" in text for text in posterior.info["warnings"])
