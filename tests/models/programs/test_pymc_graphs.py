"""The translation of PyMC for JAX: each distribution against PyMC's own log density, and the global state."""

import subprocess
import sys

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


def our_log_densities(model, theta):
    return densities(bind(model, Rows(None), Record()).model, np.array(theta))


@pytest.fixture(scope="module")
def log_densities():
    """For each case: our log density, whether that is all we know of the distribution, and PyMC's log density."""
    with pm.Model() as model:
        a = pm.HalfNormal("a")
        for name, (parameters, y) in CASES.items():
            getattr(pm, name.split()[0])(name, **parameters(a), observed=y)
    with pytensor.config.change_flags(cxx=""):
        graphs = model.logp(model.observed_RVs, sum=False)
        pymcs = pytensor.function(model.value_vars, graphs, mode=pytensor.compile.Mode("py", None))(0.4)
    cases = zip(CASES, our_log_densities(model, [0.4]), pymcs, strict=True)
    return {name: (*ours, expected) for name, ours, expected in cases}


@pytest.mark.parametrize("name", CASES)
def test_log_density_is_pymcs(log_densities, name):
    ours, is_unknown, expected = log_densities[name]
    np.testing.assert_allclose(ours, expected, rtol=1e-7)
    assert is_unknown == name.endswith("unknown")


def test_parameters_out_of_range_have_no_density_and_large_logits_keep_theirs():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Poisson("known", a, observed=[0])
        pm.Geometric("unknown", a, observed=[1])
        pm.Bernoulli("sure", logit_p=-50 * a, observed=[0])
    known, unknown, sure = (log_p.item() for log_p, _ in our_log_densities(model, [-1.0]))

    assert not np.isfinite(known)
    assert unknown == -np.inf
    assert sure == pytest.approx(-50)


@pytest.mark.slow
def test_a_fit_changes_no_global_state_and_pymc_still_gets_its_float64():
    script = """
import os, sys, jax, numpy as np, postbayes as pb
pb.fit, pb.load
assert "pymc" not in sys.modules
import pymc as pm, pytensor
state = lambda: (jax.config.jax_enable_x64, os.environ.get("XLA_FLAGS"), pytensor.config.cxx)
before = state()
with pm.Model() as model:
    pm.Normal("y", pm.Normal("mu"), observed=[1e8 + 1, 1e8 + 2])
posterior = pb.fit(model, seed=0)
backend = sys.modules["pytensor.link.jax.dispatch"]
posterior.predict(None)
assert abs(posterior.draws["mu"].mean() - (2e8 + 3) / 3) < 0.1
assert state() == before and jax.numpy.ones(1).dtype == "float32" and jax.device_count() == 1
assert sys.modules["pytensor.link.jax.dispatch"] is backend is pytensor.link.jax.dispatch

from pymc.sampling.jax import get_jaxified_logp
assert get_jaxified_logp(model)([np.array(1e8)]).dtype == "float64"
jax.config.update("jax_enable_x64", False)
get_jaxified_logp(model)
assert not jax.config.jax_enable_x64, "like the import, the change happens once"
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
