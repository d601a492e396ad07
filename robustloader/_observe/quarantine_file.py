"""The saved quarantine: one file for each dataset, which every rank and the user may change."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
from typing import Any, Callable, Collection, Container, Hashable, Iterator, Mapping, NamedTuple

from .._faults.keys import identify
from .._faults.quarantine import Record
from .._platform.file_locks import locked
from .._text import cut, show_key, without_secrets
from . import json_lines
from .json_lines import Damaged, Problem, Refused, field

FORMAT, VERSION = "robustloader.quarantine", 1
PATTERN = "quarantine-*.txt"
REASONS = ("error", "none", "invalid", "collate", "crash", "hang", "memory")
_PREAMBLE = "# Bad samples, one to a line. Delete a line to give its sample another chance."
_LONGEST_TEXT = 8000
_LINES_AT_ONCE = 256
_LINES_TO_TELL = 1000  # whose file it is
_KEY_FIRST = re.compile(r'\{\s*"key":\s*(?:(0|[1-9][0-9]{0,18}),)?')
_DECODER = json.JSONDecoder()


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
    for number, text in json_lines.read(path, is_appended_to=False):
        yield Line(text, parse(text, path, number, on_problem))


def parse(text: str, path: str, number: int, on_problem: Callable[[Problem], None]) -> Header | Saved | None:
    try:
        if not text.startswith("#") or len(text) > json_lines.LONGEST_LINE:
            return _content_of(json_lines.parse(text), path, number)
    except Damaged as damage:
        on_problem(Problem(path, number, str(damage)))
    return None


def others_like(folder: str, header: Header) -> list[str]:
    """The files with entries for other datasets of this class and length, newest first."""
    start, found = header.file_name.rpartition("-")[0] + "-", []
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(start) and name.endswith(".txt") and name != header.file_name:
                path = os.path.join(folder, name)
                with contextlib.suppress(OSError, Refused):
                    if _has_entries_for(path, header):
                        found.append((os.path.getmtime(path), path))
    return [path for _, path in sorted(found, reverse=True)]


def _has_entries_for(path: str, header: Header) -> bool:
    is_alike = has_entries = False
    for _, content in itertools.islice(read(path, _ignore), _LINES_TO_TELL):
        is_alike |= isinstance(content, Header) and content._replace(id=header.id) == header
        has_entries |= isinstance(content, Saved)
        if is_alike and has_entries:
            return True
    return False


def _ignore(problem: Problem) -> None:
    """Damage is reported when a loader reads its own file."""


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
    found = Record(json_lines.decode(record["key"]), reason, error, traceback)
    return Saved(
        found, after, field(record, "stamp", str, default=None), field(record, "accepted", bool, default=False)
    )


def line_for(saved: Saved) -> str:
    """Raises Unstorable."""
    record = saved.record
    optional: dict[str, Any] = {"accepted": saved.accepted or None, "after": saved.after, "stamp": saved.stamp}
    optional["traceback"] = cut(without_secrets(record.traceback), _LONGEST_TEXT) or None
    optional = {name: value for name, value in optional.items() if value is not None}
    fields = {"key": json_lines.encode(record.key), "reason": record.reason, "error": cut(record.error, _LONGEST_TEXT)}
    return json_lines.dump({**fields, **optional})


def update(
    path: str, header: Header, added: Collection[str], removed: Container[Hashable], known: Mapping[Hashable, str]
) -> None:
    """Add and remove entries, keeping all other lines. `known` has lines that needn't be checked again, by key.

    Raises OSError, Refused, or TimeoutError if another process holds the lock.
    """
    if not added and not os.path.exists(path):
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with locked(_lock_for(path)):
        kept, has_header, has_changed = [], False, bool(added)
        for number, text in json_lines.read(path, is_appended_to=False) if os.path.exists(path) else ():
            if len(text) > json_lines.LONGEST_LINE:
                raise Refused(
                    path, None, f"it has a line of over {json_lines.LONGEST_LINE} characters, which would be lost"
                )
            # This runs inside `next()`, and to parse every line would take ten times as long.
            if (identity := _leading_key(text)) is not None:
                is_known = known.get(identity) == text
                if identity not in removed:
                    kept.append(known[identity] if is_known else text)  # one copy, to save memory
                    continue
                if is_known:
                    has_changed = True
                    continue
            content = parse(text, path, number, _ignore)
            if isinstance(content, Saved) and identify(content.record.key) in removed:
                has_changed = True
            else:
                kept.append(text)
                has_header |= isinstance(content, Header)
        if not has_changed:
            return
        if not has_header:
            top = json_lines.dump({"format": FORMAT, "version": VERSION, **header._asdict()})
            kept = [_PREAMBLE, top, *(text for text in kept if text != _PREAMBLE)]
        _replace(path, [*kept, *added])


def _leading_key(text: str) -> Hashable | None:
    """The identity of the key that the line begins with, if it does. The rest of the line may be damaged."""
    if (match := _KEY_FIRST.match(text)) is None:
        return None
    try:
        return int(match[1]) if match[1] else identify(json_lines.decode(_DECODER.raw_decode(text, match.end())[0]))
    except (ValueError, RecursionError):
        return None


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


def _replace(path: str, lines: list[str]) -> None:
    draft = os.path.join(os.path.dirname(path), f".draft-{os.urandom(4).hex()}")
    try:
        with open(draft, "wb") as file:
            with contextlib.suppress(OSError):  # there may be no file yet
                shutil.copymode(path, draft)
            for at in range(0, len(lines), _LINES_AT_ONCE):
                file.write("\n".join([*lines[at : at + _LINES_AT_ONCE], ""]).encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
