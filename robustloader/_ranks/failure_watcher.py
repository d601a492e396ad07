"""Tells the other ranks why this rank's loader failed, and stops waiting for a rank that exited.

Without lockstep, a rank whose loader raises posts the cause. If it then starts to exit, with no batch in between, it
posts that too. A thread on each rank that is in mid-epoch reads the posts once a second. It ends its own process only
if that has been stuck for 20 s in a collective which the exiting rank never joined.

The same thread makes the exchanges of `comparison.py`, so that the trainer never waits for the store.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import linecache
import logging
import multiprocessing.util
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections import defaultdict, deque
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from .._observe.reporter import logger
from .._platform import torch_internals
from .._text import duration, lines, one_line

_INTERVAL = 1.0
_STUCK_FOR = 20.0
_SECONDS_TO_CONNECT = 5.0
_LINGER = 1.5  # rank 0 may host the store, so it waits this long for the other ranks to read its post
_SURVIVED_AFTER = 600.0
_LOOKS_AFTER_A_BATCH = 3  # a loader may be built anew for each epoch, so its comparison must outlast it
_current: RankFailureWatcher | None = None
_KEY = "failures"
_MOST_POSTS = 16
_WAITING_MODULES = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "torch._ops")


def failure_watcher() -> RankFailureWatcher:
    """This process's watcher for the current process group."""
    global _current
    if _current is None or not _current.is_current:
        _current = RankFailureWatcher()
    return _current


class RankFailureWatcher:
    def __init__(self) -> None:
        self._world = weakref.ref(dist.group.WORLD)
        self._pid = os.getpid()
        self._rank = dist.get_rank()
        self._store: Any = None
        self._notices: SharedNotices | None = None
        self._comparisons: dict[Any, int] = {}  # with the number of the look that came after its latest batch
        self._looks = 0
        self.findings: deque[tuple[str, str]] = deque()  # each check's name and message, for any loader to report
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._in_mid_epoch: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trainer = threading.current_thread()
        self._batches = 0
        self._failure: tuple[str, float] | None = None  # this rank's last failure, until it gets another batch
        self._lingered_at = -_SURVIVED_AFTER
        self._posts: dict[int, Post] = {}
        self._hooks = self._collectives = 0
        self._latest_counts: dict[str, int] = {}  # of collectives, since a failure; the groups may be gone at exit
        self._done = threading.Event()
        self._connected = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="robustloader-rank-watcher", daemon=True)
        self._thread.start()
        self._register_exit_hooks()
        self._connected.wait(_SECONDS_TO_CONNECT)

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._pid and dist.is_initialized() and self._world() is dist.group.WORLD

    def note_start(self, iterator: object) -> None:
        self._trainer = threading.current_thread()
        self._in_mid_epoch.add(iterator)

    def note_end(self, iterator: object) -> None:
        self._in_mid_epoch.discard(iterator)

    def note_progress(self) -> None:
        self._batches += 1
        self._failure = None

    def note_failure(self, cause: str) -> None:
        now = time.monotonic()
        self._failure, self._collectives = (cause, now), self._count_collectives()
        self._register_exit_hooks()  # again, to run before any exit hooks added since
        self._post(Post(self._rank, cause, exiting=False), linger=now - self._lingered_at > 60)

    def compare_soon(self, comparison: Any) -> None:
        self._comparisons[comparison] = self._looks + 1

    def hurry(self, seconds: float = 0.0) -> None:
        """Have the comparisons made now, and wait so long for that."""
        self._requests.put(done := threading.Event())
        done.wait(seconds if self._thread.is_alive() else 0)

    def _count_collectives(self) -> int:
        if self.is_current:
            self._latest_counts = torch_internals.collectives_started()
        return sum(self._latest_counts.values())

    def _register_exit_hooks(self) -> None:
        """Register every kind of exit hook, to run before whatever may block: thread joins, child joins, atexit."""
        if self._hooks < 2:
            self._hooks += 1
            atexit.register(self._at_exit)
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=1000)
            with contextlib.suppress(AttributeError, RuntimeError):  # new in Python 3.9
                threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._forget_survived_failure()
        failure, self._failure = self._failure, None
        if failure is not None and time.monotonic() - failure[1] < _SURVIVED_AFTER:
            self._post(Post(self._rank, failure[0], True, self._latest_counts), linger=True)
        self._done.set()
        self.hurry()
        if threading.current_thread() is not self._thread:
            self._thread.join(2)  # a daemon thread that is inside torch when Python ends aborts the process

    def _forget_survived_failure(self) -> None:
        """Forget the failure if this rank has run two or more collectives since. A single one may be its clean-up."""
        if self._failure is not None and self._count_collectives() > self._collectives + 1:
            self._failure = None

    def _post(self, post: Post, linger: bool) -> None:
        notices = self._notices
        if notices is not None and os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):
                notices.post(post)
                if linger and self._rank == 0:
                    self._lingered_at = time.monotonic()
                    time.sleep(_LINGER)

    def _connect(self) -> None:
        """Not on the trainer's thread: if the host exits just now, torch keeps trying for the group's timeout."""
        with contextlib.suppress(RuntimeError, ValueError):  # the group may have been destroyed
            if torch_internals.job_store_is_there():
                self._store = torch_internals.job_store("notices", own_connection=True)
                self._notices = SharedNotices(self._store)
        self._connected.set()

    def _watch(self) -> None:
        self._connect()
        clocks: defaultdict[int, StuckClock] = defaultdict(StuckClock)  # by the rank that is leaving
        while (request := self._pause()) is not None:
            self._forget_survived_failure()
            if not threading.main_thread().is_alive():  # how Python 3.8 shows that it is exiting
                self._at_exit()
            elif not self.is_current:
                if self._failure is None:  # otherwise the exit is still to be posted
                    self._notices = self._store = None
                    return
            else:
                self._compare()
                self._look_for_leavers(clocks)
            request.set()

    def _pause(self) -> threading.Event | None:
        """Until the next look is due or asked for. None if the process is exiting."""
        request = threading.Event()
        with contextlib.suppress(queue.Empty):
            request = self._requests.get(timeout=_INTERVAL)
        return None if self._done.is_set() else request

    def _compare(self) -> None:
        """Only while batches come. Later the store's host may have exited, and torch would print an error."""
        self._looks += 1
        comparisons = self._comparisons.copy()
        for comparison, look in comparisons.items():
            if look + _LOOKS_AFTER_A_BATCH < self._looks:
                del self._comparisons[comparison]
        if self._notices is None or not any(
            look >= self._looks and comparison.is_in_mid_epoch for comparison, look in comparisons.items()
        ):
            return
        try:
            for comparison in comparisons:
                comparison.exchange(self._store)
        except RuntimeError:  # the store's host has gone
            self._notices = None

    def _look_for_leavers(self, clocks: defaultdict[int, StuckClock]) -> None:
        if not self._in_mid_epoch:
            clocks.clear()
            return
        self._read()
        for post in self._posts.values():
            clock = clocks[post.rank]
            if post.exiting and clock.look(self._trainer, self._batches, post, time.monotonic()) >= _STUCK_FOR:
                self._end_this_rank(post, clock.stack)

    def _read(self) -> None:
        if self._notices is None:
            return
        try:
            posts = self._notices.read()
        except RuntimeError:
            self._notices = None
            return
        for post in posts:
            if post.rank != self._rank and self._posts.get(post.rank) != post:
                self._posts[post.rank] = post
                what = "is exiting after a loader failed" if post.exiting else "reports that its loader failed"
                logger.warning("rank %d: rank %d %s: %s", self._rank, post.rank, what, one_line(post.cause))

    def _end_this_rank(self, leaver: Post, stack: str) -> None:
        text = (
            f"rank {self._rank}: exiting, since rank {leaver.rank} is leaving after a loader failed "
            f"({one_line(leaver.cause)}), and this rank has been stuck for {duration(_STUCK_FOR)}, in a "
            f"collective that can't finish now:\n{lines(stack)}"
        )
        self._count_collectives()  # other ranks may be waiting for this one, in another group
        self._post(Post(self._rank, leaver.cause, True, self._latest_counts), linger=True)
        with contextlib.suppress(Exception):
            if logger.isEnabledFor(logging.CRITICAL):
                logger.critical("%s", text)
            else:
                print(text, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)


class Post(NamedTuple):
    """One key in torch's store, on which ranks post that their loader failed and that they are exiting."""

    rank: int
    cause: str
    exiting: bool
    collectives: dict[str, int] = {}  # how many it had started as it left, in each of its groups


class SharedNotices:
    """Both methods raise RuntimeError if the store's host has gone."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def read(self) -> list[Post]:
        return _parse(torch_internals.peek(self._store, _KEY))

    def post(self, post: Post) -> None:
        seen = b""
        while True:
            others = sorted((each for each in _parse(seen) if each.rank != post.rank), key=lambda each: each.exiting)
            wanted = json.dumps([*others[-_MOST_POSTS:], post])
            seen = self._store.compare_set(_KEY, seen.decode(), wanted)
            if seen.decode() == wanted:
                return


def _parse(content: bytes) -> list[Post]:
    return [Post(*each) for each in json.loads(content or b"[]")]


class StuckClock:
    """Whether the training thread is stuck in a collective that a rank which is leaving will never join."""

    def __init__(self) -> None:
        self._sight: object = None
        self._since = 0.0
        self.stack = ""

    def look(self, thread: threading.Thread, batches: int, leaver: Post, now: float) -> float:
        """For how many seconds it has been, at one line of Python."""
        frame = sys._current_frames().get(thread.ident or 0)
        sight = frame and _waits_for(leaver, frame) and (id(frame), frame.f_code, frame.f_lineno, batches)
        if not sight or sight != self._sight:
            self._since = now
            self.stack = "".join(traceback.format_stack(frame, limit=8)) if frame else ""
        self._sight = sight
        return now - self._since


def _waits_for(leaver: Post, frame: FrameType) -> bool:
    """The counts say that a collective was started, though it may have raised since. They leave out `recv`."""
    own = torch_internals.collectives_started(with_rank=leaver.rank)
    if any(own.get(group, 0) > number for group, number in leaver.collectives.items()):
        return torch_internals.has_gpu_groups() or _may_wait_in(frame)  # any later line may wait for a GPU
    return leaver.rank in torch_internals.ranks_awaited_in(frame)


def _may_wait_in(frame: FrameType) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return frame.f_globals.get("__name__", "").startswith(_WAITING_MODULES) or ".wait()" in line
