"""A worker's Python stack: having it written at a crash, and reading it in the supervisor."""

from __future__ import annotations

import faulthandler
import linecache
import os
import re
from typing import NamedTuple, NoReturn

from .._platform import forks

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HARNESS = os.path.join(_PACKAGE, "_tools", "stress")  # the stress harness's datasets count as user code
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\x[89a-f][0-9a-f]|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}")
_THREAD = re.compile(r"^(?=(?:Current thread|Thread|Stack) )", re.MULTILINE)


class Stack(NamedTuple):
    text: str = ""
    place: str = ""  # the innermost frame, with its source line
    trace: str = ""  # the frames outside this package


def read_stack(dump: str, crashed: bool = False) -> Stack:
    """The main thread's stack, or that of the thread that crashed, written as a traceback is."""
    if dump.startswith("Traceback"):  # a traceback that the worker wrote itself, not faulthandler
        return Stack(dump, dump.strip().splitlines()[-1])
    threads = [block for block in _THREAD.split(dump) if _FRAME.search(block)]
    if not threads:
        return Stack()
    current = [block for block in threads if crashed and block.startswith("Current")]
    frames = []
    for file, line, function in _FRAME.findall((current or threads)[-1]):
        file = _unescape(file)
        if function == "exit_with_stack":
            continue
        # The outer frames were inherited from the trainer at the fork.
        if file.startswith(_PACKAGE + "_processes") and function == "work":
            break
        source = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
        frames.append(f'  File "{file}", line {line}, in {function}\n' + (f"    {source}\n" if source else ""))
    if not frames:
        return Stack()
    trace = "".join(frame for frame in frames if not frame.startswith(f'  File "{_PACKAGE}') or _HARNESS in frame)
    return Stack("Stack (most recent call last):\n" + "".join(reversed(frames)), " ".join(frames[0].split()), trace)


def _unescape(path: str) -> str:
    """faulthandler escapes what isn't ASCII, but not the backslashes of a path on Windows."""
    return path if os.path.exists(path) else _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), path)


def record_last_stack(stacks: int) -> None:
    faulthandler.disable()
    faulthandler.enable(stacks)
    real_exit = os._exit

    def exit_with_stack(status: int) -> NoReturn:
        faulthandler.dump_traceback(stacks)
        real_exit(status)

    def leave_children_out() -> None:
        faulthandler.disable()
        os._exit = real_exit

    os._exit = exit_with_stack
    forks.in_each_child(leave_children_out)
