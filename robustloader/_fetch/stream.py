"""Fetching from an `IterableDataset`, and leaving the trail by which it can be resumed."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator

from .. import _rng
from .._policy.faults import Failure, Phase
from .._policy.trail import ITEMS_TO_CHECK, MOST_RNGS, RAISED, Checkpoint, EpochState, Step, Trail
from .._rng import RngState
from .assembly import Assembler, Misuse, Packaging
from .attempts import Heart
from .bad_runs import BadRuns
from .counters import epochs_among
from .cursor import Cursor, Finished, Slot
from .epoch_state import read_epoch_state, restore_epoch_state
from .guard import Guard, current
from .halt import USE_GUARDED, Halt, broken
from .jobs import Job, Outcome, Recipe
from .resumption import Resumption
from .stream_assembly import StreamAssembler
from .trials import Trials

_EVERY_PRINT_BEFORE = 64  # a queue shows itself at once; after that, each batch's first and last items do
_CHECKPOINT_SHARE = 0.02  # of the time may go to `state_dict`
_NEGLIGIBLE = 0.0002  # seconds


class StreamFetcher:
    _stream: Resumption  # these three are made anew for each epoch
    _bad_runs: BadRuns
    _guard: Guard

    def __init__(self, recipe: Recipe, heart: Heart, packaging: Packaging) -> None:
        self._recipe = recipe
        self._heart = heart
        self._assembler = Assembler(recipe, heart, packaging)
        self._raises = recipe.options.on_error == "raise"
        self._cursor = Cursor(recipe.dataset, heart, none_is_fault=not self._raises and not self._assembler.own_collate)
        self._trials = Trials(recipe, heart, self._assembler)
        self._batches = StreamAssembler(recipe, self._assembler, self._cursor, self._trials)
        self._epoch = -1
        self._origin: RngState | None = None
        self._interrupted = False
        self._first_item_seconds = 0.0
        self.trainers_draws: dict[int, RngState] = {}
        self._witnesses: list[tuple[str, Any]] = []
        if recipe.workers == 0:  # torch does this inside iter(loader)
            self._origin, self._first_counts = _rng.capture(), self._cursor.counts()
            self._cursor.open()
        self._rng_after = _rng.capture()

    def fetch(self, job: Job, keys: Any, start: RngState) -> Outcome:
        return self._guarding(job, keys, None, lambda: self._next_batch(start))

    def wake(
        self, job: Job, keys: Any, trail: Trail, cause: Failure, rng: RngState, deadly: int, resuming: bool
    ) -> Outcome:
        """In a replacement, before any job: find the position again, and see that an item can be had."""
        self._restore_dataset(job, keys, trail, rng)

        def resume() -> Outcome:
            stream = self._stream
            stream.waiting.is_replacement = True
            if deadly or (trail.epoch == job.epoch and not trail.ended):
                try:
                    if resuming and not deadly:
                        stream.after_saving(rng)
                    else:
                        stream.after_death(cause, rng, deadly)
                except Finished as finished:
                    raise Halt(dormant=finished.failure) from None
                self._guard.incidents.clear()  # they were met on the way back, and are not news
                self._guard.substituted = False
                self._is_open = True
            if self._recipe.workers:
                self._fill(1, Checkpoint(stream.position, _rng.capture()))
            return Outcome(awake=True)

        return self._guarding(job, keys, trail if trail.epoch == job.epoch else None, resume)

    def _restore_dataset(self, job: Job, keys: Any, trail: Trail, rng: RngState) -> None:
        """To what it was before the epoch that is to be made. This process has it as it was at `iter()`."""
        cursor = self._cursor
        was_left = 0 <= trail.epoch < job.epoch and not trail.ended
        follows = was_left and cursor.is_stateful and self._recipe.options.stream_recovery in ("auto", "replay")
        if follows or (trail.epoch == job.epoch and not trail.ended):
            cursor.set_counts(trail.epoch_counts or {})
            if trail.start_state is not None and trail.origin is not None:
                restore_epoch_state(cursor, trail.start_state, trail.origin, trail.print_at(0))
        else:
            cursor.set_counts(trail.later_counts or {})
            if trail.end_state is not None:
                restore_epoch_state(cursor, trail.end_state, rng, None)
        if follows:  # the trainer left that epoch early, and the next may start where it stopped

            def follow() -> Outcome:
                self._stream.follow()
                return Outcome()

            with _rng.preserved():
                self._guarding(job._replace(epoch=trail.epoch), keys, trail, follow)
            cursor.set_counts(trail.later_counts or {})

    def close(self) -> None:
        """For a dataset that outlives this fetcher."""
        self._cursor.unload_state()

    @property
    def _keeps_state(self) -> bool:
        return self._recipe.workers > 0 and self._recipe.options.stream_recovery != "raise"

    def _epoch_state(self) -> EpochState:
        self._heart.beat(Phase.BATCH)
        with _rng.preserved():
            return read_epoch_state(self._cursor)

    def _guarding(self, job: Job, keys: Any, trail: Trail | None, action: Callable[[], Outcome]) -> Outcome:
        if job.epoch != self._epoch:
            self._begin_epoch(job, len(keys) if self._recipe.batched else 1, trail)
        self._witnesses[:0] = [] if self._witnesses else job.witnesses
        self._stream.waiting.proven |= job.proven
        self._guard.proven |= job.proven
        outer, current.guard = getattr(current, "guard", None), self._guard
        try:
            outcome = action()
        except (Halt, Misuse) as halt:
            outcome = halt.outcome
        finally:
            current.guard = outer
        return outcome

    def _begin_epoch(self, job: Job, size: int, trail: Trail | None) -> None:
        self._cursor.unload_state()
        self._cursor.shared_seed = job.shared_seed if job.epoch else self._recipe.shared_seed
        self._epoch, self._size = job.epoch, size
        self._is_open, self._at_end = self._origin is not None, trail is not None and trail.ended
        self._dead: Failure | None = None
        self._checkpoint_at, self._checkpoint_after = 0.0, 0
        self._stream = Resumption(
            self._recipe, self._heart, self._cursor, trail or Trail(), size, self._batches.collate_again, self._trials
        )
        self._stream.trainers_draws = self.trainers_draws
        self._bad_runs = BadRuns(self._recipe, self._heart, self._cursor, self._stream, self._trials)
        if trail is None:
            if self._origin is not None:
                self._stream.first_counts = self._first_counts
            counts = epochs_among(self._stream.first_counts)
            self._stream.note(epoch=job.epoch, origin=self._origin or _rng.capture(), epoch_counts=counts)
            if job.epoch and self._keeps_state:
                self._stream.note(start_state=self._epoch_state())
        self._origin = None
        grudges = [*job.grudges, *self._stream.trail.grudges.values()]
        self._guard = Guard(self._recipe, self._heart, not self._assembler.own_collate, grudges, self._witnesses)

    def _fill(self, wanted: int, batch_start: Checkpoint) -> None:
        """Pull until that many positions are in hand, or the data ends."""
        stream, hand, bad_runs = self._stream, self._stream.hand, self._bad_runs
        try:
            while (len(hand) < wanted or bad_runs.length) and not self._at_end:
                try:
                    slot, failure = self._pull(), None
                    if slot is None and not stream.after_end(batch_start):
                        continue
                except Finished as finished:
                    slot, failure = None, finished.failure
                if failure is not None:  # not in the handler, where it would be the context of later errors
                    self._mend(failure, batch_start)
                    if stream.redraws.is_overdue:
                        return
                    continue
                if slot is None:
                    self._at_end = True
                else:
                    hand.append(slot)
                if slot is not None and slot.failure is None:
                    bad_runs.length, bad_runs.is_checked = 0, False
                elif self._raises:
                    return
                else:
                    self._after_bad_item_or_end(None if slot is None else slot.failure, batch_start)
                    if stream.redraws.is_overdue:
                        return
        except (KeyboardInterrupt, SystemExit):  # it has finished the generator, or left a recovery halfway
            self._interrupted = True
            raise

    def _after_bad_item_or_end(self, failure: Failure | None, batch_start: Checkpoint) -> None:
        stream = self._stream
        if failure is not None:
            stream.keep_rng()
        if failure is not None and failure.reason == "error" and _rng.capture() != batch_start.rng:
            with self._without_news():
                is_redrawn = self._bad_runs.rereader.is_to_be_redrawn(failure, batch_start)
            if is_redrawn:
                stream.drop_from(stream.position - 1)
                self._mend(failure, batch_start)
                return
        with self._without_news():
            if self._bad_runs.follow(self._at_end, batch_start):
                self._at_end = False

    def _pull(self) -> Slot | None:
        stream, guard = self._stream, self._guard
        if not self._is_open:
            self._is_open = True
            self._cursor.reopen(from_the_start=self._epoch > 0)
        if self._interrupted:
            raise Finished(KeyboardInterrupt("the stream was interrupted"))
        if stream.trail.is_random:
            if stream.redraws.is_counting:
                with self._without_news():
                    stream.redraws.count_ahead()
            if stream.trail.length is not None and stream.position >= stream.trail.length:
                return None
        slot = self._cursor.pull(Phase.LOADING, len(stream.hand))
        if not stream.trail.first_item_seconds:
            self._first_item_seconds = self._first_item_seconds or time.monotonic() - self._heart.born
            stream.note(first_item_seconds=self._first_item_seconds)
        if guard.substituted and slot is not None:
            slot.stand_in, guard.substituted = True, False
        return slot

    @contextlib.contextmanager
    def _without_news(self) -> Iterator[None]:
        """For a recovery. What `guarded` meets on the way back is not news."""
        guard = self._guard
        before, rng = list(guard.incidents), _rng.capture()
        try:
            yield
        except BaseException:
            _rng.restore(rng)  # with no workers, they are the trainer's
            raise
        guard.incidents[:] = before
        guard.substituted = False

    def _mend(self, failure: Failure, batch_start: Checkpoint) -> None:
        if self._raises:
            self._dead = failure
            raise Halt(error=failure.error)
        interrupted, self._interrupted, self._bad_runs.length = self._interrupted, False, 0
        with self._without_news():
            while True:
                try:
                    self._stream.after_error(failure, batch_start, interrupted)
                    break
                except Finished as finished:  # opening the new iterator raised
                    failure = finished.failure

    def _note_trainers_draws(self, position: int, start: RngState) -> None:
        """A replay needs the state before each batch that drew from a generator that the trainer had moved."""
        before, self._rng_after = self._rng_after, _rng.capture()
        if any(earlier != then != now for earlier, then, now in zip(before, start, self._rng_after)):
            rng_at = self.trainers_draws
            rng_at[position] = start
            if len(rng_at) > MOST_RNGS:
                del rng_at[next(iter(rng_at))]

    def _next_batch(self, start: RngState) -> Outcome:
        stream = self._stream
        if self._dead is not None:
            raise broken(f"the stream's generator has raised, so it has no more to give. {USE_GUARDED}", self._dead)
        batch_start = Checkpoint(stream.position, start if not stream.hand else _rng.capture())
        while True:
            self._fill(self._size, batch_start)
            if len(stream.hand) < self._size and stream.redraws.failed and stream.redraws.is_overdue:
                return self._with_news(Outcome(loaded=False), [], [])
            if not stream.hand or (self._recipe.drop_last and len(stream.hand) < self._size and self._at_end):
                return self._end_epoch()
            slots = stream.hand[: self._size]
            prints = self._fingerprints(slots)  # before a collate_fn can change them
            before = _rng.capture() if self._trials.runs_users_code else None
            try:
                outcome = self._batches.assemble(slots, stream)
                if self._raises or not (outcome.failures or outcome.error):
                    self._bad_runs.in_bad_batches = False
                    break
                if not self._is_to_be_made_again(slots, outcome, batch_start, before):
                    prints = self._fingerprints(slots)
                    break
            except Misuse as misuse:
                outcome = misuse.outcome
                break
        if not outcome.loaded:
            outcome = self._batches.from_a_spare(outcome, stream.hand, len(slots), self._pull_one_more)
        if len(stream.hand) > len(slots):
            stream.keep_rng()  # a replay won't pull ahead, so it collates at another point
        stream.note_progress()
        if self._recipe.workers == 0:
            self._note_trainers_draws(batch_start.position, start)
        return self._with_news(outcome, slots, prints)

    def _is_to_be_made_again(
        self, slots: list[Slot], outcome: Outcome, batch_start: Checkpoint, before: RngState | None
    ) -> bool:
        """For a batch with faults, which may be an outage's. `before` is from before `validate` and `collate_fn`."""
        stream, bad_runs = self._stream, self._bad_runs
        if before is not None and (outage := bad_runs.wait_for_steps(slots, outcome)) is not None:
            _rng.restore(before)
            if not self._batches.has_changed(slots) or self._pull_batch_again(outage, batch_start):
                return True
        self._batches.leave_unchecked(stream.hand, outcome)
        if not self._recipe.workers:  # the trainer's draws are noted only once the batch is made
            stream.new_rngs.setdefault(batch_start.position, batch_start.rng)
        stream.keep_rng()
        failure = bad_runs.run_from_batch(slots, outcome, self._pull_one_more)
        return failure is not None and self._pull_batch_again(failure, batch_start)

    def _pull_batch_again(self, failure: Failure, batch_start: Checkpoint) -> bool:
        with self._without_news():
            went_back = self._bad_runs.pull_batch_again(failure, batch_start)
        self._at_end &= not went_back
        return went_back

    def _pull_one_more(self) -> bool:
        stream = self._stream
        wanted = len(stream.hand) + 1
        self._fill(wanted, Checkpoint(stream.position, _rng.capture()))
        return len(stream.hand) >= wanted

    def _end_epoch(self) -> Outcome:
        stream = self._stream
        self._cursor.unload_state()
        if not stream.trail.ended:
            stream.note(ended=True)
            if self._keeps_state and self._cursor.is_stateful:
                stream.note(end_state=self._epoch_state())
        return self._with_news(Outcome(ended=True), [], [])

    def _fingerprints(self, slots: list[Slot]) -> list[tuple[int, int]]:
        if self._recipe.options.stream_recovery in ("restart", "raise") and not self._recipe.resumable:
            return []
        first, last = self._stream.trail.position, len(slots) - 1
        every = first < _EVERY_PRINT_BEFORE or self._cursor.is_stateful
        return [
            (first + at, slot.fingerprint())
            for at, slot in enumerate(slots)
            if every or at in (0, last) or slot.failure is not None or slot.print == RAISED
        ]

    def _with_news(self, outcome: Outcome, slots: list[Slot], prints: list[tuple[int, int]]) -> Outcome:
        stream, guard = self._stream, self._guard
        del stream.hand[: len(slots)]
        position = stream.trail.position + len(slots)
        if len(stream.hand) != stream.trail.ahead:
            stream.note(ahead=len(stream.hand))
        if stream.trail.position == 0 or outcome.ended:  # a dataset counts its epochs at one end or the other
            stream.note(later_counts=epochs_among(self._cursor.counts()))
        rngs = stream.take_rngs(position) if stream.new_rngs else {}
        step = Step(position, prints, self._checkpoint(position), stream.facts, guard.new_grudges, rngs)
        stream.trail.advance(step)
        stream.facts, guard.new_grudges = {}, []
        if stream.redraws.failed:
            outcome.failed_draws, stream.redraws.failed = stream.redraws.failed, []
        outcome.size, outcome.step = len(slots), tuple(step)
        if guard.incidents:
            outcome.incidents, guard.incidents = guard.incidents, []
        if guard.new_witnesses:
            outcome.witnesses, guard.new_witnesses = guard.new_witnesses, []
        if stream.restarts:
            outcome.restarts, stream.restarts = stream.restarts, []
        return outcome

    def _checkpoint(self, position: int) -> Checkpoint | None:
        stream = self._stream
        if stream.hand or self._at_end or position < self._checkpoint_after:
            return None
        if self._recipe.options.stream_recovery != "auto" and not self._recipe.resumable:
            return None
        if stream.trail.is_random:
            self._checkpoint_after = position + ITEMS_TO_CHECK
            return Checkpoint(position, _rng.capture())
        if not self._cursor.is_stateful or (began := time.monotonic()) < self._checkpoint_at:
            return None
        self._heart.beat(Phase.BATCH)
        state = self._cursor.state()
        cost = time.monotonic() - began
        self._checkpoint_at = began + cost / _CHECKPOINT_SHARE if cost > _NEGLIGIBLE else 0.0
        self._checkpoint_after = position + ITEMS_TO_CHECK
        return None if state is None else Checkpoint(position, _rng.capture(), state)
