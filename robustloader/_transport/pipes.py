"""The channel between the trainer and a worker on systems other than Linux, over `multiprocessing` pipes.

Those block, so the trainer's end has a thread for each direction. A worker then waits only for a trainer that is
suspended or holds the GIL. Sockets would need no threads, but Windows discards what a socket's dead peer had sent.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import queue
import sys
import threading
from collections import deque
from typing import Any, Callable, NamedTuple, Sequence

from .._platform import forks
from .._platform.descriptors import avoid_sigpipe, close_all
from .._platform.handover import pipe_for_child, receive_descriptor, send_descriptor
from .._platform.pages import Pages
from .loans import map_blocks

_POLL = 0.1
_PEER_IS_GONE = (EOFError, ConnectionError)


class WorkersPipes(NamedTuple):
    jobs: Any
    results: Any
    trainer_pid: int

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkersPipes, (pipe_for_child(self.jobs), pipe_for_child(self.results), self.trainer_pid)

    def close(self) -> None:
        self.jobs.close()
        self.results.close()


class TrainersEnd:
    """On another thread, `on_message` is called after each message, and `on_end` after the last."""

    backlog = 0  # the sending thread does the flushing

    def __init__(self, on_message: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: deque[tuple[memoryview, list[Pages]] | Exception] = deque()
        jobs, self._jobs = multiprocessing.Pipe(duplex=False)
        self._results, results = multiprocessing.Pipe()  # only a duplex one carries descriptors
        self.other_end = WorkersPipes(jobs, results, os.getpid())
        self._threads: list[threading.Thread] = []
        self._is_hung_up = False
        self.sent = 0
        self.ended = False  # all that the worker sent has been taken in
        forks.keep_from_children(self._jobs)
        forks.keep_from_children(self._results)

    def start(self) -> None:
        """Call it once the worker has its end."""
        self.other_end.close()
        for target in (self._keep_sending, self._keep_receiving):
            thread = threading.Thread(target=target, name="robustloader-pipe", daemon=True)
            thread.start()
            self._threads.append(thread)

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        self.sent += 1

    def flush(self) -> None:
        """See `backlog`."""

    def receive(self) -> tuple[Any, list[Pages]] | None:
        """The next message and its blocks, if one is waiting."""
        if not self._inbox:
            return None
        received = self._inbox.popleft()
        if isinstance(received, Exception):
            raise received
        return pickle.loads(received[0]), received[1]

    def _keep_sending(self) -> None:
        with self._jobs, contextlib.suppress(OSError):  # the worker is dead, which is reported in another way
            avoid_sigpipe(self._jobs)
            for content in iter(self._outbox.get, None):
                self._jobs.send_bytes(content)

    def _keep_receiving(self) -> None:
        try:
            with self._results, contextlib.suppress(*_PEER_IS_GONE):
                while self._receive_one():
                    pass
        except Exception as error:  # such as running out of descriptors
            if str(error) != "got end of file during message":
                self._inbox.append(error)
                self._on_message()
        self.ended = True
        self._on_end()

    def _receive_one(self) -> bool:
        was_hung_up = self._is_hung_up
        if not self._results.poll(0 if was_hung_up else _POLL):
            return not was_hung_up
        content, blocks = memoryview(self._results.recv_bytes()), []
        for _ in range(content[0]):  # mapped at once, since macOS allows few open files
            blocks += map_blocks([receive_descriptor(self._results)])
        self._inbox.append((content[1:], blocks))
        self._on_message()
        return True

    def stop_sending(self) -> None:
        self._outbox.put(None)

    def finish(self, seconds: float) -> None:
        """Take in what a worker that has ended had sent. A process that it started may still hold the pipe open."""
        self._is_hung_up = True
        self.stop_sending()
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close a loader on any thread
                thread.join(seconds)

    def hang_up(self) -> None:
        self.finish(0)
        self._inbox.clear()


class WorkersEnd:
    def __init__(self, pipes: WorkersPipes) -> None:
        self._pipes = pipes
        self._lock = threading.Lock()  # a dataset's thread may send a notice
        self.fd = pipes.results.fileno()
        self.ended = False
        for pipe in (pipes.jobs, pipes.results):
            forks.keep_from_children(pipe)
            if sys.platform != "win32":
                os.set_inheritable(pipe.fileno(), False)

    def send(self, message: object, fds: Sequence[int] = (), without_fds: Callable[[], object] | None = None) -> None:
        """Closes the descriptors once they are sent."""
        content = bytes([len(fds)]) + pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._lock, contextlib.suppress(*_PEER_IS_GONE):
            self._pipes.results.send_bytes(content)
            for fd in fds:
                send_descriptor(self._pipes.results, fd, self._pipes.trainer_pid)
        close_all(fds)

    def finish_sending(self, while_waiting: Callable[[], None]) -> None:
        """`send` has waited already."""

    def receive(self) -> tuple[Any, Sequence[int]] | None:
        try:
            content = self._pipes.jobs.recv_bytes() if self._pipes.jobs.poll(0) else None
        except (EOFError, OSError):
            self.ended, content = True, None
        return None if content is None else (pickle.loads(content), ())

    def wait(self, seconds: float) -> bool:
        with contextlib.suppress(OSError):  # Windows raises once the trainer has closed its end
            return bool(self._pipes.jobs.poll(max(seconds, 0)))
        return True
