"""Hold NumPy's BLAS to one thread while we work.

Its idle threads spin, and take the cores from compiled code that runs between our small matrix products.
"""

import threading
from typing import Any

from threadpoolctl import ThreadpoolController


class _SingleThread:
    """A context that may be nested and shared by threads. The last to leave restores the user's setting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._controller: ThreadpoolController | None = None
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._controller = self._controller or ThreadpoolController()
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limit.restore_original_limits()


SINGLE_BLAS_THREAD = _SingleThread()
