"""Copying batches to pinned memory."""

from __future__ import annotations

import errno
import threading
import time
from concurrent import futures
from typing import Any

from .._core.backoff import Backoff
from .._core.pickled_error import add_note
from .._core.text import duration
from .._platform import torch_internals


class Pinning:
    """A placeholder for a batch that the pinning thread is working on."""

    def __init__(self, future: futures.Future[Any]) -> None:
        self.future = future

    def is_done(self, seconds: float) -> bool:
        return bool(futures.wait([self.future], seconds).done)


class Pinner:
    def __init__(self, device: str | None, recovery_timeout: float) -> None:
        self._device = device
        self._limit = recovery_timeout
        self._closed = threading.Event()
        self._thread: futures.ThreadPoolExecutor | None = None

    def pin(self, batch: Any) -> Any:
        backoff = Backoff(self._limit)
        while True:
            try:
                return torch_internals.pin(batch, self._device)
            except (OSError, MemoryError) as error:
                if isinstance(error, OSError) and error.errno not in (errno.ENOMEM, errno.EAGAIN):
                    raise
                wait = backoff.next_wait(time.monotonic())
                if wait is None or self._closed.wait(wait):
                    add_note(
                        error,
                        f"Pinning was refused for {duration(self._limit)} (recovery_timeout). Check free memory "
                        "and the limit on locked memory (`ulimit -l`), or pass pin_memory=False.",
                    )
                    raise

    def pin_later(self, batch: Any) -> Pinning:
        if self._thread is None:  # not before the supervisor is forked
            setup = torch_internals.pin_thread_setup(self._device)
            self._thread = futures.ThreadPoolExecutor(1, "robustloader-pin", initializer=setup)
        return Pinning(self._thread.submit(self._pin_unless_closed, batch))

    def _pin_unless_closed(self, batch: Any) -> Any:
        return None if self._closed.is_set() else self.pin(batch)

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            # The garbage collector may close an iterator on any thread, including the pinning thread.
            self._thread.shutdown(wait=not threading.current_thread().name.startswith("robustloader-pin"))
