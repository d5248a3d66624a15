"""The disk cache is private, can be moved or turned off, and stays within its size."""

import os
import sys

import pytest

from postbayes._cli import process

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The checks are of POSIX permissions.")


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    return os.environ


def entry(folder, name, size=10, used=0):
    path = folder / f"{name}-{'0' * 64}-cache"
    path.write_bytes(bytes(size))
    os.utime(path, (used, used))
    return path


def test_the_default_folder_is_private(environment, tmp_path):
    process.start_cache()
    assert environment["JAX_COMPILATION_CACHE_DIR"] == str(tmp_path / "postbayes")
    assert (tmp_path / "postbayes").stat().st_mode & 0o777 == 0o700


def test_it_can_be_turned_off(environment, tmp_path):
    environment["POSTBAYES_CACHE"] = "off"
    assert process.start_cache() is None
    assert environment["JAX_ENABLE_COMPILATION_CACHE"] == "False"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "fault", ["open to other users", "another user", "anyone can replace", "cannot be made"]
)
def test_a_folder_that_is_not_private_is_not_used(environment, tmp_path, monkeypatch, capsys, fault):
    folder = tmp_path / "parent" / "cache"
    folder.mkdir(0o700, parents=True)
    environment["POSTBAYES_CACHE"] = str(folder)
    if fault == "open to other users":
        folder.chmod(0o770)
    elif fault == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    elif fault == "anyone can replace":
        folder.parent.chmod(0o777)
    else:
        folder.rmdir()
        folder.touch()
    assert process.start_cache() is None
    assert "JAX_COMPILATION_CACHE_DIR" not in environment
    assert fault in capsys.readouterr().err


def test_trimming_removes_the_longest_unused_and_no_other_file(tmp_path):
    os.utime(tmp_path, (0, 0))
    kept = process.Cache(tmp_path)
    entries = [entry(tmp_path, f"jit_{used}", used=used) for used in (3, 1, 4, 2)]
    (tmp_path / "thesis-cache").write_bytes(bytes(100))
    kept.trim(25)
    assert [path.exists() for path in entries] == [True, False, True, False]
    assert (tmp_path / "thesis-cache").exists()
