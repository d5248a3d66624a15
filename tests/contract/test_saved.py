"""A saved fit of each kind still opens, with what it gave when it was saved. Never write these files again."""

import json
from pathlib import Path

import pytest
from combinations import KINDS, SKEWED
from oracles import warnings_ignored

import postbayes as pb

FOLDER = Path(__file__).parents[1] / "results" / "storage" / "format-1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))
FOLDER_2 = FOLDER.with_name("format-2")
EXPECTED_2 = json.loads((FOLDER_2 / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_of_format_1_opens(name):
    kind, expected = KINDS[name.partition("-")[0]], EXPECTED[name]
    posterior = pb.load(FOLDER / f"{name}.nc", model=kind.model() if kind.holds_code else None)

    assert posterior.summary()["mean"].to_dict() == pytest.approx(expected["means"], rel=1e-12)
    if "predicted" in expected:
        with warnings_ignored():
            assert posterior.predict(kind.new)["mean"].tolist() == pytest.approx(
                expected["predicted"], rel=1e-6
            )
    if posterior._result.rows.are_available:
        assert "log_prior" in posterior.to_arviz()  # The rows bind again, and give the stored sums.


@pytest.mark.parametrize("name", EXPECTED_2)
def test_a_file_of_format_2_opens_and_takes_its_rows_back(name):
    kind, expected, path = KINDS[name.partition("-")[0]], EXPECTED_2[name], FOLDER_2 / f"{name}.nc"
    model = kind.model() if kind.holds_code else None
    posterior = pb.load(path, model=model)

    assert posterior.summary()["mean"].to_dict() == pytest.approx(expected["means"], rel=1e-12)
    if "predicted" in expected:
        with warnings_ignored():
            predicted = posterior.predict(kind.new)
        assert predicted["mean"].tolist() == pytest.approx(expected["predicted"], rel=1e-6)
    has_learnt_noise = "upper" in expected
    if has_learnt_noise:
        assert predicted["upper"].tolist() == pytest.approx(expected["upper"], rel=1e-6)
    with_rows = pb.load(path, model=model, data=SKEWED if has_learnt_noise else kind.data)
    assert with_rows.weights.sum() == pytest.approx(expected["total_weight"], rel=1e-6)
