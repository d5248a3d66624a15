"""Certificates against known risks, and the guards that keep them valid."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import postbayes as pb
from postbayes._certify.split import Part, Split
from postbayes._cli import main
from postbayes._data.rows import Rows
from postbayes._data.units import Units


def two_classes(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    chance = expit(4 * x[:, 0] - 2 * x[:, 1])
    y = np.where(rng.random(rows) < chance, "sick", "well")
    return pd.DataFrame({"a": 1000 + 50 * x[:, 0], "b": x[:, 1] / 100, "y": y})


def bound_rows(table, seed, units=None):
    """Which rows a certificate with this seed keeps from its prior."""
    rows = Part(table, units or Units.plain(table.index))
    return Split.at_random(Rows(table), rows, 0.5, np.random.default_rng(seed)).bound.table.index


@pytest.fixture(scope="module")
def certificate():
    return pb.certify("y ~ a + b", two_classes(), seed=0)


@pytest.mark.quick
def test_the_bound_follows_from_the_figures_beside_it(certificate):
    risk, kl, n = certificate.risk, certificate.kl, certificate.n
    assert certificate.bound == pb.bounds.seeger(risk, kl, n, certificate.budget["bound"])
    assert (certificate.n, sum(certificate.budget.values())) == (100, pytest.approx(0.05))
    rows = two_classes().loc[bound_rows(two_classes(), 0)]
    errors = int((certificate.predict(rows, holdout=True) != rows["y"]).sum())
    assert certificate.holdout_bound == pytest.approx(stats.beta.ppf(0.95, errors + 1, 100 - errors))
    assert float(repr(certificate).split("at most")[1].split()[0].rstrip(".")) >= certificate.bound


def test_the_risk_is_that_of_predict_on_the_bounds_rows(certificate):
    rows = two_classes().loc[bound_rows(two_classes(), 0).repeat(200)]
    assert np.mean(certificate.predict(rows) != rows["y"]) == pytest.approx(certificate.risk, abs=0.004)


@pytest.mark.quick
def test_the_kl_is_that_between_the_two_normals(certificate):
    q, centre, sd = certificate._covered, certificate._centre.mean, certificate.info["prior_sd"]
    kl = np.sum(np.log(sd / q.sd) + (q.sd**2 + (q.mean - centre) ** 2) / (2 * sd**2) - 0.5)
    assert certificate.kl == pytest.approx(kl)
    assert certificate.kl > 0


def test_the_prior_knows_nothing_of_the_bounds_rows(certificate):
    table = two_classes()
    table.loc[bound_rows(table, 0)] = two_classes(100, seed=9).assign(a=lambda t: 7 * t["a"]).to_numpy()
    other = pb.certify("y ~ a + b", table, seed=0)
    new = two_classes(500, seed=1)
    assert np.array_equal(other._centre.mean, certificate._centre.mean)
    assert other.predict(new, holdout=True).equals(certificate.predict(new, holdout=True))
    assert other.bound > certificate.bound + 0.1


def test_the_bound_is_above_the_true_risk_and_not_far_above():
    new = two_classes(4000, seed=100)
    for seed in range(8):
        certified = pb.certify("y ~ a + b", two_classes(seed=seed), seed=seed)
        risk = np.mean(certified.predict(new) != new["y"])
        assert risk < certified.bound < risk + 0.3


def test_a_seed_repeats_a_certificate_and_its_predictions(certificate):
    again, new = pb.certify("y ~ a + b", two_classes(), seed=0), two_classes(2000, seed=1)
    assert again.bound == certificate.bound
    assert again.predict(new).equals(certificate.predict(new))
    assert not certificate.predict(new, seed=1).equals(certificate.predict(new, seed=2))


def test_frequencies_give_the_certificate_of_the_expanded_table():
    cells = pd.DataFrame({"a": [0, 0, 1, 1] * 2, "b": [0, 1] * 4, "y": [0] * 4 + [1] * 4})
    copies = np.array([60, 20, 9, 3, 5, 11, 30, 62])
    short = pb.certify("y ~ .", cells.assign(k=copies), frequency="k", seed=0)
    long = pb.certify("y ~ .", cells.loc[cells.index.repeat(copies)], seed=0)
    assert (short.n, short.holdout_bound) == (long.n, long.holdout_bound)
    assert short.bound == pytest.approx(long.bound, abs=1e-6)


def test_copies_are_refused_unless_they_are_named_as_clusters():
    table = two_classes(100).assign(person=range(100))
    doubled = pd.concat([table, table])
    with pytest.raises(pb.DataError, match="100 of the 200 rows repeat"):
        pb.certify("y ~ a + b", doubled, seed=0)
    clustered = pb.certify("y ~ a + b", doubled, cluster="person", seed=0)
    assert clustered.n == 50
    assert clustered.holdout_bound == pb.bounds.monte_carlo(clustered.info["holdout_risk"], 50, 0.05)


@pytest.mark.parametrize("value", [0.0, 0.5, 9.0], ids=["zeros", "a default", "a cap"])
def test_rows_that_share_an_atom_are_no_copies(value):
    table = two_classes()
    table.loc[:59, ["a", "b"]] = value
    assert pb.certify("y ~ a + b", table, seed=0).n == 100
    oversampled = pd.concat([table, *[table[-10:]] * 6])
    with pytest.raises(pb.DataError, match="rows repeat"):
        pb.certify("y ~ a + b", oversampled, seed=0)


def test_a_level_that_the_prior_never_saw_counts_as_an_error():
    table = two_classes().assign(site=["north", "south"] * 100, flag=0.0).drop(columns="b")
    rare = bound_rows(table, 0)[:10]
    table.loc[rare, ["site", "flag"]] = "island", 1.0
    certified = pb.certify("y ~ .", table, seed=0)
    others = table.loc[bound_rows(table, 0)[10:]]
    errors = (certified.predict(others, holdout=True) != others["y"]).sum()
    assert certified.info["holdout_risk"] == pytest.approx((errors + 10) / 100)
    assert certified.risk > 0.1 + 0.5 * errors / 100
    assert 'Left out "flag"' in certified.info["notes"][0]
    with pytest.raises(pb.DataError, match="island"):
        certified.predict(table.loc[rare])


def test_a_class_that_the_prior_never_saw_counts_as_an_error(certificate):
    table = two_classes()
    rows = table.loc[bound_rows(table, 0)]
    table.loc[rows.index[certificate.predict(rows, holdout=True) == rows["y"]][0], "y"] = "unsure"
    certified = pb.certify("y ~ a + b", table, seed=0)
    assert certified.info["holdout_risk"] == pytest.approx(certificate.info["holdout_risk"] + 0.01)


def test_the_names_of_clusters_are_not_taken_for_new_levels():
    table = two_classes().assign(site=["north", "south"] * 100, person=pd.Categorical(range(200)))
    table.loc[bound_rows(table, 0, Units.of(np.ones(200), np.arange(200)))[:10], "site"] = "island"
    certified = pb.certify("y ~ a + site", table, cluster="person", seed=0)
    assert certified.info["notes"][0].startswith("10 rows of the bound's")


def test_a_network_is_certified_where_no_line_would_do():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2600, 2))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": 10 * np.digitize(np.hypot(*x.T), [0.9, 1.5])})
    certified = pb.certify(pb.Network("y ~ a + b", hidden=(12,), family="categorical"), table[:600], seed=0)
    predicted = certified.predict(table[600:])
    assert set(predicted) == {0, 10, 20}
    assert np.mean(predicted != table["y"][600:]) < certified.bound < 0.25
    estimate, draws = certified.info["estimated_risk"], certified.info["risk_draws"]
    assert certified.risk == pb.bounds.monte_carlo(estimate, draws, certified.budget["sampled risk"])
    rows = table.loc[bound_rows(table[:600], 0).repeat(40)]
    assert np.mean(certified.predict(rows) != rows["y"]) == pytest.approx(estimate, abs=0.005)
    assert sum(certified.budget.values()) == pytest.approx(0.05)


def test_a_regression_is_certified_in_the_users_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    noise = np.where(rng.random(x.size) < 0.05, 5000, rng.normal(0, 10, x.size))
    table = pd.DataFrame({"x": x, "y": 300 + 80 * x + noise})
    certified = pb.certify("y ~ x", table, loss=lambda guess, y: jnp.abs(guess - y), cap=40, seed=0)
    least = 0.95 * 10 * (2 / np.pi) ** 0.5 + 0.05 * 40
    assert least < certified.holdout_bound < certified.bound < 1.4 * least
    assert certified.bound == pytest.approx(
        40 * pb.bounds.seeger(certified.risk / 40, certified.kl, 1000, certified.budget["bound"])
    )
    assert certified.predict({"x": [1.0]}, holdout=True)[0] == pytest.approx(380, abs=3)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("a ~ b", {}, "a loss that you bound"),
        ("a ~ b", {"loss": "squared"}, "a loss that you bound"),
        ("a ~ b", {"loss": "absolut", "cap": 1}, 'Did you mean "absolute"'),
        ("a ~ b", {"loss": pb.losses.Log(), "cap": 1}, "loss must be"),
        ("a ~ b", {"loss": lambda guess: guess, "cap": 1}, "one prediction and one response"),
        ("a ~ b", {"loss": "squared", "cap": np.inf}, "cap must"),
        (pb.Regression("y ~ a", family="bernoulli"), {"cap": 1}, "error rate"),
        (pb.Regression("y ~ a", family="bernoulli", priors="flat"), {}, "its own Gaussian prior"),
        ("y ~ a + (1|g)", {}, "not independent"),
        ("y ~ a", {"delta": 5}, "delta must"),
        ("y ~ a", {"prior_share": 0.01}, "10 rows each"),
        ("y ~ a", {"cluster": "g"}, "10 clusters each"),
        (lambda: None, {}, "pb.bounds"),
    ],
)
def test_what_would_be_invalid_is_refused_before_anything_compiles(model, options, message, compilations):
    with pytest.raises(pb.Error, match=message):
        pb.certify(model, two_classes().assign(g=list("abcd") * 50), seed=0, **options)
    assert not compilations


def test_the_command_gives_the_librarys_certificate(certificate, tmp_path, capsys, monkeypatch):
    path = str(tmp_path / "cases.csv")
    two_classes().to_csv(path, index=False)
    assert main(["certify", path, "y ~ a + b", "--seed", "0", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["bound"], printed["holdout_bound"]) == pytest.approx(
        (certificate.bound, certificate.holdout_bound)
    )

    monkeypatch.setattr("postbayes._data.tables.sources.LARGE_TEXT_BYTES", 0)
    assert main(["certify", path, "y ~ a + b", "--seed", "0", "--predict", path]) == 0
    out, err = capsys.readouterr()
    assert "With 95% confidence" in err
    assert repr(certificate).splitlines()[2] in err
    assert out.splitlines()[0] == "row,y"
    assert len(out.splitlines()) == 201

    assert main(["certify", path, "a ~ b"]) == 2
    assert "cap" in capsys.readouterr().err
