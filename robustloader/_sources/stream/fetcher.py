"""Fetching batches from an `IterableDataset`."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator, Sequence

from ..._core.answers import (
    Answer,
    Batch,
    BatchError,
    EndOfStream,
    NoBatchYet,
    NoGoodSample,
    NotReady,
    Ready,
    StreamProgress,
    faults_of,
)
from ..._core.jobs import Job
from ..._core.rng_state import RngState
from ..._core.stream_history import MOST_RNGS, Checkpoint, EpochState, StreamHistory
from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..._transport.messages import FindPosition
from ..assembly import Assembler, Packaging
from ..climbing import Climber
from ..counters import epochs_among
from ..heartbeat import Heartbeat, RaiseError
from ..interface import Fetcher
from ..spec import LoaderSpec
from .assembly import StreamAssembler
from .bad_runs import BadRuns
from .cursor import Cursor, Finished, Slot
from .epoch_state import read_epoch_state, restore_epoch_state
from .guard import Guard, current
from .halt import USE_GUARDED, Halt, broken
from .recorder import Recorder
from .resumption import Resumption
from .trials import Trials


class StreamFetcher(Fetcher):
    _stream: Resumption  # these four are made anew for each epoch
    _bad_runs: BadRuns
    _guard: Guard
    _recorder: Recorder

    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._assembler = Assembler(spec, heartbeat, packaging)
        self._climber = Climber(heartbeat, spec.options, redraws_held=False)
        self._raises = spec.options.rules.raises
        self._none_is_bad = spec.options.rules.none_is_bad(self._assembler.own_collate)
        self._cursor = Cursor(spec.dataset, heartbeat, none_is_fault=self._none_is_bad)
        self._trials = Trials(spec, heartbeat, self._assembler)
        self._batches = StreamAssembler(spec, self._assembler, self._cursor, self._trials)
        self._epoch = -1
        self._progress: StreamProgress | None = None
        self._origin: RngState | None = None
        self._interrupted = False
        self._first_item_seconds = 0.0
        self._trainers_draws: dict[int, RngState] = {}
        self._controls: list[tuple[str, Any]] = []
        if spec.workers == 0:  # torch does this inside iter(loader)
            self._origin, self._first_counts = generators.capture(), self._cursor.counts()
            self._first_state = self._epoch_state() if spec.resumable else None
            self._cursor.open()
        self._rng_after = generators.capture()

    def fetch(self, job: Job, keys: Any, start: RngState) -> Answer:
        return self._guarding(job, keys, None, lambda: self._next_batch(start))

    def take_progress(self) -> StreamProgress | None:
        progress, self._progress = self._progress, None
        return progress

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:
        self._trainers_draws = states

    def find_position(self, request: FindPosition, keys: Any, rng: RngState) -> Answer:
        """Go to the position, and check that an item can be read there."""
        job, _, _, history, cause, deadly, resuming = request
        self._restore_dataset(job, keys, history, rng)
        self._rng_after = RngState((None,) * len(rng))  # where the last batch left the generators isn't known

        def resume() -> Answer:
            stream = self._stream
            stream.waiting.is_replacement = True
            if deadly or (history.epoch == job.epoch and not history.ended):
                try:
                    if resuming and not deadly:
                        stream.after_saving(rng)
                    else:
                        stream.after_death(cause, rng, deadly)
                except Finished as finished:
                    raise Halt(NotReady(finished.failure)) from None
                self._guard.reports.clear()  # these keys were met again in the replay, and have been reported already
                self._guard.substituted = False
                self._is_open = True
            if self._spec.workers:
                self._fill(1, Checkpoint(stream.position, generators.capture()))
            return Ready()

        return self._guarding(job, keys, history if history.epoch == job.epoch else None, resume)

    def _restore_dataset(self, job: Job, keys: Any, history: StreamHistory, rng: RngState) -> None:
        """Restore the dataset to its state before the job's epoch. A new process has it as it was at `iter()`."""
        cursor = self._cursor
        was_left = 0 <= history.epoch < job.epoch and not history.ended
        follows = was_left and cursor.is_stateful and self._spec.options.stream_recovery in ("auto", "replay")
        if follows or (history.epoch == job.epoch and not history.ended):
            cursor.set_counts(history.epoch_counts or {})
            if history.start_state is not None and history.origin is not None:
                restore_epoch_state(cursor, history.start_state, history.origin, history.fingerprint_at(0))
        else:
            cursor.set_counts(history.later_counts or {})
            if history.end_state is not None:
                restore_epoch_state(cursor, history.end_state, rng, None)
        if follows:  # the trainer left that epoch early, and the next may start where it stopped

            def follow() -> Answer:
                self._stream.follow()
                return Ready()

            with generators.preserved():
                self._guarding(job._replace(epoch=history.epoch), keys, history, follow)
            cursor.set_counts(history.later_counts or {})

    def close(self) -> None:
        """For a dataset that outlives this fetcher."""
        self._cursor.unload_state()

    @property
    def _keeps_state(self) -> bool:
        return self._spec.workers > 0 and (self._spec.options.stream_recovery != "raise" or self._spec.resumable)

    def _epoch_state(self) -> EpochState:
        self._heartbeat.beat(Phase.BATCH)
        with generators.preserved():
            return read_epoch_state(self._cursor)

    def _guarding(self, job: Job, keys: Any, history: StreamHistory | None, action: Callable[[], Answer]) -> Answer:
        if job.epoch != self._epoch:
            self._begin_epoch(job, len(keys) if self._spec.batched else 1, history)
        self._controls[:0] = [] if self._controls else job.controls
        if job.patience is not None:
            self._climber.follow(job.patience)
        self._stream.waiting.has_loaded |= job.has_loaded
        self._guard.has_loaded |= job.has_loaded
        outer, current.guard = getattr(current, "guard", None), self._guard
        try:
            answer = action()
        except (Halt, RaiseError) as halt:
            answer = halt.answer
        finally:
            current.guard = outer
        return answer

    def _begin_epoch(self, job: Job, size: int, history: StreamHistory | None) -> None:
        self._cursor.unload_state()
        self._cursor.shared_seed = job.shared_seed if job.epoch else self._spec.shared_seed
        self._epoch, self._size = job.epoch, size
        self._is_open, self._at_end = self._origin is not None, history is not None and history.ended
        self._dead: Failure | None = None
        self._stream = Resumption(
            self._spec,
            self._heartbeat,
            self._cursor,
            history or StreamHistory(),
            size,
            self._batches.collate_again,
            self._trials,
        )
        self._stream.trainers_draws = self._trainers_draws
        self._bad_runs = BadRuns(self._spec, self._heartbeat, self._cursor, self._stream, self._trials)
        if history is None:
            if self._origin is not None:
                self._stream.first_counts = self._first_counts
                self._stream.note(start_state=self._first_state)
            counts = epochs_among(self._stream.first_counts)
            self._stream.note(epoch=job.epoch, origin=self._origin or generators.capture(), epoch_counts=counts)
            if job.epoch and self._keeps_state:
                self._stream.note(start_state=self._epoch_state())
        self._origin = None
        bad_keys = [*job.bad_keys, *self._stream.history.bad_keys.values()]
        self._guard = Guard(self._spec, self._heartbeat, self._climber, self._none_is_bad, bad_keys, self._controls)
        self._recorder = Recorder(self._spec, self._heartbeat, self._cursor, self._stream, self._guard)

    def _fill(self, wanted: int, batch_start: Checkpoint) -> None:
        """Pull until `pulled` has `wanted` positions, or the data ends."""
        stream, pulled, bad_runs = self._stream, self._stream.pulled, self._bad_runs
        try:
            while (len(pulled) < wanted or bad_runs.length) and not self._at_end:
                try:
                    slot, failure = self._pull(), None
                    if slot is None and not stream.after_end(batch_start):
                        continue
                except Finished as finished:
                    slot, failure = None, finished.failure
                if failure is not None:  # not in the handler, where it would be the context of later errors
                    self._recover(failure, batch_start)
                    if stream.redraws.is_overdue:
                        return
                    continue
                if slot is None:
                    self._at_end = True
                else:
                    pulled.append(slot)
                if slot is not None and slot.failure is None:
                    bad_runs.length, bad_runs.is_checked = 0, False
                elif self._raises:
                    return
                else:
                    self._after_bad_item_or_end(None if slot is None else slot.failure, batch_start)
                    if stream.redraws.is_overdue:
                        return
        # The interruption has ended the generator, or left a recovery half done.
        except (KeyboardInterrupt, SystemExit):
            self._interrupted = True
            raise

    def _after_bad_item_or_end(self, failure: Failure | None, batch_start: Checkpoint) -> None:
        stream = self._stream
        if failure is not None:
            stream.keep_rng()
        if failure is not None and failure.reason == "error" and generators.capture() != batch_start.rng:
            with self._without_reports():
                is_redrawn = self._bad_runs.rereader.is_to_be_redrawn(failure, batch_start)
            if is_redrawn:
                stream.drop_from(stream.position - 1)
                self._recover(failure, batch_start)
                return
        with self._without_reports():
            if self._bad_runs.follow(self._at_end, batch_start):
                self._at_end = False

    def _pull(self) -> Slot | None:
        stream, guard = self._stream, self._guard
        if not self._is_open:
            self._is_open = True
            self._cursor.reopen(from_the_start=self._epoch > 0)
        if self._interrupted:
            raise Finished(KeyboardInterrupt("the stream was interrupted"))
        if stream.history.is_random:
            if stream.redraws.is_counting:
                with self._without_reports():
                    stream.redraws.count_ahead()
            if stream.history.length is not None and stream.position >= stream.history.length:
                return None
        slot = self._cursor.pull(Phase.LOADING, len(stream.pulled))
        if not stream.history.first_item_seconds:
            self._first_item_seconds = self._first_item_seconds or time.monotonic() - self._heartbeat.born
            stream.note(first_item_seconds=self._first_item_seconds)
        if guard.substituted and slot is not None:
            slot.stand_in, guard.substituted = True, False
        return slot

    @contextlib.contextmanager
    def _without_reports(self) -> Iterator[None]:
        """Wrap a recovery, and drop what `guarded` reports during it: those keys have been reported already."""
        guard = self._guard
        before, rng = list(guard.reports), generators.capture()
        try:
            yield
        except BaseException:
            generators.restore(rng)  # with no workers, these generators are the trainer's
            raise
        guard.reports[:] = before
        guard.substituted = False

    def _recover(self, failure: Failure, batch_start: Checkpoint) -> None:
        if self._raises:
            self._dead = failure
            raise Halt(BatchError(failure.error))
        interrupted, self._interrupted, self._bad_runs.length = self._interrupted, False, 0
        with self._without_reports():
            while True:
                try:
                    self._stream.after_error(failure, batch_start, interrupted)
                    break
                except Finished as finished:  # opening the new iterator raised
                    failure = finished.failure

    def _note_trainers_draws(self, position: int, start: RngState) -> None:
        """Keep the RNG state before each batch that drew from a generator the trainer had moved. A replay needs it."""
        before, self._rng_after = self._rng_after, generators.capture()
        if any(earlier != then != now for earlier, then, now in zip(before, start, self._rng_after)):
            rng_at = self._trainers_draws
            rng_at[position] = start
            if len(rng_at) > MOST_RNGS:
                del rng_at[next(iter(rng_at))]

    def _next_batch(self, start: RngState) -> Answer:
        stream = self._stream
        if self._dead is not None:
            raise broken(f"the stream's generator has raised, so it has no more to give. {USE_GUARDED}", self._dead)
        batch_start = Checkpoint(stream.position, start if not stream.pulled else generators.capture())
        while True:
            self._fill(self._size, batch_start)
            if len(stream.pulled) < self._size and stream.redraws.failed and stream.redraws.is_overdue:
                return self._with_progress(NoBatchYet(), [], [])
            if not stream.pulled or (self._spec.drop_last and len(stream.pulled) < self._size and self._at_end):
                return self._end_epoch()
            slots = stream.pulled[: self._size]
            fingerprints = self._recorder.fingerprints(slots)  # before a collate_fn can change them
            before = generators.capture() if self._trials.runs_users_code else None
            try:
                answer = self._batches.assemble(slots, stream)
                if (
                    self._raises
                    or type(answer) is Batch
                    or not (faults_of(answer).bad or isinstance(answer, BatchError))
                ):
                    self._bad_runs.in_bad_batches = False
                    break
                if not self._is_to_be_made_again(slots, answer, batch_start, before):
                    fingerprints = self._recorder.fingerprints(slots)
                    break
            except RaiseError as raised:
                answer = raised.answer
                break
        stand_ins = [at for at, slot in enumerate(slots) if slot.stand_in] if isinstance(answer, Batch) else []
        if isinstance(answer, NoGoodSample):
            answer = self._batches.from_a_spare(answer, stream.pulled, len(slots), self._pull_one_more)
            stand_ins = list(range(len(slots))) if isinstance(answer, Batch) else []
        if len(stream.pulled) > len(slots):
            stream.keep_rng()  # a replay doesn't pull ahead, so it collates from a different RNG state
        stream.note_progress()
        if self._spec.workers == 0:
            self._note_trainers_draws(batch_start.position, start)
        return self._with_progress(answer, slots, fingerprints, stand_ins)

    def _is_to_be_made_again(
        self, slots: list[Slot], answer: Answer, batch_start: Checkpoint, before: RngState | None
    ) -> bool:
        """Whether to redo a faulty batch because an outage may explain it.

        `before` is the RNG state from before `validate` and `collate_fn` ran.
        """
        stream, bad_runs = self._stream, self._bad_runs
        if before is not None and (outage := bad_runs.wait_for_steps(slots, answer)) is not None:
            generators.restore(before)
            if not self._batches.has_changed(slots) or self._pull_batch_again(outage, batch_start):
                return True
        self._batches.leave_unchecked(stream.pulled, answer)
        if not self._spec.workers:  # the trainer's draws are noted only once the batch is made
            stream.new_rngs.setdefault(batch_start.position, batch_start.rng)
        stream.keep_rng()
        failure = bad_runs.run_from_batch(slots, answer, self._pull_one_more)
        return failure is not None and self._pull_batch_again(failure, batch_start)

    def _pull_batch_again(self, failure: Failure, batch_start: Checkpoint) -> bool:
        with self._without_reports():
            went_back = self._bad_runs.pull_batch_again(failure, batch_start)
        self._at_end &= not went_back
        return went_back

    def _pull_one_more(self) -> bool:
        stream = self._stream
        wanted = len(stream.pulled) + 1
        self._fill(wanted, Checkpoint(stream.position, generators.capture()))
        return len(stream.pulled) >= wanted

    def _end_epoch(self) -> Answer:
        stream = self._stream
        self._cursor.unload_state()
        if not stream.history.ended:
            stream.note(ended=True)
            if self._keeps_state and self._cursor.is_stateful:
                stream.note(end_state=self._epoch_state())
        return self._with_progress(EndOfStream(), [], [])

    def _with_progress(
        self, answer: Answer, slots: list[Slot], fingerprints: list[tuple[int, int]], stand_ins: Sequence[int] = ()
    ) -> Answer:
        """Record these slots, and leave what changed for `take_progress`. Returns `answer`."""
        self._progress = self._recorder.advance(answer, slots, fingerprints, stand_ins, self._at_end)
        return answer
