"""Padding and sufficient statistics change the time that a fit takes, and nothing else."""

import numpy as np
import pandas as pd
import pytest
from oracles import line, quiet_fit

import postbayes as pb
from postbayes._updates import gibbs


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    rows = line(70).assign(o=rng.normal(size=70), f=rng.integers(1, 4, 70), c=np.arange(70) // 2)
    rows.loc[5, "y"] += 9
    return rows.assign(g=rng.choice(list("ab"), 70)).set_axis(pd.Index(range(100, 170)))


@pytest.mark.parametrize(
    ("update", "options"),
    [(pb.Power(0.5), {"frequency": "f"}), (pb.Robust(), {"frequency": "f", "cluster": "c"})],
)
def test_a_stand_in_gives_the_draws_of_the_table_itself(table, update, options, monkeypatch):
    cheap = quiet_fit("y ~ x + g + offset(o)", table, update, **options)
    monkeypatch.setattr(gibbs, "_stand_in", lambda problem, loss, rate: problem)
    plain = quiet_fit("y ~ x + g + offset(o)", table, update, **options)

    pd.testing.assert_frame_equal(cheap.summary(), plain.summary(), rtol=1e-5)
    pd.testing.assert_series_equal(cheap.weights, plain.weights, rtol=1e-6)
    assert (cheap.info["rows"], cheap.info["warnings"]) == (table.f.sum(), plain.info["warnings"])


@pytest.mark.parametrize(("update", "lengths"), [(pb.Robust(), (200, 217)), (pb.Bayes(), (200, 3000))])
def test_another_length_compiles_nothing(update, lengths, compilations):
    quiet_fit("y ~ x", line(lengths[0]), update)
    compilations.clear()
    quiet_fit("y ~ x", line(lengths[1]), update)
    assert compilations == []
