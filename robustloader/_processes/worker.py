"""The work loop: take a job, make the batch, send it."""

from __future__ import annotations

import bdb
import contextlib
import gc
import os
import sys
import time
from collections import deque
from typing import Any, Callable, Protocol, Sequence

from .._checks.in_worker import WorkerChecks
from .._faults.causes import DESCRIPTORS
from .._faults.pickled_error import PickledError, format_error
from .._faults.records import LEAKY_REPLAY, Phase
from .._fetch.answers import Batch, FatalError, Outage, SetBack
from .._fetch.choice import source_for
from .._fetch.collate.in_worker import ArenaPackaging
from .._fetch.dataset_state import Attributes
from .._fetch.heartbeat import CLOSE_FILES, NO_DEBUGGER, SAMPLES, DeviceLost, Exhausted, Heartbeat, Stopped
from .._fetch.jobs import FindPosition, Job, Resume
from .._fetch.spec import LoaderSpec
from .._platform import descriptors, generators, rlimits
from .._platform.generator_states import HELD
from .._platform.heap import Heap
from .._platform.held_generators import HeldGenerators
from .._platform.memory import anonymous_bytes
from .._platform.system import is_linux, remove_openmp_file
from .._text import duration, show_error, size
from .._transport import encoding
from .._transport.arena import Arena
from .._transport.status_page import (
    AWAITED,
    BATCHES,
    BEAT,
    CLOSING,
    JOB,
    PHASE,
    PID,
    RECYCLE,
    SIZE,
    STOP,
    TAKEN,
    StatusPage,
)
from .._tuning.look_ahead import Lead
from .memory.budget import MemoryBudget
from .messages import JobMessage, Recycled, Result, Retire, Unstartable

_IDLE_BEFORE_TRIM = 10.0
_BEAT_INTERVAL = 0.02


class Channel(Protocol):
    """The worker's end of `_transport/channel.py` or `pipes.py`."""

    fd: int
    ended: bool

    def send(
        self, message: object, fds: Sequence[int] = (), without_fds: Callable[[], object] | None = None
    ) -> None: ...
    def finish_sending(self, while_waiting: Callable[[], None]) -> None: ...
    def receive(self) -> tuple[Any, Sequence[int]] | None: ...
    def wait(self, seconds: float) -> bool: ...


class Pickled(Protocol):
    def load(self) -> Any: ...


def serve(worker: int, source: LoaderSpec | Pickled, status_page: StatusPage, channel: Channel, stacks: int) -> None:
    heartbeat = Heartbeat(channel.send, status_page, worker)
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse_breakpoint
    try:
        with contextlib.suppress(Stopped):
            loop, error = heartbeat.attempt(_Loop, worker, source, status_page, heartbeat, channel)
            if error is None:
                loop.run()
            else:
                _send(channel, heartbeat, Unstartable(PickledError(error)))
    except BaseException as error:  # such as running out of memory, for the trainer to report
        with open(stacks, "w", closefd=False, errors="backslashreplace") as file:
            file.write(format_error(error.error if isinstance(error, DeviceLost) else error))
        raise SystemExit(1) from None
    heartbeat.row[PHASE] = Phase.LEFT


def _refuse_breakpoint(*_: Any, **__: Any) -> None:
    raise bdb.BdbQuit(NO_DEBUGGER)


class _Loop:
    def __init__(
        self,
        worker: int,
        source: LoaderSpec | Pickled,
        status_page: StatusPage,
        heartbeat: Heartbeat,
        channel: Channel,
    ) -> None:
        shared_files = descriptors.make_offsets_private()
        sockets = {inode for fd, inode in descriptors.sockets().items() if fd != channel.fd}
        inherited_bytes = anonymous_bytes(os.getpid()) if isinstance(source, LoaderSpec) else 0
        spec: LoaderSpec = source if isinstance(source, LoaderSpec) else source.load()
        self._budget = budget = spec.options.budget_bytes
        self._heap = Heap(budget and budget // (8 * spec.workers))
        self._heartbeat = heartbeat
        self._row = heartbeat.row
        self._channel = channel
        self._inbox: deque[Any] = deque()
        self._born = time.monotonic()
        self._inherited_attributes = Attributes(spec.dataset)
        spec.set_up_worker(worker)
        generators.current.held = HeldGenerators(spec.roots)
        self._checks = WorkerChecks(spec, channel.send)
        if spec.options.checks is not None and is_linux():
            self._checks.watch_inherited(sockets, shared_files, inherited_bytes, self._row, status_page)
        remove_openmp_file(os.getpid())
        self._arena = Arena(self._await_returns)
        self._packaging = ArenaPackaging(self._arena, heartbeat.stopwatch)
        self._fetcher = source_for(spec).make_fetcher(heartbeat, self._packaging)
        self._memory_budget = MemoryBudget(status_page, heartbeat, budget) if budget else None
        self._rng = generators.capture()
        self._epoch = -1
        self._lead = Lead(spec.depth)
        self._rows = status_page.workers

    def run(self) -> None:
        with contextlib.suppress(Stopped):
            self._serve_jobs()
        self._row[PHASE] = Phase.LEFT
        self._fetcher.close()
        if not self._channel.ended and self._row[STOP] != CLOSING:  # a new worker will take over
            del self._fetcher
            # Close what this worker opened on the dataset, such as an LMDB reader, but nothing inherited.
            self._inherited_attributes.put_back()
            gc.collect()

    def _serve_jobs(self) -> None:
        try:
            while (message := self._receive()) is not None and self._obey(message):
                pass
        except Stopped:
            if self._row[STOP] != CLOSING:
                self._make_room()
        except Exhausted as exhausted:
            _send(self._channel, self._heartbeat, _recycled_for(exhausted))

    def _receive(self) -> Any:
        idle = 0.0
        while not self._row[RECYCLE]:
            self._read_ahead()
            if self._channel.ended:
                return None
            if self._inbox:
                self._row[TAKEN] += 1
                return self._inbox.popleft()
            self._heartbeat.beat(Phase.IDLE)
            seconds = 0.05 if self._budget else 0.5  # another worker may be waiting for this one's memory
            idle += 0 if self._channel.wait(seconds) else seconds
            if idle > _IDLE_BEFORE_TRIM:
                self._arena.trim(0)
        raise Stopped

    def _read_ahead(self) -> None:
        """Read waiting messages.

        Read past the next job only if a later message may return a block that it could use.
        """
        while (not self._inbox or self._arena.has_large_blocks) and (received := self._channel.receive()) is not None:
            message = received[0]
            if type(message) is tuple:
                message = JobMessage.rebuild(message)
                self._arena.take_back(message.freed, message.kept)
            self._inbox.append(message)

    def _await_returns(self, seconds: float) -> bool:
        self._row[BEAT] += 1
        self._channel.wait(min(seconds, _BEAT_INTERVAL))
        self._read_ahead()
        return not self._channel.ended

    def _obey(self, message: Any) -> bool:
        """Handle one message. Returns False if this worker should exit and be replaced."""
        if isinstance(message, Retire):
            return False
        if isinstance(message, (Resume, FindPosition)) and message.rng is not None:
            generators.restore(message.rng)
            self._rng = message.rng
        if isinstance(message, Resume):
            generators.current.held.inherited = message.rng[HELD] if message.rng else ()
            self._fetcher.inherit_state(message.dataset_state)
            return True
        if isinstance(message, FindPosition):
            self._begin(message.job)
            answer = self._fetcher.find_position(message, encoding.decode(message.keys), self._rng)
            if self._fetcher.could_skip_replay and self._memory_budget and self._memory_budget.has_used_most_room():
                why = "replaying the stream has leaked again what recycling had freed"
                _send(self._channel, self._heartbeat, Recycled(why, LEAKY_REPLAY))
                return False
            result = Result(message.job.serial, answer)
        else:
            if message.job is None:
                return True
            while self._row[AWAITED] and self._is_too_far_ahead():
                if self._row[RECYCLE]:
                    raise Stopped
                self._heartbeat.pause(_BEAT_INTERVAL / 4)
            job = self._begin(message.job)
            if message.known is not None:
                job = job._replace(**encoding.decode(message.known))
            result = self._do(job, encoding.decode(message.keys))
        changes, fds = self._arena.end_batch()

        def with_copies() -> object:
            return result.flatten(self._arena.copy_out(changes))

        _send(self._channel, self._heartbeat, result.flatten(changes), fds, with_copies)
        return not isinstance(result.answer, (Outage, SetBack))

    def _is_too_far_ahead(self) -> bool:
        return self._lead.is_too_long(self._row[AWAITED] - 2, sum(row[PID] > 0 for row in self._rows))

    def _begin(self, job: Job) -> Job:
        self._heartbeat.beat(Phase.WAITING)
        self._row[JOB] = job.serial
        if job.epoch != self._epoch and not job.is_early:
            self._epoch = job.epoch
            self._checks.begin_epoch(job.epoch)
        if self._memory_budget is not None:
            self._memory_budget.before_batch()
        return job

    def _do(self, job: Job, keys: Any) -> Result:
        self._heartbeat.is_replaceable = self._row[BATCHES] > 0 and not job.once
        if job.changes:
            self._checks.note_changes(job.changes)
        stopwatch, batch_bytes = self._heartbeat.stopwatch, 0
        stopwatch.start()
        fetcher = self._fetcher
        answer = fetcher.fetch(job, keys, self._rng)
        self._row[PHASE] = Phase.BATCH
        if isinstance(answer, Batch):
            began = time.perf_counter()
            answer.content = encoding.seal(answer.content, self._arena)
            stopwatch.packing += time.perf_counter() - began
            batch_bytes = len(answer.content) + self._arena.taken_bytes
            self._packaging.steering.note_batch(self._arena)
            if self._arena.copied:
                self._heap.expect(self._arena.copied)
        cost = stopwatch.stop(batch_bytes)
        self._lead.note_batch(job.serial, batch_bytes)
        if self._checks.has_work:
            self._checks.after_batch()
        moved_to = None
        if job.seeds is None and (state := generators.capture()) != self._rng:
            moved_to = self._rng = state
        if self._memory_budget is not None and (error := self._memory_budget.after_batch()) is not None:
            answer = FatalError(PickledError(error))
        self._row[BATCHES] += 1
        progress, saved, landmark = fetcher.take_progress(), fetcher.take_state(), fetcher.take_landmark()
        return Result(job.serial, answer, moved_to, progress, saved, cost, landmark)

    def _make_room(self) -> None:
        row = self._row
        row[STOP] = 0
        error = self._memory_budget.after_batch(finished=False) if self._memory_budget is not None else None
        limit = "memory is nearly used up" if self._budget is None else f"memory_budget is {size(self._budget)}"
        age = duration(time.monotonic() - self._born)
        why = f"the worker (pid {os.getpid()}) had grown to {size(row[SIZE])} in {age}, and {limit}"
        _send(self._channel, self._heartbeat, Recycled(why) if error is None else Unstartable(PickledError(error)))


def _recycled_for(exhausted: Exhausted) -> Recycled:
    if exhausted.resource == SAMPLES:
        why = f"the collate_fn edits its samples, and has raised {show_error(exhausted.error)}"
        return Recycled(why, "collate", "A new worker loads them again, to find the cause.")
    why = f"the worker (pid {os.getpid()}) ran out of {exhausted.resource}"
    if exhausted.resource != DESCRIPTORS:
        return Recycled(f"{why}: {show_error(exhausted.error)}")
    limit = rlimits.show_limit("NOFILE")
    return Recycled(f"{why}, whose limit is {limit}: {show_error(exhausted.error)}", "descriptors", CLOSE_FILES)


def _send(
    channel: Channel,
    heartbeat: Heartbeat,
    message: object,
    fds: Sequence[int] = (),
    without_fds: Callable[[], object] | None = None,
) -> None:
    channel.send(message, fds, without_fds)
    channel.finish_sending(lambda: heartbeat.beat(Phase.WAITING))
