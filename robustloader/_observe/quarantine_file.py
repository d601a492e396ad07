"""The saved quarantine: one file for each dataset, which every rank and the user may change."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any, Callable, Collection, Hashable, Iterator, NamedTuple

from .._faults.keys import identify
from .._faults.quarantine import Record
from .._platform.file_locks import locked
from .._text import cut, show_key
from . import json_keys, json_lines
from .json_lines import Damaged, Problem, Refused, field

FORMAT, VERSION = "robustloader.quarantine", 1
PATTERN = "quarantine-*.txt"
REASONS = ("error", "none", "invalid", "collate", "crash", "hang", "memory")
_PREAMBLE = "# Bad samples, one to a line. Delete a line to give its sample another chance."
_LONGEST_TEXT = 8000


class Header(NamedTuple):
    dataset: str
    length: int | None
    id: str

    @property
    def file_name(self) -> str:
        return f"quarantine-{re.sub('[^A-Za-z0-9_]', '_', self.dataset)[:60]}-{self.id}.txt"


class Saved(NamedTuple):
    record: Record
    after: int | None = None  # for a key of `guarded`: how many of its items came first
    stamp: str | None = None  # from `DatasetIdentity.stamp`: changes if the sample is repaired
    accepted: bool = False  # by `scan --accept`: the sample is not loaded, warned of or counted


class Line(NamedTuple):
    text: str
    content: Header | Saved | None  # None for a comment or damage


def read(path: str, on_problem: Callable[[Problem], None]) -> Iterator[Line]:
    """Raises Refused for a file that must be left alone."""
    return (line for _, line in read_numbered(path, on_problem))


def read_numbered(path: str, on_problem: Callable[[Problem], None]) -> Iterator[tuple[int, Line]]:
    for number, text in json_lines.read(path, is_appended_to=False):
        content = None
        try:
            if not text.startswith("#") or len(text) > json_lines.LONGEST_LINE:
                content = _content_of(json_lines.parse(text), path, number)
        except Damaged as damage:
            on_problem(Problem(path, number, str(damage)))
        yield number, Line(text, content)


def _content_of(record: dict[str, Any], path: str, number: int) -> Header | Saved:
    if "format" in record or "version" in record:
        if record.get("format") != FORMAT:
            raise Damaged(f'"format" must be "{FORMAT}"')
        json_lines.check_version(record, VERSION, path, number)
        return Header(
            field(record, "dataset", str), field(record, "length", int, default=None), field(record, "id", str)
        )
    if "key" not in record:
        raise Damaged('"key" is missing')
    reason, after = field(record, "reason", str), field(record, "after", int, default=None)
    if reason not in REASONS:
        raise Damaged(f'"reason" must be one of {", ".join(REASONS)}, not {show_key(reason)}')
    if after is not None and after < 0:
        raise Damaged(f'"after" can\'t be {show_key(after)}')
    error, traceback = field(record, "error", str, default=reason), field(record, "traceback", str, default="")
    found = Record(json_keys.decode(record["key"]), reason, error, sys.intern(traceback))
    return Saved(
        found, after, field(record, "stamp", str, default=None), field(record, "accepted", bool, default=False)
    )


def line_for(saved: Saved) -> str:
    """Raises Unstorable."""
    record = saved.record
    optional: dict[str, Any] = {"accepted": saved.accepted or None, "after": saved.after, "stamp": saved.stamp}
    optional = {name: value for name, value in optional.items() if value is not None}
    fields = {"key": json_keys.encode(record.key), "reason": record.reason, "error": cut(record.error, _LONGEST_TEXT)}
    return json_lines.dump({**fields, **optional, "traceback": cut(record.traceback, _LONGEST_TEXT)})


def update(path: str, header: Header, added: Collection[str], removed: Collection[Hashable]) -> None:
    """Add and remove entries, keeping all other lines.

    Raises OSError, Refused, or TimeoutError if another process holds the lock.
    """
    if not added and not os.path.exists(path):
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with locked(_lock_for(path)):
        present = list(read(path, lambda _: None)) if os.path.exists(path) else []
        if any(len(line.text) > json_lines.LONGEST_LINE for line in present):
            raise Refused(
                path, None, f"it has a line of over {json_lines.LONGEST_LINE} characters, which would be lost"
            )
        kept = [
            text
            for text, content in present
            if not isinstance(content, Saved) or identify(content.record.key) not in removed
        ]
        if not added and len(kept) == len(present):
            return
        if not any(isinstance(line.content, Header) for line in present):
            top = json_lines.dump({"format": FORMAT, "version": VERSION, **header._asdict()})
            kept = [_PREAMBLE, top, *(text for text in kept if text != _PREAMBLE)]
        _replace(path, "".join(f"{text}\n" for text in (*kept, *added)))


def _lock_for(path: str) -> str:
    return os.path.join(os.path.dirname(path), ".quarantine.lock")


def lock_identity(path: str) -> tuple[int, int] | None:
    """The lock file's inode and mtime, or None.

    The file is never written or deleted, so a change means that the folder was recreated.
    """
    try:
        facts = os.stat(_lock_for(path))
    except OSError:
        return None
    return facts.st_ino, facts.st_mtime_ns


def _replace(path: str, text: str) -> None:
    draft = os.path.join(os.path.dirname(path), f".draft-{os.urandom(4).hex()}")
    try:
        with open(draft, "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
