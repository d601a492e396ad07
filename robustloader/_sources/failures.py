"""Describing why a sample is bad."""

from __future__ import annotations

import errno
import itertools
import os
import re
import sys
import traceback
from types import FrameType

from torch.utils.data import Dataset

from .._faults.pickled_error import PickledError, format_error
from .._faults.records import Failure
from .._text import one_line, show_error
from .files import files_behind

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_CHAIN = 20
# Matches the message, since `AttributeError.obj` needs Python 3.10.
_MISSING_ATTRIBUTE = re.compile(r"(?:partially initialized )?module '|'(\w+)' object has no attribute")
_NO_MEMORY = re.compile(r"DefaultCPUAllocator: |std::bad_alloc|can't start new thread")
_DEVICE_SIDE = re.compile(
    r"(?:CUDA|HIP) error: (?:device-side assert|an illegal|misaligned address|unspecified launch failure)"
)
DESCRIPTORS, MEMORY = "file descriptors", "memory"


def from_error(reason: str, error: BaseException, summary: str = "") -> Failure:
    whole_chain = chain_of(error)
    # Follow only explicit causes: an error that was being handled, such as a cache miss, may be unrelated.
    causes = itertools.takewhile(lambda pair: pair[0].__cause__ is pair[1], zip(whole_chain, whole_chain[1:]))
    chain = [error, *(cause for _, cause in causes)]
    root = chain[-1]
    steps = [step for each in chain for step in _users_steps(each)]
    place = f"{steps[-1][0].f_code.co_filename}:{steps[-1][1]}" if steps else ""
    number = f" {root.errno}" if isinstance(root, OSError) and root.errno else ""
    file, candidates = files_behind(chain, steps)
    return Failure(
        reason=reason,
        summary=summary or _summary_of(error, root, whole_chain[-1]),
        traceback=format_error(error),
        kind=f"{reason} {type(root).__name__}{number} {place}",
        error=PickledError(error),
        file=file and one_line(file),
        candidates=tuple(map(one_line, candidates)),
        hint=_bug_hint(root, steps),
    )


def _summary_of(error: BaseException, cause: BaseException, deepest: BaseException) -> str:
    text, behind = show_error(error), show_error(deepest)
    return text if behind == text else f"{text} ({'caused by' if deepest is cause else 'while handling'} {behind})"


def of_none() -> Failure:
    return from_error("none", TypeError("the dataset returned None for this sample"), "the sample is None")


def of_rejection() -> Failure:
    return from_error("invalid", ValueError("validate returned False for this sample"), "validate returned False")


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


def exhausted_resource(error: BaseException) -> str | None:
    """What the process ran out of, if that is what the error says."""
    for each in chain_of(error):
        number, text = each.errno if isinstance(each, OSError) else None, show_error(each)
        if number == errno.EMFILE or (number != errno.ENFILE and os.strerror(errno.EMFILE) in text):
            return DESCRIPTORS
        if number == errno.ENOMEM or isinstance(each, MemoryError) or _NO_MEMORY.search(text):
            return MEMORY
    return None


def is_device_side(error: BaseException) -> bool:
    """Whether a GPU kernel has failed, after which every CUDA call in this process fails too."""
    return any(_DEVICE_SIDE.search(show_error(each)) for each in chain_of(error))


def _users_steps(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames and lines outside this package, outermost first; or all, if there are no others."""
    steps = list(traceback.walk_tb(error.__traceback__))
    return [step for step in steps if not step[0].f_code.co_filename.startswith(_PACKAGE)] or steps


def _bug_hint(error: BaseException, steps: list[tuple[FrameType, int]]) -> str:
    if not steps or not _is_bug(error, steps):
        return ""
    callers = [step for step in steps if step[0].f_code.co_name != "__getattr__"]
    frame, line = (callers or steps)[-1]
    return (
        f"This looks like a bug in the code, at {one_line(frame.f_code.co_filename)}:{line}, and not like bad data. "
        f"Pass raise_on={type(error).__name__} to stop at such errors."
    )


def _is_bug(error: BaseException, steps: list[tuple[FrameType, int]]) -> bool:
    """Whether only a bug in the code can cause the error.

    Bad data can leave a local variable unset or give an object of the wrong type. It can't cause an undefined global
    name, or a missing attribute on a module or on the dataset.
    """
    if isinstance(error, NameError):
        return not isinstance(error, UnboundLocalError)
    match = (
        _MISSING_ATTRIBUTE.match(show_error(error).partition(": ")[2]) if isinstance(error, AttributeError) else None
    )
    if match is None or match[1] is None:
        return match is not None
    kinds = [type(_first_argument(frame)) for frame, _ in steps]
    is_method = steps[0][0].f_code.co_name in ("__getitem__", "__getitems__", "__iter__")
    return any(
        kind.__name__ == match[1] for kind in kinds if issubclass(kind, Dataset) or (is_method and kind is kinds[0])
    )


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
