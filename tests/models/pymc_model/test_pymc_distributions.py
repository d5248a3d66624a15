"""Each observed distribution's stand-in, against PyMC's own log density."""

import numpy as np
import numpyro.distributions as dist
import pymc as pm
import pytensor
import pytest

from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import compiled
from postbayes._engines.runtime.record import Record
from postbayes._models.distributions import log_density
from postbayes._models.kinds import bind

REAL, POSITIVE, COUNTS, BINARY = [-1.2, 0.3, 2.5], [0.2, 1.1, 3.5], [0, 2, 5], [0, 1, 1]
ROWS, COV = [[0.1, -0.4], [1.5, 2.0], [0.0, 0.7]], np.array([[2.0, 0.6], [0.6, 1.0]])
# `a` is a positive parameter.
CASES = {
    "Normal": (lambda a: {"mu": a, "tau": 2 * a}, REAL),
    "StudentT": (lambda a: {"nu": 3 + a, "mu": -a, "sigma": a}, REAL),
    "Laplace": (lambda a: {"mu": -a, "b": a}, REAL),
    "Cauchy": (lambda a: {"alpha": -a, "beta": a}, REAL),
    "Logistic": (lambda a: {"mu": -a, "s": a}, REAL),
    "Gumbel": (lambda a: {"mu": -a, "beta": a}, REAL),
    "LogNormal": (lambda a: {"mu": -a, "sigma": a}, POSITIVE),
    "Gamma": (lambda a: {"alpha": 1 + a, "beta": a}, POSITIVE),
    "Gamma by mean": (lambda a: {"mu": 1 + a, "sigma": a}, POSITIVE),
    "InverseGamma": (lambda a: {"alpha": 1 + a, "beta": a}, POSITIVE),
    "Exponential": (lambda a: {"lam": a}, POSITIVE),
    "HalfNormal": (lambda a: {"sigma": a}, POSITIVE),
    "HalfCauchy": (lambda a: {"beta": a}, POSITIVE),
    "Beta": (lambda a: {"alpha": a, "beta": 2 + a}, [0.1, 0.5, 0.8]),
    "Weibull": (lambda a: {"alpha": a, "beta": 2 + a}, POSITIVE),
    "MvNormal": (lambda a: {"mu": a * np.arange(2), "cov": a * COV}, ROWS),
    "MvNormal by tau": (lambda a: {"mu": a * np.arange(2), "tau": a * COV}, ROWS),
    "MvNormal by chol": (lambda a: {"mu": a * np.arange(2), "chol": a * np.linalg.cholesky(COV)}, ROWS),
    "Bernoulli": (lambda a: {"p": a / 3}, BINARY),
    "Bernoulli by logit": (lambda a: {"logit_p": a}, BINARY),
    "Binomial": (lambda a: {"n": [5, 6, 7], "p": a / 3}, COUNTS),
    "Binomial by logit": (lambda a: {"n": 7, "logit_p": a}, COUNTS),
    "BetaBinomial": (lambda a: {"n": 7, "alpha": a, "beta": 2 + a}, COUNTS),
    "Categorical": (lambda a: {"logit_p": a * np.arange(6)}, COUNTS),
    "OrderedLogistic": (lambda a: {"eta": a, "cutpoints": np.arange(5.0), "compute_p": False}, COUNTS),
    "Poisson": (lambda a: {"mu": a}, COUNTS),
    "NegativeBinomial": (lambda a: {"mu": a, "alpha": 2 + a}, COUNTS),
    "NegativeBinomial by p": (lambda a: {"p": a / 3, "n": 2 + a}, COUNTS),
    "SkewNormal unknown": (lambda a: {"mu": a, "sigma": a, "alpha": 0.0}, REAL),
    "ZeroInflatedPoisson unknown": (lambda a: {"psi": a / 3, "mu": a}, COUNTS),
}


@compiled
def densities(model, theta):
    return [(log_density(*site), isinstance(site.distribution, dist.Unit)) for site in model(theta).sites]


def ours(model, theta):
    return densities(bind(model, Rows(None), Record()).model, np.array(theta))


def theirs(model, variable, value):
    with pytensor.config.change_flags(cxx=""):
        return model.logp(variable, sum=False)[0].eval({model.value_vars[0]: value}, mode="FAST_COMPILE")


@pytest.fixture(scope="module")
def everything():
    with pm.Model() as model:
        a = pm.HalfNormal("a")
        for name, (parameters, y) in CASES.items():
            getattr(pm, name.split()[0])(name, **parameters(a), observed=y)
    return model, dict(zip(CASES, ours(model, [0.4]), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_log_density_is_pymcs(everything, name):
    model, found = everything
    np.testing.assert_allclose(found[name][0], theirs(model, model[name], 0.4), rtol=1e-7)
    assert found[name][1] == name.endswith("unknown")


def test_parameters_out_of_range_have_no_density_and_large_logits_keep_theirs():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Poisson("known", a, observed=[0])
        pm.Geometric("unknown", a, observed=[1])
        pm.Bernoulli("sure", logit_p=-50 * a, observed=[0])
    known, unknown, sure = (each[0].item() for each in ours(model, [-1.0]))

    assert not np.isfinite(known)
    assert unknown == -np.inf
    assert sure == pytest.approx(-50)
