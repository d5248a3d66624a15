"""Partitions on the workers of a Dask cluster."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from postbayes._engines.runtime.parallel import report_lost_workers
from postbayes._errors import FitError
from postbayes._updates.partitions.parts import Job, Parts, attempt

_ATTEMPTS = 5
_WATCH_SECONDS = 0.5


class OnCluster(Parts):
    """The scheduler knows how each partition was made, and makes a lost one again.

    A pass is tied to the workers that hold the partitions, or idle workers would steal its tasks and copy rows.
    """

    def __init__(self, client: Any, futures: list[Any]) -> None:
        self._client, self._futures = client, futures

    def __len__(self) -> int:
        return len(self._futures)

    def converted(self, job: Job, *, keep: bool = False) -> "OnCluster":
        futures = self._client.map(attempt, [job] * len(self), self._futures, pure=False)
        if not keep:
            self._futures = []
        return OnCluster(self._client, futures)

    def _answers(self, jobs: Sequence[Job]) -> list[Any]:
        for _ in range(_ATTEMPTS):
            with report_lost_workers():
                if (answers := self._tried(jobs)) is not None:
                    return answers
        raise FitError(
            f"Workers died in {_ATTEMPTS} attempts at one pass. They may be running out of memory."
        )

    def _tried(self, jobs: Sequence[Job]) -> list[Any] | None:
        """The answers, or None if a worker died, since the tasks that were tied to it would wait for ever."""
        import distributed

        client = self._client
        with client.as_current():
            distributed.wait(self._futures)
        holders = client.who_has(self._futures)
        homes = [list(holders.get(each.key, ()))[:1] for each in self._futures]
        tasks = [
            client.submit(attempt, job, future, workers=home or None, pure=False)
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
