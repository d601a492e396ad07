"""The event log: each process appends to files of its own, and deletes its older ones."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Any, Callable, Iterator, NamedTuple

from .._faults.keys import public_key
from .._text import cut, show_key, without_secrets
from . import json_lines
from .json_lines import Damaged, Problem, Refused, field

FORMAT, VERSION = "robustloader.events", 1
PART_BYTES = 4 << 20
LATEST_PARTS = 3  # the parts that are kept, besides the first
NO_KEY: Any = object()
_LONGEST_TEXT = 8000
_LINES_TO_TELL = 20  # unreadable lines at the start, after which a file is taken not to be an event log
_YEAR_3000 = 32503680000


class Entry(NamedTuple):
    time: float
    kind: str
    rank: int
    worker: int | None
    key: Any  # or NO_KEY
    message: str
    details: dict[str, Any]
    process: str = ""
    loader: str = ""


class Series:
    """A rotating series of numbered files.

    No descriptor stays open between writes, so a fork or a crash is harmless.
    """

    def __init__(self, stem: str) -> None:
        self._stem = stem
        self._part = self._size = 0
        self._lock = threading.RLock()

    def append(self, line: bytes) -> None:
        with self._lock:
            if self._size + len(line) > PART_BYTES:
                self._part, self._size = self._part + 1, 0
                if self._part > LATEST_PARTS:
                    with contextlib.suppress(OSError):
                        os.unlink(self._path(self._part - LATEST_PARTS))
            if not self._size or not os.path.exists(self._path(self._part)):
                os.makedirs(os.path.dirname(self._stem), exist_ok=True)
            with open(self._path(self._part), "ab", buffering=0) as file:
                start = file.tell()
                try:
                    while line:
                        line = line[file.write(line) :]
                except OSError:  # a partial line would corrupt the next one, once the disk has room again
                    file.truncate(start)
                    raise
                self._size = file.tell()

    def _path(self, part: int) -> str:
        return f"{self._stem}.{part}.jsonl"


class Writer:
    """Writes routine entries and incidents to separate series, so that routine ones never rotate an incident away."""

    def __init__(self, folder: str, rank: int) -> None:
        token = os.urandom(4).hex()  # hosts and containers share names and pids
        self._process = f"{socket.gethostname()}:{os.getpid()}:{token}"
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-rank{rank}-{token}"
        self._incidents = Series(os.path.join(folder, f"{name}-incidents"))
        self._routine = Series(os.path.join(folder, f"{name}-routine"))

    def write(self, entry: Entry, is_routine: bool) -> None:
        record = {
            "format": FORMAT,
            "version": VERSION,
            "time": round(entry.time, 4),
            "process": self._process,
            "loader": entry.loader,
            "kind": entry.kind,
            "rank": entry.rank,
            "worker": entry.worker,
            **({} if entry.key is NO_KEY else {"key": storable(public_key(entry.key))}),
            "message": cut(without_secrets(entry.message), _LONGEST_TEXT),
            "details": {name: storable(value) for name, value in entry.details.items() if value is not None},
        }
        (self._routine if is_routine else self._incidents).append(json_lines.dump(record).encode() + b"\n")


def storable(value: Any) -> Any:
    if isinstance(value, str):
        return cut(without_secrets(value) if "://" in value else value, _LONGEST_TEXT)
    try:
        return json_lines.encode(value)
    except json_lines.Unstorable:
        return show_key(value)


def read(path: str, on_problem: Callable[[Problem], None]) -> Iterator[Entry]:
    """The entries that can be read, in bounded memory."""
    held: list[Problem] | None = []  # problems are held back until the file is known to be an event log
    try:
        for number, text in json_lines.read(path):
            try:
                record = json_lines.parse(text)
                if record.get("format") != FORMAT:
                    raise _Foreign("the line is not a robustloader event")
                for problem in held or ():
                    on_problem(problem)
                held = None
                json_lines.check_version(record, VERSION, path, number)
                yield _entry_of(record)
            except Damaged as damage:
                if held is None or not isinstance(damage, _Foreign):
                    on_problem(Problem(path, number, str(damage)))
                elif len(held) < _LINES_TO_TELL:
                    held.append(Problem(path, number, str(damage)))
                else:
                    break
        if held:
            on_problem(Problem(path, None, "it is not a robustloader event log"))
    except Refused as refusal:
        on_problem(refusal.problem)


class _Foreign(Damaged):
    pass


def _entry_of(record: dict[str, Any]) -> Entry:
    moment, rank = field(record, "time", float, int), field(record, "rank", int)
    if not 0 <= moment < _YEAR_3000:
        raise Damaged(f'"time" can\'t be {show_key(moment)}')
    if not 0 <= rank < 1 << 31:
        raise Damaged(f'"rank" can\'t be {show_key(rank)}')
    return Entry(
        float(moment),
        field(record, "kind", str),
        rank,
        field(record, "worker", int, default=None),
        json_lines.decode(record["key"]) if "key" in record else NO_KEY,
        field(record, "message", str, default=""),
        field(record, "details", dict, default={}),
        field(record, "process", str, default=""),
        field(record, "loader", str, default=""),
    )


def number_in(details: dict[str, Any], name: str) -> float | None:
    """A detail as a number, or None. `read` doesn't validate details, since later releases may add to them."""
    value = details.get(name)
    return float(value) if isinstance(value, (int, float)) and 0 <= value < 1e19 else None


def text_in(details: dict[str, Any], name: str) -> str:
    value = details.get(name)
    return cut(value, _LONGEST_TEXT) if isinstance(value, str) else ""
