"""How far one worker's stream has got in an epoch, and recording that in its history, batch by batch."""

from __future__ import annotations

import time
from typing import Any, Sequence

from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..._platform.generator_states import RngState
from ..answers import StreamProgress
from ..heartbeat import Heartbeat
from ..spec import LoaderSpec
from ..stream_history import ITEMS_TO_CHECK, MOST_RNGS, RAISED, Checkpoint, Step, StreamHistory
from .cursor import Cursor, Slot
from .guard import Guard

_FINGERPRINT_ALL_BEFORE = 64  # enough to detect a queue; later, each batch's first and last items are enough
_SECONDS_BETWEEN_RNGS, _BATCHES_BETWEEN_RNGS = 0.05, MOST_RNGS // 4  # whichever comes first
_SHARE = 0.02  # of the time, which `state_dict` may take
_NEGLIGIBLE = 0.0002  # seconds


class Progress:
    def __init__(
        self, spec: LoaderSpec, heartbeat: Heartbeat, cursor: Cursor, guard: Guard, history: StreamHistory, size: int
    ) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._guard = guard
        self.history = history
        self.size = size  # of a batch
        self.pulled: list[Slot] = []  # pulled, and not yet delivered
        self.trainers_draws: dict[int, RngState] = {}  # RNG states by position, where a trainer in this process drew
        # What the trainer has yet to be told:
        self._facts: dict[str, Any] = {}
        self.new_rngs: dict[int, RngState] = {}  # for the history's `rng_at`
        self.inexact: list[tuple[Failure, str]] = []  # the cause of each recovery that was not exact, and what it did
        self.failed_draws: list[tuple[int, Failure]] = []  # each with the position that it was drawn for

        self._pace, self._checkpointed = CheckpointPace(), (-ITEMS_TO_CHECK, 0.0)
        options = spec.options
        self._may_seek = options.stream_recovery in ("auto", "replay") or spec.resumable
        self._may_restore = options.stream_recovery == "auto" or spec.resumable
        self._is_checked = options.checks is not None and spec.workers > 1

    @property
    def position(self) -> int:
        return self.history.position + len(self.pulled)

    def note(self, **facts: Any) -> None:
        vars(self.history).update(facts)
        self._facts.update(facts)

    def note_inexact(self, cause: Failure, what_was_done: str) -> None:
        self.history.forget_path()
        self.new_rngs.clear()
        self._checkpointed, self._pace.next_at = (-ITEMS_TO_CHECK, 0.0), 0.0
        self.note(restarts=self.history.restarts + 1, is_random=False, redraws={})
        self.inexact.append((cause, what_was_done))

    def keep_rng(self) -> None:
        """Keep the current RNG state. An item that failed may load in a replay, and draw other numbers."""
        if self.pulled and self.pulled[-1].failure is not None:
            self.new_rngs.pop(self.position - 1, None)  # a run of failures needs only its last
        self.new_rngs[self.position] = generators.capture()

    def fingerprints(self, slots: list[Slot]) -> list[tuple[int, int]]:
        first, last = self.history.position, len(slots) - 1
        is_early = first < _FINGERPRINT_ALL_BEFORE
        if (not self._may_seek or self._cursor.adapter is not None) and not (self._is_checked and is_early):
            return []
        every = is_early or self._cursor.is_stateful
        return [
            (first + at, slot.fingerprint())
            for at, slot in enumerate(slots)
            if every or at in (0, last) or slot.failure is not None or slot.digest == RAISED
        ]

    def advance(
        self, size: int, fingerprints: list[tuple[int, int]], stand_ins: Sequence[int], seconds: float
    ) -> StreamProgress:
        """Move the history past so many slots. Returns what changed, for the trainer's copy."""
        history, guard = self.history, self._guard
        del self.pulled[:size]
        position = history.position + size
        if len(self.pulled) != history.ahead:
            self.note(ahead=len(self.pulled))
        if guard.open_keys != history.open_keys:
            self.note(open_keys=dict(guard.open_keys))
        if not history.never_ends and self._cursor.never_ends:
            self.note(never_ends=True)
        # Later ones stay, since their items may be pulled again.
        rngs = {at: self.new_rngs.pop(at) for at in list(self.new_rngs) if at <= position} if self.new_rngs else {}
        checkpoint = self._checkpoint(position) if size and self._may_restore else None
        seconds += history.seconds
        step = Step(position, fingerprints, checkpoint, self._facts, guard.new_bad_keys, rngs, seconds, guard.taken)
        history.advance(step)
        has_a_quicker_way = self._cursor.is_stateful or history.has_taken_keys or history.never_ends
        replay_seconds = 0.0 if has_a_quicker_way or not self._may_seek else seconds
        reports = (guard.reports, guard.new_controls, self.inexact, self.failed_draws, guard.keys_met, replay_seconds)
        guard.new_bad_keys, guard.taken, guard.reports, guard.new_controls, guard.keys_met = [], [], [], [], 0
        self._facts, self.inexact, self.failed_draws = {}, [], []
        return StreamProgress(tuple(step), size, stand_ins, *reports)

    def _checkpoint(self, position: int) -> Checkpoint | None:
        cursor, (last, last_at) = self._cursor, self._checkpointed
        if not cursor.is_stateful and (not self.history.never_ends or self.history.is_random):
            return None
        began = time.monotonic()
        if cursor.adapter is None:
            is_due = began >= self._pace.next_at and (
                cursor.is_stateful
                or began - last_at > _SECONDS_BETWEEN_RNGS
                or position - last >= _BATCHES_BETWEEN_RNGS * self.size
            )
            if self.pulled or position - last < ITEMS_TO_CHECK or not is_due:
                return None
        self._checkpointed = position, began
        if not cursor.is_stateful:
            return Checkpoint(position, generators.capture())
        self._heartbeat.beat(Phase.BATCH)
        state = cursor.state()
        self._pace.note(began, time.monotonic() - began)
        return None if state is None else Checkpoint(position, None if cursor.adapter else generators.capture(), state)


class CheckpointPace:
    """How often a stream's `state_dict` may be called, given what the calls have cost."""

    def __init__(self) -> None:
        self.next_at = 0.0
        self._longest = 0.0

    def note(self, began: float, seconds: float) -> None:
        """No call counts for more than the longest before it, since the process may have been paused during it."""
        cost = min(seconds, self._longest)
        self._longest = max(seconds, self._longest)
        self.next_at = began + cost / _SHARE if cost > _NEGLIGIBLE else 0.0
