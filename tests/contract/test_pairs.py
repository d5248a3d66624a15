"""Each model with each update gives a Posterior on which everything works, or is refused with a reason."""

import numpy as np
import pandas as pd
import pytest
from combinations import KINDS, PAGE, UPDATES, X, Y, is_refused, table
from leaks import leaks
from oracles import quiet_fit, warnings_ignored

import postbayes as pb

PAIRS = [(kind, update) for kind in KINDS for update in UPDATES]
# Calibrated() is Gibbs with the log loss, which these models are given already.
REPEATS = [(kind, "Calibrated") for kind in ("formula", "NumPyro", "PyMC")]
FITTED = [pair for pair in PAIRS if not (is_refused(*pair) or pair in REPEATS)]
NAMES = [f"Person{i:02}" for i in range(len(Y))]


@pytest.mark.quick
@pytest.mark.parametrize(("name", "update"), [pair for pair in PAIRS if is_refused(*pair)])
def test_a_refusal_names_an_update_that_works(name, update):
    kind = KINDS[name]
    with pytest.raises(pb.ModelError) as caught:
        pb.fit(kind.model(), kind.data, UPDATES[update](kind))
    assert any(other in str(caught.value) for other in UPDATES if not is_refused(name, other))


@pytest.mark.parametrize(("name", "update"), FITTED)
@pytest.mark.slow
def test_everything_works_on_the_result(name, update, tmp_path, monkeypatch, request):
    # Every update runs as users compile it, on a formula and on NumPyro. These kinds take the same paths.
    if name in ("PyMC", "Unnormalised"):
        request.getfixturevalue("unoptimised")
    # Drawing takes most of a report's time, and tests/report looks at the pictures.
    monkeypatch.setattr("postbayes._report.figures.image", lambda panel, size: b"")
    kind = KINDS[name]
    model, data = (
        kind.model(),
        kind.data.set_axis(NAMES) if isinstance(kind.data, pd.DataFrame) else kind.data,
    )
    posterior = quiet_fit(model, data, UPDATES[update](kind), draws=200)
    summary, checks = posterior.summary(), pb.check(posterior).table
    assert np.isfinite(summary["mean"]).all()
    assert set(checks["assumption"]) == {"A1", "A2", "A3"}
    assert posterior.info["update"] in repr(posterior)
    assert len(posterior.to_arviz()["posterior"].data_vars) == len(posterior.draws)

    posterior.save(tmp_path / "fit.nc", data=True)
    loaded = pb.load(tmp_path / "fit.nc", model=model if kind.holds_code else None)
    pd.testing.assert_frame_equal(loaded.summary(), summary)
    with warnings_ignored():
        loaded.report(tmp_path / "fit.html")
        if kind.new is not None:
            predicted = posterior.predict(kind.new)
            assert len(predicted) == 3
            assert (predicted["lower"] < predicted["upper"]).all()
            pd.testing.assert_frame_equal(loaded.predict(kind.new), predicted)
    page = (tmp_path / "fit.html").read_text("utf-8")
    assert all(f"<b>{check}</b>" in page for check in checks["check"])

    if name == "GaussianProcess" or (name, update) == ("None", "Martingale"):
        with pytest.raises(pb.DataError, match=r"made of its rows.*data=True"):
            posterior.save(tmp_path / "fit.nc")
        return
    posterior.save(tmp_path / "fit.nc")
    assert leaks(tmp_path / "fit.nc", NAMES, X, Y) == []
    again = pb.load(tmp_path / "fit.nc", model=model if kind.holds_code else None, data=data)
    pd.testing.assert_series_equal(again.weights, posterior.weights, atol=1e-9)


def test_the_manual_has_this_table():
    assert PAGE.read_text("utf-8").endswith(table())
