"""What the pool needs of a platform: starting and ending workers, and carrying messages to and from them."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Protocol

from ..._core.hangs import TIME_TO_FINISH
from ..._core.jobs import Job
from ..._faults.records import Death
from ..._transport.messages import Result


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
