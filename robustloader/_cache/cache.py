"""One cache in one process: deciding what is kept, and checking what is served.

| A call                                           | Is                                                          |
|--------------------------------------------------|-------------------------------------------------------------|
| A miss that raises or gives None                 | Not kept                                                    |
| A miss that draws random numbers                 | Not kept, and reported as `random_cache`                    |
| Any other miss                                   | Kept, if there is room. No entry is evicted for it.         |
| A process's first hit in an epoch, and 1 in 200  | Computed again. If that differs, the cache is emptied, and  |
|                                                  | reported as `stale_cache`. Twice in an epoch turns it off.  |

It is also emptied, with that report, if a variable or an attribute that the function names has changed by `iter()`.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
import weakref
from functools import partial
from typing import Any, Callable, NamedTuple

from torch.utils.data import get_worker_info

from .._platform import generators, torch_internals
from .._platform.descriptors import close_all
from .._platform.held_generators import HeldGenerators
from .._platform.pages import map_shared
from .._text import one_line, show_error
from . import context, entries, sharing, space
from .inputs import Inputs, Look
from .store import Store

_HITS_BETWEEN_CHECKS, _SHARE_FOR_CHECKS = 200, 0.02  # of the time
_OWNERS_WATCHED = 16  # objects of a method whose first hits are each checked, and whose generators are remembered
_SECONDS_BETWEEN_LOOKS, _BYTES_BETWEEN_LOOKS = 0.5, 16 << 20  # at the free space
# The tally, which the trainer and its workers share. Hits and misses follow, in a row for each process.
_LIMIT, _CLEARS, _STALE_EPOCH, _STALE_AFTER, _IS_OFF, _ROWS = range(6)
_PROCESSES = 2000
_Report = Callable[[str, str], None]  # given a check's name and message


class Settings(NamedTuple):
    name: str  # by which a worker finds the trainer's files
    label: str  # for messages
    limit: int | None
    stem: str | None  # of the two files' paths, if it has a folder


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: None  # its limit is in bytes
    currsize: int


class Cache:
    def __init__(self, settings: Settings) -> None:
        self.pid = os.getpid()
        self._name, self._label = settings.name, settings.label
        # It is part of each key, so that a worker with an older copy of the inputs spoils nothing for the others.
        self._version = sharing.versions().get(settings.name, 0)
        self._inputs: dict[str, Inputs] = {}  # by token
        self._has_called: set[str] = set()
        tally, *files = sharing.files_of(settings.name, in_memory=settings.stem is None)
        self._tally: Any = memoryview(map_shared(tally).handle()).cast("B").cast("q")
        self._row = _ROWS + 2 * (self.pid % _PROCESSES)
        opened: list[int] = []
        weakref.finalize(self, close_all, opened).atexit = False
        folder = settings.stem and os.path.dirname(settings.stem)
        if folder:
            space.prepare_folder(folder)
            opened.append(space.open_private(f"{settings.stem}.index", 0))
            opened.append(space.open_private(f"{settings.stem}.entries", os.O_APPEND))
        else:
            opened += os.dup(files[0]), sharing.own_for_appending(files[1])
        self._store = Store(opened[0], opened[1], has_checksums=bool(folder) or os.name != "posix")
        self._space, self._is_in_memory = space.Space(folder), not folder
        if not self._tally[_LIMIT]:
            default = int(space.DEFAULT_SHARE * (self._space.room().free + self._store.size))
            self._tally[_LIMIT] = max(1, settings.limit or default)
        self._next_look, self._allowance, self._latest_size = 0.0, 0, 0
        self._round: object = None  # the epoch and the number of clears, as of the latest hit
        self._checked: set[str] = set()
        self._next_check = 0.0
        self._hits = self.pid % _HITS_BETWEEN_CHECKS
        self._generators: dict[str, HeldGenerators] = {}
        self._reported: set[str] = set()

    def call(self, key: str, compute: partial[Any], owner: Any, token: str) -> Any:
        tally, text = self._tally, f"{token} {key}{self._version or ''}"  # a folder's stored keys have no version
        digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).digest()
        if tally[_IS_OFF]:
            tally[self._row + 1] += 1
            return compute()
        if time.monotonic() > self._next_look:
            self._look_at_the_room()
        clears = tally[_CLEARS]
        try:
            content = self._store.get(digest)
        except OSError:
            content = None
        if content is not None and not self._is_due_a_check(token, clears):
            try:
                value = entries.decode(content)
            except Exception:  # an earlier run's classes may be gone, which a check will show
                pass
            else:
                tally[self._row] += 1
                return value
        tally[self._row + (content is None)] += 1
        began = time.monotonic()
        value, has_drawn = self._watched(compute, owner, token)
        if content is not None:
            if not has_drawn and entries.is_the_same(value, content):
                self._checked.add(token)
                self._next_check = began + (time.monotonic() - began) / _SHARE_FOR_CHECKS
            else:
                self._empty_stale(clears)
        elif has_drawn:
            self._report(
                "random_cache",
                f"the cached function {self._label} drew random numbers. Such a call is not kept, since its result "
                "would never change. Cache only what comes before the augmentation.",
            )
        elif value is not None:
            self._keep(digest, value, clears)
        return value

    def _watched(self, compute: partial[Any], owner: Any, token: str) -> tuple[Any, bool]:
        """The result, and whether it drew from a generator: a global one, the dataset's or the function's own."""
        if (held := self._generators.get(token)) is None:
            held = HeldGenerators({"function": compute.func, "self": owner})
            held.forget_roots()
            if len(self._generators) < _OWNERS_WATCHED or not held.found:
                self._generators[token] = held
        is_first = token not in self._has_called and self._is_in_memory and get_worker_info() is None
        if is_first:
            self._has_called.add(token)
            self._compare_inputs(compute.func, owner, token, Look(), self._report)
        before = generators.capture(), held.read()
        value = compute()
        if is_first and token in self._inputs:
            self._inputs[token].note_own_changes(compute.func, owner)
        return value, (generators.capture(), held.read()) != before

    # Checking what else the function reads

    def look_at_inputs(self, function: Any, owners: dict[str, Any], report: _Report) -> None:
        """`owners` has all the objects of a method, by token."""
        self._inputs = {token: inputs for token, inputs in self._inputs.items() if token in owners}
        self._has_called.intersection_update(owners)
        look = Look()
        for token, owner in owners.items():
            self._compare_inputs(function, owner, token, look, report)

    def _compare_inputs(self, function: Any, owner: Any, token: str, look: Look, report: _Report) -> None:
        if token not in self._inputs:
            self._inputs[token] = Inputs(function, owner, look)
        elif changed := self._inputs[token].changed(function, owner, look):
            self._version = sharing.versions()[self._name] = self._version + 1
            if self._store.size:
                self.clear()
                report(
                    "stale_cache",
                    f"{one_line(changed[0])} has changed, and the cached function {self._label} reads it, so its cache "
                    "was emptied, as it will be after each such change. To keep the cache, use that value outside the "
                    "function, or pass it as an argument.",
                )

    # Checking hits

    def _is_due_a_check(self, token: str, clears: int) -> bool:
        if (now := (context.current, clears)) != self._round:
            self._round, self._checked = now, set()
        self._hits += 1
        is_first = token not in self._checked and len(self._checked) < _OWNERS_WATCHED
        if context.current is None and time.monotonic() > self._next_check:  # another loader's epochs can't be seen
            return True
        return is_first or not self._hits % _HITS_BETWEEN_CHECKS

    def _empty_stale(self, clears: int) -> None:
        tally, epoch = self._tally, 1 + _epoch_number() % (1 << 62)
        if tally[_CLEARS] != clears:  # another worker has found the same
            return
        is_again = tally[_STALE_EPOCH] == epoch and tally[_STALE_AFTER] < clears
        tally[_STALE_EPOCH], tally[_STALE_AFTER] = epoch, clears
        tally[_IS_OFF] |= is_again
        self.clear(clears)
        self._report(
            "stale_cache",
            f"the cached function {self._label} gave another result than the one that was kept for the same arguments. "
            "Its cache was emptied, and is turned off if that happens twice in an epoch. Earlier hits may have been "
            "out of date. Pass all that it depends on as arguments, with each file's whole path, and have it draw no "
            "random numbers.",
        )

    def _report(self, check: str, text: str) -> None:
        if (epoch := context.current) is not None:
            if (mark := f"{epoch.number} {text}") not in self._reported:
                self._reported.add(mark)
                epoch.report(check, text)
        elif text not in self._reported:
            self._reported.add(text)
            logging.getLogger("robustloader").warning("rank %d: %s (check: %s)", torch_internals.rank(), text, check)

    # Room

    def _keep(self, digest: bytes, value: Any, clears: int) -> None:
        store = self._store
        with contextlib.suppress(OSError):  # such as a full disk
            room = self._tally[_LIMIT] - store.size
            if min(room, self._allowance) < self._latest_size:
                self._latest_size -= self._latest_size // 64  # a smaller one may yet fit
                return
            try:
                parts = entries.encode(value)
            except Exception as error:
                raise TypeError(f"the result of {self._label} can't be cached: {show_error(error)}") from error
            self._latest_size = size = sum(map(len, parts))
            is_wanted = self._tally[_CLEARS] == clears and store.get(digest) is None  # another may have been quicker
            if size <= min(room, self._allowance) and is_wanted:
                allowance, self._allowance = self._allowance, 0  # it stays so if the write fails
                store.put(digest, parts)
                if self._tally[_CLEARS] != clears:
                    store.shrink(0)
                self._allowance = allowance - size
                self._next_look -= _SECONDS_BETWEEN_LOOKS * size / _BYTES_BETWEEN_LOOKS

    def _look_at_the_room(self) -> None:
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        with contextlib.suppress(OSError):
            room = self._space.room()
            self._allowance = room.spare
            if self._is_in_memory and room.spare < -room.reserve // 4:
                self._store.shrink(max(0, self._store.size + room.spare))

    # For the user

    def clear(self, clears: int | None = None) -> None:
        self._store.shrink(0)
        self._tally[_CLEARS] = (self._tally[_CLEARS] if clears is None else clears) + 1
        self._store.shrink(0)  # of what was written meanwhile, by a call that saw the old count

    def reset(self) -> None:
        self.clear()
        for cell in range(_STALE_EPOCH, len(self._tally)):
            self._tally[cell] = 0

    def info(self) -> CacheInfo:
        rows = self._tally[_ROWS:].tolist()
        return CacheInfo(sum(rows[::2]), sum(rows[1::2]), None, self._store.count())


def _epoch_number() -> int:
    if context.current is not None:
        return context.current.number
    worker = get_worker_info()
    return worker.seed - worker.id if worker else 0
