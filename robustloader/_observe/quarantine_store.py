"""Keeping a loader's quarantine in step with the saved one."""

from __future__ import annotations

import contextlib
import numbers
import os
import threading
import time
from dataclasses import replace
from typing import Any, Callable, Hashable, Sequence

from .._faults.keys import identify
from .._faults.quarantine import QuarantineList
from .._faults.records import DEADLY_REASONS
from .._text import count, one_line, show_key
from . import quarantine_file
from .dataset_identity import DatasetIdentity
from .json_keys import Unstorable
from .json_lines import Problem, Refused
from .quarantine_file import Header, Saved

_TIME_SHARE = 0.02  # of the time may be spent on saving, since each save rewrites the whole file
_CREDIT = 100.0  # up to this many seconds' share may be saved up and spent at once
_AFTER_A_FAILURE = 60.0
_PROBLEMS_SHOWN = 5
_KINDS = ((numbers.Number, "a number"), (str, "text"), (tuple, "an array"), (type(None), "null"))
Say = Callable[[str], None]


class QuarantineStore:
    def __init__(
        self,
        folder: str,
        source: DatasetIdentity,
        quarantine: QuarantineList,
        on_write_error: Callable[[OSError], None],
    ) -> None:
        self.source = source
        self._quarantine = quarantine
        self._on_write_error = on_write_error
        self.path = os.path.join(folder, self.source.header.file_name)
        self.next_save = 0.0
        self._read_as: tuple[int, ...] | None = None
        self._is_refused = self._has_unsaved_keys = False
        self._lock = threading.RLock()
        # These three are keyed by the identity of the underlying dataset's key.
        self._in_file: dict[Hashable, Saved] = {}  # as last read or written
        self._to_restore: dict[Hashable, Saved] = {}  # entries to write again, because the folder was deleted
        self._unchecked: dict[Hashable, tuple[int, Saved]] = {}  # with their line numbers, for `check_keys`
        self._folder_lock: tuple[int, int] | None = None

    def read(self, say: Say) -> list[tuple[Any, Saved]]:
        """The file's entries, each with the loader's key for it.

        Empty if the file hasn't changed since the last call.
        """
        self._notice_deleted_folder()
        try:
            facts = os.stat(self.path)
        except OSError:
            return []
        read_as = (facts.st_ino, facts.st_size, facts.st_mtime_ns)
        if read_as == self._read_as:
            return []
        self._read_as, self._is_refused = read_as, False
        problems: list[Problem] = []
        numbered: dict[Hashable, tuple[int, Saved]] = {}
        try:
            for number, (_, content) in quarantine_file.read_numbered(self.path, problems.append):
                if isinstance(content, Saved):
                    numbered[identify(content.record.key)] = number, content
                elif isinstance(content, Header) and content.id != self.source.header.id:
                    raise Refused(self.path, None, f'its "id" is not {self.source.header.id}, as this dataset\'s is')
        except Refused as refusal:
            self._refuse(refusal, say)
            return []
        if problems:
            listed = "; ".join(map(str, problems[:_PROBLEMS_SHOWN]))
            say(f"ignoring {count(len(problems), 'damaged line')} of the saved quarantine: {listed}")
        entries = {identity: saved for identity, (_, saved) in numbered.items()}
        self._unchecked = {
            identity: line
            for identity, line in numbered.items()
            if identity in self._unchecked or identity not in self._in_file
        }
        self._in_file, self._folder_lock = entries, quarantine_file.lock_identity(self.path)
        found = self.source.loaders_keys({identity: saved.record.key for identity, saved in entries.items()})
        return [(key, entries[identity]) for key, identity in found]

    def recall(self, say: Say) -> None:
        """Load the entries that earlier runs, other ranks and the user have put in the file."""
        quarantine, source = self._quarantine, self.source
        reasons, changed = [], 0
        if quarantine.from_a_state:
            self._read_as = None
        entries = self.read(say)
        self._overrule_state({identify(key) for key, _ in entries})
        for key, (record, after, stamp, accepted) in entries:
            if identify(key) in quarantine.changes:
                continue
            if stamp is not None and source.stamp(record.key) not in (stamp, None):
                changed += 1
                quarantine.release(key)
                continue
            if not quarantine.holds(key):
                after = (after or 0) if source.is_stream else None
                quarantine.reinstate(
                    replace(record, key=key, error=one_line(record.error)), after, -1, time.monotonic()
                )
                reasons += [record.reason] * (not accepted)
            quarantine.accept(key, accepted)
        if reasons:
            deadly = sum(reason in DEADLY_REASONS for reason in reasons)
            avoided = f" The {deadly} that crashed, hung or used up memory won't be loaded while listed there."
            say(f"{one_line(self.path)} lists {count(len(reasons), 'bad sample')}.{avoided * bool(deadly)}")
        if changed:
            say(f"{count(changed, 'sample')} in the saved quarantine changed since, and will be loaded again.")

    def accepted_keys(self) -> set[Hashable]:
        """The loader's keys that the file marks as accepted. Any damage is left for the next `read` to report."""
        accepted = {identify(key) for key, saved in self.read(lambda _: None) if saved.accepted}
        self._read_as = None
        return accepted

    def check_keys(self, known_good_keys: Sequence[Any], say: Say) -> None:
        """Warn of new lines whose keys have another type than the keys that have loaded, such as "7" for 7."""
        if not self._unchecked or not known_good_keys:
            return
        unchecked, self._unchecked = self._unchecked, {}
        try:
            good = [each[1] if self.source.is_stream else self.source.key_for(each) for each in known_good_keys]
        except (ValueError, LookupError, TypeError):  # from a Subset
            return
        kinds = set(map(_kind_of, good))
        problems = [
            Problem(self.path, number, f"{show_key(saved.record.key)} is {_kind_of(saved.record.key)}")
            for number, saved in unchecked.values()
            if _is_mistyped(saved, kinds)
        ]
        if problems:
            listed = "; ".join(map(str, problems[:_PROBLEMS_SHOWN]))
            say(
                f"{count(len(problems), 'line')} of the saved quarantine can't match this loader's keys, which are "
                f"like {show_key(good[0])}: {listed}. Correct the key, or its sample is still loaded."
            )

    def _notice_deleted_folder(self) -> None:
        """Arrange to write the entries again if the whole folder was deleted.

        Deleting only the file is taken as deliberate. Another rank may already have recreated the folder.
        """
        with self._lock:
            if not self._in_file:
                return
            lock = quarantine_file.lock_identity(self.path)
            is_deleted = not os.path.exists(self.path) if lock is None else self._folder_lock not in (lock, None)
            if is_deleted:
                self._to_restore, self._in_file = {**self._to_restore, **self._in_file}, {}

    def _overrule_state(self, saved: set[Hashable]) -> None:
        """Release the worker-killing samples that a checkpoint lists, if their lines have since left the file."""
        quarantine = self._quarantine
        restored, quarantine.from_a_state = quarantine.from_a_state, []
        for key in restored if self._read_as is not None and not self._is_refused else ():
            record = quarantine.record_of(key)
            if record is not None and record.reason in DEADLY_REASONS and identify(key) not in saved:
                quarantine.release(key)

    def save(self, say: Say) -> None:
        """Write this loader's changes, and keep the lines that other ranks and the user wrote."""
        quarantine = self._quarantine
        with self._lock:
            self._notice_deleted_folder()
            if not (quarantine.changes or self._to_restore) or quarantine.is_provisional or self._is_refused:
                return
            began, changes = time.monotonic(), quarantine.changes.copy()
            added, removed = self._lines_for(changes, say)
            for identity, saved in self._to_restore.items():
                if identity not in removed:
                    with contextlib.suppress(Unstorable):  # such as a NaN that the user wrote
                        added[identity] = saved, quarantine_file.line_for(saved)
            removed |= added.keys()
            try:
                quarantine_file.update(self.path, self.source.header, [text for _, text in added.values()], removed)
            except Refused as refusal:
                self._refuse(refusal, say)
            except OSError as error:
                self.next_save = time.monotonic() + _AFTER_A_FAILURE
                self._on_write_error(error)
            else:
                quarantine.note_saved(changes)
                self._in_file = {
                    identity: saved for identity, saved in self._in_file.items() if identity not in removed
                }
                self._in_file.update((identity, saved) for identity, (saved, _) in added.items())
                self._to_restore, self._folder_lock = {}, quarantine_file.lock_identity(self.path)
                self.next_save = max(self.next_save, began - _CREDIT) + (time.monotonic() - began) / _TIME_SHARE

    def _lines_for(
        self, changes: dict[Hashable, list[Any]], say: Say
    ) -> tuple[dict[Hashable, tuple[Saved, str]], set[Hashable]]:
        added, removed = {}, set()
        for (key,) in changes.values():
            entry = self._quarantine.entry_of(key)
            try:
                own_key = self.source.key_for(key)
                removed.add(identify(own_key))
                if entry is not None:
                    is_never_tried = entry.accepted or entry.record.reason in DEADLY_REASONS
                    stamp = self.source.stamp(own_key) if is_never_tried else None
                    saved = Saved(replace(entry.record, key=own_key), entry.after, stamp, entry.accepted)
                    added[identify(own_key)] = saved, quarantine_file.line_for(saved)
            except (ValueError, LookupError, TypeError):  # the last two from a Subset
                if entry is not None and not self._has_unsaved_keys:
                    self._has_unsaved_keys = True
                    say(
                        f"sample {show_key(key)} and any others with such keys are not saved, so a restarted job will "
                        "load them again: only numbers, text, bytes, paths and containers of those can be stored."
                    )
        return added, removed

    def _refuse(self, refusal: Refused, say: Say) -> None:
        self._is_refused = True
        say(f"the saved quarantine is neither used nor changed: {refusal}")


def _kind_of(key: Any) -> str:
    identity = identify(key)
    return next((name for kind, name in _KINDS if isinstance(identity, kind)), "an object")


def _is_mistyped(saved: Saved, kinds: set[str]) -> bool:
    """Whether the key's type looks like an editing mistake.

    Loaders with different key types may share a file, so a line that a loader wrote is normally trusted. A line with
    no error text was written by hand. And any line may be a copy in which a number gained or lost its quotes.
    """
    kind, record = _kind_of(saved.record.key), saved.record
    return kind not in kinds and (record.error == record.reason or {kind, *kinds} == {"a number", "text"})
