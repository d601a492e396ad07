"""Keeping a loader's quarantine in step with the saved one."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import replace
from typing import Any, Callable, Hashable

from .._policy.faults import DEADLY_REASONS
from .._policy.keys import identify
from .._policy.quarantine import Roll
from .._records import quarantine_file
from .._records.identity import Source
from .._records.lines import Problem, Refused
from .._records.quarantine_file import Header, Saved
from .._text import count, one_line, show_key

_TIME_SHARE = 0.02  # may go to saving, since each save writes the whole file
_CREDIT = 100.0  # seconds whose share may be spent at once
_AFTER_A_FAILURE = 60.0
_PROBLEMS_SHOWN = 5
Say = Callable[[str], None]


class Archive:
    def __init__(self, folder: str, source: Source, roll: Roll, on_write_error: Callable[[OSError], None]) -> None:
        self.source = source
        self._roll = roll
        self._on_write_error = on_write_error
        self.path = os.path.join(folder, self.source.header.file_name)
        self.next_save = 0.0
        self._read_as: tuple[int, ...] | None = None
        self._is_refused = self._has_unsaved_keys = False
        self._lock = threading.RLock()

    def read(self, say: Say) -> list[tuple[Any, Saved]]:
        """The entries with the loader's keys for them, if the file has changed since this was last asked."""
        try:
            facts = os.stat(self.path)
        except OSError:
            return []
        read_as = (facts.st_ino, facts.st_size, facts.st_mtime_ns)
        if read_as == self._read_as:
            return []
        self._read_as, self._is_refused = read_as, False
        problems: list[Problem] = []
        entries: dict[Hashable, Saved] = {}
        try:
            for _, content in quarantine_file.read(self.path, problems.append):
                if isinstance(content, Saved):
                    entries[identify(content.record.key)] = content
                elif isinstance(content, Header) and content.id != self.source.header.id:
                    raise Refused(self.path, None, f'its "id" is not {self.source.header.id}, as this dataset\'s is')
        except Refused as refusal:
            self._refuse(refusal, say)
            return []
        if problems:
            listed = "; ".join(map(str, problems[:_PROBLEMS_SHOWN]))
            say(f"passing over {count(len(problems), 'damaged line')} of the saved quarantine: {listed}")
        found = self.source.loaders_keys({identity: saved.record.key for identity, saved in entries.items()})
        return [(key, entries[identity]) for key, identity in found]

    def recall(self, say: Say) -> None:
        """Take in what earlier runs, other ranks and the user have put there."""
        roll, source = self._roll, self.source
        reasons, changed = [], 0
        if roll.from_a_state:
            self._read_as = None
        entries = self.read(say)
        self._overrule_state({identify(key) for key, _ in entries})
        for key, (record, after, stamp) in entries:
            if identify(key) in roll.changes:
                continue
            if stamp is not None and source.stamp(record.key) not in (stamp, None):
                changed += 1
                roll.release(key)
                continue
            if roll.holds(key):
                continue
            after = (after or 0) if source.is_stream else None
            roll.reinstate(replace(record, key=key, error=one_line(record.error)), after, -1, time.monotonic())
            reasons.append(record.reason)
        if reasons:
            deadly = sum(reason in DEADLY_REASONS for reason in reasons)
            avoided = f" The {deadly} that crashed, hung or used up memory won't be loaded while listed there."
            say(f"{one_line(self.path)} lists {count(len(reasons), 'bad sample')}.{avoided * bool(deadly)}")
        if changed:
            say(f"{count(changed, 'sample')} in the saved quarantine changed since, and will be loaded again.")

    def _overrule_state(self, saved: set[Hashable]) -> None:
        """A checkpoint may list a deadly sample that has been let out of the file since."""
        roll = self._roll
        restored, roll.from_a_state = roll.from_a_state, []
        for key in restored if self._read_as is not None and not self._is_refused else ():
            record = roll.record_of(key)
            if record is not None and record.reason in DEADLY_REASONS and identify(key) not in saved:
                roll.release(key)

    def save(self, say: Say) -> None:
        """Write the changes, and leave the rest to those who made it."""
        roll = self._roll
        with self._lock:
            if not roll.changes or roll.is_provisional or self._is_refused:
                return
            began, changes = time.monotonic(), roll.changes.copy()
            added, removed = self._lines_for(changes, say)
            try:
                quarantine_file.update(self.path, self.source.header, added.values(), removed)
            except Refused as refusal:
                self._refuse(refusal, say)
            except OSError as error:
                self.next_save = time.monotonic() + _AFTER_A_FAILURE
                self._on_write_error(error)
            else:
                roll.note_saved(changes)
                self.next_save = max(self.next_save, began - _CREDIT) + (time.monotonic() - began) / _TIME_SHARE

    def _lines_for(self, changes: dict[Hashable, list[Any]], say: Say) -> tuple[dict[Hashable, str], set[Hashable]]:
        added, removed = {}, set()
        for (key,) in changes.values():
            entry = self._roll.entry_of(key)
            try:
                own_key = self.source.key_for(key)
                removed.add(identify(own_key))
                if entry is not None:
                    stamp = self.source.stamp(own_key) if entry.record.reason in DEADLY_REASONS else None
                    saved = Saved(replace(entry.record, key=own_key), entry.after, stamp)
                    added[identify(own_key)] = quarantine_file.line_for(saved)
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
