"""Fetching from an `IterableDataset`, and leaving the trail by which it can be resumed."""

from __future__ import annotations

import time
from typing import Any, Callable

from .. import _rng
from .._policy.faults import HOPELESS_KEYS, Failure, Phase
from .._policy.trail import ITEMS_TO_CHECK, Checkpoint, Step, Trail
from .._rng import RngState
from .assembly import Assembler, Misuse, Packaging
from .attempts import Heart
from .counters import epochs_among
from .cursor import Cursor, Finished, Slot
from .draft import Draft, duplicate
from .guard import Guard, current
from .jobs import Job, Outcome, Recipe
from .resumption import USE_GUARDED, Halt, Resumption, broken

_EVERY_PRINT_BEFORE = 64  # a queue shows itself at once; after that, each batch's first and last items do
_CHECKPOINT_SHARE = 0.02  # of the time may go to `state_dict`
_SUSPICIOUS_RUN = 8
_TRAINERS_STATES = 256  # of 10 KB each
_NEGLIGIBLE = 0.0002  # seconds


class StreamFetcher:
    _stream: Resumption  # these two are made anew for each epoch
    _guard: Guard

    def __init__(self, recipe: Recipe, heart: Heart, packaging: Packaging) -> None:
        self._recipe = recipe
        self._heart = heart
        self._assembler = Assembler(recipe, heart, packaging)
        self._cursor = Cursor(recipe.dataset, heart)
        self._raises = recipe.options.on_error == "raise"
        self._epoch = -1
        self._origin: RngState | None = None
        self._last_good: list[Any] = []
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

        self._cursor.set_counts((trail.epoch_counts if trail.epoch == job.epoch else trail.later_counts) or {})

        def resume() -> Outcome:
            stream = self._stream
            stream.is_replacement = True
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

    def close(self) -> None:
        """For a dataset that outlives this fetcher."""
        self._cursor.unload_state()

    def _guarding(self, job: Job, keys: Any, trail: Trail | None, action: Callable[[], Outcome]) -> Outcome:
        if job.epoch != self._epoch:
            self._begin_epoch(job, len(keys) if self._recipe.batched else 1, trail)
        self._witnesses[:0] = [] if self._witnesses else job.witnesses
        self._stream.proven |= job.proven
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
        self._bad_run, self._run_is_bad = 0, False
        self._dead: Failure | None = None
        self._checkpoint_at, self._checkpoint_after = 0.0, 0
        self._stream = Resumption(self._recipe, self._heart, self._cursor, trail or Trail(), size, self._collate_again)
        self._stream.rng_at = self.trainers_draws
        if trail is None:
            if self._origin is not None:
                self._stream.first_counts = self._first_counts
            counts = epochs_among(self._stream.first_counts)
            self._stream.note(epoch=job.epoch, origin=self._origin or _rng.capture(), epoch_counts=counts)
        self._origin = None
        grudges = [*job.grudges, *self._stream.trail.grudges.values()]
        self._guard = Guard(self._recipe, self._heart, not self._assembler.own_collate, grudges, self._witnesses)

    def _fill(self, wanted: int, batch_start: Checkpoint) -> None:
        """Pull until that many positions are in hand, or the data ends."""
        hand = self._stream.hand
        try:
            while (len(hand) < wanted or self._bad_run) and not self._at_end:
                try:
                    slot, failure = self._pull(), None
                except Finished as finished:
                    slot, failure = None, finished.failure
                if failure is not None:  # not in the handler, where it would be the context of later errors
                    self._mend(failure, batch_start)
                    continue
                if slot is None:
                    self._stream.after_end()
                    self._at_end = True
                else:
                    hand.append(slot)
                if slot is not None and slot.failure is None:
                    self._bad_run, self._run_is_bad = 0, False
                elif self._raises:
                    return
                else:
                    self._follow_bad_run(batch_start)
        except (KeyboardInterrupt, SystemExit):  # it has finished the generator, or left a recovery halfway
            self._interrupted = True
            raise

    def _pull(self) -> Slot | None:
        stream, guard = self._stream, self._guard
        if not self._is_open:
            self._is_open = True
            self._cursor.reopen(from_the_start=self._epoch > 0)
        if self._interrupted:
            raise Finished(KeyboardInterrupt("the stream was interrupted"))
        if stream.trail.length is not None and stream.position >= stream.trail.length:
            return None
        slot = self._cursor.pull(Phase.LOADING, len(stream.hand))
        if not stream.trail.first_item_seconds:
            self._first_item_seconds = self._first_item_seconds or time.monotonic() - self._heart.born
            stream.note(first_item_seconds=self._first_item_seconds)
        if guard.substituted and slot is not None:
            slot.stand_in, guard.substituted = True, False
        return slot

    def _follow_bad_run(self, batch_start: Checkpoint) -> None:
        """An iterator that goes on after errors would burn through its data in an outage, so look ahead."""
        stream = self._stream
        can_check = self._recipe.options.stream_recovery in ("auto", "replay") and not self._run_is_bad
        if not can_check or not (self._cursor.has_yielded or stream.proven):
            return
        self._bad_run += not self._at_end
        run = stream.hand[len(stream.hand) - self._bad_run :]
        if len(run) >= (2 if self._at_end else _SUSPICIOUS_RUN):
            self._bad_run, self._at_end = 0, False
            self._run_is_bad = not stream.after_bad_run(run, batch_start)
        elif self._at_end:
            self._bad_run = 0

    def _mend(self, failure: Failure, batch_start: Checkpoint) -> None:
        if self._raises:
            self._dead = failure
            raise Halt(error=failure.error)
        before, rng = list(self._guard.incidents), _rng.capture()
        interrupted, self._interrupted, self._bad_run = self._interrupted, False, 0
        while True:
            try:
                self._stream.after_error(failure, batch_start, interrupted)
                break
            except Finished as finished:  # opening the new iterator raised
                failure = finished.failure
            except BaseException:
                _rng.restore(rng)  # with no workers, they are the trainer's
                raise
        self._guard.incidents[:] = before  # the rest were met on the way back, and are not news
        self._guard.substituted = False

    def _note_trainers_draws(self, position: int, start: RngState) -> None:
        """A replay needs the state before each batch that drew from a generator that the trainer had moved."""
        before, self._rng_after = self._rng_after, _rng.capture()
        if any(earlier != then != now for earlier, then, now in zip(before, start, self._rng_after)):
            rng_at = self.trainers_draws
            rng_at[position] = start
            if len(rng_at) > _TRAINERS_STATES:
                del rng_at[next(iter(rng_at))]

    def _next_batch(self, start: RngState) -> Outcome:
        stream = self._stream
        if self._dead is not None:
            raise broken(f"the stream's generator has raised, so it has no more to give. {USE_GUARDED}", self._dead)
        batch_start = Checkpoint(stream.position, start if not stream.hand else _rng.capture())
        self._fill(self._size, batch_start)
        if not stream.hand or (self._recipe.drop_last and len(stream.hand) < self._size and self._at_end):
            stream.note(ended=True)
            self._cursor.unload_state()
            return self._with_news(Outcome(ended=True), [], [])
        slots = stream.hand[: self._size]
        prints = self._fingerprints(slots)  # before a collate_fn can change them
        try:
            outcome = self._assemble(slots)
        except Misuse as misuse:
            outcome = misuse.outcome
        stream.note_progress()
        if self._recipe.workers == 0:
            self._note_trainers_draws(batch_start.position, start)
        return self._with_news(outcome, slots, prints)

    def _fingerprints(self, slots: list[Slot]) -> list[tuple[int, int]]:
        if self._recipe.options.stream_recovery in ("restart", "raise") and not self._recipe.resumable:
            return []
        first, last = self._stream.trail.position, len(slots) - 1
        every = first < _EVERY_PRINT_BEFORE or self._cursor.is_stateful
        return [
            (first + at, slot.fingerprint())
            for at, slot in enumerate(slots)
            if every or at in (0, last) or slot.failure is not None
        ]

    def _draft_of(self, slots: list[Slot]) -> Draft:
        draft = Draft([slot.item for slot in slots])
        for position, slot in enumerate(slots):
            if slot.failure is not None:
                if self._raises:
                    raise Misuse(slot.failure.error.open())
                draft.blame(position, slot.failure)
        self._assembler.screen(draft)
        return draft

    def _assemble(self, slots: list[Slot]) -> Outcome:
        may_draw = self._assembler.own_collate or self._recipe.validate is not None
        before = _rng.capture() if may_draw and not self._stream.trail.collating_draws else None
        draft = self._draft_of(slots)
        outcome = self._assembler.assemble(draft)
        if before is not None and before != _rng.capture():
            self._stream.note(collating_draws=True)
        if outcome.loaded:
            self._last_good = [draft.samples[next(iter(draft.good())) if draft.bad else 0]]
            if stand_ins := [position for position, slot in enumerate(slots) if slot.stand_in]:
                outcome.stand_ins = stand_ins
        elif self._recipe.options.on_error == "replace" and (spare := self._find_spare()):
            made = self._assembler.assemble(Draft([duplicate(spare[0]) for _ in slots]))
            if made.loaded and made.error is None:
                return draft.outcome(batch=made.batch, stand_ins=range(len(slots)))
        return outcome

    def _find_spare(self) -> list[Any]:
        """For a batch with no good item: the next one, which nobody can have changed yet, or else the last."""
        hand = self._stream.hand
        for position in range(self._size, self._size + HOPELESS_KEYS):
            self._fill(position + 1, Checkpoint(self._stream.position, _rng.capture()))
            if position >= len(hand):
                break
            item = hand[position].item
            if item is not None and self._assembler.objection_to(item, position) is None:
                return [item]
        return self._last_good

    def _collate_again(self, slots: list[Slot]) -> None:
        """In a replay, for what it draws from the generators."""
        self._assembler.assemble(self._draft_of(slots))

    def _with_news(self, outcome: Outcome, slots: list[Slot], prints: list[tuple[int, int]]) -> Outcome:
        stream, guard = self._stream, self._guard
        del stream.hand[: len(slots)]
        position = stream.trail.position + len(slots)
        if len(stream.hand) != stream.trail.ahead:
            stream.note(ahead=len(stream.hand))
        if stream.trail.position == 0 or outcome.ended:  # a dataset counts its epochs at one end or the other
            stream.note(later_counts=epochs_among(self._cursor.counts()))
        step = Step(position, prints, self._checkpoint(position), stream.facts, guard.new_grudges)
        stream.trail.advance(step)
        stream.facts, guard.new_grudges = {}, []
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
