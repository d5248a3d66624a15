"""The DataTree, against SciPy's densities and ArviZ's own readers."""

import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from oracles import line, quiet_fit
from scipy import stats

import postbayes as pb
from postbayes._results import export


def flat(variable):
    return variable.to_numpy().reshape(-1, *variable.shape[2:])


def normal_log_densities(posterior, table):
    draws = {name: values[:, None] for name, values in posterior.draws.items()}
    mean = draws["Intercept"] + draws["x"] * table["x"].to_numpy()
    return stats.norm.logpdf(table["y"].to_numpy(), mean, draws["sigma"])


def test_a_robust_fit_exports_plain_densities_and_keeps_its_losses_apart(robust, table):
    tree = robust.to_arviz()

    np.testing.assert_allclose(flat(tree["log_likelihood"]["y"]), normal_log_densities(robust, table))
    assert flat(tree["loss"]["y"])[:, 7].max() < 10 < -flat(tree["log_likelihood"]["y"])[:, 7].max()
    assert list(tree["observed_data"]["row"].values) == list(table.index)
    np.testing.assert_array_equal(tree["observed_data"]["y"], table["y"])
    np.testing.assert_array_equal(tree["constant_data"]["weight"], robust.weights)
    assert tree["constant_data"]["rate"] == robust.rate
    assert "loo" in tree.attrs["caveat"]


def test_arviz_loo_of_ordinary_bayes_matches_the_closed_form():
    rows = line(60)
    x, y = np.column_stack([np.ones(60), rows["x"]]), rows["y"].to_numpy()
    hat = x @ np.linalg.solve(x.T @ x, x.T)
    residual, left = y - hat @ y, 1 - np.diag(hat)
    scale = np.sqrt((residual @ residual - residual**2 / left) / 57 / left)
    tree = quiet_fit("y ~ x", rows, draws=2000).to_arviz()

    assert arviz_stats.loo(tree).elpd == pytest.approx(
        stats.t.logpdf(residual / left, 57, 0, scale).sum(), abs=0.5
    )
    assert "caveat" not in tree.attrs
    assert "loss" not in tree.children


def test_a_loss_with_no_distribution_has_no_log_likelihood(table):
    posterior = quiet_fit("y ~ x", table, pb.Gibbs(pb.losses.Squared(), rate=1), draws=400)
    tree = posterior.to_arviz()
    mean = posterior.draws["Intercept"][:, None] + np.outer(posterior.draws["x"], table["x"])

    assert "log_likelihood" not in tree.children
    assert list(tree["log_prior"].data_vars) == ["coefficients"]
    np.testing.assert_allclose(flat(tree["loss"]["y"]), (table["y"].to_numpy() - mean) ** 2 / 2)


def test_large_matrices_are_left_out_unless_asked_for(robust, monkeypatch):
    monkeypatch.setattr(export, "_MAX_BYTES", 1000)
    with pytest.warns(pb.FitWarning, match="log_likelihood=True"):
        assert "log_likelihood" not in robust.to_arviz().children
    assert {"log_likelihood", "loss"} <= set(robust.to_arviz(log_likelihood=True).children)
    assert not {"log_likelihood", "loss"} & set(robust.to_arviz(log_likelihood=False).children)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_awkward_names_masks_scales_and_priors_without_jacobians(path):
    def model(y, present):
        mean = numpyro.sample("chain", dist.Normal(1.0, 3.0))
        scale = numpyro.sample("m/s", dist.Gamma(3.0, 2.0))
        numpyro.deterministic("m÷s", scale > 1)
        numpyro.deterministic("draw", mean * np.arange(2.0))
        with numpyro.handlers.scale(scale=3.0):
            numpyro.sample("a/b", dist.Normal(mean, scale).mask(present), obs=y)

    data = {"y": np.array([1.0, np.nan, 3.0, 2.5]), "present": np.array([True, False, True, True])}
    posterior = quiet_fit(model, data, pb.Power(0.5), draws=400)
    tree, draws = posterior.to_arviz(), posterior.draws

    names = {variable.attrs["name"]: name for name, variable in tree["posterior"].data_vars.items()}
    assert names == {"chain": "chain_", "m/s": "m÷s_", "m÷s": "m÷s", "draw": "draw_"}
    expected = stats.norm.logpdf([1, 3, 2.5], draws["chain"][:, None], draws["m/s"][:, None])
    np.testing.assert_allclose(flat(tree["log_likelihood"]["a÷b"]), expected)
    np.testing.assert_allclose(flat(tree["log_prior"]["m÷s"]), stats.gamma.logpdf(draws["m/s"], 3, scale=0.5))
    assert tree["observed_data"]["row"].values.tolist() == [0, 2, 3]
    assert tree["constant_data"]["scale"].values.tolist() == [3, 3, 3]
    assert arviz_stats.psense(tree, group="prior", var_names=["chain_"])["chain_"] > 0

    tree.to_netcdf(path, engine="h5netcdf")
    xr.testing.assert_equal(xr.load_datatree(path, engine="h5netcdf"), tree)
    posterior.save(path, data=True)
    loaded = pb.load(path, model=model)
    for name, values in draws.items():
        np.testing.assert_array_equal(loaded.draws[name], values, strict=True)
    xr.testing.assert_allclose(loaded.to_arviz(), tree)
