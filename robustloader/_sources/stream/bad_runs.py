"""Checking whether a run of bad items in a stream is an outage, before the items are blamed.

An iterator that goes on after bad items would use up its data in an outage. So if a batch ends with a bad item,
the fetcher reads ahead to a good one, and a long run is checked against items that were good before.
"""

from __future__ import annotations

import time
from typing import Callable

from ..._core.answers import Answer, Batch, BatchError, faults_of
from ..._core.stream_history import RAISED, Checkpoint
from ..._faults.records import Failure
from .. import failures
from ..heartbeat import Heartbeat
from ..spec import LoaderSpec
from .cursor import Cursor, Slot
from .rereading import Rereader
from .resumption import Resumption
from .trials import Trials
from .waiting import may_be_storage

_SUSPICIOUS_RUN = 8
_SUSPICIOUS_AT_THE_END = 2
_LONGEST_UNCHECKED_RUN = 256  # the items of a run are all held in memory
_SLOW_CHECK = 1.0  # seconds


class BadRuns:
    def __init__(
        self, spec: LoaderSpec, heartbeat: Heartbeat, cursor: Cursor, stream: Resumption, trials: Trials
    ) -> None:
        self._cursor = cursor
        self._stream = stream
        self._trials = trials
        self.rereader = Rereader(heartbeat, cursor, stream)
        self._may_wait = not spec.options.rules.raises and spec.options.stream_recovery != "raise"
        self._may_go_back = spec.options.stream_recovery in ("auto", "replay")
        self._suspicious = _SUSPICIOUS_RUN
        self._tried_again_at = -1
        self.length = 0  # of the unchecked run of bad items at the end of `pulled`
        self.is_checked = False  # the current run has been found not to be an outage
        self.in_bad_batches = False  # the same, for a run that fails only in `validate` or `collate_fn`

    def follow(self, at_end: bool, batch_start: Checkpoint) -> bool:
        """Call after an error, a None, or the end of the data. True if the stream now has a new iterator."""
        stream = self._stream
        if not self._may_go_back or self.is_checked or not (self._cursor.has_yielded or stream.waiting.has_loaded):
            return False
        self.length += not at_end
        if self.length < (_SUSPICIOUS_AT_THE_END if at_end else self._suspicious):
            self.length *= not at_end
            return False
        length, self.length = self.length, 0
        failure, restarts = stream.pulled[-length].failure, stream.history.restarts
        if failure is None:  # a recovery has put other items behind the run
            return False
        went_back, waited = self._pull_again(stream.position - length, failure, batch_start)
        self.is_checked = not waited
        return went_back or stream.history.restarts > restarts

    def _pull_again(self, start: int, failure: Failure, batch_start: Checkpoint) -> tuple[bool, bool]:
        """Whether the stream went back, and whether it had to wait for that."""
        stream = self._stream
        began, pauses = time.monotonic(), stream.waiting.pauses
        went_back = self.rereader.pull_again(start, failure, batch_start)
        waited = went_back and stream.waiting.pauses > pauses
        if not waited and time.monotonic() - began > _SLOW_CHECK:  # or many short runs would cost a replay each
            self._suspicious = min(2 * self._suspicious, _LONGEST_UNCHECKED_RUN)
        return went_back, waited

    def wait_for_steps(self, slots: list[Slot], answer: Answer) -> Failure | None:
        """Wait while `validate` or `collate_fn` fails on known good items. Returns the reason for a retry, if any."""
        faults = [failure for at, failure in faults_of(answer).bad.items() if slots[at].failure is None]
        if isinstance(answer, BatchError):
            faults.append(failures.from_error("collate", answer.error.open()))
        if not faults or not self._may_wait:
            return None
        waiting, trials, position = self._stream.waiting, self._trials, self._stream.history.position
        whole_batch, pauses = not isinstance(answer, Batch), waiting.pauses
        while (outage := trials.outage_behind(faults, whole_batch)) is not None:
            waiting.for_good_items(outage)
        if waiting.pauses > pauses:
            return faults[-1]
        if not any(map(may_be_storage, faults)):
            return None
        if whole_batch and waiting.has_loaded and not trials.has_good_item:
            return faults[-1] if waiting.briefly(faults[-1], "this worker's first batch fails") else None
        if not whole_batch and self._trials.has_own_collate:  # the `collate_fn` may have changed the other items
            return None
        is_first_try, self._tried_again_at = self._tried_again_at != position, position
        return faults[-1] if is_first_try else None  # an outage may have ended just before the check

    def run_from_batch(self, slots: list[Slot], answer: Answer, pull_one_more: Callable[[], bool]) -> Failure | None:
        """The failure of a long run that includes the batch's end, and shows only in `validate` or `collate_fn`."""
        pulled, last = self._stream.pulled, len(slots) - 1
        if not self._may_go_back or slots[last].failure is not None:
            return None
        failure = (
            faults_of(answer).bad.get(last)
            if not isinstance(answer, BatchError)
            else self._trials.problem_with(slots[last].item)
        )
        if failure is None:
            self.in_bad_batches = False
        if (
            failure is None
            or self.in_bad_batches
            or not (self._trials.has_good_item or self._stream.waiting.has_loaded)
        ):
            return None
        first = last
        while first > 0 and (
            first - 1 in faults_of(answer).bad if not isinstance(answer, BatchError) else self._is_bad(slots[first - 1])
        ):
            first -= 1
        for at in range(last + 1, first + self._suspicious):
            if at >= len(pulled) and not pull_one_more():
                return failure if at - first >= _SUSPICIOUS_AT_THE_END else None
            if not self._is_bad(pulled[at]):
                return None
            pulled[at].digest = RAISED
        return failure

    def _is_bad(self, slot: Slot) -> bool:
        return slot.failure is not None or self._trials.problem_with(slot.item) is not None

    def pull_batch_again(self, failure: Failure, batch_start: Checkpoint) -> bool:
        """Read the batch again from its start, since a `collate_fn` may have changed its good items."""
        if not self._may_go_back:
            return False
        went_back, waited = self._pull_again(self._stream.history.position, failure, batch_start)
        self.in_bad_batches = not waited
        return went_back
