"""The bad samples, and when each is due another try."""

from __future__ import annotations

import functools
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Hashable, Iterator, Sequence

from .keys import identify, identify_all
from .records import DEADLY_REASONS, Failure

RETRY_INTERVAL = 600.0
_MOST_POSITIONS = 1000
_FRAMES_OR_END = re.compile(r"((?:\n  .*)+\n|\n\Z)")


@dataclass(frozen=True)
class Record:
    """One quarantined sample."""

    key: Any
    reason: str
    error: str
    traceback: str = field(repr=False)


@functools.lru_cache(maxsize=1024)
def _shared(text: str) -> str:
    """One copy of a text that recurs. `sys.intern` would never free those that don't, under Python 3.12."""
    return text


class Entry:
    """A record and its state, kept small since there may be a hundred thousand."""

    __slots__ = (
        *("key", "reason", "error", "_traceback", "after", "tried_in", "tried_at"),
        *("accepted", "cause", "summary", "file", "dataset_key"),
    )

    def __init__(self, record: Record, after: int | None, tried_in: int, tried_at: float) -> None:
        self.key, self.reason, self.error = record.key, _shared(record.reason), _shared(record.error)
        # In pieces, since samples that fail alike have the same frames and differ only in their messages.
        self._traceback = tuple(map(_shared, _FRAMES_OR_END.split(record.traceback)))
        self.after, self.tried_in, self.tried_at = after, tried_in, tried_at
        self.accepted = False  # by the user, after a scan: the sample isn't retried, warned about or counted
        self.cause = ""  # the same for samples that fail in the same way
        self.summary = ""  # the error without file names
        self.file: str | None = None
        self.dataset_key: Any = None  # if the dataset's key differs from the loader's, as under a Subset

    @property
    def record(self) -> Record:
        return Record(self.key, self.reason, self.error, "".join(self._traceback))

    def is_due(self, epoch: int, now: float, has_workers: bool) -> bool:
        if self.accepted:
            return False
        if self.reason in DEADLY_REASONS:  # a try may cost a worker, or with no workers the trainer
            return has_workers and self.tried_in != epoch
        return self.tried_in != epoch or now - self.tried_at >= RETRY_INTERVAL


class QuarantineList:
    """The quarantined samples by identity. Other threads may read it and release samples."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._positions: deque[Hashable] = deque()
        # The keys admitted or released since the last save. Each change makes a new one-item list, so that `note_saved`
        # can tell by identity whether the key changed again during the save.
        self.changes: dict[Hashable, list[Any]] = {}
        self.is_provisional = False  # if set, nothing is saved yet
        self.from_a_state: list[Any] = []  # keys from a loaded state, not yet checked against the quarantine file

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Record]:
        return (entry.record for entry in self.snapshot())

    def snapshot(self) -> list[Entry]:
        return list(self._entries.values())

    def admit(
        self, key: Any, failure: Failure, epoch: int, now: float, positional: bool = False, dataset_key: Any = None
    ) -> bool:
        """Record the failure. Returns whether the key or its reason is new.

        `positional` keys are positions in a stream, of which only the latest are kept.
        """
        identity = identify(key)
        known = self._entries.get(identity)
        entry = Entry(Record(key, failure.reason, failure.line, failure.traceback), failure.after, epoch, now)
        entry.cause, entry.summary = _shared(failure.kind), _shared(failure.summary)
        entry.file, entry.dataset_key = failure.sole_file, dataset_key
        self._entries[identity] = entry
        if positional and known is None:
            self._positions.append(identity)
            if len(self._positions) > _MOST_POSITIONS:
                self._entries.pop(self._positions.popleft(), None)
        is_new = known is None or known.reason != entry.reason
        if is_new and not positional:
            self.changes[identity] = [key]
        return is_new

    def note_saved(self, changes: dict[Hashable, list[Any]]) -> None:
        for identity, box in changes.items():
            if self.changes.get(identity) is box:
                del self.changes[identity]

    def entries(self) -> list[tuple[Record, int | None, int]]:
        """Each record with what `reinstate` needs."""
        return [(entry.record, entry.after, entry.tried_in) for entry in self.snapshot()]

    def reinstate(self, record: Record, after: int | None, tried_in: int, now: float) -> None:
        self._entries[identify(record.key)] = Entry(record, after, tried_in, now)

    def accept(self, key: Any, accepted: bool = True, is_news: bool = False) -> None:
        if (entry := self.entry_of(key)) is not None:
            entry.accepted = accepted
            if is_news and (entry.after is not None or identify(key) not in self._positions):
                self.changes[identify(key)] = [key]

    def is_accepted(self, key: Any) -> bool:
        entry = self.entry_of(key)
        return entry is not None and entry.accepted

    def entry_of(self, key: Any) -> Entry | None:
        return self._entries.get(identify(key))

    def record_of(self, key: Any) -> Record | None:
        return self.record_by_identity(identify(key))

    def record_by_identity(self, identity: Hashable) -> Record | None:
        entry = self._entries.get(identity)
        return None if entry is None else entry.record

    def holds(self, key: Any) -> bool:
        return identify(key) in self._entries

    def release(self, key: Any) -> bool:
        entry = self._entries.pop(identify(key), None)
        self.changes[identify(key)] = [key]  # the saved quarantine may have it, and not have been read yet
        return entry is not None

    def screen(
        self, keys: Sequence[Any], epoch: int, now: float, has_workers: bool
    ) -> tuple[dict[int, Record], set[int]]:
        """Return the positions to leave unloaded and the positions to retry once. Records those retries as made."""
        avoid: dict[int, Record] = {}
        once: set[int] = set()
        identities = identify_all(keys)
        if self._entries.keys().isdisjoint(identities):
            return avoid, once
        for position, identity in enumerate(identities):
            entry = self._entries.get(identity)
            if entry is None:
                continue
            if entry.is_due(epoch, now, has_workers):
                entry.tried_in, entry.tried_at = epoch, now
                once.add(position)
            else:
                avoid[position] = entry.record
        return avoid, once
