"""The disk cache for compiled code. Whoever can write to it can run code as the user, so it is private."""

import contextlib
import os
import re
import stat
import sys
from pathlib import Path

from postbayes._cli.console import tell

VARIABLE = "POSTBAYES_CACHE"
MOST_BYTES = 256 << 20

_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


class Cache:
    """A folder of JAX's compiled programs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._changed = folder.stat().st_mtime_ns

    def trim(self, most: int = MOST_BYTES) -> None:
        """If programs were added, remove those longest unused until the rest fit."""
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if self.folder.stat().st_mtime_ns == self._changed:
                return
            entries = [(each, each.stat()) for each in _entries(self.folder)]
            entries.sort(key=lambda entry: max(entry[1].st_atime, entry[1].st_mtime), reverse=True)
            for path, status in entries:
                most -= status.st_size
                if most < 0:
                    path.unlink(missing_ok=True)


def start() -> Cache | None:
    """Point JAX, which is not yet imported, at the cache. None if no folder of ours is in use."""
    given = os.environ.get(VARIABLE, "")
    if not given and os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        return None
    folder = None if given.casefold() in ("off", "0", "no", "false") else _private_folder(given)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = str(folder is not None)
    if folder is None:
        return None
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES"] = "-1"
    return Cache(folder)


def mend(warning: str) -> bool:
    """If JAX warns of a damaged entry, such as an interrupt leaves, remove it: JAX would never replace it."""
    found, folder = _UNREADABLE.match(warning), os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if not (found and folder):
        return False
    try:
        for path in _entries(Path(folder)):
            if path.name.startswith(f"{found[1]}-"):
                path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]


def _private_folder(given: str) -> Path | None:
    try:
        folder = (Path(given).expanduser() if given else _user_cache() / "postbayes").resolve()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        fault = _exposure(folder)
    except (OSError, RuntimeError) as error:
        fault = f"its folder cannot be made ({error})"
    else:
        if fault is None:
            return folder
    tell(
        f'Warning: Compiled code is not cached, as {fault}. Set {VARIABLE} to a private folder, or to "off".'
    )
    return None


def _user_cache() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    if (chosen := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
        return chosen
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _exposure(folder: Path) -> str | None:
    """How another user could change the folder's contents, if one could."""
    if sys.platform == "win32":  # Access lists keep the user's own folders private.
        return None
    status = folder.stat()
    if status.st_uid != os.geteuid():
        return f"{folder} belongs to another user"
    if status.st_mode & 0o077:
        return f"{folder} is open to other users (its mode is {stat.S_IMODE(status.st_mode):o}, not 700)"
    for parent in folder.parents:
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            return f"anyone can replace what is in {parent}"
    return None
