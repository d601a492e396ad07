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
from .cursor import Cursor, Finished, Slot
from .draft import Draft, duplicate
from .guard import Guard, current
from .jobs import Job, Outcome, Recipe
from .resumption import USE_GUARDED, Halt, Resumption, broken

_EVERY_PRINT_BEFORE = 64  # a queue shows itself at once; after that, each batch's first and last items do
_CHECKPOINT_SHARE = 0.02  # of the time may go to `state_dict`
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
        if recipe.workers == 0:  # torch does this inside iter(loader)
            self._origin = _rng.capture()
            self._cursor.open()

    def fetch(self, job: Job, keys: Any, start: RngState) -> Outcome:
        return self._guarding(job, keys, None, lambda: self._next_batch(start))

    def wake(self, job: Job, keys: Any, trail: Trail, cause: Failure, rng: RngState, deadly: int) -> Outcome:
        """In a replacement, before any job: find the position again, and see that an item can be had."""

        def resume() -> Outcome:
            stream = self._stream
            stream.is_replacement = True
            if deadly or (trail.epoch == job.epoch and not trail.ended):
                try:
                    stream.after_death(cause, rng, deadly)
                except Finished as finished:
                    raise Halt(dormant=finished.failure) from None
                self._guard.incidents.clear()
                self._is_open = True
            self._fill(1, Checkpoint(stream.position, _rng.capture()))
            return Outcome(awake=True)

        return self._guarding(job, keys, trail if trail.epoch == job.epoch else None, resume)

    def close(self) -> None:
        """For a dataset that outlives this fetcher."""
        self._cursor.unload_state()

    def _guarding(self, job: Job, keys: Any, trail: Trail | None, action: Callable[[], Outcome]) -> Outcome:
        if job.epoch != self._epoch:
            self._begin_epoch(job, len(keys) if self._recipe.batched else 1, trail)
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
        self._dead: Failure | None = None
        self._checkpoint_at, self._checkpoint_after = 0.0, 0
        self._stream = Resumption(self._recipe, self._heart, self._cursor, trail or Trail(), size, self._collate_again)
        if trail is None:
            self._stream.note(epoch=job.epoch, origin=self._origin or _rng.capture())
        self._origin = None
        grudges = [*job.grudges, *self._stream.trail.grudges.values()]
        self._guard = Guard(self._recipe, self._heart, not self._assembler.own_collate, grudges)

    def _fill(self, wanted: int, batch_start: Checkpoint) -> None:
        """Pull until that many positions are in hand, or the data ends."""
        stream, cursor, guard = self._stream, self._cursor, self._guard
        hand, trail = stream.hand, stream.trail
        while len(hand) < wanted and not self._at_end:
            try:
                if not self._is_open:
                    self._is_open = True
                    cursor.reopen(from_the_start=self._epoch > 0)
                if self._interrupted:
                    self._interrupted = False
                    raise Finished(KeyboardInterrupt("the stream was interrupted"))
                if trail.length is not None and stream.position >= trail.length:
                    slot = None
                elif stream.position:
                    slot = cursor.pull(Phase.LOADING, len(hand))
                else:
                    slot = self._pull_first()
            except Finished as finished:
                self._mend(finished.failure, batch_start)
                continue
            except (KeyboardInterrupt, SystemExit):  # it has finished the generator as any error would
                self._interrupted = True
                raise
            if slot is None:
                stream.after_end()
                self._at_end = True
                break
            if guard.substituted:
                slot.stand_in, guard.substituted = True, False
            hand.append(slot)
            if self._raises and slot.failure is not None:
                return

    def _pull_first(self) -> Slot | None:
        began = time.monotonic()
        slot = self._cursor.pull(Phase.LOADING)
        self._stream.note(first_item_seconds=time.monotonic() - began)
        return slot

    def _mend(self, failure: Failure, batch_start: Checkpoint) -> None:
        if self._raises:
            self._dead = failure
            raise Halt(error=failure.error)
        before = list(self._guard.incidents)
        while True:
            try:
                self._stream.after_error(failure, batch_start)
                break
            except Finished as finished:  # opening the new iterator raised
                failure = finished.failure
        self._guard.incidents[:] = before  # the rest were met on the way back, and are not news
        self._guard.substituted = False

    def _next_batch(self, start: RngState) -> Outcome:
        stream = self._stream
        if self._dead is not None:
            raise broken(f"the stream's generator has raised, so it has no more to give. {USE_GUARDED}", self._dead)
        self._fill(self._size, Checkpoint(stream.position, start if not stream.hand else _rng.capture()))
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
        return self._with_news(outcome, slots, prints)

    def _fingerprints(self, slots: list[Slot]) -> list[tuple[int, int]]:
        if self._recipe.options.stream_recovery in ("restart", "raise"):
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
            if self._guard.incidents:
                outcome.stand_ins = [position for position, slot in enumerate(slots) if slot.stand_in]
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
        step = Step(position, prints, self._checkpoint(position), stream.facts, guard.new_grudges)
        stream.trail.advance(step)
        stream.facts, guard.new_grudges = {}, []
        outcome.size, outcome.step = len(slots), tuple(step)
        if guard.incidents:
            outcome.incidents, guard.incidents = guard.incidents, []
        if stream.restarts:
            outcome.restarts, stream.restarts = stream.restarts, []
        return outcome

    def _checkpoint(self, position: int) -> Checkpoint | None:
        stream = self._stream
        if stream.hand or self._at_end or position < self._checkpoint_after:
            return None
        if self._recipe.options.stream_recovery != "auto":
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
