"""Supervised workers on systems other than Linux. The trainer starts them, and one of its threads watches them.

Nothing here refers to the loader, so a finaliser can hold it without keeping the loader alive.
"""

from __future__ import annotations

import contextlib
import os
import queue
from functools import partial
from typing import Any, Iterator, NamedTuple, Sequence

from ..._faults.hangs import TIME_TO_FINISH
from ..._faults.records import Death, Notice, Stalled
from ..._fetch.source import Source
from ..._observe.process_stats import ProcessStats
from ..._options import Reach
from ..._platform import libc
from ..._platform.pages import Pages, map_shared
from ..._platform.surroundings import SourceFiles, Surroundings
from ..._transport.pipes import TrainersEnd
from ..._transport.spawned_dataset import pickle_for_spawning
from ..._transport.status_page import KEPT, PID, RESTARTS, StatusPage, size_for
from ..supervisor import Refused, SupervisorConfig
from ..workers import ChannelLink, Connected, LinkedWorkers, SupervisorLost
from .supervisor import SupervisorThread


class _PipeLink(ChannelLink):
    def _blocks_in(self, attached: Sequence[Any]) -> Sequence[Pages]:
        return attached  # the pipe's thread has mapped them


class _Started(NamedTuple):
    worker: int
    link: ChannelLink


class PortableWorkers(LinkedWorkers):
    supervisor_pid: int | None = None

    def __init__(self, source: Source, method: str, stats: ProcessStats, workers: int) -> None:
        self._links = {}
        self._owner = os.getpid()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        # A method would make a cycle, and keep memory until a collection.
        self._wake = partial(self._wake_ups.put, None)
        spec, self._method, self._is_forked = source.spec, method, method == "fork"
        self._surroundings = Surroundings.now(method)
        self._source_files = None if self._is_forked else SourceFiles()
        options = spec.options.sent_to(Reach.SUPERVISOR)
        config = SupervisorConfig(
            self._owner, method, workers, source.may_wait_for_data, source.workers_hold_data, options
        )
        with contextlib.ExitStack() as cleanup:
            self._dataset: Any = spec
            if not self._is_forked:
                self._dataset = pickle_for_spawning(spec)
                cleanup.callback(self._dataset.close)
            self._status_file = libc.memory_file(size_for(spec.workers))
            cleanup.callback(os.close, self._status_file)
            self._status = StatusPage(map_shared(self._status_file).handle())
            self._status.supervisor[KEPT] = workers
            stats.add(self._status, None)
            cleanup.callback(stats.remove, self._status)
            cleanup.callback(self._close_links)
            self._supervisor = SupervisorThread(config, self._status, self._wake)
            cleanup.callback(self._supervisor.stop)
            for worker in range(workers):
                self._start(worker)
            self._cleanup = cleanup.pop_all()

    def _start(self, worker: int) -> None:
        channel, watched = TrainersEnd(self._wake, self._supervisor.wake), self._supervisor.new_worker(worker)
        to_restore = None if Surroundings.now(self._method) == self._surroundings else self._surroundings
        watched.start(self._method, self._dataset, self._status_file, channel, to_restore)
        link = _PipeLink(channel, watched.pid, watched.row, self._is_forked)
        self._supervisor.reports.append(_Started(worker, link))  # before the supervisor can report its end
        self._supervisor.watch(watched)
        self._wake()

    def request(self, worker: int, is_retry: bool) -> None:
        is_restart = self._status.workers[worker][PID] != 0 and not is_retry
        self._supervisor.reports.extend(self._notices_of_edits())
        try:
            self._start(worker)
        except OSError as error:
            self._supervisor.reports.append(Refused(worker, error))
            self._wake()
        else:
            self._status.supervisor[RESTARTS] += is_restart

    def note_known_hang(self, trace: str) -> None:
        self._supervisor.note_known_hang(trace)

    def flush(self) -> None:
        """Each pipe's thread does the flushing."""

    def wait(self, seconds: float, for_worker: int | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=max(0.0, seconds))

    def messages(self) -> Iterator[tuple[int | None, Any]]:
        while not self._wake_ups.empty():
            self._wake_ups.get()
        for worker in self._links:
            yield from self._unread(worker)
        while self._supervisor.reports and self._supervisor.error is None:
            yield from self._from_supervisor(self._supervisor.reports.popleft())
        if self._supervisor.error is not None:
            raise self._supervisor.error

    def _from_supervisor(self, message: Any) -> Iterator[tuple[int | None, Any]]:
        if isinstance(message, Notice):
            yield None, message
            return
        worker = message.worker
        if isinstance(message, _Started):
            self._links[worker] = message.link
            yield worker, Connected(message.link)
            yield from self._unread(worker)
            return
        if not isinstance(message, Refused):
            yield from self._unread(worker)  # results sent before the worker stalled or ended still count
            if not isinstance(message, Stalled):
                self._links.pop(worker).close()
        yield worker, message

    def _close_links(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
        self._dataset = None

    def shut_down(self, seconds: float = TIME_TO_FINISH) -> list[Death | SupervisorLost]:
        if os.getpid() != self._owner:
            return []
        try:
            self._supervisor.stop(seconds)
        finally:
            self._cleanup.close()
        deaths: list[Death | SupervisorLost] = [each for each in self._supervisor.reports if isinstance(each, Death)]
        self._supervisor.reports.clear()
        return deaths if seconds else []
