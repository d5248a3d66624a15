"""Pieces of a table that stay where they lie, while functions go to them and small answers come back."""

import abc
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from postbayes._engines.runtime.parallel import in_threads
from postbayes._errors import DataError, Error, FitError

Job = Callable[[Any], Any]

MOST_BYTES_HELD = 1 << 30
"""On one machine, partitions beyond this much wait in a temporary folder."""


class Parts(abc.ABC):
    """A sequence of partitions. Answers come in their order, so sums do not depend on who computed them."""

    noun = "partition"

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def converted(self, job: Job, *, keep: bool = False) -> "Parts":
        """What the job makes of each partition, left in its place. Unless they are kept, these are used up."""

    @abc.abstractmethod
    def _answers(self, jobs: Sequence[Job]) -> list[Any]:
        """What `attempt` gives for each job and its partition."""

    def map(self, jobs: Job | Sequence[Job]) -> list[Any]:
        """One pass, with one job for all partitions or one for each. Of several errors the first is raised."""
        answers = self._answers([jobs] * len(self) if callable(jobs) else jobs)
        for number, answer in enumerate(answers, 1):
            if isinstance(answer, Error):
                where = f"In {self.noun} {number} of {len(self)}: " * (len(self) > 1)
                raise type(answer)(f"{where}{answer}") if isinstance(answer, DataError) else answer
        return answers


class Held(Parts):
    """Partitions on this machine: in memory or, if there is a shelf, wherever that puts them."""

    noun = "batch"

    def __init__(self, parts: Iterable[Any], shelf: "Shelf | None" = None) -> None:
        self._shelf = shelf
        self._parts = [self._put(each) for each in parts]

    def __len__(self) -> int:
        return len(self._parts)

    def converted(self, job: Job, *, keep: bool = False) -> "Held":
        def convert(at: int) -> Any:
            result = attempt(job, _fetched(self._parts[at]))
            if not keep:
                self._parts[at] = None
            return self._put(result)

        result = Held((), self._shelf)
        result._parts = list(in_threads(convert, range(len(self))))
        return result

    def _answers(self, jobs: Sequence[Job]) -> list[Any]:
        return list(in_threads(lambda at: attempt(jobs[at], _fetched(self._parts[at])), range(len(self))))

    def _put(self, part: Any) -> Any:
        return part if self._shelf is None else self._shelf.put(part)


class Shelf:
    """Keeps values in memory up to a limit, and the rest in a private folder that `cleanup` removes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup, self._lock = cleanup, threading.RLock()
        self._folder: str | None = None
        self._held = 0

    def put(self, value: Any) -> "_Ticket":
        """Keep a value for as long as its ticket lives."""
        buffers: list[pickle.PickleBuffer] = []
        size = len(pickle.dumps(value, 5, buffer_callback=buffers.append))
        size += sum(memoryview(each).nbytes for each in buffers)
        try:
            with self._lock:
                if self._held + size <= MOST_BYTES_HELD:
                    self._held += size
                    return _Ticket(lambda: value, lambda: self._release(size))
                self._folder = self._folder or self._cleanup.enter_context(
                    tempfile.TemporaryDirectory(prefix="postbayes-", ignore_cleanup_errors=True)
                )
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                pickle.dump(value, file, 5)
        except OSError as error:
            raise FitError(
                f"The rows that do not fit in memory cannot be written to {tempfile.gettempdir()} "
                f"({error.strerror}). Set TMPDIR to a folder with room for twice the columns used."
            ) from error
        path = Path(file.name)
        return _Ticket(lambda: _read(path), lambda: path.unlink(missing_ok=True))

    def _release(self, size: int) -> None:
        with self._lock:
            self._held -= size


class _Ticket:
    def __init__(self, fetch: Callable[[], Any], release: Callable[[], None]) -> None:
        self.fetch, self._release = fetch, release

    def __del__(self) -> None:
        self._release()


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _fetched(part: Any) -> Any:
    return part.fetch() if isinstance(part, _Ticket) else part


def attempt(job: Job, part: Any) -> Any:
    """The job's answer. An error of ours is an answer too, and passes through later jobs."""
    try:
        return part if isinstance(part, Error) else job(part)
    except Error as error:
        return error.with_traceback(None)
