"""Taking a stream back to a position that it had reached, and waiting while an outage prevents that.

| The replay                                     | Is taken for                                   |
|------------------------------------------------|------------------------------------------------|
| fails on an item that was good, in any form    | an outage                                      |
| ends before the position                       | an outage                                      |
| differs, and the failed file's folder is gone  | an outage                                      |
| differs, and from the next replay too          | a stream that doesn't repeat itself            |
| differs in the same way twice                  | an outage, if delivered items are gone from it |
"""

from __future__ import annotations

import contextlib
import math
import time
from enum import Enum, auto
from typing import Any, Callable

from ..._core.stream_history import MOST_RNGS, Checkpoint
from ..._faults.budget import length_of
from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..heartbeat import Heartbeat
from ..spec import LoaderSpec
from .cursor import Cursor, Finished, Slot
from .probe import Probe
from .progress import Progress
from .replay import Ending, Replay
from .trials import Trials
from .waiting import Waiting, missing_folder

_SECONDS_TO_SEARCH = 1.0
_CHANGES_IN_AN_OUTAGE = 3  # storage that is coming back can make a few replays differ from each other
_DIFFERS = "the stream gives the same items on each replay, but they are not those that it had delivered"


class Delivered(Enum):
    """Whether a stream that has changed still has the items that it had given."""

    PRESENT = auto()  # or it is a random sampler, which need not repeat any
    GONE = auto()
    UNKNOWN = auto()  # the stream is too long to search, and may be endless


class Rewinder:
    def __init__(
        self,
        spec: LoaderSpec,
        heartbeat: Heartbeat,
        cursor: Cursor,
        progress: Progress,
        waiting: Waiting,
        trials: Trials,
        new_replay: Callable[[float], Replay],
    ) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._progress = progress
        self._waiting = waiting
        self._trials = trials
        self._new_replay = new_replay
        self.mode = spec.options.stream_recovery
        self.last = new_replay(math.inf)  # the latest replay

    def try_once(self, spill: list[Slot]) -> Ending:
        """Restore a checkpoint, or else replay. `spill` collects the items read that may not have been delivered."""
        progress, cursor = self._progress, self._cursor
        history, target = progress.history, progress.position
        checkpoint = history.checkpoint_for(target) if self.mode == "auto" else None
        ending = Ending.NO_PATH
        if checkpoint is not None:
            ending = self._replay(checkpoint, spill)
            if checkpoint.state is None and ending is Ending.MISMATCH:
                return ending  # a random sampler whose data has changed
            if checkpoint.state is not None and ending is Ending.MISMATCH:
                ending = Ending.NO_PATH
        if ending is not Ending.REACHED and history.origin is not None:
            counts = cursor.counts()
            cursor.set_counts(progress.first_counts)
            ending = self._replay(Checkpoint(0, history.origin), spill)
            if ending in (Ending.MISMATCH, Ending.RAN_OUT) and self._from_the_epochs_state(spill):
                ending = Ending.REACHED
            if ending is not Ending.REACHED and progress.batch_start:  # this process may go on from where it was
                cursor.set_counts(counts)
        return ending

    def _replay(self, start: Checkpoint, spill: list[Slot]) -> Ending:
        progress = self._progress
        attributes = self._cursor.attributes()
        undelivered = {progress.history.position + at: slot.fingerprint() for at, slot in enumerate(progress.pulled)}
        self.last = self._new_replay(math.inf if self.mode == "replay" else self._spec.options.recovery_timeout)
        ending = self.last.run(start, progress.position, undelivered, progress.rngs_for_replay())
        if ending is Ending.REACHED:
            self._trials.note_replayed(self.last.matched)
            way = "restored and checked" if start.state is not None else "replayed"
            if progress.position:
                self._heartbeat.notify(
                    "stream", f"its stream was {way} to item {progress.position}, exactly.", quiet=True
                )
            return ending
        spill.extend(self.last.unmatched)
        if start.state is not None:
            attributes.put_back()
        return ending

    def _from_the_epochs_state(self, spill: list[Slot]) -> bool:
        """Replay from the epoch's start state, since a persistent worker's dataset may have changed since `iter()`.

        Only the fingerprints can confirm that this state is the right one.
        """
        progress, cursor = self._progress, self._cursor
        start = progress.history.start_state
        if start is None or (start.state is None and start.counts == progress.first_counts):
            return False
        last, counts, iterator = self.last, cursor.counts(), cursor.set_aside()
        cursor.set_counts(start.counts)
        if self._replay(Checkpoint(0, progress.history.origin, start.state), spill) is Ending.REACHED:
            progress.first_counts = start.counts
            return True
        self.last = last
        cursor.take_up(iterator)
        cursor.set_counts(counts)
        return False

    def past_errors(self, spill: list[Slot], ending: Ending | None = None) -> Ending:
        """Replay, waiting only while items that had loaded raise. `ending` is the result of a try already made."""
        while (ending := ending or self.try_once(spill)) is Ending.FAILED:
            assert self.last.failure is not None
            self._waiting.for_storage(self.last.failure)
            ending = None
        return ending

    def through_outages(
        self, cause: Failure, spill: list[Slot], ending: Ending | None = None, may_differ: bool = False
    ) -> Ending:
        """Replay, waiting out every form of outage. With `may_differ`, good items that differ are not an outage."""
        waiting, pauses, spilled = self._waiting, self._waiting.pauses, len(spill)
        seen: Any = None
        changes, delivered = 0, None
        while True:
            was_missing = missing_folder(cause)
            ending, replay = self.past_errors(spill, ending), self.last
            if ending is Ending.RAN_OUT and not self._cursor.is_spent:
                target = self._progress.position
                waiting.for_missing_items(cause, f"the stream ends at item {replay.reached}, and had reached {target}")
            elif ending is Ending.SPOILED and replay.difference is None:
                assert replay.failure is not None
                waiting.for_good_items(replay.failure)
            elif ending is not Ending.SPOILED and (ending is not Ending.MISMATCH or may_differ or self._may_differ()):
                return ending
            elif was_missing:
                while folder := missing_folder(cause):
                    waiting.for_missing_items(cause, f"the folder {folder} is missing")
            elif replay.difference != seen:
                is_doubtful = ending is Ending.SPOILED or waiting.pauses > pauses
                if changes >= (_CHANGES_IN_AN_OUTAGE if is_doubtful else 1):
                    return Ending.MISMATCH
                seen, changes = replay.difference, changes + 1
            else:
                del spill[spilled:]  # the stream repeats itself, so it is not a queue
                if ending is Ending.SPOILED:
                    assert replay.failure is not None
                    waiting.for_good_items(replay.failure)
                else:
                    delivered = delivered or self._look_for_delivered()
                    may_differ = not self._wait_for_delivered(cause, delivered)
            ending = None

    def _may_differ(self) -> bool:
        """Whether a mismatch is expected without an outage: the data may change, or the RNG record has gaps."""
        history = self._progress.history
        kept = list(history.rng_at.values())
        has_gaps = len(self._progress.trainers_draws) >= MOST_RNGS or (len(kept) >= MOST_RNGS and kept[0] != kept[-1])
        return history.is_random or has_gaps

    def _wait_for_delivered(self, cause: Failure, delivered: Delivered) -> bool:
        """Pause for the missing items. False if the stream is to be accepted as it now is."""
        if delivered is Delivered.GONE:
            self._waiting.for_missing_items(cause, _DIFFERS)
            return True
        if delivered is Delivered.UNKNOWN:
            if self._waiting.briefly(cause, _DIFFERS):
                return True
            self._progress.note(lacks_items=True)
        return False

    def _look_for_delivered(self) -> Delivered:
        cursor, history = self._cursor, self._progress.history
        wanted, counts = history.first_fingerprints(), cursor.counts()
        try:
            with generators.preserved(), contextlib.suppress(Finished):
                if history.origin is None or Probe(cursor, []).finds_random_sampler():
                    return Delivered.PRESENT
                cursor.set_counts(self._progress.first_counts)
                generators.restore(history.origin)
                cursor.reopen(from_the_start=True)
                deadline = time.monotonic() + _SECONDS_TO_SEARCH
                while time.monotonic() < deadline:
                    if (slot := cursor.pull(Phase.CONTROL)) is None:
                        return Delivered.GONE
                    if slot.fingerprint() in wanted:
                        wanted.remove(slot.fingerprint())
                        if not wanted:
                            return Delivered.PRESENT
            return Delivered.GONE if length_of(self._spec.dataset) else Delivered.UNKNOWN
        finally:
            cursor.set_counts(counts)

    def to_failed_item(self, failure: Failure, spill: list[Slot]) -> Ending:
        """Rewind to the item that failed, and wait while its folder is missing.

        A stream that lists its files can reach the position during an outage, and then leave out a whole folder.
        """
        while True:
            folder = missing_folder(failure)
            ending = self.through_outages(failure, spill)
            folder = folder or missing_folder(failure)
            if ending is not Ending.REACHED or folder is None:
                return ending
            if not self._next_item_fails():
                self._waiting.for_missing_items(failure, f"the folder {folder} is missing")
            elif not self._waiting.briefly(failure, f"the folder {folder} is missing"):  # the path may simply be wrong
                return self.through_outages(failure, spill)

    def _next_item_fails(self) -> bool:
        try:
            slot = self._cursor.pull(Phase.CONTROL)
        except Finished:
            return True
        return slot is not None and slot.failure is not None
