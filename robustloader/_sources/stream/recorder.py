"""Recording the history from which a stream can be resumed: fingerprints, checkpoints and positions."""

from __future__ import annotations

import time
from typing import Sequence

from ..._core.answers import Answer, EndOfStream, StreamProgress
from ..._core.checkpoint_pace import CheckpointPace
from ..._core.stream_history import ITEMS_TO_CHECK, RAISED, Checkpoint, Step
from ..._faults.records import Phase
from ..._platform import generators
from ..counters import epochs_among
from ..heartbeat import Heartbeat
from ..spec import LoaderSpec
from .cursor import Cursor, Slot
from .guard import Guard
from .resumption import Resumption

_FINGERPRINT_ALL_BEFORE = 64  # enough to detect a queue; later, each batch's first and last items are enough


class Recorder:
    """Records one epoch."""

    def __init__(
        self, spec: LoaderSpec, heartbeat: Heartbeat, cursor: Cursor, stream: Resumption, guard: Guard
    ) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._stream = stream
        self._guard = guard
        self._pace, self._checkpoint_after = CheckpointPace(), 0

    def fingerprints(self, slots: list[Slot]) -> list[tuple[int, int]]:
        first, last = self._stream.history.position, len(slots) - 1
        options = self._spec.options
        is_checked = options.checks is not None and self._spec.workers > 1 and first < _FINGERPRINT_ALL_BEFORE
        if options.stream_recovery in ("restart", "raise") and not self._spec.resumable and not is_checked:
            return []
        every = first < _FINGERPRINT_ALL_BEFORE or self._cursor.is_stateful
        return [
            (first + at, slot.fingerprint())
            for at, slot in enumerate(slots)
            if every or at in (0, last) or slot.failure is not None or slot.digest == RAISED
        ]

    def advance(
        self,
        answer: Answer,
        slots: list[Slot],
        fingerprints: list[tuple[int, int]],
        stand_ins: Sequence[int],
        at_end: bool,
    ) -> StreamProgress:
        """Advance the history past these slots. Returns what changed, for the trainer's copy."""
        stream, guard = self._stream, self._guard
        del stream.pulled[: len(slots)]
        position = stream.history.position + len(slots)
        if len(stream.pulled) != stream.history.ahead:
            stream.note(ahead=len(stream.pulled))
        # A dataset counts its epochs either at the start or at the end.
        if stream.history.position == 0 or isinstance(answer, EndOfStream):
            stream.note(later_counts=epochs_among(self._cursor.counts()))
        rngs = stream.take_rngs(position) if stream.new_rngs else {}
        checkpoint = None if at_end else self._checkpoint(position)
        step = Step(position, fingerprints, checkpoint, stream.facts, guard.new_bad_keys, rngs)
        stream.history.advance(step)
        stream.facts, guard.new_bad_keys = {}, []
        reports = (guard.reports, guard.new_controls, stream.restarts, stream.redraws.failed, guard.keys_met)
        progress = StreamProgress(tuple(step), len(slots), stand_ins, *reports)
        guard.reports, guard.new_controls, stream.restarts, stream.redraws.failed = [], [], [], []
        guard.keys_met = 0
        return progress

    def _checkpoint(self, position: int) -> Checkpoint | None:
        stream = self._stream
        if stream.pulled or position < self._checkpoint_after:
            return None
        if self._spec.options.stream_recovery != "auto" and not self._spec.resumable:
            return None
        if stream.history.is_random:
            self._checkpoint_after = position + ITEMS_TO_CHECK
            return Checkpoint(position, generators.capture())
        if not self._cursor.is_stateful or (began := time.monotonic()) < self._pace.next_at:
            return None
        self._heartbeat.beat(Phase.BATCH)
        state = self._cursor.state()
        self._pace.note(began, time.monotonic() - began)
        self._checkpoint_after = position + ITEMS_TO_CHECK
        return None if state is None else Checkpoint(position, generators.capture(), state)
