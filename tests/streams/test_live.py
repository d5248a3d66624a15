"""Stepping equals the whole pass, and a saved state carries on as if nothing had happened."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import postbayes as pb
from postbayes.streams import ChangeDetector, KalmanFilter, changepoints

HERE = Path(__file__).parent
LEVEL = {"F": 1, "H": 1, "Q": 0.01, "R": 1, "m0": 0, "P0": 1}


def jumping():
    y = np.random.default_rng(0).normal(size=120) + 30 * (np.arange(120) >= 58)
    y[20], y[90] = np.nan, 1e200
    return y


@pytest.mark.parametrize("options", [{}, {"members": 50, "seed": 4}])
def test_steps_equal_the_filter_though_saved_in_the_midst_of_a_jump(options, tmp_path, request):
    if options:
        request.getfixturevalue("unoptimised")
    y, live = jumping(), KalmanFilter(**LEVEL, **options)
    whole, steps = live.filter(y), []
    for t, value in enumerate(y):
        if t == 60:
            live.save(tmp_path / "state.json")
            live = KalmanFilter.load(tmp_path / "state.json")
        steps.append(live.step(None if np.isnan(value) else value))
    for name in ("mean", "cov", "weights", "restarts"):
        assert_allclose([getattr(step, name) for step in steps], getattr(whole, name), atol=1e-10)
    assert steps[62].restarts
    assert_allclose(live.forecast(2).cov, whole.forecast(2).cov, atol=1e-10)


def test_files_of_format_1_are_read():
    """Both were saved after the first 60 rows of `jumping()`."""
    y = jumping()
    live = KalmanFilter.load(HERE / "filter-format-1.json")
    assert_allclose(
        [live.step(value).mean for value in y[60:]], KalmanFilter(**LEVEL).filter(y).mean[60:], atol=1e-9
    )
    detector = ChangeDetector.load(HERE / "detector-format-1.json")
    assert [detector.step(value).position for value in y[60:]] == list(range(60, 120))
    assert detector.changes == [58]


@pytest.mark.quick
@pytest.mark.parametrize(("kind", "name"), [(KalmanFilter, "filter"), (ChangeDetector, "detector")])
def test_files_are_still_written_with_the_keys_of_format_1(kind, name, tmp_path):
    original = HERE / f"{name}-format-1.json"
    kind.load(original).save(tmp_path / "state.json")
    assert json.loads((tmp_path / "state.json").read_text()) == json.loads(original.read_text())


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "state.json"
    path.write_text("old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(pb.DataError, match="No space left"):
        KalmanFilter(**LEVEL).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-20], "not a whole file"),
        (lambda text: (HERE / "detector-format-1.json").read_text(), "not a whole file"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "Upgrade"),
        (lambda text: text.replace('"streak"', '"other"'), "damaged"),
        (lambda text: text.replace('"mean": [', '"mean": [1, '), "damaged"),
    ],
)
@pytest.mark.quick
def test_damaged_files_are_refused(spoil, words, tmp_path):
    (tmp_path / "state.json").write_text(spoil((HERE / "filter-format-1.json").read_text()))
    with pytest.raises(pb.DataError, match=words):
        KalmanFilter.load(tmp_path / "state.json")


def test_step_takes_one_row():
    with pytest.raises(pb.DataError, match="resume"):
        KalmanFilter(**LEVEL).step([1, 2, 3])


@pytest.mark.parametrize("gap", [0, None, "1 day"])
def test_a_gap_is_a_number_of_steps(gap):
    with pytest.raises(pb.DataError, match="number of steps"):
        ChangeDetector.load(HERE / "detector-format-1.json").step(1, gap=gap)


def six_levels():
    x = np.random.default_rng(1).normal(size=900) + np.repeat([0, 4, 0, -5, 1000, 1004], 150)
    x[400], x[500] = 50, np.nan
    return x


def test_a_detector_announces_each_change_once(tmp_path):
    x = six_levels()
    options = {"trend": False, "rate": 1, "centre": 0, "scale": 1}
    live, announced, sizes = changepoints(x[:100], **options).resume(), {}, []
    for t in range(100, 900):
        if t % 151 == 0:
            live.save(tmp_path / "state.json")
            live = ChangeDetector.load(tmp_path / "state.json")
            sizes.append((tmp_path / "state.json").stat().st_size)
        step = live.step(x[t])
        if step.change:
            announced[step.change] = step.position - step.change
    assert live.changes == list(announced) == [150, 300, 450, 600, 750]
    assert max(announced.values()) < 30  # For a while, a change could still be a burst.
    assert max(sizes) < 1.3 * min(sizes)


@pytest.mark.usefixtures("unoptimised")
def test_a_detector_equals_the_whole_search():
    x = six_levels()
    beta = {"method": "beta", "centre": 0, "scale": 1}
    live, whole = changepoints(x[:100], **beta).resume(), changepoints(x[:320], **beta)
    for value in x[100:320]:
        live.step(value)
    assert live.changes == whole.changes
    assert_allclose(live.run_lengths(), whole.run_lengths(), atol=1e-12)
