"""Where a worker's time goes, by line. pyinstrument takes the stacks, and the CPU clock is read with each."""

from __future__ import annotations

import functools
import os
import sysconfig
import time
from collections import defaultdict
from typing import Any, Callable, NamedTuple

from pyinstrument.frame_info import parse_frame_info
from pyinstrument.stack_sampler import get_stack_sampler

_INTERVAL = 0.001
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_WORK_LOOP = os.path.join(_PACKAGE, "_processes")
_LIBRARIES = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), "<")


class Line(NamedTuple):
    function: str
    file: str
    number: int
    inside: str  # the innermost call under it, such as a function of a library


# Wall and CPU seconds. Only the worker's copy is ever filled.
_times: defaultdict[Line, list[float]] = defaultdict(lambda: [0.0, 0.0])


def is_users(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, _PACKAGE))


def start(users_init: Callable[[int], None] | None, worker: int) -> None:
    """The profiled worker's `worker_init_fn`."""
    if users_init is not None:
        users_init(worker)
    cpu = time.process_time()

    def note(stack: list[str], seconds: float, _: Any) -> None:
        nonlocal cpu
        before, cpu = cpu, time.process_time()
        if (line := _line_of(stack)) is not None:
            _times[line][0] += seconds
            _times[line][1] += min(cpu - before, seconds)

    sampler = get_stack_sampler()
    sampler.has_warned_about_timing_overhead = True  # its warning advises flags that `profile` doesn't have
    sampler.subscribe(note, desired_interval=_INTERVAL, use_async_context=False)


def collate_and_report(users_collate: Callable[[Any], Any], samples: Any) -> tuple[int, list[tuple[Any, ...]]]:
    """Its `collate_fn`. In place of the batch it sends its pid, and the times since the last one."""
    users_collate(samples)
    report = [(*line, *seconds) for line, seconds in list(_times.items())]
    _times.clear()
    return os.getpid(), report


@functools.lru_cache(maxsize=1 << 14)
def _frame(info: str) -> tuple[str, str, int]:
    identifier, attributes = parse_frame_info(info)
    function, file, _ = identifier.split("\0")
    return function, file, next((int(each[1:]) for each in attributes if each.startswith("l")), 0)


def _line_of(stack: list[str]) -> Line | None:
    """The innermost line of the user's own code, or else the dataset's outermost. None for the loader's own time."""
    frames = list(map(_frame, stack))
    loop = next((at for at, (_, file, _) in enumerate(frames) if file.startswith(_WORK_LOOP)), len(frames))
    ours = [at for at in range(loop, len(frames)) if frames[at][1].startswith(_PACKAGE)]
    theirs = frames[ours[-1] + 1 :] if ours else []
    in_python = [frame for frame in theirs if frame[2] and not frame[1].startswith("<built-in")]
    own = [frame for frame in in_python if is_users(frame[1])]
    is_dataset = bool(in_python) and in_python[0][0] in ("__getitem__", "__getitems__", "__iter__", "default_collate")
    is_importing = any(file.startswith("<frozen importlib") for _, file, _ in theirs)  # which happens only once
    if is_importing or not (own or is_dataset):
        return None
    frame = own[-1] if own else in_python[0]
    return Line(*frame, inside="" if theirs[-1] is frame else theirs[-1][0])
