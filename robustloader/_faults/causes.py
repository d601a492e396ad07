"""What an error says about its cause: the program, the process, or storage that is out of reach."""

from __future__ import annotations

import bdb
import contextlib
import errno
import re
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, Callable, Collection

from .._text import show_error

DESCRIPTORS, MEMORY = "file descriptors", "memory"

_LONGEST_CHAIN = 20
# Matches the message, since `AttributeError.obj` needs Python 3.10.
_MISSING_ATTRIBUTE = re.compile(r"(?:partially initialized )?module '|'(\w+)' object has no attribute")
_NO_MEMORY = re.compile(r"DefaultCPUAllocator: |std::bad_alloc|can't start new thread")
_DEVICE_SIDE = re.compile(
    r"(?:CUDA|HIP) error: (?:device-side assert|an illegal|misaligned address|unspecified launch failure)"
)
# By name, since HTTP libraries, and `socket` before Python 3.10, have classes of their own.
_UNREACHABLE_CLASSES = frozenset({"ConnectionError", "TimeoutError", "timeout", "gaierror", "IncompleteRead"})
_ERRNO_NAMES = ("EIO", "ESTALE", "ENOTCONN", "EREMOTEIO", "ENETDOWN", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH")
_UNREACHABLE_ERRNOS = frozenset(getattr(errno, name) for name in _ERRNO_NAMES if hasattr(errno, name))
_STATUS_PLACES: tuple[Callable[[Any], Any], ...] = (
    lambda error: error.code,  # urllib
    lambda error: error.status,  # aiohttp
    lambda error: error.status_code,
    lambda error: error.response.status_code,  # requests and httpx
    lambda error: error.response["ResponseMetadata"]["HTTPStatusCode"],  # botocore
)
_QUOTED_PATH = re.compile(r"""['"]([^'"]*[/\\][^'"]*)['"]""")


def chain_of(error: BaseException) -> list[BaseException]:
    """The error and those behind it, the root last."""
    chain = [error]
    ambient = sys.exc_info()[1]  # the trainer may be iterating inside an `except` block
    while len(chain) < _LONGEST_CHAIN:
        link = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if link is None or link is ambient or any(link is seen for seen in chain):
            break
        chain.append(error := link)
    return chain


def explicit_causes(error: BaseException) -> list[BaseException]:
    """Like `chain_of`, without errors that were only being handled, such as a cache miss."""
    chain = chain_of(error)
    ends = (at for at, each in enumerate(chain[:-1]) if each.__cause__ is not chain[at + 1])
    return chain[: next(ends, len(chain)) + 1]


def is_unreachable(error: BaseException, has_folder: Callable[[str], bool]) -> bool:
    """Whether the error says that storage is out of reach. `has_folder` says whether a path's folder exists."""
    for each in chain_of(error):
        if any(kind.__name__ in _UNREACHABLE_CLASSES for kind in type(each).__mro__):
            return True
        if isinstance(each, OSError) and type(each.errno) is int and each.errno in _UNREACHABLE_ERRNOS:
            return True
        if _has_a_passing_status(each) or ((path := _missing_path(each)) is not None and not has_folder(path)):
            return True
    return False


def missing_paths(error: BaseException) -> list[Any]:
    """The files that the error, or what caused it, says are missing."""
    return [path for path in map(_missing_path, explicit_causes(error)) if path is not None]


def _has_a_passing_status(error: BaseException) -> bool:
    for place in _STATUS_PLACES:
        with contextlib.suppress(Exception):
            if isinstance(status := place(error), int) and (status == 429 or 500 <= status < 600):
                return True
    return False


def _missing_path(error: BaseException) -> Any:
    """Libraries in C, such as h5py and pyarrow, give the path only in their message."""
    if isinstance(error, FileNotFoundError) and error.filename is not None:
        return error.filename
    text = show_error(error)
    is_missing = isinstance(error, FileNotFoundError) or "No such file or directory" in text
    return match[1] if is_missing and (match := _QUOTED_PATH.search(text)) else None


def is_bug(error: BaseException) -> bool:
    """Whether only a bug in the code can cause the error.

    Bad data can leave a local variable unset or give an object of the wrong type. It can't cause an undefined global
    name, or a missing attribute on a module or on the dataset.
    """
    chain = explicit_causes(error)
    root = chain[-1]
    if isinstance(root, NameError):
        return not isinstance(root, UnboundLocalError)
    if not isinstance(root, AttributeError):
        return False
    match = _MISSING_ATTRIBUTE.match(show_error(root).partition(": ")[2])
    if match is None or match[1] is None:
        return match is not None
    return match[1] in _datasets_in([frame for each in chain for frame in _frames_of(each)])


def _datasets_in(frames: list[FrameType]) -> set[str]:
    """The names of the datasets' classes. The outermost need not be one of torch's."""
    methods = [(frame.f_code, frame.f_locals) for frame in frames if frame.f_code.co_argcount]
    kinds = [(code.co_name, type(variables.get(code.co_varnames[0]))) for code, variables in methods]
    outermost = [kind for name, kind in kinds if name in ("__getitem__", "__getitems__", "__iter__")][:1]
    torchs = [kind for _, kind in kinds if any(base.__name__ == "Dataset" for base in kind.__mro__)]
    return {kind.__name__ for kind in (*outermost, *torchs)}


def is_from_the_debugger(error: BaseException) -> bool:
    """From Python 3.14, pdb quits with `sys.exit`."""
    if isinstance(error, SystemExit) and any(frame.f_globals.get("__name__") == "pdb" for frame in _frames_of(error)):
        return True
    return isinstance(chain_of(error)[-1], bdb.BdbQuit)


def passed_through(error: BaseException, codes: Collection[CodeType]) -> bool:
    return any(frame.f_code in codes for each in chain_of(error) for frame in _frames_of(each))


def _frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def exhausted_resource(error: BaseException) -> str | None:
    """What the process ran out of, if that is what the error says."""
    for each in chain_of(error):
        number, text = each.errno if isinstance(each, OSError) else None, show_error(each)
        if number == errno.EMFILE or (number != errno.ENFILE and "Too many open files" in text):
            return DESCRIPTORS
        if number == errno.ENOMEM or isinstance(each, MemoryError) or _NO_MEMORY.search(text):
            return MEMORY
    return None


def is_device_side(error: BaseException) -> bool:
    """Whether a GPU kernel has failed, after which every CUDA call in this process fails too."""
    return any(_DEVICE_SIDE.search(show_error(each)) for each in chain_of(error))
