"""A stream's waits for its storage. The worker is not replaced, since it may hold the only copy of some data."""

from __future__ import annotations

import os
import time

from ..._core.answers import NeverYielded, NotReady, OutageTimedOut
from ..._core.hangs import FIRST_ITEM_WAIT
from ..._faults.backoff import Backoff
from ..._faults.records import Failure
from ..._text import duration
from ..heartbeat import Heartbeat
from .cursor import Cursor
from .halt import Halt, broken

BRIEF_WAIT = 5.0  # seconds, for a failure that may be an outage or may be permanent


def may_be_storage(failure: Failure) -> bool:
    return isinstance(failure.error.open(), OSError)


def missing_folder(failure: Failure, or_empty: bool = False) -> str | None:
    """The folder of the file that failed, if it is missing too. A single file may have been deleted on purpose."""
    folder = os.path.dirname(failure.likely_file or "")
    if not folder or "://" in folder or not may_be_storage(failure):
        return None
    try:
        with os.scandir(folder) as entries:
            return folder if or_empty and next(entries, None) is None else None
    except PermissionError:  # its files may be readable all the same
        return None
    except (OSError, ValueError):
        return folder


class Waiting:
    """Each wait method pauses once, and then its caller tries again."""

    def __init__(self, heartbeat: Heartbeat, cursor: Cursor, limit: float) -> None:
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._limit = limit
        self._backoff = Backoff(limit)
        self._first_item_backoff = Backoff(min(FIRST_ITEM_WAIT, limit))
        self._brief_backoff = Backoff(min(BRIEF_WAIT, limit))
        self._brief_wait_failed = False
        self.pauses = 0
        self.is_replacement = False
        self.has_loaded = False  # the loader has had an item, from any worker

    @property
    def in_outage(self) -> bool:
        return self._backoff.tries > 0

    def note_progress(self) -> None:
        if self._backoff.tries:
            waited = time.monotonic() - (self._backoff.since or 0)
            self._heartbeat.notify("recovered", f"loading again after {duration(waited)}.")
            self._backoff.reset()
        if self._brief_backoff.tries and not self._brief_wait_failed:
            self._brief_backoff.reset()

    def for_storage(self, failure: Failure) -> None:
        """Pause because the stream gives no item at all."""
        if self.is_replacement and not self._cursor.has_yielded and failure.reason != "none":
            self.for_first_item(failure)
        elif not self._cursor.has_yielded and not self.has_loaded and not self.is_replacement:
            raise Halt(NeverYielded(failure))
        else:
            self.for_good_items(failure)

    def for_good_items(self, failure: Failure) -> None:
        """Pause because items that were good before fail."""
        self.pauses += 1
        if not self._heartbeat.wait_out(failure, self._backoff):
            raise Halt(OutageTimedOut(failure))

    def for_first_item(self, failure: Failure) -> None:
        """Pause before answering `NotReady`, so that a short outage doesn't change the order of the batches."""
        text = "The new worker can't read its first item, and is trying again."
        if not may_be_storage(failure) or not self._pause(self._first_item_backoff, text, failure):
            raise Halt(NotReady(failure))

    def for_missing_items(self, cause: Failure, evidence: str) -> None:
        """Pause because the stream has fewer items than before, though it raises nothing."""
        text = f"Now {evidence}. Waiting for its storage for up to {duration(self._limit)} (recovery_timeout)."
        if not self._pause(self._backoff, text, cause):
            raise broken(
                f"{cause.summary.rstrip('.')}. Since then {evidence}, and that has lasted {duration(self._limit)} "
                "(recovery_timeout): part of its data is missing. If the data is meant to change, pass "
                'stream_recovery="restart".',
                cause,
            )

    def briefly(self, failure: Failure, evidence: str) -> bool:
        """Pause, for a few seconds in all. False once they are up, and for the rest of the epoch after that."""
        text = f"Now {evidence}. Trying again for a few seconds, in case that is an outage."
        self._brief_wait_failed = not self._pause(self._brief_backoff, text, failure)
        return not self._brief_wait_failed

    def _pause(self, backoff: Backoff, text: str, failure: Failure) -> bool:
        wait = backoff.next_wait(time.monotonic())
        if wait is None:
            return False
        if backoff.tries == 1:
            self._heartbeat.notify("outage", text, failure)
        self.pauses += 1
        self._heartbeat.pause(wait)
        return True
