"""Fetching batches from an `IterableDataset`. A failed item climbs the ladder, with a seek before each try."""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import replace
from typing import Any, Callable

from ..._faults.backoff import Backoff
from ..._faults.errors import StreamDied
from ..._faults.hangs import FIRST_ITEM_WAIT
from ..._faults.ladder import FAMILIAR, Attempt, Cause, Situation, Step, next_step
from ..._faults.pickled_error import PickledError
from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..._platform.generator_states import RngState
from ..._text import duration
from .. import failures
from ..answers import (
    Answer,
    Batch,
    BatchError,
    EndOfStream,
    KeyReport,
    NeverYielded,
    NoBatchYet,
    NoGoodSample,
    NotReady,
    Outage,
    OutageTimedOut,
    Ready,
    SetBack,
    StreamProgress,
    faults_of,
)
from ..assembly import Assembler, Packaging
from ..climbing import Climber
from ..fingerprint import fingerprint
from ..heartbeat import USE_GUARDED, Halt, Heartbeat, RaiseError, StorageDown, broken
from ..jobs import FindPosition, Job
from ..libraries import adapter_for
from ..misfits import SamplesEdited
from ..source import Fetcher
from ..spec import LoaderSpec
from ..stream_history import MOST_RNGS, RAISED, Setback, StreamHistory
from .assembly import StreamAssembler
from .cursor import Cursor, Finished, Slot
from .draws import Draws
from .guard import Guard, current
from .progress import Progress
from .seek import RESUMED, Seeker, SeekFailed

_LONG_RUN, _LONG_RUN_AT_THE_END = 8, 2  # so many bad items in a row may be an outage that doesn't raise
_FIRST_DRAWS_KEPT = 8  # of the trainer's, for checking the stream's first items
_IF_RANDOM = 'If the stream is a random sampler with no end, pass stream_recovery="restart".'
_AFTER_A_BAD_ITEM = 1 << 32  # a branch of the generators that no new draw takes
_LOADING = Phase.LOADING
_OUT_OF_STEP = (
    "The stream reorders a list of its own in each epoch, and a new worker has the first order, so its share might "
    "overlap the others'. Shuffle a copy of the list, or give the stream state_dict and load_state_dict."
)
_STARTS_AGAIN = "Its stream had given no batch, and starts again. If it reads from a queue, what it had taken is lost."
_INTERRUPTED = failures.from_error("error", KeyboardInterrupt("the stream was interrupted"))


class StreamFetcher(Fetcher):
    _progress: Progress  # these four are made anew for each epoch
    _guard: Guard
    _seeker: Seeker
    _draws: Draws

    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> None:
        self._spec = spec
        self._options = options = spec.options
        self._heartbeat = heartbeat
        assembler = Assembler(spec, heartbeat, packaging)
        self._climber = Climber(heartbeat, options, redraws_held=False)
        self._raises = options.rules.raises
        self._none_is_bad = options.rules.none_is_bad(assembler.own_collate)
        adapter = adapter_for(spec.dataset) if options.stream_recovery == "auto" else None
        self._cursor = Cursor(spec.dataset, adapter, heartbeat, none_is_fault=self._none_is_bad)
        self._batches = StreamAssembler(spec, assembler, self._climber)
        self._may_replay = options.stream_recovery in ("auto", "replay") or spec.resumable
        self._epoch = -1
        self._news: StreamProgress | None = None
        self._origin: RngState | None = None
        self._has_loaded = self._is_replacement = self._is_out_of_step = False
        self._first_item_seconds = 0.0
        self._trainers_draws: dict[int, RngState] = {}
        self._controls: list[tuple[str, Any]] = []
        if spec.workers == 0:  # torch does this inside iter(loader)
            self._origin = generators.capture()
            self._first_state = self._cursor.epoch_state() if self._may_replay else None
            self._cursor.open()
        self._rng_after = self._batch_start = generators.capture()

    def fetch(self, job: Job, keys: Any, start: RngState) -> Answer:
        return self._guarding(job, keys, None, lambda: self._next_batch(start))

    def take_progress(self) -> StreamProgress | None:
        news, self._news = self._news, None
        return news

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:
        self._trainers_draws = states

    def close(self) -> None:
        self._cursor.drop()
        self._cursor.unload_state()

    # Epochs

    def _guarding(self, job: Job, keys: Any, history: StreamHistory | None, action: Callable[[], Answer]) -> Answer:
        if job.epoch != self._epoch:
            self._begin_epoch(job, len(keys) if self._spec.batched else 1, history)
        if job.controls and not self._controls:
            self._controls += job.controls
        if job.patience is not None:
            self._climber.follow(job.patience)
        if job.has_loaded:
            self._has_loaded = self._guard.has_loaded = True
        if job.shares_keys and self._progress.history.taken is not None:
            self._progress.note(taken=None)
        outer, current.guard = getattr(current, "guard", None), self._guard
        try:
            return action()
        except (Halt, RaiseError) as halt:
            return halt.answer
        except StorageDown as outage:
            return OutageTimedOut(outage.failure)
        finally:
            current.guard = outer

    def _begin_epoch(self, job: Job, size: int, history: StreamHistory | None) -> None:
        spec, cursor = self._spec, self._cursor
        cursor.unload_state()
        cursor.shared_seed = job.shared_seed if job.epoch else spec.shared_seed
        self._batches.size = size
        self._epoch, self._is_open = job.epoch, self._origin is not None
        self._at_end = history is not None and history.ended
        self._dead: Failure | None = None  # the error that ended the generator, under on_error="raise"
        self._setback: Setback | None = None
        self._is_lost = False  # the iterator is not at the position, until a seek for the setback has ended
        self._was_exact = True  # the latest seek
        self._in_a_bad_run = False  # which has been found not to be an outage
        self._latest_bad = (-2, "")  # the position and kind of the latest error that stayed
        self._outage = Backoff(self._options.recovery_timeout)

        bad_keys = [*job.bad_keys, *(history.bad_keys.values() if history else ())]
        self._guard = guard = Guard(spec, self._heartbeat, self._climber, self._none_is_bad, bad_keys, self._controls)
        self._progress = progress = Progress(spec, self._heartbeat, cursor, guard, history or StreamHistory(), size)
        progress.trainers_draws = self._trainers_draws
        self._seeker = seeker = Seeker(spec, self._heartbeat, cursor, guard, progress, self._batches)
        self._draws = Draws(self._heartbeat, cursor, self._climber, progress, seeker)
        if self._may_replay:
            seeker.start = self._first_state if self._origin is not None else cursor.epoch_state()
        if history is None:
            progress.note(epoch=job.epoch, origin=self._origin or generators.capture())
            if job.epoch or not spec.workers:
                progress.note(start_state=seeker.start)
        self._origin = None

    def _end_epoch(self) -> Answer:
        if not self._guard.may_end():
            return NoBatchYet()  # the other workers go on meanwhile
        self._cursor.unload_state()
        if not self._progress.history.ended:
            self._progress.note(ended=True, end_state=self._cursor.epoch_state() if self._keeps_state else None)
        self._news = self._progress.advance(0, [], (), 0.0)
        return EndOfStream()

    @property
    def _keeps_state(self) -> bool:
        return self._spec.workers > 0 and self._may_replay

    # A new process

    def find_position(self, request: FindPosition, keys: Any, rng: RngState) -> Answer:
        """Go to the position, and check that an item can be read there. It is asked again after `NotReady`."""
        job, history = request.job, request.history
        if not self._is_replacement:
            self._is_replacement = True
            self._take_over_dataset(job, keys, history, rng)
            self._rng_after = RngState((None,) * len(rng))  # where the last batch left the generators isn't known

        def resume() -> Answer:
            if self._is_out_of_step:
                raise broken(f"{request.cause.summary.rstrip('.')}. {_OUT_OF_STEP}", request.cause)
            if not self._is_open or (self._spec.workers == 0 and self._setback is None):
                self._batch_start = rng
                first_items = self._first_items(request)
                is_under_way = history.epoch == job.epoch and not history.ended
                if is_under_way or request.setback or request.deadly or first_items:
                    self._lose_position(request, first_items)
            if self._is_lost:
                self._seek()
                self.could_skip_replay = self._seeker.could_skip_replay
                if request.deadly:
                    self._draws.after_deaths(request.deadly)
            if self._spec.workers and self._seeker.never_ends:
                self._fill(1)
            return Ready()

        return self._guarding(job, keys, history if history.epoch == job.epoch else None, resume)

    def _first_items(self, request: FindPosition) -> list[int]:
        """The fingerprint of what the last process took for a first batch that it never sent.

        With none, nothing can show whether the stream is a queue, so the recovery is not known to be exact.
        """
        if request.history.epoch == request.job.epoch or request.resuming or self._cursor.adapter is not None:
            return []
        shown, setback = self._heartbeat.first_item(request.job.epoch), request.setback
        if setback is None and shown:
            return shown
        has_taken = shown is not None or request.may_have_begun if setback is None else shown and not setback.position
        if has_taken and not self._cursor.is_stateful and not self._progress.inexact:
            self._progress.inexact.append((request.cause, _STARTS_AGAIN))
        return []

    def _lose_position(self, request: FindPosition, first_items: list[int]) -> None:
        cause = RESUMED if request.resuming else request.cause
        if cause is not RESUMED and self._options.stream_recovery == "raise":
            raise broken(f'{cause.summary}, and stream_recovery="raise" recovers nothing.', cause, StreamDied)
        position = self._progress.position + len(first_items)
        self._setback = setback = request.setback or Setback(cause, position, first_items)
        self._is_open = self._is_lost = True
        if request.setback is not None:
            self._progress.note(redraws=setback.redraws, wasted=setback.wasted)

    def _take_over_dataset(self, job: Job, keys: Any, history: StreamHistory, rng: RngState) -> None:
        """Make the dataset as it was before the job's epoch. A new process has it as it was at `iter()`."""
        cursor, with_counts = self._cursor, not history.never_ends
        was_left = 0 <= history.epoch < job.epoch and not history.ended
        follows = was_left and cursor.is_stateful and cursor.adapter is None and self._may_replay
        is_under_way = history.epoch == job.epoch and not history.ended
        saved = history.start_state if follows or is_under_way else history.end_state
        if saved is not None and self._spec.workers:
            cursor.go_back_to(saved, with_counts)
            takes_a_share = self._spec.workers > 1 and with_counts and self._options.stream_recovery != "restart"
            if takes_a_share and cursor.adapter is None and cursor.has_another_order(saved):
                # In mid-epoch a replay will show whether the order matters, but passing over keys would not.
                self._is_out_of_step, history.taken = not (is_under_way and history.position), None
        if follows:  # the trainer left that epoch early, and the next may start where it stopped

            def follow() -> Answer:
                with contextlib.suppress(SeekFailed):
                    self._seeker.seek(RESUMED, rng)
                return Ready()

            with generators.preserved():
                self._guarding(job._replace(epoch=history.epoch), keys, history, follow)

    # A batch

    def _next_batch(self, start: RngState) -> Answer:
        progress, size, began = self._progress, self._progress.size, time.monotonic()
        if self._dead is not None:
            raise broken(f"the stream's generator has raised, so it has no more to give. {USE_GUARDED}", self._dead)
        if not self._is_lost and len(progress.pulled) <= progress.history.ahead:
            self._batch_start = start
        first_position, was_troubled = progress.position, self._setback is not None
        answer: Answer | None = None
        while answer is None:
            self._fill(size)
            if len(progress.pulled) < size and self._draws.are_overdue:
                self._news = progress.advance(0, [], (), 0.0)
                return NoBatchYet()
            if not progress.pulled or (self._spec.drop_last and len(progress.pulled) < size and self._at_end):
                return self._end_epoch()
            slots = progress.pulled[:size]
            fingerprints = progress.fingerprints(slots)  # before a collate_fn can change them
            self._seeker.refuse_repeats(slots)
            answer = self._assemble(slots)
        stand_ins = [at for at, slot in enumerate(slots) if slot.stand_in] if isinstance(answer, Batch) else []
        if type(answer) is not Batch:
            fingerprints = progress.fingerprints(slots)
        if isinstance(answer, NoGoodSample):
            answer = self._batches.from_a_spare(answer, progress.pulled, len(slots), self._pull_one_more)
            stand_ins = list(range(len(slots))) if isinstance(answer, Batch) else []
        if len(progress.pulled) > len(slots):
            progress.keep_rng()  # a replay doesn't pull ahead, so it collates from a different RNG state
        if self._spec.workers == 0:
            self._note_trainers_draws(first_position, start)
        elif progress.history.position == 0 and self._keeps_state:  # a dataset may count its epochs as they begin
            progress.note(end_state=self._cursor.epoch_state(with_state=False))
        if self._setback is not None or was_troubled:
            began, self._setback = time.monotonic(), None  # the time went on the recovery
            self._end_outage()
        self._news = progress.advance(len(slots), fingerprints, stand_ins, time.monotonic() - began)
        return answer

    def _assemble(self, slots: list[Slot]) -> Answer | None:
        """None if the items are to be read again."""
        progress, setback = self._progress, self._setback
        is_edited = setback is not None and setback.failure.kind == SamplesEdited.__name__
        try:
            answer = self._batches.assemble(slots, progress, copies_first=is_edited)
        except RaiseError as raised:
            return raised.answer
        except SamplesEdited as edited:
            if not self._may_go_back:
                return BatchError(PickledError(edited.error))
            failure = replace(failures.from_error("collate", edited.error), kind=SamplesEdited.__name__)
            self._set_back(self._setback_at(progress.position, failure))
            return None
        if type(answer) is Batch or self._raises or not (faults_of(answer).bad or isinstance(answer, BatchError)):
            self._in_a_bad_run = False
            return answer
        self._batches.leave_unchecked(progress.pulled, answer)
        if not self._spec.workers:  # the trainer's draws are noted only once the batch is made
            progress.new_rngs.setdefault(progress.history.position, self._batch_start)
        progress.keep_rng()
        if (run := self._long_run(slots, answer)) is not None:
            self._in_a_bad_run = not self._try_again(*run, can_go_on=True)
            return answer if self._in_a_bad_run else None
        return answer

    @property
    def _may_go_back(self) -> bool:
        return self._options.stream_recovery in ("auto", "replay") and not self._seeker.never_ends

    def _long_run(self, slots: list[Slot], answer: Answer) -> tuple[int, Failure] | None:
        """The position and failure at which a long run of bad items begins, if the batch ends in one."""
        pulled, first = self._progress.pulled, len(slots)
        known = {} if isinstance(answer, BatchError) else faults_of(answer).bad

        def failure_at(at: int) -> Failure | None:
            is_judged = at < len(slots) and not isinstance(answer, BatchError)
            failure = known.get(at) if is_judged else pulled[at].failure or self._batches.problem_with(pulled[at].item)
            return None if failure is None or failure.reason == "error" else failure  # an error has had its tries

        while first > 0 and failure_at(first - 1) is not None:
            first -= 1
        self._in_a_bad_run &= first == 0
        if self._in_a_bad_run or not self._may_go_back:
            return None
        setback = self._setback
        tried = setback.position - self._progress.history.position if setback and setback.attempts else -1
        if 0 <= tried < len(slots) and failure_at(tried) is not None:  # the outage may have ended just after it
            first = tried
        elif first == len(slots):
            return None
        for at in range(len(slots), first + _LONG_RUN) if first != tried else ():
            if at >= len(pulled) and not self._pull_one_more():
                if at - first < _LONG_RUN_AT_THE_END:
                    return None
                break
            if failure_at(at) is None:
                return None
            pulled[at].digest = RAISED
        failure = failure_at(first)
        position = self._progress.history.position + first
        if failure is None or not (position or self._has_loaded):
            return None
        return position, replace(failure, is_unreachable=failure.is_unreachable or not position)  # no item is a control

    def _pull_one_more(self) -> bool:
        wanted = len(self._progress.pulled) + 1
        self._fill(wanted)
        return len(self._progress.pulled) >= wanted

    def _note_trainers_draws(self, position: int, start: RngState) -> None:
        """Keep the RNG state before each batch that drew from a generator the trainer had moved. A replay needs it."""
        before, self._rng_after = self._rng_after, generators.capture()
        if any(earlier != then != now for earlier, then, now in zip(before, start, self._rng_after)):
            rng_at = self._trainers_draws
            rng_at[position] = start
            if len(rng_at) > MOST_RNGS:
                del rng_at[next(at for at in rng_at if at >= _FIRST_DRAWS_KEPT)]

    # Items

    def _fill(self, wanted: int) -> None:
        """Pull until `pulled` has `wanted` positions, or the data ends."""
        progress, history, pulled = self._progress, self._progress.history, self._progress.pulled
        try:
            while self._is_lost or (len(pulled) < wanted and not self._at_end):
                if self._is_lost:
                    self._seek()
                    continue
                is_unusual = self._setback is not None or history.is_random or history.restarts or history.redraws
                before = self._prepare() if is_unusual else None
                try:
                    slot, can_go_on = self._pull(1 if is_unusual else wanted - len(pulled)), True
                except Finished as finished:
                    slot, can_go_on = Slot.of_failure(finished.failure), False
                    if finished.was_earlier:
                        self._give_up(finished.failure, progress.position - 1)
                if slot is not None and slot.failure is not None and slot.failure.reason == "error":
                    slot = self._after_error(slot.failure, can_go_on, before)
                    if slot is None and self._draws.are_overdue:
                        return
                    if slot is None:
                        continue
                elif is_unusual:
                    self._note_cure(slot)
                if slot is None:
                    self._at_end = True
                    return
                pulled.append(slot)
                if slot.failure is not None:
                    if self._raises:
                        return
                    progress.keep_rng()
        except (KeyboardInterrupt, SystemExit):  # which has ended the generator, or left a seek half done
            if not self._is_lost:
                self._setback, self._is_lost = self._setback_at(progress.position, _INTERRUPTED), True
            raise

    def _prepare(self) -> RngState:
        """Returns the generators as the next item will find them."""
        history, position = self._progress.history, self._progress.position
        if position in history.redraws:
            generators.branch(history.redraws[position], held_too=False)
        return generators.capture()

    def _pull(self, count: int) -> Slot | None:
        """Pull so many, or up to one that isn't a good item. The last is returned, and the others join `pulled`."""
        progress, history = self._progress, self._progress.history
        if not self._is_open:
            self._is_open = True
            self._heartbeat.show_first_item(self._epoch)
            self._cursor.reopen(from_the_start=self._epoch > 0)
        if history.length is not None and (count := min(count, history.length - progress.position)) <= 0:
            return None
        pull, guard, pulled = self._cursor.pull, self._guard, progress.pulled
        while True:
            slot = pull(_LOADING, len(pulled))
            if not history.first_item_seconds:
                self._first_item_seconds = self._first_item_seconds or time.monotonic() - self._heartbeat.born
                progress.note(first_item_seconds=self._first_item_seconds, never_ends=self._cursor.never_ends)
                if slot is not None and slot.failure is None and not progress.position and self._heartbeat.in_worker:
                    self._heartbeat.show_first_item(self._epoch, fingerprint(slot.item))
            if guard.substituted and slot is not None:
                guard.mark(slot)
            count -= 1
            if not count or slot is None or slot.failure is not None:
                return slot
            pulled.append(slot)

    def _after_error(self, failure: Failure, can_go_on: bool, before: RngState | None) -> Slot | None:
        """The slot for this position, or None if it is to be pulled again."""
        if self._raises and not can_go_on:
            self._dead = failure
            raise Halt(BatchError(failure.error))
        if self._options.stream_recovery == "raise" and not can_go_on:
            raise RaiseError(failure.error.open(), is_fatal=True)
        if self._raises or self._options.stream_recovery == "raise":
            return Slot.of_failure(failure)
        if self._seeker.draws_on and not (can_go_on and self._options.stream_recovery == "restart"):
            self._setback = None
            return self._draws.after(failure, before, self._wait_for_first_or_good_item)
        position = self._progress.position
        is_in_a_run = self._latest_bad == (position - 1, failure.kind) and not failure.is_unreachable
        if not (can_go_on and (is_in_a_run or self._options.stream_recovery == "restart")):
            drew = before is not None and generators.capture() != before
            if self._try_again(position, failure, can_go_on, drew):
                return None
        if not can_go_on:
            self._give_up(failure, position)
        self._latest_bad = position, failure.kind
        if self._setback is not None and self._setback.is_redrawn:
            # Later items must not depend on how many draws there was time for.
            generators.restore_globals(self._batch_start, range(len(generators.GLOBALS)))
            generators.branch(_AFTER_A_BAD_ITEM + position, held_too=False)
        return Slot.of_failure(self._climber.note_verdict(failure, self._setback))

    def _try_again(self, position: int, failure: Failure, can_go_on: bool, drew: bool = False) -> bool:
        """Add this failure to the item's attempts, and seek for its next try. False if it has stayed bad."""
        history, earlier, limit = self._progress.history, self._setback, self._options.recovery_timeout
        is_again = earlier is not None and earlier.attempts and (earlier.position == position or not self._was_exact)
        attempts, step = (earlier.attempts, earlier.step) if earlier is not None and is_again else ((), Step.LOAD)
        if can_go_on and not failure.is_unreachable and history.wasted + self._seconds_to_seek > limit:
            return False
        if can_go_on:
            wait = self._climber.next_wait
        else:
            wait = limit if self._has_loaded or self._cursor.has_yielded else min(FIRST_ITEM_WAIT, limit)
        situation = Situation(self._options.retries, wait=wait, is_hurried=can_go_on and bool(history.wasted))
        situation = situation._replace(convictions=FAMILIAR * can_go_on)  # for fewer draws, since each costs a seek
        cause = Cause.UNREACHABLE if failure.is_unreachable else Cause.OTHER
        if history.redraws and drew and not attempts and not failure.is_unreachable:
            # Each retry costs a replay, and this stream's failures have been its draws'.
            attempts = (Attempt(step, cause, failure.kind), Attempt(Step.CONTROLS))
        while True:
            attempts += (Attempt(step, cause, failure.kind, drew and self._was_exact, time.monotonic()),)
            move = next_step(attempts, situation, time.monotonic())
            if move.step is Step.CONTROLS:  # the seek will read delivered items again
                attempts += (Attempt(Step.CONTROLS),)
                move = next_step(attempts, situation, time.monotonic())
            if move.step is Step.WAIT_FOR_SAMPLE and step is not Step.WAIT_FOR_SAMPLE:
                text = f"Its storage seems to be out of reach, so it is waited for, for up to {duration(wait)}."
                self._heartbeat.notify("outage", text, failure)
            step = move.step
            self._heartbeat.pause(move.pause)
            # A new iterator might list the files, and leave out the folder.
            if step is Step.QUARANTINE or not failures.lacks_folder(failure):
                break
        redraws = dict(history.redraws)  # a retry keeps the latest draw
        if step is Step.QUARANTINE:
            redraws.pop(position, None)
        elif step is Step.REDRAW:
            if history.wasted > limit and not self._seeker.never_ends:
                text = f"replays to give failed items new random numbers have taken {duration(history.wasted)}"
                raise broken(f"{failure.line}, and {text}, which is over recovery_timeout. {_IF_RANDOM}", failure)
            redraws[position] = len(attempts)
        self._progress.note(redraws=redraws)
        self._setback = self._setback_at(position, failure)._replace(attempts=attempts, step=step)
        if step is not Step.QUARANTINE:
            self._set_back(self._setback)
        return step is not Step.QUARANTINE

    @property
    def _seconds_to_seek(self) -> float:
        return 0.0 if self._cursor.is_stateful else self._progress.history.seconds

    def _note_cure(self, slot: Slot | None) -> None:
        """Call this after a pull that did not raise."""
        setback, progress = self._setback, self._progress
        if setback is None or not setback.attempts or setback.failure.reason != "error":
            return
        if setback.step is Step.QUARANTINE or (self._was_exact and setback.position != progress.position):
            return
        failure, key = setback.failure, (self._spec.worker, progress.position)
        self._setback = setback._replace(attempts=())
        if setback.is_redrawn and self._seeker.never_ends:
            self._draws.note_failed(failure)
        elif setback.is_redrawn:
            self._guard.reports.append(KeyReport(key, "redrawn", failure))
        elif failures.is_still_missing(failure) and not self._seeker.never_ends:
            text = "The file is still missing, and the stream now leaves it out, which may shift the workers' shares."
            raise broken(f"{failure.line}. {text} {USE_GUARDED}", failure)
        elif not self._was_exact and self._seeker.draws_on and not failure.is_unreachable:
            self._draws.note_failed(failure)
        else:
            self._guard.reports.append(KeyReport(key, "cured", self._climber.note_verdict(failure, setback, True)))

    def _give_up(self, failure: Failure, position: int) -> None:
        if self._cursor.has_yielded or self._progress.history.position:
            waited = f", for {duration(self._options.recovery_timeout)} (recovery_timeout)" * failure.is_unreachable
            is_redrawn = self._setback is not None and self._setback.is_redrawn
            advice = f"{USE_GUARDED} {_IF_RANDOM * is_redrawn}".rstrip()
            raise broken(f"the stream fails at item {position} each time{waited}: {failure.line}. {advice}", failure)
        if self._is_replacement and self._seeker.never_ends and self._heartbeat.in_worker:
            self._setback, self._is_lost = self._setback_at(position, failure), True
            raise Halt(NotReady(failure))
        raise Halt(NeverYielded(failure))

    # Seeking

    def _setback_at(self, position: int, failure: Failure) -> Setback:
        history = self._progress.history
        undelivered = [slot.fingerprint() for slot in self._progress.pulled[: position - history.position]]
        return Setback(failure, position, undelivered, redraws=history.redraws, wasted=history.wasted)

    @property
    def _seeks_in_a_new_worker(self) -> bool:
        """Its dataset is clean. But a stream that never ends may have its buffer in this one."""
        return self._heartbeat.in_worker and not self._seeker.never_ends

    def _set_back(self, setback: Setback) -> None:
        if self._seeks_in_a_new_worker:
            raise Halt(SetBack(setback))
        self._setback, self._is_lost = setback, True
        if self._seeker.never_ends:
            self._progress.note(never_ends=self._options.stream_recovery != "restart" or self._cursor.never_ends)

    def _seek(self) -> None:
        progress, setback = self._progress, self._setback
        assert setback is not None
        seek = functools.partial(self._seeker.seek, setback.failure, self._batch_start, setback.undelivered)
        progress.new_rngs = {at: state for at, state in progress.new_rngs.items() if at <= setback.position}
        while True:
            began, before = time.monotonic(), generators.capture()
            try:
                self._was_exact = seek()
                break
            except SeekFailed as failed:
                failure = failed.failure
            except BaseException:
                generators.restore(before)  # with no workers, they are the trainer's
                raise
            generators.restore(before)
            if self._seeks_in_a_new_worker:
                raise Halt(Outage(failure))
            self._wait_for_first_or_good_item(failure)
        if not self._was_exact and progress.pulled and not self._is_replacement:
            generators.restore(before)  # or the items that were kept would be drawn again
        if setback.attempts and not setback.failure.is_unreachable:
            progress.note(wasted=progress.history.wasted + time.monotonic() - began)
        self._is_lost = self._at_end = False

    def _wait_for_first_or_good_item(self, failure: Failure) -> None:
        """Pause, since nothing loads. Raises Halt if that is not to be waited for in this process, or any longer."""
        is_new = not self._cursor.has_yielded
        if is_new and self._is_replacement and self._heartbeat.in_worker:
            waited = time.monotonic() - (self._outage.since or time.monotonic())
            if not failure.is_unreachable or waited > FIRST_ITEM_WAIT:  # a short outage shouldn't change the turns
                self._outage.reset()
                raise Halt(NotReady(failure))
        elif is_new and not self._is_replacement and not (self._has_loaded and failure.is_unreachable):
            raise Halt(NeverYielded(failure))
        if not self._heartbeat.wait_out(failure, self._outage):
            raise Halt(OutageTimedOut(failure))

    def _end_outage(self) -> None:
        if self._outage.since is not None:
            self._heartbeat.notify_recovery(time.monotonic() - self._outage.since)
            self._outage.reset()
