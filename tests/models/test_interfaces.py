"""Rows, their independent units, and the refusal of pairs that make no sense, below the level of `fit`."""

import numpy as np
import pandas as pd
import pytest
from combinations import KINDS, UPDATES, Y, is_refused

import postbayes as pb
from postbayes._data.rows import Rows
from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind

FREQUENCY, CLUSTER = np.array([2.0, 0, 1, 3, 1]), np.array([0, 0, 1, 1, 2])


@pytest.mark.quick
@pytest.mark.parametrize("cluster", [None, CLUSTER])
def test_scores_add_up_as_those_of_the_expanded_table_do(cluster):
    scores = np.random.default_rng(0).normal(size=(5, 2))
    copies = np.repeat(np.arange(5), FREQUENCY.astype(int))
    by_unit = pd.DataFrame(scores[copies]).groupby(np.arange(7) if cluster is None else cluster[copies]).sum()

    units = Units.of(FREQUENCY, cluster)

    assert (units.count, units.observations) == (len(by_unit), 7)
    np.testing.assert_allclose(units.score_covariance(scores), by_unit.T @ by_unit)


@pytest.mark.quick
def test_usable_rows_leave_out_gaps_and_rows_with_no_copies():
    table = pd.DataFrame({"y": [1, 2, np.nan, 4, 5], "g": list("qpqrq")}, index=list("abcde"))
    rows = Rows.of(table, frequency=FREQUENCY, cluster="g", dropna=True)

    kept, units = rows.usable(["y"], record := Record())

    assert list(kept.index) == list(units.index) == ["a", "d", "e"]
    assert (units.frequency.tolist(), units.codes.tolist()) == ([2, 3, 1], [0, 1, 0])
    assert record.choices["rows_dropped"] == 1


def test_a_pair_is_refused_before_the_data_are_read_or_anything_compiles(compilations):
    for name, kind in KINDS.items():
        for update in (update for update in UPDATES if is_refused(name, update)):
            with pytest.raises(pb.ModelError):
                pb.fit(kind.model(), "no such file.csv", UPDATES[update](kind))
    assert compilations == []


def test_a_simulator_takes_the_pseudo_rows_of_a_bootstrap():
    with float64():
        problem = bind(KINDS["Simulator"].model(), Rows.of(Y[:5], frequency=FREQUENCY), Record())
        longer = problem.with_more_rows([7.0, 8.0])

    assert longer.y[0].tolist() == [*Y[[0, 2, 3, 4]], 7, 8]
    assert longer.frequency.tolist() == [1] * 6
