"""Summing up a log folder in one pass and in bounded memory."""

from __future__ import annotations

import fnmatch
import operator
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Generic, Hashable, Iterator, NamedTuple, TypeVar

from ..._faults.keys import identify
from ..._faults.quarantine import Record
from ..._observe import event_file, quarantine_file
from ..._observe.event_file import NO_KEY, Entry, number_in, text_in
from ..._observe.json_lines import Problem, Refused
from ..._text import cut, one_line, show_key
from .processes import Processes

_MOST_GROUPS = 200
_MOST_RANKS = 2048
_MOST_CURVES = 32
_KEYS_KEPT = 20
_KEYS_IN_RANGES = 100_000  # over all groups
_RECORDS_KEPT = 1000
_PROBLEMS_KEPT = 100
_NO_INCIDENTS = frozenset(
    {"begin", "end", "vitals", "resumed", "exit", "summary", "substitute", "skip", "resample", "recovered", "release"}
    | {"autotune"}
)
_ACTION = re.compile(r"Quarantined; (replaced|skipped|drawn again)")
_FIGURES = re.compile(r"\. Its memory had gone from .*|[\d.e+]*\d ?(?:[MG]iB|s|min|h)?")
_PART = re.compile(r"(.*)\.(\d{1,9})\.jsonl")
_Row = TypeVar("_Row", bound=Hashable)
_Value = TypeVar("_Value")
_WIDEST = 1e11  # seconds, which holds every time in one bin


@dataclass
class Group:
    """The incidents that have one cause."""

    kind: str
    reason: str
    example: Entry  # the earliest
    last: float
    count: int = 0
    traceback: str = ""
    ranks: Counter[int] = field(default_factory=Counter)
    keys: dict[str, str] = field(default_factory=dict)  # a few, each with the file that it was reading
    keys_by_file: dict[str, set[int]] = field(default_factory=dict)  # under "" if the file isn't known
    has_unlisted_keys: bool = False  # a key is missing from `keys_by_file`
    actions: set[str] = field(default_factory=set)  # what was done with the bad samples

    @property
    def is_of_samples(self) -> bool:
        return self.kind == "quarantine"


class Vitals(NamedTuple):
    memory: float  # the workers' total, at its highest
    ceiling: float  # the memory available to the workers, at its lowest
    waited: float
    seconds: float

    def merge(self, other: Vitals) -> Vitals:
        ceiling = min(filter(None, (self.ceiling, other.ceiling)), default=0)
        return Vitals(max(self.memory, other.memory), ceiling, self.waited + other.waited, self.seconds + other.seconds)


@dataclass
class Quarantined:
    path: str
    dataset: str = ""
    reasons: Counter[str] = field(default_factory=Counter)
    records: list[Record] = field(default_factory=list)  # the first ones


class Tally:
    def __init__(self, folder: str, on_entry: Callable[[Entry], None] = lambda _: None) -> None:
        self._on_entry = on_entry
        self.folder = folder
        self.events = 0
        self.totals: Counter[str] = Counter()  # by kind
        self.processes = Processes()
        self.timeline: Bins[tuple[int, str], int] = Bins(3 * _MOST_RANKS, operator.add)
        self.curves: Bins[str, Vitals] = Bins(4000, Vitals.merge)
        self.waits: dict[str, Vitals] = {}  # each curve as a whole
        self.diagnoses: dict[tuple[int, str], Entry] = {}  # the latest for each rank and loader
        self.quarantines: list[Quarantined] = []
        self.problems: list[Problem] = []
        self.problem_count = self.rotated_away = 0
        self._room_for_keys = _KEYS_IN_RANGES
        self._groups: dict[tuple[str, str], Group] = {}
        self._read_folder()

    @property
    def groups(self) -> list[Group]:
        incidents = (group for group in self._groups.values() if group.kind != "check")
        return sorted(incidents, key=lambda group: (group.kind == "notice", -group.count, group.last))

    @property
    def findings(self) -> list[Group]:
        """Of the checks for wrong data."""
        return sorted((each for each in self._groups.values() if each.kind == "check"), key=lambda each: each.last)

    def _read_folder(self) -> None:
        names = sorted(os.listdir(self.folder))
        parts: dict[str, list[int]] = {}
        for name in names:
            if name.endswith(".jsonl"):
                for entry in event_file.read(os.path.join(self.folder, name), self._note_problem):
                    self._add(entry)
                if match := _PART.fullmatch(name):
                    parts.setdefault(match[1], []).append(int(match[2]))
        self.rotated_away = sum(max(numbers) + 1 - len(numbers) for numbers in parts.values())
        for name in fnmatch.filter(names, quarantine_file.PATTERN):
            self._read_quarantine(os.path.join(self.folder, name))

    def _note_problem(self, problem: Problem) -> None:
        self.problem_count += 1
        is_new_file = not self.problems or self.problems[-1].path != problem.path
        if len(self.problems) < _PROBLEMS_KEPT * (1 + is_new_file):
            self.problems.append(problem)

    def _read_quarantine(self, path: str) -> None:
        found = Quarantined(path)
        room = _RECORDS_KEPT - sum(len(each.records) for each in self.quarantines)
        seen = set()
        try:
            for _, content in quarantine_file.read(path, self._note_problem):
                if isinstance(content, quarantine_file.Header):
                    found.dataset = content.dataset
                elif content is not None and identify(content.record.key) not in seen:
                    found.reasons[content.record.reason] += 1
                    if len(found.records) < room:
                        found.records.append(content.record)
                        seen.add(identify(content.record.key))
        except Refused as refusal:
            self._note_problem(refusal.problem)
        if found.reasons:
            self.quarantines.append(found)

    def _add(self, entry: Entry) -> None:
        self._on_entry(entry)
        self.events += 1
        kind = entry.kind if entry.kind in self.totals or len(self.totals) < _MOST_GROUPS else "other"
        self.totals[kind] += 1
        self.processes.add(entry)
        if kind == "vitals":
            self._add_vitals(entry)
        elif kind == "diagnosis":
            self._add_diagnosis(entry)
        elif kind not in _NO_INCIDENTS and entry.details.get("type") != "KeyboardInterrupt":
            self._add_incident(entry, kind)

    def _add_vitals(self, entry: Entry) -> None:
        vitals = vitals_of(entry)
        name = f"rank {entry.rank} {one_line(entry.loader, 60)}".strip()
        if name not in self.waits and len(self.waits) >= _MOST_CURVES:
            name = "all others"
        self.curves.add(name, entry.time, vitals)
        self.waits[name] = self.waits.get(name, Vitals(0, 0, 0, 0)).merge(vitals)

    def _add_diagnosis(self, entry: Entry) -> None:
        name = entry.rank, entry.loader[:300]
        earlier = self.diagnoses.get(name)
        if earlier.time <= entry.time if earlier else len(self.diagnoses) < _MOST_RANKS:
            self.diagnoses[name] = entry

    def _add_incident(self, entry: Entry, kind: str) -> None:
        rank = min(entry.rank, _MOST_RANKS)
        if kind not in ("notice", "check"):
            self.timeline.add((rank, kind if kind in TITLES else "other"), entry.time, 1)
        name = (kind, _cause_of(entry) + entry.loader[:300] * (kind == "quarantine"))  # each has its own keys
        if name not in self._groups and len(self._groups) >= _MOST_GROUPS:
            name = (kind, "")
        group = self._groups.get(name)
        if group is None:
            group = self._groups[name] = Group(kind, text_in(entry.details, "reason"), entry, entry.time)
        group.count += 1
        group.ranks[rank] += 1
        group.last = max(group.last, entry.time)
        group.traceback = group.traceback or text_in(entry.details, "traceback")
        if entry.time < group.example.time:
            group.example = entry
        if entry.key is not NO_KEY and len(group.keys) < _KEYS_KEPT:
            group.keys[show_key(entry.key)] = one_line(text_in(entry.details, "file"))
        if kind == "quarantine":
            self._add_to_ranges(group, entry)
            action = _ACTION.search(entry.message)
            group.actions.add(action[1] if action else "quarantined")

    def _add_to_ranges(self, group: Group, entry: Entry) -> None:
        key, candidates = entry.details.get("dataset_key", entry.key), entry.details.get("candidates")
        is_sole = type(candidates) is list and len(candidates) == 1 and type(candidates[0]) is str
        file = one_line(candidates[0] if candidates and is_sole else text_in(entry.details, "file"))
        file = file if file in group.keys_by_file or len(group.keys_by_file) < _KEYS_KEPT else ""
        if type(key) is not int or not self._room_for_keys:
            group.has_unlisted_keys = True
        elif key not in group.keys_by_file.setdefault(file, set()):
            group.keys_by_file[file].add(key)
            self._room_for_keys -= 1


TITLES = {
    "failure": "loader failed",
    "raised": "loader raised",
    "uncaught": "program failed",
    "quarantine": "bad sample",
    "retry": "cured by a retry",
    "redraw": "cured by a new random draw",
    "inexact": "inexact recovery",
    "restart": "worker died",
    "supervisor": "supervisor died",
    "recycle": "worker recycled",
    "memory": "memory low",
    "stall": "long wait",
    "outage": "outage",
    "refused": "process refused",
    "stream": "stream recovery",
}


def _cause_of(entry: Entry) -> str:
    cause = text_in(entry.details, "cause") or text_in(entry.details, "type")
    if entry.kind == "check":
        return cut(f"{text_in(entry.details, 'check')} {entry.loader}", 300)
    if entry.kind == "notice":
        cause = entry.message.partition(": ")[2]
    is_a_place = ".py" in cause and entry.kind != "notice"
    return cut(cause if is_a_place else _FIGURES.sub("", cause[:300]), 300)


def vitals_of(entry: Entry) -> Vitals:
    details: dict[str, Any] = entry.details
    sizes = details.get("worker_memory")
    memory = sum(size for size in sizes if type(size) is int and 0 <= size < 1e19) if type(sizes) is list else 0
    room = number_in(details, "memory_room")
    ceilings = [number_in(details, "memory_budget"), None if room is None else memory + room]
    seconds = number_in(details, "seconds") or 0.0
    waited = min(number_in(details, "wait_seconds") or 0.0, seconds)
    return Vitals(memory, min(filter(None, ceilings), default=0), waited, seconds)


class Bins(Generic[_Row, _Value]):
    """Values over time, in bins that widen so that any number of them takes bounded memory."""

    def __init__(self, most: int, merge: Callable[[_Value, _Value], _Value]) -> None:
        self._most = most
        self._merge = merge
        self._width = 1 / 64
        self._cells: dict[tuple[_Row, int], tuple[float, _Value]] = {}

    def add(self, row: _Row, moment: float, value: _Value) -> None:
        self._put(row, moment, value)
        while len(self._cells) > self._most and self._width < _WIDEST:
            self._width *= 2
            cells, self._cells = self._cells, {}
            for (each, _), (first, content) in cells.items():
                self._put(each, first, content)

    def _put(self, row: _Row, moment: float, value: _Value) -> None:
        place = (row, int(moment / self._width))
        held = self._cells.get(place)
        self._cells[place] = (moment, value) if held is None else (min(held[0], moment), self._merge(held[1], value))

    def __iter__(self) -> Iterator[tuple[_Row, float, _Value]]:
        """The bins in order of time, each with the time of its earliest value."""
        cells = ((row, moment, value) for (row, _), (moment, value) in self._cells.items())
        return iter(sorted(cells, key=lambda cell: cell[1]))
