"""Getting a stream going again after its worker died or its generator raised.

Neither is ever taken for the end of the data. In order of preference: restore a checkpoint, replay
from the first seed, let a random sampler draw on, restart. docs/streams.md has the table.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Any, Callable

from .. import _rng
from .._carrier import Carrier
from .._errors import LoaderError, StreamBroken, StreamDied
from .._policy.backoff import Patience, retry_pause
from .._policy.faults import Failure, Phase
from .._policy.trail import Checkpoint, Trail
from .._rng import RngState
from .._text import duration
from .attempts import Heart, Signal
from .counters import epochs_among
from .cursor import Cursor, Finished, Slot
from .jobs import Outcome, Recipe
from .probe import LengthSearch, Probe, count_failing
from .replay import Ending, Replay

USE_GUARDED = "To lose only the bad record, load each one through robustloader.guarded(load, keys) in __iter__."
FIRST_ITEM_WAIT = 5.0  # seconds for which a replacement that has had no item keeps its turn
_RESUMED = "the loader was resumed from a saved state"
RESUMED = Failure("error", _RESUMED, "", "resumed", Carrier(LoaderError(_RESUMED)))


class Halt(Signal):
    """Ends the fetch with this outcome."""

    def __init__(self, **fields: Any) -> None:
        self.outcome = Outcome(**fields)


def broken(text: str, cause: Failure | None = None, kind: type[StreamBroken] = StreamBroken) -> Halt:
    error = kind(text)
    if cause is not None:
        error.__cause__ = cause.error.open()
    return Halt(broken=Carrier(error))


def _may_be_storage(failure: Failure) -> bool:
    return isinstance(failure.error.open(), OSError)


class Resumption:
    """One worker's stream in one epoch."""

    def __init__(
        self,
        recipe: Recipe,
        heart: Heart,
        cursor: Cursor,
        trail: Trail,
        size: int,
        collate: Callable[[list[Slot]], object],
    ) -> None:
        self._recipe = recipe
        self._mode = recipe.options.stream_recovery
        self._heart = heart
        self._cursor = cursor
        self._size = size
        self._collate = collate
        self._patience = Patience(recipe.options.recovery_timeout)
        self._first_item_patience = Patience(min(FIRST_ITEM_WAIT, recipe.options.recovery_timeout))
        self._witnesses: list[RngState] = []
        self._failed_at = (-1, 0)  # a position, and how often
        self._restarted_at = -1
        self._redone_from = -1
        self._length_search = LengthSearch()
        self._rng_at_failure = _rng.capture()
        self._batch_start: dict[int, RngState] = {}
        self.first_counts = cursor.counts()  # before the epoch's first iterator
        self.rng_at: dict[int, RngState] = {}  # where the trainer, in the same process, moved the generators
        self.trail = trail
        self.hand: list[Slot] = []  # pulled, and not yet delivered
        self.facts: dict[str, Any] = {}  # of the trail, for the trainer's copy
        self.restarts: list[Failure] = []  # the causes of those not yet reported
        self.is_replacement = False
        self.proven = False  # the loader has had an item, from any worker

    @property
    def position(self) -> int:
        return self.trail.position + len(self.hand)

    def note(self, **facts: Any) -> None:
        vars(self.trail).update(facts)
        self.facts.update(facts)

    def note_progress(self) -> None:
        if self._patience.tries:
            waited = time.monotonic() - (self._patience.since or 0)
            self._heart.notify("recovered", f"loading again after {duration(waited)}.")
            self._patience.reset()

    def after_end(self) -> None:
        if self._restarted_at == self.position:
            raise broken(f"the stream gave nothing when it was restarted, so it can be read only once. {USE_GUARDED}")

    def after_saving(self, rng: RngState) -> None:
        """Go to a saved position. `stream_recovery` is for faults, and has no say in this."""
        mode, self._mode, self._rng_at_failure = self._mode, "replay" if self._mode == "replay" else "auto", rng
        try:
            self._find_position(RESUMED, rng)
        finally:
            self._mode = mode

    # After a death

    def after_death(self, cause: Failure, rng: RngState, deadly: int) -> None:
        """`rng` is as of the trail's end. `deadly` counts the items of the next batch that have killed two workers."""
        if self._mode == "raise":
            raise broken(f'{cause.summary}, and stream_recovery="raise" recovers nothing.', cause, StreamDied)
        if self._mode == "restart":
            self._restart(cause, [])
            return
        if self.trail.is_random and (deadly or self.trail.has_crashed):
            self._cursor.reopen()
            _rng.restore(rng)
        else:
            self._find_position(cause, rng)
        if deadly:
            _rng.seed(os.getpid())  # should the test itself meet the deadly item, the next worker's won't
            if not self.trail.is_random and not self._is_random([]):
                text = f"{cause.summary} at item {self.position} of its stream, twice. {USE_GUARDED}"
                raise broken(text, cause, StreamDied)
            _rng.seed(self._recipe.base_seed, self._recipe.worker, self.position, deadly)
            self.note(has_crashed=True)
            self.hand.append(Slot.of_failure(cause))
            self._cursor.reopen()

    def _find_position(self, cause: Failure, rng: RngState) -> None:
        spill: list[Slot] = []
        ending, failure = self._go_back(spill)
        if ending is Ending.FAILED:
            assert failure is not None
            while True:
                probe = Probe(self._cursor, spill)
                is_random = probe.finds_random_sampler()
                if probe.yielded or self._cursor.has_yielded:
                    break
                self._wait_for_first_item(failure)
            ending, failure = self._go_back(spill)
            if ending is Ending.FAILED and not is_random:
                assert failure is not None
                if not _may_be_storage(failure):
                    raise broken(f"{cause.summary}, and an item that had loaded fails in the replay.", failure)
                ending = self._go_back_patiently(spill)
        if cause is RESUMED and ending is not Ending.REACHED and self._is_random(spill):
            self._cursor.reopen()
        elif ending is Ending.TOO_SLOW:
            if not self._is_random([]):
                raise self._too_slow(cause)
            self._cursor.reopen()
            self._heart.notify("stream", "its stream is a random sampler, and goes on from its saved RNG state.")
        elif ending is not Ending.REACHED:
            self._restart(cause, spill, go_on=ending is Ending.MISMATCH)
            return
        else:
            ahead = (self._cursor.pull(Phase.WITNESS) for _ in range(self.trail.ahead))
            self.hand.extend(slot for slot in ahead if slot is not None)
        _rng.restore(rng)

    def _go_back(self, spill: list[Slot]) -> tuple[Ending, Failure | None]:
        """Restore, or else replay. `spill` gets what was read and can't be shown to have been delivered."""
        trail, target = self.trail, self.position
        undelivered = {trail.position + at: slot.fingerprint() for at, slot in enumerate(self.hand)}
        limit = math.inf if self._mode == "replay" else self._recipe.options.recovery_timeout
        checkpoint = trail.checkpoint_for(target) if self._mode == "auto" else None
        starts = [] if checkpoint is None else [checkpoint]
        if trail.origin is not None:
            starts.append(Checkpoint(0, trail.origin))
        ending, failure = Ending.RAN_OUT, None
        for start in starts:
            attributes, counts = self._cursor.attributes(), self._cursor.counts()
            if start.position == 0:
                self._cursor.set_counts(self.first_counts)
            replay = Replay(self._cursor, self._heart, trail, self._size, self._collate, limit)
            ending, failure = (
                replay.run(start, target, undelivered, {**self.rng_at, **self._batch_start}),
                replay.failure,
            )
            if ending is Ending.REACHED:
                way = "restored and checked" if start.state is not None else "replayed"
                if target:
                    self._heart.notify("stream", f"its stream was {way} to item {target}, exactly.", quiet=True)
                break
            spill.extend(replay.unmatched)
            if self._batch_start and start.position == 0:  # this process had got further, and may go on from there
                self._cursor.set_counts(counts)
            if start.state is None and start is not starts[-1] and ending is Ending.MISMATCH:
                break  # a random sampler whose data has changed
            if start.state is not None:
                attributes.put_back()
                ending = Ending.RAN_OUT if ending is Ending.MISMATCH else ending
        return ending, failure

    def _too_slow(self, cause: Failure) -> Halt:
        limit = duration(self._recipe.options.recovery_timeout)
        return broken(
            f"{cause.summary}, and replaying its stream to item {self.position} would outlast recovery_timeout "
            f'({limit}). Give the dataset state_dict and load_state_dict, or pass stream_recovery="replay" to '
            'wait for it or "restart" to start it over.',
            cause,
        )

    def _restart(self, cause: Failure, spill: list[Slot], go_on: bool = False) -> None:
        """`go_on` keeps the iterator that the replay began: it may hold more that it took from a queue."""
        if self._mode == "replay":
            raise broken(
                f'{cause.summary}, and the stream did not repeat itself, as stream_recovery="replay" needs.', cause
            )
        self.trail.forget_path()
        self.note(restarts=self.trail.restarts + 1, origin=None)
        self.restarts.append(cause)
        if self._recipe.workers:
            _rng.seed(self._recipe.base_seed, self._recipe.worker, self.trail.epoch, self.position, self.trail.restarts)
        else:  # they are the trainer's, and have moved on since the first seed
            _rng.restore(self._rng_at_failure)
        self._restarted_at = -1 if spill else self.position
        self.hand.extend(spill)
        if not go_on:
            self._cursor.reopen()

    # After an error

    def after_error(self, failure: Failure, batch_start: Checkpoint, interrupted: bool = False) -> None:
        """The generator has finished. If that was Ctrl-C's doing, no sample is to blame."""
        if self._mode == "raise":
            raise Halt(broken=failure.error)
        self._prepare(batch_start)
        if self._witnesses:
            self._draw_on(failure, batch_start, doubtful=interrupted)
            return
        spill: list[Slot] = []
        if not (self._cursor.is_stateful and self._cursor.has_yielded and self._mode == "auto"):
            probe, is_random = self._probe_patiently(failure, spill)
            if is_random and self._mode != "replay":
                self._adopt(probe)
                self._draw_on(failure, batch_start, doubtful=interrupted or probe.stumbled or self._patience.tries > 0)
                return
            if self._mode == "restart":
                self._restart(failure, spill, go_on=probe.iterators == 1 and probe.yielded)
                return
        self._retry(failure, spill, batch_start)

    def after_bad_run(self, run: list[Slot], batch_start: Checkpoint) -> bool:
        """An iterator that can go on has raised many times running. True if that was an outage."""
        failure = run[0].failure
        assert failure is not None
        self._prepare(batch_start)
        del self.hand[-len(run) :]
        spill: list[Slot] = []
        probe, _ = self._probe_patiently(failure, spill)
        was_down = probe.stumbled or self._patience.tries > 0
        ending = self._go_back_patiently(spill)
        if ending is not Ending.REACHED:
            self.hand.extend([] if was_down else run)
            self._give_up_position(failure, spill, ending)
        return was_down

    def _prepare(self, batch_start: Checkpoint) -> None:
        self._rng_at_failure = _rng.capture()
        self._batch_start = {batch_start.position: batch_start.rng}

    def _probe_patiently(self, failure: Failure, spill: list[Slot]) -> tuple[Probe, bool]:
        counts = self._cursor.counts()
        while True:
            with _rng.preserved():
                probe = Probe(self._cursor, spill)
                is_random = probe.finds_random_sampler()
            if probe.yielded or probe.ended:
                self._cursor.set_counts(epochs_among(counts))
                return probe, is_random
            self._wait_for_storage(failure)

    def _go_back_patiently(self, spill: list[Slot]) -> Ending:
        while True:
            ending, failure = self._go_back(spill)
            if ending is not Ending.FAILED:
                return ending
            assert failure is not None
            self._wait_for_storage(failure)

    def _give_up_position(self, failure: Failure, spill: list[Slot], ending: Ending) -> None:
        if ending is Ending.TOO_SLOW:
            raise self._too_slow(failure)
        self._restart(failure, spill, go_on=ending is Ending.MISMATCH)

    def _retry(self, failure: Failure, spill: list[Slot], batch_start: Checkpoint) -> None:
        position, times = self._failed_at
        times = times + 1 if position == self.position else 1
        self._failed_at = (self.position, times)
        if times > max(1, self._recipe.options.retries):
            _rng.restore(self._rng_at_failure)
            if self._cursor.is_stateful and self._mode == "auto" and self._is_random(spill):
                self._draw_on(failure, batch_start, doubtful=False)
                return
            raise broken(f"the stream fails at item {self.position} each time: {failure.line}. {USE_GUARDED}", failure)
        self._heart.pause(retry_pause(times))
        if self.position == 0 and spill and not self._repeats_first_item(spill):
            self._restart(failure, spill)
        elif (ending := self._go_back_patiently(spill)) is Ending.REACHED:
            self._heart.notify("retry", "Its stream is back at that item, to try again.", failure)
        else:
            self._give_up_position(failure, spill, ending)

    def _repeats_first_item(self, spill: list[Slot]) -> bool:
        """At position 0 a replay has nothing to check, and would pass a queue as well."""
        firsts = []
        with contextlib.suppress(Finished):
            for _ in range(2):
                self._go_back([])
                firsts.append(self._cursor.pull(Phase.WITNESS))
        read = [slot for slot in firsts if slot is not None and slot.failure is None]
        if len(firsts) < 2 or len({slot and slot.fingerprint() for slot in firsts}) == 1:
            return True
        spill.extend(read)
        return False

    def _is_random(self, spill: list[Slot]) -> bool:
        with _rng.preserved():
            probe = Probe(self._cursor, spill)
            is_random = probe.finds_random_sampler()
        if is_random:
            self._adopt(probe)
        return is_random

    def _adopt(self, probe: Probe) -> None:
        self._witnesses = probe.witnesses
        self.note(is_random=True)

    def _draw_on(self, failure: Failure, batch_start: Checkpoint, doubtful: bool) -> None:
        """If the failure may not be the sample's, the batch's draws are made again, once."""
        was_down = False
        while (failing := count_failing(self._cursor, self._witnesses)) == len(self._witnesses):
            was_down = True
            self._wait_for_storage(failure)
            self._is_random([])  # the buffer may have changed, and those draws with it
        if self.trail.length is None:
            self.note(length=self._length_search.look_ahead(self._cursor, self._witnesses[failing], self.position))
        if was_down or ((doubtful or failing) and self._redone_from != batch_start.position):
            if not was_down:
                self._heart.notify("outage", "Other draws failed too, so these are being made again.", failure)
            self._redone_from = batch_start.position
            del self.hand[batch_start.position - self.trail.position :]
            _rng.restore(batch_start.rng)
        else:
            self.hand.append(Slot.of_failure(failure))
        with _rng.preserved():
            self._cursor.reopen()

    def _wait_for_storage(self, failure: Failure) -> None:
        """Nothing can be drawn."""
        if self.is_replacement and not self._cursor.has_yielded:
            self._wait_for_first_item(failure)
        elif not self._cursor.has_yielded and not self.proven:
            raise Halt(barren=failure)
        elif not self._heart.wait_out(failure, self._patience):
            raise Halt(outage=failure)
        self._failed_at = (-1, 0)

    def _wait_for_first_item(self, failure: Failure) -> None:
        """Giving up its turns changes the order of the batches, which a short outage must not."""
        wait = self._first_item_patience.next_wait(time.monotonic()) if _may_be_storage(failure) else None
        if wait is None:
            raise Halt(dormant=failure)
        if self._first_item_patience.tries == 1:
            self._heart.notify("outage", "The new worker can't read its first item, and is trying again.", failure)
        self._heart.pause(wait)
