"""Keeping a loader's quarantine in step with the saved one."""

from __future__ import annotations

import functools
import numbers
import os
import threading
import time
import weakref
from collections import Counter
from typing import Any, Callable, Hashable, Sequence

from .._faults.keys import identify, public_key
from .._faults.quarantine import Entry, QuarantineList, Record
from .._faults.records import DEADLY_REASONS
from .._text import count, one_line, show_key
from . import json_lines, quarantine_file
from .dataset_identity import DatasetIdentity
from .json_lines import Problem, Refused, Unstorable
from .quarantine_file import Header, Saved

_TIME_SHARE = 0.02  # of the time may be spent on saving, since each save rewrites the whole file
_CREDIT = 100.0  # up to this many seconds' share may be saved up and spent at once
_LONGEST_BACKLOG = 5000  # changes; more would make one save hold up `next()` for too long
_AFTER_A_FAILURE = 60.0
_MOST_TRACEBACKS = 1000  # besides the first of each cause; they would be most of a large file
_PROBLEMS_SHOWN = 5
_KINDS = ((numbers.Number, "a number"), (str, "text"), (tuple, "an array"), (type(None), "null"))
_TRIED_BY_WORKERS = "will be tried once in each epoch, which may cost a worker; `robustloader scan --accept` stops that"
_NOT_TRIED = "won't be loaded while listed there, since this loader has no workers"
Say = Callable[[str], None]

# Each loader of this process has its own store, so these two are shared.
_in_use: weakref.WeakValueDictionary[str, QuarantineList] = weakref.WeakValueDictionary()  # by the file's path
_has_looked_around: set[tuple[str, str, int | None]] = set()  # the folder, class and length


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
        _in_use[self.path] = quarantine
        self._next_save = self._next_try = 0.0
        self._read_as: tuple[int, ...] | None = None
        self._is_refused = self._has_unsaved_keys = False
        self._lock = threading.RLock()
        # These three are keyed by the identity of the underlying dataset's key.
        self._in_file: dict[Hashable, str] = {}  # the lines, as last read or written
        self._to_restore: dict[Hashable, str] = {}  # lines to write again, because the folder was deleted
        self._has_traceback: set[Hashable] = set()
        self._causes_saved: set[str] = set()
        self._unchecked = _KeyKinds(self.path)
        self._folder_lock: tuple[int, int] | None = None

    def read(self, say: Say, only_news: bool = False) -> list[tuple[Any, Saved]]:
        """The file's entries, each with the loader's key for it.

        `only_news` leaves out the lines that this store has read or written before.
        """
        self._notice_deleted_folder()
        try:
            facts = os.stat(self.path)
        except OSError:
            return []
        read_as = (facts.st_ino, facts.st_size, facts.st_mtime_ns)
        if only_news and read_as == self._read_as:
            return []
        self._read_as, self._is_refused = read_as, False
        problems: list[Problem] = []
        known = {text: identity for identity, text in self._in_file.items()} if only_news else {}
        lines: dict[Hashable, str] = {}
        entries: dict[Hashable, Saved] = {}
        try:
            for number, text in json_lines.read(self.path, is_appended_to=False):
                if text in known:
                    lines[known[text]] = self._in_file[known[text]]
                    entries.pop(known[text], None)  # of two lines with one key, the later counts
                elif isinstance(content := quarantine_file.parse(text, self.path, number, problems.append), Saved):
                    identity = identify(content.record.key)
                    lines[identity], entries[identity] = text, content
                    if identity not in self._in_file:
                        self._unchecked.add(number, content.record)
                elif isinstance(content, Header) and content.id != self.source.header.id:
                    raise Refused(self.path, None, f'its "id" is not {self.source.header.id}, as this dataset\'s is')
        except Refused as refusal:
            self._unchecked = _KeyKinds(self.path)
            self._refuse(refusal, say)
            return []
        if problems:
            listed = "; ".join(map(str, problems[:_PROBLEMS_SHOWN]))
            say(f"ignoring {count(len(problems), 'damaged line')} of the saved quarantine: {listed}")
        self._in_file, self._folder_lock = lines, quarantine_file.lock_identity(self.path)
        found = self.source.loaders_keys({identity: saved.record.key for identity, saved in entries.items()})
        return [(key, entries[identity]) for key, identity in found]

    def recall(self, say: Say, has_workers: bool) -> None:
        """Load the entries that earlier runs, other ranks and the user have put in the file."""
        quarantine, source = self._quarantine, self.source
        self._name_files_passed_over(say)
        restored, quarantine.from_a_state = quarantine.from_a_state, []
        entries = self.read(say, only_news=not restored)  # a state has no stamps or marks
        if restored and not has_workers:  # workers would try those samples again anyway
            self._overrule_state(restored, {identify(key) for key, _ in entries})
        # With workers too, so that a changed sample that still kills them is saved with a new stamp.
        stamps = iter(source.stamps([saved.record.key for _, saved in entries if saved.stamp is not None]))
        reasons, changed, now = [], 0, time.monotonic()
        for key, (record, after, stamp, accepted) in entries:
            has_changed = stamp is not None and next(stamps) not in (stamp, None)
            if identify(key) in quarantine.changes:
                continue
            if has_changed:
                changed += 1
                quarantine.release(key)
                continue
            if not quarantine.holds(key):
                after = (after or 0) if source.is_stream else None
                quarantine.reinstate(
                    Record(key, record.reason, one_line(record.error), record.traceback), after, -1, now
                )
                reasons += [record.reason] * (not accepted)
            quarantine.accept(key, accepted)
        if reasons:
            text = f"{one_line(self.path)} lists {count(len(reasons), 'bad sample')}."
            if deadly := sum(reason in DEADLY_REASONS for reason in reasons):
                fate = _TRIED_BY_WORKERS if has_workers else _NOT_TRIED
                text += f" The {deadly} that crashed, hung or used up memory {fate}."
            say(text)
        if changed:
            say(f"{count(changed, 'sample')} in the saved quarantine changed since, and will be loaded again.")

    def _name_files_passed_over(self, say: Say) -> None:
        """Warn of files that may be for the same data, such as a scan's that had other transforms."""
        folder, header = os.path.dirname(self.path), self.source.header
        if (folder, header.dataset, header.length) in _has_looked_around:
            return
        if paths := [path for path in quarantine_file.others_like(folder, header) if path not in _in_use]:
            _has_looked_around.add((folder, header.dataset, header.length))
            others = f" (nor {count(len(paths) - 1, 'older file')} like it)" * (len(paths) > 1)
            say(
                f"not using the saved quarantine {one_line(paths[0])}{others}: it is for a {one_line(header.dataset)}"
                f"{' of the same length' * (header.length is not None)} with other attributes, such as its transforms "
                f'or folder. If the samples are the same, move its "key" lines to {header.file_name} in that folder; '
                "a `robustloader_id` attribute on the dataset keeps it to one file in future. If they aren't, delete "
                "the file, or give each dataset its own log_dir."
            )

    def accepted_keys(self) -> set[Hashable]:
        """The loader's keys that the file marks as accepted. Any damage is left for the next `read` to report."""
        return {identify(key) for key, saved in self.read(lambda _: None) if saved.accepted}

    def check_keys(self, known_good_keys: Sequence[Any], say: Say) -> None:
        """Warn of new lines whose keys have another type than the keys that have loaded, such as "7" for 7."""
        if not self._unchecked.counts or not known_good_keys:
            return
        unchecked, self._unchecked = self._unchecked, _KeyKinds(self.path)
        try:
            good = [each[1] if self.source.is_stream else self.source.key_for(each) for each in known_good_keys]
        except (ValueError, LookupError, TypeError):  # from a Subset
            return
        number, problems = unchecked.mistyped(set(map(_kind_of, good)))
        if problems:
            listed = "; ".join(map(str, problems[:_PROBLEMS_SHOWN]))
            say(
                f"{count(number, 'line')} of the saved quarantine can't match this loader's keys, which are "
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

    def _overrule_state(self, restored: list[Any], saved: set[Hashable]) -> None:
        """Release the worker-killing samples that a checkpoint lists, if their lines have since left the file."""
        quarantine = self._quarantine
        for key in restored if os.path.exists(self.path) and not self._is_refused else ():
            record = quarantine.record_of(key)
            if record is not None and record.reason in DEADLY_REASONS and identify(key) not in saved:
                quarantine.release(key)

    def is_due(self, now: float) -> bool:
        """Whether a save may be made now, in the middle of an epoch."""
        return now >= self._next_try and (now >= self._next_save or len(self._quarantine.changes) >= _LONGEST_BACKLOG)

    def save(self, say: Say) -> None:
        """Write this loader's changes, and keep the lines that other ranks and the user wrote."""
        quarantine = self._quarantine
        with self._lock:
            self._notice_deleted_folder()
            if not (quarantine.changes or self._to_restore) or quarantine.is_provisional or self._is_refused:
                return
            began, changes = time.monotonic(), quarantine.changes.copy()
            added, removed = self._lines_for(changes, say)
            added = {
                **{identity: text for identity, text in self._to_restore.items() if identity not in removed},
                **added,
            }
            removed |= added.keys()
            try:
                quarantine_file.update(self.path, self.source.header, added.values(), removed, self._in_file)
            except Refused as refusal:
                self._refuse(refusal, say)
            except OSError as error:
                self._next_try = time.monotonic() + _AFTER_A_FAILURE
                self._on_write_error(error)
            else:
                quarantine.note_saved(changes)
                for identity in removed:
                    self._in_file.pop(identity, None)
                self._in_file.update(added)
                self._to_restore, self._folder_lock = {}, quarantine_file.lock_identity(self.path)
                pause = (time.monotonic() - began) / _TIME_SHARE
                # Saves that a backlog forces must not run up a debt, which would delay later changes for minutes.
                self._next_save = min(max(self._next_save, began - _CREDIT), began) + pause

    def _lines_for(self, changes: dict[Hashable, list[Any]], say: Say) -> tuple[dict[Hashable, str], set[Hashable]]:
        found, added, removed = [], {}, set()
        for (key,) in changes.values():
            entry = self._quarantine.entry_of(key)
            try:
                own_key = self.source.key_for(key)
            except (ValueError, LookupError, TypeError):  # from a Subset
                self._note_unsaved(entry, say)
                continue
            removed.add(identify(own_key))
            if entry is not None:
                found.append((own_key, entry, entry.accepted or entry.reason in DEADLY_REASONS))
        stamps = iter(self.source.stamps([public_key(key) for key, _, needs_stamp in found if needs_stamp]))
        for own_key, entry, needs_stamp in found:
            record = Record(own_key, entry.reason, entry.error, self._traceback_for(identify(own_key), entry))
            saved = Saved(record, entry.after, next(stamps) if needs_stamp else None, entry.accepted)
            try:
                added[identify(own_key)] = quarantine_file.line_for(saved)
            except Unstorable:
                self._note_unsaved(entry, say)
        return added, removed

    def _traceback_for(self, identity: Hashable, entry: Entry) -> str:
        if len(self._has_traceback) < _MOST_TRACEBACKS or entry.cause not in self._causes_saved:
            self._has_traceback.add(identity)
            self._causes_saved.add(entry.cause)
        return entry.record.traceback if identity in self._has_traceback else ""

    def _note_unsaved(self, entry: Entry | None, say: Say) -> None:
        if entry is not None and not self._has_unsaved_keys:
            self._has_unsaved_keys = True
            say(
                f"sample {show_key(entry.key)} and any others with such keys are not saved, so a restarted job will "
                "load them again: only numbers, text, bytes, paths and containers of those can be stored."
            )

    def _refuse(self, refusal: Refused, say: Say) -> None:
        self._is_refused = True
        say(f"the saved quarantine is neither used nor changed: {refusal}")


class _KeyKinds:
    """The types of the keys in newly read lines, with a few lines as examples of each."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.counts: Counter[tuple[str, bool]] = Counter()
        self._examples: dict[tuple[str, bool], list[Problem]] = {}

    def add(self, number: int, record: Record) -> None:
        kind, is_by_hand = _kind_of(record.key), record.error == record.reason  # such a line has no error text
        self.counts[kind, is_by_hand] += 1
        if len(examples := self._examples.setdefault((kind, is_by_hand), [])) < _PROBLEMS_SHOWN:
            examples.append(Problem(self._path, number, f"{show_key(record.key)} is {kind}"))

    def mistyped(self, kinds: set[str]) -> tuple[int, list[Problem]]:
        """How many lines have a key whose type looks like an editing mistake, and the first of them.

        Loaders with different key types may share a file, so a line that a loader wrote is normally trusted. But any
        line may be a copy in which a number gained or lost its quotes.
        """
        wrong = [
            (kind, is_by_hand)
            for kind, is_by_hand in self.counts
            if kind not in kinds and (is_by_hand or {kind, *kinds} == {"a number", "text"})
        ]
        return sum(self.counts[each] for each in wrong), sorted(line for each in wrong for line in self._examples[each])


def _kind_of(key: Any) -> str:
    return _name_of(type(identify(key)))


@functools.lru_cache(maxsize=64)
def _name_of(kind: type) -> str:
    return next((name for base, name in _KINDS if issubclass(kind, base)), "an object")
