"""What the pool needs of a system, and the part of that which all systems share."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable, Iterator, NamedTuple, Protocol, Sequence

from .._faults.hangs import TIME_TO_FINISH
from .._faults.records import Death, Notice, Phase
from .._fetch.jobs import Job
from .._platform.pages import Pages
from .._platform.surroundings import SourceFiles
from .._transport import encoding
from .._transport.arena import Changes
from .._transport.loans import Loans, map_blocks, may_borrow
from .._transport.status_page import (
    AWAITED,
    BATCHES,
    BEAT,
    COPIED,
    FRESH,
    JOB,
    KEPT,
    PASSED,
    PHASE,
    PID,
    SENT,
    Row,
    StatusPage,
    sent_stamp,
)
from .messages import JobMessage, Result


class Link(Protocol):
    """The trainer's connection to one worker process."""

    def send(self, message: object) -> None: ...

    def send_job(self, job: Job, keys: Any, known: Any) -> None:
        """The last two are encoded, and `known` may be None."""

    def note_awaited(self, serial: int) -> None:
        """The trainer wants this job's answer. A worker that is far ahead of it waits."""

    def claim(self, content: Any) -> Any:
        """Take over the memory of a batch that has arrived. It runs none of the user's code."""

    def unpack(self, claimed: Any) -> Any:
        """The batch itself. This runs the user's unpickling code, so it may raise, and may be tried again."""

    @property
    def is_setting_up(self) -> bool:
        """Whether the process is still importing and unpickling what a fork would have had already."""

    @property
    def is_starting(self) -> bool:
        """Whether it has yet to reach its work loop."""

    @property
    def has_loaded(self) -> bool:
        """Whether the process has had a sample or an item."""

    @property
    def results_ahead(self) -> int:
        """How many `Workers.read_ahead` has taken in."""

    @property
    def beat(self) -> int:
        """A number that changes for as long as the process makes progress."""


class Connected(NamedTuple):
    link: Link


class WorkerLost(NamedTuple):
    """The worker has ended, and this platform can't replace it."""

    error: BaseException


class SupervisorLost(NamedTuple):
    pid: int
    status: int | None  # None if it stopped responding
    never_ran: bool


class Workers(Protocol):
    """All the worker processes of one pool. Making one starts them, and may raise OSError."""

    supervisor_pid: int | None

    def request(self, worker: int, is_retry: bool) -> None:
        """Start a process for this worker, unless it has one."""

    def forget(self, worker: int) -> None:
        """It has been retired, and has no process. A later one won't count as a restart."""

    def note_known_hang(self, trace: str) -> None: ...

    def return_blocks(self, at_end_of_epoch: bool) -> None:
        """Tell the workers which of their shared memory the trainer has finished with."""

    def flush(self) -> None: ...

    def wait(self, seconds: float, for_worker: int | None) -> None:
        """Until there may be a message. It changes nothing, so Ctrl-C can safely cut it short."""

    def read_ahead(self, prepare: Callable[[Link, Result], Result]) -> None:
        """For another thread, while the trainer is busy: take in the results that have come, for `messages` to give."""

    def messages(self) -> Iterator[tuple[int | None, Any]]:
        """What has come, each with the worker that it concerns. A worker's own messages come before its end."""

    def shut_down(self, seconds: float = TIME_TO_FINISH) -> list[Death | SupervisorLost]:
        """End the workers, which get so long to finish. Returns the deaths and losses that had not been read."""


# The trainer's connections to workers that have an arena and a row of the status page, on any system.


class ChannelLink:
    """`channel` is the trainer's end of `_transport/channel.py` or `pipes.py`."""

    def __init__(self, channel: Any, pid: int, row: Row, is_forked: bool) -> None:
        self.channel = channel
        self.loans = Loans()
        self._pid = pid
        self._row = row
        self._is_forked = is_forked
        self._results = 0
        self.early: deque[Any] = deque()  # what `read_ahead` has taken in

    def send(self, message: object) -> None:
        self.channel.send(message)
        self._row[SENT] = sent_stamp(self._pid, self.channel.sent)

    def send_job(self, job: Job, keys: Any, known: Any) -> None:
        self.send(JobMessage(job, keys, known, *self.loans.settle()).flatten())

    def note_awaited(self, serial: int) -> None:
        self._row[AWAITED] = serial + 2

    def return_blocks(self, keep_all: bool) -> None:
        self.send(JobMessage(None, None, None, *self.loans.settle(keep_all)).flatten())

    def flush(self) -> None:
        self.channel.flush()
        self._row[SENT] = sent_stamp(self._pid, self.channel.sent)

    def receive(self) -> Any:
        """The next message, or None."""
        if not self.early:
            return self._receive()
        if isinstance(message := self.early.popleft(), BaseException):
            raise message
        return message

    def read_ahead(self, prepare: Callable[[Any, Result], Result]) -> None:
        try:
            while self._results < self._row[BATCHES] and (message := self._receive()) is not None:
                self.early.append(prepare(self, message) if type(message) is Result else message)
        except BaseException as error:
            self.early.append(error)

    def _receive(self) -> Any:
        received = self.channel.receive()
        if received is None or type(received[0]) is not tuple:
            return received and received[0]
        result, changes = Result.rebuild(received[0])
        if self.loans.copies or any(changes):
            self.loans.update(Changes(*changes), self._blocks_in(received[1]))
        self._results += 1
        return result

    def _blocks_in(self, attached: Sequence[Any]) -> Sequence[Pages]:
        return map_blocks(attached)

    @property
    def has_more_results(self) -> bool:
        """Saves a read that would find nothing. Any other message makes the channel readable for the next wait."""
        return bool(self.early) or self._results < self._row[BATCHES]

    @property
    def results_ahead(self) -> int:
        return sum(type(message) is Result for message in self.early)

    def claim(self, content: Any) -> encoding.Packed:
        return encoding.unseal(content, self.loans, may_borrow())

    def unpack(self, claimed: encoding.Packed) -> Any:
        return encoding.unpack(claimed)

    @property
    def is_setting_up(self) -> bool:
        return not self._is_forked and self._row[JOB] < 0

    @property
    def is_starting(self) -> bool:
        return self._row[JOB] < 0 and self._row[PHASE] == Phase.STARTING

    @property
    def has_loaded(self) -> bool:
        return bool(self._row[PASSED])

    @property
    def beat(self) -> int:
        return self._row[BEAT]

    def close(self) -> None:
        self.channel.hang_up()
        self.loans.close()
        self.early.clear()


class LinkedWorkers:
    """The part of `Workers` that doesn't depend on who starts and watches the processes."""

    _links: dict[int, ChannelLink]
    _status: StatusPage
    _source_files: SourceFiles | None  # if workers import the program

    def _notices_of_edits(self) -> Iterator[Notice]:
        if self._source_files is not None and (edited := self._source_files.newly_edited()):
            effect = "A new worker imports the code as it is now, so its batches may differ from those before."
            yield Notice("notice", f"edited since the workers started: {', '.join(edited)}. {effect}")

    def read_ahead(self, prepare: Callable[[Any, Result], Result]) -> None:
        for link in self._links.values():
            link.read_ahead(prepare)

    def forget(self, worker: int) -> None:
        self._status.supervisor[KEPT] = min(self._status.supervisor[KEPT], worker)
        row = self._status.workers[worker]
        row[PID] = row[FRESH] = row[COPIED] = 0

    def return_blocks(self, at_end_of_epoch: bool) -> None:
        """Return large blocks at once: with the next job they would be a batch late, and cost each worker a block.

        At the end of an epoch the workers forget the blocks still in use, which are freed with their last tensor.
        """
        for link in self._links.values():
            if at_end_of_epoch or link.loans.has_large_returns:
                link.return_blocks(keep_all=at_end_of_epoch)

    def _unread(self, worker: int) -> Iterator[tuple[int, Any]]:
        while (message := self._links[worker].receive()) is not None:
            yield worker, message
