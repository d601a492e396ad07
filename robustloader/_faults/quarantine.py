"""The bad samples, and when each is due another try."""

from __future__ import annotations

import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Hashable, Iterator, Sequence

from .keys import identify, identify_all
from .records import DEADLY_REASONS, Failure

RETRY_INTERVAL = 600.0
_MOST_POSITIONS = 1000


@dataclass(frozen=True)
class Record:
    """One quarantined sample."""

    key: Any
    reason: str
    error: str
    traceback: str = field(repr=False)


@dataclass
class Entry:
    record: Record
    after: int | None
    tried_in: int
    tried_at: float
    accepted: bool = False  # by the user, after a scan: the sample isn't retried, warned about or counted
    cause: str = ""  # the same for samples that fail in the same way
    summary: str = ""  # the error without file names
    file: str | None = None
    dataset_key: Any = None  # if the dataset's key differs from the loader's, as under a Subset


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
        return iter([entry.record for entry in list(self._entries.values())])

    def admit(
        self, key: Any, failure: Failure, epoch: int, now: float, positional: bool = False, dataset_key: Any = None
    ) -> bool:
        """Record the failure. Returns whether the key or its reason is new.

        `positional` keys are positions in a stream, of which only the latest are kept.
        """
        identity = identify(key)
        known = self._entries.get(identity)
        record = Record(key, failure.reason, failure.line, sys.intern(failure.traceback))
        self._entries[identity] = Entry(
            record, failure.after, epoch, now, False, failure.kind, failure.summary, failure.sole_file, dataset_key
        )
        if positional and known is None:
            self._positions.append(identity)
            if len(self._positions) > _MOST_POSITIONS:
                self._entries.pop(self._positions.popleft(), None)
        is_new = known is None or known.record.reason != record.reason
        if is_new and not positional:
            self.changes[identity] = [key]
        return is_new

    def note_saved(self, changes: dict[Hashable, list[Any]]) -> None:
        for identity, box in changes.items():
            if self.changes.get(identity) is box:
                del self.changes[identity]

    def entries(self) -> list[tuple[Record, int | None, int]]:
        """Each record with what `reinstate` needs."""
        return [(entry.record, entry.after, entry.tried_in) for entry in list(self._entries.values())]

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

    def incidents(self) -> list[list[Entry]]:
        """The entries by cause and file, the largest group first."""
        groups: dict[tuple[str, str | None], list[Entry]] = {}
        for entry in list(self._entries.values()):
            if not entry.accepted:
                groups.setdefault((entry.cause or entry.record.error, entry.file), []).append(entry)
        return sorted(groups.values(), key=len, reverse=True)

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

    def screen(self, keys: Sequence[Any], epoch: int, now: float) -> tuple[dict[int, Record], set[int]]:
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
            due = entry.tried_in != epoch or now - entry.tried_at >= RETRY_INTERVAL
            if due and entry.record.reason not in DEADLY_REASONS and not entry.accepted:
                entry.tried_in, entry.tried_at = epoch, now
                once.add(position)
            else:
                avoid[position] = entry.record
        return avoid, once
