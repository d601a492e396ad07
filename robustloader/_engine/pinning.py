"""Copying batches to pinned memory."""

from __future__ import annotations

import errno
import queue
import threading
import time
import weakref
from concurrent import futures
from typing import Any, Callable, Iterator

from .._faults.backoff import Backoff
from .._faults.pickled_error import add_note
from .._platform import torch_internals
from .._text import duration

_POLL = 0.002  # for batches that come during the trainer's step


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
        self._queue: queue.SimpleQueue[tuple[futures.Future[Any], Any] | bool | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def pin(self, batch: Any) -> Any:
        backoff = Backoff(self._limit)
        while True:
            try:
                return torch_internals.pin(batch, self._device)
            except Exception as error:
                if not _is_out_of_memory(error):
                    raise
                wait = backoff.next_wait(time.monotonic())
                if wait is None or self._closed.wait(wait):
                    add_note(
                        error,
                        f"Pinning was refused for {duration(self._limit)} (recovery_timeout). Check free memory "
                        "and the limit on locked memory (`ulimit -l`), or pass pin_memory=False.",
                    )
                    raise

    def start(self, read_ahead: Callable[[], bool]) -> None:
        """Start the thread, on the caller's current device. That initialises CUDA, so fork the supervisor first.

        `read_ahead` is a method that hands over the batches which have come, and says whether more are due.
        """
        self._read_ahead = weakref.WeakMethod(read_ahead)
        setup = torch_internals.pin_thread_setup(self._device)
        # Not a ThreadPoolExecutor, which refuses work once the main thread has ended.
        thread = threading.Thread(target=self._work, args=(setup,), name="robustloader-pin", daemon=True)
        thread.start()
        self._thread = thread

    def pin_later(self, batch: Any) -> Pinning:
        future: futures.Future[Any] = futures.Future()
        self._queue.put((future, batch))
        return Pinning(future)

    def expect_batches(self) -> None:
        self._queue.put(True)

    def _batches(self) -> Iterator[tuple[futures.Future[Any], Any]]:
        are_due = False
        while True:
            try:
                item = self._queue.get(timeout=_POLL if are_due else None)
            except queue.Empty:
                item = (self._read_ahead() or bool)()
            if item is None:
                return
            if isinstance(item, bool):
                are_due = item
            else:
                yield item
                del item

    def _work(self, setup: Callable[[], None]) -> None:
        is_set_up = False
        for future, batch in self._batches():
            try:
                if not is_set_up:
                    setup()
                    is_set_up = True
                future.set_result(None if self._closed.is_set() else self.pin(batch))
            except BaseException as error:
                future.set_exception(error)
            del future, batch  # or the batch's memory would be held until the next one comes

    def close(self) -> None:
        self._closed.set()
        self._queue.put(None)
        # The garbage collector may close an iterator on any thread, including the pinning thread.
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.EAGAIN)
    # CUDA's refusal has no class of its own. A full GPU, which waiting would not cure, is worded differently.
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "error: out of memory" in str(error))
