"""Whether the training thread is stuck: at one line of Python, with no new batch, and writing nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback

_BACKGROUND_CHATTER = 32 << 10  # bytes written between two checks; the store's own server writes a few


class StuckClock:
    def __init__(self) -> None:
        self._sight: object = None
        self._written = 0
        self._since = 0.0
        self.stack = ""

    def look(self, thread: threading.Thread, batches: int, now: float) -> float:
        """How many seconds the thread has been stuck."""
        frame = sys._current_frames().get(thread.ident or 0)
        task = f"/proc/self/task/{thread.native_id}"
        sight = frame and (id(frame), frame.f_code, frame.f_lineno, batches, _written(task))
        written = _written("/proc/self")
        is_saving = frame is not None and any(
            each.f_globals.get("__name__") == "torch.serialization" for each, _ in traceback.walk_stack(frame)
        )
        if (
            not sight
            or sight != self._sight
            or written - self._written > _BACKGROUND_CHATTER
            or is_saving
            or _waits_for_disk(task)
        ):
            self._since = now
            self.stack = "".join(traceback.format_stack(frame, limit=8)) if frame else ""
        self._sight, self._written = sight, written
        return now - self._since


def _written(folder: str) -> int:
    with contextlib.suppress(OSError, IndexError), open(f"{folder}/io") as file:
        return int(file.read().split("wchar:")[1].split()[0])
    return 0


def _waits_for_disk(task: str) -> bool:
    with contextlib.suppress(OSError, IndexError), open(f"{task}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] == "D"
    return False
