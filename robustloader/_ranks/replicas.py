"""`diverged_replicas`: a fault has changed the batches of only some of the ranks that must have the same.

Ranks find their replicas by the digests of a loader's first batches, each of which names a key in the store. After a
fault that may change a batch, a rank posts its digests from just before it on. A replica that had the same batch before
the fault, and another after it, has diverged. So ranks that only begin alike are not reported.

Batches are numbered by pass: an epoch that was more than a peek. Epoch numbers won't do, since a peek on one rank moves
them on, and a loaded state moves them back.
"""

from __future__ import annotations

import json
import time
from collections import Counter, deque
from typing import Any, NamedTuple

from .._platform.torch_internals import peek
from .._text import one_line

NAME = "diverged_replicas"
_FIRST_BATCHES = 3  # a fault may have changed one of them
_BATCHES_TO_MEET, _SECONDS_TO_MEET = 64, 10.0  # after both, a rank that has met no replica has none
_BATCHES_KEPT, _BATCHES_POSTED, _POSTS_KEPT = 4096, 8, 64
_SEVERAL = "several"
_times_seen: Counter[str] = Counter()  # a script may build the same loader again


class _Fault(NamedTuple):
    rank: int
    turn: int  # the number of the pass
    batch: int
    epoch: int
    cause: str
    digests: list[int | None]  # of the batch before, and of the next few


class Seen(NamedTuple):
    epoch: int
    batch: int
    digest: int
    changes: int  # its substitutes and gaps, which a digest may miss
    cause: str | None  # None if it had no fault


class Replicas:
    """For one loader. The trainer calls `note_batch`, and the watcher's thread `exchange`."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._first: list[Seen] = []
        self._unmet: list[str] = []  # the names under which no other rank has been seen yet
        self._shared: list[str] = []
        self._batches = self._turn = self._named = 0
        self._share = ""
        self._began = time.monotonic()
        self._digests: dict[tuple[int, int], int] = {}  # by pass and batch
        self._latest: int | None = None
        self._faults: deque[tuple[int, int, int, str]] = deque()  # that are still to be posted in full

    @property
    def is_watching(self) -> bool:
        return self._batches < _FIRST_BATCHES or bool(self._unmet or self._shared)

    def begin_pass(self, first_batch: int, share: str) -> None:
        """Ranks whose samplers have different shares are not replicas."""
        self._turn, self._share = self._turn + 1, share
        if self._latest is not None:
            self._digests[self._turn, first_batch - 1] = self._latest

    def note_batch(self, seen: Seen) -> None:
        self._latest = self._digests[self._turn, seen.batch] = seen.digest ^ seen.changes
        while len(self._digests) > _BATCHES_KEPT:
            del self._digests[next(iter(self._digests))]
        if self._batches < _FIRST_BATCHES:
            self._first.append(seen)
            if len({each.digest for each in self._first}) > 1:  # or it may be blind to what the batches hold
                self._name_after(self._first[self._named :])
                self._named = len(self._first)
        self._batches += 1
        if seen.cause is not None and len(self._faults) < _POSTS_KEPT:  # the earliest is the one that matters
            self._faults.append((self._turn, seen.batch, seen.epoch, seen.cause))

    def _name_after(self, batches: list[Seen]) -> None:
        for seen in batches:
            name = f"{self._share}/{seen.batch}/{seen.digest}"
            _times_seen[name] += 1
            self._unmet.append(f"{name}/{_times_seen[name]}")
        self._began = time.monotonic()

    def exchange(self, store: Any) -> str | None:
        """The finding, if there is one."""
        self._meet(store)
        turn = self._turn
        own = [self._as_posted(*fault) for fault in list(self._faults)]
        are_posted = self._batches >= _FIRST_BATCHES
        for name in self._shared + self._unmet * bool(own):
            seen = peek(store, f"{name}/faults").decode()
            posts = [_Fault(*each) for each in json.loads(seen or "[]")]
            # Where all replicas have one bad sample, a single post does for all.
            if news := [each for each in own if not any(_is_covered(each, post) for post in posts)]:
                wanted = json.dumps([*posts, *news][-_POSTS_KEPT:])
                are_posted &= store.compare_set(f"{name}/faults", seen, wanted).decode() == wanted
            for post in posts:
                if (batch := self._first_difference(post)) is not None:
                    return _describe(post, batch)
        for fault in own if are_posted else ():
            if None in fault.digests[1:] and fault.turn == turn:
                break
            self._faults.popleft()
        return None

    def _meet(self, store: Any) -> None:
        is_late = self._batches > _BATCHES_TO_MEET and time.monotonic() - self._began > _SECONDS_TO_MEET
        for name in list(self._unmet):
            first = store.compare_set(name, "", str(self._rank)).decode()
            if first not in (str(self._rank), _SEVERAL):
                store.set(name, _SEVERAL)
            if first != str(self._rank):
                self._shared.append(name)
            if first != str(self._rank) or is_late:
                self._unmet.remove(name)

    def _as_posted(self, turn: int, batch: int, epoch: int, cause: str) -> _Fault:
        digests = [self._digests.get((turn, index)) for index in range(batch - 1, batch + _BATCHES_POSTED)]
        return _Fault(self._rank, turn, batch, epoch, one_line(cause, 400), digests)

    def _first_difference(self, post: _Fault) -> int | None:
        own = self._as_posted(*post[1:4], "").digests
        if post.rank == self._rank or own[0] != post.digests[0]:
            return None
        pairs = enumerate(zip(own, post.digests), post.batch - 1)
        return next((index for index, pair in pairs if None not in pair and pair[0] != pair[1]), None)


def _is_covered(own: _Fault, post: _Fault) -> bool:
    pairs = zip(own.digests, post.digests)
    return own[1:3] == post[1:3] and all(mine in (None, theirs) for mine, theirs in pairs)


def _describe(post: _Fault, batch: int) -> str:
    return (
        f"this rank and rank {post.rank} had the same batches, as under tensor parallelism, but batch {batch} of epoch "
        f'{post.epoch} differs after a fault there: "{post.cause}" If the ranks share a model\'s work, it is now being '
        "trained on mixed data. Repair that rank's data or storage, and go back to a checkpoint from before."
    )
