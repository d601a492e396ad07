"""A vote before each batch, so that all ranks end an epoch, or fail, on the same step."""

from __future__ import annotations

import atexit
import ctypes
import datetime
import threading
import time
import weakref
from enum import IntEnum
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from .._faults.errors import RankFailed
from .._platform import torch_internals
from .connection import Connection

_LONGEST_CAUSE = 2000
_STEP_MASK = (1 << 30) - 1
_VOTE_TIMEOUT = datetime.timedelta(days=1)  # a rank may be evaluating or saving; a dead one is noticed at once
_SLICE = datetime.timedelta(seconds=0.25)  # a wait inside gloo can't be interrupted by Ctrl-C
_SECONDS_FOR_CAUSES = 10.0  # every rank that is still waiting for the vote joins in at once
_SECONDS_TO_FREE = 2.0
_CAUSE_UNKNOWN = (
    "another rank failed, and its own error has the cause. The cause could not be sent here, because a rank "
    "had stopped waiting for the others after a timeout or Ctrl-C."
)
_vote_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], VoteGroup]] = weakref.WeakKeyDictionary()


class Vote(IntEnum):
    """The ranks' votes are or-ed together, and the highest bit wins."""

    BATCH = 0
    END = 1
    FAILURE = 2


class Ballot(NamedTuple):
    voter: object
    step: int
    vote: Vote
    cause: str

    def as_bits(self) -> int:
        """The ballot as one integer, since gloo takes four times as long to reduce three.

        It holds the step and its complement, which overlap once or-ed only if the ranks' steps differ.
        """
        return (~self.step & _STEP_MASK) << 32 | (self.step & _STEP_MASK) << 2 | self.vote


def vote_group_of(group: Any) -> VoteGroup:
    ranks = torch_internals.ranks_of(None if group is True else group)
    vote_groups = _vote_groups.setdefault(dist.group.WORLD, {})
    if ranks not in vote_groups:
        vote_groups[ranks] = VoteGroup(ranks)
    return vote_groups[ranks]


class VoteGroup:
    """A separate gloo group for the loaders, so that votes can't interleave with the model's collectives.

    Every wait calls `meanwhile` now and then. If that raises, the vote stays open for the next call.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = ranks
        self._has_arrived = False
        self._connection: Connection | None = None
        self._group: Any = None
        self._open: tuple[Ballot, torch.Tensor, Any] | None = None
        self._interrupted: Any = None  # the latest work whose wait was cut short

    @property
    def is_connecting(self) -> bool:
        """Every rank has asked for a batch, but gloo has not yet linked them."""
        return self._connection is not None and self._group is None

    def agree(self, ballot: Ballot, meanwhile: Callable[[], None]) -> Vote:
        """Raises RankFailed for another rank's failure."""
        try:
            if self._group is None:
                self._meet(meanwhile)
            if self._open is not None and self._open[0].voter is not ballot.voter:
                self._count(meanwhile)  # finish an abandoned epoch's vote, which the other ranks still wait for
            if self._open is None:
                tally = torch.tensor([ballot.as_bits()], device="cpu")
                self._open = (ballot, tally, self._group.allreduce(tally, dist.ReduceOp.BOR))
            result, objection = self._count(meanwhile)
        except _Gone as gone:
            self._open = None
            raise RankFailed(f"another rank has gone, so the ranks can't stay in step: {gone.__cause__}") from None
        if objection:
            raise RankFailed(objection)
        return result

    def _meet(self, meanwhile: Callable[[], None]) -> None:
        """Create the group. Unlike `new_group`, this needs no call from ranks outside it, and can be interrupted."""
        store = torch_internals.job_store(f"lockstep/{hash(self._ranks)}")
        pause = 0.005
        while self._connection is None:
            if self._have_all_arrived(store):
                self._connection = Connection(store, self._ranks, _VOTE_TIMEOUT)
            else:
                meanwhile()
                time.sleep(pause := min(2 * pause, 1.0))
        while not self._connection.is_done(_SLICE.total_seconds()):
            meanwhile()
        if self._connection.failure:
            raise RankFailed(self._connection.failure)
        self._group = self._connection.group

    def _have_all_arrived(self, store: Any) -> bool:
        try:
            if not self._has_arrived:
                store.add("arrived", 1)
                self._has_arrived = True
            return int(torch_internals.peek(store, "arrived")) >= len(self._ranks)
        except RuntimeError as error:
            raise _Gone from error

    def _count(self, meanwhile: Callable[[], None]) -> tuple[Vote, str]:
        assert self._open is not None
        ballot, tally, work = self._open
        self._await(work, tally, meanwhile)
        self._open = None
        bits = int(tally)
        if bits & Vote.FAILURE:
            return Vote.FAILURE, self._exchange_causes(ballot.cause if ballot.vote is Vote.FAILURE else "")
        if bits >> 32 & bits >> 2 & _STEP_MASK:
            return Vote.FAILURE, (
                f"the ranks are out of step: this one is asking for batch {ballot.step} of its epoch, and another "
                "is not. One has left an epoch early, or uses another loader; all must start a new epoch."
            )
        return Vote(bits & Vote.END), ""

    def _exchange_causes(self, cause: str) -> str:
        """A rank that left the vote open joins in only at its next call, so this wait has a limit of its own."""

        def check_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        deadline = time.monotonic() + _SECONDS_FOR_CAUSES
        text = cause.encode(errors="replace")[:_LONGEST_CAUSE].ljust(_LONGEST_CAUSE)
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        everyones = [torch.empty_like(own) for _ in self._ranks]
        try:
            self._await(self._group.allgather([everyones], [own]), (everyones, own), check_time)
        except TimeoutError:
            return _CAUSE_UNKNOWN
        texts = (each.numpy().tobytes().decode(errors="ignore").strip() for each in everyones)
        return "; ".join(f"rank {rank} failed: {text}" for rank, text in zip(self._ranks, texts) if text)

    def _await(self, work: Any, tensors: object, meanwhile: Callable[[], None]) -> None:
        try:
            while not _is_over(work):
                meanwhile()
        except BaseException:
            if work is not self._interrupted and not work.is_completed():
                self._interrupted = work
                _hold_until_complete(work, (self._group, tensors))
            raise


class _Gone(Exception):
    pass


def _is_over(work: Any) -> bool:
    """Whether the work has finished, after waiting one slice for it. Raises `_Gone` if it has failed."""
    had_ended = work.is_completed()
    try:
        work.wait(_SLICE)
    except RuntimeError as error:  # also raised when the slice times out
        if had_ended:
            raise _Gone from error
        return False
    return True


def _hold_until_complete(work: Any, needed: object) -> None:
    """Keep the work and its group from being freed until it completes, even if Python exits first.

    Freeing a gloo group waits for its unfinished work, so a rank could not exit while another is frozen.
    """
    held: list[Any] = [work, needed]
    is_exiting = threading.Event()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # unlike an ordinary reference, this outlasts Python's shutdown

    def release() -> None:
        while held and not is_exiting.wait(_SLICE.total_seconds()):
            if held[0].is_completed():
                held.clear()

    def stop() -> None:  # a thread that comes back from gloo while Python is shutting down would abort the process
        is_exiting.set()
        thread.join(_SECONDS_TO_FREE)

    thread = threading.Thread(target=release, name="robustloader-open-vote", daemon=True)
    thread.start()
    atexit.register(stop)
