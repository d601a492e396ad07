"""Describing why a sample is bad."""

from __future__ import annotations

import os
import traceback
from types import FrameType
from typing import Any

from .._faults import causes
from .._faults.pickled_error import PickledError, format_error
from .._faults.records import Failure
from .._text import show_error, show_file
from .files import files_behind

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Formatting is most of a failure's cost, and a sample's retries usually have one traceback.
_latest_traceback: tuple[Any, str] = (None, "")


def from_error(reason: str, error: BaseException, summary: str = "") -> Failure:
    whole_chain, chain = causes.chain_of(error), causes.explicit_causes(error)
    root = chain[-1]
    steps = [step for each in chain for step in _users_steps(each)]
    place = f"{steps[-1][0].f_code.co_filename}:{steps[-1][1]}" if steps else ""
    number = f" {root.errno}" if isinstance(root, OSError) and root.errno else ""
    file, candidates = files_behind(chain, steps)
    return Failure(
        reason=reason,
        summary=summary or _summary_of(error, root, whole_chain[-1]),
        traceback=_traceback_of(whole_chain),
        kind=f"{reason} {type(root).__name__}{number} {place}",
        error=PickledError(error),
        file=file and show_file(file),
        candidates=tuple(map(show_file, candidates)),
        is_unreachable=causes.is_unreachable(error, _has_folder),
    )


def of_none() -> Failure:
    return from_error("none", TypeError("the dataset returned None for this sample"), "the sample is None")


def of_rejection() -> Failure:
    return from_error("invalid", ValueError("validate returned False for this sample"), "validate returned False")


def lacks_folder(failure: Failure) -> bool:
    """Whether it is of a missing file whose folder is missing now."""
    return any(not _has_folder(path) for path in causes.missing_paths(failure.error.open()))


def is_still_missing(failure: Failure) -> bool:
    paths = [path for path in causes.missing_paths(failure.error.open()) if isinstance(path, (str, bytes, os.PathLike))]
    return any("://" not in os.fsdecode(path) and not os.path.exists(path) for path in paths)


def _summary_of(error: BaseException, cause: BaseException, deepest: BaseException) -> str:
    text, behind = show_error(error), show_error(deepest)
    return text if behind == text else f"{text} ({'caused by' if deepest is cause else 'while handling'} {behind})"


def _traceback_of(chain: list[BaseException]) -> str:
    global _latest_traceback
    outline = [(show_error(each), [(frame.f_code, line) for frame, line in _users_steps(each)]) for each in chain]
    latest = _latest_traceback
    if latest[0] != outline:
        latest = _latest_traceback = (outline, format_error(chain[0]))
    return latest[1]


def _users_steps(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames and lines outside this package, outermost first; or all, if there are no others."""
    steps = list(traceback.walk_tb(error.__traceback__))
    return [step for step in steps if not step[0].f_code.co_filename.startswith(_PACKAGE)] or steps


def _has_folder(path: Any) -> bool:
    """What is no local path counts as having one."""
    if not isinstance(path, (str, bytes, os.PathLike)) or "://" in (path := os.fsdecode(path)):
        return True
    return os.path.isdir(os.path.dirname(path.rstrip("/")) or os.curdir)
