"""Fetching from a map-style dataset: load the samples, check them, and collate them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from ..._faults.budget import length_of
from ..._faults.ladder import Step
from ..._faults.pickled_error import PickledError, add_note
from ..._faults.records import WHOLE_BATCH, Failure
from ..._platform import generators
from ..._platform.generator_states import RngState
from .. import failures, shapes
from ..answers import Answer, Batch, BatchError, NoGoodSample, Outage, OutageTimedOut, Ready, Undecided, as_flawed
from ..assembly import Assembler, Draft, Packaging
from ..climbing import STORAGE_IS_UP, Climber, Outcome, Suspect
from ..heartbeat import SAMPLES, Exhausted, Heartbeat, RaiseError, StorageDown
from ..jobs import FindPosition, Job, Landmark
from ..misfits import SamplesEdited, assemble, unsendable
from ..source import Fetcher
from ..spec import LoaderSpec
from .loading import Batched, KeyLoader, NothingLoads, are_samples
from .takeover import DatasetState, Landmarks

_FIRST_WAIT_IN_PLACE = 2.0  # seconds of an outage before a new worker is tried, in case this one is at fault
_EDITED = (
    "The collate_fn edits the samples that it is given, so after this failure they can't be tried again. Have it "
    "leave them as they are, or use workers."
)


class _BatchFails(RaiseError):
    """`__getitems__` fails for keys that each load alone."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.error.open())
        self.failure = failure


class KeyFetcher(Fetcher):
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._assembler = Assembler(spec, heartbeat, packaging)
        self._climber = Climber(heartbeat, spec.options)
        self._loader = KeyLoader(spec, self._assembler, self._climber)
        self._landmarks = Landmarks(heartbeat, self._loader, self._climber)
        self._dataset_state = DatasetState(spec, heartbeat)
        self._state: bytes | None = None
        self._first_rng = generators.capture()
        self._epoch = -1
        self._is_new = True
        self._wait_in_place(0.0)

    def _wait_in_place(self, seconds: float) -> None:
        if self._heartbeat.in_worker:
            first = min(_FIRST_WAIT_IN_PLACE, self._spec.options.recovery_timeout / 8)
            self._climber.longest_outage = seconds or first
            self._climber.reports_outages = not seconds  # or the trainer has said so already

    def fetch(self, job: Job, given: Any, start: RngState) -> Answer:
        loader = self._loader
        if job.epoch != self._epoch:
            self._epoch, loader.delivered = job.epoch, ()
        if job.controls:
            loader.delivered = job.controls
        if job.patience is not None:
            self._climber.follow(job.patience)
        self._climber.waits_for_samples = job.has_loaded or not job.storage_is_up  # in a scan, the path may be wrong
        loader.begin(job, [given] if not self._spec.batched else given if type(given) is list else list(given))
        try:
            answer = self._fetch_first(job, given, start) if self._is_new else self._fetch(job, given, start)
        except RaiseError as raised:
            answer = raised.answer
        except StorageDown as outage:
            answer = Outage(outage.failure) if self._heartbeat.in_worker else OutageTimedOut(outage.failure)
        if self._dataset_state.is_kept:
            if job.seeds is not None:  # the state may include the generators, which make no difference then
                generators.restore(self._first_rng)
            self._state = self._dataset_state.read_if_changed()
        return answer

    def take_state(self) -> bytes | None:
        state, self._state = self._state, None
        return state

    def take_landmark(self) -> Landmark | None:
        landmark, self._landmarks.latest = self._landmarks.latest, None
        return landmark

    def inherit_state(self, state: bytes | None) -> None:
        self._dataset_state.inherited = state

    def find_position(self, request: FindPosition, keys: Any, rng: RngState) -> Answer:
        return Ready()  # each job has its keys

    def _fetch_first(self, job: Job, given: Any, start: RngState) -> Answer:
        """Take over from the last process, if there was one."""
        held, loader, is_exact = generators.current.held, self._loader, True
        self._wait_in_place(job.wait)
        if job.good_batch and not loader.made:
            loader.made.append(job.good_batch)
        if job.landmark is not None and self._dataset_state.inherited is None:
            is_exact = self._landmarks.is_the_same(job.landmark)
        elif held.inherited:  # a dataset may make or seed its own generators on first use
            next(loader.earlier_samples(), None)
        if held.inherited:
            held.find()
            held.write(held.inherited)
            start = generators.capture()
        self._dataset_state.load_inherited()
        self._is_new, held.inherited = False, ()
        try:
            answer = self._fetch(job, given, start)
        finally:
            self._wait_in_place(0.0)
            held.find()
        if not is_exact and isinstance(answer, Batch):
            answer = as_flawed(answer)
            answer.faults.inexact = (
                "the new worker loaded an earlier sample again, and it came out differently. So the dataset depends "
                "on more than its key and the random generators, and later samples may differ from a clean run's."
            )
        return answer

    def _fetch(self, job: Job, given: Any, start: RngState) -> Answer:
        if job.attempts is not None:
            self._climber.await_storage(self._loader.controls_after_a_death())
        if job.seeds is not None and self._loader.load_many is not None:
            self._loader.seed_sample(0)
            start = generators.capture()
        if job.side_seed is None or job.seeds is not None:
            return self._make(job, given, start)
        with generators.preserved():
            generators.seed(self._spec.base_seed, job.side_seed)
            start = generators.capture()
            answer = self._make(job, given, start)
            if isinstance(answer, Batch) and generators.capture() != start:
                answer = as_flawed(answer)
                answer.faults.inexact = "this batch was made again out of turn, with other random numbers."
            return answer

    def _make(self, job: Job, given: Any, start: RngState) -> Answer:
        loader, draft = self._loader, Draft([], job.avoid, job.once)
        draft.is_at_risk = job.copies_first or bool(job.once)
        answer: Answer | None = None
        try:
            if loader.load_many is None:
                loader.load(draft, start)
            else:
                answer = self._load_together(job, given, draft, start)
            answer = answer or self._finish(job, draft, start)
        except NothingLoads:
            answer = Undecided(draft.faults)
        except SamplesEdited as edited:
            if self._heartbeat.in_worker:
                raise Exhausted(SAMPLES, edited.error) from None
            add_note(edited.error, _EDITED)
            return BatchError(PickledError(edited.error))
        if isinstance(answer, NoGoodSample) and draft.accused and not loader.has_controls:
            answer = Undecided(answer.faults)
        if isinstance(answer, Batch):
            if job.side_seed is None and loader.keys:
                loader.made.append([loader.keys[at] for at in draft.good()] if draft.bad else loader.keys)
            self._climber.note_load()
        elif isinstance(answer, (NoGoodSample, Undecided)):
            generators.restore(start)  # so that later batches don't depend on which of the two it was
        return answer

    def _finish(self, job: Job, draft: Draft, start: RngState) -> Answer:
        if job.round_trip:
            for position, failure in unsendable(draft, self._assembler).items():
                draft.blame(position, failure)
        if perf_counter() >= self._landmarks.next_at and self._heartbeat.in_worker and job.side_seed is None:
            self._landmarks.note(draft, start)
        if self._assembler.own_collate:
            self._loader.seed_batch()
        if job.attempts and (self._loader.load_many is None or job.seeds is not None):
            self._climber.prepare(job.attempts.get(WHOLE_BATCH, ()))
        answer = assemble(draft, self._assembler, self._climber, self._loader)
        if job.attempts:
            self._heartbeat.show_has_hung(False)
        return answer

    # Through `__getitems__`. These return an answer if it makes the batch itself, and otherwise fill the draft.

    def _load_together(self, job: Job, given: Any, draft: Draft, start: RngState) -> Answer | None:
        """Samples are loaded one by one only to find the bad ones."""
        loader = self._loader
        if not (job.avoid or job.once or job.is_split or any(at != WHOLE_BATCH for at in job.attempts or ())):
            batch = self._call_getitems(given, draft, start, may_split=True)
            if batch is not None:
                return self._adopt(batch.result, draft, start)
            generators.restore(start)
        loader.load_carefully(draft)
        if not draft.good():
            return None
        if any(isinstance(sample, Batched) for sample in draft.samples):
            return self._load_together_again(given, draft, start)
        if not (draft.bad or draft.redrawn):
            try:
                return self._load_together_again(given, draft, start)
            except _BatchFails as failed:
                failure = failed.failure
                if not (draft.cured or isinstance(failure.error.open(), OSError)):
                    raise
            # Reads fail now and then, so a call for many samples may never pass.
            draft.note_cure(WHOLE_BATCH, failure, is_redrawn=False)
            draft.is_inexact |= generators.capture() != start
        self._pad_together(draft)
        return None

    def _call_getitems(self, given: Any, draft: Draft, start: RngState, may_split: bool) -> Suspect | None:
        """None if it fails, and is to be split."""
        loader, climber = self._loader, self._climber
        if loader.job.attempts:
            climber.prepare(loader.job.attempts.get(WHOLE_BATCH, ()))
            start = generators.capture()
        batch = Suspect(functools.partial(self._try_getitems, given, draft), start)
        batch.is_batch = batch.is_certain = may_split  # each sample will get its retries
        batch.result, failure = batch.load()
        if failure is None:
            return batch
        batch.note_failure(failure)
        controls = loader.controls_for_loading()
        verdict = climber.climb(batch, controls if may_split or controls.keys else STORAGE_IS_UP)
        if verdict is Step.SPLIT:
            return None
        if verdict is not None:
            raise _BatchFails(failure)
        draft.note_cure(WHOLE_BATCH, batch.failure, batch.is_redrawn)
        return batch

    def _try_getitems(self, given: Any, draft: Draft) -> Outcome:
        result, error = self._heartbeat.attempt(self._loader.call_getitems, given, draft)
        if error is not None and self._spec.options.rules.raises:
            raise RaiseError(error)
        return result, None if error is None else failures.from_error("error", error)

    def _pad_together(self, draft: Draft) -> None:
        """Load the good samples in one call if their shapes differ, since `__getitems__` may pad within a call."""
        good = {position: sample for position, sample in draft.good().items() if sample is not None}
        forms = list(map(shapes.form_of, good.values()))
        if any(form != forms[0] for form in forms):
            together = Draft([])
            samples, failure = self._try_getitems([self._loader.keys[position] for position in good], together)
            if failure is None and are_samples(samples, len(good)):
                together.take(samples)
                for position, sample in zip(good, together.samples):
                    draft.samples[position] = sample

    def _load_together_again(self, given: Any, draft: Draft, start: RngState) -> Answer | None:
        """For when every sample has loaded alone, or `__getitems__` makes the batch itself."""
        keys = self._loader.keys
        if draft.bad:
            given = [keys[position] for position in self._spec.options.rules.line_up(len(keys), draft.bad)]
        generators.restore(start)
        batch = self._call_getitems(given, draft, start, may_split=False)
        assert batch is not None
        return self._collate_whole(batch.result, draft) if draft.bad else self._adopt(batch.result, draft, start)

    def _adopt(self, result: Any, draft: Draft, start: RngState) -> Answer | None:
        keys, is_list = self._loader.keys, are_samples(result, len(self._loader.keys))
        self._heartbeat.show_passed(1)
        if not is_list and self._spec.options.validate is None:
            return self._collate_whole(result, draft)
        if not is_list and (isinstance(result, Mapping) or length_of(result) != len(keys)):
            raise RaiseError(TypeError("validate needs __getitems__ to return one sample for each key"))
        draft.take(result)
        rejected: dict[int, Failure] = self._assembler.screen(draft)
        draft.accused = set(rejected)
        for position in sorted(rejected, reverse=True):
            self._loader.accuse(draft, position, rejected[position], lambda _: True)
        if is_list or not draft.good():
            return None
        if not rejected:
            return self._collate_whole(result, draft)
        lined_up = [keys[position] for position in self._spec.options.rules.line_up(len(keys), draft.bad)]
        generators.restore(start)
        batch = self._call_getitems(lined_up, draft, start, may_split=False)
        assert batch is not None
        return self._collate_whole(batch.result, draft)

    def _collate_whole(self, content: Any, draft: Draft) -> Answer:
        batch, error = self._heartbeat.attempt(self._assembler.collate, content)
        return self._assembler.as_batch(draft, batch) if error is None else BatchError(PickledError(error))
