"""Saves that fail, and files that are not what they should be."""

import errno
import os
import stat

import h5py
import numpy as np
import pytest
import xarray as xr

import postbayes as pb


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), pb.DataError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_save_leaves_the_old_file_and_no_litter(robust, path, monkeypatch, step, fault, raised):
    def fail(*_):
        raise fault

    robust.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(raised):
        robust.save(path, data=True)

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_permissions_and_links_are_kept(robust, path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link.nc")
    ordinary.touch()
    robust.save(path)
    assert path.stat().st_mode == ordinary.stat().st_mode

    path.chmod(0o640)
    link.symlink_to(path)
    robust.save(link, data=True)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert pb.load(path)._result.source.rows.data is not None


def test_bad_paths_are_named(robust, tmp_path):
    with pytest.raises(pb.DataError, match=r"no folder .*absent"):
        robust.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(pb.DataError, match="is a folder"):
        robust.save(tmp_path)
    with pytest.raises(pb.DataError, match="path must be"):
        robust.save(None)
    for wrong in (tmp_path / "absent.nc", tmp_path):
        with pytest.raises(pb.DataError, match="Cannot open"):
            pb.load(wrong)


def test_cut_and_flipped_files_are_refused(robust, path):
    robust.save(path)
    whole = path.read_bytes()
    for cut in [0, 5, *np.random.default_rng(0).integers(8, len(whole) - 100, 20)]:
        for content in (whole[:cut], whole[:cut] + bytes([whole[cut] ^ 1]) + whole[cut + 1 :]):
            path.write_bytes(content)
            with pytest.raises(pb.DataError, match=r"damaged|not a saved fit"):
                pb.load(path)


def test_a_file_rewritten_by_xarray_opens_unless_its_draws_changed(robust, path):
    robust.save(path)
    tree = xr.load_datatree(path, engine="h5netcdf")
    tree.to_netcdf(path, engine="h5netcdf")
    np.testing.assert_array_equal(pb.load(path).draws["x"], robust.draws["x"])

    tree["posterior"]["x"] += 1
    tree.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(pb.DataError, match="changed after it was saved"):
        pb.load(path)


def test_foreign_and_newer_files_are_refused(robust, path):
    path.write_text("x,y\n1,2\n")
    with pytest.raises(pb.DataError, match="not a saved fit"):
        pb.load(path)
    robust.to_arviz(log_likelihood=False).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(pb.DataError, match=r"not a fit that Posterior\.save wrote"):
        pb.load(path)
    robust.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["postbayes_format"] = 3
    with pytest.raises(pb.DataError, match=r"format 3.*Upgrade"):
        pb.load(path)
