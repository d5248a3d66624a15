"""Check a path, and replace its file in one step, so that a failed save leaves the old file whole."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path

from postbayes._errors import DataError

FilePath = str | os.PathLike[str]


def checked_path(path: object) -> Path:
    """A file's path, with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
        raise DataError(f'path must be the path of a file, such as "fit.nc", not {path!r:.80}.')
    return Path(os.path.expanduser(path))


def writable(path: FilePath) -> Path:
    """The file that a save to this path would replace, with links followed."""
    target = Path(os.path.realpath(checked_path(path)))
    if not os.path.isdir(target.parent):
        raise DataError(f'Cannot save to "{path}": there is no folder "{target.parent}". Create it first.')
    if os.path.exists(target) and not os.path.isfile(target):
        raise DataError(f'Cannot save to "{path}": it is a folder or a device. Give the name of a file.')
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise DataError(f'Cannot save to "{path}": the file is read-only.')
    return target


def replace(target: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Write the parts beside the target and move them onto it. An old file's permissions are kept."""
    temporary = target.with_name(f".postbayes-{secrets.token_hex(8)}.tmp")
    try:
        old_mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        mode = 0o666 if old_mode is None else 0o600  # Private until it gets the old file's mode.
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if old_mode is not None:
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                temporary.chmod(old_mode)
        os.replace(temporary, target)
    except OSError as error:
        raise DataError(
            f'Cannot save to "{target}": {error.strerror or error}. Nothing was changed.'
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
