"""Getting a stream going again after its worker died or its generator raised.

Neither is ever taken for the end of the data. In order of preference: restore a checkpoint, replay
from the first seed, let a random sampler draw on, restart. docs/streams.md has the table.
"""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from ..._core.answers import FatalError
from ..._core.rng_state import RngState
from ..._core.stream_history import Checkpoint, StreamHistory
from ..._faults.backoff import retry_pause
from ..._faults.errors import LoaderError, StreamDied
from ..._faults.pickled_error import PickledError
from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..._text import duration
from ..heartbeat import Heartbeat
from ..spec import LoaderSpec
from .cursor import Cursor, Finished, Slot
from .halt import USE_GUARDED, Halt, broken
from .probe import Probe
from .progress import Progress
from .redraws import Redraws
from .replay import Ending, Replay
from .rewind import Rewinder
from .trials import Trials
from .waiting import Waiting, may_be_storage, missing_folder

_RESUMED = "the loader was resumed from a saved state"
_MOST_FAILED_REPLAYS = 4
RESUMED = Failure("error", _RESUMED, "", "resumed", PickledError(LoaderError(_RESUMED)))


class Resumption(Progress):
    """One worker's stream in one epoch."""

    def __init__(
        self,
        spec: LoaderSpec,
        heartbeat: Heartbeat,
        cursor: Cursor,
        history: StreamHistory,
        size: int,
        collate: Callable[[list[Slot]], object],
        trials: Trials,
    ) -> None:
        super().__init__(history, cursor.counts())
        self._spec = spec
        self._heartbeat = heartbeat
        self._cursor = cursor
        self.waiting = Waiting(heartbeat, cursor, spec.options.recovery_timeout)
        self.redraws = Redraws(spec, heartbeat, cursor, self, self.waiting)

        def new_replay(limit: float) -> Replay:
            return Replay(cursor, heartbeat, history, size, collate, trials.problem_with, limit)

        self.rewinder = Rewinder(spec, heartbeat, cursor, self, self.waiting, trials, new_replay)
        self._failed_at = (-1, 0, 0)  # (position, failures there, `waiting.pauses` at the time)
        # (position gone back to, position that had been reached, failure).
        self.retried: tuple[int, int, Failure] | None = None
        self._restarted_at = -1
        self.rng_at_failure = generators.capture()
        self.restarts: list[Failure] = []  # the causes of the restarts not yet reported

    @property
    def _mode(self) -> str:
        return self.rewinder.mode

    def note_progress(self) -> None:
        self.waiting.note_progress()
        self.redraws.after_batch()

    def after_end(self, batch_start: Checkpoint) -> bool:
        """The iterator has ended. False if the data hasn't, and there is a new iterator to pull from."""
        was_retried = self.retried is not None and self.retried[0] == self.position
        if self._restarted_at == self.position or (was_retried and self._cursor.is_spent):
            raise broken(f"the stream gave nothing when it was restarted, so it can be read only once. {USE_GUARDED}")
        if self.history.lacks_items:
            raise broken(
                "the stream has ended, but it had changed when it was restarted, so items may be missing from this "
                'epoch. If the data is meant to change, pass stream_recovery="restart".'
            )
        if self.history.is_random:
            return not self.redraws.goes_on_after_end()
        if self.retried is None or not self._wait_for_lost_end(*self.retried):
            return True
        failure = self.retried[2]
        self.prepare(batch_start)
        spill: list[Slot] = []
        if (ending := self.rewinder.through_outages(failure, spill)) is not Ending.REACHED:
            self.give_up_position(failure, spill, ending)
        return False

    def _wait_for_lost_end(self, position: int, reached: int, failure: Failure) -> bool:
        """Pause, if the stream ends before the items that it was taken back for."""
        evidence = f"the stream ends at item {self.position}, and had reached {max(reached, position + 1)}"
        if self.position < reached or (self.position == position and missing_folder(failure, or_empty=True)):
            self.waiting.for_missing_items(failure, evidence)
            return True
        # The error may have come after the last item, or from a last file that was deleted on purpose.
        return self.position == position and may_be_storage(failure) and self.waiting.briefly(failure, evidence)

    def after_saving(self, rng: RngState) -> None:
        """Go to a saved position. `stream_recovery` applies only to faults, so it can't forbid this."""
        mode, self.rng_at_failure = self._mode, rng
        self.rewinder.mode = "replay" if mode == "replay" else "auto"
        try:
            self._find_position(RESUMED, rng)
        finally:
            self.rewinder.mode = mode

    def follow(self) -> None:
        """Replay to where an epoch was abandoned, so that the dataset has the state it had then."""
        if self.rewinder.try_once([]) is Ending.REACHED:
            with contextlib.suppress(Finished):
                self._pull_ahead()

    # After a death

    def after_death(self, cause: Failure, rng: RngState, deadly: int) -> None:
        """`rng` is the state at the history's end. `deadly` counts the next batch's items that killed two workers."""
        if self._mode == "raise":
            raise broken(f'{cause.summary}, and stream_recovery="raise" recovers nothing.', cause, StreamDied)
        if self._mode == "restart":
            self._restart(cause, [])
            return
        self._find_position(cause, rng)
        if deadly:
            generators.seed(os.getpid())  # if the probe itself meets the crashing item, the next worker's probe won't
            if not self.history.is_random and not self.redraws.recognise([]):
                text = f"{cause.summary} at item {self.position} of its stream, twice. {USE_GUARDED}"
                raise broken(text, cause, StreamDied)
            generators.seed(self._spec.base_seed, self._spec.worker, self.position, deadly)
            self.note(has_crashed=True)
            self.redraws.note_failed(cause)
            self.redraws.reopen()

    def _find_position(self, cause: Failure, rng: RngState) -> None:
        if self.history.is_random:
            self._draw_from(rng)
            return
        spill: list[Slot] = []
        ending = self._first_replay(cause, spill)
        if cause is not RESUMED and ending is not Ending.FAILED:
            ending = self.rewinder.through_outages(cause, spill, ending)
        if cause is RESUMED and ending is not Ending.REACHED and self.redraws.recognise(spill):
            self.redraws.reopen()
        elif ending is Ending.TOO_SLOW:
            if not self.redraws.recognise([]):
                raise self._too_slow(cause)
            self.redraws.reopen()
            self._heartbeat.notify("stream", "its stream is a random sampler, and goes on from its saved RNG state.")
        elif ending is not Ending.REACHED:
            self._restart(cause, spill, go_on=ending in (Ending.MISMATCH, Ending.SPOILED))
            return
        else:
            self._pull_ahead()
        generators.restore(rng)

    def _draw_from(self, rng: RngState) -> None:
        """A random sampler's position is just its RNG state, except for items that had been drawn ahead."""
        history = self.history
        if history.ahead and not history.has_crashed and self.rewinder.try_once([]) is Ending.REACHED:
            with contextlib.suppress(Finished):
                self._pull_ahead()
        if history.good_draws:
            self.redraws.take_good_draws(history.good_draws)
        elif history.length is None:  # finding the length needs a good draw, and a saved state has none
            generators.seed(os.getpid())  # if the search meets a crashing item, the next worker's search won't
            self.redraws.recognise([])
        generators.restore(rng)
        self.redraws.reopen()

    def _pull_ahead(self) -> None:
        ahead = (self._cursor.pull(Phase.CONTROL) for _ in range(self.history.ahead))
        self.pulled.extend(slot for slot in ahead if slot is not None)

    def _first_replay(self, cause: Failure, spill: list[Slot]) -> Ending:
        """Returns FAILED only for a random sampler, whose items may come and go."""
        if (ending := self.rewinder.try_once(spill)) is not Ending.FAILED:
            return ending
        failure, failed_at = self.rewinder.last.failure, [self.rewinder.last.reached]
        assert failure is not None
        while True:
            probe, is_random = self.redraws.probe(spill)
            if probe.yielded or self._cursor.has_yielded:
                break
            self.waiting.for_first_item(failure)
        while (ending := self.rewinder.try_once(spill)) is Ending.FAILED and not is_random:
            failure, position = self.rewinder.last.failure, self.rewinder.last.reached
            assert failure is not None
            if may_be_storage(failure):
                return self.rewinder.past_errors(spill)
            failed_at.append(position)  # an item that fails only once may have met a passing fault
            if failed_at.count(position) > 1 or len(failed_at) >= _MOST_FAILED_REPLAYS:
                raise broken(
                    f"{cause.summary.rstrip('.')}. Then an item that had loaded failed in the replay.", failure
                )
        return ending

    def _too_slow(self, cause: Failure) -> Halt:
        limit = duration(self._spec.options.recovery_timeout)
        return broken(
            f"{cause.summary}, and replaying its stream to item {self.position} would outlast recovery_timeout "
            f'({limit}). Give the dataset state_dict and load_state_dict, or pass stream_recovery="replay" to '
            'wait for it or "restart" to start it over.',
            cause,
        )

    def _restart(self, cause: Failure, spill: list[Slot], go_on: bool = False) -> None:
        """`go_on` keeps the iterator that the replay opened, which may hold more items that it took from a queue."""
        if self._mode == "replay":
            raise broken(
                f'{cause.summary}, and the stream did not repeat itself, as stream_recovery="replay" needs.', cause
            )
        self.history.forget_path()
        self.note(restarts=self.history.restarts + 1, origin=None)
        self.restarts.append(cause)
        if self._spec.workers:
            place = (self._spec.worker, self.history.epoch, self.position, self.history.restarts)
            generators.seed(self._spec.base_seed, *place, held_too=False)
        else:  # the generators are the trainer's, and have moved on since the first seed
            generators.restore(self.rng_at_failure)
        self._restarted_at, self.retried = -1 if spill else self.position, None
        self.pulled.extend(spill)
        if not go_on:
            self._cursor.reopen()

    # After an error

    def after_error(self, failure: Failure, batch_start: Checkpoint, interrupted: bool = False) -> None:
        """Recover from an error that ended the generator. If it was `interrupted` by Ctrl-C, no sample is to blame."""
        if self._mode == "raise":
            raise Halt(FatalError(failure.error))
        self.prepare(batch_start)
        if self.redraws.good_draws:
            self.redraws.draw_on(failure, batch_start, doubtful=interrupted)
            return
        spill: list[Slot] = []
        if not (self._cursor.is_stateful and self._cursor.has_yielded and self._mode == "auto"):
            probe, is_random = self.probe_through_outages(failure, spill)
            if is_random and self._mode != "replay":
                self.redraws.adopt(probe)
                doubtful = interrupted or probe.failed_elsewhere(failure) or self.waiting.pauses > 0
                self.redraws.draw_on(failure, batch_start, doubtful)
                return
            if self._mode == "restart":
                self._restart(failure, spill, go_on=probe.iterators == 1 and probe.yielded)
                return
        self._retry(failure, spill, batch_start)

    def prepare(self, batch_start: Checkpoint) -> None:
        self.rng_at_failure = generators.capture()
        self.batch_start = {batch_start.position: batch_start.rng}

    def probe_through_outages(self, failure: Failure, spill: list[Slot]) -> tuple[Probe, bool]:
        while True:
            probe, is_random = self.redraws.probe(spill)
            if probe.yielded or probe.ended:
                return probe, is_random
            self.waiting.for_storage(failure)

    def give_up_position(self, failure: Failure, spill: list[Slot], ending: Ending) -> None:
        if ending is Ending.TOO_SLOW:
            raise self._too_slow(failure)
        self._restart(failure, spill, go_on=ending is Ending.MISMATCH)

    def _retry(self, failure: Failure, spill: list[Slot], batch_start: Checkpoint) -> None:
        position, times, pauses = self._failed_at
        times = times + 1 if (position, pauses) == (self.position, self.waiting.pauses) else 1
        self._failed_at = (self.position, times, self.waiting.pauses)
        if times > max(1, self._spec.options.retries):
            generators.restore(self.rng_at_failure)
            if self._cursor.is_stateful and self._mode == "auto" and self.redraws.recognise(spill):
                self.redraws.draw_on(failure, batch_start, doubtful=False)
                return
            raise broken(f"the stream fails at item {self.position} each time: {failure.line}. {USE_GUARDED}", failure)
        self._heartbeat.pause(retry_pause(times))
        if self.position == 0 and spill and not missing_folder(failure) and not self._repeats_first_item(spill):
            self._restart(failure, spill)
        elif (ending := self.rewinder.to_failed_item(failure, spill)) is not Ending.REACHED:
            self.give_up_position(failure, spill, ending)
        else:
            self.retried = (self.position, self.position, failure)
            self._heartbeat.notify("retry", "Its stream is back at that item, to try again.", failure)

    def _repeats_first_item(self, spill: list[Slot]) -> bool:
        """At position 0 a replay has nothing to check, so a queue would pass. Compare two fresh first items instead."""
        firsts = []
        with contextlib.suppress(Finished):
            for _ in range(2):
                self.rewinder.try_once([])
                firsts.append(self._cursor.pull(Phase.CONTROL))
        read = [slot for slot in firsts if slot is not None and slot.failure is None]
        if len(firsts) < 2 or len({slot and slot.fingerprint() for slot in firsts}) == 1:
            return True
        spill.extend(read)
        return False
