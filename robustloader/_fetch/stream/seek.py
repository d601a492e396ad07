"""Taking a stream to its position again, after a death, an error or a resume. None is taken for the end of the data.

Under `stream_recovery="auto"` a seek takes the first row that applies:

|   | The stream                                        | What is done                     | Result                  |
|---|---------------------------------------------------|----------------------------------|-------------------------|
| 1 | Has a state that reproduces the delivered items,  | Restore                          | Exact                   |
|   | or never ends, and its RNG state alone does       |                                  |                         |
| 2 | Repeats itself from its seeds                     | Replay, however long. Not if it  | Exact                   |
|   |                                                   | would be too long and 3 applies. |                         |
| 3 | Has a state, or reads through `guarded`           | Go on from the latest state, or  | Loses what its buffers  |
|   |                                                   | past the keys that were taken    | held; repeats nothing   |
| 4 | Never ends                                        | Go on with a new iterator        | No epoch to spoil       |
| 5 | Anything else                                     | Raise `StreamBroken`             | Loud                    |

The history's fingerprints show whether items are reproduced. The stream may be a queue, so a second iterator is opened
only once the first has shown that it isn't, and row 4 delivers what the first one took. An adapter goes straight to
row 3, and `stream_recovery="restart"` to row 4.

A seek in which a delivered item fails, or the stream ends early, raises `SeekFailed`. Its caller waits and tries again.
"""

from __future__ import annotations

import time
from typing import Iterator, Sequence

from ..._faults.errors import LoaderError, StreamBroken, StreamDied
from ..._faults.hangs import FIRST_REPORT
from ..._faults.pickled_error import PickledError
from ..._faults.records import DEADLY_REASONS, LEAKY_REPLAY, RECYCLED, Failure, Phase
from ..._platform import generators
from ..._platform.generator_states import RngState
from ..._text import duration
from .. import failures
from ..fingerprint import fingerprint_of_keys
from ..heartbeat import USE_GUARDED, Heartbeat, Signal, broken
from ..spec import LoaderSpec
from ..stream_history import ITEMS_TO_CHECK, RAISED, Checkpoint, EpochState
from .assembly import StreamAssembler
from .cursor import Cursor, Finished, Slot
from .guard import Guard
from .progress import Progress

_RESUMED = "the loader was resumed from a saved state"
RESUMED = Failure("error", _RESUMED, "", "resumed", PickledError(LoaderError(_RESUMED)))

_FIRST_ITEMS = 7  # that show a stream to be no queue. It is odd, so that a cycle rarely comes round again just there.
_ITEMS_TO_WATCH = 64  # after row 3, besides two batches
_REMEDIES = (
    "Seed it from random, numpy.random or torch; or give it state_dict and load_state_dict; or read its files through "
    'robustloader.guarded; or, if it has no end or repeats do no harm, pass stream_recovery="restart".'
)
_COVER_ALL = "All its items must come through robustloader.guarded, or be covered by its state_dict."


class SeekFailed(Signal):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Seeker:
    """For one worker's stream in one epoch."""

    def __init__(
        self,
        spec: LoaderSpec,
        heartbeat: Heartbeat,
        cursor: Cursor,
        guard: Guard,
        progress: Progress,
        batches: StreamAssembler,
    ) -> None:
        self._options = spec.options
        self._heartbeat = heartbeat
        self._cursor = cursor
        self._guard = guard
        self._progress = progress
        self._history = progress.history
        self._batches = batches
        self.could_skip_replay = False
        self.start: EpochState | None = None  # the dataset as the epoch began

        self._delivered: dict[int, int] = {}  # after row 3: the positions of earlier items, by their fingerprints
        self._to_watch = self._matches = 0

        # For one seek:
        self._cause = RESUMED
        self._state_fails = False  # it raises, or goes back to delivered items
        self._undelivered: Sequence[int] = ()
        self._rng_at: dict[int, RngState] = {}
        self._read: list[Slot] = []  # by the latest check, since its last match or beyond the delivered items

    @property
    def never_ends(self) -> bool:
        return self._history.never_ends or self._cursor.never_ends or self._options.stream_recovery == "restart"

    @property
    def draws_on(self) -> bool:
        """Whether a new iterator is known to be all that a recovery takes."""
        history = self._history
        has_restarted = self.never_ends and history.restarts and not self._can_go_on
        return bool(history.is_random or has_restarted or self._options.stream_recovery == "restart")

    @property
    def _can_go_on(self) -> bool:
        history = self._history
        if not history.position and not self.never_ends:  # nothing has been delivered that could come twice
            return self._cursor.is_stateful or self._guard.keys_met > 0
        return history.has_taken_keys if history.latest_state is None else not self._state_fails

    @property
    def _target(self) -> int:
        return self._history.position + max(len(self._undelivered), self._history.ahead)

    def seek(self, cause: Failure, rng: RngState, undelivered: Sequence[int] = ()) -> bool:
        """Returns whether it was exact. Raises SeekFailed, and Halt for row 5.

        `rng` is the generators as the last batch left them, and `undelivered` the fingerprints of the items since.
        """
        history, progress = self._history, self._progress
        mode = self._options.stream_recovery if cause is not RESUMED or self._is("replay") else "auto"
        self._cause, self._undelivered, self._read, self._state_fails = cause, undelivered, [], False
        self._rng_at = {**history.rng_at, **progress.new_rngs, **progress.trainers_draws}
        self._rng_at[history.position + history.ahead] = rng
        if self._rng_at.get(0) == history.origin:  # from before `__iter__`, whose draws must stand
            del self._rng_at[0]
        try:
            if history.is_random:
                generators.restore(rng)
                self.open_sampler()
                self._note_counter()
                return True
            if mode == "restart":
                return self._restart(rng, keeps_iterator=False)
            if self._cursor.adapter is not None and (history.latest_state is not None or not history.position):
                return self._go_on(rng, keeps_iterator=False)
            if mode == "auto" and self._restore():
                return self._note_exact("restored and checked")
            is_too_long = history.seconds > self._options.recovery_timeout or cause.kind == LEAKY_REPLAY
            is_too_long &= self._can_go_on or self._is("restart")
            has_opened = not history.restarts and not (is_too_long and mode == "auto")
            if has_opened and (way := self._replay()):
                self.could_skip_replay = cause.kind == RECYCLED and mode == "auto" and self._can_go_on
                return self._note_exact(way)
            if mode == "auto" and self._can_go_on:
                return self._go_on(rng, keeps_iterator=has_opened)
            if mode == "auto" and self.never_ends:
                return self._restart(rng, keeps_iterator=has_opened)
        except Finished as finished:
            raise SeekFailed(finished.failure) from None
        raise self._broken("does not repeat itself, so going on would repeat or lose items.", _REMEDIES)

    def _is(self, mode: str) -> bool:
        return self._options.stream_recovery == mode

    def _broken(self, what: str, advice: str) -> BaseException:
        cause = self._cause
        kind = StreamDied if cause.reason in DEADLY_REASONS else StreamBroken
        return broken(f"{cause.summary.rstrip('.')}. The stream {what} {advice}", cause, kind)

    def _note_exact(self, way: str) -> bool:
        self._progress.pulled[:] = self._read
        if self._target and not self._note_counter():
            self._heartbeat.notify("stream", f"its stream was {way} to item {self._target}, exactly.", quiet=True)
        return True

    def _note_counter(self) -> bool:
        """A sampler's new iterator has lost its counter, which may make a difference later, as in a curriculum."""
        history = self._history
        if history.is_random and history.counter:
            what = f"Its stream goes on with a new iterator, in which the variable `{history.counter}` starts again."
            self._progress.inexact.append((self._cause, what))
        return history.is_random and bool(history.counter)

    # Row 1

    def _restore(self) -> bool:
        checkpoint = self._history.checkpoint_for(self._target)
        if checkpoint is None or checkpoint.state is None:
            return False
        try:
            self._open_at(checkpoint)
            if self._follow(checkpoint.position, self._target):
                return True
            # Going on from a state that lags, or that only names a shard, would repeat items.
            earlier = {digest for at, digest in self._history.outer_fingerprints() if at < checkpoint.position}
            is_coarse = len({each.state for each in self._history.checkpoints}) < len(self._history.checkpoints)
            self._state_fails = is_coarse or any(slot.fingerprint() in earlier for slot in self._read)
            return False
        except (SeekFailed, Finished) as failed:
            if failed.failure.is_unreachable:
                raise
            self._state_fails = isinstance(failed, Finished)  # or the storage does, which a replay will show
            return False

    def _is_a_sampler(self) -> bool:
        """Whether the RNG state alone gives the latest items, on the iterator that is open and on a new one."""
        history, target = self._history, self._target
        start = history.checkpoint_for(target) or Checkpoint(0, history.origin)
        generators.restore(start.rng)
        before = self._cursor.local_integers()
        if not self._follow(start.position, target) or generators.capture() == start.rng:
            return False
        steps = {name: now - before.get(name, now) for name, now in self._cursor.local_integers().items()}
        counter = next((name for name, step in steps.items() if step == target - start.position), "")
        for seeds_itself in (False, True):
            generators.restore(start.rng)
            self._open_sampler(seeds_itself)
            if self._follow(start.position, target):
                self._progress.note(is_random=True, seeds_itself=seeds_itself, counter=counter)
                return True
        return False

    def open_sampler(self) -> None:
        """For a stream that `draws_on`. The generators are left as they are."""
        self._open_sampler(self._history.is_random and self._history.seeds_itself)

    def _open_sampler(self, seeds_itself: bool) -> None:
        with generators.preserved():
            self._guard.begin_iterator()
            self._cursor.reopen()
            if seeds_itself:
                generators.restore(self._history.origin)
                self._cursor.pull(Phase.CONTROL)

    # Row 2

    def _replay(self) -> str | None:
        """How the position was reached, or None if the stream doesn't repeat itself."""
        target = self._target
        try:
            self._open_at_the_start()
            if self.never_ends and target >= ITEMS_TO_CHECK and not self._cursor.is_stateful:
                if not self._follow(0, _FIRST_ITEMS):
                    return None
                if self._is_a_sampler():
                    return "restored from its RNG state"
                self._open_at_the_start()
            return "replayed" if self._follow(0, target) else None
        except (SeekFailed, Finished) as failed:
            has_another_way = not self._is("replay") and (self._can_go_on or self.never_ends)
            if failed.failure.is_unreachable or not has_another_way:
                raise
            self._read = []
            return None

    def _open_at_the_start(self) -> None:
        cursor = self._cursor
        # A stream that never ends may keep its data in the dataset, which must stay as it is.
        if self.start is not None and (cursor.is_stateful or not self.never_ends):
            cursor.go_back_to(self.start, with_counts=self._heartbeat.in_worker and not self.never_ends)
        generators.restore(self._history.origin)
        self._guard.begin_iterator()
        if self.start is not None and not self._target and not self.never_ends and cursor.has_used_up(self.start):
            raise self._broken(
                "takes items out of a list of its own, so those that it had taken are lost.", USE_GUARDED
            )
        cursor.reopen(from_the_start=True)
        if cursor.is_spent:
            raise self._broken("can be read only once.", USE_GUARDED)

    def _open_at(self, checkpoint: Checkpoint, past_buffers: bool = False) -> None:
        with generators.preserved():
            self._cursor.close()
            self._guard.begin_iterator()
            self._cursor.reopen(checkpoint.state, past_buffers=past_buffers)
        if checkpoint.rng is not None:
            generators.restore(checkpoint.rng)

    def _follow(self, first: int, target: int) -> bool:
        """Pull these positions again. False at the first that is not as it was."""
        history, batch = self._history, []
        refusals: list[Failure | None] = []
        self._read = []
        for position in self._with_reports(first, target):
            self._prepare(position)
            self._guard.is_replaying = position < history.position and history.fingerprint_at(position) != RAISED
            try:
                slot = self._cursor.pull(Phase.CONTROL)
            finally:
                self._guard.is_replaying = False
            if slot is None:
                text = f"the stream now ends at item {position}, and had reached {self._target}"
                raise SeekFailed(
                    failures.from_error("error", StreamBroken(f"{self._cause.summary}. Since then {text}."))
                )
            self._guard.mark(slot)
            is_delivered = position < history.position
            if not is_delivered or slot.failure is None:
                self._read.append(slot)
            expected = history.fingerprint_at(position) if is_delivered else self._undelivered_at(position)
            if expected not in (None, RAISED):
                if self._fingerprint_of(slot, position) != expected:
                    if (failure := slot.failure or self._batches.problem_with(slot.item)) is not None:
                        raise SeekFailed(failure)
                    return False
                if is_delivered and len(refusals) < ITEMS_TO_CHECK:
                    refusals.append(self._batches.note_good(slot.item))
            if is_delivered:
                self._read.clear()
                batch += [slot] * history.collating_draws
                if len(batch) == self._progress.size:
                    self._batches.collate_again(batch)
                    batch = []
                if position + 1 == history.position:
                    self._guard.forget_news()
        if refusals and refusals[-1] is not None:
            raise SeekFailed(refusals[-1])
        if target in self._rng_at:
            generators.restore(self._rng_at[target])
        return True

    def _prepare(self, position: int) -> None:
        if position in self._rng_at:
            generators.restore(self._rng_at[position])
        if position in self._history.redraws:
            generators.branch(self._history.redraws[position], held_too=False)

    def _undelivered_at(self, position: int) -> int | None:
        index = position - self._history.position
        return self._undelivered[index] if index < len(self._undelivered) else None

    def _fingerprint_of(self, slot: Slot, position: int) -> int:
        if position < self._history.old_fingerprints and slot.failure is None:
            return fingerprint_of_keys(slot.item)
        return slot.fingerprint()

    def _with_reports(self, first: int, target: int) -> Iterator[int]:
        began, next_report = time.monotonic(), FIRST_REPORT
        for position in range(first, target):
            yield position
            if (spent := time.monotonic() - began) > next_report:
                next_report = min(2 * next_report, next_report + 600)
                text = f"replaying its stream for {duration(spent)}: {position} of {target} items."
                self._heartbeat.notify("stall", text)

    # Rows 3 and 4

    def _go_on(self, rng: RngState, keeps_iterator: bool) -> bool:
        history, guard, cursor = self._history, self._guard, self._cursor
        latest, kept = history.latest_state, []
        if latest is not None or cursor.adapter is not None:
            latest = self._open_after(latest or Checkpoint(0, None))
            what = "Its stream goes on from its latest state."
        else:
            # An iterator that has met only new keys may have them from a queue.
            if keeps_iterator and self._read and not guard.has_met_any(history):
                kept = self._read
                guard.pass_over_taken(history)
            else:
                generators.restore(history.origin or rng)  # for the same keys as before
                guard.begin_iterator()
                guard.pass_over_taken(history)
                cursor.reopen(from_the_start=True)
                kept = [slot for slot in [cursor.pull(Phase.CONTROL)] if slot is not None]
                for slot in kept:
                    guard.mark(slot)
            what = (
                "Its stream goes on past the keys that guarded had taken." if history.position else "It starts again."
            )
        generators.restore(rng)
        if cursor.adapter is not None and not cursor.adapter.loses_items and not history.ahead:
            what += " No item is lost or repeated, but their order may differ."
        else:
            what += " Any items that its buffers held are lost."
        if cursor.adapter is None and not self.never_ends:
            self._delivered, self._matches = history.unique_fingerprints(), 0
            self._to_watch = _ITEMS_TO_WATCH + 2 * self._progress.size
        self._progress.pulled[:] = kept
        self._progress.note_inexact(self._cause, what)
        if latest is not None and latest.state is not None:  # the next batch may fail too
            history.checkpoints.append(latest)
        return False

    def refuse_repeats(self, slots: list[Slot]) -> None:
        """Row 3 starts again whatever the state or `guarded` doesn't cover. The next few batches show that."""
        if self._to_watch <= 0:
            return
        self._to_watch -= len(slots)
        for slot in slots:
            position = None if slot.stand_in else self._delivered.pop(slot.fingerprint(), None)
            self._matches += position is not None
            if position is not None and (position < _ITEMS_TO_WATCH or self._matches > 1):  # one of many may be chance
                raise self._broken(f"would now give item {position} again.", _COVER_ALL)

    def _open_after(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """An older state would give delivered items again. So read on from it, and take the state that then results.

        If it leaves out a buffer, filling that again has taken the source past all that was delivered.
        """
        self._open_at(checkpoint, past_buffers=True)
        if checkpoint.position == self._history.position:
            return checkpoint
        for _ in self._with_reports(checkpoint.position, self._history.position):
            if self._cursor.pull(Phase.CONTROL) is None:
                return None
        if (state := self._cursor.state()) is None:
            raise self._broken("has no state to go on from.", _REMEDIES)
        self._guard.forget_news()
        self._open_at(checkpoint := Checkpoint(self._history.position, None, state), past_buffers=True)
        return checkpoint

    def _restart(self, rng: RngState, keeps_iterator: bool) -> bool:
        generators.restore(rng)  # which gives other numbers than the first iterator had
        if keeps_iterator and self._read:
            self._progress.pulled += self._read[-1:]
        else:
            self.open_sampler()
        self.note_restart(self._cause)
        return False

    def note_restart(self, cause: Failure) -> None:
        if self._cursor.is_spent:
            self._cause = cause
            raise self._broken("can be read only once.", USE_GUARDED)
        self._progress.note_inexact(cause, "Its stream has no end, and goes on with a new iterator.")
