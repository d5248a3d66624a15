"""Flags give the updates and models that the library's own calls do."""

import re

import pytest

import postbayes as pb
from postbayes._cli import request
from postbayes._cli.flags import UpdateFlags
from postbayes._models.regression.families import FAMILIES

SAVE = ("--save", "curve.nc", "--save-data")


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("power", {"rate": "0.5"}, lambda: pb.Power(0.5)),
        ("power", {"rate": "safe-bayes"}, lambda: pb.Power(pb.rates.SafeBayes())),
        ("power", {"rate": "LeaveOneOut"}, lambda: pb.Power(pb.rates.LeaveOneOut())),
        ("power", {"rate": "coverage"}, lambda: pb.Power(pb.rates.Coverage())),
        ("power", {"rate": "holmes-walker"}, lambda: pb.Power(pb.rates.HolmesWalker())),
        ("power", {"rate": "coarsened", "alpha": 50.0}, lambda: pb.Power(pb.rates.Coarsened(50.0))),
        (
            "gibbs",
            {"loss": "log", "rate": "information"},
            lambda: pb.Gibbs(pb.losses.Log(), pb.rates.Information()),
        ),
        (
            "gibbs",
            {"loss": "beta", "power": "0.5", "unit": 2.0},
            lambda: pb.Gibbs(pb.losses.Beta(0.5, unit=2)),
        ),
        ("gibbs", {"loss": "beta", "power": "efficiency"}, lambda: pb.Gibbs(pb.losses.Beta("efficiency"))),
        (
            "gibbs",
            {"loss": "quantile", "level": 0.9, "rate": "2"},
            lambda: pb.Gibbs(pb.losses.Quantile(0.9), 2),
        ),
        ("gibbs", {"loss": "huber", "threshold": 2.0}, lambda: pb.Gibbs(pb.losses.Huber(2))),
        ("bootstrap", {"loss": "quantile", "level": 0.9}, lambda: pb.Bootstrap(pb.losses.Quantile(0.9))),
        ("bootstrap", {"penalty": 1.0}, lambda: pb.Bootstrap(penalty=1)),
        ("bagged", {"loss": "beta", "bags": 20}, lambda: pb.Bagged(pb.Gibbs(pb.losses.Beta()), bags=20)),
        ("martingale", {"predictive": "copula"}, lambda: pb.Martingale(pb.predictives.Copula())),
        (
            "variational",
            {"divergence": "renyi", "order": 0.5, "guide": "full-rank", "rate": "2"},
            lambda: pb.Variational(divergence=pb.divergences.Renyi(0.5), guide="full-rank", rate=2),
        ),
        (
            "variational",
            {"divergence": "reverse-kl"},
            lambda: pb.Variational(divergence=pb.divergences.ReverseKL()),
        ),
        ("flow", {"loss": "mmd", "mixture": True}, lambda: pb.Flow(pb.losses.MMD(), predictive=True)),
        ("ensemble", {"members": 5, "anchored": True}, lambda: pb.Ensemble(members=5, anchored=True)),
    ],
)
@pytest.mark.quick
def test_flags_name_the_librarys_updates(name, flags, expected):
    (update,) = request.build_updates([name], UpdateFlags(**flags)).values()
    assert repr(update) == repr(expected())


def test_the_help_lists_every_registered_family(run):
    assert set(FAMILIES) <= set(re.findall(r"\w+", run("fit", "--help").out))


def test_a_process_is_fitted_saved_and_used_to_predict(run):
    fit = run("fit", "phones.csv", "calls ~ year", "--kernel", "rbf", "--seed", 1, *SAVE, "--json")
    assert fit.json["summary"]["sigma"]["sd"] is None

    found = run("predict", "curve.nc", "phones.csv", "--json").json["predictions"]
    phones = pb.datasets.load("phones")
    expected = pb.fit(pb.GaussianProcess("calls ~ year", kernel="rbf"), phones, seed=1).predict(phones)
    assert found["mean"] == pytest.approx(expected["mean"].tolist())
