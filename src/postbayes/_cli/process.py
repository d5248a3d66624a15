"""What only the owner of a process may do: handle signals, tune the collector, set JAX's cache and leave at once."""

import contextlib
import gc
import io
import os
import re
import signal
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from postbayes._cli.console import tell

_INTERRUPTED = 130
_PIPE_CLOSED = 141
_CLEAN_UP_SECONDS = 1.0

_CACHE_VARIABLE = "POSTBAYES_CACHE"
_MAX_CACHE_BYTES = 256 << 20
_CACHE_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_DAMAGE_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


class Process:
    """One run of the `postbayes` program."""

    def __init__(self) -> None:
        self._is_interrupted = False
        self._cache: Cache | None = None

    def run(self, command: Callable[[], int]) -> NoReturn:
        """Run the command, then exit without Python's teardown, which is slow and waits for busy threads."""
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._interrupt)
        gc.disable()
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is None:
                setattr(sys, name, io.StringIO())
            elif isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        try:
            code = command()
            sys.stdout.flush()
            if self._cache:
                self._cache.trim()
        except BrokenPipeError:
            code = _PIPE_CLOSED
        except BaseException:
            # An interrupt that lands inside an import can come out as any exception.
            if not self._is_interrupted:
                raise
            code = _INTERRUPTED
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(_INTERRUPTED if self._is_interrupted else code)

    def load_library(self) -> None:
        """Set the disk cache and import the library, whose objects the collector then never looks at."""
        self._cache = start_cache()
        import postbayes._fit  # noqa: F401

        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()

    def _interrupt(self, *_: object) -> None:
        """Unwind, so that half-written files are removed, but leave anyway if the interrupt is swallowed."""
        if not self._is_interrupted:
            self._is_interrupted = True
            sys.unraisablehook = lambda _: None
            threading.Timer(_CLEAN_UP_SECONDS, os._exit, [_INTERRUPTED]).start()
            raise KeyboardInterrupt


class Cache:
    """A folder of JAX's compiled programs. Whoever can write to it can run code as the user, so it is private."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modified_at_start = folder.stat().st_mtime_ns

    def trim(self, max_bytes: int = _MAX_CACHE_BYTES) -> None:
        """Remove the programs that have gone longest unused until the rest fit, if any were added."""
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if self._folder.stat().st_mtime_ns == self._modified_at_start:
                return
            entries = [(path, path.stat()) for path in _cache_entries(self._folder)]
            entries.sort(key=lambda entry: max(entry[1].st_atime, entry[1].st_mtime), reverse=True)
            total_bytes = 0
            for path, status in entries:
                total_bytes += status.st_size
                if total_bytes > max_bytes:
                    path.unlink(missing_ok=True)


def start_cache() -> Cache | None:
    """Point JAX, which is not yet imported, at the cache. The result is None if no folder of ours is in use."""
    setting = os.environ.get(_CACHE_VARIABLE, "")
    if not setting and os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        return None
    folder = None if setting.casefold() in ("off", "0", "no", "false") else _private_folder(setting)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = str(folder is not None)
    if folder is None:
        return None
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES"] = "-1"
    return Cache(folder)


def remove_damaged_entry(warning: str) -> bool:
    """Remove the cache entry that a warning of JAX calls damaged, and say whether that was done.

    An interrupt can leave such an entry, and JAX would never replace it.
    """
    match, folder = _DAMAGE_WARNING.match(warning), os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if not (match and folder):
        return False
    try:
        for path in _cache_entries(Path(folder)):
            if path.name.startswith(f"{match[1]}-"):
                path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _cache_entries(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _CACHE_ENTRY.fullmatch(path.name)]


def _private_folder(setting: str) -> Path | None:
    """Make the cache's folder. If that fails, or the folder is not private, warn and give None."""
    try:
        folder = (Path(setting).expanduser() if setting else _user_cache_folder() / "postbayes").resolve()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        fault = _why_not_private(folder)
        if fault is None:
            return folder
    except (OSError, RuntimeError) as error:
        fault = f"its folder cannot be made ({error})"
    advice = f'Set {_CACHE_VARIABLE} to a private folder, or to "off".'
    tell(f"Warning: Compiled code is not cached, as {fault}. {advice}")
    return None


def _user_cache_folder() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if chosen.is_absolute():
        return chosen
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _why_not_private(folder: Path) -> str | None:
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
