"""Partitions agree on what the whole table would give: levels, knots, scales, priors and faults."""

import tempfile
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

import postbayes as pb
from postbayes._data.formulas import Formula
from postbayes._data.partitions import parts
from postbayes._data.partitions.pooling import PooledSample
from postbayes._data.partitions.rows import read_in_partitions
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._models.kinds import bind
from postbayes._models.regression.widening import widen_priors

ROWS = 24_000


def table():
    """Sorted by `x` and `soil`, with a level, a dummy and an event that occur in one batch only."""
    rng, rows = np.random.default_rng(0), np.arange(ROWS)
    frame = pd.DataFrame({"x": np.sort(rng.normal(size=ROWS)), "z": rng.gamma(3, size=ROWS).round(2)})
    frame["soil"] = np.sort(rng.choice(["clay", "peat", "sand"], ROWS))[::-1]
    frame.loc[17_000:17_019, "soil"] = "chalk"
    frame["flooded"], frame["event"] = (rows // 6 == 3000) * 1, (rows // 3 == 7000) * 1
    frame["year"], frame["w"] = 12 - rows // 6000, rng.integers(0, 4, ROWS)
    frame["y"] = frame.x + rng.standard_t(3, ROWS)
    frame.loc[5::500, "z"] = np.nan
    return frame


def bound_in_partitions(model, data, **options):
    run = Run.quiet(100)
    with float64(), ExitStack() as cleanup:
        rows = read_in_partitions(Rows.of(data, **options), Formula(model.formula), run, cleanup)
        return model._bind_partitions(rows, run), run.record


def batches(frame, folder, kind="csv", **options):
    path = folder / f"table.{kind}"
    frame.to_csv(path, index=False) if kind == "csv" else frame.to_parquet(path)
    return pb.read_table(path, batch_rows=5000, **options)


def leaves(tree):
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else None
    return [tree] if items is None else [leaf for each in items for leaf in leaves(each)]


@pytest.mark.parametrize(
    ("model", "kind", "options", "reading"),
    [
        (pb.Regression("y ~ scale(x) + bs(z, df=5) + soil + flooded"), "csv", {}, {}),
        (pb.Regression("y ~ poly(x, 3) + I(z > median(z)) + soil:z"), "parquet", {"frequency": "w"}, {}),
        (pb.Regression("y ~ ns(log(z - min(z) + 1), df=3) + year"), "parquet", {}, {"text": "year"}),
        (pb.Regression('event ~ I(soil == "chalk") + year', family="poisson"), "csv", {}, {"text": "year"}),
        (pb.Regression("soil ~ center(x) + factor(year)", family="categorical"), "csv", {}, {}),
        (pb.Regression("y ~ soil * factor(year)"), "csv", {}, {}),
    ],
    ids=["splines", "frequencies", "nested", "rare event", "categories", "empty cell"],
)
def test_formula_priors_and_unit_are_those_of_the_whole_table(tmp_path, model, kind, options, reading):
    data = batches(table(), tmp_path, kind, **reading)
    in_partitions, told = bound_in_partitions(model, data, dropna=True, **options)
    with float64():
        whole = bind(
            model, Rows.of(pb.read_table(data.path, **reading), dropna=True, **options), said := Record()
        )

    ours, theirs = in_partitions.origin.anchors["design"], whole.origin.anchors["design"]
    assert {**ours, "states": None} == {**theirs, "states": None}
    for call, state in theirs["states"].items():
        assert leaves(ours["states"][call]) == pytest.approx(leaves(state), rel=1e-9, abs=1e-12)
    for name in ("priors", "rows_dropped"):
        assert told.choices[name] == said.choices[name]
    assert in_partitions.origin.anchors["levels"] == whole.origin.anchors["levels"]
    for name, value in whole.origin.anchors["sketch"].items():
        close = None if value is None else pytest.approx(value, rel=1e-6, abs=1e-9)
        assert in_partitions.origin.anchors["sketch"][name] == close, name
    assert told.warnings == said.warnings


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_pooled_quantiles_are_numpys(seed):
    rng = np.random.default_rng(seed)
    values = np.append(rng.standard_cauchy(300).round(seed), [0.0, -0.0, 1e-300, -1e300])
    copies, cuts = rng.integers(1, 4, values.size), np.sort(rng.integers(values.size, size=4))
    pieces = parts.LocalParts(zip(np.split(values, cuts), np.split(copies * 1.0, cuts), strict=True))
    levels = [0.01, 0.3, 0.5, 0.77, 1]

    found = PooledSample("x", pieces).quantiles(levels)

    assert found == pytest.approx(np.quantile(values.repeat(copies), levels), rel=1e-12)


def test_the_priors_for_a_mean_allow_for_a_response_that_the_sample_missed(tmp_path):
    frame = table()
    missed = np.setdiff1d(
        frame.index[5000:], bound_in_partitions(pb.Regression("y ~ x"), batches(frame, tmp_path))[0].index
    )[0]
    frame.loc[missed, "y"] = 1e7
    problem = bound_in_partitions(pb.Regression("y ~ x"), batches(frame, tmp_path))[0]
    assert problem.y[0].max() < 1e7

    with float64():
        bulk, mean = (
            widen_priors(problem, each).origin.anchors["priors"]["scales"]["Intercept"]
            for each in ("bulk", "mean")
        )

    assert bulk < 100 < 5 * frame.y.sem() < mean


def test_columns_that_differ_in_few_rows_are_not_called_collinear(tmp_path):
    frame = table().assign(twin=lambda each: each.x + each.event, copy=lambda each: 2 * each.x)
    data = batches(frame, tmp_path, "parquet")
    assert bound_in_partitions(pb.Regression("y ~ x + twin"), data)[1].warnings == []
    assert "collinear" in bound_in_partitions(pb.Regression("y ~ x + copy"), data)[1].warnings[0]


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ z", {}, r'batch 1 of \d: Column "z" is missing .*first: row 5\)'),
        ("y ~ log(1 - event)", {}, r"batch \d of \d: .*undefined in 3 rows \(first: row 21000\)"),
        ("y ~ x + one", {"one": 1}, '"one" is 1 in every row'),
        ("y ~ kind", {"kind": ["clay"] * 23_000 + ["Clay"] * 1000}, 'both "clay" and "Clay"'),
        ("y ~ code", {"code": [1, 2] * 6000 + ["A"] * 12_000}, "text="),
        ("y ~ factor(x)", {}, "over 2,000 levels"),
    ],
)
def test_faults_are_found_in_whichever_partition_they_lie(tmp_path, formula, change, message):
    with pytest.raises(pb.DataError, match=message):
        pb.fit(formula, batches(table().assign(**change), tmp_path))


@pytest.mark.quick
def test_partitions_beyond_the_memory_limit_wait_on_disk_and_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MAX_BYTES_HELD", 20_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ExitStack() as cleanup:
        held = parts.LocalParts((np.full(1000, each, float) for each in range(5)), parts.SpillStore(cleanup))
        assert len(list(tmp_path.glob("*/*"))) == 3
        assert held.convert(np.square).map(np.sum) == [0, 1000, 4000, 9000, 16_000]
    assert not list(tmp_path.iterdir())
