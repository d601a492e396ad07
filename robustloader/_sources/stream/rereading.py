"""Investigating bad items with extra iterators, while the stream's own iterator can still go on.

The stream's own iterator is set aside, and is taken up again if the stream turns out not to repeat itself.
"""

from __future__ import annotations

from ..._core.stream_history import RAISED, Checkpoint
from ..._faults.records import Failure
from ..._platform import generators
from ..._text import count
from ..heartbeat import Heartbeat
from .cursor import Cursor, SetAside, Slot
from .probe import first_good_item
from .replay import Ending
from .resumption import Resumption

_READINGS_OF_THE_START = 3  # an outage that ends midway spoils one reading
_SHORT_REPLAY = 1024  # items


class Rereader:
    def __init__(self, heartbeat: Heartbeat, cursor: Cursor, stream: Resumption) -> None:
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._stream = stream
        self._can_replay = True  # as far as is known
        self._may_probe_until = _SHORT_REPLAY
        self._failed_files: dict[str, int] = {}  # with the position of each one's latest failure

    def pull_again(self, start: int, failure: Failure, batch_start: Checkpoint) -> bool:
        """The items from `start` on may have failed because of an outage. Wait it out, and go back for them.

        False if the stream can't go back. It then goes on where it was, since its iterator still can.
        """
        stream = self._stream
        is_error = failure.reason == "error"
        if not is_error and not self._can_replay:
            return False
        stream.prepare(batch_start)
        before = (list(stream.pulled), stream.new_rngs, stream.redraws.failed)
        iterator = self._cursor.set_aside()
        reached, pauses = stream.position, stream.waiting.pauses
        stream.drop_from(start)
        stream.redraws.forget_from(start + 1)
        spill: list[Slot] = []
        if not stream.history.first_fingerprints() and all(slot.failure is not None for slot in stream.pulled):
            ending = self._back_to_bad_start(failure, spill)
        elif is_error:
            if stream.history.fingerprint_at(0) != RAISED:  # or the probe might not get past the bad start
                stream.probe_through_outages(failure, spill)
            ending = stream.rewinder.to_failed_item(failure, spill)
        else:
            ending = stream.rewinder.through_outages(failure, spill, may_differ=True)
        if ending is Ending.REACHED:
            stream.retried = (start, reached, failure)
            return True
        if is_error and stream.waiting.pauses > pauses:
            stream.give_up_position(failure, spill, ending)
            return True
        stream.pulled[:], stream.new_rngs, stream.redraws.failed = before
        self._go_on_with(iterator, failure, spill, ending)
        return False

    def _go_on_with(self, iterator: SetAside, failure: Failure, spill: list[Slot], ending: Ending) -> None:
        """Return to the iterator that was set aside, after a check that didn't get back to the position."""
        stream = self._stream
        is_same = self._cursor.is_spent
        if not self._cursor.take_up(iterator):
            stream.give_up_position(failure, spill, ending)
            return
        generators.restore(stream.rng_at_failure)
        self._can_replay = False
        if is_same:
            stream.pulled.extend(spill)
        elif spill and ending is Ending.MISMATCH and not stream.history.is_random:  # the items may be from a queue
            stream.pulled.extend(spill)
            text = f"Finding that out took {count(len(spill), 'item')}, which may come twice in this epoch."
            self._heartbeat.notify("stream", f"Its stream doesn't repeat itself. {text}", failure)

    def is_to_be_redrawn(self, failure: Failure, batch_start: Checkpoint) -> bool:
        """Whether the last pulled item, an error from an iterator that can go on, is a random sampler's failed draw.

        Finding that out takes extra iterators, and then a replay. So it is done only on a sign of a random
        sampler (one file failing at two separate positions), and only while a replay is short.
        """
        stream = self._stream
        if stream.rewinder.mode != "auto" or stream.history.is_random:
            return stream.rewinder.mode == "auto"
        file = failure.likely_file
        if file is None or not self._can_replay or stream.position > self._may_probe_until:
            return False
        if stream.position - self._failed_files.get(file, stream.position) < 2:
            self._failed_files[file] = stream.position
            return False
        self._may_probe_until = -1
        stream.prepare(batch_start)
        iterator = self._cursor.set_aside()
        spill: list[Slot] = []
        if (ending := stream.rewinder.try_once(spill)) is Ending.REACHED:
            if stream.redraws.recognise([]):
                generators.restore(stream.rng_at_failure)
                return True
            ending = stream.rewinder.through_outages(failure, spill, may_differ=True)
        if ending is not Ending.REACHED:
            self._go_on_with(iterator, failure, spill, ending)
        return False

    def _back_to_bad_start(self, failure: Failure, spill: list[Slot]) -> Ending:
        """No item of this epoch was good, so a replay has nothing to check. See whether any can be had at all."""
        stream = self._stream
        readings: list[tuple[int, int]] = []
        effort = 1  # grows, since a bad start may just be slow to read
        while len(readings) < _READINGS_OF_THE_START:
            if (ending := stream.rewinder.try_once(spill)) is Ending.NO_PATH:
                return ending
            found = first_good_item(self._cursor, spill, stream.rewinder.last.problem_with, effort)
            if found is not None and found in readings:
                return stream.rewinder.to_failed_item(failure, [])
            if found is not None:
                readings.append(found)
                continue
            effort += 1
            if failure.reason == "error" or self._cursor.has_passed:
                stream.waiting.for_storage(failure)
            # This worker's share of the data may really be bad.
            elif not stream.waiting.briefly(failure, "no item of its stream is good"):
                return stream.rewinder.through_outages(failure, spill, may_differ=True)
        return Ending.MISMATCH
