"""Whether the training thread is stuck in a collective that a rank which is leaving will never join."""

from __future__ import annotations

import linecache
import sys
import threading
import traceback
from types import FrameType

from .._platform import torch_internals
from .shared_notices import Post

_WAITING_MODULES = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "torch._ops")


class StuckClock:
    def __init__(self) -> None:
        self._sight: object = None
        self._since = 0.0
        self.stack = ""

    def look(self, thread: threading.Thread, batches: int, leaver: Post, now: float) -> float:
        """For how many seconds it has been, at one line of Python."""
        frame = sys._current_frames().get(thread.ident or 0)
        sight = frame and _waits_for(leaver, frame) and (id(frame), frame.f_code, frame.f_lineno, batches)
        if not sight or sight != self._sight:
            self._since = now
            self.stack = "".join(traceback.format_stack(frame, limit=8)) if frame else ""
        self._sight = sight
        return now - self._since


def _waits_for(leaver: Post, frame: FrameType) -> bool:
    """The counts say that a collective was started, though it may have raised since. They leave out `recv`."""
    own = torch_internals.collectives_started(with_rank=leaver.rank)
    if any(own.get(group, 0) > number for group, number in leaver.collectives.items()):
        return torch_internals.has_gpu_groups() or _may_wait_in(frame)  # any later line may wait for a GPU
    return leaver.rank in torch_internals.ranks_awaited_in(frame)


def _may_wait_in(frame: FrameType) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return frame.f_globals.get("__name__", "").startswith(_WAITING_MODULES) or ".wait()" in line
