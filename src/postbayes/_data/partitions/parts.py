"""Partitions that stay where they lie, while functions go to them and small answers come back."""

import abc
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from postbayes._engines.runtime.parallel import in_threads, report_lost_workers
from postbayes._errors import DataError, Error, FitError

if TYPE_CHECKING:
    from distributed import Client, Future

Part = TypeVar("Part")
Answer = TypeVar("Answer")

MAX_BYTES_HELD = 1 << 30
"""On one machine, partitions beyond this much wait in a temporary folder."""

_ATTEMPTS = 5
_WATCH_SECONDS = 0.5


class Parts(abc.ABC, Generic[Part]):
    """A sequence of partitions. Answers come in their order, so sums do not depend on who computed them."""

    noun = "partition"

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def convert(self, job: Callable[[Part], Answer], *, keep: bool = False) -> "Parts[Answer]":
        """Replace each partition, where it lies, by the job's result. The old ones are used up unless kept."""

    @abc.abstractmethod
    def _run(self, jobs: Sequence[Callable[[Part], Answer]]) -> list[Any]:
        """The result of `_run_job` for each job and its partition."""

    def map(self, jobs: Callable[[Part], Answer] | Sequence[Callable[[Part], Answer]]) -> list[Answer]:
        """Make one pass, with one job for all partitions or one for each. Of several errors the first is raised."""
        answers = self._run([jobs] * len(self) if callable(jobs) else jobs)
        for number, answer in enumerate(answers, 1):
            if isinstance(answer, DataError) and len(self) > 1:
                raise type(answer)(f"In {self.noun} {number} of {len(self)}: {answer}")
            if isinstance(answer, Error):
                raise answer
        return answers


def _run_job(job: Callable[[Part], Answer], part: Part | Error) -> Answer | Error:
    """Run a job on a partition. An error of ours is returned as the answer, and passes through later jobs."""
    try:
        return part if isinstance(part, Error) else job(part)
    except Error as error:
        return error.with_traceback(None)


class LocalParts(Parts[Part]):
    """Partitions on this machine: in memory or, if there is a store, wherever that puts them."""

    noun = "batch"

    def __init__(self, parts: Iterable[Part], store: "SpillStore | None" = None) -> None:
        self._store = store
        self._handles = {position: self._put(part) for position, part in enumerate(parts)}

    def __len__(self) -> int:
        return len(self._handles)

    def convert(self, job: Callable[[Part], Answer], *, keep: bool = False) -> "LocalParts[Answer]":
        def convert_one(position: int) -> _Handle:
            result = _run_job(job, self._handles[position].fetch())
            if not keep:
                del self._handles[position]
            return self._put(result)

        converted: LocalParts[Answer] = LocalParts((), self._store)
        converted._handles = dict(enumerate(in_threads(convert_one, range(len(self)))))
        return converted

    def _run(self, jobs: Sequence[Callable[[Part], Answer]]) -> list[Any]:
        def run_one(position: int) -> Answer | Error:
            return _run_job(jobs[position], self._handles[position].fetch())

        return list(in_threads(run_one, range(len(self))))

    def _put(self, part: object) -> "_Handle":
        return _Handle(lambda: part) if self._store is None else self._store.put(part)


class _Handle:
    """The way to fetch a stored value. Its room is released when the handle dies."""

    def __init__(self, fetch: Callable[[], Any], release: Callable[[], None] = lambda: None) -> None:
        self.fetch, self._release = fetch, release

    def __del__(self) -> None:
        self._release()


class SpillStore:
    """A store that keeps values in memory up to a limit, and the rest in a private folder that `cleanup` removes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup, self._lock = cleanup, threading.RLock()
        self._folder: str | None = None
        self._bytes_held = 0

    def put(self, value: object) -> _Handle:
        """Keep a value for as long as its handle lives."""
        buffers: list[pickle.PickleBuffer] = []
        size = len(pickle.dumps(value, 5, buffer_callback=buffers.append))
        size += sum(memoryview(buffer).nbytes for buffer in buffers)
        try:
            with self._lock:
                if self._bytes_held + size <= MAX_BYTES_HELD:
                    self._bytes_held += size
                    return _Handle(lambda: value, lambda: self._release(size))
                if self._folder is None:
                    folder = tempfile.TemporaryDirectory(prefix="postbayes-", ignore_cleanup_errors=True)
                    self._folder = self._cleanup.enter_context(folder)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                pickle.dump(value, file, 5)
        except OSError as error:
            raise FitError(
                f"The rows that do not fit in memory cannot be written to {tempfile.gettempdir()} "
                f"({error.strerror}). Set TMPDIR to a folder with room for twice the columns used."
            ) from error
        path = Path(file.name)
        return _Handle(lambda: _unpickle(path), lambda: path.unlink(missing_ok=True))

    def _release(self, size: int) -> None:
        with self._lock:
            self._bytes_held -= size


def _unpickle(path: Path) -> object:
    with path.open("rb") as file:
        return pickle.load(file)


class DaskParts(Parts[Part]):
    """Partitions on the workers of a Dask cluster, whose scheduler makes a lost one again.

    A pass is tied to the workers that hold the partitions, or idle workers would steal its tasks and copy rows.
    """

    def __init__(self, client: "Client", futures: "list[Future]") -> None:
        self._client: Any = client  # Its methods are typed as if they might be coroutines.
        self._futures = futures

    def __len__(self) -> int:
        return len(self._futures)

    def convert(self, job: Callable[[Part], Answer], *, keep: bool = False) -> "DaskParts[Answer]":
        futures = self._client.map(_run_job, [job] * len(self), self._futures, pure=False)
        if not keep:
            self._futures = []
        return DaskParts(self._client, futures)

    def _run(self, jobs: Sequence[Callable[[Part], Answer]]) -> list[Any]:
        for _ in range(_ATTEMPTS):
            with report_lost_workers():
                answers = self._attempt(jobs)
            if answers is not None:
                return answers
        raise FitError(
            f"Workers died in {_ATTEMPTS} attempts at one pass. They may be running out of memory."
        )

    def _attempt(self, jobs: Sequence[Callable[[Part], Answer]]) -> list[Any] | None:
        """The answers, or None if a worker died, since the tasks that were tied to it would wait for ever."""
        import distributed

        client = self._client
        with client.as_current():
            distributed.wait(self._futures)
        holders = client.who_has(self._futures)
        homes = [list(holders.get(future.key, ()))[:1] for future in self._futures]
        tasks = [
            client.submit(_run_job, job, future, workers=home or None, pure=False)
            for job, future, home in zip(jobs, self._futures, homes, strict=True)
        ]
        watcher = ThreadPoolExecutor(1)
        gathering = watcher.submit(client.gather, tasks)
        try:
            while not wait([gathering], _WATCH_SECONDS).done:
                if not {worker for home in homes for worker in home} <= set(client.nthreads()):
                    return None
            return gathering.result()
        finally:
            if not gathering.done():
                client.cancel(tasks)
            watcher.shutdown(wait=False)
