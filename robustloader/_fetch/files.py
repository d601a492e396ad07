"""Finding the file behind an error.

A file is known if the error names it, or if it is the only one that the failing line uses. Any other
file that the sample had open or named in a variable is only a candidate.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import inspect
import io
import os
from collections import deque
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

_LONGEST_PATH = 4096
_MOST_CANDIDATES = 4
_CODE_FILES = (".py", ".pyc", ".so")

# Files opened by the current try; recording starts at the first failure.
opened: deque[Any] = deque(maxlen=_MOST_CANDIDATES)
# `opened` for recent failed tries, by the error's id.
_opened_before: deque[tuple[int, tuple[Any, ...]]] = deque(maxlen=16)
is_recording = False
_real_open = io.open


def note_failure(error: BaseException) -> None:
    _opened_before.appendleft((id(error), tuple(opened)))


def files_behind(chain: list[BaseException], steps: list[tuple[FrameType, int]]) -> tuple[str | None, list[str]]:
    """The file that was being read, or else the candidates, likeliest first."""
    global is_recording
    if not steps or isinstance(chain[-1], KeyError):  # for a KeyError, a path on the failing line is the missing key
        return None, []
    with contextlib.suppress(Exception):  # the frames hold the user's objects, which may do anything
        for error in reversed(chain):
            if isinstance(error, OSError) and _is_path(error.filename) and not _is_placeholder(error.filename):
                return os.fsdecode(error.filename), []
        in_scope: list[str] = []
        for frame, line in reversed(steps):
            if frame.f_locals is frame.f_globals:  # a module being imported
                continue
            names = _names_on(frame.f_code, line)
            used = {file for name, value in frame.f_locals.items() if name in names for file in _file_of(value)}
            if len(used) == 1:
                return used.pop(), []
            in_scope += sorted(used)
            in_scope += (file for value in frame.f_locals.values() if not _is_closed(value) for file in _file_of(value))
        record = next((files for number, files in _opened_before if number == id(chain[0])), None)
        is_recording |= record is not None
        lately = (file for path in reversed(record or ()) for file in _file_of(path))
        candidates = list(dict.fromkeys([*lately, *in_scope]))
        quoted = [file for file in candidates if any(repr(file) in str(error) for error in chain)]  # as by Pillow
        return (quoted[0], []) if len(quoted) == 1 else (None, candidates[:_MOST_CANDIDATES])
    return None, []


@functools.wraps(_real_open)
def _recording_open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    if _is_path(file) and mode in ("r", "rb", "rt") and not (path := os.fsdecode(file)).endswith(_CODE_FILES):
        opened.append(path)
    return _real_open(file, mode, *arguments, **options)


def recorded(action: Callable[..., Any], *arguments: Any) -> Any:
    """Record the files that it opens, to find one that was closed before its bytes failed to parse.

    An audit hook would see more, but it can't be removed, and slows the whole program.
    """
    opened.clear()
    modules = [each for each in (vars(builtins), vars(io)) if each["open"] is _real_open]
    try:
        for each in modules:
            each["open"] = _recording_open
        return action(*arguments)
    finally:
        for each in modules:
            each["open"] = _real_open if each["open"] is _recording_open else each["open"]


@functools.lru_cache(maxsize=256)
def _names_on(code: CodeType, line: int) -> set[str]:
    names: set[str] = set()
    starts, at = dict(dis.findlinestarts(code)), None
    for instruction in dis.get_instructions(code):
        at = starts.get(instruction.offset, at)
        if at == line and instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return names


def _file_of(value: Any) -> Iterator[str]:
    """The existing file that a path names, or that a reader such as h5py's, PyAV's or Pillow's was opened on."""
    path = value
    if not _is_path(value):
        with contextlib.suppress(Exception):
            name = next(name for name in ("filename", "name") if inspect.getattr_static(value, name, None) is not None)
            path = getattr(value, name)
    if _is_path(path) and len(os.fspath(path)) < _LONGEST_PATH and os.path.isfile(path):
        yield os.fsdecode(path)


def _is_path(value: Any) -> bool:
    return issubclass(type(value), (str, bytes, os.PathLike))


def _is_placeholder(name: Any) -> bool:
    """Whether it is a name such as "<none>", which PyAV gives to a file object."""
    return isinstance(name, str) and name.startswith("<")


def _is_closed(value: Any) -> bool:
    return issubclass(type(value), io.IOBase) and bool(value.closed)
